"""Each model's current report on each study, sorted for triage and review, so that no list walks the reports."""

import time
from typing import TYPE_CHECKING

from sqlalchemy import Connection, select

from monai_conformal.node.store.calibrations import (
    Outline,
    is_bounded,
    read_calibration,
    read_outline,
    structures_in,
)
from monai_conformal.node.store.schema import calibrations, cases, monitors, reports, worklist

if TYPE_CHECKING:
    from monai_conformal.reports.report import ReportRecord

HAS_TRUTH = cases.c.label.is_not(None) | cases.c.answers.is_not(None)


def list_report(
    connection: Connection, number: int, study: int, model: str, record: "ReportRecord", reviewed: bool
) -> None:
    """Call it in the transaction that adds the report, with the study locked."""
    connection.execute(worklist.delete().where(worklist.c.study == study, worklist.c.model == model))
    outline = read_outline(connection, record.get("calibration", ""))
    row = {"study": study, "model": model, "report": number, "time": time.time(), "triage": _triage(record, outline)}
    connection.execute(worklist.insert(), row | {"awaits": "" if reviewed else _awaits(record, outline)})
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
    current = select(*reports.c["id", "record", "calibration"], calibrations.c.monitor).select_from(worklist)
    current = current.join(reports).join(monitors, weights).join(calibrations, used).where(listed)
    if not (report := connection.execute(current).first()):
        return
    is_missed = any(
        read_calibration(connection, report.calibration).task.wrongly_ruled(stored_result(report.record), *truth)
        for *truth, monitor in labelled
        if monitor == report.monitor
    )
    usual = _triage(report.record, read_outline(connection, report.calibration))
    triage = "missed" if is_missed and usual != "ruled_in" else usual
    connection.execute(worklist.update().where(listed, worklist.c.report == report.id).values(triage=triage))


def _triage(record: "ReportRecord", outline: Outline) -> str:
    """A flag comes first whatever else holds. A person's text may overrule a rule-out, so it is listed apart."""
    states = set(outline.calibrated(record.get("findings", {})).values())
    if "ruled_in" in states:
        return "ruled_in"
    if record.get("verification"):
        return "verified"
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
