"""Transforms that turn a network's outputs into the prediction set, interval or masks, and findings."""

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
from monai_conformal.calibration.masks import decide_maps
from monai_conformal.dicom.pixels import TREATMENT
from monai_conformal.errors import InputError, listed
from monai_conformal.fingerprints import network_fingerprint
from monai_conformal.notes import Note
from monai_conformal.tables.names import as_text, comparable
from monai_conformal.tasks.logit_guard import LogitGuard
from monai_conformal.tasks.mask_inputs import structures_of
from monai_conformal.tasks.policy import Policy
from monai_conformal.tasks.records import QUOTED_AS_GAIN, Arrays, Measurement
from monai_conformal.tasks.segmentation_policy import SegmentationPolicy
from monai_conformal.tasks.voxels import ScoreMaps
from monai_conformal.transforms.data import CaseMetadata, Data, read_cases, required, scored_cases
from monai_conformal.transforms.voxels import SentMasks, VoxelReader, as_channels

ScoreKind = Literal["logits", "probabilities"]
ModelIdentity = str | torch.nn.Module | Callable[[], str]
Rates = dict[str, dict[str, float]]  # by measure and structure, as people quote them

ACCEPTED = "accepted"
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


def voxel_reader(
    policy: Policy,
    classes: Sequence[str],
    model: ModelIdentity | None,
    scores: ScoreKind | None,
    postprocessing: Any,
    image_key: Hashable,
) -> VoxelReader | None:
    """None unless the policy is a segmentation's."""
    if not isinstance(policy, SegmentationPolicy):
        if postprocessing is not None:
            raise InputError("`postprocessing` is only for making a segmentation's masks. Leave it out for this task.")
        return None
    if callable(model) and not isinstance(model, torch.nn.Module):
        raise InputError(
            "A segmentation bundle's fingerprint covers its postprocessing, which is not checked here. Run the bundle "
            "with the overlays calibrate.yaml and predict.yaml, or give the network as `model`."
        )
    return VoxelReader(policy, structures_of(policy, classes), scores == "probabilities", postprocessing, image_key)


Demographics = str | Mapping[str, Any]


class ConformalDecision(Transform):
    """Turn a network's scores into a decision: the prediction set, interval or masks, and the findings.

    The scores must be the network's own output, before any activation. Softmax and argmax outputs are refused at the
    first case. Sigmoid outputs can't be recognised from one case, so cases are `non_diagnostic` for as long as every
    score lies between 0 and 1, and the 40th such score raises an error.

    Args:
        calibration: a calibration, or the path of its file.
        model: the network, a fingerprint, or a function that returns one, as it was given when calibrating. It is
            required if the calibration names its model. It is checked once, at the first case, so make a new transform
            when the weights change. A segmentation takes no `BundleFingerprint`; run its bundle with the overlays.
        scores: "probabilities" for a network that ends in softmax, or "logits" to switch off the checks above.
        classes: the network's classes in its order, if that differs from the calibration's order. This is the case if
            the policy listed the classes in another order than the scores. In a regression, the names of the outputs.
        postprocessing: in a segmentation, the dictionary transforms that make the model's mask from `pred`, such as
            `Invertd`, an argmax and `KeepLargestConnectedComponentd`. Give the same ones as when calibrating, since
            nothing checks that. By default the mask is the argmax, or the voxels whose sigmoid is above 0.5.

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
        postprocessing: Any = None,
    ) -> None:
        self.calibration = as_calibration(calibration)
        if self.calibration.model and model is None:
            raise InputError(
                f"This calibration is valid only for the model {self.calibration.model}. So that this can be checked, "
                "give the same `model` as when calibrating: the network, a BundleFingerprint or the fingerprint."
            )
        known, policy = self.calibration.classes, self.calibration.policy
        self.voxels = voxel_reader(policy, classes or known, model, scores, postprocessing, "image")
        if self.voxels and _spelled_as(self.voxels.classes, known) != known:
            raise InputError(f"The structures must be in the calibration's order: {listed(known, 20)}.")
        classes = None if self.voxels else classes
        self.classes = self.calibration.task.output_classes() if classes is None else _spelled_as(classes, known)
        self.model = model
        self._read_scores = ScoreReader(scores, len(known), policy.has_logits)

    def __call__(
        self,
        data: NdarrayOrTensor,
        demographics: Demographics | Sequence[Demographics] | None = None,
        spacing: Sequence[float] | None = None,
    ) -> Decision | list[Decision]:
        """Decide one case, or each case of a batch.

        Args:
            data: scores of shape (classes,) or (cases, classes). In a segmentation, the spatial axes follow, and a
                softmax has the background first.
            demographics: the case's attributes as a dictionary, or `ReadDemographicsd`'s output. A batch needs one
                entry per case.
            spacing: the size of a voxel in mm, for a segmentation whose input did not come through `TrackedCompose`.

        Returns:
            A `Decision`, or a list of them for a batch.

        Raises:
            InputError: the scores have the wrong shape or are not logits, the model is not the calibration's, or an
                attribute that the policy groups by is missing.
        """
        told: Data = {"demographics": {} if demographics is None else demographics}
        if not self.voxels:
            return self._decide(data, told, "demographics")
        scores: Data = {"pred": data}
        batch = self.voxels.cases(scores, "pred")
        cases = read_cases(told, len(batch) if batch else None, "demographics", self.calibration.policy.attributes)
        decisions = [
            self._segment({**one, "spacing": spacing}, "pred", case)[0]
            for one, case in zip(batch or [scores], cases, strict=True)
        ]
        return decisions if batch else decisions[0]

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

    def _segment(self, data: Data, key: Hashable, case: CaseMetadata) -> tuple[Decision, ScoreMaps]:
        assert self.voxels
        withheld = _reason_to_withhold(self.calibration, case)
        maps, told = self.voxels.maps(data, key, case, bool(withheld)), scored_cases(torch.empty(1), [case], None)
        [decision] = decide_maps(self.calibration, [maps], attributes=told.attributes, model=self._fingerprint)
        return self._finished(decision, case, withheld), maps

    def _finished(self, decision: Decision, case: CaseMetadata, withheld: Note | None) -> Decision:
        # A transform can't probe the network, so it decides nothing until a score shows that they are logits.
        if decision.probabilities is not None and not self._read_scores.guard.is_settled:
            return undecided(self.calibration, case.id, case.attributes, Note("maybe_sigmoid"))
        decision = replace(decision, id=case.id)  # not its place in the batch, if it has no id
        return decision.unscored_because(withheld) if withheld else decision


class ConformalDecisiond(MapTransform):
    """Dictionary-based wrapper of `ConformalDecision`. Put it first in the postprocessing.

    The decision is stored as one JSON string, because MONAI's collation cannot carry sets of different sizes. A batch
    that was not decollated gets a list of such strings. A case is `non_diagnostic` if `LoadDicomd` found it blank, if
    `ReadDemographicsd` skipped it, or if it lies outside the calibration's scope. With another loader, set the key
    `is_blank` yourself.

    A segmentation also gets the model's masks and the possible masks. Both are tensors on the source image's grid, with
    a channel of 0 and 1 per structure, and `SaveImaged` can write them. Where the guarantee does not apply, the
    possible mask is all 1. The model's mask is all 0 for a case that was not scored.

    Args:
        keys: the key of the network's output, which is left unchanged.
        calibration: a calibration, or the path of its file.
        model: the network, a fingerprint, or a function that returns one, as for `ConformalDecision`.
        scores: "logits" or "probabilities", as for `ConformalDecision`.
        classes: the network's classes in its order, as for `ConformalDecision`.
        demographics_key: the key of `ReadDemographicsd`'s output. An attribute that is not in there is read from the
            data's key of the same name.
        output_key: the key to store the decision under. Give one for each of `keys`.
        allow_missing_keys: whether to skip a key that is not in the data, instead of raising an error.
        postprocessing: in a segmentation, the transforms that make the model's mask, as for `ConformalDecision`.
        image_key: in a segmentation, the key of the network's input, as `TrackedCompose` returned it.
        label_key: in a segmentation, the key of the ground-truth mask or its file. If the data has that key, the
            decision also holds the `rates` that the metrics read.
        masks_key: in a segmentation, the key to store the model's masks under. Give one for each of `keys`. None leaves
            them out, which saves a byte per voxel and structure.
        possible_key: the same for the possible masks.

    Raises:
        InputError: in the same cases as `ConformalDecision`, or if two keys share an `output_key`.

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
        postprocessing: Any = None,
        image_key: Hashable = "image",
        label_key: Hashable | None = "label",
        masks_key: KeysCollection | None = "masks",
        possible_key: KeysCollection | None = "possible",
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.output_keys = ensure_tuple(output_key)
        if len(set(self.output_keys)) != len(self.keys):
            raise InputError(f"There are {len(self.keys)} keys. Give each an output_key of its own.")
        self.deciders = [ConformalDecision(calibration, model, scores, classes, postprocessing) for _ in self.keys]
        self.demographics_key, self.label_key = demographics_key, label_key
        self._mask_keys = [
            ensure_tuple(names) if names else [None] * len(self.keys) for names in (masks_key, possible_key)
        ]
        for voxels in filter(None, (decider.voxels for decider in self.deciders)):
            voxels.image_key = image_key
            if any(names and len(set(ensure_tuple(names))) != len(self.keys) for names in (masks_key, possible_key)):
                raise InputError(f"There are {len(self.keys)} keys. Give each its own masks_key and possible_key.")

    def __call__(self, data: Data) -> dict[Hashable, Any]:
        """Return the data of one case or a batch, with the decisions and any masks added."""
        result = dict(data)
        for key, output_key, decider in self.key_iterator(result, self.output_keys, self.deciders):
            if decider.voxels:
                stored = [output_key, *(names[self.keys.index(key)] for names in self._mask_keys)]
                batch = decider.voxels.cases(data, key)
                each = [self._segment(decider, case, key, stored) for case in batch or [data]]
                result |= {name: [one[name] for one in each] for name in each[0]} if batch else each[0]
                continue
            decided = decider._decide(data[key], data, self.demographics_key)
            if isinstance(decided, Decision):
                result[output_key] = _packed(decided, decider)
            else:
                result[output_key] = [_packed(decision, decider) for decision in decided]
        return result

    def _segment(
        self, decider: ConformalDecision, data: Data, key: Hashable, stored: Sequence[Hashable | None]
    ) -> dict[Hashable, Any]:
        """What one case gets under the keys for its decision, its own masks and its possible ones."""
        assert decider.voxels
        [case] = read_cases(data, None, self.demographics_key, decider.calibration.policy.attributes)
        decision, maps = decider._segment(data, key, case)
        label = None if case.skipped else decider.voxels.label(data, key, self.label_key, case, maps)
        added: dict[Hashable, Any] = {stored[0]: _packed(decision, decider, label)}
        for name, masks, fill in zip(stored[1:], (decision.masks, decision.possible), (0, 1), strict=True):
            if name is not None:
                added[name] = as_channels(masks, fill, decider.voxels.files(data, key, case))
        return added


def _reason_to_withhold(calibration: Calibration, case: CaseMetadata) -> Note | None:
    if case.skipped:
        return Note("not_selected", rule=case.skipped)
    if case.rules and (lack := case.rules.lacking_scope(calibration)):
        raise InputError(lack)
    outside = case.rules.reason_outside(calibration, case.traits) if case.rules else None
    return outside or (Note("blank") if case.blank else None)


class PackedDecision(NamedTuple):
    """What `ConformalDecisiond` stores: a decision, the network's classes, and what tells of the calibration.

    A segmentation's `decision` lacks its masks, which stay compressed until `whole` is called.
    """

    decision: Decision
    classes: tuple[str, ...]
    task: str
    calibration: str
    has_label: bool
    rates: Rates
    has_true_mask: bool
    masks: tuple[SentMasks, ...]

    def whole(self) -> Decision:
        if not self.masks:
            return self.decision
        return replace(self.decision, masks=self.masks[0].opened(), possible=self.masks[1].opened())

    @classmethod
    def parse(cls, text: str) -> Self:
        record = json.loads(text)
        record |= {"set": tuple(record["set"]), "notes": tuple(map(Note.stored, record["coded_notes"]))}
        interval = tuple(record["interval"]) if record.get("interval") else None
        record["measurement"] = Measurement(record["estimate"], interval) if "estimate" in record else None
        return cls(
            Decision(**{field.name: record[field.name] for field in fields(Decision) if field.name in record}),
            tuple(record["classes"]),
            record["task"],
            record["calibration"],
            record.get("has_label", True),
            record.get("rates", {}),
            record.get("has_true_mask", False),
            tuple(SentMasks(*one) for one in record.get("compressed_masks", ())),
        )


def read_decisions(data: Data, key: Hashable) -> tuple[list[PackedDecision], int | None]:
    """What `ConformalDecisiond` stored, and the size of the batch or None for a single case."""
    packed = required(data, key, "Add ConformalDecisiond to the postprocessing.")
    return list(map(PackedDecision.parse, ensure_tuple(packed))), None if isinstance(packed, str) else len(packed)


def _packed(decision: Decision, decider: ConformalDecision, label: Sequence[str] | None = None) -> str:
    calibration = decider.calibration
    about = {"classes": decider.classes, "task": calibration.policy.task, "calibration": calibration.id}
    notes = [note.record() for note in decision.notes]
    own = dict(vars(decision))
    if measurement := own.pop("measurement"):
        own |= measurement._asdict()
    masks = [own.pop(name) for name in ("masks", "possible")]
    if own.pop("structures"):
        own |= {
            "structures": decision.structures,
            "rates": _rates(calibration, decision, label),
            "has_true_mask": label is not None,
            "compressed_masks": [*map(SentMasks.of, masks)],
        }
    return json.dumps(own | about | {"has_label": calibration.has_label, "coded_notes": notes})


def _rates(calibration: Calibration, decision: Decision, label: Sequence[str] | None) -> Rates:
    """The scores are gone by the time that a metric runs. A structure is left out where the case does not count."""
    rates = {ACCEPTED: {name: float(one["accepted"]) for name, one in decision.structures.items()}}
    for loss, value in ({} if label is None else calibration.task.case_losses(decision, label)).items():
        if loss.structure:
            rates.setdefault(loss.name, {})[loss.structure] = 1 - value if loss.name in QUOTED_AS_GAIN else value
    return rates


def _spelled_as(classes: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    spellings = {comparable(name): name for name in known}
    keys = [comparable(as_text(name)) for name in classes]
    if sorted(keys) != sorted(spellings):
        raise InputError(
            f"classes are {listed(classes, 20)}. Give the calibration's, in any order: {listed(known, 20)}."
        )
    return tuple(spellings[key] for key in keys)
