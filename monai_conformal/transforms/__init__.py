"""MONAI transforms: load DICOM, read demographics, and add the prediction set, masks and findings."""

from monai_conformal.transforms.decision import ConformalDecision, ConformalDecisiond
from monai_conformal.transforms.io import DicomReader, LoadDicom, LoadDicomd, LoadDicomVolumed, ReadDemographicsd
from monai_conformal.transforms.voxels import TrackedCompose

__all__ = [
    "ConformalDecision",
    "ConformalDecisiond",
    "DicomReader",
    "LoadDicom",
    "LoadDicomVolumed",
    "LoadDicomd",
    "ReadDemographicsd",
    "TrackedCompose",
]
