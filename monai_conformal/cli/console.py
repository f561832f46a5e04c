"""Messages and progress go to standard error; results to `--out` or standard output."""

import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from monai_conformal.errors import InputError

_Item = TypeVar("_Item")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def progress(items: Iterable[_Item], description: str, total: int | None = None) -> Iterable[_Item]:
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total, console=Console(stderr=True))


def check_out(out: Path | None, *inputs: Path) -> None:
    """Refuse, before any work is done, an `--out` that would replace an input."""
    if out and out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise InputError(f"--out would replace the input {out}. Give another file name.")


def write_lines(records: Iterable[Mapping[str, object]], out: Path | None) -> None:
    write_output((json.dumps(record, allow_nan=False) + "\n" for record in records), out)


def write_output(lines: Iterable[str], out: Path | None) -> None:
    from monai_conformal.files import replacing

    if out is None:
        sys.stdout.writelines(lines)
        return
    with replacing(out) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(lines)
