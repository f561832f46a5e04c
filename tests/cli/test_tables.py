import json
import subprocess
import sys

import pytest

from monai_conformal.cli import main
from tests.scores import MALIGNANT, save_rows, score_rows

CALIBRATE = "calibrate scores.csv --policy policy.yaml --out calibration.json"
PREDICT = "predict scores.csv --calibration calibration.json"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_rows(score_rows(), tmp_path / "scores.csv")
    (tmp_path / "policy.yaml").write_text(json.dumps({"alpha": 0.1, "groups": ["sex"], "findings": MALIGNANT}))

    def run(command):
        with pytest.raises(SystemExit) as end:
            main(command.split())
        return end.value.code, *capsys.readouterr()

    return run


def test_calibrate_then_predict(run, tmp_path):
    code, printed, _ = run(CALIBRATE)
    assert code == 0
    assert "sex F: 60 patients" in printed
    code, lines, errors = run(PREDICT)
    records = [json.loads(line) for line in lines.splitlines()]
    assert (code, errors) == (0, "")
    assert [record["id"] for record in records] == [row[0] for row in score_rows()[1:]]
    assert list(records[0]) == ["id", "group", "set", "findings", "confidence", "notes"]
    assert run(f"{PREDICT} --out new/decisions.jsonl") == (0, "", "")
    assert (tmp_path / "new/decisions.jsonl").read_text() == lines


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (PREDICT.replace("scores.csv", "absent.csv"), "absent.csv does not exist"),
        (PREDICT.replace("calibration.json", "policy.yaml"), "policy.yaml is not a calibration file"),
        (f"{PREDICT} --out scores.csv", "would replace the input"),
        (f"{PREDICT} --out .", "is a folder"),
        (f"{PREDICT} --out scores.csv/x", "scores.csv"),
        (CALIBRATE.replace("scores.csv", "policy.yaml"), "no column named id"),
    ],
)
def test_bad_input_gives_one_line_and_changes_nothing(run, tmp_path, command, message):
    run(CALIBRATE)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, printed, errors = run(command)
    assert (code, printed, errors.count("\n")) == (1, "", 1)
    assert message in errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("command", "unwanted"), [("--help", "torch"), (CALIBRATE, "monai")])
def test_a_command_imports_only_what_it_needs(run, command, unwanted):
    python = [sys.executable, "-X", "importtime", "-m", "monai_conformal"]
    imports = subprocess.run([*python, *command.split()], capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in modules
    assert unwanted not in modules
