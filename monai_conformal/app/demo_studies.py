"""The studies that the demo sends."""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

from pydicom import Dataset, dcmread, uid

from monai_conformal.dicom.header import NotDicomError, find_files, is_ours, read_header, text_of
from monai_conformal.dicom.selection import OUR_OWN
from monai_conformal.errors import InputError

_NEEDED_TO_SEND = ("StudyInstanceUID", "SOPClassUID", "SOPInstanceUID")
_SAMPLE_TITLES = {
    "1.dcm": "A real chest radiograph of a woman of 64 (RG1, from pydicom-data)",
    "2.dcm": "A radiograph of a leg (RG3), with a header that calls it a chest",
    "3.dcm": "A blank image, with the header of a chest radiograph",
}


@dataclass
class Study:
    uid: str
    title: str
    headers: dict[Path, Dataset] = field(default_factory=dict)


@dataclass
class Found:
    studies: list[Study]
    skipped: Counter[str]
    unreadable: list[str]


def find_studies(folder: Path) -> Found:
    studies: dict[str, Study] = {}
    skipped: Counter[str] = Counter()
    unreadable = []
    for file in find_files(folder):
        try:
            header = read_header(file)
        except NotDicomError:
            skipped["not DICOM"] += 1
        except InputError as error:
            unreadable.append(str(error))
        else:
            if is_ours(header):
                skipped[OUR_OWN] += 1
            elif not all(text_of(header, keyword) for keyword in _NEEDED_TO_SEND):
                skipped["not part of a study"] += 1
            else:
                study_uid = text_of(header, "StudyInstanceUID")
                study = studies.setdefault(study_uid, Study(study_uid, str(file.relative_to(folder))))
                study.headers[file] = header
    if not studies:
        cause = f" {unreadable[0]}" if unreadable else " Give the folder with the images, unpacked."
        raise InputError(f"{folder}: holds no DICOM study that can be sent.{cause}")
    return Found(list(studies.values()), skipped, unreadable)


def sample_studies(folder: Path) -> Found:
    """Write the three samples into an empty folder."""
    try:  # not through pydicom's get_testdata_file, which downloads what it can't find
        chest, leg = (_sample(name) for name in ("RG1_UNCR.dcm", "RG3_UNCR.dcm"))
    except (ModuleNotFoundError, FileNotFoundError):
        raise InputError(
            "The sample radiographs are not installed. Run pip install pydicom-data, "
            "or give a folder of your own: monai-conformal demo DICOM_DIR."
        ) from None
    mislabelled = _copy(chest, "Leg", **{element.keyword: element.value for element in leg.group_dataset(0x0028)})
    mislabelled.PixelData = leg.PixelData
    blank = _copy(chest, "Blank", PixelData=bytes(len(chest.PixelData)))
    folder.mkdir()
    for name, dataset in zip(_SAMPLE_TITLES, (chest, mislabelled, blank), strict=True):
        dataset.save_as(folder / name)
    found = find_studies(folder)
    for study in found.studies:
        study.title = _SAMPLE_TITLES[study.title]
    return found


def _sample(name: str) -> Dataset:
    with (resources.files("data_store") / "data" / name).open("rb") as file:
        return dcmread(file)


def _copy(source: Dataset, name: str, **changes: object) -> Dataset:
    copy = deepcopy(source)
    uids = {keyword: uid.generate_uid() for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")}
    for keyword, value in {"PatientName": f"Demo^{name}", "PatientID": f"DEMO-{name}", **uids, **changes}.items():
        setattr(copy, keyword, value)
    copy.file_meta.MediaStorageSOPInstanceUID = copy.SOPInstanceUID
    return copy
