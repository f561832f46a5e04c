"""The gate, its file, and how it is fitted and calibrated."""

import sys
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeInt, model_validator

from monai_conformal.calibration.cases import one_row_each, patients_of
from monai_conformal.calibration.scope import MODALITY, Scope
from monai_conformal.errors import InputError
from monai_conformal.gate.advice import NO_RETRIES, remedies
from monai_conformal.gate.alignment import judge
from monai_conformal.gate.drafts import Draft, Inputs, as_drafts
from monai_conformal.gate.eligibility import LABELER, LEGIBILITY, Examined, Examiner, Ranges, groups_of, ranges_of
from monai_conformal.gate.labelers.rules import EARLIER_FINGERPRINTS, is_legible
from monai_conformal.gate.policy import GatePolicy, as_gate_policy
from monai_conformal.gate.predictors import Predictor, fit_predictor
from monai_conformal.gate.similarity import Floats
from monai_conformal.stats.hashing import stable_uniform
from monai_conformal.stats.selection import benjamini_hochberg, count_at_least, on_average_threshold, stream_threshold
from monai_conformal.stored import Stored, StoredFile, in_lines
from monai_conformal.tables.frames import TableSource
from monai_conformal.tables.groups import Group, as_columns, check_group_count, group_key, group_name
from monai_conformal.tables.names import as_text
from monai_conformal.tables.table import header_key, naming

Rows = NDArray[np.int64]

SMALLEST_BATCH = 100  # for Benjamini-Hochberg
BELOW_ALL_SCORES = -sys.float_info.max  # JSON has no infinity

_FOLDS = 5
_FEWEST_TO_FIT = 10
_FEWEST_FOR_OWN_RANGE = 100
_LEGIBLE_SHARE = 0.95


class GroupGate(Stored):
    """What one group's eligible calibration drafts gave.

    A `threshold` of None releases nothing. One found with a confidence releases from that score on, and one of the
    on-average rule strictly above it.
    """

    group: Group
    cases: NonNegativeInt
    bad_scores: tuple[float, ...]
    threshold: float | None
    good_scores: tuple[float, ...] | None = None  # since version 2, as is a batch gate's threshold

    def uses_threshold(self, policy: GatePolicy, drafts: int) -> bool:
        """For so many eligible drafts at once. Over small batches, Benjamini-Hochberg lets too many bad ones pass."""
        return policy.mode == "stream" or (drafts < SMALLEST_BATCH and self.good_scores is not None)

    def passes(self, policy: GatePolicy, scores: Floats) -> NDArray[np.bool_]:
        threshold = np.inf if self.threshold is None else self.threshold
        return scores >= threshold if policy.stream_confidence else scores > threshold

    def select(self, policy: GatePolicy, scores: Floats) -> tuple[NDArray[np.bool_], Floats | None]:
        """Which of the group's eligible drafts are released, and in batch mode their p-values."""
        if policy.mode == "stream":
            return self.passes(policy, scores), None
        numerators = 1 + count_at_least(torch.tensor(self.bad_scores, dtype=torch.float64), torch.from_numpy(scores))
        p_values = numerators.numpy() / (self.cases + 1)
        if self.uses_threshold(policy, len(scores)):
            return self.passes(policy, scores), p_values
        return benjamini_hochberg(numerators, self.cases + 1, policy.fdr).numpy(), p_values


class Gate(StoredFile):
    """A predictor of whether a draft is good, with release thresholds per group for one drafter.

    `calibrate_gate` makes a gate and `apply_gate` uses it. `save` writes it as JSON and `load` reads it. The file
    holds no report text and no patient identifier. Print a gate to see whether it is open for each group.

    Attributes:
        id: a short hash of the content, by which reports identify the gate.
        policy: the gate policy that it was calibrated with. Each key of the policy file is an attribute.

    Example:
        >>> from tempfile import TemporaryDirectory
        >>> known = [Draft(str(n), "No effusion.", score=n / 500, aligned=n >= 100) for n in range(500)]
        >>> gate = calibrate_gate({"fdr": 0.1}, known)
        >>> with TemporaryDirectory() as folder:
        ...     gate.save(f"{folder}/gate.json")
        ...     Gate.load(f"{folder}/gate.json").id == gate.id
        True
    """

    format: Literal["gate"]
    format_version: Literal[1, 2]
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
    ranges: Ranges = ()  # of the features. Version 1 has none, nor has a gate of very few drafts
    scope: Scope | None = None  # of the drafted images, where no classifier's calibration has one

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        width = len(self.predictor.weights) if self.predictor else 1
        parts_fit = all(tuple(part.group) == self.policy.attributes for part in self.groups)
        widths = {width, len(self.ranges) or width}
        if widths != {len(self.features)} or self.inputs.score == bool(self.predictor) or not parts_fit:
            raise ValueError("its parts don't fit each other")
        return self

    @cached_property
    def by_group(self) -> dict[tuple[str, ...], GroupGate]:
        return {group_key(part.group): part for part in self.groups}

    def __repr__(self) -> str:
        """Whether it is open for each group, in a few lines."""
        policy = self.policy
        kind = f"with {confidence:g} confidence" if (confidence := policy.stream_confidence) else "on average"
        closed = "closed" if policy.mode == "stream" else f"closed for batches of under {SMALLEST_BATCH}"
        return in_lines(
            f"Gate {self.id}: {policy.mode} mode, at most {policy.fdr:g} of released drafts bad {kind}",
            (
                f"{group_name(own.group)}: {own.cases:,} drafts calibrate, {len(own.bad_scores):,} of them bad; "
                + (closed if own.threshold is None else "open")
                for own in self.groups
            ),
        )

    __str__ = __repr__

    def advice(self) -> list[str]:
        """Say what would open the gate for each group that has no release threshold.

        The advice may name `confidence: on_average`, the lowest `fdr` up to 50% at which that rule finds a threshold,
        and a rough estimate of how many reference reports would be enough. Trying one change after another until
        the gate opens voids its guarantee, so choose one and calibrate once.

        Returns:
            The sentences that `gate calibrate` prints. The list is empty if the gate is open for every group.

        Example:
            >>> known = [Draft(str(n), "No effusion.", score=n, aligned=True) for n in range(20)]
            >>> calibrate_gate({"fdr": 0.1, "confidence": "on_average"}, known).advice()[0]
            'With `fdr: 0.2`, 20 of these 20 drafts would pass.'
        """
        calibrating = sum(own.cases for own in self.groups)
        per_case = (calibrating + self.fitting_cases + self.ineligible) / max(calibrating, 1)
        lines = [
            f"For {group_name(own.group)}: {remedy}" if own.group else remedy
            for own in self.groups
            if own.threshold is None and own.good_scores is not None
            for remedy in remedies(self.policy, own.bad_scores, own.good_scores, own.cases * per_case)
        ]
        if (
            any(own.threshold is None and own.good_scores is None for own in self.groups)
            and self.policy.mode == "stream"
        ):
            lines.append(
                "To learn what would open the gate, run `monai-conformal gate calibrate` on its draft table again."
            )
        return [*lines, NO_RETRIES] if lines else []

    def examiner(self) -> Examiner:
        """Opens the labeler and the entailment model. Refuses others than the calibration's, unless it is outdated.

        :meta private:
        """
        by_labels = not (self.given_verdicts or self.policy.alignment)
        examiner = Examiner.of(self.policy, self.inputs, by_labels=by_labels, of_reports=LEGIBILITY in self.tools)
        if self.inputs.score and LABELER in self.tools and examiner.labeler:  # it judged the drafts without a verdict
            examiner = replace(examiner, tools=examiner.tools | {LABELER: examiner.labeler.fingerprint})
        for tool, fingerprint in examiner.tools.items():
            if tool != LEGIBILITY and self.tools.get(tool) not in (fingerprint, None, *EARLIER_FINGERPRINTS):
                raise InputError(
                    f"The gate was calibrated with the {tool} {self.tools.get(tool)}, not with {fingerprint}. "
                    "Restore that one, or calibrate the gate again."
                )
        return examiner

    @property
    def is_outdated(self) -> bool:
        """Whether its drafts were read by rules that have since been corrected. Then its bound is void.

        :meta private:
        """
        return not self.examiner().tools.items() <= self.tools.items()


def as_gate(gate: Gate | Path | str) -> Gate:
    return gate if isinstance(gate, Gate) else Gate.load(gate)


def scores_of(predictor: Predictor | None, features: Floats) -> Floats:
    return predictor(features) if predictor else features[:, 0].copy()


@dataclass(frozen=True)
class Referenced:
    """Calibration drafts with their features, their verdicts and their patients."""

    examiner: Examiner
    examined: Examined
    aligned: NDArray[np.bool_]
    rows: Rows  # those that count
    patients: list[str]

    @classmethod
    def of(cls, policy: GatePolicy, drafts: Sequence[Draft]) -> Self:
        if not drafts:
            raise InputError("There are no drafts to calibrate on.")
        ids = [str(draft.id) for draft in drafts]
        if len(set(ids)) < len(ids):
            raise InputError("Two drafts have the same id. Remove repeated ones, or give each its own id.")
        patients = patients_of(ids, [as_text(draft.patient_id) for draft in drafts])
        # Before the ineligible are removed, so that a patient's draft is any of theirs and not their best.
        rows = np.array(one_row_each(ids, patients) if policy.one_per_patient else range(len(ids)))
        inputs = Inputs.of(drafts)
        by_labels = not policy.alignment and any(draft.aligned is None for draft in drafts)
        examiner = Examiner.of(policy, inputs, by_labels=by_labels)
        check_group_count(groups_of(policy, drafts)[1])  # before the labelling, which is slow
        aligned = np.array(judge(policy, examiner.labeler, drafts))
        if not by_labels and _are_reports(policy, [draft.text for draft in compress(drafts, aligned)]):
            examiner = Examiner.of(policy, inputs, by_labels=False, of_reports=True)
        examined = examiner(drafts)
        if (faults := Counter(filter(None, examined.faults))).total() > len(drafts) / 2:
            warnings.warn(
                f"{faults.total():,} of {len(drafts):,} drafts are ineligible, most often for this reason: "
                f"{faults.most_common(1)[0][0]}",
                stacklevel=3,
            )
        return cls(examiner, examined, aligned, rows, patients)

    def fitting_share(self, policy: GatePolicy) -> float:
        if self.examiner.inputs.score:
            return (policy.fitting_share or 0.3) if policy.stream_confidence else 0
        return policy.fitting_share or 0.5


def _are_reports(policy: GatePolicy, good_texts: Sequence[str]) -> bool:
    """Whether a gate that no labeler judges for is one for chest reports, going by its good drafts."""
    if not good_texts or (policy.labeler and policy.labeler.name == "none"):
        return False
    return sum(map(is_legible, good_texts)) >= _LEGIBLE_SHARE * len(good_texts)


@dataclass(frozen=True)
class FittedSplit:
    """Ranges and a predictor from the fitting rows. With a confidence, their own scores are out of fold."""

    cases: Referenced
    ranges: Ranges
    eligible: NDArray[np.bool_]  # of all drafts, under these ranges
    predictor: Predictor | None
    fitting: Rows
    calibrating: Rows
    scores: Floats

    @classmethod
    def of(cls, policy: GatePolicy, cases: Referenced, rows: Rows, draws: Floats) -> Self:
        """`draws` has a number in [0, 1) for every draft, the same for one patient's."""
        features, aligned, eligible = cases.examined.features, cases.aligned, cases.examined.eligible
        distinct, places = np.unique(draws[rows], return_inverse=True)
        aside = places < round(cases.fitting_share(policy) * len(distinct))
        fitting = rows[aside & eligible[rows]]
        ranges: Ranges = ()
        if len(fitting) >= _FEWEST_TO_FIT:  # apart from the calibration drafts, which new ones must resemble
            ranges = ranges_of(features[fitting])
        elif not aside.any() and eligible[rows].sum() >= _FEWEST_FOR_OWN_RANGE:
            ranges = ranges_of(features[rows[eligible[rows]]])
        eligible = cases.examined.within(ranges).eligible
        calibrating = rows[~aside & eligible[rows]]
        predictor = None
        if not cases.examiner.inputs.score:
            predictor = fit_predictor(policy.predictor, features[fitting], aligned[fitting])
        scores = np.full(len(features), np.nan)
        scores[eligible] = scores_of(predictor, features[eligible])
        if predictor and policy.stream_confidence:
            folds = places[aside & eligible[rows]] % _FOLDS
            for held, others in ((fitting[folds == fold], fitting[folds != fold]) for fold in range(_FOLDS)):
                scores[held] = fit_predictor(policy.predictor, features[others], aligned[others])(features[held])
        return cls(cases, ranges, eligible, predictor, fitting, calibrating, scores)

    def group_gate(self, policy: GatePolicy, number: int) -> GroupGate:
        examined = self.cases.examined
        fitting, calibrating = (
            (torch.from_numpy(self.scores[own]), torch.from_numpy(~self.cases.aligned[own]))
            for own in (rows[examined.group_index[rows] == number] for rows in (self.fitting, self.calibrating))
        )
        scores, is_bad = calibrating
        if confidence := policy.stream_confidence:
            threshold = stream_threshold(fitting, calibrating, policy.fdr, confidence)
        else:
            threshold = on_average_threshold([calibrating], policy.fdr, BELOW_ALL_SCORES, policy.drafts_needed)
        return GroupGate(
            group=examined.groups[number],
            cases=len(scores),
            bad_scores=scores[is_bad].sort().values.tolist(),
            threshold=threshold,
            good_scores=scores[~is_bad].sort().values.tolist(),
        )


def calibrate_gate(
    policy: GatePolicy | Mapping[str, Any] | Path | str, drafts: "Sequence[Draft] | TableSource"
) -> Gate:
    """Fit and calibrate a gate, so that at most the share `fdr` of the drafts that it releases is bad.

    The method is Conformal Alignment (Gui, Jin and Ren, 2024). The drafts must come from patients that the drafter
    was not trained on.

    Args:
        policy: the path of a gate policy file, or a mapping with the same keys.
        drafts: a sequence of `Draft`, or a draft table as a DataFrame or a path. Each draft needs its `reference`
            or `aligned`.

    Returns:
        The `Gate`. It releases nothing for a group with too few good drafts, and `Gate.advice` says what would help.

    Raises:
        InputError: if the policy or the table is not valid, ids repeat, or the drafts were not all made in one way.

    Example:
        >>> known = [Draft(str(n), "No effusion.", score=n / 500, aligned=n >= 100) for n in range(500)]
        >>> gate = calibrate_gate({"fdr": 0.1, "mode": "batch"}, known)
        >>> gate.policy.fdr, gate.rows
        (0.1, 500)
    """
    policy = as_gate_policy(policy)
    given = as_drafts(drafts, referenced=True)
    with naming(drafts):
        cases = Referenced.of(policy, given)
    examined = cases.examined
    split = FittedSplit.of(policy, cases, cases.rows, stable_uniform(cases.patients, "gate").numpy())
    if split.predictor and len(split.fitting) < _FEWEST_TO_FIT:
        warnings.warn(
            f"Only {len(split.fitting)} eligible drafts fit the predictor, which is too few. Add more drafts.",
            stacklevel=2,
        )
    return Gate(
        format="gate",
        format_version=2,
        policy=policy,
        inputs=cases.examiner.inputs,
        tools=cases.examiner.tools,
        features=examined.names,
        predictor=split.predictor,
        given_verdicts=any(draft.aligned is not None for draft in given),
        rows=len(given),
        ineligible=int((~split.eligible[cases.rows]).sum()),
        fitting_cases=len(split.fitting),
        groups=tuple(split.group_gate(policy, number) for number in range(len(examined.groups))),
        ranges=split.ranges,
        scope=_scope_of(given),
    )


def _scope_of(drafts: Sequence[Draft]) -> Scope | None:
    told = [draft.attributes for draft in drafts if draft.text and MODALITY in map(header_key, draft.attributes)]
    return Scope.of(as_columns(told), len(told)) if told else None
