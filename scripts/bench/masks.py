"""Calibrating masks, in CPU time on one thread: us against MAPIE. And whether memory grows with the volumes seen.

The thresholds agree to 0.15 in log-odds. MAPIE tries 100 thresholds on every pixel, and gets ten masks at a time so
that they fit into memory.
"""

import os
import resource
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

import monai_conformal as mc
from scripts.bench.harness import Row, interleaved, speedup
from scripts.bench.sets import PEER_PYTHON

POLICY = {"task": "segmentation", "alpha": 0.1, "classes": ["lesion"]}
MASKS, SIDE, VOLUMES = 500, 256, 50


def case(rng, shape):
    """The log-odds and the true mask of a ball, which the model takes for a little smaller or larger."""
    offsets = np.ix_(*(np.linspace(-1, 1, side, dtype=np.float32) - rng.uniform(-0.2, 0.2) for side in shape))
    depth = rng.uniform(0.2, 0.7) - np.sqrt(sum(offset**2 for offset in offsets))
    scores = 20 * depth + rng.normal(-1, 1) + rng.standard_normal(shape, np.float32)
    return scores.astype(np.float32), (depth > 0).astype(np.uint8)


def peak_megabytes(count):
    """Of a process that calibrates on so many volumes, each a new array."""
    scores, mask = case(np.random.default_rng(0), (128, 128, 128))
    mc.calibrate(POLICY, logits=map(np.copy, repeat(scores[None], count)), labels=map(np.copy, repeat(mask, count)))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def memory():
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        few, many = pool.map(peak_megabytes, (VOLUMES, 10 * VOLUMES))
    work, growth = f"peak memory, calibrating {10 * VOLUMES} volumes of 128³", many / few
    return Row(work, f"{many:.0f} MB", f"a tenth: {few:.0f} MB", f"{growth:.2f}×", "1.05× at most", growth <= 1.05)


def run():
    torch.set_num_threads(1)
    peak = memory()  # first, since a child starts with its parent's peak
    rng = np.random.default_rng(0)
    scores, masks = map(np.stack, zip(*(case(rng, (SIDE, SIDE)) for _ in range(MASKS)), strict=True))
    logits = np.stack([-scores / 2, scores / 2], axis=1)

    def ours():
        start = time.process_time()
        calibration = mc.calibrate(POLICY, logits=logits, labels=masks)
        seconds = time.process_time() - start
        return seconds, mc.predict(calibration, logits=logits[:1])[0].structures["lesion"]["possible_from"]

    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "data.npz"), scores=scores, masks=masks)
        command = [PEER_PYTHON, "-P", Path(__file__).with_name("peer_masks.py"), file]

        def mapie():
            return map(float, subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}).split())

        seconds, thresholds = interleaved({"ours": ours, "MAPIE": mapie}, rounds=3)
    assert abs(thresholds["ours"] - thresholds["MAPIE"]) < 0.15, thresholds  # MAPIE's lie on a grid
    yield speedup(f"calibrating {MASKS} masks of {SIDE}×{SIDE}", seconds["ours"], "MAPIE", seconds["MAPIE"], 100)
    yield peak
