"""The geometry of the dashboard's small charts. Templates draw them as SVG, in a box of 100 by 100."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor

from monai_conformal.node.schema import DAY, Record
from monai_conformal.stats.metrics import binomial_interval


@dataclass(frozen=True)
class Rate:
    """A share with its 95% interval, and the bound promised for it: a floor for coverage, otherwise a ceiling."""

    count: int
    of: int
    low: float
    high: float
    breaks_promise: bool

    @property
    def share(self) -> float:
        return self.count / self.of


def rate(share: Record | None, promised: float | None, is_floor: bool = False) -> Rate | None:
    if not (share and share["of"]):
        return None
    low, high = binomial_interval(share["count"], share["of"])
    is_broken = promised is not None and (high < promised if is_floor else low > promised)
    return Rate(share["count"], share["of"], low, high, is_broken)


def rate_axis(rates: Sequence[Rate | None], promised: float | None) -> tuple[float, float]:
    """In tenths, wide enough for every interval and the promise."""
    ends = [end for one in rates if one for end in (one.low, one.high)] + ([promised] if promised else [])
    low = min(floor(min(ends, default=0) * 10), 9)
    return low / 10, max(ceil(max(ends, default=1) * 10), low + 1) / 10


def every_period(periods: Sequence[Record], step: int, count: int) -> list[Record]:
    """With those that had no case, so that the axis is one of time."""
    known, last = {one["start"]: one for one in periods}, int(time.time() // DAY) - step + 1
    starts = [(last - step * back) * DAY for back in reversed(range(count))]
    return [known.get(start, {"start": start, "cases": 0, "coverage": None, "findings": {}}) for start in starts]


def evidence_line(path: Sequence[Record], log_level: float) -> str:
    """A martingale's points, with 1 at a height of 60 and the alarm's level at 15. Those far off stay at the edge."""
    last = max((point["number"] for point in path), default=1) or 1

    def height(log_value: float) -> float:
        return min(max(15 + 45 * (1 - log_value / log_level), 1), 99)

    return " ".join(f"{100 * point['number'] / last:.1f},{height(point['log_value']):.1f}" for point in path)
