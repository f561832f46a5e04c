"""The pages on whether the promise holds: coverage and alarms."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, floor
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response

from monai_conformal.node.monitoring.rates import Quoted, live_figures, loss_heading, loss_title
from monai_conformal.node.monitoring.state import MartingaleStep, martingale_path, monitoring_status
from monai_conformal.node.monitoring.verdicts import WORST_FIRST, live_promises, standings
from monai_conformal.stats.metrics import mean_interval
from monai_conformal.tasks.records import QUOTED_AS_GAIN
from monai_conformal.web.pages import page
from monai_conformal.web.site import Visitor

routes = APIRouter()

_PERIODS = 13


@dataclass(frozen=True)
class Rate:
    """A share with its 95% interval."""

    count: float
    of: int
    low: float
    high: float
    is_mean: bool

    @property
    def share(self) -> float:
        return self.count / self.of


def rate(quoted: Quoted, squares: float | None = None) -> Rate | None:
    """A loss that is not just 0 or 1 comes with the sum of its `squares`."""
    total, of = round(quoted.total, 6), quoted.of
    if not of:
        return None
    return Rate(total, of, *mean_interval(total, of, squares), squares is not None)


def rate_axis(rates: Sequence[Rate | None], promised: float | None) -> tuple[float, float]:
    """In tenths, wide enough for every interval and the promise."""
    ends = [end for one in rates if one for end in (one.low, one.high)] + ([promised] if promised else [])
    low = min(floor(min(ends, default=0) * 10), 9)
    return low / 10, max(ceil(max(ends, default=1) * 10), low + 1) / 10


def evidence_line(path: Sequence[MartingaleStep], log_level: float) -> str:
    """A martingale's points, with 1 at a height of 60 and the alarm's level at 15. Those far off stay at the edge."""
    last = max((point.number for point in path), default=1) or 1

    def height(log_value: float) -> float:
        return min(max(15 + 45 * (1 - log_value / log_level), 1), 99)

    return " ".join(f"{100 * point.number / last:.1f},{height(point.log_value):.1f}" for point in path)


@routes.get("/coverage")
def coverage(
    visit: Visitor,
    model: str = "",
    finding: str = "",
    structure: str = "",
    step: Annotated[int, Query(ge=1, le=91)] = 7,
) -> Response:
    """`step` is the days in a period."""
    status = monitoring_status(visit.site.ledger.engine)
    names = [one["model"] for one in status]
    if model and model not in names:
        raise HTTPException(404)
    live = {name: live_figures(visit.site.ledger.engine, name, _PERIODS * step, step) for name in names}
    in_use = {one["model"]: visit.site.queries.calibration(one["calibration"]) for one in status}
    judged = standings([it for one in status for it in live_promises(in_use[one["model"]], live[one["model"]], one)])
    figures = live[model or names[0]] if names else None
    if figures and finding not in figures.findings:
        finding = next(iter(figures.findings), "")
    if figures and structure not in figures.structures:
        structure = next(iter(figures.structures), "")
    columns = [
        (loss, 1 - limit if limit and loss.name in QUOTED_AS_GAIN else limit, loss.name in QUOTED_AS_GAIN)
        for loss, limit in (figures.limits.items() if figures else ())
        if loss.finding in (None, finding) and loss.structure in (None, structure)
    ]
    values = {"figures": figures, "finding": finding, "columns": columns, "step": step, "periods": _PERIODS}
    counts = Counter(judged.values())
    verdicts = {
        "judged": judged,
        "counts": {standing: counts[standing] for standing in WORST_FIRST if counts[standing]},
        "standing_of": {(one.model, one.group, one.loss, one.of_class): standing for one, standing in judged.items()},
    }
    functions = {"rate": rate, "rate_axis": rate_axis, "loss_heading": loss_heading, "loss_title": loss_title}
    return page(
        visit, "coverage", 200, monitors=status, in_use=in_use, structure=structure, **values, **verdicts, **functions
    )


@routes.get("/alarms")
def alarms(visit: Visitor) -> Response:
    path_of = partial(martingale_path, visit.site.ledger.engine)
    return page(visit, "alarms", path_of=path_of, evidence_line=evidence_line)
