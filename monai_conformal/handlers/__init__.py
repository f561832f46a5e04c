"""Handlers for MONAI's engines: calibrate, measure per group, and write reports."""

from monai_conformal.handlers.calibration import CalibrationSaver
from monai_conformal.handlers.fingerprint import BundleFingerprint
from monai_conformal.handlers.groups import GroupCoverage, GroupDisparity, GroupSetSize
from monai_conformal.handlers.reports import ReportSaver

__all__ = ["BundleFingerprint", "CalibrationSaver", "GroupCoverage", "GroupDisparity", "GroupSetSize", "ReportSaver"]
