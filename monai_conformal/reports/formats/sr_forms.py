"""A stored SR in an older SR class, for a destination that does not accept Comprehensive 3D SR."""

from collections.abc import Sequence
from pathlib import Path

from pydicom import Dataset, uid

from monai_conformal.dicom.header import read_file
from monai_conformal.files import replacing
from monai_conformal.reports.formats.sr_reader import listed_instances
from monai_conformal.reports.values import Instance, derived_uid, item, reference


def predecessors(sr: Dataset) -> list[Instance]:
    return listed_instances(sr, "PredecessorDocumentsSequence")


def sr_form(original: Path, sop_class: str, replaces: Sequence[Instance] = ()) -> Path:
    """The SR in another class, written once beside the original.

    Unless `replaces` names other SRs, it replaces the copy of its predecessor in that class.
    """
    sr = read_file(original)
    usual = [_in_class(one, sop_class) for one in predecessors(sr)]
    replaces = list(replaces) or usual
    own = _in_class(Instance(sr.SOPClassUID, sr.SeriesInstanceUID, sr.SOPInstanceUID), sop_class).sop_instance_uid
    if replaces != usual:
        own = derived_uid(own, *(one.sop_instance_uid for one in replaces))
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
    return Instance(sop_class, sr.series_uid, derived_uid(sr.sop_instance_uid, sop_class))
