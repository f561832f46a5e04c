"""Reports made from a stored one, without the model: a reissue and a withdrawal.

A drift alarm does not change reports that were written before it.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from pydicom import Dataset

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.decision import Decision, DecisionRecord
from monai_conformal.dicom.attributes import read_attribute
from monai_conformal.dicom.header import read_header, text_of
from monai_conformal.errors import InputError
from monai_conformal.notes import Note
from monai_conformal.reports.formats.sr_reader import cited_cases, cited_instances
from monai_conformal.reports.header import cited_header
from monai_conformal.reports.report import (
    CaseRecord,
    ModelInfo,
    Report,
    ReportedImage,
    ReportRecord,
    Source,
)
from monai_conformal.reports.study import build_report
from monai_conformal.reports.text import CONFIDENCE_WORDS, GroupPromise, ReportText, note_records, stored_notes
from monai_conformal.reports.values import Instance
from monai_conformal.tasks.records import Confidence, Measurement, Result

SourceFinder = Callable[[Instance], Source]


def stored_images(record: ReportRecord, sr: Dataset, find: Callable[[str], Path]) -> list[ReportedImage]:
    """A report's cases with their decisions. `find` gives an image's file by its SOP Instance UID.

    The SR stands in for the header of an image that is gone, and for the `cases` that format version 1 lacks.
    """

    def source_of(instance: Instance) -> Source:
        file = find(instance.sop_instance_uid)
        try:
            header = read_header(file)
        except InputError:  # deleted or damaged
            header = cited_header(sr, record["study_uid"], instance)
        return Source(header, file, f"{text_of(header, 'ImageLaterality')} {read_attribute(header, 'view')}".strip())

    cases = record.get("cases") or [
        CaseRecord(kind=kind, basis="none", notes=note_records(said["notes"]), instances=list(map(asdict, instances)))
        for said, (kind, instances) in zip(record["decisions"], cited_cases(sr), strict=True)
    ]
    return list(images_of(record, cases, source_of))


def images_of(record: ReportRecord, cases: list[CaseRecord], source_of: SourceFinder) -> Iterator[ReportedImage]:
    for said, case in zip(record["decisions"], cases, strict=True):
        result = replace(stored_result(said), probabilities=record["probabilities"][said["id"]])
        notes = stored_notes(case["notes"])
        decision = Decision(**vars(result), id=said["id"], group=said["group"], notes=notes, basis=case["basis"])
        sources = [source_of(Instance(**uids)) for uids in case["instances"]]
        yield ReportedImage.of(sources, decision, case["kind"], Instance(**case["seg"]) if "seg" in case else None)


def stored_result(record: ReportRecord | DecisionRecord) -> Result:
    """The result in a report's or a decision's record, without probabilities or masks."""
    bounds = record.get("interval")
    measurement = None
    if "estimate" in record:
        measurement = Measurement(record["estimate"], (bounds[0], bounds[1]) if bounds else None)
    said = (tuple(record["set"]), record["findings"], record["confidence"])
    return Result(*said, None, measurement=measurement, structures=record.get("structures", {}))


def _undetermined(calibration: Calibration, confidence: Confidence) -> Result:
    """What the task says of a case that it could not score."""
    task = calibration.task
    batch = task.decide(torch.full((1, task.width), torch.nan), [""], [None], torch.zeros(1, dtype=torch.long))
    return replace(task.unscored_result(task.results(batch, [0])[0]), confidence=confidence)


def reissued(
    calibration: Calibration, record: ReportRecord, images: list[ReportedImage], keep_findings: bool
) -> Report:
    """A report without a draft that replaces `record`. It repeats the findings and promises, or withdraws them.

    It has no SEG of its own. With the findings it keeps citing the earlier ones, which then still hold.
    """
    decision = stored_result(record)
    if not keep_findings:
        decision = _undetermined(calibration, "uncertain")
        undo = partial(replace, **vars(decision), basis="none", notes=())
        images = [
            replace(one, decision=undo(one.decision, probabilities=one.decision.probabilities), seg=None)
            for one in images
        ]
    report = build_report(calibration, ModelInfo(**record["model"]), images, record)
    new = replace(report.wording, confidence=CONFIDENCE_WORDS[decision.confidence])
    if not keep_findings:
        notes, lines = (Note("findings_withdrawn"),), (Note("not_narrowed"),) if new.set_heading else ()
        wording = replace(new, notes=notes, promises=(), condition="", set_lines=lines)
    elif "wording" in record:
        old = ReportText.stored(record["wording"], decision.confidence, new.notice)
        wording = replace(old, provenance=new.provenance, replacement=new.replacement)
    else:  # format version 1 has each promise only as one string, which starts with its heading
        said = record["text"]
        promises = tuple(GroupPromise(a, (b,)) for a, _, b in (one.partition(". ") for one in said["promises"]))
        wording = replace(new, notes=tuple(said["notes"]), promises=promises, condition=said["condition"], caveats={})
    return replace(report, study_uid=record["study_uid"], decision=decision, wording=wording)


def withdrawal(calibration: Calibration, model: ModelInfo, record: ReportRecord, sr: Path, why: str) -> Report:
    """A report that decides nothing. It takes the patient and images from the earlier SR, to be filed beside it."""
    groups = {decision["id"]: decision["group"] for decision in record["decisions"]}
    result, notes = _undetermined(calibration, "non_diagnostic"), (Note("withdrawn", cause=why),)
    images = []
    for header in _cited(read_header(sr), record["study_uid"], set(groups)):
        group = groups.get(header.SOPInstanceUID) or groups.get(header.SeriesInstanceUID, {})
        decision = Decision(**vars(result), id=str(header.SOPInstanceUID), group=group, notes=notes, basis="none")
        images.append(ReportedImage(header, sr.with_name("no image"), decision))
    return build_report(calibration, model, images, record)


def _cited(sr: Dataset, study_uid: str, decided: set[str]) -> Iterator[Dataset]:
    """A header for each image that had a decision. A volume's first slice stands for it."""
    for _, series in groupby(cited_instances(sr), lambda one: one.series_uid):
        members = list(series)
        for member in [one for one in members if one.sop_instance_uid in decided] or members[:1]:
            yield cited_header(sr, study_uid, member)
