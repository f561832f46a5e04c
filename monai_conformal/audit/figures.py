"""The figures of an audit, drawn from its metrics alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from monai_conformal.audit.page import Plot
from monai_conformal.audit.paper import size_span
from monai_conformal.audit.rates import Record
from monai_conformal.tasks.records import MISSED_VOXELS

METHODS = {"naive": "Naive", "aps": "APS", "raps": "RAPS", "gaps": "GAPS", "own": "Yours"}
MOST_GROUPS = 8
_MOST_ROWS = 80
_MOST_SIZES = 20
_MOST_STRUCTURES = 6
_ACCURACIES = {"rule_in_accuracy": "Rule-in accuracy", "rule_out_accuracy": "Rule-out accuracy"}


def audit_figures(metrics: Record) -> Iterator[tuple[str, Figure]]:
    if comparison := metrics["comparison"]:
        methods = comparison["methods"]
        yield "coverage", _coverage(comparison)
        yield "set-size", _against_alpha(comparison, "Set size", {key: own["set_size"] for key, own in methods.items()})
        for number, name in enumerate(methods["aps"]["findings"], start=1):
            for key, title in _ACCURACIES.items():
                curves = {method: own["findings"][name][key] for method, own in methods.items()}
                yield f"{key.replace('_', '-')}-{number}", _against_alpha(comparison, title, curves)
    if metrics["uncertainty"]:
        yield "uncertainty", _uncertainty(metrics["uncertainty"])
    for number, view in enumerate(metrics["views"], start=1):
        if metrics["findings"]:
            yield f"errors-{number}", _errors(metrics["findings"], view[metrics["unit"]]["groups"])
        if metrics["structures"]:
            groups = view[metrics["unit"]]["groups"]
            rows = {
                f"{title[:40]}: {one['name'][:40]}": one["structures"][name]
                for name, title in metrics["structures"].items()
                for one in groups
            }
            yield f"missed-{number}", _missed(rows, metrics["policy"]["alpha"])
    if by_size := list(metrics["by_size"].items())[:_MOST_STRUCTURES]:
        rows = {
            f"{metrics['structures'][name][:40]}: {size_span(one)} {metrics['measured_in']}": one
            for name, quarters in by_size
            for one in quarters
        }
        yield "missed-by-size", _missed(rows, metrics["policy"]["alpha"])


def method_names(comparison: Record) -> dict[str, str]:
    """With the user's own marked."""
    own, is_exact = comparison["own_method"], comparison["is_exactly_own"]
    marked = {"own": "Yours" if is_exact else "Closest to yours"}.get(
        own, f"{METHODS[own]} ({'yours' if is_exact else 'closest to yours'})"
    )
    return METHODS | {own: marked}


def _missed(rows: dict[str, Record], target: float) -> Figure:
    names = list(rows)[:_MOST_ROWS]
    figure, places = Plot((9, 1.2 + 0.28 * len(names))), np.arange(len(names))
    axes = figure.subplots()
    for key, label, shift, colour in zip(
        (MISSED_VOXELS, "missed_by_own_mask"),
        ("possible mask", "the model's mask"),
        (-0.14, 0.14),
        _colours(),
        strict=False,
    ):
        rates = [rows[name][key] for name in names]
        axes.hlines(places + shift, *_values([rate["interval"] for rate in rates]).T, color=colour, alpha=0.5)
        axes.plot(
            _values([rate["mean"] for rate in rates]),
            places + shift,
            linestyle="",
            color=colour,
            marker="o" if shift < 0 else "s",
            label=label,
        )
    axes.axvline(target, color="black", linewidth=0.8, label="target")
    axes.set(
        xlabel="Share of the true voxels missed, with its 95% interval", xlim=(0, None), ylim=(len(names) - 0.5, -0.5)
    )
    axes.set_yticks(places, names)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def _values(numbers: Sequence[float | None]) -> Any:
    return np.array(numbers, dtype=float)


def _colours() -> list[str]:
    return list(matplotlib.rcParams["axes.prop_cycle"].by_key()["color"])


def _shown(comparison: Record) -> list[str]:
    return list(comparison["groups"][:-1][:MOST_GROUPS] or comparison["groups"])


def _coverage(comparison: Record) -> Figure:
    """Coverage less its target, since a few points are invisible on an axis from 50 to 100%."""
    figure, alphas = Plot((9, 3.2)), _values(comparison["alphas"])
    panels = figure.subplots(1, len(comparison["methods"]), sharey=True, squeeze=False)[0]
    for axes, (method, own) in zip(panels, comparison["methods"].items(), strict=True):
        for name in _shown(comparison):
            axes.plot(alphas, 100 * (_values(own["coverage"][name]["mean"]) - (1 - alphas)))
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set(title=method_names(comparison)[method], xlabel="α")
    panels[0].set_ylabel("Coverage above 1 − α, in points")
    figure.legend(panels[0].lines[:-1], _shown(comparison), loc="outside lower center", ncols=4)
    return figure


def _against_alpha(comparison: Record, title: str, curves: Record) -> Figure:
    """For everyone against α, and beside it the splits' spread per group at the policy's α."""
    figure, names = Plot((9, 3.2)), _shown(comparison)
    lines, boxes = figure.subplots(1, 2, width_ratios=[2, 3])
    width = 0.8 / len(curves)
    colours = dict(zip(METHODS, _colours(), strict=False))
    for number, (method, own) in enumerate(curves.items()):
        lines.plot(comparison["alphas"], _values(own[comparison["groups"][-1]]["mean"]), color=colours[method])
        positions = np.arange(len(names)) - 0.4 + (number + 0.5) * width
        _boxes(boxes, [own[name]["quantiles"] for name in names], positions, 0.8 * width, colours[method])
    lines.set(xlabel="α", ylabel=title, title="All patients")
    boxes.set_title("At the policy's α")
    boxes.set_xticks(range(len(names)), [name.replace(", ", "\n") for name in names])
    if "accuracy" in title:
        for axes in (lines, boxes):
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(
        handles=[Patch(color=colours[key], label=method_names(comparison)[key]) for key in curves],
        loc="outside right upper",
    )
    return figure


def _boxes(axes: Axes, quantiles: Sequence[Sequence[float | None]], positions: Any, width: float, colour: str) -> None:
    stats = [dict(zip(("whislo", "q1", "med", "q3", "whishi"), _values(each), strict=True)) for each in quantiles]
    line = {"color": "#333333", "marker": "", "linewidth": 0.8}
    axes.bxp(
        stats,
        positions,
        widths=width,
        showfliers=False,
        patch_artist=True,
        manage_ticks=False,
        boxprops={"facecolor": colour, "edgecolor": colour},
        whiskerprops=line,
        capprops=line,
        medianprops=line,
    )
    axes.grid(visible=False, axis="x")


def _uncertainty(measures: Record) -> Figure:
    shown = list(measures.items())[:4]
    figure = Plot((9, 3))
    for axes, (name, own) in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        by_size = dict(list(own["quantiles_by_set_size"].items())[:_MOST_SIZES])
        _boxes(axes, list(by_size.values()), range(len(by_size)), 0.6, _colours()[0])
        axes.set_xticks(range(len(by_size)), list(by_size))
        correlation = "none" if own["correlation"] is None else f"{own['correlation']:.2f}"
        axes.set(xlabel="Set size", ylabel=name.replace("_", " "), title=f"Rank correlation: {correlation}")
    return figure


def _errors(titles: dict[str, str], groups: Sequence[Record]) -> Figure:
    rows = [(name, group) for name in titles for group in groups][:_MOST_ROWS]
    figure = Plot((9, 1.1 + 0.2 * len(rows)))
    panels = figure.subplots(1, 2, sharey=True)
    for axes, key, title in zip(panels, ("miss_rate", "false_alarm_rate"), ("Misses", "False alarms"), strict=True):
        rates = [group["findings"][name][key] for name, group in rows]
        low, high = _values([rate["interval"] for rate in rates]).T
        places = np.arange(len(rows))
        axes.hlines(places, low, high, color="#9aa4b1", label="95% interval")
        axes.plot(_values([rate["mean"] for rate in rates]), places, "o", color=_colours()[0], label="measured")
        axes.plot(_values([rate.get("target") for rate in rates]), places, "k|", markersize=11, label="target")
        reach = max(rate.get("target", 0) * 4 for rate in rates), 1.2 * max(rate["mean"] or 0 for rate in rates)
        axes.set(title=title, xlim=(-0.003, min(1, max(0.1, *reach))))
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5])
    panels[0].set_yticks(range(len(rows)), [f"{titles[name][:40]}: {group['name'][:40]}" for name, group in rows])
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
