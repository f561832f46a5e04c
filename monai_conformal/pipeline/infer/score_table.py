"""The columns of `infer`'s table, and its rows."""

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydicom import Dataset

from monai_conformal.dicom.attributes import is_header_attribute, read_attribute, read_attributes
from monai_conformal.dicom.cases import Case
from monai_conformal.dicom.codecs import is_picture
from monai_conformal.dicom.header import peek_header, sop_class
from monai_conformal.dicom.history import without_first_study
from monai_conformal.dicom.volumes import is_nifti
from monai_conformal.errors import InputError, listed
from monai_conformal.pipeline.infer.pseudonyms import HASHED_COLUMNS, Pseudonyms, printable
from monai_conformal.pipeline.labels import MASK, LabelTable
from monai_conformal.tables.groups import FIRST_STUDY
from monai_conformal.tables.table import header_key
from monai_conformal.tasks.policy import Policy
from monai_conformal.tasks.truth import LABELLED_BY

_BUILT_IN = tuple(read_attributes(Dataset()))


def header_attributes(policy: Policy, file: Path | None, carried: Sequence[str]) -> list[str]:
    """What the policy reads from headers, beyond the columns that every table gets."""
    names = _distinct([*_BUILT_IN, *without_first_study(policy.attributes)])[len(_BUILT_IN) :]
    for name in names:
        if header_key(name) not in map(header_key, carried):
            try:
                read_attribute(Dataset(), name)
            except InputError as error:
                raise InputError(f"{file}: {error} Or give it as a column of --labels.") from None
    return list(filter(is_header_attribute, names))


def attribute_columns(from_headers: Sequence[str], carried: Sequence[str]) -> list[str]:
    return _distinct(["id", "file", *_BUILT_IN, FIRST_STUDY, *from_headers, *carried])


def shareable(table: LabelTable | None, policy: Policy | None, kept: Sequence[str]) -> list[str]:
    """Any column of a user's table may hold names, so only those that are needed or asked for go on."""
    carried, answers = (list(table.columns), table.answers) if table else ([], [])
    if policy and policy.has_masks:
        if MASK in map(header_key, kept):
            raise InputError(f"--keep-column names {MASK}, whose paths may identify patients. Leave it out.")
        carried = [name for name in carried if name != MASK]
    keys = list(map(header_key, carried))
    if unknown := [name for name in kept if header_key(name) not in keys]:
        raise InputError(f"--keep-column names {listed(unknown)}. Give a column of --labels: {listed(carried, 20)}.")
    grouped = policy.attributes if policy else ()
    allowed = set(map(header_key, (*_BUILT_IN, FIRST_STUDY, "label", LABELLED_BY, *answers, *grouped, *kept)))
    if dropped := [name for name in carried if header_key(name) not in allowed]:
        warnings.warn(
            f"Left out the columns {listed(dropped, 20)}, which may identify patients. To share one as it is, name it "
            "with --keep-column.",
            stacklevel=2,
        )
    return [name for name in carried if name not in dropped]


def attribute_cells(case: Case, columns: Sequence[str], folder: Path, pseudonyms: Pseudonyms | None) -> list[str]:
    """A file's hash is that of its path within the folder, so it does not change when the folder moves."""
    file = case.files[0].relative_to(folder).as_posix() if pseudonyms else case.files[0]
    cells = case.attributes | {"file": printable(file)}
    if pseudonyms:
        cells |= {name: pseudonyms(name, cells[name]) for name in HASHED_COLUMNS}
    return [cells.get(name, "") for name in columns]


def _distinct(names: Iterable[str]) -> list[str]:
    """Tables find their columns in any letter case, so the first spelling stands for all."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(header_key(name), name)
    return list(spellings.values())


def check_table_out(out: Path) -> None:
    """Refuse a table that can't be written, before any time is spent on scoring."""
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give the name of a file to write, such as scores.csv.")
    if out.is_file() and sop_class(peek_header(out)):
        raise InputError(f"{out} is a DICOM file and would be overwritten. Give another name for the table.")
    if out.is_file() and (is_picture(out) or is_nifti(out)):
        raise InputError(f"{out} is an image and would be overwritten. Give another name for the table.")
    if not os.access(next(parent for parent in out.absolute().parents if parent.exists()), os.W_OK):
        raise InputError(f"{out} can't be written. Give a folder that you may write to.")
