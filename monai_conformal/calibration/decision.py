"""The one path from evidence to the decision for a case, and from those to a study's."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from json.encoder import encode_basestring_ascii
from math import nan
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, Self, TypedDict, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.cases import ScoredCases
from monai_conformal.calibration.fallback import AppliedThresholds, Basis, thresholds_for
from monai_conformal.notes import Note
from monai_conformal.stats.kernels import distinct_rows
from monai_conformal.tables.frames import to_frame
from monai_conformal.tables.groups import Group, assign_groups
from monai_conformal.tasks.masks import Masks
from monai_conformal.tasks.records import Confidence, Result, Results, State, Structure

if TYPE_CHECKING:
    from pandas import DataFrame

_ROWS_AT_ONCE = 64  # more would outlive the young generations, and have the collector walk all of torch
_VALUES_AT_ONCE, _LINES_AT_ONCE = 2**19, 2**10
_UNSCORED, _OUTLIER = Note("unscored"), Note("outlier")


class DecisionRecord(TypedDict):
    """A decision as JSON."""

    id: str
    group: Group
    set: list[str]
    findings: dict[str, State]
    confidence: Confidence
    notes: list[str]
    estimate: NotRequired[float | None]
    interval: NotRequired[list[float] | None]
    structures: NotRequired[dict[str, Structure]]


@dataclass(frozen=True)
class Decision(Result):
    """The result for one case, as `predict` and the MONAI transforms return it.

    Attributes:
        id: the case's id, or its position if no id was given.
        group: the case's value of each attribute that the policy groups by.
        set: the prediction set: the classes that remain possible, with the most likely first.
        findings: "ruled_in", "ruled_out" or "undetermined" for each finding, by name.
        confidence: "highly_confident" for a set of one class and no undetermined finding, "cautionary" for at most
            two classes, and "uncertain" for more. Without a prediction set, the undetermined findings are counted.
            It is "non_diagnostic" if the case was not scored, is outside the scope, or its group is not calibrated.
        notes: sentences that a reader must know, such as why nothing was decided. Each is a string that also has a
            `code` and `fields`. Test the code, since the text may change between releases.
        probabilities: the model's probability of each class, or None if the case was not scored.
        basis: which thresholds were used: "group" (those of the case's group), "cautious" (the most cautious of the
            groups that it could belong to), "pooled" (those of all groups together) or "none". The guarantees apply
            only with "group", and with any other basis the confidence is at best "cautionary".
        estimate: in a regression, the model's estimate, or None if the case was not scored.
        interval: in a regression, the prediction interval as (low, high). It is None if no interval can be given, for
            example because the group has too few calibration cases.
        structures: in a segmentation, a dictionary for each structure, by name. It has the `size` of the model's mask,
            the size's `interval` and `unit`, and whether the mask is `accepted` without correction.
        masks: in a segmentation, the model's mask of each structure as a boolean array, by name. A mask is None if the
            case was not scored. The mapping is empty for a case from a score table, which keeps no voxels.
        possible: the possible mask of each structure, in the same form as `masks`. A mask is None if none can be
            given, for example because too few calibration cases had the structure.
    """

    id: str
    group: Group
    set: tuple[str, ...]
    findings: dict[str, State]
    confidence: Confidence
    notes: tuple[Note, ...]
    probabilities: dict[str, float] | None
    basis: Basis

    def record(self) -> DecisionRecord:
        """Return the decision as a dictionary, as the command `predict` writes it in a JSON line."""
        record: DecisionRecord = {
            "id": self.id,
            "group": dict(self.group),
            "set": list(self.set),
            "findings": dict(self.findings),
            "confidence": self.confidence,
            "notes": list(map(str, self.notes)),
        }
        if self.measurement:
            record["estimate"], record["interval"] = self.estimate, list(self.interval or ()) or None
        if self.structures:
            record["structures"] = {name: one.copy() for name, one in self.structures.items()}
        return record

    def unscored_because(self, reason: Note) -> Self:
        """For a case that was kept from the model, with the real reason in place of "no valid scores".

        :meta private:
        """
        return replace(self, notes=(reason,))


class _Alike(NamedTuple):
    """Some cases' ids, a decision for each kind of answer among them, and each case's kind.

    A case's answer is that of its kind, but for its id and its row of `measurements`.
    """

    ids: Sequence[str]
    decisions: Iterator[Decision]
    kinds: NDArray[np.intp]
    measurements: NDArray[np.float64] | None


@dataclass(frozen=True, eq=False, repr=False)
class Decisions(Sequence[Decision]):
    """The result of `predict`: a sequence with a `Decision` for each case, in the order of the input.

    Index it or iterate over it for single cases. For many cases, `to_frame()` is faster, and so are `sets`,
    `ruled_in` and `ruled_out`, which are boolean tensors on the device of the scores.
    """

    results: Results
    _calibration: Calibration
    _unscored: Tensor
    _reasons: Mapping[int, Note]  # why a case with valid scores counts as unscored
    _ids: Sequence[str] | None
    _applied: Sequence[AppliedThresholds]
    _index: Tensor
    _masks: Sequence[tuple[Masks, Masks]] = ()  # the own and the possible ones
    _frame_index: Any = None  # of the caller's DataFrame

    @property
    def sets(self) -> Tensor:
        """Whether each class is in each case's prediction set, as a boolean tensor of shape (cases, classes)."""
        return self.results.sets

    @property
    def ruled_in(self) -> Tensor:
        """Whether each finding is ruled in, as a boolean (cases, findings) tensor in the calibration's order."""
        return self.results.ruled_in

    @property
    def ruled_out(self) -> Tensor:
        """Whether each finding is ruled out, as a boolean (cases, findings) tensor in the calibration's order."""
        return self.results.ruled_out

    @property
    def intervals(self) -> Tensor | None:
        """In a regression, the intervals as a (cases, 2) tensor. The bounds are infinite where there is no interval."""
        return self.results.intervals

    def to_frame(self) -> "DataFrame":
        """Return the decisions as a DataFrame with a row for each case.

        Returns:
            A DataFrame with the index of the DataFrame that was given to `predict`, if any. Its columns are `id`, the
            group's attributes, `set`, one for each finding, `confidence`, `basis` and `notes`. In place of `set`, a
            regression has `estimate`, `low` and `high`, and a segmentation has `size_<name>`, `low_<name>`,
            `high_<name>` and `accepted_<name>` for each structure. If a finding has the name of another column, that
            other column gets a trailing underscore.
        """
        task, columns = self._calibration.task, defaultdict(list)
        parts, kinds, count = list(self._alike()), [], 0

        def add(one: Decision) -> None:
            last = {"confidence": one.confidence, "basis": one.basis, "notes": " ".join(one.notes)}
            before, after = (
                {self._heading(name): cell for name, cell in cells.items()}
                for cells in ({"id": one.id} | one.group | _narrowed(one), last)
            )
            for name, cell in (before | one.findings | after).items():
                columns[name].append(cell)

        if not parts:
            add(undecided(self._calibration, "", dict.fromkeys(task.policy.attributes, ""), _UNSCORED))
            return to_frame({name: [] for name in columns}, self._frame_index)
        for part in parts:
            kinds.append(part.kinds + count)
            count += int(part.kinds.max()) + 1
            for one in part.decisions:
                add(one)
        frame = to_frame(columns).take(np.concatenate(kinds)).reset_index(drop=True)
        measured = [part.measurements for part in parts if part.measurements is not None]
        frame[self._heading("id")] = list(chain.from_iterable(part.ids for part in parts))
        for name, values in zip(
            ("estimate", "low", "high"), np.concatenate(measured).T if measured else (), strict=False
        ):
            frame[self._heading(name)] = np.where(frame[self._heading(name)].isna(), nan, values)
        return frame if self._frame_index is None else frame.set_axis(self._frame_index)

    def _heading(self, name: str) -> str:
        return f"{name}_" if name in self._calibration.task.policy_findings else name

    def _alike(self) -> Iterator[_Alike]:
        """Most cases share their answer with many others, and it is built once for all of them."""
        task, batch = self._calibration.task, self.results
        reasons = np.zeros(len(self), np.int64)
        codes = {reason: code for code, reason in enumerate(set(self._reasons.values()), 1)}
        reasons[list(self._reasons)] = [codes[reason] for reason in self._reasons.values()]
        step = max(_ROWS_AT_ONCE, _VALUES_AT_ONCE // max(4, task.width))
        for start in range(0, len(self), step):
            numbers = range(len(self))[rows := slice(start, start + step)]
            if (traits := task.traits(batch, rows)) is None:
                examples = kinds = np.arange(len(numbers))
            else:
                own = (self._index[rows], self._unscored[rows], *batch.ruled_in[rows].T, *batch.ruled_out[rows].T)
                examples, kinds = distinct_rows([reasons[rows], *(one.cpu().numpy() for one in (*own, *traits.T))])
            measurements = task.measurements(batch, rows)
            yield _Alike(
                list(map(str, numbers)) if self._ids is None else self._ids[rows],
                self._each((examples + start).tolist()),
                kinds,
                None if measurements is None else measurements.cpu().numpy(),
            )

    def __len__(self) -> int:
        return len(self._index)

    def __repr__(self) -> str:
        return f"<Decisions for {len(self)} cases>"

    @overload
    def __getitem__(self, index: int) -> Decision: ...
    @overload
    def __getitem__(self, index: slice) -> list[Decision]: ...
    def __getitem__(self, index: int | slice) -> Decision | list[Decision]:
        rows = range(len(self))[index]
        return list(self._of_rows(rows)) if isinstance(rows, range) else next(self._of_rows([rows]))

    def __iter__(self) -> Iterator[Decision]:
        return self._each(range(len(self)))

    def _each(self, rows: Sequence[int]) -> Iterator[Decision]:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            yield from self._of_rows(rows[start : start + _ROWS_AT_ONCE])

    def _of_rows(self, rows: Sequence[int]) -> Iterator[Decision]:
        task, taken = self._calibration.task, list(rows)
        each = (rows, task.results(self.results, rows), self._index[taken].tolist(), self._unscored[taken].tolist())
        for row, result, index, unscored in zip(*each, strict=True):
            applied = self._applied[index]
            basis: Basis = "none" if unscored else applied.basis
            notes = (self._reasons.get(row, _UNSCORED),) if unscored else applied.notes
            shown = task.unscored_result(result) if unscored else result
            own, possible = self._masks[row] if self._masks else (shown.masks, shown.possible)
            yield Decision(
                id=str(row) if self._ids is None else self._ids[row],
                group=dict(applied.group),
                set=shown.set,
                findings=result.findings,
                confidence="non_diagnostic" if basis == "none" else _capped(result.confidence, basis == "group"),
                notes=notes if basis == "none" else (*notes, *task.notes(result, applied.thresholds)),
                probabilities=shown.probabilities,
                measurement=shown.measurement,
                structures=shown.structures,
                masks=own.withdrawn() if unscored else own,
                possible=possible.withdrawn() if unscored else possible,
                basis=basis,
            )


def json_lines(decisions: Decisions) -> Iterator[str]:
    """Each decision's record as a line of JSON, many lines at a time."""
    for part in decisions._alike():
        forms = np.array([*map(_line_form, part.decisions)], object)
        for start in range(0, len(part.ids), _LINES_AT_ONCE):
            rows = slice(start, start + _LINES_AT_ONCE)
            own = forms[part.kinds[rows]]
            middles, ends = own[:, 0].tolist(), own[:, 1].tolist()
            pieces = ['{"id": '] * (4 * len(ends))
            pieces[1::4], pieces[2::4] = map(encode_basestring_ascii, part.ids[rows]), middles
            pieces[3::4] = (
                ends if part.measurements is None else map(str.format, ends, *part.measurements[rows].T.tolist())
            )
            yield "".join(pieces)


def _line_form(decision: Decision) -> tuple[str, str]:
    """What follows the id in its line, in two parts. In a regression the second has a gap for each number."""
    text = json.dumps(decision.record() | {"id": 0}, allow_nan=False).removeprefix('{"id": 0') + "\n"
    if not decision.measurement:
        return text, ""
    middle, key, _ = text.rpartition('"estimate": ')
    estimate, interval = "null" if decision.estimate is None else "{0}", "[{1}, {2}]" if decision.interval else "null"
    return middle + key, f'{estimate}, "interval": {interval}}}}}\n'


def _narrowed(result: Result) -> dict[str, object]:
    """The set, or each measurement with its bounds, as cells. NaN where no value is given."""

    def measured(
        name: str, value: float | None, interval: Sequence[float] | None, suffix: str = ""
    ) -> dict[str, object]:
        low, high = interval or (nan, nan)
        return {name + suffix: nan if value is None else value, f"low{suffix}": low, f"high{suffix}": high}

    if result.measurement:
        return measured("estimate", *result.measurement)
    cells: dict[str, object] = {}
    for name, one in result.structures.items():
        cells |= measured("size", one["size"], one["interval"], f"_{name}") | {f"accepted_{name}": one["accepted"]}
    return cells or {"set": result.set}


def decide(calibration: Calibration, cases: ScoredCases) -> Decisions:
    """Decide each case by its group's thresholds, unless it is unscored, an outlier or outside the scope."""
    calibration.check_model(cases.model)
    task, limit = calibration.task, calibration.outlier_above
    index, groups = assign_groups(calibration.policy.groups, cases.attributes, len(cases), cases.where)
    applied = [thresholds_for(calibration, group) for group in groups]
    doubts = {
        "model_unnamed": cases.model and not calibration.model,
        "outlier_untested": limit is not None and cases.outlier_scores is None,
    }
    if notes := [Note(code) for code, holds in doubts.items() if holds]:
        applied = [replace(each, notes=(*each.notes, *notes)) for each in applied]
    unscored, reasons = task.unscored(cases.evidence), {}
    if limit is not None and cases.outlier_scores is not None:
        outlying = ~(cases.outlier_scores <= limit) & ~unscored.cpu()  # NaN too
        reasons = dict.fromkeys(outlying.nonzero()[:, 0].tolist(), _OUTLIER)
    if reasons := reasons | calibration.scope.outside(cases.attributes, len(cases)):
        unscored[list(reasons)] = True
    index = index.to(unscored.device)
    thresholds = [*(each.thresholds for each in applied), None]
    results = task.decide(cases.evidence, cases.ids, thresholds, index.masked_fill(unscored, len(applied)))
    return Decisions(results, calibration, unscored, reasons, cases.ids, applied, index)


def undecided(calibration: Calibration, case_id: str, attributes: Mapping[str, str], reason: Note) -> Decision:
    """The answer for a case that was kept from the model."""
    evidence = torch.full((1, calibration.task.width), torch.nan)
    columns = {name: [value] for name, value in attributes.items()}
    return decide(calibration, ScoredCases(evidence, attributes=columns, ids=[case_id]))[0].unscored_because(reason)


def combine(calibration: Calibration, decisions: Sequence[Decision]) -> Result:
    """A study's result. It is non-diagnostic if any of its cases is."""
    if len(decisions) == 1:
        own = {one.name: getattr(decisions[0], one.name) for one in fields(Result)}
        return replace(Result(**own), probabilities=None)
    result = calibration.task.combine(decisions)
    if any(decision.confidence == "non_diagnostic" for decision in decisions):
        return replace(result, confidence="non_diagnostic")
    return replace(result, confidence=_capped(result.confidence, all(one.basis == "group" for one in decisions)))


def suspended(calibration: Calibration, decision: Decision) -> Decision:
    """The decision while a drift alarm is raised: without a rule-out or a promise."""
    result = calibration.task.without_rule_outs(decision)
    kept = vars(replace(result, confidence=_capped(result.confidence, is_promised=False)))
    return replace(decision, **kept, notes=(Note("suspended"),), basis="none")


def without_predictive_values(calibration: Calibration, decision: Decision, shifted: Collection[str]) -> Decision:
    """The decision while these findings' prevalence is in alarm. Miss and false-alarm rates don't depend on it."""
    task = calibration.task
    promised = {
        name: {"ruled_in": one.ppv, "ruled_out": one.npv} for name, one in task.findings.items() if name in shifted
    }
    notes = [
        Note("prevalence_suspended", finding=task.finding_title(name))
        for name in promised
        if any(promised[name].values())
    ]
    if not notes or decision.confidence == "non_diagnostic":
        return decision
    if lost := [name for name, values in promised.items() if values.get(decision.findings[name])]:
        result = task.withdrawn(decision, lost)
        decision = replace(decision, **vars(replace(result, confidence=_capped(result.confidence, is_promised=False))))
    return replace(decision, notes=(*decision.notes, *notes))


def _capped(confidence: Confidence, is_promised: bool) -> Confidence:
    return "cautionary" if confidence == "highly_confident" and not is_promised else confidence
