"""`infer` on an archive: keyed hashes, `--resume` and `torchrun`."""

import hmac
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from monai_conformal.cli import main
from monai_conformal.pipeline.infer.journal import Journal, open_journal
from monai_conformal.pipeline.infer.pseudonyms import KEY_VARIABLE
from monai_conformal.pipeline.infer.scorer import Scorer
from tests.archives import KEY, make_dropout_bundle, rows_of
from tests.images import cut, radiograph, save

COUNT = 22  # after an interruption at 5, an odd count is left, and more than two processes take in one turn
INFER = "infer in --bundle bundle --dropout-passes 3 --labels labels.csv"


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    make_dropout_bundle(folder / "bundle")
    for n in range(COUNT):
        tags = {"PatientID": f"Smith{n // 2}" if n else "", "SOPInstanceUID": f"1.2.777.{n}"}
        save(radiograph(np.zeros((64, 64)) if n == 1 else None, n, **tags), folder / f"in/Smith, J/Smith{n:02}")
    rows = [f"Smith{n:02},other,Mr Smith,east" for n in range(COUNT)]
    (folder / "labels.csv").write_text("\n".join(["id,label,name,site", *rows]))
    (folder / "key").write_text(KEY)
    return folder


@pytest.fixture
def run(archive, tmp_path, monkeypatch, capsys):
    """The exit code and the messages of a command, run in a copy of the archive."""
    monkeypatch.chdir(shutil.copytree(archive, tmp_path / "work"))
    monkeypatch.delenv(KEY_VARIABLE, raising=False)

    def command(text):
        with pytest.raises(SystemExit) as stop:
            main(text.split())
        return stop.value.code, capsys.readouterr().err

    return command


@pytest.fixture
def interrupted(run, monkeypatch):
    add = Journal.add

    def add_five(journal, *scored):
        add(journal, *scored)
        if len(journal.scored) == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", add_five)
        assert run(f"{INFER} --out out.csv")[0] != 0


def test_a_subfolder_that_cannot_be_opened_is_named_by_its_hash(run, monkeypatch):
    scandir = os.scandir

    def as_another_user(path):  # root may open any folder
        if str(path).endswith("Smith, J"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", as_another_user)
    code, messages = run(f"{INFER} --out shared.csv --key-file key --lookup private.csv")
    [row] = rows_of(Path("private.csv"))
    assert (code, row["original"]) == (1, "Smith, J")
    assert f"Error: {row['hash']}: Permission denied" in messages
    assert "Smith" not in messages


def test_a_shared_table_and_its_messages_hold_no_name(run):
    cut(Path("in/Smith, J/Smith04"))
    with Path("labels.csv").open("a") as file:
        file.write("\nSmith's other,other,,")
    run(f"{INFER} --out plain.csv")
    code, messages = run(f"{INFER} --out shared.csv --key-file key --keep-column Site --lookup private.csv")
    assert code == 1
    for text in (messages, Path("shared.csv").read_text()):
        assert not any(secret in text for secret in ("Smith", "1.2.777", "1.2.826", KEY))
    assert "Left out the columns name," in messages

    lookup = {row["hash"]: row["original"] for row in rows_of(Path("private.csv"))}
    assert lookup[messages.split("Error: ")[1].split(":")[0]] == "Smith, J/Smith04"
    shared, plain = rows_of(Path("shared.csv")), {row["id"]: row for row in rows_of(Path("plain.csv"))}
    assert [row["id"] for row in shared] == sorted(row["id"] for row in shared)
    for row in shared:
        restored = {name: lookup.get(cell, cell) for name, cell in row.items()}
        assert restored | {"file": f"in/{restored['file']}", "name": "Mr Smith"} == plain.pop(restored["id"])
    assert not plain
    patients = [row["patient_id"] for row in shared]
    assert patients.count("h" + hmac.digest(KEY.encode(), b"patient_id\0Smith1", "sha256").hex()[:32]) == 2
    assert patients.count("") == 1


def test_an_error_that_ends_the_run_names_hashes_that_can_be_looked_up(run):
    save(radiograph(), "in/Smith03")
    code, messages = run(f"{INFER} --out out.csv --key-file key --lookup private.csv")
    assert (code, "is ambiguous" in messages, "Smith" in messages) == (1, True, False)
    assert "Smith, J/Smith03" in [row["original"] for row in rows_of(Path("private.csv")) if row["hash"] in messages]


def test_the_key_is_the_same_from_any_file_or_the_environment(run, monkeypatch):
    Path("windows").write_text(f"{KEY}\r\n", encoding="utf-16")
    run(f"{INFER} --out file.csv --key-file windows")
    Path("in").rename("moved")
    for name, key in {"same": KEY, "other": KEY[::-1]}.items():
        monkeypatch.setenv(KEY_VARIABLE, key)
        run(f"{INFER.replace(' in ', ' moved ')} --out {name}.csv --hash-ids")
    assert Path("file.csv").read_text() == Path("same.csv").read_text()
    assert not any(row["id"] in Path("other.csv").read_text() for row in rows_of(Path("same.csv")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--hash-ids", f"{KEY_VARIABLE} holds no key"),
        ("--key-file short", "short holds no key of at least 32"),
        ("--key-file key --keep-column sight", "--keep-column names sight"),
        ("--key-file key --lookup out.csv", "--lookup would replace"),
        ("--key-file key --out key", "would replace the input"),
        ("--dropout-rate 10", "dropout rate is 10"),
    ],
)
def test_bad_options_give_one_message_and_write_nothing(run, options, message):
    Path("short").write_text("secret")
    before = set(Path().iterdir())
    code, messages = run(f"{INFER} --out out.csv {options}")
    assert (code, messages.count("\n"), set(Path().iterdir())) == (1, 1, before)
    assert message in messages


def test_a_run_killed_mid_line_is_resumed_to_the_same_table(run, monkeypatch):
    def killed():
        def add_or_die(journal, *scored, add=Journal.add):
            add(journal, *scored)
            if len(journal.scored) == 5:
                os.kill(os.getpid(), signal.SIGKILL)

        Journal.add = add_or_die
        torch.set_num_threads(1)  # a forked process has lost its parent's threads
        main(f"{INFER} --out out.csv".split())

    Path("out.csv").write_text("earlier")
    process = torch.multiprocessing.get_context("fork").Process(target=killed)
    process.start()
    process.join()
    assert (process.exitcode, Path("out.csv").read_text()) == (-signal.SIGKILL, "earlier")
    assert "Smith" not in cut(Path("out.csv.unfinished"), -10).read_text()

    run(f"{INFER} --out whole.csv")
    calls, score = [], Scorer.__call__
    monkeypatch.setattr(
        Scorer, "__call__", lambda scorer, cases, masks: calls.extend(cases) or score(scorer, cases, masks)
    )
    code, messages = run(f"{INFER} --out out.csv --resume")
    assert (code, len(calls)) == (0, COUNT - 4)
    assert "Kept the scores of 4 images" in messages
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert [file.name for file in Path().glob("*out.csv*")] == ["out.csv"]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda: make_dropout_bundle(Path("other"), seed=1), "--bundle other", "another model"),
        (None, "--dropout-passes 4", "another dropout setting"),
        (None, "--key-file key", "another key"),
        (lambda: Path("p.yaml").write_text("alpha: 0.1"), "--policy p.yaml", "another policy"),
        (lambda: Path("labels.csv").write_text("id\nSmith00"), "", "another table of labels"),
        (lambda: Path("in/Smith, J/Smith02").unlink(), "", "1 of the cases scored earlier"),
        (
            lambda: save(radiograph(), "in/Smith, J/Smith02"),
            "",
            "have changed since they were scored: in/Smith, J/Smith02",
        ),
    ],
)
def test_resume_refuses_what_has_changed(run, interrupted, change, options, message):
    journal = Path("out.csv.unfinished").read_text()
    if change:
        change()
    code, messages = run(f"{INFER} --out out.csv --resume {options}")
    assert (code, Path("out.csv").exists(), Path("out.csv.unfinished").read_text()) == (1, False, journal)
    assert message in messages


def test_only_resume_continues_a_run(run, interrupted):
    assert "Starting over" in run(f"{INFER} --out out.csv")[1]
    assert "so everything is scored" in run(f"{INFER} --out out.csv --resume")[1]
    assert len(rows_of(Path("out.csv"))) == COUNT


def test_two_runs_do_not_share_an_out(run):
    with open_journal(Path("out.csv"), {}, resume=False):
        assert "Error: Another run is writing out.csv" in run(f"{INFER} --out out.csv")[1]


def test_two_processes_under_torchrun_finish_a_run_to_the_same_table(run, interrupted):
    save(radiograph(Rows=99), "in/Smith, J/Smith06")  # it fails on the second process
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    result = subprocess.run(
        [sys.executable, *f"{launch} -m monai_conformal {INFER} --out out.csv --resume".split()],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
    )
    assert result.returncode == run(f"{INFER} --out alone.csv")[0] == 1
    assert Path("out.csv").read_bytes() == Path("alone.csv").read_bytes()
    assert result.stderr.count("Error: in/Smith, J/Smith06") == result.stderr.count(f"Scored {COUNT - 1} images") == 1
