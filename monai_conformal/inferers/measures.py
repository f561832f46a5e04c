"""The three measures of uncertainty of Lu et al. (AAAI 2022)."""

import torch

MEASURES = ("uncertainty_max_probability", "uncertainty_variance", "uncertainty_entropy")


def uncertainty_measures(logits: torch.Tensor, passes: torch.Tensor, multilabel: bool) -> torch.Tensor:
    """1 − max p from a case's (classes,) logits; the variance and the entropy of the mean from (passes, classes)."""
    sampled = _distributions(passes, multilabel)
    return torch.stack(
        [
            (1 - _distributions(logits, multilabel).amax(dim=-1)).mean(),
            sampled.var(dim=0, correction=0).mean(),
            torch.special.entr(sampled.mean(dim=0)).mean(),
        ]
    )


def _distributions(logits: torch.Tensor, multilabel: bool) -> torch.Tensor:
    """A label, like a single output, is a choice between two classes."""
    logits = logits.cpu().double()
    if multilabel or logits.shape[-1] == 1:
        return torch.stack([logits, -logits], dim=-1).sigmoid()
    return logits.softmax(dim=-1)
