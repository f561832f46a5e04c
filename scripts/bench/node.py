"""The node beside `report` with DenseNet121, the time from the last image to the SR, and scoring during a flood."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from pydicom import dcmread

from monai_conformal.pipeline.folder import report_folder
from monai_conformal.pipeline.study import open_model
from monai_conformal.reports.formats.sr_reader import read_sr
from scripts.bench.films import make_densenet_bundle, write_films
from scripts.bench.harness import Row, duration, interleaved, timed
from scripts.node_rig import Serve, write_node_file
from tests.node.peers import eventually, free_port, received, store, storescp

COUNT, ROUNDS, QUIET_SECONDS = 50, 3, 0.2
SENDERS, STUDIES_A_SENDER, SECONDS_AFTER_FLOOD = 12, 80, 5


def arrival(pacs, pattern, count):
    """When the last of so many files reached the PACS."""
    deadline = time.monotonic() + 300
    while len(files := list(pacs.glob(pattern))) < count:
        assert time.monotonic() < deadline, "the node did not deliver"
        time.sleep(0.1)
    return max(file.stat().st_mtime for file in files)


def through_node(port, pacs, folders):
    rest = iter(folders)

    def contender():
        expected, start = len(list(pacs.iterdir())) + 2 * COUNT, time.time()
        store(port, "--scan-directories", next(rest))
        return arrival(pacs, "*", expected) - start - QUIET_SECONDS, None

    return contender


def through_report(bundle, out, folders):
    """From when its model is loaded, since the node's is."""
    rest = iter(folders)

    def contender():
        starts = []
        report_folder(next(rest), bundle, out, progress=lambda items, *_: starts.append(time.time()) or items)
        return time.time() - starts[0], None

    return contender


def latency(port, pacs, file):
    expected, start = len(list(pacs.glob("SR*"))) + 1, time.time()
    store(port, file)
    return arrival(pacs, "SR*", expected) - start


def said(srs):
    return {sr.StudyInstanceUID: {key: read_sr(sr)[key] for key in ("set", "findings", "images")} for sr in srs}


def flood(folder, bundle):
    """Studies reported a second while twelve senders send, beside the same once they have finished."""
    port, pacs_port, count = free_port(), free_port(), SENDERS * STUDIES_A_SENDER
    films = write_films(folder / "films", count, 256)
    node_file = write_node_file(folder, bundle, port, pacs_port, quiet_seconds=2, monitoring={"suspend": False})
    with storescp(folder / "pacs", pacs_port), Serve(node_file, "node") as node:

        def progress():
            return time.monotonic(), node.log.read_text().count(" reported, in ")

        node.wait_until_ready()
        with ThreadPoolExecutor(SENDERS) as senders:
            sending = [senders.submit(store, port, *films[n::SENDERS]) for n in range(SENDERS)]
            eventually(lambda: progress()[1])
            first = progress()
            for sender in sending:
                sender.result()
        last = progress()
        time.sleep(SECONDS_AFTER_FLOOD)
        end = progress()
    assert len(list(folder.glob("node-data/images/*/*"))) == count
    during, after = ((to[1] - since[1]) / (to[0] - since[0]) for since, to in ((first, last), (last, end)))
    return Row(
        f"the same during a flood: {SENDERS} senders, {count} studies of 256×256",
        f"{during:.1f} studies/s; {last[1]} reported when the last had come",
        f"after it: {after:.1f} studies/s",
        f"{during / after:.0%} of it",
        "50%",
        during >= after / 2,
    )


def run():
    os.environ["TCP_NODELAY"] = "1"  # for DCMTK
    with TemporaryDirectory() as name:
        folder, port, pacs_port = Path(name), free_port(), free_port()
        bundle, pacs, out = make_densenet_bundle(folder / "bundle"), folder / "pacs", folder / "out"
        folders = [write_films(folder / str(n), COUNT, 1024)[0].parent for n in range(ROUNDS + 1)]
        singles = write_films(folder / "single", 9, 1024)
        keys = {"quiet_seconds": QUIET_SECONDS, "monitoring": {"suspend": False}}  # borrowed thresholds raise an alarm
        node_file = write_node_file(folder, bundle, port, pacs_port, **keys)
        with storescp(pacs, pacs_port), Serve(node_file, "node") as node:
            node.wait_until_ready()
            contenders = {"node": through_node(port, pacs, folders), "report": through_report(bundle, out, folders)}
            seconds, _ = interleaved(contenders, ROUNDS)
            reported = said(map(dcmread, out.glob("*.sr.dcm")))
            assert len(reported) == COUNT * len(folders)
            assert reported.items() <= said(received(pacs)).items()
            wait = median(latency(port, pacs, file) for file in singles)
        flooded = flood(folder / "flood", bundle)
        model, _ = open_model(bundle)
        prepared = model.prepare(singles[:1])
        network, _ = interleaved({"": timed(lambda: model.run(prepared[None]))})
    share, least = seconds["report"] / seconds["node"], QUIET_SECONDS + network[""]
    yield Row(
        "the node from storescu to storescp: DenseNet121, a 1024×1024 image a study",
        f"{COUNT / seconds['node']:.1f} studies/s",
        f"`report`: {COUNT / seconds['report']:.1f} studies/s",
        f"{share:.0%} of it",
        "85%",
        share >= 0.85,
    )
    yield Row(
        "the same, from sending the image to receiving the SR",
        duration(wait),
        f"quiet time and network: {duration(least)}",
        f"{duration(wait - least)} more",
        "under 0.5 s more",
        wait - least < 0.5,
    )
    yield flooded
