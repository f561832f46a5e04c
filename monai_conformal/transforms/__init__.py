"""MONAI transforms: load DICOM, read demographics, and add the prediction set and findings."""

from monai_conformal.transforms.decision import ConformalDecision, ConformalDecisiond
from monai_conformal.transforms.io import DicomReader, LoadDicom, LoadDicomd, ReadDemographicsd

__all__ = ["ConformalDecision", "ConformalDecisiond", "DicomReader", "LoadDicom", "LoadDicomd", "ReadDemographicsd"]
