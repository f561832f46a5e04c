"""Two calibrations side by side: the rows that the dashboard and `calibration compare` both show."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from monai_conformal.gate.gate import Gate
from monai_conformal.node.monitoring.rates import CalibrationComparison, Tally, loss_title
from monai_conformal.node.recalibration.changes import Change
from monai_conformal.node.recalibration.setbacks import is_much_larger, is_much_less, open_groups, service
from monai_conformal.notes import percent
from monai_conformal.tables.groups import group_name
from monai_conformal.tasks.records import (
    MISSED_VOXELS,
    NPV,
    PPV,
    QUOTED_AS_GAIN,
    SIZE_COVERAGE,
    WRONGLY_ACCEPTED,
    Loss,
)

DRAFTS = "drafts"
_WORDS = {"coverage": "covered", "miss_rate": "missed", "false_alarm_rate": "false alarms"}
_WORDS |= {PPV: "rule-ins right", NPV: "rule-outs right", SIZE_COVERAGE: "size covered"}


class Row(NamedTuple):
    """A figure under the old calibration and the new. It may be about a `finding` or a `structure`."""

    words: str
    old: str
    new: str
    is_worse: bool = False
    finding: str | None = None
    structure: str | None = None


class _Cell(NamedTuple):
    """`gain` is a count of which more is better, and `size` a mean of which less is."""

    text: str = "–"
    gain: float | None = None
    size: float | None = None


_Key = tuple[str, str | None, str | None]  # a row's words, finding and structure


def promise_rows(change: Change) -> list[Row]:
    """For each promise, and for the gate, how many groups have it."""
    sides = change.old, change.new
    had = [{group_name(own.group): service(one, own.group).promises for own in one.groups} for one in sides]
    same_groups = change.old.policy.groups == change.new.policy.groups
    counts = [len(had[0].keys() | had[1].keys() if same_groups else one) for one in had]
    asked = {promise.loss: side for side in sides for promise in side.task.promises(None)}
    rows = []
    for loss, side in asked.items():
        old, new = ({name: made[loss] for name, made in one.items() if loss in made} for one in had)
        is_worse = any(new.get(name, 1) > rate for name, rate in old.items()) if same_groups else bool(old and not new)
        texts = (_promised(loss, [*rates.values()], count) for rates, count in zip((old, new), counts, strict=True))
        rows.append(Row(loss_title(side.task, loss), next(texts), next(texts), is_worse))
    if any(change.gates):
        before, after = change.gates
        closes = not set(open_groups(before)) <= set(open_groups(after))
        rows.append(Row("Gate for drafts", _gate_state(before), _gate_state(after), closes))
    return rows


def _promised(loss: Loss, rates: Sequence[float], groups: int) -> str:
    if not rates:
        return "not promised"
    is_floor = loss.name in QUOTED_AS_GAIN
    bound = f"at {'least' if is_floor else 'most'} {percent(rates[0], complement=is_floor)}"
    return f"{bound} in {len(rates):,} of {groups:,} groups" if groups > 1 else bound


def _gate_state(gate: Gate | None) -> str:
    if not gate or not (count := len(open_groups(gate))):
        return "closed" if gate else "none"
    return f"open in {count:,} of {len(gate.groups):,} groups" if len(gate.groups) > 1 else "open"


def case_rows(comparison: CalibrationComparison) -> list[tuple[str, list[Row]]]:
    """The figures of the compared cases for each group, then for everyone, and then for the `DRAFTS`."""
    losses, sections = [Loss(*loss) for loss in comparison["losses"]], []
    for group in comparison["groups"]:
        old, new = (dict(_cells(Tally(group[side]), losses, comparison.get("unit", ""))) for side in ("old", "new"))
        cases = int(group["old"].get("cases", 0))
        rows = [_row(key, old.get(key, _Cell()), new.get(key, _Cell()), cases) for key in old | new]
        sections.append((group["name"], rows))
    if gate := comparison["gate"]:
        before, after = gate["old"], gate["new"]
        released = (_share(one["released"], one["drafts"]) for one in (before, after))
        wrong = (_share(one["wrong"], one["released"]) for one in (before, after))
        is_worse = is_much_less(before["released"], after["released"])
        rows = [Row("released", next(released), next(released), is_worse), Row("wrong", next(wrong), next(wrong))]
        sections.append((DRAFTS, rows))
    return sections


def _row(key: _Key, old: _Cell, new: _Cell, cases: int) -> Row:
    is_worse = is_much_less(old.gain or 0, new.gain or 0) or is_much_larger(old.size, new.size, cases)
    return Row(key[0], old.text, new.text, is_worse, *key[1:])


def _cells(tally: Tally, losses: list[Loss], unit: str) -> Iterator[tuple[_Key, _Cell]]:
    cases = tally["cases"]

    def rates(finding: str | None = None, structure: str | None = None) -> Iterator[tuple[_Key, _Cell]]:
        for loss in losses:
            if (loss.finding, loss.structure) == (finding, structure):
                text = (_mean if loss.name == MISSED_VOXELS else _share)(*tally.quoted(loss))
                yield (_WORDS.get(loss.name, loss.name.replace("_", " ")), finding, structure), _Cell(text)

    def counted(count: int) -> _Cell:
        return _Cell(_share(count, cases), count)

    yield from rates()
    if "size" in tally:
        yield ("mean set size", None, None), _Cell(f"{tally['size'] / cases:.2f}", size=tally["size"] / cases)
    yield from _widths(tally, unit)
    for name in dict.fromkeys(loss.structure for loss in losses if loss.structure):
        yield from (*rates(structure=name), *_widths(tally, unit, name))
        if Loss(WRONGLY_ACCEPTED, structure=name) in losses:
            yield ("accepted", None, name), counted(tally.accepted(name))
    yield ("non-diagnostic", None, None), _Cell(_share(tally["non_diagnostic"], cases), cases - tally["non_diagnostic"])
    for name in dict.fromkeys(loss.finding for loss in losses if loss.finding):
        yield from rates(name)
        yield ("decided", name, None), counted(tally.decided(name))


def _widths(tally: Tally, unit: str, structure: str | None = None) -> Iterator[tuple[_Key, _Cell]]:
    if (width := tally.mean_width(structure or "")) is not None:
        yield ("mean width", None, structure), _Cell(f"{width:.4g} {unit}".rstrip(), size=width)
    if 0 < (count := tally.intervals(structure or "")) < tally["cases"]:
        yield ("with an interval", None, structure), _Cell(_share(count, tally["cases"]))


def _mean(total: float, of: int) -> str:
    return f"{total / of:.1%} on average, in {of:,}" if of else "no cases"


def _share(count: float, of: int) -> str:
    return f"{round(count, 1):,.10g} of {of:,} ({count / of:.0%})" if of else "no cases"


def setback_lines(change: Change) -> Iterator[str]:
    if change.setbacks:
        yield f"What would be lost, compared with the calibration in use ({change.old.id}):"
        yield from (f"  {one}" for one in change.setbacks)
    else:
        yield f"No promise would be lost, compared with the calibration in use ({change.old.id})."


def change_lines(change: Change) -> Iterator[str]:
    yield from setback_lines(change)
    if rows := [row for row in promise_rows(change) if row.old != row.new or row.is_worse]:
        yield from ("", *_table(change.old.id, change.new.id, [("promises that change", rows)]))


def comparison_lines(comparison: CalibrationComparison) -> Iterator[str]:
    count = comparison["cases"]["compare"]
    yield from comparison["promises"].splitlines()
    yield from (f"Warning: {warning}" for warning in comparison["warnings"])
    yield ""
    yield f"Compared on {count:,} held-out cases, which no recalibration uses for fitting."
    yield "Small counts are noisy. The promises come from the calibration cases, not from this table."
    yield ""
    yield from _table(comparison["old"], comparison["new"], case_rows(comparison))
    if gate := comparison["gate"]:
        yield from ("", *gate["promises"].splitlines())
        if tries := gate.get("tries"):
            yield f"This is attempt {tries} at a gate on these cases. Retrying until a gate opens voids its promise."


def _table(old: str, new: str, sections: Sequence[tuple[str, list[Row]]]) -> Iterator[str]:
    lines = [("", f"old {old}", f"new {new}")]
    for heading, rows in sections:
        lines.append((heading, "", ""))
        lines += [(f"  {': '.join(filter(None, (*row[-2:], row.words)))}", row.old, row.new) for row in rows]
    first, second = (max(len(line[column]) for line in lines) for column in (0, 1))
    return (f"{name:<{first}}  {before:<{second}}  {after}".rstrip() for name, before, after in lines)
