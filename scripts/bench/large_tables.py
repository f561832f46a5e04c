"""Whether time and memory grow with a table, and no faster. Both are counted beyond those of a tiny one."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from scripts.bench.harness import growth
from scripts.bench.startup import COMMAND
from tests.scores import save_rows, score_rows

SENTENCES = [
    "The lungs are clear.",
    "No pneumothorax.",
    "Heart size is normal.",
    "Mild cardiomegaly.",
    "Small left effusion.",
]


def draft_rows(count):
    rng = np.random.default_rng(0)

    def report():
        return " ".join(
            [*(SENTENCES[n] for n in rng.choice(5, 3, p=[0.3, 0.3, 0.3, 0.05, 0.05])), f"Film {rng.integers(10**6)}."]
        )

    return [
        ["id", "draft", "reference", "sample_1", "sample_2"],
        *([n, *(report() for _ in range(4))] for n in range(count)),
    ]


def cost(folder, command):
    """Seconds of processor time, and the most megabytes held. A short run is mostly imports, whose time varies."""
    first = _cost_once(folder, command)
    return first if first[0] > 15 else np.min([first, *(_cost_once(folder, command) for _ in range(2))], axis=0)


def _cost_once(folder, command):
    process = subprocess.Popen(
        [*COMMAND, *command.split()], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return np.array([usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000])


def rows_of(make_rows, size, noun, policy, commands):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "p.yaml").write_text(policy)
        costs = []
        for count in (200, size // 10, size):
            in_own_process(lambda count=count: save_rows(make_rows(count), Path(folder, "t.csv")))
            costs.append([cost(folder, command) for command in commands])
            with Path(folder, "out").open() as lines:
                assert sum(1 for _ in lines) == count
    for command, tiny, small, large in zip(commands, *costs, strict=True):
        yield growth(f"`{command.split(' t.csv')[0]}`, {size:,} {noun}", small - tiny, large - tiny)


def in_own_process(work):
    """A child starts with its parent's peak memory, so the parent must stay small."""
    if not (child := os.fork()):
        work()
        os._exit(0)
    os.waitpid(child, 0)


def run():
    commands = ["calibrate t.csv --policy p.yaml --out c.json", "predict t.csv --calibration c.json --out out"]
    yield from rows_of(score_rows, 10**6, "rows", "alpha: 0.1\ngroups: [sex]", commands)
    commands = ["gate calibrate t.csv --policy p.yaml --out g.json", "gate apply t.csv --gate g.json --out out"]
    yield from rows_of(draft_rows, 10**5, "drafts", "mode: batch\nfdr: 0.3", commands)
