"""The files that the docs' examples take for the reader's own. Each function fills the current folder."""

import json
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.networks.nets import Classifier, UNet
from monai.transforms import Compose, LoadImaged, ScaleIntensityd

from tests.images import radiograph, save


def monai_pipeline():
    """Labelled radiographs in three lists, and a small network's weights."""
    random = np.random.default_rng(0)
    cases = [
        {
            "image": str(save(radiograph(seed=n, PatientSex="FM"[n % 2]), f"images/{n}.dcm")),
            "label": int(random.integers(3)),
        }
        for n in range(86)
    ]
    lists = {"calibration": cases[:80], "test": cases[80:84], "new": [{"image": case["image"]} for case in cases[84:]]}
    Path("cases.json").write_text(json.dumps(lists))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = Classifier(in_shape=(1, 64, 64), classes=3, channels=(8, 16), strides=(2, 2))
    torch.save(network.state_dict(), "model.pt")


def readme_pipeline():
    """The same, and the names that the reader's script has already."""
    monai_pipeline()
    cases = json.loads(Path("cases.json").read_text())
    return {one.__name__: one for one in (Compose, DataLoader, Dataset, SupervisedEvaluator)} | {
        "network": Classifier(in_shape=(1, 64, 64), classes=3, channels=(8, 16), strides=(2, 2)),
        "your_transforms": [LoadImaged("image", ensure_channel_first=True), ScaleIntensityd("image")],
        "labelled_cases": cases["calibration"],
        "new_cases": cases["new"],
    }


def mask_pipeline():
    cases = [{"image": f"ct{n}.nii", "label": f"spleen{n}.nii"} for n in range(12)]
    for seed, case in enumerate(cases):
        values = np.random.default_rng(seed).normal(size=(8, 8, 8))
        for file, array in zip(case.values(), (values, values > 1), strict=True):
            nibabel.save(nibabel.Nifti1Image(array.astype(np.float32), np.diag([1.5, 1.5, 1.5, 1])), file)
    Path("masks.json").write_text(json.dumps({"calibration": cases[:10], "test": cases[10:]}))
    torch.save(UNet(3, 1, 2, (4, 8), (2,)).state_dict(), "spleen.pt")


def bundle_weights():
    save(radiograph(), "chest.dcm")
    Path("by_hand/models").mkdir()
    torch.save(Classifier((1, 64, 64), 3, (8, 16), (2, 2)).state_dict(), "by_hand/models/model.pt")
