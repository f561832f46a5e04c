"""Propose a calibration and a gate from the ledger's labelled cases, and compare them with those in use."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from math import ceil, floor

from sqlalchemy import Engine, select

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.cases import FEWEST_TUNING_PATIENTS
from monai_conformal.calibration.decision import decide
from monai_conformal.calibration.fitting import fit
from monai_conformal.calibration.promises import summary
from monai_conformal.errors import InputError
from monai_conformal.fingerprints import same_model
from monai_conformal.gate.alignment import is_empty, judge
from monai_conformal.gate.drafts import Draft
from monai_conformal.gate.gate import Gate, calibrate_gate
from monai_conformal.gate.release import apply_gate
from monai_conformal.gate.release import summary as gate_summary
from monai_conformal.node.monitoring.calibrations import keep, load_calibration, load_gate
from monai_conformal.node.monitoring.cases import StoredCase, writing_cases
from monai_conformal.node.monitoring.drift import Watcher
from monai_conformal.node.monitoring.evidence import fits, groups_of, scored_cases, tallied, true_labels
from monai_conformal.node.monitoring.rates import (
    CalibrationComparison,
    Releases,
    Tally,
    by_group,
    contribution,
    tallied_groups,
    watched_losses,
    width_unit,
)
from monai_conformal.node.monitoring.state import PREVALENCE, Monitor, find_monitor, newest
from monai_conformal.node.recalibration.shortfalls import TooFewCasesError, shortfalls
from monai_conformal.node.store.actions import log_action
from monai_conformal.node.store.schema import actions, alarms, cases, read_rows, read_values
from monai_conformal.pipeline.top_class import TopClass
from monai_conformal.tables.groups import group_name
from monai_conformal.tables.names import comparable
from monai_conformal.tasks.drafting import ONLY_A_GATE
from monai_conformal.tasks.records import Tuning

# A patient's key assigns them to one part for good, so nothing is ever fitted on the patients held out for comparing.
_GATE_FROM, _COMPARE_FROM = 0.45, 0.8

_PROPOSE = "propose calibration"
_MORE = "Label the cases that `labels export` lists, or label a whole period with `labels import --complete`."


def propose(engine: Engine, model: str | None, user: str, since: float = 0) -> str:
    """Keep a new calibration in the ledger, without switching to it, and give its id. Cases begin at `since`."""
    watcher = Watcher(engine, find_monitor(engine, model).id)
    while watcher() is not None:  # the newest labels may hold an alarm
        pass
    monitor = find_monitor(engine, model)
    with engine.connect() as connection:
        start = newest(connection, monitor)
    old = load_calibration(engine, monitor)
    if not old.policy.has_outputs:
        raise InputError(ONLY_A_GATE)
    rows = [case for case in _eligible(engine, monitor, old, start) if case.time >= since]
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as raised:
        warnings.filterwarnings("ignore", module=r"pydicom\.")  # another thread's, which may quote a patient
        new, gate, no_gate, comparison = _made(engine, monitor, old, rows)
    comparison["warnings"] = [*_short_of_repeats(new, rows)]
    comparison["warnings"] += dict.fromkeys(str(warning.message) for warning in raised)
    if gate and comparison["gate"]:
        comparison["gate"]["tries"] = len({gate.id, *_gates_tried(engine, monitor, rows)})
    with writing_cases(engine, monitor.id) as writer:
        if new.id == writer.monitor.calibration:
            reason = f"These cases give the calibration in use, {new.id}. A new one needs at least 1 more case. {_MORE}"
            raise TooFewCasesError(reason, shortfalls(old, new), calibrating_share(new, bool(gate)))
        keep(writer, new, gate, "ledger", start, no_gate=no_gate, comparison=comparison)
        told: dict[str, object] = {"model": monitor.model, "new": new.id, "gate": gate and gate.id}
        told |= {f"cases_to_{use}": count for use, count in comparison["cases"].items()}
        log_action(writer.connection, user, _PROPOSE, **told)
    return new.id


def _eligible(engine: Engine, monitor: Monitor, old: Calibration, start: dict[str, int]) -> Sequence[StoredCase]:
    """The cases that count, and came after every calibration's first alarm and after their own groups' alarms.

    An alarm on prevalence is one for all groups if a predictive value is promised, and otherwise none.
    """
    with engine.connect() as connection:
        known = select(alarms).where(alarms.c.monitor == monitor.id, alarms.c.id <= start["after_alarm"])
        raised = connection.execute(known.order_by(alarms.c.last_case)).all()
        query = select(cases).where(cases.c.monitor == monitor.id, cases.c.turn.between(1, monitor.turns))
        rows = read_rows(connection, StoredCase, query.order_by(cases.c.turn))
    predictive = {name for name, finding in old.policy.findings.items() if finding.ppv or finding.npv}
    shifts = [alarm.last_case for alarm in raised if alarm.kind == PREVALENCE and alarm.group in predictive]
    raised = [alarm for alarm in raised if alarm.kind != PREVALENCE]
    firsts = {alarm.calibration: alarm.last_case for alarm in reversed(raised)}
    after = {comparable(alarm.group): alarm.last_case for alarm in raised}
    earliest = max([*firsts.values(), *shifts], default=0)
    if not (rows := [one for one in rows if one.counts and one.id > earliest and fits(old, one)]):
        return []
    return [
        one
        for one, group in zip(rows, groups_of(old, scored_cases(old, monitor, rows)), strict=True)
        if all(one.id > after.get(comparable(name), 0) for name in (one.group, *map(group_name, old.watched(group))))
    ]


def _gates_tried(engine: Engine, monitor: Monitor, rows: Sequence[StoredCase]) -> set[str]:
    """The gates that were proposed since the oldest of these cases came, and so may have been made on some of them."""
    proposed = select(actions.c.details).filter_by(action=_PROPOSE)
    earlier = read_values(engine, proposed.where(actions.c.time >= min(case.time for case in rows)))
    return {told["gate"] for told in earlier if told["model"] == monitor.model and told.get("gate")}


def _part(rows: Sequence[StoredCase], low: float, high: float) -> Sequence[StoredCase]:
    return [case for case in rows if low <= int(case.patient[:8], 16) / 16**8 < high]


def _made(
    engine: Engine, monitor: Monitor, old: Calibration, rows: Sequence[StoredCase]
) -> tuple[Calibration, Gate | None, str, CalibrationComparison]:
    like, _ = load_gate(engine, monitor, monitor.configured)
    referenced = judged(monitor, like, rows) if like else []
    for_gate, no_gate = _part(referenced, _GATE_FROM, _COMPARE_FROM), ""
    if like and len(for_gate) < (needed := 2 * like.policy.drafts_needed):
        more = needed - len(for_gate)
        no_gate = (
            f"The calibration has no gate: {len(for_gate)} drafts could be judged for one, of {needed} needed. For "
            f"{more:,} more, judge about {ceil(more / (_COMPARE_FROM - _GATE_FROM)):,}."
        )
        for_gate = []
    fitting, held = _part(rows, 0, _GATE_FROM if for_gate else _COMPARE_FROM), _part(rows, _COMPARE_FROM, 1)
    new = _fitted(old, monitor, fitting, len(rows), bool(for_gate))
    gate = calibrate_gate(like.policy, drafts_under(new, monitor, for_gate)) if like and for_gate else None
    before, after = (_figures(calibration, monitor, held) for calibration in (old, new))
    comparison: CalibrationComparison = {
        "old": old.id,
        "new": new.id,
        "cases": {"calibrate": len(fitting), "gate": len(for_gate), "compare": len(held)},
        "promises": summary(new),
        "warnings": [],
        "losses": [loss if loss.structure else loss[:2] for loss in watched_losses(new.task)],
        "groups": [{"name": name, "old": before[name], "new": after[name]} for name in before],
        "gate": None,
    }
    if unit := width_unit(new.task):
        comparison["unit"] = unit
    if like:
        tried, in_use = _part(referenced, _COMPARE_FROM, 1), load_gate(engine, monitor)[0]
        old_gate = in_use if in_use and in_use.inputs.drafter == like.inputs.drafter else None
        comparison["gate"] = {
            "promises": gate_summary(gate) if gate else no_gate,
            "old": released(old_gate, drafts_under(old, monitor, tried)),
            "new": released(gate, drafts_under(new, monitor, tried)),
        }
    return new, gate, no_gate, comparison


def calibrating_share(calibration: Calibration, has_gate: bool) -> float:
    """The share of the labelled patients who set thresholds."""
    policy = calibration.policy
    return (_GATE_FROM if has_gate else _COMPARE_FROM) * (1 - policy.tuning_share if policy.needs_tuning else 1)


def _fitted(
    old: Calibration, monitor: Monitor, rows: Sequence[StoredCase], eligible: int, has_gate: bool
) -> Calibration:
    usable = f"{eligible:,} labelled cases of {monitor.model} can be used"
    which = (
        "Only cases that were sampled for labelling count, up to the first one without a label. After a drift alarm, "
        f"only later cases count. {_MORE}"
    )
    patients, tuning_share = len({case.patient for case in rows}), old.policy.tuning_share
    if old.policy.needs_tuning and ceil(tuning_share * patients) < FEWEST_TUNING_PATIENTS:
        more = floor((FEWEST_TUNING_PATIENTS - 1) / tuning_share) + 1 - patients
        raise InputError(
            f"{usable}, which is too few for the policy's `auto` to tune on. That needs {more:,} more patients of any "
            f"group, so label about {ceil(more / (_GATE_FROM if has_gate else _COMPARE_FROM)):,}. {which}"
        )
    with warnings.catch_warnings():
        if old.outlier_above is not None:
            warnings.filterwarnings("ignore", "The outlier test is off")
        task = replace(old.task, tuning=Tuning())
        new = fit(task, scored_cases(old, monitor, rows), true_labels(old, rows)) if rows else None
    if not new or not any(new.has_enough(group) for group in new.groups):
        reason = f"{usable}, which is too few for any group. {which}"
        raise TooFewCasesError(reason, shortfalls(old, new), calibrating_share(old, has_gate))
    kept: dict[str, object] = {"scope": new.scope.completed_by(old.scope)}  # older cases may not tell theirs
    if new.outlier_above is None and old.outlier_above is not None:  # or any picture could be ruled out from now on
        warnings.warn("The outlier test keeps its threshold: there are too few cases to set a new one.", stacklevel=2)
        kept["outlier_above"] = old.outlier_above
    return Calibration(**{key: getattr(new, key) for key in Calibration.model_fields} | kept)


def _short_of_repeats(new: Calibration, rows: Sequence[StoredCase]) -> Iterator[str]:
    """A ledger of version 1 (no `person`) sampled no repeats, so its cases leave too few repeats among the rest."""
    if new.covers_repeats and not new.policy.first_study and (count := sum(case.person is None for case in rows)):
        yield (
            f"{count:,} cases are from before the upgrade, when repeat studies were not sampled for labelling, so "
            "the rates per image may not hold. Give the day of the upgrade with --since."
        )


def _figures(calibration: Calibration, monitor: Monitor, rows: Sequence[StoredCase]) -> dict[str, Tally]:
    if not rows:
        return {}
    task, scored = calibration.task, scored_cases(calibration, monitor, rows)
    decisions, parts = list(decide(calibration, scored)), []
    has_sets = task.has_label and not (task.measurand or task.structures)
    sizes = task.sizes(task.as_batch(decisions)).tolist()
    for case, group, decision, size in zip(rows, groups_of(calibration, scored), decisions, sizes, strict=True):
        kept = tallied(replace(decision, group=group))  # spelled alike for the old calibration and the new
        counts = contribution(task, kept, case.label, case.answers) | ({"size": size} if has_sets else {})
        parts += [(name, counts) for name in tallied_groups(calibration.policy, kept, group_name(group))]
    return by_group(parts)


def judged(monitor: Monitor, model: Gate, rows: Sequence[StoredCase]) -> Sequence[StoredCase]:
    """The cases with a draft for a gate like `model`, up to the first whose draft can't be judged."""

    def has_draft(case: StoredCase) -> bool:
        if not (case.first and case.draft and same_model(model.inputs.drafter, case.draft["drafter"])):
            return False
        return set(model.policy.attributes) <= set(case.draft["attributes"])

    def has_verdict(case: StoredCase) -> bool:
        if case.aligned is not None or (monitor.judged_by == "label" and case.label is not None):
            return True
        return monitor.judged_by == "reference" and not is_empty(model.policy, case.reference or "")

    # Neither a complete import without references nor a case that was given up may hold up the sampled cases.
    samples = defaultdict(list)
    for case in filter(has_draft, rows):
        draft = case.draft and case.draft | {"drafter": model.inputs.drafter}  # with its code's digest or not
        samples[case.sample, case.id > monitor.queue_after].append(replace(case, draft=draft))
    return [case for sample in samples.values() for case in takewhile(has_verdict, sample)]


def drafts_under(calibration: Calibration, monitor: Monitor, rows: Sequence[StoredCase]) -> list[Draft]:
    """The drafts as the node would have had them, had this calibration decided their findings."""
    if not rows:
        return []
    plain, drafts = None, []
    with suppress(InputError):  # not every task has a top class
        plain = TopClass(monitor.fingerprint, calibration)
    for case, decision in zip(rows, decide(calibration, scored_cases(calibration, monitor, rows)), strict=True):
        assert case.draft
        draft = Draft(
            case.uid,
            **case.draft,
            patient_id=case.patient,
            findings=dict(decision.findings),
            confidence=decision.confidence,
            calibration=calibration.id,
            reference=case.reference,
            aligned=case.aligned,
        )
        if plain and draft.drafter == plain.fingerprint:
            written = plain.of_decision(calibration, decision)
            draft = replace(draft, text=written.text, features=written.features)
            if draft.aligned is None and case.label and monitor.judged_by == "label":
                texts = {comparable(name): text for name, text in plain.texts.items()}
                draft = replace(draft, aligned=written.text == texts[comparable(case.label[0])])
        drafts.append(draft)
    return drafts


def released(gate: Gate | None, drafts: list[Draft]) -> Releases:
    """How many of the drafts it releases, and how many of those are wrong."""
    passed, right = [], []
    if gate:
        passed = [draft for draft, one in zip(drafts, apply_gate(gate, drafts), strict=True) if one.released]
        right = judge(gate.policy, gate.examiner().labeler, passed) if passed else []
    return {"drafts": len(drafts), "released": len(passed), "wrong": len(passed) - sum(right)}
