import csv
import json
import shutil

import numpy as np
import pytest
from monai.transforms import Compose
from pydicom import dcmread, uid

from monai_conformal.dicom.selection import Input, Selection
from monai_conformal.errors import InputError
from monai_conformal.handlers import ReportSaver
from monai_conformal.models.model import Model
from monai_conformal.pipeline import selected_images
from monai_conformal.pipeline.folder import report_folder
from monai_conformal.pipeline.infer.run import infer_folder
from monai_conformal.pipeline.study import open_model, report_study
from monai_conformal.reports.formats import write_report
from monai_conformal.reports.formats.sr_reader import read_sr
from monai_conformal.settings import validated
from monai_conformal.transforms import ConformalDecisiond, ReadDemographicsd
from tests.evaluators import run
from tests.images import cut, radiograph, save
from tests.reports.examples import assert_valid
from tests.volumes import (
    VIEWS,
    ct_series,
    enhanced,
    item,
    make_views_bundle,
    make_volume_bundle,
    mammogram,
    phantom,
    saved,
)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    return {"volume": make_volume_bundle(folder / "volume"), "views": make_views_bundle(folder / "views")}


def four_views():
    return [mammogram(name, seed, SOPInstanceUID=f"1.5.{9 - seed}") for seed, name in enumerate(VIEWS)]


def reported(bundle, folder):
    tally = report_folder(folder / "in", bundle, folder / "out")
    (file,) = (folder / "out").glob(f"*_{bundle.name}.json")
    return tally, json.loads(file.read_text())


def assert_undetermined(record, reason):
    assert set(record["findings"].values()) == {"undetermined"}
    assert reason in " ".join(record["text"]["notes"])
    assert "no valid scores" not in " ".join(record["text"]["notes"])


@pytest.mark.parametrize(("kind", "case_id"), [("volume", "1.2.3.1"), ("views", "1.2.3")])
def test_a_case_is_one_decision_that_cites_all_its_images(bundles, tmp_path, kind, case_id):
    images = ct_series() if kind == "volume" else four_views()
    others = [
        *ct_series(phantom()[:1], SOPInstanceUID="1.7", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]),
        radiograph(SOPClassUID=uid.SecondaryCaptureImageStorage, Modality="CT", StudyInstanceUID="1.2.3"),
        mammogram("L ML"),
    ]
    files = saved([*images, *others], tmp_path / "in")
    files += [shutil.copy(files[0], tmp_path / "in/copy"), shutil.copy(__file__, tmp_path / "in")]
    model, calibration = open_model(bundles[kind])
    outcome = report_study(model, calibration, files)
    record = outcome.report.record()
    assert (outcome.scored, outcome.unreadable) == (1, [])
    assert [decision["id"] for decision in record["decisions"]] == [case_id]
    assert set(record["findings"].values()) == {"ruled_out"}
    assert f"for one {'series' if kind == 'volume' else 'study'} of a new patient" in record["text"]["promises"][0]
    paths = write_report(outcome.report, tmp_path / "out")
    assert_valid(paths)
    assert read_sr(dcmread(paths["sr"]))["images"] == [image.SOPInstanceUID for image in images]

    run(
        selected_images(tmp_path / "in", bundles[kind]),
        network=model.network,
        preprocessing=Compose([ReadDemographicsd(input=model.input), model.preprocessing]),
        postprocessing=ConformalDecisiond(calibration=calibration, model=model.fingerprint),
        val_handlers=[ReportSaver(tmp_path / "saver", calibration, model.name, model.version)],
    )
    assert json.loads((tmp_path / "saver" / paths["json"].name).read_text())["decisions"] == record["decisions"]
    assert read_sr(dcmread(tmp_path / "saver" / paths["sr"].name))["images"] == read_sr(dcmread(paths["sr"]))["images"]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda files: files[2].unlink(), "Series 2: The slices of this series make no volume: some are missing"),
        (lambda files: [file.unlink() for file in files[2:]], "too few, 2 where 3"),
        (lambda files: cut(files[-1]), "is damaged"),
        (lambda files: cut(files[-1], 0), "is damaged"),
        (lambda files: save(ct_series(series="1.2.3.2", RescaleSlope=2)[0], files[0].with_name("z")), "conflicts"),
    ],
)
def test_a_refused_series_blocks_its_study_and_gets_no_scores(bundles, tmp_path, spoil, reason):
    saved(ct_series(), tmp_path / "in/a")
    spoil(saved(ct_series(series="1.2.3.2"), tmp_path / "in/b"))
    tally, record = reported(bundles["volume"], tmp_path)
    assert_undetermined(record, reason)
    assert len(set(map(str, tally.unreadable))) == len(tally.unreadable) > 0
    assert infer_folder(tmp_path / "in", bundles["volume"], tmp_path / "scores.csv").scored == 1
    with pytest.raises(InputError):
        selected_images(tmp_path / "in", bundles["volume"])


def test_a_blank_case_is_non_diagnostic(bundles, tmp_path):
    saved(
        [*ct_series(np.zeros((4, 8, 8))), *four_views()[1:], mammogram("L CC", pixels=np.ones((9, 9)))], tmp_path / "in"
    )
    for bundle in bundles.values():
        assert reported(bundle, tmp_path)[1]["confidence"] == "non_diagnostic"


SPOT = [item(CodeValue="399162004", CodeMeaning="cc", ViewModifierCodeSequence=[item(CodeMeaning="Spot Compression")])]


@pytest.mark.parametrize(
    ("instead", "reason"),
    [
        ([], "L CC is missing"),
        ([mammogram("L CC"), mammogram("L CC", 1)], "L CC is there 2 times"),
        ([mammogram("L CC", Laterality="R")], "L CC is missing"),
        ([mammogram("L CC", ViewCodeSequence=SPOT)], "L CC is missing"),
    ],
)
def test_a_view_is_never_guessed(bundles, tmp_path, instead, reason):
    saved([*four_views()[1:], *instead], tmp_path / "in")
    tally, record = reported(bundles["views"], tmp_path)
    assert tally.scored == 0
    assert_undetermined(record, reason)


def test_the_order_of_views_is_part_of_the_fingerprint(bundles, tmp_path):
    assert Model(make_views_bundle(tmp_path, VIEWS[::-1])).fingerprint != Model(bundles["views"]).fingerprint


def test_infer_gives_a_row_per_series_with_its_label(bundles, tmp_path):
    whole = enhanced(ct_series()[::-1])
    other = ct_series(phantom(seed=1), series="1.4.1", StudyInstanceUID="1.4", PatientID="P1")
    saved([*ct_series(), *other, whole], tmp_path / "in")
    (tmp_path / "labels.csv").write_text(f"id,label\n1.2.3.1,a\n1.4,b\n{whole.SOPInstanceUID},c\n")
    infer_folder(tmp_path / "in", bundles["volume"], tmp_path / "scores.csv", tmp_path / "labels.csv")
    rows = {row["label"]: row for row in csv.DictReader((tmp_path / "scores.csv").read_text("utf-8-sig").splitlines())}
    assert [rows[label]["id"] for label in "abc"] == ["1.2.3.1", "1.4.1", whole.SeriesInstanceUID]
    assert rows["a"]["logit_no_finding"] == rows["c"]["logit_no_finding"] != rows["b"]["logit_no_finding"]


@pytest.mark.parametrize(
    "wanted", ["views", "series", {"min_slices": 5}, {"kind": "views", "views": [{"name": "a"}, {"name": "a"}]}]
)
def test_a_bad_input_key_is_refused(wanted):
    with pytest.raises(InputError, match="metadata"):
        validated(wanted, Input, "metadata")


@pytest.mark.parametrize(("kind", "reason"), [("TOMO", "the projections of a SPECT"), ("RECON TOMO", None)])
def test_the_raw_projections_of_a_spect_are_no_volume(kind, reason):
    header = radiograph(Modality="NM", ImageType=["ORIGINAL", "PRIMARY", kind, "EMISSION"])
    assert Input(kind="volume").skip(header, Selection()) == (reason and (reason, False))
