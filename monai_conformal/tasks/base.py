"""What a kind of model must give, so that calibration, reports, the audit and the node can work with it.

The core keeps groups, patients, scope, fallbacks, fingerprints and alarms. It asks a `Task` for the rest, in batches.
A case's *evidence* is the short row of numbers that a score table and the ledger keep, and its *truth* is its label
or its answers for single findings.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, isnan
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from monai_conformal.errors import InputError, by_position, listed
from monai_conformal.notes import Note
from monai_conformal.stats.kernels import kth
from monai_conformal.stats.ranks import complement, tail_rank
from monai_conformal.stats.selection import fewest_selected, on_average_threshold
from monai_conformal.stats.sets import LOG_ZERO
from monai_conformal.tables.names import comparable
from monai_conformal.tables.table import Table
from monai_conformal.tasks.policy import Code, Finding, Policy
from monai_conformal.tasks.records import (
    NPV,
    PPV,
    Arrays,
    Confidence,
    FindingThresholds,
    Loss,
    Measurand,
    Observation,
    Observations,
    Promise,
    Result,
    Results,
    State,
    Thresholds,
    Tuning,
    Where,
)
from monai_conformal.tasks.truth import NO_ANSWER, Truth, read_each

_Value = TypeVar("_Value")
_Policy = TypeVar("_Policy", bound=Policy)
_Thresholds = TypeVar("_Thresholds", bound=Thresholds)


@dataclass(frozen=True)
class Task(ABC, Generic[_Policy, _Thresholds]):
    """A kind of model, with one policy. `columns` names the outputs as given, unless they were `classes` in order.

    If the cases had only answers for single findings, `has_label` is false, and `unlabelled` names the other findings.
    """

    policy_type: ClassVar[type[Policy]]
    thresholds_type: ClassVar[type[Thresholds]]
    bare_keys: ClassVar[Mapping[str, str]] = {}  # the task's own required keys, with values that say nothing

    policy: _Policy
    classes: tuple[str, ...]
    columns: tuple[str, ...] = ()
    tuning: Tuning = Tuning()  # noqa: RUF009
    has_label: bool = True
    unlabelled: tuple[str, ...] = ()

    # Evidence and truth.

    @classmethod
    @abstractmethod
    def of_table(cls, policy: _Policy, table: Table, classes: Sequence[str] | None) -> tuple[Self, Tensor, Truth]:
        """The task, evidence and truth of a labelled table. `classes` are those of a calibration, if there is one."""

    @classmethod
    @abstractmethod
    def of_arrays(cls, policy: _Policy, given: Arrays, labels: Any) -> tuple[Self, Tensor, Truth]:
        """The task, evidence and truth of labelled arrays."""

    @abstractmethod
    def table_evidence(self, table: Table) -> Tensor:
        """The evidence of a table of new cases."""

    @abstractmethod
    def array_evidence(self, given: Arrays) -> Tensor:
        """The evidence of new cases."""

    def row_evidence(self, rows: Tensor, classes: Sequence[str]) -> Tensor:
        """The evidence of rows as a `Model` with these `classes` gives them, and as the ledger keeps them."""
        return self.array_evidence(Arrays(rows, None, classes))

    @abstractmethod
    def read_labels(self, labels: Sequence[str], where: Where) -> Tensor:
        """A row per case, from labels as a table writes them."""

    def truth(
        self, labels: Sequence[str | None], where: Where, answers: Mapping[str, Sequence[Any]] | None = None
    ) -> Truth:
        """A label that is None is unknown. `answers` has a column by finding, with cells such as 1, "no" or None."""
        known = [row for row, label in enumerate(labels) if label is not None]
        values = self.read_labels([label for label in labels if label is not None], lambda row: where(known[row]))
        label, is_labelled = (
            values.new_zeros(len(labels), *values.shape[1:]),
            torch.zeros(len(labels), dtype=torch.bool),
        )
        rows = torch.tensor(known, dtype=torch.long)
        label[rows], is_labelled[rows] = values, True
        return Truth(label, is_labelled, read_each(answers or {}, len(labels), where))

    @abstractmethod
    def labels(self, truth: Truth) -> list[list[str]]:
        """Each case's label in its parts, which `truth` reads again once they are joined by a bar."""

    @abstractmethod
    def label_of(self, value: Any) -> list[str]:
        """The parts of a label as a MONAI dataset holds it."""

    @abstractmethod
    def unscored(self, evidence: Tensor) -> Tensor:
        """Which cases have evidence that nothing can be decided on."""

    @property
    def width(self) -> int:
        """How many numbers a case's evidence has."""
        return len(self.classes)

    @property
    def measurand(self) -> Measurand | None:
        """None where a label names classes."""
        return None

    @property
    def structures(self) -> tuple[str, ...]:
        """What it gives masks of."""
        return ()

    @property
    def unit_words(self) -> str | None:
        """The unit of its estimates or sizes as readers write it, or None if it measures nothing."""
        return self.measurand.unit_words if self.measurand else None

    def possible_from(self, thresholds: _Thresholds | None) -> list[float | None]:
        """For each structure, the lowest score of its possible mask, or None if it has none."""
        return []

    def output_classes(self) -> tuple[str, ...]:
        """The order of scores that come without names. A single column scores the second of two classes."""
        if len(self.columns) > 1:
            raise InputError(
                "The policy and the calibration's scores order the classes differently. Give the order of your scores "
                "as `classes`."
            )
        if not self.columns:
            return self.classes
        return tuple(sorted(self.classes, key=lambda name: comparable(name) in map(comparable, self.columns)))

    # Thresholds.

    def too_few_labels(self, truth: Truth, needed: int) -> str | None:
        """Names the label that fewer than `needed` of a group's cases have, if a set would then cost it rule-outs."""
        return "a `label`" if truth.is_labelled.sum() < needed <= len(truth) else None

    def tuned(self, evidence: Tensor, truth: Truth, ids: Sequence[str] | None) -> Self:
        """The task with its `tuning`, from cases that set no threshold."""
        return self

    @abstractmethod
    def fitter(self, evidence: Tensor, truth: Truth, ids: Sequence[str] | None) -> Callable[[Tensor], _Thresholds]:
        """A function that gives the thresholds of some of these rows. The core names their group."""

    @abstractmethod
    def most_cautious(self, parts: Sequence[_Thresholds]) -> _Thresholds:
        """Thresholds that err no more often than any of these."""

    def with_predictive_values(
        self,
        thresholds: _Thresholds,
        evidence: Tensor,
        truth: Truth,
        ids: Sequence[str] | None,
        samples: Sequence[Tensor],
    ) -> _Thresholds:
        """Make thresholds stricter until each `npv` and `ppv` holds in every sample, a mask over the cases.

        Only the decisions that every other step keeps are counted, so narrower findings go first.
        """
        scores, answers = self.finding_scores(evidence), self.answers(truth)
        everyone, fitted = (
            torch.zeros(len(evidence), dtype=torch.long, device=evidence.device),
            {name: _apart(own, self.findings[name]) for name, own in thresholds.findings.items()},
        )

        def change(name: str, **values: float | None) -> None:
            fitted[name] = fitted[name].model_copy(update=values)

        def current_results() -> Results:
            return self.decide(evidence, ids, [thresholds.model_copy(update={"findings": fitted})], everyone)

        def stricter(name: str, ruled: Tensor, sign: int, start: float | None, value: float) -> float | None:
            column = list(self.findings).index(name)
            counts, wrong = ruled[:, column] & (answers[:, column] != NO_ANSWER), answers[:, column] == (sign < 0)
            parts = [(sign * scores[counts & rows, column], wrong[counts & rows]) for rows in samples]
            # A few lucky top scores must not enable a rule-in. A rule-out is also held to its miss rate.
            fewest = fewest_selected(complement(value)) if sign > 0 else 1
            found = None if start is None else on_average_threshold(parts, complement(value), sign * start, fewest)
            return None if found is None else sign * found

        for name in sorted(self.findings, key=lambda name: len(self.parts(name))):
            if npv := self.findings[name].npv:
                change(
                    name,
                    rule_out_below=stricter(name, current_results().ruled_out, -1, fitted[name].rule_out_below, npv),
                )
        ruled_in = current_results().ruled_in
        for name, finding in self.findings.items():
            if finding.ppv:
                change(name, rule_in_above=stricter(name, ruled_in, 1, fitted[name].rule_in_above, finding.ppv))
        return thresholds.model_copy(update={"findings": fitted})

    # Results.

    @abstractmethod
    def decide(
        self, evidence: Tensor, ids: Sequence[str] | None, thresholds: Sequence[_Thresholds | None], index: Tensor
    ) -> Results:
        """`index` gives each case's place in `thresholds`. None there decides nothing."""

    @abstractmethod
    def results(self, batch: Results, rows: Sequence[int]) -> list[Result]:
        """Some rows of a batch, one by one."""

    def traits(self, batch: Results, rows: slice) -> Tensor | None:
        """(rows, any): small whole numbers that, with the states of the findings, settle a result and its notes.

        Its probabilities and its `measurements` may still differ. None says that each case has a result of its own.
        """
        return None

    def measurements(self, batch: Results, rows: slice | list[int]) -> Tensor | None:
        """(rows, 3): each estimate and its interval's bounds, or None if the task has no `Measurement`."""
        return None

    def unscored_result(self, result: Result) -> Result:
        """The result of a case whose outputs must not be shown, from what `results` gave without thresholds."""
        return replace(result, set=self.classes, probabilities=None)

    @abstractmethod
    def as_batch(self, results: Sequence[Result]) -> Results:
        """The inverse of `results`, as far as `losses` needs it."""

    @abstractmethod
    def combine(self, results: Sequence[Result]) -> Result:
        """A study's result from those of its cases."""

    @abstractmethod
    def without_rule_outs(self, result: Result) -> Result:
        """What can still be said while a drift alarm is raised."""

    @abstractmethod
    def withdrawn(self, result: Result, findings: Sequence[str]) -> Result:
        """The result with these findings undetermined, and with whatever rested on them."""

    def notes(self, result: Result, thresholds: _Thresholds) -> list[Note]:
        """What a reader must know about a result from these thresholds."""
        return []

    @abstractmethod
    def observations(self, result: Result) -> Observations:
        """A result as the output formats read it."""

    # Promises and losses.

    @property
    @abstractmethod
    def policy_findings(self) -> Mapping[str, Finding]:
        """What the policy asks to rule in or out."""

    @cached_property
    def findings(self) -> Mapping[str, Finding]:
        """Those of the policy's findings that had labels. The others are always undetermined."""
        return {name: finding for name, finding in self.policy_findings.items() if name not in self.unlabelled}

    @abstractmethod
    def finding_scores(self, evidence: Tensor) -> Tensor:
        """(cases, findings): scores that rise with each finding's chance."""

    def own_calls(self, evidence: Tensor) -> Tensor:
        """(cases, findings): which of them the model alone would say are there."""
        return self.finding_scores(evidence) > 0

    @abstractmethod
    def has_findings(self, label: Tensor) -> Tensor:
        """(cases, findings): which of them each label implies."""

    def parts(self, finding: str) -> tuple[str, ...]:
        """The other findings that this one includes. It is ruled out only together with them."""
        return ()

    def answers(self, truth: Truth) -> Tensor:
        """(cases, findings): 1 where a case has a finding, 0 where it does not, and else `NO_ANSWER`."""
        answers = self.has_findings(truth.label).to(torch.int8).where(truth.is_labelled[:, None], NO_ANSWER)
        for column, name in enumerate(self.findings):
            if (given := truth.answers.get(name)) is not None:
                answers[:, column] = given.where(given != NO_ANSWER, answers[:, column])
        return answers

    def promises(self, thresholds: _Thresholds | None) -> list[Promise]:
        """What the policy asks for, and how far a group with these thresholds gets it. None has no cases."""
        promises = []
        fitted = thresholds.findings if thresholds else dict.fromkeys(self.findings, _NO_CASES)
        never_out = {name for name, own in fitted.items() if own.rule_out_below is None}
        for name, finding in self.findings.items():
            own = fitted[name]
            can_out, can_in = own.rule_out_below is not None, own.rule_in_above is not None
            blockers = tuple(part for part in self.parts(name) if part in never_out) if can_out and never_out else ()
            npv, ppv = (value and complement(value) for value in (finding.npv, finding.ppv))
            for loss, rate, cases, is_made, blocked_by in (
                ("miss_rate", finding.miss_rate, own.cases_with, can_out, blockers),
                ("false_alarm_rate", finding.false_alarm_rate, own.cases_without, can_in, ()),
                (NPV, npv, own.cases_without, can_out, ()),
                (PPV, ppv, own.cases_with, can_in, ()),
            ):
                promises += [Promise(Loss(loss, name), rate, cases, is_made, loss, blocked_by)] if rate else []
        return promises

    def promise_fields(self) -> dict[str, str]:
        """What the notes of its promises need, besides their rates."""
        return {}

    def remarks(self, thresholds: _Thresholds) -> list[str]:
        """Further lines about a group for the summary of `calibrate`."""
        return []

    def losses(self, batch: Results, truth: Truth) -> dict[str, Tensor]:
        """By name, each case's loss from 0 to 1, or NaN where it does not count. A finding's has a column for each."""
        answers, ruled_in, ruled_out = self.answers(truth), batch.ruled_in, batch.ruled_out
        has, has_not = answers == 1, answers == 0
        wrong_among = {
            "miss_rate": (ruled_out, has),
            "false_alarm_rate": (ruled_in, has_not),
            "ruled_in_with": (~ruled_in, has),
            "ruled_out_without": (~ruled_out, has_not),
            "decided": (~ruled_in & ~ruled_out, has | has_not),
            PPV: (has_not, ruled_in & (has | has_not)),
            NPV: (has, ruled_out & (has | has_not)),
        }
        return {name: wrong.float().where(among, torch.nan) for name, (wrong, among) in wrong_among.items()}

    def class_losses(self, batch: Results, truth: Truth) -> dict[str, Tensor]:
        """By class, where coverage is promised for each: that loss, and NaN for the cases of other classes."""
        return {}

    def structure_losses(self, batch: Results, truth: Truth) -> dict[str, Tensor]:
        """As `losses`, with a column for each structure."""
        return {}

    def structure_figures(self, batch: Results, truth: Truth) -> dict[str, Tensor]:
        """Figures by structure that are not losses, such as the true size and the possible mask's growth."""
        return {}

    def each_loss(self, batch: Results, truth: Truth) -> dict[Loss, Tensor]:
        """`losses` and `structure_losses`, one column at a time."""
        each: dict[Loss, Tensor] = {}
        for name, losses in self.losses(batch, truth).items():
            columns = zip(self.findings, losses.T, strict=True) if losses.ndim == 2 else [(None, losses)]
            each |= {Loss(name, finding): column for finding, column in columns}
        for name, losses in self.structure_losses(batch, truth).items():
            each |= {Loss(name, None, one): column for one, column in zip(self.structures, losses.T, strict=True)}
        return each

    def case_losses(
        self, result: Result, label: Sequence[str] | None, answers: Mapping[str, bool] | None = None
    ) -> dict[Loss, float]:
        """The losses that count for one case, from the parts of its label, its answers by finding, or both."""
        columns = {name: [answer] for name, answer in (answers or {}).items()}
        truth = self.truth([None if label is None else "|".join(label)], by_position, columns)
        each = {loss: float(column) for loss, column in self.each_loss(self.as_batch([result]), truth).items()}
        return {loss: value for loss, value in each.items() if not isnan(value)}

    def wrongly_ruled(
        self,
        result: Result,
        label: Sequence[str] | None,
        answers: Mapping[str, bool] | None = None,
        *,
        loss: str = "miss_rate",
    ) -> list[str]:
        """The findings that a result misses, given the truth; or with "false_alarm_rate", that it wrongly rules in."""
        losses = self.case_losses(result, label, answers)
        return [name for name in self.findings if losses.get(Loss(loss, name))]

    @abstractmethod
    def sizes(self, batch: Results) -> Tensor:
        """How much each result leaves open, such as the number of classes in its set."""

    def uncertainties(self, evidence: Tensor) -> dict[str, Tensor]:
        """By name, the measures of the model's own uncertainty that its evidence gives."""
        return {}

    @abstractmethod
    def drift_scores(self, evidence: Tensor, label: Tensor | None) -> Tensor:
        """A number per case that rises as the model is less sure or, given the label, less right."""

    # What all tasks do alike for findings.

    def class_title(self, name: str) -> str:
        return title_of(name, None, None)

    def finding_title(self, name: str) -> str:
        return title_of(name, self.policy_findings[name].title, self.policy_findings[name].code)

    def terms(self, finding: str) -> list[str]:
        """The words by which a text may name a finding."""
        return [finding, self.finding_title(finding)]

    def _observed_findings(self, result: Result) -> tuple[Observation, ...]:
        """Readers are not shown a finding that contains a ruled-in one."""

        def has_ruled_in_part(name: str) -> bool:
            return any(
                result.findings[part] == "ruled_in" and name not in self.parts(part) for part in self.parts(name)
            )

        return tuple(
            Observation(name, self.finding_title(name), one.code, result.findings[name], not has_ruled_in_part(name))
            for name, one in self.findings.items()
        )

    def _fit_findings(self, scores: Tensor, answers: Tensor) -> dict[str, FindingThresholds]:
        """From `finding_scores` and `answers`."""

        def jth_smallest(values: Tensor, rate: float | None) -> float | None:
            j = tail_rank(len(values), rate, self.policy.confidence) if rate else 0
            return kth(values, j) if j else None

        fitted = {}
        for (name, finding), f, answer in zip(self.findings.items(), scores.T, answers.T, strict=True):
            with_it, without_it = f[answer == 1], f[answer == 0]
            negated = jth_smallest(-without_it, finding.false_alarm_rate)
            fitted[name] = FindingThresholds(
                cases_with=len(with_it),
                cases_without=len(without_it),
                rule_out_below=jth_smallest(with_it, finding.miss_rate),
                rule_in_above=None if negated is None else -negated,
            )
        return fitted

    def _cautious_findings(self, parts: Sequence[_Thresholds]) -> dict[str, FindingThresholds]:
        return {
            name: FindingThresholds(
                cases_with=min(part.findings[name].cases_with for part in parts),
                cases_without=min(part.findings[name].cases_without for part in parts),
                rule_out_below=strictest(min, (part.findings[name].rule_out_below for part in parts)),
                rule_in_above=strictest(max, (part.findings[name].rule_in_above for part in parts)),
            )
            for name in self.findings
        }

    def _finding_row(self, thresholds: _Thresholds | None) -> list[float]:
        """Each finding's threshold for ruling out, then that for ruling in. A missing one is never crossed."""
        row = []
        for name in self.findings:
            own = thresholds.findings[name] if thresholds else _NO_CASES
            below, above = own.rule_out_below, own.rule_in_above
            row += [-inf if below is None else below, inf if above is None else above]
        return row

    def _states(self, ruled_in: Sequence[bool], ruled_out: Sequence[bool]) -> dict[str, State]:
        states: dict[str, State] = {
            name: "ruled_in" if is_in else "ruled_out" if is_out else "undetermined"
            for name, is_in, is_out in zip(self.findings, ruled_in, ruled_out, strict=True)
        }
        return {name: states.get(name, "undetermined") for name in self.policy_findings} if self.unlabelled else states

    def _in_state(self, results: Sequence[Result], state: State) -> Tensor:
        rows = [[result.findings.get(name) == state for name in self.findings] for result in results]
        return torch.tensor(rows, dtype=torch.bool).reshape(len(results), len(self.findings))


AnyTask = Task[Any, Any]
_NO_CASES = FindingThresholds(cases_with=0, cases_without=0, rule_out_below=None, rule_in_above=None)


def _apart(own: FindingThresholds, finding: Finding) -> FindingThresholds:
    """Where predictive values start from. A score beyond both thresholds must stay undetermined when one moves."""
    below, above = own.rule_out_below, own.rule_in_above
    if finding.ppv and not finding.false_alarm_rate:
        above = 2 * LOG_ZERO if below is None else below
    elif (finding.ppv or finding.npv) and below is not None and above is not None:
        below, above = min(below, above), max(below, above)
    return own.model_copy(update={"rule_out_below": below, "rule_in_above": above})


def strictest(pick: Callable[[list[_Value]], _Value], thresholds: Iterable[_Value | None]) -> _Value | None:
    """A missing threshold decides nothing, and so is the strictest of all."""
    given = list(thresholds)
    known = [threshold for threshold in given if threshold is not None]
    return pick(known) if len(known) == len(given) else None


def confidence_of(is_sure: bool, left_open: int) -> Confidence:
    return "highly_confident" if is_sure else "cautionary" if left_open <= 2 else "uncertain"


def per_case(rows: Sequence[Any], index: Tensor) -> Tensor:
    """Each case's row of its group's numbers."""
    table = np.array(rows, dtype=np.float64)
    if index.is_cpu:
        return torch.from_numpy(table.take(index.numpy(), axis=0))
    return torch.from_numpy(table).to(index.device).index_select(0, index)


def title_of(name: str, title: str | None, code: Code | None) -> str:
    """The name of a class or a finding in reports."""
    words = name.replace("_", " ")
    return title or (code.meaning if code else words[0].upper() + words[1:])


def rows_named(mask: Tensor, where: Where) -> str:
    rows = mask.nonzero()[:, 0].tolist()
    return listed(map(where, rows[:5])) + (f" and {len(rows) - 5:,} more" if len(rows) > 5 else "")


def as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        # MONAI's MetaTensor slows every operation.
        return (values if type(values) is Tensor else values.as_subclass(Tensor)).detach()
    try:
        array = np.asarray(values, order="C")
        return torch.from_numpy(array if array.flags.writeable else array.copy())
    except (TypeError, ValueError):
        raise InputError(f"{name} must hold numbers only, in rows of one length.") from None
