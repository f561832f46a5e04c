"""Has each model score a study, stores the reports and queues their delivery. It is safe to repeat."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from monai_conformal.dicom.attributes import is_header_attribute, read_attributes
from monai_conformal.dicom.header import read_file, text_of
from monai_conformal.errors import InputError
from monai_conformal.node.loop import described
from monai_conformal.node.monitoring.cases import StoredCase
from monai_conformal.node.send.outbox import outgoing
from monai_conformal.node.store.completeness import Due
from monai_conformal.node.store.ledger import Image, KeptReport, Ledger, Revision
from monai_conformal.node.store.spool import Spool
from monai_conformal.pacs.destinations import Destination

if TYPE_CHECKING:  # a listener needs no torch
    from monai_conformal.reports.report import ReportRecord

log = logging.getLogger(__name__)

MOST_TRIES = 3

# What readers are told when a report is withdrawn.
_UNSCORABLE = "The study has changed, and can't be scored as it now stands: an image is damaged or another patient's."
_SET_ASIDE = "The study came again or gained an image, and the model failed on it."
_UNWRITTEN = "The study has changed, and its new report could not be written."
_NOT_FOR_MODEL = "The images are no longer of the kind that this model assesses."
_MOVED = "An image of this study was sent again as part of another study."
_GONE = "Earlier images of this study are no longer stored. Send the whole study again."


# A review holds while these tags, the pixels and the group attributes are unchanged. A router may change other tags.
_MEANINGFUL = (
    *("PatientName", "PatientBirthDate", "IssuerOfPatientID", "AccessionNumber", "StudyDate", "SeriesInstanceUID"),
    *("Modality", "BodyPartExamined", "Laterality", "ImageLaterality", "PatientOrientation"),
    *("ImageOrientationPatient", "ImagePositionPatient", "Rows", "Columns", "PhotometricInterpretation"),
    *("RescaleSlope", "RescaleIntercept", "WindowCenter", "WindowWidth", "PresentationLUTShape"),
)
_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


@dataclass(frozen=True)
class ScoredStudy:
    """What a model made of a study. The report has no files until `write` has put them into a folder."""

    report: KeptReport | None
    reason: str = ""  # why images were left out
    failed: bool = False  # whether one could not be read
    doubt: str = _UNSCORABLE  # why, for readers
    cases: Sequence[StoredCase] = ()
    incomplete: bool = False  # whether the report decides nothing because more was due
    write: Callable[[Path], dict[str, Path]] = lambda folder: {}  # returns the files by format
    is_small: bool = False  # whether writing it leaves the memory to another study


# Takes a study's files and the record of the report that a new one would replace.
Scorer = Callable[[list[Path], "ReportRecord | None"], ScoredStudy]


@runtime_checkable
class ReportingModel(Protocol):
    """What the scorer of a real model does besides scoring."""

    def expecting(self, study: int, due: Due) -> Scorer:
        """Returns a scorer for this study. It decides nothing if what is still due may matter to its model."""

    def withdraw(self, record: "ReportRecord", sr: Path, why: str) -> ScoredStudy:
        """Returns an undetermined report in place of this one, made without the model or any image."""

    def record(self, revision: Revision, cases: Sequence[StoredCase]) -> None:
        """Stores the study's cases for monitoring, in place of its earlier ones."""


@dataclass(frozen=True)
class Reporter:
    ledger: Ledger
    spool: Spool
    scorers: Mapping[str, Scorer]
    destinations: Mapping[str, Destination]
    on_report: Callable[[], None]
    make_way: Callable[[Revision], None] = lambda revision: None  # once only writing is left of a study

    def __call__(self, revision: Revision) -> None:
        for model in self.scorers:
            if images := self.ledger.images(revision):
                self._run(revision, model, images)

    def _run(self, revision: Revision, model: str, images: list[Image]) -> None:
        earlier = self.ledger.current_report(revision.study, model)
        scorer, due = self.scorers[model], self.ledger.due(revision.study)
        failure = "the node went down while it was scoring"
        while tries := self.ledger.begin_run(revision, model):
            if (reason := self.ledger.why_set_aside(revision, model)) or tries > MOST_TRIES:
                reason = reason or f"set aside after {MOST_TRIES} tries: {failure}"
                self._withdraw(revision, model, earlier, "failed", reason, _SET_ASIDE)
                return
            try:
                is_reviewed = not due.objects and review_holds(self.spool, images, earlier)
                informed = scorer.expecting(revision.study, due) if isinstance(scorer, ReportingModel) else scorer
                scored = None if is_reviewed else self._score(informed, images, earlier)
            except Exception as error:
                failure = str(error) if isinstance(error, InputError) else described(error)
            else:
                if is_reviewed:
                    self._end(revision, model, "unchanged", "")
                    return
                if scored and scored.report:  # first, since a run that has ended is not repeated
                    self._record(revision, model, scored.cases)
                    # A later try stays alone, so that another study's crash is not blamed on this one again.
                    if scored.is_small and tries == 1 and model == list(self.scorers)[-1]:
                        self.make_way(revision)
                self._conclude(revision, model, scored, earlier)
                return

    def _score(self, scorer: Scorer, images: list[Image], earlier: KeptReport | None) -> ScoredStudy | None:
        """Never decides on a part of a study. None if its images are deleted, and nothing new concerns the model."""
        kept, moved, deleted = (
            [self.spool.root / image.file for image in images if image.state == state]
            for state in ("kept", "moved", "deleted")
        )

        def matter(files: list[Path]) -> bool:
            return bool(files) and bool((scored := scorer(files, None)).report or scored.failed)

        if not all(file.exists() for file in moved) or matter(moved):
            return ScoredStudy(None, _MOVED, failed=bool(kept), doubt=_MOVED)
        gone = ScoredStudy(None, _GONE, failed=True, doubt=_GONE)
        if not all(file.exists() for file in kept):
            return gone
        if deleted:
            corrected = any(image.came_again and image.state == "kept" for image in images)
            return gone if corrected or (earlier and earlier.record.get("verification")) or matter(kept) else None
        scored = scorer(kept, earlier.record if earlier else None) if kept else ScoredStudy(None, _MOVED)
        return scored if scored.failed else replace(scored, doubt=_NOT_FOR_MODEL)

    def _conclude(self, revision: Revision, model: str, scored: ScoredStudy | None, earlier: KeptReport | None) -> None:
        if scored is None:
            self._end(revision, model, "skipped", "what came after the images were deleted is not for this model")
        elif scored.report is None:
            state = "failed" if scored.failed else "withdrawn" if earlier else "skipped"
            self._withdraw(revision, model, earlier, state, scored.reason, scored.doubt)
        elif earlier and _says_the_same(earlier, scored.report):
            self._end(revision, model, "failed" if scored.incomplete else "unchanged", scored.reason)
        else:
            try:
                self._post(revision, model, scored, "failed" if scored.incomplete else "reported", scored.reason)
            except _UnwritableError as error:
                reason = f"the report could not be written: {error}"
                self._withdraw(revision, model, earlier, "failed", reason, _UNWRITTEN)

    def _withdraw(
        self, revision: Revision, model: str, earlier: KeptReport | None, state: str, reason: str, why: str
    ) -> None:
        """End a run without a decision. An earlier report may say "ruled out", so it must be replaced."""
        scorer = self.scorers[model]
        if state != "skipped":
            self._record(revision, model, ())
        if earlier and isinstance(scorer, ReportingModel):
            try:
                with _writing():
                    withdrawal = scorer.withdraw(earlier.record, self.spool.root / earlier.files["sr"], why)
                if withdrawal.report and withdrawal.report.digest != earlier.digest:
                    self._post(revision, model, withdrawal, state, reason)
                    return
            except _UnwritableError as error:
                state, reason = "failed", f"{reason}; THE EARLIER REPORT STANDS, as it could not be withdrawn: {error}"
        self._end(revision, model, state, reason)

    def _record(self, revision: Revision, model: str, cases: Sequence[StoredCase]) -> None:
        if isinstance(scorer := self.scorers[model], ReportingModel):
            scorer.record(revision, cases)

    def _post(self, revision: Revision, model: str, scored: ScoredStudy, state: str, reason: str) -> None:
        assert scored.report
        folder = self.spool.new_report_folder(*revision)
        try:
            with _writing():
                written, sends = outgoing(self.destinations, scored.write(folder))
                kept = replace(scored.report, files=self.spool.keep_report(folder, written))
        except Exception:
            shutil.rmtree(folder)
            raise
        if not self.ledger.add_report(revision, model, kept, reason, sends, state):
            shutil.rmtree(folder)
            return
        if not self.ledger.is_another_queued(revision.study):  # else one association a second takes them together
            self.on_report()
        otherwise = "withdrew its report" if kept.record.get("replaces") else "decided nothing"
        level, did = (logging.INFO, "reported") if state == "reported" else (logging.WARNING, otherwise)
        log.log(level, "Study %d: %s %s, in %s%s", revision.study, model, did, folder, reason and f" ({reason})")

    def _end(self, revision: Revision, model: str, state: str, reason: str) -> None:
        self.ledger.end_run(revision, model, state, reason)
        level = logging.WARNING if state == "failed" else logging.INFO
        why = "the last one still holds" if state == "unchanged" else reason
        log.log(level, "Study %d: no new report from %s: %s", revision.study, model, why)


def _says_the_same(earlier: KeptReport, new: KeptReport) -> bool:
    """The notes count too, as they name the images that were not assessed. They don't undo a reviewer's rejection."""
    before, now = (report.record.get("text", {}).get("notes") for report in (earlier, new))
    return earlier.digest == new.digest and (before == now or "review" in (earlier.draft or {}))


def image_hashes(spool: Spool, images: Iterable[Image], report: KeptReport) -> dict[str, str]:
    """A hash for each image that is still stored, or has left for another study. Other objects don't count."""
    grouped_by = list(filter(is_header_attribute, report.record["decisions"][0]["group"]))
    hashes = {
        image.file: "moved" if image.state == "moved" else _hash(spool, image, grouped_by)
        for image in images
        if image.state != "deleted"
    }
    return {file: value for file, value in hashes.items() if value}


def review_holds(spool: Spool, images: Iterable[Image], report: KeptReport | None) -> bool:
    """Whether a review made this report, and no image has come, changed or left since."""
    if not (report and report.draft and "review" in report.draft):
        return False
    return image_hashes(spool, images, report).items() <= report.draft["review"]["images"].items()


def _hash(spool: Spool, image: Image, grouped_by: list[str]) -> str:
    try:
        dataset = read_file(spool.root / image.file)
    except InputError:
        return "unreadable"
    if not text_of(dataset, "Rows"):
        return ""
    told = [read_attributes(dataset, grouped_by), *(text_of(dataset, keyword) for keyword in _MEANINGFUL)]
    digest = hashlib.sha256(ascii(told).encode())
    for keyword in _PIXELS:
        digest.update(dataset.get(keyword) or b"")
    return digest.hexdigest()[:32]


class _UnwritableError(Exception):
    """A report that no later try could write either."""


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError:  # a full disk passes, so the job is tried again
        raise
    except Exception as error:
        raise _UnwritableError(described(error)) from None
