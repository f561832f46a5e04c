"""A table of report texts, turned into a table of labels for `infer`."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from monai_conformal.errors import InputError, listed
from monai_conformal.gate.drafts import MAX_CHARACTERS
from monai_conformal.gate.labelers.base import NO_FINDING, Labeler
from monai_conformal.gate.labelers.phrases import CHEST, OTHER_BODY_PARTS
from monai_conformal.gate.labelers.rules import is_legible
from monai_conformal.gate.labels import open_labeler
from monai_conformal.gate.policy import LabelerChoice, as_gate_policy
from monai_conformal.gate.report_truth import UNREAD, ReportMapping, State, States, states_of
from monai_conformal.tables.groups import FIRST_STUDY
from monai_conformal.tables.names import comparable
from monai_conformal.tables.table import STUDY_KEYS, Table, header_key, naming, read_table, write_table
from monai_conformal.tasks import as_policy
from monai_conformal.tasks.class_policy import ClassPolicy
from monai_conformal.tasks.truth import BY_PROGRAM, LABELLED_BY

_TITLE_WORDS = 3
_NO_READING = re.compile(r"\b(?:non[- ]?diagnostic|uninterpretable|technically inadequate)\b", re.I)
_Value = TypeVar("_Value")
_CELLS = {State.PRESENT: "1", State.ABSENT: "0", State.UNKNOWN: ""}
_EXAMPLE = "List the labeler's labels, like `report_labels: {{{}: [Consolidation, Pneumonia]}}`.".format


@dataclass(frozen=True)
class Labelled:
    """How many studies have each state of a finding, and each label. None stands for an unknown label."""

    labeler: str
    studies: int
    answers: dict[str, Counter[State]]
    labels: Counter[str | None]

    def __str__(self) -> str:
        lines = [f"Studies: {self.studies:,}."]
        for name, counts in self.answers.items():
            yes, no, unknown = (counts[state] for state in _CELLS)
            lines.append(f"  label_{name}: {yes:,} yes, {no:,} no, {unknown:,} unknown")
        if self.labels:
            known = (f"{count:,} {name}" for name, count in self.labels.most_common() if name)
            lines.append(f"  label: {listed(known, 12) or 'none known'}, {self.labels[None]:,} unknown")
        lines.append(
            f"A program ({self.labeler}) assigned these labels, and no person has checked them. Compare some with "
            f"their reports: the promises will hold against these labels, and say nothing of the unknown cases."
        )
        return "\n".join(lines)


def label_from_reports(
    path: Path, columns: Sequence[str], policy: Path, out: Path, gate_policy: Path | None = None
) -> Labelled:
    """Write a row for each study, without any of the text. `columns` hold the parts of a report, in order."""
    mapping, labeler, table = _mapping(policy), _labeler(gate_policy), read_table(path, STUDY_KEYS)
    studies, texts = _studies(table, table.study_key), _texts(table, columns)
    states = _states(table, texts, labeler)
    # Only what the groups need goes on, since an export also holds names.
    wanted = set(map(header_key, (*mapping.policy.attributes, FIRST_STUDY))) - set(map(header_key, columns))
    carried = {name: table.column(name) for name in table.columns if header_key(name) in wanted}
    answers, labels = {name: Counter[State]() for name in mapping.findings}, Counter[str | None]()
    rows, disputed, source = [], [], f"{BY_PROGRAM} ({labeler.fingerprint})"
    unknown = "unknown" if mapping.policy.has_independent_labels else ""  # there an empty label means none
    for study, own in studies.items():
        reports = [states[row] for row in own if texts[row]] or [UNREAD]
        said = [mapping.answers(one) for one in reports]
        named = [_label_cell(mapping, one) for one in reports]
        agreed = {name: _agreed((one[name] for one in said), State.UNKNOWN) for name in answers}
        label = None if State.UNKNOWN in agreed.values() else _agreed(named, None)
        if len(set(named)) > 1 or any(one != said[0] for one in said):
            disputed.append(own[0])
        for name, state in agreed.items():
            answers[name][state] += 1
        labels.update([label] * mapping.has_label)
        if label or agreed:  # without columns for findings, `calibrate` takes no unknown label
            cells = [label or unknown] * mapping.has_label + [_CELLS[state] for state in agreed.values()]
            attributes = (_agreed((column[row] for row in own if column[row]), "") for column in carried.values())
            rows.append([study, *cells, *attributes, source])
    if not any(labels) and all(counts.keys() == {State.UNKNOWN} for counts in answers.values()):
        raise InputError(
            f"{path}: no report gives a label for a class or finding of {policy}. Check --column and the policy."
        )
    _warn(table, disputed, "studies have reports that differ. The labels that they differ on are unknown")
    header = ["label"] * mapping.has_label + [f"label_{name}" for name in answers]
    write_table(out, ["id", *header, *carried, LABELLED_BY], rows)
    return Labelled(labeler.fingerprint, len(studies), answers, labels)


def _mapping(file: Path) -> ReportMapping:
    if not isinstance(policy := as_policy(file), ClassPolicy):
        raise InputError(
            f"{file}: labels from reports are only for classification, not for regression or segmentation. Give a "
            f"classifier's policy."
        )
    with naming(file):
        mapping = ReportMapping.of(policy)
    classes = mapping.unmapped_classes
    findings = [name for name in policy.finding_classes if name not in mapping.findings]
    if not (mapping.has_label or mapping.findings):
        if not (names := classes or findings):
            raise InputError(
                f"{file} names no classes and no findings. Add those that you want to label from the reports."
            )
        raise InputError(f"{file} does not say which report labels stand for {listed(names)}. {_EXAMPLE(names[0])}")
    if names := list(dict.fromkeys(classes + findings)):
        lacking = listed(["label"] * bool(classes) + [f"label_{name}" for name in findings])
        warnings.warn(
            f"{file} does not say which report labels stand for {listed(names)}, so there is no column {lacking}. "
            + _EXAMPLE(names[0]),
            stacklevel=2,
        )
    return mapping


def _labeler(gate_policy: Path | None) -> Labeler:
    """The strict rules by default, since the others call a report of emphysema No Finding."""
    choice = as_gate_policy(gate_policy).labeler if gate_policy else None
    if not (labeler := open_labeler(choice or LabelerChoice(name="strict_rules"))):
        raise InputError(f"{gate_policy} has `labeler: none`. Choose another labeler, or leave out --gate-policy.")
    return labeler


def _studies(table: Table, key: str) -> dict[str, list[int]]:
    """The rows of each study."""
    rows = defaultdict(list)
    for row, study in enumerate(table.column(key)):
        rows[study].append(row)
    nameless = rows.pop("", [])
    if not rows:
        raise InputError(f"{table.path} has no row with a value under {key}. Add a row for each report.")
    _warn(table, nameless, f"rows have no {key}, and are left out")
    return rows


def _texts(table: Table, columns: Sequence[str]) -> list[str]:
    texts = ["\n".join(filter(None, parts)) for parts in zip(*map(table.column, columns), strict=True)]
    for row, text in enumerate(texts):
        if len(text) > MAX_CHARACTERS:
            raise InputError(
                f"{table.path}, {table.where(row)}: the report is past the limit of {MAX_CHARACTERS:,} characters. "
                "Look for a stray quote, or remove the row."
            )
    return texts


def _states(table: Table, texts: Sequence[str], labeler: Labeler) -> list[States]:
    if not (legible := list(filter(_reads_chest, dict.fromkeys(texts)))):
        raise InputError(f"{table.path}: no text is a chest report in English. Name the reports' column with --column.")
    said = labeler(legible)
    read = dict(zip(legible, map({one: states_of(one) for one in set(said)}.__getitem__, said), strict=True))
    unread = [row for row, text in enumerate(texts) if text not in read]
    _warn(
        table,
        unread,
        "texts are empty, cut off, non-diagnostic or not a chest report in English. Their labels are unknown",
    )
    return [read.get(text, UNREAD) for text in texts]


def _reads_chest(text: str) -> bool:
    """A report of an image that could not be read denies nothing. Nor does one that is headed by another body part."""
    words = [
        word.removesuffix("s") if word.removesuffix("s") in CHEST else word
        for word in re.findall("[a-z]+", text.lower())
    ]
    is_elsewhere = CHEST.isdisjoint(words) and not OTHER_BODY_PARTS.isdisjoint(words[:_TITLE_WORDS])
    return is_legible(text) and not is_elsewhere and not _NO_READING.search(text)


def _label_cell(mapping: ReportMapping, states: States) -> str | None:
    if (label := mapping.label(states)) is None:
        return None
    # No Finding stands for an empty multi-label, unless it is a class.
    is_class = comparable(NO_FINDING) in map(comparable, mapping.classes)
    return "|".join(label) or (None if is_class else NO_FINDING)


def _agreed(values: Iterable[_Value], otherwise: _Value) -> _Value:
    return distinct.pop() if len(distinct := set(values)) == 1 else otherwise


def _warn(table: Table, rows: Sequence[int], text: str) -> None:
    if rows:
        warnings.warn(f"{table.path}: {len(rows):,} of the {text}: {listed(map(table.where, rows))}.", stacklevel=2)
