"""The masks of a SEG that we wrote. Their planes stay on disk until they are used."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import dcmread

from monai_conformal.dicom.codecs import decoding
from monai_conformal.dicom.slices import Slice
from monai_conformal.reports.formats.seg import POSSIBLE
from monai_conformal.reports.segments import Segment
from monai_conformal.reports.values import printable, source_instance


@dataclass(frozen=True)
class _StoredPlanes(Mapping[int, NDArray[np.uint8]]):
    """`frames` has the frame of each slice, and `offset` is where the pixel data starts in the file."""

    file: Path
    offset: int
    pixels: int
    frames: Mapping[int, int]

    def __getitem__(self, index: int) -> NDArray[np.uint8]:
        start, skipped = divmod(self.frames[index] * self.pixels, 8)
        count = -(-(skipped + self.pixels) // 8)
        with decoding(self.file):
            packed = np.fromfile(self.file, np.uint8, count, offset=self.offset + start).reshape(count)
        if self.pixels % 8 == 0:
            return packed
        return np.packbits(np.unpackbits(packed, bitorder="little")[skipped : skipped + self.pixels], bitorder="little")

    def __contains__(self, index: object) -> bool:
        return index in self.frames

    def __iter__(self) -> Iterator[int]:
        return iter(self.frames)

    def __len__(self) -> int:
        return len(self.frames)


def read_segments(file: Path, structures: Sequence[str], slices: Sequence[Slice]) -> tuple[Segment, ...]:
    """Planes are numbered as in `slices`, by the image that each frame cites. An empty mask has none."""
    places = {(source_instance(one.header).sop_instance_uid, one.frame + 1): place for place, one in enumerate(slices)}
    meanings = {
        printable(name + suffix): (place, bool(suffix))
        for suffix in (POSSIBLE, "")
        for place, name in enumerate(structures)
    }
    with decoding(file):
        dataset = dcmread(file, defer_size=0)
        if {(one.header.Rows, one.header.Columns) for one in slices} != {(dataset.Rows, dataset.Columns)}:
            raise ValueError("drawn on other images")
        frames: dict[int, dict[int, int]] = defaultdict(dict)
        for frame, groups in enumerate(dataset.PerFrameFunctionalGroupsSequence):
            [source] = groups.DerivationImageSequence[0].SourceImageSequence
            cited = (source.ReferencedSOPInstanceUID, int(source.get("ReferencedFrameNumber", 1)))
            if cited in places:
                frames[groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber][places[cited]] = frame
        offset = dataset.get_item("PixelData", keep_deferred=True).value_tell  # type: ignore[attr-defined]
        segments = []
        for described in dataset.SegmentSequence:
            planes = _StoredPlanes(file, offset, dataset.Rows * dataset.Columns, frames[described.SegmentNumber])
            is_empty = not any(plane.any() for plane in planes.values())
            segments.append(Segment(*meanings[described.TrackingID], {} if is_empty else planes))
        return tuple(segments)
