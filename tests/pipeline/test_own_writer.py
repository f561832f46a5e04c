"""A user's report writer in `draft`, `report` and the node, with a classifier and without."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from pydicom import dcmread

from monai_conformal.app.check import check_node
from monai_conformal.cli import main
from monai_conformal.errors import InputError
from monai_conformal.gate.drafts import read_drafts
from monai_conformal.models.drafter import BundleDrafter
from monai_conformal.models.holdings import Holdings
from monai_conformal.networks.drafter_training import new_decoder
from monai_conformal.node.config import ModelEntry, NodeConfig, read_config
from monai_conformal.node.monitoring.drift import Watcher
from monai_conformal.node.monitoring.state import monitoring_status
from monai_conformal.node.recalibration.proposal import propose
from monai_conformal.node.status import history
from monai_conformal.node.status_text import study_lines
from monai_conformal.node.store.completeness import Due
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.notes import Note
from monai_conformal.pipeline.draft_table import draft_folder
from monai_conformal.pipeline.folder import report_folder
from monai_conformal.reports.formats.sr_reader import read_sr
from tests.images import radiograph, save
from tests.pipeline.test_drafts import gate_for
from tests.reports.examples import assert_valid
from tests.tiny_bundle import make_bundle
from tests.tiny_drafter import showing
from tests.tiny_writer import TEXTS, make_writer
from tests.web.rig import running_rig, write_users

CLEAR, EFFUSION, _ = TEXTS


def study(number, **tags):
    return showing(number, StudyInstanceUID=f"1.{number}", **tags)


def is_good(draft):
    return draft.text != EFFUSION


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A writer with a ready score and no selection, and its stream gate."""
    home = tmp_path_factory.mktemp("own")
    for number in range(9):
        save(study(number), home / f"in/{number}.dcm")
    writer = make_writer(home / "writer")
    with pytest.raises(SystemExit, match="0"):
        main(["draft", str(home / "in"), "--drafter", writer, "--out", str(home / "drafts.csv")])
    gate_for(read_drafts(home / "drafts.csv"), home / "gate.json", is_good, findings={}, confidence="on_average")
    (home / "node.yaml").write_text("models: [{drafter: writer, gate: gate.json}]\nlisten: {host: 127.0.0.1, port: 0}")
    return home


def test_without_a_classifier_a_draft_is_still_protected_and_nothing_is_decided(home, tmp_path):
    cases = {
        "released": [study(30)],
        "draft_unreliable": [study(31)],
        "outside_kind": [study(33, Modality="MG")],
        "outside_age": [study(36, PatientAge="003Y")],
        "blank": [radiograph(np.zeros((64, 64)), StudyInstanceUID="1.37")],
        "not_one_case": [study(39), study(39)],
    }
    for name, images in cases.items():
        for number, image in enumerate(images):
            save(image, tmp_path / f"in/{name}{number}.dcm")
    tally = report_folder(tmp_path / "in", None, tmp_path, drafter=str(home / "writer"), gate=home / "gate.json")
    assert (tally.drafts, tally.unreadable) == ({"released": 1, "withheld": 5}, [])
    for name, (image, *_) in cases.items():
        stem = tmp_path / f"{image.StudyInstanceUID}_writer"
        record = json.loads(Path(f"{stem}.json").read_text())
        codes = {note["code"] for note in (*record["draft_notes"], *record["wording"]["notes"])}
        assert record["draft"]["text"] == CLEAR if name == "released" else name in codes
        assert (record["set"], record["findings"], record["text"]["promises"]) == ([], {}, [])
        assert not record["text"]["condition"]
        assert Note("no_classifier") in record["text"]["notes"]
        assert record["text"]["summary"] == ["Confidence: Non-diagnostic."] * ("non_diagnostic" in codes)
        if name in ("released", "blank"):
            files = {"sr": f"{stem}.sr.dcm", "picture": f"{stem}.picture.dcm"}
            assert_valid(files)
            said = read_sr(dcmread(files["sr"]))
            assert (said["draft"]["text"], said["confidence"]) == (record["draft"]["text"], record["confidence"])


def test_a_ready_score_opens_a_stream_gate_with_a_confidence(home, tmp_path):
    gate = gate_for(read_drafts(home / "drafts.csv"), tmp_path / "gate.json", is_good, findings={}, confidence=0.9)
    drafter = open_scorers([ModelEntry(drafter=str(home / "writer"), gate=gate)])["writer"]
    records = [drafter([home / f"in/{number}.dcm"], None).report.record for number in range(9)]
    assert {one["draft"]["text"] for one in records} == {*TEXTS, None} - {EFFUSION}


def test_a_gate_holds_only_as_it_was_made(home, tmp_path):
    writer, classifier = str(home / "writer"), make_bundle(tmp_path / "classifier", healthy=True)
    drafts = read_drafts(home / "drafts.csv")
    unscoped = gate_for([replace(one, attributes={}) for one in drafts], tmp_path / "a.json", is_good, findings={})
    decided = gate_for([replace(one, calibration="c") for one in drafts], tmp_path / "b.json", is_good, findings={})
    for bundle, drafter, gate, told in (
        (classifier, writer, home / "gate.json", "findings of no calibration"),
        (None, writer, decided, "no classifier's bundle is named"),
        (None, writer, unscoped, "does not record what kind of images"),
        (None, make_writer(tmp_path / "other", "number += 1"), home / "gate.json", "has the fingerprint"),
        (None, "top_class", home / "gate.json", "top_class needs a model"),
        (None, None, None, "needs a model"),
    ):
        with pytest.raises(InputError, match=told):
            report_folder(home / "in", bundle, tmp_path / "out", drafter=drafter, gate=gate)
    assert not (tmp_path / "out").exists()


def test_a_writer_and_a_classifier_each_run_their_own_scripts(home, tmp_path):
    classifier = Path(make_bundle(tmp_path / "classifier", healthy=True))
    (classifier / "scripts").mkdir(exist_ok=True)
    (classifier / "scripts/words.py").write_text("TEXTS = 'not the writer\\'s'")
    file = next(classifier.glob("configs/inference.*"))
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"imports": [*config.get("imports", ()), "$from scripts.words import TEXTS"]}))
    writer = make_writer(tmp_path / "writer", ready=False)
    draft_folder(home / "in", classifier, writer, tmp_path / "drafts.csv")
    drafts = read_drafts(tmp_path / "drafts.csv")
    assert [(one.text, len(one.samples)) for one in drafts] == [(text, 6) for text in TEXTS * 3]
    findings = {"pleural": [], "abnormal": []}
    gate = gate_for(drafts, tmp_path / "gate.json", is_good, labeler="rules", findings=findings)
    tally = report_folder(home / "in", classifier, tmp_path / "out", drafter=writer, gate=gate)
    assert tally.drafts == {"released": 3, "withheld": 6}  # a pneumothorax is ruled out


def test_a_case_gets_the_same_samples_whatever_came_before(home, tmp_path):
    step = "import random, numpy; samples += [str(random.random()), str(numpy.random.rand())]"
    drafter = BundleDrafter(make_writer(tmp_path / "writer", step))
    cases = [[file] for file in sorted((home / "in").iterdir())]
    before = random.getstate(), torch.get_rng_state().tolist()
    drafts = list(map(drafter, cases))
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert len({one.samples for one in drafts}) == len(cases)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(drafter, cases[::-1]))[::-1] == drafts


def test_the_fingerprint_covers_what_the_writer_loads_from_elsewhere(tmp_path):
    writer, source = Path(make_writer(tmp_path / "writer")), tmp_path / "writer-source"
    seen = [BundleDrafter(writer).fingerprint]
    (writer / "models").mkdir()
    (writer / "models/gate.json").write_text('{\n  "format": "gate"\n}')
    assert BundleDrafter(shutil.copytree(writer, tmp_path / "moved")).fingerprint == seen[0]
    for change in (
        lambda: torch.save({"weight": torch.ones(1, 1), "bias": torch.ones(1)}, source / "weights.pt"),
        lambda: (source / "prompt.txt").write_text("Describe it well."),
        lambda: (writer / "scripts/words.py").write_text(f"TEXTS = {TEXTS[::-1]}"),
        lambda: (writer / "models/decoder.onnx").write_text("other weights"),
    ):
        change()
        seen.append(BundleDrafter(writer).fingerprint)
    assert len(set(seen)) == len(seen)


def test_the_fingerprint_covers_a_hub_models_settings_and_tokenizer(tmp_path):
    decoder, tokenizer = new_decoder(TEXTS, width=32, layers=1)
    network = torch.nn.Module()
    network.held = {"decoder": decoder, "tokenizer": tokenizer}

    def digest():
        return Holdings(network, tmp_path, ()).digest

    seen = [digest()]
    decoder.config._name_or_path = "another machine's folder"
    assert digest() == seen[0]
    for change in (
        lambda: setattr(decoder.generation_config, "repetition_penalty", 2.0),
        lambda: setattr(decoder.config, "layer_norm_epsilon", 0.5),
        lambda: setattr(tokenizer, "chat_template", "{{ messages }}"),
        lambda: tokenizer.add_tokens(["hilum"]),
        lambda: next(decoder.parameters()).data.add_(1),
    ):
        change()
        seen.append(digest())
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize(
    ("step", "told"),
    [
        ("raise RuntimeError('out of tokens')", "has no draft: out of tokens"),
        ("raise SystemExit(1)", "has no draft"),
        ("return images", "returned no draft"),
        ("return {'draft': ['a', 'b']}", "returned no draft"),
        ("return {'draft': ['\\ud800']}", "returned no draft"),
        ("return {'draft': ['a'], 'samples': ['b']}", "one list of texts"),
        ("number = ['high']", "returned no draft"),
        ("return {'draft': ['a' * 30_000]}", "longer than the limit"),
        ("torch.nn.Linear(1, 1)(number)", "fingerprint does not cover"),
        ("self.prompt += '!'; samples.append(self.prompt)", "two different drafts"),
    ],
)
def test_a_writer_that_fails_or_returns_something_else_has_no_draft(home, tmp_path, step, told):
    save(study(0), tmp_path / "in/0.dcm")
    tally = draft_folder(tmp_path / "in", None, make_writer(tmp_path / "writer", step), tmp_path / "drafts.csv")
    [error] = tally.unreadable
    assert told in str(error)
    assert [one.text for one in read_drafts(tmp_path / "drafts.csv")] == [""]


def test_check_tries_the_writer(home, tmp_path):
    config = NodeConfig(models=read_config(home / "node.yaml").models, storage=tmp_path, listen={"host": "127.0.0.1"})
    said = [one for one in check_node(config) if one.subject == "model writer"]
    assert {one.level for one in said} == {"ok"}
    assert any("no classifier" in one.text for one in said)
    with pytest.raises(ValueError, match="give a bundle, a drafter"):
        ModelEntry(name="empty")


def test_the_node_and_its_dashboard_work_without_a_classifier(home, tmp_path):
    scorers = open_scorers(read_config(home / "node.yaml").models)
    with running_rig(tmp_path, scorers, write_users(tmp_path / "users.yaml")) as rig, rig.client() as jane:
        jane.log_in("jane")
        released, withheld = (rig.score(study(number), drawn=True) for number in (30, 31))
        outside = rig.score(study(33, Modality="MG"))
        assert [read_sr(rig.sr(one))["draft"]["text"] for one in (released, withheld, outside)] == [CLEAR, None, None]
        pages = ["/", "/review", "/review/drawn", "/studies", "/queue", "/coverage", "/alarms", "/calibrations"]
        assert {jane.get(page).status_code for page in (*pages, f"/studies/{outside}")} == {200}
        assert f"/studies/{released}" in jane.get("/?only=drafted").text
        assert f"/studies/{withheld}" in jane.get("/review?only=drafts").text
        assert '/label"' not in jane.get("/review/drawn").text + jane.get(f"/studies/{released}").text
        assert (
            jane.form(f"/studies/{withheld}", "/review")(text=CLEAR, verdict="approve", urgency="none").status_code
            == 303
        )
        assert rig.sr(withheld).VerificationFlag == "VERIFIED"
        assert_valid(rig.current(withheld)[1])

        row, files = rig.current(released)
        assert "writer" in "".join(study_lines(history(rig.ledger.engine, released)))
        withdrawn = rig.reporter.scorers["writer"].withdraw(row.record, files["sr"], "It has changed.")
        assert (withdrawn.report.record["draft"], withdrawn.report.record["confidence"]) == (None, "non_diagnostic")
        assert_valid(withdrawn.write(tmp_path / "withdrawn"))
        with pytest.raises(InputError, match="only its gate is calibrated"):
            propose(rig.ledger.engine, None, "jane")

        file = save(study(42), tmp_path / "cut.dcm")
        cut_off = rig.reporter.scorers["writer"].expecting(released, Due(objects=1))([file], None)
        assert cut_off.incomplete
        assert not cut_off.report.record["draft"]["released"]

        watch = Watcher(rig.ledger.engine, rig.reporter.scorers["writer"].monitor_id)
        for number in range(100, 220, 3):  # only the drafts that the writer doubts
            rig.score(study(number))
            watch()
            if monitoring_status(rig.ledger.engine)[0]["alarms"]:
                break
        row, _ = rig.current(rig.score(study(300)))
        assert row.record["draft"]["notes"] == [Note("drafts_suspended")]
        assert {jane.get(page).status_code for page in pages} == {200}
        assert f"/studies/{released}" in jane.get("/?only=in_alarm").text
