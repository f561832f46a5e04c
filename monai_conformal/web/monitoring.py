"""The pages on whether the promise holds: coverage, alarms and recalibration."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import RedirectResponse
from sqlalchemy import select

from monai_conformal.errors import InputError
from monai_conformal.node.monitoring.comparison_text import comparison_lines
from monai_conformal.node.monitoring.figures import live_figures
from monai_conformal.node.monitoring.recalibrating import propose
from monai_conformal.node.monitoring.state import martingale_path, monitoring_status
from monai_conformal.node.monitoring.switching import list_calibrations, roll_back, switch
from monai_conformal.node.schema import calibrations, monitors
from monai_conformal.web.charts import every_period, evidence_line, rate, rate_axis
from monai_conformal.web.rendering import page
from monai_conformal.web.site import Form, Visit, Visitor, field

routes = APIRouter()

_PERIODS = 13


@routes.get("/coverage")
def coverage(
    visit: Visitor, model: str = "", finding: str = "", step: Annotated[int, Query(ge=1, le=91)] = 7
) -> Response:
    """`step` is the days in a period."""
    status = monitoring_status(visit.site.engine)
    names = [one["model"] for one in status]
    if model and model not in names:
        raise HTTPException(404)
    figures = live_figures(visit.site.engine, model or names[0], _PERIODS * step, step) if names else None
    if figures and finding not in figures["findings"]:
        finding = next(iter(figures["findings"]), "")
    for group in figures["groups"] if figures else ():
        group["periods"] = every_period(group["periods"], step, _PERIODS)
    values = {"figures": figures, "finding": finding, "step": step, "periods": _PERIODS}
    return page(visit, "coverage", monitors=status, rate=rate, rate_axis=rate_axis, **values)


@routes.get("/alarms")
def alarms(visit: Visitor) -> Response:
    return page(visit, "alarms", path_of=partial(martingale_path, visit.site.engine), evidence_line=evidence_line)


@routes.get("/calibrations")
def recalibration(visit: Visitor) -> Response:
    return _calibrations(visit)


@routes.post("/calibrations")
def recalibrate(visit: Visitor, form: Form) -> Response:
    visit.require("admin")
    engine, model, user = visit.site.engine, field(form, "model"), visit.user.login
    try:
        if not any(one["in_use"] and one["id"] == field(form, "seen") for one in list_calibrations(engine, model)):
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
    known = partial(list_calibrations, visit.site.engine)
    switched = select(monitors.c.model).join(calibrations).where(calibrations.c.id == monitors.c.calibration)
    can_go_back = [row.model for row in visit.site.rows(switched.where(calibrations.c.replaced.is_not(None)))]
    values = {"calibrations_of": known, "lines_of": comparison_lines, "can_go_back": can_go_back}
    return page(visit, "calibrations", status, problem=problem, **values)
