"""The health check, and metrics for Prometheus. They come from the ledger, so every process gives the same."""

import hmac
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from monai_conformal.node.monitoring.rates import STATES, LiveFigures, live_figures
from monai_conformal.node.monitoring.state import ModelStatus
from monai_conformal.node.status import NodeStatus, overview
from monai_conformal.node.store.presence import live_processes
from monai_conformal.web.site import Site, site_of, token_of

routes = APIRouter()

_DAYS = 28
_RATES = {"miss_rate": "misses", "false_alarm_rate": "false_alarms"}  # any other loss goes by its own name


@routes.get("/healthz")
def health(request: Request) -> Response:
    site_of(request).queries.newest_report()
    return PlainTextResponse("ok\n")


@routes.get("/metrics")
def metrics(request: Request) -> Response:
    site, sent = site_of(request), request.headers.get("authorization", "").encode()
    has_token = (token := site.web.metrics_token) and hmac.compare_digest(sent, token.authorization().encode())
    if not (has_token or site.user(token_of(request))):
        return PlainTextResponse(
            "Send the token that web.metrics_token names in the node file.\n", 401, {"WWW-Authenticate": "Bearer"}
        )
    return Response(generate_latest(Collector(site)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True)
class Collector:
    site: Site

    def collect(self) -> Iterator[Metric]:
        site = self.site
        yield CounterMetricFamily("conformal_reports", "Reports written.", site.queries.newest_report())
        live = live_processes(site.ledger.engine, site.config.takeover_seconds)
        roles = [(role, sum(one.roles == role for one in live)) for role in ("listener", "worker", "both")]
        yield _gauge("processes", "Running processes.", ["role"], roles)
        state = overview(site.ledger.engine, site.config.named_destinations())
        yield from _queues(state)
        yield from _drift(state["models"])
        figures = [live_figures(site.ledger.engine, one["model"], _DAYS, _DAYS) for one in state["models"]]
        yield from _outcomes(figures)
        yield from _measures(figures)


def _queues(state: NodeStatus) -> Iterator[Metric]:
    def age(since: float | None) -> float:
        return time.time() - since if since else 0

    queue, destinations = state["queue"], state["destinations"]
    yield _gauge("studies_unfinished", "Studies not yet scored.", [], [(queue["waiting"] + queue["queued"],)])
    yield _gauge(
        "oldest_study_seconds", "Age of the oldest study that is not yet scored.", [], [(age(queue["oldest"]),)]
    )
    yield _gauge("studies_failed", "Studies on which a model failed.", [], [(state["failed"]["count"],)])
    unsent = [(one["name"], key, one[key]) for one in destinations for key in ("pending", "refused")]
    yield _gauge("deliveries_unsent", "Objects not yet delivered.", ["destination", "state"], unsent)
    ages = [(one["name"], age(one["oldest"])) for one in destinations]
    yield _gauge("oldest_delivery_seconds", "Age of the oldest undelivered object.", ["destination"], ages)


def _drift(monitors: list[ModelStatus]) -> Iterator[Metric]:
    alarms = [
        (one["model"], len(one["alarms"]) + sum(not shift["is_notice"] for shift in one["prevalence_alarms"]))
        for one in monitors
    ]
    yield _gauge("alarms", "Drift alarms that are currently raised.", ["model"], alarms)
    labels = ["model", "group", "kind"]
    standing = {(one["model"], each["group"], each["kind"], 1) for one in monitors for each in one["alarms"]}
    yield _gauge("group_in_alarm", "1 for each drift alarm that is currently raised.", labels, standing)
    watched = [((one["model"], it["group"], it["kind"]), it) for one in monitors for it in one["martingales"]]
    values = [(*key, it["log_value"]) for key, it in watched]
    yield _gauge("martingale_log_value", "Natural log of the drift martingale's value.", labels, values)
    levels = [(*key, it["log_level"]) for key, it in watched]
    yield _gauge("martingale_log_level", "Natural log of the value at which it raises an alarm.", labels, levels)
    yield from _prevalence(monitors)
    waiting = [(one["model"], one["waiting"]) for one in monitors]
    yield _gauge("labels_waiting", "Cases sampled for labelling that still need a label.", ["model"], waiting)


def _prevalence(monitors: list[ModelStatus]) -> Iterator[Metric]:
    labels = ["model", "finding"]
    standing = {
        (one["model"], shift["finding"], "notice" if shift["is_notice"] else "alarm", 1)
        for one in monitors
        for shift in one["prevalence_alarms"]
    }
    yield _gauge(
        "prevalence_shifted", "1 for each finding that seems more or less common.", [*labels, "kind"], standing
    )
    watched = [((one["model"], it["group"]), it) for one in monitors for it in one["prevalence_martingales"]]
    values = [(*key, it["log_value"]) for key, it in watched]
    yield _gauge("prevalence_log_value", "Natural log of the martingale on a finding's prevalence.", labels, values)
    levels = [(*key, it["log_level"]) for key, it in watched]
    yield _gauge("prevalence_log_level", "Natural log of the value at which it raises an alarm.", labels, levels)


def _outcomes(figures: list[LiveFigures]) -> Iterator[Metric]:
    totals = [((one.model, group.name), group.total, one) for one in figures for group in one.groups]
    labels, span = ["model", "group"], f"in the last {_DAYS} days."
    cases = [(*key, kind, total[kind]) for key, total, _ in totals for kind in ("cases", "non_diagnostic", "suspended")]
    yield _gauge("recent_cases", f"All, non-diagnostic and suspended cases {span}", [*labels, "kind"], cases)
    findings = [(key, total, name) for key, total, one in totals for name in one.findings]
    decisions = [(*key, name, state, total.in_state(state, name)) for key, total, name in findings for state in STATES]
    yield _gauge("recent_decisions", f"Decisions {span}", [*labels, "finding", "state"], decisions)
    shares = [
        ((*key, loss.finding or "", _RATES.get(loss.name, loss.name)), total.quoted(loss))
        for key, total, one in totals
        for loss in one.limits
        if not loss.structure
    ]
    for part, name, meaning in ((0, "events", "Numerator of each rate"), (1, "trials", "Denominator of each rate")):
        rows = [(*key, share[part]) for key, share in shares]
        yield _gauge(
            f"recent_{name}", f"{meaning}, among the labelled cases {span}", [*labels, "finding", "rate"], rows
        )


def _measures(figures: list[LiveFigures]) -> Iterator[Metric]:
    """A regression's width has no structure."""
    totals = [((one.model, group.name), group.total, one) for one in figures for group in one.groups]
    labels, span = ["model", "group", "structure"], f"in the last {_DAYS} days."
    widths = [
        (*key, name, one.unit, width)
        for key, total, one in totals
        for name in one.structures or [""]
        if (width := total.mean_width(name)) is not None
    ]
    yield _gauge("recent_mean_width", f"Mean width of the intervals {span}", [*labels, "unit"], widths)
    accepted = [(*key, name, total.accepted(name)) for key, total, one in totals for name in one.structures]
    yield _gauge("recent_accepted", f"Masks accepted without correction {span}", labels, accepted)
    shares = [
        ((*key, loss.structure, loss.name), total.quoted(loss))
        for key, total, one in totals
        for loss in one.limits
        if loss.structure
    ]
    for part, name, meaning in (
        (0, "events", "Numerator of each rate (cases, or summed shares of voxels)"),
        (1, "trials", "Denominator of each rate"),
    ):
        rows = [(*key, share[part]) for key, share in shares]
        yield _gauge(f"recent_structure_{name}", f"{meaning}, among the labelled cases {span}", [*labels, "rate"], rows)


def _gauge(name: str, meaning: str, labels: list[str], rows: Iterable[Sequence[str | float]]) -> Metric:
    family = GaugeMetricFamily(f"conformal_{name}", meaning, labels=labels)
    for *keys, value in rows:
        family.add_metric([*map(str, keys)], float(value))
    return family
