"""The same as test_stored_formats.py for a regression, a segmentation, labels per finding and a drafter on its own."""

import json
import shutil
from pathlib import Path

import pytest
from pydicom import dcmread

from monai_conformal import Calibration, Gate, apply_gate, read_sr
from monai_conformal.node.config import read_config
from monai_conformal.node.service import running_node
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.tasks import as_policy
from monai_conformal.web.server import dashboard
from tests.compatibility.test_stored_formats import lines, run, sql, visit, wait_until_idle, without_wording

CALIBRATED = ("findings", "regression", "segmentation")
FOLDERS = sorted(tasks.parent for tasks in Path(__file__).parent.glob("v[0-9]*/tasks"))


@pytest.fixture(autouse=True, params=FOLDERS, ids=lambda folder: folder.name)
def in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "moved") / "tasks")
    shutil.unpack_archive("storage.tar.xz", filter="data")


def assert_holds(now, earlier):
    """Keys may be added, UIDs are made anew, and a network's last digits differ between machines."""
    if isinstance(earlier, dict):
        for key in earlier:
            assert_holds(now[key], earlier[key])
    elif isinstance(earlier, list):
        for pair in zip(now, earlier, strict=True):
            assert_holds(*pair)
    elif not str(earlier).startswith("2.25."):
        assert now == (pytest.approx(earlier, rel=1e-4, abs=1e-4) if isinstance(earlier, float) else earlier)


def reports_in(folder):
    files = Path(folder).rglob("*.json")
    return {record["model"]["name"]: record for record in (json.loads(file.read_text()) for file in files)}


@pytest.mark.parametrize("name", CALIBRATED)
def test_a_calibration_gives_the_same_decisions(name, capsys):
    expected = lines(Path(f"{name}.jsonl").read_text())
    assert {"ruled_in", "ruled_out"} <= {state for one in expected for state in one["findings"].values()}
    run(f"predict {name}.csv --calibration {name}.json")
    assert_holds(without_wording(lines(capsys.readouterr().out)), without_wording(expected))
    calibration = Calibration.load(f"{name}.json")
    assert calibration.policy.findings == as_policy(f"{name}.yaml").findings
    assert calibration.id in {record["calibration"] for record in reports_in("storage/reports").values()}


def test_an_on_average_gate_gives_the_same_answers():
    expected, gate = lines(Path("writer.jsonl").read_text()), Gate.load("writer.json")
    assert {one["released"] for one in expected} == {True, False}
    assert_holds(without_wording([one.record() for one in apply_gate(gate, "writer.csv")]), without_wording(expected))
    assert gate.id == reports_in("storage/reports")["writer"]["draft"]["gate"]


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("tiny", "--bundle ../bundle --calibration findings.json"),
        ("age", "--bundle regression --calibration regression.json"),
        ("masks", "--bundle segmentation --calibration segmentation.json"),
        ("writer", "--drafter writer --gate writer.json"),
    ],
    ids=[*CALIBRATED, "writer"],
)
def test_a_bundle_gives_the_same_report_with_every_key(name, model):
    run(f"report storage/images {model} --out again")
    earlier, again = reports_in("storage/reports")[name], reports_in("again")[name]
    assert again.keys() >= earlier.keys()
    assert_holds(without_wording(again["decisions"]), without_wording(earlier["decisions"]))
    for key in earlier.keys() & {"model", "calibration", "findings", "confidence", "interval", "structures"}:
        assert_holds(again[key], earlier[key])
    for key in ("released", "text", "gate", "drafter") if earlier["draft"] else ():
        assert again["draft"][key] == earlier["draft"][key]

    srs = {sr.SOPInstanceUID: sr for sr in map(dcmread, Path("storage/reports").rglob("*.sr.dcm"))}
    [written] = (sr for uid, sr in srs.items() if uid in json.dumps(earlier["instances"]))
    now, read = read_sr(dcmread(next(Path("again").glob("*.sr.dcm")))), read_sr(written)
    for key in ("findings", "confidence", "estimate", "interval", "unit", "structures"):
        assert_holds(now[key], read[key])


def test_a_node_shows_its_labels_and_keeps_its_decisions():
    config = read_config(Path("node.yaml"))
    with running_node(config, open_scorers(config.models)) as node:
        for study in (1, 2):
            run(f"retry --study {study} --config node.yaml")
        wait_until_idle(node)
        with dashboard(config, config.web, node.ledger) as address:
            coverage = [f"/coverage?model={name}" for name in CALIBRATED]
            pages = visit(address, ["/", "/studies/1", "/studies/2", *coverage])
    assert [page.status_code for page in pages] == [200] * 6
    # A reworded note makes a new revision, which must decide the same.
    decided = "SELECT DISTINCT model, calibration, json_extract(record, '$.findings', '$.confidence') FROM reports"
    assert len(sql(decided)) == 4
    assert sql("SELECT state FROM studies") == [("done",)] * 2
    labelled = "SELECT json_extract(counts, '$.labelled') FROM tallies WHERE \"group\" = 'all patients'"
    assert sql(labelled).count((1,)) == len(CALIBRATED)
