"""A ledger that is lost is refused, and `recover` brings the node back."""

import shutil
from pathlib import Path

import pytest
from pydicom import dcmread

from monai_conformal.cli import ledger as operating
from monai_conformal.errors import InputError
from monai_conformal.node.config import NodeConfig, Retention, read_config
from monai_conformal.node.recovery import recover
from monai_conformal.node.service import running_node
from monai_conformal.node.store.database import database_url, open_database, open_ledger
from monai_conformal.node.store.patients import patients_of
from monai_conformal.node.store.retention import sweep
from monai_conformal.node.store.schema import reports, runs, studies
from monai_conformal.node.store.spool import Spool
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.reports.formats.sr_forms import predecessors
from monai_conformal.web.server import dashboard
from tests.compatibility.test_stored_formats import pacs, visit
from tests.images import radiograph, save
from tests.node.peers import eventually, rows, store
from tests.tiny_bundle import make_bundle
from tests.volumes import ct_series, make_volume_bundle, saved

NODE_FILE, LEDGER = Path("node.yaml"), Path("storage/ledger/ledger.sqlite")


@pytest.fixture
def received(tmp_path, monkeypatch):
    """A killed node's storage: one report that was never sent, and three studies that were never scored."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "compatibility" / "v1", tmp_path / "node"))
    shutil.unpack_archive("storage.tar.xz", filter="data")
    with pacs() as (port, received):
        text = NODE_FILE.read_text().replace("PACS_PORT", str(port)).replace("quiet_seconds: 1", "quiet_seconds: 0")
        NODE_FILE.write_text(text.replace("{bundle: bundle,", "{bundle: bundle, name: renamed,"))
        yield received


def run_node(*files):
    config = read_config(NODE_FILE)
    with running_node(config, open_scorers(config.models)) as node:
        if files:
            store(node.port, *files)
        eventually(node.is_idle)
        with dashboard(config, config.web, node.ledger) as address:
            assert {page.status_code for page in visit(address, ["/", "/review", "/studies/1"])} == {200}
        return {table.name: rows(node.ledger, table, *columns) for table, *columns in TABLES}


TABLES = [(studies, "id", "uid"), (reports, "study", "model"), (runs, "study", "state")]


def srs(received):
    return [dataset for dataset in received if dataset.Modality == "SR"]


def lose_ledger():
    for file in LEDGER.parent.glob("ledger.sqlite*"):
        file.unlink()


def another_image(study_uid):
    image = next(one for one in map(dcmread, Path("storage/images").glob("*/*")) if one.StudyInstanceUID == study_uid)
    image.SOPInstanceUID += "1"
    image.save_as("late.dcm")
    return "late.dcm"


@pytest.mark.parametrize("harm", ["gone", "empty", "no journal", "damaged", "empty database"])
def test_a_lost_ledger_is_refused_until_it_is_recovered(received, harm, request):
    [waiting] = map(dcmread, Path("storage/reports").rglob("*.sr.dcm"))
    if harm == "empty":
        LEDGER.write_bytes(b"")
    elif harm == "no journal":
        Path(f"{LEDGER}-wal").unlink()
    else:
        lose_ledger()
    if harm == "damaged":
        LEDGER.write_bytes(bytes(8192))
    if harm == "empty database":
        Spool(Path("storage")).write_mark("of-a-database-that-was-dropped")
        NODE_FILE.write_text(f"{NODE_FILE.read_text()}database: {request.getfixturevalue('postgresql')}\n")
    for _ in range(2):  # a refusal leaves nothing that the next start would take for a ledger
        with pytest.raises(InputError, match="run `monai-conformal recover`"), running_node(read_config(NODE_FILE), {}):
            pass
    for _ in range(2):
        operating.recover(NODE_FILE)
    with open_ledger(read_config(NODE_FILE)) as recovered:
        patients = patients_of(recovered.engine, [1, 2, 3, 4])
    assert (len(patients), patients[1].name, patients[1].id) == (4, waiting.PatientName, waiting.PatientID)
    ledger = run_node()
    assert ledger["studies"][0] == (1, waiting.StudyInstanceUID)
    assert sorted(ledger["reports"]) == [(number, "renamed") for number in (1, 2, 3, 4)]
    assert len({sr.StudyInstanceUID for sr in srs(received)}) == len(srs(received)) == 4
    assert waiting.SOPInstanceUID in [sr.SOPInstanceUID for sr in srs(received)]
    if harm == "damaged":
        assert [file.read_bytes() for file in LEDGER.parent.glob("set-aside-*/*")] == [bytes(8192)]
        run_node(another_image(waiting.StudyInstanceUID))
        assert [one.sop_instance_uid for one in predecessors(srs(received)[-1])] == [waiting.SOPInstanceUID]


def test_a_ledger_from_a_backup_catches_up_and_nothing_is_reported_twice(received):
    lose_ledger()
    config = read_config(NODE_FILE)
    with open_database(database_url(config)):
        pass
    with pytest.raises(InputError, match="older than some"), running_node(config, {}):
        pass
    operating.recover(NODE_FILE)
    shutil.copy(LEDGER, "backup")
    run_node()
    before = run_node(another_image(srs(received)[0].StudyInstanceUID))
    sent = {sr.SOPInstanceUID for sr in srs(received)}
    lose_ledger()
    shutil.copy("backup", LEDGER)
    operating.recover(NODE_FILE)
    after = run_node()
    assert (after["studies"], sorted(after["reports"])) == (before["studies"], sorted(before["reports"]))
    assert {sr.SOPInstanceUID for sr in srs(received)} == sent


def test_a_late_image_is_not_taken_for_a_study_whose_images_were_deleted(received):
    lose_ledger()
    operating.recover(NODE_FILE)
    (_, first), *_ = run_node()["studies"]
    late, config = another_image(first), read_config(NODE_FILE)
    with running_node(config, {}) as node:
        sweep(node.ledger, Spool(config.storage), Retention(days=1e-9))
    assert not list(Path("storage/images").iterdir())
    lose_ledger()
    received.clear()
    operating.recover(NODE_FILE)
    assert (1, "failed") in run_node(late)["runs"]
    assert {sr.StudyInstanceUID for sr in srs(received)} == {first}  # the withdrawal, and no old report


def test_a_series_without_a_report_counts_as_cut_off(tmp_path):
    config = NodeConfig(storage=tmp_path / "storage")
    (spool := Spool(config.storage)).prepare()
    for study, modality in [("1.2", "CT"), ("1.3", "CR")]:
        keys = {"StudyInstanceUID": study, "SeriesInstanceUID": f"{study}.4", "Modality": modality}
        image = radiograph(**keys, ImagePositionPatient=[0, 0, 0])
        spool.keep_image(save(image, tmp_path / "file"), spool.image_path(study, image.SOPInstanceUID))
    assert recover(config, {}, "jane").to_score == 2
    with open_ledger(config) as ledger:
        assert {ledger.due(number).series for number in (1, 2)} == {frozenset({"1.2.4"}), frozenset()}


def test_a_study_is_scored_if_one_of_two_models_has_not_seen_its_last_image(tmp_path):
    models = [{"bundle": str(make(tmp_path / make.__name__))} for make in (make_bundle, make_volume_bundle)]
    config = NodeConfig(storage=tmp_path / "storage", listen={"port": 0}, quiet_seconds=0, models=models)
    scorers = open_scorers(config.models)
    same = {"StudyInstanceUID": "1.2.3", "PatientID": "P1", "PatientName": "Case^1"}
    films = saved([radiograph(seed=seed, **same) for seed in (1, 2)], tmp_path)
    slices = saved(ct_series(**same), tmp_path)
    # As if it were killed after the volume's report, before the second film was scored.
    for running, files in ((scorers, films[:1]), ({"volume": scorers["volume"]}, [films[1], *slices])):
        with running_node(config, running) as node:
            store(node.port, *files)
            eventually(node.is_idle)
    shutil.rmtree(config.storage / "ledger")
    done = recover(config, scorers, "jane")
    assert (done.reports, done.to_score) == (2, 1)
    with open_ledger(config) as ledger:
        assert not ledger.due(1).series  # the volume was decided, so it was not cut off


def test_a_running_node_is_not_recovered(received):
    with running_node(read_config(NODE_FILE), {}), pytest.raises(InputError, match="Another node"):
        operating.recover(NODE_FILE)
