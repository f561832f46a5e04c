"""Open a bundle and run it on cases. The exported names are those that a bundle's configs call."""

from typing import TYPE_CHECKING

from monai_conformal.exports import lazy_exports

if TYPE_CHECKING:
    from monai_conformal.models.bundle import shipped_folder
    from monai_conformal.models.config import read_inference_config
    from monai_conformal.models.drafter import BundleDrafter
    from monai_conformal.models.model import Model
    from monai_conformal.pipeline.config_helpers import bundle_notice, selected_images
    from monai_conformal.pipeline.overlay import Overlay

__all__ = [
    "BundleDrafter",
    "Model",
    "Overlay",
    "bundle_notice",
    "read_inference_config",
    "selected_images",
    "shipped_folder",
]

# Imported on first use, so that the commands on a ledger need no MONAI.
_HOMES = {
    "monai_conformal.models.bundle": ["shipped_folder"],
    "monai_conformal.pipeline.config_helpers": ["bundle_notice", "selected_images"],
    "monai_conformal.models.drafter": ["BundleDrafter"],
    "monai_conformal.models.config": ["read_inference_config"],
    "monai_conformal.models.model": ["Model"],
    "monai_conformal.pipeline.overlay": ["Overlay"],
}
__getattr__, __dir__ = lazy_exports(__name__, _HOMES)
