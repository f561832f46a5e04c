"""The pages on whether the promise holds: coverage, alarms and recalibration."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, floor
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import RedirectResponse

from monai_conformal.errors import InputError
from monai_conformal.node.monitoring.calibrations import list_calibrations, roll_back, switch
from monai_conformal.node.monitoring.rates import Quoted, live_figures
from monai_conformal.node.monitoring.recalibration import comparison_lines, propose
from monai_conformal.node.monitoring.state import MartingaleStep, martingale_path, monitoring_status
from monai_conformal.stats.metrics import mean_interval
from monai_conformal.tasks.records import QUOTED_AS_GAIN
from monai_conformal.web.pages import page
from monai_conformal.web.site import Form, Visit, Visitor, field

routes = APIRouter()

_PERIODS = 13


@dataclass(frozen=True)
class Rate:
    """A share with its 95% interval, and whether all of that interval is past the promise."""

    count: float
    of: int
    low: float
    high: float
    breaks_promise: bool
    is_mean: bool

    @property
    def share(self) -> float:
        return self.count / self.of


def rate(quoted: Quoted, promised: float | None, is_floor: bool = False, squares: float | None = None) -> Rate | None:
    """A loss that is not just 0 or 1 comes with the sum of its `squares`."""
    total, of = round(quoted.total, 6), quoted.of
    if not of:
        return None
    low, high = mean_interval(total, of, squares)
    is_broken = promised is not None and (high < promised if is_floor else low > promised)
    return Rate(total, of, low, high, is_broken, squares is not None)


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
    figures = live_figures(visit.site.ledger.engine, model or names[0], _PERIODS * step, step) if names else None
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
    functions = {"rate": rate, "rate_axis": rate_axis, "calibration_of": visit.site.queries.calibration}
    return page(visit, "coverage", 200, monitors=status, structure=structure, **values, **functions)


@routes.get("/alarms")
def alarms(visit: Visitor) -> Response:
    path_of = partial(martingale_path, visit.site.ledger.engine)
    return page(visit, "alarms", path_of=path_of, evidence_line=evidence_line)


@routes.get("/calibrations")
def recalibration(visit: Visitor) -> Response:
    return _calibrations(visit)


@routes.post("/calibrations")
def recalibrate(visit: Visitor, form: Form) -> Response:
    visit.require("admin")
    engine, model, user = visit.site.ledger.engine, field(form, "model"), visit.user.login
    try:
        if not any(one.in_use and one.id == field(form, "seen") for one in list_calibrations(engine, model)):
            raise InputError("Nothing was changed: somebody has switched the calibration since you opened the page.")
        match field(form, "action"):
            case "propose":
                propose(engine, model, user)
            case "switch":
                switch(engine, model, field(form, "calibration"), user)
            case "back":
                roll_back(engine, model, user)
    except InputError as error:
        return _calibrations(visit, 422, str(error))
    return RedirectResponse("/calibrations", 303)


def _calibrations(visit: Visit, status: int = 200, problem: str = "") -> Response:
    known = partial(list_calibrations, visit.site.ledger.engine)
    values = {"calibrations_of": known, "calibration_of": visit.site.queries.calibration, "lines_of": comparison_lines}
    return page(visit, "calibrations", status, problem=problem, **values)
