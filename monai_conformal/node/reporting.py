"""The work on one study: show it to each model, and keep and post what they report. Safe to repeat."""

import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_conformal.errors import InputError
from monai_conformal.node.destinations import Destination, outgoing
from monai_conformal.node.ledger import KeptReport, Ledger, Revision
from monai_conformal.node.loop import described
from monai_conformal.node.spool import Spool

log = logging.getLogger(__name__)

MOST_TRIES = 3


@dataclass(frozen=True)
class NewReport:
    fingerprint: str
    calibration: str
    digest: str  # equal for two reports that say the same about the same patient and images
    record: dict[str, Any]
    write: Callable[[Path], dict[str, Path]]  # into a folder; returns the files by kind


@dataclass(frozen=True)
class Scored:
    report: NewReport | None
    reason: str = ""  # why images were left out
    failed: bool = False  # whether one could not be read


# Takes a study's files and the record of the report that a new one would replace.
Scorer = Callable[[list[Path], dict[str, Any] | None], Scored]


@dataclass(frozen=True)
class Reporter:
    ledger: Ledger
    spool: Spool
    scorers: Mapping[str, Scorer]
    destinations: Mapping[str, Destination]
    on_report: Callable[[], None]

    def __call__(self, revision: Revision) -> None:
        for model in self.scorers:
            if files := [self.spool.root / file for file in self.ledger.files(revision)]:
                self._run(revision, model, files)

    def _run(self, revision: Revision, model: str, files: list[Path]) -> None:
        earlier = self.ledger.current_report(revision.study, model)
        failure = "the node went down while it was scoring"
        while tries := self.ledger.begin_run(revision, model):
            if tries > MOST_TRIES:
                self._end(revision, model, "failed", f"set aside after {MOST_TRIES} tries: {failure}")
                return
            try:
                scored = self.scorers[model](files, earlier.record if earlier else None)
            except Exception as error:
                failure = str(error) if isinstance(error, InputError) else described(error)
            else:
                self._conclude(revision, model, scored, earlier)
                return

    def _conclude(self, revision: Revision, model: str, scored: Scored, earlier: KeptReport | None) -> None:
        if scored.report is None:
            self._end(revision, model, "failed" if scored.failed else "skipped", scored.reason)
        elif earlier and earlier.digest == scored.report.digest:
            self._end(revision, model, "unchanged", scored.reason)
        else:
            self._post(revision, model, scored.report, scored.reason)

    def _post(self, revision: Revision, model: str, report: NewReport, reason: str) -> None:
        folder = self.spool.new_report_folder(*revision)
        try:
            written, sends = outgoing(self.destinations, report.write(folder))
            files = self.spool.keep_report(folder, written)
        except Exception as error:
            shutil.rmtree(folder)
            if isinstance(error, OSError):  # a full disk passes, so the job is tried again
                raise
            self._end(revision, model, "failed", f"the report could not be written: {described(error)}")
            return
        kept = KeptReport(report.fingerprint, report.calibration, report.digest, report.record, files)
        if self.ledger.add_report(revision, model, kept, reason, sends):
            self.on_report()
            log.info("Study %d: %s reported, in %s%s", revision.study, model, folder, reason and f" ({reason})")
        else:
            shutil.rmtree(folder)

    def _end(self, revision: Revision, model: str, state: str, reason: str) -> None:
        self.ledger.end_run(revision, model, state, reason)
        level = logging.WARNING if state == "failed" else logging.INFO
        why = "the last one still holds" if state == "unchanged" else reason
        log.log(level, "Study %d: no new report from %s: %s", revision.study, model, why)
