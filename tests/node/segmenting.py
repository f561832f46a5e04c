"""A calibrated bundle that segments a CT by its intensity, with phantoms and their true masks."""

import nibabel
import numpy as np

from monai_conformal.calibration.api import calibrate
from monai_conformal.dicom.grids import read_grid
from tests.mask_bundles import make_mask_bundle, mask_model
from tests.volumes import ct_series, phantom, saved

SPACING = (0.75, 0.5, 2.5)
POLICY = {
    "task": "segmentation",
    "alpha": 0.1,
    "classes": ["body", "spot"],
    "accept": {"dice": 0.7, "fdr": 0.2},
    "model": {"selection": {"modality": "CT"}},
}
SPOT = {"spot": {"miss_rate": 0.1, "false_alarm_rate": 0.1}}


def scan(seed, has_spot=True, noise=100):
    """Noisy Hounsfield units and their true label map, both as (slices, rows, columns)."""
    spotted, random = phantom(seed=seed), np.random.default_rng(seed)
    clean = spotted if has_spot else spotted.clip(max=100)
    labels = np.digitize(clean, [-500, 400])
    clean = np.where(labels == 2, random.integers(480, 640), np.where(labels == 1, -200, clean))
    return (clean + random.normal(0, noise, clean.shape)).clip(-1000, 1000).astype(int), labels


def logits_of(values):
    """The network's, by column, row and slice."""
    return np.multiply.outer([0, 20, 40], (values.T + 1000) / 2000) + np.reshape([0, -5, -19], (3, 1, 1, 1))


def segmenting_entry(folder, policy=POLICY, **items):
    root = make_mask_bundle(folder, **items)
    scans = [scan(1000 + n, has_spot=n % 4 > 0) for n in range(80)]
    calibrate(
        policy,
        logits=[logits_of(values) for values, _ in scans],
        labels=[labels.T for _, labels in scans],
        spacing=SPACING,
        model=mask_model(root, **policy).fingerprint,
    ).save(root / "calibration.json")
    return {"bundle": str(root), "calibration": str(root / "calibration.json")}


def study(seed, series=1, values=None, **tags):
    uids = {"StudyInstanceUID": f"1.2.{seed}", "FrameOfReferenceUID": f"1.2.{seed}.9"}
    patient = {"PatientID": f"PATIENT-{seed}", "PatientName": "Case^One", "AccessionNumber": f"ACC{seed}"}
    return ct_series(scan(seed)[0] if values is None else values, f"1.2.{seed}.{series}", **uids | patient | tags)


def true_mask(path, labels):
    """A NIfTI file on the grid of every `study`."""
    affine = read_grid(saved(study(0), path.parent / "grid")).affine
    nibabel.save(nibabel.Nifti1Image(labels.T.astype(np.uint8), affine), path)
    return path
