"""The smallest change of policy that would give a promise that a group lacks the cases for.

It reads the counts alone. A choice made from them leaves the scores unseen, and so keeps the promises valid.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.errors import listed
from monai_conformal.stats.ranks import cases_needed
from monai_conformal.tables.groups import ANY, UNKNOWN, Group, group_key
from monai_conformal.tables.names import as_text
from monai_conformal.tasks.records import Loss, Thresholds

_GROUP = Loss("group")
_WORDS = {"group": "calibrate this group", "miss_rate": "rule out {}", "false_alarm_rate": "rule in {}"}

Counts = Counter[Loss]


class Advice:
    def __init__(self, calibration: Calibration) -> None:
        self._calibration, self._policy = calibration, calibration.policy
        rates = {one.loss: one.rate for one in calibration.task.promises(None) if one.loss.name in _WORDS}
        self._needed = {
            loss: cases_needed(rate, self._policy.confidence)
            for loss, rate in ({_GROUP: self._policy.alpha} | rates).items()
        }

    def for_group(self, own: Thresholds) -> Iterator[str]:
        """For each promise that lacks cases, the first change that would give it."""
        counts = _counts(own)
        lacking = [loss for loss, needed in self._needed.items() if counts[loss] < needed]
        for change, after in self._changes(own) if lacking else ():
            gained = [loss for loss in lacking if all(after[each] >= self._needed[each] for each in (loss, _GROUP))]
            if gained:
                lacking = [loss for loss in lacking if loss not in gained]
                yield f"To {_described(gained)}: {change}."
        if lacking and self._policy.groups:
            yield f"Only more cases or a higher rate would {_described(lacking)}."

    def _changes(self, own: Thresholds) -> Iterator[tuple[str, Counts]]:
        """Each change, the smallest first, with the cases that the group would then have."""
        policy, group = self._policy, own.group
        for grouping in policy.groups:
            if (band := group[grouping.attribute]) in grouping.bands and len(grouping.bins) > 1:
                place = grouping.bands.index(band)
                for edge in (edge for edge in (place - 1, place) if 0 <= edge < len(grouping.bins)):
                    bands = grouping.bands[edge : edge + 2]
                    bins = ", ".join(as_text(value) for kept, value in enumerate(grouping.bins) if kept != edge)
                    merged = self._sum([group | {grouping.attribute: band} for band in bands])
                    yield (
                        f"merge the {grouping.attribute} bands {bands[0]} and {bands[1]}, with `bins: [{bins}]`",
                        merged,
                    )
        each = policy.model_copy(update={"combine_groups": "each"}).cells(group)
        if policy.combine_groups == "crossed" and len(each) > 1 and not policy.has_predictive_values:
            least = self._totals[group_key(each[0])].copy()
            for cell in each[1:]:
                least &= self._totals[group_key(cell)]
            yield (
                "set `combine_groups: each`, which promises the rates for each value and not for each combination",
                least,
            )
        if own.repeats:
            source = "" if self._calibration.knows_first_studies else " and to the table"
            yield (
                f"add `first_study` to the groups{source}, which helps for repeat studies only",
                _counts(own, True),
            )
        values = [name for name, value in group.items() if value != ANY]
        for name in (name for name in values if name != policy.first_study):
            yield f"remove `{name}` from the groups", self._without[name][_blind_to(name, group)]

    def _sum(self, groups: Sequence[Group]) -> Counts:
        found = (self._calibration.by_group.get(group_key(group)) for group in groups)
        return sum((_counts(own) for own in found if own), Counts())

    @cached_property
    def _totals(self) -> dict[tuple[str, ...], Counts]:
        """The cases of each single value."""
        each, totals = (
            self._policy.model_copy(update={"combine_groups": "each"}),
            defaultdict[tuple[str, ...], Counts](Counts),
        )
        for own in self._calibration.groups:
            for cell in each.cells(own.group):
                totals[group_key(cell)].update(_counts(own))
        return totals

    @cached_property
    def _without(self) -> dict[str, dict[tuple[str, ...], Counts]]:
        """By attribute, the cases of each group if that attribute were not told apart."""
        totals = {name: defaultdict[tuple[str, ...], Counts](Counts) for name in self._policy.attributes}
        for own in self._calibration.groups:
            for name, sums in totals.items():
                sums[_blind_to(name, own.group)].update(_counts(own))
        return {name: dict(sums) for name, sums in totals.items()}


def _described(losses: Sequence[Loss]) -> str:
    findings = {name: [loss.finding or "" for loss in losses if loss.name == name] for name in _WORDS}
    return " and ".join(_WORDS[name].format(listed(each, 14)) for name, each in findings.items() if each)


def _blind_to(attribute: str, group: Group) -> tuple[str, ...]:
    return group_key(group | {attribute: UNKNOWN})


def _counts(own: Thresholds, repeats: bool = False) -> Counts:
    counts = Counts({_GROUP: own.repeats if repeats else own.cases})
    for name, one in own.findings.items():
        counts[Loss("miss_rate", name)] = one.repeats_with if repeats else one.cases_with
        counts[Loss("false_alarm_rate", name)] = one.repeats_without if repeats else one.cases_without
    return counts
