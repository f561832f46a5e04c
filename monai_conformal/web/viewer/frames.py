"""One frame for the screen: upright, at its full depth, and with what the browser needs to window it.

The window acts on real values, such as Hounsfield units. With a VOI LUT or a sigmoid, it acts on that curve's output.
"""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from monai_conformal.dicom.codecs import decode_dicom, decoding
from monai_conformal.dicom.header import read_file, text_of
from monai_conformal.dicom.pixels import CLIPPED_SHARE, displayed
from monai_conformal.dicom.slices import Slice, frame_count
from monai_conformal.reports.formats.contours import CT_WINDOWS, turn, upright
from monai_conformal.reports.geometry import orientation_of, spacing_of, stated_numbers

_SAMPLED_SIDE = 256
_RESCALE = "PixelValueTransformationSequence"
_LEAST_COSINE = 0.25  # from which an oblique side gets a further letter
_OPPOSITE = str.maketrans("LRAPHF", "RLPAFH")


class Display(TypedDict):
    """A real value is `slope` times the one sent plus `intercept`, and `window` has those at the ends of the greys.

    `aspect` is a pixel's height over its width. `sides` are the letters for the left, top, right and bottom.
    """

    rows: int
    columns: int
    aspect: float
    sides: list[str]
    slope: float
    intercept: float
    is_inverted: bool
    window: tuple[float, float]
    unit: str


class Frame(NamedTuple):
    """`values` are (rows, columns), or (rows, columns, RGB)."""

    values: NDArray[Any]
    display: Display


def read_frame(one: Slice) -> Frame:
    with decoding(one.file):
        is_multiframe = frame_count(one.header) > 1
        dataset = _last_file(one.file, one.file.stat().st_mtime_ns) if is_multiframe else read_file(one.file)
        values, white = decode_dicom(dataset, one.file, one.frame)
        orientation = orientation_of(one)
        display = Display(
            rows=0,
            columns=0,
            aspect=_aspect(one) ** (-1 if turn(orientation)[0] else 1),
            sides=_sides(one),
            slope=1,
            intercept=0,
            is_inverted=False,
            window=(0, white),
            unit="",
        )
        if values.ndim == 2:
            values = _grey(np.nan_to_num(values), one, dataset, display)
        values = upright(values, orientation)
        display["rows"], display["columns"] = values.shape[:2]
        is_narrow = values.dtype.kind in "iu" and values.itemsize <= 2
        return Frame(values.astype(values.dtype.newbyteorder("<") if is_narrow else "<f4", copy=False), display)


@lru_cache(maxsize=1)
def _last_file(file: Path, modified: int) -> Dataset:
    """Or each frame of a multi-frame file would read all of it."""
    return read_file(file)


def _grey(stored: NDArray[Any], one: Slice, dataset: Dataset, display: Display) -> NDArray[Any]:
    """Fills in how the values are shown. After a device's own curve, a window can only act on what that gives."""
    values, display["is_inverted"] = displayed(stored, dataset)
    is_sigmoid = text_of(dataset, "VOILUTFunction") == "SIGMOID" and text_of(dataset, "WindowWidth")
    if dataset.get("VOILUTSequence") or is_sigmoid:
        display["window"] = _spread(values, 0)
        return values
    slope, intercept = 1.0, 0.0
    if not dataset.get("ModalityLUTSequence"):
        slope = sum(stated_numbers(one, _RESCALE, "RescaleSlope")[:1]) or 1
        intercept = sum(stated_numbers(one, _RESCALE, "RescaleIntercept")[:1])
        if slope < 0 and one.holder(_RESCALE) is one.header:  # `displayed` has allowed for it, and so will the browser
            display["is_inverted"] = not display["is_inverted"]
    low, high = sorted(slope * end + intercept for end in _spread(values, CLIPPED_SHARE))
    display["slope"], display["intercept"], display["window"] = slope, intercept, (low, high)
    if is_hounsfield(one):
        display["unit"], display["window"] = "HU", CT_WINDOWS["Soft tissue"]
    centre, width = (stated_numbers(one, "FrameVOILUTSequence", key)[:1] for key in ("WindowCenter", "WindowWidth"))
    # A stated window that misses all the values would leave the screen blank.
    if centre and width and width[0] > 0 and low - width[0] / 2 < centre[0] < high + width[0] / 2:
        display["window"] = (centre[0] - width[0] / 2, centre[0] + width[0] / 2)
    return values


def is_hounsfield(one: Slice) -> bool:
    return (
        text_of(one.header, "Modality") == "CT"
        and "LOCALIZER" not in text_of(one.header, "ImageType")
        and bool(stated_numbers(one, _RESCALE, "RescaleIntercept"))
        and text_of(one.holder(_RESCALE), "RescaleType") in ("", "HU")
    )


def _spread(values: NDArray[Any], clipped: float) -> tuple[float, float]:
    step = max(1, min(values.shape) // _SAMPLED_SIDE)
    low, high = np.quantile(values[::step, ::step].astype(float), [clipped, 1 - clipped])
    low, high = (low, high) if low < high else (values.min(), values.max())
    return float(low), float(high) if low < high else float(low) + 1


def _aspect(one: Slice) -> float:
    height, width = spacing_of(one) or stated_numbers(one, "PixelMeasuresSequence", "PixelAspectRatio", 2) or (1, 1)
    return height / width if height > 0 and width > 0 else 1


def _sides(one: Slice) -> list[str]:
    """None unless the header tells them. An animal's have other names."""
    if text_of(one.header, "AnatomicalOrientationType") == "QUADRUPED":
        return []
    if orientation := orientation_of(one):
        is_swapped, down_step, right_step = turn(orientation)
        across, along = np.reshape(orientation, (2, 3))[:: -1 if is_swapped else 1]
        right, bottom = _letters(across * right_step), _letters(along * down_step)
    elif stated := re.fullmatch(r"([LRAPHF]{1,3})\\([LRAPHF]{1,3})", text_of(one.header, "PatientOrientation")):
        right, bottom = stated.groups()
    else:
        return []
    return [right.translate(_OPPOSITE), bottom.translate(_OPPOSITE), right, bottom]


def _letters(direction: NDArray[Any]) -> str:
    axes = (axis for axis in np.argsort(-np.abs(direction)) if abs(direction[axis]) >= _LEAST_COSINE)
    return "".join(("LPH" if direction[axis] > 0 else "RAF")[axis] for axis in axes)
