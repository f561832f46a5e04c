"""A bundle's classifier, loaded once and run on files."""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine
from monai.bundle import ConfigParser
from monai.utils import CommonKeys, convert_to_tensor

from monai_conformal.dicom.volumes import is_blank_case
from monai_conformal.errors import InputError
from monai_conformal.handlers.fingerprint import fingerprint, read_inference_config, spelled_out
from monai_conformal.pipeline.bundle import find_bundle, read_metadata
from monai_conformal.pipeline.cases import Case
from monai_conformal.transforms.cases import BLANK_KEY


class Model:
    """The preprocessing, network, weights and inferer of a bundle's inference config. Threads may share one.

    Args:
        bundle: a bundle's folder, or the name of a shipped bundle.
        device: where to run, such as "cpu" or "cuda:1". By default a GPU when there is one.
    """

    def __init__(self, bundle: str | Path, device: str | torch.device | None = None) -> None:
        root = find_bundle(bundle)
        metadata = read_metadata(root)
        self.name = metadata.name or root.name
        self.version = metadata.version
        self.classes = metadata.conformal.classes
        self.selection = metadata.conformal.selection
        self.input = metadata.conformal.input
        self.notice = metadata.conformal.notice
        self.calibration_file = root / metadata.conformal.calibration if metadata.conformal.calibration else None
        self.device = _usable_device(device)
        try:
            config = read_inference_config(root)
            config["device"] = self.device
            self.preprocessing, network, self.inferer = (
                _required(config, name) for name in ("preprocessing", "network", "inferer")
            )
            _load_weights(config)
        except Exception as error:  # a config can name any code
            raise _as_input_error(error, f"The bundle {root} could not be loaded", "Repair or copy it again") from error
        self.network: torch.nn.Module = network.to(self.device).eval()
        self.fingerprint = fingerprint(self.network, config)
        self._lock = threading.Lock()

    def score(self, files: Iterable[str | Path]) -> list[torch.Tensor | InputError]:
        """Per file: its logits on the CPU, all NaN for a blank image, or the error that kept it from being read."""
        return [self._score([str(file)]) for file in files]

    def score_case(self, case: Case) -> torch.Tensor | InputError:
        """As `score`, for whatever the model takes as one case."""
        return case.refusal or self._score(list(map(str, case.files)))

    def _score(self, files: Sequence[str]) -> torch.Tensor | InputError:
        file, kind = files[0], self.input.kind
        # One image at a time: in a batch, its logits would differ in their last digits with its neighbours' number.
        with self._lock, torch.no_grad():  # MONAI's transforms keep state between calls
            try:
                data = self.preprocessing({CommonKeys.IMAGE: file if kind == "image" else files})
                # Only our own loader looks for blank images.
                blank = data[BLANK_KEY] if BLANK_KEY in data else is_blank_case(files, kind)
            except Exception as error:
                return _as_input_error(error, f"{file} could not be preprocessed", "Check that it suits this model")
            if blank:
                return torch.full((len(self.classes),), torch.nan)
            image = convert_to_tensor(data[CommonKeys.IMAGE], track_meta=False)
            logits: torch.Tensor = self.inferer(image[None].to(self.device), self.network)[0]
        if logits.shape != (len(self.classes),):
            raise InputError(
                f"The network of {self.name} gives outputs of shape {list(logits.shape)} for {len(self.classes)} "
                "classes. List one class per output under conformal.classes in its metadata.json."
            )
        return logits.float().cpu()


def _usable_device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise InputError(f"The device {name} is not available. Give cpu, or a GPU of this machine.") from error


def _required(config: ConfigParser, name: str) -> Any:
    if name not in config:
        raise ValueError(f"its inference config has no {name!r}")
    return config.get_parsed_content(name)


def _load_weights(config: ConfigParser) -> None:
    """Run the checkpoint loaders, as an evaluator does when it starts. No other handler is even built."""
    handlers = spelled_out(config.get("handlers", []), config)
    ids = [f"handlers::{index}" for index, handler in enumerate(handlers) if _is_loader(handler)]
    loaders = [loader for loader in map(config.get_parsed_content, ids) if loader is not None]  # None: disabled
    if not loaders:
        raise ValueError("no CheckpointLoader is enabled in the handlers of its inference config, so it has no weights")
    for loader in loaders:
        loader(Engine(lambda engine, batch: None))


def _is_loader(handler: Any) -> bool:
    return isinstance(handler, dict) and str(handler.get("_target_")).endswith("CheckpointLoader")


def _as_input_error(error: BaseException, what: str, cure: str) -> InputError:
    """MONAI wraps errors in its own, layer on layer. Ours already tell the cause; of others the innermost does."""
    while not isinstance(error, InputError) and error.__cause__:
        error = error.__cause__
    return error if isinstance(error, InputError) else InputError(f"{what}: {str(error).rstrip('.')}. {cure}.")
