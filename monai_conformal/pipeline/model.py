"""A bundle's classifier, loaded once and run on files."""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from monai.bundle import ConfigParser
from monai.inferers import SimpleInferer
from monai.utils import convert_to_tensor

from monai_conformal.calibration.names import comparable
from monai_conformal.calibration.policy import Policy, as_policy
from monai_conformal.dicom.pixels import EXPORT_TREATMENT
from monai_conformal.dicom.selection import Selection
from monai_conformal.errors import InputError
from monai_conformal.handlers.fingerprint import (
    USED_INFERER,
    USED_NETWORK,
    fingerprint,
    preprocessing_id,
    read_inference_config,
)
from monai_conformal.inferers.outliers import IN_BUNDLE, OutlierModel, recorded_features, stacked
from monai_conformal.pipeline.bundle import find_bundle, read_metadata
from monai_conformal.pipeline.bundle_settings import classes_of, own_classes, settings_of
from monai_conformal.pipeline.cases import Case
from monai_conformal.pipeline.logits import LogitReader
from monai_conformal.pipeline.preparing import Preparation
from monai_conformal.pipeline.weights import Weights, own_code
from monai_conformal.transforms.cases import BLANK_KEY
from monai_conformal.transforms.readers import is_dicom

_PICTURE_CURE = "If the bundle was written for PNG or JPEG, set model.loader in the policy to grey or rgb"


class UnfitError(InputError):
    """The network failed on one case, such as a colour image among grey ones. Others may still be scored."""


class Scores(NamedTuple):
    """`outlier_score` is None if the bundle has no outlier test."""

    logits: torch.Tensor
    outlier_score: float | None


class Model:
    """The preprocessing, network, weights and inferer of a bundle's inference config. Threads may share one.

    Args:
        bundle: a bundle's folder, or the name of a shipped bundle.
        device: where to run, such as "cpu" or "cuda:1". By default a GPU when there is one.
        policy: its `model` settings overrule the bundle's, and its `classes` name outputs that the bundle does not.
        classes: such names in the network's order, in place of the policy's.
    """

    def __init__(
        self,
        bundle: str | Path,
        device: str | torch.device | None = None,
        policy: Policy | str | Path | None = None,
        classes: Sequence[str] = (),
    ) -> None:
        self.root = root = find_bundle(bundle)
        metadata = read_metadata(root)
        policy = as_policy(policy) if policy else None
        self.settings = settings = settings_of(metadata, policy)
        self.name = metadata.name or root.name
        self.version = metadata.version
        self.classes = classes_of(metadata, classes or (policy.class_names if policy else ()))
        self.selection, self.input, self.notice = settings.selection, settings.input, settings.notice
        self.calibration_file = root / settings.calibration if settings.calibration else None
        self.device = _usable_device(device)
        try:
            with own_code(root):
                config = self._build(read_inference_config(root))
        except Exception as error:  # a config can name any code
            cure = "Check that it is whole, and that the libraries that it needs are installed"
            raise _as_input_error(error, f"The bundle {root} could not be loaded", cure) from error
        self.preparation = Preparation(self.preprocessing, settings, metadata)
        self.changes = self._changes(own_classes(metadata))
        config.set(self.input.model_dump(exclude_defaults=True), "_meta_::conformal::input")
        self.fingerprint = fingerprint(self.network, config, self.changes)
        is_multilabel = bool(policy and policy.task == "multilabel")
        self._read_logits = LogitReader(settings.outputs, len(self.classes), self.name, is_multilabel)
        self.outliers = OutlierModel.load(root / IN_BUNDLE) if (root / IN_BUNDLE).exists() else None
        self._lock = threading.RLock()

    def _build(self, config: ConfigParser) -> ConfigParser:
        config["device"] = self.device
        if config.get("evaluator::prepare_batch") and "PrepareBatchDefault" not in str(config["evaluator"]):
            raise InputError(f"The evaluator of {self.root} has a prepare_batch. Only the image can be the input.")
        weights = Weights(config)
        self.preprocessing = _required(config, preprocessing_id(config))
        network = config.get_parsed_content(USED_NETWORK)
        self.inferer = config.get_parsed_content(USED_INFERER) or SimpleInferer()
        if network is None:
            raise ValueError("its inference config has no 'network'")
        weights.load(network)
        self.network: torch.nn.Module = network.to(self.device).eval()
        return config

    def _changes(self, own_names: Sequence[str]) -> dict[str, Any]:
        """What the settings change in the logits, or in the class that each stands for."""
        loader, settings = self.preparation.loader, self.settings
        changes = {
            "loader": loader in ("grey", "rgb") and [loader, EXPORT_TREATMENT],
            "outputs": settings.outputs != "logits" and settings.outputs,
            "mean of views": settings.combine_views == "mean",
            "classes": self.classes != own_names and list(map(comparable, self.classes)),
        }
        return {key: value for key, value in changes.items() if value}

    @property
    def sees_everything(self) -> bool:
        return self.selection == Selection() and not self.input.views

    def score(self, files: Iterable[str | Path]) -> list[torch.Tensor | InputError]:
        """Per file: its logits on the CPU, all NaN for a blank image, or the error that kept it from being read."""
        results = [self._score([file]) for file in files]
        return [result if isinstance(result, InputError) else result.logits for result in results]

    def score_case(self, case: Case) -> Scores | InputError:
        return case.refusal or self._score(case.files)

    def _score(self, files: Sequence[str | Path]) -> Scores | InputError:
        try:
            prepared = self.prepare(files)
        except InputError as error:
            return error
        try:
            return self.scores(prepared)
        except UnfitError as error:
            return InputError(f"{files[0]}: {error}")

    def prepare(self, files: Sequence[str | Path]) -> torch.Tensor | None:
        """The network's input for one case's files, without a batch dimension, or None if it is blank."""
        try:
            data = self.preparation({self.preparation.key: files})
            image: torch.Tensor = convert_to_tensor(data[self.preparation.key], track_meta=False)
        except Exception as error:
            may_need_loader = self.preparation.loader == "own" and is_dicom(files[0])
            cure = _PICTURE_CURE if may_need_loader else "Check that it suits this model"
            if isinstance(_innermost(error), KeyError):
                cure = "The preprocessing needs that key too. Name its file under model.other_files in the policy"
            raise _as_input_error(error, f"{files[0]} could not be preprocessed", cure) from error
        return None if data[BLANK_KEY] else image

    def scores(self, prepared: torch.Tensor | None) -> Scores:
        if not self.outliers or prepared is None:
            return Scores(self.logits(prepared), torch.nan if self.outliers else None)
        with self._lock, recorded_features(self.network) as passes:
            logits = self.logits(prepared)
        return Scores(logits, float(self.outliers(stacked(passes, 1))))

    def logits(self, prepared: torch.Tensor | None, inferer: Any = None) -> torch.Tensor:
        """One logit per class, on the CPU, for what `prepare` gave; all NaN for a blank case."""
        if prepared is None:
            return torch.full((len(self.classes),), torch.nan)
        # One case at a time: in a batch, its logits would differ in their last digits with its neighbours' number.
        with self._lock, torch.no_grad():
            try:
                return self.run(prepared[None].to(self.device), inferer or self.inferer, self.network)[1][0]
            except (RuntimeError, ValueError) as error:
                if isinstance(error, torch.OutOfMemoryError | InputError):
                    raise
                cure = _PICTURE_CURE if self.preparation.loader else "Check that the images suit this model"
                what = f"The network of {self.name} failed on an input of shape {list(prepared.shape)}"
                raise UnfitError(str(_as_input_error(error, what, cure))) from error

    def run(self, batch: torch.Tensor, inferer: Any, network: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The network's own outputs for a batch of prepared cases, and the logits."""
        if self.settings.combine_views != "mean":
            outputs = inferer(batch, network)
            return outputs, self._read_logits(outputs)
        views = [inferer(view, network) for view in batch.unbind(1)]
        return torch.stack(views).mean(dim=0), torch.stack([*map(self._read_logits, views)]).mean(dim=0)


def _usable_device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise InputError(f"The device {name} is not available. Give cpu, or a GPU of this machine.") from error


def _required(config: ConfigParser, name: str) -> Any:
    if name not in config:
        raise ValueError(f"its inference config has no {name!r}")
    return config.get_parsed_content(name)


def _innermost(error: BaseException) -> BaseException:
    """MONAI wraps errors in its own, layer on layer. Ours already tell the cause; of others the innermost does."""
    while not isinstance(error, InputError) and error.__cause__:
        error = error.__cause__
    return error


def _as_input_error(error: BaseException, what: str, cure: str) -> InputError:
    error = _innermost(error)
    return error if isinstance(error, InputError) else InputError(f"{what}: {str(error).rstrip('.')}. {cure}.")
