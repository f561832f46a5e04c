"""Decisions and losses per group over time, from the tallies."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict, cast

from sqlalchemy import Engine, select

from monai_conformal.node.monitoring.state import find_monitor
from monai_conformal.node.store.calibrations import read_calibration
from monai_conformal.node.store.schema import DAY, tallies

if TYPE_CHECKING:  # a listener imports this module, and must not load torch
    from monai_conformal.calibration.decision import DecisionRecord
    from monai_conformal.tasks.base import AnyTask
    from monai_conformal.tasks.policy import Policy
    from monai_conformal.tasks.records import Loss, Measurand, Structure

EVERYONE = "all patients"
_TITLES = {
    "missed_voxels": "Missed by the possible mask",
    "size_coverage": "True size in the interval",
    "wrongly_accepted": "Wrongly accepted",
    "miss_rate": "Missed",
    "false_alarm_rate": "False alarms",
    "positive_predictive_value": "Rule-ins that are right",
    "negative_predictive_value": "Rule-outs that are right",
}
STATES = ("ruled_in", "ruled_out", "undetermined")


class StoredDecision(TypedDict):
    """What the ledger keeps of a decision. Version 1 kept only the name of its group."""

    set: list[str]
    findings: dict[str, str]
    confidence: str
    suspended: bool
    group: NotRequired[dict[str, str]]
    estimate: NotRequired[float | None]
    interval: NotRequired[list[float] | None]
    structures: NotRequired[dict[str, "Structure"]]


class Quoted(NamedTuple):
    """A mean loss as people quote it: `total` of `of` cases were covered, say, or missed."""

    total: float
    of: int


class Tally(Counter[str]):
    """Sums over cases.

    The keys are "cases", "labelled", "non_diagnostic", "suspended" and "<state> <finding>". A loss has its sum under
    "loss <name> <finding>", and the cases for which it counts under "of <name> <finding>". A structure takes
    the finding's place.
    The name "class" is for the coverage of one class. "width" is summed over the cases that "intervals" counts.
    Those two and "accepted" are also kept per structure, whose name then follows them.
    """

    def quoted(self, loss: "Loss") -> Quoted:
        from monai_conformal.tasks.records import QUOTED_AS_GAIN

        total, of = self[_key("loss", loss)], self[_key("of", loss)]
        return Quoted(of - total if loss.name in QUOTED_AS_GAIN else total, of)

    def squares(self, loss: "Loss") -> float | None:
        """The sum of a loss's squares, if it takes other values than 0 and 1."""
        from monai_conformal.tasks.records import MISSED_VOXELS

        return self[_key("squares", loss)] if loss.name == MISSED_VOXELS else None

    def covered(self, name: str) -> Quoted:
        """Of the cases of one class, which are counted where coverage is promised for each."""
        of = self[f"of class {name}"]
        return Quoted(of - self[f"loss class {name}"], of)

    def intervals(self, structure: str = "") -> int:
        return self[f"intervals {structure}".rstrip()]

    def mean_width(self, structure: str = "") -> float | None:
        return self[f"width {structure}".rstrip()] / count if (count := self.intervals(structure)) else None

    def accepted(self, structure: str) -> int:
        return self[f"accepted {structure}"]

    def in_state(self, state: str, finding: str) -> int:
        return self[f"{state} {finding}"]

    def decided(self, finding: str) -> int:
        """A comparison of version 1 does not tell which way. A calibration that lacks the finding decides none."""
        is_known = any(f"{state} {finding}" in self for state in STATES)
        return self["cases"] - self.in_state("undetermined", finding) if is_known else 0


class GroupTallies(NamedTuple):
    name: str
    total: Tally
    periods: dict[int, Tally]  # by the time at which each begins, oldest first, and with the empty ones


class LiveFigures(NamedTuple):
    model: str
    findings: list[str]
    limits: dict["Loss", float | None]  # from `watched_losses`
    groups: list[GroupTallies]
    classes: list[str]  # those whose own coverage has been counted
    measurand: "Measurand | None"
    structures: list[str]
    unit: str  # of the intervals' width, in words


class GroupComparison(TypedDict):
    """`old` and `new` are tallies."""

    name: str
    old: Mapping[str, float]
    new: Mapping[str, float]


class Releases(TypedDict):
    drafts: int
    released: int
    wrong: int


class GateComparison(TypedDict):
    promises: str
    old: Releases
    new: Releases
    tries: NotRequired[int]  # how many gates have been made on these or fewer cases, this one included


class CalibrationComparison(TypedDict):
    """How a proposed calibration did beside the one in use."""

    old: str
    new: str
    cases: dict[str, int]  # by their use: calibrate, gate or compare
    promises: str
    warnings: list[str]
    losses: list[tuple[str, str | None] | tuple[str, str | None, str | None]]  # the fields of each `Loss`
    groups: list[GroupComparison]
    gate: GateComparison | None
    unit: NotRequired[str]  # of the intervals' width, in words


def _key(kind: str, loss: "Loss") -> str:
    return " ".join(filter(None, (kind, *loss)))


def loss_heading(task: "AnyTask", loss: "Loss") -> str:
    return _TITLES.get(loss.name) or ("Truth in the interval" if task.measurand else "Truth in the set")


def loss_title(task: "AnyTask", loss: "Loss", of_class: str | None = None) -> str:
    """With the finding, structure or class that it is about."""
    name, heading = loss.structure or of_class, loss_heading(task, loss)
    about = task.finding_title(loss.finding) if loss.finding else name and task.class_title(name)
    return f"{about}: {heading[0].lower()}{heading[1:]}" if about else heading


def width_unit(task: "AnyTask") -> str:
    from monai_conformal.tasks.segmentation_policy import SegmentationPolicy

    if isinstance(task.policy, SegmentationPolicy):
        return (task.policy.unit or "pixels").replace("mm2", "mm²")
    return task.measurand.unit_words if task.measurand else ""


def watched_losses(task: "AnyTask") -> dict["Loss", float | None]:
    """The promised losses with their rates. Each finding's misses and false alarms are watched even without one."""
    from monai_conformal.tasks.records import Loss

    promised: dict[Loss, float | None] = {promise.loss: promise.rate for promise in task.promises(None)}
    errors = [Loss(name, finding) for finding in task.findings for name in ("miss_rate", "false_alarm_rate")]
    return {loss: rate for loss, rate in promised.items() if not loss.finding} | dict.fromkeys(errors) | promised


def tallied_groups(policy: "Policy", decision: StoredDecision, name: str) -> set[str]:
    """The groups whose rates a case is part of: those that have a promise, and everyone. `name` is its own group's."""
    from monai_conformal.tables.groups import group_name

    cells = policy.cells(decision.get("group", {}))
    return {EVERYONE, *([group_name(cell).replace("\0", "") for cell in cells] if len(cells) > 1 else [name])}


def contribution(
    task: "AnyTask", decision: StoredDecision, label: list[str] | None = None, answers: dict[str, bool] | None = None
) -> dict[str, float]:
    """What one case adds to a tally. Give its label and answers only if they count."""
    from monai_conformal.reports.revisions import stored_result
    from monai_conformal.tasks.records import MISSED_VOXELS

    keys = ["cases", *(f"{state} {name}" for name, state in decision["findings"].items())]
    keys += ["non_diagnostic"] * (decision["confidence"] == "non_diagnostic") + ["suspended"] * decision["suspended"]
    added: dict[str, float] = dict.fromkeys(keys, 1)
    added |= _measures(decision)
    if label is None and not answers:
        return added
    added["labelled"], watched, result = 1, watched_losses(task), stored_result(cast("DecisionRecord", decision))
    for loss, value in task.case_losses(result, label, answers).items():
        if loss in watched:
            added |= {_key("of", loss): 1, _key("loss", loss): value}
            if loss.name == MISSED_VOXELS:
                added[_key("squares", loss)] = value**2
    if label is not None:
        for name, missed in task.class_losses(task.as_batch([result]), task.truth(["|".join(label)], str)).items():
            if not missed.isnan():
                added |= {f"of class {name}": 1, f"loss class {name}": float(missed)}
    return added


def _measures(decision: StoredDecision) -> dict[str, float]:
    structures = decision.get("structures", {})
    added: dict[str, float] = {f"accepted {name}": 1 for name, one in structures.items() if one["accepted"]}
    intervals = {"": decision.get("interval")} | {f" {name}": one["interval"] for name, one in structures.items()}
    for suffix, interval in intervals.items():
        if interval:
            added |= {f"intervals{suffix}": 1, f"width{suffix}": interval[1] - interval[0]}
    return added


def by_group(parts: Iterable[tuple[str, Mapping[str, float]]]) -> dict[str, Tally]:
    """The sums per group, with that of everyone last."""
    sums: dict[str, Tally] = defaultdict(Tally)
    for group, counts in parts:
        sums[group].update(counts)
    return {name: sums[name] for name in sorted(sums, key=lambda name: (name == EVERYONE, name))}


def live_figures(engine: Engine, model: str | None, days: int = 182, step: int = 7) -> LiveFigures:
    """Of the decisions as they were reported, in periods of `step` days of which the last ends today (UTC)."""
    monitor, today = find_monitor(engine, model), int(time.time() // DAY)
    recent = select(tallies).where(tallies.c.monitor == monitor.id, tallies.c.day > today - days)
    periods: dict[int, list[tuple[str, dict[str, float]]]] = defaultdict(list)
    with engine.connect() as connection:
        task = read_calibration(connection, monitor.calibration).task
        for row in connection.execute(recent):
            periods[(today - row.day) // step].append((row.group, row.counts))
    sums = {(today + 1 - (back + 1) * step) * DAY: by_group(periods[back]) for back in range(-(-days // step))[::-1]}
    groups = [
        GroupTallies(name, total, {start: of.get(name, Tally()) for start, of in sums.items()})
        for name, total in by_group(part for parts in periods.values() for part in parts).items()
    ]
    classes = [name for name in task.classes if groups and groups[-1].total.covered(name).of]
    measured = task.measurand, list(task.structures), width_unit(task)
    return LiveFigures(monitor.model, list(task.findings), watched_losses(task), groups, classes, *measured)
