"""Score the images under a folder into a score table."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from pydicom import Dataset

from monai_conformal.calibration.policy import as_policy
from monai_conformal.calibration.tables import header_key, write_table
from monai_conformal.dicom.attributes import read_attribute, read_attributes
from monai_conformal.dicom.header import find_files, peek_header, sop_class
from monai_conformal.errors import InputError, listed
from monai_conformal.pipeline.cases import Tally
from monai_conformal.pipeline.grouping import gather_cases
from monai_conformal.pipeline.labels import Labels
from monai_conformal.pipeline.model import Model
from monai_conformal.progress import Progress, quietly

NO_LABEL = "not in the table of labels"


def infer_folder(
    folder: Path,
    bundle: str | Path,
    out: Path,
    labels: Path | None = None,
    policy: Path | None = None,
    device: str | None = None,
    progress: Progress = quietly,
) -> Tally:
    """Write a row per case. The labels and the policy are checked before anything is scored."""
    table = Labels(labels) if labels else None
    carried = list(table.columns) if table else []
    extra = _header_attributes(policy, carried) if policy else []
    check_table_out(out)
    files = find_files(folder)
    model = Model(bundle, device)
    tally = Tally()
    found, _ = gather_cases(progress(files, "Reading headers", len(files)), model.selection, model.input, extra, tally)
    tally.check_found_dicom(folder, len(found))
    cases = table.attach(found, folder) if table else found
    if len(cases) < len(found):
        tally.skipped[NO_LABEL] = sum(len(case.files) for case in found) - sum(len(case.files) for case in cases)

    columns = _distinct(["id", "file", *read_attributes(Dataset(), extra), *carried, "model"])
    rows, blank = [], []
    for case in progress(cases, "Scoring", len(cases)):
        logits = model.score_case(case)
        if isinstance(logits, InputError):
            tally.fail(logits)
            continue
        if logits.isnan().any():
            blank.append(case.files[0])
        file = os.fsencode(case.files[0]).decode(errors="backslashreplace")
        cells = case.attributes | {"file": file, "model": model.fingerprint}
        rows.append([*(cells.get(name, "") for name in columns), *logits.tolist()])
    tally.scored = len(rows)
    if blank:
        warnings.warn(
            f"Blank {tally.nouns[1]} have empty scores, which calibrate refuses: {listed(blank)}.", stacklevel=2
        )
    if not tally.failed_wholly:
        write_table(out, [*columns, *(f"logit_{name}" for name in model.classes)], rows)
    return tally


def _header_attributes(policy: Path, carried: list[str]) -> list[str]:
    """What the policy reads from headers, beyond the columns that every table gets."""
    built_in = list(read_attributes(Dataset()))
    names = []
    for name in _distinct([*built_in, *as_policy(policy).attributes])[len(built_in) :]:
        try:
            read_attribute(Dataset(), name)
            names.append(name)
        except InputError as error:
            if header_key(name) not in map(header_key, carried):
                raise InputError(f"{policy}: {error} Or give it as a column of --labels.") from None
    return names


def _distinct(names: Iterable[str]) -> list[str]:
    """Tables find their columns in any letter case, so the first spelling stands for all."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(header_key(name), name)
    return list(spellings.values())


def check_table_out(out: Path) -> None:
    """Better now than after hours of scoring."""
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give the name of a file to write, such as scores.csv.")
    if out.is_file() and sop_class(peek_header(out)):
        raise InputError(f"{out} is a DICOM file and would be overwritten. Give another name for the table.")
    if not os.access(next(parent for parent in out.absolute().parents if parent.exists()), os.W_OK):
        raise InputError(f"{out} can't be written. Give a folder that you may write to.")
