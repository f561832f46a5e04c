"""A run's reports wait in a scratch folder, and take the place of the earlier ones together."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from monai_conformal.dicom.header import is_ours, peek_header
from monai_conformal.errors import InputError
from monai_conformal.files import PRIVATE_FOLDER

_REPORT_KEYS = {"study_uid", "model", "set", "findings", "confidence", "decisions"}


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """A scratch folder inside `out`, which may be a mount of its own."""
    is_new = not out.exists()
    out.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(dir=out, prefix=".", suffix=".partial") as staged:
            yield Path(staged)
    except BaseException:
        if is_new and not any(out.iterdir()):
            out.rmdir()
        raise


def replace_reports(staged: Path, out: Path, masks_of: Callable[[Path], set[Path]]) -> None:
    """Move the staged files into `out`. The JSON files come last. Then the replaced reports' masks are removed.

    `masks_of` gives the files of the masks that a report's JSON lists.
    """
    files = sorted(filter(Path.is_file, staged.rglob("*")), key=lambda file: file.suffix == ".json")
    moves = {file: out / file.relative_to(staged) for file in files}
    earlier = {file for target in moves.values() if target.suffix == ".json" for file in masks_of(target)}
    earlier = {file for file in earlier if file.is_file() and (file.suffix != ".dcm" or is_report(file))}
    for target in moves.values():
        blocking = [folder for folder in target.parents if folder.is_file()]
        blocking += [target] if target.exists() and not (target in earlier or is_report(target)) else []
        if blocking:
            raise InputError(
                f"{blocking[0]} is in the way and is not a report of monai-conformal. Move it, or give another folder."
            )
    for file, target in moves.items():
        for folder in reversed(target.relative_to(out).parents):
            (out / folder).mkdir(PRIVATE_FOLDER, exist_ok=True)
        file.replace(target)
    for file in earlier - set(moves.values()):
        file.unlink()


def is_report(file: Path) -> bool:
    if not file.is_file():
        return False
    if file.suffix == ".dcm":
        return is_ours(peek_header(file))
    try:
        record = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(record, dict) and record.keys() >= _REPORT_KEYS
