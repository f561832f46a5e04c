"""Inferers that tell how unsure a network is."""

from monai_conformal.inferers.dropout import MonteCarloDropoutInferer

__all__ = ["MonteCarloDropoutInferer"]
