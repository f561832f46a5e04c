"""The one pixel loader: a DICOM image, a PNG or a JPEG becomes a network's input."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset

from monai_conformal.dicom.codecs import decode_dicom, decode_picture, decoding, is_picture
from monai_conformal.dicom.header import UnreadableError, read_file, text_of
from monai_conformal.errors import InputError

# Part of every model's fingerprint: change it whenever a file that loads correctly would load differently.
TREATMENT = "v1: LUTs and sigmoid applied, linear window ignored, padding black, grey stretched 0.5-99.5%, bilinear"
EXPORT_TREATMENT = "v1: 8 bits kept, deeper grey stretched and rounded to 8 bits"

CLIPPED_SHARE = 0.005
SHADE, MOST_OF_ONE_SHADE = 1 / 255, 0.97
GRID, LEAST_STRUCTURE = 8, 0.05

_LUMA = np.array([299, 587, 114])
_BLANK_CHECK_SHAPE = (224, 224)
_STRIP = 64  # rows that stay in the processor's cache
_WHOLLY_RANKED = 512  # of a larger preview, a ninth of the pixels give the percentiles


def load_pixels(
    source: Path | str | Dataset, size: int | tuple[int, int] | None = None, channels: int | None = None
) -> NDArray[np.float32]:
    """An image as (channels, rows, columns) in [0, 1], with dense tissue bright.

    Grey images are stretched between their 0.5th and 99.5th percentiles. Colour keeps its own scale.

    Args:
        source: a DICOM, PNG or JPEG file, or a dataset with its pixel data.
        size: rows and columns to resize to, or one number for both. The aspect ratio is not kept.
        channels: 1 or 3. By default 1 for an image stored as grey and 3 for one stored as colour.
    """
    shape = checked_shape(size, channels)
    return finished(*load_shrunk(source, shape, channels), shape)


def checked_shape(size: int | tuple[int, int] | None, channels: int | None) -> tuple[int, int] | None:
    shape = (size, size) if isinstance(size, int) else size
    if shape is not None and (len(shape) != 2 or min(shape) < 1):
        raise InputError(f"size is {size}. Give one positive number, or two for rows and columns.")
    if channels not in (None, 1, 3):
        raise InputError(f"channels is {channels}. Give 1 for grey or 3 for colour.")
    return shape


def load_shrunk(
    source: Path | str | Dataset, shape: tuple[int, int] | None, channels: int | None
) -> tuple[NDArray[Any], int]:
    """The first half of `load_pixels`: a plane of grey block sums or three of colour, and the channels to give."""
    return _shrunk(*_read(source), shape, channels)


def _shrunk(
    values: NDArray[Any], inverted: bool, white: int, shape: tuple[int, int] | None, channels: int | None
) -> tuple[NDArray[Any], int]:
    channels = channels or (3 if values.ndim == 3 else 1)
    if values.ndim == 3 and (values[..., 1:] == values[..., :1]).all():
        values = values[..., 0]
    elif values.ndim == 3 and channels == 1:
        values = values @ _LUMA
    if values.ndim == 2:
        sums, _ = _block_sums(values, shape)
        return -sums if inverted else sums, channels
    blocks = (_block_sums(values[..., colour], shape) for colour in range(3))
    return np.stack([sums / (count * white) for sums, count in blocks]), channels


def finished(shrunk: NDArray[Any], channels: int, shape: tuple[int, int] | None) -> NDArray[np.float32]:
    """The second half. models/scoring.py does the same to a batch of grey images on a GPU."""
    planes = [stretched(shrunk)] if shrunk.ndim == 2 else shrunk
    pixels = np.stack([_resized(plane.astype(np.float32), shape) for plane in planes]).clip(0, 1)
    return pixels if len(pixels) == channels else pixels.repeat(channels, axis=0)


def load_preview(source: Path | str, shape: tuple[int, int]) -> Image.Image:
    """What `load_pixels` gives, for the eye: grey is resized in 8 bits, which is faster and nearly the same."""
    values, inverted, white = _read(source)
    if values.ndim == 3:
        return as_picture(finished(*_shrunk(values, inverted, white, shape, None), shape))
    if values.shape[0] >= 2 * shape[0]:
        values, _ = _block_sums(values, ((shape[0] + 1) // 2, (shape[1] + 1) // 2))
    low, high = map(float, _percentiles(values[::3, ::3] if min(values.shape) > _WHOLLY_RANKED else values))
    black, scale = (high if inverted else low), (-255 if inverted else 255) / ((high - low) or 1)
    shades = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), _STRIP):
        strip = values[top : top + _STRIP].astype(np.result_type(values, np.float32))
        strip -= black
        strip *= scale if high > low else 0
        shades[top : top + _STRIP] = np.rint(strip.clip(0, 255, out=strip), out=strip)
    return Image.fromarray(shades).resize(shape[::-1], Image.Resampling.BILINEAR)


def as_picture(pixels: NDArray[np.float32]) -> Image.Image:
    """From (channels, rows, columns) in [0, 1]."""
    values = (pixels * 255).round().astype(np.uint8)
    return Image.fromarray(values[0] if len(values) == 1 else values.transpose(1, 2, 0))


def load_as_exported(source: Path | str, channels: int) -> tuple[Image.Image, bool]:
    """An image as an 8-bit PNG would hold it, and whether it is blank.

    What is stored in 8 bits keeps its values. Deeper grey is stretched as by `load_pixels`.
    """
    values, inverted, white = _read(source)
    if values.ndim == 3:
        colour = values / (white / 255)
        exported = colour if channels == 3 else colour @ _LUMA / 1000
    elif values.dtype == np.uint8 and white == 255:
        exported = 255 - values if inverted else values
    else:
        wide, _ = _block_sums(values, (values.shape[0], values.shape[1]))
        exported = stretched(-wide if inverted else wide)
        exported *= 255
    picture = Image.fromarray(np.rint(exported).astype(np.uint8))
    return picture.convert("RGB") if channels == 3 else picture, _reads_blank(values, inverted, white)


def is_blank_file(file: Path | str) -> bool:
    return _reads_blank(*_read(file))


def _reads_blank(values: NDArray[Any], inverted: bool, white: int) -> bool:
    return is_blank(finished(*_shrunk(values, inverted, white, _BLANK_CHECK_SHAPE, None), _BLANK_CHECK_SHAPE))


def is_blank(pixels: NDArray[Any]) -> bool:
    """Whether a loaded image has no content: one shade but for a label, or noise without any structure."""
    grey = np.asarray(pixels).mean(axis=0)
    if not np.isfinite(grey).all() or np.mean(np.abs(grey - np.median(grey)) < SHADE) > MOST_OF_ONE_SHADE:
        return True
    # Averaging over a coarse grid leaves most of the variance of anatomy, and next to none of that of noise.
    coarse, count = _block_sums(grey, (GRID // 2, GRID // 2))
    return bool((coarse / count).var() < LEAST_STRUCTURE * grey.var())


def _read(source: Path | str | Dataset) -> tuple[NDArray[Any], bool, int]:
    """The values, whether the higher ones are darker, and full brightness in colour."""
    name = (getattr(source, "filename", None) or "the image") if isinstance(source, Dataset) else source
    with decoding(name):
        if not isinstance(source, Dataset) and is_picture(source):
            values, white = decode_picture(source)
            return values, False, white
        dataset = source if isinstance(source, Dataset) else read_file(source)
        values, white = decode_dicom(dataset, name)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise UnreadableError(f"{name}: some pixels are not finite numbers. Export it with integer pixels.")
        return (*displayed(values, dataset), white) if values.ndim == 2 else (values, False, white)


def _block_sums(plane: NDArray[Any], shape: tuple[int, int] | None) -> tuple[NDArray[Any], int]:
    """Exact sums over blocks, and the number of pixels in a block."""
    wide = np.float64 if plane.dtype.kind == "f" else np.int64
    if shape is None:
        return plane.astype(wide), 1
    plane, height, width = in_whole_blocks(plane, shape)
    narrow = np.int32 if plane.itemsize <= 2 and height * width < 2**15 else wide
    if height == width == 1:
        return plane.astype(narrow), 1
    # Twelve bits leave room for the sum of a few rows, and sums that need no wider type are three times as fast.
    has_room = plane.dtype == np.uint16 and int(plane.max()) * height < 2**16
    strips = plane.reshape(-1, height, plane.shape[1]).sum(axis=1, dtype=np.uint16 if has_room else narrow)
    sums = strips[:, ::width].astype(narrow)
    for offset in range(1, width):
        sums += strips[:, offset::width]
    return sums, height * width


def in_whole_blocks(planes: Any, shape: tuple[int, int]) -> tuple[Any, int, int]:
    """The planes, and the height and width of the largest blocks that leave at least twice `shape`.

    What doesn't fill a block is cut evenly from the edges: under a quarter of a final pixel on each.
    """
    rows, columns = planes.shape[-2:]
    height, width = max(1, rows // (2 * shape[0])), max(1, columns // (2 * shape[1]))
    inner = planes[..., rows % height // 2 :, columns % width // 2 :]
    return inner[..., : rows - rows % height, : columns - columns % width], height, width


def stretched(values: NDArray[Any]) -> NDArray[Any]:
    """Percentiles are actual values, so each pixel is one division of integers: the same for any shift or scale."""
    low, high = _percentiles(values)
    above = values.clip(low, high)
    above -= low
    scaled: NDArray[Any] = above / ((high - low) or 1)
    return scaled


def _percentiles(values: NDArray[Any]) -> tuple[Any, Any]:
    clipped = int(values.size * CLIPPED_SHARE)
    ranked = np.partition(values, clipped, axis=None)  # one rank at a time is four times as fast as two
    low = ranked[clipped]
    ranked.partition(-1 - clipped)
    return low, ranked[-1 - clipped]


def _resized(plane: NDArray[np.float32], shape: tuple[int, int] | None) -> NDArray[np.float32]:
    if shape is None:
        return plane
    return np.asarray(Image.fromarray(plane).resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def displayed(stored: NDArray[Any], header: Dataset) -> tuple[NDArray[Any], bool]:
    """Values that are linear in displayed brightness, and whether the higher ones are darker.

    A rescale or a linear window only shifts and scales them, which the loader's stretch undoes, so these
    are not applied and integers stay exact.
    """
    inverted = (
        text_of(header, "PhotometricInterpretation") == "MONOCHROME1"
        or text_of(header, "PresentationLUTShape") == "INVERSE"
    )
    values = stored
    slope, intercept = _number(header, "RescaleSlope") or 1, _number(header, "RescaleIntercept") or 0
    if header.get("ModalityLUTSequence"):
        values, slope, intercept = looked_up(values, header.ModalityLUTSequence[0], header), 1, 0
    if header.get("VOILUTSequence"):
        rescaled = values if (slope, intercept) == (1, 0) else np.rint(values * slope + intercept)
        values = looked_up(rescaled, header.VOILUTSequence[0], header)
    elif text_of(header, "VOILUTFunction") == "SIGMOID" and (width := _number(header, "WindowWidth")):
        centre = _number(header, "WindowCenter") or 0
        sigmoid = np.tanh(2 * (values * float(slope) + intercept - centre) / width)
        values = np.rint(32767 * sigmoid).astype(np.int16)
    elif slope < 0:
        inverted = not inverted
    padding = _padding(stored, header)
    if padding is not None and not padding.all():
        content = values[~padding]
        values = np.where(padding, content.max() if inverted else content.min(), values)
    return values, inverted


def _number(header: Dataset, keyword: str) -> float | None:
    """The first value. Some devices write a decimal comma."""
    text = text_of(header, keyword).split("\\")[0]
    return float(text.replace(",", ".")) if text else None


def looked_up(values: NDArray[Any], lut: Dataset, header: Dataset) -> NDArray[Any]:
    entries, first, _ = lut.LUTDescriptor
    entries = entries % 2**16 or 2**16
    data = lut.LUTData
    if isinstance(data, bytes):
        word = ">u2" if header.original_encoding[1] is False else "<u2"
        data = np.frombuffer(data, word if len(data) >= 2 * entries else "u1")
    if first >= 2**15 and values.min() < 0:  # a signed number that was read as unsigned
        first -= 2**16
    return np.asarray(np.asarray(data, np.uint16)[:entries].take(values.astype(np.intp) - first, mode="clip"))


def _padding(stored: NDArray[Any], header: Dataset) -> NDArray[np.bool_] | None:
    ends = [_number(header, keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if ends[0] is None:
        return None
    # Writers mix up US and SS here; the pixels' own type says which was meant.
    limits = np.array([int(end) for end in ends if end is not None]).astype(f"{stored.dtype.kind}2")
    mask: NDArray[np.bool_] = (stored >= limits.min()) & (stored <= limits.max())
    return mask
