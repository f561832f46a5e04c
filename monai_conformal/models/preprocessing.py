"""From a case's files to the network's input, through the bundle's own preprocessing."""

import hashlib
import re
import threading
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
import torch
from monai.data import MetaTensor, PILReader
from monai.transforms import LoadImaged, MapTransform, RepeatChanneld
from monai.utils import CommonKeys, ImageMetaKey, convert_to_tensor, ensure_tuple

from monai_conformal.dicom.codecs import is_picture
from monai_conformal.dicom.pixels import checked_shape, finished, is_blank, load_shrunk
from monai_conformal.dicom.volumes import is_blank_case, is_nifti
from monai_conformal.errors import InputError
from monai_conformal.fingerprints import without_code
from monai_conformal.inferers.precision import full_float32
from monai_conformal.models.bundle import ConformalSettings, Metadata
from monai_conformal.models.randomness import RandomModelError, check_repeatable, check_transforms, may_vary
from monai_conformal.models.readers import AsNifti, AsPicture, is_dicom, named_reader, read_dicom_with, steps_of
from monai_conformal.transforms.data import BLANK_KEY, Data
from monai_conformal.transforms.io import DicomReader, LoadDicomd, LoadDicomVolumed
from monai_conformal.transforms.score_maps import tracked
from monai_conformal.transforms.tracking import MovedError

_UNDECLARED = (
    "This bundle reads DICOM with MONAI's default reader, which gives stored values and leaves MONOCHROME1 inverted. "
    "If the bundle was written for PNG or JPEG, set model.loader to grey or rgb in the policy. If it was written for "
    "DICOM, set model.loader to own."
)
PICTURES_ONLY = (
    "The scores are from PNG or JPEG files, and this bundle would read DICOM differently: as stored values, with "
    "MONOCHROME1 inverted. To use it on DICOM, set model.loader to grey or rgb in the policy, then score and "
    "calibrate again."
)

PICTURE_REMEDY = "If the bundle was written for PNG or JPEG, set model.loader in the policy to grey or rgb"


def for_pictures(identity: str) -> str:
    fingerprint = without_code(identity)
    other = hashlib.sha256(f"{fingerprint} on pictures".encode()).hexdigest()[: len(fingerprint)]
    return other + identity.removeprefix(fingerprint)


class Preparation:
    """The preprocessing as the settings change it. It always adds `is_blank`.

    `loader` is the setting in force, or None for a bundle without MONAI's `LoadImaged` or one that reads volumes.
    `evens_polarity` is whether one of our loaders reads DICOM, so that MONOCHROME1 arrives as MONOCHROME2 would.
    `may_vary` holds until a case has shown that the bundle's own steps are not random.
    With `has_masks`, it follows the image's voxels, so that scores can be taken back to the source's grid.
    """

    def __init__(
        self, preprocessing: Any, settings: ConformalSettings, metadata: Metadata, has_masks: bool = False
    ) -> None:
        self.preprocessing, self.settings, self.has_masks = preprocessing, settings, has_masks
        steps = list(steps_of(preprocessing))
        keyed = [step for step in steps if isinstance(step, MapTransform)]
        keys = [key for step in keyed for key in step.keys]
        self.key = keys[0] if keys and CommonKeys.IMAGE not in keys else CommonKeys.IMAGE
        uses_label = CommonKeys.LABEL in (settings.other_files or {})
        check_transforms(preprocessing, self.key, () if uses_label else [CommonKeys.LABEL])
        self.may_vary = may_vary(preprocessing)
        if not uses_label:  # bundles load it for their metrics
            for step in keyed:
                step.allow_missing_keys |= CommonKeys.LABEL in step.keys
        self.loader: str | None = None
        self.is_undeclared = self._has_warned = False
        loading = next((step for step in keyed if isinstance(step, LoadImaged) and self.key in step.keys), None)
        if loading and settings.input.kind != "volume":
            self._swap_loader(loading, steps, metadata)
        elif settings.loader not in (None, "own"):
            raise InputError("model.loader is for a bundle that reads 2D images with LoadImaged. Remove it.")
        elif loading:
            read_dicom_with(AsNifti(rounds_affine=has_masks), loading)
        if loading:
            self.evens_polarity = self.loader != "own" or isinstance(named_reader(loading), DicomReader)
        else:
            ours = (step for step in keyed if isinstance(step, LoadDicomd | LoadDicomVolumed))
            self.evens_polarity = any(self.key in step.keys for step in ours)
        self.lock = threading.Lock()

    def _swap_loader(self, loading: LoadImaged, steps: list[Any], metadata: Metadata) -> None:
        reader = named_reader(loading)
        says_so = isinstance(reader, PILReader) or re.search("png|jpe?g|rgb", str(metadata.data_type), re.I)
        is_for_pictures = says_so and isinstance(reader, PILReader | None)
        repeats = any(isinstance(step, RepeatChanneld) for step in steps)
        is_stack = self.settings.input.kind == "views" and self.settings.combine_views != "mean"
        is_colour = metadata.described("inputs", "num_channels") in (3, 4) and not (repeats or is_stack)
        self.loader = self.settings.loader or ("own" if not is_for_pictures else "rgb" if is_colour else "grey")
        self.is_undeclared = not (self.settings.loader or is_for_pictures or reader)
        if self.loader == "own":
            return
        if not isinstance(reader, PILReader | None):
            raise InputError(
                f"model.loader replaces PILReader, but this bundle names {type(reader).__name__}. Remove "
                "model.loader, or set it to own."
            )
        read_dicom_with(AsPicture(loading, 3 if self.loader == "rgb" else 1), loading)

    def fingerprint_on(self, files: Iterable[Path | str], fingerprint: str) -> str:
        """Until the loader is set, pictures and DICOM reach the network differently, so they are two models."""
        if not (self.is_undeclared and any(map(is_picture, files))):
            return fingerprint
        warnings.warn(PICTURES_ONLY, stacklevel=1)
        return for_pictures(fingerprint)

    def __getstate__(self) -> dict[str, Any]:
        """For a data loader's workers."""
        return vars(self) | {"lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.Lock())

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        files = list(map(str, ensure_tuple(data[self.key])))
        if self.settings.combine_views != "mean":
            return self._prepare(data, files)
        views = [self._prepare(data, [file]) for file in files]
        stacked = torch.stack([view[self.key] for view in views])
        return views[0] | {self.key: stacked, BLANK_KEY: any(view[BLANK_KEY] for view in views)}

    def _prepare(self, data: Mapping[Hashable, Any], files: list[str]) -> dict[Hashable, Any]:
        if self.is_undeclared and not self._has_warned and is_dicom(files[0]):
            self._has_warned = True
            warnings.warn(_UNDECLARED, stacklevel=1)
        others: dict[Hashable, Any] = {
            key: _beside(files[0], pattern) for key, pattern in (self.settings.other_files or {}).items()
        }
        case = {**others, **data, self.key: files[0] if len(files) == 1 else files}
        with self.lock, full_float32():  # MONAI's transforms keep state between calls
            result = tracked(self.preprocessing, case, self.key) if self.has_masks else self.preprocessing(dict(case))
            if not isinstance(result, Mapping):
                raise InputError("The bundle's preprocessing cuts a case into several samples. Give one that does not.")
            # Only our own loader looks for blank images.
            is_blank = result[BLANK_KEY] if BLANK_KEY in result else self._is_blank(files, result)
            if self.may_vary and not is_blank:
                check_repeatable(lambda: self.preprocessing(dict(case))[self.key], "The preprocessing")
                self.may_vary = False
        return {**result, BLANK_KEY: is_blank}

    def _is_blank(self, files: list[str], result: Mapping[Hashable, Any]) -> bool:
        image, kind = result[self.key], self.settings.input.kind
        meta = image.meta if isinstance(image, MetaTensor) else {}
        if BLANK_KEY in meta and Path(meta.get(ImageMetaKey.FILENAME_OR_OBJ, "")) == Path(files[0]):
            return bool(meta[BLANK_KEY])  # not if a transform has given the image another file's metadata
        if is_nifti(files[0]) and kind == "volume" and self.has_masks and _has_channels(files):
            return any(not channel.min() < channel.max() for channel in image)
        if is_picture(files[0]) or is_dicom(files[0]) or (is_nifti(files[0]) and kind == "volume"):
            return is_blank_case(files, kind)
        image = torch.as_tensor(image)
        return not bool(image.min() < image.max())


def _has_channels(files: Sequence[str]) -> bool:
    """Whether NIfTI files hold several volumes, such as the sequences of an MR study."""
    image: Any = nibabel.loadsave.load(files[0])
    return len(files) > 1 or any(size > 1 for size in image.shape[3:])


def _beside(file: str, pattern: str) -> str:
    path = Path(file)
    return str(path.parent / pattern.replace("{name}", path.name).replace("{stem}", path.stem))


def innermost(error: BaseException) -> BaseException:
    """MONAI wraps errors in its own, layer on layer. Ours already tell the cause; of others the innermost does."""
    while not isinstance(error, InputError) and error.__cause__:
        error = error.__cause__
    return error


def as_input_error(error: BaseException, what: str, remedy: str) -> InputError:
    error = innermost(error)
    return error if isinstance(error, InputError) else InputError(f"{what}: {str(error).rstrip('.')}. {remedy}.")


class Loaded(NamedTuple):
    """Without pixels, a case is blank or has an error. With a `shape`, they are block sums to be finished."""

    file: str
    pixels: torch.Tensor | None = None
    shape: tuple[int, int, int] | None = None
    error: InputError | None = None
    content: str = ""  # a digest of the files, which only `infer` takes
    data: Data | None = None  # all that the preprocessing gave, for a segmentation's postprocessing


class Loader:
    """Reads one case for a model, and can be sent to a worker process.

    With `leaves_sums`, a preprocessing that is just our own loader stops at a grey image's integer block sums, and
    the device does the rest.
    """

    def __init__(self, preparation: Preparation, leaves_sums: bool = False) -> None:
        self.preparation = preparation
        steps = list(steps_of(preparation.preprocessing))
        is_plain = len(steps) == 1 and type(steps[0]) is LoadDicomd and len(steps[0].keys) == 1
        takes_images = preparation.settings.input.kind == "image"
        self._reader: DicomReader | None = steps[0].loader.reader if leaves_sums and is_plain and takes_images else None

    def __call__(self, files: Sequence[str | Path]) -> Loaded:
        file = str(files[0])
        try:
            if self._reader and (shape := checked_shape(self._reader.size, self._reader.channels)):
                return _shrunk(file, shape, self._reader.channels)
            if (data := prepared(self.preparation, files)) is None:
                return Loaded(file)
            pixels = convert_to_tensor(data[self.preparation.key], track_meta=False)
            return Loaded(file, pixels, data=data if self.preparation.has_masks else None)
        except RandomModelError:
            raise
        except InputError as error:
            if isinstance(error, MovedError) and self.preparation.may_vary:  # no case has passed that step yet
                raise
            return Loaded(file, error=error)


def prepared(preparation: Preparation, files: Sequence[str | Path]) -> Data | None:
    """What the preprocessing gives, with a tensor as the image. None if the case is blank."""
    try:
        data = preparation({preparation.key: files})
        if not isinstance(image := data[preparation.key], torch.Tensor):
            data[preparation.key] = convert_to_tensor(image, track_meta=False)
    except Exception as error:
        may_need_loader = preparation.loader == "own" and is_dicom(files[0])
        remedy = PICTURE_REMEDY if may_need_loader else "Check that it suits this model"
        if isinstance(innermost(error), KeyError):
            remedy = "The preprocessing needs that key too. Name its file under model.other_files in the policy"
        raise as_input_error(error, f"{files[0]} could not be preprocessed", remedy) from error
    return None if data[BLANK_KEY] else data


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
