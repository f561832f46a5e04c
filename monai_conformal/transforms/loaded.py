"""How the image that a loader gave lies on the source's grid. Readers differ in the order of their axes.

A 2D image's spacing is its `PixelSpacing`, unless that only repeats the detector's. PNG and JPEG files have none.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from monai.data import ITKReader, NibabelReader, PILReader, PydicomReader
from monai.transforms import LoadImaged
from numpy.typing import NDArray

from monai_conformal.dicom.grids import Grid, read_grid
from monai_conformal.dicom.header import read_header, text_of
from monai_conformal.dicom.slices import Slice, is_unplaced
from monai_conformal.dicom.volumes import is_nifti
from monai_conformal.errors import InputError
from monai_conformal.transforms.io import DicomReader, LoadDicomd, LoadDicomVolumed
from monai_conformal.transforms.placement import Placement, Stage, affine_of, start_of

_MEASURES = "PixelMeasuresSequence"
_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}


def loaded_placement(step: Any, files: Sequence[Path], image: Any) -> Placement:
    """For what a loading step made of a case's files. Several images of one grid are a case's channels."""
    reader = _reader(step, files[0])
    if reader is None and not is_nifti(files[0]):  # our loader has just stacked the slices, which takes long
        first = Slice(files[0], read_header(files[0]), 0)
        grid = Grid(files[0], tuple(image.shape[-3:]), affine_of(image, 3), (first,))
    else:
        grid = read_grid(files)  # of several, MONAI stacks only those of one shape and affine
    rank = len(grid.shape)
    matrix: NDArray[Any] = np.eye(rank + 1)
    shape = grid.shape
    if isinstance(reader, NibabelReader) and reader.as_closest_canonical and grid.affine is not None and rank == 3:
        matrix = np.linalg.solve(affine_of(image, rank), grid.affine)
        shape = tuple(np.rint(np.abs(matrix[:3, :3]) @ shape).astype(int).tolist())
    elif _has_rows_first(reader):
        matrix, shape = matrix[[*reversed(range(rank)), rank]], shape[::-1]
    if isinstance(reader, DicomReader):  # it resizes
        scales = np.divide(image.shape[1:], shape)
        matrix = np.vstack([np.column_stack([np.diag(scales), (scales - 1) / 2]), [0, 0, 1]]) @ matrix
        shape = tuple(image.shape[1:])
    elif grid.is_turned:
        raise InputError(
            f"{grid.file} has an EXIF orientation that rotates or flips it. This bundle ignores that, so the mask "
            "would be misplaced. Save it upright."
        )
    is_channel_first = len(files) > 1 or not isinstance(step, LoadImaged) or isinstance(reader, DicomReader)
    if (start := start_of(shape, image.shape, int(is_channel_first))) is None:
        raise InputError(
            f"{grid.file} has the shape {list(grid.shape)}, but {type(step).__name__} gives {list(image.shape)}, so no "
            "mask can be placed on it. For a series or a multi-frame file, set model.input in the policy to volume."
        )
    stage = Stage(shape, start, matrix.tolist(), affine_of(image, rank).tolist())
    return Placement(grid.shape, _spacing(grid), None if grid.affine is None else grid.affine.tolist(), (stage,))


def _reader(step: Any, file: Path) -> Any:
    """The reader that read the file, or None for our loader of volumes."""
    if isinstance(step, LoadDicomd):
        return step.loader.reader
    if isinstance(step, LoadDicomVolumed):
        return None
    if not isinstance(step, LoadImaged):
        raise _unknown(step)
    loader: Any = step._loader
    if hasattr(loader, "reader_for"):  # a model has given it a reader for DICOM
        if ours := loader.reader_for(file):
            return ours if isinstance(ours, PILReader) else None
        loader = loader.loader
    readers = loader.readers[::-1]
    suited = (one for one in readers if one.verify_suffix(str(file)))
    return readers[0] if isinstance(readers[0], DicomReader) else next(suited, readers[0])


def _has_rows_first(reader: Any) -> bool:
    if reader is None or isinstance(reader, NibabelReader):
        return False
    if isinstance(reader, DicomReader):
        return True
    if isinstance(reader, PILReader):
        return not reader.reverse_indexing
    if isinstance(reader, PydicomReader):
        return not reader.swap_ij
    if isinstance(reader, ITKReader):
        return reader.reverse_indexing
    raise _unknown(reader)


def _unknown(loader: Any) -> InputError:
    return InputError(
        f"The preprocessing loads images with {getattr(loader, '__name__', type(loader).__name__)}, whose order of "
        "axes is not known, so a mask can't be placed on the source. Load them with LoadImaged and one of MONAI's "
        "readers, or with LoadDicomd or LoadDicomVolumed."
    )


def _spacing(grid: Grid) -> tuple[float, ...] | None:
    """In millimetres, where the files state them. Their product is a voxel's size, also under a tilted gantry."""
    rank, unit = len(grid.shape), 1.0
    if grid.slices:
        first = grid.slices[0]
        header = first.header
        between = first.numbers(_MEASURES, "PixelSpacing")
        if len(between) != 2 or min(between) <= 0:
            return None
        if rank == 2:
            # A copy of the detector's spacing is not corrected for magnification (PS3.3, 10.7.1.1).
            copied = (first.numbers(_MEASURES, key) for key in ("ImagerPixelSpacing", "NominalScannedPixelSpacing"))
            return None if between in copied and not text_of(header, "PixelSpacingCalibrationType") else between[::-1]
        gaps = (sum(first.numbers(_MEASURES, key)) for key in ("SpacingBetweenSlices", "SliceThickness"))
        if is_unplaced(header) and not any(gaps):
            return None
    elif is_nifti(grid.file):
        image: Any = nibabel.loadsave.load(grid.file)
        unit = _MILLIMETRES.get(image.header.get_xyzt_units()[0], 1.0)
    if grid.affine is None:
        return None
    return tuple((unit * np.abs(np.linalg.qr(grid.affine[:3, :rank]).R.diagonal())).tolist())
