"""The audit of a policy, or of a calibration, on a labelled score table."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from scipy.stats import spearmanr
from torch import Tensor

from monai_conformal.audit.cohort import cohort_records, label_record
from monai_conformal.audit.methods import compare_methods
from monai_conformal.audit.paragraph import methods_text
from monai_conformal.audit.rates import (
    QUANTILES,
    Outcomes,
    Record,
    by_true_size,
    cross_validated,
    group_records,
    number,
    outcomes,
)
from monai_conformal.audit.splits import Cohort, Partition, as_grouping
from monai_conformal.audit.verdicts import judge, judge_per_image
from monai_conformal.calibration.api import labelled_cases
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.cases import one_row_each
from monai_conformal.calibration.decision import decide
from monai_conformal.calibration.fitting import fit
from monai_conformal.calibration.scope import scope_columns
from monai_conformal.errors import InputError
from monai_conformal.progress import Progress, quietly
from monai_conformal.tables.groups import needed_columns
from monai_conformal.tables.table import Table, header_key, naming
from monai_conformal.tasks.policy import Policy
from monai_conformal.tasks.truth import LABELLED_BY


def size_against_uncertainty(cohort: Cohort, calibration: Calibration, columns: Mapping[str, Tensor]) -> Record:
    """Per measure: its rank correlation with the set's size, and its quantiles for each size. One row per patient."""
    task = calibration.task
    sizes = task.sizes(decide(calibration, cohort.cases).results)
    measures = (
        dict(columns)
        if any("max" in name for name in columns)
        else task.uncertainties(cohort.cases.evidence) | {**columns}
    )
    records: Record = {}
    if sizes.is_floating_point():  # the widths of intervals fall into no classes
        return records
    for name, values in measures.items():
        known = cohort.chosen & values.isfinite()
        if not known.any():
            continue
        own, size = values[known], sizes[known]
        with warnings.catch_warnings(action="ignore"):  # a constant has no correlation
            correlation = spearmanr(own.numpy(), size.numpy()).statistic
        by_size = {str(n): own[size == n].quantile(QUANTILES).tolist() for n in size.unique().tolist()}
        records[name] = {"correlation": number(correlation), "quantiles_by_set_size": by_size}
    return records


_OWN_CASES = (
    "These are the cases that the calibration was made from, so they prove nothing. Audit it on other patients, or "
    "audit its policy by cross-validation."
)


def measure(
    table: Table,
    audited: Policy | Calibration,
    by: Sequence[str] = (),
    splits: int = 100,
    seed: int = 0,
    progress: Progress = quietly,
) -> tuple[Record, Calibration]:
    """What metrics.json holds, and the calibration that it speaks of."""
    fixed = audited if isinstance(audited, Calibration) else None
    policy = audited.policy if isinstance(audited, Calibration) else audited
    groupings = [as_grouping(typed) for typed in by]
    task, given, truth = labelled_cases(table, policy, fixed.classes if fixed else None)
    with naming(table.path):
        grouped = needed_columns([*policy.groups, *groupings], given.attributes)
        cases = replace(given, attributes={**grouped, **scope_columns(given.attributes)})
        cohort = Cohort(task, cases, truth, groupings)
        calibration, folds = fixed or fit(task, cases, truth), min(splits, cohort.patients)
        if fixed:
            _refuse_own_cases(cohort, fixed)
            found = outcomes(cohort, fixed, torch.arange(len(cases)))
        else:
            found = Outcomes.joined([*progress(cross_validated(cohort, calibration, folds, seed), "Testing", folds)])
        measures = {
            header_key(name).removeprefix("uncertainty_"): torch.from_numpy(table.numbers(name))
            for name in table.columns
            if header_key(name).startswith("uncertainty_")
        }
        compared = next((view for view in cohort.views if view.attributes), cohort.views[0])
        task, counted = calibration.task, cohort.chosen | (calibration.unit == "images")
        metrics = {
            "format": "audit",
            "format_version": 2,
            "policy": calibration.policy.model_dump(mode="json"),
            "calibration": fixed.id if fixed else None,
            "model": cases.model,
            "classes": calibration.classes,
            "findings": {name: task.finding_title(name) for name in calibration.findings},
            "structures": {name: task.class_title(name) for name in task.structures if task.has_label},
            "measured_in": task.unit_words,
            "rows": len(cases),
            "patients": cohort.patients,
            "folds": None if fixed else folds,
            "splits": splits,
            "seed": seed,
            "unit": calibration.unit,
            "knows_patients": cohort.knows_patients,
            "knows_first_studies": calibration.knows_first_studies,
            "labels": label_record(cohort, task, table.column(LABELLED_BY) if table.has(LABELLED_BY) else ()),
            "cohort": cohort_records(cohort, task, given.attributes, counted),
            "views": [_view(cohort, calibration, found, view, bool(fixed)) for view in cohort.views],
            "by_size": by_true_size(task.structures, found, counted),
            "comparison": compare_methods(cohort, calibration, compared, splits, seed, progress),
            "uncertainty": size_against_uncertainty(cohort, calibration, measures),
        }
    return metrics | {"methods_text": methods_text(calibration, metrics)}, calibration


def _refuse_own_cases(cohort: Cohort, calibration: Calibration) -> None:
    if calibration.rows != len(cohort.cases) or cohort.task.unscored(cohort.cases.evidence).any():
        return
    rows = torch.arange(len(cohort.cases))
    if calibration.unit == "patients" and not calibration.covers_repeats:
        rows = torch.tensor(one_row_each(cohort.cases.ids or (), list(map(str, cohort.patient.tolist()))))
    with warnings.catch_warnings(action="ignore"):
        again = fit(cohort.task, cohort.cases.only(rows), cohort.truth[rows])
    # An earlier release made these otherwise.
    newer = {"groups": {"__all__": {"drift_reference", "finding_reference", "unseen"}}}
    if again.model_dump(exclude=newer)["groups"] == calibration.model_dump(exclude=newer)["groups"]:
        raise InputError(_OWN_CASES)


def _view(cohort: Cohort, calibration: Calibration, found: Outcomes, view: Partition, fixed: bool) -> Record:
    rows = {"patients": cohort.chosen, "images": torch.ones_like(cohort.chosen)}
    records = {
        each: [one | {"unit": each} for one in group_records(calibration, view, found, kept)]
        for each, kept in rows.items()
    }
    promised = records[calibration.unit]
    for row, group in enumerate(view.groups):
        per_image = records["images"][row]
        if view.calibrated and calibration.policy.first_study_of(group) not in (None, "yes"):  # these may be repeats
            promised[row] = per_image
        judge(calibration, promised[row], view.calibrated, fixed)
        if calibration.covers_repeats and not calibration.policy.first_study and promised[row] is not per_image:
            judge_per_image(calibration, promised[row], per_image)
    by_unit = {each: {"groups": own[:-1], "everyone": own[-1]} for each, own in records.items()}
    return {"attributes": view.attributes, "calibrated": view.calibrated, **by_unit}
