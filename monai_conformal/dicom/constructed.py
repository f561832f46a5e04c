"""Synthetic DICOM images, on which a model is tested."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset, uid


def write_image(file: Path, pixels: NDArray[np.uint8], series: str, place: int) -> Path:
    """A grey or colour image, as the slice at `place` of an axial series with voxels of 1 mm."""
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.SOPClassUID = uid.SecondaryCaptureImageStorage
    image.StudyInstanceUID = image.SeriesInstanceUID = series
    image.InstanceNumber = place + 1
    image.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    image.ImagePositionPatient = [0, 0, place]
    image.PixelSpacing = [1, 1]
    image.set_pixel_data(pixels, "RGB" if pixels.ndim == 3 else "MONOCHROME2", 8)
    image.save_as(file, enforce_file_format=True)
    return file
