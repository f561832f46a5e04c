"""What a notebook uses: DataFrames in and out, short displays, planning, and docs/notebook.ipynb itself."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import monai_conformal as mc
from tests.scores import CLASSES, MALIGNANT, simulated
from tests.tasks.test_segmentation import calibrated, discs
from tests.test_docs import ROOT

POLICY = {"alpha": 0.1, "groups": ["sex"], "findings": MALIGNANT}


def scores(count=200):
    logits, labels = simulated(count, 0)
    frame = pd.DataFrame(logits, columns=[f"logit_{name}" for name in CLASSES])
    return frame.assign(
        id=[f"case {n}" for n in range(count)],
        patient_id=np.arange(count) // 2,
        sex=np.resize(["F", "F", "M", "M", None, None], count),
        label=np.take(CLASSES, labels),
    )


def test_the_notebook_runs_and_shows_what_it_computes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace, cells = {}, json.loads((ROOT / "docs/notebook.ipynb").read_text(encoding="utf-8"))["cells"]
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        exec("".join(cell["source"]), namespace)
    shown = {"".join(out["data"]["text/plain"]) for cell in cells for out in cell.get("outputs", ()) if "data" in out}
    assert {repr(namespace["evaluation"]), repr(namespace["gate"])} <= shown
    assert namespace["evaluation"].figures["errors-1"]._repr_png_().startswith(b"\x89PNG")
    assert (tmp_path / "audit/tables/audit-cohort.tex").is_file()


@pytest.mark.parametrize(
    "changed",
    [
        lambda frame: frame,
        lambda frame: frame.set_index("id"),
        lambda frame: frame.set_index(["patient_id", "id"]),
        lambda frame: frame.set_index("id").rename_axis(None),
        lambda frame: frame.set_axis([7] * len(frame)),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype({"sex": "category", "label": "category", "patient_id": float}),
        lambda frame: frame.rename(columns={"patient_id": "Patient ID", "sex": "Sex"}),
    ],
)
def test_a_dataframe_gives_what_its_file_gives_and_gets_its_index_back(tmp_path, changed):
    scores().to_csv(path := tmp_path / "t.csv", index=False)
    frame, calibration = changed(scores()), mc.calibrate(POLICY, path)
    untouched = frame.copy()
    assert mc.calibrate(POLICY, frame).id == calibration.id
    decided, expected = mc.predict(calibration, frame).to_frame(), mc.predict(calibration, str(path))
    assert (decided.index.equals(frame.index), frame.equals(untouched)) == (True, True)
    assert list(decided) == ["id", "sex", "set", "malignant", "confidence", "basis", "notes"]
    assert list(zip(decided["set"], decided["malignant"], strict=True)) == [
        (one.set, one.findings["malignant"]) for one in expected
    ]


def test_every_task_has_its_columns_and_no_rows_give_an_empty_frame():
    ages = pd.DataFrame({"pred": np.arange(50, dtype=np.float32) / 10, "patient_id": range(50)})
    policy = {"task": "regression", "alpha": 0.1, "unit": "a", "findings": {"low": {"below": 0.7, "miss_rate": 0.5}}}
    calibration = mc.calibrate(policy, ages.assign(label=ages["pred"]))
    assert calibration.pooled.findings["low"].cases_with == 7
    frame = mc.predict(calibration, ages[:0]).to_frame()
    assert (len(frame), list(frame)[:5]) == (0, ["id", "estimate", "low_", "high", "low"])
    [row] = mc.predict(calibrated(), logits=discs(1, 1)[0]).to_frame().to_dict("records")
    assert row["low_rim"] <= row["size_rim"] <= row["high_rim"]
    several = scores().assign(label=[["mel", "nv"], [], ["bcc", CLASSES[-1]], ["nv"]] * 50)
    assert mc.calibrate({"task": "multilabel", "alpha": 0.1}, several).pooled.findings["nv"].cases_with > 40
    logits = scores().set_index("id").filter(like="logit")
    frame = mc.predict(mc.calibrate({"alpha": 0.1}, scores()), logits=logits).to_frame()
    assert frame.index.equals(logits.index)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mc.calibrate(POLICY, scores().drop(columns="label")), "the DataFrame: There are no labels"),
        (lambda: mc.calibrate(POLICY, scores().replace({"logit_mel": {scores()["logit_mel"][3]: "x"}})), "row 3"),
        (lambda: mc.calibrate(POLICY, scores(), labels=[1]), "either a table or arrays"),
        (lambda: mc.calibrate(POLICY, np.zeros((3, 4))), "Give a pandas DataFrame"),
        (lambda: mc.calibrate(POLICY, logits=np.zeros((3, 4))), "no labels"),
        (lambda: mc.calibrate(POLICY, pd.concat([scores(), scores()[["sex"]]], axis=1)), "two columns named sex"),
        (lambda: mc.evaluate(POLICY, scores(), splits=1), "from 2 to"),
        (lambda: mc.cases_needed(POLICY), "prevalence of malignant is missing"),
        (lambda: mc.cases_needed(POLICY, 5), "at most 1"),
    ],
)
def test_bad_input_gets_one_message(call, message):
    with pytest.raises(mc.InputError, match=message):
        call()


def test_the_gate_takes_and_gives_dataframes(tmp_path):
    score = np.random.default_rng(0).random(300)
    drafts = pd.DataFrame({"draft": "Clear\nlungs.", "score": score, "aligned": score > 0.2}, index=range(300, 0, -1))
    drafts.loc[1, "draft"] = None
    drafts.to_csv(path := tmp_path / "d.csv", index_label="id")
    policy = {"fdr": 0.1, "mode": "batch"}
    gate = mc.calibrate_gate(policy, drafts)
    assert gate.id == mc.calibrate_gate(policy, path).id
    frame = mc.apply_gate(gate, drafts).to_frame()
    assert frame["released"].tolist() == [one.released for one in mc.apply_gate(gate, path)]
    assert (frame.loc[1, "notes"], frame["released"].mean() > 0.7) == ("The draft is empty.", True)
    assert (
        mc.evaluate_gate(policy, drafts, splits=3)
        .to_frame()
        .equals(mc.evaluate_gate(policy, path, splits=3).to_frame())
    )


def test_a_calibration_of_many_groups_shows_itself_in_a_few_lines():
    frame = scores(1200).assign(site=np.minimum(np.arange(1200) // 60, 17).astype(str))
    frame.loc[:3, "site"] = "00"
    shown = repr(calibration := mc.calibrate(POLICY | {"groups": ["site"]}, frame))
    assert (shown == str(calibration), len(shown) < 1200, shown.splitlines()[-1]) == (True, True, "  and 7 more groups")
    assert "site 00: 2 patients, too few for any promise" in shown


@given(st.sampled_from([0.01, 0.05, 0.2]), st.sampled_from([0.02, 0.3]), st.sampled_from([1, 0.25]))
def test_so_many_patients_are_surely_enough_and_one_fewer_is_not(rate, prevalence, share):
    policy = {"alpha": 0.1, "findings": {"f": {"classes": ["a"], "miss_rate": rate}}}
    row = mc.cases_needed(policy, prevalence, share).iloc[-1]
    chances = binom.sf(row["cases"] - 1, row["patients_surely"] - np.arange(2), prevalence * share)
    assert (row["cases"], chances[0] >= 0.95 > chances[1]) == (round(1 / rate) - 1, True)


@pytest.mark.parametrize("rates", [{"miss_rate": 0.05}, {"false_alarm_rate": 0.1}, {"ppv": 0.75}])
def test_the_cases_needed_are_the_fewest_that_give_each_promise(rates):
    policy = {"alpha": 0.5, "findings": {"sick": {"classes": ["1"], **rates}}}
    row = mc.cases_needed(policy, {"sick": 0.1}).iloc[-1]

    def is_promised(cases):
        labels = (np.arange(cases + 3) < cases) == (row["kind"] == "with it")
        own = mc.calibrate(policy, logits=(10.0 * labels - 5)[:, None], labels=1 * labels).pooled.findings["sick"]
        return (own.rule_out_below, own.rule_in_above) != (None, None)

    assert (is_promised(row["cases"]), is_promised(row["cases"] - 1)) == (True, False)


def test_the_cases_needed_are_not_understated_where_a_prevalence_is_missing():
    per_class = {"alpha": 0.1, "per_class": True}
    for policy in (per_class, {"alpha": 0.1, "task": "multilabel"}):
        with pytest.raises(mc.InputError, match="prevalence"):
            mc.cases_needed(policy)
    shares = pd.Series(["rare"] + ["common"] * 9).value_counts(normalize=True)
    assert mc.cases_needed(per_class, shares)["patients"].tolist() == [9, 10, 90]


def test_a_random_boundary_is_not_drawn_from_a_rows_position():
    calibration = mc.calibrate(POLICY | {"boundary": "random"}, scores())
    with pytest.raises(mc.InputError, match="Give ids"):
        mc.predict(calibration, scores().drop(columns="id")[:1])
    assert len(mc.predict(calibration, scores().set_index("id")[:1])) == 1
