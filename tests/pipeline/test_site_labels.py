"""Labels for single findings and first studies, from a folder to its reports and drafts."""

import csv

import numpy as np
import pytest
import torch
import yaml
from ignite.engine import Engine
from monai.bundle import ConfigParser
from PIL import Image

from monai_conformal.calibration.api import calibrate
from monai_conformal.dicom.history import is_first, study_time
from monai_conformal.errors import InputError
from monai_conformal.handlers import CalibrationSaver
from monai_conformal.metrics.groups import GroupCoverageMetric
from monai_conformal.pipeline.draft_table import draft_folder
from monai_conformal.pipeline.infer.pseudonyms import Sharing
from monai_conformal.pipeline.infer.run import infer_folder
from monai_conformal.pipeline.overlay import Overlay
from monai_conformal.pipeline.study import open_model
from monai_conformal.transforms import ConformalDecisiond, ReadDemographicsd
from tests.images import radiograph, save
from tests.reports.examples import CLASSES, POLICY
from tests.tiny_bundle import INFERENCE, make_bundle
from tests.tiny_bundle import POLICY as CHEST_POLICY

pytestmark = pytest.mark.filterwarnings("ignore:.*has no row for")

STUDIES = {  # patient, study, date, time, and what `first_study` must be
    "a1": ("A", 1, "20190301", "0900", "yes"),
    "a1b": ("A", 1, "20190301", "0901", "yes"),
    "a2": ("A", 2, "20190301", "1000", "no"),
    "b1": ("B", 3, "", "", "yes"),
    "c1": ("C", 4, "20190301", "", ""),
    "c2": ("C", 5, "20190301", "1000", ""),
    "c3": ("C", 6, "20190302", "", "no"),
    "d1": ("D", 7, "", "", ""),
    "d2": ("D", 8, "20190301", "", ""),
    "e1": ("", 9, "20190301", "", ""),
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return make_bundle(tmp_path_factory.mktemp("bundle"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for seed, (name, (patient, study, day, time, _)) in enumerate(STUDIES.items()):
        tags = {"PatientID": patient, "StudyInstanceUID": f"1.2.{study}", "StudyDate": day, "StudyTime": time}
        save(radiograph(seed=seed, **tags), folder / name)
    save(radiograph(PatientID="A", StudyDate="20100101", ViewPosition="LL"), folder / "not for the model")
    return folder


def rows_of(file):
    return list(csv.DictReader(file.read_text().splitlines()))


@pytest.fixture
def infer(tmp_path, folder, bundle):
    def run(labels=None, images=folder, **options):
        (tmp_path / "labels.csv").write_text(labels or "")
        infer_folder(images, bundle, tmp_path / "out.csv", labels and tmp_path / "labels.csv", **options)
        return rows_of(tmp_path / "out.csv")

    return run


def firsts(rows):
    return {row["file"].rpartition("/")[2]: row["first_study"] for row in rows}


def test_first_studies_come_from_the_dates(infer, tmp_path):
    (tmp_path / "policy.yaml").write_text("alpha: 0.1\ngroups: [sex, First Study]")
    rows = infer(policy=tmp_path / "policy.yaml")
    assert firsts(rows) == {name: row[-1] for name, row in STUDIES.items()}
    assert "20190301" not in str(rows)


@pytest.mark.parametrize(("time", "first"), [("09:30:00", True), ("103000.25", False), ("10", None), ("noon", None)])
def test_a_time_counts_as_far_as_it_is_known(time, first):
    assert is_first(study_time(radiograph(StudyTime=time)), ["20200101101500"]) is first


@pytest.mark.filterwarnings("ignore:.*differs from the header")
def test_an_earlier_study_counts_without_a_label_and_under_another_name(infer):
    rows = infer("id,patient_id,Label Pneumothorax\na2,X,1\nb1,Y,no\n")
    assert firsts(rows) == {"a2": "no", "b1": "yes"}
    assert [row["Label Pneumothorax"] for row in rows] == ["1", "no"]


def test_the_table_overrules_the_dates(infer):
    assert firsts(infer("id,label,FirstStudy\na1,other,no\na2,other,\n")) == {"a1": "no", "a2": ""}


def test_an_anonymisers_id_makes_no_repeats(infer, tmp_path):
    for day in range(1, 23):
        save(radiograph(seed=day, PatientID="4711", StudyDate=f"202001{day:02}"), tmp_path / "in" / str(day))
    with pytest.warns(UserWarning, match="share one patient_id"):
        assert set(firsts(infer(images=tmp_path / "in")).values()) == {""}


def test_files_without_a_header_have_no_dates(infer, tmp_path):
    (tmp_path / "in").mkdir()
    for seed, name in enumerate("abc"):
        Image.fromarray((radiograph(seed=seed).pixel_array // 16).astype(np.uint8)).save(tmp_path / f"in/{name}.png")
    rows = infer("id,patient_id\na,1\nb,1\nc,2\n", tmp_path / "in")
    assert firsts(rows) == {"a.png": "", "b.png": "", "c.png": "yes"}


def test_a_shared_table_keeps_answers_but_no_free_text(infer, tmp_path):
    (tmp_path / "key").write_text("k" * 64)
    with pytest.warns(UserWarning, match="Left out the columns label_author"):
        [row] = infer("id,label_pneumothorax,label_author\na2,1,Dr Doe\n", sharing=Sharing(tmp_path / "key"))
    assert (row["label_pneumothorax"], row["first_study"]) == ("1", "no")


def test_a_near_miss_gives_away_no_id_beside_a_shared_table(infer, tmp_path):
    (tmp_path / "key").write_text("k" * 64)
    save(radiograph(AccessionNumber="0047110"), tmp_path / "in/a.dcm")
    with pytest.raises(InputError, match="as do zeros") as caught:
        infer("Accession Number,label\n47110,other\n", tmp_path / "in", sharing=Sharing(tmp_path / "key"))
    assert "47110" not in str(caught.value)


@pytest.mark.parametrize("column", ["label_pneumothorax", "first_study"])
def test_a_bad_cell_is_refused_before_a_model_is_loaded(tmp_path, folder, column):
    (tmp_path / "labels.csv").write_text(f"id,{column}\na1,1\na2,0\nb1,maybe\n")
    with pytest.raises(InputError, match=f"labels.csv: row 4: {column} is 'maybe'"):
        infer_folder(folder, "no bundle", tmp_path / "out.csv", tmp_path / "labels.csv")


def test_an_overlay_joins_the_same_columns(tmp_path, folder, bundle):
    (tmp_path / "labels.csv").write_text("id,label_pneumothorax\na2,1\nb1,0\n")
    overlay = Overlay(bundle, ConfigParser(INFERENCE).get_parsed_content("preprocessing"), bundle / "policy.yaml")
    cases = overlay.cases(folder, tmp_path / "labels.csv")
    assert [(case["label_pneumothorax"], case["first_study"]) for case in cases] == [("1", "no"), ("0", "yes")]


def test_the_plain_drafter_words_only_what_was_calibrated(tmp_path, folder, bundle):
    model, own = open_model(bundle)
    logits = 2 * np.random.default_rng(0).normal(size=(400, 5))
    policy = yaml.safe_load(CHEST_POLICY) | {"groups": [], "method": "aps"}
    answers = {"label_pneumothorax": logits.argmax(axis=1) == own.classes.index("pneumothorax")}
    calibrate(policy, logits=logits, labels=answers, classes=own.classes, model=model.fingerprint).save(tmp_path / "c")
    labels, out = tmp_path / "labels.csv", tmp_path / "drafts.csv"
    labels.write_text("id,label_pneumothorax\nb1,0\nc1,1\nc2,0\nc3,1\nd1,\n")
    draft_folder(folder, bundle, "top_class", out, calibration=tmp_path / "c", labels=labels)
    rows, texts = rows_of(out), ["Impression: No pneumothorax.", "Impression: Pneumothorax."]
    assert {row["draft"] for row in rows} <= {*texts, ""}
    right = [row["draft"] == texts[answer] for row, answer in zip(rows, [0, 1, 0, 1], strict=False)]
    assert any(right)
    assert [row["aligned"] for row in rows] == [*(str(int(one)) for one in right), ""]
    labels.write_text(labels.read_text().replace("label_pneumothorax", "Pneumothorax"))
    draft_folder(folder, bundle, "top_class", out, calibration=tmp_path / "c", labels=labels)
    assert rows_of(out) == rows
    labels.write_text("id,Pneumothorax,reference\nb1,0,\nc1,1,\nc2,0,\nc3,1,\nd1,,\n")
    draft_folder(folder, bundle, "top_class", out, calibration=tmp_path / "c", labels=labels)
    assert [row["aligned"] for row in rows_of(out)] == [row["aligned"] for row in rows]
    labels.write_text("id,label_pneumothorax\nb1,0\n")
    with pytest.raises(InputError, match="single findings only"):
        draft_folder(folder, bundle, "top_class", out, labels=labels)


@pytest.mark.parametrize("with_label", [False, True])
def test_the_handlers_take_answers_and_first_studies(tmp_path, with_label):
    label = torch.arange(400) // 4 % 4
    logits = torch.randn(400, 4, generator=torch.Generator().manual_seed(0)) + 2 * torch.eye(4)[label]
    labels = {"label_pneumothorax": (label == 0).long()}
    labels |= {"label": [CLASSES[one] for one in label[:300]] + [""] * 100} if with_label else {}
    told = {"sex": ["F", "M"] * 200, "first_study": torch.arange(400) % 4 < 2}
    cases = {"pred": logits, "patient_id": list(range(400)), "label_meta_dict": {}, **labels, **told}
    policy = POLICY | {"groups": ["sex", "first_study"], "combine_groups": "each", "per_class": with_label}
    engine, saver = Engine(lambda _, batch: batch), CalibrationSaver(policy, tmp_path / "calibration.json")
    saver.attach(engine)
    engine.run([cases])
    expected = calibrate(policy, logits=logits, labels=labels, classes=CLASSES, attributes=told, patient_ids=range(400))
    assert saver.calibration.groups == expected.groups
    assert saver.calibration.has_label == with_label

    decide, metric = ConformalDecisiond(calibration=saver.calibration), GroupCoverageMetric()
    metric(decide(cases))
    result = metric.aggregate()
    assert int(result.per_case.isnan().sum()) == 100 * with_label
    assert len(result.per_group) == 4
    assert 0.9 <= result.value < 1
    assert '"first_study": "unknown"' in decide({"pred": logits[0], "sex": "F"})["decision"]


def test_first_study_may_be_absent_from_the_demographics(folder):
    read = ReadDemographicsd(attributes="first_study")
    assert '"first_study": ""' in read({"image": folder / "a1"})["demographics"]
    assert '"first_study": "no"' in read({"image": folder / "a1", "first_study": "no"})["demographics"]
