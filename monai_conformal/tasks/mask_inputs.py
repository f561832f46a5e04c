"""A segmentation's cases as a score table holds them, and as a caller's arrays."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat, zip_longest
from math import inf
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from monai_conformal.errors import InputError, listed
from monai_conformal.tables.names import as_text, comparable
from monai_conformal.tables.table import Table, header_key
from monai_conformal.tasks.base import as_tensor
from monai_conformal.tasks.logit_guard import LogitGuard
from monai_conformal.tasks.masks import Mask
from monai_conformal.tasks.records import Arrays
from monai_conformal.tasks.segmentation_policy import MAX_STRUCTURES, SegmentationPolicy, without_background
from monai_conformal.tasks.voxels import (
    DICE,
    GROWTH,
    OWN_MISSED,
    PER_STRUCTURE,
    SCALES,
    TRUE_SCORES,
    TRUE_SIZES,
    LogitMaps,
    TrueMasks,
    reduced,
)

_OF_LABEL = ("true_voxels", "dice", "missed", "growth", "true_scores")
_SMALLEST = np.finfo(np.float32).tiny
_END = object()


def evidence_columns(classes: Sequence[str]) -> list[str]:
    return [*SCALES, *(f"{kind}_{name}" for name in classes for kind in PER_STRUCTURE)]


def label_columns(classes: Sequence[str]) -> list[str]:
    return [f"{kind}_{name}" for name in classes for kind in _OF_LABEL]


def label_cells(label: NDArray[np.float64]) -> list[float | str]:
    """For `label_columns`. A list of numbers takes one cell, or a whole-body model would pass a table's width."""
    return [
        cell
        for row in label
        for cell in (int(row[0]), float(row[DICE]), float(row[OWN_MISSED]), spaced(row[GROWTH]), _ranked(row))
    ]


def _ranked(row: NDArray[np.float64]) -> str:
    return " ".join(row[TRUE_SCORES].astype(np.float32).astype(str)) if row[0] else ""


def spaced(numbers: NDArray[np.float64]) -> str:
    return " ".join(map(as_text, numbers.tolist()))


def label_text(row: NDArray[np.float64]) -> str:
    """One structure's label, as the node's ledger keeps it."""
    return f"{spaced(row[: TRUE_SCORES.start])} {_ranked(row)}".rstrip()


def read_label_text(text: str) -> NDArray[np.float64] | None:
    """None for a text that `label_text` did not write."""
    row = np.zeros(TRUE_SCORES.stop)
    try:
        numbers = np.array(text.split(), np.float64)
        row[: TRUE_SCORES.stop if numbers[0] else TRUE_SCORES.start] = numbers
    except (ValueError, IndexError):
        return None
    row[TRUE_SCORES] = row[TRUE_SCORES].astype(np.float32)
    is_whole = (
        len(numbers) > 1 and row[0].is_integer() and np.isfinite(row).all() and (np.diff(row[TRUE_SCORES]) >= 0).all()
    )
    return row if is_whole and row[: TRUE_SCORES.start].min() >= 0 and row[[DICE, OWN_MISSED]].max() <= 1 else None


def structures_of(policy: SegmentationPolicy, given: Sequence[Any]) -> tuple[str, ...]:
    """The structures in the given order, spelled as in the policy."""
    names = without_background([*map(as_text, given)])
    if len(set(map(comparable, names))) < len(names) or not all(names):
        raise InputError(f"The structures are {listed(map(repr, names))}. Give each a name of its own.")
    if policy.classes and set(map(comparable, names)) != set(map(comparable, policy.class_names)):
        raise InputError(
            f"The scores are for the structures {listed(names)}, but the policy's classes are "
            f"{listed(policy.class_names)}. Correct the policy's classes, or the names of the scores."
        )
    return tuple(policy.entry(name).name for name in names)


def table_structures(table: Table) -> list[str]:
    if not (names := [name.strip()[len("peak_") :] for name in table.columns if header_key(name).startswith("peak_")]):
        raise InputError(
            f"{table.path} has no column peak_<structure>, so it is not the score table of a segmentation. Write one "
            f"with "
            "`infer` and a policy that has `task: segmentation`."
        )
    return names


def table_evidence(table: Table, classes: Sequence[str]) -> Tensor:
    if set(map(header_key, names := table_structures(table))) != set(map(header_key, classes)):
        raise InputError(
            f"The table is for the structures {listed(names)}, and the calibration for {listed(classes)}. Use the "
            f"calibration of this model."
        )
    columns = {name: table.numbers(name) for name in evidence_columns(classes)}
    for name in (f"voxels_{structure}" for structure in classes):
        counts = columns[name]
        if len(rows := np.flatnonzero((counts < 0) | (np.floor(counts) < counts))):
            raise InputError(
                f"{table.where(int(rows[0]))}: {name} is {table.column(name)[rows[0]]!r:.40}, which is not a count of "
                f"voxels. Save the table without thousands separators."
            )
    return torch.from_numpy(np.stack([*columns.values()], axis=1))


def table_labels(table: Table, classes: Sequence[str], evidence: Tensor, may_lack: bool) -> tuple[Tensor, Tensor]:
    """Each row's label, and whether it has one."""
    labels, known = np.zeros((len(table), len(classes), TRUE_SCORES.stop)), np.zeros(len(table), bool)
    if not table.has(f"true_voxels_{classes[0]}"):
        if may_lack:
            return torch.from_numpy(labels), torch.from_numpy(known)
        raise InputError(
            f"{table.path} has no ground-truth masks. Run `infer` with a --labels table that has a column `mask`."
        )
    scales, is_scored = evidence[:, : len(SCALES)].nan_to_num().numpy(), evidence.isfinite().all(dim=1).tolist()
    columns = [[table.column(name) for name in label_columns([structure])] for structure in classes]
    for row in range(len(table)):
        if not is_scored[row] or (may_lack and not any(own[0][row] for own in columns)):
            continue
        for place, own in enumerate(columns):
            voxels, *others = (column[row].replace(",", ".") for column in own)
            if (read := read_label_text(" ".join([voxels, "0 0", *others]))) is None:
                raise InputError(
                    f"{table.where(row)}: the columns {listed(label_columns([classes[place]]))} are empty, or not as "
                    "`infer` wrote them. Score that case again with its mask, or remove the row."
                )
            read[TRUE_SIZES] = read[0] * np.array([1, *scales[row]])
            labels[row, place], known[row] = read, True
    return torch.from_numpy(labels), torch.from_numpy(known)


class ArrayMaps(Iterable[LogitMaps]):
    """A caller's cases, one at a time. The first of them settles `classes` and `is_softmax`, if nothing else does."""

    def __init__(self, policy: SegmentationPolicy, given: Arrays, classes: Sequence[str] = ()) -> None:
        if (given.logits is None) == (given.probabilities is None):
            raise InputError("Give either `logits` or `probabilities`.")
        self._are_logits, self._spacing = given.logits is not None, given.spacing
        cases = _each(given.logits if self._are_logits else given.probabilities, "The scores")
        if (first := next(cases, _END)) is _END and not classes:
            raise InputError("There are no cases to calibrate on.")
        self._cases = cases if first is _END else chain([first], cases)
        channels = len(classes) if first is _END else len(_array(first, 0))
        numbered = range(1, channels + (channels == 1 or policy.activation == "sigmoid"))
        named = classes or policy.class_names or numbered
        self.classes = structures_of(policy, named if given.classes is None else list(given.classes))
        if classes and self.classes != tuple(classes):
            raise InputError(f"`classes` are {listed(self.classes)}. Give the calibration's: {listed(classes)}.")
        if len(self.classes) > MAX_STRUCTURES:
            raise InputError(f"The scores have more than {MAX_STRUCTURES:,} channels. Put the channels first.")
        self.is_softmax = policy.activation == "softmax" if policy.activation else channels > len(self.classes)
        self._widths = {len(self.classes) + 1} if self.is_softmax else {len(self.classes)}
        self._widths |= {len(self.classes) + 1} if policy.activation == "sigmoid" else set()
        self._guard = LogitGuard("The scores", "Give them as `probabilities`.", is_declared=not self._are_logits)

    def __iter__(self) -> Iterator[LogitMaps]:
        given = None if self._spacing is None else list(_each(self._spacing, "`spacing`", "axis or case"))
        is_one = given is None or all(each is not None and np.ndim(each) == 0 for each in given)
        spacings = repeat(given) if is_one else iter(given or ())
        for row, case in enumerate(self._cases):
            values = _array(case, row)
            if len(values) not in self._widths:
                raise InputError(
                    f"case {row}: the scores have the shape {values.shape}, for the structures {listed(self.classes)}. "
                    f"Give {min(self._widths)} channels first{', starting with the background' * self.is_softmax}."
                )
            if not self._guard.is_settled and (low := float(values.min())) < (high := float(values.max())):
                self._guard.check(torch.tensor([[low, high]]), extremes=())
            logits = values if self._are_logits else self._as_logits(values, row)
            spacing = _spacing(case, next(spacings, ()), values.ndim - 1, row)
            yield LogitMaps(logits, len(self.classes), self.is_softmax, spacing)
        if not is_one and next(spacings, _END) is not _END:
            raise InputError(
                "`spacing` has more entries than there are cases. Give one spacing for all cases, or one for each case."
            )

    def _as_logits(self, chances: NDArray[Any], row: int) -> NDArray[Any]:
        if chances.min() < 0 or chances.max() > 1 or (self.is_softmax and abs(chances.sum(axis=0) - 1).max() > 0.02):
            kind = "softmax" if self.is_softmax else "sigmoid"
            raise InputError(
                f"case {row}: these values are not the probabilities of a {kind}. If they are logits, give `logits`."
            )
        against = 0 if self.is_softmax else np.log(np.maximum(1 - chances, _SMALLEST))
        return np.asarray(np.log(np.maximum(chances, _SMALLEST)) - against)


def array_rows(policy: SegmentationPolicy, cases: ArrayMaps, labels: Any) -> tuple[Tensor, Tensor]:
    """The evidence and the label of each case."""
    rows = []
    for row, (maps, label) in enumerate(zip_longest(cases, _each(labels, "`labels`"), fillvalue=_END)):
        if not isinstance(maps, LogitMaps) or label is _END:
            lacking = "labels" if label is _END else "scores"
            raise InputError(f"The {lacking} end after {row:,} cases. Give one label map for each case.")
        truth = array_truth(label, policy, cases.classes, maps.shape, f"The label of case {row}")
        rows.append(reduced(maps, truth, with_growth=False)[:2])
    evidence, label_rows = (torch.from_numpy(np.stack(each)) for each in zip(*rows, strict=True))
    return evidence, label_rows


def array_truth(
    label: Any, policy: SegmentationPolicy, classes: Sequence[str], shape: tuple[int, ...], source: str
) -> Sequence[Mask]:
    """From a label map, with or without a channel, or from a channel of 0 and 1 for each structure."""
    values = _numpy(label, source)
    if values.shape in (shape, (1, *shape)):
        return TrueMasks(values.reshape(shape), policy, classes, source)
    if values.shape[1:] != shape or len(values) - len(classes) not in (0, 1):
        raise InputError(f"{source} has the shape {values.shape}, and its scores {shape}. Give both on one grid.")
    if not np.isin(values, (0, 1)).all():
        raise InputError(f"{source} has several channels, so it must hold only 0 and 1.")
    return list(values[-len(classes) :].astype(bool))


def _each(values: Any, name: str, entry: str = "case") -> Iterator[Any]:
    if isinstance(values, str) or hasattr(values, "keys") or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, an array or another iterable, with an entry for each {entry}.")
    return iter(values)


def _numpy(values: Any, name: str) -> NDArray[Any]:
    if type(values) is np.ndarray and values.dtype.kind in "biuf":
        return values
    tensor = as_tensor(values, name).cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _array(case: Any, row: int) -> NDArray[Any]:
    if (values := _numpy(case, f"The scores of case {row}")).ndim not in (3, 4) or not values.size:
        raise InputError(
            f"case {row}: the scores have the shape {values.shape}. Give each case as (classes, height, width) or "
            "(classes, height, width, depth), without a batch dimension."
        )
    return values


def _spacing(case: Any, given: Any, dimensions: int, row: int) -> list[float] | None:
    """A MetaTensor that was read from a file has a spacing. That of a PNG or JPEG is 1, which means unknown."""
    if given is None:
        if "original_affine" not in getattr(case, "meta", ()):
            return None
        given = np.linalg.norm(np.asarray(case.affine).reshape(case.affine.shape[-2:]), axis=0)[:dimensions]
        if dimensions == 2 and (given == 1).all():
            return None
    spacing = _numpy(given, "`spacing`").astype(np.float64)
    if spacing.shape != (dimensions,) or not ((spacing > 0) & (spacing < inf)).all():
        raise InputError(
            f"case {row}: `spacing` must have {dimensions} lengths in mm. Give one spacing for all cases, or one for "
            f"each case."
        )
    return list(spacing.tolist())
