"""Whether a group's new cases still look like its calibration cases."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from monai_conformal.calibration.cases import prepared
from monai_conformal.calibration.fitted import Calibration, Thresholds
from monai_conformal.stats.drift import Martingale
from monai_conformal.stats.hashing import stable_uniform

Kind = Literal["scores", "labels"]

DELTA = 0.05
_MOST_STORED = 1000


class DriftWatch:
    """One martingale of one group. Add each patient once, in the order of arrival.

    Args:
        delta: the chance of any false alarm from all of a calibration's martingales, however long they run.
    """

    def __init__(self, calibration: Calibration, group: Thresholds, kind: Kind, delta: float = DELTA) -> None:
        self.martingale = Martingale(group.drift_reference.get(kind, ()))
        self.alarm_level = 2 * len(calibration.groups) / delta
        self._kind = kind

    def add(self, score: float, case: str) -> None:
        """`score` is from `drift_scores`. Ties are broken by the case's name, so that a replay gives the same."""
        self.martingale.add(score, float(stable_uniform([f"{self._kind} {case}"], "drift")))

    @property
    def in_alarm(self) -> bool:
        """An alarm does not pass."""
        return self.martingale.highest >= self.alarm_level


def drift_scores(calibration: Calibration, logits: Tensor, labels: Tensor | None = None) -> list[float]:
    """Per scored case, for the kind "scores"; or with labels, as `fit` takes them, for the kind "labels"."""
    scores, _ = prepared(logits, calibration.policy, calibration.temperature)
    return [*map(float, of_prepared(scores, calibration.policy.task == "multilabel", labels))]


def of_prepared(scores: Tensor, multilabel: bool, labels: Tensor | None = None) -> np.ndarray:
    """Rising with 1 − max p, or with the surprise at the truth. Logs keep a confident network's cases apart."""
    if multilabel:
        signed = scores.amax(dim=1, keepdim=True) if labels is None else scores.where(labels, -scores)
        surprise = -torch.nn.functional.logsigmoid(signed).sum(dim=1)
    else:
        surprise = -(scores.amax(dim=1) if labels is None else scores.gather(1, labels[:, None])[:, 0])
    return surprise.clamp(1e-15, 1e30).log().cpu().numpy().round(5)


def as_reference(scores: np.ndarray) -> list[float]:
    """A random part is as exchangeable as the whole. It is drawn after sorting, so the rows' order does not matter."""
    ordered = np.sort(scores)
    if len(ordered) > _MOST_STORED:
        ordered = ordered[np.sort(np.random.default_rng(0).choice(len(ordered), _MOST_STORED, replace=False))]
    return list(ordered.tolist())
