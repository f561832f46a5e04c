"""The two small groups that are written for every object. Through a `Dataset` they took a fifth of its time."""

import struct

from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID, PYNETDICOM_IMPLEMENTATION_VERSION
from pynetdicom.dimse_primitives import C_STORE

_C_STORE_RSP, _NO_DATA_SET = 0x8001, 0x0101
_META_VERSION = struct.pack("<HH2s2xL2s", 2, 0x0001, b"OB", 2, b"\0\1")


def file_start(sop_class: str, instance: str, syntax: str) -> bytes:
    """The preamble and the file meta information (PS3.10, 7.1)."""
    if not (sop_class and instance):
        raise ValueError("a request without its UIDs")
    uids = {0x0002: sop_class, 0x0003: instance, 0x0010: syntax, 0x0012: PYNETDICOM_IMPLEMENTATION_UID}
    meta = _META_VERSION + b"".join(_meta(element, b"UI", _even(uid)) for element, uid in uids.items())
    meta += _meta(0x0013, b"SH", _even(PYNETDICOM_IMPLEMENTATION_VERSION, b" "))
    return bytes(128) + b"DICM" + _meta(0x0000, b"UL", struct.pack("<L", len(meta))) + meta


def store_response(answer: C_STORE) -> bytes:
    """The command set of a C-STORE-RSP (PS3.7, 9.3.1.2)."""
    values = {
        0x0002: _even(answer.AffectedSOPClassUID),
        0x0100: struct.pack("<H", _C_STORE_RSP),
        0x0120: struct.pack("<H", answer.MessageIDBeingRespondedTo),
        0x0800: struct.pack("<H", _NO_DATA_SET),
        0x0900: struct.pack("<H", answer.Status),
        0x0902: _even(answer.ErrorComment, b" "),
        0x1000: _even(answer.AffectedSOPInstanceUID),
    }
    command = b"".join(_command(element, value) for element, value in values.items() if value)
    return _command(0x0000, struct.pack("<L", len(command))) + command


def _meta(element: int, vr: bytes, value: bytes) -> bytes:
    return struct.pack("<HH2sH", 2, element, vr, len(value)) + value


def _command(element: int, value: bytes) -> bytes:
    return struct.pack("<HHL", 0, element, len(value)) + value


def _even(text: str | None, padding: bytes = b"\0") -> bytes:
    value = (text or "").encode("latin-1")
    return value + padding * (len(value) % 2)
