"""`infer` on a GPU beside MONAI's evaluator at its best.

Without a GPU it runs on the CPU with few files, which shows only that it works.
"""

import os
import time
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from ignite.engine import Events
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator

from monai_conformal.models.model import Model
from monai_conformal.pipeline.infer.run import infer_folder
from monai_conformal.pipeline.infer.scorer import Parallelism
from scripts.bench.films import SIZE, make_densenet_bundle, stock_preprocessing, write_films
from scripts.bench.harness import Row, interleaved, timed

HAS_GPU, CORES = torch.cuda.is_available(), os.cpu_count()
DEVICE, HALF, COUNT, ROUNDS = ("cuda", "float16", 4096, 3) if HAS_GPU else ("cpu", "bfloat16", 32, 1)
PARALLELISM = Parallelism() if HAS_GPU else Parallelism(1, 16)
STOCK_SETTINGS = [*product({CORES // 4, CORES // 2, CORES}, (16, 64))] if HAS_GPU else [(1, 16)]


def ours(images, bundle, policy):
    """From when its model is loaded, as the evaluator's is."""
    starts, out = [], bundle / "scores.csv"

    def progress(items, *_):
        starts.append(time.perf_counter())
        return items

    infer_folder(images, bundle, out, policy=policy, device=DEVICE, progress=progress, parallelism=PARALLELISM)
    return time.perf_counter() - starts[0], pd.read_csv(out).filter(like="logit_").to_numpy()


def stock(files, network, workers, batch_size, device=DEVICE, preprocessing=None):
    cases = Dataset([{"image": str(file)} for file in files], preprocessing or stock_preprocessing())
    on_gpu = device == "cuda"
    loader = DataLoader(cases, batch_size=batch_size, num_workers=workers, pin_memory=on_gpu)
    evaluator, outputs = SupervisedEvaluator(device, loader, network, amp=on_gpu, decollate=False), []
    evaluator.add_event_handler(Events.ITERATION_COMPLETED, lambda: outputs.append(evaluator.state.output["pred"]))
    evaluator.run()
    return torch.cat(outputs).float().cpu().numpy()


def network_rate(model):
    batch = torch.rand(256 if HAS_GPU else 16, 1, SIZE, SIZE, device=DEVICE)
    return len(batch) / interleaved({"": timed(partial(model.run, batch))}, 2 * ROUNDS)[0][""]


def agree(*logits):
    """We stretch between percentiles and MONAI between the extremes, so the two are alike and not equal.

    Each class's mean is taken off, since with it even the rows of other images would pass.
    """
    return np.corrcoef([(rows - rows.mean(axis=0)).ravel() for rows in logits])[0, 1] > 0.95


def run():
    with TemporaryDirectory() as name:
        images, bundle, policy = Path(name, "images"), make_densenet_bundle(Path(name, "bundle")), Path(name, "p.yaml")
        policy.write_text(f"alpha: 0.1\nmodel: {{precision: {HALF}}}")
        files, network = write_films(images, COUNT, 1024), Model(bundle, DEVICE).network
        trials = {each: timed(partial(stock, files[:1024], network, *each)) for each in STOCK_SETTINGS}
        tried, _ = interleaved(trials, 1)
        best = min(tried, key=tried.get)
        contenders = {
            "half": partial(ours, images, bundle, policy),
            "full": partial(ours, images, bundle, None),
            "stock": timed(partial(stock, files, network, *best)),
        }
        seconds, logits = interleaved(contenders, ROUNDS)
        rates = {"half": network_rate(Model(bundle, DEVICE, policy)), "full": network_rate(Model(bundle, DEVICE))}
    assert all(agree(logits[key], logits["stock"]) for key in rates)
    where = torch.cuda.get_device_name() if HAS_GPU else "the CPU (no GPU was found)"
    for key, precision in (("half", HALF), ("full", "float32")):
        rate, ratio = COUNT / seconds[key], seconds["stock"] / seconds[key]
        yield Row(
            f"`infer` on {where}: DenseNet121 in {precision}, 1024×1024 files",
            f"{rate:.1f} images/s, {rate / rates[key]:.0%} of the network's rate",
            f"MONAI's evaluator, {best[0]} workers, batches of {best[1]}: {COUNT / seconds['stock']:.1f} images/s",
            f"{ratio:.2f}× as fast",
            "6×" if HAS_GPU else "6× on a GPU: unmeasured",
            ratio >= 6 if HAS_GPU else None,
        )
