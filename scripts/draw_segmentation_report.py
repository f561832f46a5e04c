"""Draw a segmentation's report from a CT phantom and made-up scores.

python -m scripts.draw_segmentation_report docs/segmentation.png
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from monai_conformal import calibrate, predict
from monai_conformal.reports.formats.picture import draw_report
from monai_conformal.reports.report import ModelInfo, ReportedImage, Source
from monai_conformal.reports.study import build_report
from tests.volumes import ct_series, saved

MODEL = ModelInfo("kidney", "1.0", "0123456789abcdef", "An example from constructed data.")
POLICY = {
    "task": "segmentation",
    "alpha": 0.1,
    "classes": [{"name": "kidney", "values": [1, 2]}, {"name": "tumour", "title": "Kidney tumour", "values": [2]}],
    "accept": {"dice": 0.8, "fdr": 0.1},
}
FINE, COARSE = (1.25, 1.25, 8), (4, 4, 8)  # a voxel's lengths in mm


def depth(spacing, centre, radii):
    """About how many millimetres each voxel lies inside an ellipsoid."""
    axes = np.ix_(*(np.arange(-half, half, step) for half, step in zip((160, 160, 64), spacing, strict=True)))
    reach = sum(((axis - middle) / radius) ** 2 for axis, middle, radius in zip(axes, centre, radii, strict=True))
    return min(radii) * (1 - np.sqrt(reach))


def case(random, spacing):
    """The label map, and the logits of a model that draws too little and is unsure of the tumour."""
    tumour = depth(spacing, (88, 8, 8), random.uniform(17, 23, 3))
    kidney = np.maximum(depth(spacing, (65, 30, 0), random.uniform(0.9, 1.1) * np.array([27, 33, 52])), tumour)
    noise = gaussian_filter(random.normal(size=tumour.shape), 8 / np.array(spacing), mode="wrap")
    noise /= noise.std()
    logits = [2 * (kidney - random.normal(1.5, 0.4) + noise / 2), (tumour - random.normal(3, 1) + 1.5 * noise) / 2]
    return (kidney > 0).astype(np.uint8) + (tumour > 0), np.array(logits, np.float32)


def hounsfield(random, label):
    values = np.full(label.shape, -1000.0)
    for centre, radii, value in (
        ((0, 0, 0), (150, 112, 900), -90),
        ((0, -8, 0), (135, 90, 900), 20),
        ((0, 50, 0), (21, 19, 900), 400),
        ((8, 12, 0), (11, 11, 900), 190),
        ((-65, 30, -8), (27, 33, 52), 160),
    ):
        values[depth(FINE, centre, radii) > 0] = value
    values = np.choose(label, [values, 160, 75])
    return gaussian_filter(values + random.normal(0, 25, label.shape), (1, 1, 0)).clip(-1000).astype(int)


def main(out: Path) -> None:
    random = np.random.default_rng(0)
    labels, logits = zip(*(case(random, COARSE) for _ in range(100)), strict=True)
    calibration = calibrate(POLICY, logits=logits, labels=labels, spacing=COARSE)
    label, new = case(random, FINE)
    [decision] = predict(calibration, logits=[new], spacing=FINE)
    slices = ct_series(hounsfield(random, label).T, step=(0, 0, FINE[2]), PixelSpacing=list(FINE[:2]))
    with tempfile.TemporaryDirectory() as folder:
        image = ReportedImage.of(list(map(Source, slices, saved(slices, Path(folder)))), decision, "volume")
        draw_report(build_report(calibration, MODEL, [image])).save(out, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
