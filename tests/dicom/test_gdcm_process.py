"""The decoder's processes: kept between files, replaced when they fail, and never left behind."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep

import numpy as np
import psutil
import pytest

from monai_conformal.dicom import gdcm_process
from monai_conformal.dicom.header import UnreadableError
from monai_conformal.dicom.volumes import read_volume
from tests.dicom.test_codecs import PICTURES, encoded, stored_values, with_frame
from tests.needs import program
from tests.volumes import ct_series, phantom, saved

PICTURE = PICTURES["12-bit"][0]
# The real child, but that a JPEG with this word in it makes it spin in C without releasing the GIL, as GDCM would.
HANGING = f"""
import itertools, pathlib, sys
sys.path.insert(0, {str(Path(gdcm_process.__file__).parent)!r})
import gdcm_child
del sys.path[0]
decode = gdcm_child._decode
def hanging(encoded, *rest):
    if encoded.startswith(b"hang"):
        pathlib.Path(sys.argv[2]).touch()
        sum(itertools.repeat(0))
    return decode(encoded, *rest)
gdcm_child._decode = hanging
gdcm_child.serve(int(sys.argv[3]))
"""


@pytest.fixture
def files(tmp_path):
    changes = {
        "sound": lambda frame: frame,
        "aborts": lambda frame: frame[:2] + b"junk" + frame[2:],
        "warns": lambda frame: frame[:500] + frame[900:],
        "hangs": lambda frame: b"hang" + frame,
    }
    for name in changes:
        (tmp_path / name).mkdir()
    gdcm_process.stop_idle()
    yield {name: with_frame(encoded(tmp_path / name, "12-bit", "dcmcjpeg")[1], one) for name, one in changes.items()}
    gdcm_process.stop_idle()


def decoders(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            found += [child] * ("gdcm_child" in "".join(child.cmdline()))
    return found


def is_decoded(file):
    try:
        values = stored_values(file)
    except RuntimeError:
        return False
    np.testing.assert_array_equal(values, PICTURE)
    return True


def soon(condition):
    end = monotonic() + 30
    while not condition() and monotonic() < end:
        sleep(0.01)
    return condition()


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_one_child_serves_many_files_and_is_replaced_if_it_was_killed(files):
    assert is_decoded(files["sound"])
    [child] = decoders()
    assert is_decoded(files["sound"])
    assert decoders() == [child]
    child.kill()
    assert is_decoded(files["sound"])
    assert child not in decoders()
    assert not child.is_running()


def test_among_threads_a_damaged_file_costs_only_itself(files):
    names = ["sound", "aborts", "sound", "warns", *["sound"] * 8] * 2
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(is_decoded, map(files.get, names))) == [name == "sound" for name in names]
    assert len(decoders()) <= gdcm_process.MOST_KEPT


def test_a_hang_costs_only_its_file_and_is_not_tried_again(files, monkeypatch, tmp_path):
    monkeypatch.setattr(gdcm_process, "_COMMAND", [sys.executable, "-c", HANGING, "", tmp_path / "hung"])
    assert is_decoded(files["sound"])
    with monkeypatch.context() as patch:
        patch.setattr(gdcm_process, "_TIMEOUT_SECONDS", 0.3)
        patch.setattr(gdcm_process, "_COMMAND", [sys.executable, "-c", f"open({str(tmp_path / 'again')!r}, 'w')"])
        assert not is_decoded(files["hangs"])
    assert ((tmp_path / "hung").exists(), (tmp_path / "again").exists(), decoders()) == (True, False, [])
    assert is_decoded(files["sound"])


def test_a_forked_worker_has_its_own_child_and_leaves_its_parents_alone(files):
    assert is_decoded(files["sound"])
    ours = decoders()
    if not (worker := os.fork()):
        status = 1
        try:
            own = is_decoded(files["sound"]) and decoders()
            status = int(not own or is_decoded(files["aborts"]))
        finally:
            os._exit(status)
    assert os.waitpid(worker, 0)[1] == 0
    assert is_decoded(files["sound"])
    assert decoders() == ours


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a hung child lasts until its time limit")
def test_a_hung_child_ends_with_its_killed_parent_though_a_forked_worker_lives_on(files, tmp_path):
    script = f"""
import os, sys
from monai_conformal.dicom import gdcm_process
from monai_conformal.dicom.pixels import load_pixels
gdcm_process._COMMAND = [sys.executable, "-c", {HANGING!r}, "", {str(tmp_path / "hung")!r}]
load_pixels({str(files["sound"])!r})
load_pixels({str(files["hangs"])!r}) if os.fork() else sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as parent:
        try:
            assert soon((tmp_path / "hung").exists)
            [child] = [one for one in decoders(parent.pid) if "import os, sys" not in "".join(one.cmdline())]
        finally:
            parent.send_signal(signal.SIGKILL)
        assert soon(lambda: has_ended(child))


def test_a_series_equals_its_uncompressed_form_and_its_first_damaged_file_is_named(tmp_path):
    series = saved(ct_series(phantom((9, 24, 32))), tmp_path)
    plain = read_volume(series)
    for file in series:
        subprocess.run([program("dcmcjpeg"), file, file], check=True)
    np.testing.assert_array_equal(read_volume(series).voxels, plain.voxels)
    for file in (series[3], series[4]):
        with_frame(file, lambda frame: frame[: len(frame) // 2])
    with pytest.raises(UnreadableError, match=series[3].name):
        read_volume(series)
