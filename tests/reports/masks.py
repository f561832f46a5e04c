"""Segmentations with known masks, for the tests of reports."""

from functools import cache

import numpy as np

from monai_conformal.calibration.api import calibrate
from monai_conformal.calibration.masks import decide_maps
from monai_conformal.reports.report import ModelInfo, ReportedImage, Source
from monai_conformal.reports.study import build_report
from monai_conformal.tasks.voxels import LogitMaps
from tests.volumes import saved

MODEL = ModelInfo("organs", "1.0", "0123456789abcdef")
SPLEEN = {"name": "spleen", "title": "Spleen", "code": {"scheme": "SCT", "value": "78961009", "meaning": "Spleen"}}
OWN, POSSIBLE = 5.0, -1.0  # the logits of a voxel in both masks, and of one in the possible mask alone


@cache
def segmenting(axes=3, names=("spleen", "cyst")):
    """Of 40 women, the model finds three in four of the true voxels. It has seen no man."""
    random, shape = np.random.default_rng(0), (40, 8, 1)[:axes]
    labels = np.zeros((40, *shape), int)
    logits = np.full((40, len(names), *shape), -9.0)
    for case, place in np.ndindex(40, len(names)):
        labels[case, 3 * place : 3 * place + 3] = place + 1
        logits[case, place, 3 * place : 3 * place + 3] = OWN
        logits[case, place, 3 * place, : random.integers(5, 8)] = POSSIBLE
    classes = [SPLEEN if name == "spleen" else name for name in names]
    policy = {"task": "segmentation", "alpha": 0.1, "classes": classes, "groups": ["sex"]}
    return calibrate(
        policy | {"accept": {"dice": 0.8, "fdr": 0.2}},
        logits=logits,
        labels=labels,
        attributes={"sex": ["F"] * 40},
        spacing=[9.0] * axes,
    )


def speckles(shape, seed=0, count=2):
    """Logits as (structures, [slices,] rows, columns), without any symmetry. A volume's first slice is empty."""
    logits = np.random.default_rng(seed).choice([OWN, POSSIBLE, -9], (count, *shape), p=[0.2, 0.1, 0.7])
    if len(shape) == 3:
        logits[:, 0] = -9
    return logits


def case(datasets, logits, folder, fitted=None, sex="F", order="F", spacing=(0.75, 0.5, 2.5)):
    """The datasets as one case, decided from logits that are laid out as its `pixel_array`s, in ascending order."""
    axes = logits.ndim - 1
    on_grid = logits.transpose(0, *range(axes, 0, -1))
    maps = LogitMaps(on_grid.copy() if order == "C" else on_grid, len(logits), False, spacing[:axes])
    name = datasets[0].SeriesInstanceUID if axes == 3 else datasets[0].SOPInstanceUID
    [decision] = decide_maps(fitted or segmenting(axes), [maps], attributes={"sex": [sex]}, ids=[str(name)])
    sources = list(map(Source, datasets, saved(datasets, folder)))
    return ReportedImage.of(sources, decision, "volume" if axes == 3 else "image")


def report(*cases, fitted=None, replaces=None):
    return build_report(fitted or segmenting(3 if cases[0].kind == "volume" else 2), MODEL, cases, replaces)
