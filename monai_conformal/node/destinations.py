"""Where reports go, as the node file gives it."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated

from pydantic import Field

from monai_conformal.node.addresses import Host, Title
from monai_conformal.settings import Settings


class Destination(Settings):
    ae_title: Title
    host: Host
    port: Annotated[int, Field(ge=1, le=65535)]

    def __str__(self) -> str:
        return f"{self.ae_title} at {self.host}:{self.port}"


def by_name(destinations: Sequence[Destination]) -> dict[str, Destination]:
    """The ledger knows a destination by its AE title, so that waiting reports follow a corrected address."""
    titles = [destination.ae_title for destination in destinations]
    return {(one.ae_title if titles.count(one.ae_title) == 1 else str(one)): one for one in destinations}


def outgoing(
    destinations: Mapping[str, Destination], files: dict[str, Path]
) -> tuple[dict[str, Path], list[tuple[str, str]]]:
    """A report's files by kind, and each (destination, kind) to send."""
    return files, list(product(destinations, ("sr", "picture")))
