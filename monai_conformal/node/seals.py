"""What a study's images were when a person reviewed it. The review holds for as long as they stay the same."""

import hashlib
from collections.abc import Iterable

from monai_conformal.dicom.attributes import read_attributes
from monai_conformal.dicom.header import read_file
from monai_conformal.dicom.values import text_of
from monai_conformal.errors import InputError
from monai_conformal.node.ledger import Image, KeptReport
from monai_conformal.node.spool import Spool

# Beside the pixels and the attributes that group patients. A router may change the rest.
_MEANINGFUL = (
    *("PatientName", "PatientBirthDate", "IssuerOfPatientID", "AccessionNumber", "StudyDate", "SeriesInstanceUID"),
    *("Modality", "BodyPartExamined", "Laterality", "ImageLaterality", "PatientOrientation"),
    *("ImageOrientationPatient", "ImagePositionPatient", "Rows", "Columns", "PhotometricInterpretation"),
    *("RescaleSlope", "RescaleIntercept", "WindowCenter", "WindowWidth", "PresentationLUTShape"),
)
_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def seal(spool: Spool, images: Iterable[Image], report: KeptReport) -> dict[str, str]:
    """A hash for each image that is still stored, or has left for another study. Other objects don't count."""
    grouped_by = list(report.record["decisions"][0]["group"])
    hashes = {
        image.file: "moved" if image.state == "moved" else _hash(spool, image, grouped_by)
        for image in images
        if image.state != "deleted"
    }
    return {file: value for file, value in hashes.items() if value}


def review_holds(spool: Spool, images: Iterable[Image], report: KeptReport | None) -> bool:
    """Whether a review made this report, and no image has come, changed or left since."""
    if not (report and report.draft and "review" in report.draft):
        return False
    return bool(seal(spool, images, report).items() <= report.draft["review"]["images"].items())


def _hash(spool: Spool, image: Image, grouped_by: list[str]) -> str:
    try:
        dataset = read_file(spool.root / image.file)
    except InputError:
        return "unreadable"
    if not text_of(dataset, "Rows"):
        return ""
    told = [read_attributes(dataset, grouped_by), *(text_of(dataset, keyword) for keyword in _MEANINGFUL)]
    digest = hashlib.sha256(ascii(told).encode())
    for keyword in _PIXELS:
        digest.update(dataset.get(keyword) or b"")
    return digest.hexdigest()[:32]
