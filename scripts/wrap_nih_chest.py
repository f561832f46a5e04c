#!/usr/bin/env python3
"""Write the images of a table from prepare_nih_chest.py as DICOM radiographs, each a study of its own.

python scripts/wrap_nih_chest.py DATA/test.csv DICOM_DIR --patients N --change CHANGE

For docs/results.md, `infer` scored one image of each test patient with chest_xray. The outlier test saw 100 images each
upside down, turned by 90° and inverted, and 100 grey photographs of HAM10000 with a chest radiograph's header. Twenty
images of noise were all refused earlier, as blank.

For half precision, the images were scored on a CPU in float32 and with `model: {precision: bfloat16}`. Each run was
calibrated on its own scores of 929 patients. The largest difference in a logit was 0.08.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid

CHANGES = {
    "none": lambda shades: shades,
    "upside-down": lambda shades: np.rot90(shades, 2),
    "turned": np.rot90,
    "inverted": lambda shades: 255 - shades,
    "gamma-1.25": lambda shades: 255 * (shades / 255) ** 1.25,
    "gamma-2": lambda shades: 255 * (shades / 255) ** 2,
}


def radiograph(image: Path, case: dict[str, str], change: str = "none") -> Dataset:
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    for level in ("Study", "Series", "SOP"):  # fixed, since a study's UID decides which of a patient's calibrates
        setattr(dataset, f"{level}InstanceUID", uid.generate_uid(entropy_srcs=[case["id"], level]))
    dataset.SOPClassUID, dataset.Modality = uid.ComputedRadiographyImageStorage, "CR"
    dataset.BodyPartExamined, dataset.ViewPosition = "CHEST", "FRONTAL"
    dataset.PatientID, dataset.PatientSex = case["patient_id"], case["sex"]
    dataset.PatientAge = f"{int(case['age']):03d}Y" if case["age"] else ""
    with Image.open(image) as picture:
        pixels = np.rint(CHANGES[change](np.asarray(picture.convert("L"))) * (4095 / 255)).astype(np.uint16)
    dataset.set_pixel_data(pixels, "MONOCHROME2", 12, generate_instance_uid=False)
    return dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, metavar="TABLE")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--change", choices=CHANGES, default="none", help="as a mistake or another scanner would")
    parser.add_argument("--patients", type=int, help="write one image each of at most so many")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    with args.table.open(newline="", encoding="utf-8") as file:
        cases = list(csv.DictReader(file))
    if args.patients:
        cases = list({case["patient_id"]: case for case in cases}.values())[: args.patients]
    for case in cases:
        dataset = radiograph(args.table.parent / case["image"], case, args.change)
        dataset.save_as(args.out / f"{case['id']}.dcm", enforce_file_format=True)


if __name__ == "__main__":
    main()
