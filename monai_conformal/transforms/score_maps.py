"""From a network's output for one case to its scores and masks on the source's grid."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import CommonKeys, ImageMetaKey, convert_to_tensor
from pydantic import TypeAdapter

from monai_conformal.errors import InputError
from monai_conformal.tasks.masks import Mask
from monai_conformal.tasks.voxels import LOWEST, LogitMaps, ScoreMaps, Scores
from monai_conformal.transforms.data import Data
from monai_conformal.transforms.own_masks import Postprocessing
from monai_conformal.transforms.placement import Placement
from monai_conformal.transforms.tracking import Tracker

_PLACEMENT_KEY = "conformal_placement"  # in the image's metadata, as JSON, which survives collation
_PLACEMENT = TypeAdapter(Placement)


class SourceMaps(ScoreMaps):
    """It holds the logits on the network's grid, and takes one structure at a time to the source's."""

    def __init__(self, logits: LogitMaps, placement: Placement, own: Sequence[Mask] | None) -> None:
        self._logits, self._placement, self._own = logits, placement, own
        self.shape, self.count, self.spacing = placement.shape, logits.count, placement.spacing
        self.affine = None if placement.affine is None else np.array(placement.affine)

    def structure(self, place: int) -> tuple[Scores, Mask]:
        scores, top = self._logits.structure(place)
        own = self._placement.on_source(top.view(np.uint8), 0) != 0 if self._own is None else self._own[place]
        return self._placement.on_source(scores, LOWEST), own


def tracked(preprocessing: Any, data: Data, key: Hashable = CommonKeys.IMAGE) -> Any:
    """Run a preprocessing on a case's files, and leave in the image's metadata where its voxels came from."""
    tracker = Tracker(key)
    result = tracker(preprocessing, data)
    if isinstance(result, dict) and tracker.placement:
        image = result[key] = convert_to_tensor(result[key], track_meta=True)
        image.meta[_PLACEMENT_KEY] = _PLACEMENT.dump_json(tracker.placement).decode()
    return result


def score_maps(
    output: torch.Tensor,
    data: Data,
    preprocessing: Any,
    count: int,
    *,
    key: Hashable = CommonKeys.IMAGE,
    files: Sequence[str | Path] = (),
    postprocessing: Postprocessing | None = None,
    logits: torch.Tensor | None = None,
    is_softmax: bool | None = None,
    values: Sequence[Sequence[int]] = (),
) -> ScoreMaps:
    """One case's scores and own masks on its source's grid.

    Args:
        output: the network's, as (channels, *spatial), before any postprocessing.
        data: the case as the preprocessing left it, with the network's input under `key`.
        preprocessing: unless the input came through `tracked`, it is run again to see where voxels go.
        count: of structures. They are the last channels.
        files: the case's, for that run. By default the one that the input's metadata names.
        postprocessing: makes the own masks. Without it they are the argmax or the logits above 0, by the nearest voxel.
        logits: if the output is not.
        is_softmax: by default, whether there is one more channel than structures.
        values: each structure's, in a label map that the postprocessing has relabelled. By default its place.

    Raises:
        InputError: the output does not fit the input or the structures, or a step moves voxels and can't be undone.
    """
    image = data[key]
    is_softmax = len(output) > count if is_softmax is None else is_softmax
    if len(output) not in (count + is_softmax, count + 1) or output.shape[1:] != image.shape[1:]:
        raise InputError(
            f"The network gives outputs of shape {list(output.shape)} for {count} structures and an input of shape "
            f"{list(image.shape)}. It must score each voxel. List its structures under classes in the policy: one per "
            "channel, after the background of a softmax."
        )
    try:
        placement = _placement(image, preprocessing, key, files)
        plain = convert_to_tensor(output, track_meta=False).detach()
        scores = plain if logits is None else convert_to_tensor(logits, track_meta=False)
        scores = scores.float().cpu().reshape(len(output), *placement.stages[-1].shape)
        maps, own = LogitMaps(scores.numpy(), count, is_softmax), None
        if postprocessing and scores.max() < torch.inf:  # otherwise the case is left unscored
            values = values or [(place,) for place in range(1, count + 1)]
            own = postprocessing(plain.float(), data, image, placement, values, is_softmax, are_logits=logits is None)
    except RuntimeError as error:  # MONAI wraps errors in its own
        cause: BaseException | None = error
        while cause and not isinstance(cause, InputError):
            cause = cause.__cause__
        if cause:
            raise cause from None
        raise
    return SourceMaps(maps, placement, own)


def _placement(image: Any, preprocessing: Any, key: Hashable, files: Sequence[str | Path]) -> Placement:
    meta = image.meta if isinstance(image, MetaTensor) else {}
    if _PLACEMENT_KEY not in meta:
        if not (files := files or [file for file in [meta.get(ImageMetaKey.FILENAME_OR_OBJ)] if file]):
            raise InputError(
                f"{key!r} has no file name in its metadata, so no mask can be placed on the source image. Keep the "
                "loader's metadata through the preprocessing."
            )
        again = tracked(preprocessing, {key: str(files[0]) if len(files) == 1 else list(map(str, files))}, key)[key]
        one, other = (convert_to_tensor(each, track_meta=False).cpu().float() for each in (image, again))
        if one.shape != other.shape or not torch.allclose(one, other, atol=1e-4, equal_nan=True):
            raise InputError(
                f"{files[0]}: this preprocessing did not make the network's input. Give the preprocessing that made it."
            )
        meta = again.meta
    placement = _PLACEMENT.validate_json(meta[_PLACEMENT_KEY])
    if placement.stages[-1].start != 1:
        raise InputError("The preprocessing must leave the channels first. Add an EnsureChannelFirstd.")
    return placement
