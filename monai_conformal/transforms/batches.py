"""The second half of the pixel loader and its test for blank images, for a batch on any device.

Nothing here waits for the device. The tests hold both to their NumPy twins in dicom/pixels.py.
"""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from monai_conformal.dicom.pixels import CLIPPED_SHARE, GRID, LEAST_STRUCTURE, MOST_OF_ONE_SHADE, SHADE, in_whole_blocks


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
