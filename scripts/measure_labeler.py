"""Compares the rule labeler with CheXbert's labels of the Indiana reports.

python scripts/measure_labeler.py ../shared/data/iu_reports/chexbert_labels.csv [--part held-out]
"""

import argparse
import csv
import hashlib
from pathlib import Path

import numpy as np

from monai_conformal.alignment.labelers.labels import LABELS
from monai_conformal.alignment.labelers.rules import RuleLabeler


def read_part(table: Path, part: str) -> list[dict[str, str]]:
    """Half of the table, by a hash of the id. Reports with the same words follow the first of them."""
    with table.open(encoding="utf-8", newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["id"])
    first_ids: dict[str, str] = {}
    chosen = []
    for row in rows:
        first_id = first_ids.setdefault("".join(filter(str.isalnum, row["report"].lower())), row["id"])
        if hashlib.sha256(first_id.encode()).digest()[0] % 2 == (part == "held-out"):
            chosen.append(row)
    return chosen


def positives(rows: list[dict[str, str]]) -> tuple[np.ndarray, np.ndarray]:
    """Which labels are positive by the rules, and by CheXbert: reports × 14 each."""
    labelled = RuleLabeler()([row["report"] for row in rows])
    ours = [[name in labels.positive for name in LABELS] for labels in labelled]
    return np.array(ours), np.array([[float(row[name] or 0) == 1 for name in LABELS] for row in rows])


def f1(ours: np.ndarray, theirs: np.ndarray) -> float:
    total = ours.sum() + theirs.sum()
    return float(2 * (ours & theirs).sum() / total) if total else float("nan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--part", choices=["development", "held-out"], default="development")
    arguments = parser.parse_args()
    ours, theirs = positives(read_part(arguments.table, arguments.part))
    print("| Label | CheXbert | Rules | Both | F1 |\n|---|---|---|---|---|")
    for name, columns in [*zip(LABELS, range(14), strict=True), ("All but No Finding", slice(13))]:
        a, b = ours[:, columns], theirs[:, columns]
        print(f"| {name} | {b.sum()} | {a.sum()} | {(a & b).sum()} | {f1(a, b):.3f} |")
    resamples = np.random.default_rng(0).integers(len(ours), size=(2000, len(ours)))
    low, high = np.quantile([f1(ours[rows, :13], theirs[rows, :13]) for rows in resamples], [0.025, 0.975])
    print(f"\n95% bootstrap interval of the micro-F1: {low:.3f} to {high:.3f}")
    print(f"All 14 equal in {(ours == theirs).all(axis=1).mean():.1%} of {len(ours)} reports")


if __name__ == "__main__":
    main()
