"""`report` on a CT beside the bundle's own evaluator with its saver, each in a process of its own.

It counts the CPU time of one run each, on one thread, with the network of the zoo's spleen bundle. We read a DICOM
series and write a SEG, an SR and a picture, while the bundle reads and writes NIfTI. With 2 classes it inverts the
probabilities, and with 14 the argmax. The structures lie in up to a third of the slices.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch

from monai_conformal.calibration.api import calibrate
from monai_conformal.dicom.volumes import read_volume
from monai_conformal.models.config import read_inference_config
from scripts.bench.harness import Row, duration
from scripts.bench.large_tables import in_own_process
from scripts.bench.startup import COMMAND
from tests.mask_bundles import ARGMAX, LOAD, SOFTMAX, WINDOW, invert, make_mask_bundle, mask_model, saver, step
from tests.volumes import ct_series, saved

SHAPE = (int(os.environ.get("BENCH_SLICES", 300)), 512, 512)
NETWORK = {"spatial_dims": 3, "in_channels": 1, "channels": [16, 32, 64, 128, 256], "strides": [2, 2, 2, 2]}
NETWORK |= {"num_res_units": 2, "norm": "batch"}
BEFORE = [*LOAD, step("Orientationd", axcodes="RAS", labels=None), step("Spacingd", pixdim=[1.5, 1.5, 2]), WINDOW]
# As the zoo's spleen and whole-body bundles do it. Inverting 14 probabilities would take MONAI over 15 GB.
AFTER = {2: [SOFTMAX, invert(), ARGMAX, saver()], 14: [SOFTMAX, ARGMAX, invert(nearest=True), saver()]}
INFERER = {"_target_": "SlidingWindowInferer", "roi_size": [96, 96, 96], "sw_batch_size": 4, "overlap": 0.25}


def write_ct(folder):
    """As a series and as a NIfTI file: a body, and in a third of its slices a ball that grows denser inwards."""
    z, y, x = np.ogrid[tuple(slice(-1, 1, size * 1j) for size in SHAPE)]
    values = np.random.default_rng(0).integers(0, 30, SHAPE, np.int16)
    values += np.where(x**2 + y**2 < 0.8, 40, -1000).astype(np.int16)
    from_middle = np.sqrt((x - 0.3) ** 2 + (y + 0.3) ** 2 + z**2, dtype=np.float32)
    values += (1300 * (1 - from_middle / 0.35)).clip(0).astype(np.int16)
    files = saved(ct_series(values, step=(0, 0, 1.5), PixelSpacing=[0.8, 0.8], SliceThickness=1.5), folder / "series")
    nibabel.save(nibabel.Nifti1Image(values.T, read_volume(files).affine), folder / "ct.nii.gz")


def write_bundle(root, classes):
    """The zoo's spleen network with random weights, and a last layer that makes an organ of each of the ball's shells.

    Its thresholds are from constructed scores, and mean nothing.
    """
    names = ["background", *(f"organ {number}" for number in range(1, classes))]
    items = {
        "unet": {"_target_": "UNet", **NETWORK, "out_channels": classes},
        "network_def": "$torch.nn.Sequential(monai.networks.layers.SkipConnection(@unet), @last)",
        "last": f"$torch.nn.Conv3d({classes + 1}, {classes}, 1)",
        "inferer": INFERER,
        "dataset": {"_target_": "Dataset", "data": [{"image": f"{root}/../ct.nii.gz"}], "transform": "@preprocessing"},
    }
    make_mask_bundle(root, BEFORE, AFTER[classes], names, **items)
    torch.manual_seed(0)
    network = read_inference_config(root).get_parsed_content("network_def")
    network[1].weight.data[:, 0, 0, 0, 0] = 200 * torch.arange(classes)
    network[1].bias.data = -200 * torch.tensor([0, *np.linspace(0.6, 0.95, classes - 1)]).float().cumsum(0)
    torch.save(network.state_dict(), root / "models/model.pt")
    policy = {"task": "segmentation", "alpha": 0.1, "classes": names, "model": {"selection": {"modality": "CT"}}}
    random = np.random.default_rng(0)
    labels = random.integers(0, classes, (30, 8, 8, 8))
    logits = random.normal(size=(30, classes, 8, 8, 8)) + 4 * np.moveaxis(np.eye(classes)[labels], -1, 1)
    fingerprint = mask_model(root, **policy).fingerprint
    calibrate(policy, logits=logits, labels=labels, spacing=(1, 1, 1), model=fingerprint).save(root / "fitted.json")


def cost(command):
    """Seconds of processor time, and the most gigabytes held."""
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def run():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        in_own_process(lambda: write_ct(folder))
        for classes in AFTER:
            root = folder / str(classes)
            in_own_process(lambda root=root, classes=classes: write_bundle(root, classes))
            options = ["--bundle", root, "--calibration", root / "fitted.json", "--device", "cpu"]
            ours = cost([*COMMAND, "report", folder / "series", *options, "--out", root / "reports"])
            own_run = ["-m", "monai.bundle", "run", "--config_file", root / "configs/inference.json"]
            theirs = cost([sys.executable, *own_run, "--bundle_root", root])
            assert any((root / "reports").rglob("*seg*"))
            assert any((root / "saved").iterdir())
            work = f"`report` on a CT of {'×'.join(map(str, SHAPE[::-1]))}, {classes} classes"
            for what, one, other, shown, most in (
                ("time", ours[0], theirs[0], duration, 1.25),
                ("memory", ours[1], theirs[1], "{:.2f} GB".format, 1.5),
            ):
                ratio = f"{one / other:.2f}× the {what}"
                yield Row(
                    work, shown(one), f"its own run: {shown(other)}", ratio, f"{most}× at most", one <= most * other
                )
