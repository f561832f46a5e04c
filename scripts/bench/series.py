"""Loading a CT series in each transfer syntax, beside SimpleITK's series reader. It needs DCMTK.

Lossless JPEG is decoded on several cores, so it is given in elapsed time as well as in CPU time.
"""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import SimpleITK
from pydicom import dcmread, uid

from monai_conformal.dicom.volumes import read_volume
from scripts.bench.harness import Row, duration, interleaved, speedup, timed
from tests.needs import program
from tests.volumes import ct_series, phantom, saved

SHAPE = (int(os.environ.get("BENCH_SLICES", 60)), 512, 512)
ENCODERS = {
    "lossless JPEG": "dcmcjpeg",
    "uncompressed": "dcmconv",
    "JPEG-LS": "dcmcjpls",
    "RLE": "dcmcrle",
    "JPEG 2000": None,
}


def processor_timed(work):
    """A contender whose time includes that of our decoder's process, which outlives the work."""

    def spent():
        us = psutil.Process()
        return sum(sum(process.cpu_times()[:4]) for process in (us, *us.children()))

    def contender():
        start = spent()
        answer = work()
        return spent() - start, answer

    return contender


def encoded(files, folder, encoder):
    folder.mkdir()
    for file in files:
        if encoder:
            subprocess.run([program(encoder), file, folder / file.name], check=True)
        else:
            dataset = dcmread(file)
            dataset.compress(uid.JPEG2000Lossless)
            dataset.save_as(folder / file.name)
    return sorted(folder.iterdir())


def by_simpleitk(folder):
    """Like us, it first puts the files in order."""
    return SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)), SimpleITK.sitkFloat32)


def run():
    with tempfile.TemporaryDirectory() as scratch:
        plain = saved(ct_series(phantom(SHAPE)), Path(scratch, "plain"))
        for name, encoder in ENCODERS.items():
            folder = Path(scratch, name)
            files = encoded(plain, folder, encoder)
            works = {"ours": partial(read_volume, files), "peer": partial(by_simpleitk, folder)}
            work = f"loading a CT of 512×512×{SHAPE[0]}, {name}"
            if name == "lossless JPEG":  # the only one that we decode on several cores
                seconds, _ = interleaved({who: timed(one) for who, one in works.items()})
                yield speedup(work, seconds["ours"], "SimpleITK", seconds["peer"], 1)
            seconds, answers = interleaved({who: processor_timed(one) for who, one in works.items()}, 3)
            np.testing.assert_array_equal(answers["ours"].voxels, SimpleITK.GetArrayViewFromImage(answers["peer"]))
            ours, peer = seconds.values()
            yield Row(
                f"{work}: CPU time", duration(ours), f"SimpleITK: {duration(peer)}", f"{peer / ours:.2f}× as fast"
            )
