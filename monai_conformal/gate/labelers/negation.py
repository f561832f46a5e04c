"""Decides which findings of one sentence are asserted, doubted or denied."""

import re
from functools import partial
from itertools import pairwise, takewhile
from typing import NamedTuple

from monai_conformal.gate.labelers.base import NO_FINDING, ReportLabels
from monai_conformal.gate.labelers.phrases import (
    BEFORE_ENDED,
    BEFORE_GONE,
    CHANGE,
    CHEST,
    CUES,
    FINDINGS,
    IN_DENIED_EXAMPLE,
    IN_DENIED_LIST,
    LOCATION,
    NOT_ENDED,
    OTHER_BODY_PARTS,
    PARTLY,
    THERE,
    THINGS,
    WHERE,
    WHOLLY,
)
from monai_conformal.gate.labelers.sentences import cached_if_short

_WORD = re.compile(r"[^\W_]{1,40}|[,:/?]|(?<= )-(?= )")
_MEANINGS = [*(("finding", label) for label, _ in FINDINGS), *((kind, None) for kind, _ in CUES), ("noun", None)]
# An empty group after each pattern tells which matched. One around it would be opened in vain for every word.
_PHRASE = re.compile(
    "(?<![^ ])(?:" + "|".join(f"(?:{pattern})()" for _, pattern in [*FINDINGS, *CUES]) + "|[^ ]+())(?![^ ])"
)
_REACH = 30  # phrases that a cue may be from its finding. It keeps the time linear
_ASSERTED, _DOUBTED, _DENIED = "asserted", "doubted", "denied"
_ITEM_ENDS = ("and", "or", "finding", "noun", "summary")
_WHOLE_STATEMENT = re.compile(r" (?:enlarged|widened|large)$")
_SIDE = re.compile(r"\b(?:left|right|l|r)\b")
_SIDE_OR_NOW = re.compile(r"\b(?:left|right|l|r|side|contralateral\w*|now|today|is new)\b")
_SUBJECTS = (CHEST | OTHER_BODY_PARTS | THINGS) - {"lung", "lobe", "apex"}


class _Phrase(NamedTuple):
    kind: str  # "finding", a kind of cue, or "noun" for an unknown word
    label: str | None
    words: str


@partial(cached_if_short, entries=128)  # asked twice for a report. Keeping more only burdens the collector
def phrases_of(sentence: str) -> list[_Phrase]:
    found = _PHRASE.finditer(" ".join(_WORD.findall(sentence)))
    return [_Phrase(*_MEANINGS[(match.lastindex or 0) - 1], match[0]) for match in found]


@cached_if_short
def may_go_on(sentence: str) -> bool:
    """Whether it could speak of a finding of the sentence before."""
    return bool(_SIDE_OR_NOW.search(sentence))


@cached_if_short
def read_sentence(sentence: str, sequel: str) -> ReportLabels:
    """No Finding here means only that the sentence denies something or calls it normal."""
    phrases, following = phrases_of(sentence), phrases_of(sequel)[:_REACH]
    labels: dict[str, set[str]] = {_ASSERTED: set(), _DOUBTED: set(), _DENIED: set()}
    for at, phrase in enumerate(phrases):
        if phrase.label:
            before, after = phrases[max(0, at - _REACH) : at], phrases[at + 1 : at + _REACH]
            labels[_stance(phrase, before, after, following)].add(phrase.label)
    if labels[_DENIED] or any(phrase.kind in ("no", "normal") for phrase in phrases):
        labels[_ASSERTED].add(NO_FINDING)
    return ReportLabels(frozenset(labels[_ASSERTED]), frozenset(labels[_DOUBTED]))


def _stance(finding: _Phrase, before: list[_Phrase], after: list[_Phrase], following: list[_Phrase]) -> str:
    inside = finding.words.split()
    if [phrase.words for phrase in after[:2]] == [":", "no"]:
        answer = next((phrase for phrase in after[2:] if phrase.kind != "plain"), None)
        if answer and answer.label == finding.label and not before:  # a field's name, which its answer repeats
            return _DENIED
    if "not" in inside or "no" in inside:  # "the heart is not enlarged"
        return _DENIED
    if _denied_before(finding, before, after) or _denied_after(before, after):
        return _on_the_other_side(before, after, following) or (_DOUBTED if _taken_back(after) else _DENIED)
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
        if not _has_ended(before[: start - 1], after) or _in_part(before[start:]):
            return False
        between = [kind for kind in between if kind not in ("place", "size", "side") or "finding" in between]
        if "finding" in between and "," in (phrase.words for phrase in before[start:]):
            return False
    if (finding.label == "Pneumothorax" and _described_anew(before[start:])) or _is_described_example(before[start:]):
        return False
    return _denial_reaches(between, _kinds(after))


def _denial_reaches(between: list[str], ahead: list[str]) -> bool:
    """Beside its own list, a denial covers examples of what it denies, and what that would have been a sign of."""
    if example := _after_last(between, "example"):
        # "No complication, such as pneumothorax" denies it, but only where the denial has that one bare object.
        denied = [kind for kind in between[: example - 1] if kind != "plain"]
        own_clause = list(takewhile(lambda kind: kind != "and", ahead))
        if denied not in ([], ["finding"], ["summary"]) or _has_predicate(own_clause, short_list=False):
            return False
        between = between[example:]
        if _after_last(between, *_ITEM_ENDS):  # a later item is an example only if "or" closes the list
            between = ["summary", *between]
    implied = _after_last(between, "to_suggest", "implies")
    if implied:
        # "No opacity to suggest pneumonia" denies it. "No lung markings, consistent with pneumothorax" does not.
        *signs, cue_kind = between[:implied]
        denied_sign = signs[-1:] in (["finding"], ["summary"]) and "and" not in signs
        if _begins_statement(signs) or not (cue_kind == "to_suggest" or denied_sign):
            return False
        between = between[implied:]
    return _in_denied_list(between, ahead)


def _has_ended(before: list[_Phrase], after: list[_Phrase]) -> bool:
    """Whether nothing limits a "resolution of", as "slow", "failure of" or a later "is incomplete" would."""
    limits = [phrase.words for phrase in before if not re.fullmatch(WHOLLY, phrase.words)]
    if limits and not re.fullmatch(BEFORE_ENDED, limits[-1]):
        return False
    if limits[-1:] in ([","], ["and"], ["but"]) and _in_part(before):
        return False
    clause = takewhile(lambda phrase: phrase.kind not in ("and", "link", "no") and phrase.words != "which", after)
    predicate = " ".join(phrase.words for phrase in clause)
    return not re.search(NOT_ENDED, predicate)


def _in_part(phrases: list[_Phrase]) -> bool:
    return any(re.fullmatch(PARTLY, phrase.words) for phrase in phrases[-6:])


def _described_anew(between: list[_Phrase]) -> bool:
    """Whether a later item has an adjective that a denial would not use: "no effusion, subtle pneumothorax"."""
    start = _after_last(_kinds(between), "and", "or", "finding", "summary", "to_suggest", "example")
    if not start or between[start - 1].kind in ("or", "to_suggest"):
        return False
    return not all(re.fullmatch(IN_DENIED_LIST, phrase.words) for phrase in between[start:])


def _is_described_example(between: list[_Phrase]) -> bool:
    """Whether an example sounds like a finding that is there: "nothing acute, including old rib fractures"."""
    start = _after_last(_kinds(between), "example")
    words = [phrase.words for phrase in between[start:] if phrase.kind not in ("finding", "and", "or")]
    return bool(start) and not all(re.fullmatch(IN_DENIED_EXAMPLE, word) for word in words)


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
        limits = takewhile(lambda phrase: phrase.kind != "gone", before)
        return all(re.fullmatch(f"(?:{WHOLLY})(?:l?y)?", phrase.words) for phrase in limits)
    kinds = _kinds(after)
    if "gone" not in kinds:
        return False
    own = _clauses(before)[-1]
    if _in_part(own) or any(phrase.kind == "ended" or re.fullmatch(CHANGE, phrase.words) for phrase in own[-5:]):
        return False  # "most of it has resolved", "an increase in it is not seen"
    between, beyond = after[: kinds.index("gone")], after[kinds.index("gone") + 1 :]
    if beyond and beyond[0].words in ("?", ": none"):  # "resolved: no"
        return False
    if after[len(between)].words == ": none" and set(_kinds(between)) <= {"or", "and", "finding", "plain"}:
        return "and" not in _kinds(between) or not (before or "," in (phrase.words for phrase in between))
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


def _on_the_other_side(before: list[_Phrase], after: list[_Phrase], following: list[_Phrase]) -> str | None:
    """What a later clause without a subject makes of a denied finding: "none on the right; small on the left"."""
    own, *later = _clauses(after)
    denial = _clauses(before)[-1]
    while own and not _sides(denial):  # the rest may be a clause of its own, without a comma
        denial.append(own.pop(0))
    if own and own[0].kind == "or":
        own = []
    denied_sides = _sides(denial)
    for clause in (own, *later, *_clauses(following)):
        kinds, words = set(_kinds(clause)), " ".join(phrase.words for phrase in clause)
        if "finding" in kinds or not _SUBJECTS.isdisjoint(word.removesuffix("s") for word in words.split()):
            return None
        if kinds & {"no", "gone", "normal", "or", "summary"} or re.search(r"\b(?:none|not|likewise)\b", words):
            continue
        rest = [phrase for phrase in clause if not re.fullmatch(LOCATION, phrase.words)]
        is_there = any(one.kind in ("size", "stays", "still") or re.fullmatch(THERE, one.words) for one in clause)
        is_known = all(one.kind != "noun" or re.fullmatch(f"{THERE}|today", one.words) for one in rest)
        is_opposite = bool(denied_sides and _sides(clause) - denied_sides)
        is_placed = re.search(WHERE, words) or (is_opposite and is_known and not _names_finding(later))
        if is_there and is_known and (is_placed or re.search(r"\b(?:now|today|new)$|\bnow\b", words)):
            return _ASSERTED if is_placed and denied_sides and "finding" not in _kinds(denial) else _DOUBTED
        if is_placed and is_opposite and (rest or clause is own):
            return _DOUBTED
    return None


def _sides(phrases: list[_Phrase]) -> set[str]:
    return {side[0] for phrase in phrases for side in _SIDE.findall(phrase.words)}


def _names_finding(clauses: list[list[_Phrase]]) -> bool:
    return any("finding" in _kinds(clause) for clause in clauses)


def _clauses(phrases: list[_Phrase]) -> list[list[_Phrase]]:
    clauses: list[list[_Phrase]] = [[]]
    for phrase in phrases:
        if phrase.kind in ("and", "stop", "link") and phrase.words not in (":", "-", "not", "now"):
            clauses.append([])
        else:
            clauses[-1].append(phrase)
    return clauses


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
    if "gone" in kinds[:turn]:  # "has resolved, but not on the left"; "on the left absent on the right"
        named, denied = _sides(after[: kinds.index("gone")]), _sides(after[kinds.index("gone") : turn])
        if ("not" in words and _sides(clause)) or (named and denied - named):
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
