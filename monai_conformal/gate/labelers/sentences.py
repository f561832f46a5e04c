"""Cuts a report into lower-case sentences, and leaves out the sections that say why the study was asked for."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import lru_cache, wraps
from typing import TypeVar

from monai_conformal.gate.labelers.phrases import NEGATIVE_ANSWER

_T = TypeVar("_T")

_REQUEST = (
    r"(?:clinical )?(?:indications?|history|hx)|clinical (?:information|details|question|data|concern|notes?)|pmh"
    r"|reason for (?:the |this )?(?:exam|examination|study|request|referral)|(?:underlying )?medical condition"
    r"|^(?:(?:(?:past|medical|surgical|patient|relevant) )+history|background|referral|symptoms|reason|clinical"
    r"|(?:chief|presenting) complaint|history of present illness)"
)
_CONCLUSION = r"impressions?|conclusions?|opinion|report|^(?:summary|interpretation|results?|assessment)"
_HEADING = re.compile(
    rf"\b(?<!the )(?<!given )(?:(?P<request>{_REQUEST})|(?P<findings>findings?)|(?P<conclusion>{_CONCLUSION})"
    r"|comparisons?|technique)"
    r" ?(?::|$|- )|^(?P<organ>)(?=(?:lungs?|pleura|heart|mediastinum|bones|chest) ?:)",
    re.IGNORECASE | re.MULTILINE,
)
_NO_CONCLUSION = re.compile(r"\W*$|.*\babove\b", re.IGNORECASE | re.DOTALL)
_OBSERVED = re.compile(
    r"\b(?:there (?:is|are)|(?:is|are) (?:seen|present|noted|larger|smaller|unchanged)|(?:has|have) (?:in|de)creased"
    r"|now|persists?)\b"
)
_DESCRIBED = re.compile(r"\b(?:new|tiny|small|moderate|large|tension)\b")
_DESCRIBED_OR_PLACED = re.compile(rf"{_DESCRIBED.pattern}|\b(?:left|right|bilateral)\b")
_PAST_OR_ASKED = re.compile(
    r"\b(?:prior|previous\w*|known|old|history|hx|had|treated|post|follow|last|ago|(?:19|20)\d\d|rule out|r/o|eval\w*"
    r"|exclude|suspected)\b|\?"
)
# A field of a template, or of a table, that is answered with no.
_DENIED_FIELD = re.compile(
    rf"(?<=[a-z])(?:\"? ?[:=|?] ?\"?| - | \(|, (?=none[.;]))(?:{NEGATIVE_ANSWER}|-(?=\)))"
    r"(?:\)|\"?(?= ?(?:$|[.,;|}]| \d+\)| \w+(?: \w+)?:)))"
)
_FIELD_MARK = re.compile(r"[-:=|?(,]")  # far quicker to look for
_NEVER_LAST = {"e.g": "such as", "eg": "such as", "i.e": "which is", "incl": "including"}
_SPELLED_OUT = _NEVER_LAST | {"rt": "right", "lt": "left", "a.m": "am", "p.m": "pm"}
_ABBREVIATION = re.compile(rf"\b({'|'.join(map(re.escape, _SPELLED_OUT))})\b(\.?)")
_NEVER_FIRST = re.compile(r",| \d| (?:is|was|has|persists|remains|unchanged|one|sided?|but)\b(?! (?:there|the|this)\b)")
_LONGEST_CACHED = 400  # characters; with the number of entries this bounds a cache's memory
# These two begin with their mark and then look back, so that the search skips all other characters.
_FULL_STOP = re.compile(r"[.;!•](?<!\bvs\.)(?!(?<=\d\.)\d)")
_QUESTION_MARK = re.compile(r"\?(?<=\w\?)")
_OPEN_END = re.compile(
    r"(?:[,:]|\b(?:no|not|nor|or|and|of|for|to|in|the|an?|any|is|are|has|have|been|with|without|pleural|pulmonary|focal"
    r"|acute|definite|large|evidence|heart|cardiac|may|be|mildly|longer))$"
)
_OPEN_START = re.compile(r"(?:or|nor|and|of|is|are|was|were|has|have)\b")
_FIELD = re.compile(r"(?:- )?\w+(?: \w+){0,2} ?[:=]")
_WRAPPED_LINE = 55  # a line this long may have been broken by the typist's margin


def cached_if_short(function: Callable[..., _T], entries: int = 2**16) -> Callable[..., _T]:
    """For a function of sentences, which recur from one report to the next, or of reports that are asked for again."""
    cached = lru_cache(maxsize=entries)(function)

    @wraps(function)
    def call(*texts: str) -> _T:
        return (cached if len("".join(texts)) <= _LONGEST_CACHED else function)(*texts)

    return call


@lru_cache(maxsize=1)  # a report is checked for legibility, and then labelled
def sentences(report: str) -> tuple[str, ...]:
    text = unicodedata.normalize("NFKD", report).replace("–", " - ").replace("—", " - ")
    if not text.isascii():
        text = "".join(char for char in text if unicodedata.category(char) not in ("Mn", "Cf"))
    text = "\n".join(" ".join(line.replace("*", " ").lstrip("# ").split()) for line in text.splitlines())
    return tuple(_by_section(text) if ":" in text or "\n" in text else _split(text))


def _by_section(text: str) -> Iterator[str]:
    # A heading has a colon, or begins a line.
    headings = [
        found
        for found in _HEADING.finditer(text)
        if found[0].endswith(":") or not found.start() or text[found.start() - 1] == "\n"
    ]
    ends = [*(found.start() for found in headings), len(text)]
    sections = [(found, text[found.end() : end]) for found, end in zip(headings, ends[1:], strict=True)]
    last_findings = max((found.start() for found in headings if found["findings"]), default=-1)
    concludes = any(
        found.lastgroup in ("findings", "conclusion", "organ") and not _NO_CONCLUSION.match(section)
        for found, section in sections
    )
    yield from _split(text[: ends[0]])
    for heading, section in sections:
        if not heading["request"]:
            yield from _split(section)
        elif heading.start() > last_findings:
            yield from _beyond_request(section, concludes)


def _beyond_request(section: str, concludes: bool) -> list[str]:
    """What may be findings, where no heading marks their beginning. Only the first sentence is surely the request."""
    texts = _split(section)
    if not concludes:
        return texts[1:]
    on_first_line = len(_split(section.strip().partition("\n")[0]))
    described = _DESCRIBED if "\n" in section else _DESCRIBED_OR_PLACED  # without lines, less shows where it ends
    return [
        text
        for place, text in enumerate(texts[1:], 1)
        if _OBSERVED.search(text)
        or ((place >= on_first_line or described.search(text)) and not _PAST_OR_ASKED.search(text))
    ]


def _split(section: str) -> list[str]:
    pieces: list[str] = []
    above = ""
    for line in section.split("\n"):
        wrapped = len(above) >= _WRAPPED_LINE and line[:1].islower()
        goes_on = wrapped or _OPEN_START.match(line.lower()) or _OPEN_END.search(above[-12:].lower())
        parts_fields = _FIELD.match(line) or above.lower().endswith((": no", " - no", "= no"))
        pieces += [" " if goes_on and not parts_fields else ";", line.lower()]
        above = line
    text = _ABBREVIATION.sub(_spelled_out, "".join(pieces))
    if _FIELD_MARK.search(text):
        text = _DENIED_FIELD.sub(": none;", text)
    parts = _FULL_STOP.split(_QUESTION_MARK.sub("?;", text))
    return [part.strip() for part in parts if any(map(str.isalpha, part))]


def _spelled_out(found: re.Match[str]) -> str:
    """Its dot stays a full stop unless the sentence must go on, so that no denial reaches into the next one."""
    short, dot = found.groups()
    if short in _NEVER_LAST or _NEVER_FIRST.match(found.string, found.end()):
        dot = " " if found.string[found.end() : found.end() + 1].isalnum() else ""
    return _SPELLED_OUT[short] + dot
