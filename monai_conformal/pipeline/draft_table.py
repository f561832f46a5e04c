"""Draft the studies under a folder into a table for `gate calibrate`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from monai_conformal.calibration.scope import SCOPE_COLUMNS
from monai_conformal.dicom.cases import NO_LABEL, FileTally, gather_cases
from monai_conformal.dicom.header import find_files
from monai_conformal.errors import InputError, listed
from monai_conformal.gate.drafts import VERDICTS, Draft, write_drafts
from monai_conformal.gate.policy import as_gate_policy
from monai_conformal.pipeline.drafts import Drafted, StudyDrafter, open_reader, with_writing_of
from monai_conformal.pipeline.folder import StudyFolder
from monai_conformal.pipeline.infer.score_table import check_table_out
from monai_conformal.pipeline.labels import LabelTable
from monai_conformal.pipeline.top_class import TOP_CLASS, TopClass
from monai_conformal.progress import Progress, quietly
from monai_conformal.tables.names import comparable
from monai_conformal.tables.table import header_key
from monai_conformal.tasks.truth import NO_ANSWER, answer_columns, answer_of

_USUAL_ATTRIBUTES = ("sex", "age", "ethnicity", "view")


def draft_folder(
    folder: Path,
    bundle: str | Path | None,
    drafter: str,
    out: Path,
    *,
    calibration: Path | None = None,
    labels: Path | None = None,
    policy: Path | None = None,
    device: str | None = None,
    progress: Progress = quietly,
) -> FileTally:
    """Write a row per study. One that can't be drafted has an empty draft, which the gate counts as ineligible."""
    truths = ("reference", "aligned", "label") if drafter == TOP_CLASS else ("reference", "aligned")
    table = LabelTable(labels, truths) if labels else None
    if table and drafter != TOP_CLASS:  # which may also be judged by columns that are named after its findings
        _check_labelled(table, truths)
    named = (*_USUAL_ATTRIBUTES, *(as_gate_policy(policy).attributes if policy else ()))
    check_table_out(out)
    files = find_files(folder)
    model, fitted = open_reader(bundle, calibration, drafter, device=device)
    write = StudyDrafter(drafter, model, fitted, {header_key(name): name for name in named}.values(), device)
    plain = write.writer if isinstance(write.writer, TopClass) else None
    if table and plain:
        table.read_findings(fitted.task.policy_findings, (*named, *fitted.policy.attributes))
        _check_labelled(table, truths)
        table.check_answers(fitted.task.policy_findings)
        _check_cells(table, "label", ["", *map(comparable, plain.texts)])
        if plain.has_label and not any(map(table.table.has, truths)):
            raise InputError(
                f"{labels} has labels for single findings only, which can't show whether a draft names the right "
                f"class. Add one of the columns {listed(truths)}, or give a calibration that was also made from "
                "single findings only."
            )
    if table:
        _check_cells(table, "aligned", list(VERDICTS))
    studies = StudyFolder(folder, files, model, progress)
    rows = _rows_by_study(table, studies, folder) if table else {}
    left_out = {uid: len(own) for uid, own in studies.studies.items() if table and uid not in rows}
    if left_out:
        studies.tally.skipped[NO_LABEL] = sum(left_out.values())
    drafts = []
    for report, outcome in studies.outcomes(fitted, left_out):
        drafted = write(report)
        if not bundle:  # the gate then keeps the scope, as a classifier's calibration would
            traits = next(iter(outcome.attributes.values()))
            told = {**drafted.draft.attributes, **{name: traits[name] for name in SCOPE_COLUMNS if name in traits}}
            drafted = replace(drafted, draft=replace(drafted.draft, attributes=told))
        if drafted.error:
            studies.tally.fail(InputError(f"{report.images[0].file}: {drafted.error}"))
        row = rows.get(report.study_uid)
        drafts.append(replace(drafted, draft=_judged(drafted.draft, row, plain)) if row else drafted)
    if not studies.tally.failed_wholly:
        write_drafts(out, _alike(drafts))
    return studies.tally


def _check_labelled(table: LabelTable, truths: Sequence[str]) -> None:
    if not table.is_labelled:
        raise InputError(
            f"{table.table.path} has none of the columns {listed(truths)}. Add one, to tell which drafts are right."
        )


def _check_cells(table: LabelTable, column: str, allowed: Sequence[str]) -> None:
    if table.table.has(column):
        for row, cell in enumerate(table.table.column(column)):
            if comparable(cell) not in allowed:
                raise InputError(
                    f"{table.table.path}: {table.table.where(row)}: {column} is {cell!r:.40}. "
                    f"Give one of {listed(allowed[1:], 20)}."
                )


def _rows_by_study(table: LabelTable, studies: StudyFolder, folder: Path) -> dict[str, dict[str, str]]:
    """A study of several cases is not drafted, so any of their rows will do."""
    files = [file for own in studies.studies.values() for file in own]
    matching = studies.progress(files, "Matching labels", len(files))
    cases, _ = gather_cases(matching, studies.model.selection, studies.model.input, (), FileTally())
    rows: dict[str, dict[str, str]] = {}
    for case in table.attach(cases, folder):
        rows[case.attributes["study_uid"]] = {header_key(name): cell for name, cell in case.attributes.items()}
    return rows


def _judged(draft: Draft, row: dict[str, str], plain: TopClass | None) -> Draft:
    aligned = VERDICTS[comparable(row.get("aligned", ""))]
    if aligned is None and plain:
        aligned = _is_right(draft.text, row, plain)
    return replace(draft, reference=row.get("reference"), aligned=aligned, patient_id=row["patient_id"])


def _is_right(text: str, row: dict[str, str], plain: TopClass) -> bool | None:
    """The plain drafter is right if it names the class under `label`, or else describes each finding as labelled."""
    label = next((name for name in plain.texts if comparable(name) == comparable(row.get("label", ""))), None)
    if plain.has_label:
        return None if label is None else text == plain.texts[label]
    findings = next(iter(plain.answers.values()))
    with warnings.catch_warnings(action="ignore"):  # the table was checked as a whole
        cells = answer_columns({name: [cell] for name, cell in row.items()}, findings)
    given = {name: answer for name, (cell,) in cells.items() if (answer := answer_of(cell)) != NO_ANSWER}
    truth = {**(plain.answers[label] if label else {}), **given}
    if len(truth) < len(findings):
        return None
    return any(plain.texts[name] == text and said == truth for name, said in plain.answers.items())


def _alike(drafts: Sequence[Drafted]) -> list[Draft]:
    """A gate wants the same parts of every draft, so the empty ones take them from one that was written."""
    written = next((one.draft for one in drafts if not one.obstacle), Draft("", ""))
    blank = Draft(
        "",
        "",
        samples=("",) * len(written.samples),
        likelihood=None if written.likelihood is None else 0,
        features=dict.fromkeys(written.features, 0),
        score=None if written.score is None else 0,
    )
    return [with_writing_of(blank, one.draft) if one.obstacle else one.draft for one in drafts]
