"""The ledger's calibrations read back, and what its reports measure.

A calibration needs torch, which a listener and `status` must not load, so it is imported on first use.
"""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from sqlalchemy import Connection, ScalarResult, select

from monai_conformal.node.store.schema import calibrations

if TYPE_CHECKING:
    from monai_conformal.calibration.calibration import Calibration
    from monai_conformal.reports.report import ReportRecord
    from monai_conformal.tasks.records import Structure


class Outline(NamedTuple):
    """What can be told of a calibration without torch."""

    has_label: bool = True
    unlabelled: tuple[str, ...] = ()
    predictive: frozenset[str] = frozenset()  # the findings with a `ppv` or an `npv`
    accepts: bool = False  # whether it has a gate for masks
    has_outputs: bool = True  # false for a drafter without a classifier

    def calibrated(self, states: Mapping[str, str]) -> dict[str, str]:
        return {name: state for name, state in states.items() if name not in self.unlabelled}


_outlines: dict[str, Outline] = {}
_parsed: dict[str, "Calibration"] = {}  # an id is a hash of the content, so an entry never goes stale


def read_calibration(connection: Connection, name: str) -> "Calibration":
    from monai_conformal.calibration.calibration import Calibration

    if name not in _parsed:
        _parsed[name] = Calibration.model_validate_json(_contents(connection, name).one())
    return _parsed[name]


def read_outline(connection: Connection, name: str) -> Outline:
    """That of a plain calibration if the ledger lacks this one, as it may after `recover`."""
    if name not in _outlines and (content := _contents(connection, name).first()):
        stored = json.loads(content)
        findings = stored["policy"].get("findings", {})
        predictive = frozenset(key for key, one in findings.items() if one.get("ppv") or one.get("npv"))
        labelled = stored.get("has_label", True), tuple(stored.get("unlabelled", ()))
        _outlines[name] = Outline(
            *labelled, predictive, bool(stored["policy"].get("accept")), stored["policy"]["task"] != "drafting"
        )
    return _outlines.get(name, Outline())


def _contents(connection: Connection, name: str) -> ScalarResult[str]:
    return connection.scalars(select(calibrations.c.content).filter_by(id=name).limit(1))


def measurement_line(record: "ReportRecord") -> str:
    """A report's estimate or sizes, with intervals, in its own words. Empty for a classifier, and without a label."""
    if not ({"estimate", "structures"} & record.keys() and (heading := record["wording"]["set_heading"])):
        return ""
    return f"{heading}: {'; '.join(record['wording']['set_lines'])}"


def structures_in(record: "ReportRecord") -> list["Structure"]:
    """Those of all of a report's cases."""
    return [one for decision in record.get("decisions", ()) for one in decision.get("structures", {}).values()]


def is_bounded(record: "ReportRecord") -> bool:
    """Whether a report has an interval, a possible mask or an accepted one, all of which an alarm puts in doubt."""
    return bool(record.get("interval")) or any(
        one["interval"] or one["accepted"] or one["possible_from"] is not None for one in structures_in(record)
    )
