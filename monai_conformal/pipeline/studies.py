"""From a study's files to its report: the one path for the `report` command and the node."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydicom import Dataset

from monai_conformal.calibration.arrays import predict
from monai_conformal.calibration.fitted import Calibration, as_calibration
from monai_conformal.dicom.attributes import is_header_attribute, read_attributes
from monai_conformal.dicom.header import peek_header
from monai_conformal.dicom.selection import NOT_AN_IMAGE, OUR_OWN
from monai_conformal.dicom.values import text_of
from monai_conformal.errors import InputError, listed
from monai_conformal.pipeline.cases import COPY, NOT_DICOM, Tally, find_cases
from monai_conformal.pipeline.model import Model
from monai_conformal.reports.content import ModelInfo, Report, ReportedImage, build_report

_NEEDED_TO_CITE = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "Rows")


@dataclass
class StudyOutcome(Tally):
    """`report` is None if no image was for the model, or the images are not all one patient's."""

    report: Report | None = None


def open_model(
    bundle: str | Path, calibration: Calibration | str | Path | None = None, device: str | None = None
) -> tuple[Model, Calibration]:
    """A model and a calibration that belong together; by default the bundle's own."""
    model = Model(bundle, device)
    source = model.calibration_file if calibration is None else calibration
    if source is None:
        raise InputError(f"The bundle {bundle} has no calibration. Make one with infer and calibrate, and name it.")
    fitted = as_calibration(source)
    fitted.check_model(model.fingerprint)
    if set(fitted.classes) != set(model.classes):
        raise InputError(
            f"The calibration is for the classes {listed(fitted.classes)}, but {bundle} gives "
            f"{listed(model.classes)}. Calibrate on this model's scores."
        )
    if foreign := [name for name in fitted.policy.attributes if not is_header_attribute(name)]:
        raise InputError(
            f"The calibration groups by {listed(map(repr, foreign))}, which no DICOM header holds. Calibrate by sex, "
            "age, ethnicity, view, or a DICOM keyword or tag; or use predict on a table with that column."
        )
    return model, fitted


def report_study(
    model: Model, calibration: Calibration, files: Iterable[Path], replaces: dict[str, Any] | None = None
) -> StudyOutcome:
    """Score the files of one study. An image that can't be scored leaves every finding of the study undetermined."""
    outcome = StudyOutcome()
    cases, unusable = find_cases(sorted(map(Path, files)), model.selection, (), outcome)
    headers = {case.files[0]: peek_header(case.files[0]) for case in cases}
    logits = {}
    for file, result in zip(headers, model.score(list(headers)), strict=True):
        if isinstance(result, InputError):
            outcome.fail(result)
        else:
            logits[file] = result
    readable = set(logits)
    outcome.scored = len(readable)
    if not _add_citable(unusable, headers):
        logits = {}  # the report can't list that file as undecided, so it decides none of the others
    if not headers:
        return outcome
    attributes = [read_attributes(header, calibration.policy.attributes) for header in headers.values()]
    decisions = predict(
        calibration,
        logits=torch.stack([logits.get(file, torch.full((len(model.classes),), torch.nan)) for file in headers]),
        classes=model.classes,
        attributes=attributes,
        ids=[told["id"] for told in attributes],
        model=model.fingerprint,
    )
    images = [
        ReportedImage(header, file, decision if file in logits else decision.with_note(_note(file, readable)))
        for (file, header), decision in zip(headers.items(), decisions, strict=True)
    ]
    info = ModelInfo(model.name, model.version, model.fingerprint, model.notice)
    try:
        outcome.report = build_report(calibration, info, images, replaces, _not_assessed(outcome))
    except InputError as error:  # two patients under one study UID
        outcome.fail(error)
        outcome.scored = 0
    return outcome


def _not_assessed(tally: Tally) -> list[str]:
    """Without this, "ruled out" would read as a result for every image of the study."""
    return [
        f"Not assessed: {count} other image{'s' * (count > 1)} of this study ({reason})."
        for reason, count in sorted(tally.skipped.items())
        if reason not in (NOT_DICOM, COPY, NOT_AN_IMAGE, OUR_OWN)
    ]


def _add_citable(unusable: list[Path], headers: dict[Path, Dataset]) -> bool:
    """Add the header of each unusable file that a report can cite. Whether that was all of them."""
    for file in unusable:
        header = peek_header(file)
        cited = {text_of(other, "SOPInstanceUID") for other in headers.values()}
        if all(text_of(header, key) for key in _NEEDED_TO_CITE) and text_of(header, "SOPInstanceUID") not in cited:
            headers[file] = header
    return all(file in headers for file in unusable)


def _note(file: Path, readable: set[Path]) -> str:
    if file in readable:
        return "Another file of this study is damaged or conflicts with an image, so this image is not decided."
    return "The file of this image could not be read."
