"""A frozen encoder with a linear head, and its training: what the shipped bundles share."""

from monai_conformal.networks.cases import labelled_cases
from monai_conformal.networks.probe import HeadCheckpointLoader, LinearProbe
from monai_conformal.networks.training import train_head

__all__ = ["HeadCheckpointLoader", "LinearProbe", "labelled_cases", "train_head"]
