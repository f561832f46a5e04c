import json
from pathlib import Path

import pytest
from pydantic import ValidationError
from pydicom import uid
from pydicom.data import get_testdata_file

from monai_conformal.dicom.header import MANUFACTURER, MODEL_NAME, read_header
from monai_conformal.dicom.selection import Selection
from tests.images import radiograph

METADATA = Path(__file__).resolve().parents[2] / "bundles/chest_xray/configs/metadata.json"
CHEST = Selection(**json.loads(METADATA.read_text())["conformal"]["selection"])


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({}, None),
        ({"BodyPartExamined": "thorax", "Modality": "DX"}, None),
        ({"BodyPartExamined": "", "SeriesDescription": "Chest PA"}, None),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage}, None),
        ({"ViewPosition": "LL"}, "view is not PA or AP or FRONTAL"),
        ({"ViewPosition": ["PA", "LL"]}, "view is not PA or AP or FRONTAL"),
        ({"ViewPosition": None}, "view is missing"),
        ({"Modality": "CT"}, "modality is not CR or DX"),
        ({"BodyPartExamined": "HAND", "SeriesDescription": "Chest"}, "body part is not CHEST or THORAX or LUNG"),
        ({"BodyPartExamined": "", "StudyDescription": "Chest and hand"}, "body part is missing"),
        ({"SOPClassUID": uid.DigitalXRayImageStorageForProcessing}, "presentation intent is not FOR PRESENTATION"),
        ({"SOPClassUID": uid.XRayRadiationDoseSRStorage, "Rows": None}, "not an image"),
        ({"Manufacturer": MANUFACTURER, "ManufacturerModelName": MODEL_NAME}, "written by monai-conformal"),
    ],
)
def test_the_chest_rules(tags, reason):
    assert CHEST.reason_to_skip(radiograph(**tags)) == reason


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("RG1_UNCR.dcm", None),
        ("RG3_J2KR.dcm", "body part is not CHEST or THORAX or LUNG"),
        ("CT_small.dcm", "modality is not CR or DX"),
        ("rtdose.dcm", "not an image"),
        ("test-SR.dcm", "not an image"),
        ("DICOMDIR", "not an image"),
    ],
)
def test_real_files(name, reason):
    assert CHEST.reason_to_skip(read_header(get_testdata_file(name, download=False))) == reason


@pytest.mark.parametrize(
    ("rules", "tags", "reason"),
    [
        ({"min_age": 18}, {"PatientAge": "018Y"}, None),
        ({"min_age": 18}, {"PatientAge": "018M"}, "age is under 18"),
        ({"min_age": 18}, {"PatientAge": None}, "age is missing"),
        ({"min_age": 18, "allow_missing": "min_age"}, {"PatientAge": None}, None),
        ({"attributes": {"KVP": 120}}, {"KVP": "120.0"}, None),
        ({"attributes": {"ImageType": "original"}}, {"ImageType": ["ORIGINAL", "PRIMARY"]}, None),
        ({"attributes": {"ImageType": "original"}}, {"ImageType": ["DERIVED", "PRIMARY"]}, "ImageType is not original"),
    ],
)
def test_further_rules(rules, tags, reason):
    assert Selection(**rules).reason_to_skip(radiograph(**tags)) == reason


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"attributes": {"Modallity": "CR"}}, "Did you mean"),
        ({"allow_missing": "view"}, "not among the rules"),
        ({"modality": "CR, DX"}, "put several values in brackets"),
        ({"modalty": "CR"}, "Did you mean 'modality'"),
    ],
)
def test_rules_that_could_never_apply_are_refused(rules, message):
    with pytest.raises(ValidationError, match=message):
        Selection(**rules)
