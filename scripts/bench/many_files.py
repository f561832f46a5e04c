"""Whether `infer` grows with a folder, and no faster. The network is tiny, so that our own share shows."""

from pathlib import Path
from tempfile import TemporaryDirectory

from scripts.bench.harness import growth
from scripts.bench.large_tables import cost, in_own_process

COUNTS = (10, 3000, 30_000)  # with fewer, the middle run differs from the first by little more than start-up varies


def prepare(folder):
    from tests.images import radiograph, save
    from tests.tiny_bundle import make_bundle

    make_bundle(folder / "bundle")
    for count in COUNTS:
        for number in range(count):
            save(radiograph(seed=number), folder / f"{count}/{number}.dcm")


def run():
    with TemporaryDirectory() as folder:
        in_own_process(lambda: prepare(Path(folder)))
        tiny, small, large = (cost(folder, f"infer {count} --bundle bundle --out out.csv") for count in COUNTS)
        assert len(Path(folder, "out.csv").read_bytes().splitlines()) == COUNTS[-1] + 1
    yield growth(f"`infer`, {COUNTS[-1]:,} files", small - tiny, large - tiny)
