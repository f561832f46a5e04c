"""Synthetic test cases, which show what a source takes and gives, and whether its bundle gives the same."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal

import nibabel
import numpy as np
import torch
from monai.data import PILReader
from monai.inferers import SimpleInferer
from monai.transforms import LoadImaged
from monai.utils import convert_to_tensor
from PIL import Image
from pydicom import uid

from monai_conformal.dicom.constructed import write_image
from monai_conformal.errors import InputError
from monai_conformal.models.model import Model
from monai_conformal.models.outputs import extreme_outputs
from monai_conformal.models.preprocessing import innermost
from monai_conformal.models.randomness import RandomModelError, check_repeatable, check_transforms
from monai_conformal.models.readers import named_reader, steps_of
from monai_conformal.models.scoring import score_cases
from monai_conformal.models.wrap.source import Source
from monai_conformal.models.wrap.watch import Stopped

Form = Literal["grey", "rgb", "dicom", "volume"]

# A preprocessing that does not resize leaves only the size that the network was trained on.
_IMAGES = [(96, 128), *((side, side) for side in (224, 256, 28, 32, 48, 64, 96, 128, 512))]
_VOLUMES = [(32, 48, 64), *((side,) * 3 for side in (28, 32, 64, 96))]
_DICOM = re.compile(r"\.dcm\b|dicom", re.I)
_PICTURES = re.compile(r"^(?!.*savefig).*(png|jpe?g)", re.I | re.M)
_TOLERANCE = 1e-4  # another layout in memory changes the last digits


@dataclass(frozen=True)
class Trial:
    """What the source made of the case in `file`, whose pixels are also in `dicom`. `output` has no batch axis."""

    form: Form
    file: Path
    dicom: list[Path]
    input_shape: tuple[int, ...]
    output: torch.Tensor
    ends_in: Literal["softmax", "sigmoid"] | None
    has_own_loader: bool
    picks_logits: bool
    notes: list[str]


def try_source(source: Source, folder: Path) -> Trial:
    """Find the kind of file on which the source runs."""
    try:
        check_transforms(source.preprocessing)
    except RandomModelError as error:
        raise _random(source, error) from None
    loading = next((one for one in steps_of(source.preprocessing) if isinstance(one, LoadImaged)), None)
    failures: list[BaseException] = []
    for form, shape in _candidates(source, loading):
        file, dicom = _case(folder / f"{form}{len(failures)}", form, shape)
        try:
            image = _input(source, file)
            output = _output(source, image)
        except InputError:
            raise
        except Stopped:
            raise InputError(f"{source.name} would train or save while it scores an image. Remove that code.") from None
        except Exception as error:  # the user's code
            failures.append(innermost(error))
            continue
        try:
            check_repeatable(lambda: _input(source, file), "The preprocessing")  # noqa: B023
            check_repeatable(lambda: _output(source, image), "The network", has_own_code=False)  # noqa: B023
        except RandomModelError as error:
            raise _random(source, error) from None
        if not output.isfinite().all():
            raise InputError(
                f"{source.name} gives scores that are not finite for a synthetic test image. Check its weights."
            )
        activation, notes = _final_activation(source, image, output), list(_cautions(source, folder, form, shape))
        picks_logits = isinstance(_whole_output(source, image), Mapping)
        return Trial(form, file, dicom, image.shape[1:], output[0], activation, not loading, picks_logits, notes)
    cause = str(failures[0]).strip().partition("\n")[0].rstrip(".")
    raise InputError(
        f"{source.name} failed on every synthetic PNG, DICOM and NIfTI test file: {type(failures[0]).__name__}: "
        f"{cause}. Its `preprocessing` must turn {{'image': path}} into the network's input, and need no other key."
    )


def _cautions(source: Source, folder: Path, form: Form, shape: tuple[int, ...]) -> Iterator[str]:
    if form in ("grey", "rgb") and _DICOM.search(source.text):
        yield (
            "The script also mentions DICOM. If the network was trained on DICOM files, set model.loader to own in "
            "the policy."
        )
    try:
        _output(source, _input(source, _case(folder / "odd", form, tuple(side + 13 for side in shape))[0]))
    except Exception:  # the user's code
        yield (
            "The network fails on an image of another size. If your images vary in size, resize them in "
            "`preprocessing`, or define `inferer`."
        )
    if "sliding_window_inference" in source.text and not source.inferer:
        yield (
            "The script uses sliding-window inference, but the bundle runs on whole images. To use a sliding window, "
            "define `inferer` in the script and wrap again."
        )


def _random(source: Source, error: RandomModelError) -> InputError:
    return InputError(
        f"{error.args[0]} of {source.name} is random, so one image would get different decisions from run to run. "
        "Define `preprocessing` and `network` as for validation."
    )


def _candidates(source: Source, loading: LoadImaged | None) -> Iterator[tuple[Form, tuple[int, ...]]]:
    reader = named_reader(loading) if loading else None
    speaks_of_dicom = _DICOM.search(source.text) and not _PICTURES.search(source.text)
    # Colour comes first, since a source that takes both would otherwise lose it.
    forms: list[Form] = ["rgb", "grey", "dicom"]
    if not isinstance(reader, PILReader) and (reader or speaks_of_dicom):
        forms = ["dicom"] if reader else ["dicom", "rgb", "grey"]
    kinds = {type(one) for one in source.network.modules()}
    images = [(form, shape) for shape, form in product(_IMAGES, forms)]
    if torch.nn.Conv3d in kinds:  # it would take a picture's colours for slices
        images = []
    first = next((one for one in source.network.modules() if isinstance(one, torch.nn.Conv2d)), None)
    if first and first.in_channels == 1:
        images.sort(key=lambda one: one[0] == "rgb")
    yield from images
    yield from (("volume", shape) for shape in _VOLUMES)


def _input(source: Source, file: Path) -> torch.Tensor:
    image: torch.Tensor = convert_to_tensor(source.reference(str(file)), track_meta=False)
    return image[None]


def _whole_output(source: Source, image: torch.Tensor) -> object:
    with torch.no_grad():
        return (source.inferer or SimpleInferer())(image.clone(), source.network)


def _output(source: Source, image: torch.Tensor) -> torch.Tensor:
    output = _whole_output(source, image)
    if isinstance(output, Mapping) and not source.inferer:
        output = output.get("logits", output)
    if not isinstance(output, torch.Tensor):
        raise InputError(f"The network of {source.name} returns a {type(output).__name__}. Make it return one tensor.")
    if output.ndim > 1 and len(output) != 1:
        raise ValueError(f"the network gives {len(output)} rows for one image")
    return output.reshape(1, -1) if output.ndim < 4 or output[0, 0].numel() == 1 else output


def _final_activation(
    source: Source, image: torch.Tensor, output: torch.Tensor
) -> Literal["softmax", "sigmoid"] | None:
    def are_chances(values: torch.Tensor) -> bool:
        return not ((values < 0) | (values > 1)).any()

    if not are_chances(output) or not all(map(are_chances, extreme_outputs(lambda one: _output(source, one), image))):
        return None
    return "softmax" if output.shape[1] > 1 and ((output.sum(dim=1) - 1).abs() < 1e-4).all() else "sigmoid"


def _case(folder: Path, form: Form, shape: tuple[int, ...]) -> tuple[Path, list[Path]]:
    """Waves and noise that no flip, transposition or swap of colours leaves as they are."""
    folder.mkdir()
    axes = np.meshgrid(*(np.linspace(0, 1, side) for side in shape), indexing="ij")
    waves = [sum(np.sin((3 + 2 * n + colour) * axis + n) for n, axis in enumerate(axes)) for colour in range(3)]
    values = np.stack(waves, axis=-1) if form == "rgb" else np.asarray(waves[0])
    values = values + np.random.default_rng(0).normal(0, 0.05, values.shape)
    pixels = np.rint(255 * (values - values.min()) / np.ptp(values)).astype(np.uint8)
    series = uid.generate_uid()
    planes = list(pixels) if form == "volume" else [pixels]
    dicom = [write_image(folder / f"{place}.dcm", plane, series, place) for place, plane in enumerate(planes)]
    if form == "dicom":
        return dicom[0], dicom
    file = folder / ("case.nii" if form == "volume" else "case.png")
    if form == "volume":
        nifti: Any = nibabel.nifti1.Nifti1Image
        nifti(pixels.T, np.diag([-1.0, -1, 1, 1])).to_filename(file)
    else:
        Image.fromarray(pixels).save(file)
    return file, dicom


def largest_difference(model: Model, trial: Trial) -> float:
    """Between the bundle's outputs and the source's, for the source's kind of file and for DICOM."""
    differences = []
    for files in ([trial.file], trial.dicom):
        [scored] = score_cases(model, [files])
        if isinstance(scored, InputError):
            raise InputError(str(scored).replace(str(files[0]), "A synthetic test image"))
        if (image := model.prepare(files)) is None:
            raise InputError("The preprocessing turns a synthetic test image blank. Check its intensity range.")
        output = model.run(image[None]).raw
        is_whole = output.numel() == trial.output.numel()
        differences.append(float((output.flatten() - trial.output.flatten()).abs().max()) if is_whole else np.inf)
    if not all(one <= _TOLERANCE * max(1, float(trial.output.abs().max())) for one in differences):
        raise InputError(
            f"Its outputs differ from the original model's by {max(differences):.2g}. The network must keep "
            "everything that it has learnt, or that it initialises at random, in its parameters and buffers."
        )
    return max(differences)
