"""The device's share of the way from a case's files to its scores. It is waited for once a batch, not once a case."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from monai_conformal.errors import InputError
from monai_conformal.pipeline.loading import Loaded
from monai_conformal.pipeline.model import Model, Scores, UnfitError
from monai_conformal.transforms.batches import are_blank, finished_batch


def score_batch(model: Model, cases: Sequence[Loaded]) -> list[Scores | InputError]:
    """A batch that is too large for the device is halved."""
    try:
        return _score_batch(model, cases)
    except torch.OutOfMemoryError:
        if len(cases) == 1:
            raise InputError(
                f"{cases[0].file}: {model.device} is out of memory. Free it, or use --device cpu."
            ) from None
    half = len(cases) // 2
    return score_batch(model, cases[:half]) + score_batch(model, cases[half:])


def _score_batch(model: Model, cases: Sequence[Loaded]) -> list[Scores | InputError]:
    images, blanks = _on_device(cases, model.device)
    results: dict[int, Scores | InputError] = {}
    for places in _alike({place: image.shape for place, image in images.items()}):
        scores = _scores(model, torch.stack([images[place] for place in places]), [cases[n].file for n in places])
        results.update(zip(places, scores, strict=True))
    for places, blank in blanks:  # only now, since asking waits for the device
        for place, is_blank in zip(places, blank.tolist(), strict=True):
            if is_blank:
                del results[place]
    return [results.get(place) or case.error or model.scores(None) for place, case in enumerate(cases)]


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


def _scores(model: Model, batch: Tensor, files: Sequence[str]) -> list[Scores | InputError]:
    """A batch on which the network fails is halved, down to the case at fault."""
    try:
        return list(model.batch_scores(batch))
    except UnfitError as error:
        if len(batch) == 1:
            return [InputError(f"{files[0]}: {error}")]
    half = len(batch) // 2
    return _scores(model, batch[:half], files[:half]) + _scores(model, batch[half:], files[half:])
