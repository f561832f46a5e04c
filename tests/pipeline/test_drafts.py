import json
import logging
import re
from dataclasses import replace

import pytest
from pydicom import dcmread
from sqlalchemy import URL

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.cli import main
from monai_conformal.errors import InputError
from monai_conformal.gate.drafts import Draft, read_drafts
from monai_conformal.gate.gate import calibrate_gate
from monai_conformal.gate.policy import as_gate_policy
from monai_conformal.gate.release import apply_gate
from monai_conformal.node.config import ModelEntry, read_config
from monai_conformal.node.receive.intake import Intake
from monai_conformal.node.status import history
from monai_conformal.node.status_text import study_lines
from monai_conformal.node.store.database import open_database
from monai_conformal.node.store.ledger import Ledger
from monai_conformal.node.store.spool import Spool
from monai_conformal.node.work.reporter import Reporter
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.pipeline.draft_table import draft_folder
from monai_conformal.pipeline.drafts import open_gate
from monai_conformal.pipeline.folder import report_folder
from monai_conformal.pipeline.top_class import TopClass
from monai_conformal.reports.formats.sr_reader import read_sr
from tests.images import radiograph, save
from tests.node.peers import longest_waiting
from tests.tiny_bundle import CHEST, make_bundle
from tests.tiny_drafter import REPORTS, make_drafter_bundle, showing

STUDIES = 12
POLICY = {"fdr": 0.1, "labeler": "none", "findings": {"pneumothorax": [], "pleural": [], "abnormal": []}}


def study(number, **tags):
    uids = {"StudyInstanceUID": f"1.{number}", "SeriesInstanceUID": "1.2.3", "SOPInstanceUID": f"1.{number}.1"}
    return radiograph(seed=number, **uids | {"PatientID": f"P{number}"} | tags)


def gate_for(drafts, path, is_good, **policy):
    """Calibrated on copies of these drafts, each another patient's."""
    copies = (
        replace(one, id=f"{n}-{one.id}", patient_id="", aligned=is_good(one)) for n in range(40) for one in drafts
    )
    calibrate_gate(POLICY | policy, list(copies)).save(path)
    return str(path)


def is_sure(draft):
    return draft.features["probability"] > 0.7


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("drafting")
    make_bundle(home / "bundle")
    for number in range(1, STUDIES + 1):
        save(study(number), home / f"in/{number}.dcm")
    draft_folder(home / "in", home / "bundle", "top_class", home / "drafts.csv")
    for mode in ("stream", "batch"):
        gate_for(read_drafts(home / "drafts.csv"), home / f"{mode}.json", is_sure, mode=mode)
    return home


def numbers(home, released):
    """Of the studies whose draft was written, and is released or not."""
    drafts = read_drafts(home / "drafts.csv")
    answers = zip(drafts, apply_gate(home / "stream.json", drafts), strict=True)
    return [int(one.id[2:]) for one, answer in answers if one.text and answer.released == released]


def records(folder):
    return {record["study_uid"]: record for record in map(json.loads, map(bytes.decode, contents(folder, "*.json")))}


def contents(folder, pattern="*"):
    return [file.read_bytes() for file in folder.rglob(pattern) if file.is_file()]


@pytest.mark.parametrize("mode", ["stream", "batch"])
def test_report_releases_what_gate_apply_does_and_writes_no_withheld_text(home, tmp_path, mode):
    gate, drafts = home / f"{mode}.json", read_drafts(home / "drafts.csv")
    tally = report_folder(home / "in", home / "bundle", tmp_path, drafter="top_class", gate=gate)
    assert 0 < tally.drafts["released"] < STUDIES == tally.drafts.total()
    for draft, answer in zip(drafts, apply_gate(gate, drafts), strict=True):
        record = records(tmp_path)[draft.id]
        assert record["findings"] == draft.findings
        assert record["draft"]["text"] == (draft.text if answer.released else None)
        assert bool(record["draft"]["notes"]) != answer.released
        sr = dcmread(tmp_path / f"{draft.id}_tiny.sr.dcm")
        assert (sr.PatientID, read_sr(sr)["draft"]["text"]) == (draft.patient_id, record["draft"]["text"])
        assert any(b"Impression: " in data for data in contents(tmp_path, f"{draft.id}_*")) == answer.released


def test_the_plain_drafter_never_contradicts_a_finding(home):
    fitted = Calibration.load(home / "bundle/models/calibration.json")
    classes = {text: name for name, text in TopClass("", fitted).texts.items()}
    decided = [
        (classes[draft.text] in fitted.findings[name].classes, state == "ruled_in")
        for draft in read_drafts(home / "drafts.csv")
        for name, state in draft.findings.items()
        if draft.text and state != "undetermined"
    ]
    assert {(True, True), (False, False)} == set(decided)
    assert TopClass("one", fitted).fingerprint == TopClass("one+0123456789abcdef", fitted).fingerprint
    assert TopClass("one", fitted).fingerprint != TopClass("another", fitted).fingerprint


@pytest.mark.filterwarnings("ignore:.*has no row")
def test_draft_judges_by_the_labels_and_keeps_a_row_for_a_study_that_it_cannot_draft(home, tmp_path, capsys):
    good = numbers(home, released=True)[0]
    for name, dataset in {
        "a": study(good),
        "b": study(50),
        "c": study(50, SOPInstanceUID="1.9"),
        "d": study(51),
    }.items():
        save(dataset, tmp_path / f"in/{name}.dcm")
    [text] = (draft.text for draft in read_drafts(home / "drafts.csv") if draft.id == f"1.{good}")
    texts = TopClass("", Calibration.load(home / "bundle/models/calibration.json")).texts
    [label] = (name for name in texts if texts[name] == text)
    arguments = ["draft", tmp_path / "in", "--bundle", home / "bundle", "--drafter", "top_class"]
    arguments += ["--labels", tmp_path / "labels.csv", "--out", tmp_path / "drafts.csv"]
    for table, code in ((f"id,label\na,{label}\n1.50,other\n", 0), ("id,label\na,cat\n", 1), ("id,note\na,b\n", 1)):
        (tmp_path / "labels.csv").write_text(table)
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        assert stop.value.code == code
    assert re.search(
        "(?s)Skipped 1 file: not in the table.*label is 'cat'.*none of the columns", capsys.readouterr().err
    )
    drafts = read_drafts(tmp_path / "drafts.csv", referenced=True)
    assert [(one.id, one.text, one.aligned) for one in drafts] == [(f"1.{good}", text, True), ("1.50", "", False)]


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"drafter": "another"}, "is for the drafter another"),
        ({"drafter": ""}, "names no drafter.*`monai-conformal draft` and `monai-conformal gate calibrate`"),
        ({"calibration": "another"}, "findings of the calibration another"),
        ({"attributes": {"ward": "A"}}, "no DICOM header holds"),
    ],
)
def test_a_gate_that_does_not_fit_is_refused_at_the_start(home, tmp_path, changes, told):
    drafts = [replace(one, **changes) for one in read_drafts(home / "drafts.csv")]
    groups = [{"attribute": name} for name in changes.get("attributes", ())]
    gate = gate_for(drafts, tmp_path / "gate.json", is_sure, groups=groups)
    with pytest.raises(InputError, match=told):
        report_folder(home / "in", home / "bundle", tmp_path / "out", drafter="top_class", gate=gate)
    with pytest.raises(InputError, match=told):
        open_scorers([ModelEntry(bundle=str(home / "bundle"), drafter="top_class", gate=gate)])
    assert not (tmp_path / "out").exists()


def test_half_a_pair_is_refused_and_so_is_batch_mode_in_the_node(home, tmp_path):
    for half in ({"drafter": "top_class"}, {"gate": "stream.json"}):
        with pytest.raises(InputError, match="needs a"):
            report_folder(home / "in", home / "bundle", tmp_path, **half)
        (home / "node.yaml").write_text(json.dumps({"models": [{"bundle": "bundle"} | half]}))
        with pytest.raises(InputError, match="needs a gate"):
            read_config(home / "node.yaml")
    (home / "node.yaml").write_text("models: [{bundle: bundle, drafter: top_class, gate: batch.json}]")
    with pytest.raises(InputError, match="is in batch mode"):
        open_scorers(read_config(home / "node.yaml").models)


@pytest.fixture
def node(home, tmp_path):
    """Takes in a dataset, and gives the first study's history and its current report."""
    scorers = open_scorers(
        [ModelEntry(bundle=str(home / "bundle"), drafter="top_class", gate=str(home / "stream.json"))]
    )
    spool = Spool(tmp_path / "storage")
    with spool.claimed(), open_database(URL.create("sqlite", database=str(spool.database))) as engine:
        ledger = Ledger(engine)

        def send(dataset):
            Intake(ledger, spool, lambda: None)(save(dataset, spool.incoming / "file"), "MODALITY")
            revision, _ = longest_waiting(ledger)
            Reporter(ledger, spool, scorers, {}, lambda: None)(revision)
            ledger.mark_done(revision)
            return history(engine, 1), ledger.current_report(1, "tiny")

        yield send


def test_a_withheld_draft_waits_in_the_ledger_and_nowhere_else(home, node, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    told, report = node(study(numbers(home, released=False)[0]))
    text = report.draft["draft"]["text"]
    assert text.startswith("Impression: ")
    assert report.draft["release"]["released"] is False
    assert f"    | {text}" in study_lines(told)
    assert text not in json.dumps(report.record) + caplog.text
    assert not any(text.encode() in data for data in contents(tmp_path / "storage/reports"))


def test_a_gate_of_an_earlier_labeler_withholds_every_draft_and_the_findings_go_out(home, tmp_path, caplog):
    current = gate_for(read_drafts(home / "drafts.csv"), tmp_path / "current.json", is_sure, labeler="rules")
    earlier = json.loads((tmp_path / "current.json").read_text()) | {"tools": {"labeler": "rules-1"}}
    del earlier["ranges"]
    (gate := tmp_path / "earlier.json").write_text(json.dumps(earlier | {"format_version": 1}))
    for name, file in (("current", current), ("earlier", gate)):
        report_folder(home / "in", home / "bundle", tmp_path / name, drafter="top_class", gate=file)
    before, after = records(tmp_path / "current"), records(tmp_path / "earlier")
    assert {uid: one["findings"] for uid, one in after.items()} == {uid: one["findings"] for uid, one in before.items()}
    assert any(one["draft"]["released"] for one in before.values())
    assert not any(one["draft"]["released"] for one in after.values())

    [scorer] = open_scorers([ModelEntry(bundle=str(home / "bundle"), drafter="top_class", gate=str(gate))]).values()
    number = numbers(home, released=True)[0]
    record = scorer([home / f"in/{number}.dcm"], None).report.record
    assert record["findings"] == before[f"1.{number}"]["findings"]
    assert "gate calibrate" in record["draft"]["status"]
    assert "gate calibrate" in caplog.text


def test_a_later_report_does_not_carry_the_released_draft(home, node):
    number = numbers(home, released=True)[0]
    _, first = node(study(number))
    assert first.record["draft"]["text"] == first.draft["draft"]["text"]
    assert node(study(number))[1] == first
    _, second = node(study(number, SOPInstanceUID="1.9"))
    assert "several images" in second.record["draft"]["status"]
    _, withdrawn = node(study(number, SOPInstanceUID="1.9", PatientID="OTHER"))
    assert (second.record["draft"]["text"], withdrawn.record["draft"], withdrawn.draft) == (None, None, None)


def fails(*_):
    raise RuntimeError("secret words")


@pytest.mark.parametrize("broken", [fails, lambda *_: Draft("", "secret " * 5000), lambda *_: Draft("", "secret")])
def test_the_findings_go_out_when_the_drafter_fails(home, node, tmp_path, monkeypatch, caplog, broken):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(TopClass, "__call__", broken)
    told, report = node(study(numbers(home, released=True)[0]))
    assert report.record["draft"]["notes"] == ["The drafter failed on this study."]
    assert set(report.record["findings"].values()) != {"undetermined"}
    assert "The draft is withheld" in told["runs"][0]["reason"]
    tally = report_folder(home / "in", home / "bundle", tmp_path / "out", drafter="top_class", gate=home / "batch.json")
    assert len(records(tmp_path / "out")) == len(tally.unreadable) == STUDIES
    assert "secret" not in f"{caplog.text} {tally} {records(tmp_path / 'out')}"


def test_a_drafters_bundle_goes_from_images_to_released_reports(home, tmp_path):
    drafter = str(make_drafter_bundle(tmp_path / "drafter"))
    for number in range(6):
        save(showing(number, StudyInstanceUID=f"1.{number}"), tmp_path / f"in/{number}.dcm")
    draft_folder(tmp_path / "in", home / "bundle", drafter, tmp_path / "drafts.csv")
    drafts = read_drafts(tmp_path / "drafts.csv")
    gate = gate_for(drafts, tmp_path / "gate.json", lambda draft: draft.text != REPORTS[1])
    report_folder(tmp_path / "in", home / "bundle", tmp_path / "out", drafter=drafter, gate=gate)
    released = {uid: record["draft"]["text"] for uid, record in records(tmp_path / "out").items()}
    assert released == {draft.id: None if draft.text == REPORTS[1] else draft.text for draft in drafts}
    assert set(released.values()) == {REPORTS[0], None, REPORTS[2]}
    assert not any(REPORTS[1].encode() in data for data in contents(tmp_path / "out"))


def test_the_shipped_gate_fits_the_shipped_calibration():
    gate, fitted = open_gate("top_class", "chest_xray"), Calibration.load(CHEST / "models/calibration.json")
    assert (gate.inputs.calibration, gate.inputs.drafter) == (fitted.id, TopClass(fitted.model, fitted).fingerprint)
    assert gate.policy == as_gate_policy(CHEST / "gate.yaml")
    assert (gate.policy.fdr, gate.policy.confidence) == (0.3, "on_average")
