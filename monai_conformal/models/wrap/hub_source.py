"""A Hugging Face image classifier, from the two JSON files beside this one. `wrap` copies it into a bundle."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from monai.data import PILReader
from monai.transforms import Compose, Lambdad, LoadImaged
from PIL import Image

_HERE = Path(__file__).parent


class Classifier(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> Any:
        return self.model(pixel_values=images.as_subclass(torch.Tensor)).logits


def network() -> Classifier:
    config = transformers.AutoConfig.from_pretrained(_HERE, trust_remote_code=False)
    classifiers: Any = transformers.AutoModelForImageClassification
    return Classifier(classifiers.from_config(config, dtype=torch.float32, trust_remote_code=False))


def image_processor(folder: Path) -> Any:
    """Pillow's variant, so that the pixels do not depend on whether torchvision is installed."""
    # Under its top-level name, transformers offers this class only with torchvision.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processors: Any = AutoImageProcessor
    return processors.from_pretrained(folder, backend="pil", trust_remote_code=False)


def in_colour(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):  # Pillow would turn all above 255 white
        raise ValueError("it has more than 8 bits, and this model takes 8-bit pictures or DICOM")
    return picture.convert("RGB")


def preprocessing(folder: Path = _HERE) -> Compose:
    processor = image_processor(folder)

    def pixel_values(image: Any) -> Any:
        return processor(Image.fromarray(np.asarray(image, np.uint8)), return_tensors="pt")["pixel_values"][0]

    reader: Any = PILReader(converter=in_colour, reverse_indexing=False)
    return Compose([LoadImaged("image", reader=reader), Lambdad("image", pixel_values, track_meta=False)])
