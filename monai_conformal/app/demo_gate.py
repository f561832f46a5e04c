"""The demo's gate, on simulated drafts. The shipped chest model is too weak to open a gate of its own."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monai_conformal.gate.drafts import Draft
from monai_conformal.gate.gate import calibrate_gate
from monai_conformal.gate.release import apply_gate, promise

_COUNT = 1000
_TEXTS = (
    "The lungs are clear.",
    "Small left pleural effusion.",
    "Moderate cardiomegaly.",
    "Right apical pneumothorax.",
)


def _simulated(random: np.random.Generator) -> list[Draft]:
    """A report writer that is wrong more often when its likelihood is low."""
    likelihoods = -random.exponential(0.6, _COUNT)
    said = random.integers(len(_TEXTS), size=_COUNT)
    is_wrong = random.logistic(size=_COUNT) < -4 - 4 * likelihoods
    true = (said + is_wrong * random.integers(1, len(_TEXTS), _COUNT)) % len(_TEXTS)
    return [
        Draft(str(row), _TEXTS[said[row]], likelihood=likelihoods[row].item(), reference=_TEXTS[true[row]])
        for row in range(_COUNT)
    ]


def gate_rows() -> Iterator[tuple[str, str]]:
    """Calibrate a gate with the default settings and apply it to new drafts. Gives headings and texts."""
    random = np.random.default_rng(0)
    gate, new = calibrate_gate({"fdr": 0.1}, _simulated(random)), _simulated(random)
    answers = list(zip(new, apply_gate(gate, [replace(draft, reference=None) for draft in new]), strict=True))
    released = [draft for draft, answer in answers if answer.released]

    def wrong(drafts: list[Draft]) -> str:
        return f"{sum(draft.text != draft.reference for draft in drafts) / len(drafts):.0%} of them are wrong"

    yield "No gate", f"There are {len(new):,} new drafts, and {wrong(new)}."
    yield "With the gate", f"{len(released):,} are released, and {wrong(released)}."
    yield "Guarantee", promise(gate)
    yield "Released", f'"{released[0].text}"'
    draft, answer = next((draft, answer) for draft, answer in answers if not answer.released)
    yield "Withheld", " ".join([f'"{draft.text}"', *answer.notes])
