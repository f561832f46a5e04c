"""The fitted gate, and its file."""

from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeInt, model_validator

from monai_conformal.alignment.examining import Examiner
from monai_conformal.alignment.inputs import Inputs
from monai_conformal.alignment.policy import GatePolicy
from monai_conformal.alignment.predictors import Predictor
from monai_conformal.alignment.similarity import Floats
from monai_conformal.calibration.groups import Group, group_key
from monai_conformal.errors import InputError
from monai_conformal.stats.selection import benjamini_hochberg, count_at_least
from monai_conformal.stored import Stored, StoredFile


class GroupGate(Stored):
    """What one group's eligible calibration drafts gave. Only stream mode has a `threshold`, and None means never."""

    group: Group
    cases: NonNegativeInt
    bad_scores: tuple[float, ...]
    threshold: float | None

    def select(self, policy: GatePolicy, scores: Floats) -> tuple[NDArray[np.bool_], Floats | None]:
        """Which of the group's eligible drafts are released, and in batch mode their p-values."""
        if policy.mode == "stream":
            return scores >= (np.inf if self.threshold is None else self.threshold), None
        numerators = 1 + count_at_least(torch.tensor(self.bad_scores, dtype=torch.float64), torch.from_numpy(scores))
        return benjamini_hochberg(numerators, self.cases + 1, policy.fdr).numpy(), numerators.numpy() / (self.cases + 1)


class Gate(StoredFile):
    """A predictor of alignment, calibrated per group for one drafter. It holds no report text and no identifier."""

    format: Literal["gate"]
    format_version: Literal[1]
    policy: GatePolicy
    inputs: Inputs
    tools: dict[str, str]
    features: tuple[str, ...]
    predictor: Predictor | None  # None with a ready score
    given_verdicts: bool  # whether the calibration drafts came with `aligned`
    rows: NonNegativeInt
    ineligible: NonNegativeInt
    fitting_cases: NonNegativeInt
    groups: tuple[GroupGate, ...]

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        width = len(self.predictor.weights) if self.predictor else 1
        parts_fit = all(tuple(part.group) == self.policy.attributes for part in self.groups)
        if width != len(self.features) or self.inputs.score == bool(self.predictor) or not parts_fit:
            raise ValueError("its parts don't fit each other")
        return self

    @cached_property
    def by_group(self) -> dict[tuple[str, ...], GroupGate]:
        return {group_key(part.group): part for part in self.groups}

    def examiner(self) -> Examiner:
        """Opens the labeler and the entailment model, and refuses others than those of the calibration."""
        examiner = Examiner.of(self.policy, self.inputs)
        for tool, fingerprint in examiner.tools.items():
            if fingerprint != self.tools.get(tool):
                raise InputError(
                    f"The gate was calibrated with the {tool} {self.tools.get(tool)}, not with {fingerprint}. "
                    "Restore that one, or calibrate the gate again."
                )
        return examiner


def as_gate(gate: Gate | Path | str) -> Gate:
    return gate if isinstance(gate, Gate) else Gate.load(gate)


def scores_of(predictor: Predictor | None, features: Floats) -> Floats:
    return predictor(features) if predictor else features[:, 0].copy()
