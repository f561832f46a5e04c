"""What a report says, gathered once for every format, and the typed form of its JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import NotRequired, Self, TypedDict, cast

from pydicom import Dataset

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.decision import Decision, DecisionRecord
from monai_conformal.calibration.fallback import Basis
from monai_conformal.dicom.selection import Kind
from monai_conformal.errors import InputError, refuse_newer
from monai_conformal.notes import Note, NoteRecord
from monai_conformal.reports.geometry import Geometry
from monai_conformal.reports.segments import Segment, segments_of
from monai_conformal.reports.text import STATUS, ReportText, TextRecord, WordingRecord, note_records
from monai_conformal.reports.values import Instance, source_instance
from monai_conformal.tasks.records import Confidence, Observation, Observations, Result, State, Structure
from monai_conformal.tasks.segmentation_policy import SegmentationPolicy

FORMAT_VERSION = 2
WITHHELD = Note("draft_withheld")


class ModelRecord(TypedDict):
    name: str
    version: str
    fingerprint: str
    notice: str | None


class CaseRecord(TypedDict):
    """What a decision's own record leaves out. `instances` are the case's images, as the SR cites them.

    `seg` is the SEG that holds its masks, if any: this report's, or in a reissue an earlier one's.
    """

    kind: Kind
    basis: Basis
    notes: list[NoteRecord]
    instances: list[dict[str, str]]
    seg: NotRequired[dict[str, str]]


class ReportedDraftRecord(TypedDict):
    """`drafter` has a name and a fingerprint."""

    released: bool
    text: str | None
    status: str
    promise: str | None
    notes: list[str]
    drafter: dict[str, str]
    gate: str


class VerificationRecord(TypedDict):
    name: str
    organization: str
    text: str
    edited: bool | None
    origin: str


class RevisionRecord(TypedDict):
    """`instances` has the fields of an `Instance` for each DICOM object, by its key."""

    revision: int
    created: str
    instances: dict[str, dict[str, str]]


class ReportRecord(RevisionRecord):
    """A report as JSON, as docs/reports.md describes it.

    Only a regression's has `estimate` and `interval`, and only a segmentation's `structures`. Format version 1 lacks
    the other keys that are not required. A review of a version 1 report repeats its sentences under the code `uncoded`,
    and gives `basis` as `none`. `study_uid` and the case ids are always the source's, even if the DICOM objects have
    derived UIDs.
    """

    format_version: int
    study_uid: str
    model: ModelRecord
    calibration: str
    set: list[str]
    estimate: NotRequired[float | None]
    interval: NotRequired[list[float] | None]
    structures: NotRequired[dict[str, Structure]]
    findings: dict[str, State]
    confidence: Confidence
    decisions: list[DecisionRecord]
    probabilities: dict[str, dict[str, float] | None]
    text: TextRecord
    draft: ReportedDraftRecord | None
    verification: VerificationRecord | None
    replaces: RevisionRecord | None
    cases: NotRequired[list[CaseRecord]]
    wording: NotRequired[WordingRecord]
    draft_notes: NotRequired[list[NoteRecord]]


@dataclass(frozen=True)
class ReportedDraft:
    """A draft as a report shows it. A withheld one has no `text`, and `notes` tell why."""

    drafter: str
    fingerprint: str
    gate: str
    text: str | None = None
    promise: str = ""
    notes: tuple[str, ...] = ()

    @property
    def status(self) -> str:
        return " ".join((WITHHELD, *self.notes)) if self.text is None else Note("draft_released")

    @property
    def provenance(self) -> str:
        return Note("draft_provenance", drafter=self.drafter, fingerprint=self.fingerprint, gate=self.gate)

    def record(self) -> ReportedDraftRecord:
        return {
            "released": self.text is not None,
            "text": self.text,
            "status": str(self.status),
            "promise": str(self.promise) or None,
            "notes": list(map(str, self.notes)),
            "drafter": {"name": self.drafter, "fingerprint": self.fingerprint},
            "gate": self.gate,
        }


@dataclass(frozen=True)
class Verification:
    """A reviewer's approval. `name` is a DICOM person name.

    `edited` tells whether `text` differs from the draft, and is None if there was no draft.
    """

    name: str
    organization: str
    text: str
    edited: bool | None

    @property
    def status(self) -> str:
        return Note("verified", name=readable_name(self.name), organization=self.organization)

    @property
    def origin(self) -> str:
        return Note("written" if self.edited is None else "edited" if self.edited else "approved")

    def record(self) -> VerificationRecord:
        return cast(VerificationRecord, asdict(self) | {"origin": str(self.origin)})


def readable_name(name: str) -> str:
    """A DICOM person name as people write it: Doe^Jane^^Dr becomes Dr Jane Doe."""
    family, given, middle, prefix, suffix, *_ = [*name.strip("=").split("=")[0].split("^"), "", "", "", ""]
    return " ".join(filter(None, (prefix, given, middle, family, suffix)))


@dataclass(frozen=True)
class ModelInfo:
    """The model behind a report. `notice` is what its makers want every reader to know."""

    name: str
    version: str
    fingerprint: str
    notice: str | None = None


@dataclass(frozen=True)
class Source:
    """A file behind a decision. `view` is the model's name for it, if the model reads views."""

    header: Dataset
    file: Path
    view: str = ""


@dataclass(frozen=True)
class ReportedImage:
    """A case and what was decided for it. Only the picture opens files.

    A series or a set of views has all of its images in `parts`, and the first of them in `header` and `file`.
    `seg` is the SEG that holds its masks.
    """

    header: Dataset
    file: Path
    decision: Decision
    kind: Kind = "image"
    parts: tuple[Source, ...] = ()
    seg: Instance | None = None

    @classmethod
    def of(cls, sources: Sequence[Source], decision: Decision, kind: Kind, seg: Instance | None = None) -> Self:
        return cls(sources[0].header, sources[0].file, decision, kind, () if kind == "image" else tuple(sources), seg)

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.parts or (Source(self.header, self.file),)

    @property
    def headers(self) -> list[Dataset]:
        return [source.header for source in self.sources]

    @property
    def has_masks(self) -> bool:
        """Not if it was not scored, nor if it was rebuilt from a report's JSON."""
        return any(self.decision.masks.packed.values())

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of([(source.file, source.header) for source in self.sources], self.kind == "volume")

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        shape = self.decision.masks.shape
        if self.kind == "views" or (*shape, 1)[:3] != self.geometry.shape:
            raise InputError(
                f"{self.file}: its masks have the shape {shape}, and its {self.kind} has {self.geometry.shape} "
                "columns, rows and slices. Give scores on the grid of one image or one volume, in that order."
            )
        return tuple(segments_of(self.decision))

    def record(self) -> CaseRecord:
        record: CaseRecord = {
            "kind": self.kind,
            "basis": self.decision.basis,
            "notes": note_records(self.decision.notes),
            "instances": [asdict(source_instance(header)) for header in self.headers],
        }
        if self.seg:
            record["seg"] = asdict(self.seg)
        return record


@dataclass(frozen=True)
class ReportRevision:
    """What tells one of a study's reports from the others."""

    revision: int
    created: datetime
    instances: Mapping[str, Instance]

    @classmethod
    def stored(cls, record: RevisionRecord) -> Self:
        instances = {name: Instance(**uids) for name, uids in record["instances"].items()}
        return cls(record["revision"], datetime.fromisoformat(record["created"]), instances)

    @classmethod
    def to_replace(cls, record: ReportRecord, study_uid: str) -> Self:
        refuse_newer("The report to replace", record.get("format_version"), FORMAT_VERSION)
        if record.get("format_version") not in (1, FORMAT_VERSION) or record.get("study_uid") != study_uid:
            raise InputError(
                f"The report to replace is of another study, or not in format version 1 or {FORMAT_VERSION}. "
                "Give the JSON of this study's last report."
            )
        return cls.stored(record)


@dataclass(frozen=True)
class Report:
    """One study's report by one model. Its UIDs and time are fixed here, so writing it again gives the same bytes."""

    study_uid: str
    model: ModelInfo
    calibration: Calibration
    images: tuple[ReportedImage, ...]
    decision: Result
    wording: ReportText
    created: datetime
    instances: Mapping[str, Instance]
    replaces: ReportRevision | None
    draft: ReportedDraft | None = None
    verification: Verification | None = None

    @property
    def status(self) -> str:
        return self.verification.status if self.verification else STATUS

    @property
    def observations(self) -> Observations:
        return self.calibration.task.observations(self.decision)

    @property
    def headers(self) -> list[Dataset]:
        return [header for image in self.images for header in image.headers]

    @cached_property
    def structures(self) -> tuple[Observation, ...]:
        """What a segmentation gives masks of, in their order."""
        task, policy = self.calibration.task, self.calibration.policy
        if not isinstance(policy, SegmentationPolicy):
            return ()
        return tuple(Observation(name, task.class_title(name), policy.entry(name).code) for name in task.structures)

    @property
    def revision(self) -> int:
        return self.replaces.revision + 1 if self.replaces else 1

    def record(self) -> ReportRecord:
        """The report as JSON."""
        decisions, draft, old = [image.decision for image in self.images], self.draft, self.replaces
        own = _revision_record(self.revision, self.created, self.instances)
        record: ReportRecord = {
            "format_version": FORMAT_VERSION,
            "study_uid": self.study_uid,
            "model": cast(ModelRecord, asdict(self.model)),
            "calibration": self.calibration.id,
            "set": list(self.decision.set),
            "findings": dict(self.decision.findings),
            "confidence": self.decision.confidence,
            "decisions": [decision.record() for decision in decisions],
            "probabilities": {decision.id: decision.probabilities for decision in decisions},
            "text": self.wording.text_record(self.status),
            "draft": draft.record() if draft else None,
            "verification": self.verification.record() if self.verification else None,
            "revision": own["revision"],
            "created": own["created"],
            "instances": own["instances"],
            "replaces": _revision_record(old.revision, old.created, old.instances) if old else None,
            "cases": [image.record() for image in self.images],
            "wording": self.wording.record(),
            "draft_notes": note_records(filter(None, (*draft.notes, draft.promise))) if draft else [],
        }
        if self.decision.measurement:
            record["estimate"], record["interval"] = self.decision.estimate, list(self.decision.interval or ()) or None
        if decisions[0].structures:
            record["structures"] = {name: one.copy() for name, one in self.decision.structures.items()}
        return record


def _revision_record(revision: int, created: datetime, instances: Mapping[str, Instance]) -> RevisionRecord:
    uids = {name: asdict(instance) for name, instance in instances.items()}
    return {"revision": revision, "created": created.isoformat(), "instances": uids}
