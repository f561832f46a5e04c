"""Decide each case once, as the product does, and sum the cases' losses into each group's figures."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isnan, sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monai_conformal.audit.splits import Cohort, Partition
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.decision import decide
from monai_conformal.calibration.fitting import fit
from monai_conformal.stats.metrics import disparity, mean_interval
from monai_conformal.tables.groups import group_name
from monai_conformal.tasks.records import MISSED_VOXELS, QUOTED_AS_GAIN

SIZE, NARROWED = "set_size", "narrowed"
Record = dict[str, Any]

QUANTILES = torch.tensor([0.05, 0.25, 0.5, 0.75, 0.95], dtype=torch.float64)  # of a box and its whiskers
_PER: tuple[Any, ...] = ("groups", "pairs")
_FACTORS = ("growth", "size_factor")  # a few huge ones would swamp a plain mean
_UNBOUNDED = (SIZE, "true_size", *_FACTORS)


def number(value: Tensor | float) -> float | None:
    """JSON has no NaN."""
    return None if isnan(value) else round(float(value), 6)


def disparities(per_split: Tensor) -> Record:
    """The mean over splits, from (splits, groups)."""
    return {f"per_{per}": number(torch.stack([disparity(row, per) for row in per_split]).mean()) for per in _PER}


class Share(NamedTuple):
    """A figure's sum, that of its squares and the number of cases that count, per group and perhaps column.

    The last group is everyone.
    """

    total: Tensor
    of: Tensor
    squares: Tensor


def shares(figures: Mapping[str, Tensor], rows: Tensor, index: Tensor, groups: int) -> dict[str, Share]:
    """Sum each case's losses over `rows`, as people quote them. `index` gives every case's group."""

    def summed(values: Tensor) -> Tensor:
        sums = torch.zeros((groups, *values.shape[1:]), dtype=torch.float64).index_add_(0, index[rows], values.double())
        return torch.cat([sums, sums.sum(dim=0, keepdim=True)])

    def share(name: str, values: Tensor) -> Share:
        values = 1 - values if name in QUOTED_AS_GAIN else values.log() if name in _FACTORS else values
        return Share(summed(values.nan_to_num()), summed(~values.isnan()), summed(values.nan_to_num().square()))

    return {name: share(name, values[rows].double()) for name, values in figures.items()}


def rate_record(name: str, share: Share, *where: int) -> Record:
    """The mean, its count and its interval, all of the same cases."""
    total, of, squares = float(share.total[where]), int(share.of[where]), float(share.squares[where])
    mean = total / of if of else torch.nan
    error = sqrt(max(0, squares / of - mean**2) / (of - 1)) if of > 1 else torch.nan
    if name in _FACTORS:
        return {"mean": number(torch.tensor(mean).exp()), "of": of}
    record = {"mean": number(mean), "error": number(error), "of": of}
    if name in _UNBOUNDED:
        return record
    count = int(total) if total.is_integer() else round(total, 6)
    return record | {"count": count, "interval": [*map(number, mean_interval(total, of, squares))]}


@dataclass(frozen=True)
class Outcomes:
    """By name, each case's loss or other figure, and NaN where it does not count.

    In `general` it is one number a case. In the others it has a column for each finding, structure or class.
    """

    general: dict[str, Tensor]
    findings: dict[str, Tensor]
    structures: dict[str, Tensor]
    classes: dict[str, Tensor]

    @classmethod
    def joined(cls, parts: Sequence[tuple[Tensor, "Outcomes"]]) -> "Outcomes":
        """From those of each fold, with its rows."""
        order = torch.cat([rows for rows, _ in parts]).argsort()
        return cls(
            **{
                kind: {name: torch.cat([vars(own)[kind][name] for _, own in parts])[order] for name in names}
                for kind, names in vars(parts[0][1]).items()
            }
        )


def outcomes(cohort: Cohort, calibration: Calibration, rows: Tensor) -> Outcomes:
    task, truth, results = calibration.task, cohort.truth[rows], decide(calibration, cohort.cases.only(rows)).results
    promised, losses = {promise.loss.name for promise in task.promises(None)}, task.losses(results, truth)
    sizes, by_class = task.sizes(results), task.class_losses(results, truth)
    narrowed = ~sizes.isnan() if sizes.is_floating_point() else sizes < len(task.classes)
    is_ruled, of_structures = (results.ruled_in | results.ruled_out).any(dim=1), {}
    if results.structures and task.has_label:
        has_mask = ~results.structures.possible_from.isnan()
        of_structures = task.structure_losses(results, truth) | task.structure_figures(results, truth)
        # Where there is no possible mask, it would seem to miss nothing.
        of_structures[MISSED_VOXELS] = of_structures[MISSED_VOXELS].where(has_mask, torch.nan)
        narrowed = is_ruled | has_mask.any(dim=1)
    elif task.findings:
        narrowed = is_ruled
    return Outcomes(
        {SIZE: sizes, NARROWED: narrowed}
        | {name: one for name, one in losses.items() if one.ndim == 1 and name in promised},
        {name: one for name, one in losses.items() if one.ndim == 2},
        of_structures,
        {"coverage": torch.stack([*by_class.values()], dim=1)} if by_class else {},
    )


def cross_validated(cohort: Cohort, whole: Calibration, folds: int, seed: int) -> Iterator[tuple[Tensor, Outcomes]]:
    """Each fold's rows, decided by a calibration on all others: nearly the one that will be deployed."""
    fold = cohort.folds(folds, seed)
    for tested in (fold == each for each in range(folds)):
        old, new = (~tested).nonzero()[:, 0], tested.nonzero()[:, 0]
        with warnings.catch_warnings(action="ignore"):  # those that concern the whole table have been given
            calibration = fit(whole.task, cohort.cases.only(old), cohort.truth[old], same_labels=True)
        yield new, outcomes(cohort, calibration, new)


def group_records(calibration: Calibration, view: Partition, found: Outcomes, rows: Tensor) -> list[Record]:
    """One for each group of the view, and a last one for everyone."""
    sums = {kind: shares(figures, rows, view.index, len(view.groups)) for kind, figures in vars(found).items()}

    def columns(kind: str, names: Sequence[str], row: int) -> Record:
        return {
            name: {key: rate_record(key, share, row, column) for key, share in sums[kind].items()}
            for column, name in enumerate(names if sums[kind] else ())
        }

    def record(row: int) -> Record:
        by_class = {name: own["coverage"] for name, own in columns("classes", calibration.classes, row).items()}
        return {
            "tested": int(sums["general"][NARROWED].of[row]),
            **{name: rate_record(name, share, row) for name, share in sums["general"].items()},
            **({"class_coverage": by_class} if by_class else {}),
            "findings": columns("findings", list(calibration.findings), row),
            "structures": columns("structures", calibration.task.structures, row),
        }

    return [{"group": group, "name": group_name(group), **record(row)} for row, group in enumerate([*view.groups, {}])]


def by_true_size(structures: Sequence[str], found: Outcomes, rows: Tensor) -> Record:
    """By structure, its figures in each quarter of the true sizes. No promise is made for a quarter."""
    records = {}
    for column, name in enumerate(structures if found.structures else ()):
        figures = {key: values[:, column] for key, values in found.structures.items()}
        sizes = figures["true_size"]
        if not (known := rows & ~sizes.isnan()).any():
            continue
        edges = sizes[known].quantile(sizes.new_tensor([0.25, 0.5, 0.75]), interpolation="lower")
        index = torch.bucketize(sizes.nan_to_num().contiguous(), edges)
        sums = shares(figures, known, index, len(edges) + 1)
        records[name] = [
            {"sizes": [number(own.min()), number(own.max())]} | {key: rate_record(key, sums[key], n) for key in sums}
            for n in range(len(edges) + 1)
            if len(own := sizes[known & (index == n)])
        ]
    return records
