#!/usr/bin/env python3
"""Prepare HAM10000 and the ISIC 2018 test set for the skin_lesion bundle.

DATA holds cases.csv (id, patient_id, label, sex, age, split: train or test) and images.zip (<id>.jpg). OUT gets
images/ and train.csv, calibration.csv and test.csv, with the columns id, image, label, patient_id, sex, age and
fitzpatrick, which is empty unless cases.csv has it. The official test split is halved by a hash of the patient's
id, so that calibration and test cases are exchangeable, which those of the two official splits are not.
"""

import argparse
import csv
import hashlib
import zipfile
from pathlib import Path

COLUMNS = ["id", "image", "label", "patient_id", "sex", "age", "fitzpatrick"]


def patient_hash(case: dict[str, str]) -> int:
    return int(hashlib.sha256(case["patient_id"].encode()).hexdigest(), 16)


def split_of(case: dict[str, str]) -> str:
    return "train" if case["split"] == "train" else ("calibration", "test")[patient_hash(case) % 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--train-images", type=int, metavar="N", help="train on a fixed random sample of this size")
    args = parser.parse_args()

    with (args.data / "cases.csv").open(newline="", encoding="utf-8-sig") as file:
        cases = sorted(csv.DictReader(file), key=patient_hash)
    with zipfile.ZipFile(args.data / "images.zip") as images:
        for case in cases:
            images.extract(f"{case['id']}.jpg", args.out / "images")
            case["image"] = f"images/{case['id']}.jpg"
    for split in ("train", "calibration", "test"):
        rows = [case for case in cases if split_of(case) == split][: args.train_images if split == "train" else None]
        with (args.out / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
        print(f"{split}.csv: {len(rows)} images of {len({row['patient_id'] for row in rows})} patients")


if __name__ == "__main__":
    main()
