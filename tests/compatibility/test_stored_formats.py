"""What each format version's release wrote still gives the same answers. If one of these fails, mend the code."""

import json
import re
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path
from time import monotonic, sleep

import httpx2
import pytest
from pydicom import dcmread
from pynetdicom import AE, AllStoragePresentationContexts, evt

from monai_conformal import Calibration, Gate, InputError, apply_gate, read_sr
from monai_conformal.cli import main
from monai_conformal.gate.policy import as_gate_policy
from monai_conformal.node.config import read_config
from monai_conformal.node.service import running_node
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.pipeline.study import open_model, report_study
from monai_conformal.tasks import as_policy
from monai_conformal.web.server import dashboard

CALIBRATION, LEDGER = "bundle/models/calibration.json", "storage/ledger/ledger.sqlite"
GATE_IDS = {"batch": "104a27499f19", "stream": "032d3cacae53"}
PREDICT = f"predict scores.csv --calibration {CALIBRATION}"


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("v[0-9]*")), ids=lambda folder: folder.name)
def in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "moved"))
    shutil.unpack_archive("storage.tar.xz", filter="data")


def run(line, status=0):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    assert stop.value.code == status


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def sql(statement):
    with closing(sqlite3.connect(LEDGER)) as ledger, ledger:
        return ledger.execute(statement).fetchall()


def reports_in(folder):
    records = (json.loads(file.read_text()) for file in Path(folder).rglob("*.json"))
    return {record["study_uid"]: record for record in records}


def answers(record):
    """Without times, UIDs and wording, which may change."""
    told = {key: record[key] for key in ("model", "calibration", "set", "findings", "confidence")}
    draft = {key: record["draft"][key] for key in ("released", "text", "gate", "drafter")}
    return told | {"draft": draft, "decisions": without_wording(record["decisions"])}


def without_wording(records):
    return [record | {"notes": len(record["notes"])} for record in records]


def node_config(pacs):
    (file := Path("node.yaml")).write_text(file.read_text().replace("PACS_PORT", str(pacs)))
    return read_config(file)


@contextmanager
def pacs():
    stored, entity = [], AE("PACS")
    entity.supported_contexts = AllStoragePresentationContexts
    handlers = [(evt.EVT_C_STORE, lambda event: stored.append(event.dataset) or 0)]
    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
    try:
        yield server.server_address[1], stored
    finally:
        server.shutdown()


def wait_until_idle(node):
    deadline = monotonic() + 90
    while not node.is_idle():
        assert monotonic() < deadline, "the work was not finished"
        sleep(0.05)


def test_a_calibration_gives_the_same_decisions(capsys):
    expected = lines(Path("decisions.jsonl").read_text())
    assert {one["findings"]["abnormal"] for one in expected} == {"ruled_in", "ruled_out", "undetermined"}
    run(PREDICT)
    assert without_wording(lines(capsys.readouterr().out)) == without_wording(expected)
    calibration = Calibration.load(CALIBRATION)
    assert calibration.outlier_above is not None
    assert calibration.policy == as_policy("policy.yaml")
    assert {record["calibration"] for record in reports_in("reports").values()} == {calibration.id}


@pytest.mark.parametrize("mode", ["batch", "stream"])
def test_a_gate_gives_the_same_answers_unless_its_labeler_was_corrected(mode, capsys):
    earlier, gate = lines(Path(f"releases-{mode}.jsonl").read_text()), Gate.load(f"gate-{mode}.json")
    if gate.format_version > 1:
        assert without_wording([one.record() for one in apply_gate(gate, "drafts.csv")]) == without_wording(earlier)
        return
    assert (gate.id, gate.policy) == (GATE_IDS[mode], as_gate_policy(f"gate-{mode}.yaml"))
    run(f"gate apply drafts.csv --gate gate-{mode}.json")
    output = capsys.readouterr()
    assert [(one["id"], one["released"]) for one in lines(output.out)] == [(one["id"], False) for one in earlier]
    assert all("gate calibrate" in told for told in (output.err, *(one["notes"][0] for one in lines(output.out))))

    # But for the labeler's name, it still gives the same answers.
    tools = gate.examiner().tools
    renewed = apply_gate(gate.model_copy(update={"tools": tools}), "drafts.csv")
    assert without_wording([one.record() for one in renewed]) == without_wording(earlier)


def test_a_bundle_gives_the_same_reports_with_every_key():
    run("report storage/images --bundle bundle --drafter top_class --gate bundle --out again")
    earlier, again = reports_in("reports"), reports_in("again")
    assert earlier.keys() == again.keys()
    for study, record in earlier.items():
        assert answers(again[study]) == answers(record)
        assert again[study].keys() >= record.keys()
        assert all(again[study][key].keys() >= record[key].keys() for key in ("text", "draft", "instances"))
        for case, chances in record["probabilities"].items():
            assert again[study]["probabilities"][case] == pytest.approx(chances, abs=1e-4)


def test_a_json_report_can_be_replaced_unless_it_is_newer():
    image = min(Path("storage/images").rglob("*.dcm"))
    record, scoring = reports_in("reports")[dcmread(image).StudyInstanceUID], open_model("bundle")
    replacement = report_study(*scoring, [image], record).report.record()
    assert (replacement["revision"], replacement["replaces"]["instances"]) == (2, record["instances"])
    [refusal] = report_study(*scoring, [image], record | {"format_version": 99}).unreadable
    assert "report to replace has format version 99" in str(refusal)


def test_a_node_finishes_the_work_of_one_that_was_killed():
    assert sql("SELECT state FROM studies ORDER BY id") == [("done",), ("queued",), ("queued",), ("waiting",)]
    # Since version 3 a node starts on the next study before it has finished one.
    unfinished = sql("SELECT status FROM workflow_status WHERE status <> 'SUCCESS' ORDER BY status")
    assert unfinished in ([("ENQUEUED",), ("PENDING",)], [("PENDING",)] * 2)
    assert sql("SELECT state FROM deliveries") == [("pending",)] * 2
    assert_a_node_finishes_the_work()


def assert_a_node_finishes_the_work():
    [written] = map(dcmread, Path("storage/reports").rglob("*.sr.dcm"))
    expected = reports_in("reports")

    with pacs() as (port, stored):
        config = node_config(port)
        with running_node(config, open_scorers(config.models)) as node:
            wait_until_idle(node)
            with dashboard(config, config.web, node.ledger) as address:
                pages = visit(address, ["/", "/review", "/coverage", "/alarms", "/actions", "/studies/1"])
    assert [page.status_code for page in pages] == [200] * 6

    finished = reports_in("storage/reports")
    assert {study: answers(one) for study, one in finished.items()} == {
        study: answers(one) for study, one in expected.items()
    }
    srs = [dataset for dataset in stored if dataset.Modality == "SR"]
    assert (len(stored), len(srs)) == (8, 4)
    assert written.SOPInstanceUID in [sr.SOPInstanceUID for sr in srs]
    assert {sr.StudyInstanceUID: read_sr(sr)["findings"] for sr in srs} == {
        study: one["findings"] for study, one in expected.items()
    }


def visit(address, pages):
    with httpx2.Client(base_url=address, trust_env=False, timeout=60) as client:
        csrf = re.search(r'name="csrf" value="(\w+)"', client.get("/login").text)[1]
        client.post("/login", data={"csrf": csrf, "login": "jane", "password": "correct horse battery"})
        return [client.get(page) for page in pages]


@pytest.mark.parametrize(
    ("file", "command"), [(CALIBRATION, PREDICT), ("gate-batch.json", "gate apply drafts.csv --gate gate-batch.json")]
)
def test_a_newer_file_is_refused_by_name(file, command, capsys):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | {"format_version": 99, "new_key": 1}))
    run(command, status=1)
    assert re.fullmatch(rf"Error: {file} has format version 99, .* Upgrade monai-conformal.\n", capsys.readouterr().err)


def test_a_newer_ledger_is_refused_by_name_and_left_as_it_is(capsys):
    sql("UPDATE alembic_version SET version_num = '99'")
    before, message = Path(LEDGER).read_bytes(), "ledger.sqlite has format version 99, .* Upgrade monai-conformal"
    with pacs() as (port, _), pytest.raises(InputError, match=message), running_node(node_config(port), {}):
        pass
    run("status --config node.yaml", status=1)
    assert re.search(message, capsys.readouterr().err)
    assert Path(LEDGER).read_bytes() == before
