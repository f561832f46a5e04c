"""Blocks of a picture, placed first and painted once: a picture for each nested block would take twice as long."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from PIL import Image


class Lettering(NamedTuple):
    """Ink through a mask, on a fill."""

    mask: Image.Image
    ink: str
    fill: str

    @property
    def width(self) -> int:
        return self.mask.width

    @property
    def height(self) -> int:
        return self.mask.height


class Panel(NamedTuple):
    """Parts on a fill, each with its left and top. They lie within it, and none overlaps another."""

    width: int
    height: int
    fill: str
    parts: Sequence[tuple["Block", int, int]] = ()


Block: TypeAlias = Image.Image | Lettering | Panel


def painted(block: Lettering | Panel) -> Image.Image:
    picture = Image.new("RGB", (block.width, block.height), block.fill)
    _paint(picture, block, 0, 0, block.fill)
    return picture


def _paint(picture: Image.Image, block: Block, left: int, top: int, beneath: str) -> None:
    if isinstance(block, Image.Image):
        picture.paste(block, (left, top))
        return
    if block.fill != beneath:
        picture.paste(block.fill, (left, top, left + block.width, top + block.height))
    if isinstance(block, Panel):
        for part, across, down in block.parts:
            _paint(picture, part, left + across, top + down, block.fill)
    elif inked := block.mask.getbbox():
        picture.paste(block.ink, (left + inked[0], top + inked[1]), block.mask.crop(inked))
