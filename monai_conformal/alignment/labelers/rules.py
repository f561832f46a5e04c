"""The default labeler: written rules, no weights. In doubt a finding counts as asserted, never as denied."""

from collections.abc import Sequence
from functools import lru_cache

from monai_conformal.alignment.labelers.labels import NO_FINDING, Labels
from monai_conformal.alignment.labelers.phrases import CHRONIC, OTHER
from monai_conformal.alignment.labelers.scope import read_sentence
from monai_conformal.alignment.labelers.sentences import sentences

_LONGEST_CACHED = 400  # characters; with the number of entries this bounds the cache's memory
_cached = lru_cache(maxsize=2**16)(read_sentence)


class RuleLabeler:
    """Labels English chest reports. Needs no download."""

    def __init__(self, strict: bool = False) -> None:
        self.fingerprint = "strict_rules-1" if strict else "rules-1"
        self._harmless = {"Support Devices", NO_FINDING} | (set() if strict else {CHRONIC})

    def __call__(self, reports: Sequence[str]) -> list[Labels]:
        labels = {report: _label(report, self._harmless) for report in set(reports)}
        return [labels[report] for report in reports]


def _label(report: str, harmless: set[str]) -> Labels:
    read = [(_cached if len(text) <= _LONGEST_CACHED else read_sentence)(text) for text in sentences(report)]
    positive = frozenset[str]().union(*(labels.positive for labels in read))
    uncertain = frozenset[str]().union(*(labels.uncertain for labels in read)) - positive
    if (positive | uncertain) - harmless:
        positive -= {NO_FINDING}
    elif positive - {CHRONIC}:
        positive |= {NO_FINDING}
    return Labels(positive - {OTHER, CHRONIC}, uncertain - {OTHER, CHRONIC})
