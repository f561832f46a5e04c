"""Regression intervals by group, on one thread: us against crepes, MAPIE and TorchCP.

All bounds agree to 0.02. The peers only sort one array per group. We also check the input, and keep the pooled
thresholds and the reference scores for drift.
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
from scripts.bench.sets import CASES, PEER_PYTHON

PEERS = ["crepes", "MAPIE", "TorchCP"]
POLICY = {"task": "regression", "alpha": 0.1, "unit": "mm", "groups": ["group"]}


def cases(rng, prefix=""):
    estimates, groups = rng.normal(100, 20, CASES), rng.integers(5, size=CASES)
    values = {"estimates": estimates, "labels": rng.normal(estimates, 3 + groups), "groups": groups}
    return {prefix + name: value for name, value in values.items()}


def ours(data):
    attributes = {"group": data["groups"]}
    calibration = mc.calibrate(POLICY, logits=data["estimates"], labels=data["labels"], attributes=attributes)
    return mc.predict(calibration, logits=data["new_estimates"], attributes={"group": data["new_groups"]}).intervals


def run():
    torch.set_num_threads(1)
    data = cases(rng := np.random.default_rng(0)) | cases(rng, "new_")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "data.npz"), **data)
        command = [PEER_PYTHON, "-P", Path(__file__).with_name("peer_intervals.py"), file]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes, env=os.environ | {"OMP_NUM_THREADS": "1"}) as peers:

            def ask(name):
                print(name, answer := Path(folder, "answer.npy"), file=peers.stdin, flush=True)
                return float(peers.stdout.readline()), np.load(answer)

            others = {name: partial(ask, name) for name in PEERS}
            seconds, answers = interleaved({"ours": timed(partial(ours, data)), **others}, rounds=15)
    for name in PEERS:
        assert np.allclose(answers["ours"], answers[name], atol=0.02), name
    best = min(PEERS, key=seconds.get)
    yield speedup("intervals, 100,000 + 100,000 cases, 5 groups", seconds["ours"], best, seconds[best], 2)
