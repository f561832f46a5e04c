"""How the objects that we write name their equipment, by which we know them when they come back."""

from pydicom import Dataset

from monai_conformal.dicom.values import text_of

MANUFACTURER = "monai-conformal"
MODEL_NAME = "monai-conformal"


def is_ours(header: Dataset) -> bool:
    return (text_of(header, "Manufacturer"), text_of(header, "ManufacturerModelName")) == (MANUFACTURER, MODEL_NAME)
