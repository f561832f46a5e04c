#!/usr/bin/env python3
"""How much each kind of policy decides, and whether it keeps its rates, over random half splits of a table by patient.

An id that ends in _000 is taken for a first study, as in ChestX-ray14.

python scripts/measure_decisions.py TABLE

The file's name selects the policies. For docs/results.md, nih_chest.csv held CheXNet's outputs for 22,433 images. The
share ruled out is a mean over the findings and the crossed groups. The predictive values are for `malignant` in
ham_skin.csv, with a miss rate of 0.05.
"""

import argparse
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from monai_conformal.audit.rates import shares
from monai_conformal.audit.splits import Cohort
from monai_conformal.calibration.api import labelled_cases
from monai_conformal.calibration.decision import decide
from monai_conformal.calibration.fitting import fit
from monai_conformal.tables.groups import group_name, needed_columns
from monai_conformal.tables.table import read_table
from monai_conformal.tasks import as_policy
from monai_conformal.tasks.records import NPV, PPV, QUOTED_AS_GAIN

AGE = {"attribute": "age", "bins": [40, 65]}
CHEST = {"task": "multilabel", "alpha": 0.1}
RATES = {"classes": ["mel", "bcc", "akiec"], "miss_rate": 0.05, "false_alarm_rate": 0.05}
POLICIES = {
    "nih_chest": {
        "sex, view": CHEST | {"groups": ["sex", "view"]},
        "sex, view, first_study": CHEST | {"groups": ["sex", "view", "first_study"]},
        "sex, view, age": CHEST | {"groups": ["sex", "view", AGE]},
        "sex, view, age, each": CHEST | {"groups": ["sex", "view", AGE], "combine_groups": "each"},
        "sex, view, age, first_study, each": CHEST
        | {"groups": ["sex", "view", AGE, "first_study"], "combine_groups": "each"},
    },
    "ham_skin": {
        "npv 0.99": {"alpha": 0.1, "findings": {"malignant": RATES | {"npv": 0.99}}},
        "npv 0.99, age": {"alpha": 0.1, "groups": [AGE], "findings": {"malignant": RATES | {"npv": 0.99}}},
        "ppv 0.7": {"alpha": 0.1, "findings": {"malignant": RATES | {"false_alarm_rate": None, "ppv": 0.7}}},
        "ppv 0.5, age": {"alpha": 0.1, "groups": [AGE], "findings": {"malignant": RATES | {"ppv": 0.5}}},
    },
}


def mean_and_error(per_split):
    """Over the first axis, leaving out the splits in which a figure has no cases."""
    mean, splits = per_split.nanmean(dim=0), (~per_split.isnan()).sum(dim=0)
    return mean, ((per_split - mean).square().nansum(dim=0) / (splits - 1) / splits).sqrt()


def measure(path, keys, splits=200):
    """The promised losses as (name, unit, group, rate, mean, standard error), and the shares that were decided."""
    policy = as_policy(keys)
    task, cases, truth = labelled_cases(read_table(path), policy)
    attributes = dict(needed_columns(policy.groups, cases.attributes))
    if any(case.endswith("_000") for case in cases.ids):
        attributes["first_study"] = np.array([case.endswith("_000") for case in cases.ids])
    cases = replace(cases, attributes=attributes)
    cohort, per_split = Cohort(task, cases, truth, ()), {}
    crossed = [grouping for grouping in policy.groups if not grouping.is_first_study]
    cells = Cohort(
        replace(task, policy=as_policy(keys | {"groups": crossed, "combine_groups": "crossed"})), cases, truth, ()
    )
    for place in cohort.places(splits, seed=0):
        old, new = (half.nonzero()[:, 0] for half in (place < 0.5, place >= 0.5))
        with warnings.catch_warnings(action="ignore"):
            calibration = fit(task, cases.only(old), truth[old])
        losses = task.losses(decide(calibration, cases.only(new)).results, truth[new])
        everyone = torch.ones_like(new, dtype=torch.bool)
        for unit, rows in {"patients": cohort.chosen[new], "images": everyone}.items():
            for number, view in enumerate([*cohort.views, cells.views[0]]):
                for name, share in shares(losses, rows, view.index[new], len(view.groups)).items():
                    mean = (share.total / share.of)[:-1]
                    # A predictive value counts a calibration that decides nothing as right.
                    per_split.setdefault((name, unit, number), []).append(
                        mean.nan_to_num(1) if name in (PPV, NPV) else mean
                    )
    means = {key: mean_and_error(torch.stack(values)) for key, values in per_split.items()}
    promised = []
    for promise in task.promises(None):
        name, finding, _ = promise.loss
        for unit, number, row, group in (
            (unit, number, row, group)
            for unit in ("patients", "images")
            for number, view in enumerate(cohort.views)
            for row, group in enumerate(view.groups)
        ):
            where = (row, list(task.findings).index(finding)) if finding else (row,)
            mean, error = (float(each[where]) for each in means[name, unit, number])
            if not np.isnan(error):
                loss = 1 - mean if name in QUOTED_AS_GAIN else mean
                promised.append((f"{name} {finding or ''}".strip(), unit, group_name(group), promise.rate, loss, error))
    known = [row for row, group in enumerate(cells.views[0].groups) if "unknown" not in group.values()]
    decided = {
        name: float(means[name, "images", len(cohort.views)][0][known].nanmean())
        for name in ("ruled_out_without", "ruled_in_with")
    }
    return promised, decided


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="nih_chest.csv or ham_skin.csv")
    parser.add_argument("--splits", type=int, default=200)
    args = parser.parse_args()
    for name, keys in POLICIES[args.table.stem].items():
        promised, decided = measure(args.table, keys, args.splits)
        print(
            name + ": {ruled_out_without:.3f} of negatives out, {ruled_in_with:.3f} of positives in".format(**decided)
        )
        for unit in ("patients", "images"):
            for kind in dict.fromkeys(row[0].split()[0] for row in promised):
                own = [row for row in promised if row[1] == unit and row[0].startswith(kind)]
                loss, _, group, rate, mean, error = max(own, key=lambda row: row[4] - row[3])
                beyond = sum(row[4] > row[3] + (3 * row[5] if unit == "patients" else 0.015) for row in own)
                print(f"  {unit}: {mean:.4f} ±{error:.4f} at {rate} ({loss}; {group}); {beyond} of {len(own)} beyond")


if __name__ == "__main__":
    main()
