"""Temperature scaling and the choice of RAPS's parameters. They must never see the cases that set a threshold."""

from math import exp, log

from torch import Tensor

from monai_conformal.stats.ranks import tail_rank
from monai_conformal.stats.sets import SetRule, kth_smallest, log_probabilities, prediction_sets, true_class_scores

_LAMBDAS = (0.001, 0.01, 0.1, 0.2, 0.5)
_TEMPERATURE_RANGE = 100


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The temperature under which the labels are most likely (Guo et al., 2017)."""
    from scipy.optimize import minimize_scalar  # slow to import

    def loss(log_temperature: float) -> float:
        own = log_probabilities(logits, exp(log_temperature)).gather(1, labels[:, None])
        return -float(own.nan_to_num(neginf=0).mean())  # no temperature changes a probability of zero

    bound = log(_TEMPERATURE_RANGE)
    return float(f"{exp(minimize_scalar(loss, bounds=(-bound, bound), method='bounded').x):.4g}")


def tune_raps(
    log_p: Tensor, labels: Tensor, u: Tensor, alpha: float, raps_lambda: float | None, k_reg: int | None
) -> SetRule:
    """Fill in what is None: k_reg as the smallest fixed size that covers, and λ as what gives the smallest sets."""
    k = min(len(labels), len(labels) + 1 - tail_rank(len(labels), alpha))
    if k_reg is None:
        k_reg = int((1 + (log_p > log_p.gather(1, labels[:, None])).sum(dim=1)).kthvalue(k).values)

    def total_size(rule: SetRule) -> int:
        threshold = kth_smallest(true_class_scores(rule, log_p, labels, u), k)
        return int(prediction_sets(rule, log_p, u.new_tensor(threshold).expand(len(u), 2), u).sum())

    candidates = _LAMBDAS if raps_lambda is None else (raps_lambda,)
    return min((SetRule("aps", candidate, k_reg) for candidate in candidates), key=total_size)
