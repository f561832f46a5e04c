"""Whether new cases still look like the calibration's: in each group's scores and labels, and in prevalence."""

from typing import Literal, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.stats.drift import Martingale, Ranks
from monai_conformal.stats.hashing import stable_uniform
from monai_conformal.tables.groups import Group, group_key
from monai_conformal.tasks.base import AnyTask
from monai_conformal.tasks.records import Thresholds
from monai_conformal.tasks.truth import NO_ANSWER, Truth

Kind = Literal["scores", "labels"]
DELTA = 0.05
_MOST_STORED = 1000
_MOST_OF_ALL_FINDINGS = 4000  # per group, so that a model with many labels keeps a small file


class References(TypedDict):
    drift_reference: dict[Kind, tuple[float, ...]]
    finding_reference: dict[str, tuple[float, ...]]


def alarm_level(calibration: Calibration, delta: float = DELTA) -> float:
    """`delta` is the chance of any false alarm from all of a calibration's martingales, however long they run."""
    groups = sum(calibration.policy.first_study_of(own.group) != "no" for own in calibration.groups)
    return (2 * groups + len(calibration.findings)) / delta


class _Watch:
    """Add each patient once, in the order of arrival. Ties are broken by the case's name, so a replay is equal."""

    def __init__(self, calibration: Calibration, martingale: Martingale, delta: float) -> None:
        self.martingale, self.alarm_level = martingale, alarm_level(calibration, delta)

    @property
    def in_alarm(self) -> bool:
        """An alarm stays raised until recalibration."""
        return self.martingale.highest >= self.alarm_level


class DriftWatch(_Watch):
    """The martingale on one group's scores or labels. `group` is its thresholds, which hold the reference scores."""

    def __init__(self, calibration: Calibration, group: Thresholds, kind: Kind, delta: float = DELTA) -> None:
        super().__init__(calibration, Martingale(group.drift_reference.get(kind, ())), delta)
        self._kind = kind

    def add(self, score: float, case: str) -> None:
        """`score` is from `drift_scores`."""
        self.martingale.add(score, float(stable_uniform([f"{self._kind} {case}"], "drift")))


class PrevalenceWatch(_Watch):
    """The martingale on one finding's score. Each case is ranked within its group, and all groups feed it."""

    def __init__(self, calibration: Calibration, finding: str, delta: float = DELTA) -> None:
        super().__init__(calibration, Martingale(), delta)
        self._calibration, self._finding = calibration, finding
        self._ranks: dict[tuple[str, ...], Ranks] = {}

    def add(self, score: float, group: Group, case: str) -> None:
        """`score` is from `prevalence_scores`, and `group` is the case's own."""
        if (key := group_key(self._calibration.watched(group)[0])) not in self._ranks:
            own = self._calibration.by_group.get(key)
            self._ranks[key] = Ranks(own.finding_reference.get(self._finding, ()) if own else ())
        tie_breaker = float(stable_uniform([f"{self._finding} {case}"], "drift"))
        self.martingale.bet(self._ranks[key].p_value(score, tie_breaker))


def drift_scores(task: AnyTask, evidence: Tensor, truth: Truth | None = None) -> list[float]:
    """Per case, the score of the kind "scores", or with the truth that of "labels", or NaN if it has none."""
    return list(_drift_scores(task, evidence, truth).tolist())


def _drift_scores(task: AnyTask, evidence: Tensor, truth: Truth | None) -> NDArray[np.floating]:
    if truth is None:
        scores = task.drift_scores(evidence, None)
    elif task.has_label:
        scores = task.drift_scores(evidence, truth.label).where(truth.is_labelled, torch.nan)
    else:
        answers, odds = task.answers(truth), task.finding_scores(evidence)
        surprise = torch.nn.functional.softplus(odds.where(answers == 0, -odds))
        scores = surprise.where(answers != NO_ANSWER, torch.nan).nanmean(dim=1)
    # Logarithms keep a confident network's cases apart.
    return np.asarray(scores.clamp(1e-15, 1e30).log().cpu().numpy().round(5))


def prevalence_scores(task: AnyTask, evidence: Tensor) -> dict[str, list[float]]:
    """By finding, each case's score."""
    if not task.findings:
        return {}
    return dict(zip(task.findings, task.finding_scores(evidence).T.cpu().numpy().round(5).tolist(), strict=True))


def drift_references(task: AnyTask, evidence: Tensor, truth: Truth, rows: Tensor) -> References:
    """The sorted scores of a group's rows, or of a random part, which is as exchangeable as the whole."""

    def at_most(count: int) -> Tensor:
        if len(rows) <= count:
            return rows
        # Sorted, so that the order of the rows does not matter.
        ordered = np.argsort(evidence[:, -1].index_select(0, rows).double().cpu().numpy())
        return rows[torch.from_numpy(np.random.default_rng(0).choice(ordered, count, replace=False))]

    kept = at_most(_MOST_STORED)
    truths: dict[Kind, Truth | None] = {"scores": None, "labels": truth[kept]}
    scores = {kind: _drift_scores(task, evidence[kept], known) for kind, known in truths.items()}
    if len(task.findings) * _MOST_STORED > _MOST_OF_ALL_FINDINGS:
        kept = at_most(_MOST_OF_ALL_FINDINGS // len(task.findings))
    return {
        "drift_reference": {kind: tuple(np.sort(own[~np.isnan(own)]).tolist()) for kind, own in scores.items()},
        "finding_reference": {
            name: tuple(sorted(own)) for name, own in prevalence_scores(task, evidence[kept]).items()
        },
    }
