"""The sentences that readers see, the same in every format. They hold no probabilities."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NotRequired, Self, TypedDict, TypeVar

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.decision import Decision
from monai_conformal.calibration.promises import promises
from monai_conformal.notes import Note, NoteRecord
from monai_conformal.reports.caveats import caveats
from monai_conformal.tables.groups import group_name
from monai_conformal.tasks.records import Observations, Result

STATUS = Note("preliminary")
STATES = {"ruled_in": "Ruled in", "undetermined": "Undetermined", "ruled_out": "Ruled out"}
CONFIDENCE_WORDS = {
    "highly_confident": "Highly confident",
    "cautionary": "Cautionary",
    "uncertain": "Uncertain",
    "non_diagnostic": "Non-diagnostic",
}

_Item = TypeVar("_Item")


class TextRecord(TypedDict):
    """What readers see, as plain strings."""

    status: str
    summary: list[str]
    notes: list[str]
    promises: list[str]
    condition: str


class GroupPromiseRecord(TypedDict):
    heading: str
    sentences: list[NoteRecord]


class WordingRecord(TypedDict):
    """A `ReportText` as JSON, with the code and the fields of each note."""

    findings: dict[str, list[str]]
    set_heading: str
    set_lines: list[str]
    notes: list[NoteRecord]
    promises: list[GroupPromiseRecord]
    condition: NoteRecord | None
    provenance: NoteRecord
    replacement: NoteRecord | None
    caveats: NotRequired[dict[str, list[NoteRecord]]]


@dataclass(frozen=True)
class GroupPromise:
    """What is promised for a group. `heading` names it, and its images if the study has others."""

    heading: str
    sentences: tuple[str, ...]

    def __str__(self) -> str:
        return " ".join((f"{self.heading}.", *self.sentences))


@dataclass(frozen=True)
class ReportText:
    """A report in words. `findings` has the titles in each state that occurs, the most urgent state first.

    `caveats` stand beside the findings of a state. Without a calibrated set, `set_heading` and `set_lines` are empty.
    """

    findings: Mapping[str, tuple[str, ...]]
    set_heading: str
    set_lines: tuple[str, ...]
    confidence: str
    notes: tuple[str, ...]
    promises: tuple[GroupPromise, ...]
    condition: str
    notice: str = ""
    provenance: str = ""
    replacement: str = ""
    caveats: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def has_confidence(self) -> bool:
        """Without a classifier there is no answer to be confident of, though a study may be non-diagnostic."""
        return bool(self.findings or self.set_heading) or self.confidence == CONFIDENCE_WORDS["non_diagnostic"]

    @property
    def summary(self) -> list[str]:
        """The result in a few sentences."""
        lines = []
        for state, titles in self.findings.items():
            lines += [f"{STATES[state]}: {'; '.join(titles)}.", " ".join(self.caveats.get(state, ()))]
        possible = self.set_heading and f"{self.set_heading}: {'; '.join(self.set_lines)}."
        return [line for line in (*lines, possible, f"Confidence: {self.confidence}." * self.has_confidence) if line]

    def text_record(self, status: str) -> TextRecord:
        return {
            "status": str(status),
            "summary": self.summary,
            "notes": list(map(str, self.notes)),
            "promises": list(map(str, self.promises)),
            "condition": str(self.condition),
        }

    def record(self) -> WordingRecord:
        return {
            "findings": {state: list(titles) for state, titles in self.findings.items()},
            "set_heading": self.set_heading,
            "set_lines": list(map(str, self.set_lines)),
            "notes": note_records(self.notes),
            "promises": [{"heading": one.heading, "sentences": note_records(one.sentences)} for one in self.promises],
            "condition": Note.of(self.condition).record() if self.condition else None,
            "provenance": Note.of(self.provenance).record(),
            "replacement": Note.of(self.replacement).record() if self.replacement else None,
            "caveats": {state: note_records(notes) for state, notes in self.caveats.items()},
        }

    @classmethod
    def stored(cls, record: WordingRecord, confidence: str, notice: str) -> Self:
        return cls(
            findings={state: tuple(titles) for state, titles in record["findings"].items()},
            set_heading=record["set_heading"],
            set_lines=tuple(record["set_lines"]),
            confidence=CONFIDENCE_WORDS[confidence],
            notes=stored_notes(record["notes"]),
            promises=tuple(GroupPromise(one["heading"], stored_notes(one["sentences"])) for one in record["promises"]),
            condition=Note.stored(record["condition"]) if record["condition"] else "",
            notice=notice,
            provenance=Note.stored(record["provenance"]),
            replacement=Note.stored(record["replacement"]) if record["replacement"] else "",
            caveats={state: stored_notes(notes) for state, notes in record.get("caveats", {}).items()},
        )


def note_records(notes: Iterable[str]) -> list[NoteRecord]:
    return [Note.of(note).record() for note in notes]


def stored_notes(records: Iterable[NoteRecord]) -> tuple[Note, ...]:
    return tuple(map(Note.stored, records))


def describe(
    calibration: Calibration, study: Result, decisions: Sequence[Decision], nouns: tuple[str, str], more: Sequence[str]
) -> ReportText:
    """Put a study's decision, and those of its cases, into words. `nouns` name one case and several.

    `more` are notes on the study as a whole.
    """
    count, seen = len(decisions), calibration.task.observations(study)
    shown = [one for one in seen.findings if one.for_readers]
    titles = {state: tuple(one.title for one in shown if one.state == state) for state in STATES}
    notes = [
        Note.of(note).about(images) if images else note
        for note, images in _by_images((decision.notes for decision in decisions), nouns).items()
    ]
    several = [Note("several_cases", count=count, noun=nouns[0], nouns=nouns[1])] if count > 1 else []
    decided = decisions if calibration.policy.has_outputs else ()
    made = _by_images(([(group_name(each.group), *promises(calibration, each, nouns))] for each in decided), nouns)
    heading, lines = (seen.heading, seen.lines) if count == 1 else _of_several(calibration, seen, decisions, nouns[0])
    return ReportText(
        findings={state: each for state, each in titles.items() if each},
        set_heading=heading,
        set_lines=lines,
        confidence=CONFIDENCE_WORDS[study.confidence],
        notes=(*seen.notes, *notes, *more, *several),
        promises=tuple(
            GroupPromise(f"Group: {group} ({images})" if images else f"Group: {group}", tuple(sentences))
            for (group, *sentences), images in made.items()
        ),
        condition=Note("condition") if any(decision.basis == "group" for decision in decided) else "",
        caveats=caveats(calibration, seen.findings, decisions, nouns),
    )


def _of_several(
    calibration: Calibration, study: Observations, decisions: Sequence[Decision], noun: str
) -> tuple[str, tuple[str, ...]]:
    """The heading and lines of a study of several cases. It has no sizes of its own, so each case's are given."""
    if not decisions[0].structures:
        return study.heading, study.lines
    each = [calibration.task.observations(decision) for decision in decisions]
    lines = (
        Note.of(line).about(f"{noun} {number}")
        for number, seen in enumerate(each, 1)
        for line in (seen.lines if seen.measurements or not seen.lines else [Note("no_sizes")])
    )
    return each[0].heading, tuple(lines)


def _by_images(items_per_image: Iterable[Iterable[_Item]], nouns: tuple[str, str]) -> dict[_Item, str]:
    """Each distinct item, with the images that have it ("images 1, 3"), or "" if all do."""
    numbers: dict[_Item, list[str]] = {}
    per_image = list(items_per_image)
    for number, items in enumerate(per_image, 1):
        for item in dict.fromkeys(items):
            numbers.setdefault(item, []).append(str(number))
    return {
        item: "" if len(found) == len(per_image) else f"{nouns[len(found) > 1]} {', '.join(found)}"
        for item, found in numbers.items()
    }
