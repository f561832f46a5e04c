"""`fetch` against an Orthanc that caps its answers, behind TLS and a password."""

import csv
import json
import select
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from io import BytesIO
from typing import NamedTuple

import httpx2
import pytest
import trustme
from pydicom import Dataset, dcmread, uid

from monai_conformal.cli import main
from monai_conformal.dicom.header import MANUFACTURER, MODEL_NAME
from monai_conformal.pacs.download import Download
from tests.images import radiograph
from tests.needs import missing, program
from tests.node.orthanc import PASSWORD, PLUGIN, USER
from tests.node.peers import eventually, free_port
from tests.tiny_bundle import make_bundle

CAP = 5
WAYS = {"C-GET": ["--from", "ORTHANC"], "C-MOVE": ["--from", "orthanc", "--move"], "WADO": ["--from", "web"]}
IN_2020 = ["--since", "2020-01-01", "--until", "2020-12-31"]


class Pacs(NamedTuple):
    config: object
    images: list[Dataset]
    node_port: int


def held_images():
    """Seven patients share a day, which is more than the cap. P0 to P2 were here before 2020."""
    days = [date(2020, 3, 1)] * 7 + [date(2020, 4, 1) + timedelta(30 * index) for index in range(3)]
    images = [
        radiograph(seed=seed, StudyDate=f"{day:%Y%m%d}", StudyTime=f"{8 + seed:02}00", AccessionNumber=f"A{seed}")
        for seed, day in enumerate(days)
    ]
    images[1].compress(uid.RLELossless, generate_instance_uid=False)
    images[2].compress(uid.JPEGLSLossless, generate_instance_uid=False)
    same = {key: images[1].get(key) for key in ("StudyInstanceUID", "StudyDate", "StudyTime", "AccessionNumber")}
    return [
        *images,
        radiograph(seed=1, **same),
        radiograph(seed=1, **same, Manufacturer=MANUFACTURER, ManufacturerModelName=MODEL_NAME),
        radiograph(seed=3, StudyDate="20201201"),
        radiograph(seed=20, StudyDate="20200601", Modality="CT"),
        radiograph(seed=0, StudyDate="20190101", Modality="DX"),
        radiograph(seed=1, StudyDate="20190101", Modality="CT"),
        radiograph(seed=2, StudyDate="20190101", BodyPartExamined=""),
    ]


@contextmanager
def tls_proxy(certificate, port, http_port):
    """Debian's Orthanc 1.10 crashes on the first request to its own HTTPS."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate)

    def relay(connection, *_):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with (
            suppress(OSError),
            context.wrap_socket(connection, server_side=True) as outer,
            socket.create_connection(("127.0.0.1", http_port)) as inner,
        ):
            while data := (source := select.select([outer, inner], [], [])[0][0]).recv(2**16):
                (inner if source is outer else outer).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", port), relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield
        server.shutdown()


@pytest.fixture(scope="module")
def pacs(tmp_path_factory):
    folder, images = tmp_path_factory.mktemp("pacs"), held_images()
    dicom_port, http_port, https_port, node_port = free_port(), free_port(), free_port(), free_port()
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "own.pem")
    settings = {
        "DicomAet": "ORTHANC",
        "DicomPort": dicom_port,
        "HttpPort": http_port,
        "RemoteAccessAllowed": False,
        "AuthenticationEnabled": True,
        "RegisteredUsers": {USER: PASSWORD},
        "DicomTlsCertificate": "own.pem",
        "DicomTlsPrivateKey": "own.pem",
        "DicomTlsEnabled": True,
        "DicomTlsTrustedCertificates": "ca.pem",
        "DicomCheckModalityHost": True,
        "DicomAlwaysAllowEcho": False,
        "DicomAlwaysAllowStore": False,
        "SyncStorageArea": False,
        "LimitFindResults": CAP,
        "LimitFindInstances": CAP,
        "DicomModalities": {"node": {"AET": "CONFORMAL", "Host": "127.0.0.1", "Port": node_port, "UseDicomTls": True}},
        "Plugins": [str(PLUGIN) if PLUGIN.exists() else missing("orthanc-dicomweb")],
    }
    (folder / "orthanc.json").write_text(json.dumps(settings))
    (folder / "password.txt").write_text(PASSWORD)
    tls = "{authority: ca.pem, certificate: own.pem}"
    (folder / "node.yaml").write_text(f"""
listen: {{port: {node_port}}}
tls: {tls}
models: {{bundle: bundle, calibration: not-yet.json}}
destinations:
  - {{ae_title: ORTHANC, host: 127.0.0.1, port: {dicom_port}, tls: {tls}}}
  - name: web
    url: https://127.0.0.1:{https_port}/dicom-web
    tls: {{authority: ca.pem}}
    credentials: {{user: {USER}, secret_file: password.txt}}
  - {{name: nobody, url: "https://127.0.0.1:{https_port}/dicom-web", tls: {{authority: ca.pem}}}}
  - {{name: untrusted, ae_title: OTHER, host: 127.0.0.1, port: {dicom_port}, tls: {{certificate: own.pem}}}}
""")

    def is_up():
        assert process.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", http_port)) == 0

    with (
        tls_proxy(folder / "own.pem", https_port, http_port),
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [program("Orthanc"), "orthanc.json"], stderr=log, cwd=folder, env={"TCP_NODELAY": "1"}
        ) as process,
        httpx2.Client(auth=(USER, PASSWORD), trust_env=False) as client,
    ):
        try:
            eventually(is_up)
            for image in images:
                image.save_as(file := BytesIO(), enforce_file_format=True)
                client.post(f"http://127.0.0.1:{http_port}/instances", content=file.getvalue()).raise_for_status()
            yield Pacs(folder / "node.yaml", images, node_port)
        finally:
            process.kill()


def run(*arguments):
    with pytest.raises(SystemExit) as end:
        main(list(map(str, arguments)))
    return end.value.code


def fetch(pacs, out, *options):
    return run("fetch", "--config", pacs.config, "--out", out, *options)


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def contents(images):
    return {one.SOPInstanceUID: (one.file_meta.TransferSyntaxUID, one.PixelData) for one in images}


@pytest.mark.parametrize("way", WAYS)
def test_every_study_of_the_period_comes_as_it_is_stored_despite_the_cap(pacs, tmp_path, capfd, way):
    out = tmp_path / "images"
    assert fetch(pacs, out, *WAYS[way], *IN_2020, "--modality", "cr,dx") == 0, capfd.readouterr().err

    wanted = [one for one in pacs.images if one.StudyDate > "2020" and one.Modality == "CR" and not one.Manufacturer]
    assert contents(map(dcmread, out.rglob("*.dcm"))) == contents(wanted)
    rows = rows_of(out / "studies.csv")
    assert {(row["study_uid"], row["status"]) for row in rows} == {(one.StudyInstanceUID, "fetched") for one in wanted}
    assert sum(int(row["files"]) for row in rows) == len(wanted)
    assert list(tmp_path.iterdir()) == [out]
    assert not any(path.stat().st_mode & 0o077 for path in [out, *out.rglob("*")])
    said = capfd.readouterr().err
    assert "Patients: 10 of the 10 that match" in said
    assert not any(one.StudyInstanceUID in said or str(one.PatientName) in said for one in wanted)


def test_a_seed_draws_the_same_patients_by_either_protocol(pacs, tmp_path):
    def drawn(way, seed):
        assert fetch(pacs, tmp_path / f"{way}{seed}", *WAYS[way], "--patients", 3, "--seed", seed) == 0
        return rows_of(tmp_path / f"{way}{seed}" / "studies.csv")

    rows = drawn("C-GET", 1)
    assert rows == drawn("WADO", 1) != drawn("WADO", 2)
    patients = {row["patient_id"] for row in rows}
    assert len(patients) == 3
    theirs = {one.StudyInstanceUID for one in pacs.images if one.PatientID in patients}
    assert {row["study_uid"] for row in rows} == theirs


def test_infer_knows_of_the_earlier_studies_that_the_period_left_out(pacs, tmp_path):
    assert fetch(pacs, tmp_path / "images", *WAYS["WADO"], *IN_2020, "--modality", "CR") == 0
    bundle = make_bundle(tmp_path / "bundle")
    assert run("infer", tmp_path / "images", "--bundle", bundle, "--out", tmp_path / "scores.csv") == 0

    marks = sorted((row["patient_id"], row["first_study"]) for row in rows_of(tmp_path / "scores.csv"))
    # P0 had a chest DX before, P1 a CT, and P2 a radiograph of who knows what. P3 has two studies in the period.
    assert marks[:6] == [("P0", "no"), ("P1", "yes"), ("P1", "yes"), ("P2", ""), ("P3", "no"), ("P3", "yes")]
    assert {mark for _, mark in marks[6:]} == {"yes"}


@pytest.mark.parametrize(
    ("way", "text"), [("C-GET", "id;Accession Number\n1;A0\n2;A4\n3;A4\n4;B 7\n"), ("WADO", "A0\nA4\nB 7\n")]
)
def test_accession_numbers_bring_their_studies_and_an_unknown_one_is_listed(pacs, tmp_path, way, text):
    (tmp_path / "list.csv").write_text(text)
    assert fetch(pacs, tmp_path / "out", *WAYS[way], "--accessions", tmp_path / "list.csv") == 0
    fates = {row["accession"]: row["status"] for row in rows_of(tmp_path / "out/studies.csv")}
    assert fates == {"A0": "fetched", "A4": "fetched", "B 7": "not found"}
    assert "20190101" in (tmp_path / "out/fetch-history.json").read_text()


def test_what_a_kill_in_the_middle_of_a_study_leaves_is_whole_and_is_continued(pacs, tmp_path, monkeypatch, capfd):
    keep, options = Download.keep, [*WAYS["WADO"], *IN_2020]

    def copy_the_disk_and_stop(self, received):
        is_one_of_three = dcmread(received).PatientID == "P1"
        keep(self, received)
        if is_one_of_three:
            shutil.copytree(tmp_path / "running", tmp_path / "killed")
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Download, "keep", copy_the_disk_and_stop)
        assert fetch(pacs, tmp_path / "running/out", *options) != 0
    out = tmp_path / "killed/out"
    before = {file: file.stat().st_ino for file in out.rglob("*.dcm")}
    assert before
    assert "P1" not in {dcmread(file).PatientID for file in before}

    assert fetch(pacs, out, *options, "--seed", 5) == 1
    assert "was fetched with another --seed" in capfd.readouterr().err
    assert fetch(pacs, out, *options) == 0
    assert f"12 of 12 ({len(before)} by an earlier run)" in capfd.readouterr().err
    assert len(list(out.rglob("*.dcm"))) == 13
    assert before == {file: file.stat().st_ino for file in before}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--from", "nobody"], "HTTP 401. Check the url and the credentials"),
        (["--from", "untrusted"], "TLS failed"),
        (["--from", "elsewhere"], "Give one of ORTHANC, web, nobody, untrusted"),
        (["--from", "web", "--since", "01/02/2020"], "Give the year first"),
        (["--from", "web", "--since", "2021-01-01"], "web has no matching study"),
        (["--from", "ORTHANC", "--move"], "If that is a running node, stop it"),
    ],
)
def test_a_refusal_is_one_message_and_leaves_nothing(pacs, tmp_path, capfd, options, message):
    with socket.create_server(("127.0.0.1", pacs.node_port)):
        assert fetch(pacs, tmp_path / "out", *options) == 1
    assert message in capfd.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.iterdir())
