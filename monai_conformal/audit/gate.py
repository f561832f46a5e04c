"""The audit of a gate, over repeated splits: half of the patients calibrate it, and the other half is the batch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import numpy as np
from matplotlib.figure import Figure
from pandas import DataFrame

from monai_conformal.audit.page import Plot, check_folder, house_style, write_audit
from monai_conformal.audit.splits import check_splits
from monai_conformal.errors import InputError
from monai_conformal.gate.advice import NO_RETRIES
from monai_conformal.gate.alignment import judge
from monai_conformal.gate.drafts import Draft, as_drafts
from monai_conformal.gate.gate import FittedSplit, Referenced, Rows
from monai_conformal.gate.policy import GatePolicy, PredictorName, as_gate_policy
from monai_conformal.gate.similarity import Floats
from monai_conformal.progress import Progress, quietly
from monai_conformal.tables.frames import TableSource
from monai_conformal.tables.groups import group_name
from monai_conformal.tables.table import naming

CONSTANT_DRAFT = "No finding."
_FEWEST_PATIENTS = 20
_MEASURES = ("fdr", "power", "released")


@dataclass(frozen=True)
class _Setting:
    policy: GatePolicy
    referenced: int  # patients


def gate_metrics(
    policy: GatePolicy, drafts: Sequence[Draft], splits: int, seed: int, progress: Progress
) -> dict[str, Any]:
    cases = Referenced.of(policy, drafts)
    names, patient = np.unique(cases.patients, return_inverse=True)
    if len(names) < _FEWEST_PATIENTS:
        raise InputError(
            f"There are {len(names)} patients, and the evaluation needs at least {_FEWEST_PATIENTS}. Add drafts of "
            f"more patients."
        )
    targets = sorted({policy.fdr, *(step / 20 for step in range(1, 11))})
    own = _Setting(policy.model_copy(update={"fitting_share": cases.fitting_share(policy)}), len(names) // 2)
    variants = list(_variants(own, cases))
    averaged = own
    if policy.stream_confidence:  # what the other kind of promise would release
        other = policy.model_copy(update={"confidence": "on_average"})
        averaged = _Setting(other, own.referenced)
    settings = {id(setting): setting for setting in (own, averaged, *(setting for _, _, setting in variants))}
    trials = defaultdict(list)
    random = np.random.default_rng(seed)
    for _ in progress(range(splits), "Splitting", splits):
        place, draws = random.permutation(len(names))[patient][cases.rows], random.random(len(names))[patient]
        batch = cases.rows[place >= own.referenced]
        for key, setting in settings.items():
            split = FittedSplit.of(setting.policy, cases, cases.rows[place < setting.referenced], draws)
            trials[key].append(
                [_outcome(setting.policy.model_copy(update={"fdr": fdr}), split, batch) for fdr in targets]
            )
    results = {key: np.array(each) for key, each in trials.items()}  # splits, targets, all and each group, measures
    by: dict[str, dict[str, Any]] = defaultdict(dict)
    for kind, name, setting in variants:
        by[kind][name] = _curve(results[id(setting)][:, :, 0], targets)
    for number, group in enumerate(cases.examined.groups if policy.groups else (), 1):
        by["group"][group_name(group)] = _curve(results[id(own)][:, :, number], targets)
    return {
        "format_version": 1,
        "policy": policy.model_dump(mode="json", exclude={"labeler": {"checkpoint"}}),
        "splits": splits,
        "seed": seed,
        "drafts": len(cases.rows),
        "ineligible": int((~cases.examined.eligible[cases.rows]).sum()),
        "referenced_patients": own.referenced,
        "baselines": _baselines(policy, cases, drafts),
        "gate": _curve(results[id(own)][:, :, 0], targets),
        "on_average": _curve(results[id(averaged)][:, :, 0], targets) if policy.stream_confidence else None,
        "by": dict(by),
    }


def _variants(own: _Setting, cases: Referenced) -> Iterator[tuple[str, str, _Setting]]:
    """One thing changed at a time. A setting that equals the policy's is that very object, and is run once."""

    def changed(referenced: int = own.referenced, **keys: object) -> _Setting:
        setting = _Setting(own.policy.model_copy(update=keys), referenced)
        return own if setting == own else setting

    for name in get_args(PredictorName) if not cases.examiner.inputs.score else ():
        if name != "xgboost" or find_spec(name) or name == own.policy.predictor:
            yield "predictor", name, changed(predictor=name)
    for part in (4, 2, 1):
        yield "referenced", str(own.referenced // part), changed(own.referenced // part)
    for share in sorted({0.3, 0.5, 0.7, own.policy.fitting_share}) if own.policy.fitting_share else ():
        yield "fitting_share", str(share), changed(fitting_share=share)


def _outcome(policy: GatePolicy, split: FittedSplit, batch: Rows) -> list[tuple[float, ...]]:
    """For the whole batch, then for each group."""
    examined, aligned = split.cases.examined, split.cases.aligned[batch]
    members = [examined.group_index[batch] == number for number in range(len(examined.groups))]
    released = np.zeros(len(batch), dtype=bool)
    for number, member in enumerate(members):
        eligible = member & split.eligible[batch]
        released[eligible] = split.group_gate(policy, number).select(policy, split.scores[batch[eligible]])[0]

    def measures(some: Any) -> tuple[float, ...]:
        out, good = released[some], aligned[some]
        return tuple(
            part.sum() / max(whole, 1)
            for part, whole in ((out & ~good, out.sum()), (out & good, good.sum()), (out, len(out)))
        )

    return [measures(some) for some in (slice(None), *members)]


def _curve(trials: Floats, targets: list[float]) -> list[dict[str, float]]:
    """A split that releases nothing has no bad draft among its releases, so the share of such splits is given too."""
    means, errors = trials.mean(axis=0), trials.std(axis=0, ddof=1) / len(trials) ** 0.5
    return [
        {
            "target": target,
            **dict(zip(_MEASURES, means[place].tolist(), strict=True)),
            **{f"{name}_error": error for name, error in zip(_MEASURES, errors[place].tolist(), strict=True)},
            "splits_over_target": float((trials[:, place, 0] > target).mean()),
            "splits_without_release": float((trials[:, place, 2] == 0).mean()),
        }
        for place, target in enumerate(targets)
    ]


def _baselines(policy: GatePolicy, cases: Referenced, drafts: Sequence[Draft]) -> dict[str, float | None]:
    """The share of bad drafts without a gate. That of the constant draft needs references."""
    counted = [drafts[row] for row in cases.rows]
    constant = None
    if all(draft.aligned is None for draft in counted):
        same = [replace(draft, text=CONSTANT_DRAFT) for draft in counted]
        constant = 1 - float(np.mean(judge(policy, cases.examiner.labeler, same)))
    return {"release_everything": 1 - float(cases.aligned[cases.rows].mean()), "constant_no_finding": constant}


_Curve = Sequence[Mapping[str, float]]

_BASELINES = {"release_everything": "release everything", "constant_no_finding": 'always "no finding"'}
_HEADINGS = {
    "group": "group",
    "predictor": "predictor",
    "referenced": "number of patients with a reference report",
    "fitting_share": "share of patients set aside for fitting",
}
_MOST_CURVES = 8


class GateEvaluation:
    """The result of `evaluate_gate`. Print it to see the false discovery rate (FDR) and the power at each target.

    Attributes:
        metrics: all numbers of the audit, as `metrics.json` holds them.
    """

    def __init__(
        self, policy: GatePolicy, drafts: Sequence[Draft], splits: int, seed: int, progress: Progress = quietly
    ) -> None:
        self.metrics = metrics = gate_metrics(policy, drafts, splits, seed, progress)
        self._advice = _advice(policy, metrics["gate"], metrics["on_average"], metrics["referenced_patients"])

    def to_frame(self) -> DataFrame:
        """Return a DataFrame with a row for each `target` FDR.

        Returns:
            A DataFrame with the means over the splits of `fdr` (the share of released drafts that are bad), `power`
            (the share of good drafts that are released) and `released`, each with its standard error in
            `<name>_error`. `splits_over_target` and `splits_without_release` are shares of the splits. A split that
            releases nothing counts as an FDR of 0.
        """
        return DataFrame(self.metrics["gate"])

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """The matplotlib figures of FDR and power, by the name of the setting that each one varies."""
        with house_style():
            return {kind: _figure(curves, self.metrics["baselines"]) for kind, curves in self.metrics["by"].items()}

    def save(self, folder: Path | str) -> None:
        """Write the audit: `index.html`, `metrics.json` and the figures as PDF in `figures/`.

        Args:
            folder: the folder to write to. An earlier audit in it is replaced.

        Raises:
            InputError: if `folder` is a file, or a file that is not from an audit would be overwritten.
        """
        check_folder(out := Path(folder))
        words = {"headings": _HEADINGS, "baselines": _BASELINES, "advice": self._advice}
        with house_style():
            write_audit(out, "gate.html", self.metrics, self.figures, (), most=_MOST_CURVES, **words)

    def __repr__(self) -> str:
        return "\n".join([_summary(self.metrics), *self._advice])


def evaluate_gate(
    policy: GatePolicy | Mapping[str, Any] | Path | str,
    drafts: "Sequence[Draft] | TableSource",
    *,
    splits: int = 100,
    seed: int = 0,
) -> GateEvaluation:
    """Audit a gate policy: measure its false discovery rate (FDR) and its power over random splits.

    In each split, half of the patients fit and calibrate a gate, which is then applied to the other half. The FDR is
    the share of released drafts that are bad, and the power is the share of good drafts that are released.

    Args:
        policy: the path of a gate policy file, or a mapping with the same keys.
        drafts: a sequence of `Draft`, or a draft table as a DataFrame or a path. Each draft needs its `reference`
            or `aligned`.
        splits: how many times the patients are split in half, from 2 to 10,000.
        seed: the seed of the random splits.

    Returns:
        The `GateEvaluation`. Print it, or use its `to_frame()`, `figures` and `save(folder)`.

    Raises:
        InputError: if the policy or the table is not valid, or there are fewer than 20 patients.

    Example:
        >>> known = [Draft(str(n), "No effusion.", score=n / 200, aligned=n >= 40) for n in range(200)]
        >>> curve = evaluate_gate({"fdr": 0.1, "mode": "batch"}, known, splits=5).to_frame().set_index("target")
        >>> bool(curve.loc[0.1, "power"] > 0.9)
        True
    """
    check_splits(splits)
    policy, given = as_gate_policy(policy), as_drafts(drafts, referenced=True)
    with naming(drafts):
        return GateEvaluation(policy, given, splits, seed)


def _advice(policy: GatePolicy, curve: _Curve, on_average: _Curve | None, referenced: int) -> list[str]:
    """What would open a gate that most splits leave closed."""

    def lowest_open(points: _Curve) -> Mapping[str, float] | None:
        return next(
            (one for one in points if one["target"] >= policy.fdr and one["splits_without_release"] <= 0.5), None
        )

    if (own := lowest_open(curve)) and own["target"] == policy.fdr:
        return []
    lines = [f"At {policy.fdr:g}, most splits release nothing."]
    for kind, point in (("`confidence: on_average` and ", lowest_open(on_average or ())), ("", own)):
        if point:
            lines.append(
                f"With {kind}`fdr: {point['target']:g}`, {point['power']:.0%} of the good drafts are released."
            )
    lines.append(
        f"Each split had {referenced:,} patients with a reference report. `gate calibrate` estimates how many would "
        f"open the gate."
    )
    return [*lines, NO_RETRIES]


def _figure(curves: Mapping[str, _Curve], baselines: Mapping[str, float | None]) -> Figure:
    figure = Plot((9, 3.6))
    bad, good = figure.subplots(1, 2)
    for name, curve in list(curves.items())[:_MOST_CURVES]:
        column = {key: np.array([point[key] for point in curve]) for key in curve[0]}
        for axes, key in ((bad, "fdr"), (good, "power")):
            [line] = axes.plot(column["target"], column[key], label=name if axes is bad else None)
            low, high = (column[key] + sign * 2 * column[f"{key}_error"] for sign in (-1, 1))
            axes.fill_between(column["target"], low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    bad.axline((0, 0), slope=1, color="black", linewidth=0.8, label="target")
    for (key, name), style in zip(_BASELINES.items(), ("--", ":"), strict=True):
        if (share := baselines[key]) is not None:
            bad.axhline(share, color="#555555", linestyle=style, linewidth=1, label=name)
    bad.set(xlabel="Target FDR", ylabel="FDR: bad drafts among those released", xlim=(0, None), ylim=(0, None))
    good.set(xlabel="Target FDR", ylabel="Power: good drafts that are released", xlim=(0, None), ylim=(0, 1.03))
    figure.legend(loc="outside right upper")
    return figure


def _summary(metrics: Mapping[str, Any]) -> str:
    lines = [f"Means over {metrics['splits']} splits of {metrics['drafts']:,} drafts, with standard errors.", ""]
    lines.append(f"{'target':<8}{'FDR':<16}{'power':<16}released")
    for point in metrics["gate"]:
        cells = "".join(f"{point[key]:.3f} ± {point[f'{key}_error']:.3f}   " for key in ("fdr", "power"))
        lines.append(f"{point['target']:<8g}{cells}{point['released']:.3f}")
    known = {name: metrics["baselines"][key] for key, name in _BASELINES.items()}
    shares = ", ".join(f"{name} {share:.3f}" for name, share in known.items() if share is not None)
    return "\n".join([*lines, "", f"FDR without a gate: {shares}."])
