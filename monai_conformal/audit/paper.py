"""An audit's tables, the same on the page, in CSV and in LaTeX."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from monai_conformal.audit.rates import Record
from monai_conformal.notes import percent
from monai_conformal.tasks.records import GOOD_ACCEPTED, MISSED_VOXELS, NPV, PPV, SIZE_COVERAGE, WRONGLY_ACCEPTED

RATE_COLUMNS = (
    *("group", "calibrated", "unit", "subject", "measure", "value", "count", "of", "low", "high", "target", "status"),
)
_NONE = "–"
_OF_FINDING = {
    "miss_rate": "Misses",
    "false_alarm_rate": "False alarms",
    "decided": "Decided",
    NPV: "Negative predictive value",
    PPV: "Positive predictive value",
}
_OF_MASK = {
    "missed_by_own_mask": "Missed by the model's mask",
    MISSED_VOXELS: "Missed by the possible mask",
    "growth": "Growth of the possible mask",
    SIZE_COVERAGE: "True size in the interval",
    "size_factor": "Interval reaches",
}
_OF_GATE = {
    "dice": "Dice",
    "accepted": "Accepted",
    GOOD_ACCEPTED: "Good masks accepted",
    WRONGLY_ACCEPTED: "Accepted, but bad",
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "–": "--", "×": r"$\times$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "²": "$^2$", "[": "{[}", "*": "{*}"}
_LATEX |= {"≥": r"$\geq$", "≤": r"$\leq$", "−": "$-$", "μ": r"$\mu$", "α": r"$\alpha$", "β": r"$\beta$"}
_MOST_ROOMY_COLUMNS = 7


class Cell(NamedTuple):
    """`asides` are the count and the interval. `status` is that of a promise."""

    text: str
    asides: tuple[str, ...] = ()
    status: str = ""

    def __str__(self) -> str:
        return f"{self.text} ({'; '.join(self.asides)})" if self.asides else self.text


class PaperTable(NamedTuple):
    """`name` is that of its files."""

    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def latex(self) -> str:
        """For the package booktabs. A figure's count and interval stand under it."""

        def line(cells: Sequence[Cell]) -> str:
            stacks = ([*map(_escaped, (cell.text, *cell.asides))] for cell in cells)
            return " & ".join(one[0] if len(one) == 1 else _stacked(one) for one in stacks) + r" \\"

        header = [
            Cell(words[0], tuple(words[1:]))
            for words in (re.findall(r"\S.{0,12}(?!\S)|\S+", one) or [""] for one in self.header)
        ]
        lines = [r"\begin{table*}", r"\centering\scriptsize", rf"\caption{{{_escaped(self.caption)}}}"]
        lines += [r"\setlength{\tabcolsep}{2pt}"] * (len(self.header) > _MOST_ROOMY_COLUMNS)
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}", r"\toprule", line(header), r"\midrule"]
        return "\n".join([*lines, *map(line, self.rows), r"\bottomrule", r"\end{tabular}", r"\end{table*}", ""])


def _escaped(text: str) -> str:
    return "".join(_LATEX.get(mark, f"\\{mark}" if mark in "&%$#_{}" else mark) for mark in " ".join(text.split()))


def _stacked(lines: Sequence[str]) -> str:
    return r"\begin{tabular}[t]{@{}r@{}}" + r" \\ ".join(lines) + r"\end{tabular}"


def _rate(own: Record, is_count: bool = True) -> Cell:
    """`is_count` is false for a mean of shares, such as of the voxels missed."""
    status = own.get("status", "")
    if own["mean"] is None:
        return Cell(_NONE, (), status)
    if "interval" not in own:
        return Cell(f"{own['mean']:.2f}×")
    counted = f"{own['count']:,} of {own['of']:,}" if is_count else f"mean of {own['of']:,}"
    return Cell(f"{own['mean']:.1%}", (counted, "{:.1%} to {:.1%}".format(*own["interval"])), status)


def _fixed(value: float | None) -> Cell:
    return Cell(_NONE if value is None else f"{value:.2f}")


def _lacking(*needs: tuple[Record, str]) -> Cell:
    return Cell(", ".join(f"{own['cases_needed']:,}{kind}" for own, kind in needs if own.get("cases_needed")) or _NONE)


def cohort_tables(metrics: Record) -> Iterator[PaperTable]:
    groups, unit = metrics["cohort"], metrics["unit"]
    columns = {
        "Group": [Cell(one["name"]) for one in groups],
        "Patients": [Cell(f"{one['patients']:,}") for one in groups],
        "Images": [Cell(f"{one['images']:,}") for one in groups],
    }
    if not metrics["knows_patients"]:
        del columns["Patients"]
    if groups[-1]["counted"] < groups[-1]["patients"]:  # the others count only in the rates per image
        columns["Patients with a first study"] = [Cell(f"{one['counted']:,}") for one in groups]
    if groups[-1]["age_quartiles"]:
        ages = (one["age_quartiles"] for one in groups)
        columns["Age, median (quartiles)"] = [
            Cell("{1:.3g} ({0:.3g} to {2:.3g})".format(*own) if own else _NONE) for own in ages
        ]
    for sex, title in (("F", "Female"), ("M", "Male")) if groups[-1]["sex"] else ():
        columns[title] = [Cell(f"{one['sex'].get(sex, 0):,}") for one in groups]
    yield PaperTable("cohort", "The cohort.", list(columns), list(zip(*columns.values(), strict=True)))
    rows = [
        [
            Cell(title),
            Cell(one["name"]),
            _rate(own["prevalence"]),
            _auc(own["auc"]),
            *map(_rate, (own["sensitivity"], own["specificity"])),
        ]
        for title in groups[-1]["model"]
        for one in groups
        for own in [one["model"][title]]
    ]
    if rows:
        caption = (
            f"The model alone, among {unit}. Sensitivity and specificity are at its own threshold, where it never "
            "abstains."
        )
        yield PaperTable(
            "model", caption, ["Finding", "Group", "Prevalence", "AUC", "Sensitivity", "Specificity"], rows
        )


def _auc(own: Record) -> Cell:
    if own["mean"] is None:
        return Cell(_NONE)
    return Cell(f"{own['mean']:.3f}", () if None in own["interval"] else ("{:.3f} to {:.3f}".format(*own["interval"]),))


def view_tables(metrics: Record, view: Record, number: int) -> Iterator[PaperTable]:
    """The rates of one view. `number` tells its files from those of the others."""
    unit, policy = metrics["unit"], metrics["policy"]
    other = "images" if unit == "patients" else "patients"
    rows, others = (
        [*view[each]["groups"], *[view[each]["everyone"]] * bool(view["attributes"])] for each in (unit, other)
    )
    by, more = " and ".join(view["attributes"]), f"More {unit} needed"

    def table(name: str, caption: str, columns: dict[str, list[Cell]]) -> PaperTable:
        kept = {
            title: cells for title, cells in columns.items() if title != more or any(c.text != _NONE for c in cells)
        }
        names = [Cell(row["name"], (f"per {row['unit'][:-1]}",) * (row["unit"] != unit)) for row in rows]
        lines = list(zip(names, *kept.values(), strict=True))
        return PaperTable(f"{name}-{number}", f"{caption}{by and f', by {by}'}.", ["Group", *kept], lines)

    def over_others(title: str, rates: Sequence[Record]) -> dict[str, list[Cell]]:
        has_repeats = metrics["rows"] > metrics["patients"]
        return {f"{title} over {other}": [Cell(_rate(own).text) for own in rates]} if has_repeats else {}

    if "coverage" in rows[0]:
        size = f"Width ({metrics['measured_in']})" if metrics["measured_in"] is not None else "Set size"
        columns = {
            "Coverage": [_rate(row["coverage"]) for row in rows],
            size: [_fixed(row["set_size"]["mean"]) for row in rows],
        }
        columns |= over_others("Coverage", [row["coverage"] for row in others])
        caption = f"Coverage, with a target of {percent(policy['alpha'], complement=True)}"
        yield table("coverage", caption, columns | {more: [_lacking((row["coverage"], "")) for row in rows]})
    if classes := rows[0].get("class_coverage"):
        lines = [[Cell(name), *(_rate(row["class_coverage"][name]) for row in rows)] for name in classes]
        yield PaperTable(
            f"classes-{number}", "Coverage of each true class.", ["Class", *(row["name"] for row in rows)], lines
        )
    for place, (name, title) in enumerate(metrics["structures"].items(), 1):
        own = [row["structures"][name] for row in rows]
        lacking = {more: [_lacking((one[MISSED_VOXELS], " with it")) for one in own]}
        caption = f"{title}: masks and sizes, with a target of {percent(policy['alpha'])} missed"
        yield table(f"structure{place}", caption, _mask_columns(own, _OF_MASK) | lacking)
        if accept := policy["accept"]:
            caption = (
                f"{title}: masks accepted, of which at most {percent(accept['fdr'])} may have a Dice below "
                f"{accept['dice']:g}"
            )
            yield table(f"accepted{place}", caption, _mask_columns(own, _OF_GATE))
    for place, (name, title) in enumerate(metrics["findings"].items(), 1):
        own = [row["findings"][name] for row in rows]
        columns = {"Prevalence": [_prevalence(one) for one in own]}
        columns |= {heading: [_rate(one[key]) for one in own] for key, heading in _OF_FINDING.items()}
        for key in ("miss_rate", "false_alarm_rate"):
            columns |= over_others(_OF_FINDING[key], [row["findings"][name][key] for row in others])
        columns[more] = [
            _lacking((one["miss_rate"], " with it"), (one["false_alarm_rate"], " without it")) for one in own
        ]
        yield table(f"finding{place}", f"{title}: errors and decisions", columns)


def _prevalence(rates: Record) -> Cell:
    sick, known = rates["miss_rate"]["of"], rates["decided"]["of"]
    return Cell(f"{sick / known:.1%}", (f"{sick:,} of {known:,}",)) if known else Cell(_NONE)


def _mask_columns(records: Sequence[Record], titles: dict[str, str]) -> dict[str, list[Cell]]:
    means = ("missed_by_own_mask", MISSED_VOXELS, "dice")
    return {title: [_rate(own[key], key not in means) for own in records] for key, title in titles.items()}


def size_tables(metrics: Record) -> Iterator[PaperTable]:
    for place, (name, quarters) in enumerate(metrics["by_size"].items(), 1):
        columns = {f"True size ({metrics['measured_in']})": [Cell(size_span(one)) for one in quarters]}
        columns |= _mask_columns(quarters, _OF_MASK)
        caption = f"{metrics['structures'][name]}, by its true size. Nothing is promised for a range of sizes."
        yield PaperTable(f"sizes{place}", caption, list(columns), list(zip(*columns.values(), strict=True)))


def size_span(quarter: Record) -> str:
    return " to ".join(f"{size:,.0f}" if size >= 100 else f"{size:.3g}" for size in quarter["sizes"])


def rate_rows(metrics: Record) -> Iterator[tuple[object, ...]]:
    """Every figure as numbers, under `RATE_COLUMNS`. `subject` is the finding, structure or class."""

    def row(start: tuple[object, ...], subject: str, measure: str, own: Record) -> tuple[object, ...]:
        low, high = own.get("interval", (None, None))
        return (
            *start,
            subject,
            measure,
            own["mean"],
            *map(own.get, ("count", "of")),
            low,
            high,
            *map(own.get, ("target", "status")),
        )

    unit, views = metrics["unit"], metrics["views"]
    for each in ("patients", "images") if metrics["rows"] > metrics["patients"] else (unit,):
        groups = [(group, view["calibrated"]) for view in views for group in view[each]["groups"]]
        for group, calibrated in [*groups, *[(views[0][each]["everyone"], False)] * bool(views[0]["attributes"])]:
            if group["unit"] != each and metrics["rows"] > metrics["patients"]:  # it comes again, under images
                continue
            start = (group["name"], calibrated, group["unit"])
            yield from (row(start, "", key, group[key]) for key in ("coverage", "set_size") if "coverage" in group)
            yield from (row(start, name, "coverage", own) for name, own in group.get("class_coverage", {}).items())
            for name, rates in (*group["findings"].items(), *group["structures"].items()):
                yield from (row(start, name, key, own) for key, own in rates.items())
    for group in metrics["cohort"]:
        for title, rates in group["model"].items():
            yield from (row((group["name"], False, unit), title, f"model_{key}", own) for key, own in rates.items())
