"""Cuts a report into lower-case sentences, and leaves out the sections that say why the study was asked for."""

import re
import unicodedata
from collections.abc import Iterator

_REQUEST = (
    r"(?:clinical )?(?:indications?|history|hx)|clinical (?:information|details|question|data|concern)"
    r"|reason for (?:the |this )?(?:exam|examination|study|request)|(?:underlying )?medical condition"
)
_HEADING = re.compile(
    rf"\b(?:(?P<request>{_REQUEST})|(?P<findings>findings?)|impressions?|conclusions?|opinion|report|comparisons?"
    r"|technique) ?(?::|$)",
    re.IGNORECASE | re.MULTILINE,
)
_FULL_STOP = re.compile(r"(?<!\bvs)(?<!\be\.g)(?<!\bi\.e)(?:(?<!\d)\.|\.(?!\d))|[;!•]|(?<=\w\?)")
_OPEN_END = re.compile(
    r"(?:[,:]|\b(?:no|not|nor|or|and|of|for|to|in|the|an?|any|is|are|has|have|been|with|without|pleural|pulmonary|focal"
    r"|acute|definite|large|evidence|heart|cardiac|may|be|mildly|longer))$"
)
_OPEN_START = re.compile(r"(?:or|nor|and|of|is|are|was|were|has|have)\b")
_WRAPPED_LINE = 55  # a line this long may have been broken by the typist's margin


def sentences(report: str) -> Iterator[str]:
    text = unicodedata.normalize("NFKD", report).replace("–", " - ").replace("—", " - ")
    if not text.isascii():
        text = "".join(char for char in text if unicodedata.category(char) not in ("Mn", "Cf"))
    text = "\n".join(" ".join(line.split()) for line in text.splitlines())
    if ":" not in text and "\n" not in text:
        yield from _split(text)
        return
    # A heading has a colon, or a line to itself.
    headings = [
        found
        for found in _HEADING.finditer(text)
        if found[0].endswith(":") or not found.start() or text[found.start() - 1] == "\n"
    ]
    last_findings = max((found.start() for found in headings if found["findings"]), default=-1)
    yield from _split(text[: headings[0].start()] if headings else text)
    for heading, end in zip(headings, [*(found.start() for found in headings[1:]), len(text)], strict=False):
        section = _split(text[heading.end() : end])
        if not heading["request"]:
            yield from section
        elif heading.start() > last_findings:
            yield from section[1:]  # nothing marks where the findings begin, so only one sentence is surely the request


def _split(section: str) -> list[str]:
    pieces: list[str] = []
    above = ""
    for line in section.split("\n"):
        wrapped = len(above) >= _WRAPPED_LINE and line[:1].islower()
        goes_on = wrapped or _OPEN_START.match(line.lower()) or _OPEN_END.search(above[-12:].lower())
        pieces += [" " if goes_on else ";", line.lower()]
        above = line
    return [part.strip() for part in _FULL_STOP.split("".join(pieces)) if any(map(str.isalpha, part))]
