#!/usr/bin/env python3
"""Coverage, misses and false alarms by age band, over random half splits of a skin lesion score table by patient.

python scripts/measure_guarantees.py TABLE

The figures in docs/results.md are for the softmax outputs of Kalb et al. (2023) on HAM10000, in seven classes. Unknown
ages are left out. Standard errors are at most 0.003 for coverage and the error rates. With `one_per_patient: false`,
all rows calibrate and the rates are per image:

    age    coverage  set size  misses  false alarms  benign ruled out
    <40    0.901     1.80      0.010   0.046         0.02
    40-64  0.900     1.63      0.048   0.049         0.54
    65+    0.903     2.22      0.031   0.045         0.38
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import monai_conformal as mc

MALIGNANT = ["mel", "bcc", "akiec"]
POLICY = {
    "method": "gaps",
    "alpha": 0.1,
    "groups": [{"attribute": "age", "bins": [40, 65]}],
    "findings": {"malignant": {"classes": MALIGNANT, "miss_rate": 0.05, "false_alarm_rate": 0.05}},
}


def one_split(table, policy, rng):
    patients = rng.permutation(table.patient_id.unique())
    calibrates = table.patient_id.isin(patients[: len(patients) // 2])
    old, new = table[calibrates], table[~calibrates]
    if policy["one_per_patient"]:
        new = new.sample(frac=1, random_state=rng).drop_duplicates("patient_id")
    columns = [name for name in table if name.startswith("prob_")]
    classes = [name.removeprefix("prob_") for name in columns]
    calibration = mc.calibrate(
        policy,
        probabilities=old[columns],
        labels=old.label,
        classes=classes,
        attributes=old,
        ids=old.id,
        patient_ids=old.patient_id,
    )
    decisions = mc.predict(calibration, probabilities=new[columns], attributes=new, ids=new.id)
    sets, ruled_in, ruled_out = decisions.sets.numpy(), decisions.ruled_in.numpy(), decisions.ruled_out.numpy()
    sick = new.label.isin(MALIGNANT)
    per_case = {
        "coverage": sets[np.arange(len(new)), new.label.map(classes.index)],
        "set size": sets.sum(axis=1),
        "misses": np.where(sick, ruled_out[:, 0], np.nan),
        "false alarms": np.where(sick, np.nan, ruled_in[:, 0]),
        "benign ruled out": np.where(sick, np.nan, ruled_out[:, 0]),
    }
    bands = pd.cut(new.age.to_numpy(), [0, 40, 65, np.inf], right=False, labels=["<40", "40-64", "65+"])
    return pd.DataFrame(per_case).groupby(bands).mean()


def measure(path, splits=200, **policy):
    """Per age band, each figure's mean over the splits and its standard error."""
    table, rng = pd.read_csv(path).dropna(subset="age"), np.random.default_rng(0)
    by_band = pd.concat(one_split(table, POLICY | policy, rng) for _ in range(splits)).groupby(level=0)
    return by_band.mean(), by_band.sem()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    path = parser.parse_args().table
    for one_per_patient, boundary in [(True, "include"), (False, "include"), (False, "random"), (False, "exclude")]:
        mean, error = measure(path, one_per_patient=one_per_patient, boundary=boundary)
        print(f"\none_per_patient: {one_per_patient}, boundary: {boundary}")
        print((mean.map("{:.3f}".format) + error.map(" ±{:.3f}".format)).to_string())
