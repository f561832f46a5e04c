"""The one test of whether scores that are taken for logits went through a softmax or a sigmoid."""

from collections.abc import Iterable

import torch
from torch import Tensor

from monai_conformal.errors import InputError

_TELLING_COUNT = 40  # so many logits in a row never lie between 0 and 1 by chance
_TELLING_HALF_COUNT = 3  # in half precision, one or two logits can be whole or sum to 1 by chance


class LogitGuard:
    """One score outside [0, 1] settles for good that they are logits, so a run never stops on a later case's values.

    Args:
        subject: how the error names the scores.
        remedy: what the error tells the user to do.
        is_declared: the user has said what the scores are, so nothing is checked.
    """

    def __init__(self, subject: str, remedy: str, is_declared: bool = False) -> None:
        self._subject, self._remedy = subject, remedy
        self.is_settled = is_declared
        self.count = 0
        self._sum_to_one = self._are_whole = True

    def check(self, rows: Tensor, extremes: Iterable[Tensor] | None = None) -> None:
        """Raise an `InputError` if these (cases, classes) scores, with those before them, are not logits.

        Args:
            extremes: the network's outputs when it is driven as far as it goes, read only if needed. They decide at
                the first case. Without them a sigmoid shows only after some cases.
        """
        if self.is_settled or not len(rows := rows[~rows.isnan().any(dim=1)]):
            return
        if _leave_unit_range(rows) or any(map(_leave_unit_range, extremes or ())):
            self.is_settled = True
            return
        self.count += rows.numel()
        is_half = rows.itemsize == 2
        slack = torch.finfo(rows.dtype).eps * (0.51 if is_half else 4)  # half precision is rounded only at the end
        self._sum_to_one &= rows.shape[1] > 1 and bool(((rows.double().sum(dim=1) - 1).abs() <= slack).all())
        self._are_whole &= rows.shape[1] == 1 and extremes is None and bool((rows == rows.round()).all())
        if (self._sum_to_one or self._are_whole) and (not is_half or self.count >= _TELLING_HALF_COUNT):
            raise self._refusal("sum to 1, as after a softmax" if self._sum_to_one else "are 0 or 1, as after argmax")
        if extremes is not None or self.count >= _TELLING_COUNT:
            raise self._refusal("never leave the range from 0 to 1, as after a sigmoid")

    def _refusal(self, sign: str) -> InputError:
        return InputError(f"{self._subject} {sign}, but logits are expected. {self._remedy}")


def _leave_unit_range(scores: Tensor) -> bool:
    return bool(((scores < 0) | (scores > 1)).any())
