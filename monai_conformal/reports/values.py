"""Text as a valid DICOM value: corrected where its meaning is plain, and otherwise empty.

dciodvfy counts bytes, and all scripts of a name together, so it calls some valid non-Latin values too long.
"""

import hashlib
import re
import unicodedata
from dataclasses import dataclass
from datetime import date
from typing import Any

from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.sr.coding import Code

from monai_conformal.dicom.header import sop_class, text_of

SHORT, LONG, SHORT_TEXT = 16, 64, 1024

_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_MATCHABLE_UID = re.compile(r"[0-9A-Za-z][0-9A-Za-z._-]{0,254}")
_CODE_STRING = re.compile(r"[A-Z0-9 _]{1,16}")
_UTC_OFFSET = re.compile(r"[+-](0[0-9]|1[0-4])[0-5][0-9]")
_DATE = re.compile(r"([12][0-9]{3})[-./]?([0-9]{2})[-./]?([0-9]{2})")
_TIME = re.compile(r"([01][0-9]|2[0-3])([0-5][0-9]([0-5][0-9](\.[0-9]{1,6})?)?)?")


def derived_uid(*parts: str) -> str:
    """A UID that is the same whenever its parts are."""
    digest = hashlib.sha256(repr(parts).encode(errors="backslashreplace")).digest()
    return f"2.25.{int.from_bytes(digest[:16])}"


def source_uid(value: str) -> str:
    """A source's UID unchanged, even if invalid: an archive that took the image matches on it.

    What is nothing like a UID, such as a path, always gives the same valid one, so a study's reports stay together.
    """
    return value if _MATCHABLE_UID.fullmatch(value) else derived_uid(value)


def printable(value: str) -> str:
    """One line, without control characters or anything that UTF-8 can't hold."""
    if value.isprintable():
        return value.strip(" ")
    return "".join(" " if unicodedata.category(char) in ("Cc", "Cs") else char for char in value).strip(" ")


def text_lines(value: str) -> list[str]:
    """The lines of a text, with their indents. An SR's text may hold no other control character."""
    return [re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", line) for line in re.split("\r\n|\r|\n", value)]


def shortened(value: str, limit: int = LONG) -> str:
    """Free text, cut to fit. Many programs count the limit in bytes, so we do too."""
    encoded = printable(value).replace("\\", "/").encode()
    return encoded.decode() if len(encoded) <= limit else encoded[: limit - 3].decode(errors="ignore") + "..."


def description(value: str) -> str:
    """A source's free text, whole if it is valid. The standard counts characters (PS3.5, 6.2)."""
    return identifier(value) or shortened(value)


def identifier(value: str, limit: int = LONG) -> str:
    """Whole or not at all: a cut or altered identifier could be somebody else's."""
    is_valid = len(value) <= limit and printable(value) == value and not {"\\", _UNDECODED} & set(value)
    return value if is_valid else ""


def person_name(value: str) -> str:
    """One name, in at most three scripts of five components and 64 characters each (PS3.5, 6.2)."""
    scripts = printable(value).split("\\")[0].split("=")[:3]
    return "=".join(_fitted_components(script.split("^")[:5]) for script in scripts)


def _fitted_components(components: list[str]) -> str:
    while any(components[:-1]) and len("^".join(components)) > LONG:
        components.pop()
    return "^".join(components)[:LONG]


def code_string(value: str) -> str:
    return value if _CODE_STRING.fullmatch(value) else ""


def utc_offset(value: str) -> str:
    return value.replace("-0000", "+0000") if _UTC_OFFSET.fullmatch(value) else ""


def valid_date(value: str) -> str:
    if not (match := _DATE.fullmatch(value)):
        return ""
    try:
        return f"{date(*map(int, match.groups())):%Y%m%d}"
    except ValueError:
        return ""


def valid_time(value: str) -> str:
    compact = value.replace(":", "")
    return compact if _TIME.fullmatch(compact) else ""


def valid_age(years: str) -> str:
    """An age string from a number of years, in the largest unit that says something of an infant."""
    if not years:
        return ""
    age = float(years)
    if age >= 2 or age == 1:
        return f"{int(age):03d}Y"
    # The years were rounded to three places.
    return f"{int(age * 12 + 0.01):03d}M" if age >= 0.083 else f"{round(age * 365.25):03d}D"


@dataclass(frozen=True)
class Instance:
    """One DICOM object."""

    sop_class_uid: str
    series_uid: str
    sop_instance_uid: str


def item(**values: Any) -> Dataset:
    """A dataset from keywords and values."""
    return fill(Dataset(), **values)


def fill(dataset: Dataset, /, **values: Any) -> Dataset:
    """Set these values in the dataset, and return it."""
    for keyword, value in values.items():
        vr = dictionary_VR(keyword)
        # A source's UID may be invalid, and pydicom would quote it in a warning or refuse it.
        dataset.add(DataElement(keyword, vr, value, validation_mode=config.IGNORE if vr == "UI" else None))
    return dataset


def coded(code: Code) -> list[Dataset]:
    """A code sequence."""
    return [item(**code_values(code))]


def code_values(code: Code) -> dict[str, str]:
    keyword = "CodeValue" if len(code.value.encode()) <= SHORT else "LongCodeValue"
    meaning = shortened(code.meaning) or shortened(code.value)
    return {keyword: code.value, "CodingSchemeDesignator": code.scheme_designator, "CodeMeaning": meaning}


def source_instance(header: Dataset) -> Instance:
    series, instance = (text_of(header, keyword) for keyword in ("SeriesInstanceUID", "SOPInstanceUID"))
    return Instance(*map(source_uid, (sop_class(header), series, instance)))


def reference(instance: Instance) -> Dataset:
    return item(**reference_values(instance))


def reference_values(instance: Instance) -> dict[str, str]:
    return {"ReferencedSOPClassUID": instance.sop_class_uid, "ReferencedSOPInstanceUID": instance.sop_instance_uid}
