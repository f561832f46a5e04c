"""One study: its current reports and their history; the report's picture; and its images alone, for labelling."""

from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Self

from fastapi import APIRouter, HTTPException, Response
from PIL import Image
from starlette.datastructures import FormData

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.dicom.header import peek_header, read_file, text_of
from monai_conformal.node.monitoring.cases import StoredCase
from monai_conformal.node.monitoring.drift import alarm_scopes
from monai_conformal.node.monitoring.labels import LabelledStudy, cases_of, true_sizes
from monai_conformal.node.status import history
from monai_conformal.node.store.actions import recent_actions
from monai_conformal.node.store.dashboard import NumberedReport, StudySummary
from monai_conformal.node.store.patients import Patient, patients_of
from monai_conformal.reports.revisions import stored_result
from monai_conformal.reports.text import ReportText
from monai_conformal.web.pages import page
from monai_conformal.web.site import Number, Site, Visit, Visitor
from monai_conformal.web.viewer.routes import viewing

routes = APIRouter()

_PATIENT = ("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyDescription")


@dataclass(frozen=True)
class StoredReport:
    site: Site
    row: NumberedReport

    @classmethod
    def numbered(cls, site: Site, number: int) -> Self:
        if not (found := site.queries.report(number)):
            raise HTTPException(404)
        return cls(site, found)

    @cached_property
    def calibration(self) -> Calibration:
        return self.site.queries.calibration(self.row.calibration)

    @cached_property
    def wording(self) -> ReportText:
        """Only from format version 2 on."""
        record = self.row.record
        return ReportText.stored(record["wording"], record["confidence"], record["model"]["notice"] or "")

    @cached_property
    def labelling(self) -> LabelledStudy:
        return cases_of(self.site.ledger.engine, self.row.study, self.row.model)

    @property
    def cases(self) -> list[tuple[int, StoredCase]]:
        """Numbered as in the report."""
        numbers = {one["id"]: number for number, one in enumerate(self.row.record["decisions"], 1)}
        return [(numbers[case.uid], case) for case in self.labelling.cases if case.uid in numbers]

    @cached_property
    def missed(self) -> list[str]:
        """The titles of the findings that are ruled out, though a case is recorded to have them."""
        task, result = self.calibration.task, stored_result(self.row.record)
        each = (task.wrongly_ruled(result, case.label, case.answers) for _, case in self.cases if case.has_truth)
        return list(dict.fromkeys(task.finding_title(name) for names in each for name in names))

    def true_sizes(self, case: StoredCase) -> str:
        return true_sizes(self.calibration.task, case.label or ())

    @property
    def is_blind(self) -> bool:
        return self.site.queries.is_blind(self.row.study, self.row.model)

    @cached_property
    def in_alarm(self) -> bool:
        return self.site.queries.in_alarm(self.row.study, alarm_scopes(self.site.ledger.engine))

    @property
    def picture(self) -> Path | None:
        """None once it has been deleted with the images."""
        file = self.row.files.get("picture")
        return path if file and (path := self.site.spool.root / file).exists() else None


@routes.get("/studies/{study}")
def study_page(visit: Visitor, study: Number) -> Response:
    return show_study(visit, study)


@routes.get("/reports/{report}/label")
def label_page(visit: Visitor, report: Number) -> Response:
    visit.require("reviewer")
    return show_images(visit, StoredReport.numbered(visit.site, report))


@routes.get("/reports/{report}/picture.png")
def picture(visit: Visitor, report: Number) -> Response:
    if not (path := StoredReport.numbered(visit.site, report).picture):
        raise HTTPException(404)
    Image.fromarray(read_file(path).pixel_array).save(content := BytesIO(), format="PNG", compress_level=3)
    return Response(content.getvalue(), media_type="image/png")


def show_study(
    visit: Visit, number: int, status: int = 200, problem: str = "", typed: FormData | None = None
) -> Response:
    """`typed` is a refused form, which is given back so that nobody's text is lost."""
    site = visit.site
    study = _study(site, number)  # first: whatever changes after this makes the page's forms stale
    shown = [StoredReport(site, row) for row in site.queries.current_reports(number)]
    shown.sort(key=lambda one: not one.row.record.get("verification"))  # another model's answer must not come first
    past = history(site.ledger.engine, number)
    return page(
        visit,
        "study",
        status,
        study=study,
        patient=_patient(site, number),
        shown=shown,
        replaced=[one for one in site.queries.signatures([number]) if not one.is_current],
        flagged_earlier=[one.model for one in site.queries.listed_reports([number], ()) if one.is_flagged_earlier],
        viewing=viewing(site, study, [one.row for one in shown]),
        runs=[run for run in past["runs"] if run["revision"] == study.revision],
        history=past,
        actions=recent_actions(site.ledger.engine, number),
        problem=problem,
        typed=typed or FormData(),
    )


def show_images(
    visit: Visit, stored: StoredReport, status: int = 200, problem: str = "", typed: FormData | None = None
) -> Response:
    """Always the model's current report, whichever was asked for."""
    site, number = visit.site, stored.row.study
    study = _study(site, number)
    reports = site.queries.current_reports(number)
    [current] = (one for one in reports if one.model == stored.row.model)
    values = {"study": study, "patient": _patient(site, number), "problem": problem, "typed": typed or FormData()}
    return page(
        visit, "label", status, one=StoredReport(site, current), viewing=viewing(site, study, reports), **values
    )


def _study(site: Site, number: int) -> StudySummary:
    if not (found := site.queries.studies_numbered([number])):
        raise HTTPException(404)
    return found[0]


def _patient(site: Site, number: int) -> dict[str, str]:
    file = site.queries.file_with_patient(number)
    header = peek_header(site.spool.root / file) if file else None
    told = {keyword: text_of(header, keyword) if header else "" for keyword in _PATIENT}
    told["age"] = Patient.of(header).age if header else ""
    newest = patients_of(site.ledger.engine, [number]).get(number, Patient())
    return told | {"newest_id": newest.id, "newest_name": newest.name, "earlier_id": newest.earlier_id}
