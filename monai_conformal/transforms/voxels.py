"""A segmentation's scores and true masks, from MONAI's data dictionaries onto the source's grid, and its masks back."""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor, decollate_batch
from monai.transforms import Compose
from monai.transforms.intensity import array as intensity
from monai.utils import CommonKeys, ImageMetaKey, MetaKeys, SpaceKeys, TraceKeys, ensure_tuple

from monai_conformal.dicom.masks import read_mask
from monai_conformal.errors import InputError, listed
from monai_conformal.tasks.base import as_tensor
from monai_conformal.tasks.mask_inputs import ArrayMaps, array_truth, label_text
from monai_conformal.tasks.masks import Masks, PackedMask
from monai_conformal.tasks.records import Arrays
from monai_conformal.tasks.segmentation_policy import SegmentationPolicy
from monai_conformal.tasks.voxels import ScoreMaps, reduced
from monai_conformal.transforms.data import CaseMetadata, Data
from monai_conformal.transforms.own_masks import Postprocessing
from monai_conformal.transforms.score_maps import score_maps, tracked

_SOURCE_KEY = "conformal_source"  # in the image's metadata, as JSON, which survives collation
_MOST_CHANNELS_BY_CHANCE = 8  # no volume is this narrow
_FIRST = "Give the network's own output, before Invertd, Activationsd and AsDiscreted."


class TrackedCompose(Compose):
    """A `Compose` for a segmentation's preprocessing, which records where each voxel of the image came from.

    Masks are calibrated and decided on the grid of the source image, before any resampling. `ConformalDecisiond` and
    `CalibrationSaver` use this record to map the network's scores back to that grid. A `CacheDataset` works only if it
    caches all of the `TrackedCompose`.

    Args:
        transforms: all steps of the preprocessing, including the loader.
        key: the key that holds the image's file, or the files of a series.
        options: further arguments for `Compose`.

    Example:
        >>> from monai.transforms import Resized
        >>> from pydicom.data import get_testdata_file
        >>> from monai_conformal.transforms import LoadDicomd
        >>> preprocessing = TrackedCompose([LoadDicomd("image"), Resized("image", (32, 32))])
        >>> tuple(preprocessing({"image": get_testdata_file("CT_small.dcm")})["image"].shape)
        (1, 32, 32)
    """

    def __init__(self, transforms: Any = None, key: Hashable = "image", **options: Any) -> None:
        super().__init__(transforms, **options)
        self.key = key

    def __call__(
        self, input_: Any, start: int = 0, end: int | None = None, threading: bool = False, lazy: bool | None = None
    ) -> Any:
        """Run all steps on one case, and store the record in the image's metadata.

        Raises:
            InputError: the image is already loaded, `start` or `end` selects only some steps, or a step moves voxels in
                a way that can't be undone. MONAI wraps the last of these errors in a `RuntimeError`.
        """
        if start or end not in (None, len(self.transforms)):
            raise InputError("TrackedCompose must run as a whole. Use a Dataset that caches all of its steps, or none.")
        if isinstance(input_[self.key], torch.Tensor | np.ndarray):
            raise InputError(f"{self.key!r} is loaded already. Put the loader inside TrackedCompose.")
        plain = object.__new__(Compose)  # a new one would seed the steps again
        vars(plain).update(vars(self), _lazy=lazy or self._lazy)
        result = tracked(plain, dict(input_), self.key)
        if not isinstance(result, dict) or not isinstance(image := result[self.key], MetaTensor):
            raise InputError("TrackedCompose must load the image, and may not cut it into several samples.")
        files, label = [*map(str, ensure_tuple(input_[self.key]))], input_.get(CommonKeys.LABEL)
        source = _Source(files, len(image.applied_operations), str(label) if isinstance(label, str | Path) else "")
        image.meta[_SOURCE_KEY] = json.dumps(source)
        return result


class _Source(NamedTuple):
    """A case's files, and how many steps MONAI had traced when it reached the network.

    `label` is the true mask's file, which an evaluator hides from its postprocessing unless it was loaded.
    """

    files: Sequence[str]
    steps: int
    label: str


class VoxelReader:
    """Reads a segmentation's cases one at a time. With `segment`, a bundle's `Model` makes the scores and masks."""

    def __init__(
        self,
        policy: SegmentationPolicy,
        classes: Sequence[str],
        are_probabilities: bool,
        postprocessing: Any,
        image_key: Hashable,
    ) -> None:
        self.policy, self.classes, self.image_key = policy, tuple(classes), image_key
        self.segment: Callable[[Data, torch.Tensor], ScoreMaps] | None = None
        self._are_probabilities = are_probabilities
        self._postprocessing = None if postprocessing is None else Postprocessing(postprocessing)

    def cases(self, data: Data, key: Hashable, is_batch: bool = False) -> list[Data] | None:
        """The cases of a batch, or None if the data is a single case."""
        output = data[key]
        if not isinstance(output, torch.Tensor | np.ndarray):
            raise InputError(f"{key!r} holds a {type(output).__name__}, and no score for each voxel. {_FIRST}")
        if not (is_batch or self._is_batch(data, output)):
            return None
        given = {name: value for name, value in data.items() if value is not None}
        return list(decollate_batch(given | {key: torch.as_tensor(output)}))

    def _is_batch(self, data: Data, output: Any) -> bool:
        """Four axes are a volume's channels, or a batch of planes."""
        if output.ndim != 4:
            return bool(output.ndim > 4)
        if source := _meta(self._image(data, output)).get(_SOURCE_KEY):
            return not isinstance(source, str)
        first, second = (size - len(self.classes) in (0, 1) for size in output.shape[:2])
        return second and (not first or output.shape[1] <= _MOST_CHANNELS_BY_CHANCE)

    def maps(self, data: Data, key: Hashable, case: CaseMetadata, is_withheld: bool = False) -> ScoreMaps:
        """A case that is withheld has its grid, and no scores."""
        output = data[key]
        if is_withheld:
            output = output * np.nan
        try:
            return self.segment(data, output) if self.segment else self._maps(data, output, case)
        except InputError as error:
            name = next(iter(self.files(data, key, case)), "") or f"case {case.id}".strip()
            raise InputError(f"{name}: {str(error).removeprefix('case 0: ')}") from None

    def _maps(self, data: Data, output: Any, case: CaseMetadata) -> ScoreMaps:
        image = self._image(data, output)
        if not (source := _source(image)):
            self._check_unmoved(image, case)
        elif _source(output) and len(output.applied_operations) != source.steps:
            raise InputError(f"The scores were moved or inverted after the network. {_FIRST}")
        plain = as_tensor(output, "The scores")
        logits, probabilities = (None, [plain]) if self._are_probabilities else ([plain], None)
        given = Arrays(logits, probabilities, None, None if source else data.get("spacing"))
        try:
            [own] = ArrayMaps(self.policy, given, self.classes)
        except InputError as error:
            raise InputError(f"{error} {_FIRST} If that is probabilities, set scores='probabilities'.") from None
        if not source:
            return own
        return score_maps(
            plain,
            {**data, self.image_key: image},
            None,
            len(self.classes),
            key=self.image_key,
            postprocessing=self._postprocessing,
            logits=torch.from_numpy(own.logits) if self._are_probabilities else None,
            is_softmax=own.is_softmax,
            values=[self.policy.entry(name).values or (place,) for place, name in enumerate(self.classes, 1)],
        )

    def _check_unmoved(self, image: Any, case: CaseMetadata) -> None:
        """Only an array that came from no file and went through no move is its own source."""
        steps = [step[TraceKeys.CLASS_NAME] for step in getattr(image, "applied_operations", ())]
        moves = [name for name in dict.fromkeys(steps) if not hasattr(intensity, name)]
        if moves or case.file or _file_of(image) or self._postprocessing:
            after = f" after {listed(moves)}" if moves else ""
            raise InputError(
                f"The scores can't be mapped back to the source image's grid{after}. Load and preprocess the image in "
                f"a TrackedCompose in place of Compose, and keep it under '{self.image_key}' with its metadata."
            )

    def label(
        self, data: Data, key: Hashable, label_key: Hashable, case: CaseMetadata, maps: ScoreMaps
    ) -> list[str] | None:
        """The parts of a case's label, or None without a true mask. A mask that was loaded is read from its file."""
        source = _source(self._image(data, data[key])) if label_key == CommonKeys.LABEL else None
        if (given := (source and source.label) or data.get(label_key)) is None or (
            isinstance(given, str) and not given
        ):
            return None
        file = _file_of(given) if isinstance(given, torch.Tensor | np.ndarray | list) else str(given)
        images = self.files(data, key, case)
        if file and images:
            truth = read_mask(file, images, self.policy, self.classes)
        elif file or images:
            raise InputError(
                f"{file or images[0]}: the ground-truth mask is compared on the source image's grid, so the files of "
                f"both the mask and the image must be known. Put the mask's path under {label_key!r}, or keep the "
                "metadata of the loaded tensors."
            )
        else:
            truth = array_truth(given, self.policy, self.classes, maps.shape, f"The label of case {case.id}".strip())
        rows = reduced(maps, truth, with_growth=False).label
        assert rows is not None
        return [*map(label_text, rows)]

    def files(self, data: Data, key: Hashable, case: CaseMetadata) -> Sequence[str]:
        source = _source(self._image(data, data[key]))
        return source.files if source else case.files or [case.file] * bool(case.file)

    def _image(self, data: Data, output: Any) -> Any:
        """A network passes its input's metadata on to its output."""
        image = data.get(self.image_key)
        return image if isinstance(image, MetaTensor) else output


def _meta(value: Any) -> Mapping[str, Any]:
    return value.meta if isinstance(value, MetaTensor) else {}


def _source(value: Any) -> _Source | None:
    return _Source(*json.loads(text)) if (text := _meta(value).get(_SOURCE_KEY)) else None


def _file_of(value: Any) -> str:
    return str(_meta(value).get(ImageMetaKey.FILENAME_OR_OBJ) or "")


def as_channels(masks: Masks, fill: int, files: Sequence[str]) -> MetaTensor:
    """A channel per structure, on the source's grid for `SaveImaged`. A missing mask is all `fill`."""
    channels = np.empty((len(masks), *masks.shape), np.uint8)
    for channel, mask in zip(channels, masks.values(), strict=True):
        channel[...] = fill if mask is None else mask
    affine = np.eye(4) if masks.affine is None else masks.affine
    meta: dict[str, Any] = {
        MetaKeys.AFFINE: torch.tensor(affine),
        MetaKeys.ORIGINAL_AFFINE: affine,
        MetaKeys.SPACE: SpaceKeys.RAS,
        MetaKeys.SPATIAL_SHAPE: np.array(masks.shape),
    }
    return MetaTensor(channels, meta=meta | ({ImageMetaKey.FILENAME_OR_OBJ: files[0]} if files else {}))


class SentMasks(NamedTuple):
    """`Masks` as JSON holds them. They are compressed, since a run keeps every case's until it writes the reports."""

    shape: Sequence[int]
    affine: Sequence[Sequence[float]] | None
    packed: Mapping[str, tuple[str, bool] | None]

    @classmethod
    def of(cls, masks: Masks) -> "SentMasks":
        packed = {
            name: one and (b64encode(zlib.compress(one.bits.data, 1)).decode(), one.is_transposed)
            for name, one in masks.packed.items()
        }
        return cls(masks.shape, None if masks.affine is None else masks.affine.tolist(), packed)

    def opened(self) -> Masks:
        packed = {
            name: one and PackedMask(np.frombuffer(zlib.decompress(b64decode(one[0])), np.uint8), one[1])
            for name, one in self.packed.items()
        }
        return Masks(packed, tuple(self.shape), None if self.affine is None else np.array(self.affine))
