"""QIDO-RS and WADO-RS (PS3.18 10.6 and 10.4).

dicomweb-client is not used: it gives parsed datasets in place of the files' bytes, follows redirects, and can't take
the destination's TLS context.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from io import BytesIO
from urllib.parse import quote, urlencode

import httpx2
from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR, tag_for_keyword
from python_multipart.exceptions import MultipartParseError
from python_multipart.multipart import MultipartParser, parse_options_header

from monai_conformal.dicom.header import text_of
from monai_conformal.pacs.archive import PATIENCE, Answer, Level
from monai_conformal.pacs.destinations import Destination
from monai_conformal.pacs.dicomweb import authorization, open_client, reaching, retry_after, unavailable
from monai_conformal.pacs.dimse import DroppedError, PeerRefusedError

_AS_STORED = 'multipart/related; type="application/dicom"; transfer-syntax=*'
_TIMEOUT = httpx2.Timeout(PATIENCE, connect=10)
_BUSY, _TRIES = (429, 503), 4
_TOO_MANY = 413


class WebArchive:
    """`keep` takes each file that comes."""

    def __init__(self, peer: Destination, keep: Callable[[bytes], None]) -> None:
        self._peer, self._keep, self._client = peer, keep, open_client(peer)
        self._longest_page = 0

    def close(self) -> None:
        self._client.close()

    def find(self, level: Level, keys: Mapping[str, str]) -> Answer:
        """All pages. The server sets their length, and need not say that there are more."""
        matching = {key: value for key, value in keys.items() if value}
        path = "studies" if level == "STUDY" else f"studies/{_segment(matching.pop('StudyInstanceUID'))}/series"
        asked = [f"{tag_for_keyword(key):08X}" for key, value in keys.items() if not value]
        query = [*matching.items(), ("includefield", ",".join(asked))]
        rows: list[Dataset] = []
        seen: set[tuple[str, ...]] = set()
        had_more = ""
        while True:
            offset = [("offset", str(len(rows)))] if rows else []
            try:
                page, more = self._page(f"{path}?{urlencode([*query, *offset], quote_via=quote, safe=',*')}", keys)
            except PeerRefusedError as error:
                if not rows or isinstance(error, DroppedError):
                    raise
                return Answer(rows, had_more)  # it takes no offset, or none past its cap
            names = {tuple(text_of(row, key) for key in keys) for row in page}
            if names <= seen:  # the end, or it ignores the offset
                return Answer(rows, more or had_more)
            if names & seen:
                return Answer(rows, "pages that overlap")
            rows, seen, had_more = rows + page, seen | names, more
            if len(page) < self._longest_page and not more:
                return Answer(rows)
            self._longest_page = max(self._longest_page, len(page))

    def _page(self, path: str, keys: Mapping[str, str]) -> Answer:
        with self._get(path, "application/dicom+json") as answer:
            if answer.status_code == _TOO_MANY:
                return Answer([], f"HTTP {_TOO_MANY}")
            if answer.status_code == 404 and path.startswith("studies?"):
                raise unavailable(answer)
            _check(answer)
            try:
                rows = [_row(item, keys) for item in answer.json()] if answer.read().strip() else []
            except (ValueError, LookupError, TypeError, AttributeError):
                raise PeerRefusedError("its answer is not that of a DICOMweb server. Check the url") from None
            warning = answer.headers.get("Warning", "").lower()
            return Answer(rows, "a warning" if "additional results" in warning or "exceeded" in warning else "")

    def retrieve(self, study_uid: str) -> None:
        part, ends = BytesIO(), []

        def add(data: bytes, start: int, end: int) -> None:
            part.write(data[start:end])

        def finish() -> None:
            self._keep(part.getvalue())
            part.seek(0)
            part.truncate()

        with self._get(f"studies/{_segment(study_uid)}", _AS_STORED) as answer:
            _check(answer)
            if answer.status_code == 206:
                raise PeerRefusedError("it has only a part of the study to send (HTTP 206)")
            if not (boundary := parse_options_header(answer.headers.get("Content-Type"))[1].get(b"boundary")):
                raise PeerRefusedError(f"its answer (HTTP {answer.status_code}) holds no DICOM files")
            parser = MultipartParser(
                boundary, {"on_part_data": add, "on_part_end": finish, "on_end": lambda: ends.append(True)}
            )
            try:
                for chunk in answer.iter_bytes():
                    parser.write(chunk)
            except MultipartParseError:
                raise PeerRefusedError("its answer is damaged") from None
        if not ends:
            raise DroppedError("its answer was cut short")

    @contextmanager
    def _get(self, path: str, accept: str) -> Iterator[httpx2.Response]:
        for tries in range(1, _TRIES + 1):
            headers = {"Accept": accept} | authorization(self._peer)  # a token may be renewed during a long run
            request = self._client.build_request("GET", f"{self._peer.url}/{path}", headers=headers, timeout=_TIMEOUT)
            with reaching(), closing(self._client.send(request, stream=True)) as answer:
                if answer.status_code not in _BUSY or tries == _TRIES or retry_after(answer) > PATIENCE:
                    yield answer
                    return
            time.sleep(retry_after(answer) or tries)


def _segment(uid: str) -> str:
    if not uid.strip("."):
        raise PeerRefusedError("it lists a study without a usable UID")
    return quote(uid, safe="")


def _check(answer: httpx2.Response) -> None:
    if answer.status_code in (400, 404, 406, 410, 413, 500):
        raise PeerRefusedError(f"it answered with HTTP {answer.status_code}")
    if not answer.is_success:
        raise unavailable(answer)


def _row(item: Mapping[str, Mapping[str, list[object]]], keys: Mapping[str, str]) -> Dataset:
    """Only what was asked for, so that an invalid value elsewhere does no harm."""
    row, attributes = Dataset(), {tag.upper(): attribute for tag, attribute in item.items()}
    for key in keys:
        values = attributes.get(f"{tag_for_keyword(key):08X}", {}).get("Value") or []
        text = "\\".join(str(value) for value in values if value is not None)
        row.add(DataElement(key, dictionary_VR(key), text or None, validation_mode=config.IGNORE))
    return row
