import time
from contextlib import suppress
from functools import partial

import pytest
import torch
from pydicom import dcmread

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.errors import InputError
from monai_conformal.models.model import Model
from monai_conformal.node.config import ModelEntry, Retention
from monai_conformal.node.receive.intake import Intake
from monai_conformal.node.store.retention import sweep
from monai_conformal.node.store.schema import studies
from monai_conformal.node.work.reporter import Reporter
from monai_conformal.node.work.scorer import NodeScorer, open_scorers
from tests.images import radiograph, save
from tests.node.peers import longest_waiting
from tests.tiny_bundle import make_bundle, make_regression_bundle

STUDY = {"StudyInstanceUID": "1.2", "SeriesInstanceUID": "1.2.3"}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return str(make_bundle(tmp_path_factory.mktemp("bundle")))


@pytest.fixture(scope="module")
def scorers(bundle):
    return open_scorers([ModelEntry(bundle=bundle), ModelEntry(bundle=bundle, name="ap", select={"view": "AP"})])


@pytest.fixture
def image(tmp_path):
    def image(uid="1.2.3.4", **tags):
        return save(radiograph(SOPInstanceUID=uid, **STUDY, **tags), tmp_path / f"{uid}.dcm")

    return image


def test_each_model_has_its_own_name_and_rules(scorers, image):
    assert scorers["tiny"]([image()], None).report.record["study_uid"] == "1.2"
    skipped = scorers["ap"]([image()], None)
    assert (skipped.report, skipped.failed, skipped.reason) == (None, False, "1 skipped: view is not AP")


def test_only_a_change_that_matters_makes_a_new_report(scorers, image):
    def digest(*files):
        return scorers["tiny"](list(files), None).report.digest

    first = digest(image())
    assert digest(image(StationName="ROUTER"), image("1.2.3.5", ViewPosition="LL")) == first
    changed = [digest(image(PatientSex="M")), digest(image(PatientID="OTHER")), digest(image(), image("1.2.3.5"))]
    assert first not in changed


def test_the_last_digits_of_an_estimate_make_no_new_report(image, tmp_path):
    """PyTorch and OpenVINO differ in them, and a node moves from one to the other."""
    root = make_regression_bundle(tmp_path / "bundle")
    model = Model(root, "cpu", root / "policy.yaml")
    scorer = NodeScorer(model, Calibration.load(model.calibration_file))

    def shifted(months):
        with torch.no_grad():
            model.network.output.bias += months
        return scorer([image()], None).report

    first, nearly, other = shifted(0), shifted(2e-4), shifted(1)
    assert first.record["estimate"] != nearly.record["estimate"]
    assert first.record["findings"] == other.record["findings"]
    assert first.digest == nearly.digest != other.digest


def test_the_node_files_rules_narrow_those_of_the_bundle(bundle, image):
    [scorer] = open_scorers([ModelEntry(bundle=bundle, select={"view": "PA"})]).values()
    assert scorer([image()], None).report
    assert not scorer([image(ViewPosition="AP")], None).report
    assert not scorer([image(BodyPartExamined="HAND")], None).report


def test_two_models_cannot_share_a_name(bundle):
    with pytest.raises(InputError, match="both called 'tiny'"):
        open_scorers([ModelEntry(bundle=bundle), ModelEntry(bundle=bundle, select={"view": "AP"})])


@pytest.fixture(scope="module")
def healthy(scorers, tmp_path_factory):
    """Makes images with pixels on which the model rules something out."""
    file = tmp_path_factory.mktemp("healthy") / "image.dcm"

    def healthy(seed, uid="1.2.3.4", **tags):
        return radiograph(seed=seed, **({"SOPInstanceUID": uid, "PatientID": "P", **STUDY} | tags))

    def rules_out(seed):
        return "ruled_out" in scorers["tiny"]([save(healthy(seed), file)], None).report.record["findings"].values()

    return partial(healthy, next(filter(rules_out, range(50))))


@pytest.fixture
def send(scorers, ledger, spool):
    """Takes in datasets and works off the queue. Gives the current report of study 1 by each model that has one."""

    def send(*datasets):
        for dataset in datasets:
            with suppress(InputError):
                Intake(ledger, spool, lambda: None)(save(dataset, spool.incoming / "file"), "MODALITY")
        while waiting := longest_waiting(ledger):
            Reporter(ledger, spool, scorers, {}, lambda: None)(waiting[0])
            ledger.mark_done(waiting[0])
        return {name: report for name in scorers if (report := ledger.current_report(1, name))}

    return send


def assert_withdrawn(spool, earlier, report, why):
    assert "ruled_out" in earlier.record["findings"].values()
    assert set(report.record["findings"].values()) == {"undetermined"}
    sr = dcmread(spool.root / report.files["sr"])
    [replaced] = sr.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence
    assert replaced.ReferencedSOPInstanceUID == earlier.record["instances"]["sr"]["sop_instance_uid"]
    assert (sr.PatientID, sr.StudyInstanceUID) == ("P", "1.2")
    assert any(why in str(element.value) for element in sr.iterall() if element.keyword == "TextValue")


def expire(ledger, spool):
    with ledger.engine.begin() as connection:
        connection.execute(studies.update().values(last_arrival=time.time() - 31 * 86_400))
    sweep(ledger, spool, Retention())
    assert not list(spool.root.glob("images/*"))


def test_each_model_reports_on_its_own_images_and_a_late_one_replaces_the_report(send, healthy):
    first = send(healthy(), healthy("1.2.3.5", ViewPosition="AP"), healthy("1.2.3.6", ViewPosition="LL"))
    assert [decision["id"] for decision in first["ap"].record["decisions"]] == ["1.2.3.5"]
    second = send(healthy("1.2.3.7"))
    assert second["ap"].record["decisions"] == first["ap"].record["decisions"]
    assert second["tiny"].record["replaces"]["instances"] == first["tiny"].record["instances"]
    assert len(second["tiny"].record["decisions"]) == len(first["tiny"].record["decisions"]) + 1


@pytest.mark.parametrize(
    ("uid", "tags", "why"),
    [
        ("1.2.3.5", {"PatientID": "OTHER"}, "another patient's"),
        ("1.2.3.5", {"PixelData": bytes(10)}, "could not be read"),
        ("1.2.3.4", {"PixelData": bytes(10)}, "damaged"),
        ("1.2.3.4", {"BodyPartExamined": "KNEE"}, "no longer of the kind"),
        ("1.2.3.4", {"StudyInstanceUID": "1.3"}, "another study"),
    ],
)
def test_a_rule_out_is_taken_back_when_its_grounds_are_gone(send, healthy, spool, ledger, uid, tags, why):
    earlier = send(healthy())["tiny"]
    report = send(healthy(uid, **tags))["tiny"]
    assert_withdrawn(spool, earlier, report, why)
    assert send(healthy(uid, **tags))["tiny"] == report
    assert send(healthy(uid))["tiny"].record["findings"] == earlier.record["findings"]


def test_a_late_lateral_gives_the_report_that_it_would_have_given_in_time(send, healthy, scorers, spool):
    lateral = healthy("1.2.3.5", ViewPosition="LL")
    first, late = send(healthy())["tiny"], send(lateral)["tiny"]
    in_time = scorers["tiny"](list(spool.root.glob("images/*/*")), None).report.record
    assert late.record["text"]["notes"] == in_time["text"]["notes"] != first.record["text"]["notes"]
    assert late.record["findings"] == in_time["findings"]
    assert send(lateral)["tiny"] == late


@pytest.mark.parametrize("order", [1, -1])
def test_two_images_with_one_uid_are_both_kept(send, healthy, spool, order):
    lateral = radiograph(seed=99, **STUDY, PatientID="P", SOPInstanceUID="1.2.3.4", ViewPosition="LL")
    lateral.SeriesInstanceUID = "1.2.4"
    report = send(*[healthy(), lateral][::order])["tiny"]
    assert "ruled_out" in report.record["findings"].values()
    assert send(lateral, healthy())["tiny"] == report
    views = [dcmread(spool.find_image("1.2", "1.2.3.4", series)).ViewPosition for series in ("1.2.3", "1.2.4")]
    assert (views, len(list(spool.root.glob("images/*/*")))) == (["PA", "LL"], 2)


def test_two_frontal_images_with_one_uid_rule_nothing_out(send, healthy):
    other = healthy(SeriesInstanceUID="1.2.4")
    other.PixelData = radiograph(seed=99).PixelData
    assert set(send(healthy(), other)["tiny"].record["findings"].values()) == {"undetermined"}


def test_the_same_pixels_in_another_series_are_a_correction(send, healthy, spool):
    earlier = send(healthy())["tiny"]
    report = send(healthy(SeriesInstanceUID="1.2.4", BodyPartExamined="KNEE"))["tiny"]
    assert_withdrawn(spool, earlier, report, "no longer of the kind")


def test_an_unreadable_image_gives_no_first_report(send, healthy, ledger):
    assert send(healthy(PixelData=bytes(10))) == {}
    assert ledger.latest_runs("1.2")[1].state == "failed"


def test_a_study_that_is_set_aside_loses_its_report_until_it_is_retried(send, healthy, spool, ledger, monkeypatch):
    earlier = send(healthy())["tiny"]
    with monkeypatch.context() as patch:
        patch.setattr("monai_conformal.node.work.scorer.report_study", lambda *_: 1 / 0)
        assert_withdrawn(spool, earlier, send(healthy("1.2.3.5"))["tiny"], "the model failed")
    assert ledger.retry() == 1
    assert send()["tiny"].record["findings"] == earlier.record["findings"]
    assert ledger.retry() == 0


def test_nothing_is_decided_on_what_is_left_of_a_study(send, healthy, spool, ledger):
    earlier = send(healthy())["tiny"]
    expire(ledger, spool)
    assert send(healthy("1.2.3.6", ViewPosition="LL"))["tiny"] == earlier
    assert_withdrawn(spool, earlier, send(healthy("1.2.3.5"))["tiny"], "no longer stored")
    assert send(healthy())["tiny"].record["findings"] == earlier.record["findings"]


def test_an_image_that_vanished_from_the_disk_is_not_overlooked(send, healthy, spool):
    earlier = send(healthy())["tiny"]
    spool.image_path("1.2", "1.2.3.4").unlink()
    assert_withdrawn(spool, earlier, send(healthy("1.2.3.5"))["tiny"], "no longer stored")


def test_a_report_that_cannot_be_withdrawn_is_told_as_a_failure(send, healthy, spool, ledger):
    (spool.root / send(healthy())["tiny"].files["sr"]).unlink()
    send(healthy(BodyPartExamined="KNEE"))
    run = ledger.latest_runs("1.2")[1]
    assert run.state == "failed"
    assert "EARLIER REPORT STANDS" in run.reason


def test_a_study_that_hung_its_worker_loses_its_report_without_another_try(
    send, healthy, arrive, spool, ledger, scorers
):
    earlier = send(healthy())["tiny"]
    revision = arrive(healthy("1.2.3.5"))
    ledger.begin_run(revision, "tiny")
    ledger.set_aside(revision, "tiny", "too slow")
    Reporter(ledger, spool, scorers, {}, lambda: None)(revision)
    assert_withdrawn(spool, earlier, ledger.current_report(1, "tiny"), "the model failed")
    assert ledger.latest_runs("1.2")[1][2:] == ("failed", "too slow")
