"""Which rows calibrate: one per patient, and none of the patients set aside for tuning."""

import warnings
from collections import Counter
from collections.abc import Sequence
from math import ceil

import torch
from torch import Tensor

from monai_conformal.calibration.cases import ScoredCases
from monai_conformal.calibration.policy import Policy
from monai_conformal.errors import InputError
from monai_conformal.stats.hashing import stable_uniform

_FEWEST_TUNING_PATIENTS = 10


def split_rows(cases: ScoredCases, policy: Policy) -> tuple[Tensor, Tensor]:
    """The rows that set the thresholds, and those for tuning."""
    rows = torch.arange(len(cases))
    if not policy.needs_tuning and (cases.patient_ids is None or not policy.one_per_patient):
        return rows, rows[:0]
    ids = cases.ids or [str(row) for row in range(len(cases))]
    patients = patients_of(ids, cases.patient_ids or [""] * len(cases))
    if policy.one_per_patient:
        rows = torch.tensor(one_row_each(ids, patients))
    if not policy.needs_tuning:
        return rows, rows[:0]
    aside = _set_aside(patients, policy.tuning_share)[rows]
    return rows[~aside], rows[aside]


def patients_of(ids: Sequence[str], patient_ids: Sequence[str]) -> list[str]:
    """A case without a patient id is its own patient."""
    return [f"patient {patient}" if patient else f"case {case}" for patient, case in zip(patient_ids, ids, strict=True)]


def one_row_each(ids: Sequence[str], patients: Sequence[str]) -> list[int]:
    _check_placeholder(patients)
    chosen = {patients[row]: row for row in stable_uniform(ids, "patient").argsort().tolist()}
    return sorted(chosen.values())


def _check_placeholder(patients: Sequence[str]) -> None:
    most = Counter(patients).most_common(1)[0][1]
    cure = "Give each patient their own patient_id, or leave it out if every case is another patient."
    if most == len(patients) > 1:
        raise InputError(
            f"All {most:,} cases have the same patient_id, as after an anonymiser, and one_per_patient would keep "
            f"one of them. {cure}"
        )
    if most > max(20, len(patients) / 4):
        warnings.warn(f"{most:,} cases share one patient_id, and only one of them calibrates. {cure}", stacklevel=2)


def _set_aside(patients: Sequence[str], share: float) -> Tensor:
    distinct = sorted(set(patients))
    count = ceil(share * len(distinct))
    if not _FEWEST_TUNING_PATIENTS <= count < len(distinct):
        raise InputError(
            f"`auto` tunes on {count} of the {len(distinct)} patients. It needs at least {_FEWEST_TUNING_PATIENTS}, "
            "and others to calibrate on. Add patients, change tuning_share, or give numbers in place of `auto`."
        )
    aside = {distinct[position] for position in stable_uniform(distinct, "tuning").argsort()[:count].tolist()}
    return torch.tensor([patient in aside for patient in patients])
