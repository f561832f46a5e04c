"""docs/tutorial.md works as written, with its own training script and a real Orthanc, on constructed radiographs."""

import io
import json
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pydicom import dcmread

from monai_conformal import Calibration, read_sr
from monai_conformal.cli import main
from monai_conformal.tables.table import read_table, write_table
from tests.images import radiograph
from tests.node.orthanc import orthanc
from tests.node.peers import eventually, free_port
from tests.test_docs import PART, ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
PATIENTS = 300
NORMAL, ABNORMAL = (
    "The lungs are clear. No pneumothorax.",
    "FINDINGS: Opacity at the left base.\nIMPRESSION: Pneumonia.",
)


def pixels(seed, shadow):
    """12 bits, with a shadow of this density at one base."""
    rows, columns = np.mgrid[:64, :64]
    noise = np.random.default_rng(seed).integers(0, 600, (64, 64))
    return 15 * rows + 10 * columns + noise + shadow * (np.hypot(rows - 45, columns - 45) < 10)


def density(n):
    """Every third case is abnormal. Some normal ones have as dense a shadow."""
    return np.random.default_rng(n).uniform(0, 600) + 450 * (n % 3 == 0)


def train():
    numbers = range(1000, 1192)
    for n in numbers:
        Image.fromarray((pixels(n, density(n)) / 16).astype(np.uint8)).save(f"{n}.png")
    Path("train.csv").write_text("".join(f"{n}.png,{int(n % 3 == 0)}\n" for n in numbers))
    Path("train.py").write_text(next(part["code"] for part in PART.finditer(PAGE) if part["language"] == "python"))
    torch.manual_seed(0)
    runpy.run_path("train.py", run_name="__main__")


def store(pacs, n, shadow):
    """Returns Orthanc's id of the study."""
    image, file = radiograph(pixels(n, shadow), n, PatientSex="FM"[n % 2], AccessionNumber=f"{n:05}"), io.BytesIO()
    image.save_as(file, enforce_file_format=True)
    return pacs.post("/instances", content=file.getvalue()).raise_for_status().json()["ParentStudy"]


def report_text(n):
    return "Possible pneumonia." if n % 50 == 1 else NORMAL if n % 3 else ABNORMAL


def reports_in(pacs, study):
    files = (pacs.get(f"/instances/{one['ID']}/file").content for one in pacs.get(f"/studies/{study}/instances").json())
    return [read_sr(one) for one in map(dcmread, map(io.BytesIO, files)) if one.Modality == "SR"]


def commands(page):
    """The arguments in each line of the shell blocks that are not marked."""
    mark = None
    for part in PART.finditer(page):
        if not mark and part["language"] == "sh":
            for program, *arguments in map(shlex.split, part["code"].splitlines()):
                assert program == "monai-conformal"
                yield arguments
        mark = part[1]


def serve(arguments, running):
    command = [Path(sys.executable).with_name("monai-conformal"), *arguments]
    with Path("node.log").open("w") as log:
        process = running.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
    running.callback(process.kill)
    eventually(lambda: "Listening" in Path("node.log").read_text() or process.poll() is not None, seconds=180)
    assert process.poll() is None, Path("node.log").read_text()


def test_eight_commands_lead_from_a_script_a_pacs_and_reports_to_an_audit_and_a_node(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("a password of some length\n"))
    monkeypatch.setenv("TCP_NODELAY", "1")  # else Orthanc waits for an acknowledgement in every study
    pacs_port, node_port = free_port(), free_port()
    steps = list(commands(PAGE.replace("4242", str(pacs_port))))
    assert [step[0] for step in steps].index("serve") < 8

    with ExitStack() as running:
        pacs = running.enter_context(orthanc(tmp_path / "orthanc", pacs_port, free_port(), node_port))
        for n in range(PATIENTS):
            store(pacs, n, density(n))
        write_table(Path("reports.csv"), ["id", "report"], ((f"{n:05}", report_text(n)) for n in range(PATIENTS)))
        train()
        for arguments in steps:
            if arguments[0] == "serve":
                serve(arguments, running)
                continue
            with pytest.raises(SystemExit, match=r"^0$"):  # in this process, which has imported MONAI already
                main(arguments)
            if arguments[0] == "init":  # the one edit, since tests run side by side
                node = Path("node.yaml")
                node.write_text(node.read_text().replace("11112", str(node_port)))
        studies = [store(pacs, 500, 0), store(pacs, 501, 1000)]
        eventually(lambda: all(reports_in(pacs, study) for study in studies))
        [clear], [shadowed] = (reports_in(pacs, study) for study in studies)

    assert (clear["findings"], shadowed["findings"]) == ({"abnormal": "ruled_out"}, {"abnormal": "ruled_in"})
    kept = [json.loads(file.read_text()) for file in Path("node-data/reports").rglob("*.json")]
    assert [report["calibration"] for report in kept] == [Calibration.load("calibration.json").id] * 2
    scores = read_table("scores.csv")
    assert len(scores) == PATIENTS
    assert scores.column("label_abnormal").count("") == PATIENTS // 50
    assert all(cell.startswith("program") for cell in scores.column("labelled_by"))
    assert Path("audit/index.html").is_file()
    assert json.loads(Path("audit/metrics.json").read_text())["policy"]["findings"].keys() == {"abnormal"}
