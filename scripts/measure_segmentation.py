#!/usr/bin/env python3
"""Missed voxels, growth, sizes and accepted masks by group, over random half splits of a trained bundle's cases.

Each TABLE has the columns id, image, mask and patient_id, as prepare_masks.py writes them. The bundle's own evaluator
gives the logits, which are resampled to the source's grid by their affine, without our Model. Patients are split,
and one image of each is judged, on all its voxels and not on the 200 scores that a calibration keeps. That is done from
sorted scores, for speed; the first split checks that the masks of `predict` give the same figures.

The figures in docs/results.md and in the hippocampus card come from these commands, with alpha 0.1 and
`accept: {dice: 0.8, fdr: 0.1}`:

    python scripts/prepare_masks.py ISIC lesions --train-patients 740
    python -m monai.bundle run --bundle_root scripts/lesion_masks --dataset_dir lesions \\
      --config_file "['bundles/hippocampus/configs/train.yaml','scripts/lesion_masks/configs/train.yaml']"
    python scripts/measure_segmentation.py scripts/lesion_masks lesions/calibration.csv lesions/test.csv

    python scripts/prepare_masks.py DECATHLON volumes
    python -m monai.bundle run --bundle_root bundles/hippocampus --dataset_dir volumes \\
      --config_file bundles/hippocampus/configs/train.yaml
    python scripts/measure_segmentation.py bundles/hippocampus volumes/calibration.csv volumes/test.csv

The lesions are 2,157 images of ISIC 2018, task 1, at 128×128 pixels. Few name their patient, so one person may be on
both sides of a split. The U-Net trains on 767 of them, for six minutes on one AMD EPYC core. Standard errors are at
most 0.002 for the missed voxels and 0.005 for the other rates, but 3 points for the good masks accepted of the
posterior hippocampus.

Growth is the possible mask's size over that of the model's mask. The size interval is a factor on 1 + size, in pixels
for the lesions and in mL for the hippocampus.

    age      test patients  growth  size covered  factor  good masks accepted
    <40      181            1.00    0.904         1.6     99.8%
    40-64    242            1.00    0.901         1.8     94%
    65+      149            1.38    0.904         2.5     78%
    unknown  111            1.08    0.904         2.0     99%

Over all ages, the factor is 1.9.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from ignite.engine import Events
from monai.bundle import ConfigParser
from monai.transforms import LoadImage, ResampleToMatch

import monai_conformal as mc
from monai_conformal.calibration.cases import ScoredCases, one_row_each
from monai_conformal.calibration.decision import decide
from monai_conformal.calibration.fitting import fit
from monai_conformal.tables.groups import assign_groups, group_name
from monai_conformal.tasks import TASKS, as_policy
from monai_conformal.tasks.records import Arrays
from monai_conformal.tasks.voxels import LogitMaps, TrueMasks


def read_tables(paths):
    def read(path):
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
        return table.assign(**{key: [str(path.parent / file) for file in table[key]] for key in ("image", "mask")})

    return pd.concat(map(read, paths), ignore_index=True)


def logits_of(bundle, images):
    config = ConfigParser()
    config.read_config(bundle / "configs/inference.yaml")
    config.update({"bundle_root": str(bundle), "datalist": [{"image": image} for image in images]})
    config["evaluator::postprocessing"] = None
    evaluator, logits = config.get_parsed_content("evaluator"), []
    evaluator.add_event_handler(Events.ITERATION_COMPLETED, lambda: logits.append(evaluator.state.output[0]["pred"]))
    evaluator.run()
    # Not Invertd, which would also undo NormalizeIntensityd on the logits.
    return [*map(ResampleToMatch(), (one.cpu() for one in logits), map(LoadImage(ensure_channel_first=True), images))]


class Structure:
    """One structure of one case, from which the possible mask's figures follow for any threshold."""

    def __init__(self, scores, own, true):
        self.true, self.own = true.sum(), own.sum()
        self.dice = 2 * (own & true).sum() / max(self.true + self.own, 1)
        self._beyond, self._missed = np.sort(scores[~own]), np.sort(scores[true & ~own])

    def missed(self, threshold):
        return self._missed.searchsorted(np.float32(threshold)) / self.true if self.true else np.nan

    def possible(self, threshold):
        return self.own + len(self._beyond) - self._beyond.searchsorted(np.float32(threshold))


class Measurement:
    def __init__(self, policy, table, logits, labels):
        self.table, self.logits, self.labels = table, logits, labels
        self.task, evidence, self.truth = TASKS[policy.task].of_arrays(policy, Arrays(logits, None, None, None), labels)
        policy, names = self.task.policy, self.task.classes
        self.pooled = type(self.task)(policy.model_copy(update={"groups": ()}), names)
        attributes = {one.attribute: table[one.attribute].tolist() for one in policy.groups}
        self.cases = ScoredCases(
            evidence, attributes=attributes, ids=table.id.tolist(), patient_ids=table.patient_id.tolist()
        )
        index, groups = assign_groups(policy.groups, attributes, len(table))
        self.groups = [group_name(groups[place]) for place in index.tolist()]
        self.masks = [TrueMasks(label, policy, names, "A mask") for label in labels]
        maps = (LogitMaps(np.asarray(one), len(names), policy.activation == "softmax") for one in logits)
        self.structures = [
            [Structure(*one.structure(place), true) for place, true in enumerate(masks)]
            for one, masks in zip(maps, self.masks, strict=True)
        ]
        self.judged = np.array(one_row_each(self.cases.ids, self.cases.patient_ids))

    def split(self, rng, check):
        """Each figure's mean by structure and group."""
        patients = rng.permutation(self.table.patient_id.unique())
        calibrates = self.table.patient_id.isin(patients[: len(patients) // 2]).to_numpy()
        old, new = torch.from_numpy(np.flatnonzero(calibrates)), self.judged[~calibrates[self.judged]]
        known, unknown = self.cases.only(old), self.cases.only(torch.from_numpy(new))
        calibrations = [fit(task, known, self.truth[old]) for task in (self.task, self.pooled)]
        own, pooled = (
            [part.numpy() for part in decide(calibration, unknown).results.structures] for calibration in calibrations
        )
        if check:
            self.check(known, old.tolist(), unknown, new, own)
        rows = [
            self.figures(row, place, *(part[at, place] for part in own), pooled[2][at, place])
            for at, row in enumerate(new)
            for place in range(len(self.task.classes))
        ]
        table = pd.DataFrame(rows)
        if table.group.nunique() > 1:
            table = pd.concat([table, table.assign(group="all")])
        groups = table.groupby(["structure", "group"])
        # The false discovery rate counts a split that accepts nothing as right.
        return groups.mean().fillna({"bad among accepted": 0}).assign(cases=groups.size())

    def figures(self, row, place, size, interval, threshold, accepted, pooled):
        one, has_mask = self.structures[row][place], not np.isnan(threshold)
        true_size = float(self.truth.label[row, place, ["pixels", "mm2", "mL"].index(self.task.unit)])
        is_good = one.dice >= self.task.policy.accept.dice
        return {
            "structure": self.task.classes[place],
            "group": self.groups[row],
            "Dice": one.dice,
            "missed, own mask": one.missed(np.inf),
            "missed, one threshold": one.missed(pooled),
            "missed, per group": one.missed(threshold) if has_mask else np.nan,
            "threshold above 0": float(threshold > 0),
            "growth": one.possible(threshold) / one.own if one.own and has_mask else np.nan,
            "size covered": float(not (true_size < interval[0] or true_size > interval[1])),
            "size factor": (1 + interval[1]) / (1 + size),
            "bad": float(not is_good),
            "bad among accepted": float(not is_good) if accepted else np.nan,
            "good accepted": float(accepted) if is_good else np.nan,
        }

    def check(self, known, old, unknown, new, expected):
        calibration = mc.calibrate(
            self.task.policy,
            logits=(self.logits[row] for row in old),
            labels=(self.labels[row] for row in old),
            attributes=known.attributes,
            ids=known.ids,
            patient_ids=known.patient_ids,
        )
        decisions = mc.predict(calibration, logits=(self.logits[row] for row in new), attributes=unknown.attributes)
        for part, other in zip(decisions.results.structures, expected, strict=True):
            np.testing.assert_array_equal(part, other)
        for row, decision in zip(new, decisions, strict=True):
            for name, one, true in zip(self.task.classes, self.structures[row], self.masks[row], strict=True):
                if (possible := decision.possible[name]) is not None and one.true:
                    threshold = decision.structures[name]["possible_from"]
                    assert possible.sum() == one.possible(threshold)
                    assert (true & ~possible).sum() / one.true == one.missed(threshold)


def measure(policy, table, logits, labels, splits=200):
    """By structure and group, each figure's mean over the splits and its standard error."""
    measurement, rng = Measurement(policy, table, logits, labels), np.random.default_rng(0)
    each = pd.concat(measurement.split(rng, check=not split) for split in range(splits)).groupby(level=[0, 1])
    return each.mean(), each.sem()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path, help="its policy.yaml is measured, and must have `accept`")
    parser.add_argument("tables", type=Path, nargs="+", metavar="TABLE")
    parser.add_argument("--splits", type=int, default=200)
    args = parser.parse_args()
    table = read_tables(args.tables)
    labels = [label.numpy() for label in map(LoadImage(), table["mask"])]
    policy = as_policy(args.bundle / "policy.yaml")
    mean, error = measure(policy, table, logits_of(args.bundle, table.image), labels, args.splits)
    print((mean.map("{:.4f}".format) + error.map(" ±{:.4f}".format)).T.to_string())


if __name__ == "__main__":
    main()
