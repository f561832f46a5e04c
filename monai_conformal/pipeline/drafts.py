"""From a study's report to its draft and the gate's answer: the one path for `draft`, `report` and the node."""

import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from math import nan
from pathlib import Path
from typing import TypedDict

import torch
from pydantic import JsonValue

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.drift import drift_references
from monai_conformal.calibration.scope import Scope
from monai_conformal.dicom.attributes import is_header_attribute, read_attributes
from monai_conformal.dicom.selection import NOUNS, Selection, shared_attributes
from monai_conformal.errors import InputError, kind_and_place, listed
from monai_conformal.fingerprints import same_model
from monai_conformal.gate.drafts import Draft, Inputs
from monai_conformal.gate.gate import Gate, scores_of
from monai_conformal.gate.release import OUTDATED, Release, ReleaseRecord, apply_gate, promise, withheld
from monai_conformal.models.bundle import bundle_gate
from monai_conformal.models.drafter import BundleDrafter, NoClassifier
from monai_conformal.models.model import Model
from monai_conformal.notes import Note
from monai_conformal.pipeline.study import input_rules, open_model
from monai_conformal.pipeline.top_class import TOP_CLASS, TopClass
from monai_conformal.reports.report import Report, ReportedDraft
from monai_conformal.tasks.drafting import Drafting, DraftingPolicy
from monai_conformal.tasks.records import Thresholds
from monai_conformal.transforms.data import NO_MASK_DRAFTS, NO_REGRESSION_DRAFTS

log = logging.getLogger(__name__)

_AGAIN = "Make the gate again with `monai-conformal draft` and `monai-conformal gate calibrate`."
WRITTEN_PARTS = ("text", "samples", "likelihood", "features", "score")


def with_writing_of(source: Draft, draft: Draft) -> Draft:
    return replace(draft, **{key: getattr(source, key) for key in WRITTEN_PARTS})


@dataclass(frozen=True)
class Drafted:
    """A study's draft. With an `obstacle` it is withheld whatever the gate says. `error` is for the operator."""

    draft: Draft
    obstacle: str = ""
    error: str = ""

    def failed(self, error: Exception) -> "Drafted":
        is_foreseen = isinstance(error, InputError)
        told = str(error).replace(f"Draft {self.draft.id!r}", "The draft") if is_foreseen else kind_and_place(error)
        return Drafted(self.draft, Note("drafter_failed"), f"The draft is withheld: {told}")


def _check_draftable(calibration: Calibration) -> None:
    if calibration.policy.has_masks:
        raise InputError(NO_MASK_DRAFTS)
    if not calibration.policy.has_logits:
        raise InputError(NO_REGRESSION_DRAFTS)


def _findings_by(calibration: Calibration) -> str:
    """How a draft and its gate name the calibration that decided the findings."""
    return calibration.id if calibration.policy.has_outputs else ""


class StudyDrafter:
    """Drafts for one model's reports.

    Args:
        drafter: "top_class", or a drafter's bundle.
        attributes: what the gate groups by.
    """

    def __init__(
        self, drafter: str, model: Model, calibration: Calibration, attributes: Iterable[str], device: str | None = None
    ) -> None:
        _check_draftable(calibration)
        self.attributes = tuple(attributes)
        if foreign := [name for name in self.attributes if not is_header_attribute(name)]:
            raise InputError(
                f"The gate groups by {listed(map(repr, foreign))}, which no DICOM header holds. Group by sex, age, "
                "ethnicity, view, or a DICOM keyword or tag."
            )
        self.writer: TopClass | BundleDrafter
        if isinstance(model, NoClassifier):
            self.writer = model.drafter
        elif drafter == TOP_CLASS:
            self.writer = TopClass(model.fingerprint, calibration)
        else:
            self.writer = BundleDrafter(drafter, device)
            if (self.writer.input.kind, self.writer.input.views) != (model.input.kind, model.input.views):
                raise InputError(
                    f"The drafter {drafter} and the model {model.name} read different cases. Give a drafter with the "
                    "same kind and views under conformal.input in its metadata."
                )

    def __call__(self, report: Report) -> Drafted:
        """Draft a study, and never raise. It must be one case, so that the drafter sees all that was assessed."""
        case = report.images[0]
        told = shared_attributes([read_attributes(header, self.attributes) for header in case.headers], "")
        blank = Draft(
            report.study_uid,
            "",
            drafter=self.writer.fingerprint,
            patient_id=told["patient_id"],
            attributes={name: told[name] for name in self.attributes},
            findings=dict(report.decision.findings),
            confidence=report.decision.confidence,
            calibration=_findings_by(report.calibration),
        )
        if blank.confidence == "non_diagnostic":
            return Drafted(blank, Note("non_diagnostic"))
        if len(report.images) > 1:
            return Drafted(blank, Note("not_one_case", nouns=NOUNS[case.kind][1]))
        try:
            return self._written(report, blank)
        except Exception as error:  # a bundle can name any code, and the findings must still go out
            return Drafted(blank).failed(error)

    def _written(self, report: Report, blank: Draft) -> Drafted:
        if isinstance(self.writer, TopClass):
            own = self.writer(report)
            obstacle = "" if own.text else Note("top_class_contradicts")
        else:
            own = self.writer([source.file for source in report.images[0].sources])
            obstacle = Note("not_for_drafter") if own.confidence == "non_diagnostic" else ""
        draft = with_writing_of(own, blank)
        Inputs.of([draft])  # one past the limits would stop a whole batch
        return Drafted(draft, obstacle)


class GatedRecord(TypedDict):
    """A gated draft in the ledger. `draft` has the fields of a `Draft`, whose text may be withheld."""

    gate: str
    draft: dict[str, JsonValue]
    release: ReleaseRecord


@dataclass(frozen=True)
class Gated:
    """A draft with the gate's answer. Only `shown` is for the report: the rest may hold a withheld text."""

    drafted: Drafted
    release: Release
    shown: ReportedDraft

    def onto(self, report: Report) -> Report:
        return replace(report, draft=self.shown)

    def record(self) -> GatedRecord:
        """The form that the ledger keeps. A number that JSON can't hold is null."""
        draft = json.loads(json.dumps(asdict(self.drafted.draft), default=float), parse_constant=lambda _: None)
        return {"gate": self.shown.gate, "draft": draft, "release": self.release.record()}


@dataclass(frozen=True)
class GatedDrafter:
    """A drafter with the gate that was calibrated for it."""

    drafter: StudyDrafter
    gate: Gate

    def draft(self, report: Report) -> Drafted:
        drafted = self.drafter(report)
        if not drafted.obstacle:
            try:
                self.gate.inputs.check(Inputs.of([drafted.draft]))
            except InputError as error:
                return drafted.failed(error)
        return drafted

    def release(self, batch: Sequence[Drafted]) -> list[Gated]:
        """Gate a batch. Drafts with an obstacle are ineligible, so they leave it before the selection."""
        answers = iter(apply_gate(self.gate, [one.draft for one in batch if not one.obstacle]))
        return [
            self._gated(one, withheld(self.gate, one.draft, one.obstacle) if one.obstacle else next(answers))
            for one in batch
        ]

    def __call__(self, report: Report) -> Gated:
        """One study on its own, for a gate in stream mode. Never fails."""
        drafted = self.draft(report)
        try:
            return self.release([drafted])[0]
        except Exception as error:  # the findings must still go out
            return self.release([replace(drafted.failed(error), obstacle=Note("gate_failed"))])[0]

    def score(self, drafted: Drafted) -> float:
        """What the gate compares with its threshold, or NaN for an ineligible draft."""
        if drafted.obstacle:
            return nan
        try:
            examined = self.gate.examiner()([drafted.draft]).within(self.gate.ranges)
        except Exception:  # the draft is withheld for the same fault
            return nan
        return float(scores_of(self.gate.predictor, examined.features)[0]) if examined.eligible[0] else nan

    def _gated(self, drafted: Drafted, release: Release) -> Gated:
        writer = self.drafter.writer
        shown = ReportedDraft(writer.name, writer.fingerprint, self.gate.id, notes=release.notes)
        if release.released:
            shown = replace(shown, text=drafted.draft.text, promise=promise(self.gate))
        return Gated(drafted, release, shown)


def open_gate(drafter: str | None, gate: Path | str | None) -> Gate | None:
    """The gate in a file or a bundle, or None if neither a drafter nor a gate is named."""
    if not (drafter or gate):
        return None
    if not gate:
        raise InputError(
            "A drafter needs a gate. Make one with `draft` and `gate calibrate`, and give it with --gate, or as "
            "`gate` in the node file."
        )
    if not drafter:
        raise InputError(
            "A gate needs a drafter. Give the one that it was calibrated for with --drafter, or as `drafter` in the "
            "node file."
        )
    return Gate.load(gate if Path(gate).is_file() else bundle_gate(gate) or gate)


def open_reader(
    bundle: str | Path | None,
    calibration: Calibration | Path | None,
    drafter: str | None,
    gate: Gate | None = None,
    device: str | None = None,
    select: Selection | None = None,
) -> tuple[Model, Calibration]:
    """The model that reads the studies, with its calibration. Without a bundle, the drafter and its gate stand in."""
    if bundle:
        return open_model(bundle, calibration, device, select)
    if not drafter or drafter == TOP_CLASS or calibration:
        needs = "A calibration" if calibration else TOP_CLASS if drafter else "Without a drafter, a report"
        raise InputError(f"{needs} needs a model. Give its bundle with --bundle, or as `bundle` in the node file.")
    model = NoClassifier(BundleDrafter(drafter, device))
    model.selection = model.selection.narrowed(select)
    fitted = _calibration_of(gate, model.fingerprint)
    if gate and not gate.inputs.calibration and input_rules(model).lacking_scope(fitted):
        raise InputError(
            f"The gate does not record what kind of images it saw, so any image would get a draft. {_AGAIN}"
        )
    return model, fitted


def _calibration_of(gate: Gate | None, fingerprint: str) -> Calibration:
    """What a gate knows of its cases: their scope, and their scores for the drift watch."""
    task = Drafting(DraftingPolicy(task="drafting", alpha=0.5), (), has_label=False)
    scores = [score for own in (gate.groups if gate else ()) for score in (*own.bad_scores, *(own.good_scores or ()))]
    evidence, count = torch.tensor(scores, dtype=torch.float64)[:, None], len(scores)
    references = drift_references(task, evidence, task.truth([None] * count, str), torch.arange(count))
    everyone = Thresholds(group={}, cases=max(count, 1), findings={}, **references)
    return Calibration(
        format="calibration",
        format_version=2,
        policy=task.policy,
        classes=(),
        model=fingerprint,
        **task.tuning._asdict(),
        scope=(gate and gate.scope) or Scope(),
        has_label=False,
        rows=gate.rows if gate else 0,
        tuning_cases=0,
        pooled=everyone,
        groups=(everyone,),
    )


def open_drafter(
    drafter: str, gate: Gate, model: Model, calibration: Calibration, device: str | None = None
) -> GatedDrafter:
    """Pair a drafter with its gate. Refuses a gate whose bound would not hold for these drafts."""
    _check_draftable(calibration)
    if not gate.inputs.drafter:
        raise InputError(f"The gate names no drafter, so there is no way to check that it fits {drafter}. {_AGAIN}")
    if gate.inputs.calibration != (decider := _findings_by(calibration)):
        now = f"{model.name} is decided by {decider}" if decider else "no classifier's bundle is named"
        known = f"the calibration {gate.inputs.calibration}" if gate.inputs.calibration else "no calibration"
        raise InputError(
            f"The gate was made with the findings of {known}, but {now}. Its guarantee holds only with the findings "
            f"that it was made with. {_AGAIN}"
        )
    study_drafter = StudyDrafter(drafter, model, calibration, gate.policy.attributes, device)
    if not same_model(gate.inputs.drafter, fingerprint := study_drafter.writer.fingerprint):
        raise InputError(
            f"The gate is for the drafter {gate.inputs.drafter}, but {drafter} has the fingerprint {fingerprint}. "
            f"{_AGAIN}"
        )
    if len(gate.inputs.findings) != len(calibration.task.policy_findings):
        raise InputError(f"The gate was made without some of the findings of {model.name}. {_AGAIN}")
    if gate.is_outdated:  # which also refuses another labeler
        log.warning("%s: %s", model.name, OUTDATED)
    return GatedDrafter(study_drafter, gate)
