"""A digest of the weights, prompts and settings that a user's drafter holds, wherever it loaded them from."""

import hashlib
import json
import threading
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from monai_conformal.errors import InputError
from monai_conformal.fingerprints import weight_digest, weight_digests

_MOST_FOREIGN_STEPS = 3  # through a library's objects, which lead on to its caches and loggers
_OF_EVERY_MODULE = vars(torch.nn.Module()).keys() - {"_modules"}
# These tell where and by which release something was loaded.
_OF_THE_MACHINE = ("transformers_version", "_name_or_path", "name_or_path", "_commit_hash", "_from_model_config")


class Holdings:
    """Follows the network's attributes and the globals of the bundle's code, and reads the bundle's `models` folder.

    Args:
        code: the paths of the bundle's Python files.
    """

    def __init__(self, network: torch.nn.Module, root: Path, code: Collection[str]) -> None:
        self._root, self._packages = root, {Path(path).parts[0].removesuffix(".py") for path in code}
        self._seen: dict[int, object] = {}  # it keeps them alive, so that no id is used again
        self._weights: set[int] = set()
        files = (file for file in (root / "models").rglob("*") if _is_the_writers(file, root))
        parts = [
            *self._parts(network, "", 0),
            *(f"{file.relative_to(root).as_posix()} {_digest(file)}" for file in files),
        ]
        self.digest = hashlib.sha256(json.dumps(sorted(parts)).encode()).hexdigest()

    @contextmanager
    def refusing_other_weights(self) -> Iterator[None]:
        """Refuse weights that are loaded only now, since the fingerprint does not know them."""
        thread = threading.get_ident()

        def check(module: torch.nn.Module, _: object) -> None:
            if threading.get_ident() == thread and not self._weights.issuperset(map(id, module.parameters(False))):
                raise InputError(
                    f"The drafter runs a {type(module).__name__} whose weights its fingerprint does not cover. Load it "
                    "in the network's __init__, and keep it as an attribute."
                )

        with register_module_forward_pre_hook(check):
            yield

    def _is_own(self, module: object) -> bool:
        return str(module).partition(".")[0] in self._packages

    def _parts(self, value: Any, name: str, steps: int) -> Iterator[str]:
        """`steps` counts the library objects on the way. Their plain attributes vary with the library's release."""
        if isinstance(value, str | Path | bytes | int | float | None):
            yield from self._plain(value, name, is_own=not steps)
            return
        if id(value) in self._seen or steps > _MOST_FOREIGN_STEPS:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            self._weights.add(id(value))
            yield weight_digest("", value)
        elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
            yield hashlib.sha256(value.tobytes()).hexdigest()
        elif isinstance(value, set | frozenset):
            yield from self._parts(sorted(one for one in value if isinstance(one, str)), name, steps)
        elif isinstance(value, dict | list | tuple | np.ndarray):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self._parts(item, f"{name}.{key}", steps)
        elif isinstance(value, FunctionType | ModuleType | type):
            yield from self._of_code(value, name)
        else:
            yield from self._of_object(value, name, steps)

    def _plain(self, value: object, name: str, is_own: bool) -> Iterator[str]:
        """A path stands for what it holds, which may be read only later, or by a runtime other than torch."""
        if isinstance(value, str | Path):
            path = Path(value)
            with suppress(OSError, ValueError):
                if (path.is_absolute() or (is_own and path.suffix)) and path.is_file():
                    yield _digest(path)
                    return
                if is_own and path.is_absolute() and path.is_dir() and not self._root.is_relative_to(path.resolve()):
                    yield from (f"{one.name} {_digest(one)}" for one in path.iterdir() if _is_the_writers(one, path))
                    return
            value = str(value).replace(str(self._root), "")
        if is_own and not name.endswith("device"):
            yield f"{name} {value!r}"

    def _of_code(self, value: FunctionType | ModuleType | type, name: str) -> Iterator[str]:
        if not self._is_own(value.__name__ if isinstance(value, ModuleType) else value.__module__):
            return
        if isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            yield from self._parts([cells, value.__defaults__, _public(value.__globals__)], name, 0)
        else:
            yield from self._parts([_public(vars(value)), getattr(value, "__bases__", ())], name, 0)

    def _of_object(self, value: Any, name: str, steps: int) -> Iterator[str]:
        kind = type(value)
        if isinstance(value, torch.nn.Module):
            if not self._weights.issuperset(own := [*map(id, value.parameters()), *map(id, value.buffers())]):
                self._weights.update(own)
                yield from weight_digests(value.eval())
        elif any(base.__module__.startswith("transformers.") for base in kind.__mro__):
            yield from _of_transformers(value)
        attributes = {key: one for key, one in getattr(value, "__dict__", {}).items() if key not in _OF_EVERY_MODULE}
        if self._is_own(kind.__module__) or isinstance(value, SimpleNamespace | Namespace):
            yield from self._parts([attributes, kind], name, 0)
        elif isinstance(value, torch.nn.Module):  # its layers may nest to any depth, and its other tensors are caches
            others = {key: one for key, one in attributes.items() if not isinstance(one, torch.Tensor)}
            yield from self._parts(others, name, max(steps, 1))
        elif isinstance(value, MethodType):
            yield from self._parts(value.__self__, name, steps)
        elif not kind.__module__.startswith("logging"):
            yield from self._parts(attributes, name, steps + 1)


def _public(names: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in names.items() if name == "__init__" or not name.startswith(("__", "_abc"))}


def _of_transformers(value: Any) -> Iterator[str]:
    """A model's config, the defaults of `generate`, a processor's sizes, a vocabulary or a chat template."""
    if template := getattr(value, "chat_template", None):
        yield json.dumps(template, sort_keys=True)
    if hasattr(value, "get_vocab"):
        whole = hasattr(value, "backend_tokenizer")
        yield value.backend_tokenizer.to_str() if whole else json.dumps(value.get_vocab(), sort_keys=True)
    elif describe := getattr(value, "to_diff_dict", None) or getattr(value, "to_dict", None):
        yield json.dumps(_portable(describe()), sort_keys=True, default=lambda other: type(other).__name__)


def _portable(settings: Any) -> Any:
    if not isinstance(settings, Mapping):
        return settings
    return {str(key): _portable(value) for key, value in settings.items() if key not in _OF_THE_MACHINE}


def _is_the_writers(file: Path, root: Path) -> bool:
    """Not a gate that is kept beside the weights, since that names the fingerprint."""
    if not file.is_file() or any(part.startswith(".") for part in file.relative_to(root).parts):
        return False
    with file.open("rb") as opened:
        return not b"".join(opened.read(64).split()).startswith((b'{"format":"gate"', b'{"format":"calibration"'))


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
