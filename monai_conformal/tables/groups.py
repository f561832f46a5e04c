"""From a case's attributes to its group."""

import itertools
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from monai_conformal.errors import InputError, by_position, listed
from monai_conformal.settings import OneOrMore, Settings
from monai_conformal.tables.names import AT_LEAST, OLDEST, as_text, comparable, number_of, sex_code, yes_or_no

if TYPE_CHECKING:  # a policy names its groups, and `init` reads policies without torch
    from torch import Tensor

UNKNOWN = "unknown"
ANY = ""  # in the group of one attribute's value, the value of every other attribute
FIRST_STUDY = "first_study"
MAX_GROUPS = 1000

Columns = Mapping[str, Sequence[Any]]
Group = dict[str, str]

_MISSING = {"", UNKNOWN, "nan", "n/a"}
# These could be real values of other attributes.
_MISSING_SEX_OR_NUMBER = _MISSING | {"u", "na", "none", "null", "-", "?"}
_SAME_ATTRIBUTE = {"patientsex": "sex", "00100040": "sex", "gender": "sex", "patientage": "age", "00101010": "age"}
# A calibration stores its groups' values, and a new case has no label.
_NO_GROUPS = {"id", "file", "label", "studyuid", "patientid", "patientname", "accessionnumber", "patientbirthdate"}
_NO_GROUPS |= {"sopinstanceuid", "studyinstanceuid", "00100010", "00100020", "00100030", "00080050"}


@lru_cache(maxsize=1024)
def _plain_key(name: str) -> str:
    return re.sub(r"[\s_(),]", "", name).casefold()


def attribute_key(name: str) -> str:
    """The same for all names of one attribute."""
    return _SAME_ATTRIBUTE.get(_plain_key(name), _plain_key(name))


class Grouping(Settings):
    """One attribute that cases are grouped by. Bin edges that are not whole numbers give bands like `[a,b)`."""

    attribute: Annotated[str, Field(min_length=1)]
    bins: Annotated[tuple[float, ...], OneOrMore] = ()
    merge: dict[str, Annotated[tuple[str, ...], OneOrMore]] = {}  # noqa: RUF012

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: Any) -> Any:
        return {"attribute": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if _plain_key(self.attribute) in _NO_GROUPS:
            raise ValueError(
                f"{self.attribute} identifies a case or its label. Group by an attribute that many patients share, "
                f"such as sex or site"
            )
        if any(low >= high for low, high in itertools.pairwise(self.bins)):
            raise ValueError("bins must be in ascending order, like [40, 65]")
        if self.is_first_study and (self.bins or self.merge):
            raise ValueError("first_study is yes or no. Remove its bins or merge")
        if self.bins and self.merge:
            raise ValueError("give bins or merge, not both")
        targets = Counter(key for name, values in self.merge.items() for key in {*map(self._key, (name, *values))})
        if twice := [value for value, count in targets.items() if count > 1]:
            raise ValueError(f"merge puts {listed(twice)} into two groups. Keep one")
        return self

    @cached_property
    def kind(self) -> str:
        return attribute_key(self.attribute)

    @cached_property
    def is_first_study(self) -> bool:
        return self.kind == attribute_key(FIRST_STUDY)

    @cached_property
    def bands(self) -> list[str]:
        if not self.bins:
            return []
        inner = [_band(low, high) for low, high in itertools.pairwise(self.bins)]
        return [f"<{as_text(self.bins[0])}", *inner, f"{as_text(self.bins[-1])}+"]

    @cached_property
    def _merged(self) -> dict[str, str]:
        return {self._key(value): name for name, values in self.merge.items() for value in (name, *values)}

    def _key(self, text: str) -> str:
        key = comparable(text)
        return (sex_code(key) or key).lower() if self.kind == "sex" else key

    def value_of(self, cell: object) -> str | None:
        """The group's value for a cell, or None if it should be a number, or yes or no, and is not."""
        text = as_text(cell)
        key = self._key(text)
        if self.is_first_study:
            return yes_or_no(key) or (UNKNOWN if key in _MISSING_SEX_OR_NUMBER else None)
        if key in self._merged:
            text = self._merged[key]
            key = self._key(text)
        if key in (_MISSING_SEX_OR_NUMBER if self.bins or self.kind == "sex" else _MISSING):
            return UNKNOWN
        if self.bins:
            return key if key in self.bands else self._band_of(key)
        return (sex_code(key) or text) if self.kind == "sex" else text

    def _band_of(self, text: str) -> str | None:
        if capped := AT_LEAST.fullmatch(text):  # anonymisers write high ages as 90+ or >89
            return self.bands[-1] if float(capped[1] or capped[2]) >= self.bins[-1] else None
        if (number := number_of(text, self.kind == "age")) is None:
            return None
        if self.kind == "age" and not 0 <= number <= OLDEST:
            return UNKNOWN
        return self.bands[bisect_right(self.bins, number)]


def _band(low: float, high: float) -> str:
    whole = low.is_integer() and high.is_integer() and low >= 0
    return f"{low:.0f}-{high - 1:.0f}" if whole else f"[{as_text(low)},{as_text(high)})"


def group_key(group: Group) -> tuple[str, ...]:
    return tuple(map(comparable, group.values()))


def group_name(group: Group) -> str:
    return ", ".join(f"{attribute} {value}" for attribute, value in group.items() if value != ANY) or "all patients"


def as_columns(attributes: Any) -> Columns:
    """Columns by name, from a mapping of columns, a DataFrame, or a mapping per case."""
    if attributes is None:
        return {}
    if hasattr(attributes, "keys"):
        return {str(name): attributes[name] for name in attributes}
    if not all(isinstance(case, Mapping) for case in attributes):
        raise InputError(
            "`attributes` has no column names. Give columns by name, like {'sex': [...]}, or a mapping per case."
        )
    names = dict.fromkeys(name for case in attributes for name in case)
    return {str(name): [case.get(name) for case in attributes] for name in names}


def are_numbers(column: Any) -> bool:
    """An array that needs no look at each of its cells."""
    return type(column) is np.ndarray and column.dtype.kind in "biuf"


def as_list(column: Any, count: int, name: str) -> list[Any]:
    values = column.tolist() if hasattr(column, "tolist") else column
    if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != count:
        raise InputError(f"{name} must be a list with one value for each of the {count:,} cases.")
    return list(values)


def assign_groups(
    groupings: Sequence[Grouping], columns: Columns, count: int, where: Callable[[int], str] = by_position
) -> tuple["Tensor", list[Group]]:
    """Each case's position in the list of groups, and that list: bands in order, `unknown` last."""
    import torch

    if not groupings or not count:
        return torch.zeros(count, dtype=torch.long), [{}] * bool(count)
    index = np.zeros(count, dtype=np.int64)
    found: list[tuple[str, ...]] = [()]
    for grouping in groupings:
        codes, values = _coded(grouping, columns, count, where)
        if len(found) == 1:
            index, found = codes, [(*found[0], value) for value in values]
        else:
            pairs, index = np.unique(index * len(values) + codes, return_inverse=True)
            found = [(*found[pair // len(values)], values[pair % len(values)]) for pair in pairs.tolist()]

    def place(values: tuple[str, ...]) -> list[tuple[bool, int, str]]:
        return [
            (value == UNKNOWN, grouping.bands.index(value) if value in grouping.bands else 0, value)
            for grouping, value in zip(groupings, values, strict=True)
        ]

    positions = {values: position for position, values in enumerate(sorted(found, key=place))}
    names = [grouping.attribute for grouping in groupings]
    groups = [dict(zip(names, values, strict=True)) for values in positions]
    return torch.from_numpy(np.array([positions[values] for values in found]).take(index)), groups


def _coded(
    grouping: Grouping, columns: Columns, count: int, where: Callable[[int], str]
) -> tuple[np.ndarray, list[str]]:
    """Each case's position in the list of this attribute's values, and that list."""
    if grouping.is_first_study and not has_first_study(columns):  # a single study shows no history
        return np.zeros(count, dtype=np.int64), [UNKNOWN]
    cells, index = distinct(columns[_column_for(grouping, columns)], count, grouping.attribute)
    counts = np.bincount(index).tolist()
    spellings: dict[str, str] = {}
    codes: dict[str, int] = {}
    code_of_cell = [0] * len(cells)
    # Of several spellings the commonest is shown, whatever the order of the rows.
    for cell in sorted(range(len(cells)), key=lambda cell: (-counts[cell], str(cells[cell]))):
        value = grouping.value_of(cells[cell])
        if value is None:
            fault = "neither yes nor no" if grouping.is_first_study else "not a number and so fits no bin"
            raise InputError(
                f"{where(int((index == cell).argmax()))}: {grouping.attribute} is {cells[cell]!r}, which is {fault}. "
                "Correct it, or leave it empty if unknown."
            )
        code_of_cell[cell] = codes.setdefault(spellings.setdefault(comparable(value), value), len(codes))
    return np.array(code_of_cell).take(index), list(codes)


def distinct(column: Any, count: int, name: str) -> tuple[list[Any], np.ndarray]:
    """A column's distinct cells, and each case's position among them."""
    if count > 1 and are_numbers(column) and column.shape == (count,):
        if column.dtype.kind == "i" and column.min() >= 0 and column.max() < count:  # counting beats sorting
            occurs = np.bincount(column) > 0
            return occurs.nonzero()[0].tolist(), (occurs.cumsum() - 1).take(column)
        values = np.unique(column)
        return values.tolist(), values.searchsorted(column)
    positions: dict[Any, int] = defaultdict(itertools.count().__next__)
    index = np.fromiter(map(positions.__getitem__, as_list(column, count, name)), np.int64, count)
    return list(positions), index


def all_differ(cells: Sequence[str]) -> bool:
    """Sorting a million hashes is several times as fast as making a set, which is left to settle equal ones."""
    hashes = np.sort(np.fromiter(map(hash, cells), np.int64, len(cells)))
    return bool((hashes[1:] != hashes[:-1]).all()) or len(set(cells)) == len(cells)


def needed_columns(groupings: Sequence[Grouping], columns: Columns) -> Columns:
    """The columns of these attributes, and `first_study` if there is one."""
    wanted = [grouping for grouping in groupings if not grouping.is_first_study]
    wanted += [Grouping(attribute=FIRST_STUDY)] if has_first_study(columns) else []
    return {(name := _column_for(grouping, columns)): columns[name] for grouping in wanted}


def has_first_study(columns: Columns) -> bool:
    return attribute_key(FIRST_STUDY) in map(attribute_key, columns)


def first_studies(columns: Columns, count: int, where: Callable[[int], str]) -> tuple["Tensor", "Tensor"]:
    """Which cases are known to be of a patient's first study, and which to be repeats."""
    import torch

    if not has_first_study(columns):
        return (none := torch.zeros(count, dtype=torch.bool)), none
    codes, values = _coded(Grouping(attribute=FIRST_STUDY), columns, count, where)
    first, repeats = (torch.from_numpy(np.equal(values, word)[codes]) for word in ("yes", "no"))
    return first, repeats


def _column_for(grouping: Grouping, columns: Columns) -> str:
    keys = {_plain_key(name): name for name in columns}
    same = [name for name in keys.values() if attribute_key(name) == grouping.kind]
    if not same:
        raise InputError(
            f"The policy groups by {grouping.attribute}, but the cases have no such attribute "
            f"(they have: {listed(columns, 12) or 'none'}). Add it as a column, and leave it empty where it is unknown."
        )
    return keys.get(_plain_key(grouping.attribute), same[0])


def check_group_count(groups: list[Group]) -> None:
    if len(groups) > MAX_GROUPS:
        raise InputError(
            f"The policy makes {len(groups):,} groups; the limit is {MAX_GROUPS:,}. Combine values with `bins` or "
            f"`merge`."
        )
