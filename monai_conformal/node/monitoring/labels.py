"""True labels and reference reports: which are wanted, and recording one.

A calibration's first alarm gives up on the earlier sampled cases that still need a label.
"""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Engine, func, select

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.errors import InputError, listed
from monai_conformal.node.monitoring.cases import GivenTruth, StoredCase, writing_cases
from monai_conformal.node.monitoring.state import Monitor, current_monitors, find_monitor, is_waiting, newest
from monai_conformal.node.monitoring.true_masks import ReducedMask
from monai_conformal.node.store.actions import StaleError, log_action
from monai_conformal.node.store.calibrations import read_calibration
from monai_conformal.node.store.schema import actions, cases, monitors, read_rows, studies
from monai_conformal.tables.table import refuse_thousands
from monai_conformal.tasks.base import AnyTask
from monai_conformal.tasks.drafting import ONLY_A_GATE

if TYPE_CHECKING:
    from monai_conformal.tasks.records import Measurand

LONGEST_REFERENCE = 20_000
_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)


class LabelledStudy(NamedTuple):
    """What the form for a study's labels shows."""

    judged_by: str
    cases: list[StoredCase]
    version: str = ""  # changes whenever a label is recorded


class WantedCase(NamedTuple):
    case: StoredCase
    model: str
    study_uid: str
    accession: str
    needs: list[str]


def record_label(
    engine: Engine,
    study: int,
    model: str,
    user: str,
    *,
    label: Sequence[str] | None = None,
    answers: Mapping[str, bool | None] | None = None,
    reference: str | None = None,
    aligned: bool | None = None,
    case: str | None = None,
    mask: ReducedMask | None = None,
    clear_reference: bool = False,
    seen: str | None = None,
    submission: str = "",
) -> None:
    """Label one case, or all of a study. What is not given stays. A label counts only if the study was sampled.

    `answers` says by finding whether the case has it, or with None that this is not known. A segmentation
    takes a `mask` in place of a label. `seen` is the `version` of the labels that the user had before them.
    """
    if not (monitor := _monitor_of(engine, study, model)):
        raise InputError(f"Study {study} has no case that {model} scored, so there is nothing to label.")
    with writing_cases(engine, monitor.id) as writer:
        calibration = read_calibration(writer.connection, writer.monitor.calibration)
        if not calibration.policy.has_outputs:
            raise InputError(ONLY_A_GATE)
        if strangers := sorted((answers or {}).keys() - calibration.task.policy_findings.keys()):
            raise InputError(f"This model has no finding {strangers[0]!r:.80}. Give one of its findings.")
        label = None if label is None else _checked_label(label, calibration)
        label, case = (mask.label, mask.case.uid) if mask else (label, case)
        given = given_truth(label, answers or {}, reference or "", aligned, clear_reference)
        standing = [one for one in writer.cases(cases.c.study == study) if one.standing]
        if seen not in (None, _version(writer.connection, study, model, standing)):
            raise StaleError("a label has been recorded for this study")
        own = [one for one in standing if case in (None, one.uid)]
        if not own:
            raise InputError(f"Study {study} has no case {case!r:.80}. Give one of the study's cases.")
        if mask and not all(map(mask.holds_for, own)):
            raise InputError("Nothing was recorded: the study has been scored again meanwhile. Give the mask again.")
        says_something = given.keys() - {"answers"} or set(given.get("answers", {}).values()) - {None}
        if not (says_something or any(one.overruled_by(given) for one in own)):
            raise InputError("Nothing was given. Give a label, a yes or no for a finding, or a reference report.")
        for one in own:
            writer.save(one, one.given(given))
        writer.admit()
        task = calibration.task
        earlier = {one.uid: for_log(task, {key: getattr(one, key) for key in given}) for one in own}
        more = {"cleared": "the reference report" if clear_reference else "", "submission": submission}
        details = for_log(task, given) | {key: value for key, value in more.items() if value}
        log_action(writer.connection, user, "label", study, model=model, earlier=earlier, **details)


def _version(connection: Connection, study: int, model: str, own: Sequence[StoredCase]) -> str:
    """The count of actions notices a label that changed nothing, and the values notice an import."""
    labelled = select(func.count()).where(actions.c.study == study, actions.c.action == "label")
    count = connection.scalar(labelled.where(actions.c.details["model"].as_string() == model))
    truths = [(one.label, one.answers, one.reference, one.aligned) for one in own]
    return hashlib.sha256(ascii([count, truths]).encode()).hexdigest()[:32]


def for_log(task: AnyTask, truth: Mapping[str, Any]) -> dict[str, Any]:
    """Of a mask's many numbers, the log gets only the sizes."""
    if not (task.structures and truth.get("label")):
        return dict(truth)
    return {"mask": true_sizes(task, truth["label"])} | {key: one for key, one in truth.items() if key != "label"}


def true_sizes(task: AnyTask, label: Sequence[str]) -> str:
    """A mask's voxels of each structure, in words."""
    counts = task.read_labels(["|".join(label)], str)[0, :, 0].tolist()
    return ", ".join(
        f"{count:,.0f} voxels of {task.class_title(name)}" for name, count in zip(task.structures, counts, strict=True)
    )


def given_truth(
    label: Sequence[str] | None,
    answers: Mapping[str, bool | None],
    reference: str,
    aligned: bool | None,
    clear_reference: bool = False,
) -> GivenTruth:
    """Only the parts that are filled in."""
    given: GivenTruth = {}
    if label is not None:
        given["label"] = list(label)
    if answers:
        given["answers"] = dict(answers)
    if checked := checked_reference(reference):
        given["reference"] = checked
    if clear_reference:
        if checked:
            raise InputError("Either give a new reference report or clear the old one, not both.")
        given["reference"] = None
    if aligned is not None:
        given["aligned"] = aligned
    return given


def checked_reference(text: str) -> str | None:
    if len(text) > LONGEST_REFERENCE:
        raise InputError(f"The reference is longer than the limit of {LONGEST_REFERENCE:,} characters. Shorten it.")
    return text.replace("\0", "").strip() or None


def _checked_label(label: Sequence[str], calibration: Calibration) -> list[str]:
    task = calibration.task
    if task.structures:
        raise InputError("The label of a segmentation is a mask. Give its file.")
    if task.measurand:
        label = bare_numbers(["|".join(label)], task.measurand, lambda _: "Nothing was recorded")
        refuse_thousands(label)
    try:
        return task.labels(task.truth(["|".join(label)], str))[0]
    except InputError:
        if task.measurand:
            raise InputError(f"Nothing was recorded: that value is not possible. {_ask(task.measurand)}") from None
        choices = f"{'any' if calibration.policy.has_independent_labels else 'one'} of {listed(task.classes, 20)}"
        raise InputError(f"That is not a label of this model. Give {choices}.") from None


def bare_numbers(cells: Sequence[str], measurand: "Measurand", where: Callable[[int], str]) -> list[str]:
    """Typed values without their unit. Another unit is refused."""
    words = measurand.unit_words
    units = {measurand.unit, words, words.removesuffix("s")} - {"", "1"}
    numbers = [min((cell.removesuffix(unit) for unit in {"", *units}), key=len).strip() for cell in cells]
    for row, (cell, number) in enumerate(zip(cells, numbers, strict=True)):
        if cell and not _NUMBER.fullmatch(number):
            raise InputError(f"{where(row)}: the label is {cell!r:.40}. {_ask(measurand)}")
    return numbers


def _ask(measurand: "Measurand") -> str:
    unit = f" in {measurand.unit_words}" if measurand.unit_words else ""
    return f"Give one number{unit}" + (
        ", from {:.10g} to {:.10g}.".format(*measurand.range) if measurand.range else "."
    )


def cases_of(engine: Engine, study: int, model: str) -> LabelledStudy:
    """It has no case if the model scored none, or withdrew its report."""
    if not (monitor := _monitor_of(engine, study, model)):
        return LabelledStudy("", [])
    with engine.connect() as connection:
        own = read_rows(connection, StoredCase, select(cases).filter_by(study=study, monitor=monitor.id, standing=True))
        own.sort(key=lambda case: case.id)
        return LabelledStudy(monitor.judged_by, own, _version(connection, study, model, own))


def _monitor_of(engine: Engine, study: int, model: str) -> Monitor | None:
    query = select(monitors).join(cases).where(cases.c.study == study, cases.c.standing, monitors.c.model == model)
    return next(iter(read_rows(engine, Monitor, query.order_by(monitors.c.started.desc()).limit(1))), None)


def waiting(engine: Engine, model: str | None = None, most: int | None = 100) -> list[WantedCase]:
    """The sampled cases that lack something, oldest first, of one model or all."""
    chosen = [find_monitor(engine, model)] if model else current_monitors(engine).values()
    found = [one for monitor in chosen for one in wanted_cases(engine, monitor, is_waiting(monitor), most)]
    return sorted(found, key=lambda one: one.case.time)[:most]


def wanted_cases(
    engine: Engine, monitor: Monitor, which: ColumnElement[bool], most: int | None = None
) -> list[WantedCase]:
    def wanted(study_uid: str, accession: str, **columns: Any) -> WantedCase:
        case = StoredCase(**columns)
        return WantedCase(case, monitor.model, study_uid, accession, case.needs(monitor.judged_by))

    query = select(cases, studies.c.uid.label("study_uid"), studies.c.accession).join(studies).where(which)
    return read_rows(engine, wanted, query.order_by(cases.c.id).limit(most))


def restart_sample(engine: Engine, model: str | None, user: str) -> None:
    """Give up on every case that waits, labelled or not, so that none holds up those to come."""
    with writing_cases(engine, find_monitor(engine, model).id) as writer:
        writer.change_monitor(queue_after=newest(writer.connection, writer.monitor)["after_case"])
        log_action(writer.connection, user, "restart sample", model=writer.monitor.model)
