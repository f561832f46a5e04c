"""The patient and study of the source image, as valid values. Nothing is copied unchecked."""

from collections.abc import Callable
from functools import partial

from pydicom import Dataset

from monai_conformal.dicom.attributes import read_attribute
from monai_conformal.dicom.values import text_of
from monai_conformal.reports import valid

_short_identifier = partial(valid.identifier, limit=valid.SHORT)

# These must be present, though they may be empty.
_REQUIRED: dict[str, Callable[[str], str]] = {
    "PatientName": valid.person_name,
    "PatientID": valid.identifier,
    "PatientBirthDate": valid.valid_date,
    "StudyInstanceUID": valid.valid_uid,
    "StudyDate": valid.valid_date,
    "StudyTime": valid.valid_time,
    "StudyID": _short_identifier,
    "AccessionNumber": _short_identifier,
    "ReferringPhysicianName": valid.person_name,
}
_OPTIONAL: dict[str, Callable[[str], str]] = {
    "IssuerOfPatientID": valid.identifier,
    "StudyDescription": valid.shortened,
}
# An archive files a report by these.
_FILING = {"StudyInstanceUID": "study UID", "PatientID": "patient ID", "AccessionNumber": "accession number"}


def patient_and_study(header: Dataset) -> Dataset:
    """The Patient and Study modules for an object in the source's study."""
    dataset = Dataset()
    for keyword, corrected in (_REQUIRED | _OPTIONAL).items():
        if (value := corrected(text_of(header, keyword))) or keyword in _REQUIRED:
            setattr(dataset, keyword, value)
    dataset.PatientSex = read_attribute(header, "sex")
    if age := valid.valid_age(read_attribute(header, "age")):
        dataset.PatientAge = age
    return dataset


def identity(header: Dataset) -> dict[str, str]:
    """What the images of one report must agree in. Without a patient ID, name and sex tell patients apart too."""
    ids = {keyword: text_of(header, keyword) for keyword in ("StudyInstanceUID", "PatientID")}
    signs = {
        "IssuerOfPatientID": text_of(header, "IssuerOfPatientID"),
        "PatientBirthDate": valid.valid_date(text_of(header, "PatientBirthDate")),
    }
    if not ids["PatientID"]:
        signs["PatientName"] = " ".join(text_of(header, "PatientName").casefold().replace("^", " ").split())
        signs["PatientSex"] = read_attribute(header, "sex")
    return ids | {keyword: value for keyword, value in signs.items() if value}


def source_warnings(header: Dataset) -> list[str]:
    """Notes on invalid values without which an archive may file the report apart from its images."""
    return [
        f"The image's {label} is not valid DICOM and was not copied, so this report may be filed apart from it."
        for keyword, label in _FILING.items()
        if _REQUIRED[keyword](value := text_of(header, keyword)) != value
    ]
