"""A bundle with dropout, and helpers for the tests of `infer` on archives."""

import csv
import json

import torch
from monai.networks.nets import FullyConnectedNet

from tests.tiny_bundle import CHEST, INFERENCE, SIZE

KEY = "0123456789abcdef" * 4


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def make_dropout_bundle(folder, seed=0):
    for part in ("configs", "models"):
        (folder / part).mkdir(parents=True)
    (folder / "configs/metadata.json").write_text((CHEST / "configs/metadata.json").read_text())
    network = INFERENCE["network_def"] | {"hidden_channels": [16], "dropout": 0.2}
    (folder / "configs/inference.json").write_text(json.dumps(INFERENCE | {"network_def": network}))
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        state = FullyConnectedNet(SIZE**2, 5, [16], 0.2).state_dict()
    state["output.bias"][0] = -3  # so that the outputs look like logits
    torch.save(state, folder / "models/model.pt")
    return folder
