"""`report` for a segmentation of NIfTI files or pictures. A table may stand in for their headers."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.decision import Decision, undecided
from monai_conformal.calibration.masks import decide_maps
from monai_conformal.dicom.cases import NO_LABEL, NOT_DICOM, Case, FileTally
from monai_conformal.dicom.codecs import is_picture
from monai_conformal.dicom.grids import read_grid
from monai_conformal.dicom.header import NotDicomError, read_header
from monai_conformal.dicom.history import without_first_study
from monai_conformal.errors import InputError, listed
from monai_conformal.models.model import Model
from monai_conformal.models.scoring import score_cases
from monai_conformal.notes import Note
from monai_conformal.pipeline.infer.headerless import selected, suits
from monai_conformal.pipeline.labels import LabelTable, file_names
from monai_conformal.pipeline.staging import is_report, replace_reports, staging
from monai_conformal.pipeline.study import calibration_for, check_names_model, check_structures, model_info
from monai_conformal.progress import Progress
from monai_conformal.reports.formats import safe_name
from monai_conformal.reports.mask_files import is_mask_name, listed_masks, write_mask_files
from monai_conformal.tables.groups import UNKNOWN, as_columns, attribute_key

_MOST_NAME_BYTES = 100  # so that the names of the model and a structure still fit in a file's name
_NO_LONGER_REPORTED = "Its image was given again, and could not be reported on."


def headerless_masks(
    files: Sequence[Path], bundle: str | Path, calibration: Calibration | Path | None
) -> Calibration | None:
    """The calibration, if it is a segmentation's and none of the files is DICOM."""
    if any(map(_is_dicom, files)):
        return None
    fitted = calibration_for(bundle, calibration)
    return fitted if fitted.policy.has_masks else None


def report_files(
    folder: Path,
    files: Sequence[Path],
    bundle: str | Path,
    calibration: Calibration,
    out: Path,
    attributes: Path | None,
    device: str | None,
    progress: Progress,
) -> FileTally:
    """Write the masks and a JSON for each file, at the same place under `out` as it has under `folder`."""
    table = LabelTable(attributes, truths=()) if attributes else None
    check_names_model(calibration, bundle)
    model = Model(bundle, device, calibration.policy, calibration.classes)
    check_structures(calibration, model, bundle)
    tally, images = FileTally(), _images(folder, files, out, model)
    fingerprint = model.preparation.fingerprint_on(images, model.fingerprint)
    calibration.check_model(fingerprint)
    names, info = _json_names(folder, images, model.name), model_info(model, calibration)
    found = [
        Case((file,), {"id": str(file), "patient_id": "", "study_uid": ""}, "", "", names=file_names(file, folder))
        for file in images
    ]
    given = table.attach(found, folder) if table else found
    tally.skipped += Counter({NOT_DICOM: len(files) - len(images), NO_LABEL: len(found) - len(given)})
    grouped_by = without_first_study(calibration.policy.attributes)
    columns = set(map(attribute_key, table.columns if table else ()))
    if lacking := [name for name in grouped_by if attribute_key(name) not in columns]:
        warnings.warn(
            f"The calibration groups by {listed(lacking)}, which these files do not state, so the guarantee does not "
            "apply to them. Give --attributes: a table with the file names under id, and those columns.",
            stacklevel=2,
        )
    deciding = _without_unknown(calibration, lacking)
    cases = {case.files[0] for case in selected(given, model.selection, model.input, tally)}
    with staging(out) as staged:
        for case in progress(given, "Reporting images", len(given)):
            file = case.files[0]
            told = case.attributes | dict.fromkeys(lacking, "")
            name = case.id if table else file.relative_to(folder).as_posix()
            decision = _decision(model, deciding, fingerprint, file, name, told, tally) if file in cases else None
            if decision is None and is_report(out / names[file]):  # which may rule something out
                decision = undecided(calibration, name, told, Note("withdrawn", cause=_NO_LONGER_REPORTED))
            if decision:
                write_mask_files(calibration, info, decision, folder, file.relative_to(folder), staged / names[file])
        if not tally.failed_wholly:
            replace_reports(staged, out, listed_masks)
    return tally


def _is_dicom(file: Path) -> bool:
    try:
        read_header(file)
    except InputError as error:
        return not isinstance(error, NotDicomError)
    return True


def _images(folder: Path, files: Sequence[Path], out: Path, model: Model) -> list[Path]:
    """Without the masks of an earlier run, if `out` lies in the folder."""
    ours = {file for file in files if is_mask_name(file.name) and out.resolve() in file.resolve().parents}
    if images := [file for file in files if suits(file, model.input) and file not in ours]:
        return images
    others = "NIfTI" if model.input.kind == "volume" else "PNG, JPEG or NIfTI"
    raise InputError(f"{folder}: holds no DICOM file, and no {others} file. Give the folder with the images, unpacked.")


def _without_unknown(calibration: Calibration, lacking: Sequence[str]) -> Calibration:
    """Patients whose age was not recorded may be a group, but those whose age was merely not told are not of it."""
    groups = tuple(one for one in calibration.groups if all(one.group[name] != UNKNOWN for name in lacking))
    own: dict[str, Any] = {name: getattr(calibration, name) for name in Calibration.model_fields} | {"groups": groups}
    return Calibration.model_construct(**own)


def _json_names(folder: Path, images: Sequence[Path], model: str) -> dict[Path, Path]:
    """An image keeps its extension only if another has the same name without it."""
    bare = {file: (file.with_suffix("") if file.suffix.lower() == ".gz" else file).with_suffix("") for file in images}
    counts = Counter(str(name).casefold() for name in bare.values())
    stems = {file: name.name if counts[str(name).casefold()] == 1 else file.name for file, name in bare.items()}
    return {
        file: file.relative_to(folder).with_name(
            f"{stem if len(os.fsencode(stem)) <= _MOST_NAME_BYTES else safe_name(stem)}_{safe_name(model)}.json"
        )
        for file, stem in stems.items()
    }


def _decision(
    model: Model,
    calibration: Calibration,
    fingerprint: str,
    file: Path,
    name: str,
    attributes: dict[str, str],
    tally: FileTally,
) -> Decision | None:
    """None for a file that can't be used."""
    [output] = score_cases(model, [[file]])
    if isinstance(output, InputError):
        tally.fail(output)
        return None
    if is_picture(file) and read_grid([file]).is_turned:
        tally.fail(InputError(f"{file}: its EXIF orientation leaves open which way up a mask lies. Save it upright."))
        return None
    tally.scored += 1
    if output.maps is None:
        return undecided(calibration, name, attributes, Note("blank"))
    return decide_maps(calibration, [output.maps], attributes=as_columns([attributes]), ids=[name], model=fingerprint)[
        0
    ]
