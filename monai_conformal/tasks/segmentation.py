"""The segmentation task: for each structure a possible mask, a size with its interval, presence and acceptance."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from math import exp, inf, isfinite, nan
from typing import Any, Self, get_args

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor

from monai_conformal.errors import InputError, by_position, listed
from monai_conformal.notes import Note
from monai_conformal.stats.findings import are_parts, beyond_thresholds, consistent, touches
from monai_conformal.stats.ranks import cases_needed, tail_rank
from monai_conformal.stats.risk import allowed_steps
from monai_conformal.stats.selection import fewest_selected, on_average_threshold
from monai_conformal.stored import Stored
from monai_conformal.tables.names import comparable
from monai_conformal.tables.table import Table
from monai_conformal.tasks import mask_inputs
from monai_conformal.tasks.base import Task, confidence_of, per_case, rows_named, strictest, title_of
from monai_conformal.tasks.mask_inputs import ArrayMaps, array_rows, structures_of
from monai_conformal.tasks.policy import Finding
from monai_conformal.tasks.records import (
    GOOD_ACCEPTED,
    MISSED_VOXELS,
    SIZE_COVERAGE,
    WRONGLY_ACCEPTED,
    Arrays,
    Loss,
    Measured,
    Observations,
    Promise,
    Result,
    Results,
    State,
    Structure,
    StructureResults,
    Thresholds,
    Where,
    rounded,
)
from monai_conformal.tasks.segmentation_policy import SegmentationPolicy, SizeUnit
from monai_conformal.tasks.truth import Truth, answer_columns, read_each, table_answers
from monai_conformal.tasks.voxels import (
    DICE,
    GROWTH,
    GROWTH_LEVELS,
    OWN_MISSED,
    PER_STRUCTURE,
    RANKS,
    SCALES,
    TRUE_SCORES,
    reduced,
)

_UNITS: tuple[SizeUnit, ...] = get_args(SizeUnit)  # in the order of a label's true sizes
_UCUM = {"pixels": "{pixels}", "mm2": "mm2", "mL": "mL"}
_ROUNDING = 1e-12


class StructureThresholds(Stored):
    """The possible mask starts at the score `possible_from`, and the size's `margin` is on the scale of log(1 + size).

    A mask is accepted if its certainty is above `accept_above`. None means never.
    """

    cases_with: NonNegativeInt
    possible_from: float | None
    margin: float | None
    accept_above: float | None = None


class MaskThresholds(Thresholds):
    structures: dict[str, StructureThresholds]


_NO_CASES = StructureThresholds(cases_with=0, possible_from=None, margin=None)
_UNKNOWN: Structure = {"size": None, "interval": None, "unit": "pixels", "accepted": False, "possible_from": None}


class Segmentation(Task[SegmentationPolicy, MaskThresholds]):
    """`classes` are the structures. Evidence and labels are the short rows that `voxels.reduced` gives."""

    policy_type = SegmentationPolicy
    thresholds_type = MaskThresholds

    @classmethod
    def of_table(
        cls, policy: SegmentationPolicy, table: Table, classes: Sequence[str] | None
    ) -> tuple[Self, Tensor, Truth]:
        found = classes or structures_of(policy, mask_inputs.table_structures(table))
        classes = tuple(classes or policy.class_names or found)  # a table's columns may have been moved
        evidence = mask_inputs.table_evidence(table, classes)
        answers = read_each(answer_columns(table_answers(table), policy.findings), len(table), table.where)
        truth = Truth(*mask_inputs.table_labels(table, classes, evidence, bool(answers)), answers)
        return cls.of_rows(policy, classes, evidence, table.where), evidence, truth

    @classmethod
    def of_arrays(cls, policy: SegmentationPolicy, given: Arrays, labels: Any) -> tuple[Self, Tensor, Truth]:
        cases = ArrayMaps(policy, given)
        evidence, label = array_rows(policy, cases, labels)
        policy = policy.model_copy(update={"activation": "softmax" if cases.is_softmax else "sigmoid"})
        return cls.of_rows(policy, cases.classes, evidence, by_position), evidence, Truth.of_labels(label)

    @classmethod
    def of_rows(cls, policy: SegmentationPolicy, classes: Sequence[str], evidence: Tensor, where: Where) -> Self:
        """The task for this evidence. Unless the policy has a unit, it is the best that every case can be given in."""
        lacking = dict(zip(_UNITS[1:], (evidence[:, : len(SCALES)] <= 0).T, strict=True))
        if policy.unit in lacking and lacking[policy.unit].any():
            raise InputError(
                f"{rows_named(lacking[policy.unit], where)}: no size in {policy.unit} is known, because that needs "
                f"{'volumes' if policy.unit == 'mL' else '2D images'} with a spacing. Set `unit: pixels` in the policy."
            )
        unit = policy.unit or next((unit for unit, rows in lacking.items() if not rows.any()), "pixels")
        task = cls(policy.model_copy(update={"unit": unit}), structures_of(policy, classes))
        _ = task._members  # which checks the findings
        return task

    def table_evidence(self, table: Table) -> Tensor:
        return mask_inputs.table_evidence(table, self.classes)

    def array_evidence(self, given: Arrays) -> Tensor:
        rows = [reduced(maps).evidence for maps in ArrayMaps(self.policy, given, self.classes)]
        return torch.from_numpy(np.array(rows)).reshape(-1, self.width)

    def row_evidence(self, rows: Tensor, classes: Sequence[str]) -> Tensor:
        places = {comparable(name): place for place, name in enumerate(classes)}
        if set(places) != set(map(comparable, self.classes)):
            raise InputError(
                f"The scores are for {listed(classes)}, and the calibration for {listed(self.classes)}. Use the "
                f"calibration of this model."
            )
        parts = rows[:, len(SCALES) :].unflatten(1, (-1, len(PER_STRUCTURE)))
        parts = parts[:, [places[comparable(name)] for name in self.classes]]
        return torch.cat([rows[:, : len(SCALES)], parts.flatten(1)], dim=1).double()

    def read_labels(self, labels: Sequence[str], where: Where) -> Tensor:
        rows = np.zeros((len(labels), len(self.classes), TRUE_SCORES.stop))
        for row, label in enumerate(labels):
            parts = [*map(mask_inputs.read_label_text, label.split("|"))]
            if len(parts) != len(self.classes) or any(part is None for part in parts):
                raise InputError(f"{where(row)}: the label of a segmentation is a mask. Give its file.")
            rows[row] = parts
        return torch.from_numpy(rows)

    def labels(self, truth: Truth) -> list[list[str]]:
        return [[*map(mask_inputs.label_text, label)] for label in truth.label.cpu().numpy()]

    def label_of(self, value: Any) -> list[str]:
        raise InputError(
            "The label of a segmentation is a mask, which can be read only together with the model's scores."
        )

    def unscored(self, evidence: Tensor) -> Tensor:
        return ~evidence.isfinite().all(dim=1)

    @property
    def width(self) -> int:
        return len(SCALES) + len(PER_STRUCTURE) * len(self.classes)

    @property
    def structures(self) -> tuple[str, ...]:
        return self.classes

    @property
    def unit(self) -> SizeUnit:
        return self.policy.unit or "pixels"

    @property
    def unit_words(self) -> str:
        return self.unit.replace("2", "²")

    def fitter(self, evidence: Tensor, truth: Truth, ids: Sequence[str] | None) -> Callable[[Tensor], MaskThresholds]:
        policy, scores, answers = self.policy, self.finding_scores(evidence), self.answers(truth)
        errors = (self._true_sizes(truth.label).log1p() - self._sizes(evidence).log1p()).abs().cpu().numpy()
        labels, is_known = truth.label.cpu().numpy(), (truth.is_labelled & self.has_label).cpu().numpy()
        has_or_shows = (labels[..., 0] > 0) | (self._parts(evidence)[0] > 0).cpu().numpy()

        def of_structure(place: int, rows: np.ndarray) -> StructureThresholds:
            ranked = labels[rows[labels[rows, place, 0] > 0], place, TRUE_SCORES]
            below = allowed_steps(len(ranked), RANKS, policy.alpha, policy.confidence)
            measured = rows[~np.isnan(errors[rows, place])]
            # Cases rightly left empty have no error, and would shrink a rare structure's intervals to a point.
            # Without them the margin only grows, so the promise over all cases still holds.
            own = errors[measured[has_or_shows[measured, place]], place]
            has_enough = len(own) and len(measured) >= cases_needed(policy.alpha, policy.confidence)
            j = max(1, tail_rank(len(own), policy.alpha, policy.confidence)) if has_enough else 0
            return StructureThresholds(
                cases_with=len(ranked),
                possible_from=None if below is None else float(np.partition(ranked.ravel(), below)[below]),
                margin=float(np.partition(own, -j)[-j]) if j else None,
            )

        def fit(rows: Tensor) -> MaskThresholds:
            known = (places := rows.cpu().numpy())[is_known[places]]
            return MaskThresholds(
                group={},
                cases=len(known if self.has_label else rows),
                structures={name: of_structure(place, known) for place, name in enumerate(self.classes)},
                findings=self._fit_findings(scores[rows], answers[rows]),
            )

        return fit

    def most_cautious(self, parts: Sequence[MaskThresholds]) -> MaskThresholds:
        """Nothing is accepted, since a stricter threshold need not keep the share of bad masks."""
        structures = {
            name: StructureThresholds(
                cases_with=min(part.structures[name].cases_with for part in parts),
                possible_from=strictest(min, (part.structures[name].possible_from for part in parts)),
                margin=strictest(max, (part.structures[name].margin for part in parts)),
            )
            for name in self.classes
        }
        cases = min(part.cases for part in parts)
        return MaskThresholds(group={}, cases=cases, structures=structures, findings=self._cautious_findings(parts))

    def with_predictive_values(
        self,
        thresholds: MaskThresholds,
        evidence: Tensor,
        truth: Truth,
        ids: Sequence[str] | None,
        samples: Sequence[Tensor],
    ) -> MaskThresholds:
        """Also sets the threshold for accepting masks, which bounds a predictive value too."""
        thresholds = super().with_predictive_values(thresholds, evidence, truth, ids, samples)
        if not (accept := self.policy.accept) or not self.has_label:
            return thresholds
        voxels, _, certainty = self._parts(evidence)
        structures, is_bad = {}, truth.label[..., DICE] < accept.dice
        for place, name in enumerate(self.classes):
            eligible = [rows & truth.is_labelled & (voxels[:, place] > 0) for rows in samples]
            parts = [(certainty[rows, place], is_bad[rows, place]) for rows in eligible]
            above = on_average_threshold(parts, accept.fdr, 0, fewest_selected(accept.fdr))
            structures[name] = thresholds.structures[name].model_copy(update={"accept_above": above})
        return thresholds.model_copy(update={"structures": structures})

    def possible_from(self, thresholds: MaskThresholds | None) -> list[float | None]:
        return [own.possible_from for own in self._each(thresholds)]

    def decide(
        self, evidence: Tensor, ids: Sequence[str] | None, thresholds: Sequence[MaskThresholds | None], index: Tensor
    ) -> Results:
        evidence = evidence.double().masked_fill(self.unscored(evidence)[:, None], nan)
        rows = [[(one.possible_from, one.margin, one.accept_above) for one in self._each(own)] for own in thresholds]
        lowest, margin, above = per_case(rows, index).unbind(2)  # None becomes NaN
        (voxels, _, certainty), sizes = self._parts(evidence), self._sizes(evidence)
        middle, reach = sizes.log1p(), margin * (1 + _ROUNDING) + _ROUNDING * sizes.log1p()
        intervals = torch.stack([(middle - reach).expm1().clamp(min=0), (middle + reach).expm1()], dim=2)
        table = per_case([*map(self._finding_row, thresholds)], index)
        ruled_in, ruled_out = beyond_thresholds(self.finding_scores(evidence), table[:, ::2], table[:, 1::2])
        members = self._members.to(evidence.device)
        ruled_in = ruled_in & touches(intervals[..., 1] != 0, members)
        ruled_out = consistent(ruled_in, ruled_out, voxels > 0, self._included.to(evidence.device))[1]
        structures = StructureResults(sizes, intervals, lowest, (certainty > above) & (voxels > 0))
        return Results(ruled_in.narrow(1, 0, 0), ruled_in, ruled_out, evidence, structures=structures)

    def results(self, batch: Results, rows: Sequence[int]) -> list[Result]:
        assert batch.structures is not None
        columns = (batch.ruled_in, batch.ruled_out, *batch.structures)
        return [
            self._result(
                {name: self._structure(*values) for name, *values in zip(self.classes, *parts, strict=True)},
                self._states(ruled_in, ruled_out),
            )
            for ruled_in, ruled_out, *parts in zip(*(each[list(rows)].tolist() for each in columns), strict=True)
        ]

    def _structure(self, size: float, interval: list[float], lowest: float, accepted: bool) -> Structure:
        return {
            "size": size if isfinite(size) else None,
            "interval": interval if isfinite(interval[1]) else None,
            "unit": self.unit,
            "accepted": accepted,
            "possible_from": lowest if isfinite(lowest) else None,
        }

    def unscored_result(self, result: Result) -> Result:
        return replace(result, structures={name: _UNKNOWN | {"unit": self.unit} for name in self.classes})

    def as_batch(self, results: Sequence[Result]) -> Results:
        each = [result.structures.get(name, _UNKNOWN) for result in results for name in self.classes]
        rows = [
            (one["size"], *(one["interval"] or (None, None)), one["possible_from"], one["accepted"]) for one in each
        ]
        table = torch.from_numpy(np.array(rows, np.float64)).reshape(len(results), len(self.classes), 5)
        structures = StructureResults(table[..., 0], table[..., 1:3], table[..., 3], table[..., 4] > 0)
        ruled_in, ruled_out = self._in_state(results, "ruled_in"), self._in_state(results, "ruled_out")
        return Results(ruled_in.narrow(1, 0, 0), ruled_in, ruled_out, torch.empty(0), structures=structures)

    def combine(self, results: Sequence[Result]) -> Result:
        """Two series may show one organ twice, or half of it each, so a study has no sizes of its own."""
        batch = self.as_batch(results)
        states = self._states(batch.ruled_in.all(dim=0).tolist(), batch.ruled_out.all(dim=0).tolist())
        order = ["highly_confident", "cautionary", "uncertain", "non_diagnostic"]
        each = [self._result(result.structures, states).confidence for result in results]
        return Result((), states, max(each, key=order.index), None)

    def without_rule_outs(self, result: Result) -> Result:
        """What lies outside a possible mask or an interval would read as ruled out, so there are none."""
        bare = {name: _UNKNOWN | {"size": one["size"], "unit": one["unit"]} for name, one in result.structures.items()}
        ruled_out = [name for name, state in result.findings.items() if state == "ruled_out"]
        return self.withdrawn(replace(result, structures=bare, possible=result.possible.withdrawn()), ruled_out)

    def withdrawn(self, result: Result, findings: Sequence[str]) -> Result:
        batch, stays = self.as_batch([result]), torch.tensor([name not in findings for name in self.findings]).bool()
        nothing = torch.zeros(1, len(self.classes))
        ruled_out = consistent(batch.ruled_in, batch.ruled_out & stays, nothing, self._included)[1]
        states = self._states((batch.ruled_in & stays)[0].tolist(), ruled_out[0].tolist())
        return replace(self._result(result.structures, states), masks=result.masks, possible=result.possible)

    def notes(self, result: Result, thresholds: MaskThresholds) -> list[Note]:
        if not self.has_label:
            return []
        each, needed = thresholds.structures.items(), cases_needed(self.policy.alpha, self.policy.confidence)
        lacking = {
            "no_possible_mask": [name for name, own in each if own.possible_from is None],
            "never_accepted": [name for name, own in each if self.policy.accept and own.accept_above is None],
        }
        notes = [Note(code, structures=self._titles(names), needed=needed) for code, names in lacking.items() if names]
        is_unmeasured = any(one["size"] is None for one in result.structures.values())
        return [*notes, *[Note("no_spacing", unit=self.unit_words)] * is_unmeasured]

    def observations(self, result: Result) -> Observations:
        """Readers are not shown a size without its interval, nor a finding that contains a ruled-in one."""
        findings = self._observed_findings(result)
        if not (self.has_label and result.structures):
            return Observations(findings, (), "", (), ())
        lines, measurements, words = [], [], self.unit_words
        for name, one in result.structures.items():
            title = self.class_title(name)
            if one["size"] is None or one["interval"] is None:
                lines.append(Note("no_size", structure=title))
                continue
            size, low, high = rounded(one["size"], one["interval"][0], one["interval"][1], (), self.unit == "pixels")
            code, verdict = self.policy.entry(name).code, ("accepted" if one["accepted"] else "unaccepted")
            measurements.append(Measured(name, title, code, _UCUM[self.unit], words, size, low, high, ()))
            numbers = {"size": f"{size:f}", "low": f"{low:f}", "high": f"{high:f}", "unit": words}
            lines.append(Note(f"size_{verdict}" if self.policy.accept else "size", structure=title, **numbers))
        return Observations(findings, (), "Structures", tuple(lines), (), tuple(measurements))

    @property
    def policy_findings(self) -> Mapping[str, Finding]:
        return self.policy.findings

    def class_title(self, name: str) -> str:
        return title_of(name, self.policy.entry(name).title, self.policy.entry(name).code)

    def finding_scores(self, evidence: Tensor) -> Tensor:
        outside = ~self._members.to(evidence.device)
        return self._parts(evidence.double())[1][:, None].masked_fill(outside, -inf).amax(dim=2)

    def has_findings(self, label: Tensor) -> Tensor:
        return touches(label[..., 0] > 0, self._members.to(label.device))

    def parts(self, finding: str) -> tuple[str, ...]:
        included = are_parts(self._included)[list(self.findings).index(finding)].tolist()
        return tuple(name for name in compress(self.findings, included) if name != finding)

    def promises(self, thresholds: MaskThresholds | None) -> list[Promise]:
        alpha, accept, cases = self.policy.alpha, self.policy.accept, thresholds.cases if thresholds else 0
        promises = [
            Promise(Loss(loss, structure=name), rate, count, threshold is not None, loss)
            for name, own in zip(self.classes, self._each(thresholds), strict=True)
            for loss, rate, count, threshold in (
                (MISSED_VOXELS, alpha, own.cases_with, own.possible_from),
                (SIZE_COVERAGE, alpha, cases, own.margin),
                (WRONGLY_ACCEPTED, accept and accept.fdr, cases, own.accept_above),
            )
            if rate and self.has_label
        ]
        return promises + super().promises(thresholds)

    def promise_fields(self) -> dict[str, str]:
        return {"dice": f"{self.policy.accept.dice:g}"} if self.policy.accept else {}

    def remarks(self, thresholds: MaskThresholds) -> list[str]:
        margins = {name: own.margin for name, own in thresholds.structures.items() if own.margin is not None}
        factors = (f"{exp(margin):.3g} for {name}" for name, margin in margins.items())
        sizes = f"Sizes are in {self.unit_words}, and 1 + size holds within a factor of {listed(factors)}."
        return [sizes] * bool(margins) + self._why_never_accepted(thresholds)

    def _why_never_accepted(self, thresholds: MaskThresholds) -> list[str]:
        never = [name for name, own in thresholds.structures.items() if own.accept_above is None]
        if not (never and self.has_label and (accept := self.policy.accept)):
            return []
        needed = fewest_selected(accept.fdr)
        if thresholds.cases < needed:
            remedy = f"the group has {thresholds.cases:,} of the {needed:,} cases needed. Add cases, or raise"
        else:
            remedy = (
                f"that needs {needed:,} or more cases in which the model's mask is confident and nearly always good. "
                "Add cases, or, preferably with new ones, lower `accept.dice` or raise"
            )
        return [f"No mask of {listed(never)} is accepted: {remedy} `accept.fdr`."]

    def structure_losses(self, batch: Results, truth: Truth) -> dict[str, Tensor]:
        """The share of missed voxels is an upper bound, from the ranked scores and what the model's mask misses."""
        assert batch.structures is not None
        label, known, (_, intervals, lowest, accepted) = truth.label, truth.is_labelled[:, None], batch.structures
        missed = (label[..., TRUE_SCORES] < lowest[..., None]).double().mean(dim=2).minimum(label[..., OWN_MISSED])
        sizes = self._true_sizes(label)
        wrong_among = {
            MISSED_VOXELS: (missed, label[..., 0] > 0),
            SIZE_COVERAGE: ((sizes < intervals[..., 0]) | (sizes > intervals[..., 1]), known),
        }
        if self.policy.accept:
            is_bad = label[..., DICE] < self.policy.accept.dice
            wrong_among[WRONGLY_ACCEPTED] = (is_bad, accepted)
            wrong_among[GOOD_ACCEPTED] = (~accepted, ~is_bad & (label[..., 0] > 0))
        return {name: wrong.double().where(among & known, nan) for name, (wrong, among) in wrong_among.items()}

    def structure_figures(self, batch: Results, truth: Truth) -> dict[str, Tensor]:
        assert batch.structures is not None
        label, known, own = truth.label, truth.is_labelled[:, None], batch.structures
        has_it = known & (label[..., 0] > 0)
        return {
            "true_size": self._true_sizes(label).where(has_it, nan),
            "dice": label[..., DICE].where(has_it, nan),
            "missed_by_own_mask": label[..., OWN_MISSED].where(has_it, nan),
            "growth": _growth(label[..., GROWTH], own.possible_from),
            "size_factor": _reach(own),
            "accepted": own.accepted.double(),
        }

    def sizes(self, batch: Results) -> Tensor:
        """The mean factor by which a size's upper bound exceeds it, or NaN where there is none."""
        assert batch.structures is not None
        return _reach(batch.structures).nanmean(dim=1)

    def drift_scores(self, evidence: Tensor, label: Tensor | None) -> Tensor:
        """One minus the mean certainty, or the mean Dice."""
        return 1 - (self._parts(evidence.double())[2] if label is None else label[..., DICE]).mean(dim=1)

    @cached_property
    def _members(self) -> Tensor:
        """(findings, structures)"""
        places = {comparable(name): place for place, name in enumerate(self.classes)}
        members = torch.zeros(len(self.findings), len(places), dtype=torch.bool)
        for row, name in enumerate(self.findings):
            names = self.policy.findings[name].classes or (name,)
            if unknown := [one for one in names if comparable(one) not in places]:
                raise InputError(
                    f"The finding {name} is for {listed(unknown)}, but the structures are {listed(self.classes, 20)}. "
                    "Give the finding `classes` from among these structures."
                )
            members[row, [places[comparable(one)] for one in names]] = True
        return members

    @cached_property
    def _included(self) -> Tensor:
        """`_members`, and the structures that lie within those by their `values`, as a tumour does in its kidney."""
        values = [{*(self.policy.entry(name).values or (place,))} for place, name in enumerate(self.classes, 1)]
        rows = ([*compress(values, row)] for row in self._members.tolist())
        within = [[own <= whole for own in values] for whole in (set().union(*parts) for parts in rows)]
        return torch.tensor(within, dtype=torch.bool).reshape(self._members.shape)

    @cached_property
    def _findings_of(self) -> dict[str, list[str]]:
        """By structure, the findings whose rule-out rules it out too."""
        columns = zip(self.classes, self._included.T.tolist(), strict=True)
        return {name: [*compress(self.findings, column)] for name, column in columns}

    def _each(self, thresholds: MaskThresholds | None) -> list[StructureThresholds]:
        return [thresholds.structures[name] if thresholds else _NO_CASES for name in self.classes]

    def _parts(self, evidence: Tensor) -> tuple[Tensor, ...]:
        """Each of `PER_STRUCTURE`, as (cases, structures)."""
        return torch.unbind(evidence[:, len(SCALES) :].unflatten(1, (-1, len(PER_STRUCTURE))), 2)

    def _sizes(self, evidence: Tensor) -> Tensor:
        """NaN for a case without a spacing."""
        voxels, place = self._parts(evidence)[0], _UNITS.index(self.unit)
        scale = evidence[:, place - 1, None]
        return (voxels * scale).where(scale > 0, nan) if place else voxels

    def _true_sizes(self, label: Tensor) -> Tensor:
        return label[..., _UNITS.index(self.unit)]

    def _titles(self, names: Sequence[str]) -> str:
        return listed(map(self.class_title, names), 20)

    def _result(self, structures: dict[str, Structure], findings: dict[str, State]) -> Result:
        """Only a gate or a finding can make a result sure. A mask that is shown and not accepted leaves it open.

        Nor is a result sure with an empty mask, which is never accepted, unless its structure is ruled out.
        """
        shown = [one for one in structures.values() if one["size"] != 0 and self.has_label]
        undetermined = sum(findings[name] == "undetermined" for name in self.findings)
        left_open = undetermined + sum(not one["accepted"] for one in shown)
        can_be_sure = bool(self.findings or shown) and all(one["possible_from"] is not None for one in shown)
        empty = (name for name, one in structures.items() if one["size"] == 0 and self.has_label)
        can_be_sure &= all(any(findings[own] == "ruled_out" for own in self._findings_of[name]) for name in empty)
        confidence = confidence_of(can_be_sure and not left_open, left_open if self.policy.accept else undetermined)
        return Result((), findings, confidence, None, structures=structures)


def _reach(structures: StructureResults) -> Tensor:
    return (structures.intervals[..., 1] / structures.sizes).where(structures.sizes > 0, nan)


def _growth(counts: Tensor, lowest: Tensor) -> Tensor:
    """The possible mask's size over the model's mask's, interpolated between `GROWTH_LEVELS`. NaN if unknown."""
    depths, depth = -counts.new_tensor(GROWTH_LEVELS[1:]), (-lowest).clamp(min=0)
    after = torch.searchsorted(depths, depth.nan_to_num().contiguous()).clamp(1, len(depths) - 1)
    low, high = (counts[..., 1:].gather(2, place[..., None])[..., 0].log() for place in (after - 1, after))
    share = (depth - depths[after - 1]) / (depths[after] - depths[after - 1])
    return (low.lerp(high, share).exp() / counts[..., 0]).where((counts[..., 0] > 0) & (share <= 1), nan)
