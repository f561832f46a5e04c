"""The stored values of a DICOM image, a PNG or a JPEG, as (rows, columns) or (rows, columns, RGB)."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydicom import Dataset, uid
from pydicom.encaps import get_frame
from pydicom.pixels.decoders.base import Decoder, get_decoder
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import as_pixel_options

from monai_conformal.dicom import gdcm_process
from monai_conformal.dicom.header import UnreadableError, text_of
from monai_conformal.errors import InputError

MAX_PIXELS = 80_000_000

# One decoder per family, so that installing another package changes no pixel.
_PLUGINS = {
    uid.JPEGBaseline8Bit: "pillow",
    uid.JPEGExtended12Bit: "gdcm",
    uid.JPEGLossless: "gdcm",
    uid.JPEGLosslessSV1: "gdcm",
    uid.RLELossless: "pydicom",
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "pyjpegls"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "pylibjpeg"),
}
_OWN_PRECISION = (*uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes)
_GDCM = Decoder(uid.JPEGLossless)
_GDCM.add_plugin("gdcm", (gdcm_process.__name__, "decode_frame"))
_END_OF_IMAGE = b"\xff\xd9"
_MOST_PADDING = 4096


@contextmanager
def decoding(name: Path | str) -> Iterator[None]:
    """Turns whatever a decoder raises into one message."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each decoder has its own kinds
        raise UnreadableError(
            f"{name}: the pixel data is damaged or does not fit its header. Copy or export the file again."
        ) from error


def is_decoded_apart(header: Dataset) -> bool:
    """Whether another process does the work, so that threads can decode side by side."""
    return _PLUGINS.get(header.file_meta.TransferSyntaxUID) == "gdcm"


def is_picture(path: Path | str) -> bool:
    """Whether a file is a PNG or a JPEG, by its content."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(132)
    except OSError as error:
        raise UnreadableError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
    return start.startswith((b"\x89PNG", b"\xff\xd8\xff")) and start[128:] != b"DICM"


def decode_picture(path: Path | str) -> tuple[NDArray[Any], int]:
    """The values of a PNG or JPEG, upright as a viewer shows it, and the value of full brightness in colour."""
    with Image.open(path, formats=["PNG", "JPEG"]) as image:
        _check_size(image.height, image.width, path)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode in ("L", "I", "I;16", "RGB"):
            return np.asarray(image), 255
        return np.asarray(image.convert("L" if image.mode in ("1", "LA") else "RGB")), 255


def decode_dicom(dataset: Dataset, name: Path | str, frame: int | None = None) -> tuple[NDArray[Any], int]:
    """The values of a single-frame image or of one frame, which may be read-only, and full brightness in colour."""
    if not any(keyword in dataset for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UnreadableError(f"{name}: has no pixel data. It is not an image, or it was cut short.")
    if (frames := int(text_of(dataset, "NumberOfFrames") or 1)) > 1 and frame is None:
        raise UnreadableError(f"{name}: has {frames} frames, and only single images are read. Export one frame.")
    _check_size(dataset.Rows, dataset.Columns, name)
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax not in _PLUGINS and syntax not in uid.UncompressedTransferSyntaxes:
        raise UnreadableError(f"{name}: transfer syntax {syntax.name!r} is not supported. Export it uncompressed.")
    options = as_pixel_options(dataset, number_of_frames=max(frames, 1))
    options["pixel_keyword"] = next(k for k in ("PixelData", "FloatPixelData", "DoubleFloatPixelData") if k in dataset)
    if syntax in uid.JPEGLSTransferSyntaxes:
        encoded = dataset.PixelData if frames < 2 else get_frame(dataset.PixelData, frame or 0, number_of_frames=frames)
        if _END_OF_IMAGE not in encoded[-_MOST_PADDING:]:
            raise ValueError("no end marker")  # the decoder would run on past the end for many seconds
    decoder = _GDCM if is_decoded_apart(dataset) else get_decoder(syntax)
    source = dataset[options["pixel_keyword"]].value if syntax in _PLUGINS else dataset
    has_one_integer = options["pixel_keyword"] == "PixelData" and dataset.SamplesPerPixel == 1
    if has_one_integer:  # pydicom ignores High Bit, and would copy the whole image and then shift it twice
        options |= {"view_only": True, "correct_unused_bits": False, "bits_stored": _high_bit(dataset) + 1}
    values, _ = decoder.as_array(source, index=frame or 0, decoding_plugin=_PLUGINS.get(syntax, ""), **options)
    if has_one_integer:
        values = _stored_bits(values, dataset)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(values, dataset)[..., :3]
        if syntax == uid.ExplicitVRBigEndian and "RedPaletteColorLookupTableData" in dataset:
            colours = colours.byteswap()  # pydicom minds the byte order only of segmented tables
        return colours, np.iinfo(colours.dtype).max
    return values, 2 ** int(dataset.get("BitsStored") or 1) - 1


def _high_bit(dataset: Dataset) -> int:
    """One that is absent or impossible gives way to the usual one."""
    usual, stated = int(dataset.BitsStored) - 1, dataset.get("HighBit")
    return stated if isinstance(stated, int) and usual < stated < dataset.BitsAllocated else usual


def _stored_bits(cells: NDArray[Any], dataset: Dataset) -> NDArray[Any]:
    """The Bits Stored that end at High Bit (PS3.5, 8.1.1). Old devices keep overlays in the other bits."""
    stored, width, is_signed = int(dataset.BitsStored), 8 * cells.itemsize, cells.dtype.kind == "i"
    if stored >= width:
        return cells
    below = min(_high_bit(dataset) + 1, width) - stored
    limit = 2 ** (stored - is_signed)
    lowest, highest = int(cells.min()), int(cells.max())
    if below and -limit <= lowest and highest < 2**stored and (cells & (2**below - 1)).any():
        below = 0  # the picture is in the low bits: a codec has moved it there, or High Bit is wrong
    if not below and -limit <= lowest and highest < limit:
        return cells
    values: NDArray[Any] = cells << (width - stored - below) >> (width - stored)
    # These codestreams state their own precision, and may hold more than Bits Stored says, as when lossy coding
    # overshoots. Cutting bits off a picture adds edges to it, and cutting off an overlay takes edges away.
    if not below and dataset.file_meta.TransferSyntaxUID in _OWN_PRECISION and _variation(values) > _variation(cells):
        return cells
    return values


def _variation(values: NDArray[Any]) -> int:
    wide = values.astype(np.int32 if values.itemsize <= 2 else np.int64)
    return sum(int(np.abs(np.diff(wide, axis=axis)).sum(dtype=np.int64)) for axis in (0, 1))


def _check_size(rows: int, columns: int, name: Path | str) -> None:
    if rows * columns > MAX_PIXELS:
        raise UnreadableError(f"{name}: {rows}×{columns} is over the limit of {MAX_PIXELS:,} pixels. Shrink it first.")
