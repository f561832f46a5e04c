import json
import re
import sys

import pytest
from PIL import Image
from pydicom import dcmread

from monai_conformal.cli import main
from monai_conformal.reports.formats.sr_reader import read_sr
from tests.images import radiograph, save


@pytest.fixture
def demo(tmp_path, bundle, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("monai_conformal.cli.node._show_log", lambda level: None)  # it would outlast the test

    def demo(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["demo", "--bundle", str(bundle), *arguments])
        return stop.value.code, *capsys.readouterr()

    return demo


def test_the_samples_come_back_and_a_second_run_replaces_them(demo, tmp_path):
    code, text, _ = demo()
    out = tmp_path / "demo-output"
    assert code == 0
    studies, gate = text.split("\nThe gate, ")
    real, leg, blank = studies.split("\nStudy ")[1:]
    assert "RG1" in real
    assert "sex F, age 50+" in real
    assert "RG3" in leg
    assert "Non-diagnostic" in blank
    assert re.search(r"Why: +The image is blank", blank)
    without, among_released = map(int, re.findall(r"(\d+)% of them are wrong", gate))
    assert among_released <= 10 < without
    assert all(heading in gate for heading in ("Released:", "Withheld:", "What to try next"))
    records = [json.loads((out / f"study-{number}.json").read_text()) for number in (1, 2, 3)]
    assert set(records[2]["findings"].values()) == {"undetermined"}
    assert read_sr(dcmread(out / "study-1.sr.dcm"))["findings"] == records[0]["findings"]
    with Image.open(out / "study-1.png") as picture:
        assert picture.tobytes() == dcmread(out / "study-1.picture.dcm").pixel_array.tobytes()

    (out / "mine.txt").write_text("mine")
    save(radiograph(), tmp_path / "in/a")
    save(radiograph(Modality="CT"), tmp_path / "in/b")
    save(radiograph(PixelData=bytes(10)), tmp_path / "in/c")
    (tmp_path / "in/d.dcm").touch()
    code, text, _ = demo(".")
    assert code == 1
    assert "simulated" not in text
    text = " ".join(text.split())
    for expected in ("1 of 3 studies", "modality is not", "in/c: the pixel data", "d.dcm: is empty", "6: written by"):
        assert expected in text
    endings = ("json", "picture.dcm", "png", "sr.dcm")
    assert sorted(file.name for file in out.iterdir()) == ["mine.txt", *(f"study-1.{ending}" for ending in endings)]


def test_without_the_sample_package_one_line_says_what_to_install(demo, monkeypatch):
    monkeypatch.setitem(sys.modules, "data_store", None)
    code, _, error = demo()
    [line] = error.splitlines()
    assert code == 1
    assert "pip install pydicom-data" in line


def test_a_folder_without_dicom_is_named(demo, tmp_path):
    code, _, error = demo(str(tmp_path))
    assert code == 1
    assert "holds no DICOM study" in error
    assert not (tmp_path / "demo-output").exists()
