"""The status of a node and the history of a study, as lines for a terminal."""

import time
from collections.abc import Iterable, Iterator, Sequence
from textwrap import wrap

from monai_conformal.node.monitoring.state import ModelStatus
from monai_conformal.node.status import (
    MOST_LISTED,
    DeliveryEntry,
    DestinationStatus,
    NodeStatus,
    QueueStatus,
    ReportEntry,
    RunEntry,
    StudyHistory,
)
from monai_conformal.node.store.ledger import KeptDraft
from monai_conformal.node.store.presence import Process

_LONGEST_LINE = 600
_ROLES = {"both": "listener and worker"}


def printable(lines: Iterable[str]) -> str:
    """Senders and destinations wrote some of this text, and a terminal would obey its control characters."""
    cut = (line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..." for line in lines)
    return "\n".join("".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in line) for line in cut)


def node_lines(status: NodeStatus, processes: Sequence[Process]) -> Iterator[str]:
    yield f"Processes: {len(processes) or 'none running'}"
    yield from (f"  {_ROLES.get(one.roles, one.roles)} on {one.host} ({one.id})" for one in processes)
    queue, failed = status["queue"], status["failed"]
    yield f"Queue: {queue['waiting']} waiting for more images, {queue['queued']} to be scored{_oldest(queue)}"
    yield f"Failed or set aside: {failed['count'] or 'none'}"
    for run in failed["latest"]:
        deleted = "" if run["holds_images"] else ", images deleted"
        yield f"  Study {run['study']}, {run['model']} ({_moment(run['last_arrival'])}{deleted}): {run['reason']}"
    yield from _more(failed["count"] - len({run["study"] for run in failed["latest"]}), "  ")
    if failed["kept"]:
        yield f"  The images of {failed['kept']} of them are kept until `retry` succeeds or you run `dismiss`."
    for model in status["models"]:
        yield from model_lines(model)
    yield "Deliveries:" if status["destinations"] else "Deliveries: no destination"
    for one in status["destinations"]:
        name = one["name"] + ("" if one["configured"] else " (no longer in the node file)")
        last = f"; last sent {_moment(one['last_sent'])}" if one["last_sent"] else ""
        yield f"  {name}: {one['pending']} pending, {one['refused']} refused{_oldest(one)}{last}"
        if one["reason"]:
            yield f"    Last try: {one['reason']}"
        for refusal in one["refusals"]:
            yield f"    Study {refusal['study']}, {refusal['kind']}: {refusal['reason']}"
        yield from _more(one["refused"] - len(one["refusals"]), "    ")


def model_lines(model: ModelStatus) -> Iterator[str]:
    yield f"Model {model['model']}: calibration {model['calibration']}, from the {model['origin']}"
    if model["no_gate"]:
        yield f"  Drafts are withheld. {model['no_gate']}"
    yield f"  Labels: {model['counted']:,} cases count, {model['waiting']:,} sampled cases still need a label"
    for alarm in model["alarms"]:
        when = f"{_moment(alarm['time'])}, after {alarm['cases']:,} patients"
        yield f"  DRIFT ALARM for {alarm['group']}, on {alarm['kind']} ({when}, calibration {alarm['calibration']})"
    for shift in model["prevalence_alarms"]:
        when = f"{_moment(shift['time'])}, after {shift['cases']:,} patients, calibration {shift['calibration']}"
        kind, effect = ("Notice", "No promise depends on it")
        if not shift["is_notice"]:
            kind, effect = "DRIFT ALARM", "Its predictive values can't be relied on"
        yield f"  {kind} for {shift['finding']}, on its prevalence ({when}). {effect}"
    if not model["alarms"] and all(shift["is_notice"] for shift in model["prevalence_alarms"]):
        # Groups may overlap, but a martingale on prevalence sees each patient once.
        watched = max((one["cases"] for one in model["prevalence_martingales"]), default=0)
        watched = watched or sum(one["cases"] for one in model["martingales"] if one["kind"] == "scores")
        yield f"  No drift alarm, with {watched:,} patient{'s' * (watched != 1)} watched"


def study_lines(study: StudyHistory) -> Iterator[str]:
    dismissed, deleted = ", dismissed" * bool(study["dismissed"]), ", images deleted" * (not study["holds_images"])
    yield f"Study {study['study']}: {study['state']}{dismissed}{deleted}"
    yield f"  UID {study['uid']}" + (f", accession number {study['accession']}" if study["accession"] else "")
    yield f"Arrivals: {study['arrival_count']}"
    for arrival in study["arrivals"][-MOST_LISTED:]:
        yield f"  {_moment(arrival['time'])} from {arrival['caller']}: {arrival['uid']} ({arrival['state']})"
    yield from _more(study["arrival_count"] - MOST_LISTED, "  ")
    yield "Scoring:" if study["runs"] else "Scoring: not yet"
    for run in study["runs"]:
        yield f"  Revision {run['revision']}, {run['model']}: {run['state']}{_because(run)}"
    for report in study["reports"]:
        yield from _report_lines(report)
    for action in study["actions"]:
        yield f"{_moment(action['time'])}: {action['action']} by {action['user']}"


def _report_lines(report: ReportEntry) -> Iterator[str]:
    state = "Current" if report["current"] else "Replaced"
    yield f"{state} report of {report['model']} on revision {report['revision']}, {_moment(report['time'])}"
    yield f"  Fingerprint {report['fingerprint']}, calibration {report['calibration']}"
    if measurement := report.get("measurement"):
        yield f"  {measurement}"
    for finding, state in (report["findings"] or {}).items():
        yield f"  {finding}: {state.replace('_', ' ')}"
    if report["set"] is not None:
        yield f"  Set: {', '.join(report['set'] or ['empty'])}"
    yield from (f"  Note: {note}" for note in report["notes"])
    yield from _draft_lines(report["draft"]) if report["draft"] else ()
    for one in report["deliveries"]:
        sent = f" {_moment(one['sent'])}" if one["sent"] else ""
        state = "sent" if one["state"] == "expired" else one["state"]
        yield f"  {one['kind']} to {one['destination']}: {state}{sent}{_because(one)}"


def _draft_lines(kept: KeptDraft) -> Iterator[str]:
    if "release" not in kept:
        done = "retracted" if kept["review"]["action"] == "rejected" else "written"
        yield f"  Report text {done} by {kept['review']['user']}."
        return
    release = kept["release"]
    state = "released" if release["released"] else "WITHHELD"
    yield " ".join([f"  Draft, machine-written and unverified: {state} by gate {kept['gate']}.", *release["notes"]])
    for line in str(kept["draft"]["text"]).splitlines():
        yield from (f"    | {part}" for part in wrap(line, 100))
    if review := kept.get("review"):
        yield f"  Then {review['action']} by {review['user']}."


def _because(record: RunEntry | DeliveryEntry) -> str:
    return f" ({record['reason']})" if record["reason"] else ""


def _more(count: int, indent: str) -> list[str]:
    return [f"{indent}and {count} more"] if count > 0 else []


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _oldest(record: QueueStatus | DestinationStatus) -> str:
    if record["oldest"] is None:
        return ""
    age = max(0, time.time() - record["oldest"])
    size, unit = next((unit for unit in ((86_400, "days"), (3600, "h"), (60, "min")) if age >= 2 * unit[0]), (1, "s"))
    return f", the oldest for {age // size:.0f} {unit}"
