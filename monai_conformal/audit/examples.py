"""A few of an audit's cases with their contours. They are scored again, since a table keeps no voxels."""

import warnings
from pathlib import Path
from typing import Any, Literal

import nibabel
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from nibabel.orientations import apply_orientation, io_orientation
from numpy.typing import NDArray

from monai_conformal.audit.page import Plot, house_style
from monai_conformal.calibration.api import labelled_cases
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.decision import Decision, decide
from monai_conformal.dicom.cases import FileTally, gather_cases
from monai_conformal.dicom.masks import read_mask
from monai_conformal.dicom.pixels import load_pixels, stretched
from monai_conformal.dicom.volumes import is_nifti, read_volume
from monai_conformal.errors import InputError
from monai_conformal.models.model import Model
from monai_conformal.models.scoring import score_cases
from monai_conformal.tables.groups import group_name
from monai_conformal.tables.table import Table
from monai_conformal.tasks.records import MISSED_VOXELS
from monai_conformal.tasks.segmentation_policy import SegmentationPolicy
from monai_conformal.tasks.voxels import ScoreMaps

_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9, 1)
_LINES: dict[str, tuple[str, Literal["solid", "dashed"]]] = {
    "true": ("#00e676", "solid"),
    "the model's": ("#00b0ff", "solid"),
    "possible": ("#ffea00", "dashed"),
}


def example_figure(table: Table, calibration: Calibration, bundle: str) -> Figure | None:
    """From the structures of which the possible mask misses least to the worst. None if there is no possible mask."""
    if not isinstance(policy := calibration.policy, SegmentationPolicy):
        raise InputError("--bundle is for the example contours of a segmentation. Leave it out.")
    if not (table.has("file") and table.has("mask")):
        raise InputError(
            f"{table.path} lacks the columns `file` and `mask`, for example because it was written with --hash-ids. "
            f"Leave out --bundle."
        )
    model = Model(bundle, None, policy, calibration.classes)
    with warnings.catch_warnings(action="ignore"):  # the audit has given them
        task, cases, truth = labelled_cases(table, policy, calibration.classes)
    decisions = decide(calibration, cases)
    missed = task.structure_losses(decisions.results, truth)[MISSED_VOXELS].numpy()
    assert decisions.results.structures is not None
    shown = np.argwhere(~np.isnan(missed + decisions.results.structures.possible_from.numpy()))
    if not len(shown):
        return None
    shown = shown[missed[*shown.T].argsort(kind="stable")]
    chosen = shown[np.unique(np.quantile(range(len(shown)), _QUANTILES).astype(int))].tolist()
    with house_style():
        figure = Plot((9, 6.8))
        for number, (row, place) in enumerate(chosen, 1):
            files = _files_of(Path(table.column("file")[row]), table.column("id")[row], model)
            [output] = score_cases(model, [files])
            if isinstance(output, InputError):
                raise InputError(
                    f"{table.path}, {table.where(row)}: {output} Run `evaluate` in the folder where `infer` ran."
                )
            calibration.check_model(model.preparation.fingerprint_on(files, model.fingerprint))
            true = read_mask(table.column("mask")[row], files, policy, model.classes)
            if output.maps is not None:
                axes = figure.add_subplot(2, 3, number)
                _draw(axes, files, output.maps, place, true[place], decisions[row], calibration)
        lines = [Line2D([], [], color=colour, linestyle=style, label=name) for name, (colour, style) in _LINES.items()]
        figure.legend(
            handles=lines, loc="outside lower center", ncols=3, frameon=True, facecolor="#333333", labelcolor="white"
        )
    return figure


def _files_of(file: Path, case_id: str, model: Model) -> list[Path]:
    """A table names only the first file of a series."""
    if model.input.kind != "volume" or is_nifti(file) or not file.is_file():
        return [file]
    beside = sorted(filter(Path.is_file, file.parent.iterdir()))
    found, _ = gather_cases(beside, model.selection, model.input, (), FileTally())
    return next((list(case.files) for case in found if case.id == case_id), [file])


def _draw(
    axes: Axes,
    files: list[Path],
    maps: ScoreMaps,
    place: int,
    true: NDArray[np.bool_],
    decision: Decision,
    calibration: Calibration,
) -> None:
    name = calibration.classes[place]
    scores, own = maps.structure(place)
    lowest = decision.structures[name]["possible_from"]
    possible = own if lowest is None else own | (scores >= lowest)
    masks, aspect = [true, own, possible], 1.0
    if len(maps.shape) == 2 and is_nifti(files[0]):
        stored: Any = nibabel.loadsave.load(files[0])
        image, *masks = (one.T for one in (stretched(stored.get_fdata().reshape(maps.shape)), *masks))
    elif len(maps.shape) == 2:
        image, masks = load_pixels(files[0]).transpose(1, 2, 0).squeeze(), [mask.T for mask in masks]
    else:
        # To RAS, and then the axial slice that has most of the structure, as a radiologist would hang it.
        turn = io_orientation(np.eye(4) if maps.affine is None else maps.affine)
        arrays = [apply_orientation(one, turn) for one in (read_volume(files).voxels.T, *masks)]
        level = arrays[1].sum(axis=(0, 1)).argmax()
        image, *masks = (one[::-1, ::-1, level].T for one in arrays)
        spacing = np.array(maps.spacing or (1, 1, 1))[turn[:, 0].argsort()]
        image, aspect = stretched(image), spacing[1] / spacing[0]
    axes.imshow(image, "gray", aspect=aspect, vmin=0, vmax=1)
    rows, columns = (np.arange(-1, side + 1) for side in image.shape[:2])
    for mask, (colour, style) in zip(masks, _LINES.values(), strict=True):
        if mask.any():
            axes.contour(columns, rows, np.pad(mask, 1), [0.5], colors=colour, linestyles=style, linewidths=1.2)
    title = f"{calibration.task.class_title(name)[:30]}: {1 - possible[true].mean():.0%} missed"
    axes.set_title(f"{title}\n{group_name(decision.group)[:40]}" if decision.group else title)
    axes.set_axis_off()
