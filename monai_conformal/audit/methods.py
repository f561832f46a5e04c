"""Naive, APS, RAPS and GAPS side by side, over a range of α (Lu et al., 2022).

Methods are compared by the policy's groups, or else by the first `by`. An ordinal task has only APS and GAPS, and a
multi-label task has no comparison.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from monai_conformal.audit.rates import QUANTILES, Record, disparities, number
from monai_conformal.audit.splits import Cohort, Partition
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.progress import Progress
from monai_conformal.stats.ranks import tail_rank
from monai_conformal.stats.sets import SetRule, class_scores, log_probabilities
from monai_conformal.stats.tuning import fit_temperature
from monai_conformal.tables.groups import group_name
from monai_conformal.tasks.class_policy import ClassPolicy
from monai_conformal.tasks.classification import Multiclass

DISPARITY_ALPHAS = (0.05, 0.15, 0.25)
FEWEST_PATIENTS = 40  # in a smaller group, half of them give a coverage that is mostly noise
_ALPHAS = (0.01, 0.025, 0.1, 0.2, 0.3, *DISPARITY_ALPHAS)
_MOST_FINDINGS = 4


@dataclass(frozen=True)
class _Scores:
    """Per case: its true class's score, and the thresholds from which its set holds a class."""

    own: Tensor
    covered_from: Tensor
    ascending: Tensor
    finding_from: Tensor

    @classmethod
    def of(cls, rule: SetRule, log_p: Tensor, u: Tensor, labels: Tensor, members: Tensor) -> "_Scores":
        scores = class_scores(rule, log_p, u)
        top = log_p == log_p.amax(dim=1, keepdim=True)
        if rule.kind == "ordinal":
            top &= top.cumsum(dim=1) == 1
        joins = scores.masked_fill(top, -torch.inf)
        finding_from = joins.new_empty(len(joins), len(members))
        for finding, inside in enumerate(members):
            finding_from[:, finding] = joins[:, inside].amin(dim=1)
        own, covered_from = (each.gather(1, labels[:, None]) for each in (scores, joins))
        return cls(own[:, 0], covered_from, joins.sort(dim=1).values, finding_from)


class Comparison:
    """Every class is scored once, so that a further α or split costs only comparisons."""

    def __init__(self, cohort: Cohort, task: Multiclass, view: Partition, all_rows: bool) -> None:
        self.policy = policy = task.policy
        logits = cohort.cases.evidence
        self.rows = (~task.unscored(logits) & cohort.truth.is_labelled & (cohort.chosen | all_rows)).nonzero()[:, 0]
        self.logits, self.labels = logits[self.rows], cohort.truth.label[self.rows]
        self.u, self.index, self.view = task.boundary(logits, cohort.cases.ids)[self.rows], view.index[self.rows], view
        self.alphas = sorted({*_ALPHAS, policy.alpha})
        self.findings = dict(list(task.findings.items())[:_MOST_FINDINGS])
        self.members = task.members[:_MOST_FINDINGS]
        self.critical = self.members.T[self.labels]
        sizes = torch.bincount(view.index[cohort.chosen], minlength=len(view.groups))
        self.shown = (sizes >= FEWEST_PATIENTS).nonzero()[:, 0].tolist() if view.attributes else []
        has_grades = task.rule.kind == "ordinal"
        self.aps = self._scores(task.rule if has_grades else SetRule("aps"))
        # Parameters tuned on this table would leak into its test halves.
        tuned = "auto" in (policy.raps_lambda, policy.raps_k_reg)
        self.raps_rule = SetRule("aps", *((0.01, 1) if tuned else (policy.raps_lambda, policy.raps_k_reg)))  # type: ignore[arg-type]
        self.raps = None if has_grades else self._scores(self.raps_rule)
        self.own = _method_of(policy, has_grades)
        self.lac = self._scores(SetRule("lac")) if self.own == "own" and policy.method != "raps" else None

    def _scores(self, rule: SetRule, temperature: float = 1.0) -> _Scores:
        return _Scores.of(rule, log_probabilities(self.logits, temperature), self.u, self.labels, self.members)

    def split(self, place: Tensor) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Per method, each figure as (groups and everyone, alphas)."""
        place = place[self.rows]
        old, new = place < 0.5, (place >= 0.5).nonzero()[:, 0]
        if self.raps:
            tuning = place < 0.5 * self.policy.tuning_share
            naive = self._scores(
                SetRule("lac"), fit_temperature(self.logits[tuning], self.labels[tuning]) if tuning.any() else 1
            )
            yield "naive", self._figures(naive, new, self._thresholds(naive.own[old & ~tuning]))
        yield "aps", self._figures(self.aps, new, self._thresholds(self.aps.own[old]))
        if self.raps:
            yield "raps", self._figures(self.raps, new, self._thresholds(self.raps.own[old]))
        if self.view.attributes:
            yield "gaps", self._by_group(self.aps, old, new)
        if self.own == "own" and (scores := self.lac or self.raps):
            pooled = not self.policy.groups
            yield (
                "own",
                self._figures(scores, new, self._thresholds(scores.own[old]))
                if pooled
                else self._by_group(scores, old, new),
            )

    def _by_group(self, scores: _Scores, old: Tensor, new: Tensor) -> dict[str, Tensor]:
        each = [self._thresholds(scores.own[old & (self.index == n)]) for n in range(len(self.view.groups))]
        return self._figures(scores, new, torch.stack(each)[self.index[new]])

    def _thresholds(self, own: Tensor) -> Tensor:
        ordered = torch.cat([own.sort().values, own.new_tensor([torch.inf])])
        return ordered[[len(own) - tail_rank(len(own), alpha, self.policy.confidence) for alpha in self.alphas]]

    def _figures(self, scores: _Scores, new: Tensor, thresholds: Tensor) -> dict[str, Tensor]:
        thresholds, index = thresholds.expand(len(new), -1).contiguous(), self.index[new]

        def mean(values: Tensor, among: Tensor | slice = slice(None)) -> Tensor:
            groups = len(self.view.groups)
            sums = thresholds.new_zeros(groups, len(self.alphas)).index_add_(0, index[among], values[among].double())
            cases = torch.bincount(index[among], minlength=groups)[:, None]
            return torch.cat([sums[self.shown] / cases[self.shown], sums.sum(dim=0, keepdim=True) / cases.sum()])

        covered = scores.covered_from[new] <= thresholds
        sizes = torch.searchsorted(scores.ascending[new], thresholds, right=True)
        figures = {"coverage": mean(covered), "set_size": mean(sizes)}
        for n, critical in enumerate(self.critical[new].T):
            figures[f"rule_in {n}"] = mean(covered, critical)
            figures[f"rule_out {n}"] = mean(scores.finding_from[new, n, None] > thresholds, ~critical)
        return figures


def _method_of(policy: ClassPolicy, has_grades: bool) -> str:
    """Which of the compared methods is the policy's. If none is, it gets a column of its own."""
    if has_grades or policy.method in ("aps", "gaps"):
        return "gaps" if policy.groups else "aps"
    if policy.groups or (policy.method != "raps" and policy.temperature != "auto"):
        return "own"
    return "raps" if policy.method == "raps" else "naive"


def compare_methods(
    cohort: Cohort, calibration: Calibration, view: Partition, splits: int, seed: int, progress: Progress
) -> Record | None:
    """None for a task that promises nothing of a set of classes."""
    if not (isinstance(task := calibration.task, Multiclass) and task.set_promise and cohort.truth.is_labelled.any()):
        return None
    comparison = Comparison(cohort, task, view, calibration.unit == "images")
    results = [dict(comparison.split(place)) for place in progress(cohort.places(splits, seed), "Comparing", splits)]
    names = [*(group_name(view.groups[n]) for n in comparison.shown), group_name({})]
    policy = task.policy
    own = comparison.alphas.index(policy.alpha)

    def curves(per_split: Tensor) -> Record:
        """Per group: the mean at each α, and the 5, 25, 50, 75 and 95% points of the splits at the policy's α."""
        means, spread = per_split.nanmean(dim=0), per_split[:, :, own].nanquantile(QUANTILES, dim=0).T
        return {
            name: {"mean": [*map(number, mean)], "quantiles": [*map(number, points)]}
            for name, mean, points in zip(names, means, spread, strict=True)
        }

    def of_method(method: str) -> Record:
        figures = {key: torch.stack([result[method][key] for result in results]) for key in results[0][method]}
        apart = {
            str(alpha): {
                key: disparities(figures[key][:, :-1, comparison.alphas.index(alpha)])
                for key in ("coverage", "set_size")
            }
            for alpha in (DISPARITY_ALPHAS if len(comparison.shown) > 1 else ())
        }
        of_findings = {
            name: {f"{way}_accuracy": curves(figures[f"{way} {n}"]) for way in ("rule_in", "rule_out")}
            for n, name in enumerate(comparison.findings)
        }
        sets = {key: curves(figures[key]) for key in ("coverage", "set_size")}
        return sets | {"disparity": apart, "findings": of_findings}

    return {
        "attributes": view.attributes,
        "own_method": comparison.own,
        # The comparison has no threshold per class, takes one attribute of several, and tunes only the naive method.
        "is_exactly_own": not (policy.per_class or len(policy.cells(dict.fromkeys(policy.attributes, ""))) > 1)
        and (comparison.own == "naive" or (policy.temperature == 1 and not policy.needs_tuning)),
        "alphas": comparison.alphas,
        "groups": names,
        "small_groups": len(view.groups) - len(comparison.shown) if view.attributes else 0,
        "raps": {"lambda": comparison.raps_rule.raps_lambda, "k_reg": comparison.raps_rule.raps_k_reg},
        "methods": {method: of_method(method) for method in results[0]},
    }
