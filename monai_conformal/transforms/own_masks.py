"""A model's own masks: what its postprocessing would save, on the source's grid."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import (
    Activationsd,
    AsDiscreted,
    Compose,
    Invertd,
    Lambdad,
    MapLabelValued,
    Resize,
    SaveImaged,
    SpatialResample,
)
from monai.transforms.intensity import array as intensities
from monai.utils import CommonKeys, MetaKeys, TraceKeys, convert_to_tensor
from numpy.typing import NDArray

from monai_conformal.errors import InputError, listed
from monai_conformal.tasks.masks import Mask
from monai_conformal.transforms.data import Data
from monai_conformal.transforms.placement import Placement
from monai_conformal.transforms.tracking import Tracker, inverted, is_known, name_of

_PICTURES = ("png", "jpg", "jpeg", "bmp", "tif", "tiff")
_REMEDY = "Make it end in a label map, or in one channel per structure"


class OwnMasks(Sequence[Mask]):
    """Each is made when it is asked for, from a channel of its own or from its values in the one channel."""

    def __init__(self, channels: NDArray[Any], placement: Placement, values: Sequence[Sequence[int]]) -> None:
        self._values, self._placement = values, placement
        self._channels = channels
        self._labels = placement.on_source(channels[0], 0) if len(channels) == 1 else None

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, place: Any) -> Any:
        values = self._values[place]
        if self._labels is None:
            return self._placement.on_source(self._channels[place - len(self)], 0) != 0
        return self._labels == values[0] if len(values) == 1 else np.isin(self._labels, values)


class Postprocessing:
    """A bundle's postprocessing up to the saver of its mask. Nothing is saved.

    Args:
        transform: MONAI's dictionary transforms, or None.
        key: where they expect the network's output.
    """

    def __init__(self, transform: Any = None, key: Hashable = CommonKeys.PRED) -> None:
        self.key = key
        steps = list(_steps(transform))
        savers = [at for at, step in enumerate(steps) if isinstance(step, SaveImaged) and key in step.keys]
        self.saver = steps[savers[-1]].saver if savers else None
        kept = (step for step in steps[: savers[-1] if savers else None] if not _is_left_out(step))
        self.steps = [_without_intensities(step) if isinstance(step, Invertd) else step for step in kept]
        own = [step for step in self.steps if key in getattr(step, "keys", [key])]
        self.may_relabel = any(isinstance(step, MapLabelValued) or not is_known(step) for step in own)
        self._activates = any(isinstance(step, Activationsd | AsDiscreted) or not is_known(step) for step in own)
        first = next((step for step in own if not isinstance(step, Invertd)), None)
        self._may_overwrite = first is not None and not isinstance(first, Activationsd | AsDiscreted)
        self._first_chooses = False

    def chosen(self, outputs: Any) -> torch.Tensor:
        """Of several outputs, as with deep supervision: the one that the first step picks, or else the first."""
        if isinstance(outputs, torch.Tensor):
            return outputs
        parts = list(outputs.values() if isinstance(outputs, Mapping) else outputs)
        picked = parts[0]
        if self.steps and not is_known(self.steps[0]):
            try:
                picked = self.steps[0]({self.key: outputs})[self.key]
            except (TypeError, AttributeError, KeyError, IndexError, RuntimeError):
                picked = None
            tensors = [one for one in (picked, *parts) if isinstance(one, torch.Tensor)]
            places = [(one.data_ptr(), one.shape) for one in tensors]
            if not isinstance(picked, torch.Tensor) or places[0] not in places[1:]:
                raise InputError(
                    f"The network returns several outputs, and the postprocessing's step {name_of(self.steps[0])} "
                    "does not just pick one of them. Make the first step pick the output that holds the scores."
                )
            self._first_chooses = True
        if not isinstance(picked, torch.Tensor):
            raise InputError(
                f"The network returns a {type(picked).__name__} in place of its scores. Make it return tensors."
            )
        return picked

    def __call__(
        self,
        output: torch.Tensor,
        data: Data,
        image: Any,
        placement: Placement,
        values: Sequence[Sequence[int]],
        is_softmax: bool,
        are_logits: bool,
    ) -> OwnMasks:
        """For one case's output. `values` are each structure's in a label map that a step has relabelled."""
        tracked = MetaTensor(output.clone() if self._may_overwrite else output)
        if isinstance(image, MetaTensor):  # as a network passes them on
            # Once ids are reset, a spatial step would take the record of an intensity step that is not undone.
            moves = [one for one in image.applied_operations if not hasattr(intensities, one[TraceKeys.CLASS_NAME])]
            moved = MetaTensor(image.as_tensor(), meta=image.meta, applied_operations=moves)
            data = {name: moved if value is image else value for name, value in data.items()}
            tracked.meta, tracked.applied_operations = deepcopy(image.meta), deepcopy(moves)
        tracker = Tracker(self.key, placement)
        saved = tracker(Compose(self.steps[self._first_chooses :]), {**data, self.key: tracked})[self.key]
        saved, placement = self._as_written(saved, tracker.placement or placement)
        last, count = placement.stages[-1], len(values)
        channels = convert_to_tensor(saved, track_meta=False).detach().cpu()
        channels = channels.movedim(-1, 0) if not last.start and channels.ndim > len(last.shape) else channels
        channels = channels.reshape(-1, *last.shape)
        if len(channels) not in (1, count, count + 1):
            raise InputError(f"The postprocessing gives {len(channels)} channels for {count} structures. {_REMEDY}.")
        cut = 0.0 if are_logits and not self._activates else None
        if len(channels) > 1 and is_softmax and len(channels) > count and not _is_binary(channels):
            return OwnMasks(channels.argmax(0, keepdim=True).short().numpy(), placement, _places(count))
        if len(channels) > 1 or count == 1:
            return OwnMasks(self._present(channels, cut), placement, [(1,)] * count)
        return self._labelled(channels, placement, values if self.may_relabel else _places(count))

    def _present(self, channels: torch.Tensor, cut: float | None) -> NDArray[np.uint8]:
        plain = channels.numpy()
        if cut is not None or plain.min() < 0:
            return (plain > 0).view(np.uint8)
        return (plain >= (1 if self._truncates else 0.5)).view(np.uint8)

    def _labelled(self, channels: torch.Tensor, placement: Placement, values: Sequence[Sequence[int]]) -> OwnMasks:
        """A label map that was interpolated is no longer whole."""
        plain = channels.numpy()
        known = {0, *(value for own in values for value in own)}
        kind = np.min_scalar_type(max(known))
        if not (plain.min() >= 0 and plain.max() <= max(known)):
            unknown = [f"values from {plain.min():g} to {plain.max():g}"]
        else:
            labels = (plain if self._truncates or plain.dtype.kind != "f" else plain.round()).astype(kind)
            gaps = [] if len(known) > max(known) else np.unique(labels[labels != 0]).tolist()
            if not (unknown := [str(value) for value in gaps if value not in known]):
                return OwnMasks(labels, placement, values)
        raise InputError(
            f"The postprocessing's label map holds {listed(unknown)}, which no structure has among its values. In the "
            "policy, list each structure's label values under `values`."
        )

    @property
    def _truncates(self) -> bool:
        """Whether the saver casts to whole numbers without scaling them."""
        if (
            not self.saver
            or self.saver.init_kwargs["scale"]
            or (kind := self.saver.init_kwargs["output_dtype"]) is None
        ):
            return False
        return not kind.is_floating_point if isinstance(kind, torch.dtype) else np.dtype(kind).kind in "iu"

    def _as_written(self, saved: Any, placement: Placement) -> tuple[Any, Placement]:
        """Older bundles leave the way back to a saver that resamples."""
        first, last, options = placement.stages[0], placement.stages[-1], self.saver.meta_kwargs if self.saver else {}
        if not options.get("resample") or last is first or not isinstance(saved, MetaTensor):
            return saved, placement
        if self.saver and self.saver.output_ext.lstrip(".") in _PICTURES:
            if len(placement.stages) > 2 or not np.allclose(np.diag(last.matrix)[:-1] * first.shape, last.shape):
                return saved, placement  # a plain resize would misplace it
            saved = Resize(first.shape, mode=options["mode"])(saved)
        else:
            resample = SpatialResample(options["mode"], options["padding_mode"], dtype=np.float64)
            saved = resample(saved, saved.meta[MetaKeys.ORIGINAL_AFFINE], first.shape)
        return saved, inverted(placement, saved) or placement


def _places(count: int) -> list[tuple[int]]:
    return [(place,) for place in range(1, count + 1)]


def _is_binary(channels: torch.Tensor) -> bool:
    return all(bool(((channel == 0) | (channel == 1)).all()) for channel in channels)


def _steps(transform: Any) -> Iterator[Any]:
    if type(transform) is Compose:
        for step in transform.transforms:
            yield from _steps(step)
    elif transform is not None:
        yield transform


def _without_intensities(invert: Invertd) -> Invertd:
    """MONAI 1.6.2 also undoes a NormalizeIntensityd, which turns labels and probabilities into Hounsfield units."""
    steps = [step for step in _steps(invert.transform) if ".intensity." not in type(step).__module__]
    invert = copy(invert)
    invert.transform = Compose(
        [Lambdad("none", func=str, allow_missing_keys=True), *steps]
    )  # with nothing to undo, it warns
    return invert


def _is_left_out(step: Any) -> bool:
    return is_saver(name_of(step)) or type(step).__module__.startswith("monai_conformal.")


def is_saver(name: str) -> bool:
    """By the name of a transform's class, since bundles bring their own."""
    return name.rpartition(".")[2].startswith(("Save", "Write")) or name.rstrip("d").endswith(("Saver", "Writer"))
