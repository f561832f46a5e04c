"""Who was audited, and how well the model alone tells the sick from the others.

Sensitivity and specificity are at the model's own threshold: a probability of a half, or a regression's cut-off.
"""

import re
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from monai_conformal.audit.rates import Record, number, rate_record, shares
from monai_conformal.audit.splits import Cohort, Partition
from monai_conformal.stats.metrics import auc_interval
from monai_conformal.tables.groups import Columns, Grouping, attribute_key, group_name
from monai_conformal.tables.names import as_text, years_of
from monai_conformal.tasks.base import AnyTask
from monai_conformal.tasks.class_policy import ClassFinding
from monai_conformal.tasks.classification import Multiclass
from monai_conformal.tasks.truth import BY_PROGRAM, NO_ANSWER

_MOST_CLASSES = 20


def cohort_records(cohort: Cohort, task: AnyTask, attributes: Columns, counted: Tensor) -> list[Record]:
    """For each of the policy's groups, and last for everyone. The model is judged on the `counted` rows."""
    columns = {attribute_key(name): column for name, column in attributes.items()}
    ages = np.array([years_of(as_text(cell)) for cell in columns.get("age", [""] * len(counted))], dtype=float)
    sexes = np.array([*map(Grouping(attribute="sex").value_of, columns.get("sex", [""] * len(counted)))])
    task = _with_findings(task)
    evidence = cohort.cases.evidence
    answers = task.answers(cohort.truth).masked_fill(task.unscored(evidence)[:, None], NO_ANSWER)
    scores, calls = task.finding_scores(evidence), task.own_calls(evidence)

    def record(name: str, rows: Tensor) -> Record:
        people, own = _one_row_each(cohort, rows), rows & counted
        known = ages[people][~np.isnan(ages[people])]
        return {
            "name": name,
            "patients": len(cohort.patient[rows].unique()),
            "images": int(rows.sum()),
            "counted": int((rows & cohort.chosen).sum()),
            "age_quartiles": [*map(number, np.quantile(known, [0.25, 0.5, 0.75]))] if len(known) else None,
            "sex": {sex: count for sex in ("F", "M") if (count := int((sexes[people] == sex).sum()))},
            "model": {
                task.finding_title(finding): _discrimination(scores[own, n], calls[own, n], answers[own, n])
                for n, finding in enumerate(task.findings)
            },
        }

    groups = [record(name, rows) for name, rows in _groups(cohort.views)]
    return [*groups, record(group_name({}), torch.ones_like(counted))]


def _one_row_each(cohort: Cohort, rows: Tensor) -> NDArray[np.int64]:
    """Of every patient among the rows: the chosen one, or another if that is in another group or in none."""
    ordered = np.concatenate([np.flatnonzero(rows & cohort.chosen), np.flatnonzero(rows)])
    return ordered[np.unique(cohort.patient.numpy()[ordered], return_index=True)[1]]


def label_record(cohort: Cohort, task: AnyTask, labelled_by: Sequence[str]) -> Record:
    """How many rows a program labelled, and how many lack the label of a set or of each finding.

    Only a labeler's name is taken from the column, whose other cells may name people.
    """
    by_program = [cell for cell in labelled_by if cell.casefold().startswith(BY_PROGRAM)]
    names = (re.fullmatch(rf"{BY_PROGRAM} \((.+)\)", cell) for cell in set(by_program))
    unknown = (task.answers(cohort.truth) == NO_ANSWER).sum(dim=0).tolist()
    return {
        "by_program": len(by_program),
        "programs": sorted(name[1] for name in names if name),
        "unknown": int((~cohort.truth.is_labelled).sum()) * task.has_label,
        "unknown_by_finding": {name: count for name, count in zip(task.findings, unknown, strict=True) if count},
    }


def _groups(views: Sequence[Partition]) -> list[tuple[str, Tensor]]:
    return [
        (group_name(group), view.index == place)
        for view in views
        if view.attributes
        for place, group in enumerate(view.groups)
    ]


def _with_findings(task: AnyTask) -> AnyTask:
    """A classifier without findings is judged on each class against the rest."""
    if task.findings or not isinstance(task, Multiclass) or len(task.classes) > _MOST_CLASSES:
        return task
    findings = {
        name: ClassFinding(classes=(name,), miss_rate=0.5, title=task.class_title(name)) for name in task.classes
    }
    policy = task.policy.model_copy(update={"findings": findings})
    return type(task)(policy, task.classes, task.columns, task.tuning)


def _discrimination(scores: Tensor, calls: Tensor, answers: Tensor) -> Record:
    has, has_not = answers == 1, answers == 0
    figures = {
        "prevalence": has.double().where(has | has_not, torch.nan),
        "sensitivity": calls.double().where(has, torch.nan),
        "specificity": (~calls).double().where(has_not, torch.nan),
    }
    sums = shares(figures, torch.ones_like(has), torch.zeros_like(answers, dtype=torch.long), 1)
    auc, *interval = map(number, auc_interval(scores[has], scores[has_not]))
    return {"auc": {"mean": auc, "interval": interval}} | {name: rate_record(name, sums[name], 0) for name in sums}
