"""The node's models, loaded once. They score by the same path as the `report` command."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from pydicom import Dataset
from sqlalchemy import Engine

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.decision import Decision, combine, suspended, without_predictive_values
from monai_conformal.dicom.header import peek_header, text_of
from monai_conformal.errors import InputError
from monai_conformal.models.bundle import find_bundle, shipped_folder
from monai_conformal.models.model import Model
from monai_conformal.node.config import ModelEntry, Monitoring
from monai_conformal.node.loop import POLL_SECONDS, Loop
from monai_conformal.node.monitoring.calibrations import ModelIdentity, load_calibration, load_gate, register
from monai_conformal.node.monitoring.cases import StoredCase, record_cases
from monai_conformal.node.monitoring.drift import Watcher, concerns
from monai_conformal.node.monitoring.evidence import is_suspended
from monai_conformal.node.monitoring.history import first_study
from monai_conformal.node.monitoring.state import Monitor, prevalence_alarms, read_monitor, standing_alarms
from monai_conformal.node.store.completeness import Due
from monai_conformal.node.store.ledger import KeptDraft, KeptReport, Revision
from monai_conformal.node.work.cases import lasting_draft, new_cases
from monai_conformal.node.work.reporter import ScoredStudy
from monai_conformal.notes import Note
from monai_conformal.pipeline.drafts import Gated, GatedDrafter, open_drafter, open_gate, open_reader
from monai_conformal.pipeline.study import report_study
from monai_conformal.pipeline.top_class import TopClass
from monai_conformal.reports.formats import write_report
from monai_conformal.reports.report import Report, ReportedImage, ReportRecord
from monai_conformal.reports.revisions import withdrawal
from monai_conformal.tables.groups import Group

log = logging.getLogger(__name__)

_NO_GATE = "The calibration in use has no gate for this drafter and gate policy."


_PATIENT = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex")
_IDENTITY = (*_PATIENT, "AccessionNumber", "SeriesInstanceUID", "SOPInstanceUID")
_COUNTS = ("ImagesInAcquisition", "NumberOfSlices", "InConcatenationTotalNumber")

_REFUSED = "An object of this study was refused or broke off, so nothing is decided until it is sent again."
_CUT_OFF = "The sending of a series was cut off, so slices may be missing. Nothing is decided until it is sent again."
_OR_RETRY = "If the series is whole, run retry."


@dataclass(frozen=True)
class NodeScorer:
    """Scores studies with one of the node's models.

    It starts with the calibration and gate of the node file. Once `monitored`, it uses those that the ledger has in
    use, heeds the drift alarms, and records its cases.
    """

    model: Model
    calibration: Calibration
    drafter: GatedDrafter | None = None
    is_shipped: bool = False  # whether the calibration came with the package
    no_gate: str = ""  # why the drafter's gate does not hold under this calibration
    revise: Callable[[Decision], Decision] | None = None
    due: Due = field(default_factory=Due)
    is_first: Callable[[Dataset], bool | None] = lambda header: None  # from a header of the study that is expected
    engine: Engine | None = None  # the ledger's, once monitored
    monitor_id: int = 0
    suspends: bool = False  # whether an alarm suspends rule-outs
    _loaded: dict[tuple[str, float], "NodeScorer"] = field(default_factory=dict, init=False)

    def monitored(self, name: str, engine: Engine, settings: Monitoring) -> "NodeScorer":
        """Registers the model in the ledger, and returns a scorer that follows the ledger."""
        model = ModelIdentity(model=name, fingerprint=self.model.fingerprint, classes=list(self.model.classes))
        gate = self.drafter.gate if self.drafter else None
        number = register(
            engine, model, self.calibration, gate, self.is_shipped, judged_by=_judged_by(self), delta=settings.delta
        )
        for group in sorted({alarm["group"] for alarm in standing_alarms(engine, read_monitor(engine, number))}):
            log.warning("DRIFT ALARM for %s, %s, is still raised. Recalibrate", name, group)
        return replace(self, engine=engine, monitor_id=number, suspends=settings.suspend)

    def record(self, revision: Revision, cases: Sequence[StoredCase]) -> None:
        if self.engine:
            record_cases(self.engine, self.monitor_id, revision, cases)

    def watching(self) -> Loop:
        assert self.engine
        return Loop("Watching for drift", Watcher(self.engine, self.monitor_id), POLL_SECONDS)

    def expecting(self, study: int, due: Due) -> "NodeScorer":
        is_first = partial(first_study, self.engine, self.monitor_id, study) if self.engine else self.is_first
        return replace(self._current(), due=due, is_first=is_first)

    def _current(self) -> "NodeScorer":
        """A scorer that is fixed to the calibration, gate and alarms that the ledger has now."""
        if not self.engine:
            return self
        monitor = read_monitor(self.engine, self.monitor_id)
        if not (scorer := self._loaded.get(key := (monitor.calibration, monitor.started))):
            self._loaded.clear()
            self._loaded[key] = scorer = self._load(self.engine, monitor)
        groups = [alarm["attributes"] for alarm in standing_alarms(self.engine, monitor)]
        with self.engine.connect() as connection:
            shifted = {one["finding"] for one in prevalence_alarms(connection, monitor) if not one["is_notice"]}
        return replace(scorer, revise=partial(_under_alarms, scorer.calibration, groups, shifted, self.suspends))

    def _load(self, engine: Engine, monitor: Monitor) -> "NodeScorer":
        scorer = replace(self, calibration=load_calibration(engine, monitor), engine=None)
        if not self.drafter:
            return scorer
        (gate, why), own = load_gate(engine, monitor), self.drafter.gate
        if gate and gate.policy == own.policy and gate.inputs.drafter == own.inputs.drafter:
            return replace(scorer, drafter=replace(self.drafter, gate=gate))
        return replace(scorer, no_gate=why or _NO_GATE)

    def __call__(self, files: list[Path], replaces: ReportRecord | None) -> ScoredStudy:
        incomplete = _REFUSED if self.due.objects else _CUT_OFF if self._may_lack_slices(files) else ""
        scored = self._current()._score(files, replaces, incomplete)
        if not (incomplete and scored.report):
            return scored
        reason = " ".join(filter(None, [incomplete, "" if self.due.objects else _OR_RETRY, scored.reason]))
        return replace(scored, reason=reason, incomplete=True)

    def _may_lack_slices(self, files: list[Path]) -> bool:
        """Whether a series for this model was cut off, and its headers don't show it to be whole."""
        cut: dict[str, list[Dataset]] = {series: [] for series in self.due.series}
        for header in map(peek_header, files if cut else []):
            skip = self.model.input.skip(header, self.model.selection)
            if (series := text_of(header, "SeriesInstanceUID")) in cut and (not skip or skip.in_doubt):
                cut[series].append(header)
        return not all(_is_whole(headers) for headers in cut.values() if headers)

    def _score(self, files: list[Path], replaces: ReportRecord | None, incomplete: str) -> ScoredStudy:
        unrevised: list[Decision] = []

        def revise(decision: Decision) -> Decision:
            unrevised.append(decision)
            return self.revise(decision) if self.revise else decision

        model = self.model
        headers = (one for one in map(peek_header, sorted(files)) if not model.input.skip(one, model.selection))
        first = self.is_first(header) if (header := next(headers, None)) else None
        outcome = report_study(model, self.calibration, files, replaces, revise, incomplete, first)
        skips = (f"{count} skipped: {reason}" for reason, count in outcome.skipped.most_common())
        reason = "; ".join([*map(str, outcome.unreadable), *skips])
        if not (outcome.report and outcome.has_result):
            return ScoredStudy(None, reason, failed=bool(outcome.unreadable))
        if not self.drafter:
            return _reported(
                outcome.report, None, reason, new_cases(outcome.report, outcome.evidence, model.classes, None)
            )
        gated = self._gated(self.drafter, outcome.report, unrevised)
        reason = "; ".join(filter(None, [reason, gated.drafted.error]))
        evidence, draft = outcome.evidence, None
        if self.calibration.policy.has_outputs:
            draft = lasting_draft(self.drafter.drafter, outcome.report, gated.drafted)
        else:  # the drift watch has only the draft to go by
            score = torch.tensor([self.drafter.score(gated.drafted)], dtype=torch.float64)
            evidence = tuple(replace(one, logits=score) for one in evidence)
        cases = new_cases(outcome.report, evidence, model.classes, draft)
        return _reported(gated.onto(outcome.report), cast(KeptDraft, gated.record()), reason, cases)

    def _gated(self, drafter: GatedDrafter, report: Report, unrevised: list[Decision]) -> Gated:
        """A draft that no gate may release is still written, for the review and for the next gate."""
        in_alarm = any(is_suspended(image.decision) for image in report.images)
        if not in_alarm and len(unrevised) == len(report.images):
            # The gate was calibrated on the findings that an alarm on prevalence may have withdrawn.
            report = replace(report, decision=combine(self.calibration, unrevised))
        if not (reason := Note("drafts_suspended") if in_alarm else self.no_gate):
            return drafter(report)
        drafted = drafter.drafter(report)
        [gated] = drafter.release([replace(drafted, obstacle=reason)])
        return replace(gated, drafted=drafted)

    def withdraw(self, record: ReportRecord, sr: Path, why: str) -> ScoredStudy:
        return _reported(withdrawal(self._current().calibration, self.model.info, record, sr, why))


def open_scorers(entries: Iterable[ModelEntry]) -> dict[str, NodeScorer]:
    """Loads the node file's models, by their names in the ledger.

    A name must not depend on the order of the entries, because a report replaces the earlier one under that name.
    """
    scorers: dict[str, NodeScorer] = {}
    for entry in entries:
        gate = open_gate(entry.drafter, entry.gate)
        if gate and gate.policy.mode != "stream":
            raise InputError(
                f"{entry.gate} is in batch mode, but the node releases drafts one at a time. Calibrate the gate "
                "with mode: stream and confidence: on_average."
            )
        model, calibration = open_reader(entry.bundle, entry.calibration, entry.drafter, gate, select=entry.select)
        if (name := entry.name or model.name) in scorers:
            raise InputError(f"Two entries under models are both called {name!r}. Give each a name of its own.")
        drafter = open_drafter(entry.drafter, gate, model, calibration) if entry.drafter and gate else None
        scorers[name] = NodeScorer(model, calibration, drafter, _has_shipped_calibration(entry))
    return scorers


def _has_shipped_calibration(entry: ModelEntry) -> bool:
    if entry.calibration or not entry.bundle:
        return False
    return find_bundle(entry.bundle).parent.samefile(shipped_folder("bundles"))


def _judged_by(scorer: NodeScorer) -> str:
    """How the node file's gate judged its drafts. A recalibrated gate judges them in the same way."""
    if not scorer.drafter:
        return ""
    if not scorer.drafter.gate.given_verdicts:
        return "reference"
    return "label" if isinstance(scorer.drafter.drafter.writer, TopClass) else "aligned"


def _under_alarms(
    calibration: Calibration, groups: list[Group], shifted: set[str], suspends: bool, decision: Decision
) -> Decision:
    """`shifted` are the findings whose prevalence is in alarm, and of which a predictive value is promised."""
    if decision.basis == "none":
        return decision
    in_alarm = any(concerns(calibration, group, decision) for group in groups)
    if not suspends:
        return replace(decision, notes=(Note("in_alarm"), *decision.notes)) if in_alarm or shifted else decision
    decision = without_predictive_values(calibration, decision, shifted)
    return suspended(calibration, decision) if in_alarm else decision


def _is_whole(headers: list[Dataset]) -> bool:
    """A count below the number of files is that of one acquisition among several, and proves nothing."""
    [first, *others] = headers
    if not others and text_of(first, "NumberOfFrames") not in ("", "0", "1") and "ConcatenationUID" not in first:
        return True
    stated = ({text_of(header, keyword).lstrip("+0") for header in headers} for keyword in _COUNTS)
    return {str(len(headers))} in stated


def _reported(
    report: Report, draft: KeptDraft | None = None, reason: str = "", cases: Sequence[StoredCase] = ()
) -> ScoredStudy:
    digest = _digest(report, draft)
    kept = KeptReport(report.model.fingerprint, report.calibration.id, digest, report.record(), {}, draft)
    is_small = all(image.kind == "image" and not image.has_masks for image in report.images)
    return ScoredStudy(kept, reason, cases=cases, write=partial(write_report, report), is_small=is_small)


def _masks_digest(image: ReportedImage) -> str:
    """A corrected series may give masks of the same sizes in another place."""
    own, possible = image.decision.masks, image.decision.possible
    place = own.shape, None if own.affine is None else own.affine.tolist(), text_of(image.header, "FrameOfReferenceUID")
    digest = hashlib.sha256(ascii(place).encode())
    for mask in filter(None, (*own.packed.values(), *possible.packed.values())):
        digest.update(mask.bits.data)
    return digest.hexdigest()


def _as_shown(report: Report, decision: Decision) -> object:
    """With a measurement rounded as for readers, since its last digits depend on the runtime that scored it."""
    if not decision.measurement:
        return decision.record()
    shown = report.calibration.task.observations(decision).measurements
    rest = replace(decision, measurement=None).record()
    return [rest, [[str(one.estimate), str(one.low), str(one.high)] for one in shown]]


def _digest(report: Report, draft: KeptDraft | None) -> str:
    """Leaves out our UIDs, times and probabilities, so that an image sent again gives a report only if it matters."""
    images = [
        [_as_shown(report, image.decision), *(text_of(header, key) for header in image.headers for key in _IDENTITY)]
        for image in report.images
    ]
    said: list[Any] = [report.model.fingerprint, report.calibration.id, images]
    said += [_masks_digest(image) for image in report.images if image.has_masks]
    if report.draft and draft:  # with a withheld text too, so that the ledger's is that of the current images
        said += [report.draft.record(), draft["draft"]["text"]]
    return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()
