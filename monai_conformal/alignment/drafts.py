"""A generated draft, with all that the gate may know about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_CHARACTERS = 20_000
MAX_SAMPLES = 50


@dataclass(frozen=True, slots=True)
class Draft:
    """One case's draft. Only `id` and `text` are required.

    Attributes:
        samples: other drafts for the same case.
        likelihood: the mean log probability of the draft's tokens.
        features: further numbers that may tell a good draft from a bad one.
        score: a ready prediction of alignment, higher is better. Then nothing is fitted.
        drafter: the fingerprint of what wrote it.
        attributes: what the gate's policy groups by.
        findings: the classifier's decision on the same case, such as `{"pneumothorax": "ruled_out"}`.
        confidence: that decision's confidence word.
        calibration: the id of the calibration that made that decision.
        reference: the true report. Only calibration reads it.
        aligned: whether the draft is good, in place of comparing it with a reference.
    """

    id: str
    text: str
    samples: tuple[str, ...] = ()
    likelihood: float | None = None
    features: Mapping[str, float] = field(default_factory=dict)
    score: float | None = None
    drafter: str = ""
    patient_id: str = ""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    findings: Mapping[str, str] = field(default_factory=dict)
    confidence: str = ""
    calibration: str = ""
    reference: str | None = None
    aligned: bool | None = None
