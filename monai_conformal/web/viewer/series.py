"""A study's stored images in the order of viewing: the cases of its reports, and then whatever else came."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.dicom.attributes import read_attribute
from monai_conformal.dicom.header import is_ours, read_header, text_of
from monai_conformal.dicom.slices import MAX_SLICES, Slice, frame_count, stack_slices
from monai_conformal.errors import InputError
from monai_conformal.node.review import stored_cases
from monai_conformal.node.store.dashboard import NumberedReport, StudySummary
from monai_conformal.node.store.ledger import Revision
from monai_conformal.reports.formats.seg_reader import read_segments
from monai_conformal.reports.report import ReportedImage, Source
from monai_conformal.reports.segments import Segment
from monai_conformal.web.site import Site

_MOST_APART = 4  # more images of one series are scrolled through


@dataclass(frozen=True)
class Reading:
    """What one report made of a series. `name` is its name for it, and `seg` the file with its masks."""

    report: NumberedReport
    calibration: Calibration
    case: ReportedImage
    name: str
    slices: Sequence[Slice]
    seg: Path | None

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        return read_segments(self.seg, self.calibration.task.structures, self.slices) if self.seg else ()


@dataclass(frozen=True)
class Series:
    """One image, or several to scroll through. Only the slices of a volume share a window."""

    slices: Sequence[Slice]
    is_volume: bool
    readings: list[Reading] = field(default_factory=list)

    @property
    def description(self) -> str:
        header = self.slices[0].header
        side = text_of(header, "ImageLaterality") or text_of(header, "Laterality")
        parts = (
            text_of(header, "Modality"),
            side,
            read_attribute(header, "view"),
            text_of(header, "SeriesDescription"),
        )
        return " ".join(filter(None, parts)) or "Image"


def study_series(site: Site, study: StudySummary, reports: Sequence[NumberedReport]) -> list[Series]:
    found: dict[frozenset[Path], Series] = {}
    for report in reports:
        calibration = site.queries.calibration(report.calibration)
        with suppress(InputError):  # without its SR, the images are still shown as they came
            cases = stored_cases(site.spool, report.record, report.files)
            for number, case in enumerate(cases, 1):
                noun = "Image" if case.kind == "image" else "Series"
                name = f"{noun} {number}" if len(cases) > 1 else ""
                file = site.queries.file_of(study.id, case.seg.sop_instance_uid) if case.seg else None
                seg = site.spool.root / file if file else None
                stored = [source for source in case.sources if "Rows" in source.header and source.file.exists()]
                for sources in filter(None, [stored] if case.kind == "volume" else [[one] for one in stored]):
                    series = found.setdefault(frozenset(one.file for one in sources), _series(sources))
                    series.readings.append(Reading(report, calibration, case, name, series.slices, seg))
    cited = {file for files in found for file in files}
    return [*found.values(), *_others([file for file in kept_files(site, study) if file not in cited])]


def kept_files(site: Site, study: StudySummary) -> list[Path]:
    images = site.ledger.images(Revision(study.id, study.revision))
    return [site.spool.root / image.file for image in images if image.state == "kept"]


def _others(files: Sequence[Path]) -> Iterator[Series]:
    grouped = defaultdict(list)
    for file in files:
        with suppress(InputError, ValueError):
            header = read_header(file)
            if "Rows" in header and frame_count(header) <= MAX_SLICES and not is_ours(header):
                grouped[text_of(header, "SeriesInstanceUID")].append(Source(header, file))
    for sources in grouped.values():
        whole = _series(sources)
        yield from [whole] if whole.is_volume or len(sources) > _MOST_APART else (_series([one]) for one in sources)


def _series(sources: Sequence[Source]) -> Series:
    with suppress(InputError):
        return Series(stack_slices((one.file, one.header) for one in sources).slices, is_volume=True)
    numbered = sorted(sources, key=lambda one: text_of(one.header, "InstanceNumber").zfill(12))
    slices = [Slice(one.file, one.header, frame) for one in numbered for frame in range(_frames(one))]
    return Series(slices, is_volume=False)


def _frames(source: Source) -> int:
    try:
        return min(frame_count(source.header), MAX_SLICES)
    except ValueError:  # reading it will say that it is damaged
        return 1
