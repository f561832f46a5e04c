"""The `monitoring` key of the node file."""

from typing import Annotated

from pydantic import Field

from monai_conformal.settings import Rate, Settings


class Monitoring(Settings):
    label_share: Annotated[float, Field(ge=0, le=1)] = 0.05
    delta: Rate = 0.05
    suspend: bool = True
