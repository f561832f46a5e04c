"""The node's models, loaded once. They score by the same path as the `report` command."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from monai_conformal.calibration.fitted import Calibration
from monai_conformal.dicom.values import text_of
from monai_conformal.node.config import ModelEntry
from monai_conformal.node.reporting import NewReport, Scored, Scorer
from monai_conformal.pipeline.model import Model
from monai_conformal.pipeline.studies import open_model, report_study
from monai_conformal.reports.content import Report
from monai_conformal.reports.writing import write_report

_IDENTITY = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "SeriesInstanceUID")


def open_scorers(entries: Iterable[ModelEntry]) -> dict[str, Scorer]:
    """By the name that the ledger knows them by: the bundle's, numbered from the second that has it."""
    scorers: dict[str, Scorer] = {}
    seen: Counter[str] = Counter()
    for entry in entries:
        model, calibration = open_model(entry.bundle, entry.calibration)
        model.selection = entry.select or model.selection
        seen[model.name] += 1
        name = model.name if seen[model.name] == 1 else f"{model.name} #{seen[model.name]}"
        scorers[name] = partial(_score, model, calibration)
    return scorers


def _score(model: Model, calibration: Calibration, files: list[Path], replaces: dict[str, Any] | None) -> Scored:
    outcome = report_study(model, calibration, files, replaces)
    skips = (f"{count} skipped: {reason}" for reason, count in outcome.skipped.most_common())
    reason = "; ".join([*map(str, outcome.unreadable), *skips])
    # A report on no readable image is worth sending only to take back an earlier one.
    if not (report := outcome.report) or not (outcome.scored or replaces):
        return Scored(None, reason, failed=bool(outcome.unreadable))
    new = NewReport(model.fingerprint, calibration.id, _digest(report), report.record(), partial(write_report, report))
    return Scored(new, reason)


def _digest(report: Report) -> str:
    """Leaves out UIDs, times and probabilities, so that an image sent again gives no new report unless it matters."""
    images = [[image.decision.record(), *(text_of(image.header, key) for key in _IDENTITY)] for image in report.images]
    said = [report.model.fingerprint, report.calibration.id, images]
    return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()
