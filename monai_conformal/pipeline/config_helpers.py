"""What a bundle's own config calls for its data and its notice."""

import json
import warnings
from collections import defaultdict
from pathlib import Path

from monai_conformal.calibration.calibration import Calibration, as_calibration
from monai_conformal.dicom.cases import STUDY_KEY, Case, FileTally, gather_cases
from monai_conformal.dicom.header import find_files, peek_header, text_of
from monai_conformal.dicom.selection import Input, Selection
from monai_conformal.errors import InputError, listed
from monai_conformal.models.bundle import read_metadata


def bundle_notice(bundle_root: str | Path, calibration: Calibration | str | Path) -> str:
    """Return the notice that a bundle's metadata asks for on its reports, as the `notice` of `ReportSaver`.

    Args:
        bundle_root: the bundle's folder.
        calibration: a calibration, or the path of its file.

    Returns:
        The bundle's `notice`, followed by its entry in `calibration_notices` for this calibration, if there is one.

    Raises:
        InputError: the bundle's metadata or the calibration can't be read.
    """
    return read_metadata(Path(bundle_root)).conformal.notice_with(as_calibration(calibration))


def selected_images(folder: str | Path, bundle_root: str | Path) -> list[dict[str, str | list[str]]]:
    """Find the DICOM cases in a folder that pass a bundle's selection.

    Args:
        folder: the folder, which is searched recursively.
        bundle_root: the bundle's folder.

    Returns:
        A dictionary per case, as the data of a MONAI dataset. It has the path or paths under `image`, and a further
        entry from which `ReportSaver` learns of the study's other files.

    Raises:
        InputError: the bundle's metadata or a file can't be read, or no case passes the selection.
    """
    settings = read_metadata(Path(bundle_root)).conformal
    return [data for _, data in selected_cases(folder, settings.selection, settings.input)]


def selected_cases(
    folder: str | Path, selection: Selection, wanted: Input, key: str = "image"
) -> list[tuple[Case, dict[str, str | list[str]]]]:
    """Each case, with its data for a MONAI dataset."""
    files = find_files(folder)
    tally = FileTally()
    cases, _ = gather_cases(files, selection, wanted, (), tally)
    tally.unreadable += [case.refusal for case in cases if case.refusal]
    if tally.unreadable:  # such a file may belong to a study that would otherwise be decided without it
        raise InputError(listed(tally.unreadable))
    skipped = "; ".join(f"{reason} ({count})" for reason, count in tally.skipped.items())
    if not cases:
        raise InputError(f"{folder} holds no image for this model: {skipped or 'it is empty'}. Give another folder.")
    if skipped:
        warnings.warn(f"Files skipped: {skipped}.", stacklevel=1)
    others = defaultdict(list)
    for file in sorted(set(files).difference(*(case.files for case in cases))):
        others[text_of(peek_header(file), "StudyInstanceUID")].append(str(file))
    rules = selection.model_dump(exclude_defaults=True)

    def data(case: Case) -> dict[str, str | list[str]]:
        study = json.dumps({"selection": rules, "others": others[case.attributes["study_uid"]]})
        return {key: list(map(str, case.files)) if case.members else str(case.files[0]), STUDY_KEY: study}

    return [(case, data(case)) for case in cases]
