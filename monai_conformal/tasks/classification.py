"""The multiclass, ordinal and multi-label tasks. Their evidence is a logit per class."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from math import isfinite
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor

from monai_conformal.errors import InputError, by_position, listed
from monai_conformal.notes import Note
from monai_conformal.stats.findings import (
    are_parts,
    beyond_thresholds,
    consistent,
    finding_scores,
    has_findings,
    labels_not_ruled_out,
    touches,
)
from monai_conformal.stats.hashing import stable_uniform
from monai_conformal.stats.kernels import copied
from monai_conformal.stats.ranks import cases_needed, tail_rank
from monai_conformal.stats.sets import (
    LOG_ZERO,
    SetRule,
    kth_smallest,
    log_probabilities,
    per_class_sets,
    prediction_sets,
    score_order,
    true_class_scores,
)
from monai_conformal.stats.tuning import fit_temperature, tune_raps
from monai_conformal.stored import Stored
from monai_conformal.tables.groups import Columns, as_columns, as_list
from monai_conformal.tables.names import as_text, comparable, same_names
from monai_conformal.tables.table import Table, header_key
from monai_conformal.tasks import class_inputs
from monai_conformal.tasks.base import Task, confidence_of, per_case, strictest, title_of
from monai_conformal.tasks.class_policy import ClassEntry, ClassFinding, ClassPolicy
from monai_conformal.tasks.records import (
    Arrays,
    Loss,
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
from monai_conformal.tasks.truth import Truth, answer_columns, finding_of, is_answer_column, table_answers


class SetThreshold(Stored):
    """The score `penalty + 1 - exp(log_remaining)`."""

    penalty: float
    log_remaining: Annotated[float, Field(le=1)]


class ClassThresholds(Thresholds):
    """`set` is None if the cases are too few, or no set is promised. No case had a class that is `unseen`.

    With the policy's `per_class`, that has the threshold of each class with enough cases, and `set` is not used.
    """

    set: SetThreshold | None
    unseen: tuple[str, ...] = ()
    per_class: dict[str, SetThreshold] = {}  # noqa: RUF012


class Multiclass(Task[ClassPolicy, ClassThresholds]):
    """Exactly one class is true, and the label is its position. The set holds it for 1 − α of the cases."""

    policy_type = ClassPolicy
    thresholds_type = ClassThresholds
    heading: ClassVar[str] = "Differential"
    coverage_note: ClassVar[str | None] = "coverage"

    @classmethod
    def of_table(cls, policy: ClassPolicy, table: Table, classes: Sequence[str] | None) -> tuple[Self, Tensor, Truth]:
        columns = table_answers(table)
        labels = table.column("label") if table.has("label") or not (columns or policy.findings) else None
        scores = class_inputs.labelled_table(table, labels or (), policy, classes)
        task = cls._of(policy, scores)
        return task, scores.logits, task._truth_of(labels, columns, len(table), table.where)

    @classmethod
    def of_arrays(cls, policy: ClassPolicy, given: Arrays, labels: Any) -> tuple[Self, Tensor, Truth]:
        is_named = hasattr(labels, "to_frame") and is_answer_column(str(labels.name))  # a DataFrame's column
        names = [labels.name] if is_named else getattr(labels, "columns", ())
        if isinstance(labels, Mapping) or any(map(is_answer_column, map(str, names))):
            columns = {labels.name: labels} if is_named else as_columns(labels)
            named = next((columns[name] for name in columns if header_key(name) == "label"), None)
            texts = None if named is None else [*map(as_text, as_list(named, len(named), "labels"))]
            scores = class_inputs.named_arrays(given, policy, texts or ())
            task, count = cls._of(policy, scores), len(scores.logits)
            is_label = len(columns) == 1 and not finding_of(next(iter(columns)), task.policy_findings)
            if isinstance(labels, Mapping) or not (is_label or class_inputs.is_mask(columns, task.classes)):
                as_named = texts and class_inputs.as_names(as_list(texts, count, "labels"), scores)
                return task, scores.logits, task._truth_of(as_named, columns, count, by_position)
        scores, label = class_inputs.labelled_arrays(given, labels, policy)
        return cls._of(policy, scores), scores.logits, Truth.of_labels(label)

    @classmethod
    def _of(cls, policy: ClassPolicy, scores: class_inputs.ClassScores) -> Self:
        in_order = same_names(scores.columns, scores.classes)
        return cls(policy, scores.classes, () if in_order else scores.columns)

    def _truth_of(self, labels: Sequence[str] | None, columns: Columns, count: int, where: Where) -> Truth:
        """Beside answers, an empty label is unknown. A multi-label one means no finding, unless all are empty."""
        if not (answers := answer_columns(columns, self.policy_findings)):
            if labels is None:
                wanted = listed((f"label_{name}" for name in self.policy_findings), 20)
                raise InputError(f"There are no labels. Add a column 'label'{wanted and ', or any of ' + wanted}.")
            return Truth.of_labels(self.read_labels(labels, where))
        unknown = {"", "unknown", "-1"} if self.coverage_note or not any(labels or ()) else {"unknown", "-1"}
        unknown -= {*map(comparable, self.classes)}
        given = [None if comparable(label) in unknown else label for label in labels or [""] * count]
        if empty := given.count(""):
            warnings.warn(
                f"The label is empty for {empty:,} cases, which counts as no finding. Where the label is not known, "
                f"write `unknown`: otherwise false-alarm rates and predictive values won't hold.",
                stacklevel=2,
            )
        return self.truth(given, where, answers)

    @property
    def set_promise(self) -> str | None:
        """The code of the note that promises the set, or None if nothing is promised of it."""
        return self.coverage_note if self.has_label else None

    def table_evidence(self, table: Table) -> Tensor:
        return class_inputs.table_scores(table, self.classes, self.policy).logits

    def array_evidence(self, given: Arrays) -> Tensor:
        return class_inputs.array_scores(given, self.classes, self.output_classes, self.policy)

    def read_labels(self, labels: Sequence[str], where: Where) -> Tensor:
        return class_inputs.labels_by_name(labels, self.columns or self.classes, self.classes, self.policy, where)

    def labels(self, truth: Truth) -> list[list[str]]:
        return [[self.classes[position]] for position in truth.label.tolist()]

    def label_of(self, value: Any) -> list[str]:
        return [self.classes[class_inputs.class_index(value, self.classes)]]

    def unscored(self, evidence: Tensor) -> Tensor:
        """A case with NaN or +inf, also once divided by the temperature, or in which no class is possible."""
        evidence = evidence if self.tuning.temperature == 1 else self._scaled(evidence)
        if isfinite(evidence.sum().item()):
            return evidence.new_zeros(evidence.shape[0], dtype=torch.bool)
        return ~evidence.amax(dim=1).isfinite()

    def too_few_labels(self, truth: Truth, needed: int) -> str | None:
        """With `per_class`, a class with few labels is always in the set.

        That counts if it alone blocks the rule-out of a finding, most of whose cases have only a yes for it.
        """
        if (few := super().too_few_labels(truth, needed)) or not self.policy.per_class or len(truth) < needed:
            return few
        has = dict(zip(self.findings, (self.answers(truth) == 1).T, strict=True))
        labelled = truth.label[truth.is_labelled].bincount(minlength=len(self.classes)).tolist()
        rare = {name for name, count in zip(self.classes, labelled, strict=True) if count < needed}

        def has_enough(finding: str) -> bool:
            rate = self.findings[finding].miss_rate
            return bool(rate and has[finding].sum() >= cases_needed(rate, self.policy.confidence))

        for finding, rows in has.items():
            blocking = [name for name in self._classes_of[finding] if name in rare]
            is_mostly_answers = 2 * truth.is_labelled[rows].sum() < rows.sum()
            if blocking and is_mostly_answers and all(map(has_enough, (finding, *self.parts(finding)))):
                return f"the `label` {blocking[0]}"
        return None

    def tuned(self, evidence: Tensor, truth: Truth, ids: Sequence[str] | None) -> Self:
        policy, known = self.policy, truth.is_labelled
        if policy.needs_tuning and not known.any():
            raise InputError("`auto` tunes on cases with a label, and there are none. Give numbers in place of `auto`.")
        temperature = (
            fit_temperature(evidence[known], truth.label[known]) if policy.temperature == "auto" else policy.temperature
        )
        if policy.method != "raps":
            return replace(self, tuning=Tuning(temperature))
        raps_lambda = None if policy.raps_lambda == "auto" else policy.raps_lambda
        k_reg = None if policy.raps_k_reg == "auto" else policy.raps_k_reg
        if raps_lambda is None or k_reg is None:
            log_p, u = log_probabilities(evidence, temperature), self.boundary(evidence, ids)
            rule = tune_raps(log_p[known], truth.label[known], u[known], policy.alpha, raps_lambda, k_reg)
            raps_lambda, k_reg = rule.raps_lambda, rule.raps_k_reg
        return replace(self, tuning=Tuning(temperature, raps_lambda, k_reg))

    def fitter(self, evidence: Tensor, truth: Truth, ids: Sequence[str] | None) -> Callable[[Tensor], ClassThresholds]:
        logits, u = self._scaled(evidence), self.boundary(evidence, ids)
        set_scores = true_class_scores(self.rule, logits, truth.label, u) if self.set_promise else None
        scores, answers = self._scores_of(logits), self.answers(truth)
        is_whole = bool(truth.is_labelled.all())
        if absent := self._unseen(truth.label if is_whole else truth.label[truth.is_labelled]):
            warnings.warn(
                f"No calibration case is labelled {listed(absent)}. A finding that consists only of such classes is "
                f"never ruled out. Any other finding that includes one is ruled out with a note that this class is not "
                f"covered.",
                stacklevel=2,
            )

        def set_threshold(rows: Tensor) -> SetThreshold | None:
            if set_scores is None or not (j := tail_rank(len(rows), self.policy.alpha, self.policy.confidence)):
                return None
            penalty, log_remaining = kth_smallest(set_scores.index_select(0, rows), len(rows) + 1 - j)
            return SetThreshold(penalty=penalty, log_remaining=log_remaining)

        def fit(rows: Tensor) -> ClassThresholds:
            labelled = rows if is_whole else rows[truth.is_labelled[rows]]
            label, classes = truth.label.index_select(0, labelled), self.classes if self.policy.per_class else ()
            each = {name: set_threshold(labelled[label == position]) for position, name in enumerate(classes)}
            return ClassThresholds(
                group={},
                cases=len(labelled if self.set_promise else rows),
                set=set_threshold(labelled),
                findings=self._fit_findings(scores[rows], answers[rows]) if self.findings else {},
                unseen=self._unseen(label),
                per_class={name: threshold for name, threshold in each.items() if threshold},
            )

        return fit

    def most_cautious(self, parts: Sequence[ClassThresholds]) -> ClassThresholds:
        def largest(thresholds: Iterable[SetThreshold | None]) -> SetThreshold | None:
            return strictest(
                lambda known: max(known, key=lambda q: score_order(q.penalty, q.log_remaining)), thresholds
            )

        each = {name: largest(part.per_class.get(name) for part in parts) for name in parts[0].per_class}
        return ClassThresholds(
            group={},
            cases=min(part.cases for part in parts),
            set=largest(part.set for part in parts),
            findings=self._cautious_findings(parts),
            unseen=tuple(dict.fromkeys(name for part in parts for name in part.unseen)),
            per_class={name: threshold for name, threshold in each.items() if threshold},
        )

    def decide(
        self, evidence: Tensor, ids: Sequence[str] | None, thresholds: Sequence[ClassThresholds | None], index: Tensor
    ) -> Results:
        logits = copied(self._scaled(evidence))  # the results read them later
        if not isfinite(logits.sum().item()):
            logits[self.unscored(evidence)] = 0
        sets = self._sets(logits, self.boundary(logits, ids), thresholds, index) if self.set_promise else None
        if sets is not None and not self.findings:
            return Results(sets, (none := sets.narrow(1, 0, 0)), none, logits)
        members, table = self.members.to(logits.device), per_case([*map(self._finding_row, thresholds)], index)
        ruled_in, ruled_out = beyond_thresholds(self._scores_of(logits), table[:, ::2], table[:, 1::2])
        sets = labels_not_ruled_out(ruled_out, members) if sets is None else sets
        return Results(sets, *consistent(ruled_in, ruled_out, sets, members), logits)

    def _sets(self, logits: Tensor, u: Tensor, thresholds: Sequence[ClassThresholds | None], index: Tensor) -> Tensor:
        def pair(q: SetThreshold | None) -> tuple[float, float]:
            return (q.penalty, q.log_remaining) if q else (self.tuning.raps_lambda * len(self.classes), LOG_ZERO)

        if not self.policy.per_class:
            return prediction_sets(
                self.rule, logits, per_case([pair(own.set if own else None) for own in thresholds], index), u
            )
        each = [[pair(own.per_class.get(name) if own else None) for name in self.classes] for own in thresholds]
        return self._filled(per_class_sets(self.rule, logits, per_case(each, index), u))

    def results(self, batch: Results, rows: Sequence[int]) -> list[Result]:
        taken, classes = list(rows), self.classes
        logits = batch.evidence[taken].double()
        columns = (
            self.probabilities(logits),
            _ranked(logits),
            batch.sets[taken],
            batch.ruled_in[taken],
            batch.ruled_out[taken],
        )
        return [
            self._result(
                tuple(classes[position] for position in ranked if kept[position]),
                self._states(ruled_in, ruled_out),
                dict(zip(classes, chances, strict=True)),
            )
            for chances, ranked, kept, ruled_in, ruled_out in zip(*(each.tolist() for each in columns), strict=True)
        ]

    def traits(self, batch: Results, rows: slice) -> Tensor:
        order = _ranked(batch.evidence[rows])
        return (order + 1) * batch.sets[rows].gather(1, order)

    def as_batch(self, results: Sequence[Result]) -> Results:
        sets = torch.tensor([[name in result.set for name in self.classes] for result in results])
        return Results(sets, self._in_state(results, "ruled_in"), self._in_state(results, "ruled_out"), torch.empty(0))

    def combine(self, results: Sequence[Result]) -> Result:
        """A study is ruled out, or in, only if all of its cases are. Its set is the union of theirs."""
        batch = self.as_batch(results)
        kept = self._filled(batch.sets.any(dim=0, keepdim=True))
        agreed = (mask.all(dim=0, keepdim=True) for mask in (batch.ruled_in, batch.ruled_out))
        ruled_in, ruled_out = consistent(next(agreed), next(agreed), kept, self.members)
        scored = [result.probabilities for result in results if result.probabilities]
        union = [name for name, is_kept in zip(self.classes, kept[0].tolist(), strict=True) if is_kept]
        ranked = tuple(sorted(union, key=lambda name: -sum(chances[name] for chances in scored)))
        return self._result(ranked, self._states(ruled_in[0].tolist(), ruled_out[0].tolist()), None)

    def without_rule_outs(self, result: Result) -> Result:
        """A class that is left out of the set would read as ruled out, so all are kept."""
        chances = result.probabilities or {}
        findings: dict[str, State] = {
            name: "undetermined" if state == "ruled_out" else state for name, state in result.findings.items()
        }
        members = tuple(sorted(self.classes, key=lambda name: -chances.get(name, 0)))
        return self._result(members, findings, result.probabilities)

    def withdrawn(self, result: Result, findings: Sequence[str]) -> Result:
        batch, stays = self.as_batch([result]), torch.tensor([name not in findings for name in self.findings])
        kept = batch.sets if self.set_promise else labels_not_ruled_out(batch.ruled_out & stays, self.members)
        ruled_in, ruled_out = consistent(batch.ruled_in & stays, batch.ruled_out & stays, kept, self.members)
        chances = result.probabilities or {}
        members = sorted(compress(self.classes, kept[0].tolist()), key=lambda name: -chances.get(name, 0))
        states = self._states(ruled_in[0].tolist(), ruled_out[0].tolist())
        return self._result(tuple(members), states, result.probabilities)

    def notes(self, result: Result, thresholds: ClassThresholds) -> list[Note]:
        """A miss rate says nothing of a class that no calibration case had."""
        return [
            Note("class_unseen", finding=self.finding_title(name), classes="; ".join(map(self.class_title, absent)))
            for name, state in (result.findings.items() if thresholds.unseen else ())
            if state == "ruled_out" and (absent := [c for c in self._classes_of[name] if c in thresholds.unseen])
        ]

    def observations(self, result: Result) -> Observations:
        """Readers are not shown a finding that contains a ruled-in one, which says it already."""
        states = {name: result.findings[name] for name in self.findings}
        ruled_in = [set(self._classes_of[name]) for name, state in states.items() if state == "ruled_in"]

        def is_said(name: str, state: State) -> bool:
            own = set(self._classes_of[name])
            return any(part < own or (part == own and state == "undetermined") for part in ruled_in)

        findings = tuple(
            Observation(name, self.finding_title(name), self.findings[name].code, state, not is_said(name, state))
            for name, state in states.items()
        )
        if not self.has_label:
            return Observations(findings, (), "", (), ())
        possible = tuple(Observation(name, self.class_title(name), self._entry(name).code) for name in result.set)
        lines = tuple(map(self.class_title, self._as_listed(result.set))) or ("None of the model's labels",)
        if result.confidence == "non_diagnostic" and len(result.set) == len(self.classes):
            lines = (Note("not_narrowed"),)
        # A set that reaches beyond a ruled-in finding would read as a contradiction, unless it is explained.
        others = [one.title for one in possible if any(one.name not in part for part in ruled_in)]
        notes = (Note("not_proven", classes="; ".join(others)),) if others and self.set_promise else ()
        return Observations(findings, possible, self.heading, lines, notes)

    @cached_property
    def policy_findings(self) -> Mapping[str, ClassFinding]:
        """The policy's findings, with their classes spelled as in `classes`."""
        return self._spelled_findings()

    def _spelled_findings(self) -> dict[str, ClassFinding]:
        spellings, findings = {comparable(name): name for name in self.classes}, {}
        for name, finding in self.policy.findings.items():
            if unmatched := [member for member in finding.classes if comparable(member) not in spellings]:
                raise InputError(
                    f"findings.{name}.classes names {listed(unmatched)}, but the classes are "
                    f"{listed(self.classes, 20)}. Correct the policy."
                )
            members = tuple(dict.fromkeys(spellings[comparable(member)] for member in finding.classes))
            if len(members) == len(self.classes) and self.coverage_note:
                raise InputError(f"findings.{name}.classes names every class, so every patient has it. Leave some out.")
            findings[name] = finding.model_copy(update={"classes": members})
        return findings

    @cached_property
    def _classes_of(self) -> dict[str, tuple[str, ...]]:
        return {name: finding.classes for name, finding in self.policy_findings.items()}

    @cached_property
    def members(self) -> Tensor:
        """(findings, classes): which classes make up each finding."""
        members = [[name in self._classes_of[finding] for name in self.classes] for finding in self.findings]
        return torch.tensor(members, dtype=torch.bool).reshape(len(self.findings), len(self.classes))

    def finding_scores(self, evidence: Tensor) -> Tensor:
        return self._scores_of(self._scaled(evidence))

    def has_findings(self, label: Tensor) -> Tensor:
        return has_findings(label, self.members.to(label.device))

    def parts(self, finding: str) -> tuple[str, ...]:
        return self._parts[finding]

    @cached_property
    def _parts(self) -> dict[str, tuple[str, ...]]:
        inside = are_parts(self.members).fill_diagonal_(False).tolist()
        return {name: tuple(compress(self.findings, row)) for name, row in zip(self.findings, inside, strict=True)}

    def promises(self, thresholds: ClassThresholds | None) -> list[Promise]:
        if not self.set_promise:
            return super().promises(thresholds)
        cases, is_made = (thresholds.cases, bool(thresholds.set)) if thresholds else (0, False)
        note_code = f"{self.set_promise}_per_class" if self.policy.per_class else self.set_promise
        promises = [
            Promise(Loss("coverage"), self.policy.alpha, cases, is_made, note_code),
            *super().promises(thresholds),
        ]
        for place, one in enumerate(promises if self.policy.per_class and thresholds else ()):
            if thresholds and one.is_made and one.loss.name == "miss_rate" and one.loss.finding:
                always_kept = [name for name in self._classes_of[one.loss.finding] if name not in thresholds.per_class]
                promises[place] = replace(one, blocked_by=(*one.blocked_by, *always_kept))
        return promises

    def remarks(self, thresholds: ClassThresholds) -> list[str]:
        if (
            self.set_promise
            and self.policy.per_class
            and (few := [c for c in self.classes if c not in thresholds.per_class])
        ):
            needed = cases_needed(self.policy.alpha, self.policy.confidence)
            return [f"Always in the set, having fewer than {needed:,} cases: {listed(few, 20)}."]
        return []

    def losses(self, batch: Results, truth: Truth) -> dict[str, Tensor]:
        missed = (self._as_mask(truth.label) & ~batch.sets).any(dim=1).float()
        return {"coverage": missed.where(truth.is_labelled, torch.nan)} | super().losses(batch, truth)

    def class_losses(self, batch: Results, truth: Truth) -> dict[str, Tensor]:
        if not (self.policy.per_class and self.set_promise):
            return {}
        missed = (~batch.sets).float().where(self._as_mask(truth.label) & truth.is_labelled[:, None], torch.nan)
        return dict(zip(self.classes, missed.T, strict=True))

    def sizes(self, batch: Results) -> Tensor:
        return batch.sets.sum(dim=1)

    def uncertainties(self, evidence: Tensor) -> dict[str, Tensor]:
        return {"1 − max p": 1 - evidence.double().softmax(dim=1).amax(dim=1)} if self.coverage_note else {}

    def drift_scores(self, evidence: Tensor, label: Tensor | None) -> Tensor:
        """Minus the log of the top probability, or of the true class's."""
        log_p = log_probabilities(self._scaled(evidence))
        return -(log_p.amax(dim=1) if label is None else log_p.gather(1, label[:, None])[:, 0])

    @property
    def rule(self) -> SetRule:
        return SetRule("lac" if self.policy.method in ("lac", "naive") else "aps", *self.tuning[1:])

    def boundary(self, evidence: Tensor, ids: Sequence[str] | None) -> Tensor:
        """Per case, the share of a class's own mass that counts toward its score."""
        if self.policy.boundary != "random":
            return evidence.new_full(evidence.shape[:1], self.policy.boundary == "exclude", dtype=torch.float64)
        if ids is None:
            raise InputError(
                "`boundary: random` derives a random number from each case's id. Give ids, or use `boundary: include`."
            )
        return stable_uniform(ids, "boundary").to(evidence.device)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)

    def class_title(self, name: str) -> str:
        return title_of(name, self._entry(name).title, self._entry(name).code)

    def terms(self, finding: str) -> list[str]:
        classes = self._classes_of[finding]
        return [*super().terms(finding), *classes, *map(self.class_title, classes)]

    def _entry(self, name: str) -> ClassEntry:
        return self._entries.get(name) or ClassEntry(name=name)

    @cached_property
    def _entries(self) -> dict[str, ClassEntry]:
        """The policy's classes are the last ones, since an implied class comes first."""
        return dict(zip(self.classes[::-1], self.policy.classes[::-1], strict=False))

    def _scaled(self, logits: Tensor) -> Tensor:
        """In at least single precision, and divided by the temperature."""
        if self.tuning.temperature != 1:
            return logits.double() / self.tuning.temperature
        return logits if logits.dtype == torch.float64 else logits.float()

    def _scores_of(self, logits: Tensor) -> Tensor:
        return finding_scores(logits, self.members.to(logits.device), multilabel=False)

    def _as_mask(self, label: Tensor) -> Tensor:
        return label[:, None] == torch.arange(len(self.classes), device=label.device)

    def _unseen(self, label: Tensor) -> tuple[str, ...]:
        if not self.has_label:
            return ()
        counts = label.sum(dim=0) if label.ndim == 2 else torch.bincount(label, minlength=len(self.classes))
        return tuple(name for name, count in zip(self.classes, counts.tolist(), strict=True) if not count)

    def _filled(self, union: Tensor) -> Tensor:
        return union

    def _as_listed(self, members: Sequence[str]) -> Sequence[str]:
        return members

    def _result(self, members: tuple[str, ...], findings: dict[str, State], chances: dict[str, float] | None) -> Result:
        undetermined = sum(state == "undetermined" for state in findings.values()) - len(self.unlabelled)
        is_sure = not undetermined and (len(members) == 1 or not self.set_promise)
        confidence = confidence_of(is_sure, len(members) if self.set_promise else undetermined)
        return Result(members, findings, confidence, chances)


def _ranked(logits: Tensor) -> Tensor:
    return logits.argsort(dim=1, descending=True, stable=True)


class Ordinal(Multiclass):
    """The classes are grades in order, and a set is an interval of them."""

    heading = "Possible grades"
    coverage_note = "grade_coverage"

    @property
    def rule(self) -> SetRule:
        return SetRule("ordinal")

    def _filled(self, union: Tensor) -> Tensor:
        return (union.cumsum(1) > 0) & (union.flip(1).cumsum(1).flip(1) > 0)

    def _as_listed(self, members: Sequence[str]) -> Sequence[str]:
        return sorted(members, key=self.classes.index)


class Multilabel(Multiclass):
    """Any number of labels are true, and the label is their mask. The set is the labels that are not ruled out."""

    heading = "Not ruled out"
    coverage_note = None

    @cached_property
    def policy_findings(self) -> Mapping[str, ClassFinding]:
        """By default each label is a finding, with both rates at α."""
        rates = {"miss_rate": self.policy.alpha, "false_alarm_rate": self.policy.alpha}
        entries = (
            () if self.policy.findings else self.policy.classes or [ClassEntry(name=name) for name in self.classes]
        )
        each = {one.name: ClassFinding(classes=(one.name,), title=one.title, code=one.code, **rates) for one in entries}
        return each or self._spelled_findings()

    def labels(self, truth: Truth) -> list[list[str]]:
        return [[*compress(self.classes, row)] for row in truth.label.tolist()]

    def label_of(self, value: Any) -> list[str]:
        return class_inputs.several_labels(value, self.classes)

    def unscored(self, evidence: Tensor) -> Tensor:
        return ~(evidence.amax(dim=1) < torch.inf)

    def drift_scores(self, evidence: Tensor, label: Tensor | None) -> Tensor:
        """Minus the log of the top probability, or of that of all true labels together."""
        signed = evidence.amax(dim=1, keepdim=True) if label is None else evidence.where(label, -evidence)
        return -torch.nn.functional.logsigmoid(signed.double()).sum(dim=1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def own_calls(self, evidence: Tensor) -> Tensor:
        return touches(evidence > 0, self.members.to(evidence.device))

    def _scores_of(self, logits: Tensor) -> Tensor:
        return finding_scores(logits, self.members.to(logits.device), multilabel=True)

    def _as_mask(self, label: Tensor) -> Tensor:
        return label
