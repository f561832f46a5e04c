"""The process that exports a network's graph for `runtime.py`. It is given a shape, and never sees a case."""

import os
import pickle
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import IO, Any
from unittest.mock import patch
from zipfile import ZipFile

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from monai_conformal.inferers.outliers import recorded_features
from monai_conformal.models.convolutions import widen_narrow_convolutions
from monai_conformal.models.graphs import STRUCTURE, WEIGHTS, Signature, graph_key, openvino
from monai_conformal.models.model import Model
from monai_conformal.models.runtime import DEPENDS_ON_VALUES


class DependsOnValuesError(Exception):
    """One graph would not hold for every input of its shape."""


class _Flat(torch.nn.Module):
    """A network's outputs, and then its features."""

    def __init__(self, network: torch.nn.Module, has_features: bool) -> None:
        super().__init__()
        self.network, self.has_features = network, has_features

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        if not self.has_features:
            return tuple(tree_leaves(self.network(inputs)))
        with recorded_features(self.network) as features:
            return (*tree_leaves(self.network(inputs)), *features)


class _ValueWatch(TorchDispatchMode):
    """Sees Python read a tensor, also in code that skips this for an export or catches the exporter's error."""

    has_seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen |= torch.Tag.data_dependent_output in func.tags
        return func(*args, **(kwargs or {}))


def export(network: torch.nn.Module, signature: Signature, file: IO[bytes]) -> None:
    """`torch.export` traces with tensors that have no values, so it fails where `torch.jit.trace` would pick a path."""
    flat, example = _Flat(network, signature.has_features).eval(), torch.rand(signature.shape)
    with torch.no_grad():
        with _ValueWatch() as watch:  # type: ignore[no-untyped-call]
            flat(example.clone())
        if watch.has_seen:
            raise DependsOnValuesError
        try:
            # Networks call it to shed a MetaTensor, and the tracer would lose track of the result.
            with patch.object(Tensor, "as_subclass", lambda tensor, _: tensor):
                program = torch.export.export(flat, (example,), strict=False)
        except GuardOnDataDependentSymNode as error:
            raise DependsOnValuesError from error
    checks = {torch.ops.aten._assert_async.default, torch.ops.aten._assert_async.msg}  # a graph would drop them
    if program.range_constraints or any(node.target in checks for node in program.graph.nodes):
        raise DependsOnValuesError
    graph = openvino().convert_model(program, input=[list(signature.shape)])
    widen_narrow_convolutions(graph)
    with TemporaryDirectory() as folder, ZipFile(file, "w") as archive:
        openvino().save_model(graph, Path(folder, STRUCTURE), compress_to_fp16=False)
        for name in (STRUCTURE, WEIGHTS):
            archive.write(Path(folder, name), name)


def _end_with_parent() -> None:
    os.read(0, 1)  # nothing follows the order, so this returns when the pipe's other end closes
    os._exit(2)


def main() -> None:
    openvino()  # before a bundle's code could import it
    with os.fdopen(os.dup(1), "wb") as file:
        os.dup2(2, 1)  # a bundle's code may print
        source, signature, key = pickle.load(sys.stdin.buffer)
        Thread(target=_end_with_parent, daemon=True).start()
        model = Model(source.root, "cpu", source.policy, source.classes)
        if graph_key(model.network, model.fingerprint, signature) != key:
            sys.exit("The bundle or a library has changed since the model was loaded.")
        try:
            export(model.network, signature, file)
        except DependsOnValuesError:
            sys.exit(DEPENDS_ON_VALUES)


if __name__ == "__main__":
    main()
