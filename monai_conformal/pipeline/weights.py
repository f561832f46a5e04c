"""Load a bundle's weights as its own run would, wherever its config does that."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from importlib import invalidate_caches
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine
from monai.bundle import ConfigParser

from monai_conformal.handlers.fingerprint import USED_NETWORK, spelled_out, weight_digests

_HANDLERS = ("evaluator::val_handlers", "handlers", "val_handlers")
_LOADING = re.compile(r"CheckpointLoader|load_state_dict|copy_model_state")
_BUILT_LOADED = re.compile(r"torch\.(jit\.)?load\b|load_net_with_metadata")


class Weights:
    """Make it before anything of the config is built. Nothing but the loading is run, so no data is needed."""

    def __init__(self, config: ConfigParser) -> None:
        self.config = config
        lists = (_entries(config, name) for name in _HANDLERS if name in config)
        self.loaders = next(filter(None, ([one for one in entries if self._is_loader(one)] for entries in lists)), [])
        config["evaluator"] = {"_target_": "ignite.engine.Engine", "process_function": "$lambda engine, batch: None"}
        steps = (one for name in ("initialize", "run") if name in config for one in _entries(config, name))
        self.steps = [one for one in steps if _LOADING.search(self._written(one))]

    def load(self, network: torch.nn.Module) -> None:
        before = weight_digests(network) if self.steps else None
        with chdir(self.config["bundle_root"]):  # bundles are written to be run from their folder
            engine: Engine = self.config.get_parsed_content("evaluator")
            loaders = [one for one in map(self.config.get_parsed_content, self.loaders) if one]  # None: disabled
            for step in self.steps:
                self.config.get_parsed_content(step)
            for loader in loaders:
                loader(engine)
            if self.steps:
                engine.run([None])  # for a loader that a step attached
        if loaders or (self.steps and weight_digests(network) != before):
            return
        if self.loaders or self.steps:
            raise ValueError("its checkpoint is missing or its loader is switched off, so it has no weights")
        if not _BUILT_LOADED.search(self._written(USED_NETWORK)):
            raise ValueError("its inference config loads no checkpoint, so it has no weights")

    def _written(self, name: str) -> str:
        return json.dumps(spelled_out(self.config[name], self.config), default=str)

    def _is_loader(self, name: str) -> bool:
        handler = self.config[name]
        while isinstance(handler, str) and handler.startswith("@"):
            handler = self.config[handler[1:]]
        return isinstance(handler, dict) and str(handler.get("_target_")).endswith("CheckpointLoader")


def _entries(config: ConfigParser, name: str) -> list[str]:
    """The ids of a list's entries, through references and expressions such as `$@handlers + [@loader]`."""
    item: Any = config[name]
    if isinstance(item, list):
        return [f"{name}::{index}" for index in range(len(item))]
    if name.split("::")[0] in ("initialize", "run") or not isinstance(item, str):
        return [name]
    return [one for other in config.ref_resolver.match_refs_pattern(item) for one in _entries(config, other)]


@contextmanager
def own_code(root: Path) -> Iterator[None]:
    """Let a config import from its bundle's folder. All call their package `scripts`, so each is forgotten after."""
    names = {path.stem for path in root.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))}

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
