"""Release or withhold drafts, and say why and with what promise."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from monai_conformal.errors import InputError
from monai_conformal.gate.drafts import Draft, Inputs, as_drafts
from monai_conformal.gate.gate import BELOW_ALL_SCORES, SMALLEST_BATCH, Gate, GroupGate, as_gate, scores_of
from monai_conformal.gate.labelers.base import LABELS
from monai_conformal.gate.policy import GatePolicy
from monai_conformal.notes import Note, percent
from monai_conformal.stats.ranks import cases_needed
from monai_conformal.tables.frames import TableSource, index_of, to_frame
from monai_conformal.tables.groups import Group, group_key, group_name
from monai_conformal.tables.names import as_text
from monai_conformal.tables.table import naming

if TYPE_CHECKING:
    from pandas import DataFrame

OUTDATED = Note("gate_outdated")


class ReleaseRecord(TypedDict):
    id: str
    released: bool
    p_value: float | None
    notes: list[str]


@dataclass(frozen=True)
class Release:
    """The gate's decision on one draft.

    Attributes:
        id: the draft's id.
        released: whether the draft may be shown to readers.
        p_value: the conformal p-value in batch mode, and None in stream mode.
        notes: the reasons why the draft is withheld, which never quote it. Each is a string that also has a `code`
            and `fields`.

    Example:
        >>> Release("a", True, None, ()).record()
        {'id': 'a', 'released': True, 'p_value': None, 'notes': []}
    """

    id: str
    released: bool
    p_value: float | None
    notes: tuple[str, ...]

    def record(self) -> ReleaseRecord:
        """Return the decision as a dictionary, as the command `gate apply` writes it in a JSON line."""
        return ReleaseRecord(id=self.id, released=self.released, p_value=self.p_value, notes=list(map(str, self.notes)))


class Releases(list[Release]):
    """The result of `apply_gate`: a list with a `Release` for each draft, in the order of the input."""

    def __init__(self, releases: Iterable[Release] = (), frame_index: Any = None) -> None:
        super().__init__(releases)
        self._frame_index = frame_index

    def to_frame(self) -> "DataFrame":
        """Return a DataFrame with the columns `id`, `released`, `p_value` and `notes`.

        If the drafts were given as a DataFrame, the result has the same index.
        """
        columns = {key: [getattr(one, key) for one in self] for key in ("id", "released", "p_value")}
        frame = to_frame(columns | {"notes": [" ".join(one.notes) for one in self]}, self._frame_index)
        return frame.astype({"released": bool, "p_value": float})


def apply_gate(gate: Gate | Path | str, drafts: "Sequence[Draft] | TableSource") -> Releases:
    """Release or withhold each draft.

    In stream mode each draft is judged on its own. In batch mode the drafts of one call are the batch. A group with
    at least 100 eligible drafts in it is selected by the Benjamini-Hochberg procedure, and a smaller group by a fixed
    threshold. Dropping drafts after the gate voids its guarantee.

    Args:
        gate: a `Gate`, or the path of its file.
        drafts: a sequence of `Draft`, or a draft table as a DataFrame or a path. The drafts must be made in the same
            way as those that calibrated the gate. Their `reference` and `aligned` are never read.

    Returns:
        `Releases`, a list with a `Release` for each draft.

    Raises:
        InputError: if a file is not valid, or the drafts differ from the gate's calibration drafts in their drafter,
            their calibration or their optional parts.

    Example:
        >>> from monai_conformal import calibrate_gate
        >>> known = [Draft(str(n), "No effusion.", score=n / 500, aligned=n >= 100) for n in range(500)]
        >>> gate = calibrate_gate({"fdr": 0.1}, known)
        >>> good, poor = apply_gate(gate, [Draft("a", "No effusion.", score=0.9), Draft("b", "No effusion.", score=0)])
        >>> good.released, poor.released, poor.notes[0].code
        (True, False, 'draft_unreliable')
    """
    return Releases(_releases(as_gate(gate), as_drafts(drafts), drafts), index_of(drafts))


def _releases(gate: Gate, given: Sequence[Draft], source: object) -> list[Release]:
    if not given:
        return []
    with naming(source):
        gate.inputs.check(Inputs.of(given))
        if gate.is_outdated:
            return [withheld(gate, draft, OUTDATED) for draft in given]
        examined = gate.examiner()(given)
    if examined.names != gate.features:
        raise InputError("The gate was calibrated on other features than it now gets. Calibrate it again.")
    examined = examined.within(gate.ranges)
    batches, eligible = gate.policy.mode == "batch", examined.eligible
    released, p_values, notes = np.zeros(len(given), dtype=bool), np.ones(len(given)), list(examined.faults)
    lacks_threshold = False
    for number, group in enumerate(examined.groups):
        rows = np.flatnonzero(eligible & (examined.group_index == number))
        if own := gate.by_group.get(group_key(group)):
            released[rows], p = own.select(gate.policy, scores_of(gate.predictor, examined.features[rows]))
            p_values[rows] = 1 if p is None else p
            lacks_threshold |= 0 < len(rows) < SMALLEST_BATCH and not own.uses_threshold(gate.policy, len(rows))
        reason = why_withheld(gate.policy, own, group, len(rows))
        for row in rows[~released[rows]]:
            notes[row] = reason
    if lacks_threshold:
        warnings.warn(
            f"The batch has fewer than {SMALLEST_BATCH} eligible drafts of a group, and this gate is of an earlier "
            f"format, without a threshold for small batches. Over many small batches, the share of bad drafts among "
            f"those released exceeds the target. Run `monai-conformal gate calibrate` on its draft table again.",
            stacklevel=3,
        )
    if batches:
        _check_patients([as_text(draft.patient_id) for draft in compress(given, eligible)])
    return [
        Release(str(draft.id), is_released, p if batches else None, (note,) if note else ())
        for draft, is_released, p, note in zip(given, released.tolist(), p_values.tolist(), notes, strict=True)
    ]


def withheld(gate: Gate, draft: Draft, reason: str) -> Release:
    """The answer on a draft that takes no part in the selection."""
    return Release(str(draft.id), False, 1.0 if gate.policy.mode == "batch" else None, (reason,))


def is_closed(release: Release) -> bool:
    """Whether the draft is withheld because none of its group could have passed."""
    return any(Note.of(note).code.startswith("gate_closed") for note in release.notes)


def _check_patients(patient_ids: Sequence[str]) -> None:
    known = [patient for patient in patient_ids if patient]
    if repeated := len(known) - len(set(known)):
        warnings.warn(
            f"{repeated:,} drafts repeat a patient_id of this batch. The bound is for different patients, so it is "
            "only approximate here. Give one draft per patient.",
            stacklevel=4,
        )


def promise(gate: Gate) -> Note:
    """What the gate promises to the reader of a released draft."""
    policy = gate.policy
    fields = {"fdr": percent(policy.fdr), "where": " in each group" if policy.groups else "", "meaning": _wrong(gate)}
    if confidence := policy.stream_confidence:
        return Note("stream_fdr", confidence=percent(confidence), **fields)
    return Note("on_average_fdr" if policy.mode == "stream" else "batch_fdr", **fields)


def _wrong(gate: Gate) -> Note:
    policy = gate.policy
    if gate.given_verdicts:
        return Note("wrong_as_judged")
    if policy.alignment:
        return Note("wrong_by_function", function=policy.alignment.function, cutoff=policy.alignment.cutoff)
    allowed = len(LABELS) - policy.min_matches
    labels = f"{f'more than {allowed}' if allowed else 'any'} of {len(LABELS)} finding labels"
    return Note("wrong_by_labels", labels=", or in ".join([labels, *policy.must_match]))


def why_withheld(policy: GatePolicy, own: GroupGate | None, group: Group, drafts: int = 1) -> Note:
    """Why one of so many eligible drafts of this group is withheld, if it is."""
    if not (own and own.cases):
        return Note("gate_lacks_group", group=group_name(group))
    if cause := _shortfall(policy, own, drafts):
        if not _shortfall(policy, own, SMALLEST_BATCH):
            return Note("gate_closed_for_small_batch", drafts=SMALLEST_BATCH, group=group_name(group), cause=cause)
        return Note("gate_closed_for_group" if group else "gate_closed", group=group_name(group), cause=cause)
    return Note("draft_unreliable", fdr=percent(policy.fdr))


def _shortfall(policy: GatePolicy, own: GroupGate, drafts: int) -> Note | None:
    by_threshold = own.uses_threshold(policy, drafts)
    needed = policy.drafts_needed if by_threshold else cases_needed(policy.fdr)
    if own.cases < needed:
        return Note("too_few_drafts", cases=own.cases, needed=needed)
    return Note("no_threshold", fdr=percent(policy.fdr)) if by_threshold and own.threshold is None else None


def summary(gate: Gate) -> str:
    """Per group, what calibrated and whether anything can be released, and if not, what would change that."""
    policy = gate.policy
    use = f"fit the predictor ({policy.predictor}, {len(gate.features)} features)" if gate.predictor else "set aside"
    lines = [
        f"Gate {gate.id}, {policy.mode} mode, from {gate.rows:,} rows: {gate.ineligible:,} ineligible, "
        f"{gate.fitting_cases:,} {use}, {sum(own.cases for own in gate.groups):,} calibrate.",
        "",
    ]
    for own in gate.groups:
        lines.append(f"{group_name(own.group)}: {own.cases:,} drafts, {own.cases - len(own.bad_scores):,} aligned")
        small = f" from a batch of under {SMALLEST_BATCH} drafts" if policy.mode == "batch" else ""
        if shortfall := _shortfall(policy, own, SMALLEST_BATCH):
            lines.append(f"  NOTHING is released: {shortfall}.")
        elif shortfall := _shortfall(policy, own, 1):
            lines.append(f"  NOTHING is released{small}: {shortfall}.")
        elif own.threshold is not None:
            lines.append(f"  Releases{small and f',{small},'} {_passing(policy, own)}.")
    if advice := gate.advice():
        lines += ["", *advice]
    return "\n".join([*lines, "", promise(gate)])


def _passing(policy: GatePolicy, own: GroupGate) -> str:
    bad, good = (own.passes(policy, np.array(scores or ())).sum() for scores in (own.bad_scores, own.good_scores))
    if policy.stream_confidence:
        return f"drafts that score at least {own.threshold:.4g}, which {bad:,} of the wrong ones do"
    which = (
        "every eligible draft" if own.threshold == BELOW_ALL_SCORES else f"drafts that score above {own.threshold:.4g}"
    )
    return f"{which}: {good:,} of the aligned ones, and {bad:,} of the wrong ones"
