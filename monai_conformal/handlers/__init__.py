"""Handlers for MONAI's engines: calibrate, measure per group, write reports, and gate drafts."""

from monai_conformal.handlers.calibration import CalibrationSaver
from monai_conformal.handlers.drafts import DraftSaver, ReleaseSaver
from monai_conformal.handlers.metrics import GroupCoverage, GroupDisparity, GroupMaskRate, GroupSetSize
from monai_conformal.handlers.outliers import OutlierScorer
from monai_conformal.handlers.reports import ReportSaver
from monai_conformal.models.fingerprint import BundleFingerprint

__all__ = [
    "BundleFingerprint",
    "CalibrationSaver",
    "DraftSaver",
    "GroupCoverage",
    "GroupDisparity",
    "GroupMaskRate",
    "GroupSetSize",
    "OutlierScorer",
    "ReleaseSaver",
    "ReportSaver",
]
