"""Each model's current report on each study, sorted for triage and review, so that no list walks the reports."""

import time
from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, Engine

from monai_conformal.node.schema import worklist


def list_report(
    connection: Connection, number: int, study: int, model: str, record: Mapping[str, Any], reviewed: bool
) -> None:
    """Call it in the transaction that adds the report, with the study locked."""
    connection.execute(worklist.delete().where(worklist.c.study == study, worklist.c.model == model))
    row = {"study": study, "model": model, "report": number, "time": time.time()}
    connection.execute(
        worklist.insert(), row | {"triage": _triage(record), "awaits": "" if reviewed else _awaits(record)}
    )


def mark_missed(engine: Engine, study: int, number: int, record: Mapping[str, Any], is_missed: bool) -> None:
    """Whether a label contradicts one of the report's rule-outs."""
    usual = _triage(record)
    change = worklist.update().values(triage="missed" if is_missed and usual != "ruled_in" else usual)
    with engine.begin() as connection:
        connection.execute(change.where(worklist.c.study == study, worklist.c.report == number))


def _triage(record: Mapping[str, Any]) -> str:
    """A flag comes first whatever else holds. A person's text may overrule a rule-out, so it is listed apart."""
    states = set(record.get("findings", {}).values())
    if "ruled_in" in states:
        return "ruled_in"
    if record.get("verification"):
        return "verified"
    if record.get("confidence") == "non_diagnostic":
        return "no_result"
    return "ruled_out" if states == {"ruled_out"} else "undetermined"


def _awaits(record: Mapping[str, Any]) -> str:
    if (draft := record.get("draft")) and not draft["released"]:
        return "draft"
    is_open = "undetermined" in record.get("findings", {}).values() or record.get("confidence") == "non_diagnostic"
    return "label" if is_open or (not record.get("findings") and len(record.get("set", ())) != 1) else ""
