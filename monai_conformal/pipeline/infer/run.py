"""Score the images under a folder into a score table."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from math import isnan
from pathlib import Path
from typing import Any

from monai_conformal.calibration.scope import SCOPE_COLUMNS
from monai_conformal.dicom.cases import NO_LABEL, Case, FileTally, gather_cases
from monai_conformal.dicom.header import find_files
from monai_conformal.errors import InputError, listed
from monai_conformal.files import content_digest
from monai_conformal.metrics.distributed import is_first_rank
from monai_conformal.models.bundle import REGRESSION, SEGMENTATION, find_bundle, kind_of, read_metadata
from monai_conformal.models.model import Model
from monai_conformal.pipeline.first_studies import mark_first_studies
from monai_conformal.pipeline.infer import torchrun
from monai_conformal.pipeline.infer.headerless import headerless_cases, selected, warn_of_missing_extensions
from monai_conformal.pipeline.infer.journal import START_OVER, Journal, ScoredRow, names_digest, open_journal
from monai_conformal.pipeline.infer.pseudonyms import Pseudonyms, Sharing
from monai_conformal.pipeline.infer.score_table import (
    attribute_cells,
    attribute_columns,
    check_table_out,
    header_attributes,
    shareable,
)
from monai_conformal.pipeline.infer.scorer import Dropout, Parallelism, Scorer
from monai_conformal.pipeline.infer.true_masks import check_masks, mask_of, without_masks
from monai_conformal.pipeline.infer.workers import in_workers
from monai_conformal.pipeline.labels import LabelTable
from monai_conformal.pipeline.study import input_rules
from monai_conformal.progress import Progress, quietly
from monai_conformal.tables.groups import FIRST_STUDY
from monai_conformal.tables.table import write_table
from monai_conformal.tasks import as_policy
from monai_conformal.tasks.mask_inputs import label_columns
from monai_conformal.tasks.policy import Policy
from monai_conformal.tasks.segmentation_policy import without_background

_HEADERS_PER_TASK = 64
_BATCHES_PER_TURN = 8  # under torchrun, the journal is written after each turn

_Task = tuple[Mapping[str, object], Sequence[Path], Path | None]  # the settings, a case's files, and its true mask


def infer_folder(
    folder: Path,
    bundle: str | Path,
    out: Path,
    labels: Path | None = None,
    policy: Path | None = None,
    device: str | None = None,
    progress: Progress = quietly,
    *,
    resume: bool = False,
    sharing: Sharing | None = None,
    dropout: Dropout | None = None,
    parallelism: Parallelism | None = None,
) -> FileTally | None:
    """Write a row per case. Under `torchrun` the first process does all but the scoring, and the others return None."""

    rules = as_policy(policy) if policy else _implied_policy(bundle)

    @cache
    def scorer() -> Scorer:
        model = Model(bundle, torchrun.own_device(device), rules)
        return Scorer(model, rules, dropout or Dropout(), parallelism or Parallelism())

    with torchrun.joined():
        if not is_first_rank():
            with warnings.catch_warnings(action="ignore"):  # the first gives the same ones
                torchrun.follow(lambda tasks: _score(scorer(), tasks))
            return None
        with torchrun.leading():
            pseudonyms = Pseudonyms(sharing) if sharing else None
            with pseudonyms.scrubbing() if pseudonyms else nullcontext():
                # Messages are searched for paths, and a relative one may be as short as "1".
                run = _Run(folder.absolute() if sharing else folder, out, labels, policy, rules, pseudonyms, progress)
                return run.infer(scorer(), resume)


def _implied_policy(bundle: str | Path) -> Policy | None:
    """A segmentation is scored by the bundle's own policy. Without one, its structures must be unable to overlap."""
    try:
        metadata = read_metadata(root := find_bundle(bundle))
    except InputError:
        return None  # told when the model is opened
    if metadata.conformal.task == REGRESSION:  # no value depends on the rate or the unit
        return as_policy({"task": REGRESSION, "alpha": 0.1, "unit": "1", "outputs": metadata.own_outputs})
    if not (kind := kind_of(root, metadata)) or kind.name != SEGMENTATION:
        return None
    if (own := root / "policy.yaml").is_file():
        return as_policy(own).model_copy(update={"groups": ()})  # a site's groups may be others
    channels = metadata.own_classes
    are_apart = len(channels) == 1 or without_background(channels) != channels
    return as_policy({"task": SEGMENTATION, "alpha": 0.1}) if are_apart else None  # no score depends on the rate


def _score(scorer: Scorer, tasks: Sequence[_Task]) -> Iterator[ScoredRow | InputError]:
    settings = tasks[0][0] if tasks else {}
    if differing := [name for name, value in settings.items() if scorer.settings[name] != value]:
        raise InputError(
            f"It has another {listed(differing)} than the first process. Give all processes the same bundle and "
            "options."
        )
    return scorer([files for _, files, _ in tasks], [mask for *_, mask in tasks])


class _Run:
    """The labels, the policy and the files to write are checked before a model is loaded."""

    def __init__(
        self,
        folder: Path,
        out: Path,
        labels: Path | None,
        policy: Path | None,
        rules: Policy | None,
        pseudonyms: Pseudonyms | None,
        progress: Progress,
    ) -> None:
        self.folder, self.out, self.pseudonyms, self.progress = folder, out, pseudonyms, progress
        sharing = pseudonyms.sharing if pseudonyms else None
        self.table = LabelTable(labels, hides_names=bool(pseudonyms)) if labels else None
        if self.table and rules and not rules.has_logits:
            self.table.read_as_numbers()
        if self.table and rules and rules.has_masks:
            self.table.read_as_masks()
            self.table.check_answers(rules.findings)
        elif self.table and rules and (findings := rules.findings or rules.class_names):
            self.table.read_findings(findings, rules.attributes)
            self.table.check_answers(findings)
        carried = list(self.table.columns) if self.table else []
        self.from_headers = header_attributes(rules, policy, carried) if rules else []
        self.columns = attribute_columns(
            self.from_headers, shareable(self.table, rules, sharing.kept_columns) if sharing else carried
        )
        for path in filter(None, (out, sharing.lookup if sharing else None)):
            check_table_out(path)
        self.masks = self.table.masks if self.table else {}
        self.files = without_masks(find_files(folder), self.masks)
        if pseudonyms:
            pseudonyms.hide_masks(self.masks)
            pseudonyms.hide(folder, self.files, self.table.ids if self.table else ())
        self.settings = {
            "table of labels": labels and content_digest([labels]),
            "policy": rules and rules.model_dump_json(),
            "key for the hashes": pseudonyms and pseudonyms.key_id,
        }
        self.tally = FileTally()

    def infer(self, scorer: Scorer, resume: bool) -> FileTally:
        tally = self.tally
        with open_journal(self.out, scorer.settings | self.settings, resume) as journal:
            cases = {names_digest(case.files, self.folder): case for case in self._cases(scorer.model, scorer.workers)}
            self._check_unchanged(cases, journal)
            self._score_rest(cases, journal, scorer)
            scored = [(case, journal.scored[name]) for name, case in cases.items() if name in journal.scored]
            tally.scored = len(scored)
            if blank := [case.files[0] for case, row in scored if any(map(isnan, row.values))]:
                warnings.warn(
                    f"Blank {tally.nouns[1]} have empty scores, which calibrate refuses: {listed(blank)}.", stacklevel=2
                )
            self._write(scored, scorer)
        return tally

    def _cases(self, model: Model, workers: int) -> list[Case]:
        tally, table, wanted = self.tally, self.table, model.input

        def read(examine: Callable[[Path], Any], files: Iterable[Path]) -> Iterable[Any]:
            results = in_workers(examine, list(files), workers, _HEADERS_PER_TASK)
            return self.progress(results, "Reading headers", len(self.files))

        found, _ = gather_cases(self.files, model.selection, wanted, self.from_headers, tally, read)
        has_dicom = tally.found_dicom(len(found))
        if table and has_dicom and tally.not_dicom:
            warn_of_missing_extensions(self.folder, self.files, table, wanted, tally)
        found += headerless_cases(self.folder, table, wanted, self.from_headers, tally, has_dicom)
        tally.check_found_dicom(self.folder, len(found))
        cases = table.attach(found, self.folder) if table else found
        if len(cases) < len(found):
            tally.skipped[NO_LABEL] = sum(len(case.files) for case in found) - sum(len(case.files) for case in cases)
        for case in cases:
            if case.refusal:
                tally.fail(case.refusal)
        cases = list(selected([case for case in cases if not case.refusal], model.selection, wanted, tally))
        if not (table and FIRST_STUDY in table.columns):
            mark_first_studies(cases, found)
        return cases

    def _check_unchanged(self, cases: Mapping[str, Case], journal: Journal) -> None:
        """Files that have no scores yet are free to change. So is a mask, whose case is then scored again."""
        if not journal.scored:
            return
        if gone := len(journal.scored.keys() - cases.keys()):
            raise InputError(
                f"{self.folder}: {gone} of the cases scored earlier have been moved, removed or changed. Restore them, "
                f"{START_OVER}."
            )
        earlier = self.progress(journal.scored.items(), "Checking files scored earlier", len(journal.scored))
        files = [cases[name].files[0] for name, one in earlier if content_digest(cases[name].files) != one.content]
        if files:
            raise InputError(
                f"These files have changed since they were scored: {listed(files)}. Restore them, {START_OVER}."
            )
        for name, one in list(journal.scored.items()):
            if (mask := self._mask(cases[name])) and content_digest([mask]) != one.mask:
                del journal.scored[name]
        self.tally.resumed = len(journal.scored)

    def _score_rest(self, cases: Mapping[str, Case], journal: Journal, scorer: Scorer) -> None:
        rest = [name for name in cases if name not in journal.scored]
        if scorer.segmentation:
            check_masks(
                map(cases.__getitem__, rest), scorer.segmentation, scorer.model.classes, scorer.workers, self.progress
            )
        tasks: list[_Task] = [(scorer.settings, cases[name].files, self._mask(cases[name])) for name in rest]
        results = torchrun.shared(partial(_score, scorer), tasks, _BATCHES_PER_TURN * scorer.batch_size)
        for name, result in zip(self.progress(rest, "Scoring", len(rest)), results, strict=True):
            if isinstance(result, InputError):
                self.tally.fail(result)
            else:
                journal.add(name, result)

    def _mask(self, case: Case) -> Path | None:
        """A classifier's table may have a column of that name too."""
        return mask_of(case) if self.masks else None

    def _write(self, scored: Sequence[tuple[Case, ScoredRow]], scorer: Scorer) -> None:
        tally, pseudonyms = self.tally, self.pseudonyms
        files = (case.files[0] for case, _ in scored)
        model = scorer.model.preparation.fingerprint_on(files, scorer.model.fingerprint)
        known = input_rules(scorer.model).relevant({name: "" for case, _ in scored for name in case.attributes})
        columns = [*self.columns, *(name for name in SCOPE_COLUMNS if name in known and name not in self.columns)]
        of_label = label_columns(scorer.model.classes) if self.masks else []
        unknown = [""] * len(of_label)
        rows = [
            [*attribute_cells(case, columns, self.folder, pseudonyms), model, *row.values, *(row.label or unknown)]
            for case, row in scored
        ]
        if pseudonyms:
            rows.sort(key=lambda row: str(row[0]))  # the order of the files would tell of their names
            tally.unreadable = [InputError(pseudonyms.scrubbed(error)) for error in tally.unreadable]
            pseudonyms.write_lookup()
        if not tally.failed_wholly:
            write_table(self.out, [*columns, "model", *scorer.columns, *of_label], rows)
