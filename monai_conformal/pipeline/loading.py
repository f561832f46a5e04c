"""The CPU's share of the way from a case's files to the network, which worker processes can do."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from monai.utils import convert_to_tensor

from monai_conformal.dicom.pixels import checked_shape, finished, is_blank, load_shrunk
from monai_conformal.errors import InputError
from monai_conformal.files import content_digest
from monai_conformal.pipeline.failures import PICTURE_CURE, as_input_error, innermost
from monai_conformal.pipeline.preparing import Preparation
from monai_conformal.transforms.cases import BLANK_KEY
from monai_conformal.transforms.io import DicomReader, LoadDicomd
from monai_conformal.transforms.readers import is_dicom, steps_of


class Loaded(NamedTuple):
    """Without pixels, a case is blank or has an error. With a `shape`, they are block sums to be finished."""

    file: str
    pixels: torch.Tensor | None = None
    shape: tuple[int, int, int] | None = None
    error: InputError | None = None
    content: str = ""  # a digest of the files


class Loader:
    """With `leaves_sums`, a preprocessing that is just our own loader stops at integers for a grey image."""

    def __init__(self, preparation: Preparation, leaves_sums: bool) -> None:
        self.preparation = preparation
        steps = list(steps_of(preparation.preprocessing))
        is_plain = len(steps) == 1 and type(steps[0]) is LoadDicomd and len(steps[0].keys) == 1
        takes_images = preparation.settings.input.kind == "image"
        self._reader: DicomReader | None = steps[0].loader.reader if leaves_sums and is_plain and takes_images else None

    def __call__(self, files: Sequence[Path]) -> Loaded:
        file = str(files[0])
        try:
            content = content_digest(files)
            if self._reader and (shape := checked_shape(self._reader.size, self._reader.channels)):
                return _shrunk(file, shape, self._reader.channels)._replace(content=content)
            return Loaded(file, prepare(self.preparation, files), content=content)
        except InputError as error:
            return Loaded(file, error=InputError(str(error)))  # its traceback would hold on to the pixels


def prepare(preparation: Preparation, files: Sequence[str | Path]) -> torch.Tensor | None:
    try:
        data = preparation({preparation.key: files})
        image: torch.Tensor = convert_to_tensor(data[preparation.key], track_meta=False)
    except Exception as error:
        may_need_loader = preparation.loader == "own" and is_dicom(files[0])
        cure = PICTURE_CURE if may_need_loader else "Check that it suits this model"
        if isinstance(innermost(error), KeyError):
            cure = "The preprocessing needs that key too. Name its file under model.other_files in the policy"
        raise as_input_error(error, f"{files[0]} could not be preprocessed", cure) from error
    return None if data[BLANK_KEY] else image


def _shrunk(file: str, shape: tuple[int, int], channels: int | None) -> Loaded:
    values, channels = load_shrunk(file, shape, channels)
    if values.dtype.kind == "f":
        pixels = finished(values, channels, shape)
        return Loaded(file, None if is_blank(pixels) else torch.from_numpy(pixels))
    fits = np.iinfo(np.int16).min <= values.min() and values.max() <= np.iinfo(np.int16).max
    return Loaded(file, torch.from_numpy(values.astype(np.int16) if fits else values), (channels, *shape))


def packed(cases: list[Loaded]) -> list[Loaded]:
    """The same, in one block of memory per type. Each block that a worker hands over costs a round trip to it."""
    cases = list(cases)
    pixels = {place: case.pixels for place, case in enumerate(cases) if case.pixels is not None}
    for kind in {tensor.dtype for tensor in pixels.values()}:
        alike = {place: tensor for place, tensor in pixels.items() if tensor.dtype == kind}
        block = torch.cat([tensor.flatten() for tensor in alike.values()])
        block.share_memory_()  # left to the worker's queue, a failure would drop the task, and the run would hang
        for place, part in zip(alike, block.split([tensor.numel() for tensor in alike.values()]), strict=True):
            cases[place] = cases[place]._replace(pixels=part.view(alike[place].shape))
    return cases
