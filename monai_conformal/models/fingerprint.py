"""The fingerprint that ties a calibration to one model's weights, preprocessing and code."""

import hashlib
import json
import re
import sys
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser
from monai.data import ImageReader
from monai.transforms import Transform

from monai_conformal.dicom.pixels import TREATMENT
from monai_conformal.dicom.selection import Input
from monai_conformal.dicom.volumes import VOLUME_TREATMENT
from monai_conformal.errors import InputError
from monai_conformal.fingerprints import network_fingerprint
from monai_conformal.inferers.outliers import IN_BUNDLE
from monai_conformal.models.bundle import SEGMENTATION, kind_of, read_metadata, settings_of
from monai_conformal.models.config import (
    USED_INFERER,
    USED_NETWORK,
    preprocessing_id,
    read_inference_config,
    spelled_out,
    written_postprocessing,
)
from monai_conformal.models.randomness import check_repeatable, check_transforms
from monai_conformal.settings import validated

# Part of a segmentation's fingerprint: change it whenever the same output would give other scores or masks.
MASK_TREATMENT = "v1: log-odds taken back linearly, unseen voxels lowest, own masks as saved"

_SCRIPTS = "scripts"
_IGNORED_SUFFIXES = ("~", ".pyc", ".bak", ".orig", ".log", "Thumbs.db", "desktop.ini")


class BundleFingerprint:
    """Identify a bundle's model from within its own configs, by its weights, preprocessing and code.

    Give it as the `model` of `CalibrationSaver` and `ConformalDecisiond`, or as the `drafter` of `DraftSaver` and
    `ReleaseSaver`. A calibration that was made with it is accepted by `report` and `serve`.

    It refuses a preprocessing or a network whose result is random. It cannot check the inferer or a TorchScript
    network, and it tries the preprocessing only on a constructed image.

    Args:
        bundle_root: the bundle's folder.
        network: the network that is run.
        preprocessing: the preprocessing that is run. It must equal the one in the bundle's inference config, which
            `report` and `serve` use.

    Raises:
        InputError: the preprocessing differs from the inference config's or is random. For a random network, the error
            is raised at its first batch.
    """

    def __init__(self, bundle_root: str | Path, network: torch.nn.Module, preprocessing: Transform) -> None:
        self._network = network
        self._config = read_inference_config(bundle_root)
        check_transforms(preprocessing)
        check_preprocessing(preprocessing, self._config)
        self._code = code_digests(Path(bundle_root))  # as it was imported, whatever is edited during the run
        self._changes: dict[str, Any] = {}
        metadata = read_metadata(Path(bundle_root))
        if (kind := kind_of(Path(bundle_root), metadata)) and kind.name.startswith(SEGMENTATION):
            self._changes = mask_settings(self._config)
            set_input(self._config, settings_of(metadata, None).input)
        is_ours = type(network).__module__.startswith("monai_conformal.")
        if not is_ours and not isinstance(network, torch.jit.ScriptModule):  # TorchScript takes no hooks
            self._hook = network.register_forward_pre_hook(self._check_network, with_kwargs=True)

    def __call__(self) -> str:
        """Return the fingerprint. Call this only after the weights have been loaded."""
        return fingerprint(self._network, self._config, self._changes, self._code)

    def _check_network(self, network: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not any(module.training for module in network.modules()):  # as in training, or a Monte Carlo dropout pass
            with torch.no_grad():
                check_repeatable(lambda: network.forward(*deepcopy(args), **kwargs), "The network", bool(self._code))
            self._hook.remove()


def check_preprocessing(preprocessing: Transform, config: ConfigParser) -> None:
    if _settings(preprocessing) != _settings(config.get_parsed_content("preprocessing")):
        raise InputError(
            f"This run's preprocessing differs from that of the inference config in {config['bundle_root']}, so its "
            "results would not hold for that bundle. Change the preprocessing in that file, not by an override."
        )


def mask_settings(config: ConfigParser) -> dict[str, Any]:
    """What makes a segmentation's own masks and its scores from the network's output."""
    return {"masks": [MASK_TREATMENT, written_postprocessing(config)]}


def fingerprint(
    network: torch.nn.Module,
    config: ConfigParser,
    changes: Mapping[str, Any] | None = None,
    code: Mapping[str, str] | None = None,
) -> str:
    """A short hash of what makes the logits: weights, preprocessing, treatment of pixels, network and inferer.

    A second hash follows it if there is code, or an encoder whose settings are not pinned.

    Args:
        changes: what is done otherwise than the config says.
        code: the bundle's `code_digests`.
    """
    config.resolve_macro_and_relative_ids()
    preprocessing = spelled_out(config[preprocessing_id(config)], config)
    further = _definitions(config) | dict(changes or {})
    outputs = config.get("_meta_::network_data_format::outputs")
    if isinstance(outputs, dict) and not config.get("_meta_::conformal::classes"):  # they say which logit is which
        further["channels"] = [one.get("channel_def") for one in outputs.values() if isinstance(one, dict)]
    # Once installed, itk takes over DICOM from MONAI's default reader, with another polarity and shape.
    if "loader" not in further and "LoadImage" in json.dumps(preprocessing) and find_spec("itk"):
        further["itk"] = True
    if "bundle_root" in config and (outliers := Path(config["bundle_root"], IN_BUNDLE)).exists():
        further["outliers"] = hashlib.sha256(outliers.read_bytes()).hexdigest()  # its threshold is calibrated too
    settings = [preprocessing, _loading(config), *([further] if further else [])]
    return network_fingerprint(network, settings, code or {}, _own_imports(config, code or {}))


def _own_imports(config: ConfigParser, code: Mapping[str, str]) -> list[str]:
    """The config's imports of the bundle's code, which say what a name in an expression stands for."""
    packages = {Path(path).parts[0].removesuffix(".py") for path in code}
    imports = re.findall(r'"\$((?:from|import) +(\w+)[^"]*)"', json.dumps(config.config, default=str))
    return sorted({line for line, package in imports if package in packages})


def _definitions(config: ConfigParser) -> dict[str, Any]:
    """An activation or a window size changes logits and no weight. Our own networks' arguments name only files."""
    written = {name: spelled_out(config.get(name), config) for name in (USED_NETWORK, USED_INFERER)}
    if isinstance(inferer := written[USED_INFERER], dict) and "MonteCarloDropoutInferer" in inferer.get("_target_", ""):
        written[USED_INFERER] = inferer.get("inferer")  # its logits are those of the one that it wraps
    plain = ("monai_conformal.networks.", "SimpleInferer")
    return {name: item for name, item in written.items() if item and not any(one in str(item) for one in plain)}


def set_input(config: ConfigParser, wanted: Input) -> None:
    """Tell the fingerprint what one case is, where the metadata does not say it outright."""
    config.set(wanted.model_dump(exclude_defaults=True), "_meta_::conformal::input")


def _loading(config: ConfigParser) -> Any:
    """Other views, or another order of them, make another model."""
    wanted = validated(config.get("_meta_::conformal::input", {}), Input, "conformal.input")
    if wanted.kind == "views":
        return [TREATMENT, [view.model_dump(exclude={"name"}, exclude_defaults=True) for view in wanted.views]]
    return VOLUME_TREATMENT if wanted.kind == "volume" else TREATMENT


def _settings(value: Any) -> Any:
    """A transform's state in comparable form. It varies with MONAI's version, so it cannot go into the hash."""
    if isinstance(value, Transform | ImageReader):
        return type(value), _settings(vars(value))
    if isinstance(value, dict):
        return {key: _settings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_settings(item) for item in value]
    if isinstance(value, torch.Tensor | np.ndarray):
        return repr(value.tolist())  # Spacing holds NaN, which equals nothing
    return repr(value) if isinstance(value, str | int | float | None) else type(value)


def code_digests(root: Path) -> dict[str, str]:
    """By path: the bundle's Python files, and what else lies in its `scripts`. Line endings do not count."""
    digests = {}
    for entry in _importable(root):
        for file in entry.rglob("*" if entry.name == _SCRIPTS else "*.py") if entry.is_dir() else [entry]:
            path = file.relative_to(root)
            is_hidden = any(part.startswith((".", "#")) or part == "__pycache__" for part in path.parts)
            if file.is_file() and not is_hidden and not file.name.endswith(_IGNORED_SUFFIXES):
                content = file.read_bytes().removeprefix(BOM_UTF8).replace(b"\r\n", b"\n")
                digests[path.as_posix()] = hashlib.sha256(content).hexdigest()
    return digests


def _importable(root: Path) -> Iterator[Path]:
    """Only `scripts` is searched to any depth, since other folders may hold an archive of images."""
    for entry in root.iterdir():
        is_environment = any(entry.glob("pyvenv.cfg")) or any(entry.glob("conda-meta"))
        patterns = ["**/*.py"] if entry.name == _SCRIPTS else ["*.py", "*/*.py"]
        if not is_environment and (entry.suffix == ".py" or any(any(entry.glob(one)) for one in patterns)):
            yield entry


@contextmanager
def own_code(root: Path) -> Iterator[None]:
    """Let a config import from its bundle's folder. All call their package `scripts`, so each is forgotten after."""
    names = {path.stem for path in _importable(root)}

    def taken_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}

    earlier, writes = taken_out(), sys.dont_write_bytecode
    sys.path.insert(0, str(root))
    sys.dont_write_bytecode = True
    invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(root))
        sys.dont_write_bytecode = writes
        taken_out()
        sys.modules.update(earlier)
