"""Whether a group's new cases still look like its calibration cases."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from monai_conformal.calibration.cases import prepared
from monai_conformal.calibration.fitted import Calibration, Thresholds
from monai_conformal.stats.drift import Martingale
from monai_conformal.stats.hashing import stable_uniform
from monai_conformal.stats.sets import log_probabilities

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
    scaled = prepared(logits, calibration.temperature)
    return list(_surprise(scaled, calibration.policy.task == "multilabel", labels).tolist())


def drift_reference(logits: Tensor, labels: Tensor, rows: Tensor) -> dict[Kind, tuple[float, ...]]:
    """The sorted scores of a group's rows, or of a random part, which is as exchangeable as the whole."""
    if len(rows) > _MOST_STORED:
        # Sorted, so that the order of the rows does not matter.
        ordered = np.argsort(logits[:, -1].cpu().numpy()[rows.cpu().numpy()])
        rows = rows[torch.from_numpy(np.random.default_rng(0).choice(ordered, _MOST_STORED, replace=False))]
    logits = logits[rows]
    truths: dict[Kind, Tensor | None] = {"scores": None, "labels": labels[rows]}
    return {kind: tuple(np.sort(_surprise(logits, labels.ndim == 2, truth)).tolist()) for kind, truth in truths.items()}


def _surprise(logits: Tensor, multilabel: bool, labels: Tensor | None) -> np.ndarray:
    """Rising with 1 − max p, or with 1 − p of the truth. Logs keep a confident network's cases apart."""
    if multilabel:
        signed = logits.amax(dim=1, keepdim=True) if labels is None else logits.where(labels, -logits)
        surprise = -torch.nn.functional.logsigmoid(signed.double()).sum(dim=1)
    else:
        log_p = log_probabilities(logits)
        surprise = -(log_p.amax(dim=1) if labels is None else log_p.gather(1, labels[:, None])[:, 0])
    return surprise.clamp(1e-15, 1e30).log().cpu().numpy().round(5)
