"""The pages that list studies: triage, the review queue, all studies, deliveries and actions."""

import time
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import RedirectResponse

from monai_conformal.node.monitoring.drift import alarm_scopes
from monai_conformal.node.monitoring.labels import waiting
from monai_conformal.node.status import DestinationStatus, find_studies, overview
from monai_conformal.node.store.actions import recent_actions
from monai_conformal.node.store.dashboard import (
    MOST_COUNTED,
    PAGE,
    AlarmScope,
    ListedReport,
    Listing,
    Signature,
    StudySummary,
)
from monai_conformal.node.store.patients import Patient, keep_search, kept_search, patients_of
from monai_conformal.node.store.presence import live_processes
from monai_conformal.node.store.schema import DAY, LARGEST_NUMBER
from monai_conformal.node.store.worklist import mark_old_read, mark_read, mark_unread
from monai_conformal.web.pages import page
from monai_conformal.web.site import Before, Form, Number, Visit, Visitor, field

routes = APIRouter()

_Days = Annotated[int, Query(ge=1, le=366)]
_Key = Annotated[str, Query(pattern="^[0-9a-f]{0,24}$")]
_TRIAGE = (
    "ruled_in",
    "critical",
    "missed",
    "verified",
    "no_result",
    "in_alarm",
    "undetermined",
    "read",
    "measured",
    "drafted",
    "normal",
    "ruled_out",
)
_REVIEW = ("drafts", "labels")
_BESIDE_OTHERS = 15
_MOST_UNREAD = 200
_BACKLOG_DAYS = 7
_STUCK_SECONDS = 300
_LONGEST_SEARCH = 256


class ListedStudy(NamedTuple):
    """What every list shows of a study. `patient` is None after retention, and until an upgrade has read it."""

    summary: StudySummary
    patient: Patient | None
    signatures: list[Signature]


@routes.get("/")
def triage(
    visit: Visitor, days: _Days = 7, only: str = "", before: Before = LARGEST_NUMBER, start: Before = 1
) -> Response:
    site, scopes = visit.site, alarm_scopes(visit.site.ledger.engine)
    names = _chosen(_TRIAGE, only)
    lists = _listings(visit, [name for name in names if name != "ruled_in"], scopes, days, only, before)
    newest: list[ListedReport] = []
    has_backlog, now = False, time.time()
    if "ruled_in" in names:
        unread = lists["ruled_in"] = site.queries.unread(scopes, start, _MOST_UNREAD)
        has_backlog = any(row.time < now - _BACKLOG_DAYS * DAY for row in unread.rows)
        if unread.older and not only:  # a backlog must not hide what has just come
            newest = site.queries.newest_unread(scopes, unread.older, _BESIDE_OTHERS)
            newest = [row for row in newest if row not in unread.rows]
    state = overview(site.ledger.engine, site.config.named_destinations())
    shown = [row for name in lists if only or name != "ruled_out" for row in lists[name].rows]
    failures = [run["study"] for run in state["failed"]["latest"]]
    return page(
        visit,
        "triage",
        lists=lists,
        newest=newest,
        backlog_days=_BACKLOG_DAYS if has_backlog else None,
        about=_about(visit, [*failures, *(row.study for row in (*shown, *newest))]),
        days=days,
        only=only,
        most_counted=MOST_COUNTED,
        now=now,
        queue=state["queue"],
        failed=state["failed"],
        stuck=[one for one in state["destinations"] if _is_stuck(one, now)],
        monitors=state["models"],
    )


@routes.post("/reports/{report}/read")
def read(visit: Visitor, report: Number, form: Form, days: _Days = 7) -> Response:
    visit.require("reviewer")
    (mark_unread if field(form, "undo") else mark_read)(visit.site.ledger.engine, visit.user.login, report)
    return RedirectResponse(f"/?days={days}", 303)


@routes.post("/backlog/read")
def read_backlog(visit: Visitor) -> Response:
    visit.require("reviewer")
    mark_old_read(visit.site.ledger.engine, visit.user.login, _BACKLOG_DAYS)
    return RedirectResponse("/", 303)


@routes.get("/review")
def review_queue(visit: Visitor, days: _Days = 30, only: str = "", before: Before = LARGEST_NUMBER) -> Response:
    lists = _listings(visit, _chosen(_REVIEW, only), alarm_scopes(visit.site.ledger.engine), days, only, before)
    about = _about(visit, (row.study for listing in lists.values() for row in listing.rows))
    return page(visit, "review", lists=lists, about=about, days=days, only=only, most_counted=MOST_COUNTED)


@routes.get("/review/drawn")
def drawn(visit: Visitor) -> Response:
    """The oldest only, since each waits for those before it."""
    due = {(one.case.study, one.model): one for one in waiting(visit.site.ledger.engine, most=PAGE)}
    about = _about(visit, (study for study, _ in due))
    numbers = {(one.study, one.model): one.report for one in visit.site.queries.listed_reports([*about], ())}
    return page(visit, "drawn", about=about, due=[(one, numbers[key]) for key, one in due.items() if key in numbers])


@routes.get("/studies")
def all_studies(visit: Visitor, before: Before = LARGEST_NUMBER, search: _Key = "") -> Response:
    queries, engine = visit.site.queries, visit.site.ledger.engine
    sought = kept_search(engine, visit.user.login, search) if search else ""
    exact: list[int] = []
    if sought:
        found, exact = queries.studies_matching(sought, before, PAGE + 1), find_studies(engine, sought)
    else:
        found = [] if search else [study.id for study in queries.studies_before(before, PAGE + 1)]
    numbers = [*(exact if before == LARGEST_NUMBER else ()), *(one for one in found[:PAGE] if one not in exact)]
    reports = queries.listed_reports(numbers, alarm_scopes(engine))
    return page(
        visit,
        "studies",
        rows=[(number, [one for one in reports if one.study == number]) for number in numbers],
        about=_about(visit, numbers),
        older=found[PAGE - 1] if len(found) > PAGE else None,
        search=search,
        sought=sought,
    )


@routes.post("/studies")
def start_search(visit: Visitor, form: Form) -> Response:
    """By POST, so that no name gets into an address, and from there into a proxy's log or the browser's history."""
    if len(sought := field(form, "sought").strip()) > _LONGEST_SEARCH:
        raise HTTPException(400, f"A search has at most {_LONGEST_SEARCH} characters. Give a part of it.")
    key = sought and keep_search(visit.site.ledger.engine, visit.user.login, sought)
    return RedirectResponse(f"/studies?search={key}" if key else "/studies", 303)


@routes.get("/queue")
def queue(visit: Visitor) -> Response:
    site = visit.site
    processes = live_processes(site.ledger.engine, site.config.takeover_seconds)
    state = overview(site.ledger.engine, site.config.named_destinations())
    unfinished = site.queries.unfinished(_BESIDE_OTHERS)
    troubled = [*state["failed"]["latest"], *(refusal for one in state["destinations"] for refusal in one["refusals"])]
    about = _about(visit, [*(one.id for one in unfinished), *(one["study"] for one in troubled)])
    return page(visit, "queue", processes=processes, unfinished=unfinished, about=about, **state)


@routes.get("/actions")
def all_actions(visit: Visitor, before: Before = LARGEST_NUMBER) -> Response:
    visit.require("admin")
    rows = recent_actions(visit.site.ledger.engine, most=PAGE + 1, before=before)
    return page(visit, "actions", rows=rows[:PAGE], older=rows[PAGE - 1]["id"] if len(rows) > PAGE else None)


def _chosen(names: Sequence[str], only: str) -> Sequence[str]:
    if only and only not in names:
        raise HTTPException(404)
    return [only] if only else names


def _listings(
    visit: Visit, names: Sequence[str], scopes: Sequence[AlarmScope], days: int, only: str, before: int
) -> dict[str, Listing]:
    most = PAGE if only else _BESIDE_OTHERS
    return {name: visit.site.queries.listing(name, scopes, days, before, most) for name in names}


def _about(visit: Visit, studies: Iterable[int]) -> dict[int, ListedStudy]:
    queries, numbers = visit.site.queries, list(set(studies))
    patients, signatures = patients_of(queries.engine, numbers), queries.signatures(numbers)
    return {
        one.id: ListedStudy(one, patients.get(one.id), [own for own in signatures if own.study == one.id])
        for one in queries.studies_numbered(numbers)
    }


def _is_stuck(destination: DestinationStatus, now: float) -> bool:
    has_failed = destination["refused"] or destination["reason"] or not destination["configured"]
    return bool(has_failed or now - (destination["oldest"] or now) > _STUCK_SECONDS)
