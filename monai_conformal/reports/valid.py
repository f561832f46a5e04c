"""Text as a valid DICOM value: corrected where its meaning is plain, and otherwise empty."""

import hashlib
import re
import unicodedata
from datetime import date

from pydicom import uid

SHORT, LONG = 16, 64

_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_UID = re.compile(r"(?!2\.999(\.|$))[12](\.(0|[1-9][0-9]*))+")  # 2.999 is for examples
_DATE = re.compile(r"([12][0-9]{3})[-./]?([0-9]{2})[-./]?([0-9]{2})")
_TIME = re.compile(r"([01][0-9]|2[0-3])([0-5][0-9]([0-5][0-9](\.[0-9]{1,6})?)?)?")


def is_uid(value: str) -> bool:
    return len(value) <= LONG and _UID.fullmatch(value) is not None


def derived_uid(*parts: str) -> str:
    """A UID that is the same whenever its parts are."""
    digest = hashlib.sha256(repr(parts).encode(errors="backslashreplace")).digest()
    return f"2.25.{int.from_bytes(digest[:16])}"


def valid_uid(value: str) -> uid.UID:
    """An invalid UID always gives the same valid one, so that a study's reports stay together."""
    return uid.UID(value if is_uid(value) else derived_uid(value))


def printable(value: str) -> str:
    """One line, without control characters or anything that UTF-8 can't hold."""
    if value.isprintable():
        return value.strip(" ")
    return "".join(" " if unicodedata.category(char) in ("Cc", "Cs") else char for char in value).strip(" ")


def text_lines(value: str) -> list[str]:
    """The lines of a text, with their indents. An SR's text may hold no other control character."""
    return [re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", line) for line in re.split("\r\n|\r|\n", value)]


def shortened(value: str, limit: int = LONG) -> str:
    """Wording cut to fit. Many programs count the limit in bytes, so we do too."""
    encoded = printable(value).replace("\\", "/").encode()
    return encoded.decode() if len(encoded) <= limit else encoded[: limit - 3].decode(errors="ignore") + "..."


def identifier(value: str, limit: int = LONG) -> str:
    """Whole or not at all: a cut or altered identifier could be somebody else's."""
    return value if shortened(value, limit) == value and _UNDECODED not in value else ""


def person_name(value: str) -> str:
    """One name, in at most three scripts of five components. If too long it loses scripts, then components."""
    scripts = printable(value).split("\\")[0].split("=")[:3]
    scripts = ["^".join(script.split("^")[:5]) for script in scripts]
    while any(scripts[:-1]) and len("=".join(scripts).encode()) > LONG:
        scripts.pop()
    name = "=".join(scripts)
    while "^" in name.strip("=^") and len(name.encode()) > LONG:
        name = name.rpartition("^")[0]
    return name.encode()[:LONG].decode(errors="ignore")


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
