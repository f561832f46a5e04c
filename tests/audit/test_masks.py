import numpy as np
import pytest

from monai_conformal.audit.api import evaluation_of
from monai_conformal.audit.examples import example_figure
from monai_conformal.calibration.api import calibrate_table
from monai_conformal.dicom.volumes import read_volume
from monai_conformal.errors import InputError
from monai_conformal.pipeline.infer.run import infer_folder
from monai_conformal.tables.table import read_table, write_table
from monai_conformal.tasks import as_policy
from monai_conformal.tasks.mask_inputs import evidence_columns, label_cells, label_columns
from monai_conformal.tasks.voxels import LogitMaps, reduced
from tests.audits import audited
from tests.dicom.test_masks import nifti
from tests.mask_bundles import LOAD, WINDOW, make_mask_bundle
from tests.scores import save_rows
from tests.tasks.test_segmentation import ACCEPT, POLICY, discs
from tests.volumes import ct_series, phantom, saved

RULES = as_policy(POLICY | ACCEPT | {"groups": ["site"]})


def table(path, seed=0, fainter=0.0):
    logits, labels = discs(240, seed)
    logits[::2, 1] -= fainter
    rows = [
        reduced(LogitMaps(case, 2, True), [label == 1, label == 2]) for case, label in zip(logits, labels, strict=True)
    ]
    cells = [[n, n, "AB"[n % 2], *one.evidence, *label_cells(one.label)] for n, one in enumerate(rows)]
    columns = [*evidence_columns(POLICY["classes"]), *label_columns(POLICY["classes"])]
    write_table(path, ["id", "patient_id", "site", *columns], cells)
    return path


def test_the_audit_shows_missed_voxels_by_group_and_by_size(tmp_path):
    evaluation = evaluation_of(read_table(table(tmp_path / "t.csv", fainter=1)), RULES, splits=20)
    logits, labels = discs(240, 0)
    own = (logits.argmax(axis=1) == 1)[1::2]
    missed = [1 - mask[label == 1].mean() for mask, label in zip(own, labels[1::2], strict=True)]
    faint, plain = (group["structures"]["core"] for group in evaluation.metrics["views"][0]["patients"]["groups"])
    assert plain["missed_by_own_mask"]["mean"] == pytest.approx(np.mean(missed), abs=1e-6)
    assert faint["missed_voxels"]["mean"] < 0.105 < faint["missed_by_own_mask"]["mean"]
    assert faint["growth"]["mean"] > plain["growth"]["mean"] > 1
    assert sum(quarter["missed_voxels"]["of"] for quarter in evaluation.metrics["by_size"]["core"]) == 240
    assert {"missed-1", "missed-by-size"} <= evaluation.figures.keys()
    evaluation.save(tmp_path / "audit")
    assert "Good masks accepted" in (tmp_path / "audit/index.html").read_text()
    assert all(figure.get_constrained_layout() for figure in evaluation.figures.values())


def test_more_missed_voxels_at_one_site_are_told_from_chance(tmp_path):
    calibration = calibrate_table(table(tmp_path / "old.csv"), RULES)
    groups = audited(table(tmp_path / "new.csv", 1, fainter=1.5), calibration)["views"][0]["patients"]["groups"]
    shifted, same = (group["structures"]["core"]["missed_voxels"]["status"] for group in groups)
    assert shifted == "exceeded" != same


def test_examples_show_the_contours_of_series_and_need_the_calibrations_own_model(tmp_path):
    steps = [*LOAD, WINDOW]
    bundle, rows = make_mask_bundle(tmp_path / "bundle", steps, names=("background", "body")), [["id", "mask"]]
    for number in range(4):
        series = ct_series(series=f"1.2.{number}", PatientID=f"p{number}", StudyInstanceUID=f"1.3.{number}")
        files = saved(series, tmp_path / f"in/{number}")
        nifti(tmp_path / f"{number}.nii", (phantom().T > -500).astype(np.uint8), read_volume(files).affine)
        rows.append([f"1.2.{number}", f"{number}.nii"])
    infer_folder(tmp_path / "in", bundle, tmp_path / "t.csv", save_rows(rows, tmp_path / "labels.csv"))
    scores = read_table(tmp_path / "t.csv")
    calibration = calibrate_table(scores.path, as_policy({"task": "segmentation", "alpha": 0.5}))
    panels = example_figure(scores, calibration, str(bundle)).axes
    assert [(axes.get_title(), len(axes.collections)) for axes in panels] == [("Body: 0% missed", 3)] * 4
    with pytest.raises(InputError, match="not for model"):
        example_figure(scores, calibration.model_copy(update={"model": "0" * 16}), str(bundle))
