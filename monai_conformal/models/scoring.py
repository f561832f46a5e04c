"""From cases to scores, for every command and the node. The device is waited for once a batch, not once a case."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from monai_conformal.dicom.pixels import CLIPPED_SHARE, GRID, LEAST_STRUCTURE, MOST_OF_ONE_SHADE, SHADE, in_whole_blocks
from monai_conformal.errors import InputError
from monai_conformal.models.preprocessing import Loaded, Loader, Preparation
from monai_conformal.tasks.voxels import ScoreMaps
from monai_conformal.transforms.data import Data

Files = Sequence[str | Path]  # of one case

NO_OUTLIER_TEST = (
    "The outlier test needs a network's last linear layer, which a segmentation lacks. Remove outlier_rate from the "
    "policy, and models/outliers.safetensors from the bundle."
)


class UnfitError(InputError):
    """The network failed on one case, such as a colour image among grey ones. Others may still be scored."""


class BatchOutput(NamedTuple):
    """What a model gives for a batch. `raw` is the network's own output, and the logits are on the CPU."""

    raw: Tensor
    logits: Tensor
    outlier_scores: Tensor | None = None
    features: Tensor | None = None  # (passes through the network, cases, features)


class CaseOutput(NamedTuple):
    """One case's part of a `BatchOutput`. A blank case has logits of NaN, and nothing else.

    A segmentation has `maps`, and its logits are empty. Its case no longer holds pixels.
    """

    case: Loaded
    logits: Tensor
    outlier_score: float | None = None
    features: Tensor | None = None
    is_blank: bool = False
    maps: ScoreMaps | None = None


class Runnable(Protocol):
    """What scoring needs of a model."""

    classes: tuple[str, ...]
    device: torch.device
    preparation: Preparation

    def run(self, batch: Tensor, *, features: bool = False) -> BatchOutput: ...

    def segment(self, data: Data) -> ScoreMaps: ...


def score_cases(
    model: Runnable,
    cases: Iterable[Files],
    batch_size: int = 1,
    load: Callable[[Loader, Iterable[Files]], Iterator[Loaded]] = map,
    features: bool = False,
) -> Iterator[CaseOutput | InputError]:
    """Score each case, in order. An error that concerns only one case is yielded in its place.

    Args:
        model: the model to run.
        cases: the files of each case.
        batch_size: cases per pass of the network. The last digits of a case's logits depend on it.
        load: applies the loader to each case, for example in worker processes.
        features: give the features that an outlier test is fitted on, in place of outlier scores.
    """
    if model.preparation.has_masks:  # one at a time, and none is held here while the next is read
        if features:
            raise InputError(NO_OUTLIER_TEST)
        yield from map(partial(_segment, model), load(Loader(model.preparation), cases))
        return
    loaded = load(Loader(model.preparation, leaves_sums=batch_size > 1), cases)
    while batch := list(islice(loaded, batch_size)):
        yield from _within_memory(model, batch, features)


def _segment(model: Runnable, case: Loaded) -> CaseOutput | InputError:
    if case.data is None:
        return case.error or CaseOutput(case, torch.empty(0), is_blank=True)
    try:
        return CaseOutput(case._replace(pixels=None, data=None), torch.empty(0), maps=model.segment(case.data))
    except UnfitError as error:
        return InputError(f"{case.file}: {error}")


def _within_memory(model: Runnable, cases: Sequence[Loaded], features: bool) -> list[CaseOutput | InputError]:
    """A batch that is too large for the device is halved."""
    try:
        return _score_batch(model, cases, features)
    except torch.OutOfMemoryError:
        if len(cases) == 1:
            raise
    half = len(cases) // 2
    return _within_memory(model, cases[:half], features) + _within_memory(model, cases[half:], features)


def _score_batch(model: Runnable, cases: Sequence[Loaded], features: bool) -> list[CaseOutput | InputError]:
    images, blanks = _on_device(cases, model.device)
    results: dict[int, CaseOutput | InputError] = {}
    for places in _alike({place: image.shape for place, image in images.items()}):
        batch = torch.stack([images[n] for n in places]) if len(places) > 1 else images[places[0]][None]
        results.update(zip(places, _run(model, batch, [cases[n] for n in places], features), strict=True))
    for places, blank in blanks:  # only now, since asking waits for the device
        for place, is_blank in zip(places, blank.tolist(), strict=True):
            if is_blank:
                del results[place]
    nans = torch.full((len(model.classes),), torch.nan)
    return [results.get(n) or case.error or CaseOutput(case, nans, is_blank=True) for n, case in enumerate(cases)]


def _run(model: Runnable, batch: Tensor, cases: Sequence[Loaded], features: bool) -> list[CaseOutput | InputError]:
    """A batch on which the network fails is halved, down to the case at fault."""
    try:
        output = model.run(batch, features=features)
    except UnfitError as error:
        if len(batch) == 1:
            return [InputError(f"{cases[0].file}: {error}")]
    else:
        nones = [None] * len(cases)
        outlier_scores = nones if output.outlier_scores is None else output.outlier_scores.tolist()
        own_features = nones if output.features is None else output.features.unbind(1)
        return list(map(CaseOutput, cases, output.logits, outlier_scores, own_features))
    half = len(batch) // 2
    return _run(model, batch[:half], cases[:half], features) + _run(model, batch[half:], cases[half:], features)


def _on_device(
    cases: Sequence[Loaded], device: torch.device
) -> tuple[dict[int, Tensor], list[tuple[list[int], Tensor]]]:
    """The network's inputs by place, and which of those finished here are blank."""
    images = {n: case.pixels.to(device, non_blocking=True) for n, case in enumerate(cases) if case.pixels is not None}
    shapes = {place: tuple(shape) for place in images if (shape := cases[place].shape)}
    blanks = []
    for places in _alike({place: (shape, images[place].shape) for place, shape in shapes.items()}):
        channels, rows, columns = shapes[places[0]]
        batch = finished_batch(torch.stack([images[place] for place in places]), (rows, columns))
        blanks.append((places, are_blank(batch)))
        images.update(zip(places, batch.expand(-1, channels, -1, -1), strict=True))
    return images, blanks


def _alike(kinds: Mapping[int, Hashable]) -> Iterable[list[int]]:
    places = defaultdict(list)
    for place, kind in kinds.items():
        places[kind].append(place)
    return places.values()


def finished_batch(sums: Tensor, shape: tuple[int, int]) -> Tensor:
    """From integer block sums (images, rows, columns) to (images, 1, *shape) in [0, 1]."""
    flat = sums.flatten(1)
    count = int(flat.shape[1] * CLIPPED_SHARE) + 1
    low = flat.topk(count, largest=False, sorted=False).values.amax(dim=1).double()[:, None, None]
    high = flat.topk(count, sorted=False).values.amin(dim=1).double()[:, None, None]
    planes = ((sums.double().clamp(low, high) - low) / (high - low).clamp(min=1)).float()[:, None]
    # As Pillow does it: along the rows first, each pass summed in double precision and rounded to single.
    for size in ((sums.shape[1], shape[1]), shape):
        planes = interpolate(planes.double(), size, mode="bilinear", antialias=True).float()
    return planes.clamp(0, 1)


def are_blank(images: Tensor) -> Tensor:
    """Per image of what `finished_batch` gave."""
    flat = images.flatten(1)
    middle = (flat.shape[1] - 1) // 2
    median = flat.sort().values[:, middle : flat.shape[1] - middle].mean(dim=1, keepdim=True)
    of_one_shade = ((flat - median).abs() < SHADE).double().mean(dim=1) > MOST_OF_ONE_SHADE
    inner, height, width = in_whole_blocks(images.double(), (GRID // 2, GRID // 2))
    coarse = inner.unflatten(3, (-1, width)).unflatten(2, (-1, height)).mean(dim=(3, 5)).flatten(1)
    return of_one_shade | (torch.var(coarse, 1, correction=0) < LEAST_STRUCTURE * torch.var(flat, 1, correction=0))
