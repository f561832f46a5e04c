#!/usr/bin/env python3
"""Prepare images with true masks for the hippocampus bundle, or another that segments.

DATA holds cases.csv (id, patient_id, and optionally sex and age), images.zip and masks.zip, each with one file per id.
OUT gets images/, masks/ and train.csv, calibration.csv and test.csv, with the columns id, image, mask, patient_id, sex
and age. The patients are ordered by a hash of their id. The first ones train, and the others take turns.
"""

import csv
import zipfile
from pathlib import Path

from image_tables import argument_parser, patient_hash, read_cases

COLUMNS = ["id", "image", "mask", "patient_id", "sex", "age"]


def extract(archive: Path, out: Path) -> dict[str, str]:
    """Each id's file, as a path from `out`."""
    with zipfile.ZipFile(archive) as files:
        files.extractall(out / archive.stem)
        return {name.partition(".")[0]: f"{archive.stem}/{name}" for name in files.namelist()}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--train-patients", type=int, default=47, metavar="N", help="default: %(default)s")
    args = parser.parse_args()
    cases = read_cases(args.data)
    images, masks = (extract(args.data / name, args.out) for name in ("images.zip", "masks.zip"))
    patients = list(dict.fromkeys(case["patient_id"] for case in sorted(cases, key=patient_hash)))
    train, others = patients[: args.train_patients], patients[args.train_patients :]
    for split, own in {"train": train, "calibration": others[::2], "test": others[1::2]}.items():
        rows = [case for case in cases if case["patient_id"] in own]
        with (args.out / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(row | {"image": images[row["id"]], "mask": masks[row["id"]]} for row in rows)
        print(f"{split}.csv: {len(rows)} images of {len(own)} patients")


if __name__ == "__main__":
    main()
