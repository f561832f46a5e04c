import random
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from pydicom import dcmread, uid
from pynetdicom import AE, _config, evt

from monai_conformal.node.send.delivery import Courier
from monai_conformal.node.send.outbox import Outbox, pending_deliveries, resend
from monai_conformal.node.store.ledger import KeptReport
from monai_conformal.node.store.schema import deliveries, reports
from monai_conformal.node.work.reporter import Reporter, ScoredStudy
from monai_conformal.pacs.destinations import Destination
from monai_conformal.pacs.dimse import DroppedError, Endpoint, PeerRefusedError, UnavailableError
from monai_conformal.reports.formats import SR_CLASSES, write_report
from monai_conformal.reports.formats.sr_forms import predecessors
from tests.images import radiograph
from tests.node.peers import free_port, listing_scorer, received, rows, storescp
from tests.node.send.test_transports import web_server
from tests.reports.examples import report

SR, PICTURE = uid.Comprehensive3DSRStorage, uid.SecondaryCaptureImageStorage


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1e9, set_by=0, time=lambda: clock.now + clock.set_by, monotonic=lambda: clock.now)
    for module in ("send.delivery", "send.outbox", "store.ledger"):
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
        assert courier.send_due() == 0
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


@pytest.mark.parametrize(("classes", "picture"), [([PICTURE], "sent"), ([uid.CTImageStorage], "refused")])
def test_a_class_that_is_not_taken_holds_up_no_other(courier, pacs, ledger, classes, picture):
    with pacs(lambda _: 0, classes):
        assert courier.send_due() == 1
    assert rows(ledger, deliveries, "kind", "state") == [("sr", "refused"), ("picture", picture)]
    assert rows(ledger, deliveries, "reason")[0] == ("it does not take Comprehensive 3D SR Storage",)


def test_a_deleted_file_holds_up_no_other(courier, ledger, spool, port, tmp_path):
    next(spool.root.glob("reports/*/*/sr.dcm")).unlink()
    with storescp(tmp_path / "pacs", port):
        courier.send_due()
    assert rows(ledger, deliveries, "kind", "state") == [("sr", "refused"), ("picture", "sent")]


def test_resend_repeats_the_current_report_only_and_is_noticed_unwoken(courier, post, pacs, ledger):
    post()
    got = []
    with pacs(lambda event: got.append(event.request.AffectedSOPInstanceUID) or 0):
        assert [courier.poll(), courier.poll()] == [0, 1]
        nothing = [("PACS", None), ("other", 1), (None, 2)]
        assert [resend(ledger.engine, *which) for which in nothing] == [0, 0, 0]
        assert resend(ledger.engine, None, 1) == 2
        courier.poll()
    assert got[4:] == got[2:4] != got[:2]


def test_a_refusal_is_tried_often_at_first_and_for_days(courier, pacs, clock, ledger):
    with pacs(lambda _: 0x0110):
        waits = []
        for step in [30] * 10 + [86_400]:
            clock.now += step
            waits.append(courier.send_due())
        assert (max(waits[:-1]), waits[-1]) == (30, 600)
    assert resend(ledger.engine, "PACS", None) == 2
    with pacs(lambda _: 0):
        assert courier.send_due() is None


@pytest.mark.parametrize("status", [0xA700, 0x0110])
def test_a_clock_that_goes_back_delays_no_retry(courier, pacs, clock, status):
    with pacs(lambda _: status):
        assert courier.send_due() == 1
    clock.set_by, clock.now = -3600, clock.now + 1
    with pacs(lambda _: 0):
        assert courier.send_due() is None


def test_a_report_from_a_machine_whose_clock_is_ahead_goes_at_once(courier, post, pacs, clock):
    with pacs(lambda _: 0):
        assert courier.send_due() is None
        clock.set_by = 3600
        post()
        clock.set_by = 0
        assert courier.send_due() is None


@pytest.mark.parametrize(("status", "requests_made"), [(429, 1), (503, 1), (413, 2)])
def test_retry_after_is_honoured(post, ledger, spool, clock, status, requests_made):
    post()
    requests = []
    with web_server(requests, status, "", headers={"Retry-After": "120"}) as address:
        courier = Courier(Endpoint("CONFORMAL"), Destination(**address), Outbox(ledger.engine, "PACS"), spool)
        assert courier.send_due() == 120
        clock.now += 119
        assert (courier.send_due(), len(requests)) == (1, requests_made)
        clock.now += 1
        courier.send_due()
    assert len(requests) == 2 * requests_made


def test_a_kind_that_is_no_longer_asked_for_is_given_up(courier, node, ledger):
    node()
    assert rows(ledger, deliveries, "kind", "state") == [("sr", "pending"), ("picture", "superseded")]


def real_scorer(files, replaces):
    built = report(replaces=replaces)
    record = built.record()
    return ScoredStudy(
        KeptReport("weights", "thresholds", str(len(files)), record, {}), write=lambda to: write_report(built, to)
    )


@pytest.fixture
def node(ledger, spool, arrive, port, clock):
    """Starts a node with these destination keys, and gives what writes a real report and what sends."""

    def node(**keys):
        destination = Destination(ae_title="PACS", host="127.0.0.1", port=port, kinds="sr", **keys)
        reporter = Reporter(ledger, spool, {"chest": real_scorer}, {"PACS": destination}, lambda: None)
        courier = Courier(Endpoint("CONFORMAL"), destination, Outbox(ledger.engine, "PACS"), spool)
        return lambda: reporter(arrive(radiograph(StudyInstanceUID="1.2"))), courier.send_due

    return node


def current(held):
    replaced = {one.sop_instance_uid for sr in held for one in predecessors(sr)}
    return [sr.InstanceNumber for sr in held if sr.SOPInstanceUID not in replaced]


def test_a_change_of_class_cures_a_refusal_and_keeps_the_chain(node, pacs, ledger):
    held = []
    with pacs(lambda event: held.append(event.dataset) or 0, [uid.EnhancedSRStorage, uid.ComprehensiveSRStorage]):
        post, send = node()
        post()
        send()
        assert rows(ledger, deliveries, "kind", "state") == [("sr", "refused")]
        for sr_class in ("enhanced", "comprehensive"):
            post, send = node(sr_class=sr_class)
            send()
            post()
            assert send() is None
    assert [sr.SOPClassUID for sr in held] == [SR_CLASSES[name] for name in ("enhanced", "enhanced", "comprehensive")]
    assert current(held) == [3]


@pytest.mark.parametrize("seed", range(2))
def test_whatever_the_peer_does_it_holds_one_current_report_and_none_comes_late(node, clock, ledger, seed):
    chance, held = random.Random(seed), {}
    post, send = node(sr_class=list(SR_CLASSES)[seed % 3])
    outcomes = [(True, None), (False, UnavailableError), (True, DroppedError), (False, DroppedError)]
    outcomes += [(False, PeerRefusedError)] * 3

    def store(sr):
        is_kept, error = chance.choice(outcomes)
        if is_kept:
            assert held.setdefault(sr.SOPInstanceUID, sr) == sr
            assert current(held.values()) == [sr.InstanceNumber]
        if error:
            raise error("trouble")

    with patch("monai_conformal.node.send.delivery.connected", lambda *_: nullcontext(store)):
        for _ in range(8):
            post()
            for _ in range(chance.randrange(4)):
                clock.now += 30
                send()
        while pending_deliveries(ledger.engine):
            clock.now += 30
            send()
    assert current(held.values()) == [8]
    assert set(rows(ledger, deliveries, "state")) == {("sent",), ("superseded",)}
