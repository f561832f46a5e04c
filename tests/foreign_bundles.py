"""Small bundles as other people write them, with the quirks of the model zoo's. None knows of this package."""

import json
from pathlib import Path

import numpy as np
import torch
from monai.bundle import ConfigWorkflow
from monai.engines import IterationEvents
from PIL import Image

from tests.images import radiograph, save

CLASSES = ["A", "B", "C", "D"]
SIZE = [8, 6]
LOADER = {"_target_": "CheckpointLoader", "load_path": "@checkpoint", "load_dict": {"model": "@network"}}
RESIZE = {"_target_": "Resized", "keys": "image", "spatial_size": SIZE}
SCALE = {"_target_": "ScaleIntensityRanged", "keys": "image", "a_min": 0, "a_max": 255, "b_min": -1, "b_max": 1}
MASKING = """
import torch

def add_mask(data):
    return data | {"image": torch.cat([data["image"], data["label"]])}
"""


def _composed(*steps):
    return {"_target_": "Compose", "transforms": list(steps)}


def _loaded(keys="image", **options):
    return [{"_target_": "LoadImaged", "keys": keys}, {"_target_": "EnsureChannelFirstd", "keys": keys, **options}]


# Per quirk: the network's input channels, the metadata's data_type, and what differs in the config. None removes.
QUIRKS = {
    "plain": (1, None, {}),
    "jpeg_sigmoids_no_run": (
        3,
        "Jpeg",
        {
            "preprocessing": _composed(*_loaded(channel_dim=2), SCALE, RESIZE),
            "postprocessing": {"_target_": "Activationsd", "keys": "pred", "sigmoid": True},
            "run": None,
        },
    ),
    "val_handlers_one_hot": (
        1,
        "png",
        {
            "image": "$monai.utils.CommonKeys.IMAGE",
            "transforms": [*_loaded("@image"), SCALE, RESIZE],
            "preprocessing": {"_target_": "Compose", "transforms": "$@transforms"},
            "postprocessing": {"_target_": "AsDiscreted", "keys": "pred", "argmax": True, "to_onehot": 4},
            "handlers": None,
            "val_handlers": [LOADER | {"_disabled_": "$not os.path.exists(@checkpoint)"}],
            "evaluator::val_handlers": "@val_handlers",
        },
    ),
    "loader_in_initialize": (
        3,
        "RGB",
        {
            "preprocessing": _composed(*_loaded(channel_dim=-1), SCALE, RESIZE),
            "handlers": [{"_target_": "StatsHandler", "iteration_log": True}],
            "load_pretrain": True,
            "checkpointloader": LOADER,
            "initialize": ["$@checkpointloader(@evaluator) if @load_pretrain else None"],
        },
    ),
    "mask_and_scripts": (
        2,
        "png",
        {
            "own_imports": ["$import scripts"],
            "preprocessing": _composed(*_loaded(["image", "label"]), SCALE, "$scripts.add_mask", RESIZE),
        },
    ),
}


def make_foreign(folder, quirk="plain", classes=CLASSES, outputs=4, metadata=(), **items):
    channels, data_type, changes = QUIRKS[quirk]
    folder, features = Path(folder), channels * np.prod(SIZE).item()
    config = {
        "imports": ["$import os", "$import json"],
        "bundle_root": ".",
        "checkpoint": "$@bundle_root + '/models/model.pt'",
        "device": "$torch.device('cpu')",
        "network_def": f"$torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear({features}, {outputs}))",
        "network": "$@network_def.to(@device)",
        "preprocessing": _composed(*_loaded(), SCALE, RESIZE),
        "dataset": {"_target_": "Dataset", "data": "$json.load(open('absent.json'))", "transform": "@preprocessing"},
        "dataloader": {"_target_": "DataLoader", "dataset": "@dataset", "batch_size": 3},
        "inferer": {"_target_": "SimpleInferer"},
        "postprocessing": {"_target_": "Activationsd", "keys": "pred", "softmax": True},
        "handlers": [LOADER],
        "evaluator": {"_target_": "SupervisedEvaluator", "val_data_loader": "@dataloader", "val_handlers": "@handlers"}
        | {name: f"@{name}" for name in ("device", "network", "inferer", "postprocessing")},
        "run": ["$@evaluator.run()"],
    }
    for name, item in (changes | items).items():
        parent, _, key = name.rpartition("::")
        (config[parent] if parent else config)[key] = item
    described = {
        "inputs": {"image": {"num_channels": channels, "spatial_shape": SIZE}},
        "outputs": {"pred": {"channel_def": dict(enumerate(classes))}},
    }
    files = {
        "configs/inference.json": json.dumps({name: item for name, item in config.items() if item is not None}),
        "configs/metadata.json": json.dumps(
            {"name": quirk, "version": "1", "data_type": data_type, "network_data_format": described} | dict(metadata)
        ),
        "scripts/__init__.py": MASKING,
        "models/.keep": "",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    random = torch.Generator().manual_seed(0)
    weight = 8 * torch.randn(outputs, features, generator=random) / features**0.5
    torch.save({"1.weight": weight, "1.bias": torch.zeros(outputs)}, folder / "models/model.pt")
    return folder


def picture(seed):
    """Not square, and short of the full range, so that a transpose or a stretch shows."""
    coarse = np.random.default_rng(seed).integers(30, 220, (4, 5), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((40, 32), Image.Resampling.BILINEAR))


def dicom_of(seed, path, inverted=False, **tags):
    dataset = radiograph(seed=seed, **tags)
    pixels = 255 - picture(seed) if inverted else picture(seed)
    dataset.set_pixel_data(pixels, "MONOCHROME1" if inverted else "MONOCHROME2", 8, generate_instance_uid=False)
    return save(dataset, path)


def run_stock(root, *overlays, **overrides):
    """What `python -m monai.bundle run` does, short of the run."""
    files = [str(file) for file in (root / "configs/inference.json", *overlays)]
    workflow = ConfigWorkflow(files, logging_file=False, workflow_type="infer", bundle_root=str(root), **overrides)
    workflow.initialize()
    return workflow


def own_logits(root, data):
    outputs = []
    evaluator = run_stock(root, **{"dataset::data": data}).parser.get_parsed_content("evaluator")
    evaluator.add_event_handler(
        IterationEvents.FORWARD_COMPLETED, lambda engine: outputs.extend(engine.state.output["pred"].tolist())
    )
    evaluator.run()
    return torch.tensor(outputs)
