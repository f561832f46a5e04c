"""DICOM for a preprocessing that opens PNG files by its own code. `wrap` copies this file into a bundle."""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from monai_conformal.dicom.pixels import load_as_exported
from monai_conformal.models.readers import is_dicom


class ThroughPicture:
    def __init__(self, preprocessing: Callable[[Any], Any], channels: int) -> None:
        self.preprocessing, self.channels = preprocessing, channels

    def __call__(self, data: Mapping[Hashable, Any]) -> Any:
        if not is_dicom(data["image"]):
            return self.preprocessing(data)
        with TemporaryDirectory() as folder:
            file = Path(folder, "image.png")
            load_as_exported(data["image"], self.channels)[0].save(file, compress_level=0)
            return self.preprocessing({**data, "image": str(file)})
