"""The `report` command's work: report on each study under a folder, and replace the earlier files together."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydicom import Dataset

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.dicom.cases import FileTally, gather_cases
from monai_conformal.dicom.header import find_files, peek_header, text_of
from monai_conformal.errors import InputError
from monai_conformal.models.model import Model
from monai_conformal.pipeline.drafts import Gated, GatedDrafter, open_drafter, open_gate, open_reader
from monai_conformal.pipeline.headerless_reports import headerless_masks, report_files
from monai_conformal.pipeline.staging import is_report, replace_reports, staging
from monai_conformal.pipeline.study import StudyOutcome, report_study
from monai_conformal.progress import Progress, quietly
from monai_conformal.reports.formats import case_files, report_paths, write_report
from monai_conformal.reports.formats.sr_reader import cited_instances
from monai_conformal.reports.report import ModelInfo, Report, ReportedImage
from monai_conformal.reports.revisions import withdrawal

_NO_HEADER = Dataset()
_NO_LONGER_REPORTED = "Its images were given again, and could not be reported on."


class StudyFolder:
    """The studies under a folder. Only their file names are held, and `tally` counts what became of them."""

    def __init__(self, folder: Path, files: Sequence[Path], model: Model, progress: Progress) -> None:
        self.model, self.progress, self.tally = model, progress, FileTally()
        self.studies: dict[str, list[Path]] = defaultdict(list)
        for file in progress(files, "Reading headers", len(files)):
            self.studies[text_of(peek_header(file), "StudyInstanceUID")].append(file)
        # A file without a study UID can't be a case, and is only counted or named.
        _, self.strays = gather_cases(self.studies.pop("", []), model.selection, model.input, (), self.tally)
        self.tally.check_found_dicom(folder, len(self.studies))
        self._patients = {file: text_of(peek_header(file), "PatientID") for file in self.strays}
        self._studies_in = Counter(each for own in self.studies.values() for each in {file.parent for file in own})

    def reports(self, calibration: Calibration) -> Iterator[Report]:
        return (report for report, _ in self.outcomes(calibration))

    def outcomes(
        self, calibration: Calibration, left_out: Container[str] = ()
    ) -> Iterator[tuple[Report, StudyOutcome]]:
        tally, strays = self.tally, self.strays
        studies = [files for uid, files in self.studies.items() if uid not in left_out]
        for study in self.progress(studies, "Reporting studies", len(studies)):
            outcome = report_study(self.model, calibration, [*study, *self._strays_of(study)])
            named = set(map(str, tally.unreadable)) if strays else set()
            tally.refused += outcome.refused
            tally.scored += outcome.scored
            tally.skipped += outcome.skipped
            tally.unreadable += [error for error in outcome.unreadable if str(error) not in named]
            if outcome.report and outcome.has_result:
                yield outcome.report, outcome

    def _strays_of(self, study: Sequence[Path]) -> list[Path]:
        """The files without a study UID that may be this study's: the patient's, and those that lie beside it.

        In a folder of many studies, a file that names no patient blocks only series and sets of views.
        """
        if not self.strays:
            return []
        patient, is_whole = text_of(peek_header(study[0]), "PatientID"), self.model.input.kind == "image"
        folders = {file.parent for file in study if not is_whole or self._studies_in[file.parent] == 1}
        return [file for file, own in self._patients.items() if file.parent in folders or (own and own == patient)]


def report_folder(
    folder: Path,
    bundle: str | Path | None,
    out: Path,
    calibration: Calibration | Path | None = None,
    device: str | None = None,
    progress: Progress = quietly,
    drafter: str | None = None,
    gate: Path | str | None = None,
    attributes: Path | None = None,
) -> FileTally:
    """Write the reports into `out`. The headers and pixels of one study at a time are held.

    A segmentation also reports on a folder of NIfTI files or pictures. `attributes` is a table about those.
    """
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder for the reports.")
    fitted_gate = open_gate(drafter, gate)
    files = find_files(folder)
    if bundle and not drafter and (of_files := headerless_masks(files, bundle, calibration)):
        return report_files(folder, files, bundle, of_files, out, attributes, device, progress)
    if attributes:
        raise InputError(
            f"{attributes}: --attributes is only for a segmentation of NIfTI, PNG or JPEG files, in a folder without "
            "DICOM. Leave it out."
        )
    model, fitted = open_reader(bundle, calibration, drafter, fitted_gate, device)
    gated = open_drafter(drafter, fitted_gate, model, fitted, device) if drafter and fitted_gate else None
    studies = StudyFolder(folder, files, model, progress)
    reports, tally = studies.reports(fitted), studies.tally
    with staging(out) as staged:
        for report in _with_drafts(reports, gated, tally, progress) if gated else reports:
            write_report(report, staged)
        if not tally.failed_wholly:
            for withdrawn in _withdrawals(studies.studies, fitted, model.info, staged, out):
                write_report(withdrawn, staged)
            replace_reports(staged, out, case_files)
    return tally


def _with_drafts(
    reports: Iterable[Report], gated: GatedDrafter, tally: FileTally, progress: Progress
) -> Iterator[Report]:
    streams = gated.gate.policy.mode == "stream"
    for report, one in ((each, gated(each)) for each in reports) if streams else _as_batch(reports, gated, progress):
        if one.drafted.error:
            tally.fail(InputError(f"{report.images[0].file}: {one.drafted.error}"))
        tally.drafts["released" if one.release.released else "withheld"] += 1
        yield one.onto(report)


def _as_batch(reports: Iterable[Report], gated: GatedDrafter, progress: Progress) -> Iterator[tuple[Report, Gated]]:
    """Gate all drafts at once. Reports wait in memory, without headers, so no withheld text touches the disk."""
    waiting, batch = [], []
    for report in reports:
        batch.append(gated.draft(report))
        stamps = [_stamp(source.file) for image in report.images for source in image.sources]
        waiting.append((_with_headers(report, lambda _: _NO_HEADER), stamps))
    for (report, stamps), one in progress(zip(waiting, gated.release(batch), strict=True), "Writing", len(batch)):
        files = (source.file for image in report.images for source in image.sources)
        if changed := [file for file, stamp in zip(files, stamps, strict=True) if _stamp(file) != stamp]:
            raise InputError(f"{changed[0]} changed after it was scored. Run again when the folder is complete.")
        yield _with_headers(report, peek_header), one


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _with_headers(report: Report, header_of: Callable[[Path], Dataset]) -> Report:
    images = (
        ReportedImage.of(
            [replace(one, header=header_of(one.file)) for one in case.sources], case.decision, case.kind, case.seg
        )
        for case in report.images
    )
    return replace(report, images=tuple(images))


def _withdrawals(
    studies: Mapping[str, Sequence[Path]], calibration: Calibration, model: ModelInfo, staged: Path, out: Path
) -> Iterator[Report]:
    """Withdraw each earlier report on images that now give no report, since it may rule something out."""
    for study_uid, files in studies.items():
        earlier = report_paths(study_uid, model.name, out)
        if (staged / earlier["json"].name).exists() or not (is_report(earlier["json"]) and is_report(earlier["sr"])):
            continue
        given = {text_of(peek_header(file), "SOPInstanceUID") for file in files}
        if given & {one.sop_instance_uid for one in cited_instances(peek_header(earlier["sr"]))}:
            record = json.loads(earlier["json"].read_bytes())
            yield withdrawal(calibration, model, record, earlier["sr"], _NO_LONGER_REPORTED)
