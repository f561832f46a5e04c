"""A large radiograph from its file to the network's input.

It runs on one thread. The two inputs correlate above 0.999: we stretch between percentiles, and MONAI between the
extremes.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from monai_conformal.transforms import LoadDicomd
from scripts.bench.films import SIZE, stock_preprocessing, write_films
from scripts.bench.harness import interleaved, speedup, timed


def run():
    torch.set_num_threads(1)
    ours, stock = LoadDicomd("image", SIZE), stock_preprocessing()
    with TemporaryDirectory() as folder:
        case = {"image": str(write_films(Path(folder), 1, 3000)[0])}
        seconds, answers = interleaved({"ours": timed(lambda: ours(case)), "stock": timed(lambda: stock(case))}, 21)
    # We stretch between percentiles and MONAI between the extremes, so the two are alike and not equal.
    assert np.corrcoef([answer["image"].numpy().ravel() for answer in answers.values()])[0, 1] > 0.999
    work = f"a 3000×3000 12-bit radiograph from its file to {SIZE}×{SIZE}, one thread"
    yield speedup(work, seconds["ours"], "LoadImage, ScaleIntensity, Resize", seconds["stock"], 8)
