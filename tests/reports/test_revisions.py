import json
from dataclasses import replace
from pathlib import Path

import pytest
from pydicom import Dataset, dcmread, uid

from monai_conformal.notes import Note
from monai_conformal.reports.formats import picture as layout
from monai_conformal.reports.formats import write_report
from monai_conformal.reports.formats.sr_forms import sr_form
from monai_conformal.reports.formats.sr_reader import read_sr
from monai_conformal.reports.report import ReportedDraft, ReportedImage, Verification
from monai_conformal.reports.revisions import reissued, stored_images, withdrawal
from monai_conformal.reports.values import source_instance
from tests.reports.examples import (
    HEALTHY,
    MODEL,
    SICK,
    UNSCORED,
    assert_valid,
    calibration,
    image,
    report,
    stored_report,
)

SIGNED = Verification("Doe^Jane", "St Elmo", "Lungs clear.\nNo effusion.", edited=True)


KINDS = pytest.mark.parametrize(
    ("kind", "task"), [("image", "multilabel"), ("views", "ordinal"), ("volume", "multiclass")]
)
ADDED_IN_VERSION_2 = {"cases", "wording", "draft_notes"}
RELEASED = ReportedDraft("writer", "f1", "g1", "Lungs clear.", Note("batch_fdr", fdr="10%", where="", meaning="so"))
WITHHELD = ReportedDraft("writer", "f1", "g1", notes=(Note("draft_outlier", feature="length"),))


def cases_of(kind, fitted, folder, logits=(SICK, HEALTHY)):
    cases = [image(one, fitted, folder) for one in logits]
    return cases if kind == "image" else [ReportedImage.of([one.sources[0] for one in cases], cases[0].decision, kind)]


def as_json(built, version=2):
    record = json.loads(json.dumps(built.record(), allow_nan=False)) | {"format_version": version}
    return {key: value for key, value in record.items() if version > 1 or key not in ADDED_IN_VERSION_2}


def rebuilt(record, built):
    sources = {source_instance(one.header): one for case in built.images for one in case.sources}
    return stored_report(built.calibration, record, sources.__getitem__)


@KINDS
def test_a_report_is_rebuilt_whole_from_its_json(tmp_path, kind, task):
    fitted = calibration(task)
    cases = cases_of(kind, fitted, tmp_path, (SICK, UNSCORED))
    first = report(*cases, fitted=fitted)
    for built in (
        first,
        replace(first, draft=RELEASED),
        replace(first, draft=WITHHELD),
        replace(reissued(fitted, as_json(first), cases, keep_findings=True), verification=SIGNED),
        reissued(fitted, as_json(first), cases, keep_findings=False),
    ):
        again = rebuilt(record := as_json(built), built)
        assert again == built
        assert as_json(again) == record
        assert "uncoded" not in json.dumps(record)
    written = [write_report(one, tmp_path / name).values() for name, one in (("a", built), ("b", again))]
    assert all(one.read_bytes() == other.read_bytes() for one, other in zip(*written, strict=True))


def test_a_note_on_some_images_keeps_its_code():
    record = as_json(report(image(), image(UNSCORED)))
    assert [case["basis"] for case in record["cases"]] == ["group", "none"]
    first = record["wording"]["notes"][0]
    assert (first["code"], first["fields"]) == ("unscored", {"applies_to": "image 2"})


def test_the_cases_of_version_2_are_not_read_from_the_sr(tmp_path):
    built = report(*cases_of("views", calibration(), tmp_path))
    [case] = stored_images(as_json(built), Dataset(), lambda name: tmp_path / f"{name}.dcm")
    assert (case.kind, case.decision) == ("views", built.images[0].decision)


def test_version_2_only_adds_keys():
    file = Path(__file__).parents[1] / "compatibility/v1/reports/2.25.1002_tiny.json"
    old, new = json.loads(file.read_text()), as_json(replace(report(), draft=RELEASED))
    assert new.keys() == old.keys() | ADDED_IN_VERSION_2
    assert all(new[key].keys() == old[key].keys() for key in ("model", "text", "draft", "instances"))


def test_a_report_of_version_1_is_withdrawn(tmp_path):
    sr = write_report(first := report(), tmp_path)["sr"]
    second = withdrawal(calibration(), MODEL, as_json(first, 1), sr, "Why.")
    assert (second.replaces.instances, set(second.decision.findings.values())) == (first.instances, {"undetermined"})


@KINDS
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_report_is_signed_without_a_change_to_what_the_model_said(tmp_path, monkeypatch, kind, task, version):
    fitted = calibration(task)
    cases = cases_of(kind, fitted, tmp_path)
    first = report(*cases, fitted=fitted)
    first = replace(first, wording=replace(first.wording, caveats={})) if version == 1 else first  # it had none
    record, earlier = as_json(first, version), dcmread(write_report(first, tmp_path / "first")["sr"])

    images = stored_images(record, earlier, lambda name: tmp_path / f"{name}.dcm")
    assert [(one.kind, [part.file for part in one.sources]) for one in images] == [
        (one.kind, [part.file for part in one.sources]) for one in cases
    ]
    drawn, paragraph = [], layout.paragraph
    monkeypatch.setattr(layout, "paragraph", lambda text, *sizes: drawn.append(text) or paragraph(text, *sizes))
    signed = replace(reissued(fitted, record, images, keep_findings=True), verification=SIGNED)
    assert_valid(files := write_report(signed, tmp_path / "second"))

    changed = {key for key, value in record.items() if value != signed.record()[key]}
    assert changed - {"created", "format_version", "wording"} == {
        "text",
        "verification",
        "revision",
        "instances",
        "replaces",
    }
    assert signed.record()["text"] == record["text"] | {"status": SIGNED.status}
    assert {SIGNED.status, SIGNED.origin, *SIGNED.text.splitlines()} <= set(drawn)
    for file in (files["sr"], sr_form(files["sr"], uid.EnhancedSRStorage)):
        read = read_sr(dcmread(file))
        assert (read["verification"]["text"], read["images"]) == (SIGNED.text, read_sr(earlier)["images"])


def test_a_report_is_withdrawn_under_a_random_boundary_too(tmp_path):
    fitted = calibration()
    fitted = type(fitted).model_validate(
        fitted.model_dump() | {"policy": fitted.policy.model_copy(update={"boundary": "random"})}
    )
    sr = write_report(first := report(), tmp_path)["sr"]
    assert set(withdrawal(fitted, MODEL, as_json(first, 1), sr, "Why.").decision.findings.values()) == {"undetermined"}
