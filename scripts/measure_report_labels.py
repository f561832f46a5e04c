"""Compares `labels from-reports`, under the shipped chest policy, with people's coding of the Indiana reports.

python scripts/measure_report_labels.py REPORTS_CSV LABELS_CSV

The labeler's Lung Opacity and Lung Lesion are wider than the collection's codes. The counts per finding are:

    finding       people  yes  no     unknown
    pneumothorax  yes     14   0      1
    pneumothorax  no      8    2,909  1
    pleural       yes     103  3      17
    pleural       no      14   2,775  21
    abnormal      yes     636  6      56
    abnormal      no      228  1,787  220
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from monai_conformal.gate.report_table import label_from_reports
from monai_conformal.tables.table import read_table

POLICY = Path(__file__).resolve().parents[1] / "bundles/chest_xray/policy.yaml"
# The people's columns that make each class, in the order in which the classes apply.
CLASSES = {
    "pneumothorax": ["Pneumothorax"],
    "effusion": ["Effusion"],
    "airspace": ["Pneumonia", "Consolidation", "Edema", "Infiltration", "Atelectasis"],
    "other": ["Cardiomegaly", "Emphysema", "Fibrosis", "Hernia", "Mass", "Nodule", "Pleural_Thickening"],
}
FINDINGS = {"pneumothorax": ["pneumothorax"], "pleural": ["pneumothorax", "effusion"], "abnormal": list(CLASSES)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", type=Path, help="a table with id, findings and impression")
    parser.add_argument("labels", type=Path, help="a table with id, and 0 or 1 for each finding")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        label_from_reports(arguments.reports, ["findings", "impression"], POLICY, out := Path(folder, "labels.csv"))
        ours, people = read_table(out), read_table(arguments.labels)
    row_of = {case: row for row, case in enumerate(ours.column("id"))}
    rows = [row_of[case] for case in people.column("id")]
    truth = [
        next(
            (name for name, own in CLASSES.items() if any(people.column(one)[row] == "1" for one in own)), "no_finding"
        )
        for row in range(len(people))
    ]
    print("| Finding | People say | Yes | No | Unknown |\n|---|---|---|---|---|")
    for name, classes in FINDINGS.items():
        cells = ours.column(f"label_{name}")
        counts = Counter((label in classes, cells[row]) for label, row in zip(truth, rows, strict=True))
        for has, word in ((True, "yes"), (False, "no")):
            print(f"| `{name}` | {word} | {' | '.join(f'{counts[has, cell]:,}' for cell in ('1', '0', ''))} |")
    agree = [label == own for label, row in zip(truth, rows, strict=True) if (own := ours.column("label")[row])]
    print(f"label is known for {len(agree):,} of {len(rows):,}, and is the people's for {sum(agree) / len(agree):.1%}")


if __name__ == "__main__":
    main()
