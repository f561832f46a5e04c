"""A bundle's drafter, loaded once and run on files."""

import hashlib
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.inferers import SimpleInferer
from monai.utils import convert_to_tensor

from monai_conformal.dicom.codecs import is_picture
from monai_conformal.dicom.header import read_header
from monai_conformal.dicom.pixels import EXPORT_TREATMENT
from monai_conformal.errors import InputError
from monai_conformal.gate.drafts import Draft
from monai_conformal.inferers.precision import full_float32
from monai_conformal.models.bundle import find_bundle, read_metadata, settings_of
from monai_conformal.models.config import USED_INFERER, USED_NETWORK, preprocessing_id, spelled_out
from monai_conformal.models.fingerprint import fingerprint, set_input
from monai_conformal.models.holdings import Holdings
from monai_conformal.models.model import Model, loading, required, usable_device
from monai_conformal.models.preprocessing import Preparation, as_input_error, prepared
from monai_conformal.models.scoring import BatchOutput
from monai_conformal.models.weights import Weights
from monai_conformal.transforms.data import read_drafts

_OURS = "monai_conformal.networks.drafter"  # it seeds itself, and has its settings among its weights
_GENERATORS = threading.Lock()  # the global ones, which all drafters of a process share


class BundleDrafter:
    """A bundle that writes report drafts, loaded in the same way as by the commands. Several threads may share one.

    The bundle's network gets a batch of one case. It must return a dictionary of lists with one entry each, under
    `draft` and optionally `samples` or `sample_<n>`, `likelihood`, `score` and `feature_<name>`. The global random
    generators are seeded by the pixels, so a case always gets the same draft.

    The network runs through the bundle's inferer, if there is one. It must hold all its weights once it is built: a
    torch module that is loaded while drafting is not covered by the fingerprint, so the draft is withheld.

    Args:
        bundle: the bundle's folder, or the name of a shipped bundle.
        device: where to run, such as "cpu" or "cuda:1". By default, a GPU if there is one.

    Attributes:
        fingerprint: the hash of the weights, preprocessing, prompts and code that ties a gate to this drafter.
        selection: the rules for the images that the drafter may see.
        preprocessing: the bundle's preprocessing transform.
        network: the network with its weights loaded, in evaluation mode.
        device: the device that the network is on.

    Raises:
        InputError: the bundle does not load, is a classifier, or has a random preprocessing step.
    """

    def __init__(self, bundle: str | Path, device: str | torch.device | None = None) -> None:
        self.root = root = find_bundle(bundle)
        metadata = read_metadata(root)
        self.settings = settings = settings_of(metadata, None)
        if len(settings.classes) > 1 or settings.task:
            raise InputError(
                f"{root} names classes or a task in its metadata, so it is not a drafter. Give a bundle whose network "
                "returns `draft`."
            )
        self.name, self.version = metadata.name or root.name, metadata.version
        self.selection, self.input = settings.selection, settings.input
        self.device = usable_device(device)
        with loading(root, self.device) as (config, code):
            weights = Weights(config)
            self.preprocessing = required(config, preprocessing_id(config))
            self.inferer = config.get_parsed_content(USED_INFERER) or SimpleInferer()
            if not isinstance(network := config.get_parsed_content(USED_NETWORK), torch.nn.Module):
                raise ValueError("its inference config has no torch module as its 'network'")
            if weights.loaders or weights.steps:  # else the network has loaded its own, from a hub or a folder
                weights.load(network)
            self.network = network.to(self.device).eval()
            self._holdings = None if type(network).__module__ == _OURS else Holdings(network, root, code)
        self.preparation = Preparation(self.preprocessing, settings, metadata)
        changes = {
            "loader": self.preparation.loader in ("grey", "rgb") and [self.preparation.loader, EXPORT_TREATMENT],
            "mean of views": settings.combine_views == "mean",
            "holdings": self._holdings and [self._holdings.digest, spelled_out(config[USED_NETWORK], config)],
        }
        set_input(config, self.input)
        self.fingerprint = fingerprint(self.network, config, {key: one for key, one in changes.items() if one}, code)
        self._is_repeatable = None if self._holdings else True
        # It has the parts of any other draft, as far as they are known, since a gate refuses one that comes with less.
        self._refused = Draft("", "", drafter=self.fingerprint, confidence="non_diagnostic")
        if not self._holdings:
            ours: Any = network
            self._refused = replace(self._refused, samples=("",) * (ours.sampling.drafts - 1), likelihood=0.0)

    def __call__(self, files: Sequence[Path]) -> Draft:
        """Draft a report for one case.

        Args:
            files: the case's files.

        Returns:
            A `Draft` without an id. It is empty and `non_diagnostic` if an image is blank or fails the selection.

        Raises:
            InputError: the files can't be read or do not make up one case, or the network returns no draft.
        """
        if any(self.selection.reason_to_skip(read_header(name)) for name in files if not is_picture(name)):
            return self._refused
        return self.write(files)

    def write(self, files: Sequence[Path]) -> Draft:
        """Draft a report for one case without checking the selection."""
        if not files or (self.input.kind == "image" and len(files) > 1):
            raise InputError(f"{self.name} cannot draft from {len(files)} files. Give a drafter for this kind of case.")
        if (data := prepared(self.preparation, files)) is None:
            return self._refused
        image = convert_to_tensor(data[self.preparation.key], track_meta=False)
        try:
            draft = self._draft(image)
            if self._is_repeatable is None:
                self._is_repeatable = _are_alike(draft, self._draft(image))
        except (Exception, SystemExit) as error:
            raise as_input_error(error, f"{files[0]} has no draft", "Check that it suits this drafter") from error
        if not self._is_repeatable:
            raise InputError(
                f"{self.name} gave two different drafts, samples or scores for one case, so a draft could pass the "
                "gate just by being retried. Take random numbers only from the global generators of torch, NumPy or "
                "random, and keep no state between cases."
            )
        return replace(draft, drafter=self.fingerprint)

    def _draft(self, image: torch.Tensor) -> Draft:
        covered = self._holdings.refusing_other_weights() if self._holdings else nullcontext()
        with _seeded(image, self.device), covered, torch.no_grad(), full_float32():
            output = self.inferer(image[None].to(self.device, copy=True), self.network)  # it may change its input
        if isinstance(output, Mapping) and "samples" in output:
            output = dict(output)
            match output.pop("samples"):
                case [[*samples]]:
                    output |= {f"sample_{number}": [text] for number, text in enumerate(samples, 1)}
                case _:
                    raise InputError(f"{self.name} must return under `samples` one list of texts for each case.")
        try:
            (draft,), _ = read_drafts({"pred": output}, "pred")
            "".join((draft.text, *draft.samples)).encode()  # half a character would fail the whole report
        except (InputError, ValueError):
            raise InputError(
                f"The network of {self.name} returned no draft. For a batch of one case, return a dictionary with a "
                "list of one text under `draft`, and of one number under `likelihood` or `score`, if it has those."
            ) from None
        return draft


@contextmanager
def _seeded(image: torch.Tensor, device: torch.device) -> Iterator[None]:
    pixels = image.cpu().contiguous().flatten().view(torch.uint8).numpy()
    seed = int.from_bytes(hashlib.sha256(pixels.data).digest()[:4])
    gpus = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    with _GENERATORS, torch.random.fork_rng(gpus):
        states = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def _are_alike(first: Draft, second: Draft) -> bool:
    """Up to the last digits, in which a GPU's sums differ with the order of its threads."""
    texts = [(one.text, one.samples, *one.features) for one in (first, second)]
    numbers = [np.array([one.likelihood, one.score, *one.features.values()], dtype=float) for one in (first, second)]
    return texts[0] == texts[1] and np.allclose(numbers[0], numbers[1], rtol=1e-4, atol=1e-6, equal_nan=True)


class NoClassifier(Model):
    """Stands where the classifier would. It selects and reads the drafter's cases, and finds nothing in them."""

    def __init__(self, drafter: BundleDrafter) -> None:
        self.drafter = drafter
        self.root, self.name, self.version = drafter.root, drafter.name, drafter.version
        self.settings, self.notice, self.fingerprint = drafter.settings, drafter.settings.notice, drafter.fingerprint
        self.selection, self.input, self.preparation = drafter.selection, drafter.input, drafter.preparation
        self.classes, self.has_logits, self.has_masks = ("score",), False, False
        self.device, self.outliers = torch.device("cpu"), None

    def run(
        self, batch: torch.Tensor, network: torch.nn.Module | None = None, *, features: bool = False
    ) -> BatchOutput:
        """Zeros, which tell only that the cases could be read. A draft's score comes later, from the gate."""
        zeros = torch.zeros(len(batch), 1)
        return BatchOutput(zeros, zeros)
