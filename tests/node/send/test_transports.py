"""STOW-RS against a server that answers as it is told, and TLS for both ways of sending."""

import json
import ssl
import threading
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme
from pynetdicom import AE, evt

from monai_conformal.pacs.destinations import Destination
from monai_conformal.pacs.dicomweb import probe_stow, web_connected
from monai_conformal.pacs.dimse import DroppedError, Endpoint, PeerRefusedError, UnavailableError, connected
from tests.images import radiograph
from tests.node.peers import free_port

OBJECT = radiograph()
STORED = json.dumps({"00081199": {"Value": [{"00081155": {"Value": [OBJECT.SOPInstanceUID]}}]}})


def failed(reason):
    return json.dumps({"00081198": {"Value": [{"00081197": {"Value": [reason]}}]}})


def xml(reason=None, namespace=' xmlns="http://dicom.nema.org/PS3.19/models/NativeDICOM"'):
    value = f'<DicomAttribute tag="00081197" vr="US"><Value number="1">{reason}</Value></DicomAttribute>'
    failure = f'<DicomAttribute tag="00081198" vr="SQ"><Item number="1">{value}</Item></DicomAttribute>'
    return f'<?xml version="1.0"?><NativeDicomModel{namespace}>{failure if reason else ""}</NativeDicomModel>'


@contextmanager
def web_server(requests, status=200, body=STORED, context=None, headers=None):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            requests.append((self.path, self.headers["Authorization"]))
            if status:
                self.send_response_only(status)
                for header in (headers or {}).items():
                    self.send_header(*header)
                self.send_header("Location", "/elsewhere")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield {"url": f"http{'s' if context else ''}://127.0.0.1:{server.server_port}/web"}
        finally:
            server.shutdown()


@contextmanager
def dicom_server(requests, context):
    peer = AE()
    peer.add_supported_context(OBJECT.SOPClassUID)
    handlers = [(evt.EVT_C_STORE, lambda event: requests.append(event) or 0)]
    server = peer.start_server(("127.0.0.1", 0), block=False, ssl_context=context, evt_handlers=handlers)
    try:
        yield {"ae_title": "PACS", "host": "127.0.0.1", "port": server.server_address[1]}
    finally:
        peer.shutdown()


def send(**keys):
    peer = Destination(**keys)
    with web_connected(peer) if peer.url else connected(Endpoint("CONFORMAL"), peer, [OBJECT]) as store:
        store(OBJECT)


@pytest.mark.parametrize(
    ("status", "body", "error", "reason"),
    [
        (200, STORED, None, ""),
        (202, STORED, None, ""),
        (409, failed(0x0111), None, ""),
        (200, failed(0x0110), PeerRefusedError, "status 0110"),
        (409, failed(0x0122), PeerRefusedError, "status 0122"),
        (409, failed(0xA700), UnavailableError, "out of resources"),
        (200, "<html>Log in</html>", PeerRefusedError, "does not list"),
        (200, '{"error": "log in"}', PeerRefusedError, "does not list"),
        (204, "", PeerRefusedError, "does not list"),
        (200, "", None, ""),
        (202, "", None, ""),
        (200, "[]", None, ""),
        (200, f"[{STORED}]", None, ""),
        (200, '{"00081198": {"vr": "SQ"}}', None, ""),
        (200, xml(), None, ""),
        (200, xml(namespace=""), None, ""),
        (409, failed(45070), None, ""),
        (409, xml(45070), None, ""),
        (409, failed(45071), PeerRefusedError, "status B00F"),
        (409, "", PeerRefusedError, "HTTP 409"),
        (200, f"[{failed(0x0110)}]", PeerRefusedError, "status 0110"),
        (202, '{"0008119A": {"Value": [{}]}}', PeerRefusedError, "status 0110"),
        (202, xml(0x0122), PeerRefusedError, "status 0122"),
        (200, xml(0xA700, namespace=""), UnavailableError, "out of resources"),
        (415, "", PeerRefusedError, "HTTP 415"),
        (401, "", UnavailableError, "HTTP 401. Check"),
        (307, "", UnavailableError, "redirects"),
        (503, "", UnavailableError, "HTTP 503"),
        (None, "", DroppedError, "was lost"),
    ],
)
def test_an_answer_is_read_as_the_standard_says(monkeypatch, status, body, error, reason):
    monkeypatch.setenv("PACS_TOKEN", "abc")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    requests = []
    with web_server(requests, status, body) as address, pytest.raises(error, match=reason) if error else nullcontext():
        send(**address, credentials={"secret_variable": "PACS_TOKEN"})
    assert requests == [("/web/studies", "Bearer abc")]


@pytest.mark.parametrize(
    ("asked", "seconds"),
    [("90", 90), ("Wed, 21 Oct 2015 07:28:00 GMT", 120), ("9" * 400, 3600), ("-5", 0), ("soon", 0), ("", 0)],
    ids=lambda value: str(value)[:10],
)
def test_retry_after_is_read_in_seconds_or_as_a_date(asked, seconds):
    headers = {"Retry-After": asked, "Date": "Wed, 21 Oct 2015 07:26:00 GMT"}
    with web_server([], 503, "", headers=headers) as address, pytest.raises(UnavailableError) as raised:
        send(**address)
    assert raised.value.retry_after == seconds


def test_check_takes_an_answer_in_xml_and_no_login_page():
    with web_server([], 200, xml()) as address:
        probe_stow(Destination(**address))
    with web_server([], 200, "<html>Log in</html>") as address, pytest.raises(PeerRefusedError, match="Check the url"):
        probe_stow(Destination(**address))


@pytest.mark.parametrize("server", [web_server, dicom_server])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [(None, ""), ("host", "mismatch"), ("authority", "self-signed"), ("certificate", "TLS|lost|reached|not answer")],
)
def test_tls_needs_the_right_host_authority_and_client(tmp_path, server, fault, reason):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("other.invalid" if fault == "host" else "127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    client = authority.issue_cert("node.invalid")
    files = {"authority": authority.cert_pem, "certificate": client.cert_chain_pems[0], "key": client.private_key_pem}
    for name, blob in files.items():
        blob.write_to_path(tmp_path / name)
    left_out = {"certificate", "key"} if fault == "certificate" else {fault}
    requests = []
    refusal = pytest.raises((UnavailableError, DroppedError), match=reason) if fault else nullcontext()
    with server(requests, context=context) as address, refusal:
        send(**address, tls={name: tmp_path / name for name in files if name not in left_out})
    assert len(requests) == (0 if fault else 1)
