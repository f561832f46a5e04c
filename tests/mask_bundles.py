"""Small segmentation bundles as other people write them, with the quirks of the model zoo's."""

import json
from pathlib import Path

import nibabel
import numpy as np
import torch
from PIL import Image

from monai_conformal.models.model import Model
from monai_conformal.tasks import as_policy
from tests.foreign_bundles import LOADER, run_stock


def step(name, keys="image", **options):
    return {"_target_": name, "keys": keys, **options}


def after(name, **options):
    return step(name, "pred", **options)


def invert(nearest=False):
    return after("Invertd", transform="@preprocessing", orig_keys="image", nearest_interp=nearest)


def saver(**options):
    return after("SaveImaged", output_dir="@output_dir", separate_folder=False, print_log=False, **options)


LOAD = [step("LoadImaged"), step("EnsureChannelFirstd")]
WINDOW = step("ScaleIntensityRanged", a_min=-1000, a_max=1000, b_min=0, b_max=1, clip=True)
RESAMPLE = [step("Orientationd", axcodes="RAS", labels=None), step("Spacingd", pixdim=[1.1, 0.9, 2], mode="bilinear")]
CT = [*LOAD, *RESAMPLE, WINDOW]
SOFTMAX, SIGMOID = after("Activationsd", softmax=True), after("Activationsd", sigmoid=True)
ARGMAX, THRESHOLD = after("AsDiscreted", argmax=True), after("AsDiscreted", threshold=0.5)
SLIDING = {"_target_": "SlidingWindowInferer", "roi_size": [16, 16, 8], "overlap": 0.25}
SPLEEN = [SOFTMAX, invert(), ARGMAX, saver()]


def make_mask_bundle(folder, before=CT, post=SPLEEN, names=("background", "body", "spot"), rank=3, inputs=1, **items):
    """Its network goes by a voxel's value alone: each channel takes over from the last, at 0.25 and at 0.7."""
    folder = Path(folder)
    config = {
        "imports": ["$import torch"],
        "bundle_root": ".",
        "output_dir": str(folder / "saved"),
        "checkpoint": "$@bundle_root + '/models/model.pt'",
        "device": "$torch.device('cpu')",
        "network_def": f"$torch.nn.Sequential(torch.nn.Conv{rank}d({inputs}, {len(names)}, 1))",
        "network": "$@network_def.to(@device)",
        "preprocessing": {"_target_": "Compose", "transforms": before},
        "dataset": {"_target_": "Dataset", "data": [], "transform": "@preprocessing"},
        "dataloader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "inferer": SLIDING if rank == 3 else {"_target_": "SimpleInferer"},
        "postprocessing": {"_target_": "Compose", "transforms": post},
        "evaluator": {"_target_": "SupervisedEvaluator", "val_data_loader": "@dataloader", "val_handlers": [LOADER]}
        | {name: f"@{name}" for name in ("device", "network", "inferer", "postprocessing")},
        "run": ["$@evaluator.run()"],
    } | items
    described = {
        "inputs": {"image": {"num_channels": inputs, "spatial_shape": [16] * rank}},
        "outputs": {"pred": {"format": "segmentation", "channel_def": dict(enumerate(names))}},
    }
    for part in ("configs", "models"):
        (folder / part).mkdir(parents=True)
    (folder / "configs/inference.json").write_text(json.dumps(config))
    (folder / "configs/metadata.json").write_text(json.dumps({"name": "masks", "network_data_format": described}))
    slopes, offsets = [0.0, 20, 40, *[0] * len(names)], [0.0, -5, -19, *[-50] * len(names)]
    first = names[0] != "background"
    weight = torch.tensor(slopes[first:][: len(names)]).view(-1, 1, *[1] * rank).expand(-1, inputs, *[1] * rank)
    bias = torch.tensor([-5.0, -28] if first else offsets)[: len(names)]
    torch.save({"0.weight": weight / inputs, "0.bias": bias}, folder / "models/model.pt")
    return folder


def mask_model(root, **policy):
    return Model(root, "cpu", as_policy({"task": "segmentation", "alpha": 0.1} | policy))


def own_masks(maps):
    return np.stack([maps.structure(place)[1] for place in range(maps.count)])


def saved_mask(root, files):
    """What the bundle's own run saves for one case, indexed by column and row."""
    run_stock(root, **{"dataset::data": [{"image": [str(file) for file in files]}]}).run()
    [file] = (root / "saved").iterdir()
    saved = np.asarray(Image.open(file)).T if file.suffix == ".png" else nibabel.load(file).get_fdata()
    file.unlink()
    return saved
