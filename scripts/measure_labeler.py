"""Compares the rule labeler with people's coding of the Indiana reports, on the seven findings that both have.

python scripts/measure_labeler.py REPORTS_CSV LABELS_CSV

The rules read the findings and the impression, and can read every one of the reports. The micro-F1 in docs/results.md
has a 95% bootstrap interval of 0.829 to 0.872. The coding has no "uncertain": it mostly counts a possible atelectasis,
and seldom a suspected pneumonia or congestion. Intensive-care phrasing is tested on constructed sentences only.
The tests hold 450 constructed, model-labelled texts; the rules were written to read them, and get 449 right.

    label             people  positive  positive or uncertain  F1 with uncertain
    Atelectasis       220     154       270                    0.898
    Cardiomegaly      250     244       260                    0.961
    Consolidation     21      24        29                     0.840
    Edema             31      34        79                     0.564
    Pleural Effusion  112     102       140                    0.865
    Pneumonia         28      49        96                     0.419
    Pneumothorax      15      22        24                     0.769
    all seven         677     629       898                    0.847
"""

import argparse
import csv
from pathlib import Path

import numpy as np

from monai_conformal.gate.labelers.rules import RuleLabeler, is_legible

# Each column of the people's table, and our label for it.
SHARED = {
    "Atelectasis": "Atelectasis",
    "Cardiomegaly": "Cardiomegaly",
    "Consolidation": "Consolidation",
    "Edema": "Edema",
    "Effusion": "Pleural Effusion",
    "Pneumonia": "Pneumonia",
    "Pneumothorax": "Pneumothorax",
}


def read_coded(reports: Path, labels: Path) -> tuple[list[str], np.ndarray]:
    """The coded reports' texts, and which findings people gave them: reports × 7."""
    with reports.open(encoding="utf-8", newline="") as file:
        texts = {row["id"]: f"{row['findings']}\n{row['impression']}" for row in csv.DictReader(file)}
    with labels.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [texts[row["id"]] for row in rows], np.array([[row[name] == "1" for name in SHARED] for row in rows])


def found(texts: list[str], with_uncertain: bool) -> np.ndarray:
    stated = [labels.positive | (labels.uncertain if with_uncertain else set()) for labels in RuleLabeler()(texts)]
    return np.array([[name in own for name in SHARED.values()] for own in stated])


def f1(ours: np.ndarray, theirs: np.ndarray) -> float:
    total = ours.sum() + theirs.sum()
    return float(2 * (ours & theirs).sum() / total) if total else float("nan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", type=Path, help="a table with id, findings and impression")
    parser.add_argument("labels", type=Path, help="a table with id, and 0 or 1 for each finding")
    arguments = parser.parse_args()
    texts, theirs = read_coded(arguments.reports, arguments.labels)
    positive, stated = found(texts, with_uncertain=False), found(texts, with_uncertain=True)
    print("| Label | People | Positive | F1 | Positive or uncertain | F1 |\n|---|---|---|---|---|---|")
    for name, columns in [*zip(SHARED.values(), range(len(SHARED)), strict=True), ("All seven", slice(None))]:
        cells = (
            f"{ours[:, columns].sum()} | {f1(ours[:, columns], theirs[:, columns]):.3f}" for ours in (positive, stated)
        )
        print(f"| {name} | {theirs[:, columns].sum()} | {' | '.join(cells)} |")
    resamples = np.random.default_rng(0).integers(len(texts), size=(2000, len(texts)))
    for kind, ours in (("positive", positive), ("positive or uncertain", stated)):
        low, high = np.quantile([f1(ours[rows], theirs[rows]) for rows in resamples], [0.025, 0.975])
        print(f"95% bootstrap interval of the micro-F1, {kind}: {low:.3f} to {high:.3f}")
    print(f"{sum(not is_legible(text) for text in texts)} of {len(texts)} reports can't be read")


if __name__ == "__main__":
    main()
