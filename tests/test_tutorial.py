"""docs/tutorial.md works as written, on constructed images and free ports, with a tiny bundle for chest_xray."""

import io
import json
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from openpyxl import Workbook
from pydicom import dcmread

from monai_conformal import Calibration, read_sr
from monai_conformal.cli import main
from tests.images import radiograph, save
from tests.node.peers import eventually, free_port
from tests.test_docs import PART, ROOT
from tests.tiny_bundle import make_bundle

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
NEW_STUDIES = 2


def make_readers_files():
    make_bundle("chest_xray")  # a folder goes before the shipped bundle of its name
    header, *examples = re.findall(r"^\| (id|IM\d+) \| (\w+) \|$", PAGE, re.M)
    workbook = Workbook()
    workbook.active.append(header)
    for n in range(48):
        image = radiograph(seed=n, PatientSex="FM"[n % 2], PatientAge=("040Y", "070Y")[n // 2 % 2])
        save(image, f"archive/{n // 10}/IM{n:04}")
        workbook.active.append([f"IM{n:04}", examples[n % len(examples)][1]])
    workbook.save("labels.xlsx")
    for n in range(NEW_STUDIES):
        save(radiograph(seed=100 + n), f"new/{n}.dcm")


def commands(page):
    """Each line of the shell blocks, split. A block that is marked so is saved when its turn comes."""
    mark = None
    for part in PART.finditer(page):
        if mark and mark[1] == "save":
            Path(mark[2]).write_text(part["code"], encoding="utf-8")
        elif not mark and part["language"] == "sh":
            yield from map(shlex.split, part["code"].splitlines())
        mark = part if part[1] else None


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start(command, port, running):
    process = running.enter_context(subprocess.Popen(command))
    running.callback(process.kill)
    eventually(lambda: listens(port) or process.poll() is not None, seconds=180)
    assert process.poll() is None, command


def test_the_tutorial_ends_with_its_reports_in_the_pacs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("a password of some length\n"))
    make_readers_files()
    ports = {written: free_port() for written in ("11112", "4242", "8080")}
    page = re.sub("|".join(ports), lambda written: str(ports[written[0]]), PAGE)

    with ExitStack() as running:
        for program, *arguments in commands(page):
            command = [Path(sys.executable).with_name(program), *arguments]
            if program == "storescp":
                start(command, ports["4242"], running)
            elif program == "storescu":
                subprocess.run(command, check=True)
                eventually(lambda: len(list(Path("pacs").glob("*"))) == 2 * NEW_STUDIES)
            elif arguments[0] == "serve":
                start(command, ports["8080"], running)
            else:
                assert program == "monai-conformal"
                with pytest.raises(SystemExit, match=r"^0$"):  # in this process, which has imported MONAI already
                    main(arguments)

    printed = capsys.readouterr().out
    assert "NOT promised: needs" in printed
    assert "\nReady." in printed
    assert Path("audit/index.html").is_file()
    reports = [json.loads(file.read_text()) for file in Path("reports").glob("*.json")]
    assert [report["calibration"] for report in reports] == [Calibration.load("calibration.json").id] * NEW_STUDIES
    sent = [read_sr(one) for one in map(dcmread, Path("pacs").iterdir()) if one.Modality == "SR"]
    assert {one["study_uid"]: one["findings"] for one in sent} == {one["study_uid"]: one["findings"] for one in reports}
