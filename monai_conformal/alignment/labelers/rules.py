"""The default labeler: written rules, no weights. In doubt a finding counts as asserted, never as denied."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from monai_conformal.alignment.labelers.labels import NO_FINDING, Labels
from monai_conformal.alignment.labelers.phrases import CUES, FINDINGS
from monai_conformal.alignment.labelers.sentences import sentences

_WORD = re.compile(r"[^\W_]{1,40}|[,:/?]|(?<= )[-–—](?= )")
_PATTERNS = [*FINDINGS, *CUES]
_PHRASE = re.compile("(?<![^ ])(?:" + "|".join(f"({pattern})" for _, pattern in _PATTERNS) + ")(?![^ ])")
_LONGEST_CACHED = 400  # characters; with the number of entries this bounds the cache's memory


class RuleLabeler:
    """Labels English chest reports. Needs no download."""

    fingerprint = "rules-1"

    def __call__(self, reports: Sequence[str]) -> list[Labels]:
        return [_label(report) for report in reports]


def _label(report: str) -> Labels:
    read = [(_cached if len(text) <= _LONGEST_CACHED else _read)(text) for text in sentences(report)]
    positive = frozenset[str]().union(*(labels.positive for labels in read))
    uncertain = frozenset[str]().union(*(labels.uncertain for labels in read)) - positive
    if read and (positive | uncertain) <= {"Support Devices"}:
        positive |= {NO_FINDING}
    return Labels(positive, uncertain)


class _Phrase(NamedTuple):
    kind: str
    label: str | None


def _read(sentence: str) -> Labels:
    positive, uncertain = set(), set()
    state = "yes"
    for found in _PHRASE.finditer(" ".join(_WORD.findall(sentence))):
        index = (found.lastindex or 1) - 1
        name = _PATTERNS[index][0]
        if index < len(FINDINGS):
            if name and state != "no":
                (positive if state == "yes" else uncertain).add(name)
        elif name in ("no", "maybe"):
            state = name
        elif name in ("stop", "detail", "link", "still"):
            state = "yes"
    return Labels(frozenset(positive), frozenset(uncertain))


_cached = lru_cache(maxsize=2**16)(_read)
