from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from pydicom import dcmread, uid
from pynetdicom import AE, _config, evt

from monai_conformal.node.delivery import Courier
from monai_conformal.node.destinations import Destination
from monai_conformal.node.endpoint import Endpoint
from monai_conformal.node.outbox import Outbox
from monai_conformal.node.reporting import Reporter
from monai_conformal.node.schema import deliveries, reports
from tests.images import radiograph
from tests.node.peers import free_port, listing_scorer, received, rows, storescp

SR, PICTURE = uid.Comprehensive3DSRStorage, uid.SecondaryCaptureImageStorage


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1e9, time=lambda: clock.now)
    for module in ("delivery", "outbox", "ledger"):
        monkeypatch.setattr(f"monai_conformal.node.{module}.time", clock)
    return clock


@pytest.fixture
def post(ledger, spool, arrive, clock):
    reporter = Reporter(
        ledger,
        spool,
        {"chest": listing_scorer},
        {"PACS": Destination(ae_title="PACS", host="127.0.0.1", port=1)},
        lambda: None,
    )
    return lambda: reporter(arrive(radiograph(StudyInstanceUID="1.2")))


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def courier(ledger, spool, port, post):
    post()
    destination = Destination(ae_title="PACS", host="127.0.0.1", port=port)
    return Courier(Endpoint("CONFORMAL"), destination, Outbox(ledger.engine, "PACS"), spool)


@pytest.fixture
def pacs(port, monkeypatch):
    """A PACS that answers as it is told, which DCMTK's can't."""
    monkeypatch.setattr(_config, "UNRESTRICTED_STORAGE_SERVICE", False)
    monkeypatch.setattr(_config, "STORE_RECV_CHUNKED_DATASET", False)

    @contextmanager
    def pacs(answer, classes=(SR, PICTURE)):
        peer = AE()
        for sop_class in classes:
            peer.add_supported_context(sop_class, uid.ExplicitVRLittleEndian)
        peer.start_server(("127.0.0.1", port), block=False, evt_handlers=[(evt.EVT_C_STORE, answer)])
        try:
            yield
        finally:
            peer.shutdown()

    return pacs


def test_an_outage_is_waited_out_and_the_reports_come_in_order(courier, post, clock, ledger, port, tmp_path):
    waits = []
    for _ in range(7):
        clock.now += waits[-1] if waits else 0
        waits.append(courier.send_due())
    assert waits == [1, 2, 4, 8, 16, 30, 30]
    assert set(rows(ledger, deliveries, "state", "attempts", "reason")) == {("pending", 7, "it does not answer")}
    post()
    with storescp(tmp_path / "pacs", port, "+xi"):  # implicit VR only
        assert courier.send_due() == 30
        clock.now += 30
        assert courier.send_due() is None
    written = [record["uid"] for (record,) in rows(ledger, reports, "record")]
    assert [sr.SOPInstanceUID for sr in received(tmp_path / "pacs")] == written
    assert len(received(tmp_path / "pacs", PICTURE)) == 2


def test_a_rejected_association_is_recorded(courier, ledger, port, tmp_path):
    with storescp(tmp_path / "pacs", port, "--refuse"):
        assert courier.send_due() == 1
    assert all("turned CONFORMAL away" in reason for (reason,) in rows(ledger, deliveries, "reason"))


@pytest.mark.parametrize("failure", [0xA700, 0xC000, "abort"])
def test_a_retry_sends_the_bytes_of_the_kept_file(courier, pacs, clock, spool, failure):
    sent = []

    def answer(event):
        if event.request.AffectedSOPClassUID == SR:
            sent.append(event.request.DataSet.getvalue())
            if len(sent) == 1:
                return event.assoc.abort() if failure == "abort" else failure
        return 0xB000  # a warning counts as taken

    with pacs(answer):
        clock.now += courier.send_due() + 1
        assert courier.send_due() is None
    [file] = spool.root.glob("reports/*/*/sr.dcm")
    assert sent == [file.read_bytes()[144 + dcmread(file).file_meta.FileMetaInformationGroupLength :]] * 2


@pytest.mark.parametrize(("classes", "picture"), [([PICTURE], "sent"), ([uid.CTImageStorage], "pending")])
def test_a_class_that_is_not_taken_holds_up_no_other(courier, pacs, ledger, classes, picture):
    with pacs(lambda _: 0, classes):
        assert courier.send_due() == 1
    assert rows(ledger, deliveries, "kind", "state") == [("sr", "pending"), ("picture", picture)]
    assert rows(ledger, deliveries, "reason")[0] == ("it does not take Comprehensive 3D SR Storage",)


def test_a_deleted_file_holds_up_no_other(courier, ledger, spool, port, tmp_path):
    next(spool.root.glob("reports/*/*/sr.dcm")).unlink()
    with storescp(tmp_path / "pacs", port):
        courier.send_due()
    assert rows(ledger, deliveries, "kind", "state") == [("sr", "pending"), ("picture", "sent")]
