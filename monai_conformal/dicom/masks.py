"""True masks: a NIfTI, PNG or DICOM SEG file, laid onto the grid of the case that it is for."""

from collections.abc import Iterable, Sequence
from math import prod
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import uid

from monai_conformal.dicom.codecs import decoding, is_picture
from monai_conformal.dicom.grids import Grid, MisfitError, Place, is_turned, nifti_affine, read_grid
from monai_conformal.dicom.header import NotDicomError, read_file, sop_class
from monai_conformal.dicom.segments import SegmentMasks
from monai_conformal.dicom.slices import LPS_TO_RAS
from monai_conformal.dicom.volumes import is_nifti
from monai_conformal.errors import InputError
from monai_conformal.tasks.segmentation_policy import SegmentationPolicy, StructureEntry
from monai_conformal.tasks.voxels import TrueMasks

_SEG = (uid.SegmentationStorage, "1.2.840.10008.5.1.4.1.1.66.7")  # the second is for label maps
_WHOLE = Place((slice(None),) * 3)
_CONVERT = (
    "plastimatch convert --input RTSTRUCT --referenced-ct SERIES_FOLDER --output-labelmap mask.nii.gz "
    "--output-ss-list names.txt"
)


def read_mask(
    file: Path | str, images: Iterable[Path | str], policy: SegmentationPolicy, classes: Sequence[str] = ()
) -> Sequence[NDArray[np.bool_]]:
    """A boolean mask per structure, indexed by column, row and perhaps slice, as the case's scores are.

    Args:
        file: a NIfTI, PNG or DICOM SEG file.
        images: the files of the case: a series in any order, or one DICOM, NIfTI, PNG or JPEG file.
        policy: gives the structures' titles, codes and values in a label map.
        classes: the structures in the model's order. By default the policy's.

    Raises:
        InputError: the mask can't be read, does not fit the image, or holds what the policy does not know.
    """
    return mask_on(Path(file), read_grid(list(map(Path, images))), policy, classes or policy.class_names)


def mask_on(file: Path, grid: Grid, policy: SegmentationPolicy, classes: Sequence[str]) -> Sequence[NDArray[np.bool_]]:
    """`read_mask`, for a grid that has been read."""
    entries = enumerate(map(policy.entry, classes), 1)
    structures = [entry.model_copy(update={"values": entry.values or (place,)}) for place, entry in entries]
    with decoding(file):
        try:
            if is_picture(file):
                values = _from_png(file, grid, {0}.union(*(structure.values for structure in structures)))
            elif is_nifti(file):
                values = _from_nifti(file, grid)
            else:
                return _from_dicom(file, grid, structures)
        except MisfitError as error:
            raise InputError(
                f"{file}: does not fit {grid.file}, since {error}. Check that it is this image's mask, and save it on "
                "the image's grid."
            ) from None
    return TrueMasks(values, policy, classes, str(file))


def _from_dicom(file: Path, grid: Grid, structures: Sequence[StructureEntry]) -> SegmentMasks:
    try:
        dataset = read_file(file)
    except NotDicomError:
        raise InputError(f"{file}: is not a NIfTI, PNG or DICOM SEG file. Save the mask as one of these.") from None
    if (kind := sop_class(dataset)) == uid.RTStructureSetStorage:
        raise InputError(
            f"{file}: is an RTSTRUCT, which holds contours and no voxels. Convert it with `{_CONVERT}`, and check "
            "that the values are the policy's."
        )
    if kind not in _SEG:
        raise InputError(f"{file}: is DICOM, but not a SEG. Give the mask as a NIfTI, PNG or DICOM SEG file.")
    return SegmentMasks(file, dataset, grid, structures)


def _from_nifti(file: Path, grid: Grid) -> NDArray[Any]:
    image: Any = nibabel.loadsave.load(file)
    if len(image.shape) < 2 or prod(image.shape[3:]) != 1 or image.get_data_dtype().kind not in "iuf":
        raise InputError(f"{file}: is not one label map; its shape is {image.shape}. Save one number per voxel.")
    box, affine = (*image.shape, 1)[:3], nifti_affine(image)
    if affine is not None and grid.affine is not None:
        place = grid.place(affine, box)
    else:
        # ITK's tools give a picture the patient's axes. Other axes would not tell which of them is the row.
        is_as_picture = affine is not None and (np.sign(affine[:2, :2]) == LPS_TO_RAS[:2, :2]).all()
        if not ((affine is None and grid.affine is None) if is_nifti(grid.file) else is_as_picture):
            raise MisfitError(f"the {'mask' if affine is None else 'image'} has no position in space")
        _check_pixel_for_pixel(box, grid)
        place = _WHOLE
    values = place.turned(np.asanyarray(image.dataobj).reshape(box))
    if values.shape != grid.box:
        _check_cropped(values, place)
        whole = np.zeros(grid.box, values.dtype, order="F")
        whole[place.region] = values
        values = whole
    return values if len(grid.shape) == 3 else values[..., 0]


def _check_cropped(values: NDArray[Any], place: Place) -> None:
    """What lies around a box counts as background, which is right only if the box was cut around the structures."""
    if not any(axis.start for axis in place.region):
        # Many data sets give every image the same origin, so any smaller image's mask would pass for a box.
        raise MisfitError(f"it starts at the image's corner but is only {_size(values.shape)} voxels")
    if not values.any():
        raise MisfitError("it is empty and covers only a part of the image, so the rest is unknown")


def _check_pixel_for_pixel(box: Sequence[int], grid: Grid) -> None:
    if tuple(box) != grid.box:
        raise MisfitError(f"it is {_size(box[: len(grid.shape)])} pixels, and the image {_size(grid.shape)}")
    if grid.is_turned:
        raise MisfitError("the image's EXIF orientation leaves open which way up it was drawn; store the image upright")


def _size(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape))


def _from_png(file: Path, grid: Grid, known: set[int]) -> NDArray[Any]:
    with Image.open(file, formats=["PNG", "JPEG"]) as image:
        if image.format != "PNG":
            raise InputError(f"{file}: is a JPEG, whose compression changes a mask's values. Save the mask as a PNG.")
        if len(grid.shape) > 2 or is_nifti(grid.file):
            raise MisfitError("a PNG has no position in space, which the mask of a volume or a NIfTI file needs")
        _check_pixel_for_pixel((*image.size, 1), grid)
        # Pillow keeps only the high byte of deep colour, where no label is.
        is_deep_colour = image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[0].args)
        if is_turned(image):
            raise MisfitError("its EXIF orientation leaves open which way up it was drawn")
        values = None if is_deep_colour else _of_palette(image, known) if image.mode == "P" else _grey(image)
    if values is None:
        raise InputError(f"{file}: has colours or transparency in place of label values. Save it as a grey PNG.")
    return values.T


def _grey(image: Image.Image) -> NDArray[Any] | None:
    values = np.asarray(image.convert("L") if image.mode == "1" else image)
    if values.ndim == 2:
        return values
    if image.mode.endswith("A"):
        values, alpha = values[..., :-1], values[..., -1]
        if (alpha != alpha.flat[0]).any() and ((alpha > 0) != values.any(axis=2)).any():
            return None
    return values[..., 0] if (values == values[..., :1]).all() else None


def _of_palette(image: Image.Image, known: set[int]) -> NDArray[Any] | None:
    """The indices are the labels, unless the palette's greys are: an optimiser numbers those as it likes."""
    indices, palette = np.asarray(image), np.reshape(image.getpalette() or (), (-1, 3)).astype(np.uint8)
    used = np.unique(indices)
    if used.max() >= len(palette):
        return indices
    colours = palette[used]
    greys = set(colours[:, 0].tolist())
    are_labels = greys <= known or (known == {0, 1} and greys <= {0, 255})
    if are_labels and (colours == colours[:, :1]).all() and len(greys) == len(used):
        return np.asarray(palette[indices, 0])
    is_black = ~colours.any(axis=1)
    return None if (is_black & (used > 0)).any() and palette[0].any() else indices
