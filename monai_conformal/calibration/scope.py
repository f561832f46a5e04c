"""The kind of cases that a calibration saw. It decides nothing outside that."""

import re
from collections.abc import Callable, Iterator
from math import ceil, floor
from typing import NamedTuple, Self

import numpy as np

from monai_conformal.errors import InputError, listed
from monai_conformal.notes import Note
from monai_conformal.stored import Stored
from monai_conformal.tables.groups import Columns, attribute_key, distinct
from monai_conformal.tables.names import as_text, comparable, years_of

# A header that lacks a value is a kind of case too. An empty cell says that there was no header to read.
UNSTATED = "not stated"
HUMAN = "human"

MODALITY, BODY_PART, VIEW, SPECIES, PHOTOMETRIC, EXTENT = SCOPE_COLUMNS = tuple(
    f"scope_{name}" for name in ("modality", "body_part", "view", "species", "photometric", "extent_mm")
)

_SPARE_YEARS = 5
_SPARE_EXTENT = 0.1
_AXES = ("from left to right", "from front to back", "from head to foot")
_THREE_NUMBERS = re.compile("x".join([r"(\d{1,9}(?:\.\d+)?)"] * 3))
_TITLES = {
    "modality": "modality",
    "body_part": "body part",
    "view": "view",
    "species": "kind of subject",
    "photometric": "photometric interpretation",
}
_FIELD_OF_KEY = {attribute_key(name): name.removeprefix("scope_") for name in SCOPE_COLUMNS} | {"age": "age"}

Range = tuple[float, float]


class _Column(NamedTuple):
    """A column's distinct cells as text, and each case's position among them."""

    cells: list[str]
    positions: np.ndarray


class Scope(Stored):
    """What is empty here was not known of any calibration case, and is not checked."""

    modality: tuple[str, ...] = ()
    body_part: tuple[str, ...] = ()
    view: tuple[str, ...] = ()
    species: tuple[str, ...] = ()
    photometric: tuple[str, ...] = ()
    age: Range | None = None
    extent_mm: tuple[Range, Range, Range] | None = None

    @classmethod
    def of(cls, attributes: Columns, count: int) -> Self:
        """The scope of some cases, with room to spare so that ordinary new ones fall inside."""
        known = {field: [cell for cell in column.cells if cell] for field, column in _columns(attributes, count)}
        kinds = {field: {comparable(cell): cell for cell in sorted(known.get(field, ()))} for field in _TITLES}
        ages = [age for age in map(years_of, known.get("age", ())) if age is not None]
        sides = zip(*map(_extent, known.get("extent_mm", ())), strict=True)
        extents = [(floor(min(mm) * (1 - _SPARE_EXTENT)), ceil(max(mm) * (1 + _SPARE_EXTENT))) for mm in sides]
        return cls.model_validate(
            {field: sorted(spellings.values()) for field, spellings in kinds.items()}
            | {"age": _widened(min(ages), max(ages)) if ages else None, "extent_mm": extents or None}
        )

    def completed_by(self, other: "Scope") -> Self:
        """This scope, with the other's values where it has none."""
        return self.model_copy(update={field: value or getattr(other, field) for field, value in self})

    def outside(self, attributes: Columns, count: int) -> dict[int, Note]:
        """By position, the cases that lie outside, each with the reason."""
        reasons: dict[int, Note] = {}
        for field, column in _columns(attributes, count, lambda field: bool(getattr(self, field))):
            for position, cell in enumerate(column.cells):
                if cell and (reason := self._difference(field, cell)):
                    reasons = dict.fromkeys(np.flatnonzero(column.positions == position).tolist(), reason) | reasons
        return reasons

    def summary(self) -> str:
        """The scope in a line, or "" if nothing is known."""
        parts = [f"{title} {listed(values, 8)}" for field, title in _TITLES.items() if (values := getattr(self, field))]
        parts += [f"age {_span(self.age)}"] if self.age else []
        parts += [f"extent {' × '.join(map(_span, self.extent_mm))} mm"] if self.extent_mm else []
        return "; ".join(parts)

    def _difference(self, field: str, cell: str) -> Note | None:
        if field == "age" and self.age:
            age = years_of(cell)
            is_inside = age is None or self.age[0] <= age <= self.age[1]
            return None if is_inside else Note("outside_age", ages=_span(self.age))
        if field == "extent_mm" and self.extent_mm:
            for axis, mm, (low, high) in zip(_AXES, _extent(cell), self.extent_mm, strict=True):
                if not low <= mm <= high:
                    return Note("outside_extent", mm=round(mm), axis=axis, extents=_span((low, high)))
            return None
        seen = getattr(self, field)
        if comparable(cell) in map(comparable, seen):
            return None
        return Note("outside_kind", trait=_TITLES[field], value=cell[:64], seen=listed(seen, 8))


def scope_columns(attributes: Columns) -> Columns:
    """Those of the attributes that a scope reads."""
    return {name: attributes[name] for name in attributes if attribute_key(name) in _FIELD_OF_KEY}


def _columns(
    attributes: Columns, count: int, is_wanted: Callable[[str], bool] = lambda _: True
) -> Iterator[tuple[str, _Column]]:
    names = {_FIELD_OF_KEY[attribute_key(name)]: name for name in scope_columns(attributes)}
    for field in Scope.model_fields if names else ():
        if field in names and is_wanted(field):
            cells, index = distinct(attributes[names[field]], count, names[field])
            yield field, _Column(list(map(as_text, cells)), index)


def _extent(cell: str) -> tuple[float, ...]:
    if match := _THREE_NUMBERS.fullmatch(comparable(cell)):
        return tuple(map(float, match.groups()))
    raise InputError(f"{EXTENT} is {cell!r:.40}. Give three lengths, like 350 x 350 x 200, or leave it empty.")


def _widened(youngest: float, oldest: float) -> Range:
    step = _SPARE_YEARS
    return max(0, step * floor(youngest / step) - step), step * ceil(oldest / step) + step


def _span(ends: Range) -> str:
    return f"{ends[0]:g} to {ends[1]:g}"
