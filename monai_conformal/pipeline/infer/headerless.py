"""PNG, JPEG and NIfTI files as cases. A table stands in for their headers, so only those that it names are scored."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image
from pydicom import DataElement, Dataset, config, datadict

from monai_conformal.dicom.attributes import read_attributes
from monai_conformal.dicom.cases import NOT_DICOM, Case, FileTally
from monai_conformal.dicom.codecs import decoding
from monai_conformal.dicom.scope import nifti_traits
from monai_conformal.dicom.selection import Input, Selection
from monai_conformal.dicom.volumes import is_nifti
from monai_conformal.errors import InputError, listed
from monai_conformal.pipeline.labels import LabelTable, as_name, file_names
from monai_conformal.tables.table import header_key

_KEYWORD_OF_RULE = {
    "modality": "Modality",
    "body_part": "BodyPartExamined",
    "view": "ViewPosition",
    "laterality": "ImageLaterality",
    "presentation_intent": "PresentationIntentType",
    "age": "PatientAge",
}
_COLOUR = "PhotometricInterpretation"
_GREY_MODES = ("1", "L", "LA", "I", "I;16")


def headerless_cases(
    folder: Path,
    table: LabelTable | None,
    wanted: Input,
    attributes: Sequence[str],
    tally: FileTally,
    beside_dicom: bool,
) -> list[Case]:
    """A case for each PNG, JPEG or NIfTI file that a row of the table may name.

    Beside DICOM files, an id without an extension means one of those, and never its preview.
    """
    files = [file for file in tally.not_dicom if suits(file, wanted)]
    if files and not table and not beside_dicom:
        raise InputError(
            f"{folder}: holds no DICOM file. To score its PNG, JPEG or NIfTI files, give --labels: a table with their "
            "names under id, and their attributes. It needs no label column."
        )
    ids = set(map(as_name, table.ids)) if table else set()
    cases = []
    for file in files:
        names = file_names(file, folder, needs_extension=beside_dicom)
        if not beside_dicom or not ids.isdisjoint(names):
            unknown = read_attributes(Dataset(), attributes) | {"id": str(file)}
            cases.append(Case((file,), unknown, "", "", names=names))
    tally.skipped[NOT_DICOM] -= len(cases)
    tally.skipped = +tally.skipped
    return cases


def warn_of_missing_extensions(
    folder: Path, files: Sequence[Path], table: LabelTable, wanted: Input, tally: FileTally
) -> None:
    """For a folder that holds DICOM too: ids that could only mean a file that they do not name in full."""
    others = set(tally.not_dicom)
    ids = set(map(as_name, table.ids))
    for file in files:
        ids.difference_update(file_names(file, folder, needs_extension=file in others))
    if meant := [file for file in tally.not_dicom if suits(file, wanted) and ids & set(file_names(file, folder))]:
        warnings.warn(
            f"{table.table.path}: the folder also holds DICOM, so to score {listed(meant)}, include the file "
            "extension in the ids.",
            stacklevel=2,
        )


def suits(file: Path, wanted: Input) -> bool:
    """By the extension, so that a damaged file is named as such. macOS leaves sidecars with the same extensions."""
    if file.name.startswith("._") or wanted.kind == "views":
        return False
    return is_nifti(file) or (wanted.kind == "image" and file.suffix.lower() in (".png", ".jpg", ".jpeg"))


def selected(cases: Sequence[Case], selection: Selection, wanted: Input, tally: FileTally) -> Iterator[Case]:
    """Apply a model's rules as far as the table and the file tell. For the rest, the table's author vouches."""
    lenient = selection.model_copy(update={"allow_missing": (*_KEYWORD_OF_RULE, "min_age", *selection.attributes)})
    for case in cases:
        try:
            reason = lenient.reason_to_skip(_as_header(case, selection, wanted)) if case.names else None
        except InputError as error:
            tally.fail(error)
            continue
        if reason:
            tally.skipped[reason] += 1
        else:
            yield case


def _as_header(case: Case, selection: Selection, wanted: Input) -> Dataset:
    cells = {header_key(name): cell for name, cell in case.attributes.items()}
    values = {keyword: cells.get(rule) or cells.get(keyword.lower()) for rule, keyword in _KEYWORD_OF_RULE.items()}
    values |= {name: cells[name.lower()] for name in selection.attributes if name.lower() in cells}
    file = case.files[0]
    if wanted.kind == "volume":
        case.attributes |= nifti_traits(file, wanted.min_slices)
    elif _COLOUR in selection.attributes and not is_nifti(file):
        with decoding(file), Image.open(file, formats=["PNG", "JPEG"]) as image:
            values[_COLOUR] = "MONOCHROME2" if image.mode in _GREY_MODES else "RGB"
    header = Dataset()
    header.Rows = 1  # it is an image
    for keyword, value in values.items():
        if value and datadict.tag_for_keyword(keyword):
            header.add(DataElement(keyword, "LO", value, validation_mode=config.IGNORE))
    return header
