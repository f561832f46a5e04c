"""What is known to be true of cases: a label, an answer for single findings, or both."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from monai_conformal.errors import InputError, listed
from monai_conformal.tables.groups import distinct
from monai_conformal.tables.names import as_text, comparable, yes_or_no
from monai_conformal.tables.table import Table, header_key

NO_ANSWER = -1
LABELLED_BY, BY_PROGRAM = "labelled_by", "program"  # a column, and how its cells start for labels from reports

_ANSWER_COLUMN = re.compile(r"\s*label[_\s]+(.+)", re.IGNORECASE | re.DOTALL)
_UNANSWERED = {"", "-1", "−1", "unknown", "nan", "na", "n/a", "#n/a", "?"}


@dataclass(frozen=True)
class Truth:
    """`label` has a row per case, as its task reads it, which means nothing where `is_labelled` is false.

    `answers` has, by finding, 1, 0 or `NO_ANSWER` for each case. An answer overrules what the label implies.
    """

    label: Tensor
    is_labelled: Tensor
    answers: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of_labels(cls, label: Tensor) -> "Truth":
        return cls(label, torch.ones(len(label), dtype=torch.bool, device=label.device))

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, rows: Tensor) -> "Truth":
        return self._map(lambda values: values[rows])

    def to(self, device: torch.device | str) -> "Truth":
        return self._map(lambda values: values.to(device))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Truth":
        answers = {name: change(values) for name, values in self.answers.items()}
        return Truth(change(self.label), change(self.is_labelled), answers)


def is_answer_column(name: str) -> bool:
    """Whether a column is called `label_<something>`."""
    return bool(_ANSWER_COLUMN.fullmatch(name))


def table_answers(table: Table) -> dict[str, list[str]]:
    """A table's columns that are called `label_<something>`."""
    return {name: table.column(name) for name in table.columns if is_answer_column(name)}


def finding_of(column: str, findings: Iterable[str]) -> str | None:
    """The finding that a column `label_<finding>` is for."""
    match = _ANSWER_COLUMN.fullmatch(column)
    return next((name for name in findings if match and _key(name) == _key(match[1])), None)


def answer_of(cell: object) -> int | None:
    """1, 0 or `NO_ANSWER`, or None for a cell that is none of these."""
    text = as_text(cell)
    return NO_ANSWER if comparable(text) in _UNANSWERED else {"yes": 1, "no": 0}.get(yes_or_no(text))


def holds_answers(name: str, cells: Sequence[str], where: Callable[[int], str]) -> bool:
    """Whether a column is yes or no. Most filled cells tell, since one such as `label_source` may hold anything."""
    answers = list(map(answer_of, cells))
    if 0 < answers.count(None) < (len(answers) - answers.count(NO_ANSWER)) / 2:
        row = answers.index(None)
        raise InputError(
            f"{where(row)}: {name} is {cells[row]!r:.40}. Give 1, 0, yes or no, or leave it empty if unknown. If the "
            "column is not for a finding, give it another name, which does not start with label_."
        )
    return None not in answers


def named_after_findings(
    columns: Mapping[str, Sequence[str]], findings: Collection[str], groups: Iterable[str], where: Callable[[int], str]
) -> dict[str, str]:
    """In a table without other labels: each column with a finding's name, and its name as `label_<finding>`.

    One of them must be yes or no. Then all are meant as labels, and a cell that is none is refused later.
    """

    def is_answered(name: str) -> bool:
        return any(columns[name]) and holds_answers(name, columns[name], where)

    keys, grouped_by = set(map(header_key, columns)), set(map(header_key, groups))
    if "label" in keys or any(map(is_answered, filter(is_answer_column, columns))):
        return {}
    labels = {name: f"label_{header_key(name)}" for name in columns if header_key(name) not in grouped_by}
    named = {name: label for name, label in labels.items() if finding_of(label, findings) and label not in keys}
    return named if any(map(is_answered, named)) else {}


def answer_columns(columns: Mapping[str, Sequence[Any]], findings: Iterable[str]) -> dict[str, Sequence[Any]]:
    """The `label_<finding>` columns, by finding. One with answers for no finding is a likely slip, and is warned of."""
    spellings, found, unmatched = {_key(name): name for name in findings}, {}, []
    for name, cells in columns.items():
        if not (match := _ANSWER_COLUMN.fullmatch(name)):
            continue
        if (finding := spellings.get(_key(match[1]))) in found:
            raise InputError(f"There are two columns of labels for {finding}. Keep one.")
        if finding:
            found[finding] = cells
        elif None not in (kinds := {*map(answer_of, distinct(cells, len(cells), name)[0])}) and kinds - {NO_ANSWER}:
            unmatched.append(name)
    if unmatched:
        known = listed(spellings.values(), 20) or "none"
        warnings.warn(
            f"These columns are not used, since the policy has no such finding: {listed(unmatched)}. The policy's "
            f"findings are: {known}.",
            stacklevel=2,
        )
    return found


def read_answers(finding: str, cells: Sequence[Any], count: int, where: Callable[[int], str]) -> Tensor:
    values, index = distinct(cells, count, f"label_{finding}")
    answers = [*map(answer_of, values)]
    if None in answers:
        wrong = answers.index(None)
        raise InputError(
            f"{where(int((index == wrong).argmax()))}: label_{finding} is {values[wrong]!r:.40}. Give 1, 0, yes or no, "
            "or leave it empty if unknown."
        )
    return torch.tensor(answers, dtype=torch.int8)[index]


def read_each(answers: Mapping[str, Sequence[Any]], count: int, where: Callable[[int], str]) -> dict[str, Tensor]:
    """`read_answers` for the column of each finding."""
    return {name: read_answers(name, cells, count, where) for name, cells in answers.items()}


def _key(name: str) -> str:
    return comparable(name).replace("_", "")
