"""The table of output formats. A new format is one file in this folder and one line in `FORMATS`.

A report's objects go by *keys*, in its `instances` and in what `write_report` returns. A format that is written once
has its name as its key. One that is written `per_case` has a key for each case that has such an object: `seg` for the
report's first case, `seg-2` for its second, and so on. So look a key up with `format_name`, never in `FORMATS` itself.

A report has only the keys of what it holds. A classifier's has no SEG. Nor has a case that was not scored, a
withdrawal, or a reviewer's reissue, whose SR cites the SEG of the report that it replaces if it keeps the findings.
So the report that replaces another may have other keys. An SR cites its SEGs, and `instances` lists those first: send
them in that order. A SEG is sent as it is, like the picture, and has no other form for any destination.

Writers are imported on first use, so that a listener can read the table without torch.
"""

import hashlib
import re
from collections.abc import Iterable
from contextlib import ExitStack
from json import loads  # the name json is taken here, by the format
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from pydicom import uid

from monai_conformal.files import PRIVATE_FOLDER, replacing

if TYPE_CHECKING:
    from monai_conformal.reports.report import Report


class Format(NamedTuple):
    """`writer` names a function in this folder. It takes a report, and returns a dataset or, if not DICOM, a text.

    If the format is `per_case`, it also takes the case's number, from 1.
    """

    writer: str
    ending: str
    sop_class: uid.UID = uid.UID("")
    series_number: int = 0
    has_pixels: bool = False
    per_case: bool = False


FORMATS = {
    "json": Format("json:json_text", ".json"),
    "seg": Format("seg:segmentation", ".seg.dcm", uid.SegmentationStorage, 9003, has_pixels=True, per_case=True),
    "sr": Format("sr:structured_report", ".sr.dcm", uid.Comprehensive3DSRStorage, 9001),
    "picture": Format("picture:secondary_capture", ".picture.dcm", uid.SecondaryCaptureImageStorage, 9002, True),
}
DICOM_FORMATS = {name: one for name, one in FORMATS.items() if one.sop_class}

# The classes in which the SR can be sent, by their names in a node's file.
SR_CLASSES = {
    "comprehensive_3d": uid.Comprehensive3DSRStorage,
    "comprehensive": uid.ComprehensiveSRStorage,
    "enhanced": uid.EnhancedSRStorage,
}


def case_key(name: str, number: int) -> str:
    """The key of a format's object for the case of this number, from 1."""
    return name if number == 1 else f"{name}-{number}"


def format_name(key: str) -> str:
    """The format of a report's object, which is also the kind that a destination asks for: "seg" for "seg-2"."""
    return key.partition("-")[0]


def case_number(key: str) -> int:
    return int(key.partition("-")[2] or 1)


def file_suffix(key: str) -> str:
    """What follows `<study>_<model>` in the name of an object's file: "+2.seg.dcm" for "seg-2"."""
    number = case_number(key)
    return f"{f'+{number}' if number > 1 else ''}{FORMATS[format_name(key)].ending}"


def report_paths(study_uid: str, model: str, folder: Path | str, keys: Iterable[str] = ()) -> dict[str, Path]:
    """By key, the files of a model's report on a study: those that every report has, and those of `keys`."""
    always = (name for name, one in FORMATS.items() if not one.per_case)
    return {key: Path(folder, file_stem(study_uid, model) + file_suffix(key)) for key in ("json", *keys, *always)}


def file_stem(study_uid: str, model: str) -> str:
    """It holds no "+", so a case's number can't be taken for the end of another model's name."""
    return f"{safe_name(study_uid)}_{safe_name(model)}"


def write_report(report: "Report", folder: Path | str) -> dict[str, Path]:
    """Write the JSON and each of `report.instances`, in place of the same study's and model's earlier files.

    Returns the files by key. A report that was rebuilt from its JSON has no masks, so its SEGs are not written again.
    """
    rebuilt = {case_key("seg", number) for number, case in enumerate(report.images, 1) if not case.has_masks}
    keys = [key for key in report.instances if key not in rebuilt]
    paths = report_paths(report.study_uid, report.model.name, folder, keys)
    Path(folder).mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)  # the files' names hold study UIDs
    earlier = case_files(paths["json"])
    # No file takes its place until all are written. The JSON, which is first, takes its place last.
    with ExitStack() as stack:
        for key, path in paths.items():
            scratch, one = stack.enter_context(replacing(path)), FORMATS[format_name(key)]
            content = resolve_name(f"{__name__}.{one.writer}")(report, *[case_number(key)] * one.per_case)
            if isinstance(content, str):
                scratch.write_text(content, encoding="utf-8", errors="backslashreplace")
            else:
                content.save_as(scratch, enforce_file_format=True)
    for file in earlier and earlier - case_files(paths["json"]):
        file.unlink(missing_ok=True)
    return paths


def case_files(json_file: Path) -> set[Path]:
    """The files that the report in this JSON has, or cites, for single cases. Empty if it is no report."""
    try:
        cases = loads(json_file.read_bytes())["cases"]
        keys = [case_key("seg", number) for number, case in enumerate(cases, 1) if case.get("seg")]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return set()
    return {json_file.with_name(json_file.stem + file_suffix(key)) for key in keys}


def safe_name(name: str) -> str:
    """A name as it is if any file system takes it, and otherwise its hash."""
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        return name
    return hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:32]
