"""The labelled cases of an audit: their patients, their groups, and random folds and halves of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from monai_conformal.calibration.cases import ScoredCases, one_per_patient, patient_rows, patients_of
from monai_conformal.errors import InputError
from monai_conformal.settings import validated
from monai_conformal.tables.groups import (
    ANY,
    Group,
    Grouping,
    assign_groups,
    check_group_count,
    group_key,
)
from monai_conformal.tasks.base import AnyTask
from monai_conformal.tasks.truth import Truth

_FEWEST_PATIENTS = 4
_MOST_SPLITS = 10_000


@dataclass(frozen=True)
class Partition:
    """One way to divide the cases. Promises are made only for the policy's own, which is `calibrated`."""

    attributes: tuple[str, ...]
    calibrated: bool
    index: Tensor
    groups: list[Group]


class Cohort:
    """`chosen` marks the one row of each patient that a calibration would take, which is of the first study."""

    def __init__(self, task: AnyTask, cases: ScoredCases, truth: Truth, by: Sequence[Grouping]) -> None:
        self.task, self.cases, self.truth = task, cases, truth
        if not (ids := cases.ids):
            raise InputError("There are no rows to audit. Score some cases first.")
        patients = patients_of(ids, cases.patient_ids or [""] * len(cases))
        numbers = {patient: number for number, patient in enumerate(sorted(set(patients)))}
        self.patients = len(numbers)
        if self.patients < _FEWEST_PATIENTS:
            raise InputError(
                f"There are only {self.patients} different patients. An audit needs hundreds, each with a "
                "patient_id of their own."
            )
        self.knows_patients = patients != patients_of(ids, [""] * len(cases))
        self.patient = torch.tensor([numbers[patient] for patient in patients])
        everyone = torch.ones(len(cases), dtype=torch.bool)
        self.chosen = one_per_patient(ids, patients, patient_rows(cases, task.policy, everyone)[0])
        self.views = [*self._calibrated_views(), *(self._view(grouping) for grouping in by)]

    def _calibrated_views(self) -> Iterator[Partition]:
        """The policy's groups: one view of them, or with `each` one for every attribute."""
        index, groups = assign_groups(self.task.policy.groups, self.cases.attributes, len(self.cases), self.cases.where)
        for cells in zip(*map(self.task.policy.cells, groups), strict=True):
            distinct = {group_key(cell): cell for cell in cells}
            check_group_count([*distinct.values()])
            places = {key: place for place, key in enumerate(distinct)}
            own = torch.tensor([places[group_key(cell)] for cell in cells])[index]
            yield Partition(tuple(name for name in cells[0] if cells[0][name] != ANY), True, own, [*distinct.values()])

    def _view(self, grouping: Grouping) -> Partition:
        index, groups = assign_groups([grouping], self.cases.attributes, len(self.cases), self.cases.where)
        check_group_count(groups)
        return Partition((grouping.attribute,), False, index, groups)

    def folds(self, count: int, seed: int) -> Tensor:
        """Each row's fold, which is its patient's."""
        return torch.randperm(self.patients, generator=torch.Generator().manual_seed(seed))[self.patient] % count

    def places(self, splits: int, seed: int) -> Iterator[Tensor]:
        """Per split and row, its patient's place in a random order, from 0 to 1. The first half calibrates."""
        generator = torch.Generator().manual_seed(seed)
        for _ in range(splits):
            yield (torch.randperm(self.patients, generator=generator)[self.patient].double() + 0.5) / self.patients


def as_grouping(typed: str) -> Grouping:
    """`site`, or with the edges of bins, `age=40,65`."""
    attribute, _, edges = typed.partition("=")
    return validated({"attribute": attribute, "bins": edges.split(",") if edges else ()}, Grouping, f"--by {typed}")


def check_splits(splits: int) -> None:
    if not isinstance(splits, Integral) or not 2 <= splits <= _MOST_SPLITS:
        raise InputError(f"splits is {splits!r}. Give a whole number from 2 to {_MOST_SPLITS:,}.")
