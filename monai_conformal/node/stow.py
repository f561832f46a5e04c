"""STOW-RS to a DICOMweb server (PS3.18 10.5), one object per request."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO

import httpx2
from pydicom import Dataset

from monai_conformal.node.destinations import Destination
from monai_conformal.node.sending import DroppedError, RefusedError, UnavailableError, check_status

logging.getLogger("httpx2").setLevel(logging.WARNING)  # it logs every request

_TIMEOUT = httpx2.Timeout(30, connect=10)
_ABOUT_THE_OBJECT = {400, 409, 413, 415, 422, 500}
_STORED, _FAILED, _INSTANCE, _REASON = "00081199", "00081198", "00081155", "00081197"
_CURES = {3: ". Give the url that it redirects to", 4: ". Check the url and the credentials"}


@contextmanager
def web_connected(peer: Destination) -> Iterator[Callable[[Dataset], None]]:
    """Yields the function that stores one object."""
    with _client(peer) as client:
        yield partial(_store, client, f"{peer.url}/studies")


def knock(peer: Destination) -> None:
    """A request without an object, as DICOMweb has no echo. It meets the same address, TLS and login."""
    with _client(peer) as client:
        answer = _post(client, f"{peer.url}/studies", [])
    if answer.is_success and answer.content and "json" not in answer.headers.get("Content-Type", ""):
        raise RefusedError(f"its answer (HTTP {answer.status_code}) is not that of a DICOMweb server. Check the url")


def _client(peer: Destination) -> httpx2.Client:
    """It goes to the url alone: no proxy, no redirect."""
    headers = {"Accept": "application/dicom+json"}
    if peer.credentials:
        headers["Authorization"] = peer.credentials.authorization()
    return httpx2.Client(
        headers=headers, verify=peer.tls_context(), timeout=_TIMEOUT, trust_env=False, follow_redirects=False
    )


def _store(client: httpx2.Client, url: str, dataset: Dataset) -> None:
    file = BytesIO()
    dataset.save_as(file)
    _check_answer(_post(client, url, [file.getvalue()]), dataset.SOPInstanceUID)


def _post(client: httpx2.Client, url: str, files: list[bytes]) -> httpx2.Response:
    boundary = secrets.token_hex(16)
    start = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
    body = b"".join(start + file + b"\r\n" for file in files) + f"--{boundary}--\r\n".encode()
    headers = {"Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}'}
    try:
        answer = client.post(url, content=body, headers=headers)
    except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
        raise UnavailableError(f"it can't be reached ({error})") from None
    except httpx2.RequestError as error:  # its text may quote the server
        raise DroppedError(f"the connection was lost ({type(error).__name__})") from None
    code = answer.status_code
    if not answer.is_success and code not in _ABOUT_THE_OBJECT:
        raise UnavailableError(f"it answered with HTTP {code}{_CURES.get(code // 100, '') if code != 429 else ''}")
    return answer


def _check_answer(answer: httpx2.Response, instance: str) -> None:
    """Only an answer that lists the object counts: a login page has status 200 too."""
    code = answer.status_code
    try:
        listed = answer.json()
        stored = [one[_INSTANCE]["Value"][0] for one in listed.get(_STORED, {}).get("Value", [])]
        failures = [int(one[_REASON]["Value"][0]) for one in listed.get(_FAILED, {}).get("Value", [])]
    except (ValueError, LookupError, TypeError, AttributeError):
        stored, failures = [], []
    if failures:
        check_status(failures[0], failed=True)
    elif not answer.is_success:
        raise RefusedError(f"it answered with HTTP {code}")
    elif instance not in stored:
        raise RefusedError(f"its answer (HTTP {code}) does not list the object as stored. Check the url")
