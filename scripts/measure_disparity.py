#!/usr/bin/env python3
"""How much of an audit's coverage disparity is chance: the same figure with the groups shuffled among the patients.

It takes the policy's first groups and one row per patient. Each shuffle keeps the groups' sizes and the splits, and
breaks any tie between a group and its scores. Disparities are per pair of groups.

python scripts/measure_disparity.py skin/scores.csv skin.yaml

prepare_other_classes.py describes these two files. The disparity is the absolute difference in coverage between two
skin types, averaged over the 21 pairs (`per_pairs`), as in the code of Lu et al. (https://github.com/clu5/AAAI-22).
Their equation divides by the number of groups (`per_groups`), which gives three times as much for seven groups. Each
cell has the disparity at targets of 95%, 85% and 75%:

    method  their Table 3      within a split     types shuffled     of the mean coverages
    naive   0.009 0.030 0.046  0.031 0.051 0.053  0.027 0.043 0.054  0.024 0.041 0.032
    APS     0.007 0.021 0.037  0.029 0.043 0.053  0.027 0.042 0.054  0.021 0.030 0.038
    RAPS    0.008 0.023 0.035  0.032 0.043 0.051  0.027 0.042 0.054  0.026 0.028 0.036
    GAPS    0.011 0.031 0.036  0.035 0.061 0.074  0.033 0.061 0.076  0.008 0.007 0.010

`evaluate` reports the disparity within a split, and nearly all of it is sampling noise. The twelve permutation p-values
lie between 0.05 and 0.72, so the data show no difference between the types, and are too few to exclude one. GAPS looks
worst within a split, because each threshold rests on one type's calibration half, about 35 patients for type 6. Its
guarantee is about the mean over calibrations, and there it is the most even.

No column is quite the paper's figure. Its notebook averages each type's coverage over five trained models before it
takes the differences. The notebook's saved output also differs from Table 3: it has 0.021, 0.030 and 0.043 for APS, and
0.020, 0.023 and 0.036 for GAPS.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

from monai_conformal.audit.methods import DISPARITY_ALPHAS, Comparison
from monai_conformal.audit.splits import Cohort
from monai_conformal.calibration.api import labelled_cases
from monai_conformal.stats.metrics import disparity
from monai_conformal.tables.table import read_table
from monai_conformal.tasks import as_policy


def disparities(cohort: Cohort, index: torch.Tensor, splits: int) -> dict[tuple[str, float], float]:
    """Per method and α, the mean over the splits, when `index` has each row's group."""
    comparison = Comparison(cohort, cohort.task, replace(cohort.views[0], index=index), all_rows=False)
    if len(comparison.shown) < 2:
        raise SystemExit("Fewer than two groups are large enough to compare. Give a policy with wider groups.")
    results = [dict(comparison.split(place)) for place in cohort.places(splits, seed=0)]
    means = {}
    for method in results[0]:
        for alpha in DISPARITY_ALPHAS:
            per_split = [result[method]["coverage"][:-1, comparison.alphas.index(alpha)] for result in results]
            means[method, alpha] = float(torch.stack([disparity(row, "pairs") for row in per_split]).mean())
    return means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scores", type=Path)
    parser.add_argument("policy", type=Path)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--shuffles", type=int, default=99)
    args = parser.parse_args()
    cohort = Cohort(*labelled_cases(read_table(args.scores), as_policy(args.policy)), by=())
    index, rows = cohort.views[0].index, cohort.chosen.nonzero()[:, 0]
    generator = torch.Generator().manual_seed(1)  # not the splits' seed, whose first order it would repeat
    orders = (rows[torch.randperm(len(rows), generator=generator)] for _ in range(args.shuffles))
    shuffled = [disparities(cohort, index.index_put((rows,), index[order]), args.splits) for order in orders]
    print("method coverage observed shuffled p")
    for (method, alpha), observed in disparities(cohort, index, args.splits).items():
        chance = torch.tensor([each[method, alpha] for each in shuffled], dtype=torch.float64)
        p = (1 + (chance >= observed).sum()) / (1 + len(chance))
        print(f"{method} {1 - alpha:.0%} {observed:.3f} {chance.mean():.3f} {p:.2f}")


if __name__ == "__main__":
    main()
