"""How many more labelled cases a calibration needs, of which kind and in which group."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.errors import InputError, listed
from monai_conformal.stats.ranks import cases_needed
from monai_conformal.tables.groups import group_key, group_name
from monai_conformal.tasks.records import MISSED_VOXELS, ON_AVERAGE

_MOST_GROUPS_LISTED = 12


class Need(NamedTuple):
    """So many more cases `side` ("with" or "without") each of these findings or structures."""

    more: int
    side: str
    titles: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.more:,} more {self.side} {'each of ' * (len(self.titles) > 1)}{listed(self.titles, 20)}"


class Shortfall(NamedTuple):
    """A group has `cases`, lacks `more` of any kind before it is calibrated at all, and `needs` for single promises."""

    group: str
    unit: str
    cases: int
    more: int
    needs: tuple[Need, ...]

    def to_label(self, share: float) -> int:
        """About how many must be labelled to get `more`, if only this share of them calibrates."""
        return ceil(round(self.more / share, 6))


class TooFewCasesError(InputError):
    """`share` of the labelled patients set thresholds."""

    def __init__(self, reason: str, lacking: Sequence[Shortfall], share: float) -> None:
        self.reason, self.lacking, self.share = reason, sorted(lacking, key=lambda one: one.more), share
        super().__init__("\n".join([reason, *shortfall_lines(self.lacking, share)]))


def shortfalls(old: Calibration, new: Calibration | None) -> list[Shortfall]:
    """What `new` lacks, in its own groups and in those that `old` serves. None stands for one without any case."""
    policy, task = (new or old).policy, (new or old).task
    same_policy = old.policy == policy
    groups = {group_key(own.group): own.group for own in old.groups if same_policy and old.has_enough(own)}
    groups |= {group_key(own.group): own.group for own in (new.groups if new else ())}
    asked = {one.loss: one.rate for each in (task, old.task)[: 1 + same_policy] for one in each.promises(None)}
    found = []
    for key, group in groups.items():
        own = new.by_group.get(key) if new else None
        has = {one.loss: one.cases for one in task.promises(own)}
        titles: dict[tuple[str, int], list[str]] = defaultdict(list)
        for loss, rate in asked.items():
            # No count of cases is sure to give what is promised on average.
            is_counted = loss.name == MISSED_VOXELS or (loss.finding and loss.name not in ON_AVERAGE)
            if is_counted and (more := cases_needed(rate, policy.confidence) - has.get(loss, 0)) > 0:
                title = task.finding_title(loss.finding) if loss.finding else task.class_title(loss.structure or "")
                titles["without" if loss.name == "false_alarm_rate" else "with", more].append(title)
        needs = tuple(Need(more, side, tuple(dict.fromkeys(each))) for (side, more), each in sorted(titles.items()))
        cases = own.cases if own else 0
        if (more := max(cases_needed(policy.alpha, policy.confidence) - cases, 0)) or needs:
            found.append(Shortfall(group_name(group), (new or old).unit_of(group), cases, more, needs))
    return found


def shortfall_lines(lacking: Sequence[Shortfall], share: float) -> Iterator[str]:
    for one in lacking[:_MOST_GROUPS_LISTED]:
        parts = [f"{one.more:,} more {one.unit} (has {one.cases:,}), so label about {one.to_label(share):,}"]
        parts = parts * bool(one.more) + [f"for all its promises, {'; '.join(map(str, one.needs))}"] * bool(one.needs)
        yield f"  {one.group} needs {'; and '.join(parts)}."
    if len(lacking) > _MOST_GROUPS_LISTED:
        yield f"  {len(lacking) - _MOST_GROUPS_LISTED:,} other groups also need more cases."
