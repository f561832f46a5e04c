"""Where a case's pixels lie, as far as its headers tell: what a SEG states, and what a picture is turned by."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydicom import Dataset

from monai_conformal.dicom.header import text_of
from monai_conformal.dicom.slices import Slice, is_unplaced, stack_slices
from monai_conformal.reports.values import derived_uid, source_uid

_MEASURES = "PixelMeasuresSequence"


@dataclass(frozen=True)
class Geometry:
    """The slices are in the order of a mask's last index. Lengths are in mm, and positions in DICOM's LPS.

    `pixel_spacing` is between rows and between columns. What is not known is empty or 0, and without a place in the
    patient there is no `frame_of_reference`.
    """

    slices: tuple[Slice, ...]
    rows: int
    columns: int
    pixel_spacing: tuple[float, ...]
    thickness: float
    orientation: tuple[float, ...]
    positions: tuple[tuple[float, ...], ...]
    frame_of_reference: str

    @classmethod
    def of(cls, sources: Sequence[tuple[Path, Dataset]], is_volume: bool) -> Self:
        stack = stack_slices(sources) if is_volume else None
        slices = stack.slices if stack else (Slice(*sources[0], 0),)
        first, header = slices[0], slices[0].header
        spacing, orientation = spacing_of(first), orientation_of(first)
        positions = tuple(stated_numbers(one, "PlanePositionSequence", "ImagePositionPatient", 3) for one in slices)
        thickness = abs(sum(stated_numbers(first, _MEASURES, "SliceThickness", 1)))
        if stack:  # along the normal, so that a voxel has its true volume under a tilted gantry too
            area = np.linalg.norm(np.cross(*stack.steps.T[:2]))
            thickness = round(float(abs(np.linalg.det(stack.steps)) / area), 6)
        stated, frame = text_of(header, "FrameOfReferenceUID"), ""
        if spacing and thickness and orientation and all(positions) and not is_unplaced(header):
            # A series that has lost its frame of reference still has one of its own, in which its positions hold.
            frame = source_uid(stated) if stated else derived_uid(text_of(header, "SeriesInstanceUID"), "frame")
        return cls(slices, int(header.Rows), int(header.Columns), spacing, thickness, orientation, positions, frame)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.columns, self.rows, len(self.slices)


def spacing_of(one: Slice) -> tuple[float, ...]:
    spacing = stated_numbers(one, _MEASURES, "PixelSpacing", 2) or stated_numbers(
        one, _MEASURES, "ImagerPixelSpacing", 2
    )
    return spacing if all(mm > 0 for mm in spacing) else ()


def orientation_of(one: Slice) -> tuple[float, ...]:
    return stated_numbers(one, "PlaneOrientationSequence", "ImageOrientationPatient", 6)


def stated_numbers(one: Slice, group: str, keyword: str, count: int | None = None) -> tuple[float, ...]:
    """Empty if they are broken, or not `count` of them."""
    try:
        numbers = one.numbers(group, keyword)
    except (ValueError, TypeError, AttributeError):  # pydicom converts a value when it is first used
        return ()
    return numbers if count in (None, len(numbers)) else ()
