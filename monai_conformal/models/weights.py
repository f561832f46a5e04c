"""Load a bundle's weights as its own run would, wherever its config does that.

The weights come from a `CheckpointLoader` among the evaluator's handlers, from a step of `initialize` or `run`, or from
`torch.load` or `torch.jit.load` in the network's definition.
"""

import json
import re
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine
from monai.bundle import ConfigParser

from monai_conformal.errors import InputError, listed, untrained
from monai_conformal.fingerprints import weight_digest, weight_digests
from monai_conformal.models.config import USED_NETWORK, spelled_out

_USED_HANDLERS = "conformal_used_handlers"
_OUR_NETWORKS = "monai_conformal.networks."  # their loader is strict, and their encoder slow to build twice
_LOADING = re.compile(r"CheckpointLoader|load_state_dict|copy_model_state")
_SKIPS_SHAPES = re.compile(r"strict_shape|copy_model_state")
_BUILT_LOADED = re.compile(r"torch\.(jit\.)?load\b|load_net_with_metadata")


class Weights:
    """Make it before anything of the config is built. Nothing but the loading is run, so no data is needed."""

    def __init__(self, config: ConfigParser) -> None:
        self.config = config
        _load_onto_cpu(config.config)
        config[_USED_HANDLERS] = config.get("evaluator::val_handlers")
        lists = (_entries(config, name) for name in (_USED_HANDLERS, "handlers", "val_handlers") if name in config)
        self.loaders = next(filter(None, ([one for one in entries if self._is_loader(one)] for entries in lists)), [])
        config["evaluator"] = {"_target_": "ignite.engine.Engine", "process_function": "$lambda engine, batch: None"}
        steps = (one for name in ("initialize", "run") if name in config for one in _entries(config, name))
        self.steps = [one for one in steps if _LOADING.search(self._written(one))]

    def load(self, network: torch.nn.Module) -> None:
        before = weight_digests(network) if self.steps else None
        # A loader that skips other shapes writes those parameters too, with the values that they had.
        by_value = any(_SKIPS_SHAPES.search(self._written(one)) for one in (*self.loaders, *self.steps))
        marks = _marks(network, by_value)
        with chdir(self.config["bundle_root"]):  # bundles are written to be run from their folder
            engine: Engine = self.config.get_parsed_content("evaluator")
            loaders = [one for one in map(self.config.get_parsed_content, self.loaders) if one]  # None: disabled
            for step in self.steps:
                self.config.get_parsed_content(step)
            for loader in loaders:
                _run_loader(loader, engine)
            if self.steps:
                engine.run([None])  # for a loader that a step attached
        if loaders or (self.steps and weight_digests(network) != before):
            if _OUR_NETWORKS not in self._written(USED_NETWORK):
                left = [name for name, mark in _marks(network, by_value).items() if mark == marks.get(name)]
                self._check_none_random(network, left)
            return
        if self.loaders or self.steps:
            raise ValueError("its checkpoint is missing or its loader is switched off, so it has no weights")
        if not _BUILT_LOADED.search(self._written(USED_NETWORK)):
            raise ValueError("it has no weights, since its inference config has no CheckpointLoader under `handlers`")

    def _check_none_random(self, network: torch.nn.Module, left: list[str]) -> None:
        """A lenient loader skips what does not fit. What it left is pretrained if a second build has it too."""
        if not left:
            return
        with chdir(self.config["bundle_root"]):
            again = _marks(ConfigParser(self.config.config).get_parsed_content(USED_NETWORK), by_value=True)
        own = _marks(network, by_value=True)
        if random := [name for name in left if own[name] != again[name]]:
            raise InputError(
                f"The checkpoint of {self.config['bundle_root']} leaves {listed(random, 3)} random. Give a checkpoint "
                "whose names and shapes match the network, and load it with strict=True into the network that the "
                "evaluator runs."
            )

    def _written(self, name: str) -> str:
        return json.dumps(spelled_out(self.config[name], self.config), default=str)

    def _is_loader(self, name: str) -> bool:
        handler = self.config[name]
        while isinstance(handler, str) and handler.startswith("@"):
            handler = self.config[handler[1:]]
        return isinstance(handler, dict) and str(handler.get("_target_")).endswith("CheckpointLoader")


def _run_loader(loader: Callable[[Engine], None], engine: Engine) -> None:
    """The working directory is the bundle's folder."""
    try:
        loader(engine)
    except FileNotFoundError as error:
        if Path("configs/train.yaml").is_file() and Path("docs/README.md").is_file():
            raise untrained(error.filename) from None
        raise InputError(
            f"{error.filename} is missing, so the bundle has no weights. Put the trained checkpoint there."
        ) from None


def _marks(network: torch.nn.Module, by_value: bool) -> dict[str, object]:
    """Per parameter, something that loading it changes: a digest of its values, or how often it was written."""
    return {name: weight_digest(name, one) if by_value else one._version for name, one in network.named_parameters()}


def _load_onto_cpu(item: Any) -> None:
    """A checkpoint remembers the GPU that it was saved from, which this machine may lack."""
    if isinstance(item, dict) and str(item.get("_target_")).rpartition(".")[2] == "CheckpointLoader":
        item["map_location"] = "cpu"
    for child in item.values() if isinstance(item, dict) else item if isinstance(item, list) else ():
        _load_onto_cpu(child)


def _entries(config: ConfigParser, name: str) -> list[str]:
    """The ids of a list's entries, through references and expressions such as `$@handlers + [@loader]`."""
    item: Any = config[name]
    if isinstance(item, list):
        return [f"{name}::{index}" for index in range(len(item))]
    if name.split("::")[0] in ("initialize", "run") or not isinstance(item, str):
        return [name]
    return [one for other in config.ref_resolver.match_refs_pattern(item) for one in _entries(config, other)]
