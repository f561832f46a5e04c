import json
import re
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager

import pytest
from pydicom import uid

from monai_conformal.cli import main
from monai_conformal.pipeline.study import open_model, report_study
from monai_conformal.reports.formats.sr_reader import read_sr
from tests.images import radiograph, save
from tests.node.peers import eventually, free_port, received, store, storescp


@contextmanager
def serving(folder, bundle, quiet_seconds, pacs, **entry):
    model = json.dumps({"bundle": str(bundle)} | entry)
    (folder / "node.yaml").write_text(
        f"listen: {{port: 0}}\nquiet_seconds: {quiet_seconds}\nmodels: [{model}]\n"
        f"destinations:\n  - {{ae_title: PACS, host: 127.0.0.1, port: {pacs}}}\n"
    )
    log = folder / "log"
    command = [sys.executable, "-m", "monai_conformal", "serve", "--config", folder / "node.yaml"]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            eventually(lambda: "Listening" in log.read_text() or process.poll() is not None, seconds=180)
            assert process.poll() is None, log.read_text()
            yield process, int(re.search(r"127.0.0.1:(\d+)", log.read_text().partition("Listening")[2])[1])
        finally:
            process.kill()


def test_what_a_killed_node_acknowledged_is_reported_after_a_restart(tmp_path, bundle):
    images = [radiograph(seed=seed, PatientID=f"ID-{seed}", PatientSex="FM"[seed % 2]) for seed in range(3)]
    files = [save(image, tmp_path / f"{number}.dcm") for number, image in enumerate(images)]
    late = radiograph(seed=0, PatientID="ID-0", StudyInstanceUID=images[0].StudyInstanceUID)
    pacs, archive = free_port(), tmp_path / "pacs"

    def logged(text):
        return (tmp_path / "log").read_text().count(text)

    with serving(tmp_path, bundle, 3600, pacs) as (_, port):
        store(port, *files)
    with storescp(archive, pacs), serving(tmp_path, bundle, 0.2, pacs) as (process, port):
        eventually(lambda: logged("picture sent") == 3)
        store(port, "--required", "--propose-implicit", *archive.iterdir(), files[1])
        eventually(lambda: logged("the last one still holds"))
        store(port, save(late, tmp_path / "late.dcm"))
        eventually(lambda: logged("picture sent") == 4)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0

    *first, replacement = received(archive)
    first.sort(key=lambda sr: sr.PatientID)  # studies are reported side by side, in any order
    model, calibration = open_model(bundle)
    for sr, file in zip(first, files, strict=True):
        expected = report_study(model, calibration, [file]).report.record()
        keys = ("study_uid", "set", "findings", "confidence")
        assert [read_sr(sr)[key] for key in keys] == [expected[key] for key in keys]
    assert read_sr(replacement)["replaces"] == first[0].SOPInstanceUID
    assert set(read_sr(replacement)["images"]) == {images[0].SOPInstanceUID, late.SOPInstanceUID}
    assert len(received(archive, uid.SecondaryCaptureImageStorage)) == 4
    storage = tmp_path / "node-data"
    assert len([json.loads(file.read_text()) for file in storage.rglob("*.json")]) == 4
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [storage, *storage.rglob("*")])
    assert [logged(text) for text in ("Stopped", "Traceback", "ID-", "Case^", "1.2.826")] == [1, 0, 0, 0, 0]


def test_a_bad_node_file_gives_one_line(tmp_path, capsys):
    (tmp_path / "node.yaml").write_text("listen: {prot: 104}")
    with pytest.raises(SystemExit, match="1"):
        main(["serve", "--config", str(tmp_path / "node.yaml")])
    [line] = capsys.readouterr().err.splitlines()
    assert "Did you mean 'port'?" in line


def test_roles_apart_need_postgresql(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["serve", "--role", "Worker"])
    assert "needs PostgreSQL" in capsys.readouterr().err


def test_a_listener_imports_no_torch():
    code = "import sys, monai_conformal.cli, monai_conformal.app.serve; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
