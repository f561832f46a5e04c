"""A stored case's scores and decision, to and from the form that calibration takes."""

from collections.abc import Sequence
from math import nan
from typing import cast

import numpy as np
import torch
from torch import Tensor

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.cases import ScoredCases
from monai_conformal.calibration.decision import Decision
from monai_conformal.calibration.scope import SCOPE_COLUMNS
from monai_conformal.dicom.history import first_study_cell, without_first_study
from monai_conformal.node.monitoring.cases import DOUBLES, NOBODY, StoredCase
from monai_conformal.node.monitoring.rates import StoredDecision
from monai_conformal.node.monitoring.state import Monitor
from monai_conformal.tables.groups import FIRST_STUDY, Group, assign_groups
from monai_conformal.tasks.truth import Truth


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
