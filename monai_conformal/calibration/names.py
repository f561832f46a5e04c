"""When two spellings are one value."""

import re
import unicodedata
from functools import lru_cache
from math import isnan

_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")


def as_text(value: object) -> str:
    """A cell of any column as text: "" for a missing one, and 45 for 45.0."""
    if isinstance(value, float):
        return "" if isnan(value) else repr(float(value)).removesuffix(".0")
    text = "" if value is None else " ".join(str(value).split())
    return "" if text in ("<NA>", "NaT") and not isinstance(value, str) else text


@lru_cache(maxsize=4096)
def comparable(name: str) -> str:
    """The same for spellings that differ in letter case, in spacing, or as 1 and 1.0 do."""
    name = "".join(unicodedata.normalize("NFKC", name).casefold().split())
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(name)) else name
