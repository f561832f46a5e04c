import pytest
import torch

from monai_conformal.stats.metrics import disparity, share_by_group


def test_an_empty_group_has_no_share_and_no_part_in_the_disparity():
    shares = share_by_group(torch.tensor([1, 1, 1, 0, 0, 1]), torch.tensor([0, 0, 1, 1, 3, 4]), 5)
    assert shares.tolist() == pytest.approx([1, 0.5, float("nan"), 0, 1], nan_ok=True)
    differences = 0.5 + 1 + 0 + 0.5 + 0.5 + 1
    assert float(disparity(shares, "groups")) == pytest.approx(differences / 4)
    assert float(disparity(shares, "pairs")) == pytest.approx(differences / 6)
