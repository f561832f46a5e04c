"""The regression task. Its evidence is an estimate, with a σ or two quantiles if the model gives them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import compress
from math import inf, isfinite, nan
from operator import and_
from typing import Any, Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from monai_conformal.errors import InputError, by_position, listed
from monai_conformal.notes import Note
from monai_conformal.stats.findings import beyond_thresholds, touches
from monai_conformal.stats.ranks import tail_rank
from monai_conformal.tables.groups import Columns, as_columns, as_list
from monai_conformal.tables.names import as_text, comparable, number_of
from monai_conformal.tables.table import Table, header_key, refuse_thousands
from monai_conformal.tasks.base import Task, as_tensor, confidence_of, per_case, rows_named, strictest, title_of
from monai_conformal.tasks.records import (
    Arrays,
    Loss,
    Measurand,
    Measured,
    Measurement,
    Observations,
    Promise,
    Result,
    Results,
    State,
    Thresholds,
    Where,
    rounded,
)
from monai_conformal.tasks.regression_policy import OUTPUTS, Cutoff, Output, RegressionPolicy
from monai_conformal.tasks.truth import Truth, answer_columns, finding_of, read_each, table_answers

_UNIT_WORDS = {"a": "years", "mo": "months", "wk": "weeks", "d": "days", "1": "", "deg": "degrees", "[hnsf'U]": "HU"}
_NAMES = get_args(Output)
_ROUNDING = 1e-14
_TENS = np.array([float(10**power) for power in range(23)])  # those that are exact


class IntervalThresholds(Thresholds):
    """`margin` is the threshold of the score, or None if the cases are too few."""

    margin: float | None


class Regression(Task[RegressionPolicy, IntervalThresholds]):
    """The label is a number, which the interval holds for 1 − α of the cases. `classes` name the outputs."""

    policy_type = RegressionPolicy
    thresholds_type = IntervalThresholds
    bare_keys = {"unit": "1"}  # noqa: RUF012

    @classmethod
    def of_table(
        cls, policy: RegressionPolicy, table: Table, classes: Sequence[str] | None
    ) -> tuple[Self, Tensor, Truth]:
        if not (names := classes or policy.outputs or [*filter(table.has, _NAMES)]):
            raise InputError(
                f"There is no column pred, only {listed(table.columns, 12)}. Name the model's estimate pred."
            )
        task = cls(policy, tuple(classes or _in_order(names)))
        columns = table_answers(table)
        refuse_thousands(table.with_commas(filter(table.has, ("label", *task.classes))))
        labels = table.numbers("label") if table.has("label") or not columns else np.full(len(table), nan)
        return task, task._read_outputs(table), task._truth_of(torch.from_numpy(labels), columns, table.where)

    @classmethod
    def of_arrays(cls, policy: RegressionPolicy, given: Arrays, labels: Any) -> tuple[Self, Tensor, Truth]:
        values, names = _named(given, policy.outputs)
        task = cls(policy, _in_order(names), () if tuple(names) in OUTPUTS else tuple(names))
        if given.classes is not None and policy.outputs and tuple(names) != policy.outputs:
            raise InputError(
                f"`classes` are {listed(names)}, but the policy's outputs are {listed(policy.outputs)}. Correct one of "
                f"them."
            )
        frame = labels.to_frame() if hasattr(labels, "to_frame") else labels
        has_answers = any(finding_of(str(name), policy.findings) for name in getattr(frame, "columns", ()))
        columns = as_columns(frame) if has_answers or isinstance(labels, Mapping) else {}
        if columns:
            labels = next((columns[name] for name in columns if header_key(name) == "label"), [None] * len(values))
        if isinstance(labels, Tensor) or getattr(getattr(labels, "dtype", None), "kind", "O") in "iuf":
            numbers = _widened(as_tensor(labels, "labels").cpu().flatten())
            if len(numbers) != len(values):
                raise InputError(f"labels must be a list with one value for each of the {len(values):,} cases.")
        else:
            numbers = _numbers([*map(as_text, as_list(np.ravel(labels), len(values), "labels"))], by_position)
        return task, task._arranged(values, names), task._truth_of(numbers, columns, by_position)

    def _truth_of(self, labels: Tensor, columns: Columns, where: Where) -> Truth:
        """An empty label is unknown, where there are answers for single findings."""
        answers, known = answer_columns(columns, self.policy_findings), ~labels.isnan()
        self._check(labels.where(known, self._bounds[0] if self.policy.range else 0) if answers else labels, where)
        return Truth(labels.nan_to_num(), known, read_each(answers, len(labels), where))

    def _check(self, labels: Tensor, where: Where) -> Tensor:
        if (empty := ~_is_finite(labels)).any():
            raise InputError(f"{rows_named(empty, where)}: the label is empty or infinite. Give a number.")
        if self.policy.range and (outside := (labels < self._bounds[0]) | (labels > self._bounds[1])).any():
            raise InputError(
                f"{rows_named(outside, where)}: the label is outside the policy's range. Correct the label or the "
                f"range."
            )
        return labels

    def table_evidence(self, table: Table) -> Tensor:
        refuse_thousands(table.with_commas(self.classes))
        return self._read_outputs(table)

    def _read_outputs(self, table: Table) -> Tensor:
        return torch.from_numpy(np.stack([table.numbers(name) for name in self.classes], axis=1))

    def array_evidence(self, given: Arrays) -> Tensor:
        return self._arranged(*_named(given, self.output_classes()))

    def _arranged(self, values: Tensor, names: Sequence[str]) -> Tensor:
        if _in_order(names) != self.classes:
            raise InputError(
                f"The outputs are {listed(names)}, but the calibration is for {listed(self.classes)}. Give those "
                f"outputs, or calibrate again."
            )
        arranged = values if tuple(names) == self.classes else values[:, [*map(names.index, self.classes)]]
        return arranged.to(torch.float64, copy=True)

    @property
    def measurand(self) -> Measurand:
        quantity, unit = self.policy.quantity, self.policy.unit
        title = title_of(quantity.name, quantity.title, quantity.code)
        return Measurand(title, unit, _UNIT_WORDS.get(unit, unit), self.policy.range)

    def output_classes(self) -> tuple[str, ...]:
        return self.policy.outputs or self.columns or self.classes

    def read_labels(self, labels: Sequence[str], where: Where) -> Tensor:
        return self._check(_numbers(labels, where), where)

    def labels(self, truth: Truth) -> list[list[str]]:
        return [[as_text(value)] for value in truth.label.tolist()]

    def label_of(self, value: Any) -> list[str]:
        cells = np.ravel(value.tolist() if isinstance(value, Tensor) else value).tolist()
        # A batch's single precision is lost when it is split into cases.
        singles = (isinstance(one, float) and torch.tensor(one, dtype=torch.float32).item() == one for one in cells)
        cells = [
            _widened(torch.tensor([one], dtype=torch.float32)).item() if is_single else one
            for one, is_single in zip(cells, singles, strict=True)
        ]
        return self.labels(self.truth([" | ".join(map(as_text, cells))], lambda _: f"The label {value!r:.40}"))[0]

    def unscored(self, evidence: Tensor) -> Tensor:
        """A case with an output that is not finite, or a σ that is not above 0."""
        unscored = ~reduce(and_, _is_finite(evidence).unbind(1))
        return unscored | ~(evidence[:, 1] > 0) if "sigma" in self.classes else unscored

    def fitter(
        self, evidence: Tensor, truth: Truth, ids: Sequence[str] | None
    ) -> Callable[[Tensor], IntervalThresholds]:
        errors, scores, answers = (
            self._errors(evidence, truth.label),
            self.finding_scores(evidence),
            self.answers(truth),
        )
        is_whole = self.has_label and bool(truth.is_labelled.all())

        def fit(rows: Tensor) -> IntervalThresholds:
            own = errors.index_select(0, rows if is_whole else rows[truth.is_labelled[rows] & self.has_label])
            j = tail_rank(len(own), self.policy.alpha, self.policy.confidence)
            return IntervalThresholds(
                group={},
                cases=len(own if self.has_label else rows),
                margin=float(np.partition(own.cpu().numpy(), -j)[-j]) if j else None,
                findings=self._fit_findings(scores[rows], answers[rows]) if self.findings else {},
            )

        return fit

    def most_cautious(self, parts: Sequence[IntervalThresholds]) -> IntervalThresholds:
        return IntervalThresholds(
            group={},
            cases=min(part.cases for part in parts),
            margin=strictest(max, (part.margin for part in parts)),
            findings=self._cautious_findings(parts),
        )

    def decide(
        self,
        evidence: Tensor,
        ids: Sequence[str] | None,
        thresholds: Sequence[IntervalThresholds | None],
        index: Tensor,
    ) -> Results:
        evidence = evidence.double()
        if (unscored := self.unscored(evidence)).any():
            evidence = evidence.masked_fill(unscored[:, None], nan)
        margins = np.array([inf if not own or own.margin is None else own.margin for own in thresholds])
        intervals = torch.from_numpy(self._intervals(evidence.cpu().numpy(), margins[index.cpu().numpy()]))
        intervals, nothing = intervals.to(evidence.device), unscored.new_empty(len(evidence), 0)
        if not self.findings:
            return Results(nothing, nothing, nothing, evidence, intervals)
        table = per_case([*map(self._finding_row, thresholds)], index)
        ruled = beyond_thresholds(self.finding_scores(evidence), table[:, ::2], table[:, 1::2])
        return Results(nothing, *self._consistent(*ruled, intervals), evidence, intervals)

    @np.errstate(invalid="ignore", over="ignore")
    def _intervals(self, outputs: NDArray[np.float64], margins: NDArray[np.float64]) -> NDArray[np.float64]:
        lower, upper = outputs.T[1:] if "lower" in self.classes else (outputs[:, 0], outputs[:, 0])
        reach = margins * outputs[:, 1] if "sigma" in self.classes else margins
        size = abs(lower)
        size += abs(upper) if "lower" in self.classes else size
        size += abs(reach)
        reach += np.multiply(size, _ROUNDING, out=size)  # a label right on a bound is inside
        intervals = np.empty((len(outputs), 2))
        low, high = np.subtract(lower, reach, out=intervals[:, 0]), np.add(upper, reach, out=intervals[:, 1])
        if "lower" in self.classes:  # their margin may be so far below 0 that the interval would be empty
            middle = (lower + upper) / 2
            low[:], high[:] = np.minimum(low, middle), np.maximum(high, middle)
        if self.policy.range:
            intervals.clip(*self.policy.range, out=intervals)
        intervals[np.flatnonzero(~np.isfinite(reach))] = -inf, inf
        return intervals

    def _consistent(self, ruled_in: Tensor, ruled_out: Tensor, intervals: Tensor) -> tuple[Tensor, Tensor]:
        """Withdraw the decisions that contradict the interval or each other. Withdrawing keeps every bound."""
        if self.has_label:
            reaches = self.has_findings(intervals[:, 0]) | self.has_findings(intervals[:, 1])
            ruled_in, ruled_out = ruled_in & reaches, ruled_out & ~reaches
        exclude, exhaust = (each.to(ruled_in.device) for each in self._opposites)
        ruled_in, ruled_out = ruled_in & ~touches(ruled_in, exclude), ruled_out & ~touches(ruled_out, exhaust)
        return ruled_in, ruled_out & ~touches(~ruled_out, self._includes.to(ruled_out.device))

    def results(self, batch: Results, rows: Sequence[int]) -> list[Result]:
        taken = list(rows)
        columns = (self.measurements(batch, taken), batch.ruled_in[taken], batch.ruled_out[taken])
        return [
            self._result(
                Measurement(estimate if isfinite(estimate) else None, (low, high) if isfinite(high - low) else None),
                self._states(ruled_in, ruled_out),
            )
            for (estimate, low, high), ruled_in, ruled_out in zip(*(each.tolist() for each in columns), strict=True)
        ]

    def traits(self, batch: Results, rows: slice) -> Tensor:
        estimate, low, high = self.measurements(batch, rows).T
        return torch.stack([estimate.isfinite(), (high - low).isfinite(), low == high], dim=1)

    def measurements(self, batch: Results, rows: slice | list[int]) -> Tensor:
        assert batch.intervals is not None
        return torch.cat([batch.evidence[rows, :1].clamp(*self._bounds), batch.intervals[rows]], dim=1)

    def unscored_result(self, result: Result) -> Result:
        return replace(result, measurement=Measurement(None, None))

    def as_batch(self, results: Sequence[Result]) -> Results:
        intervals = torch.tensor([result.interval or (-inf, inf) for result in results], dtype=torch.float64)
        ruled_in, ruled_out = self._in_state(results, "ruled_in"), self._in_state(results, "ruled_out")
        return Results(ruled_in.narrow(1, 0, 0), ruled_in, ruled_out, torch.empty(0), intervals)

    def combine(self, results: Sequence[Result]) -> Result:
        """A study's estimate is the mean of its cases', and its interval spans all of theirs."""
        batch = self.as_batch(results)
        estimates = [result.estimate for result in results if result.estimate is not None]
        bounds = [bound for result in results for bound in result.interval or (inf,)]
        measurement = Measurement(
            sum(estimates) / len(results) if len(estimates) == len(results) else None,
            (min(bounds), max(bounds)) if isfinite(max(bounds)) else None,
        )
        return self._result(
            measurement, self._states(batch.ruled_in.all(dim=0).tolist(), batch.ruled_out.all(dim=0).tolist())
        )

    def without_rule_outs(self, result: Result) -> Result:
        """What lies outside an interval would read as ruled out, so there is none."""
        ruled_out = [name for name, state in result.findings.items() if state == "ruled_out"]
        return replace(self.withdrawn(result, ruled_out), measurement=Measurement(result.estimate, None))

    def withdrawn(self, result: Result, findings: Sequence[str]) -> Result:
        batch, stays = self.as_batch([result]), torch.tensor([name not in findings for name in self.findings]).bool()
        assert batch.intervals is not None
        ruled_in, ruled_out = self._consistent(batch.ruled_in & stays, batch.ruled_out & stays, batch.intervals)
        states = self._states(ruled_in[0].tolist(), ruled_out[0].tolist())
        return self._result(Measurement(result.estimate, result.interval), states)

    def observations(self, result: Result) -> Observations:
        """Readers are not shown a finding that contains a ruled-in one, nor an estimate without its interval."""
        findings = self._observed_findings(result)
        if not self.has_label:
            return Observations(findings, (), "", (), ())
        quantity, title, unit = self.policy.quantity, self.measurand.title, self.measurand.unit_words
        if result.estimate is None or result.interval is None:
            return Observations(findings, (), title, (Note("no_interval"),), ())
        cutoffs = tuple(sorted({self.policy_findings[name].value for name in self.findings}))
        estimate, low, high = rounded(result.estimate, *result.interval, (*cutoffs, *(self.policy.range or ())[:1]))
        measured = Measured(quantity.name, title, quantity.code, self.policy.unit, unit, estimate, low, high, cutoffs)
        line = Note("interval", estimate=f"{estimate:f}", low=f"{low:f}", high=f"{high:f}", unit=f" {unit}".rstrip())
        return Observations(findings, (), title, (line,), (), (measured,))

    @property
    def policy_findings(self) -> Mapping[str, Cutoff]:
        return self.policy.findings

    def finding_scores(self, evidence: Tensor) -> Tensor:
        signs, values = (part.to(evidence.device) for part in self._cutoffs)
        scale = evidence[:, 1:2] if "sigma" in self.classes else 1
        return signs * (evidence[:, :1].double() - values) / scale

    def has_findings(self, label: Tensor) -> Tensor:
        signs, values = (part.to(label.device) for part in self._cutoffs)
        return (label[:, None] >= values) == (signs > 0)

    def parts(self, finding: str) -> tuple[str, ...]:
        return tuple(compress(self.findings, self._includes[list(self.findings).index(finding)].tolist()))

    def promises(self, thresholds: IntervalThresholds | None) -> list[Promise]:
        cases, is_made = (thresholds.cases, thresholds.margin is not None) if thresholds else (0, False)
        covers = Promise(Loss("coverage"), self.policy.alpha, cases, is_made, "interval_coverage")
        return [covers] * self.has_label + super().promises(thresholds)

    def remarks(self, thresholds: IntervalThresholds) -> list[str]:
        if thresholds.margin is None:
            return []
        around = {"pred": f"{self.measurand.unit_words} around the estimate".strip(), "sigma": "σ around the estimate"}
        return [f"The interval reaches {thresholds.margin:.3g} {around.get(self.classes[-1], 'beyond the quantiles')}."]

    def losses(self, batch: Results, truth: Truth) -> dict[str, Tensor]:
        assert batch.intervals is not None
        missed = ((truth.label < batch.intervals[:, 0]) | (truth.label > batch.intervals[:, 1])).float()
        return {"coverage": missed.where(truth.is_labelled, nan)} | super().losses(batch, truth)

    def sizes(self, batch: Results) -> Tensor:
        """The interval's width, or NaN where there is none."""
        assert batch.intervals is not None
        return batch.intervals.diff(dim=1)[:, 0].nan_to_num(posinf=nan)

    def drift_scores(self, evidence: Tensor, label: Tensor | None) -> Tensor:
        """The estimate, or the interval's score, mapped in order onto the positive numbers."""
        return (evidence[:, 0].double() if label is None else self._errors(evidence, label)).asinh().exp()

    @property
    def _bounds(self) -> tuple[float, float]:
        return self.policy.range or (-inf, inf)

    @cached_property
    def _cutoffs(self) -> tuple[Tensor, Tensor]:
        """Each finding's sign, and its value."""
        pairs = [(self.policy_findings[name].sign, self.policy_findings[name].value) for name in self.findings]
        table = torch.tensor(pairs, dtype=torch.float64).reshape(-1, 2)
        return table[:, 0], table[:, 1]

    @cached_property
    def _includes(self) -> Tensor:
        """[whole, part]: "at least 120" includes "at least 140"."""
        signs, values = self._cutoffs
        return ((signs[:, None] == signs) & (signs * values >= (signs * values)[:, None])).fill_diagonal_(False)

    @cached_property
    def _opposites(self) -> tuple[Tensor, Tensor]:
        """Which pairs of findings can't both be true, and which can't both be false."""
        signs, values = self._cutoffs
        gap, are_opposite = signs[:, None] * (values[:, None] - values), signs[:, None] != signs
        return are_opposite & (gap >= 0), are_opposite & (gap <= 0)

    def _errors(self, evidence: Tensor, label: Tensor) -> Tensor:
        if "lower" in self.classes:
            return torch.maximum(evidence[:, 1] - label, label - evidence[:, 2])
        errors = (evidence[:, 0].double() - label).abs_()
        return errors / evidence[:, 1] if "sigma" in self.classes else errors

    def _result(self, measurement: Measurement, findings: dict[str, State]) -> Result:
        """Without a finding, nothing says whether an interval is narrow enough to be sure of."""
        undetermined = sum(findings[name] == "undetermined" for name in self.findings)
        is_point = len(set(measurement.interval or ())) == 1  # as for an estimate far outside the range
        confidence = confidence_of(
            is_sure=bool(self.findings) and not undetermined and not is_point, left_open=undetermined
        )
        return Result((), findings, confidence, None, measurement=measurement)


def _in_order(names: Sequence[str]) -> tuple[str, ...]:
    if not (found := [each for each in OUTPUTS if sorted(each) == sorted(names)]):
        raise InputError(
            f"The outputs are {listed(names) or 'not named'}. Give pred alone, with sigma, or with lower and upper."
        )
    return found[0]


def _named(given: Arrays, default: Sequence[str]) -> tuple[Tensor, list[str]]:
    """Outputs as (cases, outputs), and their names."""
    if given.logits is None or given.probabilities is not None:
        raise InputError("A regression has no probabilities. Give the model's outputs as `logits`.")
    values = as_tensor(given.logits, "The outputs")
    values = values[:, None] if values.ndim == 1 else values
    headings = [header_key(str(name)) for name in getattr(given.logits, "columns", ())]
    named = headings if set(headings) & set(_NAMES) else given.classes
    names = [header_key(str(name)) for name in (default or ["pred"] if named is None else named)]
    if values.ndim != 2 or values.shape[1] != len(names):
        raise InputError(
            f"The outputs have the shape {tuple(values.shape)}, but one column for each of {listed(names)} is "
            f"expected. Name their columns in `classes`, like ['pred', 'sigma']."
        )
    return values, names


def _widened(labels: Tensor) -> Tensor:
    """In double precision, as they were written: a 0.7 in single precision must not fall under a cut-off of 0.7."""
    if labels.dtype not in (torch.float16, torch.float32):
        return labels.double()
    narrow, wide = labels.numpy(), labels.double().numpy()
    rows = np.flatnonzero(np.isfinite(wide) & (wide != 0))
    # The fewest digits that give the same number again. Printing each label would take many times as long.
    for digits in range(np.finfo(narrow.dtype).precision, 10):
        values = wide[rows]
        places = (digits - 1 - np.floor(np.log10(abs(values))).astype(int)).clip(-22, 22)
        up, down = _TENS[places.clip(min=0)], _TENS[(-places).clip(min=0)]
        short = np.rint(values * up / down) * down / up
        with np.errstate(over="ignore"):
            fits = short.astype(narrow.dtype) == narrow[rows]
        wide[rows[fits]], rows = short[fits], rows[~fits]
    return torch.from_numpy(wide)


def _is_finite(values: Tensor) -> Tensor:
    """NumPy's test is several times as fast as torch's."""
    return torch.from_numpy(np.isfinite(values.double().cpu().numpy())).to(values.device)


def _numbers(labels: Sequence[str], where: Where) -> Tensor:
    """An empty label is NaN."""
    refuse_thousands(labels)
    numbers = [number_of(comparable(label).replace("−", "-"), is_age=False) if label else nan for label in labels]
    if None in numbers:
        raise InputError(f"{where(row := numbers.index(None))}: the label is {labels[row]!r:.40}. Give a number.")
    return torch.tensor(numbers, dtype=torch.float64)
