"""Join a table of labels to the cases that its ids name."""

import os
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import get_args

from monai_conformal.dicom.cases import Case
from monai_conformal.dicom.history import is_first_study
from monai_conformal.errors import InputError, listed
from monai_conformal.tables.groups import FIRST_STUDY, first_studies
from monai_conformal.tables.names import as_text, comparable, sex_code
from monai_conformal.tables.table import ACCESSION, STUDY_KEYS, Table, header_key, read_table, refuse_thousands
from monai_conformal.tasks.mask_inputs import evidence_columns, label_columns
from monai_conformal.tasks.regression_policy import Output
from monai_conformal.tasks.truth import (
    answer_columns,
    holds_answers,
    is_answer_column,
    named_after_findings,
    read_answers,
)

MASK = "mask"

_WRITTEN_BY_INFER = re.compile(r"file|study_uid|model|(logit|prob)_.*|uncertainty_(max_probability|variance|entropy)")


class LabelTable:
    """A table with a column `id`, or else one of accession numbers.

    `columns` are those to carry along; `label` and `first_study` are spelled so.
    `answers` names those that are a `label_<finding>`. They count among the `truths` wherever `label` does.
    `masks` has the file that each cell of a segmentation's column `mask` means, and that cell.
    Messages suggest no image's name or accession number if `hides_names` is set.
    """

    def __init__(self, path: Path, truths: Sequence[str] = ("label",), hides_names: bool = False) -> None:
        self.table, self.hides_names = read_table(path, STUDY_KEYS), hides_names
        self._key = header_key(self.table.study_key)
        self.ids = self.table.column(self._key)
        if not self.ids:
            raise InputError(f"{path} has a header but no rows. Add a row for each image or study.")
        names = [name for name in self.table.columns if header_key(name) != self._key]
        self.columns = {_spelled(name): self.table.column(name) for name in names}
        self._leave_out([name for name in names if _WRITTEN_BY_INFER.fullmatch(header_key(name))])
        first_studies(self.columns, len(self.ids), self._where)
        prefixed = filter(is_answer_column, self.columns)
        self.answers = [name for name in prefixed if holds_answers(name, self.columns[name], self._where)]
        given = {*map(header_key, self.columns), *(["label"] if self.answers else [])}
        self.is_labelled = not given.isdisjoint(truths)
        self.masks: dict[Path, str] = {}

    def _leave_out(self, ours: Sequence[str]) -> None:
        if ours:
            self._warn(f"left out the columns {listed(ours)}, which infer writes itself.")
        for name in ours:
            del self.columns[name]

    def read_as_numbers(self) -> None:
        """For a regression: check the labels, and carry no column that would be taken for an output of the model."""
        self._leave_out([name for name in self.columns if header_key(name) in get_args(Output)])
        if "label" in self.columns:
            try:
                refuse_thousands(self.table.column("label"))
                self.columns["label"] = list(map(as_text, self.table.numbers("label").tolist()))
            except InputError as error:
                raise InputError(f"{self.table.path}: {error}") from None

    def read_as_masks(self) -> None:
        """For a segmentation: find the masks from the table's folder, and carry no column that `infer` writes."""
        if "label" in self.columns and not self.table.has(MASK):
            raise InputError(
                f"{self.table.path} has a column label, but a segmentation's ground truth is a mask. Give each mask's "
                f"file in a column {MASK}."
            )
        ours = tuple(evidence_columns([""]) + label_columns([""]))
        self._leave_out([name for name in self.columns if header_key(name).startswith(ours)])
        if self.columns.pop("label", None):
            self._warn(f"left out the column label, since a segmentation's ground truth is in the column {MASK}.")
        self.columns = {MASK if header_key(name) == MASK else name: cells for name, cells in self.columns.items()}
        if cells := self.columns.get(MASK):
            files = {cell: from_folder(self.table.path.parent, cell) for cell in cells if cell}
            self.masks = {file: cell for cell, file in files.items()}
            self.columns[MASK], self.is_labelled = [str(files.get(cell, "")) for cell in cells], True

    def read_findings(self, findings: Collection[str], attributes: Iterable[str]) -> None:
        """In a table without other labels, a column that is named after a finding is its `label_<finding>`."""
        for name, label in named_after_findings(self.columns, findings, attributes, self._where).items():
            self.columns[label], self.is_labelled = self.columns.pop(name), True
            self.answers.append(label)

    def check_answers(self, findings: Iterable[str]) -> None:
        """Refuse what `calibrate` would refuse after all the scoring, and warn of a column for none of the findings."""
        for finding, cells in answer_columns(self.columns, findings).items():
            read_answers(finding, cells, len(cells), self._where)

    def _where(self, row: int) -> str:
        return f"{self.table.path}: {self.table.where(row)}"

    def attach(self, cases: Sequence[Case], folder: Path) -> list[Case]:
        """Add each row to its cases' attributes, and return the cases to score.

        A case without a row is left out of a labelled table, where an empty label would read as "no finding". So is
        one without a header, of which nothing is known; with a row, it takes that row's id.
        """
        rows = self._rows_of_cases(cases, folder)
        for name, cells in self.columns.items():
            self._carry(name, [(case, cells[rows[case.id]]) for case in cases if case.id in rows])
        kept = [case for case in cases if case.id in rows or not (self.is_labelled or case.names)]
        if without := [case.files[0] for case in cases if case.id not in rows]:
            fate = "are left out" if len(kept) < len(cases) else "get empty cells"
            self._warn(f"has no row for {len(without)} of the images, which {fate}: {listed(without)}.")
        self._warn_of_blanks([case for case in kept if case.id in rows])
        if self.masks:
            self._check_one_mask_each([(case, rows[case.id]) for case in kept])
        for case in kept:
            if case.names:
                case.attributes["id"] = self.ids[rows[case.id]]
        return kept

    def _check_one_mask_each(self, rows: Sequence[tuple[Case, int]]) -> None:
        """A study's two views may well be of one size, and then the mask of one would fit the other."""
        first: dict[int, Case] = {}
        for case, row in rows:
            if case.attributes[MASK] and first.setdefault(row, case) is not case:
                raise InputError(
                    f"{self._where(row)}: the id {self.ids[row]!r} names both {first[row].files[0]} and "
                    f"{case.files[0]}, and a mask is for one case. Give each its own row."
                )
        if not self.answers and (blank := [case.files[0] for case, _ in rows if not case.attributes[MASK]]):
            self._warn(
                f"the mask is empty for {len(blank)} of the images, which calibrate refuses: {listed(blank)}. An image "
                "without any structure needs a mask of zeros."
            )

    def _warn_of_blanks(self, cases: Sequence[Case]) -> None:
        """Not where some case has several labels: there an empty cell is the way to write none.

        Nor beside labels for single findings, where it means unknown.
        """
        labels = self.columns.get("label", [])
        if not labels or self.answers or any("|" in label for label in labels):
            return
        if blank := [case.files[0] for case in cases if not case.attributes["label"]]:
            self._warn(
                f"the label is empty for {len(blank)} of the images: {listed(blank)}. Fill it in or remove those rows, "
                "unless the task is multilabel and they have no finding."
            )

    def _index(self, cases: Sequence[Case], folder: Path) -> dict[str, dict[str, dict[str, Case]]]:
        """The cases that each name may mean, by the kind of name and by their id."""
        index: dict[str, dict[str, dict[str, Case]]] = defaultdict(lambda: defaultdict(dict))
        for case in cases:
            for kind, name in _names(case, folder):
                if self._key == "id" or kind == "accession" or case.names:  # the number 8 does not mean 8.dcm
                    index[name][kind][case.id] = case
        index.pop("", None)
        return index

    def _rows_of_cases(self, cases: Sequence[Case], folder: Path) -> dict[str, int]:
        index = self._index(cases, folder)
        rows: dict[str, int] = {}
        unmatched, accessions = [], second_keys(self.table)
        for row, text in enumerate(self.ids):
            kinds = index.get(as_name(text))
            if not kinds:
                unmatched.append(f"{text!r} ({self.table.where(row)})")
                continue
            meant = self._one_meaning(row, kinds)
            if accession := accessions[row]:
                is_known = "accession" in index.get(accession, {})
                check_same_study(self._where(row), accession, {case.accession for case in meant}, is_known)
            for case in meant:
                earlier = rows.setdefault(case.id, row)
                if any(cells[earlier] != cells[row] for cells in self.columns.values()):
                    raise InputError(
                        f"{self.table.path}: {self.table.where(earlier)} ({self.ids[earlier]!r}) and "
                        f"{self.table.where(row)} ({text!r}) both name {case.files[0]}, but differ. Keep one of them."
                    )
        missed = [text for text in self.ids if as_name(text) not in index]
        cause = _why_unmatched(missed, index, self.hides_names) if unmatched else ""
        if cases and not rows:
            raise InputError(
                f"{self.table.path}: no id names an image for this model under {folder}: {listed(unmatched, 3)}. Use "
                f"file names such as {cases[0].files[0].name!r}, SOP, series or study UIDs, or accession numbers"
                + ("." if self._key == "id" else ", in a column id.")
                + cause
            )
        if unmatched:
            self._warn(f"{len(unmatched)} of the ids name no image for this model: {listed(unmatched)}.{cause}")
        if repeated := [repr(text) for text, count in Counter(self.ids).items() if text and count > 1]:
            self._warn(f"{len(repeated)} of the ids are in several rows, and count once: {listed(repeated)}.")
        return rows

    def _one_meaning(self, row: int, kinds: dict[str, dict[str, Case]]) -> list[Case]:
        """A series, a study or an accession number may cover several images, if they are one patient's."""
        named = {key: case for cases in kinds.values() for key, case in cases.items()}
        if len(named) > 1 and (
            "file" in kinds
            or any(len(cases) != len(named) for cases in kinds.values())
            or len({case.attributes["patient_id"] or case.attributes["study_uid"] for case in named.values()}) > 1
        ):
            raise InputError(
                f"{self.table.path}: {self.table.where(row)}: the id {self.ids[row]!r} is ambiguous. It could mean "
                f"{listed(case.files[0] for case in named.values())}. Give the path within the folder, or the SOP "
                "Instance UID."
            )
        return list(named.values())

    def _carry(self, name: str, cells: list[tuple[Case, str]]) -> None:
        """Reports group by the header, so it wins. Only the patient is the table's: anonymisers blur that."""
        differing = []
        for case, cell in cells:
            key = next((known for known in case.attributes if header_key(known) == header_key(name)), name)
            told, given = case.attributes.get(key, ""), sex_code(cell) if key == "sex" else cell
            if told and given and _comparable(key, told) != _comparable(key, given):
                differing.append(case.files[0])
            case.attributes[key] = (given or told) if key == "patient_id" else (told or given)
        if differing:
            winner = "table's" if header_key(name) == "patient_id" else "header's"
            self._warn(f"{name} differs from the header of {listed(differing)}. The {winner} value is used.")

    def _warn(self, text: str) -> None:
        warnings.warn(f"{self.table.path}: {text}", stacklevel=2)


def second_keys(table: Table) -> list[str]:
    """The accession number of each row whose `id` is a bare number, which may just count rows or patients."""
    numbered = [cell.isdigit() for cell in table.column("id")] if table.has("id") else []
    if not (any(numbered) and (name := table.named(ACCESSION))):
        return [""] * len(table)
    return [cell if is_number else "" for cell, is_number in zip(table.column(name), numbered, strict=True)]


def check_same_study(where: str, accession: str, of_id: Collection[str], is_known: bool) -> None:
    """Refuse a row whose id is, perhaps by chance, a name of cases that have other accession numbers than the row.

    `is_known` says that some case has the row's number as it is spelled. Otherwise a spreadsheet may have changed it.
    """
    is_near = not any(of_id) or _loosely(accession) in map(_loosely, of_id)
    if accession and of_id and accession not in of_id and (is_known or not is_near):
        raise InputError(
            f"{where}: the id and the accession number name different studies. Remove or rename the column that "
            "does not say which study the row is for."
        )


def _spelled(column: str) -> str:
    return "label" if header_key(column) == "label" else FIRST_STUDY if is_first_study(column) else column


def from_folder(folder: Path, cell: str) -> Path:
    """With either separator, and with accents composed or not: a table and its files may be from different systems."""
    path = cell.strip('"').replace("\\", "/")  # Windows copies a path with quotes
    spellings = [folder.absolute() / each for each in (path, as_name(path), unicodedata.normalize("NFD", path))]
    return next(filter(os.path.exists, spellings), spellings[0])


def as_name(text: str) -> str:
    """An id as `file_names` would spell it."""
    return unicodedata.normalize("NFC", text).replace("\\", "/").removeprefix("./")


def _loosely(name: str) -> str:
    return name.casefold().lstrip("0")


def _why_unmatched(ids: Sequence[str], names: Iterable[str], hides_names: bool) -> str:
    """A near miss is suggested but not matched, since it could be another patient's."""
    loosely = {_loosely(name): name for name in names}
    for text in filter(None, ids):
        if near := loosely.get(_loosely(as_name(text))):
            meant = "spelled otherwise in the images" if hides_names else f"meant to be {near!r}"
            return f" Is {text!r} {meant}? Letter case counts, as do zeros, which spreadsheets drop."
    return ""


def file_names(file: Path, folder: Path, needs_extension: bool = False) -> tuple[str, ...]:
    names: tuple[str, ...] = (
        file.name,
        file.relative_to(folder).as_posix(),
        file.as_posix(),
        file.absolute().as_posix(),
    )
    names = tuple(map(as_name, names))  # macOS stores an accent as a character of its own
    if needs_extension or file.suffix[1:].isdigit():  # a file named by its UID has no extension
        return names
    extension = "".join(file.suffixes[-2:]) if file.name.lower().endswith(".nii.gz") else file.suffix
    return (*names, *(name.removesuffix(extension) for name in names))


def _names(case: Case, folder: Path) -> Iterator[tuple[str, str]]:
    if case.names:
        yield from (("file", name) for name in case.names)
        return
    for file in (*case.files, *case.copies):
        yield from (("file", name) for name in file_names(file, folder))
    for image in case.members or (case,):
        yield "image", image.id
        yield "series", image.series_uid
    yield "study", case.attributes["study_uid"]
    yield "accession", case.accession


def _comparable(column: str, text: str) -> str | float:
    text = comparable(text)
    try:
        return float(re.sub(r"y(ears?|rs?)?$", "", text) if column == "age" else text)
    except ValueError:
        return text
