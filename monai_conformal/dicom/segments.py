"""The segments of a DICOM SEG, as masks of a policy's structures on an image's grid.

Segments named `<name> (possible)` are ignored, and a SEG that this package wrote gets a warning.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.sr.coding import Code

from monai_conformal.dicom.codecs import MAX_PIXELS, decode_dicom
from monai_conformal.dicom.grids import Grid, MisfitError, Place, plane_affine
from monai_conformal.dicom.header import is_ours, text_of
from monai_conformal.dicom.slices import Slice, frame_count
from monai_conformal.errors import InputError, listed
from monai_conformal.tables.names import comparable
from monai_conformal.tasks.segmentation_policy import StructureEntry

_POSSIBLE = "(possible)"
_LONGEST_LABEL = 64


class _Piece(NamedTuple):
    """One segment's voxels in one frame, as packed bits."""

    place: Place
    bits: NDArray[np.uint8]


class SegmentMasks(Sequence[NDArray[np.bool_]]):
    """A mask per structure, put together at each access: a hundred whole volumes would not fit in memory."""

    def __init__(self, file: Path, dataset: Dataset, grid: Grid, structures: Sequence[StructureEntry]) -> None:
        self._grid, self._plane = grid, (int(dataset.Rows), int(dataset.Columns))
        self._pieces: list[list[_Piece]] = [[] for _ in structures]
        if self._plane[0] * self._plane[1] > MAX_PIXELS:
            raise MisfitError(f"its frames are over the limit of {MAX_PIXELS:,} pixels")
        frames = [Slice(file, dataset, frame) for frame in range(_checked_count(dataset))]
        _check_same_subject(frames, grid)
        meanings = _structures_of_segments(file, dataset, structures)
        for frame in frames:
            place = _place(frame, grid)
            for number, voxels in _segments_in(frame):
                if number not in meanings:
                    raise InputError(
                        f"{file}: a frame holds segment {number}, which is not described. Export it again."
                    )
                piece = _Piece(place, np.packbits(voxels))
                for structure in meanings[number]:
                    self._pieces[structure].append(piece)
        if is_ours(dataset):
            warnings.warn(
                f"{file}: is a model's own output. Use it as ground truth only if a reader has checked it.",
                stacklevel=1,
            )

    def __len__(self) -> int:
        return len(self._pieces)

    def __getitem__(self, index: Any) -> Any:
        pieces, (rows, columns) = self._pieces[index], self._plane
        mask = np.zeros(self._grid.box, bool, order="F")  # so that a slice is one block
        for place, bits in pieces:
            mask[place.region] |= place.turned(np.unpackbits(bits, count=rows * columns).view(bool).reshape(rows, -1).T)
        return mask if len(self._grid.shape) == 3 else mask[..., 0]


def _checked_count(dataset: Dataset) -> int:
    count = frame_count(dataset)
    if count > max(1, len(dataset.get("PerFrameFunctionalGroupsSequence") or ())):
        raise MisfitError("not all of its frames have a position")
    if "ConcatenationUID" in dataset:
        raise MisfitError("it is one part of a segmentation that was split over several files")
    return count


def _cited(frame: Slice) -> Sequence[Dataset]:
    return frame.holder("DerivationImageSequence").get("SourceImageSequence") or ()


def _check_same_subject(frames: Sequence[Slice], grid: Grid) -> None:
    """Positions can be compared only within one frame of reference. A mask that cites the images is in theirs."""
    if not grid.slices:
        return

    def differs(keyword: str) -> bool:
        own, theirs = (text_of(one.header, keyword) for one in (frames[0], grid.slices[0]))
        return bool(own and theirs and own != theirs)

    if differs("PatientID"):
        raise MisfitError("it is another patient's")
    cited = {text_of(source, "ReferencedSOPInstanceUID") for frame in frames for source in _cited(frame)}
    if differs("FrameOfReferenceUID") and cited.isdisjoint(
        text_of(one.header, "SOPInstanceUID") for one in grid.slices
    ):
        raise MisfitError("its positions are in another frame of reference")


def _place(frame: Slice, grid: Grid) -> Place:
    """By position. Only an image that has none, such as a radiograph, is found by the UID that the frame cites."""
    plane, affine = (int(frame.header.Columns), int(frame.header.Rows)), plane_affine(frame)
    if affine is not None and grid.affine is not None:
        return grid.place(affine, (*plane, 1))
    if len(sources := _cited(frame)) != 1 or not grid.slices:
        raise MisfitError("they have no position in space in common, and its frames do not cite the image")
    cited = text_of(sources[0], "ReferencedSOPInstanceUID"), int(text_of(sources[0], "ReferencedFrameNumber") or 1)
    known = [(text_of(one.header, "SOPInstanceUID"), one.frame + 1) for one in grid.slices]
    if cited not in known:
        raise MisfitError("it was drawn on another image")
    if plane != grid.shape[:2] or text_of(sources[0], "SpatialLocationsPreserved") in ("NO", "REORIENTED_ONLY"):
        raise MisfitError("it was drawn on a resized or turned copy of the image")
    index = known.index(cited)
    return Place((slice(None), slice(None), slice(index, index + 1)))


def _segments_in(frame: Slice) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    """The number and voxels of each segment that a frame shows. A fraction counts from a half."""
    kind, values = text_of(frame.header, "SegmentationType"), _stored(frame)
    if kind == "LABELMAP":
        background = int(text_of(frame.header, "PixelPaddingValue") or 0)
        yield from ((number, values == number) for number in np.unique(values[values != background]).tolist())
        return
    least = int(frame.header.MaximumFractionalValue) / 2 if kind == "FRACTIONAL" else 1
    if (voxels := values >= least).any():
        yield int(frame.holder("SegmentIdentificationSequence").ReferencedSegmentNumber), voxels


def _stored(frame: Slice) -> NDArray[Any]:
    dataset = frame.header
    if dataset.BitsAllocated == 1 and not dataset.file_meta.TransferSyntaxUID.is_compressed:
        # A frame of single bits need not start with a byte (PS3.5, 8.1.1), which pydicom overlooks.
        size = dataset.Rows * dataset.Columns
        start, skipped = divmod(frame.frame * size, 8)
        packed = np.frombuffer(dataset.PixelData, np.uint8, -(-(skipped + size) // 8), start)
        return np.unpackbits(packed, bitorder="little")[skipped : skipped + size].reshape(dataset.Rows, -1)
    dataset.PhotometricInterpretation = "MONOCHROME2"  # a label map's palette is only for display
    return decode_dicom(dataset, frame.file, frame.frame)[0]


def _structures_of_segments(file: Path, dataset: Dataset, structures: Sequence[StructureEntry]) -> dict[int, list[int]]:
    """A segment also counts for each structure that includes its own, as a tumour's core does for the whole tumour."""
    names, titles = defaultdict(list), defaultdict(list)
    for index, structure in enumerate(structures):
        names[_key(structure.name)].append(index)
        if title := structure.title or (structure.code and structure.code.meaning):
            titles[_key(title)].append(index)
    values = [set(structure.values) for structure in structures]
    is_map = text_of(dataset, "SegmentationType") == "LABELMAP"
    found: dict[int, list[int]] = {}
    for segment in dataset.SegmentSequence:
        number, label = int(segment.SegmentNumber), text_of(segment, "SegmentLabel")
        named = names.get(_key(label)) or titles.get(_key(label))
        is_padding = is_map and number == int(text_of(dataset, "PixelPaddingValue") or 0)
        if not named and (is_padding or label.endswith(_POSSIBLE) or _key(label) == "background"):
            found[number] = []
            continue
        meant = named or [index for index, structure in enumerate(structures) if _has_code(segment, structure)]
        if len(meant) != 1 or is_padding:
            raise InputError(
                f"{file}: segment {number}, {label!r}, is {'several' if len(meant) > 1 else 'none'} of the policy's "
                f"structures ({listed(one.name for one in structures)}). In the policy, give exactly one structure "
                "this label as its title, or this segment's code. Otherwise remove the segment."
            )
        found[number] = [index for index, own in enumerate(values) if values[meant[0]] <= own]
    return found


def _key(label: str) -> str:
    return comparable(re.sub("[_-]", " ", label[:_LONGEST_LABEL]))


def _has_code(segment: Dataset, structure: StructureEntry) -> bool:
    """Not with a modifier: the code of a left kidney is that of the right one. pydicom knows SNOMED's old codes."""
    if not structure.code or not (items := segment.get("SegmentedPropertyTypeCodeSequence")):
        return False
    value, scheme = (
        text_of(items[0], "CodeValue") or text_of(items[0], "LongCodeValue"),
        items[0].get("CodingSchemeDesignator"),
    )
    is_same = Code(value, scheme, "") == Code(structure.code.value, structure.code.scheme, "")
    return is_same and not items[0].get("SegmentedPropertyTypeModifierCodeSequence")
