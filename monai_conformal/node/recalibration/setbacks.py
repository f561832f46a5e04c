"""What would be lost if one calibration took the place of another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.fallback import SIDES, of_cell
from monai_conformal.calibration.scope import Scope
from monai_conformal.errors import listed
from monai_conformal.gate.gate import Gate
from monai_conformal.node.monitoring.rates import EVERYONE, CalibrationComparison, Tally, loss_title
from monai_conformal.tables.groups import ANY, Group, group_key, group_name
from monai_conformal.tables.names import comparable
from monai_conformal.tasks.base import AnyTask
from monai_conformal.tasks.records import MISSED_VOXELS, SIZE_COVERAGE, WRONGLY_ACCEPTED, Loss

Ability = Literal["rule_out", "rule_in", "differential", "interval", "possible_mask", "size_interval", "accept"]
Kind = (
    Ability
    | Literal["everything", "promises", "promise", "regrouped", "confidence", "gate", "outliers", "scope"]
    | Literal[
        "alarm",
        "prevalence",
        "fewer_out",
        "fewer_in",
        "fewer_decided",
        "fewer_accepted",
        "fewer_released",
        "wider",
        "longer",
    ]
)

_OF_STRUCTURES: dict[str, Ability] = {
    MISSED_VOXELS: "possible_mask",
    SIZE_COVERAGE: "size_interval",
    WRONGLY_ACCEPTED: "accept",
}
# Each with the word that leads to what it is about.
_VERBS: dict[Kind, tuple[str, str]] = {
    "rule_out": ("rule out", ""),
    "rule_in": ("rule in", ""),
    "differential": ("narrow down the differential", ""),
    "interval": ("get an interval", ""),
    "possible_mask": ("get a possible mask", "of "),
    "size_interval": ("get an interval for the size", "of "),
    "accept": ("have a mask accepted", "for "),
    "gate": ("have a draft released", ""),
}
_SENTENCES: dict[Kind, str] = {
    "everything": "Nothing would be decided any more for {groups}.",
    "promises": "There would be no promise any more for {groups}, which would borrow the thresholds of others.",
    "promise": "These promises would end or be weaker for {groups}: {what}.",
    "regrouped": "The promises would no longer hold for each of today's groups by {what}.",
    "confidence": "The promises would hold with less confidence.",
    "scope": "The scope would be narrower, so nothing would be decided outside: {what}.",
    "outliers": "The outlier test would be off, so any image could get a decision.",
    "alarm": "A drift alarm would apply again for {groups}.",
    "prevalence": "An alarm on prevalence would apply again for {what}.",
    "fewer_out": "Much less would be ruled out: {what}.",
    "fewer_in": "Much less would be ruled in: {what}.",
    "fewer_decided": "Much less would be decided: {what}.",
    "fewer_accepted": "Far fewer masks would be accepted: {what}.",
    "fewer_released": "Far fewer drafts would be released: {what}.",
    "wider": "Intervals would be much wider: {what}.",
    "longer": "Differentials would be much longer: {what}.",
}
_MUCH = 1.5  # the factor by which a figure must get worse
_FEWEST = 5  # cases that must show it


class Drop(NamedTuple):
    """A figure of the compared cases. It is a count out of `of`, or without that a mean."""

    title: str
    group: str
    old: float
    new: float
    of: int | None = None
    unit: str = ""

    def __str__(self) -> str:
        name = " in ".join(filter(None, (self.title, self.group if self.group != EVERYONE else "")))
        form = ",.0f" if self.of else ".3g"
        end = f"of {self.of:,}" if self.of else self.unit
        return f"{name} from {self.old:{form}} to {self.new:{form}} {end}".strip()


@dataclass(frozen=True)
class Setback:
    """`what` is lost in these `groups`. With `is_total` no group keeps it, and without `what` none of its kind."""

    kind: Kind
    groups: tuple[str, ...] = ()
    what: tuple[str | Drop, ...] = ()
    is_total: bool = False

    def __str__(self) -> str:
        groups = "; ".join(self.groups[:8]) + f" and {len(self.groups) - 8:,} more" * (len(self.groups) > 8)
        what = listed(self.what, 20)
        if self.kind in _SENTENCES:
            return _SENTENCES[self.kind].format(groups=groups, what=what)
        verb, link = _VERBS[self.kind]
        verb += f" {link}{what}" if what else ""
        return f"No group could {verb} any more." if self.is_total else f"Could no longer {verb}: {groups}."


class Service(NamedTuple):
    """What a calibration does for a group: what it can say, each with a title, and the rates that it promises."""

    abilities: frozenset[tuple[Ability, str]]
    promises: dict[Loss, float]


def service(calibration: Calibration, group: Group) -> Service:
    """Borrowed thresholds decide, but promise nothing. A promise that can never rule a finding out is not counted."""
    task, applied = calibration.task, of_cell(calibration, group)
    made = [one for one in task.promises(applied.thresholds) if applied.thresholds and one.is_made]
    blocked = {one.loss.finding for one in made if one.blocked_by}
    promises = {
        one.loss: one.rate
        for one in made
        if not (one.loss.finding in blocked and _ability(calibration, one.loss)[0] == "rule_out")
    }
    abilities = frozenset(_ability(calibration, loss) for loss in promises)
    return Service(abilities, promises if applied.basis == "group" else {})


def _ability(calibration: Calibration, loss: Loss) -> tuple[Ability, str]:
    task = calibration.task
    if loss.finding:
        return "rule_out" if SIDES[loss.name][0] == "out" else "rule_in", task.finding_title(loss.finding)
    if loss.structure:
        return _OF_STRUCTURES[loss.name], task.class_title(loss.structure)
    return "interval" if task.measurand else "differential", ""


def _has_same_groups(old: Calibration, new: Calibration) -> bool:
    return (old.policy.groups, old.policy.combine_groups) == (new.policy.groups, new.policy.combine_groups)


def _shared(old: Calibration, new: Calibration) -> list[str]:
    """The attributes that both divide alike."""
    return [one.attribute for one in old.policy.groups if one in new.policy.groups]


def _successor(old: Calibration, new: Calibration, group: Group) -> Service:
    """What `new` does for all cases of one of the groups of `old`, whose policy may have other groups."""
    if _has_same_groups(old, new):
        return service(new, group)
    shared = [name for name in _shared(old, new) if group[name] != ANY]
    parts = [
        service(new, own.group)
        for own in new.groups
        if all(own.group[name] == ANY or comparable(own.group[name]) == comparable(group[name]) for name in shared)
    ] or [Service(frozenset(), {})]
    promises = {loss: rate for loss, rate in parts[0].promises.items() if all(loss in one.promises for one in parts)}
    return Service(frozenset.intersection(*(one.abilities for one in parts)), promises)


def of_thresholds(old: Calibration, new: Calibration) -> Iterator[Setback]:
    """What no group could do any more comes first."""
    groups = {group_name(own.group): own.group for own in old.groups}
    if _has_same_groups(old, new):
        groups |= {group_name(own.group): own.group for own in new.groups if group_key(own.group) not in old.by_group}
    pairs = {name: (service(old, group), _successor(old, new, group)) for name, group in groups.items()}
    left = {ability for own in new.groups for ability in service(new, own.group).abilities}
    idle = tuple(name for name, (before, after) in pairs.items() if before.abilities and not after.abilities)
    borrowing = tuple(
        name for name, (before, after) in pairs.items() if before.promises and after.abilities and not after.promises
    )
    lost: dict[tuple[Ability, str], list[str]] = defaultdict(list)
    weaker: dict[Loss, list[str]] = defaultdict(list)
    for name, (before, after) in pairs.items():
        for ability in before.abilities - after.abilities:
            lost[ability] += [name] * (ability not in left or name not in idle)
        for loss, rate in before.promises.items() if after.promises else ():
            if after.promises.get(loss, 1) > rate and _ability(old, loss) in after.abilities:
                weaker[loss].append(name)
    alike: dict[tuple[bool, Ability, tuple[str, ...]], list[str]] = defaultdict(list)
    for (kind, title), names in sorted(lost.items(), key=lambda item: ([*_VERBS].index(item[0][0]), item[0][1])):
        if names:
            is_total = (kind, title) not in left
            alike[is_total, kind, () if is_total else tuple(names)] += [title] * bool(title)
    kinds_left = {kind for kind, _ in left}
    found = [
        Setback(kind, names, tuple(titles) if kind in kinds_left else (), is_total)
        for (is_total, kind, names), titles in alike.items()
    ]
    yield from (one for one in found if one.is_total)
    yield from [Setback("everything", idle)] * bool(idle) + [Setback("promises", borrowing)] * bool(borrowing)
    yield from (one for one in found if not one.is_total)
    for where in dict.fromkeys(map(tuple, weaker.values())):
        titles = [loss_title(old.task, loss) for loss, names in weaker.items() if tuple(names) == where]
        yield Setback("promise", where, tuple(titles))
    yield from _of_policy(old, new)


def _of_policy(old: Calibration, new: Calibration) -> Iterator[Setback]:
    """A calibration from the node file may have another policy."""
    uncrossed = len(old.policy.groups) > 1 and old.policy.combine_groups == "crossed" != new.policy.combine_groups
    if attributes := [name for name in old.policy.attributes if uncrossed or name not in _shared(old, new)]:
        yield Setback("regrouped", what=tuple(attributes))
    if (new.policy.confidence or 0) < (old.policy.confidence or 0):
        yield Setback("confidence")
    if getattr(old.policy, "per_class", False) > getattr(new.policy, "per_class", False):
        yield Setback("regrouped", what=("true class",))
    if narrower := _narrowed(old.scope, new.scope).summary():
        yield Setback("scope", what=(narrower,))
    if old.outlier_above is not None and new.outlier_above is None:
        yield Setback("outliers")


def _narrowed(old: Scope, new: Scope) -> Scope:
    """The parts of the new scope that leave out something of the old. What is empty leaves out nothing."""

    def covers(field: str) -> bool:
        before, after = getattr(old, field), getattr(new, field)
        if not (before and after):
            return not after
        if field in ("age", "extent_mm"):
            ends = [(before, after)] if field == "age" else zip(before, after, strict=True)
            return all(now[0] <= then[0] and then[1] <= now[1] for then, now in ends)
        return {*map(comparable, before)} <= {*map(comparable, after)}

    return Scope.model_validate({field: value for field, value in new if not covers(field)})


def open_groups(gate: Gate | None) -> list[str]:
    return [group_name(own.group) for own in (gate.groups if gate else ()) if own.threshold is not None]


def of_gates(old: Gate | None, new: Gate | None) -> Iterator[Setback]:
    left = {comparable(name) for name in open_groups(new)}
    if closed := tuple(name for name in open_groups(old) if comparable(name) not in left):
        yield Setback("gate", closed, is_total=not left)


def is_much_less(old: float, new: float) -> bool:
    return old >= _MUCH * new and old - new >= _FEWEST


def is_much_larger(old: float | None, new: float | None, cases: int) -> bool:
    return old is not None and new is not None and new > old and new >= _MUCH * old and cases >= _FEWEST


def of_cases(old: Calibration, comparison: CalibrationComparison, known: Sequence[Setback]) -> Iterator[Setback]:
    """What the compared cases show beyond the `known` setbacks. A group is named only if not everyone shows it.

    A setback is a fall by a third and by at least five cases, or sets or intervals that grow by half.
    """
    drops: dict[Kind, dict[str, list[Drop]]] = defaultdict(lambda: defaultdict(list))
    for group in comparison["groups"]:
        sides = Tally(group["old"]), Tally(group["new"])
        for kind, ability, drop in _drops(old.task, group["name"], *sides, comparison.get("unit", "")):
            if not any(_tells(one, ability, drop) for one in known):
                drops[kind][drop.title].append(drop)
    for kind, by_title in drops.items():
        told = [[one for one in each if one.group == EVERYONE] or each for each in by_title.values()]
        yield Setback(kind, what=tuple(drop for each in told for drop in each))
    if (gate := comparison["gate"]) and not any(one.kind == "gate" and one.is_total for one in known):
        before, after = gate["old"]["released"], gate["new"]["released"]
        if is_much_less(before, after):
            yield Setback("fewer_released", what=(Drop("", EVERYONE, before, after, gate["old"]["drafts"]),))


def _tells(known: Setback, ability: Ability, drop: Drop) -> bool:
    if known.kind == "everything":
        return drop.group in known.groups
    is_same = known.kind == ability and (not known.what or drop.title in known.what)
    return is_same and (known.is_total or drop.group in known.groups)


def _fewer_decisions(task: AnyTask, group: str, old: Tally, new: Tally) -> Iterator[tuple[Kind, Ability, Drop]]:
    for name in task.findings:
        counts: dict[tuple[Kind, Ability], list[int]] = {
            ("fewer_out", "rule_out"): [one.in_state("ruled_out", name) for one in (old, new)],
            ("fewer_in", "rule_in"): [one.in_state("ruled_in", name) for one in (old, new)],
        }
        if not any(is_much_less(*each) for each in counts.values()):
            counts = {("fewer_decided", "rule_out"): [one.decided(name) for one in (old, new)]}
        for (kind, ability), (before, after) in counts.items():
            if is_much_less(before, after):
                yield kind, ability, Drop(task.finding_title(name), group, before, after, old["cases"])


def _drops(task: AnyTask, group: str, old: Tally, new: Tally, unit: str) -> Iterator[tuple[Kind, Ability, Drop]]:
    cases = old["cases"]
    yield from _fewer_decisions(task, group, old, new)
    for name in task.structures:
        if is_much_less(before := old.accepted(name), after := new.accepted(name)):
            yield "fewer_accepted", "accept", Drop(task.class_title(name), group, before, after, cases)
    for name in task.structures or [""]:
        narrow, wide = old.mean_width(name), new.mean_width(name)
        if is_much_larger(narrow, wide, min(old.intervals(name), new.intervals(name))):
            drop = Drop(name and task.class_title(name), group, narrow or 0, wide or 0, unit=unit)
            yield "wider", "size_interval" if name else "interval", drop
    if old["size"] and is_much_larger(old["size"], new["size"], cases):
        yield "longer", "differential", Drop("", group, old["size"] / cases, new["size"] / cases, unit="classes")
