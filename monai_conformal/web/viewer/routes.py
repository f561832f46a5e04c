"""The viewer's requests. The model's answer has routes of its own, which the labelling page never asks."""

import json
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.responses import JSONResponse

from monai_conformal.dicom.header import text_of
from monai_conformal.dicom.slices import Slice
from monai_conformal.errors import InputError
from monai_conformal.node.store.dashboard import NumberedReport, StudySummary
from monai_conformal.reports.formats.contours import CT_WINDOWS, key_slices, slice_caption, upright
from monai_conformal.reports.geometry import orientation_of
from monai_conformal.reports.segments import Segment, colour_of
from monai_conformal.web.site import Number, Site, Visitor
from monai_conformal.web.viewer.frames import read_frame
from monai_conformal.web.viewer.outlines import outline
from monai_conformal.web.viewer.series import Reading, Series, kept_files, study_series

routes = APIRouter(prefix="/studies/{study}")

_STUDIES_KEPT, _SLICES_KEPT = 64, 10_000


class Viewing(NamedTuple):
    """What a page tells its viewer. `link` opens the study in the site's own."""

    study: int
    stamp: str
    has_images: bool
    link: str | None


class Opened(NamedTuple):
    study: StudySummary
    series: list[Series]


class Layer(TypedDict):
    """One structure's own or possible mask."""

    title: str
    colour: str
    is_possible: bool
    is_empty: bool


def viewing(site: Site, study: StudySummary, reports: Sequence[NumberedReport]) -> Viewing:
    has_images = any(file.exists() for file in kept_files(site, study))
    return Viewing(study.id, _stamp(study, reports), has_images, site.web.viewer_link(study.uid, study.accession))


def _stamp(study: StudySummary, reports: Sequence[NumberedReport]) -> str:
    """It changes with the images and the reports, so that an open page never shows newer ones beside its own text."""
    return "-".join(map(str, (study.revision, *(report.id for report in reports))))


# Reading the headers of a long series takes far longer than one of its slices.
_recent: dict[tuple[Path, int, str], list[Series]] = {}
_recent_lock = threading.Lock()


def _slices_kept() -> int:
    return sum(len(series.slices) for study in _recent.values() for series in study)


def _opened(visit: Visitor, study: Number, stamp: str) -> Opened:
    site = visit.site
    if not (found := site.queries.studies_numbered([study])):
        raise HTTPException(404)
    reports, key = site.queries.current_reports(study), (site.spool.root, study, stamp)
    if stamp != _stamp(found[0], reports):
        raise HTTPException(409, "The study has changed. Open its page again.")
    series = _recent.get(key) or study_series(site, found[0], reports)
    with _recent_lock:
        _recent.pop(key, None)
        _recent[key] = series
        while len(_recent) > _STUDIES_KEPT or (len(_recent) > 1 and _slices_kept() > _SLICES_KEPT):
            del _recent[next(iter(_recent))]
    return Opened(found[0], series)


OpenedStudy = Annotated[Opened, Depends(_opened)]


@routes.get("/series")
def series_list(opened: OpenedStudy) -> Response:
    has_several_models = len({one.report.id for series in opened.series for one in series.readings}) > 1
    patients = [text_of(series.slices[0].header, "PatientID") for series in opened.series]
    listed = []
    for series, patient in zip(opened.series, patients, strict=True):
        names = [f"{one.report.model} {one.name}" if has_several_models else one.name for one in series.readings]
        parts = [", ".join(name.strip() for name in names) if names else "No report", series.description]
        parts += [f"{len(series.slices)} slices"] if len(series.slices) > 1 else []
        parts += [f"patient ID {patient or 'missing'}"] if len(set(patients)) > 1 else []
        listed.append(
            {
                "title": " · ".join(filter(None, parts)),
                "count": len(series.slices),
                "is_volume": series.is_volume,
                "reports": [one.report.id for one in series.readings],
            }
        )
    return JSONResponse({"series": listed, "presets": CT_WINDOWS})


@routes.get("/series/{series}/{index}")
def frame(opened: OpenedStudy, series: Number, index: Number, side: Annotated[int, Query(ge=0)] = 0) -> Response:
    """Little-endian values, row by row. With `side`, a larger frame is thinned out, to show while the rest loads."""
    own, one = _found(opened, series, index)
    try:
        values, display = read_frame(one)
    except InputError:
        raise HTTPException(422 if one.file.exists() else 410, "This image can't be shown.") from None
    step = max(1, max(values.shape[:2]) // side) if side else 1
    caption = slice_caption(own.slices, index).capitalize() if len(own.slices) > 1 else ""
    sent = {"type": values.dtype.name, "channels": 1 if values.ndim == 2 else 3, "step": step, "caption": caption}
    headers = {"X-Frame": json.dumps({**display, **sent})}
    return Response(values[::step, ::step].tobytes(), headers=headers, media_type="application/octet-stream")


@routes.get("/answer")
def answer(opened: OpenedStudy) -> Response:
    """The series that matters most."""

    def weight(series: Series) -> tuple[bool, ...]:
        said = [one.case.decision for one in series.readings]
        states = {state for decision in said for state in decision.findings.values()}
        return "ruled_in" in states, any(one.seg for one in series.readings), "undetermined" in states

    weights = list(map(weight, opened.series))
    return JSONResponse({"series": weights.index(max(weights)) if weights else 0})


@routes.get("/answer/{series}")
def layers(opened: OpenedStudy, series: Number) -> Response:
    """A series' masks, and the slice that shows most of them."""
    own, _ = _found(opened, series, 0)
    try:
        masks = list(_masks(opened.study, own))
        filled = [segment for _, segment in masks if segment.planes]
        start = key_slices(filled, len(own.slices), 1)[0] if filled else None
    except InputError:
        raise HTTPException(422, "The masks can't be read.") from None
    has_several_models = len({reading.report.id for reading, _ in masks}) > 1
    listed: list[Layer] = []
    colours: dict[str, str] = {}  # as in the report's picture, and further ones for a second model
    for reading, segment in masks:
        task = reading.calibration.task
        title = task.class_title(task.structures[segment.structure])
        title = f"{title} ({reading.report.model})" if has_several_models else title
        colour, is_empty = colours.setdefault(title, colour_of(len(colours))), not segment.planes
        listed.append(Layer(title=title, colour=colour, is_possible=segment.is_possible, is_empty=is_empty))
    return JSONResponse({"layers": listed, "start": start})


@routes.get("/answer/{series}/{index}")
def contours(opened: OpenedStudy, series: Number, index: Number) -> Response:
    """A path for each layer."""
    own, one = _found(opened, series, index)
    shape, orientation = (one.header.Rows, one.header.Columns), orientation_of(one)
    try:
        paths = [
            outline(upright(segment.plane(index, *shape), orientation)) if index in segment.planes else ""
            for _, segment in _masks(opened.study, own)
        ]
    except InputError:
        raise HTTPException(422, "The masks can't be read.") from None
    return JSONResponse(paths)


def _found(opened: Opened, series: int, index: int) -> tuple[Series, Slice]:
    try:
        return opened.series[series], opened.series[series].slices[index]
    except IndexError:
        raise HTTPException(404) from None


def _masks(study: StudySummary, series: Series) -> Iterator[tuple[Reading, Segment]]:
    """None while the report is out of date: the pixels may have changed under them."""
    if study.state == "done" and not study.failed:
        yield from ((reading, segment) for reading in series.readings for segment in reading.segments)
