#!/usr/bin/env python3
"""Prepare the Indiana University chest X-ray collection for the chest_report bundle.

DATA holds cases.csv (id, patient_id, age, findings, impression) and images.zip (<id>.jpg). OUT gets images/, train.csv
and calibration.csv, with the columns id, image, reference, patient_id and age. The reference is the findings followed
by the impression; a case with neither is left out. A patient's split depends on nothing but the patient's id.
"""

from image_tables import argument_parser, read_cases, split_by_patient, write_splits

SPLIT_ENDS = {"train": 62, "calibration": 100}  # cumulative percent of the patients
COLUMNS = ["id", "image", "reference", "patient_id", "age"]


def report_of(case: dict[str, str]) -> str:
    sections = filter(None, (case[name].strip() for name in ("findings", "impression")))
    return " ".join(text if text.endswith(".") else f"{text}." for text in sections)


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    cases = [case | {"reference": report_of(case)} for case in read_cases(args.data) if report_of(case)]
    write_splits(args.data, args.out, split_by_patient(cases, SPLIT_ENDS), COLUMNS)


if __name__ == "__main__":
    main()
