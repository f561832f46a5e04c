"""Decides which findings of one sentence are asserted, doubted or denied."""

import re
from itertools import pairwise, takewhile
from typing import NamedTuple

from monai_conformal.alignment.labelers.labels import NO_FINDING, Labels
from monai_conformal.alignment.labelers.phrases import BEFORE_GONE, CUES, FINDINGS, IN_DENIED_LIST

_WORD = re.compile(r"[^\W_]{1,40}|[,:/?]|(?<= )-(?= )")
_MEANINGS = [*(("finding", label) for label, _ in FINDINGS), *((kind, None) for kind, _ in CUES), ("noun", None)]
_PHRASE = re.compile(
    "(?<![^ ])(?:" + "|".join(f"({pattern})" for _, pattern in [*FINDINGS, *CUES]) + "|([^ ]+))(?![^ ])"
)
_REACH = 30  # phrases that a cue may be from its finding. It keeps the time linear
_ASSERTED, _DOUBTED, _DENIED = "asserted", "doubted", "denied"
_ITEM_ENDS = ("and", "or", "finding", "noun", "summary")
_WHOLE_STATEMENT = re.compile(r" (?:enlarged|widened|large)$")


class _Phrase(NamedTuple):
    kind: str  # "finding", a kind of cue, or "noun" for an unknown word
    label: str | None
    words: str


def read_sentence(sentence: str) -> Labels:
    """No Finding here means only that the sentence denies something or calls it normal."""
    found = _PHRASE.finditer(" ".join(_WORD.findall(sentence)))
    phrases = [_Phrase(*_MEANINGS[(match.lastindex or 0) - 1], match[0]) for match in found]
    labels: dict[str, set[str]] = {_ASSERTED: set(), _DOUBTED: set(), _DENIED: set()}
    for at, phrase in enumerate(phrases):
        if phrase.label:
            stance = _stance(phrase, phrases[max(0, at - _REACH) : at], phrases[at + 1 : at + _REACH])
            labels[stance].add(phrase.label)
    if labels[_DENIED] or any(phrase.kind in ("no", "normal") for phrase in phrases):
        labels[_ASSERTED].add(NO_FINDING)
    return Labels(frozenset(labels[_ASSERTED]), frozenset(labels[_DOUBTED]))


def _stance(finding: _Phrase, before: list[_Phrase], after: list[_Phrase]) -> str:
    inside = finding.words.split()
    if "not" in inside or "no" in inside:  # "the heart is not enlarged"
        return _DENIED
    if _denied_before(finding, before, after) or _denied_after(before, after):
        return _DOUBTED if _taken_back(after) else _DENIED
    if finding.label == "Support Devices" or inside[0].startswith("scar"):
        return _ASSERTED  # a hedge here is about where a tube lies, or what a shadow is made of
    borderline = "borderline" in inside and "enlarged" not in inside
    if "may" in inside or borderline or finding.words == "congestion" or _hedged(before, after):
        return _DOUBTED
    return _DOUBTED if finding.label != "Lung Opacity" and _one_of_two(before, after) else _ASSERTED


def _kinds(phrases: list[_Phrase]) -> list[str]:
    return [phrase.kind for phrase in phrases]


def _after_last(kinds: list[str], *wanted: str) -> int:
    return next((at for at in range(len(kinds), 0, -1) if kinds[at - 1] in wanted), 0)


def _denied_before(finding: _Phrase, before: list[_Phrase], after: list[_Phrase]) -> bool:
    start = _after_last(_kinds(before), "no", "ended", "stop", "still")
    if not start or before[start - 1].kind in ("stop", "still") or _WHOLE_STATEMENT.search(finding.words):
        return False
    # Denied lists often hold "large" or "new", but hardly ever name a side.
    cue = before[start - 1]
    between = ["size" if phrase.words in ("left", "right") else phrase.kind for phrase in before[start:]]
    if cue.words == "removal of" and finding.label != "Support Devices":
        return False
    if cue.kind == "ended":
        between = [kind for kind in between if kind not in ("place", "size", "side") or "finding" in between]
        if "finding" in between and "," in (phrase.words for phrase in before[start:]):
            return False
    if finding.label == "Pneumothorax" and _described_anew(before[start:]):
        return False
    implied = _after_last(between, "to_suggest", "implies")
    if implied:
        # "No opacity to suggest pneumonia" denies it. "No lung markings, consistent with pneumothorax" does not.
        *signs, cue_kind = between[:implied]
        denied_sign = signs[-1:] in (["finding"], ["summary"]) and "and" not in signs
        if _begins_statement(signs) or not (cue_kind == "to_suggest" or denied_sign):
            return False
        between = between[implied:]
    return _in_denied_list(between, _kinds(after))


def _described_anew(between: list[_Phrase]) -> bool:
    """Whether a later item has an adjective that a denial would not use: "no effusion, subtle pneumothorax"."""
    start = _after_last(_kinds(between), "and", "or", "finding", "summary", "to_suggest")
    if not start or between[start - 1].kind in ("or", "to_suggest"):
        return False
    return not all(re.fullmatch(IN_DENIED_LIST, phrase.words) for phrase in between[start:])


def _in_denied_list(between: list[str], ahead: list[str]) -> bool:
    """A denial reaches over a list of bare findings, and stops at whatever could begin a statement."""
    start = _after_last(between, *_ITEM_ENDS)
    earlier, item = between[:start], set(between[start:])
    if {"verb", "link", "maybe", "gone", "normal", "open"} & set(between) or item & {"place", "stays"}:
        return False
    if _begins_statement(earlier):
        return False
    if not earlier or earlier[-1] == "or":
        return True
    if "size" in item:
        return False
    if "or" in takewhile(lambda kind: kind in (*_ITEM_ENDS, "plain", "side"), ahead):
        return True
    if ("finding", "or") in pairwise(earlier) and "finding" in earlier[_after_last(earlier, "or") :]:
        return False  # "or" has closed the list
    if "side" in item or "summary" in earlier or "place" in earlier:
        return False
    if earlier[-1] == "noun" and ("or" in earlier or "and" not in earlier) and not {"stays", "still"} & set(ahead[:2]):
        return True  # the unknown word is part of this item: "no suspicious bone lesion"
    return not _has_predicate(ahead, short_list=earlier.count("and") == 1 and earlier.count("finding") <= 1)


def _begins_statement(kinds: list[str]) -> bool:
    """Whether an earlier item has left the denial, as in "no effusion, small nodule or mass"."""
    return any(first in ("and", "finding") and second in ("size", "stays") for first, second in pairwise(kinds))


def _has_predicate(ahead: list[str], short_list: bool) -> bool:
    """Whether the finding is a subject, as in "no effusion, pneumothorax is unchanged"."""
    if short_list and ahead[:1] in (["verb"], ["plain"]):
        return True
    rest = [kind for kind in ahead if kind not in ("verb", "plain", "and")]
    return bool(rest) and rest[0] in ("stays", "still", "size", "side", "place", "open", "link", "stop")


def _denied_after(before: list[_Phrase], after: list[_Phrase]) -> bool:
    """Whether the finding is the subject of "has resolved", or follows an opening "resolved"."""
    opening = [phrase.words for phrase in before if phrase.kind not in ("side", "plain", "size")]
    if opening == ["resolved"] and not {"size", "stays"} & set(_kinds(before)):
        return True
    kinds = _kinds(after)
    if "gone" not in kinds:
        return False
    between = after[: kinds.index("gone")]
    words = [phrase.words for phrase in between]
    if {"and", "or", "finding"} & set(_kinds(between)):
        # One verdict covers a list only under a plural verb: "A and B have resolved".
        verbs = [phrase.words for phrase in between if phrase.kind == "verb"]
        if "and" not in words or verbs not in (["have"], ["are"], ["were"]) or {"verb", "stays"} & set(_kinds(before)):
            return False
        words = words[words.index(verbs[0]) :]
        if "finding" not in _kinds(between) or between[0].kind in ("stays", "verb", "link", "plain"):
            return False
    return all(re.fullmatch(BEFORE_GONE, word) for word in words)


def _taken_back(after: list[_Phrase]) -> bool:
    """Whether a clause without a finding of its own follows: "none on the right, but a small one on the left"."""
    if after and after[0].words in ("enlarged", "increased", "worsened", "grew"):
        return True
    kinds = _kinds(after)
    turn = next((at for at, kind in enumerate(kinds) if kind in ("stop", "and")), len(kinds))
    clause = after[turn:]
    if {"finding", "no", "gone"} & set(kinds[turn:]):
        return False
    words = {phrase.words for phrase in clause}
    if "now" in words and "stays" in kinds[turn:]:
        return True
    return bool(words & {"one", "recurred", "reaccumulated", "returned", "except", "apart", "other than"}) or (
        bool(words & {"left", "right"}) and bool({"size", "stays"} & set(kinds[turn:])) and "noun" not in kinds[turn:]
    )


def _hedged(before: list[_Phrase], after: list[_Phrase]) -> bool:
    kinds = _kinds(before)
    clause = kinds[_after_last(kinds, "stop", "no", "still") :]
    hedge = _after_last(clause, "maybe", "open")
    if hedge and not _begins_statement(clause[hedge:]) and not {"verb", "link"} & set(clause[hedge + 3 :]):
        return True
    rest = [phrase for phrase in after if phrase.kind not in ("verb", "plain", "side", "place")]
    return bool(rest) and (rest[0].kind == "open" or rest == [_Phrase("maybe", None, "?")])


def _one_of_two(before: list[_Phrase], after: list[_Phrase]) -> bool:
    """Whether it is offered as an alternative: "atelectasis or scarring"."""
    for side in (before[::-1], after):
        kinds = [kind for kind in _kinds(side) if kind not in ("plain", "size", "maybe", "noun")]
        if kinds[:2] == ["or", "finding"]:
            return True
    return False
