"""STOW-RS to a DICOMweb server (PS3.18 10.5), one object per request."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from io import BytesIO
from typing import NamedTuple
from xml.etree import ElementTree

import httpx2
from pydicom import Dataset

from monai_conformal.pacs.destinations import Destination
from monai_conformal.pacs.dimse import DroppedError, PeerRefusedError, UnavailableError, check_status

logging.getLogger("httpx2").setLevel(logging.WARNING)  # it logs every request

_TIMEOUT = httpx2.Timeout(30, connect=10)
_ABOUT_THE_OBJECT = {400, 409, 413, 415, 422, 500}
_STORED, _INSTANCE, _REASON = "00081199", "00081155", "00081197"
_FAILED = ("00081198", "0008119A")  # Failed SOP Sequence, Other Failures Sequence
_PROCESSING_FAILURE = 0x0110
_ALREADY_STORED = 45070  # Azure's DICOM service says this for a duplicate
_LONGEST_RETRY_AFTER = 3600
_REMEDIES = {3: ". Give the url that it redirects to", 4: ". Check the url and the credentials"}


class _Listing(NamedTuple):
    """The Store Instances Response Module (PS3.18 annex I)."""

    stored: list[str]
    failure_reasons: list[int]


@contextmanager
def web_connected(peer: Destination) -> Iterator[Callable[[Dataset], None]]:
    """Yields the function that stores one object."""
    with open_client(peer) as client:
        yield partial(_store, client, f"{peer.url}/studies")


def probe_stow(peer: Destination) -> None:
    """A request without an object, as DICOMweb has no echo. It meets the same address, TLS and login."""
    with open_client(peer) as client:
        answer = _post(client, f"{peer.url}/studies", [])
    if answer.is_success and _listing(answer) is None:
        raise PeerRefusedError(
            f"its answer (HTTP {answer.status_code}) is not that of a DICOMweb server. Check the url"
        )


def open_client(peer: Destination) -> httpx2.Client:
    """A client that talks only to the destination's URL, without a proxy or redirects."""
    headers = {"Accept": "application/dicom+json"} | authorization(peer)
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
    with reaching():
        answer = client.post(url, content=body, headers=headers)
    if not answer.is_success and answer.status_code not in _ABOUT_THE_OBJECT:
        raise unavailable(answer)
    return answer


def authorization(peer: Destination) -> dict[str, str]:
    return {"Authorization": peer.credentials.authorization()} if peer.credentials else {}


@contextmanager
def reaching() -> Iterator[None]:
    try:
        yield
    except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
        raise UnavailableError(f"it can't be reached ({error})") from None
    except httpx2.RequestError as error:  # its text may quote the server
        raise DroppedError(f"the connection was lost ({type(error).__name__})") from None


def unavailable(answer: httpx2.Response) -> UnavailableError:
    code = answer.status_code
    remedy = _REMEDIES.get(code // 100, "") if code != 429 else ""
    return UnavailableError(f"it answered with HTTP {code}{remedy}", retry_after(answer))


def _check_answer(answer: httpx2.Response, instance: str) -> None:
    """200 and 202 mean that the one object is stored (PS3.18 10.5.3), unless the body says otherwise."""
    code, listing, wait = answer.status_code, _listing(answer), retry_after(answer)
    if listing and listing.failure_reasons:
        for reason in listing.failure_reasons:
            check_status(reason, reason != _ALREADY_STORED, wait)
    elif not answer.is_success:
        raise PeerRefusedError(f"it answered with HTTP {code}", wait)
    elif not (listing and (code in (200, 202) or instance in listing.stored)):
        raise PeerRefusedError(f"its answer (HTTP {code}) does not list the object as stored. Check the url", wait)


def _listing(answer: httpx2.Response) -> _Listing | None:
    """None for a body that is neither empty nor DICOM: a login page has status 200 too."""
    if not answer.content.strip():
        return _Listing([], [])
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        return _json_listing(answer)
    with suppress(ValueError, LookupError, ElementTree.ParseError):
        return _xml_listing(ElementTree.fromstring(answer.content.strip()))
    return None


def _json_listing(answer: httpx2.Response) -> _Listing | None:
    body = answer.json()
    datasets = body if isinstance(body, list) else [body]
    attributes = [(tag.upper(), attribute) for dataset in datasets for tag, attribute in dataset.items()]
    if not all(re.fullmatch("[0-9A-F]{8}", tag) for tag, _ in attributes):
        return None

    def values(sequences: tuple[str, ...], key: str, default: object) -> Iterator[str]:
        for tag, attribute in attributes:
            for item in (attribute.get("Value") or ()) if tag in sequences else ():
                yield str((item.get(key, {}).get("Value") or [default])[0])

    reasons = values(_FAILED, _REASON, _PROCESSING_FAILURE)
    return _Listing(list(values((_STORED,), _INSTANCE, "")), list(map(int, reasons)))


def _xml_listing(root: ElementTree.Element) -> _Listing | None:
    """The Native DICOM Model of PS3.19, which servers write with and without its namespace."""
    if root.tag.rpartition("}")[2] != "NativeDicomModel":
        return None

    def values(sequences: tuple[str, ...], key: str, default: object) -> Iterator[str]:
        for attribute in root:
            for item in attribute if attribute.get("tag", "").upper() in sequences else ():
                yield item.findtext(f"*[@tag='{key}']/{{*}}Value") or str(default)

    reasons = values(_FAILED, _REASON, _PROCESSING_FAILURE)
    return _Listing(list(values((_STORED,), _INSTANCE, "")), list(map(int, reasons)))


def retry_after(answer: httpx2.Response) -> float:
    """In seconds. A date counts from the server's own, since our clock may differ."""
    asked = answer.headers.get("Retry-After", "").strip()
    seconds = float(asked) if asked.isdecimal() else 0
    with suppress(ValueError, OverflowError):
        if until := parsedate_tz(asked):
            now = parsedate_tz(answer.headers.get("Date", ""))
            seconds = mktime_tz(until) - (mktime_tz(now) if now else time.time())
    return min(max(seconds, 0), _LONGEST_RETRY_AFTER)
