"""What the prepare_* scripts share: from DATA/cases.csv and DATA/images.zip to OUT/images/ and a table per split."""

import argparse
import csv
import hashlib
import zipfile
from pathlib import Path

Case = dict[str, str]


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("out", type=Path, metavar="OUT")
    return parser


def read_cases(data: Path) -> list[Case]:
    with (data / "cases.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def patient_hash(case: Case) -> int:
    return int(hashlib.sha256(case["patient_id"].encode()).hexdigest(), 16)


def split_by_patient(cases: list[Case], ends: dict[str, int]) -> dict[str, list[Case]]:
    """`ends` has each split's cumulative percent of the patients."""
    splits: dict[str, list[Case]] = {split: [] for split in ends}
    for case in cases:
        splits[next(split for split, end in ends.items() if patient_hash(case) % 100 < end)].append(case)
    return splits


def write_splits(data: Path, out: Path, splits: dict[str, list[Case]], columns: list[str]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(data / "images.zip") as images:
        for split, rows in splits.items():
            for row in rows:
                images.extract(f"{row['id']}.jpg", out / "images")
            with (out / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, columns, extrasaction="ignore")
                writer.writeheader()
                writer.writerows(row | {"image": f"images/{row['id']}.jpg"} for row in rows)
            print(f"{split}.csv: {len(rows)} images of {len({row['patient_id'] for row in rows})} patients")
