"""The grid of a case's voxels, from its headers alone, and where another file's voxels lie on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from monai_conformal.dicom.codecs import decoding, is_picture
from monai_conformal.dicom.header import read_header
from monai_conformal.dicom.slices import LPS_TO_RAS, Slice, frame_count, stack_slices
from monai_conformal.dicom.volumes import is_nifti

_TOLERANCE, _MOST_TOLERANCE = 0.1, 0.45  # of a voxel


class MisfitError(ValueError):
    """Why some voxels are not a grid's, as the end of a sentence."""


class Place(NamedTuple):
    """Where a box of voxels lies on a grid. `axes` are the box's, in the grid's order."""

    region: tuple[slice, ...]
    axes: tuple[int, ...] = (0, 1, 2)
    flipped: tuple[int, ...] = ()

    def turned(self, box: NDArray[Any]) -> NDArray[Any]:
        return np.flip(np.atleast_3d(box).transpose(self.axes), self.flipped)


@dataclass(frozen=True)
class Grid:
    """Indexed by column, row and perhaps slice. `affine` leads to RAS millimetres, if the files tell a position.

    `slices` are those of a DICOM case, and `slack` is how far they stand off the grid, in voxels.
    """

    file: Path
    shape: tuple[int, ...]
    affine: NDArray[np.float64] | None = None
    slices: tuple[Slice, ...] = ()
    slack: NDArray[np.float64] | float = 0.0
    is_turned: bool = False  # a viewer shows it otherwise than it is stored

    @property
    def box(self) -> tuple[int, ...]:
        """The shape with three axes."""
        return (*self.shape, 1)[:3]

    def place(self, affine: NDArray[np.float64], shape: Sequence[int]) -> Place:
        """The place of a box with three axes, each voxel of which must be one of the grid's."""
        if self.affine is None:
            raise MisfitError("the image has no position in space")
        onto = (np.linalg.inv(self.affine) @ affine)[:3]
        last = np.array(shape) - 1
        corners = np.array([[*(last * ends), 1] for ends in product((0, 1), repeat=3)]).T
        tolerance = np.minimum(_TOLERANCE + self.slack, _MOST_TOLERANCE)
        steps = np.rint(onto[:, :3]) * (last > 0)  # an axis of one voxel has no step to compare
        is_turn = (np.abs(steps).sum(axis=0) == (last > 0)).all() and np.abs(steps).sum(axis=1).max() <= 1
        if not is_turn or (np.abs((onto[:, :3] - steps) @ corners[:3]).max(axis=1) > tolerance).any():
            own, theirs = _spacing(affine[:3, :3][:, last > 0]), _spacing(self.affine[:3, : len(self.shape)])
            raise MisfitError(f"its voxels ({own} mm) differ from the image's ({theirs} mm) in spacing or direction")
        first = np.rint(onto[:, 3])
        if (np.abs(onto[:, 3] - first) > tolerance).any():
            raise MisfitError(
                f"its voxels are offset from the image's by {np.abs(onto[:, 3] - first).max():.2f} of a voxel"
            )
        reached = (steps @ corners[:3]).T + first
        low, high = reached.min(axis=0).astype(int), reached.max(axis=0).astype(int) + 1
        if (beyond := max(-low.min(), (high - self.box).max())) > 0:
            raise MisfitError(f"it reaches outside the image by {beyond} voxel{'s' * int(beyond > 1)}")
        flat = iter(np.flatnonzero(last == 0))
        axes = tuple(int(np.abs(row).argmax() if row.any() else next(flat)) for row in steps)
        flipped = tuple(np.flatnonzero(steps.sum(axis=1) < 0).tolist())
        return Place(tuple(map(slice, low.tolist(), high.tolist())), axes, flipped)


def _spacing(steps: NDArray[np.float64]) -> str:
    return " × ".join(f"{mm:.4g}" for mm in np.linalg.norm(steps, axis=0))


def read_grid(files: Sequence[Path]) -> Grid:
    """For a series, a multi-frame file, or one DICOM, NIfTI, PNG or JPEG image."""
    file = files[0]
    if is_picture(file):
        with decoding(file), Image.open(file, formats=["PNG", "JPEG"]) as picture:
            return Grid(file, picture.size, is_turned=is_turned(picture))
    if is_nifti(file):
        with decoding(file):
            image: Any = nibabel.loadsave.load(file)
        return Grid(file, image.shape[:3], nifti_affine(image))
    headers = [(each, read_header(each)) for each in files]
    header = headers[0][1]
    with decoding(file):
        plane = (int(header.Columns), int(header.Rows))
        if len(files) == frame_count(header) == 1:
            only = Slice(file, header, 0)
            return Grid(file, plane, plane_affine(only), (only,))
    stack = stack_slices(headers)
    slack = np.zeros(3)
    if all(stated := [_position(one) for one in stack.slices]) and len(set(stated)) > 1:
        indices = np.linalg.solve(stack.steps, (np.array(stated) - stack.origin).T).T
        slack = np.abs(indices - np.outer(range(len(stated)), [0, 0, 1])).max(axis=0)
    return Grid(file, (*plane, len(stack.slices)), stack.affine, stack.slices, slack)


def is_turned(picture: Image.Image) -> bool:
    return picture.getexif().get(ExifTags.Base.Orientation) in range(2, 9)


def nifti_affine(image: Any) -> NDArray[np.float64] | None:
    is_placed = (image.header["sform_code"] or image.header["qform_code"]) and abs(np.linalg.det(image.affine)) > 0
    return np.asarray(image.affine, np.float64) if is_placed else None


def plane_affine(one: Slice) -> NDArray[np.float64] | None:
    """That of a single slice or frame, with a step of a millimetre out of its plane."""
    position, axes = _position(one), one.numbers("PlaneOrientationSequence", "ImageOrientationPatient")
    spacing = one.numbers("PixelMeasuresSequence", "PixelSpacing")
    if (len(position), len(axes), len(spacing)) != (3, 6, 2):
        return None
    across, down = np.reshape(axes, (2, 3))
    affine = np.eye(4)
    affine[:3] = np.column_stack([across * spacing[1], down * spacing[0], np.cross(across, down), position])
    return LPS_TO_RAS @ affine if abs(np.linalg.det(affine)) > 0 else None


def _position(one: Slice) -> tuple[float, ...]:
    return one.numbers("PlanePositionSequence", "ImagePositionPatient")
