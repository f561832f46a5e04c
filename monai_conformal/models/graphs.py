"""A network's graph for OpenVINO: the runtime without its telemetry, the graph's file, and the cache of such files.

The cache is `monai-conformal/graphs` under `XDG_CACHE_HOME` or `~/.cache`. It keeps the 16 graphs last used, each about
the size of its weights. Other weights, code or library versions get another graph. If the folder can't be written, each
process exports for itself.
"""

import hashlib
import json
import os
import shutil
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import ZipFile

import torch
from torch import Tensor

from monai_conformal.files import PRIVATE_FOLDER, replacing
from monai_conformal.fingerprints import weight_digest

STRUCTURE, WEIGHTS = "graph.xml", "graph.bin"  # in a ZIP file, whose checksums show damage

_TREATMENT = 2  # raise it whenever the same network would be exported otherwise
_MOST_KEPT = 16


def openvino() -> Any:
    """Importing it would report to Google Analytics. Without the package for that, it takes a stub of its own."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


@cache
def _core() -> Any:
    """Never released: its CPU plugin sets a stack for signals, without which the next one may end the process."""
    return openvino().Core()


class Signature(NamedTuple):
    """What a graph takes and gives. It is never run on another shape, on which the network might take another path."""

    shape: tuple[int, ...]
    has_features: bool


def graph_key(network: torch.nn.Module, fingerprint: str, signature: Signature) -> str:
    """A fingerprint leaves out the order of the weights, and the libraries, any of which may define a layer."""
    weights = [weight_digest(name, tensor) for name, tensor in network.state_dict().items()]
    libraries = sorted({f"{one.name} {one.version}" for one in distributions()})
    return hashlib.sha256(json.dumps([_TREATMENT, fingerprint, signature, weights, libraries]).encode()).hexdigest()


class Graph:
    """Runs in float32, on as many threads as torch has. One thread at a time may call it."""

    def __init__(self, file: IO[bytes]) -> None:
        core = _core()
        with ZipFile(file) as archive:
            model = core.read_model(archive.read(STRUCTURE), archive.read(WEIGHTS))
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",  # or it takes bfloat16 where the processor has it
            "EXECUTION_MODE_HINT": "ACCURACY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # several processes would all take the first cores
        }
        self.compiled = core.compile_model(model, "CPU", settings)

    def __call__(self, inputs: Tensor) -> list[Tensor]:
        return list(map(torch.from_numpy, self.compiled(inputs.contiguous().numpy()).to_tuple()))


def cached(key: str) -> Graph | None:
    with suppress(Exception), _path(key).open("rb") as file:  # whatever is wrong with it, another export mends it
        graph = Graph(file)
        with suppress(OSError):
            os.utime(file.name)
        return graph
    return None


def keep(key: str, file: IO[bytes]) -> None:
    """Those that were used longest ago make room. A folder that is read-only or full keeps nothing."""
    with suppress(OSError, RuntimeError, ValueError):
        with replacing(path := _path(key)) as scratch, scratch.open("wb") as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy)
        own = [*path.parent.glob("*.graph"), *path.parent.glob(".*.partial")]
        for old in sorted(own, key=lambda one: one.stat().st_mtime)[:-_MOST_KEPT]:
            old.unlink()


def forget(key: str) -> None:
    with suppress(OSError, RuntimeError):
        _path(key).unlink()


def _path(key: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "monai-conformal", "graphs")
    folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    if os.name == "posix" and (folder.stat().st_uid != os.getuid() or folder.stat().st_mode & 0o022):
        raise PermissionError(f"Others could put a graph into {folder}.")
    return folder / f"{key}.graph"
