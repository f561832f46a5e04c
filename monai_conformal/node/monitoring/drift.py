"""Feed new cases to the martingales of the calibration in use, raise alarms, and tell whom they concern."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from math import isnan, nan
from math import log as logarithm
from typing import Any, NamedTuple

from sqlalchemy import Engine, func, select

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.cases import ScoredCases
from monai_conformal.calibration.decision import Decision
from monai_conformal.calibration.drift import DriftWatch, Kind, PrevalenceWatch, drift_scores, prevalence_scores
from monai_conformal.calibration.fallback import AppliedThresholds
from monai_conformal.node.monitoring.calibrations import load_calibration
from monai_conformal.node.monitoring.cases import CaseWriter, StoredCase, writing_cases
from monai_conformal.node.monitoring.evidence import fits, groups_of, scored_cases, true_labels
from monai_conformal.node.monitoring.state import (
    PREVALENCE,
    Monitor,
    current_monitors,
    is_calibration,
    prevalence_alarms,
    read_monitor,
    standing_alarms,
)
from monai_conformal.node.store.actions import NODE, log_action
from monai_conformal.node.store.calibrations import read_calibration, read_outline
from monai_conformal.node.store.dashboard import AlarmScope
from monai_conformal.node.store.schema import (
    alarms,
    calibrations,
    cases,
    martingales,
    read_rows,
    steps,
)
from monai_conformal.tables.groups import ANY, UNKNOWN, Group, group_key, group_name
from monai_conformal.tasks.truth import NO_ANSWER

log = logging.getLogger(__name__)

_CASES_AT_ONCE = 500
_MOST_COMBINATIONS = 5000
_unconcerned_groups: dict[tuple[str, tuple[tuple[str, str], ...]], set[str]] = {}  # by calibration and alarmed group


def concerns(calibration: Calibration, alarmed: Group, case: Decision | AppliedThresholds) -> bool:
    """Whether an alarm for a group concerns a case: one that the group speaks for, or one that borrows its thresholds.

    An alarm for a group that this calibration does not have concerns every case.
    """
    key, borrows = group_key(alarmed), case.basis == "cautious"
    if case.basis == "pooled" or tuple(alarmed) != calibration.policy.attributes or key not in calibration.by_group:
        return True

    def is_alarmed(cell: Group) -> bool:
        pairs = zip(group_key(cell), key, strict=True)
        return all(mine == theirs or (borrows and mine == UNKNOWN and theirs != ANY) for mine, theirs in pairs)

    return any(map(is_alarmed, calibration.watched(case.group)))


def alarm_scopes(engine: Engine) -> list[AlarmScope]:
    """Whom each alarm concerns: among the cases that its calibration decided and, while it stands, among all.

    One on prevalence casts doubt on rule-outs only where `npv` was promised of them.
    """
    with engine.connect() as connection:

        def has_npv(name: str, finding: str) -> bool:
            own = read_calibration(connection, name).findings.get(finding)
            return bool(own and own.npv)

        def unconcerned(name: str, alarmed: Group) -> set[str]:
            if (key := (name, tuple(alarmed.items()))) not in _unconcerned_groups:
                calibration = read_calibration(connection, name)
                own = (AppliedThresholds(group, "group", None, ()) for group in _calibrated_groups(calibration))
                names = {group_name(one.group) for one in own if not concerns(calibration, alarmed, one)}
                _unconcerned_groups[key] = names
            return _unconcerned_groups[key]

        scopes = [
            AlarmScope(
                () if one.kind == PREVALENCE else unconcerned(one.calibration, one.attributes), "", one.calibration
            )
            for one in connection.execute(select(alarms)).all()
            if one.kind != PREVALENCE or has_npv(one.calibration, one.group)
        ]
        for monitor in current_monitors(connection).values():
            scopes += [
                AlarmScope(unconcerned(name, alarm["attributes"]), model=monitor.model)
                for alarm in standing_alarms(connection, monitor)
                for name in {alarm["calibration"], monitor.calibration}
            ]
            if any(has_npv(monitor.calibration, one["finding"]) for one in prevalence_alarms(connection, monitor)):
                scopes.append(AlarmScope((), model=monitor.model))
        return scopes


def _calibrated_groups(calibration: Calibration) -> Iterator[Group]:
    """The groups of cases that borrow no thresholds. A stored case does not tell whose it borrowed."""
    policy, groups = calibration.policy, [own.group for own in calibration.groups]
    if policy.combine_groups == "each":
        values = [sorted({group[name] for group in groups} - {ANY}) for name in policy.attributes]
        crossed = islice(product(*values), _MOST_COMBINATIONS)
        groups = [dict(zip(policy.attributes, each, strict=True)) for each in crossed]
    if name := policy.first_study:
        groups += [group | {name: UNKNOWN} for group in groups]
    for group in groups:
        cells = (calibration.by_group.get(group_key(cell)) for cell in calibration.cells(group))
        if all(own and calibration.has_enough(own) for own in cells):
            yield group


class _Key(NamedTuple):
    """Names a row of `martingales`."""

    monitor: int
    calibration: str
    group: str
    kind: str


class _Step(NamedTuple):
    number: int
    score: float
    log_value: float
    time: float
    attributes: Group | None


@dataclass
class _Martingale:
    """`new_steps` and `alarm` are not in the ledger yet. `alarm` is the step that raised it, with its case."""

    key: _Key
    group: Group
    watch: DriftWatch | PrevalenceWatch
    salt: str
    new_steps: list[_Step] = field(default_factory=list)
    alarm: tuple[int, StoredCase] | None = None

    def add(self, score: float, within: Group | None) -> None:
        name = f"{self.salt} {self.key.group} {self.watch.martingale.cases}"
        if isinstance(self.watch, PrevalenceWatch):
            self.watch.add(score, within or {}, name)
        else:
            self.watch.add(score, name)

    def step(self, score: float, case: StoredCase, within: Group | None = None) -> None:
        self.add(score, within)
        number, value = self.watch.martingale.cases, self.watch.martingale.value
        self.new_steps.append(_Step(number, score, logarithm(value), case.time, within))
        if self.watch.in_alarm and not self.alarm:
            self.alarm = number, case


class Watcher:
    """Runs one model's martingales from the ledger's steps. If two read the same cases, one's work is dropped."""

    def __init__(self, engine: Engine, monitor: int) -> None:
        self._engine, self._id = engine, monitor
        self._martingales: dict[_Key, _Martingale] = {}
        self._left_at: tuple[Any, ...] = ()

    def __call__(self) -> float | None:
        """One round, for a `Loop`: 0 if there may be more to do."""
        with self._engine.connect() as connection:
            monitor = read_monitor(connection, self._id)
            read = connection.execute(_position(monitor)).one()
            own = select(cases).where(cases.c.monitor == self._id).limit(_CASES_AT_ONCE)
            scored, labelled = (
                read_rows(connection, StoredCase, own.where(column > last).order_by(column))
                for column, last in ((cases.c.id, read.last_case), (cases.c.turn, read.last_turn))
            )
        if not (scored or labelled):
            return None
        if self._left_at != (*read, monitor.delta):
            self._martingales = {}
        calibration, self._left_at = load_calibration(self._engine, monitor), ()
        self._feed(calibration, monitor, "scores", scored)
        self._feed(calibration, monitor, "labels", [one for one in labelled if one.id > read.after_case])
        reached = {
            "last_case": scored[-1].id if scored else read.last_case,
            "last_turn": labelled[-1].turn if labelled else read.last_turn,
        }
        with writing_cases(self._engine, self._id) as writer:
            if writer.connection.execute(_position(writer.monitor)).one() != read:
                return 0
            writer.connection.execute(calibrations.update().where(is_calibration(monitor)).values(**reached))
            raised = [one for one in self._martingales.values() if one.new_steps and _save(writer, one)]
        self._left_at = (read.id, read.after_case, *reached.values(), monitor.delta)
        for key in (one.key for one in raised):
            told = monitor.model, key.group, key.kind, key.calibration
            if key.kind != PREVALENCE:
                said = (
                    "DRIFT ALARM for %s, %s: the %s of new cases differ from those of the calibration %s. Recalibrate"
                )
            elif (finding := calibration.findings[key.group]).ppv or finding.npv:
                said = "DRIFT ALARM for %s, %s: its %s seems to differ from that of the calibration %s. Recalibrate"
            else:
                said = "Notice for %s, %s: its %s seems to differ from that of the calibration %s. Nothing is suspended"
            log.warning(said, *told)
        return 0

    def _feed(self, calibration: Calibration, monitor: Monitor, kind: Kind, rows: Sequence[StoredCase]) -> None:
        rows = [one for one in rows if one.first and one.is_usable and fits(calibration, one)]
        if not rows:
            return
        task, scored = calibration.task, scored_cases(calibration, monitor, rows)
        groups = groups_of(calibration, scored)
        scores = _label_scores(calibration, scored, rows) if kind == "labels" else drift_scores(task, scored.evidence)
        for case, group, score in zip(rows, groups, scores, strict=True):
            for cell in () if isnan(score) else calibration.watched(group):
                if own := calibration.by_group.get(group_key(cell)):
                    key = _Key(monitor.id, monitor.calibration, group_name(own.group), kind)
                    if key not in self._martingales:
                        watch = DriftWatch(calibration, own, kind, monitor.delta)
                        self._replay(_Martingale(key, own.group, watch, monitor.salt))
                    self._martingales[key].step(score, case)
        for finding, scores in prevalence_scores(task, scored.evidence).items() if kind == "scores" else ():
            if (key := _Key(monitor.id, monitor.calibration, finding, PREVALENCE)) not in self._martingales:
                self._replay(_Martingale(key, {}, PrevalenceWatch(calibration, finding, monitor.delta), monitor.salt))
            for case, group, score in zip(rows, groups, scores, strict=True):
                self._martingales[key].step(score, case, group)

    def _replay(self, martingale: _Martingale) -> None:
        """Replay the stored steps: a martingale that started afresh would get a second chance of a false alarm."""
        query = select(*steps.c[_Step._fields]).join(martingales).filter_by(**martingale.key._asdict())
        for step in read_rows(self._engine, _Step, query.order_by(steps.c.number)):
            martingale.add(step.score, step.attributes)
        self._martingales[martingale.key] = martingale


def _position(monitor: Monitor) -> Any:
    return select(*calibrations.c["id", "after_case", "last_case", "last_turn"]).where(is_calibration(monitor))


def _label_scores(calibration: Calibration, scored: ScoredCases, rows: Sequence[StoredCase]) -> list[float]:
    """Without a label the score is a mean over the answers. Fewer than at calibration would look like drift."""
    task, truth, pooled = calibration.task, true_labels(calibration, rows), calibration.pooled
    scores = drift_scores(task, scored.evidence, truth)
    if task.has_label or any(one.cases_with + one.cases_without < pooled.cases for one in pooled.findings.values()):
        return scores
    are_whole = (task.answers(truth) != NO_ANSWER).all(dim=1).tolist()
    return [score if is_whole else nan for score, is_whole in zip(scores, are_whole, strict=True)]


def _save(writer: CaseWriter, martingale: _Martingale) -> bool:
    """Store the new steps, and return whether they raised an alarm."""
    connection, key, last = writer.connection, martingale.key, martingale.new_steps[-1]
    row = key._asdict()
    now = {"cases": last.number, "log_value": last.log_value, "log_level": logarithm(martingale.watch.alarm_level)}
    number = connection.scalar(martingales.update().filter_by(**row).values(**now).returning(martingales.c.id))
    number = number or connection.scalar(martingales.insert().returning(martingales.c.id), row | now)
    connection.execute(steps.insert(), [step._asdict() | {"martingale": number} for step in martingale.new_steps])
    alarm, martingale.alarm, martingale.new_steps = martingale.alarm, None, []
    earlier = select(*alarms.c["group", "kind"]).filter_by(monitor=key.monitor, calibration=key.calibration)
    if not alarm or (key.group, key.kind) in (known := connection.execute(earlier).all()):
        return False
    step, case = alarm
    last_case = case.id
    if key.kind == "labels":  # a complete import can bring older cases after newer ones
        seen = (cases.c.monitor == key.monitor) & cases.c.turn.between(1, case.turn)
        last_case = connection.scalars(select(func.max(cases.c.id)).where(seen)).one()
    raised = {"cases": step, "last_case": last_case, "attributes": martingale.group, "time": time.time()}
    connection.execute(alarms.insert(), row | raised)
    told = {"model": writer.monitor.model, "calibration": key.calibration}
    if key.kind == PREVALENCE:
        ends_sample = key.group in read_outline(connection, key.calibration).predictive
        log_action(connection, NODE, f"prevalence {'alarm' if ends_sample else 'notice'}", **told, finding=key.group)
    else:
        ends_sample = all(one.kind == PREVALENCE for one in known)
        log_action(connection, NODE, "drift alarm", **told, group=key.group, kind=key.kind)
    if ends_sample:  # no earlier case will recalibrate, so none may hold up the later ones
        writer.change_monitor(queue_after=max(writer.monitor.queue_after, last_case))
        writer.admit()
    return True
