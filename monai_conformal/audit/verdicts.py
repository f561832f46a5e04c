"""Whether a group's promises were kept, and how to say so."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import floor
from typing import Literal

from scipy.stats import betabinom, binom

from monai_conformal.audit.rates import Record
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.fallback import SIDES, of_audited
from monai_conformal.errors import listed
from monai_conformal.notes import percent
from monai_conformal.stats.ranks import cases_needed, tail_rank
from monai_conformal.tables.groups import group_key
from monai_conformal.tasks.records import NPV, PPV, QUOTED_AS_GAIN

Status = Literal["exceeded", "above", "not_promised", "unchecked", "kept"]

WORST_FIRST: tuple[Status, ...] = ("exceeded", "above", "not_promised", "unchecked", "kept")
_LEVEL = 0.05
_MOST_SPELLED_OUT = 3
_PER_IMAGE_SLACK = 0.015  # rates per image are approximate


_SUBJECTS = {
    "coverage": "true class missing from the differential",
    "interval_coverage": "true value outside the interval",
    "miss_rate": "{} wrongly ruled out",
    "false_alarm_rate": "{} wrongly ruled in",
    NPV: "rule-outs of {} that were wrong",
    PPV: "rule-ins of {} that were wrong",
}


@dataclass(frozen=True)
class _Promise:
    """A promise beside what was measured of it. `calibrated_on` is None for a group that the policy does not name."""

    record: Record
    loss: str
    finding: str | None
    rate: float
    calibrated_on: int | None
    is_made: bool = True
    of_class: str | None = None
    wording: str = ""

    @property
    def measured(self) -> Record:
        """The mean and its error, as the promise means them."""
        own: Record = self.record.get("as_promised", self.record)
        return own

    def quoted(self, value: float, whole: float = 1) -> float:
        """From a loss to the figure that people quote, or back."""
        return whole - value if self.loss in QUOTED_AS_GAIN else value

    @property
    def errors(self) -> int:
        """A loss between 0 and 1 varies no more than one that is 0 or 1, so its sum is tested as a count."""
        return floor(self.quoted(self.record["count"], self.record["of"]))

    @property
    def error_rate(self) -> float:
        return self.quoted(self.measured["mean"])


def judge(calibration: Calibration, record: Record, calibrated: bool, fixed: bool) -> None:
    """Add to a group's record the target, status and lacking cases of each promise, and the group's verdict."""
    promises = list(_promises(calibration, record, calibrated))
    applied = of_audited(calibration, record["group"]) if calibrated else None
    too_small = applied is not None and applied.basis != "group"
    for promise in promises:
        needed = cases_needed(promise.rate, calibration.policy.confidence)
        lacking = (
            None
            if promise.calibrated_on is None or promise.loss in (NPV, PPV)
            else max(0, needed - promise.calibrated_on)
        )
        status = _status(calibration, promise, _LEVEL / len(promises), fixed and not too_small)
        if (lacking or too_small or not promise.is_made) and status != "exceeded":
            status = "not_promised"
        promise.record.update(target=round(promise.quoted(promise.rate), 12), status=status, cases_needed=lacking)
    record["status"] = min((promise.record["status"] for promise in promises), key=WORST_FIRST.index)
    if applied and too_small:
        record["verdict"] = [applied.notes[0], *_problems(calibration, promises, ("exceeded",))]
    else:
        record["verdict"] = [*_sentences(calibration, record, promises)]


def judge_per_image(calibration: Calibration, record: Record, per_image: Record) -> None:
    """Add to a group's verdict how its rates fared over all images, repeats included."""
    above = [
        f"{_subject(calibration, each)} ({each.error_rate:.1%} against {percent(each.rate)})"
        for each in _promises(calibration, per_image, calibrated=False)
        if each.record["mean"] is not None
        and each.record["of"] >= cases_needed(each.rate)
        and each.error_rate > each.rate + _PER_IMAGE_SLACK + 3 * (each.measured["error"] or 0)
    ]
    if above:
        record["status"] = min(record["status"], "above", key=WORST_FIRST.index)
        record["verdict"].append(f"Per image, with repeats, above a target: {listed(above, 8)}.")
    elif record["status"] == "kept":
        record["verdict"].append("Per image, with repeats, no rate was more than 1.5 points above its target.")


def _promises(calibration: Calibration, record: Record, calibrated: bool) -> Iterator[_Promise]:
    own = calibration.by_group.get(group_key(record["group"]))
    if calibrated and (applied := of_audited(calibration, record["group"])).basis == "group":
        own = applied.thresholds
    for promise in calibration.task.promises(own):
        name, finding, _ = promise.loss
        measured = record["findings"][finding][name] if finding else record[name]
        yield _Promise(
            measured,
            name,
            finding,
            promise.rate,
            promise.cases if calibrated else None,
            promise.is_made or not calibrated,
            wording=promise.wording,
        )
        for of_class, of_it in record.get("class_coverage", {}).items() if not finding else ():
            yield _Promise(of_it, name, None, promise.rate, promise.cases if calibrated else None, of_class=of_class)


def _status(calibration: Calibration, promise: _Promise, level: float, fixed: bool) -> Status:
    record, cases = promise.record, promise.calibrated_on
    if record["mean"] is None:
        return "unchecked"
    # Where the rate is promised it sits right on its target, and the mean of a few splits lands on either side.
    noise = 0 if cases is None else 3 * (promise.measured["error"] or 0)
    if promise.error_rate <= promise.rate + noise + 1e-6:
        by_construction = cases is not None and record["error"] is not None
        return "kept" if by_construction or record["of"] >= cases_needed(promise.rate) else "unchecked"
    if fixed and promise.loss in (
        NPV,
        PPV,
    ):  # one calibration's own value may fall short, by an amount that is not known
        return "above"
    if (
        fixed
        and cases
        and not promise.of_class
        and (j := tail_rank(cases, promise.rate, calibration.policy.confidence))
    ):
        # One calibration's own error rate is a draw from a beta distribution, and may lie above the target by chance.
        chance = betabinom.sf(promise.errors - 1, record["of"], j, cases + 1 - j)
    else:
        chance = binom.sf(promise.errors - 1, record["of"], promise.rate)
    return "exceeded" if chance <= level else "above"


def _sentences(calibration: Calibration, record: Record, promises: list[_Promise]) -> Iterator[str]:
    yield from _problems(calibration, promises, ("exceeded", "above"))
    kept = [promise for promise in promises if promise.record["status"] == "kept"]
    people = calibration.unit_of(record["group"])
    yield from _of_coverage(calibration, record, kept)
    if len(calibration.findings) > _MOST_SPELLED_OUT:
        within = sum(bool(promise.finding) for promise in kept)
        total = sum(bool(promise.finding) for promise in promises)
        yield f"{within} of the {total} rates of the findings were within their targets."
    else:
        yield from (_of_finding(calibration, record, promise) for promise in kept if promise.finding)
    if past := [_subject(calibration, each) for each in kept if each.error_rate > each.rate + 0.005]:
        yield f"Past the target by no more than the noise of the splits; more splits lessen it: {listed(past, 8)}."
    if thin := [
        calibration.task.finding_title(each.finding)
        for each in kept
        if each.finding
        and each.loss == "miss_rate"
        and record["findings"][each.finding].get("splits_with_rule_out", 1) < 0.9
    ]:
        yield f"Half of this table was often too little to rule out, though the whole is enough: {listed(thin, 8)}."
    unmade = [(each, each.finding) for each in promises if each.finding and each.record["status"] == "not_promised"]
    for loss, (way, side) in SIDES.items():
        titles = [
            (calibration.task.finding_title(name), each.record["cases_needed"])
            for each, name in unmade
            if each.loss == loss
        ]
        if lacking := [f"{title} ({more} more)" for title, more in titles if more]:
            yield f"Never ruled {way} until more {people} {side} calibrate: {listed(lacking, 8)}."
        elif titles and loss in (NPV, PPV):
            yield f"Never ruled {way}, since the predictive value could not be shown: {listed(dict(titles), 8)}."
    if unchecked := [_subject(calibration, each) for each in promises if each.record["status"] == "unchecked"]:
        yield f"Too few {people} to check: {listed(unchecked, 8)}."


def _of_coverage(calibration: Calibration, record: Record, kept: list[_Promise]) -> Iterator[str]:
    people = calibration.unit_of(record["group"])
    if kept and kept[0].wording == "interval_coverage":
        width = record["set_size"]["mean"]
        yield f"The interval held the true value for {record['coverage']['mean']:.0%} of {people}" + (
            "." if width is None else f", and was {width:.3g} wide on average."
        )
    elif kept and kept[0].loss == "coverage" and not kept[0].of_class:
        yield (
            f"The differential held the true class for {record['coverage']['mean']:.0%} of {people}, "
            f"with {record['set_size']['mean']:.1f} of {len(calibration.classes)} classes on average."
        )
    if by_class := [each for each in kept if each.of_class]:
        worst = max(by_class, key=lambda each: each.error_rate)
        title = calibration.task.class_title(worst.of_class or "")
        yield f"The least covered class, {title}, was held for {worst.record['mean']:.0%} of those who have it."


def _problems(calibration: Calibration, promises: list[_Promise], statuses: tuple[Status, ...]) -> Iterator[str]:
    for status in statuses:
        for promise in promises:
            if promise.record["status"] == status:
                subject = _subject(calibration, promise)
                yield (
                    f"{subject[0].upper()}{subject[1:]}: {promise.error_rate:.1%} against a target of "
                    f"{percent(promise.rate)}. "
                    + ("That is more than chance explains." if status == "exceeded" else "That could be chance.")
                )


def _subject(calibration: Calibration, promise: _Promise) -> str:
    if promise.of_class:
        return f"{calibration.task.class_title(promise.of_class)} missing from the differential where it is true"
    return _SUBJECTS.get(promise.wording, _SUBJECTS[promise.loss]).format(
        promise.finding and calibration.task.finding_title(promise.finding)
    )


def _of_finding(calibration: Calibration, record: Record, promise: _Promise) -> str:
    name, people = promise.finding or "", calibration.unit_of(record["group"])
    rates = record["findings"][name]
    if promise.loss in (NPV, PPV):
        return (
            f"Of the rule-{SIDES[promise.loss][0]}s of {calibration.task.finding_title(name)}, "
            f"{promise.record['mean']:.1%} were right "
            f"(target: at least {percent(promise.rate, complement=True)}, on average over calibrations)."
        )
    wrong, right, useful = ("with", "without", "ruled_out_without")
    if (way := SIDES[promise.loss][0]) == "in":
        wrong, right, useful = ("without", "with", "ruled_in_with")
    sentence = (
        f"{calibration.task.finding_title(name)} was ruled {way} for {promise.error_rate:.1%} of {people} {wrong} "
        f"it (target: at most {percent(promise.rate)})"
    )
    if rates[useful]["mean"] is not None:
        sentence += f", and for {rates[useful]['mean']:.0%} of those {right} it"
    predictive = rates["positive_predictive_value"]["mean"]
    if way == "in" and predictive is not None and predictive < 0.5:
        sentence += f". Of the rule-ins, {1 - predictive:.0%} were wrong"
    return sentence + "."
