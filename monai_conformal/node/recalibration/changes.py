"""A switch of a model's calibration. If it would lose something, it is made only once the user accepts that."""

import hashlib
from dataclasses import dataclass

from sqlalchemy import Engine

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.errors import InputError
from monai_conformal.gate.gate import Gate
from monai_conformal.node.monitoring.calibrations import (
    find_calibration,
    list_calibrations,
    load_gate,
    roll_back,
    switch,
    way_back,
)
from monai_conformal.node.monitoring.rates import CalibrationComparison
from monai_conformal.node.monitoring.state import Monitor, find_monitor, prevalence_alarms, standing_alarms
from monai_conformal.node.recalibration import setbacks
from monai_conformal.node.recalibration.setbacks import Setback
from monai_conformal.node.store.calibrations import read_calibration


class UnacceptedError(InputError):
    """A change would lose something, and whoever asked for it has not accepted that."""


@dataclass(frozen=True)
class Change:
    """From the calibration in use to another. There is a `comparison` if these two were compared on cases."""

    model: str
    old: Calibration
    new: Calibration
    gates: tuple[Gate | None, Gate | None]
    comparison: CalibrationComparison | None
    setbacks: tuple[Setback, ...]
    is_back: bool

    @property
    def token(self) -> str:
        """A digest of the setbacks. A user who sends it back has been shown exactly these."""
        told = repr((self.model, self.old.id, self.new.id, self.setbacks))
        return hashlib.sha256(told.encode()).hexdigest()[:16]


def planned(engine: Engine, model: str | None, name: str | None) -> Change:
    """Plans a switch to the calibration `name`. Without a name, it plans the switch back to the previous one."""
    monitor, named = find_monitor(engine, model), None if name is None else find_calibration(engine, model, name).id
    with engine.connect() as connection:
        target = named or way_back(connection, monitor)
        if target == monitor.calibration:
            raise InputError(f"The calibration {target} is in use already.")
        old, new = (read_calibration(connection, one) for one in (monitor.calibration, target))
    gates = _gate_under(engine, monitor, monitor.calibration), _gate_under(engine, monitor, target)
    found = [*setbacks.of_thresholds(old, new), *setbacks.of_gates(*gates), *_of_alarms(engine, monitor, new, target)]
    if comparison := _compared(engine, model, monitor.calibration, target):
        found += [*setbacks.of_cases(old, comparison, found)]
    found.sort(key=lambda one: not one.is_total)
    return Change(monitor.model, old, new, gates, comparison, tuple(found), name is None)


def carry_out(engine: Engine, change: Change, user: str, accepted: str = "") -> None:
    """A change that loses something needs its `token` as `accepted`."""
    if change.setbacks and accepted != change.token:
        raise UnacceptedError("Nothing was changed, since something would be lost and that was not accepted.")
    lost = " ".join(map(str, change.setbacks))
    if change.is_back:
        roll_back(engine, change.model, user, change.old.id, lost)
    else:
        switch(engine, change.model, change.new.id, user, change.old.id, lost)


def _gate_under(engine: Engine, monitor: Monitor, name: str) -> Gate | None:
    """Workers use a stored gate only with the node file's drafter and gate policy."""
    gate, like = load_gate(engine, monitor, name)[0], load_gate(engine, monitor, monitor.configured)[0]
    return gate if gate and like and (gate.policy, gate.inputs.drafter) == (like.policy, like.inputs.drafter) else None


def _of_alarms(engine: Engine, monitor: Monitor, new: Calibration, target: str) -> list[Setback]:
    """An alarm applies to every calibration that was made before it."""
    with engine.connect() as connection:
        (groups_now, findings_now), (groups_then, findings_then) = (
            (
                {alarm["group"] for alarm in standing_alarms(connection, one)},
                {alarm["finding"] for alarm in prevalence_alarms(connection, one) if not alarm["is_notice"]},
            )
            for one in (monitor, monitor._replace(calibration=target))
        )
    groups = tuple(sorted(groups_then - groups_now))
    titles = tuple(new.task.finding_title(name) for name in sorted(findings_then - findings_now))
    return [Setback("alarm", groups)] * bool(groups) + [Setback("prevalence", what=titles)] * bool(titles)


def _compared(engine: Engine, model: str | None, old: str, new: str) -> CalibrationComparison | None:
    """The stored comparison of these two, turned round if the way leads back."""
    stored = {(it["old"], it["new"]): it for one in list_calibrations(engine, model) if (it := one.comparison)}
    if (old, new) in stored or not (other := stored.get((new, old))):
        return stored.get((old, new))
    turned = other.copy()
    turned["old"], turned["new"], turned["warnings"] = old, new, []
    turned["groups"] = [{"name": one["name"], "old": one["new"], "new": one["old"]} for one in other["groups"]]
    if gate := other["gate"]:
        turned["gate"] = {"promises": "", "old": gate["new"], "new": gate["old"]}
    return turned
