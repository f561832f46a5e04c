"""Measure us and our peers side by side, and print a table. Run it on a quiet machine."""

import argparse
import os
import platform
import subprocess
import sys

BENCHMARKS = [
    "sets",
    "intervals",
    "masks",
    "radiograph",
    "series",
    "reports",
    "workflow",
    "runtime",
    "accelerator",
    "volumes",
    "receiving",
    "node",
    "startup",
    "journey",
    "tables",
    "commands",
    "large_tables",
    "many_files",
]


def main():
    parser = argparse.ArgumentParser(prog="python -m scripts.bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    names = parser.parse_args().names or BENCHMARKS
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print("| work | ours | beside | ratio | target |\n|---|---|---|---|---|", flush=True)
    os.environ["MONAI_CONFORMAL_RUNTIME"] = "torch"  # a change in mid-run would blur all rows but those of `runtime`
    for name in names:  # each in a process of its own, so that none inherits another's memory or threads
        subprocess.run([sys.executable, "-c", f"from scripts.bench.harness import show; show({name!r})"], check=True)


main()
