"""Transforms that turn a network's outputs into the prediction set or interval, and findings."""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import MapTransform, Transform
from monai.utils import convert_to_tensor, ensure_tuple

from monai_conformal.calibration.calibration import Calibration, as_calibration
from monai_conformal.calibration.decision import Decision, decide, undecided
from monai_conformal.dicom.pixels import TREATMENT
from monai_conformal.errors import InputError, listed
from monai_conformal.fingerprints import network_fingerprint
from monai_conformal.notes import Note
from monai_conformal.tables.names import as_text, comparable
from monai_conformal.tasks.logit_guard import LogitGuard
from monai_conformal.tasks.records import Arrays, Measurement
from monai_conformal.transforms.data import CaseMetadata, Data, read_cases, required, scored_cases

ScoreKind = Literal["logits", "probabilities"]
ModelIdentity = str | torch.nn.Module | Callable[[], str]

_REMEDY = (
    "Take them before Activationsd and AsDiscreted, and before any argmax. If the network itself gives probabilities, "
    "set scores='probabilities'; if these really are logits, set scores='logits'."
)


class ScoreReader:
    """Turns outputs into rows of scores. Unless their kind is declared, they are taken for logits if they look so.

    Without `has_logits` they are a regression's, and are taken as they are.
    """

    def __init__(self, kind: ScoreKind | None, class_count: int, has_logits: bool = True) -> None:
        if kind == "probabilities" and not has_logits:
            raise InputError("A regression has no probabilities. Leave out `scores`.")
        if kind not in (None, "logits", "probabilities"):
            raise InputError(f"scores is {kind!r}. Give 'logits' or 'probabilities'.")
        self.kind = kind or "logits"
        self._class_count, self._has_logits = class_count, has_logits
        self.guard = LogitGuard("The scores", _REMEDY, is_declared=kind is not None or not has_logits)

    def __call__(self, outputs: Any) -> tuple[torch.Tensor, int | None]:
        """The (cases, classes) scores, and the size of the batch or None for a single case."""
        scores = torch.atleast_1d(convert_to_tensor(outputs, wrap_sequence=True).detach())
        count = self._class_count
        widths = (1, 2) if count == 2 and self._has_logits else (count,)
        if scores.ndim > 2 or scores.shape[-1] not in widths or not scores.is_floating_point():
            needed = (
                f"score for each of {count} classes. Take the classifier's output before any argmax"
                if self._has_logits
                else f"value for each of the policy's outputs. Give the shape ({count},), or (cases, {count})"
            )
            raise InputError(
                f"The scores are {scores.dtype} of shape {tuple(scores.shape)}, but each case needs a floating-point "
                f"{needed}."
            )
        rows = torch.atleast_2d(scores)
        self.guard.check(rows)
        return rows, len(rows) if scores.ndim == 2 else None

    def arrays(self, rows: torch.Tensor, classes: Sequence[str]) -> Arrays:
        """The rows as a task reads them."""
        return Arrays(rows, None, classes) if self.kind == "logits" else Arrays(None, rows, classes)


def fingerprint_of(model: ModelIdentity | None) -> str | None:
    if isinstance(model, torch.nn.Module):
        return network_fingerprint(model, [None, TREATMENT], {}, [])  # as for a bundle without preprocessing
    return model() if callable(model) else model


Demographics = str | Mapping[str, Any]


class ConformalDecision(Transform):
    """Decide one case from its scores, or each case of a batch.

    Args:
        calibration: a calibration or its file.
        model: the network, a fingerprint, or a function that returns one, as given when calibrating. It is read at
            the first case, when the weights have been loaded. A calibration that names its model needs it.
        scores: "probabilities" for a network that ends in softmax. By default logits are expected, and scores that
            don't look so are refused; "logits" switches that check off.
        classes: the network's classes, if they are in another order than the calibration's. A calibration whose
            policy ordered them otherwise than its scores needs them. For a regression, the names of its outputs.

    Raises:
        InputError: `classes` are not the calibration's, or the calibration names a model and `model` is not given.

    Example:
        >>> from monai_conformal import calibrate
        >>> labels = torch.arange(100) % 2
        >>> logits = 6 * torch.eye(2)[labels] - 3
        >>> calibration = calibrate({"alpha": 0.1}, logits=logits, labels=labels, classes=["mel", "nv"])
        >>> ConformalDecision(calibration)(torch.tensor([-4.0, 4.0])).set
        ('nv',)
    """

    def __init__(
        self,
        calibration: Calibration | str | Path,
        model: ModelIdentity | None = None,
        scores: ScoreKind | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        self.calibration = as_calibration(calibration)
        if self.calibration.model and model is None:
            raise InputError(
                f"This calibration holds only for the model {self.calibration.model}. Say which model is run: give "
                "`model` as it was given when calibrating (the network, a BundleFingerprint or the fingerprint)."
            )
        known = self.calibration.classes
        self.classes = self.calibration.task.output_classes() if classes is None else _spelled_as(classes, known)
        self.model = model
        self._read_scores = ScoreReader(scores, len(known), self.calibration.policy.has_logits)

    def __call__(
        self, data: NdarrayOrTensor, demographics: Demographics | Sequence[Demographics] | None = None
    ) -> Decision | list[Decision]:
        """Decide a case or a batch.

        Args:
            data: scores of shape (classes,), or (cases, classes).
            demographics: the case's attributes or `ReadDemographicsd`'s string; for a batch, one per case.

        Returns:
            A decision, or for a batch a list of them.

        Raises:
            InputError: the scores have another shape or are no logits, the model is not the calibration's, or an
                attribute that the policy groups by is missing.
        """
        return self._decide(data, {"demographics": {} if demographics is None else demographics}, "demographics")

    @cached_property
    def _fingerprint(self) -> str | None:
        return fingerprint_of(self.model)

    def _decide(self, outputs: NdarrayOrTensor, data: Data, demographics_key: Hashable) -> Decision | list[Decision]:
        scores, count = self._read_scores(outputs)
        cases = read_cases(data, count, demographics_key, self.calibration.policy.attributes)
        reasons = [_reason_to_withhold(self.calibration, case) for case in cases]
        if withheld := [row for row, reason in enumerate(reasons) if reason]:
            scores = scores.clone()
            scores[withheld] = torch.nan
        evidence = self.calibration.task.array_evidence(self._read_scores.arrays(scores, self.classes))
        decided = decide(self.calibration, scored_cases(evidence, cases, self._fingerprint))
        decisions = list(map(self._finished, decided, cases, reasons))
        return decisions[0] if count is None else decisions

    def _finished(self, decision: Decision, case: CaseMetadata, withheld: Note | None) -> Decision:
        # A transform can't probe the network, so it decides nothing until a score shows that they are logits.
        if decision.probabilities is not None and not self._read_scores.guard.is_settled:
            return undecided(self.calibration, case.id, case.attributes, Note("maybe_sigmoid"))
        decision = replace(decision, id=case.id)  # not its place in the batch, if it has no id
        return decision.unscored_because(withheld) if withheld else decision


class ConformalDecisiond(MapTransform):
    """Dictionary-based wrapper of `ConformalDecision`. Put it first in the postprocessing.

    It adds the decision as one JSON string, which survives collation whatever the size of the set; for a batch that
    was not decollated, a list of them. An image marked as blank by `LoadDicomd`, or as skipped by
    `ReadDemographicsd`, or one outside the calibration's scope, comes out `non_diagnostic`.

    Args:
        keys: the network's output, which is left as it is.
        calibration: a calibration or its file.
        model: as for `ConformalDecision`, like `scores` and `classes`.
        demographics_key: `ReadDemographicsd`'s string. What that lacks is read from the key of the same name.
        output_key: where to store the decision, one for each of `keys`.
        allow_missing_keys: leave out a key that the data lacks.

    Raises:
        InputError: as `ConformalDecision`, or if two keys share an `output_key`.

    Example:
        >>> from monai_conformal import calibrate
        >>> labels = torch.arange(100) % 2
        >>> logits = 6 * torch.eye(2)[labels] - 3
        >>> calibration = calibrate({"alpha": 0.1}, logits=logits, labels=labels, classes=["mel", "nv"])
        >>> data = ConformalDecisiond(calibration=calibration)({"pred": torch.tensor([-4.0, 4.0])})
        >>> json.loads(data["decision"])["set"]
        ['nv']
    """

    def __init__(
        self,
        keys: KeysCollection = "pred",
        *,
        calibration: Calibration | str | Path,
        model: ModelIdentity | None = None,
        scores: ScoreKind | None = None,
        classes: Sequence[str] | None = None,
        demographics_key: str = "demographics",
        output_key: KeysCollection = "decision",
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.output_keys = ensure_tuple(output_key)
        if len(set(self.output_keys)) != len(self.keys):
            raise InputError(f"There are {len(self.keys)} keys. Give each an output_key of its own.")
        self.deciders = [ConformalDecision(calibration, model, scores, classes) for _ in self.keys]
        self.demographics_key = demographics_key

    def __call__(self, data: Data) -> dict[Hashable, Any]:
        result = dict(data)
        for key, output_key, decider in self.key_iterator(result, self.output_keys, self.deciders):
            decided = decider._decide(data[key], data, self.demographics_key)
            if isinstance(decided, Decision):
                result[output_key] = _packed(decided, decider)
            else:
                result[output_key] = [_packed(decision, decider) for decision in decided]
        return result


def _reason_to_withhold(calibration: Calibration, case: CaseMetadata) -> Note | None:
    if case.skipped:
        return Note("not_selected", rule=case.skipped)
    if case.rules and (lack := case.rules.lacking_scope(calibration)):
        raise InputError(lack)
    outside = case.rules.reason_outside(calibration, case.traits) if case.rules else None
    return outside or (Note("blank") if case.blank else None)


class PackedDecision(NamedTuple):
    """What `ConformalDecisiond` stores: a decision, the network's classes, and what tells of the calibration."""

    decision: Decision
    classes: tuple[str, ...]
    task: str
    calibration: str
    has_label: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        record = json.loads(text)
        record |= {"set": tuple(record["set"]), "notes": tuple(map(Note.stored, record["coded_notes"]))}
        interval = tuple(record["interval"]) if record.get("interval") else None
        record["measurement"] = Measurement(record["estimate"], interval) if "estimate" in record else None
        decision = Decision(**{field.name: record[field.name] for field in fields(Decision) if field.name in record})
        return cls(
            decision, tuple(record["classes"]), record["task"], record["calibration"], record.get("has_label", True)
        )


def read_decisions(data: Data, key: Hashable) -> tuple[list[PackedDecision], int | None]:
    """What `ConformalDecisiond` stored, and the size of the batch or None for a single case."""
    packed = required(data, key, "Add ConformalDecisiond to the postprocessing.")
    return list(map(PackedDecision.parse, ensure_tuple(packed))), None if isinstance(packed, str) else len(packed)


def _packed(decision: Decision, decider: ConformalDecision) -> str:
    calibration = decider.calibration
    about = {"classes": decider.classes, "task": calibration.policy.task, "calibration": calibration.id}
    notes = [note.record() for note in decision.notes]
    own = {name: value for name, value in vars(decision).items() if name not in ("structures", "masks", "possible")}
    if measurement := own.pop("measurement"):
        own |= measurement._asdict()
    return json.dumps(own | about | {"has_label": calibration.has_label, "coded_notes": notes})


def _spelled_as(classes: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    spellings = {comparable(name): name for name in known}
    keys = [comparable(as_text(name)) for name in classes]
    if sorted(keys) != sorted(spellings):
        raise InputError(
            f"classes are {listed(classes, 20)}. Give the calibration's, in any order: {listed(known, 20)}."
        )
    return tuple(spellings[key] for key in keys)
