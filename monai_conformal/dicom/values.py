"""Any element of a header as plain text, however it was encoded."""

from pydicom import Dataset, Sequence
from pydicom.charset import convert_encodings, decode_bytes
from pydicom.multival import MultiValue
from pydicom.tag import Tag
from pydicom.valuerep import TEXT_VR_DELIMS


def text_of(header: Dataset, name: str | int) -> str:
    """The value for a keyword or tag; "" if absent or broken. Several are joined by a backslash, as in DICOM."""
    tag = Tag(name)
    holder = getattr(header, "file_meta", header) if tag.group == 2 else header
    try:
        value = holder[tag].value
    except Exception:  # absent, or pydicom can't convert it, for which it raises all kinds
        return ""
    if isinstance(value, bytes):
        value = _decoded(value, header).split("\\")
    parts = value if isinstance(value, MultiValue | Sequence | list) else [value]
    return "\\".join(_part_text(part) for part in parts)


def _part_text(part: object) -> str:
    if isinstance(part, Dataset):
        return text_of(part, "CodeMeaning") or text_of(part, "CodeValue")
    return "" if part is None else str(part).strip(" \0")


def _decoded(value: bytes, header: Dataset) -> str:
    """An element that pydicom doesn't know comes as bytes in implicit VR: text if it reads as such, else hex."""
    encodings = convert_encodings(header.get("SpecificCharacterSet"))
    text = decode_bytes(value, encodings, TEXT_VR_DELIMS).rstrip(" \0")
    return text if "".join(text.split()).isprintable() else value.hex()
