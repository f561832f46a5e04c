"""DICOM images for tests."""

from pathlib import Path

import numpy as np
from pydicom import DataElement, Dataset, FileMetaDataset, config, datadict, uid


def radiograph(pixels=None, seed=0, **tags):
    """A 12-bit chest CR, 64×64 unless `pixels` are given. A tag given as None is removed; invalid values are kept."""
    if pixels is None:
        rows, columns = np.mgrid[:64, :64]
        pixels = 30 * rows + 10 * columns + np.random.default_rng(seed).integers(0, 1500, (64, 64))
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.set_pixel_data(np.asarray(pixels).astype(np.uint16), "MONOCHROME2", 12, generate_instance_uid=False)
    defaults = {
        "SOPClassUID": uid.ComputedRadiographyImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        "StudyInstanceUID": uid.generate_uid(),
        "PatientID": f"P{seed}",
        "PatientName": f"Case^{seed}",
        "PatientSex": "F",
        "PatientAge": "045Y",
        "PatientBirthDate": "",
        "StudyDate": "20200101",
        "StudyTime": "120000",
        "StudyID": "1",
        "AccessionNumber": "",
        "ReferringPhysicianName": "",
        "Manufacturer": "",
        "Modality": "CR",
        "BodyPartExamined": "CHEST",
        "ViewPosition": "PA",
        "PatientOrientation": ["L", "F"],
        "SeriesNumber": 1,
        "InstanceNumber": 1,
    }
    for keyword, value in (defaults | tags).items():
        if value is None:
            dataset.pop(keyword, None)
        else:
            vr = datadict.dictionary_VR(keyword)
            dataset.add(DataElement(keyword, vr, value, validation_mode=config.IGNORE))
    dataset.file_meta.MediaStorageSOPClassUID = dataset.get("SOPClassUID", defaults["SOPClassUID"])
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.get("SOPInstanceUID", defaults["SOPInstanceUID"])
    return dataset


def save(dataset, path):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def cut(path, length=-100):
    """Damage a file as a broken transfer does; by default inside its pixel data."""
    path.write_bytes(path.read_bytes()[:length])
    return path
