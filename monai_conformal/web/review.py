"""What a reviewer sends: a label or reference report, or a text to sign or reject."""

import hashlib
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import FormData, UploadFile

from monai_conformal.errors import InputError
from monai_conformal.node.monitoring.labels import record_label
from monai_conformal.node.monitoring.state import monitoring_status
from monai_conformal.node.monitoring.true_masks import ReducedMask
from monai_conformal.node.review import DiscordError, Review, Reviewer, plain_text
from monai_conformal.node.store.actions import StaleError, Urgency, was_recorded
from monai_conformal.node.store.ledger import Revision
from monai_conformal.web.site import LABEL_ROUTE, Form, Number, Site, Visit, Visitor, field, number_in
from monai_conformal.web.study import StoredReport, show_images, show_study

routes = APIRouter()

_ANSWERS = {"yes": True, "no": False, "unknown": None}
_EXTENSIONS = (".nii.gz", ".nii")  # other formats are told by their content


@routes.post(LABEL_ROUTE)
def label(visit: Visitor, report: Number, form: Form) -> Response:
    visit.require("reviewer")
    site, stored, is_blind = visit.site, StoredReport.numbered(visit.site, report), "blind" in form
    study, submission = stored.row.study, _submission(report, form)
    try:
        _seen(site, stored, form)
        given = _truth(stored, form)
        given.update(seen=field(form, "seen"), submission=submission)
        record_label(site.ledger.engine, study, stored.row.model, visit.user.login, **given)
    except InputError as error:
        if not _is_repeat(visit, study, error, submission):
            refusal = (_status(error), str(error), form)
            return show_images(visit, stored, *refusal) if is_blind else show_study(visit, study, *refusal)
    stored = StoredReport(site, stored.row)  # with the new label
    if not is_blind or stored.missed:
        return RedirectResponse(f"/studies/{study}", 303)
    return RedirectResponse(f"/reports/{report}/label" if stored.is_blind else "/review/drawn", 303)


@routes.post("/reports/{report}/review")
def review(visit: Visitor, report: Number, form: Form) -> Response:
    visit.require("reviewer")
    site, user, stored = visit.site, visit.user, StoredReport.numbered(visit.site, report)
    study, submission = stored.row.study, _submission(report, form)
    try:
        revision = _seen(site, stored, form)
        if field(form, "verdict") not in ("approve", "reject") or field(form, "findings") not in ("keep", "withdraw"):
            raise InputError("Say whether the model's findings stay in the report, then sign or reject.")
        signature = (str(user.name), str(user.organization)) if form["verdict"] == "approve" else None
        verdict = (signature, field(form, "text"), form["findings"] == "keep")
        suspends = site.config.monitoring.suspend
        monitors = (one for one in monitoring_status(site.ledger.engine) if one["model"] == stored.row.model)
        shifted = [shift["finding"] for one in monitors for shift in one["prevalence_alarms"] if suspends]
        doubts = (stored.missed, suspends and stored.in_alarm, shifted)
        urgency = next((one for one in get_args(Urgency) if one == field(form, "urgency")), None)
        said = (urgency, field(form, "confirmed"), submission)
        reviewer = Reviewer(site.ledger, site.spool, site.config.named_destinations())
        reviewer(Review(user.login, revision, stored.row.model, *verdict, *doubts, *said), stored.calibration)
    except InputError as error:
        if not _is_repeat(visit, study, error, submission):
            asked = [("discord", str(error))] if isinstance(error, DiscordError) else []
            return show_study(visit, study, _status(error), str(error), FormData([*form.multi_items(), *asked]))
    return RedirectResponse(f"/studies/{study}", 303)


def _submission(report: int, form: FormData) -> str:
    """Equal for both halves of a double click. The form's token keeps anybody from guessing a text by it."""
    sent = [(key, value if isinstance(value, str) else _file_digest(value)) for key, value in form.multi_items()]
    return hashlib.sha256(ascii([report, sent]).encode()).hexdigest()[:32]


def _file_digest(upload: UploadFile) -> str:
    digest = hashlib.sha256()
    while chunk := upload.file.read(2**20):
        digest.update(chunk)
    upload.file.seek(0)
    return digest.hexdigest()


def _is_repeat(visit: Visit, study: int, error: InputError, submission: str) -> bool:
    """A form that is stale only because it went through itself is answered as it was the first time."""
    return isinstance(error, StaleError) and was_recorded(visit.site.ledger.engine, study, visit.user.login, submission)


def _seen(site: Site, stored: StoredReport, form: FormData) -> Revision:
    """The study as the page showed it, if that is still current."""
    seen = Revision(stored.row.study, number_in(form, "revision"))
    if not site.queries.is_current(stored.row.id, seen):
        raise StaleError
    return seen


def _truth(stored: StoredReport, form: FormData) -> dict[str, Any]:
    """A form without a tick gives no label, since “None of these” has a box of its own."""
    ticked, reference = [str(name) for name in form.getlist("label")], plain_text(field(form, "reference"))
    if value := field(form, "value").strip():
        ticked = [value]
    if ticked and "none" in form:
        raise InputError("Tick either labels or “None of these”, not both.")
    answers = {name: field(form, f"label_{name}") for name in stored.calibration.findings}
    truth = {
        "label": ticked if ticked or "none" in form else None,
        "answers": {name: _ANSWERS[word] for name, word in answers.items() if word in _ANSWERS} or None,
        "reference": reference or None,
        "aligned": _ANSWERS.get(field(form, "aligned")),
        "mask": _mask(stored, form),
        "clear_reference": "clear_reference" in form or None,
    }
    if all(value is None for value in truth.values()):
        task = stored.calibration.task
        choice = (
            "Give the true value" if task.measurand else f"Choose the true {'mask' if task.structures else 'label'}"
        )
        choice = choice if stored.calibration.has_label else "Answer for a finding"
        raise InputError(f"{choice}, or give the reference report.")
    return truth | {"case": field(form, "case") or None}


def _mask(stored: StoredReport, form: FormData) -> ReducedMask | None:
    upload = form.get("mask")
    if not (isinstance(upload, UploadFile) and upload.filename and stored.calibration.task.structures):
        return None
    own = [case for _, case in stored.cases if field(form, "case") in ("", case.uid)]
    if len(own) != 1:
        raise InputError(
            "Nothing was recorded: a mask is for one image or series. Choose one, and give the file again."
        )
    with TemporaryDirectory() as folder:
        file = Path(folder, "mask" + next((one for one in _EXTENSIONS if upload.filename.lower().endswith(one)), ""))
        with file.open("wb") as copy:
            shutil.copyfileobj(upload.file, copy)
        try:
            return stored.site.masks.reduce(own[0], file)
        except InputError as error:
            raise InputError(f"Nothing was recorded. {str(error).replace(str(file), upload.filename[:100])}") from None


def _status(error: InputError) -> int:
    return 409 if isinstance(error, StaleError) else 422
