"""The default labeler: written rules, no weights. In doubt a finding counts as asserted, never as denied."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from monai_conformal.gate.labelers.base import NO_FINDING, NO_LABELS, ReportLabels
from monai_conformal.gate.labelers.negation import may_go_on, phrases_of, read_sentence
from monai_conformal.gate.labelers.phrases import (
    CHEST,
    CHRONIC,
    ENGLISH,
    ENGLISH_ENDINGS,
    FAILURE,
    FOREIGN,
    OTHER,
    OTHER_BODY_PARTS,
)
from monai_conformal.gate.labelers.sentences import cached_if_short, sentences

FINGERPRINT = "legibility-1"

_WORD = re.compile(r"[^\W\d_]{1,40}")
_FAILURE = re.compile(rf"(?<![^ ])(?:{FAILURE})(?![^ ])")
_NOT_LATIN = re.compile(r"[^\W\d_\x00-\u024f]{2}")
# A template's slot that was never filled. A tokenizer's "<unk>" is none: ordinary drafts have it for numbers.
_GAP = re.compile(r"\{\w{1,40}\}|\[[a-z ]{2,40}[/|][a-z /|]{2,80}\]")
_EVERYDAY_WORD = re.compile(r"lines?|port|tip|pump|tubes?|mass(?:es)?|collapsed?|drains?|infections?|lesions?")
_VERDICT = re.compile(r"(?:normal|clear|intact|unremarkable)$")  # anything can be "not clear"
_ANY_ORGAN = re.compile(
    r"fractur\w+|fx|mass(?:es)?|lesions?|tumou?rs?|o?edema|ha?emorrhage|dislocat\w+|cancer|effusions?"
)
_NOTHING_WRONG = re.compile(
    r"\b(?:no|without|negative for) (?:\w+ ){0,3}(?:acute|active|significant|focal|abnormal) (?:\w+ )?"
    r"(?:findings?|abnormalit\w+|disease|process)\b|^(?:no (?:findings?|abnormalit\w+)(?: is| are)?(?: seen"
    r"| detected| identified)?|nad"
    r"|(?:normal|negative|unremarkable) (?:study|exam|examination|radiograph|film|x ray|appearances?|findings))$"
)
_QUESTION = re.compile(r"(?:is|are|was|were|does|do) (?:there|the|this)\b")
_BARE_NORMAL = re.compile(r"normal|negative|unremarkable|within normal limits")
_ADJECTIVE = (
    r"(?:small|large|tiny|mild|moderate|new|left|right|bilateral|acute|focal|significant|definite|pleural|sided)"
)
_OPEN_END = re.compile(
    r"(?:(?:^| )(?:is|are|was|were|has|have|be|been|no|not|the|an?|any|of|with|without|and|or|but|however|in|at|there"
    r"|such as|including|shows?|demonstrates?|reveals?|appears?"
    r"|(?:is|are|been) (?:(?:mild|moderate|slight|marked|severe|gross)ly|interval))"
    rf"|^tip|(?:^|(?:^| )(?:an?|no|of|with|and) ){_ADJECTIVE}(?: {_ADJECTIVE}){{0,3}}|[,:]) ?$"
)
_LONG_FINDINGS = ("pneumothorax", "pneumonia", "effusion", "consolidation", "atelectasis", "cardiomegaly", "opacity")
_LONGEST_STUMP = 8  # words. In a longer sentence, a stray word before the full stop is a slip of dictation
_ENDED = re.compile(r"[.!?][\s\"')\]*]*$")


class _Sentence(NamedTuple):
    words: int
    known: int
    is_alien: bool  # a failure, a gap, or another language
    tells: bool  # of a finding, or that something is normal
    on_chest: bool
    on_other_part: bool


@cached_if_short
def is_legible(report: str) -> bool:
    texts = sentences(report)
    read = list(map(_read, texts))
    if not read or any(sentence.is_alien for sentence in read):
        return False
    if len(texts) == 1 and _BARE_NORMAL.fullmatch(texts[0]):
        return bool(_ENDED.search(report[-20:])) or "\n" in report.strip() or ":" in report
    is_finished = _ENDED.search(report[-20:]) and read[-1].words > _LONGEST_STUMP
    is_cut_off = not is_finished and _is_cut_off(texts[-1][-80:])
    is_english = 2 * sum(sentence.known for sentence in read) > sum(sentence.words for sentence in read)
    is_elsewhere = any(one.on_other_part for one in read) and not any(one.on_chest for one in read)
    tells = any(one.tells for one in read) or (_BARE_NORMAL.fullmatch(texts[-1]) and any(one.on_chest for one in read))
    return is_english and not is_cut_off and not is_elsewhere and bool(tells)


@cached_if_short
def _is_cut_off(end: str) -> bool:
    last = end.rpartition(" ")[2]
    is_half_word = len(last) > 3 and any(word.startswith(last) and word != last for word in _LONG_FINDINGS)
    return bool(_OPEN_END.search(end.replace("-", " "))) or (is_half_word and not _is_english(last))


@cached_if_short
def _read(sentence: str) -> _Sentence:
    words, phrases = _WORD.findall(sentence), phrases_of(sentence)
    line = " ".join(words)
    findings = [phrase.words for phrase in phrases if phrase.label and not _VERDICT.search(phrase.words)]
    named = {word for finding in findings for word in finding.split()}
    stems = {*words, *(word.removesuffix("s") for word in words)}
    known = sum(word in named or _is_english(word) for word in words)
    is_foreign = _NOT_LATIN.search(sentence) or not FOREIGN.isdisjoint(words) or (len(words) > 3 and not known)
    has_organ = not CHEST.isdisjoint(stems)
    # "Line" or "mass" is a finding only among the words of a report.
    has_finding = any(has_organ or known == len(words) or not _EVERYDAY_WORD.fullmatch(one) for one in findings)
    calls_normal = has_organ and any(phrase.kind in ("no", "normal") for phrase in phrases)
    is_statement = 2 * known > len(words) and not _QUESTION.match(line)
    return _Sentence(
        words=len(words),
        known=known,
        is_alien=bool(is_foreign or _FAILURE.search(line) or _GAP.search(sentence)),
        tells=is_statement and bool(has_finding or calls_normal or _NOTHING_WRONG.search(line)),
        on_chest=has_organ or any(not _ANY_ORGAN.fullmatch(finding) for finding in findings),
        on_other_part=not OTHER_BODY_PARTS.isdisjoint(stems),
    )


def _is_english(word: str) -> bool:
    stems = (word, word.removesuffix("s"), word.removesuffix("es"))
    return not ENGLISH.isdisjoint(stems) or word.endswith(ENGLISH_ENDINGS)


EARLIER_FINGERPRINTS = ("rules-1", "strict_rules-1")


class RuleLabeler:
    """Labels English chest reports, and gives any other text no label. Needs no download."""

    def __init__(self, strict: bool = False) -> None:
        self.fingerprint = "strict_rules-2" if strict else "rules-2"
        self._harmless = {"Support Devices", NO_FINDING} | (set() if strict else {CHRONIC})

    def __call__(self, reports: Sequence[str]) -> list[ReportLabels]:
        labels = {report: self.mentions(report) if is_legible(report) else NO_LABELS for report in set(reports)}
        return [labels[report] for report in reports]

    def mentions(self, text: str) -> ReportLabels:
        """What the known words say, even in a text that is no whole report."""
        texts = sentences(text)
        read = [read_sentence(sentence, _sequel(texts[at + 1 : at + 3])) for at, sentence in enumerate(texts)]
        positive = frozenset[str]().union(*(labels.positive for labels in read))
        uncertain = frozenset[str]().union(*(labels.uncertain for labels in read)) - positive
        if (positive | uncertain) - self._harmless:
            positive -= {NO_FINDING}
        elif positive - {CHRONIC}:
            positive |= {NO_FINDING}
        return ReportLabels(positive - {OTHER, CHRONIC}, uncertain - {OTHER, CHRONIC})


def _sequel(texts: Sequence[str]) -> str:
    return " , ".join(takewhile(may_go_on, texts))
