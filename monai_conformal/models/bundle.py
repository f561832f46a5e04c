"""Where a bundle lies, what its metadata tells, and which images it may see."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, field_validator

from monai_conformal.dicom.selection import Input, Selection
from monai_conformal.errors import InputError, listed
from monai_conformal.settings import validated
from monai_conformal.tables.names import as_text, comparable
from monai_conformal.tasks.policy import ModelSettings, Policy
from monai_conformal.tasks.regression_policy import OUTPUTS
from monai_conformal.tasks.segmentation_policy import without_background

if TYPE_CHECKING:  # `init` reads the metadata without torch
    from monai_conformal.calibration.calibration import Calibration

_PACKAGE = Path(__file__).resolve().parents[1]
_METADATA = "configs/metadata.json"


class ConformalSettings(ModelSettings):
    """The `conformal` key of a bundle's metadata."""

    task: Literal["multiclass", "ordinal", "multilabel", "regression", "segmentation"] | None = None
    classes: tuple[str, ...] = ()
    selection: Selection = Selection()  # type: ignore[assignment]
    input: Input = Input()  # type: ignore[assignment]
    notice: str = ""
    calibration: Path | None = None
    calibration_notices: dict[str, str] = {}  # noqa: RUF012

    def notice_with(self, calibration: "Calibration") -> str:
        """The notice, and what the bundle says of this very calibration."""
        return " ".join(filter(None, (self.notice, self.calibration_notices.get(calibration.id))))

    @field_validator("classes")
    @classmethod
    def _check_distinct(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(classes)) < len(classes):
            raise ValueError("a class is listed twice. Give one name per output of the network")
        return classes


class Metadata(BaseModel):
    """What we read of metadata.json. Its other keys are MONAI's."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    name: str = ""
    version: str = "unknown"
    conformal: ConformalSettings = ConformalSettings()
    data_type: Any = None
    network_data_format: Any = None

    def described(self, side: Literal["inputs", "outputs"], key: str) -> Any:
        """What it says of the network's first input or output, or None. Authors fill these in loosely."""
        with suppress(LookupError, StopIteration, TypeError, AttributeError):
            entries = self.network_data_format[side]
            return (entries.get("pred") or entries.get("image") or next(iter(entries.values())))[key]
        return None

    @property
    def own_classes(self) -> tuple[str, ...]:
        """The names that the bundle gives its outputs, in their order; none if it does not name each."""
        if self.conformal.classes:
            return self.conformal.classes
        channels = self.described("outputs", "channel_def")
        if not isinstance(channels, dict) or channels.keys() != set(map(str, range(len(channels)))):
            return ()
        names = tuple(as_text(channels[str(index)]) for index in range(len(channels)))
        count = self.described("outputs", "num_channels")
        is_whole = not isinstance(count, int) or count <= len(names)
        return names if is_whole and all(names) and len(set(map(comparable, names))) == len(names) else ()

    @property
    def own_outputs(self) -> tuple[str, ...]:
        """Those names, if they are a regression's, such as pred and sigma."""
        names = tuple(map(comparable, self.own_classes))
        return names if any(sorted(names) == sorted(each) for each in OUTPUTS) else ()


def read_metadata(bundle_root: Path) -> Metadata:
    file = bundle_root / _METADATA
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON: {error}. Correct it, and save it as UTF-8.") from error
    return validated(content, Metadata, file)


def shipped_folder(name: Literal["bundles", "configs"]) -> Path:
    """Find the bundles or the overlay configs that come with the package.

    Args:
        name: "bundles" or "configs".

    Returns:
        The folder: inside the package if it was installed from a wheel, and beside it in a checkout.

    Example:
        >>> (shipped_folder("configs") / "calibrate.yaml").is_file()
        True
    """
    return _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name


def find_bundle(name_or_folder: str | Path) -> Path:
    """The folder of a bundle, given that folder or the name of a shipped bundle."""
    folder = Path(name_or_folder).expanduser()
    if (folder / _METADATA).is_file():
        return folder.resolve()
    home = shipped_folder("bundles")
    shipped = {metadata.parents[1].name: metadata.parents[1] for metadata in sorted(home.glob(f"*/{_METADATA}"))}
    if str(name_or_folder) in {policy.parent.name for policy in home.glob("*/policy.yaml")} - shipped.keys():
        guide = home / name_or_folder / "docs/README.md"
        raise InputError(f"{name_or_folder} is a policy for a bundle that you download. Follow {guide}.")
    if str(name_or_folder) not in shipped:
        raise InputError(
            f"{name_or_folder} is not a bundle. Give a folder that holds {_METADATA}, "
            f"or the name of a shipped bundle: {listed(shipped)}."
        )
    return shipped[str(name_or_folder)]


def bundle_gate(name_or_folder: str | Path) -> Path | None:
    """The gate that a bundle ships for the plain drafter, if this is a bundle and it has one."""
    try:
        file = find_bundle(name_or_folder) / "models/gate.json"
    except InputError:
        return None
    return file if file.is_file() else None


def inference_file(bundle_root: str | Path) -> Path:
    configs = Path(bundle_root, "configs")
    candidates = [configs / f"inference.{extension}" for extension in ("json", "yaml", "yml")]
    file = next((candidate for candidate in candidates if candidate.is_file()), None)
    if file is None:
        raise InputError(f"{configs} holds no inference.json or inference.yaml. Give the folder of a complete bundle.")
    return file


_OF_CLASSES = re.compile("class|probabilit|logit|logistic", re.I)
_DISTANCE_LOSS = re.compile(r"\b(MSE|L1|SmoothL1|Huber)Loss\b")
_CLASS_LOSS = re.compile("CrossEntropy|BCE|NLL|Focal|Dice")


class Kind(NamedTuple):
    """What a bundle seems to be for, and the sign of it."""

    name: str
    sign: str


CLASSIFICATION, REGRESSION, SEGMENTATION = "classification", "regression", "segmentation"


def kind_of(root: Path, metadata: Metadata) -> Kind | None:
    """None if nothing tells. After a stated task, the words of its output's description count first."""
    if stated := metadata.conformal.task:
        return Kind(stated if stated in (REGRESSION, SEGMENTATION) else CLASSIFICATION, "its conformal.task says so")
    output = f"{metadata.described('outputs', 'type')} {metadata.described('outputs', 'format')}"
    if said := re.search("segmentation|regression", output.lower()):
        return Kind(said[0], "its metadata describes its output that way")
    task = str(json.loads((root / "configs/metadata.json").read_bytes()).get("task")).lower()
    if len(metadata.own_outputs) > 1:
        return Kind(REGRESSION, f"its outputs are named {listed(metadata.own_outputs)}")
    if (metadata.conformal.classes and not metadata.own_outputs) or _OF_CLASSES.search(f"{output} {task}"):
        return Kind(CLASSIFICATION, "its metadata mentions classes, logits or probabilities")
    shape, span = (metadata.described("outputs", key) for key in ("spatial_shape", "value_range"))
    if isinstance(shape, list) and sum(_size(side) > 4 for side in shape) > 1:
        kind = SEGMENTATION if "segment" in task or "label" in output else "segmentation or image-to-image"
        return Kind(kind, f"its metadata gives its output the shape {shape}")
    if said := re.search("segmentation|regression", task):
        return Kind(said[0], "its metadata's task says so")
    is_span = isinstance(span, list) and len(span) == 2 and all(isinstance(end, int | float) for end in span)
    if is_span and metadata.described("outputs", "num_channels") == 1 and span[0] >= 0 and span[1] > 1:
        return Kind(REGRESSION, f"its one output ranges from {span[0]} to {span[1]}")
    return _kind_by_training(root, metadata)


def _kind_by_training(root: Path, metadata: Metadata) -> Kind | None:
    """By its loss, or else by its last activation."""
    training = "".join(file.read_text("utf-8", "replace") for file in root.glob("configs/train.*"))
    distance, of_classes = _DISTANCE_LOSS.search(training), _CLASS_LOSS.search(training)
    if distance and not of_classes:
        return Kind(REGRESSION, f"it is trained with {distance[0]}")
    if of_classes and not distance and "GaussianNLL" not in training:
        return Kind(CLASSIFICATION, f"it is trained with a {of_classes[0]} loss")
    if metadata.conformal.outputs in ("softmax", "sigmoid"):
        return Kind(CLASSIFICATION, f"its metadata says that it ends in a {metadata.conformal.outputs}")
    return None


def check_kind(root: Path, metadata: Metadata, has_logits: bool, has_masks: bool = False) -> None:
    """Refuse a bundle for another task than the policy's."""
    kind = kind_of(root, metadata)
    if has_masks:  # it may speak of classes and train with Dice too; its network's output will tell
        if kind and kind.name == REGRESSION:
            raise wrong_kind(metadata.name or root.name, kind, SEGMENTATION)
    elif kind and kind.name != (CLASSIFICATION if has_logits else REGRESSION):
        raise wrong_kind(metadata.name or root.name, kind)


def wrong_kind(name: str, kind: Kind, wanted: str = "") -> InputError:
    remedies = {
        REGRESSION: "Give a --policy with `task: regression`; `init` writes one. If it is a classifier, set "
        '"format": "classes"',
        CLASSIFICATION: "The policy is for a regression. Give one for classes. If it is a regression, set "
        '"format": "regression"',
    }
    if wanted:
        remedies[REGRESSION] = f'Give a policy with `task: regression`. If it is a {wanted}, set "format": "{wanted}"'
    other = (
        "For a segmentation, give a --policy with `task: segmentation`; `init` writes one. If it is a classifier or a "
        'regression, set "format": "classes" or "regression"'
    )
    return InputError(
        f"{name} looks like a {kind.name} bundle: {kind.sign}. {remedies.get(kind.name, other)} for its output in "
        "metadata.json."
    )


def settings_of(metadata: Metadata, policy: Policy | None) -> ConformalSettings:
    shape = metadata.described("inputs", "spatial_shape")
    shown = {"input": "volume"} if isinstance(shape, list) and len(shape) == 3 and min(map(_size, shape)) > 4 else {}
    told = policy.model.model_dump(exclude_none=True) if policy and policy.model else {}
    own = {key: getattr(metadata.conformal, key) for key in metadata.conformal.model_fields_set}
    settings = validated(shown | own | told, ConformalSettings, "The policy, under model")
    if settings.combine_views and settings.input.kind != "views":
        raise InputError("model.combine_views is for an input of the kind 'views'. List the views, or remove it.")
    return settings


def _size(side: object) -> float:
    """A side may be written as "*" or "16*n". One of up to 4 is a count of channels in the wrong place."""
    return side if isinstance(side, int) else float("inf")


def outputs_of(metadata: Metadata, in_policy: tuple[str, ...], told: Sequence[str]) -> tuple[str, ...]:
    """A regression's outputs in the network's order. `told` count last, since a score table keeps no order."""
    own = metadata.own_outputs
    # Any but the usual order must be stated, or a transform that has only the calibration would mistake the outputs.
    stated = in_policy or tuple(told) or (own if own in OUTPUTS else OUTPUTS[0])
    if own and own != stated:
        raise InputError(
            f"The bundle's outputs are {listed(own)}. List them under outputs in the policy, in its order."
        )
    return stated


def structures_of(metadata: Metadata, told: Sequence[str]) -> tuple[str, ...]:
    """As `classes_of`, without the background. A structure's place is its value in a mask, so the order must agree."""
    own, told = without_background(metadata.own_classes), without_background(told)
    keys, told_keys = [*map(comparable, own)], [*map(comparable, told)]
    if any(key in told_keys and told_keys.index(key) != place for place, key in enumerate(keys)):
        raise InputError(
            f"The bundle's structures are {listed(own, 20)}. List them all under classes in the policy, in that order."
        )
    return told or own or classes_of(metadata, ())


def classes_of(metadata: Metadata, told: Sequence[str]) -> tuple[str, ...]:
    """The bundle's own names fix the order. Names that are all new, or where it has none, are taken in theirs."""
    own = metadata.own_classes
    keys, told_keys = [*map(comparable, own)], [*map(comparable, told)]
    if own and (not told or metadata.conformal.classes or sorted(keys) == sorted(told_keys)):
        return own
    if len(own) == 1 and len(told) == 2 and keys[0] in told_keys:  # the one score of a binary task
        return own
    if len(own) == 2 and len(told) == 1 and told_keys[0] in keys:  # a single output would be taken for that class
        raise InputError(f"The bundle's classes are {listed(own)}, but the policy has only {told[0]}. List both.")
    if not told:
        raise InputError(
            "The bundle's metadata does not name each output under channel_def. Give a --policy that lists them "
            "under classes, in the network's order; `init` writes one."
        )
    if moved := [own[place] for place, key in enumerate(keys) if key in told_keys and told_keys.index(key) != place]:
        raise InputError(
            f"The bundle's outputs are {listed(own, 20)}. The policy's classes rename some of them, and also have "
            f"{listed(moved)} in another place. Use the bundle's names, or list your names in the bundle's order."
        )
    return tuple(told)
