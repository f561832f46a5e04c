"""Scored cases in one form, whatever they came from, and which of them calibrate."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_conformal.errors import InputError, by_position
from monai_conformal.stats.hashing import stable_uniform
from monai_conformal.tables.groups import Columns, all_differ, distinct, first_studies
from monai_conformal.tasks.base import rows_named
from monai_conformal.tasks.policy import Policy
from monai_conformal.tasks.records import Where

FEWEST_TUNING_PATIENTS = 10
_MOST_WITHOUT_ID = 0.05  # of the rows. A few can be spared, to keep the promise per patient
_MOST_OF_ONE_PATIENT = 20


@dataclass(frozen=True)
class ScoredCases:
    """`evidence` has a row per case, as its task reads it. `where` names a case in a message."""

    evidence: Tensor
    where: Where = by_position
    attributes: Columns = field(default_factory=dict)
    ids: Sequence[str] | None = None
    patient_ids: Sequence[str] | None = None
    model: str | None = None
    outlier_scores: Tensor | None = None  # float64, on the CPU

    def __len__(self) -> int:
        return self.evidence.shape[0]

    def only(self, rows: Tensor) -> "ScoredCases":
        taken = rows.tolist()
        return replace(
            self,
            evidence=self.evidence[rows],
            where=lambda row: self.where(taken[row]),
            attributes={name: [column[row] for row in taken] for name, column in self.attributes.items()},
            ids=self.ids and [self.ids[row] for row in taken],
            patient_ids=self.patient_ids and [self.patient_ids[row] for row in taken],
            outlier_scores=None if self.outlier_scores is None else self.outlier_scores[rows],
        )


class CalibrationRows(NamedTuple):
    """Masks over the cases. `per_patient` has one of each patient's `calibrating` rows, from their first study."""

    calibrating: Tensor
    per_patient: Tensor
    tuning: Tensor
    knows_patients: bool
    knows_first_studies: bool


def split_rows(cases: ScoredCases, policy: Policy, usable: Tensor) -> CalibrationRows:
    """Without patient ids every row counts as a patient, since nothing tells which are one patient's."""
    single, knows_first = patient_rows(cases, policy, usable)
    rows, aside, knows_patients = usable, torch.zeros_like(usable), False
    if cases.patient_ids is None and not policy.needs_tuning:
        return CalibrationRows(rows, single, aside, knows_patients, knows_first)
    ids = cases.ids or [str(row) for row in range(len(cases))]
    given = cases.patient_ids or [""] * len(cases)
    has_repeats = not all_differ(given)
    given = _real_ids(given) if has_repeats else given
    has_id = torch.from_numpy(np.fromiter(map(bool, given), bool, len(given)))
    lacking = len(cases) - int(has_id.sum())
    knows_patients = lacking <= _MOST_WITHOUT_ID * len(cases)
    if has_repeats and has_id.any():
        single = single & ~has_id | one_per_patient(ids, given, single & has_id)
    if knows_patients and policy.one_per_patient:
        rows, single = rows & has_id, single & has_id
    if policy.one_per_patient and 0 < lacking < len(cases):
        fate = "They are left out" if knows_patients else "All rows are used, so the rates are promised per image"
        warnings.warn(f"{rows_named(~has_id, cases.where)}: the patient_id is missing. {fate}.", stacklevel=2)
    if policy.needs_tuning:
        aside = _set_aside(_named(ids, given), policy.tuning_share)
    tuning = (single if knows_patients and policy.one_per_patient else rows) & aside
    return CalibrationRows(rows & ~aside, single & ~aside, tuning, knows_patients, knows_first)


def patient_rows(cases: ScoredCases, policy: Policy, among: Tensor) -> tuple[Tensor, bool]:
    """The rows that may stand for their patient, and whether those are first studies.

    A mix of first studies and other rows would keep a promise for neither. So where `first_study` is mostly unknown,
    and no group, it is not used at all.
    """
    first, repeats = first_studies(cases.attributes, len(cases), cases.where)
    knows_first = bool(policy.first_study or 2 * ((first | repeats) & among).sum() > among.sum())
    return among & first if knows_first else among, knows_first


def one_per_patient(ids: Sequence[str], patients: Sequence[str], among: Tensor) -> Tensor:
    """A mask with one of each patient's rows `among` these, chosen by its id."""
    rows, places = np.flatnonzero(among.numpy()), distinct(patients, len(patients), "patient_ids")[1]
    rivals = rows[np.bincount(places[rows])[places[rows]] > 1]
    draws = stable_uniform(map(ids.__getitem__, rivals.tolist()), "patient").numpy()
    order = np.lexsort((draws, places[rivals]))
    passed_over = rivals[order[:-1][np.diff(places[rivals[order]]) == 0]]  # all but each patient's highest draw
    return among.index_fill(0, torch.from_numpy(passed_over), False)


def patients_of(ids: Sequence[str], patient_ids: Sequence[str]) -> list[str]:
    """A case without a patient id is its own patient."""
    return _named(ids, _real_ids(patient_ids))


def one_row_each(ids: Sequence[str], patients: Sequence[str]) -> list[int]:
    everyone = torch.ones(len(ids), dtype=torch.bool)
    return one_per_patient(ids, patients, everyone).nonzero()[:, 0].tolist()


def _named(ids: Sequence[str], patient_ids: Sequence[str]) -> list[str]:
    return [f"patient {patient}" if patient else f"case {case}" for patient, case in zip(patient_ids, ids, strict=True)]


def _real_ids(patient_ids: Sequence[str]) -> Sequence[str]:
    """An id that a large part of the cases share is an anonymiser's, and counts as none."""
    most = max(_MOST_OF_ONE_PATIENT, len(patient_ids) / 4)
    counts = Counter(filter(None, patient_ids))
    shared = {patient: count for patient, count in counts.items() if count > most or count == len(patient_ids) > 1}
    if not shared:
        return patient_ids
    warnings.warn(
        f"{max(shared.values()):,} cases share one patient_id, as can happen after anonymisation, so it counts as no "
        f"id. Give each patient their own id.",
        stacklevel=2,
    )
    return ["" if patient in shared else patient for patient in patient_ids]


def _set_aside(patients: Sequence[str], share: float) -> Tensor:
    everyone = sorted(set(patients))
    count = ceil(share * len(everyone))
    if not FEWEST_TUNING_PATIENTS <= count < len(everyone):
        raise InputError(
            f"`auto` tunes on {count} of the {len(everyone)} patients. It needs at least {FEWEST_TUNING_PATIENTS} to "
            f"tune on, and other patients to calibrate on. Add patients, change tuning_share, or give numbers in place "
            f"of `auto`."
        )
    aside = {everyone[position] for position in stable_uniform(everyone, "tuning").argsort()[:count].tolist()}
    return torch.tensor([patient in aside for patient in patients])
