"""Weights as training scripts save them. No file is unpickled beyond tensors and plain values."""

import argparse
import pickle
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path, PosixPath

import numpy as np
import torch
from safetensors.torch import load_file

from monai_conformal.errors import InputError, listed

State = dict[str, torch.Tensor]

_WRAPPERS = ("module", "_orig_mod")  # of DataParallel and torch.compile
# What scripts save beside the weights, such as their arguments and the best score. Building these runs no code.
_PLAIN = [argparse.Namespace, PosixPath, np.dtype, np.float64(0).__reduce__()[0]]
_PLAIN += [type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64")]


def load_weights(network: torch.nn.Module, file: Path) -> None:
    """Fill every parameter and buffer from the one set of weights in the file that fits."""
    wanted = {_bare(name): name for name in network.state_dict()}
    states = dict(_states(_read(file), ""))
    if not states:
        raise InputError(f"{file} holds no weights. Save them with torch.save(network.state_dict(), FILE).")
    parts = {
        place + prefix: {name.removeprefix(prefix): one for name, one in state.items() if name.startswith(prefix)}
        for place, state in states.items()
        for prefix in sorted({name.removesuffix(own) for name in state for own in wanted if _ends_in(name, own)} | {""})
    }
    shared = _shared(network)
    fitting = {place: part for place, part in parts.items() if all(names & part.keys() for names in shared)}
    if not fitting:
        nearest = max(parts.values(), key=lambda part: len(part.keys() & wanted))
        raise InputError(
            f"{file} has no weights for {listed((name for name in wanted if name not in nearest), 3)}, so they would "
            "be random. Give the checkpoint of this network."
        )
    (_, state), *others = fitting.items()
    if any(
        not torch.equal(state[name], other[name])
        for _, other in others
        for name in wanted.keys() & state.keys() & other.keys()
    ):
        raise InputError(
            f"{file} holds several sets of weights that fit: {listed(one.strip('./') for one in fitting)}. Save the "
            "one that you want to a file of its own."
        )
    # Lightning saves a loss's weights and a metric's state with the network's.
    if extra := [name for name in state if name not in wanted and not name.startswith(("loss", "criterion"))]:
        raise InputError(
            f"{file} has weights that the network lacks: {listed(extra, 3)}. Give the checkpoint of this network."
        )
    try:
        network.load_state_dict({wanted[name]: one for name, one in state.items() if name in wanted}, strict=False)
    except RuntimeError as error:
        cause = str(error).splitlines()[1:2] or [str(error)]
        raise InputError(
            f"{file} does not fit the network: {cause[0].strip()} Give the checkpoint of this network."
        ) from error


def _ends_in(name: str, own: str) -> bool:
    return name.endswith(own) and name.removesuffix(own).endswith(".")


def _shared(network: torch.nn.Module) -> list[set[str]]:
    """The names of each tensor. Of tied weights, safetensors keeps one."""
    names: dict[int, set[str]] = {}
    for name, tensor in network.state_dict(keep_vars=True).items():
        if not name.endswith("num_batches_tracked"):  # only training reads it
            names.setdefault(id(tensor), set()).add(_bare(name))
    return list(names.values())


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _states(item: object, place: str) -> Iterator[tuple[str, State]]:
    if isinstance(item, Mapping):
        if state := {_bare(str(name)): one for name, one in item.items() if isinstance(one, torch.Tensor)}:
            yield place, state
        for name, child in item.items():
            yield from _states(child, f"{place}{name}/")


def _read(file: Path) -> object:
    if not file.is_file():
        raise InputError(f"{file} {'is not a file' if file.exists() else 'does not exist'}. Check --weights.")
    with file.open("rb") as opened:
        is_safetensors = opened.read(9)[8:] == b"{"
    try:
        with torch.serialization.safe_globals(_PLAIN), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
            return load_file(file) if is_safetensors else torch.load(file, "cpu", weights_only=True)
    except Exception as error:  # a damaged file raises almost anything
        holds_code = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)
        fault = (
            "holds Python objects, and loading those could run code" if holds_code else "is damaged or not a checkpoint"
        )
        raise InputError(f"{file} {fault}. Save the weights with torch.save(network.state_dict(), FILE).") from error
