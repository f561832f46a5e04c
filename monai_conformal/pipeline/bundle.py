"""Where a bundle lies, what its metadata tells, and which images it may see."""

import json
import warnings
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator

from monai_conformal.dicom.header import find_files
from monai_conformal.dicom.inputs import Input
from monai_conformal.dicom.selection import Selection
from monai_conformal.errors import InputError, listed
from monai_conformal.pipeline.cases import Tally
from monai_conformal.pipeline.grouping import gather_cases
from monai_conformal.settings import Settings, validated

_PACKAGE = Path(__file__).resolve().parents[1]
_METADATA = "configs/metadata.json"


class ConformalSettings(Settings):
    """The `conformal` key of a bundle's metadata."""

    classes: Annotated[tuple[str, ...], Field(min_length=1)]
    selection: Selection = Selection()
    input: Input = Input()
    notice: str = ""
    calibration: Path | None = None

    @field_validator("classes")
    @classmethod
    def _check_distinct(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(classes)) < len(classes):
            raise ValueError("a class is listed twice. Give one name per output of the network")
        return classes


class Metadata(BaseModel):
    """What we read of metadata.json. Its other keys are MONAI's."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    name: str = ""
    version: str
    conformal: ConformalSettings


def read_metadata(bundle_root: Path) -> Metadata:
    file = bundle_root / _METADATA
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON: {error}. Correct it, and save it as UTF-8.") from error
    return validated(content, Metadata, file)


def find_bundle(name_or_folder: str | Path) -> Path:
    """The folder of a bundle, given that folder or the name of a shipped bundle."""
    folder = Path(name_or_folder).expanduser()
    if (folder / _METADATA).is_file():
        return folder.resolve()
    # The wheel carries the bundles inside the package; a checkout has them beside it.
    home = _PACKAGE / "bundles" if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent / "bundles"
    shipped = {metadata.parents[1].name: metadata.parents[1] for metadata in sorted(home.glob(f"*/{_METADATA}"))}
    if str(name_or_folder) not in shipped:
        raise InputError(
            f"{name_or_folder} is not a bundle. Give a folder that holds {_METADATA}, "
            f"or the name of a shipped bundle: {listed(shipped)}."
        )
    return shipped[str(name_or_folder)]


def bundle_gate(name_or_folder: str | Path) -> Path | None:
    """The gate that a bundle ships for the plain drafter, if this is a bundle and it has one."""
    try:
        file = find_bundle(name_or_folder) / "models/gate.json"
    except InputError:
        return None
    return file if file.is_file() else None


def selected_images(folder: str | Path, bundle_root: str | Path) -> list[dict[str, str | list[str]]]:
    """The cases under a folder that pass a bundle's selection, as the data of a MONAI dataset."""
    tally = Tally()
    settings = read_metadata(Path(bundle_root)).conformal
    cases, _ = gather_cases(find_files(folder), settings.selection, settings.input, (), tally)
    tally.unreadable += [case.refusal for case in cases if case.refusal]
    if tally.unreadable:  # such a file may belong to a study that would otherwise be decided without it
        raise InputError(listed(tally.unreadable))
    skipped = "; ".join(f"{reason} ({count})" for reason, count in tally.skipped.items())
    if not cases:
        raise InputError(f"{folder} holds no image for this model: {skipped or 'it is empty'}. Give another folder.")
    if skipped:
        warnings.warn(f"Files skipped: {skipped}.", stacklevel=1)
    return [{"image": list(map(str, case.files)) if case.members else str(case.files[0])} for case in cases]
