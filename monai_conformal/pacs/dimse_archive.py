"""C-FIND, and C-GET or C-MOVE, in the Study Root model (PS3.4 annex C)."""

import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Self

from pydicom import DataElement, Dataset, config, uid
from pydicom.datadict import dictionary_VR
from pynetdicom import _config, evt
from pynetdicom.association import Association

from monai_conformal.dicom.header import text_of
from monai_conformal.pacs.archive import PATIENCE, Answer, Level, find_series, values_of
from monai_conformal.pacs.destinations import Destination
from monai_conformal.pacs.dimse import (
    MOST_CONTEXTS,
    DroppedError,
    Endpoint,
    PeerRefusedError,
    UnavailableError,
    associated,
)

_config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False

_FIND, _MOVE, _GET = (f"1.2.840.10008.5.1.4.1.2.2.{last}" for last in "123")
_PENDING = (0xFF00, 0xFF01)
_UNKNOWN_DESTINATION, _OUT_OF_RESOURCES = 0xA801, 0xA700
_PLAIN = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
# The commonest first, since an association may have no room for all.
_COMMON_SYNTAXES = (
    *(uid.JPEGLosslessSV1, uid.JPEG2000Lossless, uid.JPEGLSLossless, uid.JPEGBaseline8Bit, uid.JPEG2000),
    *(uid.JPEGExtended12Bit, uid.JPEGLossless, uid.RLELossless, uid.JPEGLSNearLossless),
)
_OTHER_SYNTAXES = [one for one in dict.fromkeys((*_COMMON_SYNTAXES, *uid.AllTransferSyntaxes)) if one not in _PLAIN]


def storage_offers(classes: Sequence[str]) -> list[tuple[str, str]]:
    """A context for each class and syntax. The PACS takes one syntax in a context, and would convert to it."""
    with_pixels = [one for one in classes if not one.startswith("1.2.840.10008.5.1.4.1.1.88.")]  # SRs have none
    plain = [(one, syntax) for syntax in _PLAIN for one in classes]
    return [*plain, *((one, syntax) for syntax in _OTHER_SYNTAXES for one in with_pixels)]


class DimseArchive:
    """It holds one association at a time, and opens another when that has ended or lacks a storage class.

    Args:
        peer: the PACS.
        title: our AE title, to which C-MOVE sends.
        keep: takes each file that C-GET brings, and raises if it is not taken.
        move: use C-MOVE even if the PACS has C-GET.
    """

    def __init__(self, peer: Destination, title: str, keep: Callable[[bytes], None], move: bool) -> None:
        self._peer, self._keep, self._move = peer, keep, move
        self._caller = Endpoint(title)
        self._caller.dimse_timeout = self._caller.network_timeout = PATIENCE
        self._caller.handlers += [(evt.EVT_C_STORE, self._store), (evt.EVT_DATA_SENT, _acknowledge_at_once)]
        self._open = ExitStack()
        self._association: Association | None = None
        self._classes: tuple[str, ...] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure and self._association:  # a release would wait for the end of the transfer
            self._caller.hang_up()
            self._association.abort()
        self._open.close()

    @property
    def moves(self) -> bool:
        """Whether objects will come by C-MOVE, for which a listener must run."""
        self._move = self._move or not _accepts(self._connected(), _GET)
        if self._move and not _accepts(self._connected(), _MOVE):
            raise UnavailableError(f"it does not let {self._caller.ae_title} retrieve. Allow C-GET or C-MOVE there")
        return self._move

    def find(self, level: Level | str, keys: Mapping[str, str]) -> Answer:
        association, rows, code = self._connected(), [], 0
        for code, _, row in _responses(lambda: association.send_c_find(_identifier(level, keys), _FIND)):
            if code in _PENDING and row is not None:
                rows.append(row)
            elif code in _PENDING:
                association.abort()
                raise PeerRefusedError("one of its answers can't be read")
        # There is no status for "too many". Archives cancel, warn, run out of resources or are unable to process.
        if code and code >> 8 not in (0xA7, 0xFE) and code >> 12 not in (0xB, 0xC):
            raise PeerRefusedError(f"it answered C-FIND with status {code:04X}")
        return Answer(rows, f"status {code:04X}" if code else "")

    def retrieve(self, study_uid: str) -> None:
        title, identifier = self._caller.ae_title, _identifier("STUDY", {"StudyInstanceUID": study_uid})
        if self.moves:
            *_, (code, status, _) = _responses(lambda: self._connected().send_c_move(identifier, title, _MOVE))
        else:
            association = self._connected(self._classes_in(study_uid))
            *_, (code, status, _) = _responses(lambda: association.send_c_get(identifier, _GET))
        if code == _UNKNOWN_DESTINATION:
            raise UnavailableError(
                f"it does not know the AE title {title}. Register the node in the PACS, with the host and port under "
                "`listen`"
            )
        failed = status.get("NumberOfFailedSuboperations")
        if failed or (code and not (code == 0xB000 and failed == 0)):
            hint = f"Check that it can reach {title} at the node's address" if self._move else "Try --move"
            raise PeerRefusedError(f"it did not send {failed or 'all'} of the objects (status {code:04X}). {hint}")

    def _classes_in(self, study_uid: str) -> list[str]:
        study = {"StudyInstanceUID": study_uid}
        rows = self.find("STUDY", study | {"SOPClassesInStudy": ""}).rows
        if classes := [one for row in rows for one in values_of(row, "SOPClassesInStudy")]:
            return classes
        for series in find_series(self, study_uid).rows:
            keys = {"SeriesInstanceUID": text_of(series, "SeriesInstanceUID"), "SOPInstanceUID": "", "SOPClassUID": ""}
            classes += [one for row in self.find("IMAGE", study | keys).rows for one in values_of(row, "SOPClassUID")]
        if not classes:
            raise PeerRefusedError("it does not list the study's SOP classes, which C-GET needs. Try --move")
        return classes

    def _connected(self, classes: Iterable[str] = ()) -> Association:
        wanted = tuple(sorted({one for one in classes if uid.UID(one, config.IGNORE).is_valid}))
        if not (self._association and self._association.is_established and set(wanted) <= set(self._classes)):
            self._open.close()
            services = [(one, uid.ImplicitVRLittleEndian) for one in (_FIND, _GET, _MOVE)]
            offers = [*services, *storage_offers(wanted)][:MOST_CONTEXTS]
            self._association = self._open.enter_context(associated(self._caller, self._peer, offers, wanted))
            self._classes = wanted
        if not _accepts(self._association, _FIND):
            raise UnavailableError(f"it does not let {self._caller.ae_title} search. Allow Study Root C-FIND there")
        return self._association

    def _store(self, event: evt.Event) -> int:
        try:
            self._keep(event.encoded_dataset())
        except Exception:
            return _OUT_OF_RESOURCES
        return 0


def _acknowledge_at_once(event: evt.Event) -> None:
    """A PACS that uses Nagle's algorithm, as Orthanc does, would wait 40 ms within each message."""
    transport, option = event.assoc.dul.socket, getattr(socket, "TCP_QUICKACK", None)
    if option and transport and transport.socket:
        with suppress(OSError):
            transport.socket.setsockopt(socket.IPPROTO_TCP, option, 1)


def _accepts(association: Association, service: str) -> bool:
    return any(context.abstract_syntax == service for context in association.accepted_contexts)


def _identifier(level: str, keys: Mapping[str, str]) -> Dataset:
    identifier = Dataset()
    identifier.QueryRetrieveLevel = level
    if not all(value.isascii() for value in keys.values()):
        identifier.SpecificCharacterSet = "ISO_IR 192"
    for keyword, value in keys.items():
        identifier.add(DataElement(keyword, dictionary_VR(keyword), value or None, validation_mode=config.IGNORE))
    return identifier


def _responses(
    send: Callable[[], Iterable[tuple[Dataset, Dataset | None]]],
) -> Iterator[tuple[int, Dataset, Dataset | None]]:
    """Each response's status code, status and identifier, up to the final one."""
    try:
        for status, identifier in send():
            if "Status" not in status:
                break
            yield status.Status, status, identifier
        else:
            return
    except RuntimeError:  # the association had ended already
        pass
    raise DroppedError("the connection was lost")
