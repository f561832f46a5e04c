from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread

from monai_conformal.calibration.api import calibrate
from monai_conformal.calibration.decision import without_predictive_values
from monai_conformal.notes import Note
from monai_conformal.reports.formats import picture, write_report
from monai_conformal.reports.formats.fonts import paragraph
from monai_conformal.reports.formats.sr_reader import read_sr
from monai_conformal.reports.report import Source
from monai_conformal.reports.revisions import reissued, withdrawal
from tests.reports.examples import (
    CLASSES,
    HEALTHY,
    MODEL,
    POLICY,
    SICK,
    assert_valid,
    calibrated,
    image,
    report,
    stored_report,
)


def with_values(**values):
    return calibrated(POLICY | {"findings": {k: v | values.get(k, {}) for k, v in POLICY["findings"].items()}})


def pneumothorax_alone():
    labels = np.arange(320) // 2 % 4
    logits = np.random.default_rng(0).normal(-1, 1, (320, 4)) + 2 * np.eye(4)[labels]
    answers = {"label_pneumothorax": labels == 0}
    return calibrate(POLICY, logits=logits, labels=answers, classes=CLASSES, attributes={"sex": ["F", "M"] * 160})


def codes(built, state):
    return [note.code for note in built.wording.caveats[state]]


@pytest.fixture
def drawn(monkeypatch):
    texts = []
    monkeypatch.setattr(picture, "paragraph", lambda text, *rest: texts.append(text) or paragraph(text, *rest))
    return texts


def test_each_format_has_the_caveats_beside_the_findings(tmp_path, drawn):
    fitted = with_values(pneumothorax={"ppv": 0.5}, pleural={"ppv": 0.6}, lung={"npv": 0.9})
    built = report(image(SICK, fitted), fitted=fitted)
    paths = write_report(built, tmp_path)
    assert_valid(paths)
    assert read_sr(dcmread(paths["sr"]))["summary"][:4] == [
        "Ruled in: Pneumothorax.",
        "Flagged, not proven. Pneumothorax is ruled in for at most 10% of images without it. Pneumothorax is present "
        "in at least 50% of its rule-ins on average, if as common as at calibration.",
        "Ruled out: Lung disease.",
        "Not a proof of absence. Lung disease is ruled out in at most 10% of images with it. Lung disease is absent "
        "in at least 90% of its rule-outs on average, if as common as at calibration.",
    ]
    after = drawn.index("Lung disease") + 1
    assert tuple(drawn[after : after + 3]) == built.wording.caveats["ruled_out"]
    assert "Pleural disease" not in drawn
    assert stored_report(fitted, built.record(), lambda _: built.images[0].sources[0]).wording == built.wording


def test_a_wider_finding_lends_its_value_under_its_own_name():
    fitted = with_values(pleural={"ppv": 0.6})
    built = report(image(SICK, fitted), fitted=fitted)
    last = built.wording.caveats["ruled_in"][-1]
    assert built.wording.findings["ruled_in"] == ("Pneumothorax",)
    assert (last.code, last.fields) == ("wider_rule_in_value", {"finding": "Pleural disease", "rate": "60%"})
    [one] = built.images
    shifted = replace(one, decision=without_predictive_values(fitted, one.decision, ["pleural"]))
    assert codes(report(shifted, fitted=fitted), "ruled_in") == ["rule_in_caveat", "rule_in_rate"]


def test_findings_share_a_figure_only_if_it_is_the_same():
    assert report(image(HEALTHY)).wording.caveats["ruled_out"][1].startswith("Each is ruled out in at most 10%")
    fitted = with_values(lung={"miss_rate": 0.2})
    figures = report(image(HEALTHY, fitted), fitted=fitted).wording.caveats["ruled_out"][1:]
    assert [note.fields["rate"] for note in figures] == ["10%", "10%", "20%"]


def test_no_figure_is_given_unless_it_holds_for_every_case():
    assert codes(report(image(HEALTHY), image(HEALTHY, sex="")), "ruled_out") == ["rule_out_caveat", "no_promise"]
    assert codes(report(image(HEALTHY, decided={"notes": (Note("in_alarm"),)})), "ruled_out") == ["rule_out_caveat"]


def test_a_report_that_was_stored_without_caveats_reads_as_it_did():
    built = report(image(HEALTHY))
    record, one = built.record(), built.images[0]
    del record["wording"]["caveats"]
    again = stored_report(built.calibration, record, lambda _: Source(one.header, one.file))
    assert again.wording == replace(built.wording, caveats={})


def test_every_kind_of_report_speaks_only_of_what_was_calibrated(tmp_path, drawn):
    fitted = pneumothorax_alone()
    first = report(image(HEALTHY, fitted), fitted=fitted)
    record, images, sr = first.record(), list(first.images), write_report(first, tmp_path)["sr"]
    assert record["text"]["summary"][0] == "Ruled out: Pneumothorax."
    later = [reissued(fitted, record, images, keep) for keep in (True, False)]
    for built in (first, *later, withdrawal(fitted, MODEL, record, sr, "It is gone.")):
        paths = write_report(built, tmp_path / "out")
        assert_valid(paths)
        read = read_sr(dcmread(paths["sr"]))
        assert (read["set"], list(read["findings"])) == ([], ["pneumothorax"])
        said = f"{built.record()['text']} {built.record()['wording']} {drawn} {paths['sr'].read_bytes()}".lower()
        assert [word for word in ("differential", "pleural disease", "lung", "narrowed") if word in said] == []
