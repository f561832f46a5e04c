"""Scoring on a CPU beside MONAI's evaluator, in processor time on one thread, once the network's graph is in use."""

import os
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from monai.transforms import Compose, RepeatChanneld

from monai_conformal.models import runtime
from monai_conformal.models.model import Model
from monai_conformal.pipeline.infer.scorer import Dropout, Parallelism, Scorer
from scripts.bench.accelerator import stock
from scripts.bench.films import make_densenet_bundle, stock_preprocessing, write_films
from scripts.bench.harness import interleaved, speedup
from scripts.bench.volumes import write_bundle
from tests.mask_bundles import mask_model

COUNT, ROUNDS, VOLUME = 16, 3, (1, 1, 168, 168, 96)


def in_processor_time(work):
    def contender():
        start = time.process_time()
        answer = work()
        return time.process_time() - start, answer

    return contender


def compared(model, case, ours, theirs):
    """The median seconds of each. Ours must give what it gave on torch."""
    on_torch = ours()
    with patch.multiple(runtime, SECONDS_BEFORE_LOADING=0, SECONDS_BEFORE_EXPORTING=0):
        while model.runtime.passes < 3:
            assert not model.runtime.has_failed
            model.run(case)
            time.sleep(2)  # for the export
    seconds, answers = interleaved({"ours": in_processor_time(ours), "stock": in_processor_time(theirs)}, ROUNDS)
    assert not model.runtime.has_failed
    assert np.allclose(answers["ours"], on_torch, rtol=1e-5, atol=1e-4)
    return seconds["ours"], seconds["stock"]


def on_images(name, model, files, channels):
    scorer = Scorer(model, None, Dropout(), Parallelism())
    preprocessing = Compose([stock_preprocessing(), RepeatChanneld("image", channels)])
    ours, theirs = compared(
        model,
        model.prepare(files[:1])[None],
        lambda: [row.values for row in scorer([[file] for file in files])],
        partial(stock, files, model.network, 0, 1, "cpu", preprocessing),
    )
    return speedup(f"`infer` on a CPU: {name}, per 1024×1024 file", ours / COUNT, "MONAI", theirs / COUNT, 2)


def on_a_volume(root):
    write_bundle(root, 2)
    model, volume = mask_model(root), torch.rand(VOLUME)
    ours, theirs = compared(
        model,
        volume,
        lambda: model.run(volume).raw.numpy(),
        torch.no_grad()(partial(model.inferer, volume, model.network)),
    )
    return speedup("a 3D U-Net on a CPU: four windows of 96³", ours, "MONAI's inferer", theirs, 2)


def run():
    torch.set_num_threads(1)
    with TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["MONAI_CONFORMAL_RUNTIME"] = "auto"
        files = write_films(folder / "images", COUNT, 1024)
        yield on_images("DenseNet121", Model(make_densenet_bundle(folder / "bundle"), "cpu"), files, 1)
        yield on_images("`chest_xray`", Model("chest_xray", "cpu"), files, 3)
        yield on_a_volume(folder / "unet")
