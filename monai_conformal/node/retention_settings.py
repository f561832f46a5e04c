"""The node file's key `retention`."""

import re
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import BeforeValidator

from monai_conformal.settings import Settings

_MOST_DAYS = 36_500


def _days(value: object) -> float | str:
    text = str(value).lower().replace(" ", "").replace(",", ".")
    with suppress(ValueError):
        if text == "forever":
            return text
        if 0 < float(text) <= _MOST_DAYS and not re.fullmatch(r"[1-9]\d*\.\d{3}", text):  # 1,000 is not one day
            return float(text)
    raise ValueError(f"{value!r} is not a number of days above 0 and up to {_MOST_DAYS}. Write it like 30, or forever")


class Retention(Settings):
    days: Annotated[float | Literal["forever"], BeforeValidator(_days)] = 30
