"""The true masks that a table of labels names: kept apart from the images, and checked before any is scored."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from monai_conformal.dicom.cases import Case
from monai_conformal.dicom.grids import read_grid
from monai_conformal.dicom.masks import mask_on
from monai_conformal.errors import InputError
from monai_conformal.pipeline.infer.workers import in_workers
from monai_conformal.pipeline.labels import MASK
from monai_conformal.progress import Progress
from monai_conformal.tasks.segmentation_policy import SegmentationPolicy

_MOST_NAMED = 20
_MASKS_PER_TASK = 4


def mask_of(case: Case) -> Path | None:
    return Path(cell) if (cell := case.attributes.get(MASK)) else None


def without_masks(files: Sequence[Path], masks: Iterable[Path]) -> list[Path]:
    """A mask often lies in the image folder, and under its image's name."""
    known = set(map(_identity, masks))
    return [file for file in files if _identity(file) not in known] if known else list(files)


def _identity(file: Path) -> tuple[int, int] | Path:
    """The same by any link or spelling. Some file systems number no files."""
    with suppress(OSError, ValueError):
        if (status := file.stat()).st_ino:
            return status.st_dev, status.st_ino
    return file.absolute()


def check_masks(
    cases: Iterable[Case], policy: SegmentationPolicy, classes: Sequence[str], workers: int, progress: Progress
) -> None:
    """All or nothing: without the cases whose masks are at fault, a table is no longer a fair sample."""
    if not (pairs := [(mask, case.files) for case in cases if (mask := mask_of(case))]):
        return
    results = in_workers(partial(_fault, policy, classes), pairs, workers, _MASKS_PER_TASK)
    if faults := list(filter(None, progress(results, "Checking masks", len(pairs)))):
        rest = [f"and {len(faults) - _MOST_NAMED} more."] * (len(faults) > _MOST_NAMED)
        head = f"{len(faults)} of the {len(pairs)} masks can't be used, so nothing was scored:"
        raise InputError("\n".join([head, *faults[:_MOST_NAMED], *rest]))


def _fault(policy: SegmentationPolicy, classes: Sequence[str], pair: tuple[Path, Sequence[Path]]) -> str:
    mask, files = pair
    try:
        grid = read_grid(files)
    except InputError:
        return ""  # the image's fault, which scoring names
    try:
        mask_on(mask, grid, policy, classes)
    except InputError as error:
        return str(error)
    return ""
