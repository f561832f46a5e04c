"""Calibrate and predict, on arrays or on a score table."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from operator import length_hint
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from monai_conformal.calibration.calibration import Calibration, as_calibration
from monai_conformal.calibration.cases import ScoredCases
from monai_conformal.calibration.decision import Decisions, decide
from monai_conformal.calibration.fitting import fit
from monai_conformal.calibration.masks import decide_maps
from monai_conformal.errors import InputError, listed
from monai_conformal.tables.frames import TableSource, as_table, index_of, is_only_numbered
from monai_conformal.tables.groups import as_columns, as_list
from monai_conformal.tables.names import as_text
from monai_conformal.tables.table import Table, distinct_ids, header_key, naming
from monai_conformal.tasks import TASKS, as_policy
from monai_conformal.tasks.base import AnyTask, as_tensor
from monai_conformal.tasks.mask_inputs import ArrayMaps
from monai_conformal.tasks.policy import Policy
from monai_conformal.tasks.records import Arrays
from monai_conformal.tasks.truth import Truth

_RESERVED = re.compile(r"(logit|prob|feature|uncertainty|true_scores)_.*|outlier_score")


def calibrate(
    policy: Policy | Mapping[str, Any] | Path | str,
    table: "TableSource | None" = None,
    *,
    logits: Any = None,
    probabilities: Any = None,
    labels: Any = None,
    classes: Sequence[Any] | None = None,
    attributes: Any = None,
    ids: Any = None,
    patient_ids: Any = None,
    model: str | None = None,
    outlier_scores: Any = None,
    spacing: Any = None,
) -> Calibration:
    """Set the thresholds that keep a policy's promises, from labelled cases that the model was not trained on.

    Args:
        policy: a policy file, or a mapping with its keys.
        table: a labelled score table, as a DataFrame or a path, in place of all further arguments.
        logits: a (cases, classes) array or tensor. A single column is a binary task. A DataFrame's columns are matched
            to the classes by name. In a regression these are the outputs, such as `pred` and `sigma`. In a
            segmentation it is any iterable of (classes, *spatial) arrays, with the background first.
        probabilities: the same after softmax or sigmoid, in place of `logits`.
        labels: per case a class name, the position of its column, or a row of 0 and 1 for all columns.
            If `classes` are numbers, a number is a name. For labels of single findings, give a mapping or a DataFrame
            with the columns `label_<finding>` (1, 0, "yes", "no", or None if unknown), and optionally `label`.
            In a segmentation it is an iterable of label maps.
        classes: the columns' names. By default the policy's `classes`, or else "0", "1" and so on.
        attributes: what the policy groups by, and `age` and `first_study` if they are known: columns by name, a
            DataFrame, or a mapping per case.
        ids: a name per case. `boundary: random` needs them.
        patient_ids: without them the rates are promised per image.
        model: a fingerprint of the model, for `predict` to check.
        outlier_scores: per case, how unlike the training images it is. The policy's `outlier_rate` needs them.
        spacing: in a segmentation, a voxel's lengths in mm, for all cases or for each. Without it, sizes are in pixels,
            unless the scores are MetaTensors that tell it.

    Returns:
        The calibration. Give it to `predict`, or `save` it.

    Raises:
        InputError: if the policy is not valid, a score is missing, or the arguments do not fit each other.

    Example:
        >>> import numpy as np
        >>> labels = np.arange(300) % 3
        >>> logits = np.random.default_rng(0).normal(size=(300, 3)) + 3 * np.eye(3)[labels]
        >>> policy = {"alpha": 0.1, "findings": {"malignant": {"classes": ["mel"], "miss_rate": 0.05}}}
        >>> calibration = calibrate(policy, logits=logits, labels=labels, classes=["mel", "nv", "bkl"])
        >>> calibration.classes
        ('mel', 'nv', 'bkl')
    """
    policy = as_policy(policy)
    if table is not None:
        _check_alone(
            logits, probabilities, labels, classes, attributes, ids, patient_ids, model, outlier_scores, spacing
        )
        return calibrate_table(table, policy)
    if labels is None:
        raise InputError("There are no labels. Give a labelled table, or `logits` and `labels`.")
    task, evidence, truth = TASKS[policy.task].of_arrays(
        policy, Arrays(logits, probabilities, classes, spacing), labels
    )
    return fit(task, _array_cases(evidence, attributes, ids, patient_ids, model, outlier_scores), truth)


def predict(
    calibration: Calibration | Path | str,
    table: "TableSource | None" = None,
    *,
    logits: Any = None,
    probabilities: Any = None,
    classes: Sequence[Any] | None = None,
    attributes: Any = None,
    ids: Any = None,
    model: str | None = None,
    outlier_scores: Any = None,
    spacing: Any = None,
) -> Decisions:
    """Decide new cases: their prediction sets, and which findings are ruled in or out.

    Args:
        calibration: a calibration, or its file.
        table: a score table, as a DataFrame or a path, in place of all further arguments.
        logits: a (cases, classes) array, tensor or DataFrame, or a segmentation's iterable of arrays.
        probabilities: the same after softmax or sigmoid, in place of `logits`.
        classes: the columns' names. By default they are in the calibration's order.
        attributes: what the policy groups by, and the age if it is known.
        ids: a name per case. By default the cases are numbered.
        model: the fingerprint of the model that gave the scores.
        outlier_scores: per case, how unlike the training images it is.
        spacing: in a segmentation, a voxel's lengths in mm, for all cases or for each.

    Returns:
        A `Decision` for each case. One that can't be decided is "non_diagnostic", and its notes say why.

    Raises:
        InputError: if the scores are for other classes or from another model, or an attribute is missing.

    Example:
        >>> import numpy as np
        >>> labels = np.arange(300) % 2
        >>> logits = np.random.default_rng(0).normal(size=(300, 2)) + 3 * np.eye(2)[labels]
        >>> policy = {"alpha": 0.1, "findings": {"malignant": {"classes": ["mel"], "miss_rate": 0.05}}}
        >>> calibration = calibrate(policy, logits=logits, labels=labels, classes=["mel", "nv"])
        >>> [decision] = predict(calibration, logits=[[-1.0, 4.0]])
        >>> decision.set, decision.findings
        (('nv',), {'malignant': 'ruled_out'})
    """
    calibration, given = as_calibration(calibration), Arrays(logits, probabilities, classes, spacing)
    if table is not None:
        _check_alone(logits, probabilities, classes, attributes, ids, model, outlier_scores, spacing)
        return predict_table(table, calibration)
    if calibration.policy.has_masks:
        ids = list(ids) if isinstance(ids, Iterator) else ids
        return decide_maps(
            calibration,
            ArrayMaps(calibration.task.policy, given, calibration.classes),
            attributes=as_columns(attributes),
            ids=_texts(ids, length_hint(ids), "ids"),
            model=model,
            outlier_scores=_outlier_scores(outlier_scores, length_hint(outlier_scores)),
        )
    evidence = calibration.task.array_evidence(given)
    decisions = decide(calibration, _array_cases(evidence, attributes, ids, None, model, outlier_scores))
    index = index_of(probabilities if logits is None else logits)
    return decisions if index is None else replace(decisions, _frame_index=index)


def _check_alone(*arrays: Any) -> None:
    if any(one is not None for one in arrays):
        raise InputError("Give either a table or arrays. A table has its labels, attributes and ids as columns.")


def calibrate_table(source: TableSource, policy: Policy) -> Calibration:
    table = as_table(source)
    task, cases, truth = labelled_cases(table, policy)
    with naming(table.path):
        return fit(task, cases, truth)


def labelled_cases(
    table: Table, policy: Policy, classes: Sequence[str] | None = None
) -> tuple[AnyTask, ScoredCases, Truth]:
    """A score table's task, cases and truth. `classes` are those of a calibration, if there is one."""
    if len(table) and policy.one_per_patient and not (table.has("patient_id") and any(table.column("patient_id"))):
        lack = "only empty patient_id cells" if table.has("patient_id") else "no patient_id column"
        warnings.warn(f"{table.path} has {lack}, so the rates are promised per image.", stacklevel=2)
    with naming(table.path):
        task, evidence, truth = TASKS[policy.task].of_table(policy, table, classes)
        cases = _table_cases(table, evidence)
        return task, replace(cases, patient_ids=table.column("patient_id") if table.has("patient_id") else None), truth


def predict_table(source: TableSource, calibration: Calibration) -> Decisions:
    table = as_table(source)
    with naming(table.path):
        cases = _table_cases(table, calibration.task.table_evidence(table))
        # With one row at a time, every case would be 0 and get the same draw.
        lacks_ids = getattr(calibration.policy, "boundary", None) == "random" and is_only_numbered(source)
        decisions = decide(calibration, replace(cases, ids=None) if lacks_ids else cases)
    if calibration.model and not cases.model:
        warnings.warn(f"{table.path} has no model column, so nothing shows that the calibration fits it.", stacklevel=2)
    return replace(decisions, _frame_index=index_of(source))


def _table_cases(table: Table, evidence: Tensor) -> ScoredCases:
    models = sorted(set(table.column("model"))) if table.has("model") else []
    if len(models) > 1:
        raise InputError(f"The rows come from several models: {listed(map(repr, models))}. Keep one model's rows.")
    return ScoredCases(
        evidence,
        table.where,
        table.texts([name for name in table.columns if not _RESERVED.fullmatch(header_key(name))]),
        distinct_ids(table),
        None,
        models[0] or None if models else None,
        torch.from_numpy(table.numbers("outlier_score")) if table.has("outlier_score") else None,
    )


def _array_cases(
    evidence: Tensor, attributes: Any, ids: Any, patient_ids: Any, model: str | None, outlier_scores: Any
) -> ScoredCases:
    count = len(evidence)
    return ScoredCases(
        evidence,
        attributes=as_columns(attributes),
        ids=_texts(ids, count, "ids"),
        patient_ids=_texts(patient_ids, count, "patient_ids"),
        model=model,
        outlier_scores=_outlier_scores(outlier_scores, count),
    )


def _texts(values: Any, count: int, name: str) -> list[str] | None:
    return None if values is None else [as_text(value) for value in as_list(values, count, name)]


def _outlier_scores(values: Any, count: int) -> Tensor | None:
    if values is None:
        return None
    return as_tensor(as_list(values, count, "outlier_scores"), "outlier_scores").double().reshape(count)
