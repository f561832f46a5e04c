"""The error that users are meant to read."""

import traceback
from collections.abc import Iterable
from pathlib import Path


class InputError(ValueError):
    """The error that is raised for bad input, such as an invalid policy, table or file.

    It is a `ValueError`. The message names the file and the row or key, and says what to do.
    """


def refuse_newer(source: object, version: object, newest: int) -> None:
    if isinstance(version, int) and version > newest:
        raise InputError(
            f"{source} has format version {version}, and this release reads up to {newest}. Upgrade monai-conformal."
        )


def kind_and_place(error: BaseException) -> str:
    """An unforeseen error without its text, which may quote a patient's data."""
    places = [f" in {Path(at.filename).name}, line {at.lineno}" for at in traceback.extract_tb(error.__traceback__)]
    return type(error).__name__ + "".join(places[-1:])


def by_position(row: int) -> str:
    """How a message names a case that has no row in a table."""
    return f"case {row}"


def listed(items: Iterable[object], most: int = 5) -> str:
    """The first few items for a message, and how many more there are."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def untrained(weights: object) -> InputError:
    """For a bundle that comes with a train config, and whose file of weights is missing."""
    return InputError(
        f"{weights} is missing, so the bundle has no weights. Train it in a copy of its folder, as its docs/README.md "
        "describes: python -m monai.bundle run --config_file configs/train.yaml --dataset_dir DATA"
    )
