"""What the picture shows of a case: its image, the middle slice of its series, or each of its views."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from monai_conformal.dicom.pixels import load_pixels, stretched
from monai_conformal.dicom.slices import frame_count, stack_slices
from monai_conformal.dicom.values import text_of
from monai_conformal.dicom.volumes import real_values
from monai_conformal.errors import InputError
from monai_conformal.reports.content import ReportedImage, Source


def captioned(images: Sequence[ReportedImage]) -> Iterator[tuple[str, ReportedImage, Source]]:
    """One entry per tile. A single image needs no caption."""
    for number, image in enumerate(images, 1):
        if image.kind == "views":
            yield from ((source.view, image, source) for source in image.sources)
        elif image.kind == "volume":
            slices = f"middle of {_slice_count(image)}"
            yield f"Series {number}, {slices}" if len(images) > 1 else slices.capitalize(), image, image.sources[0]
        else:
            yield f"Image {number}" if len(images) > 1 else "", image, image.sources[0]


def _slice_count(image: ReportedImage) -> str:
    """A series that is cut short at an end looks whole, so the reader needs the count."""
    try:
        return f"{sum(map(frame_count, image.headers))} slices"
    except (InputError, ValueError):
        return "the slices"


def preview(image: ReportedImage, source: Source, side: int) -> Image.Image:
    """The pixels in their own proportions, with `side` as the longer side."""
    if image.kind != "volume":
        rows, columns = (max(1, int(text_of(source.header, keyword))) for keyword in ("Rows", "Columns"))
        return _as_image(load_pixels(source.file, _fitted(rows, columns, side)))
    stack = stack_slices((one.file, one.header) for one in image.sources)
    (values,) = real_values([stack.slices[len(stack.slices) // 2]])
    width, height, _ = np.linalg.norm(stack.steps, axis=0)
    rows, columns = _fitted(values.shape[0] * height, values.shape[1] * width, side)
    return _as_image(stretched(values)[None]).resize((columns, rows), Image.Resampling.BILINEAR)


def _fitted(height: float, width: float, side: int) -> tuple[int, int]:
    scale = side / max(height, width)
    return max(1, round(height * scale)), max(1, round(width * scale))


def _as_image(pixels: NDArray[np.float32]) -> Image.Image:
    values = (pixels * 255).round().astype(np.uint8)
    return Image.fromarray(values[0] if len(values) == 1 else values.transpose(1, 2, 0))
