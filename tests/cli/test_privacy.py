"""Who can read what the commands write, and what their messages give away."""

import os
import stat
import subprocess
import sys

import pytest

from monai_conformal.cli import main
from monai_conformal.errors import InputError
from monai_conformal.files import replacing, write_text
from monai_conformal.pipeline.infer.journal import ScoredRow, open_journal
from tests.images import radiograph, save
from tests.scores import save_rows, score_rows
from tests.tiny_bundle import make_bundle


@pytest.fixture(autouse=True)
def usual_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_patient_data_is_private_and_a_calibration_is_not(tmp_path):
    bundle = make_bundle(tmp_path / "bundle")
    save(radiograph(), tmp_path / "in/image")
    save_rows(score_rows(), tmp_path / "scores.csv")
    (tmp_path / "policy.yaml").write_text("alpha: 0.1")
    (tmp_path / "key").write_text("k" * 32)
    for command in (
        f"infer in --bundle {bundle} --out out/scores.xlsx --key-file key --lookup out/lookup.csv",
        f"report in --bundle {bundle} --out out/reports",
        "calibrate scores.csv --policy policy.yaml --out calibration.json",
        "predict scores.csv --calibration calibration.json --out out/decisions.jsonl",
        "evaluate scores.csv --policy policy.yaml --splits 2 --out out/audit",
    ):
        with pytest.raises(SystemExit, match="0"):
            main(command.split())
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {
        ".xlsx",
        ".csv",
        ".dcm",
        ".json",
        ".jsonl",
        ".html",
        ".pdf",
        ".tex",
        ".txt",
    }
    assert set(map(mode, files)) == {0o600}
    assert (mode(tmp_path / "out/reports"), mode(tmp_path / "calibration.json")) == (0o700, 0o644)


def test_files_are_private_before_anything_is_written_to_them(tmp_path):
    (tmp_path / "table").write_text("open to all")
    with replacing(tmp_path / "table") as scratch, open_journal(tmp_path / "scores", {}, resume=False):
        assert mode(scratch) == mode(tmp_path / "scores.unfinished") == 0o600
    assert mode(tmp_path / "table") == 0o600


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe or socket"):
        write_text(tmp_path / "pipe", "text")
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.filterwarnings("ignore:Starting over")
def test_a_forgotten_resume_loses_no_scores(tmp_path):
    def interrupted_after(cases):
        with open_journal(tmp_path / "scores", {}, resume=False) as journal:
            for case in cases:
                journal.add(case, ScoredRow("digest", [1.0]))
            raise KeyboardInterrupt

    for cases in ("abc", "a", "a"):
        with pytest.raises(KeyboardInterrupt):
            interrupted_after(cases)
    (tmp_path / "scores.unfinished.earlier").replace(tmp_path / "scores.unfinished")
    with open_journal(tmp_path / "scores", {}, resume=True) as journal:
        assert list(journal.scored) == ["a", "b", "c"]


PROGRAM = """
import logging, sys
import monai_conformal.transforms, monai_conformal.pipeline.folder
from monai_conformal.cli import main
from pydicom.uid import UID

logging.basicConfig(format="logged %(message)s", force=True)
UID("1.2.03")
main(["report", "in", "--bundle", "bundle", "--out", "out"])
"""


def test_pydicom_is_silenced_by_a_command_and_not_by_an_import(tmp_path):
    make_bundle(tmp_path / "bundle")
    save(radiograph(StudyInstanceUID="1.2.0777"), tmp_path / "in/image")
    said = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stderr
    assert "UserWarning: Invalid value for VR UI: '1.2.03'" in said
    assert "logged Invalid value for VR UI: '1.2.03'" in said
    assert "Scored 1 image" in said
    assert "0777" not in said
