#!/usr/bin/env python3
"""Prepare the Indiana University chest X-ray collection for the chest_report bundle.

DATA holds cases.csv (id, patient_id, age, findings, impression) and images.zip (<id>.jpg). OUT gets images/, train.csv
and calibration.csv, with the columns id, image, reference, patient_id and age. The reference is the findings followed
by the impression; a case with neither is left out. A patient's split depends on nothing but the patient's id.
"""

import argparse
import csv
import hashlib
import zipfile
from pathlib import Path

SPLIT_ENDS = {"train": 62, "calibration": 100}  # cumulative percent of the patients
COLUMNS = ["id", "image", "reference", "patient_id", "age"]


def report_of(case: dict[str, str]) -> str:
    sections = filter(None, (case[name].strip() for name in ("findings", "impression")))
    return " ".join(text if text.endswith(".") else f"{text}." for text in sections)


def split_of(patient_id: str) -> str:
    percentile = int(hashlib.sha256(patient_id.encode()).hexdigest(), 16) % 100
    return next(split for split, end in SPLIT_ENDS.items() if percentile < end)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("out", type=Path, metavar="OUT")
    args = parser.parse_args()

    with (args.data / "cases.csv").open(newline="", encoding="utf-8-sig") as file:
        cases = [case for case in csv.DictReader(file) if report_of(case)]
    with zipfile.ZipFile(args.data / "images.zip") as images:
        for case in cases:
            images.extract(f"{case['id']}.jpg", args.out / "images")
            case |= {"image": f"images/{case['id']}.jpg", "reference": report_of(case)}
    for split in SPLIT_ENDS:
        rows = [case for case in cases if split_of(case["patient_id"]) == split]
        with (args.out / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
        print(f"{split}.csv: {len(rows)} images of {len({row['patient_id'] for row in rows})} patients")


if __name__ == "__main__":
    main()
