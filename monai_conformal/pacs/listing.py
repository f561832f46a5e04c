"""Every study that matches, from a PACS that may cap its answers without saying so.

An answer is whole if the PACS has given a longer one. Any other is asked for again in parts, until each part is.
"""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from datetime import date
from itertools import pairwise
from statistics import median_low
from string import ascii_letters, digits
from typing import NamedTuple

from monai_conformal.pacs.archive import Archive, Study, find_studies
from monai_conformal.pacs.dimse import PeerRefusedError
from monai_conformal.progress import Progress, quietly


class Span(NamedTuple):
    """Days or seconds, with both ends."""

    first: int
    last: int

    def admits(self, value: int | None) -> bool:
        return value is None or self.first <= value <= self.last

    def around(self, values: list[int]) -> list["Span"]:
        """Before, at and after the middle of the values. Without any, the two halves."""
        if inside := list(filter(self.admits, values)):
            middle = median_low(inside)
            parts = [Span(self.first, middle - 1), Span(middle, middle), Span(middle + 1, self.last)]
        else:
            middle = (self.first + self.last) // 2
            parts = [Span(self.first, middle), Span(middle + 1, self.last)]
        return [part for part in parts if part.first <= part.last]


_EVER = Span(date(1901, 1, 1).toordinal(), date(2200, 1, 1).toordinal())
_ALL_DAY = Span(0, 86_399)
_STEPS = 10


def period(since: date | None, until: date | None) -> Span:
    return Span(since.toordinal() if since else _EVER.first, until.toordinal() if until else _EVER.last)


def _day(study: Study) -> int | None:
    return study.day.toordinal() if study.day else None


def _second(study: Study) -> int | None:
    clock = study.time[8:].ljust(6, "0")
    return int(clock[:2]) * 3600 + int(clock[2:4]) * 60 + int(clock[4:]) if study.time[8:] else None


def _clock(second: int) -> str:
    return f"{second // 3600:02}{second // 60 % 60:02}{second % 60:02}"


@dataclass(frozen=True)
class Search:
    """It has no modality. Orthanc applies that after its cap, so that a short answer would prove nothing."""

    days: Span = _EVER
    seconds: Span = _ALL_DAY
    patient_id: str = ""
    id_suffix: str = ""

    def keys(self) -> dict[str, str]:
        keys = {"PatientID": self.patient_id or (self.id_suffix and f"*{self.id_suffix}")}
        if self.days != _EVER:
            ends = ("" if day in _EVER else date.fromordinal(day).isoformat().replace("-", "") for day in self.days)
            keys["StudyDate"] = "-".join(ends)
        if self.seconds != _ALL_DAY:
            # Some compare times as text, where 1200 comes before 120000.
            start = _clock(self.seconds.first).removesuffix("00")
            keys["StudyTime"] = (
                f"{start.removesuffix('00') if len(start) == 4 else start}-{_clock(self.seconds.last)}.999999"
            )
        return keys

    def admits(self, study: Study) -> bool:
        has_suffix = not study.patient_id or study.patient_id.lower().endswith(self.id_suffix.lower())
        return has_suffix and self.days.admits(_day(study)) and self.seconds.admits(_second(study))


class _Seen(NamedTuple):
    studies: frozenset[Study]
    length: int
    cut: str


class UnlistedError(PeerRefusedError):
    """There may be studies that the PACS did not list."""


class Listing:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._longest = 0
        self._is_capped = False

    def studies(self, search: Search, progress: Progress | None = None) -> list[Study]:
        """In the order of their UIDs. A study without a date lies in no period."""
        parts = _steps(search) if progress else [search]
        shown: Progress = progress or quietly
        answers = [(part, self._ask(part)) for part in shown(parts, "Listing studies", len(parts))]
        found: set[Study] = set()
        for part, answer in shown(answers, "Checking the list", len(answers)):
            found |= self._completed(part, answer)
        return sorted(one for one in found if one.uid and search.admits(one) and (one.day or search.days == _EVER))

    def _ask(self, search: Search) -> _Seen:
        rows, cut = find_studies(self._archive, **search.keys())
        self._longest = max(self._longest, len(rows))
        self._is_capped |= bool(cut)
        return _Seen(frozenset(map(Study.of, rows)), len(rows), cut)

    def _completed(self, search: Search, seen: _Seen) -> Set[Study]:
        if not seen.cut and seen.length < max(self._longest, 2):
            return seen.studies
        own = frozenset(filter(search.admits, seen.studies))
        is_cut, is_confirmed = bool(seen.cut), False
        for parts, leaves_none_out in self._splits(search, own):
            answers = [(part, self._ask(part)) for part in parts]
            if not all(part.admits(study) for part, answer in answers for study in answer.studies):
                continue  # it ignores this key
            self._is_capped |= any(_uids(answer.studies) - _uids(own) for _, answer in answers)
            found = {study for part, answer in answers for study in self._completed(part, answer)}
            is_cut |= bool(_uids(found) - _uids(own))
            # A study that lacks the value is in no part. If one was seen, a cap may hide more of them.
            if _uids(own) <= _uids(found) and (leaves_none_out or not is_cut):
                return found
            is_confirmed |= len(found) > len(own) / 2
        if is_confirmed and not is_cut:
            return own
        raise UnlistedError(_unlisted(search, seen))

    def _splits(self, search: Search, seen: Set[Study]) -> Iterator[tuple[list[Search], bool]]:
        """Ways to ask in parts, each with whether the parts are all that there can be."""
        # Under a cap, what was seen may be only the start of the span.
        guides = () if self._is_capped else seen
        if search.days.first < search.days.last and (not seen or any(one.day for one in seen)):
            days = search.days.around([day for day in map(_day, guides) if day is not None])
            yield [replace(search, days=part) for part in days], True
        times = [second for second in map(_second, seen) if second is not None]
        if search.days.first == search.days.last and search.seconds.first < search.seconds.last and (times or not seen):
            seconds = search.seconds.around(times if guides or len(set(times)) == 1 else [])
            yield [replace(search, seconds=part) for part in seconds], True
        # Anonymised studies may all have one date and time.
        before = {one.patient_id[: len(one.patient_id) - len(search.id_suffix)][-1:] for one in seen} - {""}
        if before and not search.patient_id:
            are_digits = before <= set(digits)
            signs = digits if are_digits else sorted({*digits, *ascii_letters, *before} - set("*?\\"))
            yield [replace(search, id_suffix=sign + search.id_suffix) for sign in signs], are_digits


def _steps(search: Search) -> list[Search]:
    """A period in even parts, so that progress can be shown."""
    first, last = search.days
    length = min(last, date.today().toordinal()) - first
    if first == _EVER.first or length < _STEPS:
        return [search]
    starts = [first + length * step // _STEPS for step in range(_STEPS)]
    return [replace(search, days=Span(start, end - 1)) for start, end in pairwise([*starts, last + 1])]


def _uids(studies: Set[Study]) -> set[str]:
    return {study.uid for study in studies}


def _unlisted(search: Search, seen: _Seen) -> str:
    if seen.cut and not seen.length:
        return f"it answers even the narrowest search with {seen.cut}. See its log"
    is_one_day = search.days.first == search.days.last
    where = f" of {date.fromordinal(search.days.first)}" if is_one_day else ""
    undated = "" if all(one.day for one in seen.studies) else "give --since to leave out studies without a date, "
    return (
        f"its list of the studies{where} may be capped at {seen.length:,}, and no narrower search shows them all, so a "
        f"sample would not be random. Raise its limit on query results, {undated}or give --accessions"
    )
