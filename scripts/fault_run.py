"""Send studies through kills and a PACS outage, and judge by what the PACS holds.

    python -m scripts.fault_run --database sqlite
    python -m scripts.fault_run --database postgresql

The seed fixes the studies, the late images, and the victim and place in the stream of each kill. Timing is the
machine's. Each kill also falls between two slices of a CT series. It exits with 1 if a study is lost or has two current
reports, if an object changed under its UID, or if a series was ruled out before it was whole, or not once it was.

The model has one layer, and the images have 64×64 pixels. Four senders send the studies, 150 of them with a late image.
The CT headers state no count of slices. With PostgreSQL there are a listener and two workers, and the last worker
killed stays dead. A study is lost unless a current report covers every acknowledged image. In docs/results.md:

    database    series cut by a kill  reports replaced  objects sent again, with the same bytes
    SQLite      25                    115               7
    PostgreSQL  10                    101               3

When kills come in quick succession, one study can be in progress during three of them, and is then set aside. That has
been seen on PostgreSQL.
"""

import argparse
import json
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from pydicom import uid

from monai_conformal.node.config import read_config
from monai_conformal.node.send.outbox import pending_deliveries
from monai_conformal.node.service import Node
from monai_conformal.node.store.database import open_ledger
from scripts.node_rig import Pacs, Serve, associate, send, store, write_node_file
from tests.images import radiograph
from tests.node.peers import eventually, free_port
from tests.postgresql import running_postgresql
from tests.tiny_bundle import make_bundle
from tests.volumes import ct_series, make_volume_bundle, phantom

SENDERS = 4
LATE_SHARE = 0.15
BACKLOG = 5
SLICES = 12
FAULTS = ("lost", "two_current_reports", "changed_bytes", "ruled_out_in_part", "whole_but_undecided")


class Stream:
    """The senders. Each offers an image until it is acknowledged, as a modality does."""

    def __init__(self, port, studies, draws):
        self.acknowledged, self.taken, self.stopped = {}, 0, False
        self.allowed = 0  # holds the senders back, so that the faults are spread over the stream
        self._port, self._lock = port, threading.Lock()
        places = [(number, number) for number in range(studies)]
        late = draws.sample(range(studies), round(LATE_SHARE * studies))
        places += [(number + draws.uniform(1, 60), number) for number in late]
        self.images = [number for _, number in sorted(places)]

    def run(self, caller):
        while not self.stopped and self.taken < len(self.images):
            with self._lock:
                place = self.taken
                self.taken += (may_send := place < min(self.allowed, len(self.images)))
            if may_send:
                self._offer(place, caller)
            else:
                time.sleep(0.02)

    def _offer(self, place, caller):
        number = self.images[place]
        study, name = (uid.generate_uid(entropy_srcs=[text]) for text in (f"study {number}", f"image {place}"))
        image = radiograph(seed=place, PatientID=f"P{number}", StudyInstanceUID=study, SOPInstanceUID=name)
        while send(self._port, image, caller) != 0:
            if self.stopped:
                return
            time.sleep(0.5)
        self.acknowledged.setdefault(study, set()).add(name)


class Series:
    """A CT whose headers state no count. Any three slices in a row make a volume that the model would rule out."""

    def __init__(self, number, port):
        self.study, self._port, self._sent = f"1.2.9.{number}", port, 0
        shape = (SLICES, 24, 32)
        self.slices = ct_series(phantom(shape), f"{self.study}.1", StudyInstanceUID=self.study, PatientID=f"CT{number}")

    def send(self, until):
        """Over one association, which stays open. After a failure it goes on from the slice that failed."""
        while self._sent < until:
            if not (self._sent and self.association.is_established):
                self.association = associate(self._port, self.slices[0], "CT")
            if store(self.association, self.slices[self._sent]) == 0:
                self._sent += 1
            else:
                self.association.abort()
                time.sleep(0.5)

    def finish(self):
        self.send(SLICES)
        self.association.release()


def verdict(acknowledged, pacs):
    """A study is lost unless a current SR covers all its acknowledged images, and each SR has its picture."""

    def is_served(study):
        return acknowledged[study] in pacs.current(study) and len(pacs.pictures.get(study, ())) >= len(pacs.srs[study])

    return {
        "studies": len(acknowledged),
        "images": sum(map(len, acknowledged.values())),
        "lost": sum(not is_served(study) for study in acknowledged),
        "two_current_reports": sum(len(pacs.current(study)) > 1 for study in acknowledged),
        "changed_bytes": sum(len(set(copies)) > 1 for copies in pacs.checksums.values()),
        "replaced_reports": sum(len(srs) - 1 for srs in pacs.srs.values()),
        "objects_sent_again": sum(len(copies) > 1 for copies in pacs.checksums.values()),
    }


def series_verdict(series, pacs):
    sizes = [[len(images) for images in pacs.ruled_out(one.study)] for one in series]
    return {
        "series": len(series),
        "series_reported_in_part": sum(len(pacs.srs.get(one.study, ())) > 1 for one in series),
        "ruled_out_in_part": sum(any(size < SLICES for size in own) for own in sizes),
        "whole_but_undecided": sum(SLICES not in own for own in sizes),
    }


def fault_run(folder, bundle, database, studies, kills, seed):
    """With a `database` (a PostgreSQL URL): a listener and two workers, of which the last one killed stays dead."""
    draws, port, started = random.Random(seed), free_port(), time.monotonic()
    stream = Stream(port, studies, draws)
    with ExitStack() as parts:
        pacs = parts.enter_context(Pacs())
        models = [{"bundle": str(one)} for one in (bundle, make_volume_bundle(folder / "volumes"))]
        keys = {"models": models, "quiet_seconds": 0.3, "takeover_seconds": 6}
        keys["monitoring"] = {"suspend": False}  # made-up images raise a drift alarm, which would hide a wrong rule-out
        node_file = write_node_file(folder, bundle, port, pacs.port, database, **keys)
        roles = {"listener": "listener", "worker1": "worker", "worker2": "worker"} if database else {"node": "both"}
        processes = [parts.enter_context(Serve(node_file, name, role)) for name, role in roles.items()]
        for process in processes:
            process.wait_until_ready()
        node = Node(port, parts.enter_context(open_ledger(read_config(node_file))))
        pool = parts.enter_context(ThreadPoolExecutor(SENDERS))
        parts.callback(setattr, stream, "stopped", True)
        senders = [pool.submit(stream.run, f"SENDER{number}") for number in range(SENDERS)]
        series = [Series(number, port) for number in range(kills)]
        busy_kills = _inflict(stream, series, processes, pacs, node, kills, draws)
        for sender in senders:
            sender.result()
        eventually(node.is_idle, seconds=120 + 2 * studies)
        counts = {"kills": kills, "kills_with_work_left": busy_kills, "seconds": round(time.monotonic() - started)}
        slices = {one.study: {image.SOPInstanceUID for image in one.slices} for one in series}
        return verdict(stream.acknowledged | slices, pacs) | series_verdict(series, pacs) | counts


def _inflict(stream, series, processes, pacs, node, kills, draws):
    """Each kill falls into a burst of images. The PACS is away for the middle fifth of the bursts, or one at least."""
    outage = range(2 * kills // 5, max(3 * kills // 5, 2 * kills // 5 + 1))
    busy_kills = 0
    for kill in range(kills):
        if kill == outage.start:
            pacs.stop()
        is_last = kill == kills - 1
        victim = processes[-1] if is_last else draws.choice(processes) if kill else processes[0]
        share, delay = draws.uniform(0.3, 1), draws.uniform(0, 2)
        victim.wait_until_ready()
        # Else all kills would fall before most studies are scored, and no late image would find a report to replace.
        eventually(lambda: node.ledger.unfinished_studies() <= BACKLOG, seconds=600)
        first, stream.allowed = stream.allowed, (kill + 1) * len(stream.images) // kills
        place = first + share * (stream.allowed - first)
        eventually(lambda place=place: stream.taken >= place, seconds=600)
        series[kill].send(until=draws.randrange(3, SLICES))
        time.sleep(delay)
        busy_kills += node.ledger.unfinished_studies() > 1 or bool(pending_deliveries(node.ledger.engine))
        victim.kill()
        if not is_last or len(processes) == 1:
            victim.start()
        if victim is processes[0]:  # the rest comes only when the node has made what it can of the part
            eventually(partial(_has_run, node, series[kill].study), seconds=600)
        series[kill].finish()
        if kill + 1 == outage.stop:
            pacs.start()
        print(f"Kill {kill + 1} of {kills}: {victim.name}, at image {stream.taken}", file=sys.stderr)
    return busy_kills


def _has_run(node, study):
    return any(run.model == "volume" and run.state != "running" for run in node.ledger.latest_runs(study))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    parser.add_argument("--studies", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.studies, options.kills) < 1:
        parser.error("give at least one study and one kill")
    folder = Path(tempfile.mkdtemp(prefix="fault-run-"))
    print(f"Logs and storage are in {folder}", file=sys.stderr)
    with ExitStack() as parts:
        shared = options.database == "postgresql"
        database = parts.enter_context(running_postgresql()).new_database() if shared else None
        bundle = make_bundle(folder / "bundle")
        result = fault_run(folder, bundle, database, options.studies, options.kills, options.seed)
    print(json.dumps(result, indent=2))
    sys.exit(any(result[fault] for fault in FAULTS))


if __name__ == "__main__":
    main()
