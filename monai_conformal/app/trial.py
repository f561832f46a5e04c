"""Run a model on a constructed case, to learn before the first patient whether DICOM gets through it."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

from monai_conformal.errors import InputError
from monai_conformal.pipeline.bundle import read_metadata
from monai_conformal.pipeline.model import Model

_SIDE, _SLICES = 128, 64


def try_model(model: Model) -> None:
    metadata, is_volume = read_metadata(model.root), model.input.kind == "volume"
    described = metadata.described("inputs", "spatial_shape")
    sides = [side for side in described if isinstance(side, int) and side > 4] if isinstance(described, list) else []
    columns, rows, slices = (*sides, _SLICES)[:3] if len(sides) in (2, 3) else (_SIDE, _SIDE, _SLICES)
    pixels = (np.add.outer(np.linspace(0, 100, rows), np.linspace(0, 155, columns))).astype(np.uint8)
    is_colour = model.input.kind == "image" and "rgb" in str(metadata.described("inputs", "format")).lower()
    series = uid.generate_uid()
    with TemporaryDirectory() as folder:
        files = [Path(folder, f"{place}.dcm") for place in range(slices if is_volume else len(model.input.views) or 1)]
        for place, file in enumerate(files):
            image = _image(series, place)
            shown = np.stack([pixels, pixels // 2, pixels // 3], axis=-1) if is_colour else pixels
            image.set_pixel_data(shown, "RGB" if is_colour else "MONOCHROME2", 8)
            image.save_as(file, enforce_file_format=True)
        try:
            prepared = model.prepare(files)
        except InputError as error:
            raise InputError(str(error).replace(str(files[0]), "A constructed case")) from None
    if not model.logits(prepared).isfinite().all():
        raise InputError("It gives no finite scores for a constructed case. Check the weights and the preprocessing.")


def _image(series: str, place: int) -> Dataset:
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.SOPClassUID = uid.SecondaryCaptureImageStorage
    image.StudyInstanceUID = image.SeriesInstanceUID = series
    image.InstanceNumber = place + 1
    image.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    image.ImagePositionPatient = [0, 0, place]
    image.PixelSpacing = [1, 1]
    return image
