"""Which drafts are eligible, and their features. Calibration and use examine drafts in the same way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from monai_conformal.errors import InputError
from monai_conformal.gate.alignment import is_empty
from monai_conformal.gate.drafts import Draft, Inputs
from monai_conformal.gate.features import Entail, Meanings, contradictions, features_of, finding_labels
from monai_conformal.gate.labelers.base import Labeler, ReportLabels
from monai_conformal.gate.labelers.rules import FINGERPRINT, is_legible
from monai_conformal.gate.labels import open_labeler
from monai_conformal.gate.policy import GatePolicy, LabelerChoice
from monai_conformal.gate.similarity import Floats, words
from monai_conformal.notes import Note
from monai_conformal.tables.groups import Group, as_columns, assign_groups
from monai_conformal.tables.names import as_text
from monai_conformal.tables.table import header_key

Ranges = tuple[tuple[float, float], ...]

_LARGEST = 1e300  # a ready score may be any float, and its range must stay finite


def ranges_of(features: Floats) -> Ranges:
    """Each feature's range, widened by its width on either side; a constant's by its size, and at least by 1."""
    low, high = (ends.clip(-_LARGEST, _LARGEST) for ends in (features.min(axis=0), features.max(axis=0)))
    spare = np.where(high > low, high - low, np.maximum(abs(high), 1))
    return tuple(zip((low - spare).tolist(), (high + spare).tolist(), strict=True))


LABELER, LEGIBILITY = "labeler", "legibility"
ILLEGIBLE = Note("draft_illegible")

_DRAFTS_AT_ONCE = 2000


@dataclass(frozen=True)
class Examined:
    """`features` is (drafts, names), or the ready score alone. `faults` tells why a draft is ineligible, or is ""."""

    names: tuple[str, ...]
    features: Floats
    faults: list[str]
    group_index: NDArray[np.int64]
    groups: list[Group]

    @cached_property
    def eligible(self) -> NDArray[np.bool_]:
        return np.array([not fault for fault in self.faults], dtype=bool)

    def within(self, ranges: Ranges) -> Self:
        """A copy in which the drafts outside these ranges are ineligible too. Without ranges, none is outside."""
        if not ranges:
            return self
        low, high = np.array(ranges).T
        far, faults = (self.features < low) | (self.features > high), list(self.faults)
        for row in np.flatnonzero(far.any(axis=1) & self.eligible):
            faults[row] = Note("draft_outlier", feature=self.names[far[row].argmax()])
        return replace(self, faults=faults)


@dataclass(frozen=True)
class Examiner:
    """Computes features and eligibility. `tools` holds the fingerprints of what the features and faults depend on."""

    policy: GatePolicy
    inputs: Inputs
    meanings: Meanings
    labeler: Labeler | None
    entail: Entail | None
    tools: dict[str, str]

    @classmethod
    def of(cls, policy: GatePolicy, inputs: Inputs, *, by_labels: bool, of_reports: bool = False) -> Self:
        """Set `by_labels` if the labeler tells good drafts from bad, and `of_reports` if drafts are chest reports."""
        meanings = finding_labels(policy, inputs.findings)
        checks_findings = any(meanings.values())
        default = LabelerChoice(name="none" if policy.alignment and not checks_findings else "rules")
        labeler = open_labeler(policy.labeler or default)
        if checks_findings and not labeler:
            raise InputError("With `labeler: none`, no draft can be checked against the findings. Choose a labeler.")
        tools = {}
        if labeler and (checks_findings or by_labels or not inputs.score):
            tools[LABELER] = labeler.fingerprint
        if checks_findings or by_labels or of_reports:
            tools[LEGIBILITY] = FINGERPRINT
        if not policy.entailment_model:
            return cls(policy, inputs, meanings, labeler, None, tools)
        if not inputs.samples:
            raise InputError(
                "entailment_model compares a draft with its samples. Give each draft its samples, and no `score`."
            )
        from monai_conformal.gate.entailment import open_entailment  # transformers is slow to import

        entail = open_entailment(policy.entailment_model)
        return cls(policy, inputs, meanings, labeler, entail, tools | {"entailment_model": entail.fingerprint})

    def __call__(self, drafts: Sequence[Draft]) -> Examined:
        index, groups = groups_of(self.policy, drafts)
        blocks, faults = [], []
        for start in range(0, len(drafts), _DRAFTS_AT_ONCE):
            some = [_as_in_a_table(draft) for draft in drafts[start : start + _DRAFTS_AT_ONCE]]
            labels = self._labels(some)
            if self.inputs.score:
                columns = {"score": np.array([draft.score for draft in some], dtype=float)}
            else:
                columns = features_of(some, labels, self.meanings, self.entail)
            blocks.append(np.stack(list(columns.values()), axis=1))
            for row, usable in enumerate(np.isfinite(blocks[-1]).all(axis=1)):
                faults.append(self._fault(some[row], labels[row][0] if labels else None, usable))
        return Examined(tuple(columns), np.concatenate(blocks), faults, index, groups)

    def _labels(self, drafts: Sequence[Draft]) -> list[list[ReportLabels]] | None:
        if not (self.labeler and (any(self.meanings.values()) or not self.inputs.score)):
            return None
        count = 1 + self.inputs.samples
        labels = self.labeler([text for draft in drafts for text in (draft.text, *draft.samples)[:count]])
        return [labels[start : start + count] for start in range(0, len(labels), count)]

    def _fault(self, draft: Draft, labels: ReportLabels | None, has_score: bool) -> str:
        if "".join(words(as_text(draft.confidence))) == "nondiagnostic":
            return Note("non_diagnostic")
        if is_empty(self.policy, draft.text):
            return Note("draft_empty")
        if LEGIBILITY in self.tools and not is_legible(draft.text):
            return ILLEGIBLE
        if labels and (clashes := "; and ".join(contradictions(labels, draft.findings, self.meanings))):
            return Note("draft_contradicts", findings=clashes)
        return "" if has_score else Note("draft_unscored")


def groups_of(policy: GatePolicy, drafts: Sequence[Draft]) -> tuple[NDArray[np.int64], list[Group]]:
    attributes = as_columns([draft.attributes for draft in drafts])
    index, groups = assign_groups(policy.groups, attributes, len(drafts), lambda row: f"Draft {drafts[row].id!r}")
    return index.numpy(), groups


def _as_in_a_table(draft: Draft) -> Draft:
    """The draft with its findings and features named as a table's columns are, in lower case."""
    findings = {header_key(name): state for name, state in draft.findings.items()}
    features = {header_key(name): value for name, value in draft.features.items()}
    return replace(draft, findings=findings, features=features)
