"""While a user's code runs: what it reads, and a stop before it trains or saves."""

import argparse
import os
import site
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch

_LIBRARIES = (sys.prefix + "/lib", sys.base_prefix + "/lib", *site.getsitepackages(), site.getusersitepackages())
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/")
COMMAND_LINE, INTERNET = "the command line", "from the internet"


class Stopped(BaseException):
    """No `except Exception` in the user's code can swallow it."""


@dataclass
class Seen:
    reads: list[str] = field(default_factory=list)  # files and folders other than code
    loaded: list[torch.Tensor] = field(default_factory=list)  # parameters that a checkpoint has filled


_watching: list[Seen] = []


def is_library(path: str) -> bool:
    return "site-packages" in path or path.startswith((*_LIBRARIES, str(Path(__file__).parents[2]) + os.sep))


@cache
def _install_hook() -> None:
    """Python can't remove such a hook, so there is one, which is idle between uses."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _watching and event in ("open", "os.listdir", "os.scandir") and isinstance(arguments[0], str | Path):
            path = str(Path(arguments[0]).absolute())
            is_import = sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
            if not (is_import or is_library(path) or path.startswith(_SYSTEM) or path.endswith(".py")):
                _watching[-1].reads.append(path)
        elif _watching and event == "socket.connect":
            _watching[-1].reads.append(INTERNET)

    sys.addaudithook(hook)


@contextmanager
def watched() -> Iterator[Seen]:
    """Arguments take their defaults, since ours are not the script's."""
    seen, load = Seen(), torch.nn.Module._load_from_state_dict

    def stop(*_: object, **__: object) -> NoReturn:
        raise Stopped

    def defaults(parser: argparse.ArgumentParser, *_: object, **__: object) -> Any:
        seen.reads.append(COMMAND_LINE)
        for action in parser._actions:
            action.required = False
        return parse(parser, [])

    def loading(module: torch.nn.Module, state: Any, prefix: str, *others: Any) -> None:
        load(module, state, prefix, *others)
        seen.loaded += [one for name, one in module.named_parameters(recurse=False) if prefix + name in state]

    parse = argparse.ArgumentParser.parse_known_args
    _install_hook()
    with ExitStack() as stack:
        for name in ("torch.autograd.backward", "torch.save"):
            stack.enter_context(patch(name, stop))
        stack.enter_context(patch("argparse.ArgumentParser.parse_known_args", defaults))
        stack.enter_context(patch("torch.nn.Module._load_from_state_dict", loading))
        _watching.append(seen)
        stack.callback(_watching.pop)
        yield seen
