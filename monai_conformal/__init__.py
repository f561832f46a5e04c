"""Conformal prediction sets and bounded rule-in/rule-out reports for MONAI classifiers."""

__version__ = "0.1.0"
