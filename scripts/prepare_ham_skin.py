#!/usr/bin/env python3
"""Prepare HAM10000 and the ISIC 2018 test set for the skin_lesion bundle.

DATA holds cases.csv (id, patient_id, label, sex, age, split: train or test) and images.zip (<id>.jpg). OUT gets
images/ and train.csv, calibration.csv and test.csv, with the columns id, image, label, patient_id, sex, age and
fitzpatrick, which is empty unless cases.csv has it. The official test split is halved by a hash of the patient's
id, so that calibration and test cases are exchangeable, which those of the two official splits are not.
"""

from image_tables import argument_parser, patient_hash, read_cases, write_splits

COLUMNS = ["id", "image", "label", "patient_id", "sex", "age", "fitzpatrick"]


def split_of(case: dict[str, str]) -> str:
    return "train" if case["split"] == "train" else ("calibration", "test")[patient_hash(case) % 2]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--train-images", type=int, metavar="N", help="train on a fixed random sample of this size")
    args = parser.parse_args()
    cases = sorted(read_cases(args.data), key=patient_hash)
    splits = {split: [case for case in cases if split_of(case) == split] for split in ("train", "calibration", "test")}
    splits["train"] = splits["train"][: args.train_images]
    write_splits(args.data, args.out, splits, COLUMNS)


if __name__ == "__main__":
    main()
