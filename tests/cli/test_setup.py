"""From a bundle that knows nothing of us to reports, by the commands alone."""

import csv
import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, uid
from pynetdicom import AE, _config
from pynetdicom.acse import ACSE

from monai_conformal.cli import main
from monai_conformal.gate.drafts import read_drafts
from monai_conformal.models.bundle import shipped_folder
from monai_conformal.models.model import Model
from monai_conformal.node.config import read_config
from monai_conformal.node.service import running_node
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.reports.formats.sr_reader import read_sr
from monai_conformal.tasks import as_policy
from tests.foreign_bundles import dicom_of, make_foreign, picture, run_stock
from tests.node.peers import eventually, free_port, store
from tests.node.send.test_transports import web_server
from tests.pipeline.test_drafts import gate_for
from tests.postgresql import running_postgresql
from tests.tiny_bundle import make_bundle
from tests.volumes import VIEWS, make_volume_bundle

BREAST = shipped_folder("bundles") / "breast_density"
VERIFICATION = "1.2.840.10008.1.1"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """What a command printed. It must end with `code`."""
    monkeypatch.chdir(tmp_path)

    def command(line, code=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        said = "".join(capsys.readouterr())
        assert stop.value.code == code, said
        return said

    return command


def calibrate_on_simulated(run, task, **attributes):
    """Scores like those of scores.csv, each labelled by a draw from its own probabilities."""
    first = next(csv.DictReader(Path("scores.csv").read_text(encoding="utf-8-sig").splitlines()))
    names = [name.removeprefix("logit_") for name in first if name.startswith("logit_")]
    attributes |= {name: cell for name, cell in first.items() if name.startswith("scope_")}
    random = np.random.default_rng(0)
    with Path("many.csv").open("w") as file:
        table = csv.writer(file)
        table.writerow(["id", "patient_id", "label", "model", *attributes, *(f"logit_{name}" for name in names)])
        for row, logits in enumerate(3 * random.normal(size=(400, len(names)))):
            has = logits + random.logistic(size=len(names)) > 0
            top = names[(logits + random.gumbel(size=len(names))).argmax()]
            label = "|".join(np.array(names)[has]) if task == "multilabel" else top
            label = ("yes" if has[0] else "no") if len(names) == 1 else label
            table.writerow([row, row, label, first["model"], *attributes.values(), *logits])
    run("calibrate many.csv --policy policy.yaml --out calibration.json")


def reports(folder):
    return {
        record["study_uid"]: record for record in (json.loads(file.read_text()) for file in Path(folder).glob("*.json"))
    }


@pytest.mark.parametrize("task", ["multiclass", "ordinal", "multilabel", "binary"])
def test_infer_report_and_the_node_agree_on_a_foreign_bundle(run, task):
    names = {"classes": ["ill"], "outputs": 1} if task == "binary" else {}
    make_foreign("theirs", **names)
    files = [dicom_of(seed, f"dicom/{seed}", inverted=seed % 2) for seed in range(6)]
    run("init theirs")
    text = Path("policy.yaml").read_text().replace("#  loader:", "  loader:").replace("#  outputs:", "  outputs:")
    Path("policy.yaml").write_text(text.replace("task: multiclass", f"task: {task.replace('binary', 'multiclass')}"))
    run("infer dicom --bundle theirs --policy policy.yaml --out scores.csv")
    calibrate_on_simulated(run, task, sex="F")
    run("predict scores.csv --calibration calibration.json --out decisions.jsonl")
    run("report dicom --bundle theirs --calibration calibration.json --out reports")
    Path("node.yaml").write_text(
        Path("node.yaml").read_text().replace("11112", "0").replace("seconds: 5", "seconds: 0")
    )
    said = run("check --config node.yaml")
    assert "sex M" in said
    assert "only within this scope: modality CR; body part CHEST" in said

    decided = {one["id"]: one for one in map(json.loads, Path("decisions.jsonl").read_text().splitlines())}
    reported = reports("reports")
    assert len({tuple(record["set"]) for record in reported.values()}) > 1
    for record in reported.values():
        (own,) = record["decisions"]
        assert (own["set"], own["findings"]) == tuple(decided[own["id"]][key] for key in ("set", "findings"))
        if task == "ordinal":
            assert "".join(sorted(record["set"])) in "ABCD"
        if task == "multilabel":
            assert set(record["set"]) == {name for name, state in record["findings"].items() if state != "ruled_out"}
    assert len([read_sr(dcmread(file)) for file in Path("reports").glob("*.sr.dcm")]) == 6

    if task in ("ordinal", "multilabel"):
        config = read_config(Path("node.yaml"))
        with running_node(config, open_scorers(config.models)) as node:
            store(node.port, *files[:2])
            eventually(node.is_idle)
        served = [json.loads(file.read_text()) for file in Path("node-data/reports").rglob("*.json")]
        assert [one["decisions"] for one in served] == [reported[one["study_uid"]]["decisions"] for one in served]
        assert len(served) == 2


def test_settings_that_infer_was_not_given_are_refused_in_reports(run):
    make_foreign("theirs")
    dicom_of(0, "dicom/0")
    assert "set model.loader" in run("infer dicom --bundle theirs --out scores.csv")
    Path("policy.yaml").write_text("alpha: 0.1\nmodel: {loader: grey}")
    calibrate_on_simulated(run, "multiclass")
    assert "the same policy" in run("report dicom --bundle theirs --calibration calibration.json --out reports", 1)


def test_a_calibration_on_pictures_serves_dicom_only_once_the_loader_is_set(run):
    root = make_foreign("theirs").resolve()
    dicom_of(0, "dicom/0", inverted=True)
    Path("png").mkdir()
    Image.fromarray(picture(0)).save("png/0.png")
    Path("labels.csv").write_text("id\n0.png")
    infer = "infer png --bundle theirs --policy policy.yaml --labels labels.csv --out scores.csv"
    report = "report dicom --bundle theirs --calibration calibration.json --out reports"
    Path("policy.yaml").write_text("alpha: 0.1")
    assert "set model.loader" in run(infer)
    calibrate_on_simulated(run, "multiclass")
    assert "from PNG or JPEG" in run(report, 1)
    run_stock(root, shipped_folder("configs") / "predict.yaml", **{"dataset::data": [{"image": "png/0.png"}]}).run()
    assert len(Path("conformal/decisions.jsonl").read_text().splitlines()) == 1
    Path("policy.yaml").write_text("alpha: 0.1\nmodel: {loader: grey}")
    assert "Warning" not in run(infer)
    calibrate_on_simulated(run, "multiclass")
    assert "does not record what kind of images it saw" in run(report, 1)
    Path("policy.yaml").write_text("alpha: 0.1\nmodel: {loader: grey, selection: {modality: CR}}")
    calibrate_on_simulated(run, "multiclass")
    run(report)


def mammograms(study, views=VIEWS, **tags):
    for place, name in enumerate(views):
        side, view = name.split()
        common = {"Modality": "MG", "SOPClassUID": uid.DigitalMammographyXRayImageStorageForPresentation}
        common |= {
            "StudyInstanceUID": f"1.2.{study}",
            "PatientID": f"P{study}",
            "PatientName": "A^B",
            "EthnicGroup": "Asian",
        }
        file = f"dicom/{study}/{uid.generate_uid()}"
        dicom_of(10 * study + place, file, **common | {"ImageLaterality": side, "ViewPosition": view} | tags)


@pytest.mark.usefixtures("own_imports")
def test_breast_density_grades_the_four_views_as_one_study(run):
    root = make_foreign("zoo", "jpeg_sigmoids_no_run", metadata={"name": "Breast density classification"}).resolve()
    for study in (1, 2):
        mammograms(study)
    mammograms(1, SOPClassUID=uid.DigitalMammographyXRayImageStorageForProcessing)
    run("init zoo")
    assert as_policy("policy.yaml") == as_policy(BREAST / "policy.yaml")
    said = run("infer dicom --bundle zoo --policy policy.yaml --out scores.csv")
    assert "Skipped 4 files: presentation intent is not FOR PRESENTATION" in said
    Path("each.yaml").write_text("alpha: 0.1\nmodel: {selection: {presentation_intent: FOR PRESENTATION}}")
    run("infer dicom/1 --bundle zoo --policy each.yaml --out each.csv")
    study, *views = (
        [float(row[f"logit_{name}"]) for name in "ABCD"]
        for table in ("scores.csv", "each.csv")
        for row in csv.DictReader(Path(table).read_text(encoding="utf-8-sig").splitlines())
        if row["study_uid"] == "1.2.1"
    )
    assert len(views) == 4
    assert study == pytest.approx(np.mean(views, axis=0), abs=1e-5)

    calibrate_on_simulated(run, "ordinal", ethnicity="Asian")
    run_stock(root, shipped_folder("configs") / "predict.yaml", BREAST / "configs/overlay.yaml").run()
    mammograms(3, VIEWS[:3])
    assert "R MLO is missing" in run("report dicom --bundle zoo --calibration calibration.json --out reports", 1)
    reported = reports("reports")
    assert (reported["1.2.3"]["confidence"], reported["1.2.3"]["findings"]) == (
        "non_diagnostic",
        {"extremely_dense": "undetermined"},
    )
    assert reported["1.2.1"]["decisions"][0]["group"] == {"ethnicity": "Asian"}
    assert {key: one["set"] for key, one in reports("conformal").items()} == {
        key: reported[key]["set"] for key in ("1.2.1", "1.2.2")
    }
    codes = {str(one.value) for file in Path("reports").glob("*.sr.dcm") for one in dcmread(file).iterall()}
    assert {"129716005", "129717001", "129718006", "129719003"} <= codes
    assert "README.md" in run("infer dicom --bundle breast_density --out scores.csv", 1)


@pytest.mark.parametrize("classes", [[], ["no", "a: b # c", "1.50", '"é$x"']])
def test_what_init_writes_loads_and_replaces_nothing(run, classes):
    make_foreign("#1:theirs", classes=classes)
    run("init #1:theirs --out site")
    assert as_policy("site/policy.yaml").class_names == tuple(classes)
    assert Path(read_config(Path("site/node.yaml")).models[0].bundle).samefile("#1:theirs")
    Path("site/policy.yaml").unlink()
    Path("site/node.yaml").write_text("mine")
    assert "node.yaml would be replaced" in run("init #1:theirs --out site", 1)
    assert [file.read_text() for file in Path("site").iterdir()] == ["mine"]


def test_init_starts_from_a_shipped_bundles_policy_and_calibration(run):
    run("init chest_xray")
    assert as_policy("policy.yaml") == as_policy(shipped_folder("bundles") / "chest_xray/policy.yaml")
    assert read_config(Path("node.yaml")).models == read_config(None).models


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_bundle(tmp_path_factory.mktemp("tiny"))


def checked(run, code, model, **keys):
    Path("node.yaml").write_text(json.dumps({"listen": {"port": 0}, "models": [model], **keys}, default=str))
    said = run("check --config node.yaml", code)
    assert not Path("node-data").exists()
    return said


@contextmanager
def pacs(*sop_classes):
    peer = AE("PACS")
    peer.require_called_aet = True
    for one in (VERIFICATION, *sop_classes):
        peer.add_supported_context(one)
    server = peer.start_server(("127.0.0.1", 0), block=False)
    try:
        yield {"ae_title": "PACS", "host": "127.0.0.1", "port": server.server_address[1]}
    finally:
        server.shutdown()


def test_check_tries_every_destination(run, tiny, monkeypatch):
    monkeypatch.setattr(_config, "UNRESTRICTED_STORAGE_SERVICE", False)  # an earlier test's listener switches it on
    with pacs(uid.Comprehensive3DSRStorage) as peer, web_server([], 400) as web:
        assert "Problems: 0. Warnings: 0." in checked(
            run, 0, {"bundle": tiny}, destinations=[peer | {"kinds": "sr"}, web]
        )
        with web_server([], 401) as locked, web_server([], 200, "<html>") as login:
            bad = [peer, peer | {"ae_title": "OTHER"}, peer | {"port": free_port()}, locked, login]
            said = checked(run, 1, {"bundle": tiny}, destinations=bad)
    for cause in (
        "Secondary Capture",
        "turned CONFORMAL away",
        "does not answer",
        "HTTP 401",
        "not that of a DICOMweb",
    ):
        assert cause in said, said


def test_a_rejection_is_told_however_soon_it_comes(run, tiny, monkeypatch):
    send = ACSE.send_request

    def send_and_dawdle(self):
        send(self)
        eventually(lambda: self.socket._ready.is_set() and not self.socket._is_connected)

    monkeypatch.setattr(ACSE, "send_request", send_and_dawdle)
    with pacs() as peer:
        said = checked(run, 1, {"bundle": tiny}, destinations=[peer | {"ae_title": "OTHER"}])
    assert "turned CONFORMAL away (Called AE title not recognised)" in said


def test_check_passes_a_volume_model_and_a_gate_of_its_own_calibration(run):
    assert "scores a synthetic DICOM case" in checked(run, 0, {"bundle": make_volume_bundle(Path("ct"))})
    make_foreign("theirs", "val_handlers_one_hot")
    for seed in range(3):
        dicom_of(seed, f"dicom/{seed}")
    Path("policy.yaml").write_text("alpha: 0.1")
    run("infer dicom --bundle theirs --out scores.csv")
    calibrate_on_simulated(run, "multiclass")
    run("draft dicom --bundle theirs --calibration calibration.json --drafter top_class --out drafts.csv")
    gate = gate_for(read_drafts(Path("drafts.csv")), Path("gate.json"), bool, mode="stream", findings={})
    entry = {"bundle": "theirs", "calibration": "calibration.json", "drafter": "top_class", "gate": gate}
    assert "is for this calibration and the drafter top_class" in checked(run, 0, entry)


def test_check_logs_in_to_postgresql(run, tiny):
    with running_postgresql() as server:
        url = server.new_database()
        assert "The database answers" in checked(run, 0, {"bundle": tiny}, database=str(url))
        assert "PROBLEM  storage" in checked(run, 1, {"bundle": tiny}, database=str(url.set(database="absent")))


def test_check_finds_what_would_stop_the_node(run, tiny):
    other = make_bundle("other", seed=1)
    assert "is for model" in checked(run, 1, {"bundle": tiny, "calibration": other / "models/calibration.json"})
    assert "is decided by" in checked(run, 1, {"bundle": tiny, "drafter": "top_class", "gate": "chest_xray"})
    shutil.rmtree(other / "models")
    said = checked(run, 1, {"bundle": other, "calibration": tiny / "models/calibration.json"}, storage="node.yaml/data")
    assert "model.pt" in said
    assert "can't be written" in said


def test_check_fails_if_nothing_is_promised_or_dicom_does_not_get_through(run):
    make_foreign("theirs", "mask_and_scripts")
    Path("policy.yaml").write_text("alpha: 0.001")
    Path("scores.csv").write_text("model,logit_A,logit_B,logit_C,logit_D\n,0,0,0,0")
    calibrate_on_simulated(run, "multiclass")
    entry = {"bundle": "theirs", "calibration": "calibration.json"}
    assert "names no model" in checked(run, 1, entry)
    Path("scores.csv").write_text(f"model,logit_A,logit_B,logit_C,logit_D\n{Model('theirs').fingerprint},0,0,0,0")
    calibrate_on_simulated(run, "multiclass")
    assert "has no selection" in checked(run, 1, entry)
    said = checked(run, 1, entry | {"select": {"modality": "CR"}})
    for cause in ("No group has enough cases", "The synthetic test case could not be preprocessed"):
        assert cause in said, said
