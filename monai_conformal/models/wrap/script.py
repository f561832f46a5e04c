"""A training script as a source: only what builds its network and preprocessing is run, and goes into the bundle.

A value that the script takes from its data, such as `len(classes)`, is read once and written into the bundle. Keys such
as `label` in its transforms become optional. A final softmax or sigmoid is declared in the metadata.
"""

import argparse
import ast
import builtins
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from copy import deepcopy
from functools import partial
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from monai_conformal.errors import InputError, listed
from monai_conformal.files import read_text
from monai_conformal.models.preprocessing import innermost
from monai_conformal.models.wrap import parts, pretrained
from monai_conformal.models.wrap.checkpoints import load_weights
from monai_conformal.models.wrap.source import Source
from monai_conformal.models.wrap.statements import (
    Script,
    bound,
    changes_search_path,
    loads_weights,
    on_any_device,
    read,
    through,
    without_loading,
)
from monai_conformal.models.wrap.watch import COMMAND_LINE, Seen, Stopped, is_library, watched

_MODULE = "monai_conformal_wrapped_script"
_EXAMPLES = {
    "network": "a line that builds the network, such as `network = Net()`",
    "preprocessing": "a line that names the validation transform, such as `preprocessing = val_transforms`",
}
_FROM_PRETRAINED = "_from_pretrained"
_LONGEST_VALUE = 2000  # characters: enough for names of classes, too few for a table of patients


@contextmanager
def running_script(file: Path, weights: Path | None) -> Iterator[Source]:
    """The source works within the block. After it, Python has forgotten the script and its modules."""
    text = read_text(file, 5)
    tree = _parsed(text, file)
    siblings = _siblings(tree, file.parent, {})
    script = Script(tree, siblings.values())
    defined = set().union(*map(bound, script.statements))
    if lacking := [name for name in ("network", "preprocessing") if name not in defined]:
        raise InputError(
            f"{file} defines no {' and no '.join(f'`{name}`' for name in lacking)} at its top level. Outside any "
            f"function, add {' and '.join(_EXAMPLES[name] for name in lacking)}."
        )
    if any(map(loads_weights, script.needed(script.statements, {"preprocessing"}))):
        raise InputError(f"The preprocessing of {file} loads weights of its own. Make that model a part of `network`.")
    names = {"network", "preprocessing"} | ({"inferer"} & defined)
    statements = [on_any_device(without_loading(one) if weights else one) for one in script.statements]
    kept = script.needed([through(one, _FROM_PRETRAINED) for one in statements], names)
    if lacking := sorted(names.difference(*map(bound, kept))):
        raise InputError(
            f"{file} gets `{lacking[0]}` only from a statement that trains or saves. Build it in a separate statement."
        )
    for one in filter(script.trains, script.statements):
        if number := script.rebuilds(one, "network"):
            raise InputError(
                f"{file}, line {number}, changes `network` inside the training code, which `wrap` does not run. Move "
                "that line to the top level, so that the bundle has the network that was trained."
            )
    with _as_module(file) as module, watched() as seen:
        own = vars(module)
        files: dict[str, str] = {}
        own[_FROM_PRETRAINED] = partial(_from_pretrained, files, seen)
        with _running(file):
            frozen, notes = _run(script, kept, own, seen)
            network = parts.as_network(own["network"]).cpu().eval()
            whole = parts.as_compose(own["preprocessing"])
            augmentations = [type(step).__name__ for step in parts.augmentations(whole)]
            preprocessing = parts.as_preprocessing(whole)
        if weights:
            load_weights(network, weights)
        else:
            _check_trained(file, script, kept, network, seen)
        if augmentations:
            notes.append(f"These augmentations are switched off: {listed(augmentations, 20)}.")
        actions = [one for one in script.statements if not isinstance(one, ast.FunctionDef | ast.ClassDef)]
        lines = {one.lineno for one in kept}
        if left := [one.lineno for one in actions if one.lineno not in lines and "network" in script.reads(one)]:
            notes.append(
                "The bundle needs no code for training, evaluating or saving, so it leaves out these lines of "
                f"{file.name}: {listed(left, 20)}. That is as it should be, unless one of them changes the network's "
                "layers."
            )
        modules = _own_modules(file)
        packages = {Path(path).parts[0].removesuffix(".py") for path in modules}
        body = script.needed([without_loading(one) for one in frozen], names)
        if files:
            files["pretrained.py"] = Path(pretrained.__file__).read_text("utf-8")
            line = ast.parse(f"from scripts.pretrained import from_pretrained as {_FROM_PRETRAINED}").body[0]
            body.insert(sum(map(_is_future, body)), line)
        files |= {
            f"imported/{path}": _code(_parsed(read_text(one, 5), one).body, packages) for path, one in modules.items()
        }
        yield Source(
            file.stem,
            network,
            preprocessing,
            lambda image: preprocessing({"image": image})["image"],
            files | {"source.py": _code(body, packages)},
            own.get("inferer"),
            "\n".join(map(ast.unparse, [tree, *siblings.values()])),
            notes=notes,
        )


def _from_pretrained(files: dict[str, str], seen: Seen, kind: Any, name: object, **options: Any) -> Any:
    """Load it as the script asks, and keep what the bundle needs to build it again."""
    before = len(seen.reads)
    folder, made = pretrained.folder_of(kind, name, options), kind.from_pretrained(name, **options)
    del seen.reads[before:]
    if isinstance(made, torch.nn.Module):
        files[f"{folder}/class.txt"] = type(made).__name__ + "\n"
    settings: Any = made.config if isinstance(made, torch.nn.Module) else made
    file = "config.json" if hasattr(settings, "model_type") else "preprocessor_config.json"
    files[f"{folder}/{file}"] = settings.to_json_string()
    return made


def _is_future(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _parsed(text: str, file: Path) -> ast.Module:
    try:
        return ast.parse(text, str(file))
    except SyntaxError as error:
        raise InputError(f"{file}, line {error.lineno}, is not Python: {error.msg}. Correct it.") from None


def _siblings(tree: ast.Module, folder: Path, found: dict[Path, ast.Module]) -> dict[Path, ast.Module]:
    """The modules beside the script that it may import, directly or not."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None) or ""
            for name in (package, *(f"{package}.{one.name}" for one in node.names)):
                base = folder.joinpath(*name.split("."))
                for file in (Path(f"{base}.py"), base / "__init__.py") if name else ():
                    if file.is_file() and file not in found:
                        found[file] = _parsed(read_text(file, 5), file)
                        _siblings(found[file], folder, found)
    return found


@contextmanager
def _as_module(file: Path) -> Iterator[ModuleType]:
    """As under `python FILE` in its folder."""
    module = ModuleType(_MODULE)
    module.__file__ = str(file)
    with (
        chdir(file.parent),
        patch.multiple(sys, path=[str(file.parent), *sys.path], argv=[str(file)], dont_write_bytecode=True),
    ):
        sys.modules[_MODULE] = module
        invalidate_caches()
        try:
            yield module
        finally:
            packages = {Path(path).parts[0].removesuffix(".py") for path in _own_modules(file)} | {_MODULE}
            for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
                del sys.modules[name]


def _own_modules(file: Path) -> dict[str, Path]:
    """By the path that its name implies: each module imported since the script began that is not installed."""
    names = list(sys.modules)
    found = {}
    new = names[names.index(_MODULE) + 1 :]
    for name in (name for name in new if name.partition(".")[0] in new):
        origin = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if isinstance(origin, str) and origin.endswith(".py") and not is_library(origin) and Path(origin).is_file():
            extension = "/__init__.py" if Path(origin).name == "__init__.py" else ".py"
            found[name.replace(".", "/") + extension] = Path(origin).absolute()
    return found


@contextmanager
def _running(file: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit, Stopped) as error:
        frames = [at for at in traceback.extract_tb(error.__traceback__) if not is_library(at.filename)]
        places = [
            f"{file if at.filename == _MODULE else at.filename}, line {at.lineno}"
            for at in frames
            if "<" not in at.filename
        ]
        place = places[-1] if places else str(file)
        if isinstance(error, Stopped):
            raise InputError(
                f"{place}, would train or save while the network is built, and was stopped. Move that under "
                '`if __name__ == "__main__":`, or into a statement of its own.'
            ) from None
        cause = innermost(error)
        raise InputError(
            f"{place}, failed: {type(cause).__name__}: {str(cause).rstrip('.')}. `network` and `preprocessing` must "
            "be built without training and without arguments; a class or function is called with none."
        ) from error


def _run(script: Script, kept: Sequence[ast.stmt], own: dict[str, Any], seen: Seen) -> tuple[list[ast.stmt], list[str]]:
    """Run the statements. Returns them with what came from data or arguments written out, and notes on that."""
    frozen: list[ast.stmt] = []
    notes: list[str] = []
    outside: set[str] = set()  # names whose values came from there
    future = list(filter(_is_future, kept))
    for one in kept:
        is_definition = isinstance(one, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom)
        before = len(seen.reads)
        frozen.append(one if is_definition else _Values(own, outside).visit(deepcopy(one)))
        exec(compile(ast.Module([*future, one], []), _MODULE, "exec", dont_inherit=True), own)
        if not is_definition and (len(seen.reads) > before or script.reads(one) & outside):
            for name in sorted(script.written(one) & own.keys()):
                outside.add(name)
                if value := _written_out(own[name]):
                    frozen += ast.parse(f"{name} = {value}").body
    if COMMAND_LINE in seen.reads:
        notes.append(
            "The script's command-line arguments were left at their defaults. If you trained with other values, make "
            "those the defaults and wrap again."
        )
    return [
        *future,
        *ast.parse("import argparse, numpy, torch").body,
        *(one for one in frozen if one not in future),
    ], notes


class _Values(ast.NodeTransformer):
    """Writes out an expression such as `len(dataset.classes)` or `args.size`."""

    def __init__(self, own: dict[str, Any], outside: set[str]) -> None:
        self.own, self.outside = own, outside

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Lambda | ast.For | ast.While | ast.With | ast.Expr):
            return node
        if isinstance(node, ast.Call | ast.Attribute | ast.Subscript) and not isinstance(
            getattr(node, "ctx", None), ast.Store
        ):
            names = read(node) - vars(builtins).keys()
            if names and names <= self.outside and not names & {"network", "preprocessing"}:
                with suppress(Exception):
                    copies = {name: deepcopy(self.own[name]) for name in names}  # a call may change its object
                    if value := _written_out(eval(ast.unparse(node), copies)):
                        return ast.parse(value, mode="eval").body
        return self.generic_visit(node)


def _written_out(value: object) -> str:
    """Python for a small plain value, or nothing."""
    if isinstance(value, argparse.Namespace):
        values = {key: _written_out(str(one) if isinstance(one, Path) else one) for key, one in vars(value).items()}
        return f"argparse.Namespace(**{{{', '.join(f'{key!r}: {one}' for key, one in values.items() if one)}}})"
    if isinstance(value, np.ndarray | torch.Tensor):
        inner = _written_out(value.tolist()) if np.prod(value.shape) < _LONGEST_VALUE else ""
        form = "numpy.array({}, '{}')" if isinstance(value, np.ndarray) else "torch.tensor({}, dtype={})"
        return inner and form.format(inner, value.dtype)
    with suppress(ValueError, SyntaxError), np.printoptions(legacy="1.25"):  # NumPy's numbers as Python's
        text = repr(value)
        if len(text) <= _LONGEST_VALUE and ast.literal_eval(text) == value:
            return text
    return ""


def _check_trained(file: Path, script: Script, kept: Sequence[ast.stmt], network: torch.nn.Module, seen: Seen) -> None:
    training = [one.lineno for one in script.statements if script.trains(one)]
    loading = [one.lineno for one in kept if loads_weights(one) and not isinstance(one, ast.FunctionDef | ast.ClassDef)]
    if training and max(loading, default=0) < training[-1]:
        raise InputError(
            f"{file} trains at line {training[-1]}, and `wrap` does not run training. Give the checkpoint that the "
            "training saved with --weights."
        )
    loaded = set(map(id, seen.loaded))
    if random := [name for name, one in network.named_parameters() if id(one) not in loaded]:
        raise InputError(
            f"{file} loads no checkpoint for {listed(random, 3)}, so they would be random or untrained. "
            "Give the checkpoint with --weights."
        )


def _code(statements: Sequence[ast.stmt], packages: set[str]) -> str:
    """As a module of a bundle: it finds the user's other modules there, and reads no weights."""

    class Moved(ast.NodeTransformer):
        def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
            if not node.level and str(node.module).partition(".")[0] in packages:
                node.module = f"scripts.imported.{node.module}"
            return node

        def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
            lines = []
            for one in node.names:
                package = one.name.partition(".")[0]
                lines.append(f"import {'scripts.imported.' * (package in packages)}{ast.unparse(one)}")
                if package in packages and not one.asname:
                    lines.append(f"from scripts.imported import {package}")
            return ast.parse("\n".join(lines)).body

        def visit_keyword(self, node: ast.keyword) -> ast.AST:
            if node.arg == "pretrained" and ast.unparse(node.value) == "True":
                node.value = ast.Constant(False)
            elif node.arg == "weights" and any(one in ast.unparse(node.value) for one in ("IMAGENET", "DEFAULT")):
                node.value = ast.Constant(None)
            return self.generic_visit(node)

    kept = [without_loading(one) for one in statements if not changes_search_path(one)]
    return ast.unparse(Moved().visit(ast.Module(kept, []))) + "\n"
