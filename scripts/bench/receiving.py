"""DCMTK's storescu sends to our listener and to Orthanc. Both sync each object and its index before they answer.

It needs DCMTK and Orthanc. Small objects are slow because their messages, header and ledger entry are handled in
Python. The syncs are a small part.
"""

import json
import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
from pydicom import dcmread, uid

from scripts.bench.films import film_pixels
from scripts.bench.harness import interleaved, speedup, timed
from scripts.node_rig import HOST, Serve, write_node_file
from tests.images import radiograph, save
from tests.needs import program
from tests.node.peers import eventually, free_port, store
from tests.tiny_bundle import make_bundle

ROUNDS = 5
# The side of an image, how many go over one association, and how many times as fast we should be.
OBJECTS = {"130 KB": (256, 100, 0.7), "512 KB": (512, 50, 1), "25 MB": (3536, 4, 2)}


@contextmanager
def orthanc(folder, port):
    """With no plugin and no script. It can't bind one address, so it is told to serve loopback callers only."""
    http_port = free_port()
    config = {
        "DicomPort": port,
        "HttpPort": http_port,
        "SyncStorageArea": True,
        "RemoteAccessAllowed": False,
        "DicomAlwaysAllowEcho": False,
        "DicomAlwaysAllowStore": False,
        "DicomCheckModalityHost": True,
        "DicomModalities": {"sender": ["STORESCU", HOST, 104]},
    }
    (folder / "orthanc.json").write_text(json.dumps(config))

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex((HOST, http_port)) == 0

    with (
        subprocess.Popen([program("Orthanc"), folder / "orthanc.json"], stderr=subprocess.DEVNULL) as process,
        httpx2.Client(base_url=f"http://{HOST}:{http_port}", trust_env=False) as client,
    ):
        try:
            eventually(is_up)
            yield client
        finally:
            process.kill()


def sender(port, folders):
    rest = iter(folders)
    return timed(lambda: store(port, "--max-send-pdu", 131072, "--scan-directories", next(rest)))


def write_series(folder, pixels, count):
    series = {"StudyInstanceUID": uid.generate_uid(), "SeriesInstanceUID": uid.generate_uid()}
    for number in range(count):
        save(radiograph(pixels, **series), folder / f"{number}.dcm")
    return folder


def run():
    os.environ["TCP_NODELAY"] = "1"  # DCMTK reads it, in storescu and in Orthanc
    with TemporaryDirectory() as name:
        folder, ports, sent = Path(name), {"ours": free_port(), "Orthanc": free_port()}, 0
        node_file = write_node_file(
            folder, make_bundle(folder / "bundle"), ports["ours"], 104, quiet_seconds=3600, destinations=[]
        )
        with Serve(node_file, "node") as node, orthanc(folder, ports["Orthanc"]) as client:
            node.wait_until_ready()
            for size, (side, count, target) in OBJECTS.items():
                pixels = film_pixels(side)
                series = [write_series(folder / f"{side}-{n}", pixels, count) for n in range(ROUNDS + 1)]
                os.sync()
                seconds, _ = interleaved({who: sender(port, series) for who, port in ports.items()}, ROUNDS)
                sent += count * len(series)
                kept = sorted(folder.glob("node-data/images/*/*"), key=lambda file: file.stat().st_mtime_ns)
                assert len(kept) == client.get("/statistics").json()["CountInstances"] == sent
                assert dcmread(kept[-1]).PixelData == pixels.tobytes()
                work = f"receiving a {size} object from storescu, synced"
                yield speedup(work, seconds["ours"] / count, "Orthanc", seconds["Orthanc"] / count, target)
