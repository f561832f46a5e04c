"""A structured report in another SOP class, or after other predecessors. Either makes it another object."""

from collections.abc import Sequence
from pathlib import Path

from pydicom import Dataset, uid

from monai_conformal.dicom.header import read_file
from monai_conformal.files import replacing
from monai_conformal.reports import valid
from monai_conformal.reports.items import Instance, item, reference

SR_CLASSES = {
    "comprehensive_3d": uid.Comprehensive3DSRStorage,
    "comprehensive": uid.ComprehensiveSRStorage,
    "enhanced": uid.EnhancedSRStorage,
}


def predecessors(sr: Dataset) -> list[Instance]:
    return [
        Instance(one.ReferencedSOPClassUID, series.SeriesInstanceUID, one.ReferencedSOPInstanceUID)
        for study in sr.get("PredecessorDocumentsSequence", [])
        for series in study.ReferencedSeriesSequence
        for one in series.ReferencedSOPSequence
    ]


def sr_form(original: Path, sop_class: str, replaces: Sequence[Instance] = ()) -> Path:
    """The file of a form, written beside the original once. By default it replaces its predecessor in that class."""
    sr = read_file(original)
    usual = [_in_class(one, sop_class) for one in predecessors(sr)]
    replaces = list(replaces) or usual
    own = _in_class(Instance(sr.SOPClassUID, sr.SeriesInstanceUID, sr.SOPInstanceUID), sop_class).sop_instance_uid
    if replaces != usual:
        own = valid.derived_uid(own, *(one.sop_instance_uid for one in replaces))
    if own == sr.SOPInstanceUID:
        return original
    path = original.with_name(f"{own}.form.dcm")
    if not path.exists():
        sr.SOPClassUID = sr.file_meta.MediaStorageSOPClassUID = uid.UID(sop_class)
        sr.SOPInstanceUID = sr.file_meta.MediaStorageSOPInstanceUID = uid.UID(own)
        if replaces:
            sr.PredecessorDocumentsSequence[0].ReferencedSeriesSequence = [
                item(SeriesInstanceUID=one.series_uid, ReferencedSOPSequence=[reference(one)]) for one in replaces
            ]
        with replacing(path) as scratch:
            sr.save_as(scratch, enforce_file_format=True)
    return path


def _in_class(sr: Instance, sop_class: str) -> Instance:
    if sr.sop_class_uid == sop_class:
        return sr
    return Instance(sop_class, sr.series_uid, valid.derived_uid(sr.sop_instance_uid, sop_class))
