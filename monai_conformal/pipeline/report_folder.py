"""Report every study under a folder, and put the reports in the place of an earlier run's."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from monai_conformal.calibration.fitted import Calibration
from monai_conformal.dicom.equipment import is_ours
from monai_conformal.dicom.header import find_files, peek_header
from monai_conformal.dicom.values import text_of
from monai_conformal.errors import InputError
from monai_conformal.pipeline.cases import Progress, Tally, quietly
from monai_conformal.pipeline.grouping import gather_cases
from monai_conformal.pipeline.studies import open_model, report_study
from monai_conformal.reports.writing import write_report

_REPORT_KEYS = {"study_uid", "model", "set", "findings", "confidence", "decisions"}


def report_folder(
    folder: Path,
    bundle: str | Path,
    out: Path,
    calibration: Calibration | Path | None = None,
    device: str | None = None,
    progress: Progress = quietly,
) -> Tally:
    """Write the reports into `out`. Only file names are held for the whole folder, and one study at a time."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder for the reports.")
    files = find_files(folder)
    model, fitted = open_model(bundle, calibration, device)
    studies = defaultdict(list)
    for file in progress(files, "Reading headers", len(files)):
        studies[text_of(peek_header(file), "StudyInstanceUID")].append(file)
    tally = Tally()
    # To count or name them: none can be a case.
    _, strays = gather_cases(studies.pop("", []), model.selection, model.input, (), tally)
    tally.check_found_dicom(folder, len(studies))
    with _staging(out) as staged:
        for study in progress(studies.values(), "Reporting studies", len(studies)):
            # A file that has lost its study UID may be the last slice of a series beside it, or a second view.
            folders = {file.parent for file in study} if model.input.kind != "image" else set()
            outcome = report_study(model, fitted, [*study, *(file for file in strays if file.parent in folders)])
            named = set(map(str, tally.unreadable)) if strays else set()
            tally.refused += outcome.refused
            tally.scored += outcome.scored
            tally.skipped += outcome.skipped
            tally.unreadable += [error for error in outcome.unreadable if str(error) not in named]
            if outcome.report and outcome.has_result:
                write_report(outcome.report, staged)
        if not tally.failed_wholly:
            _replace_reports(staged, out)
    return tally


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """A scratch folder inside `out`, which may be a mount of its own."""
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(dir=out, prefix=".", suffix=".partial") as staged:
            yield Path(staged)
    except BaseException:
        if is_new and not any(out.iterdir()):
            out.rmdir()
        raise


def _replace_reports(staged: Path, out: Path) -> None:
    earlier = {file for file in out.iterdir() if _is_report(file)}
    moves = {file: out / file.name for file in staged.iterdir()}
    for target in moves.values():
        if target.exists() and target not in earlier:
            raise InputError(f"{target} is in the way and is not one of our reports. Move it, or give another folder.")
    for file, target in moves.items():
        file.replace(target)
    for stale in earlier - set(moves.values()):
        stale.unlink()


def _is_report(file: Path) -> bool:
    """By name and content both: a report that came back from a PACS under another name may be an input."""
    if not file.is_file() or not file.name.endswith((".sr.dcm", ".picture.dcm", ".json")):
        return False
    if file.suffix == ".dcm":
        return is_ours(peek_header(file))
    try:
        record = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(record, dict) and record.keys() >= _REPORT_KEYS
