"""When two spellings are one value: names, numbers, ages and sexes, in tables and headers alike."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from math import isnan

_DECIMAL = re.compile(r"(-?\d+)[.,](\d+)")
OLDEST = 120
_SEXES = {"f": "F", "female": "F", "m": "M", "male": "M", "o": "O", "other": "O"}
YES = frozenset(("1", "yes", "true", "positive"))
NO = frozenset(("0", "no", "false", "negative"))
_UNITS_PER_YEAR = {"y": 1, "m": 12, "w": 365.25 / 7, "d": 365.25}
_AGE = re.compile(r"(.*\d)(y|yrs?|years?|m|months?|w|weeks?|d|days?)")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
AT_LEAST = re.compile(r">=?(\d+)|(\d+)\+")


def as_text(value: object) -> str:
    """A cell of any column as text: "" for a missing one, and 45 for 45.0."""
    if isinstance(value, float):
        return "" if isnan(value) else repr(float(value)).removesuffix(".0")
    text = "" if value is None else " ".join(str(value).split())
    return "" if text in ("<NA>", "NaT") and not isinstance(value, str) else text


@lru_cache(maxsize=4096)
def comparable(name: str) -> str:
    """The same for spellings that differ in letter case, in spacing, or as 1 and 1.0 or 1.5 and 1,5 do."""
    name = "".join(unicodedata.normalize("NFKC", name).casefold().split())
    if match := _DECIMAL.fullmatch(name):
        return f"{match[1]}.{match[2]}" if match[2].strip("0") else match[1]
    return name


def same_names(names: Iterable[str], others: Iterable[str]) -> bool:
    """Whether they are the same and in the same order, however they are spelled."""
    return [*map(comparable, names)] == [*map(comparable, others)]


def number_of(text: str, is_age: bool) -> float | None:
    age = _AGE.fullmatch(text) if is_age else None
    text = (age[1] if age else text).replace(",", ".")
    return float(text) / (_UNITS_PER_YEAR[age[2][0]] if age else 1) if _NUMBER.fullmatch(text) else None


def years_of(cell: str) -> float | None:
    """An age in years, or None if the cell holds none that can be true. 90+ counts as 90."""
    text = comparable(cell)
    years = float(capped[1] or capped[2]) if (capped := AT_LEAST.fullmatch(text)) else number_of(text, True)
    return years if years is not None and 0 <= years <= OLDEST else None


def sex_code(text: str) -> str:
    """F, M or O however it is spelt, or ""."""
    return _SEXES.get(comparable(text), "")


def yes_or_no(text: str) -> str:
    """The word "yes" or "no", however it is spelt, or an empty string."""
    key = comparable(text)
    return "yes" if key in YES or key == "y" else "no" if key in NO or key == "n" else ""
