"""Constructed drafts. The more often a case's samples see a finding, the likelier its reference has one."""

import numpy as np

from monai_conformal import Draft

NORMAL, ABNORMAL = "The lungs are clear. No pneumothorax.", "There is a small left pneumothorax."


def worded(count, seed=0, **fields):
    random = np.random.default_rng(seed)
    return [
        Draft(
            f"{seed}-{number}",
            NORMAL,
            samples=tuple(ABNORMAL if draw < risk else NORMAL for draw in random.random(5)),
            reference=ABNORMAL if random.random() < risk else NORMAL,
            attributes={"sex": "FM"[number % 2]},
            **fields,
        )
        for number, risk in enumerate(random.beta(0.5, 0.8, count))
    ]


def scored(count, seed=0, **fields):
    """With a ready score. For men it is far less telling."""
    random = np.random.default_rng(seed)
    return [
        Draft(
            f"{seed}-{number}",
            NORMAL,
            score=score,
            aligned=bool(random.random() < (0.75 * score if number % 2 else score**0.5)),
            attributes={"sex": "FM"[number % 2]},
            **fields,
        )
        for number, score in enumerate(random.random(count).tolist())
    ]
