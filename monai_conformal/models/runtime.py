"""Runs a network through OpenVINO on a CPU, once a run is long enough to gain by it, and while it agrees with torch.

After torch has spent 3 s on one input shape, a cached graph is loaded. After 20 s without one, another process exports
it, on one thread and with its own copy of the model, while scoring goes on.

These stay on torch: half precision, dropout passes, `fit-outliers` and a bundle's own run; a network that ends in a
sigmoid, is TorchScript, takes under 5 ms a pass or branches on its input's values; inferers other than MONAI's simple,
sliding-window and slice inferers; flat or non-finite input; and all shapes after the first four.
"""

import os
import pickle
import subprocess
import sys
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from monai_conformal.errors import InputError
from monai_conformal.inferers.outliers import OutlierModel
from monai_conformal.models.graphs import Graph, Signature, cached, forget, graph_key, keep
from monai_conformal.tasks.policy import Policy

VARIABLE = "MONAI_CONFORMAL_RUNTIME"
TOLERANCE = 1e-4
_OUTLIER_TOLERANCE = 1e-3  # of a score, which is about 1 for an ordinary case
DEPENDS_ON_VALUES = 3  # the exporting process's exit status

# Seconds that torch has spent on one shape. Each is more than its step costs, so a short run takes neither.
SECONDS_BEFORE_LOADING, SECONDS_BEFORE_EXPORTING = 3.0, 20.0
SHORTEST_PASS = 0.005  # a network that is quicker has nothing to gain

_FIRST_COMPARED, _THEN_EVERY = 3, 100
_MOST_GRAPHS = 4  # each holds the weights
_SECONDS_TO_EXPORT = 1800
_SMALLEST = torch.finfo(torch.float32).tiny


class Source(NamedTuple):
    """How another process opens the same model."""

    root: Path
    policy: Policy | None
    classes: tuple[str, ...]


class _UnusableError(Exception):
    """Its text says why, and quotes no case."""


def is_wanted() -> bool:
    value = os.environ.get(VARIABLE, "").strip()
    if value.lower() not in ("", "auto", "torch"):
        raise InputError(f"{VARIABLE} is {value!r}. Set it to torch or auto, or leave it out.")
    return value.lower() != "torch"


class _Export:
    """In a process of its own: torch's tracer patches every module of its process, and no study should wait for it.

    Its files have no names, so nothing is left behind however either process ends. It ends when its input
    closes, so it does not outlive a parent that is killed.
    """

    def __init__(self, source: Source, signature: Signature, key: str) -> None:
        self.file: IO[bytes] = TemporaryFile()  # noqa: SIM115
        self._deadline = time.monotonic() + _SECONDS_TO_EXPORT
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "monai_conformal.models.export"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self.file,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        weakref.finalize(self, _end, self.process, self.file)
        assert self.process.stdin
        pickle.dump((source, signature, key), self.process.stdin)

    def graph(self) -> Graph | None:
        """None while it is at work."""
        if (status := self.process.poll()) is None and time.monotonic() < self._deadline:
            return None
        if status == DEPENDS_ON_VALUES:
            raise _UnusableError("what it computes depends on the values of its input")
        if status != 0:
            raise _UnusableError("it could not be exported to OpenVINO")
        return Graph(self.file)


def _end(process: subprocess.Popen[bytes], file: IO[bytes]) -> None:
    with process, file:  # which waits for it, and closes its input
        process.kill()


@dataclass
class _Shape:
    """How far one shape of input has come."""

    seconds: float = 0
    key: str = ""
    export: _Export | None = None
    graph: Graph | None = None
    passes: int = 0  # through the graph
    structure: TreeSpec | None = None  # of the network's output


class Runtime:
    """Stands in for a network under an inferer. One thread at a time may call it.

    Args:
        gives_probabilities: whether the network ends in a softmax, whose outputs are compared by their logarithms.
    """

    def __init__(
        self, network: torch.nn.Module, name: str, fingerprint: str, source: Source, gives_probabilities: bool
    ) -> None:
        self.network, self._name, self._fingerprint, self._source = network, name, fingerprint, source
        self._gives_probabilities = gives_probabilities
        self._layers = list(network.modules())
        self._shapes: defaultdict[Signature, _Shape] = defaultdict(_Shape)
        self.has_failed = False

    @property
    def passes(self) -> int:
        """How often the graphs in use have answered."""
        return sum(shape.passes for shape in self._shapes.values())

    def __call__(
        self, inputs: Tensor, features: list[Tensor] | None = None, outliers: OutlierModel | None = None
    ) -> Any:
        """`features` is the list that `recorded_features` is filling for `outliers`. A graph adds its own to it."""
        if self.has_failed or not _is_ordinary(inputs) or any(layer.training for layer in self._layers):
            return self.network(inputs)
        signature = Signature(tuple(inputs.shape), features is not None)
        shape = self._shapes[signature]
        answer = self._answer(shape, signature, inputs)
        if answer is None:
            start = time.thread_time()
            output = self.network(inputs)
            if (seconds := time.thread_time() - start) >= SHORTEST_PASS:
                shape.seconds += seconds
            return output
        features = [] if features is None else features
        if shape.passes < _FIRST_COMPARED or not shape.passes % _THEN_EVERY:
            earlier = len(features)
            output = self.network(inputs)
            if not self._is_confirmed(shape, answer, output, features[earlier:], outliers):
                return output
            del features[earlier:]
        assert shape.structure is not None
        shape.passes += 1
        features += answer[shape.structure.num_leaves :]
        return tree_unflatten(answer[: shape.structure.num_leaves], shape.structure)

    def _answer(self, shape: _Shape, signature: Signature, inputs: Tensor) -> list[Tensor] | None:
        """The graph's outputs and then its features, or None if it is for torch to answer."""
        try:
            shape.graph = shape.graph or self._graph(shape, signature)
            answer = shape.graph(inputs) if shape.graph else None
        except Exception as error:  # OpenVINO's, or the system's on starting a process
            self._give_up(str(error) if isinstance(error, _UnusableError) else "OpenVINO could not run it")
            return None
        # A sum is not finite if one of its terms is not.
        return answer if answer and all(one.sum().isfinite() for one in answer) else None

    def _graph(self, shape: _Shape, signature: Signature) -> Graph | None:
        if shape.export:
            return shape.export.graph()
        if not shape.key:
            has_room = sum(bool(one.key) for one in self._shapes.values()) < _MOST_GRAPHS
            if shape.seconds < SECONDS_BEFORE_LOADING or not has_room:
                return None
            shape.key = graph_key(self.network, self._fingerprint, signature)
            return cached(shape.key)
        if shape.seconds < SECONDS_BEFORE_EXPORTING:
            return None
        if not (graph := cached(shape.key)):  # another process may have been quicker
            shape.export = _Export(self._source, signature, shape.key)
        return graph

    def _is_confirmed(
        self, shape: _Shape, answer: list[Tensor], output: Any, features: list[Tensor], outliers: OutlierModel | None
    ) -> bool:
        """Only a graph that has agreed with torch is kept for other processes, which compare it again."""
        outputs, shape.structure = tree_flatten(output)
        of_outputs = _probabilities_agree if self._gives_probabilities else _outputs_agree
        tests = [of_outputs] * len(outputs) + [partial(_features_agree, outliers=outliers)] * len(features)
        if len(answer) != len(tests) or not all(map(_agree, answer, outputs + features, tests)):
            forget(shape.key)
            self._give_up(f"OpenVINO's results differ from PyTorch's by more than {TOLERANCE:g}")
            return False
        if shape.export:
            keep(shape.key, shape.export.file)
            shape.export = None
        return True

    def _give_up(self, reason: str) -> None:
        self.has_failed = True
        self._shapes.clear()
        warnings.warn(
            f"The network of {self._name} runs on PyTorch, which is slower, since {reason}. "
            f"To skip the attempt, set {VARIABLE}=torch.",
            stacklevel=1,
        )


def _is_ordinary(inputs: Tensor) -> bool:
    """A graph may swallow a NaN that torch passes on. A flat input may lead to one, and proves nothing if compared."""
    if type(inputs) is not Tensor or inputs.dtype != torch.float32 or not inputs.numel():
        return False
    low, high = inputs.aminmax()
    return -torch.inf < float(low) < float(high) < torch.inf


def _agree(ours: Tensor, torchs: object, test: Callable[[Tensor, Tensor], bool]) -> bool:
    if not isinstance(torchs, Tensor) or (ours.shape, ours.dtype) != (torchs.shape, torchs.dtype):
        return False
    return test(ours, torchs)


def _outputs_agree(ours: Tensor, torchs: Tensor) -> bool:
    return torch.allclose(ours, torchs, 0, TOLERANCE)


def _probabilities_agree(ours: Tensor, torchs: Tensor) -> bool:
    return torch.allclose(ours, torchs, TOLERANCE, _SMALLEST)


def _features_agree(ours: Tensor, torchs: Tensor, outliers: OutlierModel | None = None) -> bool:
    """Per case, by the root mean square, since the outlier score is a mean of squares too.

    Among a transformer's thousands of features, rounding alone takes one of torch's own past the tolerance.
    The scores must agree as well: they divide by each feature's spread, which may be hardly more than the tolerance.
    """
    if not ((ours - torchs).square().mean(dim=1).sqrt() <= TOLERANCE).all():
        return False
    if outliers is None:
        return True
    return torch.allclose(outliers(ours[None]), outliers(torchs[None]), _OUTLIER_TOLERANCE, _OUTLIER_TOLERANCE)
