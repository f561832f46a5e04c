"""Write a report for each study of a run."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ignite.engine import Engine, Events
from monai.apps import get_logger

from monai_conformal.calibration.calibration import Calibration, as_calibration
from monai_conformal.calibration.decision import Decision
from monai_conformal.dicom.cases import Case
from monai_conformal.dicom.volumes import is_blank_case
from monai_conformal.errors import InputError, listed
from monai_conformal.handlers.engines import iteration_data, sampler_of
from monai_conformal.metrics.distributed import gather, is_first_rank
from monai_conformal.notes import Note
from monai_conformal.reports.formats import write_report
from monai_conformal.reports.report import ModelInfo
from monai_conformal.reports.study import assemble_study
from monai_conformal.tables.names import yes_or_no
from monai_conformal.transforms.data import CaseMetadata, read_cases
from monai_conformal.transforms.decision import PackedDecision, read_decisions

logger = get_logger(__name__)


class ReportSaver:
    """Write a report for each study when a run ends: a structured report, a picture, JSON, and a SEG for any masks.

    The handler needs `ReadDemographicsd` in the preprocessing and `ConformalDecisiond` in the postprocessing. A study's
    images may be spread over batches and ranks, but they must all be in one run. Give the run every file of a study, as
    `selected_images` does, so that the report can list skipped images as not assessed. If a file cannot be loaded,
    MONAI stops the run and no report is written.

    Args:
        output_dir: the folder to write to.
        calibration: the calibration that `ConformalDecisiond` uses, or the path of its file.
        name: the model's name, as the reports give it.
        version: the model's version.
        notice: a line for the readers of every report, such as "For research only."
        decision_key: the key of `ConformalDecisiond`'s output.
        demographics_key: the key of `ReadDemographicsd`'s output.

    Raises:
        InputError: during a run, the images are not DICOM, the decisions come from another calibration, or a study's
            report could not be completed. In the last case the other studies still get their reports.
    """

    def __init__(
        self,
        output_dir: str | Path,
        calibration: Calibration | str | Path,
        name: str,
        version: str,
        notice: str = "",
        decision_key: str = "decision",
        demographics_key: str = "demographics",
    ) -> None:
        self.output_dir = Path(output_dir)
        self.calibration = as_calibration(calibration)
        self.model = ModelInfo(name, str(version), self.calibration.model or "unknown", notice)
        self.decision_key = decision_key
        self.demographics_key = demographics_key
        self._reset()

    def attach(self, engine: Engine) -> None:
        """Attach the handler to an engine. MONAI's evaluators do this for their `val_handlers`."""
        engine.add_event_handler(Events.EPOCH_STARTED, self._reset)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def _reset(self) -> None:
        self._rows: list[tuple[CaseMetadata, PackedDecision]] = []

    def _collect(self, engine: Engine) -> None:
        for data in iteration_data(engine):
            records, count = read_decisions(data, self.decision_key)
            cases = read_cases(data, count, self.demographics_key, self.calibration.policy.attributes)
            if any(record.calibration != self.calibration.id for record in records):
                raise InputError("ReportSaver and ConformalDecisiond have different calibrations. Give both the same.")
            if not all(case.skipped or (case.rules and case.study_uid) for case in cases):
                raise InputError("Reports need DICOM images, and ReadDemographicsd in the preprocessing.")
            self._rows += zip(cases, records, strict=True)

    def _save(self, engine: Engine) -> None:
        rows, kept = gather(self._rows, [case.file for case, _ in self._rows], sampler_of(engine))
        self._reset()
        if not is_first_rank():
            return
        studies = defaultdict(list)
        for case, decision in (rows[index] for index in kept):
            studies[case.study_uid].append((case, decision))
        for reason, count in Counter(rows[index][0].skipped for index in kept if rows[index][0].skipped).items():
            logger.info("Images skipped: %d (%s)", count, reason)
        wanted = [study for study in studies.values() if not all(case.skipped for case, _ in study)]
        errors = [error for study in wanted for error in self._write(study)]
        logger.info("Reports are in %s, for %d studies.", self.output_dir, len(wanted))
        if errors:
            raise InputError(f"Not every study got a complete report. {listed(errors)}")

    def _write(self, study: Sequence[tuple[CaseMetadata, PackedDecision]]) -> list[InputError]:
        """One study's failure must not cost the others their reports."""
        decided = {frozenset(map(Path, case.files or [case.file])): (case, decision) for case, decision in study}

        def decide(gathered: Case, _: object) -> Decision | Note | InputError:
            if not (row := decided.get(frozenset(gathered.files))):
                return InputError(
                    f"{gathered.files[0]}: was not scored together with the other files of its case. Give the run "
                    "each case once, with all of its files."
                )
            case, decision = row
            is_blank = case.blank is None and is_blank_case(case.files or [case.file], case.kind)
            return Note("blank") if is_blank else decision.whole()  # of the loaders, only ours have looked

        files = {file for own in decided for file in own} | {Path(file) for case, _ in study for file in case.others}
        rules = next(case.rules for case, _ in study if case.rules)
        said = {yes_or_no(case.first_study) for case, _ in study if not case.skipped}
        first = said == {"yes"} if said in ({"yes"}, {"no"}) else None
        try:
            assembled = assemble_study(files, rules, self.calibration, self.model, decide, first_study=first)
            if assembled.report and assembled.has_result:
                write_report(assembled.report, self.output_dir)
        except InputError as error:
            return [error]
        return assembled.unreadable
