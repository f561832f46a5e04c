#!/usr/bin/env python3
"""Prepare a labelled set, such as Fitzpatrick17k or mini-MIAS, and a copy of the skin_lesion bundle for its classes.

DATA holds cases.csv (id, patient_id, label and any attributes) and images.zip (<id>.jpg). OUT gets images/, train.csv
with about 40% of the patients, held_out.csv with the others, and bundle/, which is untrained and has no policy. Its
classes are the labels in alphabetical order. It takes any image, so it is for these tables only.

The experiments in docs/results.md run as follows. Images were encoded in float32 on one thread of an AMD EPYC CPU.
`infer` warns that it leaves out the training images, as it should.

    python scripts/prepare_other_classes.py fitzpatrick_skin skin --size 112
    python -m monai.bundle run --config_file skin/bundle/configs/train.yaml --bundle_root skin/bundle \\
      --meta_file skin/bundle/configs/metadata.json --dataset_dir skin --bfloat16 False
    monai-conformal infer skin/images --bundle skin/bundle --labels skin/held_out.csv --policy skin.yaml \\
      --out skin/scores.csv
    monai-conformal evaluate skin/scores.csv --policy skin.yaml --splits 200 --out skin/audit

skin.yaml:

    method: gaps
    alpha: 0.1
    groups: [fitzpatrick]
    findings:
      malignant:
        classes: [actinic_keratosis, basal_cell_carcinoma, basal_cell_carcinoma_morpheiform, kaposi_sarcoma,
          malignant_melanoma, melanoma, mycosis_fungoides, squamous_cell_carcinoma, superficial_spreading_melanoma_ssm]
        miss_rate: 0.05
        false_alarm_rate: 0.05

Fitzpatrick17k (Groh et al., 2021) is under CC BY-NC-SA 3.0. Its diagnoses are from two atlases, and its skin types from
annotators who were not dermatologists. It records no patients: patient_id only joins near-copies, so one person may be
on both sides of a split. The photographs are JPEG copies of 176 pixels; 1,316 train, and those of 1,923 other patients
are scored. The setting differs from that of Lu et al.:

                         Lu et al., by their notebook  here
    classes              114                           21 of them
    images (of type 6)   16,529 (628)                  3,268 (110)
    malignant            14%                           52%
    model                ResNets, five seeds           one untuned linear head on a frozen DINOv2-small
    top class right      20%                           51%
    temperature scaling  before every method           for naive only

metrics.json has each method's coverage under `comparison`. Every method reaches its target over all patients. At 95%,
type 6 gets sets of 14.8 classes under GAPS and 9.2 under APS, and its coverage has a standard error of 0.026. These are
the lower targets. A few patients have images of two types, and count under both.

    type        1      2      3      4      5      6      unknown  all    set size
    patients    371    633    393    266    133    69     74       1,923
    85%, naive  0.835  0.850  0.869  0.874  0.863  0.815  0.777    0.851  4.1
    85%, APS    0.840  0.843  0.861  0.873  0.876  0.838  0.803    0.851  4.2
    85%, RAPS   0.840  0.847  0.861  0.870  0.868  0.839  0.799    0.851  4.1
    85%, GAPS   0.854  0.851  0.853  0.856  0.857  0.856  0.872    0.854  4.4
    75%, naive  0.730  0.740  0.741  0.804  0.788  0.740  0.733    0.750  2.5
    75%, APS    0.714  0.740  0.762  0.788  0.802  0.767  0.734    0.751  2.7
    75%, RAPS   0.716  0.741  0.760  0.783  0.800  0.767  0.733    0.751  2.7
    75%, GAPS   0.756  0.750  0.752  0.753  0.751  0.757  0.779    0.754  2.8

These are the policy's own decisions, from the 100 folds of `evaluate`:

    type                 1      2      3      4      5      6      unknown
    coverage             0.903  0.900  0.899  0.898  0.900  0.913  0.905
    set size             6.0    5.6    5.5    5.1    5.2    8.7    7.1
    malignant ruled out  0.5%   0.0%   0.9%   0.0%   1.6%   0.0%   0.0%
    others ruled out     25%    26%    25%    23%    16%    5%     4%
    others ruled in      4.8%   4.9%   4.6%   4.7%   4.5%   4.7%   4.0%
    malignant ruled in   48%    48%    58%    64%    52%    35%    22%

For mini-MIAS (Suckling et al., 1994; graded by its radiologists; for research only), run the same commands without
--size and --splits, and with this policy:

    task: ordinal
    alpha: 0.1
    classes: [fatty, fatty_glandular, dense_glandular]
    findings:
      dense: {classes: [dense_glandular], miss_rate: 0.1, false_alarm_rate: 0.1}

The head trains on 122 mammograms, and its top grade is right for 72% of 136 others. The set records no demographics.

                      per woman  exact 95% interval  per image
    coverage          0.91       0.82 to 0.97        0.91
    dense ruled out   2 of 24    0.01 to 0.27        0.08
    others ruled in   4 of 44    0.03 to 0.22        0.08
    others ruled out  18 of 44   0.26 to 0.57        0.43
    dense ruled in    17 of 24   0.49 to 0.87        0.69
"""

import json
import shutil
from pathlib import Path

from image_tables import argument_parser, read_cases, split_by_patient, write_splits

SKIN = Path(__file__).resolve().parents[1] / "bundles/skin_lesion"


def copy_bundle(bundle: Path, name: str, classes: list[str], size: int) -> None:
    configs = shutil.copytree(SKIN / "configs", bundle / "configs")
    metadata = json.loads((configs / "metadata.json").read_bytes())
    about = f"skin_lesion's network for the classes of {name}"
    metadata |= {"name": name, "task": about, "description": about, "data_source": name}
    metadata["conformal"] |= {"classes": classes, "selection": {}, "notice": "For research, not for patient care."}
    shapes = metadata["network_data_format"]
    shapes["inputs"]["image"]["spatial_shape"] = [size, size]
    shapes["outputs"]["pred"] |= {"num_channels": len(classes), "channel_def": dict(enumerate(classes))}
    (configs / "metadata.json").write_text(json.dumps(metadata, indent=2), encoding="utf-8")
    inference = configs / "inference.yaml"
    inference.write_text(inference.read_text(encoding="utf-8").replace("size: 224", f"size: {size}"), encoding="utf-8")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--size", type=int, default=224, help="pixels a side that the encoder sees, a multiple of 14")
    args = parser.parse_args()
    if args.size < 28 or args.size % 14:
        parser.error(f"--size is {args.size}. The encoder's patches have 14 pixels: give a multiple, from 28.")
    if (bundle := args.out / "bundle").exists():  # its head may have been trained on patients who are now held out
        parser.error(f"{bundle} exists. Remove it, or give another OUT.")
    cases = read_cases(args.data)
    write_splits(args.data, args.out, split_by_patient(cases, {"train": 40, "held_out": 100}), [*cases[0], "image"])
    copy_bundle(bundle, args.data.resolve().name, sorted({case["label"] for case in cases}), args.size)


if __name__ == "__main__":
    main()
