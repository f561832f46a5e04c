"""Inferers that measure a network's uncertainty."""

from monai_conformal.inferers.dropout import MonteCarloDropoutInferer

__all__ = ["MonteCarloDropoutInferer"]
