"""From a study's files to its report. The handlers, the overlays, `report` and the node all assemble it here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from pydicom import uid

from monai_conformal import __version__
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.decision import Decision, combine, undecided
from monai_conformal.dicom.attributes import read_attributes
from monai_conformal.dicom.cases import COPY, NOT_DICOM, Case, FileTally, gather_cases
from monai_conformal.dicom.header import peek_header, text_of
from monai_conformal.dicom.history import first_study_cell, without_first_study
from monai_conformal.dicom.scope import InputRules
from monai_conformal.dicom.selection import NOT_AN_IMAGE, NOUNS, OUR_OWN, Input, shared_attributes
from monai_conformal.dicom.slices import is_unplaced
from monai_conformal.errors import InputError
from monai_conformal.notes import Note
from monai_conformal.reports.formats import DICOM_FORMATS, case_key
from monai_conformal.reports.header import identity, source_warnings
from monai_conformal.reports.report import ModelInfo, Report, ReportedImage, ReportRecord, ReportRevision, Source
from monai_conformal.reports.text import describe
from monai_conformal.reports.values import Instance
from monai_conformal.tables.groups import FIRST_STUDY

_NEEDED_TO_CITE = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "Rows")

# Given a case and its attributes: its decision, a note on why it has none, or the error that it met.
Decider = Callable[[Case, dict[str, str]], Decision | Note | InputError]


@dataclass
class AssembledStudy(FileTally):
    """`report` is None if no image was for the model, or the images are not all one patient's.

    `attributes` are those of each of the report's cases, by its id.
    """

    report: Report | None = None
    attributes: dict[str, dict[str, str]] = field(default_factory=dict)


def assemble_study(
    files: Iterable[Path],
    rules: InputRules,
    calibration: Calibration,
    model: ModelInfo,
    decide: Decider,
    replaces: ReportRecord | None = None,
    incomplete: str = "",
    first_study: bool | None = None,
) -> AssembledStudy:
    """Report on all files of one study. A case without a decision leaves every finding undetermined.

    So does an image that may be for the model but does not say, and `incomplete`: a sentence on why more was due.
    """
    study, wanted = AssembledStudy(), rules.input
    noun = NOUNS[wanted.kind][0]
    found, unusable = gather_cases(sorted(map(Path, files)), rules.selection, wanted, (), study)
    cases = {case.id: case for case in found}
    sources = {case.id: [_source(file, wanted) for file in case.files] for case in found}
    all_cited = _add_citable(unusable, sources, wanted)
    obstacle = _obstacle(study, rules.lacking_scope(calibration), incomplete, all_cited, noun)

    def decision_of(case: Case | None, attributes: dict[str, str]) -> Decision | Note:
        unread = Note("unreadable", article="The" if wanted.kind == "image" else "A", noun=noun)
        if not case:
            return unread
        if case.refusal:
            study.fail(case.refusal)
            study.refused += 1
            return Note("refused", cause=case.refusal.reason)
        answer = rules.reason_outside(calibration, attributes) or obstacle or decide(case, attributes)
        if isinstance(answer, InputError):
            study.fail(answer)
            return unread
        study.scored += 1
        return answer

    images, from_headers = [], without_first_study(calibration.policy.attributes)
    for case_id, parts in sources.items():
        told = [read_attributes(part.header, from_headers) for part in parts]
        traits = cases[case_id].attributes if case_id in cases else {}
        attributes = study.attributes[case_id] = rules.relevant(traits | shared_attributes(told, case_id))
        attributes[FIRST_STUDY] = first_study_cell(first_study)
        answer = decision_of(cases.get(case_id), attributes)
        decision = undecided(calibration, case_id, attributes, answer) if isinstance(answer, Note) else answer
        images.append(ReportedImage.of(parts, decision, wanted.kind))
    try:
        study.report = build_report(calibration, model, images, replaces, _not_assessed(study)) if images else None
    except InputError as error:  # two patients under one study UID
        study.fail(error)
        study.scored = study.refused = 0
    return study


def _obstacle(study: FileTally, no_scope: str | None, incomplete: str, all_cited: bool, noun: str) -> Note | None:
    """Why no case of the study may be decided."""
    if no_scope or incomplete:
        return Note("no_scope", cause=no_scope) if no_scope else Note("incomplete", cause=incomplete)
    if not all_cited:
        return Note("beside_damage", noun=noun)
    return Note("beside_doubt", lack=min(study.in_doubt), noun=noun) if study.in_doubt else None


def _not_assessed(tally: FileTally) -> list[Note]:
    """Notes on the skipped images. Without them, "ruled out" would read as a result for every image of the study."""
    return [
        Note("not_assessed", count=count, images=NOUNS["image"][count > 1], rule=reason)
        for reason, count in sorted(tally.skipped.items())
        if reason not in (NOT_DICOM, COPY, NOT_AN_IMAGE, OUR_OWN)
    ]


def _source(file: Path, wanted: Input) -> Source:
    header = peek_header(file)
    return Source(header, file, ", ".join(wanted.views_of(header)))


def _add_citable(unusable: list[Path], sources: dict[str, list[Source]], wanted: Input) -> bool:
    """Add each unusable file that a report can cite to its case, and return whether all could be cited."""
    cited = {text_of(one.header, "SOPInstanceUID") for parts in sources.values() for one in parts}
    added = 0
    for source in (_source(file, wanted) for file in unusable):
        instance = text_of(source.header, "SOPInstanceUID")
        if all(text_of(source.header, key) for key in _NEEDED_TO_CITE) and instance not in cited:
            sources.setdefault(wanted.case_id(source.header), []).append(source)
            cited.add(instance)
            added += 1
    return added == len(unusable)


def build_report(
    calibration: Calibration,
    model: ModelInfo,
    images: Sequence[ReportedImage],
    replaces: ReportRecord | None = None,
    notes: Sequence[str] = (),
) -> Report:
    """A new report, with new UIDs, on the images of one study. `replaces` is the `record()` of an earlier one."""
    study_uid = _one_study(images)
    predecessor = ReportRevision.to_replace(replaces, study_uid) if replaces else None
    images = [replace(image, seg=_new_instance("seg")) if image.has_masks else image for image in images]
    decisions = [image.decision for image in images]
    decision = combine(calibration, decisions)
    created = datetime.now().astimezone().replace(microsecond=0)
    if any(image.kind == "volume" and is_unplaced(image.header) for image in images):
        notes = [*notes, Note("frames_unplaced")]
    wording = replace(
        describe(calibration, decision, decisions, NOUNS[images[0].kind], [*notes, *source_warnings(images[0].header)]),
        notice=model.notice or "",
        provenance=provenance(calibration, model, created),
        replacement=_replacement(replaces, images) if replaces else "",
    )
    instances = {case_key("seg", n): one.seg for n, one in enumerate(images, 1) if one.seg and one.has_masks}
    instances |= {name: _new_instance(name) for name, one in DICOM_FORMATS.items() if not one.per_case}
    return Report(study_uid, model, calibration, tuple(images), decision, wording, created, instances, predecessor)


def provenance(calibration: Calibration, model: ModelInfo, created: datetime) -> Note:
    origin = {"model": model.name, "version": model.version, "fingerprint": model.fingerprint}
    return Note("provenance", **origin, calibration=calibration.id, time=_moment(created), release=__version__)


def _new_instance(name: str) -> Instance:
    return Instance(str(DICOM_FORMATS[name].sop_class), str(uid.generate_uid(None)), str(uid.generate_uid(None)))


def _replacement(old: ReportRecord, images: Sequence[ReportedImage]) -> Note:
    """A SEG can't be retracted from a PACS, so the report says if the earlier ones are no longer valid."""
    code = "replaces_verified" if old.get("verification") else "replaces"
    if {Instance(**case["seg"]) for case in old.get("cases", ()) if "seg" in case} - {image.seg for image in images}:
        code += "_and_masks"
    return Note(code, time=_moment(datetime.fromisoformat(old["created"])))


def _one_study(images: Sequence[ReportedImage]) -> str:
    """The study's UID. Refuses images of several studies or patients."""
    if not images:
        raise InputError("A report needs at least one image.")
    first = images[0]
    earlier: dict[str, tuple[str, Path]] = {}
    for image in (source for case in images for source in case.sources):
        for keyword, value in identity(image.header).items():
            known, file = earlier.setdefault(keyword, (value, image.file))
            if value != known:
                what = "studies" if keyword == "StudyInstanceUID" else "patients"
                raise InputError(
                    f"{file} and {image.file} differ in {keyword}, and one report can't cover two {what}. "
                    "Correct the headers, or report on them separately."
                )
    if study_uid := text_of(first.header, "StudyInstanceUID"):
        return study_uid
    raise InputError(f"{first.file}: has no StudyInstanceUID. Export it again, keeping that attribute.")


def _moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S %z}"
