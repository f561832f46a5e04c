import pytest

from monai_conformal.node.config import ModelEntry
from monai_conformal.node.scoring import open_scorers
from tests.images import radiograph, save
from tests.tiny_bundle import make_bundle

STUDY = {"StudyInstanceUID": "1.2", "SeriesInstanceUID": "1.2.3"}


@pytest.fixture(scope="module")
def scorers(tmp_path_factory):
    bundle = str(make_bundle(tmp_path_factory.mktemp("bundle")))
    return open_scorers([ModelEntry(bundle=bundle), ModelEntry(bundle=bundle, select={"view": "AP"})])


@pytest.fixture
def image(tmp_path):
    def image(uid="1.2.3.4", **tags):
        return save(radiograph(SOPInstanceUID=uid, **STUDY, **tags), tmp_path / f"{uid}.dcm")

    return image


def test_each_model_has_its_own_name_and_rules(scorers, image):
    assert scorers["tiny"]([image()], None).report.record["study_uid"] == "1.2"
    skipped = scorers["tiny #2"]([image()], None)
    assert (skipped.report, skipped.failed, skipped.reason) == (None, False, "1 skipped: view is not AP")


def test_only_a_change_that_matters_makes_a_new_report(scorers, image):
    def digest(*files):
        return scorers["tiny"](list(files), None).report.digest

    first = digest(image())
    assert digest(image(StationName="ROUTER"), image("1.2.3.5", ViewPosition="LL")) == first
    changed = [digest(image(PatientSex="M")), digest(image(PatientID="OTHER")), digest(image(), image("1.2.3.5"))]
    assert first not in changed


def test_an_unreadable_image_gives_no_report_but_takes_back_an_earlier_one(scorers, image):
    earlier = scorers["tiny"]([image()], None).report.record
    damaged = [image(PixelData=bytes(10))]
    assert scorers["tiny"](damaged, None).failed
    assert set(scorers["tiny"](damaged, earlier).report.record["findings"].values()) == {"undetermined"}
