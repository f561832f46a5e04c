"""A proposed calibration beside the one that it would replace, in words."""

from collections.abc import Iterator

from monai_conformal.node.schema import Record


def comparison_lines(comparison: Record) -> Iterator[str]:
    cases = comparison["cases"]
    yield from comparison["promises"].splitlines()
    yield from (f"Warning: {warning}" for warning in comparison["warnings"])
    yield ""
    yield f"Compared on {cases['compare']:,} other cases, on which no calibration or gate from the ledger is fitted."
    yield "Small counts say little. The promises rest on the calibration cases, not on this table."
    yield ""
    rows = [("", f"old {comparison['old']}", f"new {comparison['new']}")]
    for group in comparison["groups"]:
        old, new = (dict(_cells(group[side])) for side in ("old", "new"))
        rows += [(group["name"], "", ""), *((f"  {name}", old[name], new[name]) for name in old)]
    if gate := comparison["gate"]:
        rows += [("drafts", "", "")]
        for part, whole in (("released", "drafts"), ("wrong", "released")):
            old_cell, new_cell = (_share(gate[side][part], gate[side][whole]) for side in ("old", "new"))
            rows.append((f"  {part}", old_cell, new_cell))
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    yield from (f"{name:<{first}}  {old:<{second}}  {new}".rstrip() for name, old, new in rows)
    if gate:
        yield from ("", *gate["promises"].splitlines())


def _cells(figures: Record) -> Iterator[tuple[str, str]]:
    if figures["coverage"]:
        yield "covered", _share(**figures["coverage"])
    yield "mean set size", f"{figures['set_size']:.2f}"
    yield "non-diagnostic", _share(figures["non_diagnostic"], figures["cases"])
    for name, own in figures["findings"].items():
        yield f"{name}: missed", _share(**own["misses"])
        yield f"{name}: false alarms", _share(**own["false_alarms"])
        yield f"{name}: decided", _share(figures["cases"] - own["undetermined"], figures["cases"])


def _share(count: int, of: int) -> str:
    return f"{count:,} of {of:,} ({count / of:.0%})" if of else "no cases"
