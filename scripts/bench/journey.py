"""Each command that a site runs, from `wrap` to `recover`, as a process of its own, for a small and a large archive.

The network is the tutorial's, and so small that nearly all the time is ours.
"""

import os
import resource
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from monai_conformal.tables.table import read_table, write_table
from scripts.bench.harness import Row, duration
from scripts.node_rig import Serve
from tests.node import peers
from tests.node.orthanc import orthanc
from tests.test_tutorial import density, report_text, store, train

SIZES = (80, 800)
BEFORE_SERVING = (
    "fetch --config node.yaml --from ORTHANC --out archive",
    "labels from-reports reports.csv --column report --policy policy.yaml --out labels.csv",
    "infer archive --bundle bundle --policy policy.yaml --labels labels.csv --out scores.csv",
    "calibrate scores.csv --policy policy.yaml --out calibration.json",
    "evaluate scores.csv --policy policy.yaml --out audit",
    "report archive --bundle bundle --calibration calibration.json --out reports",
    "check --config node.yaml",
)
AFTER_SERVING = (
    "status --config node.yaml",
    "labels export --config node.yaml --out wanted.csv",
    "labels import answers.csv --config node.yaml",
    "recalibrate --config node.yaml",
    "calibration list --config node.yaml",
)


def cpu_seconds(line):
    """The command's name and its time."""
    words, before = shlex.split(line), resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, "-m", "monai_conformal", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    name = " ".join(words[: 2 if words[0] in ("labels", "calibration") else 1])
    return name, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def journey(patients):
    pacs_port, port = peers.free_port(), peers.free_port()
    train()
    yield cpu_seconds("wrap train.py --weights model.pt --classes normal,abnormal --out bundle")
    yield cpu_seconds(f"init bundle --pacs ORTHANC@127.0.0.1:{pacs_port}")
    node_file = Path("node.yaml").resolve()
    settings = yaml.safe_load(node_file.read_text().replace("11112", str(port)))
    node_file.write_text(yaml.safe_dump(settings | {"quiet_seconds": 0.2, "monitoring": {"label_share": 1}}))
    write_table(Path("reports.csv"), ["id", "report"], ((f"{n:05}", report_text(n)) for n in range(patients)))
    write_table(Path("answers.csv"), ["id", "label_abnormal"], ((f"{n:05}", int(n % 3 == 0)) for n in range(patients)))
    with orthanc(Path("orthanc").resolve(), pacs_port, peers.free_port(), port) as pacs:
        for n in range(patients):
            store(pacs, n, density(n))
        yield from map(cpu_seconds, BEFORE_SERVING)
        with Serve(node_file, "node") as node:
            node.wait_until_ready()
            peers.store(port, *Path("archive").rglob("*.dcm"))
            peers.eventually(lambda: node.log.read_text().count(" reported, in ") == patients, seconds=600)
    yield from map(cpu_seconds, AFTER_SERVING)
    assert len(read_table("wanted.csv")) == len(read_table("scores.csv")) == patients
    shutil.rmtree("node-data/ledger")
    yield cpu_seconds("recover --config node.yaml")


def run():
    os.environ["TCP_NODELAY"] = "1"  # for Orthanc and DCMTK
    seconds = []
    for patients in SIZES:
        with TemporaryDirectory() as folder, chdir(folder):
            seconds.append(dict(journey(patients)))
    for name, large in seconds[1].items():
        small = seconds[0][name]
        each = f"{max(large - small, 0) / (SIZES[1] - SIZES[0]) * 1000:.1f} ms for each further study"
        yield Row(f"`{name}`, {SIZES[1]} studies", duration(large), f"{SIZES[0]} studies: {duration(small)}", each)
