"""A NIfTI file as the volume that its DICOM series would give."""

from math import prod
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK

from monai_conformal.dicom.decoding import decoding
from monai_conformal.dicom.header import UnreadableError
from monai_conformal.dicom.slices import MAX_VOXELS

_RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])


def is_nifti(path: Path | str) -> bool:
    """By its ending, as nibabel and MONAI tell one."""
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
        raise UnreadableError(f"{path}: does not tell its orientation. Convert it again, with an sform or a qform.")
    return image


def load_nifti(path: Path) -> SimpleITK.Image:
    """Real values in the stored order. nibabel reads them, as for MONAI: ITK would refuse a tilted gantry's shear."""
    image = open_nifti(path)
    with decoding(path):
        values = image.get_fdata(dtype=np.float32).reshape(image.shape[:3])
    if not np.isfinite(values).all():
        raise UnreadableError(f"{path}: some voxels are not finite numbers. Fill them in, or convert it again.")
    affine = _RAS_TO_LPS @ image.affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    volume = SimpleITK.GetImageFromArray(values.T)
    volume.SetOrigin(affine[:3, 3].tolist())
    volume.SetSpacing(spacing.tolist())
    volume.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    return volume
