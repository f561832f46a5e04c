"""Whose thresholds a group's cases get when it has too few of its own, and what a reader must know about them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal
from weakref import finalize

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.notes import Field, Note, percent
from monai_conformal.stats.ranks import cases_needed
from monai_conformal.tables.groups import ANY, MAX_GROUPS, UNKNOWN, Group, group_key, group_name
from monai_conformal.tasks.records import NPV, PPV, Thresholds

Basis = Literal["group", "cautious", "pooled", "none"]

_WORST_FIRST: tuple[Basis, ...] = ("none", "pooled", "cautious", "group")

# For a finding's promise: which way it rules, and which cases it needs.
SIDES = {
    "miss_rate": ("out", "with it"),
    "false_alarm_rate": ("in", "without it"),
    NPV: ("out", "without it"),
    PPV: ("in", "with it"),
}


@dataclass(frozen=True)
class AppliedThresholds:
    """`thresholds` is None exactly if the basis is "none". `group` is spelled as in the calibration."""

    group: Group
    basis: Basis
    thresholds: Thresholds | None
    notes: tuple[Note, ...]


# By a calibration's identity, for as long as it lives. On the calibration itself, a changed copy would inherit them.
_KNOWN: dict[int, dict[tuple[tuple[str, str], ...], AppliedThresholds]] = {}


def thresholds_for(calibration: Calibration, group: Group) -> AppliedThresholds:
    """The most cautious thresholds of the cells that a group belongs to. The weakest of their bases is the basis."""
    known, key = _KNOWN.get(id(calibration)), tuple(group.items())
    if known is None:
        known = _KNOWN[id(calibration)] = {}
        finalize(calibration, _KNOWN.pop, id(calibration), None)
    if (applied := known.get(key)) is None:
        applied = _thresholds_for(calibration, group)
        if len(known) < MAX_GROUPS:
            known[key] = applied
    return applied


def _thresholds_for(calibration: Calibration, group: Group) -> AppliedThresholds:
    parts = [of_cell(calibration, cell) for cell in calibration.cells(group)]
    spelled = {name: value for part in parts for name, value in part.group.items() if value != ANY}
    group = {name: value if value == UNKNOWN else spelled.get(name, ANY) for name, value in group.items()}
    basis = min((part.basis for part in parts), key=_WORST_FIRST.index)
    notes = tuple(
        dict.fromkeys(note for part in parts if basis != "none" or part.basis == basis for note in part.notes)
    )
    if basis == "none":
        return AppliedThresholds(group, basis, None, notes)
    thresholds = parts[0].thresholds
    if len(parts) > 1:
        thresholds = calibration.task.most_cautious([part.thresholds for part in parts])
        # A predictive value does not carry over to a stricter threshold, so a rule-in would then have no bound at all.
        unbounded = [name for name, one in calibration.findings.items() if one.ppv and not one.false_alarm_rate]
        never = {name: thresholds.findings[name].model_copy(update={"rule_in_above": None}) for name in unbounded}
        thresholds = thresholds.model_copy(update={"findings": thresholds.findings | never})
    holder = {"pooled": "all groups together have", "cautious": "a possible group has"}.get(
        basis, "this group has" if len(parts) == 1 else "one of this case's groups has"
    )
    return AppliedThresholds(group, basis, thresholds, (*notes, *_never_ruled(calibration, group, thresholds, holder)))


def of_audited(calibration: Calibration, group: Group) -> AppliedThresholds:
    """As `of_cell`, but also for the cases of a cell of which it is not known whether they are first studies."""
    is_split = calibration.policy.first_study_of(group) == UNKNOWN
    return thresholds_for(calibration, group) if is_split else of_cell(calibration, group)


def of_cell(calibration: Calibration, group: Group) -> AppliedThresholds:
    """The cell's own, else the most cautious that it could have, else the pooled ones if the policy allows that."""
    policy = calibration.policy
    own = calibration.by_group.get(group_key(group))
    group = own.group if own else group
    if own and calibration.has_enough(own):
        return AppliedThresholds(group, "group", own, ())
    if (possible := _possible_groups(calibration, group)) and all(map(calibration.has_enough, possible)):
        note = Note("unknown_group", attributes=" and ".join(name for name, value in group.items() if value == UNKNOWN))
        return AppliedThresholds(group, "cautious", calibration.task.most_cautious(possible), (note,))
    shortage: dict[str, Field] = {
        "group": group_name(group),
        "unit": calibration.unit_of(group),
        "cases": own.cases if own else 0,
        "needed": cases_needed(policy.alpha, policy.confidence),
    }
    if policy.small_groups == "pool" and calibration.has_enough(calibration.pooled):
        return AppliedThresholds(group, "pooled", calibration.pooled, (Note("pooled", **shortage),))
    return AppliedThresholds(group, "none", None, (Note("small_group", **shortage),))


def _possible_groups(calibration: Calibration, group: Group) -> list[Thresholds]:
    """The fully known groups that a case with unknown attributes could belong to."""
    key = group_key(group)
    if UNKNOWN not in key:
        return []
    return [
        part
        for other, part in calibration.by_group.items()
        if UNKNOWN not in other
        and all(mine == theirs or (mine == UNKNOWN and theirs != ANY) for mine, theirs in zip(key, other, strict=True))
    ]


def _never_ruled(calibration: Calibration, group: Group, thresholds: Thresholds | None, holder: str) -> Iterator[Note]:
    """A note for each way in which a finding is never ruled: for too few cases, or too low a predictive value."""
    task, told = calibration.task, set()
    for promise in task.promises(thresholds):
        if promise.is_made or not (finding := promise.loss.finding):
            continue
        (way, side), needed = SIDES[promise.loss.name], cases_needed(promise.rate, calibration.policy.confidence)
        if (finding, way) in told:
            continue
        fields: dict[str, Field] = {"finding": task.finding_title(finding), "way": way}
        if promise.loss.name in (NPV, PPV):
            yield Note("never_predictive", **fields, value=percent(promise.rate, complement=True))
        elif promise.cases < needed:
            told.add((finding, way))
            unit = calibration.unit_of(group)
            yield Note("never_ruled", **fields, side=side, holder=holder, unit=unit, cases=promise.cases, needed=needed)
