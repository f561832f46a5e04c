"""A report as a DICOM structured report: TID 1500 in a Comprehensive 3D SR.

The items are our own: highdicom's constructors copy unchecked values from the source image.
"""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal

from pydicom import Dataset, config, uid
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

from monai_conformal.dicom.selection import NOUNS
from monai_conformal.reports import values as valid
from monai_conformal.reports.formats import codes
from monai_conformal.reports.formats.instance import concept, new_instance, private_schemes, tracking_uid
from monai_conformal.reports.formats.items import Item, Value, encoded_item, set_sequence
from monai_conformal.reports.header import referenced_requests
from monai_conformal.reports.report import Report, ReportedDraft, ReportedImage, Verification
from monai_conformal.reports.values import (
    Instance,
    code_values,
    coded,
    fill,
    item,
    reference_values,
    source_instance,
)
from monai_conformal.tasks.records import Measured

_MODIFIER, _CONTEXT = "HAS CONCEPT MOD", "HAS OBS CONTEXT"


def structured_report(report: Report) -> Dataset:
    """The SR, ready to save or send."""
    dataset = new_instance(report, "sr", "SR")
    sources = [source_instance(header) for header in report.headers]
    library = [_image(source) for source in sources if _has_valid_uids(source)]
    content = [
        _code(codes.LANGUAGE, codes.ENGLISH, _MODIFIER),
        _code(codes.OBSERVER_TYPE, codes.DEVICE, _CONTEXT),
        _item("UIDREF", codes.DEVICE_UID, _CONTEXT, UID=valid.derived_uid(report.model.fingerprint)),
        _text(codes.DEVICE_NAME, report.model.name, _CONTEXT),
        _code(codes.PROCEDURE, codes.IMAGING_PROCEDURE, _MODIFIER),
        *([_container(codes.IMAGE_LIBRARY, [_container(codes.IMAGE_LIBRARY_GROUP, library)])] if library else []),
        _container(codes.MEASUREMENTS, _measurements(report)),
        _container(codes.EVALUATIONS, _evaluations(report)),
    ]
    evidence = [*sources, *(image.seg for image in report.images if image.seg)]
    fill(
        dataset,
        CodingSchemeIdentificationSequence=private_schemes(),
        ReferencedPerformedProcedureStepSequence=[],
        PerformedProcedureCodeSequence=[],
        CompletionFlag="COMPLETE",
        VerificationFlag="UNVERIFIED",
        PreliminaryFlag="PRELIMINARY",
        ValueType="CONTAINER",
        ConceptNameCodeSequence=coded(codes.TITLE),
        ContinuityOfContent="SEPARATE",
    )
    set_sequence(dataset, "CurrentRequestedProcedureEvidenceSequence", _references(dataset.StudyInstanceUID, evidence))
    set_sequence(dataset, "ContentTemplateSequence", _template("1500"))
    set_sequence(dataset, "ContentSequence", content)
    if requests := referenced_requests(report.images[0].header):
        dataset.ReferencedRequestSequence = requests
    if report.verification:  # never FINAL, which would prevail over a later report on a changed study
        dataset.VerificationFlag = "VERIFIED"
        dataset.VerifyingObserverSequence = [
            item(
                VerifyingObserverName=report.verification.name,
                VerifyingObserverIdentificationCodeSequence=[],
                VerifyingOrganization=report.verification.organization,
                VerificationDateTime=f"{report.created:%Y%m%d%H%M%S%z}",
            )
        ]
    if report.replaces:
        replaced = _references(dataset.StudyInstanceUID, [report.replaces.instances["sr"]])
        set_sequence(dataset, "PredecessorDocumentsSequence", replaced)
    return dataset


def _measurements(report: Report) -> Iterator[Item]:
    """A group for each quantity, structure and finding, and one for each case with its patient group."""
    model, calibration = report.model, report.calibration.id
    yield _text(codes.ALGORITHM_NAME, model.name, _MODIFIER)
    yield _text(codes.ALGORITHM_VERSION, model.version, _MODIFIER)
    yield _text(codes.ALGORITHM_PARAMETERS, f"fingerprint {model.fingerprint}, calibration {calibration}", _MODIFIER)
    for measured in () if report.decision.structures else report.observations.measurements:
        yield _group(report, measured.name, _numbers(measured, concept(measured)), "quantity")
    for image in report.images:
        yield from _structures(report, image, image.seg) if image.seg else ()
    for one in report.observations.findings:
        presence = _code(codes.PRESENCE, codes.STATES[one.state or "undetermined"])
        # Viewers show the code as "Absent" or "Present", far from the text.
        warning = [_text(codes.COMMENT, line) for line in report.wording.caveats.get(one.state or "", ())[:1]]
        yield _group(report, one.name, [_code(codes.FINDING, concept(one)), presence, *warning])
    for number, image in enumerate(report.images, 1):
        attributes = [
            _with(_text(codes.GROUP_ATTRIBUTE, attribute), _text(codes.GROUP_VALUE, value, _MODIFIER))
            for attribute, value in image.decision.group.items()
        ]
        sources = [_source(source_instance(header)) for header in image.headers]
        yield _group(report, f"{NOUNS[image.kind][0].capitalize()} {number}", [*sources, *attributes])


def _structures(report: Report, image: ReportedImage, seg: Instance) -> Iterator[Item]:
    """A group for each of a case's structures, which cites its own mask (TID 1411).

    Also for an image: TID 1410 would cite a frame and a segment in one item, which dciodvfy takes for an error.
    """
    sizes = {one.name: one for one in report.calibration.task.observations(image.decision).measurements}
    source, is_volume = source_instance(image.header), image.kind == "volume"
    for number, one in enumerate(report.structures, 1):
        segment = _reference(seg) | encoded_item(ReferencedSegmentNumber=number)
        content = [
            _code(codes.FINDING, concept(one)),
            _item("IMAGE", codes.SEGMENT, ReferencedSOPSequence=[segment]),
            *_segmented(source, is_volume),
            *(_numbers(sizes[one.name], codes.VOLUME if is_volume else codes.AREA) if one.name in sizes else ()),
            _code(codes.ACCEPTED, codes.ANSWERS[image.decision.structures[one.name]["accepted"]]),
        ]
        yield _group(report, one.name, content, "structure", image.decision.id, template="1411")


def _segmented(source: Instance, is_volume: bool) -> list[Item]:
    """Nothing for an invalid UID, for which DCMTK would refuse the whole document."""
    if is_volume:
        is_valid = uid.UID(source.series_uid, config.IGNORE).is_valid
        return [_item("UIDREF", codes.SEGMENTED_SERIES, UID=source.series_uid)] if is_valid else []
    return [_image(source, codes.SEGMENTED_IMAGE)] if _has_valid_uids(source) else []


def _numbers(measured: Measured, name: Code) -> Iterator[Item]:
    """The bounds stand beside the estimate, not beneath it, so that whatever lists measurements shows all three."""
    annotation = re.fullmatch(r"\{([^{}]+)\}", measured.unit)  # its meaning is the text inside (PS3.16, 7.2.2)
    unit = Code(measured.unit, "UCUM", annotation[1] if annotation else measured.unit_words or "no units")
    yield _number(name, measured.estimate, unit)
    yield _number(codes.LOWER_BOUND, measured.low, unit)
    yield _number(codes.UPPER_BOUND, measured.high, unit)


def _evaluations(report: Report) -> Iterator[Item]:
    """The text for readers, then the set and the confidence as codes."""
    wording = report.wording
    status = "" if report.verification else report.status  # a verified one opens with it
    yield from _verified(report.verification) if report.verification else ()
    yield from (_text(codes.IMPRESSION, line) for line in wording.summary)
    yield from _draft(report.draft) if report.draft else ()
    yield from (_text(codes.COMMENT, note) for note in (wording.replacement, *wording.notes) if note)
    yield from (_text(codes.PROMISE, line) for line in (*map(str, wording.promises), wording.condition) if line)
    yield from (_text(codes.NOTICE, line) for line in (status, wording.notice, wording.provenance) if line)
    for one in report.observations.possible:
        member = _code(codes.SET_MEMBER, code := concept(one))
        yield member if code.value == one.name else _with(member, _text(codes.NAME, one.name, _MODIFIER))
    if wording.has_confidence:
        yield _code(codes.CONFIDENCE, codes.CONFIDENCES[report.decision.confidence])


def _verified(verification: Verification) -> Iterator[Item]:
    yield _text(codes.NOTICE, verification.status)
    yield _item("TEXT", codes.VERIFIED_TEXT, TextValue="\r\n".join(valid.text_lines(verification.text)))
    yield _text(codes.NOTICE, verification.origin)


def _draft(draft: ReportedDraft) -> Iterator[Item]:
    yield _text(codes.DRAFT_STATUS, draft.status)
    if draft.text is not None:
        yield _item("TEXT", codes.DRAFT, TextValue="\r\n".join(valid.text_lines(draft.text)))
        yield _text(codes.DRAFT_PROMISE, draft.promise)
    yield _text(codes.NOTICE, draft.provenance)


def _group(report: Report, name: str, content: Iterable[Item], *kind: str, template: str = "1501") -> Item:
    tracking = [
        _text(codes.TRACKING_ID, name, _CONTEXT),
        _item("UIDREF", codes.TRACKING_UID, _CONTEXT, UID=tracking_uid(report, name, *kind)),
    ]
    group = _container(codes.MEASUREMENT_GROUP, [*tracking, *content])
    return group | encoded_item(ContentTemplateSequence=_template(template))


def _references(study_uid: str, instances: Iterable[Instance]) -> list[Item]:
    by_series: dict[str, list[Item]] = {}
    for instance in dict.fromkeys(instances):
        by_series.setdefault(instance.series_uid, []).append(_reference(instance))
    series = [encoded_item(SeriesInstanceUID=key, ReferencedSOPSequence=members) for key, members in by_series.items()]
    return [encoded_item(StudyInstanceUID=study_uid, ReferencedSeriesSequence=series)]


def _reference(instance: Instance) -> Item:
    return encoded_item(**reference_values(instance))


def _coded(code: Code) -> list[Item]:
    return [encoded_item(**code_values(code))]


def _template(number: str) -> list[Item]:
    return [encoded_item(MappingResource="DCMR", TemplateIdentifier=number)]


def _item(value_type: str, name: Code | None, relationship: str = "CONTAINS", **values: Value) -> Item:
    named = {"ConceptNameCodeSequence": _coded(name)} if name is not None else {}
    return encoded_item(RelationshipType=relationship, ValueType=value_type, **named, **values)


def _with(parent: Item, child: Item) -> Item:
    return parent | encoded_item(ContentSequence=[child])


def _container(name: Code, content: Iterable[Item]) -> Item:
    return _item("CONTAINER", name, ContinuityOfContent="SEPARATE", ContentSequence=list(content))


def _code(name: Code, value: Code, relationship: str = "CONTAINS") -> Item:
    return _item("CODE", name, relationship, ConceptCodeSequence=_coded(value))


def _text(name: Code, value: str, relationship: str = "CONTAINS") -> Item:
    return _item("TEXT", name, relationship, TextValue=valid.printable(value) or "unknown")


def _number(name: Code, value: Decimal, unit: Code) -> Item:
    text = f"{value:f}" if len(f"{value:f}") <= valid.SHORT else format_number_as_ds(value)
    number = encoded_item(NumericValue=text, FloatingPointValue=float(value), MeasurementUnitsCodeSequence=_coded(unit))
    return _item("NUM", name, MeasuredValueSequence=[number])


def _has_valid_uids(source: Instance) -> bool:
    return all(uid.UID(one, config.IGNORE).is_valid for one in (source.sop_class_uid, source.sop_instance_uid))


def _source(source: Instance) -> Item:
    """A reference to an image. An invalid UID is given as text, or DCMTK would refuse the whole document."""
    return _image(source, codes.SOURCE) if _has_valid_uids(source) else _text(codes.SOURCE_UID, source.sop_instance_uid)


def _image(source: Instance, name: Code | None = None) -> Item:
    """An IMAGE item, or a COMPOSITE one: DCMTK refuses an IMAGE item whose class it doesn't know as an image."""
    is_image = "Image Storage" in uid.UID(source.sop_class_uid).name
    return _item("IMAGE" if is_image else "COMPOSITE", name, ReferencedSOPSequence=[_reference(source)])
