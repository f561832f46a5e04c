"""Delete images when their time is up."""

from monai_conformal.settings import Settings


class Retention(Settings):
    pass
