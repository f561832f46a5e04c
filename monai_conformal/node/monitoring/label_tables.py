"""Labels from a table, and the table of those that are still wanted."""

import re
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Engine, Row, and_, select

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.errors import InputError, listed
from monai_conformal.gate.drafts import read_verdicts
from monai_conformal.node.monitoring.calibrations import load_calibration
from monai_conformal.node.monitoring.cases import GivenTruth, StoredCase, writing_cases
from monai_conformal.node.monitoring.labels import WantedCase, bare_numbers, for_log, given_truth, wanted_cases
from monai_conformal.node.monitoring.state import Monitor, find_monitor, is_waiting
from monai_conformal.node.monitoring.true_masks import MaskReducer, ReducedMask
from monai_conformal.node.store.actions import log_action
from monai_conformal.node.store.schema import cases, read_rows, studies
from monai_conformal.node.store.worklist import HAS_TRUTH
from monai_conformal.pipeline.labels import MASK, check_same_study, from_folder, second_keys
from monai_conformal.tables.names import comparable
from monai_conformal.tables.table import IDENTIFIERS, STUDY_KEYS, Table, header_key, naming, read_table, write_table
from monai_conformal.tasks.drafting import ONLY_A_GATE
from monai_conformal.tasks.truth import NO_ANSWER, answer_columns, answer_of, named_after_findings, table_answers

Period = tuple[float, float]
_Item = TypeVar("_Item")

_AT_ONCE = 200  # the node waits while they are written


@dataclass(frozen=True)
class Imported:
    cases: int
    corrected: int
    counted: int  # how many more cases count now


def _taking_labels(engine: Engine, monitor: Monitor) -> Calibration:
    calibration = load_calibration(engine, monitor)
    if not calibration.policy.has_outputs:
        raise InputError(ONLY_A_GATE)
    return calibration


def export_wanted(engine: Engine, model: str | None, out: Path, complete: Period | None = None) -> int:
    """Write the sampled cases that wait, or all that a complete import of a period needs. Returns their number."""
    monitor = find_monitor(engine, model)
    calibration, which = _taking_labels(engine, monitor), is_waiting(monitor)
    if complete:
        which = _in_period(monitor, complete) & ~HAS_TRUTH
    wanted = wanted_cases(engine, monitor, which)
    blanks = [f"label_{name}" for name in calibration.findings]
    label = _label_column(calibration)
    blanks += [label] * (calibration.has_label or monitor.judged_by == "label")
    blanks += {monitor.judged_by} - {"", "label"}

    def row(one: WantedCase) -> list[str]:
        day = time.strftime("%Y-%m-%d", time.localtime(one.case.time))
        needs = " and ".join(label if need == "label" else need for need in one.needs)
        return [one.case.uid, one.study_uid, one.accession, day, needs, *[""] * len(blanks)]

    write_table(out, ["id", "study_uid", "accession", "scored", "needs", *blanks], map(row, wanted))
    return len(wanted)


def _label_column(calibration: Calibration) -> str:
    return MASK if calibration.task.structures else "label"


def import_labels(
    engine: Engine,
    model: str | None,
    path: Path,
    user: str,
    complete: Period | None = None,
    reducer: MaskReducer | None = None,
) -> Imported:
    """Nothing is written unless the whole table is sound. An empty cell changes nothing. Masks need a `reducer`."""
    table, monitor = read_table(path, STUDY_KEYS), find_monitor(engine, model)
    calibration = _taking_labels(engine, monitor)
    task, columns = calibration.task, (_label_column(calibration), "reference", "aligned")
    with naming(path):
        answers = _answers(table, calibration)
    if not (any(map(table.has, columns)) or answers):
        wanted = listed([*columns, *(f"label_{name}" for name in calibration.findings)], 8)
        raise InputError(f"{path} has none of the columns {wanted}. It has {listed(table.columns, 12)}.")
    with naming(path):
        truths = _by_case(engine, monitor, table, _truths(table, answers, calibration), bool(task.structures))
        files = _usable_masks(reducer, table, truths) if reducer and task.structures else []
        whole = _checked_whole(engine, _in_period(monitor, complete), truths) if complete else set()
    masks: dict[int, ReducedMask] = {one.case.id: one for one in reducer.reduce_all(files)} if reducer else {}
    corrected = 0
    for some in _batches(sorted(truths.keys() | whole)):
        with writing_cases(engine, monitor.id) as writer:
            for case in writer.cases(cases.c.id.in_(some)):
                given = truths.get(case.id, {})
                if task.structures and given.pop("label", ()):
                    if masks[case.id].holds_for(case):
                        given["label"] = masks[case.id].label
                    else:
                        warnings.warn(
                            f"Study {case.study} was scored again meanwhile. Import its mask again.", stacklevel=2
                        )
                if earlier := for_log(task, case.overruled_by(given)):
                    corrected += 1
                    told = {"model": monitor.model, "earlier": {case.uid: earlier}, **for_log(task, given)}
                    log_action(writer.connection, user, "label", case.study, **told)
                if case.id in whole:
                    writer.let_count(case, replace(case.given(given), sample=case.sample or "complete"))
                else:
                    writer.save(case, case.given(given))
            writer.admit()
    with writing_cases(engine, monitor.id) as writer:
        result = Imported(len(truths), corrected, writer.monitor.turns - monitor.turns)
        told = {"model": monitor.model, "file": ascii(path.name)[1:-1], "complete": complete, **vars(result)}
        log_action(writer.connection, user, "import labels", **told)
    return result


def _answers(table: Table, calibration: Calibration) -> dict[str, list[str]]:
    """The `label_<finding>` columns, and those that `infer` would take for them."""
    findings = () if calibration.task.structures else calibration.task.policy_findings
    # No identifiers: a spreadsheet may have rounded an exported accession number, which is harmless beside a UID.
    columns = table.texts([name for name in table.columns if header_key(name) not in IDENTIFIERS])
    named = named_after_findings(columns, findings, calibration.policy.attributes, table.where)
    return table_answers(table) | {label: columns[name] for name, label in named.items()}


def _truths(table: Table, columns: dict[str, list[str]], calibration: Calibration) -> dict[int, GivenTruth]:
    """Per row that is filled in, its label, answers, reference and verdict. A mask's path stands in for its label."""
    cells, references = (table.column(key) if table.has(key) else [""] * len(table) for key in ("label", "reference"))
    verdicts = read_verdicts(table) if table.has("aligned") else [None] * len(table)
    task = calibration.task
    if task.structures and any(cells):
        raise InputError(
            f"it has a column label, but a segmentation's ground truth is a mask. Use the column {MASK} for its file."
        )
    if task.measurand:
        cells = bare_numbers(cells, task.measurand, table.where)
    elif not task.structures:  # `unknown` changes nothing, like an empty cell, unless it names a class
        classes = {*map(comparable, task.classes)}
        cells = ["" if answer_of(cell) == NO_ANSWER and comparable(cell) not in classes else cell for cell in cells]
    truth = task.truth([cell or None for cell in cells], table.where, answer_columns(columns, task.policy_findings))
    answers = {name: column.tolist() for name, column in truth.answers.items()}
    truths, labels = {}, task.labels(truth)
    if task.structures and table.has(MASK):
        cells = table.column(MASK)
        labels = [[str(from_folder(table.path.parent, cell))] for cell in cells]
    for row, label in enumerate(labels):
        own = {name: bool(column[row]) for name, column in answers.items() if column[row] != NO_ANSWER}
        try:
            if given := given_truth(label if cells[row] else None, own, references[row], verdicts[row]):
                truths[row] = given
        except InputError as error:
            raise InputError(f"{table.where(row)}: {error}") from None
    if not truths:
        raise InputError("no row has a label, a reference report or a value for `aligned`. Fill the table in first.")
    if empty := len(table) - len(truths):
        takes_none = calibration.policy.has_independent_labels and table.has("label")
        advice = " If none of the labels applies to a case, write No Finding." * takes_none
        warnings.warn(f"{table.path}: {empty:,} rows have no label, and are left out.{advice}", stacklevel=2)
    return truths


def _merged(one: GivenTruth, other: GivenTruth) -> GivenTruth:
    """`other` wins where they differ."""
    answers = one.get("answers", {}) | other.get("answers", {})
    return one | other | {"answers": answers} if answers else one | other


def _usable_masks(reducer: MaskReducer, table: Table, truths: dict[int, GivenTruth]) -> list[tuple[StoredCase, Path]]:
    """The others are taken out of `truths`. A table that grows over the months has rows whose images are gone."""
    files = {number: Path(given["label"][0]) for number, given in truths.items() if "label" in given}
    usable, lost = [], defaultdict(list)
    for some in _batches(sorted(files)):
        for case in read_rows(reducer.ledger.engine, StoredCase, select(cases).where(cases.c.id.in_(some))):
            if obstacle := reducer.obstacle(case):
                lost[obstacle].append(f"{files[case.id].name} (study {case.study})")
                del truths[case.id]["label"]
                if not truths[case.id]:
                    del truths[case.id]
            else:
                usable.append((case, files[case.id]))
    lines = [f"can't use {listed(names)}. {obstacle}" for obstacle, names in lost.items()]
    if not truths:
        raise InputError(lines[0])
    for line in lines:
        warnings.warn(f"{table.path}: {line}", stacklevel=2)
    return usable


def _by_case(
    engine: Engine, monitor: Monitor, table: Table, truths: dict[int, GivenTruth], has_masks: bool
) -> dict[int, GivenTruth]:
    ids = table.column(table.study_key)
    # A file that is named by its UID will do.
    names = {row: re.sub(r"(?i)^(?:.*[/\\])?([\d.]+)\.dcm$", r"\1", ids[row]) for row in sorted(truths)}
    accessions = second_keys(table)
    wanted = {*names.values(), *(accessions[row] for row in names)}
    named = _named(engine, monitor, sorted(name for name in wanted if name and name.isprintable()))
    given: dict[int, GivenTruth] = {}
    first_row: dict[int, int] = {}
    for row, name in names.items():
        of_id = {case.accession or "" for case in named[name].values()}
        check_same_study(table.where(row), accessions[row], of_id, is_known=bool(named[accessions[row]]))
        if len({case.patient for case in named[name].values()}) > 1:
            raise InputError(f"{table.where(row)}: the id {name!r} matches several patients. Give the study's UID.")
        if has_masks and "label" in truths[row] and len(named[name]) > 1:
            raise InputError(
                f"{table.where(row)}: the id {name!r} names {len(named[name])} cases, and a mask is for one. Give the "
                "UID of its series or image, as `labels export` lists it."
            )
        for case in named[name]:
            other, earlier = first_row.setdefault(case, row), given.get(case, {})
            given[case] = _merged(earlier, truths[row])
            if given[case] != _merged(truths[row], earlier):
                raise InputError(f"{table.where(other)} and {table.where(row)} name one case, but differ. Keep one.")
    unmatched = [f"{ids[row]!r:.70} ({table.where(row)})" for row, name in names.items() if not named[name]]
    if not given:
        raise InputError(
            f"no id names a case that {monitor.model} scored: {listed(unmatched, 3)}. Use SOP, series or study UIDs, "
            "or accession numbers."
        )
    if unmatched:
        warnings.warn(f"{table.path}: {len(unmatched):,} of the ids name no case: {listed(unmatched)}.", stacklevel=2)
    return given


def _named(engine: Engine, monitor: Monitor, names: list[str]) -> dict[str, dict[int, Row[Any]]]:
    """Per name, the cases that it may mean, with their patients and accession numbers."""
    named: dict[str, dict[int, Row[Any]]] = defaultdict(dict)
    with engine.connect() as connection:
        for column in (cases.c.uid, cases.c.series, studies.c.uid, studies.c.accession):
            query = select(column.label("name"), studies.c.accession, *cases.c["id", "patient", "monitor", "standing"])
            for some in _batches(names):
                for row in connection.execute(query.select_from(cases.join(studies)).where(column.in_(some))):
                    if row.monitor == monitor.id and row.standing:
                        named[row.name][row.id] = row
    return named


def _in_period(monitor: Monitor, period: Period) -> ColumnElement[bool]:
    """The cases that would have been in the sample, had every study been sampled."""
    scored = (cases.c.monitor == monitor.id) & (cases.c.time >= period[0]) & (cases.c.time < period[1])
    return and_(scored, cases.c.standing, cases.c.logits.is_not(None))


def _checked_whole(engine: Engine, period: ColumnElement[bool], truths: dict[int, GivenTruth]) -> set[int]:
    with engine.connect() as connection:
        rows = connection.execute(select(*cases.c["id", "uid"], HAS_TRUTH.label("has_truth")).where(period)).all()
    if not rows:
        raise InputError("the model scored no case in that period. Give the days on which the node scored them.")
    labelled = {case for case, given in truths.items() if given.keys() & {"label", "answers"}}
    if missing := [row.uid for row in rows if not row.has_truth and row.id not in labelled]:
        raise InputError(
            f"--complete needs a label for every case, but {len(missing):,} of the period's {len(rows):,} cases have "
            f"no label: {listed(missing, 3)}. `labels export --complete` lists them. Nothing was imported."
        )
    return {row.id for row in rows}


def _batches(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    return (items[start : start + _AT_ONCE] for start in range(0, len(items), _AT_ONCE))
