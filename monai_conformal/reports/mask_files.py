"""The report on a NIfTI file or a picture, which has no study to be filed in: its masks as such files, and a JSON.

Of the scope, only a volume's extent and the table's columns are checked. The JSON's `study_uid` is null.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, replace
from datetime import datetime
from gzip import GzipFile
from pathlib import Path
from typing import Any, TypedDict, cast

import nibabel
import numpy as np
from PIL import Image

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.decision import Decision, DecisionRecord
from monai_conformal.calibration.fallback import Basis
from monai_conformal.dicom.codecs import decoding
from monai_conformal.dicom.volumes import is_nifti
from monai_conformal.files import replacing, write_text
from monai_conformal.reports.formats import safe_name
from monai_conformal.reports.report import FORMAT_VERSION, ModelInfo, ModelRecord
from monai_conformal.reports.segments import by_slice
from monai_conformal.reports.study import provenance
from monai_conformal.reports.text import STATUS, TextRecord, WordingRecord, describe
from monai_conformal.tasks.masks import Mask
from monai_conformal.tasks.records import Confidence, State, Structure

_MASK_NAME = re.compile(r"[^/\\]+\.(mask|possible)\.(nii\.gz|png)")
_PLACEMENT = (
    *("pixdim", "xyzt_units", "qform_code", "quatern_b", "quatern_c", "quatern_d"),
    *("qoffset_x", "qoffset_y", "qoffset_z", "sform_code", "srow_x", "srow_y", "srow_z"),
)


class MaskNames(TypedDict):
    """The files of a structure's masks, which lie beside the JSON. None where it has no such mask."""

    own: str | None
    possible: str | None


class FileRecord(TypedDict):
    """The keys that it shares with a study's `ReportRecord` mean the same. `file` is the source, within its folder."""

    format_version: int
    study_uid: None
    file: str
    model: ModelRecord
    calibration: str
    set: list[str]
    findings: dict[str, State]
    confidence: Confidence
    structures: dict[str, Structure]
    masks: dict[str, MaskNames]
    basis: Basis
    decisions: list[DecisionRecord]
    text: TextRecord
    wording: WordingRecord
    created: str


def write_mask_files(
    calibration: Calibration, model: ModelInfo, decision: Decision, folder: Path, source: Path, json_file: Path
) -> None:
    """Each mask has its own file, since possible masks overlap. `source` is the image's path within `folder`."""
    extension = ".nii.gz" if is_nifti(source) else ".png"

    def saved(structure: str, kind: str, mask: Mask | None) -> str | None:
        if mask is None:
            return None
        name = f"{json_file.stem}.{safe_name(structure)}.{kind}{extension}"
        with replacing(json_file.with_name(name)) as scratch:
            if is_nifti(source):
                _save_nifti(mask, folder / source, scratch)
            else:
                Image.fromarray(mask.T * np.uint8(255)).save(scratch, "PNG")
        return name

    masks: dict[str, MaskNames] = {
        name: {
            "own": saved(name, "mask", decision.masks.get(name)),
            "possible": saved(name, "possible", decision.possible.get(name)),
        }
        for name in decision.structures
    }
    created = datetime.now().astimezone().replace(microsecond=0)
    wording = replace(
        describe(calibration, decision, [decision], ("image", "images"), ()),
        notice=model.notice or "",
        provenance=provenance(calibration, model, created),
    )
    record: FileRecord = {
        "format_version": FORMAT_VERSION,
        "study_uid": None,
        "file": source.as_posix(),
        "model": cast(ModelRecord, asdict(model)),
        "calibration": calibration.id,
        "set": list(decision.set),
        "findings": decision.findings,
        "confidence": decision.confidence,
        "structures": decision.structures,
        "masks": masks,
        "basis": decision.basis,
        "decisions": [decision.record()],
        "text": wording.text_record(STATUS),
        "wording": wording.record(),
        "created": created.isoformat(),
    }
    write_text(json_file, json.dumps(record, indent=2, allow_nan=False) + "\n")


def is_mask_name(name: str) -> bool:
    return bool(_MASK_NAME.fullmatch(name))


def listed_masks(json_file: Path) -> set[Path]:
    """The files of the masks that this JSON lists. Empty if it is no report on a file."""
    try:
        masks: Iterable[dict[str, str | None]] = json.loads(json_file.read_bytes())["masks"].values()
        names = [name for one in masks for name in one.values() if name and is_mask_name(name)]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return set()
    return {json_file.with_name(name) for name in names if name.startswith(f"{json_file.stem}.")}


def _save_nifti(mask: Mask, source: Path, path: Path) -> None:
    """With the source's placement to the bit, and nothing else of its header, which may name the patient."""
    with decoding(source):
        original: Any = nibabel.loadsave.load(source)
    image = type(original)(by_slice(np.atleast_3d(mask)).T.reshape(mask.shape, order="F").view(np.uint8), None)
    for field in _PLACEMENT:
        image.header[field] = original.header[field]
    with path.open("wb") as file, GzipFile("", "wb", 1, file, mtime=0) as zipped:
        image.to_stream(zipped)
