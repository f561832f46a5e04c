"""What a header says about its grey values: look-up tables, padding and polarity."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from monai_conformal.dicom.values import text_of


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
