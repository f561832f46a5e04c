"""What a chest report says of a policy's classes and findings. What it leaves open is unknown, and never "no"."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from monai_conformal.errors import InputError, listed
from monai_conformal.gate.labelers.base import LABELS, NO_FINDING, ReportLabels
from monai_conformal.gate.policy import label_called
from monai_conformal.tables.names import comparable
from monai_conformal.tasks.class_policy import ClassPolicy, denies

# An abnormality that the labeler has no label for. Any report but one of No Finding may have it.
UNLISTED = "Unlisted"

_ABNORMAL = tuple(label for label in LABELS if label not in (NO_FINDING, "Support Devices"))
_SYNONYMS = {
    "normal": (NO_FINDING,),
    "abnormal": (*_ABNORMAL, UNLISTED),
    "effusion": ("Pleural Effusion",),
    "oedema": ("Edema",),
}


class State(IntEnum):
    """In this order, so that `max` is "any of"."""

    ABSENT = 0
    UNKNOWN = 1
    PRESENT = 2


States = Mapping[str, State]  # by label

UNREAD: States = dict.fromkeys((*LABELS, UNLISTED), State.UNKNOWN)


def states_of(said: ReportLabels) -> States:
    """Of a legible report, where what is not mentioned is absent."""
    states = dict.fromkeys(LABELS, State.ABSENT)
    states |= dict.fromkeys(said.uncertain, State.UNKNOWN) | dict.fromkeys(said.positive, State.PRESENT)
    abnormal = max(states[label] for label in _ABNORMAL)
    is_normal = states[NO_FINDING] == State.PRESENT and abnormal == State.ABSENT
    states[NO_FINDING] = State.PRESENT if is_normal else State.ABSENT if abnormal == State.PRESENT else State.UNKNOWN
    return states | {UNLISTED: State.ABSENT if is_normal else State.UNKNOWN}


@dataclass(frozen=True)
class ReportMapping:
    """The labels that make each class and finding, for those that have any.

    `classes` is in the order in which they apply. `rest` is the class of a report to which no other applies.
    `members` has the classes of each finding that has no labels of its own.
    """

    policy: ClassPolicy
    classes: Mapping[str, Sequence[str]]
    rest: str | None
    own: Mapping[str, Sequence[str]]
    members: Mapping[str, Sequence[str]]

    @classmethod
    def of(cls, policy: ClassPolicy) -> Self:
        findings = policy.finding_classes
        names = policy.ranked_classes or tuple(dict.fromkeys(name for each in findings.values() for name in each))
        given = _given(policy, [*names, *findings])
        known = {name: given.get(comparable(name), _namesake(name)) for name in names}
        classes = {name: labels for name, labels in known.items() if labels}
        rest = _rest(policy, known)
        # A report with a device is No Finding too, so that class comes last.
        classes = dict(sorted(classes.items(), key=lambda entry: NO_FINDING in entry[1]))
        spelled = {comparable(name): name for name in (*classes, *filter(None, [rest]))}
        own, members = {}, {}
        for name, parts in findings.items():
            is_class = comparable(name) in map(comparable, names)
            if labels := None if is_class else given.get(comparable(name)):
                own[name] = labels
            elif all(comparable(part) in spelled for part in parts):
                members[name] = [spelled[comparable(part)] for part in parts]
            elif labels := given.get(comparable(name), _namesake(name)):
                own[name] = labels
        return cls(policy, classes, rest, own, members)

    @property
    def findings(self) -> list[str]:
        return [name for name in self.policy.finding_classes if name in self.own or name in self.members]

    @property
    def unmapped_classes(self) -> list[str]:
        return [name for name in self.policy.class_names if name not in self.classes and name != self.rest]

    @property
    def has_label(self) -> bool:
        return bool(self.policy.classes) and not (self.unmapped_classes or self.policy.implies_a_class)

    def answers(self, states: States) -> dict[str, State]:
        """A finding is there if one of its classes applies, even where another class takes the label."""
        classes = self._classes(states)
        return {
            name: _any(states, self.own[name]) if name in self.own else _any(classes, self.members[name])
            for name in self.findings
        }

    def label(self, states: States) -> tuple[str, ...] | None:
        """The true classes, or None if they are not known."""
        classes = self._classes(states)
        # `calibrate` would read the answer for an unknown finding from the label.
        if not self.has_label or State.UNKNOWN in self.answers(states).values():
            return None
        possible = [name for name, state in classes.items() if state != State.ABSENT]
        if not self.policy.has_independent_labels and not (possible := possible[:1]):
            return None
        return tuple(possible) if all(classes[name] == State.PRESENT for name in possible) else None

    def _classes(self, states: States) -> dict[str, State]:
        classes = {name: _any(states, labels) for name, labels in self.classes.items()}
        if self.rest:
            classes[self.rest] = State(State.PRESENT - max(classes.values()))
        return classes


def _any(states: States, names: Iterable[str]) -> State:
    return max(states[name] for name in names)


def _namesake(name: str) -> tuple[str, ...] | None:
    return (label,) if (label := label_called(name)) else _SYNONYMS.get(comparable(name))


def _given(policy: ClassPolicy, names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    given = {}
    for name, typed in policy.report_labels.items():
        if comparable(name) not in map(comparable, names):
            raise InputError(
                f"report_labels names {name!r}, which is not a class or finding of the policy. Give one of "
                f"{listed(dict.fromkeys(names), 20) or 'the names under classes'}."
            )
        labels = [UNLISTED if comparable(one) == comparable(UNLISTED) else label_called(one) for one in typed]
        if None in labels:
            raise InputError(
                f"report_labels.{name}: {typed[labels.index(None)]!r} is not a report label. Give any of "
                f"{', '.join(LABELS)} "
                f"and {UNLISTED}."
            )
        given[comparable(name)] = tuple(filter(None, labels))
    return given


def _rest(policy: ClassPolicy, known: Mapping[str, tuple[str, ...] | None]) -> str | None:
    """The class with an empty list or, of two classes, the one whose name denies the other.

    Such a name is `other`, `negative`, `absent`, or one like `no_effusion`.
    """
    rest = [name for name, labels in known.items() if labels == ()]
    if rest and (len(rest) > 1 or policy.has_independent_labels or not policy.classes or len(known) < 2):
        raise InputError(
            f"report_labels: the list of {listed(rest)} is empty. Only one of a multiclass or ordinal policy's "
            "classes can take the remaining reports. Give the labels, or remove the entry."
        )
    if len(policy.classes) == 2 and not policy.has_independent_labels:
        for name, other in (policy.class_names, policy.class_names[::-1]):
            if known[name] is None and denies(name, other):
                rest = [name]
    # Where another class has no labels, any report might be of that one.
    return rest[0] if rest and all(labels for name, labels in known.items() if name != rest[0]) else None
