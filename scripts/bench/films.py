"""Constructed radiographs, and a DenseNet121 bundle with random weights, for the rows on images."""

import json

import numpy as np
import torch
from monai.networks.nets import DenseNet121
from monai.transforms import Compose, LoadImaged, Resized, ScaleIntensityd

from tests.images import radiograph, save
from tests.tiny_bundle import INFERENCE, make_bundle, recalibrated

SIZE = 224
NETWORK = {"spatial_dims": 2, "in_channels": 1, "out_channels": 5}


def film_pixels(side, seed=0):
    """Twelve bits: smooth shapes under noise."""
    random, steps = np.random.default_rng(seed), np.linspace(0, 1, side, dtype=np.float32)
    down, across = (np.sin(steps * random.uniform(5, 12) + random.uniform(0, 6)) for _ in range(2))
    return (2000 + 1900 * np.outer(down, across)).astype(np.uint16) + random.integers(0, 99, (side, side), np.uint16)


def write_films(folder, count, side):
    """Each is a study and a patient of its own."""
    return [
        save(radiograph(film_pixels(side, n), n, PixelSpacing=[1, 1]), folder / f"{n:06}.dcm") for n in range(count)
    ]


def stock_preprocessing():
    """With rows before columns, as we give them."""
    load = LoadImaged("image", reader="PydicomReader", swap_ij=False, ensure_channel_first=True)
    return Compose([load, ScaleIntensityd("image"), Resized("image", (SIZE, SIZE))])


def make_densenet_bundle(folder):
    """It borrows the small test bundle's thresholds, so its decisions mean nothing."""
    make_bundle(folder)
    loader = INFERENCE["preprocessing"]["transforms"][0] | {"size": SIZE}
    config = INFERENCE | {"preprocessing": loader, "network_def": {"_target_": "DenseNet121", **NETWORK}}
    (folder / "configs/inference.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    torch.save(DenseNet121(**NETWORK).state_dict(), folder / "models/model.pt")
    return recalibrated(folder)
