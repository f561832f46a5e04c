"""Text on a picture: wrapped to a width, in any script, on any machine."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import groupby

from PIL import Image, ImageDraw, ImageFont

from monai_conformal.reports.values import printable

# Pillow's own font has little beyond ASCII. Other characters come from the first of these that is installed.
INSTALLED_FONTS = (
    "DejaVuSans.ttf",
    "NotoSans-Regular.ttf",
    "NotoSansCJK-Regular.ttc",
    "DroidSansFallbackFull.ttf",
    "Arial Unicode.ttf",
    "arial.ttf",
    "msgothic.ttc",
)
_BUILT_IN = ""
_SPELLINGS = {"≥": ">=", "≤": "<=", "–": "-", "—": "-", "−": "-", "×": "x", "α": "alpha", "ß": "ss"}
_LONGEST_KEPT = 1000
_NO_CHARACTER = "\U0010ffff"


def line_height(size: int) -> int:
    return round(size * 1.35)


def paragraph(text: str, size: int, width: int) -> Image.Image:
    """A mask of the text, `width` wide and as high as it needs. It may be shared, so don't draw on it."""
    return (_kept if len(text) <= _LONGEST_KEPT else _drawn)(text, size, width)


def _drawn(text: str, size: int, width: int) -> Image.Image:
    lines = list(_wrapped("".join(map(_drawable, unicodedata.normalize("NFC", printable(text)))), size, width))
    mask = Image.new("L", (width, line_height(size) * len(lines)))
    for row, line in enumerate(lines):
        left = 0.0
        for word in line:
            shape, advance = _word(word, size)
            mask.paste(255, (round(left), row * line_height(size)), shape)
            left += advance + _advance(" ", size)
    return mask


_kept = lru_cache(maxsize=128)(_drawn)  # headings and promises come again in the next report


def _wrapped(text: str, size: int, width: int) -> Iterator[list[str]]:
    line: list[str] = []
    used = 0.0
    for word in (piece for whole in text.split() for piece in _pieces(whole, size, width)):
        advance = _word(word, size)[1]
        if line and used + advance > width:
            yield line
            line, used = [], 0.0
        line.append(word)
        used += advance + _advance(" ", size)
    yield line


def _pieces(word: str, size: int, width: int) -> Iterator[str]:
    """A word, in parts if it is wider than a line."""
    start, used = 0, 0.0
    for index, char in enumerate(word):
        used += _advance(char, size)
        if used > width - size / 2 and index > start:
            yield word[start:index]
            start, used = index, _advance(char, size)
    yield word[start:]


@lru_cache(maxsize=4096)
def _word(word: str, size: int) -> tuple[Image.Image, float]:
    """Its mask and width. Drawing is the slow part of a report, and most words come again in the next."""
    runs = [(_font(name or _BUILT_IN, size), "".join(chars)) for name, chars in groupby(word, _font_name)]
    mask = Image.new("L", (round(sum(font.getlength(run) for font, run in runs)) + size, line_height(size)))
    left = 0.0
    for font, run in runs:
        ImageDraw.Draw(mask).text((left, size), run, 255, font, anchor="ls")
        left += font.getlength(run)
    return mask, left


@lru_cache(maxsize=4096)
def _advance(char: str, size: int) -> float:
    return size * 0.33 if char == " " else _font(_font_name(char) or _BUILT_IN, size).getlength(char)


def _drawable(char: str) -> str:
    """A character that no font has loses its accent or is spelled as its number, so that names stay distinct."""
    if char.isspace() or _font_name(char) is not None:
        return char
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", char))
    return _SPELLINGS.get(char) or (plain if plain.isascii() else f"[U+{ord(char):04X}]")


@lru_cache(maxsize=4096)
def _font_name(char: str) -> str | None:
    for name in (_BUILT_IN, *INSTALLED_FONTS):
        if _is_installed(name) and _glyph(name, char) != _glyph(name, _NO_CHARACTER):
            return name
    return None


def _glyph(name: str, char: str) -> bytes:
    mask = Image.new("L", (32, 32))
    ImageDraw.Draw(mask).text((8, 0), char, 255, _font(name, 20))
    return mask.tobytes()


@cache
def _is_installed(name: str) -> bool:
    with suppress(OSError):
        return bool(_font(name, 20))
    return False


@cache
def _font(name: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
