"""The result of a structured report, read back from its coded content."""

from collections.abc import Mapping
from typing import TypedDict, TypeVar

from pydicom import Dataset, uid
from pydicom.sr.coding import Code

from monai_conformal.dicom.selection import NOUNS, Kind
from monai_conformal.errors import InputError
from monai_conformal.reports.formats import codes
from monai_conformal.reports.values import Instance

_EVIDENCE = "CurrentRequestedProcedureEvidenceSequence"
_Name = TypeVar("_Name")


class SrDraft(TypedDict):
    released: bool
    text: str | None
    status: str
    promise: str | None


class SrStructure(TypedDict):
    """`seg` is the SOP Instance UID of the SEG, in which the own mask has the number `segment`."""

    size: float | None
    interval: list[float] | None
    unit: str | None
    accepted: bool
    seg: str
    segment: int


class SrContent(TypedDict):
    """What `read_sr` returns."""

    study_uid: str
    set: list[str]
    estimate: float | None
    interval: list[float] | None
    unit: str | None
    structures: dict[str, SrStructure]
    structures_by_seg: dict[str, dict[str, SrStructure]]
    findings: dict[str, str]
    confidence: str
    group: dict[str, str] | None
    groups: list[dict[str, str]]
    images: list[str]
    summary: list[str]
    draft: SrDraft | None
    verification: dict[str, str] | None
    replaces: str | None


def read_sr(dataset: Dataset) -> SrContent:
    """Read the result from a DICOM structured report (SR) that monai-conformal wrote.

    The result is a dictionary with these keys:

    - `study_uid`, `set`, `findings` and `confidence` are as in the JSON report, but hold only what was calibrated. A
      finding that had no labels is left out, and `set` is empty if the calibration had no `label`.
    - `estimate`, `interval` and `unit` are a regression's result, rounded as in the text and with a UCUM unit. All
      three are None if there is no interval.
    - `structures_by_seg` holds a segmentation's structures, by the SOP Instance UID of each case's SEG and then by
      name. A structure has `size`, `interval` and `unit`. `accepted` says whether its mask is accepted without
      correction, and `seg` and `segment` say where the mask is stored.
    - `structures` holds the structures by name if the study has only one case, and is otherwise empty.
    - `images` lists the SOP Instance UIDs of the assessed images, and `groups` the group of each. `group` is the group
      that all share, or None.
    - `summary` is the text for readers, as a list of lines.
    - `draft` has `released`, `text`, `status` and `promise` as in the JSON report, or is None without a drafter.
    - `verification` has the `name`, `organization` and `text` of a verified report, and is otherwise None.
    - `replaces` is the SOP Instance UID of the SR that this one replaces, or None.

    Args:
        dataset: the SR, as `pydicom.dcmread` returns it.

    Returns:
        The dictionary described above.

    Raises:
        InputError: the dataset is not such a report.

    Example:
        `read_sr(dcmread("1.2.3_chest_xray.sr.dcm"))["findings"]` gives, say, `{"pneumothorax": "ruled_out"}`.
        Any other DICOM object is refused:

        >>> from pydicom import dcmread, examples
        >>> read_sr(dcmread(examples.get_path("ct")))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        monai_conformal.errors.InputError: ...CT_small.dcm is not a structured report of monai-conformal. Give ...
    """
    try:
        [evaluations], [measurements] = _children(dataset, codes.EVALUATIONS), _children(dataset, codes.MEASUREMENTS)
        findings, images, groups, cases = {}, [], [], 0
        structures: dict[str, dict[str, SrStructure]] = {}
        for group in _children(measurements, codes.MEASUREMENT_GROUP):
            for presence in _children(group, codes.PRESENCE):
                findings[_texts(group, codes.TRACKING_ID)[0]] = _decoded(presence, codes.STATES)
            if structure := _structure(group):
                structures.setdefault(structure["seg"], {})[_texts(group, codes.TRACKING_ID)[0]] = structure
            cases += bool(sources := _sources(group))
            for source in sources:
                images.append(source)
                attributes = _children(group, codes.GROUP_ATTRIBUTE)
                groups.append({each.TextValue: _texts(each, codes.GROUP_VALUE)[0] for each in attributes})
        quantities = (one for one in _children(measurements, codes.MEASUREMENT_GROUP) if not _structure(one))
        estimate, interval, unit = next(filter(None, map(_measurement, quantities)), (None, None, None))
        earlier = listed_instances(dataset, "PredecessorDocumentsSequence")
        stated = _children(evaluations, codes.CONFIDENCE)  # a drafter without a classifier has none
        return {
            "study_uid": str(dataset.StudyInstanceUID),
            "set": [_class_name(member) for member in _children(evaluations, codes.SET_MEMBER)],
            "estimate": estimate,
            "interval": interval,
            "unit": unit,
            "structures": next(iter(structures.values()), {}) if cases == 1 else {},
            "structures_by_seg": structures,
            "findings": findings,
            "confidence": _decoded(stated[0], codes.CONFIDENCES) if stated else "uncertain",
            "group": groups[0] if groups.count(groups[0]) == len(groups) else None,
            "groups": groups,
            "images": images,
            "summary": _texts(evaluations, codes.IMPRESSION),
            "draft": _draft(evaluations),
            "verification": _verification(dataset, evaluations),
            "replaces": next((str(one.sop_instance_uid) for one in earlier), None),
        }
    except (AttributeError, LookupError, ValueError):
        name = getattr(dataset, "filename", None)
        raise InputError(
            f"{name if isinstance(name, str) else 'The dataset'} is not a structured report of monai-conformal. "
            "Give one as it was written."
        ) from None


def cited_instances(dataset: Dataset) -> list[Instance]:
    """The images that are the report's evidence, without its SEGs."""
    return [one for one in listed_instances(dataset, _EVIDENCE) if one.sop_class_uid != uid.SegmentationStorage]


def listed_instances(dataset: Dataset, sequence: str) -> list[Instance]:
    """The objects in a sequence that lists them by study and series."""
    return [
        Instance(one.ReferencedSOPClassUID, series.SeriesInstanceUID, one.ReferencedSOPInstanceUID)
        for study in dataset.get(sequence, [])
        for series in study.ReferencedSeriesSequence
        for one in series.ReferencedSOPSequence
    ]


def cited_cases(dataset: Dataset) -> list[tuple[Kind, list[Instance]]]:
    """The kind and the images of each case, for a report of format version 1, whose JSON has neither."""
    kinds = {nouns[0]: kind for kind, nouns in NOUNS.items()}
    instances = {one.sop_instance_uid: one for one in listed_instances(dataset, _EVIDENCE)}
    return [
        (
            kinds[_texts(group, codes.TRACKING_ID)[0].split()[0].lower()],
            [instances[source] for source in sources],
        )
        for group in _children(_children(dataset, codes.MEASUREMENTS)[0], codes.MEASUREMENT_GROUP)
        if (sources := _sources(group))
    ]


def _key(sequence: list[Dataset]) -> tuple[str, str]:
    return sequence[0].get("CodeValue") or sequence[0].LongCodeValue, sequence[0].CodingSchemeDesignator


def _sources(group: Dataset) -> list[str]:
    """The SOP Instance UIDs of a case's images, in their order."""
    return [
        str(source.get("TextValue") or source.ReferencedSOPSequence[0].ReferencedSOPInstanceUID)
        for source in _children(group, codes.SOURCE, codes.SOURCE_UID)
    ]


def _children(parent: Dataset, *names: Code) -> list[Dataset]:
    keys = [(name.value, name.scheme_designator) for name in names]
    named = (child for child in parent.get("ContentSequence", []) if child.get("ConceptNameCodeSequence"))
    return [child for child in named if _key(child.ConceptNameCodeSequence) in keys]


def _texts(parent: Dataset, name: Code) -> list[str]:
    return [child.TextValue for child in _children(parent, name)]


def _decoded(content: Dataset, meanings: Mapping[_Name, Code]) -> _Name:
    names = {(code.value, code.scheme_designator): name for name, code in meanings.items()}
    return names[_key(content.ConceptCodeSequence)]


def _class_name(member: Dataset) -> str:
    return next(iter(_texts(member, codes.NAME)), _key(member.ConceptCodeSequence)[0])


def _measurement(group: Dataset) -> tuple[float, list[float], str] | None:
    """The estimate, which is the first number of its group, the interval and the unit."""
    if not (lower := _children(group, codes.LOWER_BOUND)):
        return None
    first, *_ = (child for child in group.ContentSequence if child.ValueType == "NUM")
    values = [one.MeasuredValueSequence[0] for one in (first, lower[0], _children(group, codes.UPPER_BOUND)[0])]
    estimate, *interval = (float(value.NumericValue) for value in values)
    return estimate, interval, _key(values[0].MeasurementUnitsCodeSequence)[0]


def _structure(group: Dataset) -> SrStructure | None:
    if not (masks := _children(group, codes.SEGMENT)):
        return None
    size, interval, unit = _measurement(group) or (None, None, None)
    cited = masks[0].ReferencedSOPSequence[0]
    return {
        "size": size,
        "interval": interval,
        "unit": unit,
        "accepted": _decoded(_children(group, codes.ACCEPTED)[0], codes.ANSWERS),
        "seg": str(cited.ReferencedSOPInstanceUID),
        "segment": int(cited.ReferencedSegmentNumber),
    }


def _draft(evaluations: Dataset) -> SrDraft | None:
    status, text, promise = (
        next(iter(_texts(evaluations, name)), None) for name in (codes.DRAFT_STATUS, codes.DRAFT, codes.DRAFT_PROMISE)
    )
    if status is None:
        return None
    return {"released": bool(text), "text": text and text.replace("\r\n", "\n"), "status": status, "promise": promise}


def _verification(dataset: Dataset, evaluations: Dataset) -> dict[str, str] | None:
    if dataset.VerificationFlag != "VERIFIED":
        return None
    observer = dataset.VerifyingObserverSequence[0]
    return {
        "name": str(observer.VerifyingObserverName),
        "organization": observer.VerifyingOrganization,
        "text": _texts(evaluations, codes.VERIFIED_TEXT)[0].replace("\r\n", "\n"),
    }
