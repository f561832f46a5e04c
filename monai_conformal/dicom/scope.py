"""What a calibration's scope reads of an image or a volume, and what a selection can vouch for in its place."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydicom import Dataset

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.scope import (
    BODY_PART,
    EXTENT,
    HUMAN,
    MODALITY,
    PHOTOMETRIC,
    SPECIES,
    UNSTATED,
    VIEW,
    Scope,
)
from monai_conformal.dicom.attributes import read_attribute, stated_body_part
from monai_conformal.dicom.header import sop_class, text_of
from monai_conformal.dicom.selection import Input, Selection, is_document
from monai_conformal.dicom.slices import Stack
from monai_conformal.dicom.volumes import open_nifti
from monai_conformal.notes import Note
from monai_conformal.settings import Settings

_HUMAN_NAMES = ("", "human", "homo sapiens", "unknown", "none", "n/a")
_HUMAN_CODES = ("337915000", "L-85B00")  # Homo sapiens in SNOMED CT, and in SNOMED RT before it
_SPECIES_KEYWORDS = ("PatientSpeciesDescription", "PatientSpeciesCodeSequence")
_BREED_KEYWORDS = ("PatientBreedDescription", "PatientBreedCodeSequence")
_PHANTOM_KEYWORDS = ("QualityControlSubject", "QualityControlImage")
_RENEW = "Score DICOM files with infer and calibrate again, so that it records its scope; or"


class InputRules(Settings):
    """Which images a model may see, and what one case is. `evens_polarity` is None where the loader is not known."""

    selection: Selection = Selection()
    input: Input = Input()
    evens_polarity: bool | None = None

    def lacking_scope(self, calibration: Calibration) -> str | None:
        """Why neither the calibration nor these rules could tell an unsuitable DICOM image, or None if one can."""
        scope, selection = calibration.scope, self.selection
        if not calibration.rows:  # a drafter's, while its first gate is being made
            return None
        if not (scope.modality or selection.names_a_kind or self.input.views):
            return (
                f"The calibration {calibration.id} does not record what kind of images it saw, and the model has no "
                f"selection, so any image would be accepted. {_RENEW} give a selection, such as "
                f"{{modality: CR, body_part: CHEST}}. A selection goes under conformal.selection in the bundle's "
                "metadata, under select in the node file, or into ReadDemographicsd."
            )
        if not (self.evens_polarity or scope.photometric or selection.reads("PhotometricInterpretation")):
            return (
                f"The calibration {calibration.id} does not record the polarity of its images, and the model's own "
                f"reader leaves MONOCHROME1 inverted. {_RENEW} add to the selection the one that it was calibrated "
                "on, such as attributes: {PhotometricInterpretation: MONOCHROME2}."
            )
        return None

    def reason_outside(self, calibration: Calibration, attributes: Mapping[str, str]) -> Note | None:
        """Why a DICOM case is outside the scope. A calibration that does not say otherwise is taken for people's."""
        scope = calibration.scope
        if not (scope.species or self.selection.reads(*_SPECIES_KEYWORDS, *_PHANTOM_KEYWORDS)):
            scope = scope.completed_by(Scope(species=(HUMAN,)))
        return scope.outside({name: [value] for name, value in attributes.items()}, 1).get(0)

    def relevant(self, attributes: Mapping[str, str]) -> dict[str, str]:
        """Without the photometric interpretation, if the loader evens it out."""
        return {name: value for name, value in attributes.items() if name != PHOTOMETRIC or not self.evens_polarity}


def read_traits(headers: Sequence[Dataset], stack: Stack | None = None) -> dict[str, str]:
    """The scope's columns for the images of one case. `stack` is their volume, if they are read as one."""
    each = [_image_traits(header) for header in headers]
    traits = {name: " and ".join(sorted({one[name] or UNSTATED for one in each})) for name in each[0]}
    if stack:
        del traits[VIEW]  # a word in a series' description is no projection
        traits |= _extent(stack.steps, (headers[0].Columns, headers[0].Rows, len(stack.slices)))
    return traits


def nifti_traits(file: Path, min_slices: int = 2) -> dict[str, str]:
    """A NIfTI file tells only its extent."""
    image = open_nifti(file, min_slices)
    return _extent(image.affine[:3, :3], image.shape[:3])


def _image_traits(header: Dataset) -> dict[str, str]:
    modality = text_of(header, "Modality").upper()
    if "PROCESSING" in f"{text_of(header, 'PresentationIntentType')} {sop_class(header).name}".upper():
        modality += " for processing"
    return {
        # A dose sheet often carries the modality and the body part of its study.
        MODALITY: f"{modality} document".strip() if is_document(header) else modality,
        BODY_PART: stated_body_part(header).upper(),
        VIEW: read_attribute(header, "view"),
        SPECIES: _species(header),
        PHOTOMETRIC: text_of(header, "PhotometricInterpretation").upper(),
    }


def _species(header: Dataset) -> str:
    if any(text_of(header, keyword).upper() == "YES" for keyword in _PHANTOM_KEYWORDS):
        return "phantom"
    with suppress(Exception):  # no such code, or one that pydicom can't read
        if text_of(header.PatientSpeciesCodeSequence[0], "CodeValue") in _HUMAN_CODES:
            return HUMAN
    if species := _other_than_human(header, _SPECIES_KEYWORDS):
        return species
    is_quadruped = text_of(header, "AnatomicalOrientationType").upper() == "QUADRUPED"
    return "animal" if is_quadruped or _other_than_human(header, _BREED_KEYWORDS) else HUMAN


def _other_than_human(header: Dataset, keywords: Sequence[str]) -> str:
    names = (text_of(header, keyword).casefold().removesuffix(" (organism)") for keyword in keywords)
    return next((name for name in names if name.replace("_", " ") not in _HUMAN_NAMES), "")


def _extent(steps: np.ndarray, counts: Sequence[int]) -> dict[str, str]:
    """Along the patient's axes, so that it is the same however the volume is sliced or stored."""
    return {EXTENT: " x ".join(f"{mm:.0f}" for mm in np.abs(steps) @ np.array(counts))}
