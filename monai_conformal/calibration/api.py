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
    """Set the thresholds that meet a policy's guarantees in each group.

    The cases must be labelled, and the model must not have been trained on them. Give either `table` or the arrays.
    An array may be a list, a NumPy array or a tensor, and a tensor is processed on its own device.

    Args:
        policy: the path of a policy file, or a mapping with the same keys.
        table: a labelled score table, as a DataFrame or a path. It replaces all further arguments. A DataFrame needs
            no column `id`, and error messages count its rows from 0.
        logits: the model's outputs, with the shape (cases, classes). A single column is a binary task. The columns of
            a DataFrame are matched to the classes by name, with or without the prefix `logit_`. In a regression, give
            the outputs here, such as `pred` and `sigma`. In a segmentation, give any iterable of arrays with the shape
            `(channels, *spatial)`, with a softmax's background first. A generator works, since no case is kept.
        probabilities: the outputs after softmax or sigmoid, in place of `logits`.
        labels: the ground truth of each case: a class name, the position of its column, or a row of 0 and 1 for all
            columns. If `classes` are numbers, a number is read as a name. For yes/no labels of single findings, give
            a mapping or a DataFrame with the columns `label_<finding>` (1, 0, "yes", "no", or None if unknown), and
            optionally `label`. In a regression, give numbers. In a segmentation, give an iterable of label maps on
            the same grid as the scores.
        classes: the names of the score columns. The default is the policy's `classes`, or else "0", "1" and so on.
        attributes: the attributes that the policy groups by, and `age` and `first_study` if they are known. Give a
            mapping of columns, a DataFrame, or one mapping per case.
        ids: a distinct name for each case. A policy with `boundary: random` needs them.
        patient_ids: the patient of each case. Without them, the rates are per image and only approximate.
        model: a fingerprint or name of the model. It is stored, and `predict` refuses scores that name another.
        outlier_scores: a number for each case that rises the less it resembles the training images. A policy with an
            `outlier_rate` needs them.
        spacing: in a segmentation, the voxel spacing in mm, once for all cases or once for each. The default is the
            spacing of MetaTensors that were read from a file. Without a spacing, sizes are in pixels.

    Returns:
        The `Calibration`. Print it to see each group's guarantees, pass it to `predict`, or `save` it.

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
    """Decide new cases: give each its prediction set, interval or masks, and rule findings in or out.

    Give either `table` or the arrays, in the same forms as for `calibrate`.

    Args:
        calibration: a `Calibration`, or the path of its file.
        table: a score table, as a DataFrame or a path. It replaces all further arguments. A DataFrame needs a column
            `id` only if the policy has `boundary: random`.
        logits: the model's outputs, as an array, tensor or DataFrame with the shape (cases, classes). In a
            segmentation, give any iterable of arrays with the shape `(channels, *spatial)`.
        probabilities: the outputs after softmax or sigmoid, in place of `logits`.
        classes: the names of the score columns. By default the columns are in the calibration's order.
        attributes: the attributes that the policy groups by, and `age` if it is known. Give a mapping of columns, a
            DataFrame, or one mapping per case.
        ids: a name for each case. By default the cases are numbered from 0.
        model: the fingerprint of the model that gave the scores. It is checked against the calibration's.
        outlier_scores: a number for each case that rises the less it resembles the training images.
        spacing: in a segmentation, the voxel spacing in mm, once for all cases or once for each.

    Returns:
        `Decisions`, a sequence with a `Decision` for each case. A case that can't be decided has the confidence
        "non_diagnostic", and its notes say why.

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
        warnings.warn(
            f"{table.path} has no model column, so it was not checked that its scores come from the calibration's "
            f"model.",
            stacklevel=2,
        )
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
