"""What the demo prints."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from textwrap import fill

from monai_conformal.app.demo import DemoResult
from monai_conformal.app.demo_gate import gate_rows
from monai_conformal.app.demo_studies import Found
from monai_conformal.reports.text import STATES, ReportText
from monai_conformal.tables.groups import group_name

_fill = partial(fill, width=100, break_long_words=False, break_on_hyphens=False)  # users copy the paths
_HEADING_WIDTH = 17
_GATE = "The gate, on a simulated report writer whose errors are known"
_NEXT_STEPS = (
    ("Dashboard", "monai-conformal demo --keep-running"),
    ("Your images", "monai-conformal demo DICOM_DIR"),
    ("Your model", "Follow docs/tutorial.md, which starts with monai-conformal wrap."),
)


def describe(found: Found, results: list[DemoResult], out: Path, is_sample: bool) -> str:
    """With `is_sample`, the user has given no folder, and also gets the gate and the next steps."""
    blocks = [_block(_title(number, result), _study_rows(result)) for number, result in enumerate(results, 1)]
    unsent = [f"Skipped {count}: {reason}." for reason, count in found.skipped.most_common()]
    blocks.append("\n".join([*unsent, *(f"Not sent: {error}" for error in found.unreadable)]))
    if is_sample:
        blocks.append(_block(_GATE, gate_rows()))
    records = [result.record for result in results if result.record]
    blocks += {_fill(record["model"]["notice"] or "") for record in records}
    total = f"{len(records)} of {len(results)} {'study' if len(results) == 1 else 'studies'} came back with a report."
    blocks.append(total + f" The structured reports, pictures and JSON are in {out}/." * bool(records))
    if is_sample:
        blocks.append(_block("What to try next", _NEXT_STEPS))
    return "\n\n".join(filter(None, blocks))


def _title(number: int, result: DemoResult) -> str:
    others = len(result.study.headers) - 1
    return f"Study {number}. {result.study.title}" + (f" and {others} more" if others else "")


def _study_rows(result: DemoResult) -> Iterator[tuple[str, str]]:
    if result.sr and result.record:
        text = ReportText.stored(result.record["wording"], result.sr["confidence"], "")
        yield "Group", "; ".join(dict.fromkeys(map(group_name, result.sr["groups"])))
        for state, titles in text.findings.items():
            yield STATES[state], "; ".join(titles)
            yield "", " ".join(text.caveats.get(state, ()))
        yield text.set_heading, "; ".join(text.set_lines)
        yield "Confidence", text.confidence
        yield from (("" if place else "Why", note) for place, note in enumerate(text.notes))
        if draft := result.record["draft"]:
            parts = ["Released:", f'"{draft["text"]}"'] if draft["released"] else ["Withheld.", *draft["notes"]]
            yield "Report draft", " ".join([*parts, draft["promise"] or ""])
        yield "Picture", str(result.picture)
    yield from (("Note" if result.sr else "No report", remark) for remark in result.remarks)


def _block(title: str, rows: Iterable[tuple[str, str]]) -> str:
    def line(heading: str, text: str) -> str:
        first, later = f"  {heading and heading + ':'} ".ljust(_HEADING_WIDTH), " " * _HEADING_WIDTH
        return _fill(text, initial_indent=first, subsequent_indent=later)

    return "\n".join([title, *(line(*row) for row in rows if row[1])])
