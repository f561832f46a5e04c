import json
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import highdicom
import numpy as np
import pytest
from pydicom import dcmread, uid

from monai_conformal.calibration.decision import suspended
from monai_conformal.reports.formats import write_report
from monai_conformal.reports.formats.picture import draw_report
from monai_conformal.reports.formats.scale import draw_scale
from monai_conformal.reports.formats.sr import structured_report
from monai_conformal.reports.formats.sr_forms import sr_form
from monai_conformal.reports.formats.sr_reader import read_sr
from monai_conformal.reports.report import Source
from monai_conformal.reports.revisions import reissued, stored_result, withdrawal
from tests.reports.examples import MODEL, assert_valid, image, measuring, report, run, stored_report


def measured(*estimates, fitted=None, **tags):
    fitted = fitted or measuring()
    return report(*(image([estimate], fitted, **tags) for estimate in estimates), fitted=fitted)


def stored(built):
    return json.loads(json.dumps(built.record(), allow_nan=False))


def test_the_json_has_the_estimate_and_interval_of_the_study():
    record = stored(measured(150, 160))
    first, second = record["decisions"]
    assert (record["estimate"], record["interval"]) == (155, [first["interval"][0], second["interval"][1]])
    assert {"estimate", "interval"}.isdisjoint(report().record())


@pytest.mark.parametrize("estimates", [[150], [150, 160], [150, float("nan")]])
def test_a_rebuilt_or_reissued_report_keeps_the_measurement(estimates):
    built = measured(*estimates)
    record, headers = stored(built), {header.SOPInstanceUID: header for header in built.headers}
    again = stored_report(measuring(), record, lambda one: Source(headers[one.sop_instance_uid], Path("absent")))
    assert stored(again) == record
    assert stored_result(record["decisions"][0]).measurement == built.images[0].decision.measurement
    new = reissued(measuring(), record, list(again.images), keep_findings=True)
    assert (new.decision.measurement, new.wording.summary) == (built.decision.measurement, built.wording.summary)


def test_a_withdrawn_report_has_no_measurement(tmp_path):
    built = measured(150)
    structured_report(built).save_as(tmp_path / "sr.dcm", enforce_file_format=True)
    for new in (
        reissued(measuring(), stored(built), list(built.images), keep_findings=False),
        withdrawal(measuring(), MODEL, stored(built), tmp_path / "sr.dcm", "Why."),
    ):
        record = stored(new)
        for said in (record, *record["decisions"]):
            assert (said["estimate"], said["interval"], said["set"]) == (None, None, [])
            assert said["findings"] == {"old": "undetermined"}
        assert "150" not in " ".join(record["text"]["summary"])
        assert read_sr(structured_report(new))["estimate"] is None


@pytest.mark.parametrize(
    ("unit", "meaning", "scale", "shift"),
    [("mo", "months", 1, 0), ("[hnsf'U]", "HU", 1, -900), ("1", "no units", 1e-5, 0), ("{cells}", "cells", 1e17, 0)],
)
def test_the_sr_has_the_estimate_and_its_bounds_as_measurements(tmp_path, unit, meaning, scale, shift):
    built = measured(150.123 * scale + shift, fitted=measuring(unit, scale, shift))
    paths = write_report(built, tmp_path)
    assert_valid(paths)
    content = highdicom.sr.Comprehensive3DSR.from_dataset(dcmread(paths["sr"])).content
    numbers = content.get_image_measurement_groups()[0].get_measurements()
    assert [one.name.value for one in numbers] == ["bone_age", "LOWER_BOUND", "UPPER_BOUND"]
    assert {(one.unit.value, one.unit.scheme_designator, one.unit.meaning) for one in numbers} == {
        (unit, "UCUM", meaning)
    }
    exact = [built.decision.estimate, *built.decision.interval]
    estimate, low, high = (one.value for one in numbers)
    assert [estimate, low, high] == pytest.approx(exact, abs=scale)
    assert low <= exact[1] < exact[2] <= high
    said = read_sr(dcmread(paths["sr"]))
    assert [said["estimate"], *said["interval"]] == pytest.approx([estimate, low, high], rel=1e-9)
    assert (said["unit"], said["set"], said["findings"]) == (unit, [], {"old": "ruled_in"})


@pytest.mark.parametrize("sop_class", [uid.ComprehensiveSRStorage, uid.EnhancedSRStorage])
def test_older_sr_classes_hold_the_measurements(tmp_path, sop_class):
    form = sr_form(write_report(measured(150), tmp_path)["sr"], sop_class)
    status, lines = run("dsrdump", form)
    assert (status, sum("contains NUM" in line for line in lines)) == (0, 3)
    assert [line for line in run("dciodvfy", form)[1] if "Error" in line] == []


def test_without_an_interval_readers_get_no_estimate(tmp_path):
    case = image([150], measuring())
    for one in (image([np.nan], measuring()), replace(case, decision=suspended(measuring(), case.decision))):
        built = report(one, fitted=measuring())
        paths = write_report(built, tmp_path)
        assert_valid(paths)
        sr = dcmread(paths["sr"])
        assert "NUM" not in [element.value for element in sr.iterall() if element.keyword == "ValueType"]
        assert [read_sr(sr)[key] for key in ("estimate", "interval", "unit")] == [None] * 3
        text = " ".join((*built.wording.summary, *built.wording.notes))
        assert ("150" in text, "class" in text) == (False, False)


def test_the_picture_has_a_scale_with_everything_in_proportion():
    built = measured(150)
    [one] = built.observations.measurements
    one = replace(one, estimate=Decimal(-30), low=Decimal(-40), high=Decimal(0), cutoffs=(40.0,))
    pixels = np.asarray(draw_scale(one, 600, "black", "white", "red"))
    white = (pixels == 255).all(axis=2)
    bar, line = ((pixels == colour).all(axis=2) for colour in ((74, 127, 168), (255, 0, 0)))
    row = int(np.median(bar.any(axis=1).nonzero()))
    low, *_, high = bar[row].nonzero()[0]
    places = np.array([white[row].nonzero()[0].mean(), line.sum(axis=0).argmax()])
    assert (places - low) / (high - low) == pytest.approx([0.25, 2], abs=0.02)
    for shown, has_bar in ((built, True), (measured(np.nan), False)):
        assert (np.asarray(draw_report(shown)) == (74, 127, 168)).all(axis=2).any() == has_bar
