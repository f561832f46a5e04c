"""Patients in the ledger: how they get there, are found, and leave."""

import random
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest
from alembic import command
from sqlalchemy import URL, select

from monai_conformal.dicom.header import peek_header
from monai_conformal.node.config import Retention
from monai_conformal.node.store import database
from monai_conformal.node.store.dashboard import DashboardQueries
from monai_conformal.node.store.ledger import Ledger
from monai_conformal.node.store.patients import Patient, fill_in, keep_search, kept_search, patients_of
from monai_conformal.node.store.retention import sweep
from monai_conformal.node.store.schema import LARGEST_NUMBER, reports, searches, studies, worklist
from monai_conformal.node.store.spool import Spool
from tests.images import radiograph


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, spool):
    if request.param == "sqlite":
        return URL.create("sqlite", database=str(spool.database))
    return request.getfixturevalue("postgresql")


@pytest.fixture
def ledger(url):
    with database.open_database(url) as engine:
        yield Ledger(engine)


def image(number, name, patient_id="", **tags):
    uids = {"StudyInstanceUID": f"1.{number}", "SOPInstanceUID": f"1.{number}.1", "AccessionNumber": f"A-{number}"}
    return radiograph(SpecificCharacterSet="ISO_IR 192", PatientName=name, PatientID=patient_id, **uids | tags)


def found(engine, sought):
    return DashboardQueries(engine).studies_matching(sought, LARGEST_NUMBER, 100)


def execute(engine, statement):
    with engine.begin() as connection:
        result = connection.execute(statement)
        return result.all() if result.returns_rows else None


def test_any_part_is_found_in_any_case_and_script_and_signs_are_text(ledger, arrive):
    names = ["Doe^Jane^^Dr", "Müller-Weiß^Jörg", "Yamada^Tarou=山田^太郎", "Παπαδόπουλος^Νίκος", "O'Iş\u0131k^İpek"]
    for number, name in enumerate(names, 1):
        arrive(image(number, name, "50%_x" if number == 1 else f"500x{number}"))
    expected = {"Jane Doe": [1], "doe, JANE": [1], "Doe^Jane": [1], "%": [1], "0%_X": [1], "5_0": [], "jane müller": []}
    expected |= {
        "MÜLLER-WEISS": [2],
        "jorg": [2],
        "Jo\u0308rg": [2],
        "山田 太": [3],
        "ΠΑΠΑΔΟΠΟΥΛΟΣ": [4],
        "o'isik IPEK": [5],
    }
    expected |= {"a-3": [3], "a-": [5, 4, 3, 2, 1], "^": [], "\\": [], "' OR 1": [], "\0": []}
    assert {sought: found(ledger.engine, sought) for sought in expected} == expected
    draw = random.Random(0)
    for _ in range(60):
        number = draw.randrange(len(names))
        start = draw.randrange(len(names[number]) - 1)
        if (part := names[number][start : start + draw.randint(2, 9)]).strip("^="):
            assert number + 1 in found(ledger.engine, draw.choice([str.upper, str.lower, str.title])(part))


def test_a_correction_replaces_the_patient_and_a_misfiled_image_takes_its_own_away(ledger, arrive, spool):
    arrive(image(1, "Doe^Jane", "7", StudyDescription="Chest PA", PatientAge="063Y", StudyDate="20260102"))
    arrive(image(1, "", SOPInstanceUID="1.1.2", PatientAge="", PatientBirthDate="", StudyDate=""))
    jane = Patient("Doe^Jane", "7", "63", "F", "2026-01-02", "Chest PA")
    assert patients_of(ledger.engine, [1]) == {1: jane}
    arrive(image(1, "Roe^Rick", "8", SOPInstanceUID="1.1.3", StudyDescription=""))
    assert (found(ledger.engine, "doe"), patients_of(ledger.engine, [1])[1].description) == ([], "")
    arrive(image(2, "Roe^Rick", "8", SOPInstanceUID="1.1.3"))
    fill_in(ledger.engine, spool)
    assert (found(ledger.engine, "doe"), found(ledger.engine, "roe")) == ([1], [2])


def test_names_and_searches_leave_the_ledger(ledger, arrive, spool):
    engine, revision = ledger.engine, arrive(image(1, "Zebedee^Jane", "PAT77"))
    ledger.mark_done(revision)
    key = keep_search(engine, "jane", "Zebedee")
    assert (kept_search(engine, "jane", key), kept_search(engine, "guest", key)) == ("Zebedee", None)
    execute(engine, studies.update().values(last_arrival=0))
    execute(engine, searches.update().values(time=time.time() - 13 * 3600))
    sweep(ledger, spool, Retention())
    assert (patients_of(engine, [1]), execute(engine, select(searches))) == ({}, [])
    assert [found(engine, sought) for sought in ("zeb", "pat7", "a-")] == [[], [], [1]]
    engine.dispose()
    assert not any(b"zebedee" in file.read_bytes().lower() for file in spool.database.parent.iterdir())
    arrive(image(1, "Zebedee^Jane", "PAT77"))
    assert found(engine, "zeb") == [1]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_upgraded_ledger_gets_the_patients_that_retention_has_left(version, tmp_path):
    shutil.unpack_archive(
        Path(__file__).parents[2] / "compatibility" / version / "storage.tar.xz", tmp_path, filter="data"
    )
    spool = Spool(tmp_path / "storage")
    with database.open_database(URL.create("sqlite", database=str(spool.database))) as engine:
        assert patients_of(engine, [1, 2, 3, 4]) == {}
        execute(engine, studies.update().filter_by(id=4).values(holds_images=False))
        headers = {one.StudyInstanceUID: one for one in map(peek_header, database.image_files(spool))}
        expected = {
            number: Patient.of(headers[uid]) for number, uid in execute(engine, select(*studies.c["id", "uid"]))
        }
        shutil.rmtree(spool.image_path(execute(engine, select(studies.c.uid).filter_by(id=1))[0].uid, "").parent)
        assert fill_in(engine, spool) < fill_in(engine, spool)  # it rests once all are read
        read = patients_of(engine, [1, 2, 3, 4])
        assert (read.keys(), read[2], read[3]) == ({1, 2, 3}, expected[2], expected[3])
        assert replace(read[1], age="") == replace(expected[1], age="")  # from its SR
        assert 2 in found(engine, expected[2].id)


def test_an_upgrade_lists_what_was_signed_by_its_text(url):
    signed, plain = {"verification": {"text": "Ω"}}, {"verification": None}
    rejection = {"review": {"action": "rejected"}}
    chains = [
        ("ruled_in", [("a verified", signed, None)], (1, "verified")),
        ("ruled_in", [("recovered", signed, None)], (2, "verified")),
        ("ruled_out", [("a verified", signed, None), ("b", plain, None)], (3, "verified")),
        ("ruled_in", [("a verified", signed, None), ("b", plain, None)], (5, "ruled_in")),
        ("ruled_out", [("a verified", signed, None), ("a", plain, rejection)], (None, "ruled_out")),
        ("ruled_in", [("recovered", plain, None)], (None, "ruled_in")),
    ]
    with database._engine(url) as engine:
        with database.alone(engine) as connection:
            (config := database._migrations()).attributes["connection"] = connection
            command.upgrade(config, "2")
            for study, (triage, chain, _) in enumerate(chains, 1):
                connection.execute(studies.insert().values(uid=str(study), revision=2, state="done", last_arrival=0))
                own = {"study": study, "model": "m", "time": 0}
                for revision, (digest, record, draft) in enumerate(chain):
                    row = {"revision": revision, "digest": digest, "record": record, "draft": draft, "files": {}}
                    added = reports.insert().values(**own, **row, fingerprint="", calibration="")
                    report = connection.scalar(added.returning(reports.c.id))
                connection.execute(worklist.insert().values(**own, report=report, triage=triage, awaits=""))
        database.upgrade(engine)
        listed = execute(engine, select(*worklist.c["signed", "triage"]).order_by(worklist.c.study))
    assert listed == [expected for *_, expected in chains]
