"""The error that users are meant to read."""

from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the file, the row or key, and the cure."""


def listed(items: Iterable[object], most: int = 5) -> str:
    """The first few items for a message, and how many more there are."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
