"""The task of a report writer that has no classifier beside it: nothing is predicted, narrowed down or promised."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Never

import torch
from torch import Tensor

from monai_conformal.errors import InputError
from monai_conformal.notes import Note
from monai_conformal.tables.table import Table
from monai_conformal.tasks.base import Task, as_tensor
from monai_conformal.tasks.policy import Finding, Policy
from monai_conformal.tasks.records import Arrays, Observations, Result, Results, Thresholds, Where
from monai_conformal.tasks.truth import Truth

ONLY_A_GATE = (
    "A drafter without a classifier takes no labels, and only its gate is calibrated. Make the gate with "
    "`monai-conformal draft` on recent studies and `monai-conformal gate calibrate`, and then name it in the node file."
)


class DraftingPolicy(Policy):
    task: Literal["drafting"]

    @property
    def has_outputs(self) -> bool:
        return False


@dataclass(frozen=True)
class Drafting(Task[DraftingPolicy, Thresholds]):
    """A case's evidence is the gate's score of its draft, which only the drift watch reads."""

    policy_type = DraftingPolicy
    thresholds_type = Thresholds

    @classmethod
    def of_table(cls, policy: DraftingPolicy, table: Table, classes: Sequence[str] | None) -> Never:
        raise InputError(ONLY_A_GATE)

    @classmethod
    def of_arrays(cls, policy: DraftingPolicy, given: Arrays, labels: Any) -> Never:
        raise InputError(ONLY_A_GATE)

    def table_evidence(self, table: Table) -> Never:
        raise InputError(ONLY_A_GATE)

    def array_evidence(self, given: Arrays) -> Tensor:
        return as_tensor(given.logits, "logits").double()

    def read_labels(self, labels: Sequence[str], where: Where) -> Tensor:
        if labels:
            raise InputError(ONLY_A_GATE)
        return torch.zeros(0)

    def labels(self, truth: Truth) -> Never:
        raise InputError(ONLY_A_GATE)

    def label_of(self, value: Any) -> Never:
        raise InputError(ONLY_A_GATE)

    def unscored(self, evidence: Tensor) -> Tensor:
        return ~evidence[:, 0].isfinite()

    @property
    def width(self) -> int:
        return 1

    def fitter(self, evidence: Tensor, truth: Truth, ids: Sequence[str] | None) -> Callable[[Tensor], Thresholds]:
        return lambda rows: Thresholds(group={}, cases=len(rows), findings={})

    def most_cautious(self, parts: Sequence[Thresholds]) -> Thresholds:
        return parts[0]

    def decide(
        self, evidence: Tensor, ids: Sequence[str] | None, thresholds: Sequence[Thresholds | None], index: Tensor
    ) -> Results:
        nothing = self.has_findings(evidence)
        return Results(nothing, nothing, nothing, evidence)

    def results(self, batch: Results, rows: Sequence[int]) -> list[Result]:
        return [self.combine([]) for _ in rows]

    def as_batch(self, results: Sequence[Result]) -> Results:
        return self.decide(torch.zeros(len(results), 1), None, [], torch.zeros(0))

    def combine(self, results: Sequence[Result]) -> Result:
        return Result((), {}, "uncertain", None)

    def without_rule_outs(self, result: Result) -> Result:
        return self.combine([result])

    def withdrawn(self, result: Result, findings: Sequence[str]) -> Result:
        return self.combine([result])

    def observations(self, result: Result) -> Observations:
        return Observations((), (), "", (), (Note("no_classifier"),))

    @property
    def policy_findings(self) -> Mapping[str, Finding]:
        return {}

    def finding_scores(self, evidence: Tensor) -> Tensor:
        return evidence[:, :0]

    def has_findings(self, label: Tensor) -> Tensor:
        return torch.zeros(len(label), 0, dtype=torch.bool)

    def sizes(self, batch: Results) -> Tensor:
        return torch.zeros(len(batch.sets))

    def drift_scores(self, evidence: Tensor, label: Tensor | None) -> Tensor:
        """A ready score may be any float, and this keeps their order within what the watch tells apart."""
        return (-evidence[:, 0].double().asinh()).exp()
