#!/usr/bin/env python3
"""Prepare a sample of NIH ChestX-ray14 for the chest_xray bundle.

DATA holds cases.csv (id, patient_id, sex, age, label: findings joined by |) and images.zip (<id>.jpg). OUT gets
images/ and train.csv, calibration.csv and test.csv, with the columns id, image, label, patient_id, sex and age.
A patient's split depends on nothing but the patient's id.
"""

import argparse
import csv
import hashlib
import zipfile
from pathlib import Path

# An image gets the first class that applies.
CLASSES = {
    "pneumothorax": {"Pneumothorax"},
    "effusion": {"Effusion"},
    "airspace": {"Pneumonia", "Consolidation", "Edema", "Infiltration", "Atelectasis"},
    "no_finding": {"No Finding"},
}
SPLIT_ENDS = {"train": 45, "calibration": 85, "test": 100}  # cumulative percent of the patients
COLUMNS = ["id", "image", "label", "patient_id", "sex", "age"]


def label_of(findings: str) -> str:
    return next((name for name, members in CLASSES.items() if members & set(findings.split("|"))), "other")


def split_of(patient_id: str) -> str:
    percentile = int(hashlib.sha256(patient_id.encode()).hexdigest(), 16) % 100
    return next(split for split, end in SPLIT_ENDS.items() if percentile < end)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("out", type=Path, metavar="OUT")
    args = parser.parse_args()

    with (args.data / "cases.csv").open(newline="", encoding="utf-8-sig") as file:
        cases = list(csv.DictReader(file))
    with zipfile.ZipFile(args.data / "images.zip") as images:
        for case in cases:
            images.extract(f"{case['id']}.jpg", args.out / "images")
            case |= {"image": f"images/{case['id']}.jpg", "label": label_of(case["label"])}
    for split in SPLIT_ENDS:
        rows = [case for case in cases if split_of(case["patient_id"]) == split]
        with (args.out / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
        print(f"{split}.csv: {len(rows)} images of {len({row['patient_id'] for row in rows})} patients")


if __name__ == "__main__":
    main()
