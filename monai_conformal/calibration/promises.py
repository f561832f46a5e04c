"""What a calibration promises, in words: for one case, and for every group."""

from collections.abc import Sequence
from itertools import groupby

from monai_conformal.calibration.advice import Advice
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.decision import Decision
from monai_conformal.calibration.fallback import SIDES, of_cell
from monai_conformal.errors import listed
from monai_conformal.notes import Note, percent
from monai_conformal.stats.ranks import cases_needed
from monai_conformal.tables.groups import ANY, Group, group_key, group_name
from monai_conformal.tasks.records import (
    MISSED_VOXELS,
    NPV,
    ON_AVERAGE,
    PPV,
    QUOTED_AS_GAIN,
    SIZE_COVERAGE,
    WRONGLY_ACCEPTED,
    Promise,
    Thresholds,
    Tuning,
)

_WITHOUT_OWN = {
    "cautious": "Its cases get the most cautious thresholds of the groups that they could belong to.",
    "pooled": "Its cases get the pooled thresholds.",
    "none": "For its cases, nothing is narrowed down and no finding is decided.",
}
_LABELS = {
    "coverage": "set covers {rate}",
    "interval_coverage": "interval covers {rate}",
    MISSED_VOXELS: "{structure}: possible mask misses at most {rate}",
    SIZE_COVERAGE: "{structure}: size interval covers {rate}",
    WRONGLY_ACCEPTED: "{structure}: accept, at most {rate} under a Dice of {dice}",
    "miss_rate": "{finding}: rule out, misses at most {rate}",
    "false_alarm_rate": "{finding}: rule in, false alarms at most {rate}",
    NPV: "{finding}: rule out, at least {rate} right",
    PPV: "{finding}: rule in, at least {rate} right",
}


def promises(calibration: Calibration, decision: Decision, nouns: tuple[str, str] = ("image", "images")) -> list[Note]:
    """Sentences for a report. `nouns` name one case and several. The decision's notes tell why anything is left out."""
    if decision.basis != "group":
        return [Note("no_promise")]
    task, policy = calibration.task, calibration.policy
    cells = [calibration.by_group[group_key(cell)] for cell in calibration.cells(decision.group)]

    def unit_of(group: Group) -> str:
        return "patients" if calibration.unit_of(group) == "patients" else nouns[1]

    made = [one for one in task.promises(cells[0] if len(cells) == 1 else task.most_cautious(cells)) if one.is_made]
    # A stricter threshold keeps an error rate, but need not keep a predictive value.
    shifted = {note.fields["finding"] for note in decision.notes if note.code == "prevalence_suspended"}
    unit = unit_of(decision.group)
    notes = _of_structures(calibration, [one for one in made if one.loss.structure], unit)
    for (finding, alone), each in groupby(
        (one for one in made if not one.loss.structure),
        lambda one: (one.loss.finding, one.note_code in (NPV, PPV) and one.note_code),
    ):
        title, said = task.finding_title(finding) if finding else "", list(each)
        fields = {one.loss.name: _quoted(one) for one in said} | ({"finding": title} if title else {})
        if not alone or (len(cells) == 1 and title not in shifted):
            notes.append(Note("_and_".join(one.note_code for one in said), unit=unit, **fields))
    if len(cells) == 1:
        notes.append(Note("calibrated_on", cases=cells[0].cases, unit=unit))
    else:
        groups = "; ".join(f"{own.cases:,} {unit_of(own.group)} with {group_name(own.group)}" for own in cells)
        notes += [Note("calibrated_on_each", groups=groups)]
        notes += [Note("not_for_combination")] if len(policy.cells(decision.group)) > 1 else []
    return [*notes, _reach(calibration, decision.group, nouns[0])]


def _of_structures(calibration: Calibration, made: Sequence[Promise], unit: str) -> list[Note]:
    """One sentence for each kind of promise, which names the structures that have it."""
    task, notes = calibration.task, []
    for note_code, rate in {one.note_code: _quoted(one) for one in made}.items():
        titles = [task.class_title(one.loss.structure or "") for one in made if one.note_code == note_code]
        named = "Each structure" if len(titles) == len(task.structures) > 1 else "; ".join(titles)
        notes.append(Note(note_code, structures=named, rate=rate, unit=unit, **task.promise_fields()))
    return notes


def _quoted(promise: Promise) -> str:
    return percent(promise.rate, complement=promise.loss.name in QUOTED_AS_GAIN)


def _reach(calibration: Calibration, group: Group, noun: str = "image") -> Note:
    """For which cases the rates hold, and how surely."""
    if calibration.unit_of(group) == "images":
        return Note("per_image", noun=noun)
    confidence = calibration.policy.confidence
    fields = {"noun": noun} | ({"confidence": percent(confidence)} if confidence else {})
    if not calibration.covers_repeats or calibration.policy.first_study_of(group) == "yes":
        return Note("per_patient_with_confidence" if confidence else "per_patient", **fields)
    case = "a new patient's first study" if calibration.knows_first_studies else f"any one {noun} of a new patient"
    return Note("with_repeats_and_confidence" if confidence else "with_repeats", case=case, **fields)


def summary(calibration: Calibration) -> str:
    """Per group, what is promised and how many more cases the rest needs."""
    unit, tuning = calibration.unit, calibration.task.tuning
    lines = [f"Calibration {calibration.id}: {calibration.pooled.cases:,} {unit} from {calibration.rows:,} rows."]
    if calibration.tuning_cases:
        shown = list(tuning._asdict().items())[: 1 if tuning[1:] == Tuning()[1:] else None]
        lines.append(f"Tuned on {calibration.tuning_cases:,} other cases: {', '.join(f'{k} {v:g}' for k, v in shown)}.")
    if scope := calibration.scope.summary():
        lines.append(f"Scope, outside which nothing is decided: {scope}.")
    if not calibration.has_label:
        lines.append("No set or interval is promised, since too few cases have a `label`.")
    if calibration.unlabelled:
        lines.append(
            f"These findings have no labels, so they are never decided or shown: {listed(calibration.unlabelled, 20)}."
        )
    advice = Advice(calibration)
    for own in calibration.groups:
        counted = calibration.unit_of(own.group)[: -1 if own.cases == 1 else None]
        further = f", and {own.repeats:,} further images of patients" if own.repeats else ""
        lines += ["", f"{group_name(own.group)}: {own.cases:,} {counted}{further}"]
        lines += [f"  {line}" for line in (*_group_lines(calibration, own), *advice.for_group(own))]
    lines += ["", _reach(calibration, {})]
    if any(ANY in own.group.values() for own in calibration.groups):
        lines.append("The rates hold for each value above, and not for combinations of values.")
    return "\n".join(
        [*lines, "The promises hold only if new cases are exchangeable with the calibration cases of their group."]
    )


def _group_lines(calibration: Calibration, own: Thresholds) -> list[str]:
    policy, enough, asked = calibration.policy, calibration.has_enough(own), calibration.task.promises(own)

    def state(rate: float, cases: int, kind: str = "", is_made: bool = True) -> str:
        if cases < (needed := cases_needed(rate, policy.confidence)):
            return f"NOT promised: needs {needed - cases:,} more{kind} (has {cases:,} of {needed:,})"
        if not enough:
            return "NOT promised: the group is too small"
        return (
            f"promised ({cases:,}{kind or ' cases'})"
            if is_made
            else "NOT promised: the predictive value was not reached"
        )

    rows = [("group is calibrated", state(policy.alpha, own.cases))] if all(one.loss.finding for one in asked) else []
    for one in asked:
        fields = one.loss._asdict() | calibration.task.promise_fields() | {"rate": _quoted(one)}
        label = _LABELS.get(one.note_code, _LABELS[one.loss.name]).format_map(fields)
        blocked = f", but never given: it includes {listed(one.blocked_by)}" if enough and one.blocked_by else ""
        side = f" {SIDES[one.loss.name][1]}" if one.loss.finding else " with it" * (one.loss.name == MISSED_VOXELS)
        said = state(one.rate, one.cases, side, one.is_made)
        if enough and one.loss.name in ON_AVERAGE:  # no count of cases is sure to give it
            said = "promised, on average" if one.is_made else "NOT promised: no threshold reaches it"
        if enough and one.loss.name == SIZE_COVERAGE and not one.is_made:
            said = "NOT promised: no case has it"
        rows.append((label, said + blocked))
    width = max(len(label) for label, _ in rows)
    remarks = calibration.task.remarks(own) if enough else [_WITHOUT_OWN[of_cell(calibration, own.group).basis]]
    return [*(f"{label:<{width}}  {text}" for label, text in rows), *remarks]
