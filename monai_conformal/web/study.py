"""One study: its current reports and their history; or its images alone, for labelling."""

from typing import Any

from fastapi import APIRouter, HTTPException, Response
from sqlalchemy import select
from starlette.datastructures import FormData

from monai_conformal.dicom.header import peek_header
from monai_conformal.dicom.values import text_of
from monai_conformal.node.actions import recent_actions
from monai_conformal.node.overview import history
from monai_conformal.node.schema import arrivals, reports, studies, worklist
from monai_conformal.web.rendering import page
from monai_conformal.web.site import Number, Site, Visit, Visitor
from monai_conformal.web.stored import StoredReport

routes = APIRouter()

_PATIENT = ("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyDescription")


@routes.get("/studies/{study}")
def study_page(visit: Visitor, study: Number) -> Response:
    return show_study(visit, study)


@routes.get("/reports/{report}/label")
def label_page(visit: Visitor, report: Number) -> Response:
    visit.require("reviewer")
    return show_images(visit, StoredReport.numbered(visit.site, report))


def show_study(
    visit: Visit, number: int, status: int = 200, problem: str = "", typed: FormData | None = None
) -> Response:
    """`typed` is a refused form, which is given back so that nobody's text is lost."""
    site = visit.site
    study = _study(site, number)  # first: whatever changes after this makes the page's forms stale
    current = select(reports).join(worklist).where(worklist.c.study == number).order_by(worklist.c.model)
    shown = [StoredReport(site, row) for row in site.rows(current)]
    past = history(site.engine, number)
    return page(
        visit,
        "study",
        status,
        study=study,
        patient=_patient(site, number),
        shown=shown,
        runs=[run for run in past["runs"] if run["revision"] == study.revision],
        history=past,
        actions=recent_actions(site.engine, number),
        problem=problem,
        typed=typed or FormData(),
    )


def show_images(
    visit: Visit, stored: StoredReport, status: int = 200, problem: str = "", typed: FormData | None = None
) -> Response:
    """Always the model's current report, whichever was asked for."""
    site, number = visit.site, stored.row.study
    study = _study(site, number)
    [current] = site.rows(select(worklist.c.report).filter_by(study=number, model=stored.row.model))
    values = {"study": study, "patient": _patient(site, number), "problem": problem, "typed": typed or FormData()}
    return page(visit, "label", status, one=StoredReport.numbered(site, current.report), **values)


def _study(site: Site, number: int) -> Any:
    if not (found := site.rows(select(studies).where(studies.c.id == number))):
        raise HTTPException(404)
    return found[0]


def _patient(site: Site, number: int) -> dict[str, str]:
    """The ledger holds no names. They are in the newest report, or else in the images."""
    written = site.rows(select(reports.c.files).where(reports.c.study == number).order_by(reports.c.id.desc()).limit(1))
    kept = site.rows(select(arrivals.c.file).filter_by(study=number, state="kept").limit(1))
    files = [*(row.files["sr"] for row in written), *(row.file for row in kept)]
    header = peek_header(site.spool.root / files[0]) if files else None
    return {keyword: text_of(header, keyword) if header else "" for keyword in _PATIENT}
