"""What the ledger keeps of a scored study, for monitoring and recalibration."""

import json
from collections.abc import Sequence
from dataclasses import replace
from math import isfinite
from typing import cast

from pydicom import Dataset

from monai_conformal.calibration.decision import Decision
from monai_conformal.dicom.header import text_of
from monai_conformal.dicom.history import is_first_study
from monai_conformal.node.monitoring.cases import StoredCase, StoredDraft
from monai_conformal.node.monitoring.evidence import packed, tallied
from monai_conformal.node.monitoring.history import person_of
from monai_conformal.pipeline.drafts import WRITTEN_PARTS, Drafted, StudyDrafter
from monai_conformal.pipeline.study import Evidence
from monai_conformal.pipeline.top_class import TopClass
from monai_conformal.reports.report import Report
from monai_conformal.tables.groups import group_name

_IDENTIFIERS = ("id", "study_uid", "patient_id")


def new_cases(
    report: Report, evidence: Sequence[Evidence], classes: Sequence[str], draft: StoredDraft | None
) -> tuple[StoredCase, ...]:
    """`classes` name the model's outputs, whose order need not be the task's."""
    task = report.calibration.task

    def is_kept(name: str) -> bool:
        """A case is scored anew when these change, so `first_study` is among them only if it chose the thresholds."""
        return bool(report.calibration.policy.first_study) if is_first_study(name) else name not in _IDENTIFIERS

    def new(case: Evidence, header: Dataset, decision: Decision) -> StoredCase:
        patient, outlier_score = case.attributes["patient_id"], case.outlier_score
        is_unscored = task.unscored(task.row_evidence(case.logits[None], classes)).item()
        return StoredCase(
            uid=decision.id,
            series=text_of(header, "SeriesInstanceUID"),
            patient=patient,
            person=person_of(header),
            logits=None if is_unscored else packed(case.logits),
            outlier_score=outlier_score if outlier_score is not None and isfinite(outlier_score) else None,
            attributes={name: value for name, value in case.attributes.items() if is_kept(name)},
            group=group_name(decision.group).replace("\0", ""),
            calibration=report.calibration.id,
            decision=tallied(decision),
            draft=draft,
        )

    pairs = zip(evidence, report.images, strict=True)
    return tuple(new(case, image.header, image.decision) for case, image in pairs)


def lasting_draft(drafter: StudyDrafter, report: Report, drafted: Drafted) -> StoredDraft | None:
    """The parts that no calibration changes, for a later gate. None if none could make the draft eligible."""
    if len(report.images) > 1:
        return None
    if isinstance(drafter.writer, TopClass):  # written again from the logits
        return {"text": "", "drafter": drafted.draft.drafter, "attributes": drafted.draft.attributes}
    if report.decision.confidence == "non_diagnostic":  # perhaps not under the next calibration
        drafted = drafter(replace(report, decision=replace(report.decision, confidence="uncertain")))
    parts = (*WRITTEN_PARTS, "drafter", "attributes")
    try:
        text = json.dumps({key: getattr(drafted.draft, key) for key in parts}, allow_nan=False, default=float)
    except ValueError:
        return None
    return None if drafted.obstacle else cast(StoredDraft, json.loads(text))
