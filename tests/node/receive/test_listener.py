import errno
import os
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread, uid
from pynetdicom import AE, evt
from pynetdicom.pdu import P_DATA_TF
from sqlalchemy import select
from sqlalchemy.exc import DatabaseError

from monai_conformal.dicom.header import MANUFACTURER, MODEL_NAME, is_sound
from monai_conformal.errors import InputError
from monai_conformal.node.config import Listen, ListenerConfig
from monai_conformal.node.receive.intake import Intake
from monai_conformal.node.receive.listener import CANNOT_UNDERSTAND, OUT_OF_RESOURCES, SUCCESS, Listener
from monai_conformal.node.store.database import open_database
from monai_conformal.node.store.ledger import Ledger
from monai_conformal.node.store.schema import arrivals, runs
from tests.images import radiograph, save
from tests.needs import program
from tests.node.peers import dcmtk, eventually, rows, store


@pytest.fixture
def port(ledger, spool):
    with Listener(
        ListenerConfig(listen=Listen(port=0)), spool.incoming, Intake(ledger, spool, lambda: None)
    ) as listener:
        yield listener.port


def send(port, dataset, handlers=()):
    sender = AE()
    sender.add_requested_context(dataset.SOPClassUID, uid.ExplicitVRLittleEndian)
    association = sender.associate("127.0.0.1", port, ae_title="CONFORMAL", evt_handlers=list(handlers))
    status = association.send_c_store(dataset).get("Status")
    association.release()
    return status


def kept(ledger, spool):
    return [spool.root / file for (file,) in rows(ledger, arrivals, "file")]


def test_echo_needs_our_title(port, caplog):
    assert dcmtk("echoscu", port).returncode == 0
    assert "Called AE Title Not Recognized" in dcmtk("echoscu", port, called="OTHER").stderr
    eventually(lambda: "it called the AE title OTHER" in caplog.text)


def test_every_transfer_syntax_is_kept_as_it_came_but_inflated(port, ledger, spool, tmp_path):
    source = save(radiograph(), tmp_path / "plain.dcm")
    for converter, to, offer in [
        ("dcmconv", "+ti", "-xi"),
        ("dcmconv", "+tb", "-xb"),
        ("dcmconv", "+td", "-xd"),
        ("dcmcjpeg", "+e1", "-xs"),
        ("dcmcjpls", "+el", "-xt"),
        ("dcmcrle", "+un", "-xr"),
    ]:
        subprocess.run([program(converter), to, source, tmp_path / "sent.dcm"], check=True)
        store(port, "--required", offer, tmp_path / "sent.dcm")
        sent, ours = dcmread(tmp_path / "sent.dcm"), dcmread(kept(ledger, spool)[-1])
        syntax = uid.ExplicitVRLittleEndian if to == "+td" else sent.file_meta.TransferSyntaxUID
        assert (ours.file_meta.TransferSyntaxUID, ours.PixelData) == (syntax, sent.PixelData)
    assert list(spool.incoming.iterdir()) == []


def test_file_and_folders_are_synced_before_the_arrival_is_recorded(port, ledger, spool, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, len(kept(ledger, spool)))))
    assert send(port, radiograph()) == SUCCESS
    [file] = kept(ledger, spool)
    assert synced == [(path.stat().st_ino, 0) for path in (file, *file.parents[:2])]


def test_a_full_disk_is_not_answered_with_success(port, ledger, spool, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert send(port, radiograph()) == OUT_OF_RESOURCES
    assert kept(ledger, spool) == list(spool.incoming.iterdir()) == []


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_a_uid_is_never_a_path(port, ledger, spool):
    assert send(port, radiograph(SOPInstanceUID="../x", StudyInstanceUID="../y")) == SUCCESS
    [file] = kept(ledger, spool)
    assert file.resolve().parents[1] == spool.root / "images"
    assert Path(file).stem.isalnum()


def test_our_own_report_is_taken_and_dropped(port, ledger):
    assert send(port, radiograph(Manufacturer=MANUFACTURER, ManufacturerModelName=MODEL_NAME)) == SUCCESS
    assert ledger.unfinished_studies() == 0


def test_an_image_without_a_study_is_refused(port, ledger, caplog):
    assert send(port, radiograph(StudyInstanceUID=None)) == CANNOT_UNDERSTAND
    assert "StudyInstanceUID" in caplog.text
    assert ledger.unfinished_studies() == 0


def test_a_damaged_image_is_refused_but_counts_in_its_study_until_a_sound_one_comes(port, ledger, spool):
    uids = {"StudyInstanceUID": "1.2", "SOPInstanceUID": "1.2.3"}
    damaged = radiograph(PixelData=None, **uids)
    assert send(port, damaged) == CANNOT_UNDERSTAND
    [file] = kept(ledger, spool)
    assert [send(port, radiograph(**uids)), send(port, damaged)] == [SUCCESS, CANNOT_UNDERSTAND]
    assert "PixelData" in dcmread(file)


def die_halfway(port, spool, dataset):
    seen = []

    def die_with_data_on_disk(event):
        if isinstance(event.pdu, P_DATA_TF) and len(event.pdu) > 100_000 and not seen:
            seen.append(eventually(lambda: any(file.stat().st_size > 100_000 for file in spool.incoming.iterdir())))
            event.assoc.dul.socket.socket.shutdown(socket.SHUT_RDWR)

    assert send(port, dataset, [(evt.EVT_PDU_SENT, die_with_data_on_disk)]) is None
    eventually(lambda: not list(spool.incoming.iterdir()))
    assert seen == [True]


def test_a_sender_that_dies_halfway_leaves_nothing(port, ledger, spool):
    die_halfway(port, spool, radiograph(np.zeros((1500, 1500))))
    assert kept(ledger, spool) == []


def test_an_image_that_breaks_off_counts_as_damaged_in_a_study_that_has_others(port, ledger, spool):
    large = radiograph(np.zeros((1500, 1500)), StudyInstanceUID="1.2")
    assert send(port, radiograph(StudyInstanceUID="1.2")) == SUCCESS
    die_halfway(port, spool, large)
    _, stub = kept(ledger, spool)
    assert not is_sound(stub)
    assert stub.stat().st_size < 2000

    assert send(port, large) == SUCCESS
    die_halfway(port, spool, large)
    assert is_sound(stub)
    assert len(kept(ledger, spool)) == 3


@pytest.mark.parametrize(
    ("offered", "taken"),
    [
        ([uid.JPEGBaseline8Bit, uid.ExplicitVRLittleEndian], uid.ExplicitVRLittleEndian),
        (["1.2.840.10008.1.2.4.110", uid.ExplicitVRLittleEndian], uid.ExplicitVRLittleEndian),  # JPEG XL
        (["1.2.840.10008.1.2.4.94", uid.ExplicitVRLittleEndian], uid.ExplicitVRLittleEndian),  # JPIP
        (["1.2.840.113619.5.2", uid.ImplicitVRLittleEndian], uid.ImplicitVRLittleEndian),
        ([uid.JPEG2000, uid.JPEGLSNearLossless, uid.JPEGLSLossless], uid.JPEGLSLossless),
        ([uid.JPEG2000MCLossless, uid.JPEGBaseline8Bit], uid.JPEGBaseline8Bit),
        ([uid.MPEG2MPML], uid.MPEG2MPML),
    ],
)
def test_the_best_syntax_of_a_context_is_accepted(port, offered, taken):
    sender = AE()
    sender.add_requested_context(uid.ComputedRadiographyImageStorage, offered)
    association = sender.associate("127.0.0.1", port, ae_title="CONFORMAL")
    [context] = association.accepted_contexts
    association.release()
    assert context.transfer_syntax == [taken]


def test_dcmtk_can_send_an_uncompressed_file_while_it_offers_jpeg_2000(port, ledger, spool, tmp_path):
    image = radiograph()
    store(port, "-xv", "+C", save(image, tmp_path / "plain.dcm"))
    assert dcmread(*kept(ledger, spool)).PixelData == image.PixelData


@pytest.mark.filterwarnings("ignore:.*(exceeds the maximum length|Invalid value)")
def test_a_uid_that_is_too_long_is_stored_or_gets_a_status(port, ledger, spool, caplog):
    long, endless = "1.2." + "3" * 64, "1.2." + "3" * 300
    assert [send(port, radiograph(SOPInstanceUID=name)) for name in (long, endless)] == [SUCCESS, CANNOT_UNDERSTAND]
    assert dcmread(*kept(ledger, spool)).SOPInstanceUID == long
    assert "no usable StudyInstanceUID or SOPInstanceUID" in caplog.text


def test_success_ends_once_any_table_is_found_damaged(port, arrive, ledger, spool, caplog):
    arrive(radiograph())
    with ledger.engine.connect() as connection:
        ask = connection.exec_driver_sql
        page = ask("SELECT rootpage FROM sqlite_master WHERE name = 'runs'").scalar()
        size = ask("PRAGMA page_size").scalar()
    ledger.engine.dispose()
    with spool.database.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(bytes(size))
    with pytest.raises(DatabaseError), ledger.engine.connect() as connection:
        connection.execute(select(runs))
    assert send(port, radiograph()) == OUT_OF_RESOURCES
    assert "the ledger is damaged" in caplog.text


def test_success_ends_once_postgresql_reports_corruption(spool, postgresql):
    with open_database(postgresql) as engine:
        intake = Intake(Ledger(engine), spool, lambda: None)
        with Listener(ListenerConfig(listen=Listen(port=0)), spool.incoming, intake) as listener:
            assert send(listener.port, radiograph()) == SUCCESS
            with pytest.raises(DatabaseError), engine.connect() as connection:
                connection.exec_driver_sql("DO $$ BEGIN RAISE data_corrupted; END $$")
            assert send(listener.port, radiograph()) == OUT_OF_RESOURCES


def test_success_ends_once_the_ledgers_file_is_gone(port, spool, caplog):
    assert send(port, radiograph()) == SUCCESS
    spool.database.unlink()
    assert send(port, radiograph()) == OUT_OF_RESOURCES
    assert "the ledger is damaged or gone" in caplog.text


def test_a_port_in_use_is_named(port, spool):
    with (
        pytest.raises(InputError, match=f"127.0.0.1:{port}: Address already in use"),
        Listener(ListenerConfig(listen=Listen(port=port)), spool.incoming, print),
    ):
        pass
