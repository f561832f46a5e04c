"""What every benchmark shares: interleaved timing, and a row of the result."""

import logging
import time
import warnings
from dataclasses import dataclass
from importlib import import_module
from statistics import median


@dataclass(frozen=True)
class Row:
    """`met` is None for a figure without a target, or one that could not be measured."""

    work: str
    ours: str
    peer: str
    ratio: str
    target: str = ""
    met: bool | None = None


def show(benchmark):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    for row in import_module(f"scripts.bench.{benchmark}").run():
        verdict = {True: ": met", False: ": **missed**", None: ""}[row.met]
        print(f"| {row.work} | {row.ours} | {row.peer} | {row.ratio} | {row.target}{verdict} |", flush=True)


def timed(work):
    """Turn `work` into a contender: it returns its seconds and its answer."""

    def contender():
        start = time.perf_counter()
        answer = work()
        return time.perf_counter() - start, answer

    return contender


def interleaved(contenders, rounds=5):
    """Per name, the median seconds and the last answer. They take turns, after one round to warm up."""
    times, answers = {name: [] for name in contenders}, {}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            answers[name] = None  # or each round would pay for new memory
            seconds, answers[name] = contender()
            times[name].append(seconds)
    return {name: median(own[1:]) for name, own in times.items()}, answers


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def speedup(work, ours, peer_name, peer, at_least):
    """A row for two times in seconds."""
    ratio = peer / ours
    return Row(
        work,
        duration(ours),
        f"{peer_name}: {duration(peer)}",
        f"{ratio:.2f}× as fast",
        f"{at_least:g}×",
        ratio >= at_least,
    )


def growth(work, small, large):
    """A row for (seconds, megabytes added) at the usual size and at ten times that. Sorting may cost a bit more."""
    times, memory = large[0] / small[0], large[1] / max(small[1], 10)
    ours, usual = (f"{duration(seconds)}, {megabytes:.0f} MB" for seconds, megabytes in (large, small))
    ratio = f"{times:.1f}× the time, {memory:.1f}× the memory"
    return Row(work, ours, f"a tenth: {usual}", ratio, "13× at most", max(times, memory) <= 13)
