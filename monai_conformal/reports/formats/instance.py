"""The DICOM header that every format starts from, and the codes and UIDs by which formats name the same thing."""

from datetime import datetime

from pydicom import Dataset, FileMetaDataset, uid
from pydicom.sr.coding import Code

from monai_conformal import __version__
from monai_conformal.dicom.header import MANUFACTURER, MODEL_NAME
from monai_conformal.reports import values as valid
from monai_conformal.reports.formats import FORMATS, codes, format_name
from monai_conformal.reports.formats.items import CHARACTER_SET
from monai_conformal.reports.header import patient_and_study
from monai_conformal.reports.report import Report
from monai_conformal.reports.values import coded, fill, item
from monai_conformal.tasks.records import Measured, Observation

_IMPLEMENTATION = uid.UID(valid.derived_uid(MANUFACTURER))


def new_instance(report: Report, key: str, modality: str) -> Dataset:
    """An object in a new series of the source's study, with our equipment and the model as its contributor."""
    instance, model, headers = report.instances[key], report.model, report.headers
    dataset = patient_and_study(headers[0], headers[1:])
    created = report.created
    if offset := dataset.get("TimezoneOffsetFromUTC"):  # it holds for every time in the object, so for ours too
        created = created.astimezone(datetime.strptime(offset, "%z").tzinfo)
    day, time = f"{created:%Y%m%d}", f"{created:%H%M%S}"
    revised = f", revision {report.revision}" if report.replaces else ""
    revised += ", text verified" if report.verification else ""
    algorithm = item(
        PurposeOfReferenceCodeSequence=coded(codes.PROCESSING_EQUIPMENT),
        Manufacturer=MANUFACTURER,
        ManufacturerModelName=valid.shortened(model.name),
        SoftwareVersions=valid.shortened(model.version),
    )
    fill(
        dataset,
        SpecificCharacterSet=CHARACTER_SET,
        SOPClassUID=instance.sop_class_uid,
        SOPInstanceUID=instance.sop_instance_uid,
        SeriesInstanceUID=instance.series_uid,
        Modality=modality,
        SeriesNumber=FORMATS[format_name(key)].series_number,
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
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.file_meta.ImplementationClassUID = _IMPLEMENTATION
    dataset.file_meta.ImplementationVersionName = valid.shortened(f"MC {__version__}", valid.SHORT)
    return dataset


def concept(one: Observation | Measured) -> Code:
    if one.code:
        return Code(one.code.value, one.code.scheme, one.code.meaning)
    return Code(valid.printable(one.name).replace("\\", "/"), codes.NAME_SCHEME, one.title)


def private_schemes() -> list[Dataset]:
    schemes = {codes.CONCEPT_SCHEME: "monai-conformal concepts", codes.NAME_SCHEME: "Names in the model's policy"}
    return [item(CodingSchemeDesignator=scheme, CodingSchemeName=name) for scheme, name in schemes.items()]


def tracking_uid(report: Report, name: str, *kind: str) -> str:
    """It stays the same in the study's later reports. `kind` keeps equal names apart."""
    return valid.derived_uid(report.study_uid, report.model.name, name, *kind)
