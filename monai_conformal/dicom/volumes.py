"""The volume loader: a series, a multi-frame file or a NIfTI file becomes an array of real values.

Frames are decoded by our own decoders. SimpleITK's series reader would let a damaged file crash the process.
Loading needs 8 bytes per voxel, before any preprocessing.
"""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from monai_conformal.dicom.codecs import decode_dicom, decoding, is_decoded_apart
from monai_conformal.dicom.gdcm_process import MOST_KEPT
from monai_conformal.dicom.header import UnreadableError, read_file, read_header, text_of
from monai_conformal.dicom.pixels import is_blank, is_blank_file, looked_up, stretched
from monai_conformal.dicom.selection import Kind
from monai_conformal.dicom.slices import MAX_VOXELS, Slice, stack_slices
from monai_conformal.errors import InputError

# Part of the fingerprint of a model that reads volumes: change it like TREATMENT in pixels.py.
VOLUME_TREATMENT = "v1: ascending along the normal, MONOCHROME1 inverted, then rescale or modality LUT per slice"

_SLICES_CHECKED = 9


class Volume(NamedTuple):
    """Real values as (slices, rows, columns), and the affine from column, row and slice to RAS millimetres."""

    voxels: NDArray[np.float32]
    affine: NDArray[np.float64]


def is_nifti(path: Path | str) -> bool:
    """By its extension, as nibabel and MONAI tell one."""
    return str(path).lower().endswith((".nii", ".nii.gz"))


def open_nifti(path: Path, min_slices: int = 2) -> Any:
    """The image with its voxels still on disk, if its header tells of one whole, oriented volume."""
    with decoding(path):
        image: Any = nibabel.loadsave.load(path)
        shape, header = image.shape, image.header
    if len(shape) < 3 or prod(shape[3:]) != 1 or header.get_data_dtype().kind not in "iuf":
        raise UnreadableError(f"{path}: is not one grey volume; its shape is {shape}. Save each volume alone.")
    if min(shape[:3]) < min_slices:
        raise UnreadableError(f"{path}: has {min(shape[:3])} slices, and {min_slices} are needed. Give a whole volume.")
    if prod(shape) > MAX_VOXELS:
        raise UnreadableError(f"{path}: {shape} is over the limit of {MAX_VOXELS:,} voxels. Crop it first.")
    if not (header["sform_code"] or header["qform_code"]) or not abs(np.linalg.det(image.affine)) > 0:
        raise UnreadableError(f"{path}: does not state its orientation. Convert it again, with an sform or a qform.")
    return image


def _read_nifti(path: Path) -> Volume:
    """Real values in the stored order. nibabel reads them, as for MONAI: ITK would refuse a tilted gantry's shear."""
    image = open_nifti(path)
    with decoding(path):
        values = image.get_fdata(dtype=np.float32).reshape(image.shape[:3])
    if not np.isfinite(values).all():
        raise UnreadableError(f"{path}: some voxels are not finite numbers. Fill them in, or convert it again.")
    return Volume(values.T, image.affine)


def read_volume(files: Iterable[Path | str]) -> Volume:
    """The images of one series, in any order, or a NIfTI file."""
    if not (paths := list(map(Path, files))):
        raise InputError("No files were given for the volume. Give the files of one series.")
    if len(paths) == 1 and is_nifti(paths[0]):
        return _read_nifti(paths[0])
    stack = stack_slices((path, read_header(path)) for path in paths)
    header = stack.slices[0].header
    voxels = np.empty((len(stack.slices), header.Rows, header.Columns), np.float32)

    def fill(indices: list[int]) -> None:
        for index, values in zip(indices, real_values(stack.slices[index] for index in indices), strict=True):
            voxels[index] = values

    by_file = [list(own) for _, own in groupby(range(len(stack.slices)), lambda index: stack.slices[index].file)]
    threads = min(MOST_KEPT, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:  # either map raises the first damaged file's error, and stops there
        list((pool.map if is_decoded_apart(header) else map)(fill, by_file))
    return Volume(voxels, stack.affine)


def is_blank_volume(values: NDArray[np.float32]) -> bool:
    """Whether slices from all over it are all blank."""
    indices = np.linspace(0, len(values) - 1, _SLICES_CHECKED).round().astype(int)
    return all(is_blank(stretched(values[index])[None]) for index in set(indices))


def is_blank_case(files: Iterable[Path | str], kind: Kind) -> bool:
    """For a case that another loader has read. One blank view is enough."""
    if kind == "volume":
        return is_blank_volume(read_volume(files).voxels)
    return any(map(is_blank_file, files))


def real_values(slices: Iterable[Slice]) -> Iterator[NDArray[np.float32]]:
    """Each slice as (rows, columns)."""
    for file, frames in groupby(slices, lambda one: one.file):
        dataset = read_file(file)
        for one in frames:
            with decoding(file):
                values = _rescaled(decode_dicom(dataset, file, one.frame)[0], one, dataset).astype(np.float32)
            if not np.isfinite(values).all():
                raise UnreadableError(f"{file}: some pixels are not finite numbers. Export it with integer pixels.")
            yield values


def _rescaled(stored: NDArray[Any], one: Slice, dataset: Dataset) -> NDArray[Any]:
    values = stored.astype(np.float64)
    if text_of(dataset, "PhotometricInterpretation") == "MONOCHROME1":  # within the stored range, as in SimpleITK
        values = {"u": 2 ** int(dataset.get("BitsStored") or 1) - 1, "i": -1, "f": 0}[stored.dtype.kind] - values
    group = "PixelValueTransformationSequence"
    if luts := one.holder(group).get("ModalityLUTSequence"):
        return looked_up(values, luts[0], dataset)
    slope, intercept = (sum(one.numbers(group, keyword)[:1]) for keyword in ("RescaleSlope", "RescaleIntercept"))
    if slope not in (0, 1):
        values *= slope
    values += intercept
    return values
