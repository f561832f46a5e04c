"""A node's resident memory, threads and open files after every 500 studies, each reported and delivered.

python -m scripts.measure_node_memory [--studies 5000]

The run in docs/results.md used SQLite, a one-layer model and images of 64×64 pixels. The node had 612 MB after 500
studies and 637 MB after 5,000, with 21 to 23 threads and 40 or 41 open files throughout.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from scripts.node_rig import Pacs, Serve, send, write_node_file
from tests.images import radiograph
from tests.node.peers import eventually, free_port
from tests.tiny_bundle import make_bundle


def measure(folder, studies, step):
    port = free_port()
    with Pacs() as pacs, ThreadPoolExecutor(4) as senders:
        node_file = write_node_file(folder, make_bundle(folder / "bundle"), port, pacs.port, quiet_seconds=0)
        with Serve(node_file, "node") as node:
            node.wait_until_ready()
            process, sizes = psutil.Process(node.process.pid), []
            for done in range(step, studies + 1, step):
                assert set(senders.map(lambda seed: send(port, radiograph(seed=seed)), range(done - step, done))) == {0}
                eventually(lambda done=done: len(pacs.pictures) == done, seconds=3600)
                sizes.append(process.memory_info().rss / 1e6)
                held = f"{process.num_threads()} threads, {process.num_fds()} open files"
                print(f"{done} studies: {sizes[-1]:.1f} MB, {held}", flush=True)
    print(f"Last to first: {sizes[-1] / sizes[0]:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=5000)
    parser.add_argument("--step", type=int, default=500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), options.studies, options.step)
