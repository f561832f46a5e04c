"""Whether a group's promises were kept, and how to say so."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import floor, sqrt
from typing import Literal

from monai_conformal.audit.rates import NARROWED, Record
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.fallback import SIDES, of_audited
from monai_conformal.errors import listed
from monai_conformal.notes import percent
from monai_conformal.stats.ranks import cases_needed
from monai_conformal.stats.verdicts import LEVEL, Losses, chance_of
from monai_conformal.tables.groups import group_key
from monai_conformal.tasks.records import (
    GOOD_ACCEPTED,
    MISSED_VOXELS,
    NPV,
    ON_AVERAGE,
    PPV,
    QUOTED_AS_GAIN,
    SIZE_COVERAGE,
    WRONGLY_ACCEPTED,
)

Status = Literal["exceeded", "above", "not_promised", "undecided", "unchecked", "kept"]

WORST_FIRST: tuple[Status, ...] = ("exceeded", "above", "not_promised", "undecided", "unchecked", "kept")
_MOST_SPELLED_OUT = 3
_PER_IMAGE_SLACK = 0.015  # rates per image are approximate


_SUBJECTS = {
    "coverage": "true class missing from the differential",
    "interval_coverage": "true value outside the interval",
    "miss_rate": "{} wrongly ruled out",
    "false_alarm_rate": "{} wrongly ruled in",
    NPV: "rule-outs of {} that were wrong",
    PPV: "rule-ins of {} that were wrong",
    MISSED_VOXELS: "share of {} that the possible mask missed",
    SIZE_COVERAGE: "true size of {} outside the interval",
    WRONGLY_ACCEPTED: "accepted masks of {} that were bad",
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
    note_code: str = ""
    structure: str | None = None

    def quoted(self, value: float, whole: float = 1) -> float:
        """From a loss to the figure that people quote, or back."""
        return whole - value if self.loss in QUOTED_AS_GAIN else value

    @property
    def errors(self) -> int:
        return floor(self.quoted(self.record["count"], self.record["of"]))

    @property
    def error_rate(self) -> float:
        return self.quoted(self.record["mean"])

    @property
    def noise(self) -> float:
        """How far cross-validation strays from a target that its calibrations keep, about."""
        return max(sqrt(self.rate * (1 - self.rate) / self.record["of"]), 1 / float(self.record["of"]))


def judge(calibration: Calibration, record: Record, calibrated: bool, fixed: bool) -> None:
    """Add to a group's record the target, status and lacking cases of each promise, and the group's verdict."""
    promises = list(_promises(calibration, record, calibrated))
    applied = of_audited(calibration, record["group"]) if calibrated else None
    too_small = applied is not None and applied.basis != "group"
    for promise in promises:
        needed = cases_needed(promise.rate, calibration.policy.confidence)
        lacking = (
            None
            if promise.calibrated_on is None or promise.loss in ON_AVERAGE
            else max(0, needed - promise.calibrated_on)
        )
        status = _status(calibration, promise, LEVEL / len(promises), fixed and not too_small)
        if (lacking or too_small or not promise.is_made) and status != "exceeded":
            status = "not_promised"
        promise.record.update(target=round(promise.quoted(promise.rate), 12), status=status, cases_needed=lacking)
    statuses: list[Status] = [promise.record["status"] for promise in promises]
    decides_nothing = record["tested"] and not record[NARROWED]["count"]
    record["status"] = min([*statuses, "undecided"] if decides_nothing else statuses, key=WORST_FIRST.index)
    said = [*_sentences(calibration, record, promises, fixed)]
    if applied and too_small:
        said = [applied.notes[0], *_problems(calibration, promises, ("exceeded",))]
    elif decides_nothing:
        said.insert(
            0, "No finding was decided for any of them." if calibration.findings else "Nothing was narrowed down."
        )
    record["verdict"] = [_size(calibration, record), *said]


def _size(calibration: Calibration, record: Record) -> str:
    sick = [
        f"{own['miss_rate']['of']:,} with {calibration.task.finding_title(name)}"
        + (f" (unknown for {unknown:,})" if (unknown := record["tested"] - own["decided"]["of"]) else "")
        for name, own in record["findings"].items()
    ]
    among = f", {listed(sick)}" if 0 < len(sick) <= _MOST_SPELLED_OUT else ""
    return f"{record['unit'].capitalize()} tested: {record['tested']:,}{among}."


def judge_per_image(calibration: Calibration, record: Record, per_image: Record) -> None:
    """Add to a group's verdict how its rates fared over all images, repeats included."""
    above = [
        f"{_subject(calibration, each)} ({each.error_rate:.1%} against {percent(each.rate)})"
        for each in _promises(calibration, per_image, calibrated=False)
        if each.record["mean"] is not None
        and each.record["of"] >= cases_needed(each.rate)
        and each.error_rate > each.rate + _PER_IMAGE_SLACK + each.noise
    ]
    if above:
        record["status"] = min(record["status"], "above", key=WORST_FIRST.index)
        record["verdict"].append(f"Per image, with repeats, above a target: {listed(above, 8)}.")
    elif record["status"] == "kept":
        record["verdict"].append(
            "Per image, with repeats, no rate that could be checked was above its target by more than 1.5 points and "
            "a standard error."
        )


def _promises(calibration: Calibration, record: Record, calibrated: bool) -> Iterator[_Promise]:
    own = calibration.by_group.get(group_key(record["group"]))
    if calibrated and (applied := of_audited(calibration, record["group"])).basis == "group":
        own = applied.thresholds
    for promise in calibration.task.promises(own):
        name, finding, structure = promise.loss
        measured = (record["findings"][finding] if finding else record["structures"].get(structure, record))[name]
        yield _Promise(
            measured,
            name,
            finding,
            promise.rate,
            promise.cases if calibrated else None,
            promise.is_made or not calibrated,
            note_code=promise.note_code,
            structure=structure,
        )
        for of_class, of_it in record.get("class_coverage", {}).items() if not finding else ():
            yield _Promise(of_it, name, None, promise.rate, promise.cases if calibrated else None, of_class=of_class)


def _status(calibration: Calibration, promise: _Promise, level: float, fixed: bool) -> Status:
    record, cases = promise.record, promise.calibrated_on
    if record["mean"] is None:
        return "unchecked"
    # Where the rate is promised it sits right on its target, and cross-validation lands on either side.
    by_construction = cases is not None and not fixed
    if promise.error_rate <= promise.rate + by_construction * promise.noise + 1e-6:
        return "kept" if record["of"] >= cases_needed(promise.rate) else "unchecked"
    if cases is not None and promise.loss in ON_AVERAGE:  # one calibration may fall short, by an unknown amount
        return "above"
    losses = Losses(promise.errors, record["of"])
    if promise.loss == MISSED_VOXELS:
        squares = record["of"] * (record["mean"] ** 2 + (record["error"] or 0) ** 2 * (record["of"] - 1))
        losses = Losses(record["count"], record["of"], squares)
    calibrated_on = cases if fixed and cases and not promise.of_class else 0
    chance = chance_of(losses, promise.rate, calibrated_on, calibration.policy.confidence)
    return "exceeded" if chance <= level else "above"


def _sentences(calibration: Calibration, record: Record, promises: list[_Promise], fixed: bool) -> Iterator[str]:
    yield from _problems(calibration, promises, ("exceeded", "above"))
    kept = [promise for promise in promises if promise.record["status"] == "kept"]
    people = calibration.unit_of(record["group"])
    yield from _of_coverage(calibration, record, kept)
    of_findings, of_structures = [one for one in promises if one.finding], [one for one in promises if one.structure]
    for own, count, sentence in (
        (of_structures, len(record["structures"]), _of_structure),
        (of_findings, len(calibration.findings), _of_finding),
    ):
        if count > _MOST_SPELLED_OUT:
            yield _tally(own, record)
        else:
            yield from (sentence(calibration, record, one) for one in own if one.record["status"] == "kept")
    if past := [_subject(calibration, each) for each in kept if each.error_rate > each.rate + 0.005]:
        yield f"Above the target by no more than the random variation between folds: {listed(past, 8)}."
    if thin := [
        _subject(calibration, each)
        for each in kept
        if not fixed and each.calibrated_on == cases_needed(each.rate, calibration.policy.confidence)
    ]:
        yield (
            f"These have just enough cases, so the calibration on the whole table will decide more than the folds did: "
            f"{listed(thin, 8)}."
        )
    yield from _unmade_of_structures(calibration, of_structures, people)
    unmade = [(each, each.finding) for each in promises if each.finding and each.record["status"] == "not_promised"]
    for loss, (way, side) in SIDES.items():
        titles = [
            (calibration.task.finding_title(name), each.record["cases_needed"])
            for each, name in unmade
            if each.loss == loss
        ]
        if lacking := [f"{title} ({more} more)" for title, more in titles if more]:
            yield f"Never ruled {way} until the calibration has more {people} {side}: {listed(lacking, 8)}."
        elif titles and loss in (NPV, PPV):
            yield f"Never ruled {way}, since the predictive value could not be shown: {listed(dict(titles), 8)}."
    if unchecked := [_subject(calibration, each) for each in promises if each.record["status"] == "unchecked"]:
        yield f"Too few {people} to check: {listed(unchecked, 8)}."


def _tally(promises: list[_Promise], record: Record) -> str:
    """For many findings or structures."""
    within = sum(promise.record["status"] == "kept" for promise in promises)
    targets = listed(map(percent, sorted({promise.rate for promise in promises})))
    said = f"{within} of the {len(promises)} error rates were within their targets (at most {targets})."
    if promises[0].structure or not (known := sum(own["decided"]["of"] for own in record["findings"].values())):
        return said
    decided = sum(own["decided"]["count"] for own in record["findings"].values())
    return f"{said} A finding was ruled in or out {decided / known:.0%} of the time."


def _of_structure(calibration: Calibration, record: Record, promise: _Promise) -> str:
    rates, people = record["structures"][promise.structure], calibration.unit_of(record["group"])
    title, target = calibration.task.class_title(promise.structure or ""), percent(promise.rate)
    if promise.loss == MISSED_VOXELS:
        growth = rates["growth"]["mean"]
        return (
            f"{title}: the possible mask missed {promise.error_rate:.1%} of it on average (target: at most {target}), "
            f"and the model's mask {rates['missed_by_own_mask']['mean']:.1%}."
        ) + (f" The possible mask was {growth:.2f} times as large." if growth else "")
    if promise.loss == SIZE_COVERAGE:
        factor = rates["size_factor"]["mean"]
        return (
            f"{title}: the interval held the true size for {promise.record['mean']:.0%} of {people} (target: at least "
            f"{percent(promise.rate, complement=True)}){f', up to {factor:.2f} times the size' if factor else ''}."
        )
    good = rates[GOOD_ACCEPTED]["mean"] or 0
    return (
        f"{title}: {rates['accepted']['mean']:.0%} of the masks were accepted, and {good:.0%} of the good ones. "
        f"Of those accepted, {promise.error_rate:.1%} were bad (target: at most {target})."
    )


def _unmade_of_structures(calibration: Calibration, promises: list[_Promise], people: str) -> Iterator[str]:
    unmade = [one for one in promises if one.record["status"] == "not_promised"]
    for loss, words in (
        (MISSED_VOXELS, f"No possible mask until the calibration has more {people} with the structure"),
        (WRONGLY_ACCEPTED, "No mask is accepted, since too few could be shown to be good"),
    ):
        if titles := [calibration.task.class_title(one.structure or "") for one in unmade if one.loss == loss]:
            yield f"{words}: {listed(titles, 8)}."


def _of_coverage(calibration: Calibration, record: Record, kept: list[_Promise]) -> Iterator[str]:
    if kept and kept[0].loss == "coverage" and not kept[0].of_class:
        size, target = record["set_size"]["mean"], percent(kept[0].rate, complement=True)
        held = (
            f"for {record['coverage']['mean']:.0%} of {calibration.unit_of(record['group'])} (target: at least "
            f"{target})"
        )
        if (unit := calibration.task.unit_words) is None:
            yield (
                f"The differential held the true class {held}, with {size:.1f} of {len(calibration.classes)} classes "
                "on average."
            )
        else:
            width = "" if size is None else f", and was {f'{size:.3g} {unit}'.strip()} wide on average"
            yield f"The interval held the true value {held}{width}."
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
                    f"at most {percent(promise.rate)}. " + _explanation(promise, LEVEL / len(promises))
                )


def _explanation(promise: _Promise, level: float) -> str:
    if promise.record["status"] == "exceeded":
        return "That is more than chance explains."
    if promise.loss in ON_AVERAGE and chance_of(Losses(promise.errors, promise.record["of"]), promise.rate) <= level:
        return (
            "That is more than sampling variation explains. The rate is promised only on average over calibrations, "
            "and for patients like those in the calibration set."
        )
    return "That could be chance."


def _subject(calibration: Calibration, promise: _Promise) -> str:
    if promise.of_class:
        return f"{calibration.task.class_title(promise.of_class)} missing from the differential where it is true"
    task, words = calibration.task, _SUBJECTS.get(promise.note_code, _SUBJECTS[promise.loss])
    if promise.structure:
        return words.format(task.class_title(promise.structure))
    return words.format(promise.finding and task.finding_title(promise.finding))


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
    if not (promise.errors or rates[useful]["count"]):
        return f"{calibration.task.finding_title(name)} was never ruled {way}."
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
