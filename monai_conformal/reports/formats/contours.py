"""A case's masks drawn on the slices that matter: the model's own as a line, and the possible one dashed outside it."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from monai_conformal.dicom.header import text_of
from monai_conformal.dicom.pixels import load_pixels, stretched
from monai_conformal.dicom.slices import Slice, frame_count
from monai_conformal.dicom.volumes import real_values
from monai_conformal.reports.geometry import Geometry
from monai_conformal.reports.report import ReportedImage
from monai_conformal.reports.segments import Segment, colour_of

_LINE, _DASH, _EDGE = 2, 5, 110  # the last is an opacity
_LEAST_SLICES = 3
_LEAST_FIELD, _MARGIN = 0.5, 0.2  # shares of the image, so that the anatomy shows, and of the masks' extent
_LUNG, _SOFT_TISSUE, _BONE = (-1350, 150), (-160, 240), (-500, 1300)
CT_WINDOWS = {"Soft tissue": _SOFT_TISSUE, "Lung": _LUNG, "Bone": _BONE, "Brain": (0, 80), "Liver": (-15, 135)}
# By the LPS axis that a slice is most nearly across: the directions that are to the right and down on a screen.
_UPRIGHT = {0: ((0, 1, 0), (0, 0, -1)), 1: ((1, 0, 0), (0, 0, -1)), 2: ((1, 0, 0), (0, 1, 0))}
_LEFT_AND_TOP = {0: "AH", 1: "RH", 2: "RA"}

_Box = tuple[slice, slice]


class Section(NamedTuple):
    """A slice with its contours. That of a 2D image has no caption."""

    caption: str
    picture: Image.Image


def key_slices(segments: Sequence[Segment], count: int, most: int) -> list[int]:
    """The slice that shows most, then in their order those for the other structures, for the doubt and for the ends.

    A structure counts as shown by a slice that has half of its largest section.
    """
    areas = np.zeros((2, max(one.structure for one in segments) + 1, count))
    for one in segments:
        for index, plane in one.planes.items():
            areas[int(one.is_possible), one.structure, index] = np.bitwise_count(plane).sum()
    own, possible = areas
    extents = np.where(own.any(axis=1, keepdims=True), own, possible)
    shares = extents / extents.max(axis=1, keepdims=True).clip(1)
    chosen: list[int] = []
    while shares.any():
        chosen.append(int(((shares >= 0.5) + shares).sum(axis=0).argmax()))
        shares = shares[shares[:, chosen[-1]] < 0.5]
    if not chosen:
        return [count // 2]
    doubt, filled = (possible - own).clip(0).sum(axis=0), np.flatnonzero(extents.any(axis=0))
    near = len(filled) // 8
    for index in chosen:  # a neighbour would show nothing new
        doubt[max(0, index - near) : index + near + 1] = 0
    chosen += [int(doubt.argmax())] if doubt.any() else []
    spread = [int(index) for index in np.quantile(filled, [0.15, 0.85], method="nearest") if index not in chosen]
    spread.sort(key=lambda index: -min(abs(index - other) for other in chosen))
    first, *others = chosen
    others += spread[: max(_LEAST_SLICES - 1 - len(others), len(others) % 2)]  # they are shown in pairs
    return [first, *sorted(set(others[: most - 1]))]


def sections(case: ReportedImage, sides: Sequence[int]) -> Iterator[Section]:
    """At most one for each of `sides`, which is its longer side. All have the same field and the same window."""
    geometry, orientation = case.geometry, case.geometry.orientation
    places = key_slices(case.segments, len(geometry.slices), len(sides))
    masks = [
        [(one, one.plane(place, geometry.rows, geometry.columns)) for one in case.segments if place in one.planes]
        for place in places
    ]
    inside = np.zeros((len(places), geometry.rows, geometry.columns), bool)
    for union, some in zip(inside, masks, strict=True):
        for _, mask in some:
            union |= mask
    # A radiograph or a photograph is shown whole.
    box = _field(inside.max(axis=0), geometry) if case.kind == "volume" else np.s_[:, :]
    for place, side, pixels, some in zip(places, sides, _windowed(case, places, inside, box), masks, strict=False):
        picture = Image.fromarray(upright((pixels * 255).round().astype(np.uint8), orientation)).convert("RGB")
        lengths = np.multiply(pixels.shape[:2], geometry.pixel_spacing or 1)
        height, width = (lengths[::-1] if turn(orientation)[0] else lengths) * side / lengths.max()
        picture = picture.resize((max(1, round(width)), max(1, round(height))), Image.Resampling.BICUBIC)
        _draw_contours(picture, [(one, upright(mask[box], orientation)) for one, mask in some])
        _mark_sides(picture, geometry)
        yield Section(slice_caption(geometry.slices, place) if case.kind == "volume" else "", picture)


def slice_caption(slices: Sequence[Slice], place: int) -> str:
    """Slices count along the normal, which need not be how a viewer numbers them."""
    noun = "frame" if frame_count(slices[place].header) > 1 else "image"
    numbers = [str(one.frame + 1) if noun == "frame" else text_of(one.header, "InstanceNumber") for one in slices]
    number = numbers[place]
    is_telling = number.isdecimal() and int(number) != place + 1 and numbers.count(number) == 1
    own = f" ({noun} {number})" if is_telling else ""
    return f"slice {place + 1} of {len(slices)}{own}"


def swatch(colour: str, is_possible: bool, height: int, fill: str) -> Image.Image:
    """A piece of contour, for the legend."""
    piece = Image.new("RGB", (8 * _DASH, height), fill)
    for left in range(0, 7 * _DASH, _DASH * (1 + is_possible)):
        piece.paste(colour, (left, height // 2 - 1, left + _DASH, height // 2 + _LINE))
    return piece


def _field(inside: NDArray[np.bool_], geometry: Geometry) -> _Box:
    """A square around the masks, as far as the image allows."""
    if not inside.any():
        return np.s_[:, :]
    spacing = np.array(geometry.pixel_spacing or (1, 1))
    ends = np.array([np.flatnonzero(inside.any(axis=axis))[[0, -1]] + [0, 1] for axis in (1, 0)])
    side = max(
        (np.ptp(ends, axis=1) * spacing).max() * (1 + 2 * _MARGIN), _LEAST_FIELD * (spacing * inside.shape).max()
    )
    counts = np.minimum(np.ceil(side / spacing), inside.shape).astype(int)
    starts = np.clip((ends.sum(axis=1) - counts) // 2, 0, inside.shape - counts)
    return slice(starts[0], starts[0] + counts[0]), slice(starts[1], starts[1] + counts[1])


def _windowed(case: ReportedImage, places: Sequence[int], inside: NDArray[np.bool_], box: _Box) -> NDArray[Any]:
    """Each slice's field, from 0 to 1. A CT gets the window for the tissue that is in its masks."""
    is_ct = text_of(case.header, "Modality") == "CT" and text_of(case.header, "PhotometricInterpretation")[-1:] == "2"
    if case.kind != "volume" and not is_ct:
        pixels = load_pixels(case.file)
        return pixels if len(pixels) == 1 else pixels.transpose(1, 2, 0)[None]
    values = np.stack(list(real_values(case.geometry.slices[place] for place in places)))
    shown = values[:, box[0], box[1]]
    if not is_ct or values.min() > _SOFT_TISSUE[0]:  # without air, they may not be Hounsfield units
        return stretched(shown)
    usual = np.median(values[inside]) if inside.any() else 0
    low, high = _LUNG if usual < _SOFT_TISSUE[0] else _BONE if usual > _SOFT_TISSUE[1] else _SOFT_TISSUE
    return np.interp(shown, (low, high), (0, 1))


def _normal_axis(orientation: Sequence[float]) -> int:
    return int(np.abs(np.cross(orientation[:3], orientation[3:])).argmax())


def turn(orientation: Sequence[float]) -> tuple[bool, int, int]:
    """Whether rows and columns change places, and then the steps down and to the right."""
    if not orientation:
        return False, 1, 1
    right, down = _UPRIGHT[_normal_axis(orientation)]
    across, along = np.reshape(orientation, (2, 3))
    if is_swapped := bool(abs(along @ right) > abs(across @ right)):
        across, along = along, across
    return is_swapped, 1 if along @ down >= 0 else -1, 1 if across @ right >= 0 else -1


def upright(plane: NDArray[Any], orientation: Sequence[float]) -> NDArray[Any]:
    is_swapped, down, right = turn(orientation)
    return np.ascontiguousarray((plane.swapaxes(0, 1) if is_swapped else plane)[::down, ::right])


def _mark_sides(picture: Image.Image, geometry: Geometry) -> None:
    if geometry.orientation:
        places = ((10, picture.height // 2), (picture.width // 2, 12))
        for letter, place in zip(_LEFT_AND_TOP[_normal_axis(geometry.orientation)], places, strict=True):
            ImageDraw.Draw(picture).text(
                place, letter, "white", anchor="mm", font_size=16, stroke_width=2, stroke_fill="black"
            )


def _draw_contours(picture: Image.Image, masks: Sequence[tuple[Segment, NDArray[np.bool_]]]) -> None:
    """Own masks come on top. A dark edge sets the lines off from bright tissue."""
    lines = [(one, _contour(mask, picture.size, one.is_possible)) for one, mask in reversed(masks)]
    if lines:
        edge = _grown(_grown(np.any([line for _, line in lines], axis=0), 0, 1), 1, 1)
        picture.paste("black", mask=Image.fromarray(edge * np.uint8(_EDGE)))
    for one, line in lines:
        picture.paste(colour_of(one.structure), mask=Image.fromarray(line))


def _contour(mask: NDArray[np.bool_], size: tuple[int, int], is_possible: bool) -> NDArray[np.bool_]:
    # Any share of a pixel counts, so that a small lesion is not lost when a large image is reduced.
    inside = np.asarray(Image.fromarray(mask.astype(np.float32)).resize(size, Image.Resampling.BOX)) > 0
    line = np.zeros_like(inside)
    for axis in (0, 1):  # the edges that lie across it
        if is_possible:  # inside only at the image's border, where a mask has no outside
            edges = np.where(inside, _grown(np.zeros_like(inside), axis, _LINE, True), _grown(inside, axis, _LINE))
            line |= edges & np.expand_dims(np.arange(size[axis]) // _DASH % 2 == 0, axis)
        else:
            line |= inside & _grown(~inside, axis, _LINE, True)
    return line


def _grown(mask: NDArray[np.bool_], axis: int, pixels: int, beyond: bool = False) -> NDArray[np.bool_]:
    """`beyond` is the value outside the image."""
    padded = np.pad(mask.swapaxes(0, axis), ((pixels, pixels), (0, 0)), constant_values=beyond)
    shifted = (padded[start : start + mask.shape[axis]] for start in range(2 * pixels + 1))
    return reduce(np.logical_or, shifted).swapaxes(0, axis)
