import numpy as np

from scripts.bench.accelerator import agree


def test_the_logits_of_other_images_do_not_pass_for_agreement():
    logits = np.arange(5) + np.random.default_rng(0).normal(0, 0.01, (50, 5))
    assert agree(logits, 1.01 * logits)
    assert not agree(logits, logits[::-1])
