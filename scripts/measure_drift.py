#!/usr/bin/env python3
"""False alarms and cases to alarm of the drift martingales, on random streams of patients from a score table.

python scripts/measure_drift.py TABLE POLICY

A change applies from the first arrival, and cases are counted over all groups. The false-alarm bound is the default,
0.05. In docs/results.md, the skin lesions have three age bands, and change by `--enrich mel bcc akiec --odds 3`. The
skin model is about as sure of malignant lesions as of benign ones, so the groups' own martingales notice that change
in at most 4% of streams, and the prevalence martingale raises the other alarms.

These further figures are for the groups' martingales alone, with their alarm at 2G/δ. CheXNet's scores on ChestX-ray14,
by sex and view, gave a false alarm in 1.5% of streams of 4,125 cases. With any finding raised from 33% to 59%
(`--odds 3`), every stream had an alarm, after a median of 132 cases, or 535 without labels. `chest_xray` in bfloat16,
by sex and age, gave a false alarm in 2% of streams of 620 cases. With another contrast (`--swapped`, and images from
`wrap_nih_chest.py --change gamma-2`), 98% had an alarm, after a median of 154 cases without labels.
"""

import argparse
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from monai_conformal.calibration.api import labelled_cases
from monai_conformal.calibration.cases import split_rows
from monai_conformal.calibration.drift import DriftWatch, PrevalenceWatch, drift_scores, prevalence_scores
from monai_conformal.calibration.fitting import fit
from monai_conformal.tables.groups import assign_groups, group_key
from monai_conformal.tables.table import read_table
from monai_conformal.tasks import as_policy


def first_alarms(calibration, cases, labels):
    """Per kind, after how many cases of all groups together one of its martingales raised the alarm."""
    index, groups = assign_groups(calibration.policy.groups, cases.attributes, len(cases))
    alarms = {}
    for kind, truth in (("scores", None), ("labels", labels)):
        known = [calibration.by_group.get(group_key(group)) for group in groups]
        watches = [own and DriftWatch(calibration, own, kind) for own in known]
        alarms[kind] = np.inf
        stream = zip(index.tolist(), drift_scores(calibration.task, cases.evidence, truth), cases.ids, strict=True)
        for count, (group, score, case) in enumerate(stream, start=1):
            if watch := watches[group]:
                watch.add(score, case)
                if watch.in_alarm:
                    alarms[kind] = count
                    break
    alarms["prevalence"] = np.inf
    for finding, scores in prevalence_scores(calibration.task, cases.evidence).items():
        watch = PrevalenceWatch(calibration, finding)
        for count, (group, score, case) in enumerate(zip(index.tolist(), scores, cases.ids, strict=True), start=1):
            watch.add(score, groups[group], case)
            if watch.in_alarm:
                alarms["prevalence"] = min(count, alarms["prevalence"])
                break
    return alarms


def streams(table, policy, count, calibrating=1 / 3, enriched=(), odds=1.0, swapped=None):
    """A random part of the patients calibrates, and the others arrive in random order, changed from the first on."""
    task, cases, labels = labelled_cases(read_table(table), policy)
    chosen, rng = (
        split_rows(cases, policy, labels.is_labelled).per_patient.nonzero()[:, 0].numpy(),
        np.random.default_rng(0),
    )
    later = cases
    if swapped:
        _, other, _ = labelled_cases(read_table(swapped), policy)
        assert other.ids == cases.ids, "both tables must hold the same cases in the same order"
        later = replace(cases, evidence=other.evidence)
    wanted = torch.tensor([name in enriched for name in task.classes])
    sick = (labels.label[:, wanted].any(dim=1) if labels.label.ndim == 2 else wanted[labels.label]).numpy()
    for _ in range(count):
        old, new = np.split(rng.permutation(chosen), [int(calibrating * len(chosen))])
        new = new[sick[new] | (rng.random(len(new)) < 1 / odds)]
        old, new = torch.from_numpy(old), torch.from_numpy(new)
        with warnings.catch_warnings(action="ignore"):
            calibration = fit(task, cases.only(old), labels[old])
        shares = {"before": sick[old].mean(), "after": sick[new].mean(), "length": len(new)}
        yield first_alarms(calibration, later.only(new), labels[new]) | shares


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("policy", type=as_policy)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--enrich", nargs="+", default=(), metavar="CLASS", help="make these classes more common")
    parser.add_argument("--odds", type=float, default=1, help="by this factor in their odds")
    parser.add_argument("--swapped", type=Path, help="the same cases as scored from another scanner")
    args = parser.parse_args()
    runs = list(
        streams(args.table, args.policy, args.streams, enriched=args.enrich, odds=args.odds, swapped=args.swapped)
    )
    column = {key: np.array([run[key] for run in runs]) for key in runs[0]}
    column["any"] = np.minimum.reduce([column["scores"], column["labels"], column["prevalence"]])
    print(f"{len(runs)} streams of {column['length'].mean():.0f} cases")
    if args.enrich:
        print(f"prevalence {column['before'].mean():.2f}, then {column['after'].mean():.2f}")
    for kind in ("scores", "labels", "prevalence", "any"):
        print(f"{kind}: alarm in {np.isfinite(column[kind]).mean():.3f}, median {np.median(column[kind]):.0f} cases")


if __name__ == "__main__":
    main()
