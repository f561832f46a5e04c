"""Write a report for each study of a run."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.apps import get_logger

from monai_conformal.calibration.decision import Decision
from monai_conformal.calibration.fitted import Calibration, as_calibration
from monai_conformal.dicom.header import read_header
from monai_conformal.dicom.pixels import load_pixels
from monai_conformal.dicom.volumes import is_blank_case
from monai_conformal.errors import InputError, listed
from monai_conformal.handlers.engines import iteration_data, sampler_of
from monai_conformal.metrics.ranks import gather, is_first_rank
from monai_conformal.reports.content import ModelInfo, ReportedImage, Source, build_report
from monai_conformal.reports.writing import write_report
from monai_conformal.transforms.cases import Case, read_cases
from monai_conformal.transforms.decision import as_decision, decide_cases, read_decisions

logger = get_logger(__name__)


class ReportSaver:
    """Write the SR, the picture and the JSON of each study when a run ends, however its images were batched.

    It needs `ReadDemographicsd` in the preprocessing and `ConformalDecisiond` in the postprocessing. Skipped images
    are counted and are in no report.

    Args:
        output_dir: the folder to write to.
        calibration: the calibration that `ConformalDecisiond` uses, or its file.
        name: the model's name, for the reports.
        version: its version.
        notice: what readers must know about it, such as that it is for research only.
        decision_key: `ConformalDecisiond`'s output.
        demographics_key: `ReadDemographicsd`'s output.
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
        engine.add_event_handler(Events.EPOCH_STARTED, self._reset)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def _reset(self) -> None:
        self._rows: list[tuple[Case, Decision]] = []

    def _collect(self, engine: Engine) -> None:
        for data in iteration_data(engine):
            records, count = read_decisions(data, self.decision_key)
            cases = read_cases(data, count, self.demographics_key, self.calibration.policy.attributes)
            if any(record["calibration"] != self.calibration.id for record in records):
                raise InputError("ReportSaver and ConformalDecisiond have different calibrations. Give both the same.")
            if not all(case.skipped or (case.file and case.study_uid) for case in cases):
                raise InputError("Reports need DICOM images, and ReadDemographicsd in the preprocessing.")
            self._rows += zip(cases, map(as_decision, records), strict=True)

    def _save(self, engine: Engine) -> None:
        rows, kept = gather(self._rows, [case.file for case, _ in self._rows], sampler_of(engine))
        self._reset()
        if not is_first_rank():
            return
        studies = defaultdict(list)
        skipped: Counter[str] = Counter()
        for case, decision in (rows[index] for index in kept):
            if case.skipped:
                skipped[case.skipped] += 1
            else:
                studies[case.study_uid].append((case, decision))
        for reason, count in skipped.items():
            logger.info("Images skipped: %d (%s)", count, reason)
        errors = [error for study in studies.values() if (error := self._write(study))]
        logger.info("Studies reported in %s: %d", self.output_dir, len(studies) - len(errors))
        if errors:
            raise InputError(f"{len(errors)} of {len(studies)} studies have no report. {listed(errors)}")

    def _write(self, study: Sequence[tuple[Case, Decision]]) -> InputError | None:
        """One study's failure must not cost the others their reports."""
        try:
            write_report(build_report(self.calibration, self.model, self._images(study)), self.output_dir)
        except InputError as error:
            return error
        return None

    def _images(self, study: Sequence[tuple[Case, Decision]]) -> list[ReportedImage]:
        cases: dict[str, Case] = {}
        images = []
        for case, decision in sorted(study, key=lambda row: Path(row[0].file)):
            first = cases.setdefault(case.id, case)
            if first is case:
                parts = zip_longest(case.files or [case.file], case.views, fillvalue="")
                sources = [Source(read_header(file), Path(file), view) for file, view in parts]
                images.append(ReportedImage.of(sources, self._unless_blank(case, decision), case.kind))
            elif case.files:
                if set(case.files) != set(first.files):
                    raise InputError(f"{case.file} and {first.file} are in two cases with one UID. Give it once.")
            elif not _same_image(first, case):
                raise InputError(
                    f"{case.file}: differs from {first.file} but has its SOP Instance UID. Give each its own."
                )
        return images

    def _unless_blank(self, case: Case, decision: Decision) -> Decision:
        """Of the loaders, only ours have looked."""
        if case.blank is None and is_blank_case(case.files or [case.file], case.kind):
            classes, blank = self.calibration.classes, replace(case, blank=True)
            return decide_cases(self.calibration, torch.zeros(1, len(classes)), [blank], classes=classes)[0]
        return decision


def _same_image(one: Case, other: Case) -> bool:
    return replace(one, file=other.file) == other and np.array_equal(load_pixels(one.file), load_pixels(other.file))
