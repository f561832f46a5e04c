"""APS by group, from logits to sets, on one thread: us against TorchCP, MAPIE and PUNCC.

In over 99.8% of cases our sets equal TorchCP's once the top class is added to those, and differ from PUNCC's by at
most one class. MAPIE is compared by coverage.
"""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import monai_conformal as mc
from scripts.bench.harness import interleaved, speedup, timed

PEER_PYTHON = os.environ.get("PEER_PYTHON", ".venv-peers/bin/python")
PEERS = ["TorchCP", "MAPIE", "PUNCC"]
POLICY = {"method": "gaps", "alpha": 0.1, "boundary": "exclude", "groups": ["group"]}
CASES, SINGLES = 100_000, 300


def cases(classes, groups, rng):
    labels, logits = rng.integers(classes, size=CASES), rng.normal(size=(CASES, classes)).astype(np.float32)
    logits[np.arange(CASES), labels] += np.log(classes) / 2 + 0.5
    return {"logits": logits, "labels": labels, "groups": rng.integers(groups, size=CASES)}


def ours(data):
    attributes = {"group": data["groups"]}
    calibration = mc.calibrate(POLICY, logits=data["logits"], labels=data["labels"], attributes=attributes)
    return calibration, mc.predict(calibration, logits=data["new_logits"], attributes={"group": data["new_groups"]})


def ours_singly(calibration, data):
    logits, groups = data["new_logits"], data["new_groups"]
    return [
        mc.predict(calibration, logits=logits[n : n + 1], attributes={"group": groups[n : n + 1]}).sets
        for n in range(SINGLES)
    ]


def check_agreement(sets, theirs, data):
    """TorchCP has our rule, in single precision and without the top class. The others draw the boundary otherwise."""
    top = data["new_logits"] == data["new_logits"].max(axis=1, keepdims=True)
    assert (sets != (theirs["TorchCP"] | top)).any(axis=1).mean() < 0.002
    assert (sets <= theirs["PUNCC"]).all(axis=1).mean() > 0.998
    assert (theirs["PUNCC"].sum(axis=1) - sets.sum(axis=1) <= 1).mean() > 0.998
    for mask in (sets, theirs["MAPIE"]):
        assert mask[np.arange(CASES), data["new_labels"]].mean() > 0.895


def compare(classes, groups, at_least, folder):
    rng = np.random.default_rng(0)
    data = cases(classes, groups, rng) | {f"new_{key}": value for key, value in cases(classes, groups, rng).items()}
    np.savez(folder / "data.npz", **data)
    command = [PEER_PYTHON, "-P", Path(__file__).with_name("peer_sets.py"), folder / "data.npz"]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=one_thread) as peers:

        def ask(*words):
            print(*words, file=peers.stdin, flush=True)
            return float(peers.stdout.readline()), None

        others = {name: partial(ask, name, "whole", folder / f"{name}.npy") for name in PEERS}
        seconds, answers = interleaved({"ours": timed(partial(ours, data)), **others}, rounds=7)
        calibration, decisions = answers["ours"]
        check_agreement(decisions.sets.numpy(), {name: np.load(folder / f"{name}.npy") for name in PEERS}, data)
        best = min(PEERS, key=seconds.get)
        work = f"APS, 100,000 + 100,000 cases, {classes} classes, {groups} groups"
        yield speedup(work, seconds["ours"], best, seconds[best], at_least)

        others = {name: partial(ask, name, "singly", SINGLES) for name in PEERS}
        seconds, answers = interleaved({"ours": timed(partial(ours_singly, calibration, data)), **others})
        assert torch.equal(torch.cat(answers["ours"]), decisions.sets[:SINGLES])
        best = min(PEERS, key=seconds.get)
        yield speedup(f"one case, {classes} classes", seconds["ours"] / SINGLES, best, seconds[best] / SINGLES, 0.5)


def run():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        yield from compare(114, 7, 5, Path(folder))
        yield from compare(4, 5, 2, Path(folder))
    torch.set_num_threads(threads)
