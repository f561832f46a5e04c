"""The pages that list studies: triage, the review queue, all studies, deliveries and actions."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response

from monai_conformal.node.monitoring.drift import alarm_scopes
from monai_conformal.node.monitoring.labels import waiting
from monai_conformal.node.status import find_studies, overview
from monai_conformal.node.store.actions import recent_actions
from monai_conformal.node.store.dashboard import MOST_COUNTED, PAGE, StudySummary
from monai_conformal.node.store.presence import live_processes
from monai_conformal.node.store.schema import LARGEST_NUMBER
from monai_conformal.web.pages import page
from monai_conformal.web.site import Before, Form, Visit, Visitor, field

routes = APIRouter()

_Days = Annotated[int, Query(ge=1, le=366)]
_TRIAGE = (
    "ruled_in",
    "missed",
    "no_result",
    "in_alarm",
    "undetermined",
    "measured",
    "drafted",
    "verified",
    "ruled_out",
)
_REVIEW = ("drafts", "labels")
_BESIDE_OTHERS = 15


@routes.get("/")
def triage(visit: Visitor, days: _Days = 7, only: str = "", before: Before = LARGEST_NUMBER) -> Response:
    state = overview(visit.site.ledger.engine, ())
    return _lists(visit, "triage", _TRIAGE, days, only, before, queue=state["queue"], failed=state["failed"])


@routes.get("/review")
def review_queue(visit: Visitor, days: _Days = 30, only: str = "", before: Before = LARGEST_NUMBER) -> Response:
    return _lists(visit, "review", _REVIEW, days, only, before)


@routes.get("/review/drawn")
def drawn(visit: Visitor) -> Response:
    """The oldest only, since each waits for those before it."""
    due = {(one.case.study, one.model): one for one in waiting(visit.site.ledger.engine, most=PAGE)}
    numbers = {(one.study, one.model): one.report for one in visit.site.queries.entries([study for study, _ in due])}
    return page(visit, "drawn", due=[(one, numbers[key]) for key, one in due.items() if key in numbers])


@routes.get("/studies")
def all_studies(visit: Visitor, before: Before = LARGEST_NUMBER) -> Response:
    return _studies(visit, visit.site.queries.studies_before(before, PAGE + 1))


@routes.post("/studies")
def search(visit: Visitor, form: Form) -> Response:
    """By POST, so that no identifier gets into an address, and from there into a proxy's log."""
    sought = field(form, "sought")
    return _studies(visit, visit.site.queries.studies_numbered(find_studies(visit.site.ledger.engine, sought)), sought)


@routes.get("/queue")
def queue(visit: Visitor) -> Response:
    site = visit.site
    processes = live_processes(site.ledger.engine, site.config.takeover_seconds)
    state = overview(site.ledger.engine, site.config.named_destinations())
    return page(visit, "queue", processes=processes, unfinished=site.queries.unfinished(_BESIDE_OTHERS), **state)


@routes.get("/actions")
def all_actions(visit: Visitor, before: Before = LARGEST_NUMBER) -> Response:
    visit.require("admin")
    rows = recent_actions(visit.site.ledger.engine, most=PAGE + 1, before=before)
    return page(visit, "actions", rows=rows[:PAGE], older=rows[PAGE - 1]["id"] if len(rows) > PAGE else None)


def _studies(visit: Visit, found: list[StudySummary], sought: str = "") -> Response:
    entries = visit.site.queries.entries([study.id for study in found], alarm_scopes(visit.site.ledger.engine))
    rows = [(study, [one for one in entries if one.study == study.id]) for study in found[:PAGE]]
    records = visit.site.queries.records([one.report for one in entries])
    older = found[PAGE - 1].id if len(found) > PAGE else None
    return page(visit, "studies", rows=rows, records=records, older=older, sought=sought)


def _lists(
    visit: Visit, template: str, names: tuple[str, ...], days: int, only: str, before: int, **more: object
) -> Response:
    if only and only not in names:
        raise HTTPException(404)
    scopes, most = alarm_scopes(visit.site.ledger.engine), PAGE if only else _BESIDE_OTHERS
    lists = {name: visit.site.queries.listing(name, scopes, days, before, most) for name in ([only] if only else names)}
    return page(visit, template, lists=lists, days=days, only=only, most_counted=MOST_COUNTED, **more)
