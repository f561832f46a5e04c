"""`labels from-reports`: what a report leaves open is unknown, and the table is one that `calibrate` reads so."""

import csv
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from monai_conformal import Calibration
from monai_conformal.cli import main
from monai_conformal.gate.labelers.base import LABELS, ReportLabels
from monai_conformal.gate.report_truth import ReportMapping, State, states_of
from monai_conformal.tables.table import write_table
from monai_conformal.tasks import as_policy

CHEST = Path(__file__).resolve().parents[2] / "bundles/chest_xray"
SHIPPED = yaml.safe_load((CHEST / "policy.yaml").read_text())
COMMAND = "labels from-reports reports.csv --column report --policy policy.yaml --out labels.csv"
NORMAL, EFFUSION = "The lungs are clear. No pneumothorax.", "Small left pleural effusion."


def finding(*classes):
    return {"classes": list(classes), "miss_rate": 0.1}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(policy, rows, header=("id", "report"), command=COMMAND, code=0):
        Path("policy.yaml").write_text(yaml.safe_dump({"alpha": 0.1} | policy, sort_keys=False))
        write_table(Path("reports.csv"), header, rows)
        with pytest.raises(SystemExit, match=f"^{code}$"):
            main(shlex.split(command))
        assert Path("labels.csv").exists() == (not code)
        return capsys.readouterr().err

    return run


def written():
    return list(csv.reader(Path("labels.csv").read_text().splitlines()))


def cells():
    return [",".join(row[1:-1]) for row in written()[1:]]


def test_the_shipped_policy_reads_what_is_open_as_unknown(run):
    expected = {
        NORMAL: "no_finding,0,0,0",
        "Large right pneumothorax and effusion.": "pneumothorax,1,1,1",
        "Small effusion. Possible pneumonia.": "effusion,0,1,1",
        "Small effusion. Pneumothorax cannot be excluded.": ",,1,1",
        "Possible pneumonia.": ",0,0,",
        "Mild cardiomegaly.": "other,0,0,1",
        "Emphysema. No pneumothorax.": ",0,0,",
        "": ",,,",
        "Kein Pneumothorax.": ",,,",
        "The lungs are clear. There is a large": ",,,",
        "Normal brain MRI. No mass.": ",,,",
    }
    rows = [(f"00{n}", text, "Doe^Jane", "F") for n, text in enumerate(expected)]
    said = run(SHIPPED, rows, ("id", "report", "name", "sex"))
    header, *body = written()
    assert header == ["id", "label", "label_pneumothorax", "label_pleural", "label_abnormal", "sex", "labelled_by"]
    assert body == [
        [f"00{n}", *each.split(","), "F", "program (strict_rules-2)"] for n, each in enumerate(expected.values())
    ]
    assert "4 of the texts" in said
    assert "label_pneumothorax: 1 yes, 5 no, 5 unknown" in said
    assert "assigned these labels, and no person" in said
    assert not Path("labels.csv").stat().st_mode & 0o077


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({"classes": ["normal", "abnormal"]}, ["normal", "abnormal", "abnormal", "abnormal"]),
        ({"classes": ["no effusion", "Effusion"]}, ["no effusion", "Effusion", "no effusion"]),
        ({"findings": {"effusion": finding("1")}}, ["0", "1", "0", "", ""]),
        (
            {
                "classes": ["edema", "effusion", "rest"],
                "findings": {"wet": finding("effusion")},
                "report_labels": {"rest": []},
            },
            ["rest,0", "effusion,1", "edema,0", ",", ","],
        ),
        (
            {"task": "multilabel", "classes": ["Edema", "Effusion"]},
            ["No Finding,0,0", "Effusion,0,1", "Edema,1,0", "unknown,1,", "unknown,,"],
        ),
        ({"task": "multilabel", "classes": ["Edema", "Hernia"]}, ["0", "0", "1", "1", ""]),
        (
            {
                "task": "ordinal",
                "classes": ["0", "1", "2"],
                "report_labels": {"0": [], "1": "edema", "2": "pleural_effusion"},
            },
            ["0", "2", "1"],
        ),
    ],
)
def test_each_kind_of_policy(run, policy, expected):
    run(policy, enumerate([NORMAL, EFFUSION, "Pulmonary edema.", "Pulmonary edema. Possible effusion.", "See note"]))
    assert cells() == expected


def test_the_reports_of_one_study_count_where_they_agree(run):
    rows = [("a", NORMAL), ("b", EFFUSION), ("a", EFFUSION), ("b", EFFUSION), ("b", ""), ("", NORMAL)]
    said = run(SHIPPED, [*rows, ("c", NORMAL), ("c", "Addendum: see note")])
    assert cells() == [",0,,", "effusion,0,1,1", ",,,"]
    assert "2 of the studies have reports that differ" in said
    assert "1 of the rows have no id" in said


def test_a_report_may_come_in_parts(run):
    run(SHIPPED, [("a", NORMAL, EFFUSION)], ("id", "report", "Impression"), f"{COMMAND} --column impression")
    assert cells() == ["effusion,0,1,1"]


@pytest.mark.parametrize(
    ("policy", "text", "complaint"),
    [
        ({}, NORMAL, "names no classes and no findings"),
        ({"classes": ["covid", "pneumonia"]}, NORMAL, "which report labels stand for covid"),
        ({"classes": ["a", "b", "edema"], "report_labels": {"a": []}}, NORMAL, "which report labels stand for a, b"),
        ({"classes": ["a", "b"], "report_labels": {"c": "Edema"}}, NORMAL, "policy.yaml: report_labels names 'c'"),
        ({"classes": ["a", "b"], "report_labels": {"a": "Edma"}}, NORMAL, "'Edma' is not a report label"),
        ({"classes": ["a", "b"], "report_labels": {"a": [], "b": []}}, NORMAL, "Only one"),
        ({"task": "regression", "unit": "mo"}, NORMAL, "only for classification"),
        ({"classes": ["other", "edema"]}, "Possible edema.", "no report gives a label"),
        (SHIPPED, "Doe^Jane", "no text is a chest report"),
        pytest.param(SHIPPED, NORMAL * 1000, "row 2: the report is past the limit", id="long"),
    ],
)
def test_bad_input_gets_one_message(run, policy, text, complaint):
    [line] = run(policy, [("a", text)], code=1).splitlines()
    assert complaint in line


@given(st.frozensets(st.sampled_from(LABELS), max_size=3), st.frozensets(st.sampled_from(LABELS[:-1]), max_size=3))
def test_settling_a_doubt_changes_nothing_that_was_known(positive, uncertain):
    mapping = ReportMapping.of(as_policy(SHIPPED))
    doubted = states_of(ReportLabels(positive, uncertain - positive))
    known = {name: state for name, state in mapping.answers(doubted).items() if state != State.UNKNOWN}
    for added in (uncertain, (), *([one] for one in uncertain)):
        settled = states_of(ReportLabels(positive.union(added), frozenset()))
        assert known.items() <= mapping.answers(settled).items()
        assert mapping.label(doubted) in (None, mapping.label(settled))


def test_the_mapping_is_no_part_of_a_calibration():
    calibration, policy = Calibration.load(CHEST / "models/calibration.json"), as_policy(SHIPPED)
    assert policy.report_labels
    assert calibration.policy.comes_from(policy)
    assert not calibration.policy.comes_from(as_policy(SHIPPED | {"alpha": 0.2}))
    again = Calibration(**{key: getattr(calibration, key) for key in Calibration.model_fields} | {"policy": policy})
    assert (again.id, again.model_dump_json()) == (calibration.id, calibration.model_dump_json())


def test_an_export_by_accession_number_denies_nothing_that_was_not_read(run):
    expected = {
        "Non-diagnostic study. Lung apices not included. Heart normal.": ",,,",
        "Abdomen: normal bowel gas pattern. No free air.": ",,,",
        "Abdomen is unremarkable. The lungs are clear.": "no_finding,0,0,0",
    }
    run(SHIPPED, [(f"00{n}", text) for n, text in enumerate(expected)], ("Accession No.", "report"))
    assert cells() == [*expected.values()]
    assert [row[0] for row in written()] == ["id", "000", "001", "002"]
