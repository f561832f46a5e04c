"""A case's masks as a binary DICOM segmentation, with a frame for each slice of a segment that is not empty.

highdicom writes the object for one stand-in pixel, and the frames are added here. Given the masks themselves, it would
need all of them unpacked in one array, which for a CT with 26 segments is 2 GB, and 2 ms for each of 7,800 frames.
"""

from collections.abc import Iterator, Sequence
from io import BytesIO
from struct import calcsize, pack

import highdicom
import numpy as np
from PIL import ImageColor
from pydicom import Dataset, uid
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.tag import ItemTag
from pydicom.valuerep import format_number_as_ds

from monai_conformal import __version__
from monai_conformal.dicom.header import MANUFACTURER, MODEL_NAME, text_of
from monai_conformal.dicom.slices import Slice, frame_count
from monai_conformal.notes import Note
from monai_conformal.reports import values as valid
from monai_conformal.reports.formats import case_key, codes, format_name
from monai_conformal.reports.formats.instance import concept, new_instance, private_schemes, tracking_uid
from monai_conformal.reports.formats.items import set_encoded
from monai_conformal.reports.geometry import Geometry
from monai_conformal.reports.header import request_attributes
from monai_conformal.reports.report import Report
from monai_conformal.reports.segments import Segment, colour_of
from monai_conformal.reports.values import coded, fill, item, reference, source_instance

# What highdicom says of the stand-in or of the moment, and no attribute of ours takes the place of.
_LEFT_OUT = ("SourceImageSequence", "InstanceCreationDate", "InstanceCreationTime")
POSSIBLE = " (possible)"


def segmentation(report: Report, number: int) -> Dataset:
    """The SEG of the case of this number, ready to save."""
    case = report.images[number - 1]
    geometry, segments = case.geometry, case.segments
    dataset = new_instance(report, case_key("seg", number), "SEG")
    for element in _skeleton(report, number):
        if element.tag not in dataset and element.keyword not in _LEFT_OUT:
            dataset.add(element)
    organization = valid.derived_uid(dataset.SOPInstanceUID, "dimensions")
    if not geometry.frame_of_reference and len(geometry.slices) > 1:
        by_place = {"DimensionIndexPointer": "InStackPositionNumber", "FunctionalGroupPointer": "FrameContentSequence"}
        dataset.DimensionIndexSequence = [*dataset.DimensionIndexSequence, item(**by_place)]
    for one in (*dataset.DimensionOrganizationSequence, *dataset.DimensionIndexSequence):
        one.DimensionOrganizationUID = organization
    if geometry.frame_of_reference:
        fill(dataset, FrameOfReferenceUID=geometry.frame_of_reference)
    else:
        dataset.PatientOrientation = ""
    dataset.pop("DimensionOrganizationType", None)  # empty slices are left out
    # Some viewers fail on a segment without any frame.
    frames = [(place, index) for place, one in enumerate(segments, 1) for index in one.planes or [0]]
    sources = list(dict.fromkeys(map(source_instance, case.headers)))
    is_lossy = any(text_of(header, "LossyImageCompression") == "01" for header in case.headers)
    fill(
        dataset,
        SeriesDescription=_description(report, number),
        ImageComments=str(Note("seg_of_report", uid=report.instances["sr"].sop_instance_uid)),
        CodingSchemeIdentificationSequence=private_schemes(),
        ReferencedSeriesSequence=[
            item(SeriesInstanceUID=sources[0].series_uid, ReferencedInstanceSequence=list(map(reference, sources)))
        ],
        LossyImageCompression="01" if is_lossy else "00",
        SegmentsOverlap="UNDEFINED" if len(segments) > 1 else "NO",
        Rows=geometry.rows,
        Columns=geometry.columns,
        NumberOfFrames=len(frames),
        SharedFunctionalGroupsSequence=[_shared_groups(geometry)],
    )
    if requests := request_attributes(case.header):
        dataset.RequestAttributesSequence = requests
    if report.replaces:
        replaced = [reference(one) for key, one in report.replaces.instances.items() if format_name(key) != "picture"]
        purpose = coded(codes.REPLACED_REPORT)
        dataset.ReferencedInstanceSequence = [fill(one, PurposeOfReferenceCodeSequence=purpose) for one in replaced]
    dataset.add_new("PixelData", "OB", _pixel_data(segments, frames, geometry.rows * geometry.columns))
    set_encoded(dataset, "PerFrameFunctionalGroupsSequence", b"".join(_per_frame_groups(geometry, frames)))
    return dataset


def _description(report: Report, number: int) -> str:
    revised = f", revision {report.revision}" if report.replaces else ""
    of_case = f" {number} of {len(report.images)}" if len(report.images) > 1 else ""
    return valid.shortened(f"AI masks{of_case}{revised}: {report.model.name}")


def _skeleton(report: Report, number: int) -> Dataset:
    """highdicom's object for one pixel. It gets nothing of the source's header, since it refuses a dirty one."""
    case, stand_in = report.images[number - 1], valid.derived_uid("stand-in")
    source = item(
        **dict.fromkeys(("PatientID", "PatientName", "PatientBirthDate", "PatientSex"), ""),
        **dict.fromkeys(("AccessionNumber", "StudyID", "StudyDate", "StudyTime"), ""),
        **dict.fromkeys(("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"), stand_in),
        SOPClassUID=uid.SecondaryCaptureImageStorage,
        Rows=1,
        Columns=1,
    )
    if case.geometry.frame_of_reference:
        plane = {"ImagePositionPatient": [0, 0, 0], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
        fill(source, SOPClassUID=uid.CTImageStorage, FrameOfReferenceUID=stand_in, **plane)
        fill(source, PixelSpacing=[1, 1], SliceThickness=1)
    return highdicom.seg.Segmentation(
        source_images=[source],
        pixel_array=np.ones((1, 1, 1, len(case.segments)), bool),
        segmentation_type="BINARY",
        segment_descriptions=[_described(report, number, *each) for each in enumerate(case.segments, 1)],
        series_instance_uid=stand_in,
        series_number=1,
        sop_instance_uid=stand_in,
        instance_number=1,
        manufacturer=MANUFACTURER,
        manufacturer_model_name=MODEL_NAME,
        software_versions=__version__,
        device_serial_number=valid.shortened(report.model.fingerprint) or "unknown",
        content_label="AI_MASKS",
        content_description="Made by a computer, and not verified",
    )


def _described(report: Report, number: int, place: int, segment: Segment) -> highdicom.seg.SegmentDescription:
    model, case, structure = report.model, report.images[number - 1], report.structures[segment.structure]
    suffix = POSSIBLE if segment.is_possible else ""
    label = (valid.shortened(structure.name, valid.LONG - len(suffix)) or "unknown") + suffix
    name, version = (valid.shortened(text) or "unknown" for text in (model.name, model.version))
    colour = ImageColor.getrgb(colour_of(segment.structure))[:3]
    red, green, blue = ((value + 255) // 2 if segment.is_possible else value for value in colour)
    described = highdicom.seg.SegmentDescription(
        segment_number=place,
        segment_label=label,
        segmented_property_category=codes.TISSUE,
        segmented_property_type=codes.TISSUE,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            name, codes.ARTIFICIAL_INTELLIGENCE, version
        ),
        tracking_id=valid.printable(structure.name + suffix),
        tracking_uid=tracking_uid(report, structure.name + suffix, "structure", case.decision.id),
        display_color=highdicom.color.CIELabColor.from_rgb(red, green, blue),
    )
    meaning = Note("possible_segment" if segment.is_possible else "own_segment", structure=structure.title)
    described.SegmentDescription = valid.shortened(meaning, valid.SHORT_TEXT)
    fill(described, SegmentedPropertyTypeCodeSequence=coded(concept(structure)))  # as the SR has it
    return described


def _shared_groups(geometry: Geometry) -> Dataset:
    groups = Dataset()
    if geometry.frame_of_reference:
        groups.PlaneOrientationSequence = [item(ImageOrientationPatient=_decimals(geometry.orientation))]
    if geometry.pixel_spacing and geometry.thickness:  # highdicom reads no spacing without a thickness
        measures = item(PixelSpacing=_decimals(geometry.pixel_spacing))
        measures.SliceThickness = measures.SpacingBetweenSlices = format_number_as_ds(geometry.thickness)
        groups.PixelMeasuresSequence = [measures]
    return groups


def _per_frame_groups(geometry: Geometry, frames: Sequence[tuple[int, int]]) -> Iterator[bytes]:
    """Each frame's item. The parts that many frames share are encoded once, and stand in the order of their tags."""
    indices, places = {index for _, index in frames}, {place for place, _ in frames}
    sources = {index: _encoded(DerivationImageSequence=[_derivation(geometry.slices[index])]) for index in indices}
    positions = {
        index: _encoded(PlanePositionSequence=[item(ImagePositionPatient=_decimals(geometry.positions[index]))])
        for index in (indices if geometry.frame_of_reference else ())
    }
    segments = {one: _encoded(SegmentIdentificationSequence=[item(ReferencedSegmentNumber=one)]) for one in places}
    dimensions = 2 if geometry.frame_of_reference or len(geometry.slices) > 1 else 1
    contents = {index: _frame_content(geometry, index, dimensions) for index in indices}
    ranks = {
        index: rank if geometry.frame_of_reference else index + 1  # which must equal its In-Stack Position Number
        for rank, index in enumerate(sorted(indices), 1)
    }
    for place, index in frames:
        values = pack(f"<{dimensions}I", *(place, ranks[index])[:dimensions])
        groups = sources[index] + contents[index] + values + positions.get(index, b"") + segments[place]
        yield pack("<HHI", ItemTag.group, ItemTag.element, len(groups)) + groups


def _frame_content(geometry: Geometry, index: int, dimensions: int) -> bytes:
    """Up to its Dimension Index Values, which come last."""
    content = item(DimensionIndexValues=[0] * dimensions)
    if dimensions > 1 and not geometry.frame_of_reference:
        fill(content, StackID="1", InStackPositionNumber=index + 1)
    return _encoded(FrameContentSequence=[content])[: -calcsize(f"<{dimensions}I")]


def _derivation(one: Slice) -> Dataset:
    source = reference(source_instance(one.header))
    fill(source, SpatialLocationsPreserved="YES", PurposeOfReferenceCodeSequence=coded(codes.SOURCE_IMAGE))
    if frame_count(one.header) > 1:
        source.ReferencedFrameNumber = one.frame + 1
    return item(SourceImageSequence=[source], DerivationCodeSequence=coded(codes.SEGMENTATION))


def _pixel_data(segments: Sequence[Segment], frames: Sequence[tuple[int, int]], pixels: int) -> BytesIO:
    """A frame starts at the bit where the last one ended (PS3.5, 8.1.1), so every eighth starts on a whole byte."""
    data, empty = BytesIO(), np.zeros(-(-pixels // 8), np.uint8)
    planes = [segments[place - 1].planes.get(index, empty) for place, index in frames]
    for start in range(0, len(planes), 8):
        some = np.stack(planes[start : start + 8])
        if pixels % 8:
            some = np.packbits(np.unpackbits(some, axis=1, count=pixels, bitorder="little"), bitorder="little")
        data.write(some.data)
    data.write(bytes(data.tell() % 2))
    data.seek(0)
    return data


def _decimals(numbers: Sequence[float]) -> list[str]:
    return [format_number_as_ds(float(number)) for number in numbers]


def _encoded(**values: list[Dataset]) -> bytes:
    buffer = DicomBytesIO()
    buffer.is_little_endian, buffer.is_implicit_VR = True, False
    write_dataset(buffer, item(**values))
    return buffer.getvalue()
