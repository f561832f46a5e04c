"""Put the slices of a series in order by their headers, and refuse those that make no single, whole volume."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from monai_conformal.dicom.header import UnreadableError, sop_class, text_of

MAX_VOXELS = 512 * 512 * 2048
MAX_SLICES = 10_000
LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])

_ROUNDING = 1e-3  # of direction cosines and pixel spacings
_SAME_POSITION_MM = 0.01
_OFF_GRID = 0.1  # of a step: positions are often rounded to a tenth of a millimetre
_AXIAL = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
_SIGNS_OF_TIME = ("FrameTime", "FrameTimeVector", "TimeSlotVector", "TimeSliceVector")
# Nuclear medicine states the first frame's plane with the detector (PS3.3, C.8.4.11), and each frame's kind in vectors.
_IN_DETECTOR = {"PlaneOrientationSequence": "ImageOrientationPatient", "PlanePositionSequence": "ImagePositionPatient"}
_NOT_SLICES = {
    "AngularViewVector": "they are projections, not a reconstruction",
    "DetectorVector": "they are the views of several detectors",
    "EnergyWindowVector": "they are of several energy windows",
}
_SAME_THROUGHOUT = {
    "PatientID": "they belong to several patients",
    "StudyInstanceUID": "they belong to several studies",
    "SeriesInstanceUID": "they belong to several series",
    "FrameOfReferenceUID": "their positions are in different frames of reference",
    "Rows": "they differ in size",
    "Columns": "they differ in size",
}

_Vector = NDArray[np.float64]


class RefusedVolumeError(UnreadableError):
    """Files that make no case. `reason` names no file, so that it can stand in a report."""

    reason = ""

    @classmethod
    def of(cls, file: Path, reason: str, remedy: str) -> "RefusedVolumeError":
        error = cls(f"{file}: {reason} {remedy}")
        error.reason = reason
        return error


class _NoVolumeError(Exception):
    pass


@dataclass(frozen=True)
class Slice:
    """A single-frame file, or one frame of a multi-frame file."""

    file: Path
    header: Dataset
    frame: int

    def holder(self, group: str) -> Dataset:
        """Where this frame's attributes of a functional group stand: per frame, shared, with a detector or on top."""
        for keyword, index in (("PerFrameFunctionalGroupsSequence", self.frame), ("SharedFunctionalGroupsSequence", 0)):
            items = self.header.get(keyword) or ()
            if index < len(items) and (found := items[index].get(group)):
                holder: Dataset = found[0]
                return holder
        detectors = self.header.get("DetectorInformationSequence") if group in _IN_DETECTOR else None
        return detectors[0] if detectors and text_of(detectors[0], _IN_DETECTOR[group]) else self.header

    def numbers(self, group: str, keyword: str) -> tuple[float, ...]:
        """Empty if absent. Some devices write a decimal comma."""
        text = text_of(self.holder(group), keyword).replace(",", ".")
        numbers = tuple(map(float, text.split("\\"))) if text else ()
        if not np.isfinite(numbers).all():
            raise ValueError(f"{keyword} is not finite")
        return numbers


@dataclass(frozen=True)
class Stack:
    """Slices in order. The columns of `steps` lead to the next column, row and slice, in LPS millimetres."""

    slices: tuple[Slice, ...]
    origin: _Vector
    steps: _Vector

    @property
    def affine(self) -> NDArray[np.float64]:
        """From column, row and slice to RAS millimetres."""
        affine = np.eye(4)
        affine[:3] = np.column_stack([self.steps, self.origin])
        return LPS_TO_RAS @ affine

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(one.file for one in self.slices))


def stack_slices(headers: Iterable[tuple[Path, Dataset]], min_slices: int = 2) -> Stack:
    """The one volume that these images make, from their headers alone."""
    sources = list(headers)
    try:
        slices = list(_slices(sources))
        _check_alike([header for _, header in sources], slices)
        if len(slices) < min_slices:
            raise _NoVolumeError(f"there are too few, {len(slices)} where {min_slices} are needed")
        return _in_stored_order(slices) if len(sources) == 1 and is_unplaced(sources[0][1]) else _by_position(slices)
    except _NoVolumeError as error:
        cause = str(error)
    except (ValueError, TypeError, AttributeError):  # pydicom converts a value when it is first used
        cause = "their size, position or spacing is not valid"
    reason = f"The slices of this series make no volume: {cause}."
    raise RefusedVolumeError.of(sources[0][0], reason, "Export the whole series again, with one volume in it.")


def is_unplaced(header: Dataset) -> bool:
    """Whether this is a plain multi-frame file, which has no position per frame."""
    if text_of(header, "NumberOfFrames") in ("", "0", "1"):
        return False
    return "PerFrameFunctionalGroupsSequence" not in header and "Enhanced" not in sop_class(header).name


def frame_count(header: Dataset) -> int:
    return max(1, int(text_of(header, "NumberOfFrames") or 1))


def _slices(sources: Sequence[tuple[Path, Dataset]]) -> Iterator[Slice]:
    if sum(frame_count(header) for _, header in sources) > MAX_SLICES:
        raise _NoVolumeError(f"they are over the limit of {MAX_SLICES:,} slices")
    if sum(frame_count(header) * header.Rows * header.Columns for _, header in sources) > MAX_VOXELS:
        raise _NoVolumeError(f"they are over the limit of {MAX_VOXELS:,} voxels")
    for file, header in sources:
        yield from (Slice(file, header, frame) for frame in range(frame_count(header)))


def _check_alike(headers: Sequence[Dataset], slices: Sequence[Slice]) -> None:
    for keyword, cause in _SAME_THROUGHOUT.items():
        if len({text_of(header, keyword) for header in headers}) > 1:
            raise _NoVolumeError(cause)
    if any(not text_of(header, "PhotometricInterpretation").startswith("MONOCHROME") for header in headers):
        raise _NoVolumeError("they are in colour")
    if any("MOSAIC" in text_of(header, "ImageType").upper() for header in headers):
        raise _NoVolumeError("they are mosaics of several slices")
    for keyword, cause in _NOT_SLICES.items():
        if any(len(set(text_of(header, keyword).split("\\"))) > 1 for header in headers):
            raise _NoVolumeError(cause)
    times = {text_of(header, "TemporalPositionIdentifier") for header in headers}
    frame_times = {text_of(one.holder("FrameContentSequence"), "TemporalPositionIndex") for one in slices}
    is_cine = any(is_unplaced(header) and text_of(header, key) for header in headers for key in _SIGNS_OF_TIME)
    if len(times) > 1 or len(frame_times) > 1 or is_cine:
        raise _NoVolumeError("they are of several time points")


def _check_count(slices: Sequence[Slice]) -> None:
    """Positions can't show that slices are missing at an end. Only a stated count can."""
    headers = list({one.file: one.header for one in slices}.values())
    for keyword, present in (
        ("ImagesInAcquisition", len(slices)),
        ("NumberOfSlices", len(slices)),
        ("InConcatenationTotalNumber", len(headers)),
    ):
        if present < (stated := max(int(text_of(header, keyword) or 0) for header in headers)):
            raise _NoVolumeError(f"some are missing, as there are {present} and {keyword} says {stated}")


def _plane(slices: Sequence[Slice], assumed: bool = False) -> tuple[_Vector, _Vector, _Vector]:
    """The steps to the next column and the next row, and the unit normal."""
    found = []
    for group, keyword, default, name in (
        ("PlaneOrientationSequence", "ImageOrientationPatient", _AXIAL, "orientation"),
        ("PixelMeasuresSequence", "PixelSpacing", (1.0, 1.0), "pixel spacing"),
    ):
        values = [one.numbers(group, keyword) or (default if assumed else ()) for one in slices]
        if any(len(value) != len(default) for value in values):
            raise _NoVolumeError(f"not all state their {name}")
        if np.ptp(values, axis=0).max() > _ROUNDING:
            raise _NoVolumeError(f"they differ in {name}")
        found.append(np.array(min(values)))  # the same in any order
    axes, (between_rows, between_columns) = found[0].reshape(2, 3), found[1]
    if not np.allclose(axes @ axes.T, np.eye(2), atol=0.01) or min(found[1]) <= 0:
        raise ValueError("no plane")
    normal = np.cross(*axes)
    return axes[0] * between_columns, axes[1] * between_rows, normal / np.linalg.norm(normal)


def _by_position(slices: Sequence[Slice]) -> Stack:
    stated = [one.numbers("PlanePositionSequence", "ImagePositionPatient") for one in slices]
    if any(len(position) != 3 for position in stated):
        raise _NoVolumeError("not all state their position")
    across, down, normal = _plane(slices)
    order = np.argsort(np.array(stated) @ normal)
    positions = np.array(stated)[order]
    gaps = np.diff(positions @ normal)
    if gaps.min() < _SAME_POSITION_MM:
        raise _NoVolumeError("several are at one position, as with a repeat, or several echoes or time points")
    step = (positions[-1] - positions[0]) / len(gaps)
    off_grid = positions - positions[0] - np.outer(range(len(positions)), step)
    if np.abs(off_grid @ normal).max() > _OFF_GRID * gaps.mean():
        raise _NoVolumeError(
            f"some are missing, or they are unevenly spaced ({gaps.min():.3g} to {gaps.max():.3g} mm apart)"
        )
    if np.linalg.norm(off_grid, axis=1).max() > max(_OFF_GRID * gaps.mean(), float(np.linalg.norm(across)) / 2):
        raise _NoVolumeError("they are shifted against each other")
    _check_count(slices)
    _check_stated_gap(slices, float(gaps.mean()))
    return Stack(tuple(slices[index] for index in order), positions[0], np.column_stack([across, down, step]))


def _check_stated_gap(slices: Sequence[Slice], gap: float) -> None:
    """With every other slice missing, the rest are evenly spaced. Some devices state only the space between two."""
    stated, thickness = (
        abs(sum(slices[0].numbers("PixelMeasuresSequence", key))) for key in ("SpacingBetweenSlices", "SliceThickness")
    )
    states_the_space = stated < thickness / 2 and abs(gap - stated - thickness) < _OFF_GRID * gap
    if stated and gap > 1.5 * stated and not states_the_space:
        raise _NoVolumeError(f"some are missing, as they are {gap:.3g} mm apart and the header says {stated:.3g}")


def _in_stored_order(slices: Sequence[Slice]) -> Stack:
    first = slices[0]
    across, down, normal = _plane([first], assumed=True)
    gaps = (sum(first.numbers("PixelMeasuresSequence", key)) for key in ("SpacingBetweenSlices", "SliceThickness"))
    origin = np.reshape(first.numbers("PlanePositionSequence", "ImagePositionPatient") or np.zeros(3), 3)
    _check_count(slices)
    return Stack(tuple(slices), origin, np.column_stack([across, down, normal * next(filter(None, gaps), 1.0)]))
