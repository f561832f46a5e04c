"""An audit says no more than is true of its cases and labels."""

import numpy as np
import pandas as pd
import pytest

import monai_conformal as mc

SICK = {"classes": ["sick"], "miss_rate": 0.1}
POLICY = {"alpha": 0.1, "groups": ["sex"], "findings": {"sick": SICK}}


def scores(patients=200, every=3, repeats=0):
    patient = np.r_[:patients, :repeats]
    sick = patient % every == 0
    return pd.DataFrame(
        {
            "patient_id": patient,
            "label": np.where(sick, "sick", "well"),
            "sex": np.array(["F", "M"])[patient % 2],
            "first_study": ["yes"] * patients + ["no"] * repeats,
            "logit_well": 0.0,
            "logit_sick": np.random.default_rng(patients).normal(size=len(patient)) + 2 * sick - 1,
        }
    )


def test_a_programs_labels_and_the_unknown_ones_are_told(tmp_path):
    table = scores().assign(labelled_by=["program (strict_rules-2)"] * 150 + ["Dr Doe"] * 50)
    table["label_sick"] = (table.pop("label") == "sick").astype(float).where(table.index >= 40)
    (evaluation := mc.evaluate(POLICY, table, splits=2)).save(tmp_path)
    for name in ("index.html", "methods.txt"):
        text = (tmp_path / name).read_text()
        assert "labels of 150 of the 200 images were assigned by a program (strict_rules-2)" in text
        assert "unknown: Sick for 40." in text
        assert "Doe" not in text
    assert "Patients tested: 100, 27 with Sick (unknown for 20)." in repr(evaluation)


def test_images_are_not_called_patients():
    with pytest.warns(UserWarning, match="no patient_id"):
        text = mc.evaluate(POLICY, scores().drop(columns="patient_id"), splits=2).methods_text
    assert "tested on 200 images by 2-fold cross-validation by image" in text
    assert "program" not in text


def test_repeats_count_by_the_image_and_are_in_the_cohort():
    policy = POLICY | {"groups": ["sex", "first_study"], "combine_groups": "each"}
    evaluation = mc.evaluate(policy, scores(repeats=100), splits=2)
    rates = evaluation.to_frame().query("group == 'sex F, first_study no' and measure == 'coverage'")
    assert rates[["unit", "of"]].to_numpy().tolist() == [["images", 50]]
    assert (evaluation.metrics["cohort"][0]["patients"], evaluation.metrics["cohort"][0]["sex"]) == (50, {"F": 50})
    assert "each combination of sex and first study" in evaluation.methods_text


def test_a_predictive_value_that_fell_with_the_prevalence_is_not_put_down_to_chance(tmp_path):
    policy = {"alpha": 0.1, "findings": {"sick": SICK | {"ppv": 0.5}}}
    mc.calibrate(policy, scores()).save(tmp_path / "calibration.json")
    said = repr(mc.evaluate(tmp_path / "calibration.json", scores(1000, every=50), splits=2))
    assert "at most 50%. That is more than sampling variation explains." in said


def test_a_file_is_a_policy_or_a_calibration_by_its_keys_and_not_by_its_text(tmp_path):
    (commented := tmp_path / "policy.yaml").write_text('# Its result will have "format": "calibration".\nalpha: 0.1\n')
    (as_json := tmp_path / "policy.json").write_text('{"alpha": 0.1}')
    for policy in (commented, as_json):
        assert mc.evaluate(policy, scores(), splits=2).metrics["calibration"] is None
    (cut_off := tmp_path / "calibration.json").write_text(mc.calibrate(POLICY, scores()).model_dump_json()[:-9])
    with pytest.raises(mc.InputError, match="is incomplete"):
        mc.evaluate(cut_off, scores())
