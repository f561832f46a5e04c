"""How a long loop shows how far it has come."""

from collections.abc import Callable, Iterable
from typing import Any

# Wraps the loop, given its description and length.
Progress = Callable[[Iterable[Any], str, int], Iterable[Any]]


def quietly(items: Iterable[object], description: str, total: int) -> Iterable[object]:
    return items
