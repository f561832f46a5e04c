"""What Orthanc does not do: pages, broken answers, and a PACS with C-MOVE alone that sends what was not asked for."""

import csv
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from pydicom import Dataset, dcmread, uid
from pynetdicom import AE, evt
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelFind as Find
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelMove as Move

from monai_conformal.app.fetch import fetch_studies
from monai_conformal.errors import InputError
from monai_conformal.node.config import NodeConfig
from monai_conformal.pacs.cohort import Request
from monai_conformal.pacs.download import open_download
from tests.images import radiograph
from tests.node.peers import free_port

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


def listing(image):
    row = Dataset()
    for keyword in ("StudyInstanceUID", "StudyDate", "PatientID"):
        row.add(image[keyword])
    row.NumberOfStudyRelatedInstances = 1
    return row


def within(days, images):
    first, last = (days or "-").split("-")
    return [one for one in images if first <= one.StudyDate <= (last or "9")]


@contextmanager
def web_pacs(images, faults, takes_offset=True):
    """It answers in pages of three. `faults` has a patient's id, and what goes wrong with their study."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            if url.path == "/studies":
                query = {key: values[0] for key, values in parse_qs(url.query).items()}
                start = int(query.get("offset", 0)) * takes_offset
                page = within(query.get("StudyDate"), images)[start : start + 3]
                return self.answer(200, json.dumps([listing(one).to_json_dict() for one in page]).encode())
            [image] = [one for one in images if one.StudyInstanceUID == unquote(url.path.split("/")[2])]
            fault = faults.get(image.PatientID)
            if fault == "busy":
                del faults[image.PatientID]
                return self.answer(503, b"")
            (radiograph() if fault == "another" else image).save_as(file := BytesIO(), enforce_file_format=True)
            part = b"--x\r\nContent-Type: application/dicom\r\n\r\n" + file.getvalue() + b"\r\n"
            body = {"cut": part + part[:500], "empty": b"--x--\r\n"}.get(fault, part + b"--x--\r\n")
            return self.answer(fault if isinstance(fault, int) else 200, body)

        def answer(self, code, body):
            self.send_response(code)
            self.send_header("Content-Type", 'multipart/related; type="application/dicom"; boundary="x"')
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield NodeConfig.model_validate(
            {"destinations": {"name": "web", "url": f"http://127.0.0.1:{server.server_port}"}}
        )
        server.shutdown()


def some_images(count):
    return [radiograph(seed=seed, StudyDate=f"202001{seed + 1:02}") for seed in range(count)]


def statuses(out):
    return {row["patient_id"]: row["status"] for row in csv.DictReader((out / "studies.csv").read_text().splitlines())}


@pytest.mark.parametrize("takes_offset", [True, False])
def test_all_pages_are_read_and_a_uid_is_never_a_path(tmp_path, takes_offset):
    images = [*some_images(7), radiograph(seed=9, StudyDate="20210101", StudyInstanceUID="../x", SOPInstanceUID="../y")]
    with web_pacs(images, {}, takes_offset) as config:
        fetch_studies(config, "web", tmp_path / "out", Request())
    assert list(statuses(tmp_path / "out").values()) == ["fetched"] * 8
    assert len(list(tmp_path.glob("out/*/*.dcm"))) == 8
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_study_that_did_not_come_whole_is_listed_as_failed_and_tried_by_the_next_run(tmp_path):
    faults, out = {"P0": "cut", "P1": 206, "P2": 404, "P3": "another", "P4": "empty", "P5": "busy"}, tmp_path / "out"
    with web_pacs(some_images(7), faults) as config:
        assert len(fetch_studies(config, "web", out, Request()).failures) == 5
        assert statuses(out) == {f"P{seed}": "failed" if seed < 5 else "fetched" for seed in range(7)}
        assert {dcmread(file).PatientID for file in out.rglob("*.dcm")} == {"P5", "P6"}
        faults.clear()
        assert fetch_studies(config, "web", out, Request())[1:] == (2, [])
    assert set(statuses(out).values()) == {"fetched"}


def test_without_c_get_it_moves_and_takes_only_what_it_asked_for(tmp_path):
    images, port = some_images(2), free_port()

    def find(event):
        yield from ((0xFF00, listing(one)) for one in within(event.identifier.StudyDate, images))

    def move(event):
        [image] = [one for one in images if one.StudyInstanceUID == event.identifier.StudyInstanceUID]
        yield "127.0.0.1", port
        yield 1
        yield 0xFF00, image if image.PatientID == "P0" else radiograph(seed=5)

    pacs = AE("PACS")
    pacs.add_supported_context(Find)
    pacs.add_supported_context(Move)
    pacs.add_requested_context(uid.ComputedRadiographyImageStorage, uid.ExplicitVRLittleEndian)
    handlers = [(evt.EVT_C_FIND, find), (evt.EVT_C_MOVE, move)]
    server = pacs.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
    peer = {"ae_title": "PACS", "host": "127.0.0.1", "port": server.server_address[1]}
    try:
        config = NodeConfig.model_validate({"listen": {"port": port}, "destinations": peer})
        fetch_studies(config, "PACS", tmp_path / "out", Request())
    finally:
        pacs.shutdown()
    assert statuses(tmp_path / "out") == {"P0": "fetched", "P1": "failed"}
    assert [dcmread(file).PatientID for file in tmp_path.rglob("*.dcm")] == ["P0"]


def test_a_folder_that_is_in_use_is_refused(tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/notes.txt").touch()
    with web_pacs(some_images(1), {}) as config:
        with pytest.raises(InputError, match="holds other files"):
            fetch_studies(config, "web", tmp_path / "theirs", Request())
        with open_download(tmp_path / "out") as first:
            with pytest.raises(InputError, match="Another fetch"):
                fetch_studies(config, "web", tmp_path / "out", Request())
            assert first.incoming.is_dir()
