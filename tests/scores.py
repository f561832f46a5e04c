"""Scores for tests."""

import csv

import numpy as np

CLASSES = ["mel", "nv", "bcc", "df"]
MALIGNANT = {"malignant": {"classes": ["mel", "bcc"], "miss_rate": 0.1, "false_alarm_rate": 0.1}}


def simulated(count, seed=0, skill=2.0, classes=4):
    """Logits and labels. `skill` may differ by case."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    logits = rng.normal(size=(count, classes))
    logits[np.arange(count), labels] += skill
    return logits, labels


def score_rows(count=120, seed=0):
    """A score table with its header, as text."""
    logits, labels = simulated(count, seed)
    header = ["id", "patient_id", "label", "sex", "age", "site", *(f"logit_{name}" for name in CLASSES)]
    return [header] + [
        [f"{n:03}", f"p{n}", CLASSES[labels[n]], "FM"[n % 2], str(20 + n % 60), ["Zürich", "Genève"][n // 2 % 2]]
        + [f"{value:.5f}" for value in logits[n]]
        for n in range(count)
    ]


def save_rows(rows, path, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path
