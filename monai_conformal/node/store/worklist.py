"""Each model's current report on each study, sorted for triage and review, so that no list walks the reports."""

import time
from typing import TYPE_CHECKING, NamedTuple

from sqlalchemy import Connection, Engine, exists, select

from monai_conformal.node.store.actions import ReviewRecord, log_action
from monai_conformal.node.store.calibrations import (
    Outline,
    is_bounded,
    read_calibration,
    read_outline,
    structures_in,
)
from monai_conformal.node.store.schema import DAY, calibrations, cases, monitors, reports, worklist

if TYPE_CHECKING:
    from monai_conformal.reports.report import ReportRecord

HAS_TRUTH = cases.c.label.is_not(None) | cases.c.answers.is_not(None)


class _Reading(NamedTuple):
    """What people have said of a listed study, as in the worklist's columns."""

    signed: int | None = None
    urgency: str | None = None
    read_by: str | None = None


def list_report(
    connection: Connection, number: int, study: int, model: str, record: "ReportRecord", review: ReviewRecord | None
) -> None:
    """Call it in the transaction that adds the report, with the study locked."""
    replaced = connection.execute(worklist.delete().filter_by(study=study, model=model).returning(worklist)).first()
    reading = _Reading(replaced.signed, replaced.urgency) if replaced else _Reading()
    was_flagged = bool(replaced and replaced.triage == "ruled_in")
    if record.get("verification"):
        reading, was_flagged = _Reading(number, review.get("urgency") if review else None), False
    elif review or any(note["code"] == "rejected" for note in record.get("draft_notes", ())):  # `recover` may lack it
        was_flagged = False
        if replaced and replaced.signed == replaced.report:  # to reject a later draft retracts no signed text
            reading = _Reading()
    outline = read_outline(connection, record.get("calibration", ""))
    row = {"study": study, "model": model, "report": number, "time": time.time(), **reading._asdict()}
    triage, awaits = _triage(record, outline, reading, was_flagged), "" if review else _awaits(record, outline)
    connection.execute(worklist.insert(), row | {"triage": triage, "awaits": awaits})
    if "ruled_out" in record.get("findings", {}).values():  # the study may have been labelled before this report
        check_labels(connection, study, model)


def check_labels(connection: Connection, study: int, model: str) -> None:
    """List the study as missed if, and only if, a label contradicts one of its current report's rule-outs."""
    from monai_conformal.reports.revisions import stored_result  # it needs torch, and a listener must not

    own = select(*cases.c["label", "answers", "monitor"]).where(cases.c.study == study, cases.c.standing)
    labelled = connection.execute(own.where(HAS_TRUTH)).all()
    listed = (worklist.c.study == study) & (worklist.c.model == model)
    weights = (monitors.c.model == model) & (monitors.c.fingerprint == reports.c.fingerprint)
    used = (calibrations.c.monitor == monitors.c.id) & (calibrations.c.id == reports.c.calibration)
    current = select(*reports.c["id", "record", "calibration"], calibrations.c.monitor)
    current = current.add_columns(worklist.c.triage, *worklist.c[_Reading._fields])
    current = current.select_from(worklist).join(reports).join(monitors, weights).join(calibrations, used).where(listed)
    if not (report := connection.execute(current).first()):
        return
    is_missed = any(
        read_calibration(connection, report.calibration).task.wrongly_ruled(stored_result(report.record), *truth)
        for *truth, monitor in labelled
        if monitor == report.monitor
    )
    reading = _Reading(report.signed, report.urgency, report.read_by)
    was_flagged = report.triage == "ruled_in" or bool(report.read_by)
    usual = _triage(report.record, read_outline(connection, report.calibration), reading, was_flagged)
    triage = "missed" if is_missed and usual not in ("ruled_in", "critical") else usual
    connection.execute(worklist.update().where(listed, worklist.c.report == report.id).values(triage=triage))


def mark_read(engine: Engine, user: str, report: int) -> None:
    """Take a flag off the unread list. A report that has been replaced meanwhile stays unread in its new form."""
    change = worklist.update().filter_by(triage="ruled_in", report=report).values(triage="read", read_by=user)
    with engine.begin() as connection:
        if listed := connection.execute(change.returning(*worklist.c["study", "model"])).first():
            log_action(connection, user, "marked the flag as read", listed.study, model=listed.model, report=report)
            check_labels(connection, *listed)


def mark_unread(engine: Engine, user: str, report: int) -> None:
    change = worklist.update().filter_by(triage="read", report=report).values(triage="ruled_in", read_by=None)
    with engine.begin() as connection:
        if listed := connection.execute(change.returning(*worklist.c["study", "model"])).first():
            log_action(connection, user, "marked the flag as unread", listed.study, model=listed.model, report=report)


def mark_old_read(engine: Engine, user: str, days: int) -> None:
    """For a backlog, such as that of a ledger from before flags could be marked."""
    old = (worklist.c.triage == "ruled_in") & (worklist.c.time < time.time() - days * DAY)
    is_judged = worklist.c.signed.is_not(None) | exists().where(cases.c.study == worklist.c.study, HAS_TRUTH)
    with engine.begin() as connection:
        judged = connection.execute(select(*worklist.c["study", "model"]).where(old, is_judged)).all()
        if count := connection.execute(worklist.update().where(old).values(triage="read", read_by=user)).rowcount:
            log_action(connection, user, "marked old flags as read", flags=count, days=days)
        for listed in judged:  # a signed text or a label may give it a higher place
            check_labels(connection, *listed)


def _triage(record: "ReportRecord", outline: Outline, reading: _Reading, was_flagged: bool) -> str:
    """A signed text is listed by the urgency that its reader gave. Nothing else shows that a text is normal.

    When the model replaces a signed report, a new flag is unread, and nothing else lowers the study's place.
    Only a person ends an unread flag: it `was_flagged` still, whatever the model has said since.
    """
    states = set(outline.calibrated(record.get("findings", {})).values())
    is_signed = bool(record.get("verification"))
    is_flagged = was_flagged or "ruled_in" in states
    if is_flagged and not (is_signed or reading.read_by):
        return "ruled_in"
    if reading.signed and reading.urgency != "none":
        return "critical" if reading.urgency == "critical" else "verified"
    if is_signed:
        return "normal"
    if is_flagged:
        return "read"
    if record.get("confidence") == "non_diagnostic":
        return "no_result"
    if not outline.has_outputs:
        return "drafted" if (draft := record.get("draft")) and draft["released"] else "no_result"
    if not states and is_bounded(record):
        return "measured"
    return "ruled_out" if states == {"ruled_out"} else "undetermined"


def _awaits(record: "ReportRecord", outline: Outline) -> str:
    if (draft := record.get("draft")) and not draft["released"]:
        return "draft"
    if not outline.has_outputs:
        return ""
    states = outline.calibrated(record.get("findings", {})).values()
    is_open = "undetermined" in states or record.get("confidence") == "non_diagnostic"
    is_open |= outline.accepts and any(one["size"] != 0 and not one["accepted"] for one in structures_in(record))
    is_narrowed = len(record.get("set", ())) == 1 or is_bounded(record)
    return "label" if is_open or not (states or is_narrowed) else ""
