"""How a calibration is fitted on labelled cases."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.cases import CalibrationRows, ScoredCases, split_rows
from monai_conformal.calibration.drift import drift_references
from monai_conformal.calibration.scope import Scope
from monai_conformal.errors import InputError, listed
from monai_conformal.stats.ranks import cases_needed, tail_rank
from monai_conformal.tables.groups import (
    UNKNOWN,
    Group,
    all_differ,
    assign_groups,
    check_group_count,
    group_key,
    group_name,
)
from monai_conformal.tables.names import comparable, number_of
from monai_conformal.tasks.base import AnyTask, rows_named
from monai_conformal.tasks.policy import Policy
from monai_conformal.tasks.records import Thresholds
from monai_conformal.tasks.truth import NO_ANSWER, Truth

_MOST_AGES = 8  # more distinct numbers than this are measurements, and no codes for bands
_MOST_CODES = 20


def fit(task: AnyTask, cases: ScoredCases, truth: Truth, same_labels: bool = False) -> Calibration:
    """Set each group's thresholds. With `same_labels`, the task's `has_label` and `unlabelled` are kept."""
    _check_cases(task, cases)
    policy, device = task.policy, cases.evidence.device
    truth, task = truth.to(device), task if same_labels else replace(task, has_label=True, unlabelled=())
    index, groups = assign_groups(policy.groups, cases.attributes, len(cases), cases.where)
    answered = task.answers(truth) != NO_ANSWER if truth.answers else truth.is_labelled[:, None]
    split = split_rows(cases, policy, (truth.is_labelled | answered.any(dim=1)).cpu())
    cells = _cells(policy, index, groups, split)
    _check_numbers(policy, index, groups)
    if not (same_labels or truth.is_labelled.all()):
        task = _as_labelled(task, truth.to("cpu"), answered.cpu(), split, cells)
    tuning = _rows(split.tuning).to(device)
    task = task.tuned(cases.evidence[tuning], truth[tuning], _ids_of(cases, tuning))
    rows = _rows(split.calibrating)
    outlier_above = _outlier_threshold(policy, cases, _samples(policy, split, {}, rows)[0])
    fitter = task.fitter(cases.evidence, truth, cases.ids)

    def thresholds_of(group: Group, rows: Tensor) -> Thresholds:
        samples = _samples(policy, split, group, rows)
        parts = [fitter(sample.to(device)) for sample in samples]
        own = _with_repeats(task.most_cautious(parts), parts[1]) if len(parts) > 1 else parts[0]
        if policy.has_predictive_values:
            if outlier_above is not None and cases.outlier_scores is not None:  # an outlier gets no decision
                rows = rows[cases.outlier_scores[rows] <= outlier_above]
            masks, rows = [torch.isin(rows, sample).to(device) for sample in samples], rows.to(device)
            own = task.with_predictive_values(own, cases.evidence[rows], truth[rows], _ids_of(cases, rows), masks)
        return own

    fitted = [thresholds_of(group, own) for group, own in cells]

    def watched(group: Group, rows: Tensor, own: Thresholds) -> Thresholds:
        # A drift watch sees each patient's first case, so that is what it is compared with.
        references = drift_references(task, cases.evidence, truth, _one_each(split, rows).to(device))
        return own.model_copy(update={"group": group, **references})

    has_repeats = bool((split.calibrating & ~split.per_patient).any())
    calibration = Calibration(
        format="calibration",
        format_version=2,
        policy=policy,
        classes=task.classes,
        columns=task.columns,
        model=cases.model,
        **task.tuning._asdict(),
        outlier_above=outlier_above,
        scope=Scope.of(cases.attributes, len(cases)),
        knows_patients=split.knows_patients,
        knows_first_studies=split.knows_first_studies and has_repeats,
        covers_repeats=policy.one_per_patient and has_repeats,
        has_label=task.has_label,
        unlabelled=task.unlabelled,
        rows=len(cases),
        tuning_cases=len(tuning),
        pooled=thresholds_of({}, rows) if policy.groups else fitted[0],
        groups=tuple(watched(*cell, own) for cell, own in zip(cells, fitted, strict=True)),
    )
    _warn_of_blocked_findings(calibration)
    return calibration


def _cells(
    policy: Policy, index: Tensor, groups: Sequence[Group], split: CalibrationRows
) -> list[tuple[Group, Tensor]]:
    """The groups that get thresholds, each with its rows."""
    if (name := policy.first_study) and all(group[name] == UNKNOWN for group in groups):
        raise InputError(
            "The policy groups by first_study, but no case says whether it is a patient's first study. Add that "
            "attribute, with yes or no, as "
            "`infer` does."
        )
    if policy.one_per_patient and not name and split.calibrating.any() and not split.per_patient.any():
        raise InputError(
            "No case is from a patient's first study, so no error rate can be guaranteed for first studies. Add such "
            "cases, put first_study among "
            "the groups, or set one_per_patient to false."
        )
    check_group_count([*groups] if policy.combine_groups == "crossed" else [])
    rows = _rows(split.calibrating)
    if not policy.groups:
        return [({}, rows)]
    numbers = index.numpy().astype(np.min_scalar_type(len(groups))).take(rows.numpy())  # small ones sort fast
    order = numbers.argsort(kind="stable")
    ends = numbers.take(order).searchsorted(np.arange(1, len(groups), dtype=numbers.dtype))
    cells: dict[tuple[int, tuple[str, ...]], tuple[Group, list[Tensor]]] = {}
    for group, own in zip(
        groups, rows.index_select(0, torch.from_numpy(order)).tensor_split(ends.tolist()), strict=True
    ):
        for place, cell in enumerate(policy.cells(group) if not name or group[name] != UNKNOWN else ()):
            cells.setdefault((place, group_key(cell)), (cell, []))[1].append(own)
    check_group_count([cell for cell, _ in cells.values()])
    return [(cell, torch.cat(parts)) for _, (cell, parts) in sorted(cells.items(), key=lambda item: item[0][0])]


def _rows(mask: Tensor) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask.numpy()))


def _samples(policy: Policy, split: CalibrationRows, group: Group, rows: Tensor) -> list[Tensor]:
    """The sets of rows on which a group's promises must all hold: one row per patient, and all of them."""
    single, is_first = _one_each(split, rows), policy.first_study_of(group)
    is_per_image = not policy.one_per_patient or not (split.knows_patients or split.knows_first_studies)
    if is_per_image or is_first == "no" or len(single) == len(rows):
        return [rows]
    return [single] if is_first == "yes" else [single, rows]


def _one_each(split: CalibrationRows, rows: Tensor) -> Tensor:
    return (
        rows if np.array_equal(split.per_patient.numpy(), split.calibrating.numpy()) else rows[split.per_patient[rows]]
    )


def _with_repeats(own: Thresholds, of_all_rows: Thresholds) -> Thresholds:
    findings = {
        name: one.model_copy(
            update={
                "repeats_with": of_all_rows.findings[name].cases_with - one.cases_with,
                "repeats_without": of_all_rows.findings[name].cases_without - one.cases_without,
            }
        )
        for name, one in own.findings.items()
    }
    return own.model_copy(update={"findings": findings, "repeats": of_all_rows.cases - own.cases})


def _as_labelled(
    task: AnyTask, truth: Truth, answered: Tensor, split: CalibrationRows, cells: Sequence[tuple[Group, Tensor]]
) -> AnyTask:
    """Where a group's labels are too few for a set, that set would hold every class and block every rule-out."""
    if not split.calibrating.any():
        raise InputError("No case has a label. Fill in the column `label`, or a column label_<finding>.")
    needed = cases_needed(task.policy.alpha, task.policy.confidence)
    has_label = bool(truth.is_labelled.any())
    for group, rows in cells if has_label else ():
        if few := task.too_few_labels(truth[_samples(task.policy, split, group, rows)[0]], needed):
            warnings.warn(
                f"Fewer than {needed:,} cases have {few} ({group_name(group)}). That would block rule-outs, so no "
                "prediction set is promised for any group. Fill in more such labels to get one.",
                stacklevel=2,
            )
            has_label = False
            break
    counts = answered[split.calibrating].sum(dim=0).tolist()
    unlabelled = tuple(name for name, count in zip(task.findings, counts, strict=True) if not count)
    return replace(task, has_label=has_label, unlabelled=unlabelled)


def _ids_of(cases: ScoredCases, rows: Tensor) -> Sequence[str] | None:
    return cases.ids and [cases.ids[row] for row in rows.tolist()]


def _warn_of_blocked_findings(calibration: Calibration) -> None:
    blocked: dict[tuple[str | None, tuple[str, ...]], list[str]] = {}
    for own in filter(calibration.has_enough, calibration.groups if calibration.findings else ()):
        for promise in calibration.task.promises(own):
            if promise.blocked_by:
                blocked.setdefault((promise.loss.finding, promise.blocked_by), []).append(group_name(own.group))
    for (finding, parts), names in blocked.items():
        warnings.warn(
            f"{finding} is never ruled out for {'; '.join(names[:3])}{' and others' * (len(names) > 3)}: it includes "
            f"{listed(parts)}, which can't be ruled out there. Add cases with {listed(parts)}, or change the policy: "
            f"remove the narrower finding, raise its miss_rate, or leave out per_class.",
            stacklevel=2,
        )


def _check_numbers(policy: Policy, index: Tensor, groups: Sequence[Group]) -> None:
    """Refuse to group by a measurement that has no bins. Numbers that are codes, as for sites, are let through."""
    for grouping in (grouping for grouping in policy.groups if not grouping.bins):
        counts: Counter[str] = Counter()
        for group, count in zip(groups, index.bincount().tolist(), strict=True):
            counts[group[grouping.attribute]] += count
        is_age = grouping.kind == "age"
        numbers = {value: n for value in counts if (n := number_of(comparable(value), is_age)) is not None}
        is_measured = len(numbers) > _MOST_AGES and (is_age or not all(n.is_integer() for n in numbers.values()))
        needed = cases_needed(policy.alpha, policy.confidence) * (policy.small_groups == "abstain")
        in_small_groups = sum(counts[value] for value in numbers if counts[value] < needed)
        if is_measured or (len(numbers) > _MOST_CODES and 2 * in_small_groups > len(index)):
            raise InputError(
                f"The policy groups by {grouping.attribute} without bins, so each of its {len(numbers):,} values would "
                f"be "
                f"a group of its own. Give it bins in the policy, like {{attribute: {grouping.attribute}, bins: "
                f"{[40, 65] if is_age else [round(float(np.median([*numbers.values()])), 2)]}}}."
            )


def _check_cases(task: AnyTask, cases: ScoredCases) -> None:
    if not len(cases):
        raise InputError("There are no cases to calibrate on.")
    if (unscored := task.unscored(cases.evidence)).any():
        raise InputError(
            f"{rows_named(unscored, cases.where)}: a score is empty, NaN or infinite. "
            "Score those cases again, or remove them."
        )
    if cases.ids is not None and not all_differ(cases.ids):
        counts = Counter(cases.ids)
        rows = rows_named(torch.tensor([counts[case] > 1 for case in cases.ids]), cases.where)
        raise InputError(f"{rows}: the same id is given twice. Remove repeated cases, or give each its own id.")


def _outlier_threshold(policy: Policy, cases: ScoredCases, rows: Tensor) -> float | None:
    """One for all groups. The rows above it still calibrate: a new case like them gets no decision, and so no error."""
    if not policy.outlier_rate:
        return None
    if cases.outlier_scores is None:
        raise InputError(
            "The policy has an outlier_rate, but the cases have no outlier_score. Score them with a bundle that has "
            "an outlier test, or remove outlier_rate."
        )
    if (lacking := ~cases.outlier_scores.isfinite()).any():
        raise InputError(f"{rows_named(lacking, cases.where)}: the outlier_score is empty. Score those cases again.")
    if j := tail_rank(len(rows), policy.outlier_rate):
        return -float((-cases.outlier_scores[rows]).kthvalue(j).values)
    warnings.warn(
        f"The outlier test is off: the policy's outlier_rate needs {cases_needed(policy.outlier_rate):,} cases, and "
        f"there are "
        f"{len(rows):,}.",
        stacklevel=2,
    )
    return None
