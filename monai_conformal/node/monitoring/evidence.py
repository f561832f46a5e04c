"""Turn a scored study into stored cases, and stored cases into the form that calibration takes."""

import json
from collections.abc import Sequence
from dataclasses import replace
from math import isfinite, nan
from typing import cast

import numpy as np
import torch
from pydicom import Dataset
from torch import Tensor

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.cases import ScoredCases
from monai_conformal.calibration.decision import Decision
from monai_conformal.calibration.scope import SCOPE_COLUMNS
from monai_conformal.dicom.header import text_of
from monai_conformal.dicom.history import first_study_cell, is_first_study, without_first_study
from monai_conformal.node.monitoring.cases import DOUBLES, NOBODY, StoredCase, StoredDraft
from monai_conformal.node.monitoring.history import person_of
from monai_conformal.node.monitoring.rates import StoredDecision
from monai_conformal.node.monitoring.state import Monitor
from monai_conformal.pipeline.drafts import WRITTEN_PARTS, Drafted, StudyDrafter, TopClass
from monai_conformal.pipeline.study import Evidence
from monai_conformal.reports.report import Report
from monai_conformal.tables.groups import FIRST_STUDY, Group, assign_groups, group_name
from monai_conformal.tasks.truth import Truth

_IDENTIFIERS = ("id", "study_uid", "patient_id")


def packed(logits: Tensor) -> bytes:
    return logits.double().numpy().astype(DOUBLES).tobytes()


def fits(calibration: Calibration, case: StoredCase) -> bool:
    """Whether a case has what this calibration needs. It may have been scored under another policy."""
    has_outlier_score = case.outlier_score is not None or not calibration.policy.outlier_rate
    return has_outlier_score and case.attributes.keys() >= set(without_first_study(calibration.policy.attributes))


def scored_cases(calibration: Calibration, monitor: Monitor, rows: Sequence[StoredCase]) -> ScoredCases:
    numbers = np.frombuffer(b"".join(row.logits for row in rows if row.logits), DOUBLES)
    task = calibration.task
    logits = torch.tensor(numbers.reshape(len(rows), task.width if task.structures else len(monitor.classes)))
    outliers = [nan if row.outlier_score is None else row.outlier_score for row in rows]
    wanted = ("age", *SCOPE_COLUMNS, *without_first_study(calibration.policy.attributes))
    attributes = {name: [row.attributes.get(name) for row in rows] for name in wanted}
    return ScoredCases(
        task.row_evidence(logits, monitor.classes),
        lambda row: f"study {rows[row].study}",
        attributes | {FIRST_STUDY: [first_study_cell(row.first_study) for row in rows]},
        ids=[row.uid for row in rows],
        patient_ids=["" if row.person == NOBODY else row.patient for row in rows],
        model=monitor.fingerprint,
        outlier_scores=torch.tensor(outliers, dtype=torch.float64),
    )


def true_labels(calibration: Calibration, rows: Sequence[StoredCase]) -> Truth:
    task, answers = calibration.task, [row.answers or {} for row in rows]
    labels = [None if row.label is None else "|".join(row.label) for row in rows]
    columns = {name: [own.get(name) for own in answers] for name in task.policy_findings}
    answered = {name: column for name, column in columns.items() if set(column) != {None}}
    return task.truth(labels, lambda row: f"study {rows[row].study}", answered)


def groups_of(calibration: Calibration, scored: ScoredCases) -> list[Group]:
    """Each case's group under this calibration, which need not be the one that decided it."""
    index, groups = assign_groups(calibration.policy.groups, scored.attributes, len(scored), scored.where)
    return [groups[number] for number in index.tolist()]


def is_suspended(decision: Decision) -> bool:
    return any(note.code == "suspended" for note in decision.notes)


def tallied(decision: Decision) -> StoredDecision:
    """What the ledger keeps of a decision. The probabilities follow from the logits."""
    kept = {key: value for key, value in decision.record().items() if key not in ("id", "notes")}
    return cast(StoredDecision, {**kept, "suspended": is_suspended(decision), "group": decision.group})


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
