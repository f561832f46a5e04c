"""What the structured report and the picture share as DICOM objects."""

from typing import Any

from pydicom import Dataset, FileMetaDataset, uid
from pydicom.sr.coding import Code

from monai_conformal import __version__
from monai_conformal.dicom.equipment import MANUFACTURER, MODEL_NAME
from monai_conformal.dicom.header import sop_class
from monai_conformal.dicom.values import text_of
from monai_conformal.reports import codes, valid
from monai_conformal.reports.content import Instance, Report
from monai_conformal.reports.identity import patient_and_study

_SERIES_NUMBERS = {"sr": 9001, "picture": 9002}
_IMPLEMENTATION = uid.UID(valid.derived_uid(MANUFACTURER))


def item(**values: Any) -> Dataset:
    """A dataset from keywords and values."""
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def coded(code: Code) -> list[Dataset]:
    """A code sequence."""
    keyword = "CodeValue" if len(code.value.encode()) <= valid.SHORT else "LongCodeValue"
    meaning = valid.shortened(code.meaning) or valid.shortened(code.value)
    return [item(**{keyword: code.value}, CodingSchemeDesignator=code.scheme_designator, CodeMeaning=meaning)]


def source_instance(header: Dataset) -> Instance:
    series, instance = (text_of(header, keyword) for keyword in ("SeriesInstanceUID", "SOPInstanceUID"))
    return Instance(*map(valid.valid_uid, (sop_class(header), series, instance)))


def reference(instance: Instance) -> Dataset:
    return item(ReferencedSOPClassUID=instance.sop_class_uid, ReferencedSOPInstanceUID=instance.sop_instance_uid)


def new_instance(report: Report, kind: str, modality: str) -> Dataset:
    """An object in a new series of the source's study, with our equipment and the model as its contributor."""
    instance, model = report.instances[kind], report.model
    day, time = f"{report.created:%Y%m%d}", f"{report.created:%H%M%S}"
    revised = f", revision {report.revision}" if report.replaces else ""
    algorithm = item(
        PurposeOfReferenceCodeSequence=coded(codes.PROCESSING_EQUIPMENT),
        Manufacturer=MANUFACTURER,
        ManufacturerModelName=valid.shortened(model.name),
        SoftwareVersions=valid.shortened(model.version),
    )
    dataset = patient_and_study(report.images[0].header)
    dataset.update(
        item(
            SpecificCharacterSet="ISO_IR 192",
            SOPClassUID=instance.sop_class_uid,
            SOPInstanceUID=instance.sop_instance_uid,
            SeriesInstanceUID=instance.series_uid,
            Modality=modality,
            SeriesNumber=_SERIES_NUMBERS[kind],
            SeriesDescription=valid.shortened(f"AI report{revised}: {model.name}"),
            SeriesDate=day,
            SeriesTime=time,
            InstanceNumber=report.revision,
            ContentDate=day,
            ContentTime=time,
            Manufacturer=MANUFACTURER,
            ManufacturerModelName=MODEL_NAME,
            SoftwareVersions=__version__,
            ContributingEquipmentSequence=[algorithm],
        )
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.file_meta.ImplementationClassUID = _IMPLEMENTATION
    dataset.file_meta.ImplementationVersionName = valid.shortened(f"MC {__version__}", valid.SHORT)
    return dataset
