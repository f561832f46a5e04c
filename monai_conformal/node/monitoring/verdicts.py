"""A verdict on each promise in each group, from the node's labelled cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.fallback import SIDES
from monai_conformal.node.monitoring.rates import EVERYONE, GroupTallies, LiveFigures, Quoted, Tally
from monai_conformal.node.monitoring.state import ModelStatus
from monai_conformal.stats.ranks import cases_needed
from monai_conformal.stats.verdicts import LEVEL, Losses, Verdict, verdict_on
from monai_conformal.tables.groups import group_name
from monai_conformal.tables.names import comparable
from monai_conformal.tasks.records import (
    NPV,
    ON_AVERAGE,
    PPV,
    QUOTED_AS_GAIN,
    SIZE_COVERAGE,
    WRONGLY_ACCEPTED,
    Loss,
    Promise,
)

Standing = Verdict | Literal["in_alarm", "undecided", "not_promised"]

WORST_FIRST: tuple[Standing, ...] = (
    "broken",
    "past",
    "in_alarm",
    "not_promised",
    "undecided",
    "too_few",
    "near",
    "holds",
)


@dataclass(frozen=True)
class LivePromise:
    """A promise in one group, with what was measured of it. `of_class` names a class whose own coverage it is."""

    model: str
    group: str
    loss: Loss
    of_class: str | None
    rate: float
    quoted: Quoted
    squares: float | None
    calibrated_on: int  # 0 if the calibration in use does not make the promise
    confidence: float | None
    exposed: float  # the share of the cases that no alarm kept from erring
    has_decided: bool
    in_alarm: bool

    @property
    def is_floor(self) -> bool:
        return self.loss.name in QUOTED_AS_GAIN

    @property
    def is_on_average(self) -> bool:
        return self.loss.name in ON_AVERAGE

    @property
    def promised(self) -> float:
        return 1 - self.rate if self.is_floor else self.rate

    def standing(self, level: float) -> Standing:
        total, of = self.quoted
        losses = Losses(round(of - total if self.is_floor else total, 6), of, self.squares)
        verdict = verdict_on(losses, self.rate, level, self.calibrated_on, self.confidence, self.exposed)
        if verdict in ("broken", "past"):
            # One calibration may fall short of what is promised on average, by an unknown amount.
            return verdict if self.calibrated_on and not self.is_on_average else "past"
        if not self.calibrated_on:
            return "not_promised"
        return "in_alarm" if self.in_alarm else verdict if self.has_decided else "undecided"


def standings(promises: Sequence[LivePromise]) -> dict[LivePromise, Standing]:
    """Judged together: among many promises, some are always past their target by chance."""
    level = LEVEL / max(sum(bool(one.quoted.of) for one in promises), 1)
    return {one: one.standing(level) for one in promises}


def live_promises(calibration: Calibration, figures: LiveFigures, status: ModelStatus) -> Iterator[LivePromise]:
    """All that the policy asks for, in each group that had a case."""
    alarmed = {comparable(alarm["group"]) for alarm in status["alarms"]}
    shifted = {alarm["finding"] for alarm in status["prevalence_alarms"]}
    for group in figures.groups:
        made, watched = _made(calibration, group)
        in_alarm = bool(alarmed if group.name == EVERYONE else alarmed & {comparable(name) for name in watched})
        total, confidence = group.total, calibration.policy.confidence
        for asked in calibration.task.promises(None):
            loss, cases = asked.loss, made.get(asked.loss, 0)
            rules_in = bool(loss.finding) and SIDES[loss.name][0] == "in"  # no alarm of a group suspends those
            measured: list[tuple[str | None, Quoted, int]] = [(None, total.quoted(loss), cases)]
            for name in figures.classes if loss == Loss("coverage") else ():
                # A calibration does not keep how many cases each class had. They had about today's share.
                about = round(cases * total.covered(name).of / max(total.quoted(loss).of, 1))
                measured.append((name, total.covered(name), cases and max(about, cases_needed(asked.rate, confidence))))
            for of_class, quoted, calibrated_on in measured:
                yield LivePromise(
                    figures.model,
                    group.name,
                    loss,
                    of_class,
                    asked.rate,
                    quoted,
                    total.squares(loss),
                    calibrated_on,
                    confidence,
                    exposed=1 if rules_in else 1 - total["suspended"] / max(total["cases"], 1),
                    has_decided=_has_decided(total, loss, figures),
                    in_alarm=in_alarm or (loss.name in (PPV, NPV) and loss.finding in shifted),
                )


def _made(calibration: Calibration, group: GroupTallies) -> tuple[dict[Loss, int], list[str]]:
    """The promises that a group has, each with its calibration cases, and the groups whose alarms speak for it."""
    parts = [
        own
        for own in calibration.groups
        if group.name == EVERYONE or comparable(group_name(own.group)) == comparable(group.name)
    ]
    made: list[Promise] = [
        one for own in parts if calibration.has_enough(own) for one in calibration.task.promises(own) if one.is_made
    ]
    cases: dict[Loss, int] = {}
    for one in made:
        cases[one.loss] = cases.get(one.loss, 0) + one.cases
    for one in calibration.task.promises(calibration.pooled) if len(parts) > 1 else ():  # groups may overlap
        if one.loss in cases:
            cases[one.loss] = min(cases[one.loss], one.cases)
    return cases, [group.name, *(group_name(cell) for own in parts for cell in calibration.watched(own.group))]


def _has_decided(tally: Tally, loss: Loss, figures: LiveFigures) -> bool:
    """What is never decided is never wrong, which shows nothing."""
    if loss.finding:
        return bool(tally.in_state(f"ruled_{SIDES[loss.name][0]}", loss.finding))
    if loss.name == WRONGLY_ACCEPTED:
        return bool(tally.accepted(loss.structure or ""))
    if loss.name == SIZE_COVERAGE or figures.measurand:
        return bool(tally.intervals(loss.structure or ""))
    return tally["cases"] > max(tally["non_diagnostic"], tally["suspended"])
