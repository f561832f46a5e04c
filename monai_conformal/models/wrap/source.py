"""What a bundle is made from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from monai.transforms import Compose


@dataclass
class Source:
    """`files` go into the bundle's scripts/. `reference` gives the source's own input for an image's file.

    `text` is searched for signs of the task and of the kind of files. `notes` are for the user.
    """

    name: str
    network: torch.nn.Module
    preprocessing: Compose
    reference: Callable[[str], Any]
    files: dict[str, str]
    inferer: Any = None
    text: str = ""
    classes: tuple[str, ...] = ()
    task: str | None = None
    notes: list[str] = field(default_factory=list)
