"""The journal of an unfinished run, from which `--resume` continues. It holds scores, and no name or identifier.

`--resume` refuses another model, kind of device, policy, label table, key or dropout setting, and a scored file that
has changed or is gone. It scores added files and changed masks. The folder may move, and the number of processes may
change.
"""

import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TextIO

from filelock import FileLock, Timeout

from monai_conformal.errors import InputError
from monai_conformal.files import PRIVATE_FILE

_FORMAT = 1
START_OVER = "or start over without --resume"


class ScoredRow(NamedTuple):
    """A case's numbers, and a digest of the files that gave them. A true mask adds its digest and its cells."""

    content: str
    values: list[float]
    mask: str = ""
    label: Sequence[float | str] = ()


class Journal:
    """A JSON line for the run's settings, then one per case. `scored` has those of this run and of earlier ones."""

    def __init__(self, file: TextIO, scored: dict[str, ScoredRow]) -> None:
        self._file = file
        self.scored = scored

    def add(self, case: str, scored: ScoredRow) -> None:
        self.scored[case] = scored
        # As text, since JSON has no NaN. The line break comes first, to end a line that a crash has cut short.
        truth = [scored.mask, scored.label] if scored.mask else []
        self._file.write("\n" + json.dumps([case, scored.content, list(map(repr, scored.values)), *truth]))
        self._file.flush()


@contextmanager
def open_journal(out: Path, settings: Mapping[str, object], resume: bool) -> Iterator[Journal]:
    """It is removed once the block has succeeded. `settings` are named as a message should name them."""
    path = out.with_name(f"{out.name}.unfinished")
    earlier = path.with_name(f"{path.name}.earlier")
    first_line = {"version of its format": _FORMAT, **settings}
    with _locked(out):
        scored = _read(path, first_line) if resume else {}
        if not resume and path.exists():
            _set_aside(path, earlier)
        succeeded = False
        try:
            path.touch(PRIVATE_FILE)
            with path.open("a" if scored else "w", encoding="utf-8") as file:
                if not scored:
                    file.write(json.dumps(first_line))
                yield Journal(file, scored)
            succeeded = True
            earlier.unlink(missing_ok=True)
        finally:
            if succeeded or not scored:
                path.unlink(missing_ok=True)


def _set_aside(path: Path, earlier: Path) -> None:
    """A forgotten --resume must not cost days of scoring. Of several unfinished runs, the longest is kept."""
    if earlier.exists() and earlier.stat().st_size > path.stat().st_size:
        path.unlink()
    else:
        path.replace(earlier)
    warnings.warn(
        f"Starting over. To continue the interrupted run instead, stop this one, rename {earlier} to {path.name} and "
        "add --resume.",
        stacklevel=3,
    )


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    path = out.with_name(f".{out.name}.lock")
    lock = FileLock(path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing {out}. Wait for it, or give another --out.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows can't remove an open file
            path.unlink()
        lock.release()


def _read(path: Path, settings: Mapping[str, object]) -> dict[str, ScoredRow]:
    if not path.exists() or not path.stat().st_size:
        warnings.warn(f"There is no {path} to continue, so everything is scored.", stacklevel=2)
        return {}
    scored = {}
    with path.open("rb") as file:
        try:
            earlier = dict(json.loads(file.readline()))
        except (ValueError, TypeError):
            raise InputError(f"{path} is damaged. Restore it, {START_OVER}.") from None
        if changed := [name for name, value in settings.items() if earlier.get(name) != value]:
            raise InputError(
                f"{path} is from a run with another {' and another '.join(changed)}. Repeat that run's command, "
                f"{START_OVER}."
            )
        for line in file:
            with suppress(ValueError, TypeError):  # cut short, so its case is scored again
                case, content, values, *truth = json.loads(line)
                scored[case] = ScoredRow(content, list(map(float, values)), *truth)
    return scored


def names_digest(files: Iterable[Path], folder: Path) -> str:
    """The same wherever the folder is mounted."""
    return hashlib.sha256(b"\0".join(os.fsencode(file.relative_to(folder)) for file in files)).hexdigest()[:32]
