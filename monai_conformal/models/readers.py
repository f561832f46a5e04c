"""Readers that hand DICOM to a bundle's own `LoadImaged` in the form of the files that it was written for."""

from collections.abc import Iterator, Sequence
from typing import Any

from monai.config import PathLike
from monai.data import ImageReader, PILReader
from monai.transforms import Compose, LoadImage, LoadImaged
from monai.utils import MetaKeys, ensure_tuple
from PIL import Image

from monai_conformal.dicom.header import peek_header, sop_class
from monai_conformal.dicom.pixels import load_as_exported
from monai_conformal.transforms.data import BLANK_KEY
from monai_conformal.transforms.io import LoadDicomVolumed


def is_dicom(file: PathLike) -> bool:
    return bool(sop_class(peek_header(str(file))))


class AsPicture(PILReader):
    """An image as the bundle's `PILReader` would give its PNG, with the same converter and order of axes."""

    def __init__(self, transform: LoadImaged, channels: int) -> None:
        like = [reader for reader in transform._loader.readers if isinstance(reader, PILReader)][-1]
        super().__init__(like.converter, like.reverse_indexing)
        self.channels = channels

    def read(self, data: Any, **kwargs: Any) -> list[tuple[Image.Image, bool]]:
        return [load_as_exported(file, self.channels) for file in ensure_tuple(data)]

    def get_data(self, img: Any) -> tuple[Any, dict[str, Any]]:
        pictures, blanks = zip(*img, strict=True)
        array, meta = super().get_data(list(map(self.converter, pictures)) if self.converter else pictures)
        return array, meta | {BLANK_KEY: any(blanks)}  # which saves decoding the files again


class AsNifti(ImageReader):
    """A series as MONAI's readers would give its NIfTI file.

    With `rounds_affine` that holds to the last digit, on which MONAI's choice of a grid for an oblique volume hangs.
    """

    def __init__(self, rounds_affine: bool = False) -> None:
        self.rounds_affine = rounds_affine

    def verify_suffix(self, filename: Sequence[PathLike] | PathLike) -> bool:
        return True

    def read(self, data: Sequence[PathLike] | PathLike, **kwargs: Any) -> Any:
        loaded = LoadDicomVolumed("image")({"image": data})
        loaded["image"].meta[BLANK_KEY] = loaded[BLANK_KEY]  # which saves reading the series again
        return loaded["image"]

    def get_data(self, img: Any) -> tuple[Any, dict[str, Any]]:
        meta = img.meta | {MetaKeys.ORIGINAL_CHANNEL_DIM: float("nan")}
        if self.rounds_affine:
            affine = img.affine.float().double()
            meta |= {MetaKeys.AFFINE: affine, MetaKeys.ORIGINAL_AFFINE: affine.numpy().copy()}
        return img.numpy()[0], meta


class _WithDicomReader:
    """A reader given at the call is the only one tried, so a file that ours refuses never reaches MONAI's."""

    def __init__(self, loader: LoadImage, reader: ImageReader) -> None:
        self.loader, self.reader, self.image_only = loader, reader, loader.image_only

    def __call__(self, files: Sequence[PathLike] | PathLike, reader: ImageReader | None = None) -> Any:
        return self.loader(files, self.reader_for(ensure_tuple(files)[0]) or reader)

    def reader_for(self, file: PathLike) -> ImageReader | None:
        return self.reader if is_dicom(file) else None


def read_dicom_with(reader: ImageReader, transform: LoadImaged) -> None:
    transform._loader = _WithDicomReader(transform._loader, reader)  # type: ignore[assignment]


def named_reader(transform: LoadImaged) -> ImageReader | None:
    """The reader that the config asks for, if it does not leave that to the file's extension."""
    return None if transform._loader.auto_select else transform._loader.readers[-1]


def steps_of(transform: Any) -> Iterator[Any]:
    if isinstance(transform, Compose):
        for step in transform.transforms:
            yield from steps_of(step)
    else:
        yield transform
