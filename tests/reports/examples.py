"""Calibrations, reports and validators for the tests of reports."""

import json
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from monai_conformal.calibration.api import calibrate, predict
from monai_conformal.reports.report import ModelInfo, Report, ReportedDraft, ReportedImage, ReportRevision, Verification
from monai_conformal.reports.revisions import images_of, stored_result
from monai_conformal.reports.study import build_report
from monai_conformal.reports.text import ReportText, stored_notes
from tests.images import radiograph, save
from tests.needs import program

MODEL = ModelInfo("chest_xray", "1.0", "0123456789abcdef", "A research reference. Calibrate on your own patients.")
CLASSES = ["pneumothorax", "effusion", "airspace", "no_finding"]
RATES = {"miss_rate": 0.1, "false_alarm_rate": 0.1}
EFFUSION = {"scheme": "SCT", "value": "60046008", "meaning": "Pleural effusion"}
POLICY = {
    "alpha": 0.1,
    "groups": [{"attribute": "sex"}],
    "classes": [
        {"name": "pneumothorax", "title": "Pneumothorax"},
        {"name": "effusion", "title": "Pleural effusion", "code": EFFUSION},
        {"name": "airspace", "title": "Airspace disease"},
        {"name": "no_finding", "title": "No finding"},
    ],
    "findings": {
        "pneumothorax": {"classes": CLASSES[:1], "title": "Pneumothorax", **RATES},
        "pleural": {"classes": CLASSES[:2], "title": "Pleural disease", **RATES},
        "lung": {"classes": ["airspace"], "title": "Lung disease", **RATES},
    },
}
_SUMMARY = "Dicom dataset contains invalid data values"
TASKS = ["multiclass", "ordinal", "multilabel"]
# Logits that are clear for the first class, clear for the last, ambiguous, and not numbers.
SICK, HEALTHY, UNCLEAR, UNSCORED = [9, -9, -9, -9], [-9, -9, -9, 9], [0, 0.1, 0.2, 0.05], [np.nan] * 4


def calibrated(policy, classes=CLASSES):
    count = 80 * len(classes)
    labels = np.arange(count) // 2 % len(classes)
    logits = np.random.default_rng(0).normal(-1, 1, (count, len(classes))) + 2 * np.eye(len(classes))[labels]
    truth = np.eye(len(classes))[labels] if policy.get("task") == "multilabel" else labels
    return calibrate(
        policy, logits=logits, labels=truth, classes=classes, attributes={"sex": ["F", "M"] * (count // 2)}
    )


@cache
def calibration(task="multiclass"):
    policy = POLICY | {"task": task}
    return calibrated({key: value for key, value in policy.items() if (task, key) != ("multilabel", "findings")})


@cache
def measuring(unit="mo", scale=1.0, shift=0.0, findings=True):
    """A regression with errors of about 8, and a cut-off at 120, before `scale` and `shift`."""
    random = np.random.default_rng(0)
    ages = random.uniform(20, 220, 400)
    old = {"old": {"above": 120 * scale + shift, "title": "Ten years or older", **RATES}}
    policy = {"task": "regression", "alpha": 0.1, "unit": unit, "quantity": {"name": "bone_age"}}
    return calibrate(
        policy | {"groups": POLICY["groups"], "findings": old if findings else {}},
        logits=(ages + random.normal(0, 8, 400)) * scale + shift,
        labels=ages * scale + shift,
        attributes={"sex": ["F", "M"] * 200},
    )


def image(logits=SICK, fitted=None, folder=None, sex="F", decided=None, **tags):
    """An image of study 1.2.3. Without a folder it has no file. `decided` overrides fields of its decision."""
    header = radiograph(**{"StudyInstanceUID": "1.2.3", "PatientSex": sex} | tags)
    ids = [str(header.SOPInstanceUID)]
    [decision] = predict(fitted or calibration(), logits=np.array([logits], float), attributes={"sex": [sex]}, ids=ids)
    file = save(header, folder / f"{ids[0]}.dcm") if folder else Path("absent.dcm")
    return ReportedImage(header, file, replace(decision, **decided or {}))


def report(*images, fitted=None, model=MODEL, replaces=None):
    return build_report(fitted or calibration(), model, images or [image(fitted=fitted)], replaces)


def uids(built):
    return {name: instance.sop_instance_uid for name, instance in built.instances.items()}


def run(name, *arguments):
    done = subprocess.run([program(name), *arguments], capture_output=True, text=True, errors="replace", check=False)
    return done.returncode, (done.stdout + done.stderr).splitlines()


def assert_valid(paths, but=None):
    """dciodvfy finds no error in any object, and DCMTK reads the SR without one."""
    segs = ((key, "Segmentation") for key in paths if key.startswith("seg"))
    for kind, iod in (("sr", "Comprehensive3DSR"), ("picture", "SCImage"), *segs):
        _, lines = run("dciodvfy", paths[kind])
        assert iod in lines
        assert [line for line in lines if "Error" in line and not (but and (but in line or _SUMMARY in line))] == []
    status, lines = run("dsrdump", paths["sr"])
    assert (status, [line for line in lines if line.startswith(("E:", "F:"))]) == (0, [])


def said_in(folder):
    """By study, the whole of each JSON report but for its own UIDs, its time and the last digits of probabilities."""
    records = (json.loads(file.read_text()) for file in folder.glob("*.json"))
    return {one["study_uid"]: said(one) for one in records}


def said(record):
    rounded = json.loads(json.dumps(record), parse_float=lambda text: round(float(text), 3))
    del rounded["wording"]["provenance"]
    return {key: value for key, value in rounded.items() if key not in ("instances", "created")}


def stored_report(calibration, record, source_of):
    """The report whose `record()` this is, which shows that the JSON loses nothing. `source_of` finds its images."""
    model, own, draft, verification = ModelInfo(**record["model"]), ReportRevision.stored(record), None, None
    if shown := record["draft"]:
        notes, drafter = stored_notes(record["draft_notes"]), shown["drafter"]
        notes, promise = (notes[:-1], notes[-1]) if shown["promise"] else (notes, "")
        draft = ReportedDraft(drafter["name"], drafter["fingerprint"], shown["gate"], shown["text"], promise, notes)
    if signed := record["verification"]:
        verification = Verification(signed["name"], signed["organization"], signed["text"], signed["edited"])
    images = tuple(images_of(record, record["cases"], source_of))
    wording = ReportText.stored(record["wording"], record["confidence"], model.notice or "")
    replaces = ReportRevision.stored(record["replaces"]) if record["replaces"] else None
    said = (record["study_uid"], model, calibration, images, stored_result(record), wording)
    return Report(*said, own.created, own.instances, replaces, draft, verification)
