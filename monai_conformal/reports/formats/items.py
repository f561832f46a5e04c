"""Sequence items that are already encoded, in explicit VR little endian and UTF-8.

pydicom takes a third of a millisecond to build and write one item of an SR, and nearly all of a report's elements come
again in the next. So it encodes each element once, and items are joined from those bytes.
"""

from collections.abc import Iterable
from functools import lru_cache
from struct import pack
from typing import TypeAlias

from pydicom import Dataset
from pydicom.charset import convert_encodings
from pydicom.datadict import tag_for_keyword
from pydicom.dataelem import RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element
from pydicom.tag import ItemTag, Tag

from monai_conformal.reports.values import item

Item: TypeAlias = dict[int, bytes]  # whole elements, by tag
Value: TypeAlias = str | int | float | list[Item]

CHARACTER_SET = "ISO_IR 192"

_ITEM = pack("<HH", ItemTag.group, ItemTag.element)


def encoded_item(**values: Value) -> Item:
    """An item from keywords and values."""
    return dict(
        _sequence(keyword, value) if isinstance(value, list) else _element(keyword, value, str(value))
        for keyword, value in values.items()
    )


def set_sequence(dataset: Dataset, keyword: str, items: Iterable[Item]) -> None:
    set_encoded(dataset, keyword, _joined(items))


def set_encoded(dataset: Dataset, keyword: str, content: bytes) -> None:
    """Set a sequence from its encoded items. pydicom writes it as it is, and parses it only if it is read."""
    dataset[keyword] = RawDataElement(Tag(keyword), "SQ", len(content), content, 0, False, True)
    dataset.set_original_encoding(False, True, convert_encodings(CHARACTER_SET))


@lru_cache(maxsize=2048, typed=True)
def _element(keyword: str, value: str | int | float, _spelling: str) -> tuple[int, bytes]:
    """The spelling keeps 0.0 and -0.0 apart in the cache."""
    [element], written = item(**{keyword: value}), DicomBytesIO()
    written.is_implicit_VR, written.is_little_endian = False, True
    write_data_element(written, element, CHARACTER_SET)
    return int(element.tag), written.getvalue()


def _sequence(keyword: str, items: Iterable[Item]) -> tuple[int, bytes]:
    """With defined lengths (PS3.5, 7.5)."""
    tag, content = tag_for_keyword(keyword) or 0, _joined(items)
    return tag, pack("<HH2s2xI", *divmod(tag, 2**16), b"SQ", len(content)) + content


def _joined(items: Iterable[Item]) -> bytes:
    contents = (b"".join(one[tag] for tag in sorted(one)) for one in items)
    return b"".join(_ITEM + pack("<I", len(content)) + content for content in contents)
