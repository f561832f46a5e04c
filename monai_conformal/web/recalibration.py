"""The page on which a calibration is proposed, compared with the one in use, and switched to."""

from functools import partial

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import RedirectResponse

from monai_conformal.errors import InputError
from monai_conformal.node.monitoring.calibrations import check_in_use, list_calibrations
from monai_conformal.node.monitoring.rates import EVERYONE
from monai_conformal.node.monitoring.state import find_monitor
from monai_conformal.node.recalibration.changes import Change, UnacceptedError, carry_out, planned
from monai_conformal.node.recalibration.comparison import DRAFTS, case_rows, promise_rows
from monai_conformal.node.recalibration.proposal import calibrating_share, propose
from monai_conformal.node.recalibration.shortfalls import TooFewCasesError, shortfalls
from monai_conformal.web.pages import page
from monai_conformal.web.site import Form, Visit, Visitor, field

routes = APIRouter()

_FOR_TABLES = {
    "promise_rows": promise_rows,
    "case_rows": case_rows,
    "shortfalls": shortfalls,
    "calibrating_share": calibrating_share,
    "in_front": (EVERYONE, DRAFTS),
}


@routes.get("/calibrations")
def recalibration(visit: Visitor) -> Response:
    return _calibrations(visit)


@routes.post("/calibrations")
def recalibrate(visit: Visitor, form: Form) -> Response:
    visit.require("admin")
    engine, model, action = visit.site.ledger.engine, field(form, "model"), field(form, "action")
    if action not in ("propose", "switch", "back"):
        raise HTTPException(400, "The form is incomplete. Open the page again.")
    try:
        check_in_use(find_monitor(engine, model), field(form, "seen"))
        if action == "propose":
            return RedirectResponse(f"/calibrations#c{propose(engine, model, visit.user.login)}", 303)
        change = planned(engine, model, field(form, "calibration") if action == "switch" else None)
        check_in_use(find_monitor(engine, model), field(form, "seen"))  # the plan must start from it too
        try:
            carry_out(engine, change, visit.user.login, field(form, "accepted"))
        except UnacceptedError:
            return _question(visit, change, is_stale=bool(field(form, "accepted")))
    except TooFewCasesError as refusal:
        return _calibrations(visit, 422, refusal.reason, refusal)
    except InputError as error:
        return _calibrations(visit, 422, str(error))
    return RedirectResponse("/calibrations", 303)


def _question(visit: Visit, change: Change, is_stale: bool) -> Response:
    problem = "Nothing was changed: what would be lost is no longer what you were shown." * is_stale
    return page(visit, "switch", 409, problem=problem, change=change, **_FOR_TABLES)


def _calibrations(
    visit: Visit, status: int = 200, problem: str = "", refusal: TooFewCasesError | None = None
) -> Response:
    engine = visit.site.ledger.engine
    values = {"calibrations_of": partial(list_calibrations, engine), "planned": partial(planned, engine)}
    in_use = visit.site.queries.calibration
    return page(
        visit, "calibrations", status, problem=problem, refusal=refusal, calibration_of=in_use, **values, **_FOR_TABLES
    )
