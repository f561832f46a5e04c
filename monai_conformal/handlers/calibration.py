"""Calibrate over a validation run."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.apps import get_logger
from monai.engines import IterationEvents, Workflow

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.fitting import fit
from monai_conformal.calibration.promises import summary
from monai_conformal.errors import InputError, listed
from monai_conformal.handlers.engines import iteration_data, sampler_of
from monai_conformal.metrics.distributed import gather, is_distributed, is_first_rank
from monai_conformal.tables.groups import Columns, as_columns
from monai_conformal.tables.names import as_text, same_names
from monai_conformal.tasks import TASKS, as_policy, bare_task
from monai_conformal.tasks.base import AnyTask
from monai_conformal.tasks.class_inputs import task_classes
from monai_conformal.tasks.class_policy import ClassPolicy
from monai_conformal.tasks.policy import Policy
from monai_conformal.tasks.regression_policy import OUTPUTS
from monai_conformal.tasks.segmentation import Segmentation
from monai_conformal.tasks.truth import Truth
from monai_conformal.transforms.data import (
    CaseLabels,
    CaseMetadata,
    Data,
    answer_cells,
    read_cases,
    read_labels,
    required,
    scored_cases,
)
from monai_conformal.transforms.decision import ModelIdentity, ScoreKind, ScoreReader, fingerprint_of, voxel_reader

logger = get_logger(__name__)


class CalibrationSaver:
    """Calibrate on the cases of an evaluator's run, save the calibration, and log what each group is guaranteed.

    The handler takes the network's output before any postprocessing. It leaves out blank and skipped images, with a
    warning. Each run starts afresh and replaces the file. In a segmentation, each case is reduced at once to a few
    hundred numbers per structure, so no volume stays in memory. Under `torchrun`, the cases of all ranks are gathered
    and rank 0 writes the file.

    Args:
        policy: a policy, the path of its file, or its content as a dictionary.
        path: the calibration file to write.
        classes: the names of the network's outputs, in order. By default, the policy's `classes`, or its `outputs` in a
            regression.
        model: the network, a fingerprint, or a function that returns one. The calibration then refuses any other model.
            A network is identified by its weights only, so give a `BundleFingerprint` for a calibration that `report`
            and `serve` are to use.
        scores: "logits" or "probabilities", as for `ConformalDecision`.
        pred_key: the key of the network's output.
        label_key: the key of the ground truth. A class is an index, a name or a one-hot row. Several labels are a row
            of 0 and 1, or names joined by `|`. A regression takes the true value, in the policy's unit. A segmentation
            takes the mask's file (NIfTI, PNG or DICOM SEG) or the tensor that was loaded from it; in both cases the
            file is read as it is stored. A key `label_<finding>` (1, 0, or -1 if unknown) overrides the label for that
            finding, and makes the label optional.
        demographics_key: the key of `ReadDemographicsd`'s output. An attribute that is not in there is read from the
            data's key of the same name.
        postprocessing: in a segmentation, the transforms that make the model's mask. Give `ConformalDecisiond` the same
            ones, since nothing checks that they agree.
        image_key: in a segmentation, the key of the network's input, as `TrackedCompose` returned it.

    Attributes:
        calibration: the result of the last run, or None before the first run.

    Raises:
        InputError: the policy is not valid, or no classes are given. During a run: a label, a score or an attribute is
            missing or not valid, or no image is left to calibrate on.

    Example:
        >>> from tempfile import TemporaryDirectory
        >>> labels = torch.arange(100) % 2
        >>> batch = {"pred": 6 * torch.eye(2)[labels] - 3, "label": labels}
        >>> engine = Engine(lambda engine, batch: batch)
        >>> with TemporaryDirectory() as folder:
        ...     policy = {"alpha": 0.1, "one_per_patient": False}
        ...     saver = CalibrationSaver(policy, Path(folder, "calibration.json"), classes=["mel", "nv"])
        ...     saver.attach(engine)
        ...     state = engine.run([batch])
        >>> saver.calibration.classes
        ('mel', 'nv')
    """

    def __init__(
        self,
        policy: Policy | Mapping[str, Any] | str | Path,
        path: str | Path,
        classes: Sequence[str] | None = None,
        model: ModelIdentity | None = None,
        scores: ScoreKind | None = None,
        pred_key: str = "pred",
        label_key: str = "label",
        demographics_key: str = "demographics",
        postprocessing: Any = None,
        image_key: str = "image",
    ) -> None:
        self.policy = as_policy(policy)
        self.path = Path(path)
        self.classes = [as_text(name) for name in classes or self.policy.class_names]
        if not (self.classes or self.policy.has_logits):
            self.classes = list(OUTPUTS[0])
        if not self.classes:
            raise InputError("CalibrationSaver needs `classes`: the names of the network's outputs, in order.")
        self.voxels = voxel_reader(self.policy, self.classes, model, scores, postprocessing, image_key)
        self.classes = list(self.voxels.classes) if self.voxels else self.classes
        # The calibration takes the policy's order, and ConformalDecision takes the calibration's for the network's.
        wanted = _with_implied(self.policy.class_names, self.policy)
        self.classes = _with_implied(self.classes, self.policy)
        if wanted and not same_names(self.classes, wanted):
            key = "classes" if self.policy.has_logits else "outputs"
            raise InputError(
                f"The policy's {key} must list the network's outputs in the network's order: "
                f"{listed(self.classes, 20)}."
            )
        self.model = model
        self.pred_key = pred_key
        self.label_key = label_key
        self.demographics_key = demographics_key
        self.calibration: Calibration | None = None
        self._read_scores = ScoreReader(scores, len(self.classes), self.policy.has_logits)
        self._reset()

    def attach(self, engine: Engine) -> None:
        """Attach the handler to an engine. MONAI's evaluators do this for their `val_handlers`."""
        engine.add_event_handler(Events.EPOCH_STARTED, self._reset)
        if isinstance(engine, Workflow):
            engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._keep_raw_output)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def _reset(self) -> None:
        self._rows: list[tuple[CaseMetadata, torch.Tensor, CaseLabels]] = []
        self._raw: torch.Tensor | None = None
        self._is_reduced = False

    def _keep_raw_output(self, engine: Engine) -> None:
        output = engine.state.output
        if isinstance(output, Mapping) and isinstance(raw := output.get(self.pred_key), torch.Tensor):
            if self.voxels:  # a volume is too large to copy
                self._reduce(iteration_data(engine)[0], is_batch=True)
                self._is_reduced = True
            else:
                self._raw = raw.detach().to("cpu", copy=True)

    def _reduce(self, batch: Data, is_batch: bool = False) -> None:
        assert self.voxels
        required(batch, self.pred_key, "Set pred_key to the network's output.")
        for data in self.voxels.cases(batch, self.pred_key, is_batch) or [batch]:
            [case] = read_cases(data, None, self.demographics_key, self.policy.attributes)
            [answers] = answer_cells(data, None, self.demographics_key, self.policy.findings)
            if case.skipped or case.blank:
                self._rows.append((case, torch.empty(0), CaseLabels(None, answers)))
                continue
            maps = self.voxels.maps(data, self.pred_key, case)
            if (label := self.voxels.label(data, self.pred_key, self.label_key, case, maps)) is None and not answers:
                raise InputError(
                    f"{case.file or 'A case'} has no ground-truth mask under {self.label_key!r}. Give every case the "
                    "path of its mask or a label_<finding>, or set label_key to the key that holds the mask."
                )
            self._rows.append((case, torch.from_numpy(maps.evidence), CaseLabels(label, answers)))

    def _collect(self, engine: Engine) -> None:
        items = iteration_data(engine)
        if self.voxels:
            for data in () if self._is_reduced else items:
                self._reduce(data)
            self._is_reduced = False
            return
        raw, self._raw = self._raw, None
        if raw is None:  # an ensemble's output is made by its postprocessing
            outputs = [required(data, self.pred_key, "Set pred_key to the network's output.") for data in items]
        else:
            outputs = [raw] if isinstance(engine.state.output, Mapping) else list(raw.as_subclass(torch.Tensor))
        task = bare_task(self.policy.task, tuple(self.classes))
        findings = self.policy.findings or task.policy_findings
        for data, output in zip(items, outputs, strict=True):
            scores, count = self._read_scores(output)
            cases = read_cases(data, count, self.demographics_key, self.policy.attributes)
            labels = read_labels(data, count, self.label_key, self.demographics_key, task, findings)
            self._rows += zip(cases, (row.clone() for row in scores.cpu()), labels, strict=True)

    def _save(self, engine: Engine) -> None:
        rows, kept = gather(self._rows, [case.id for case, _, _ in self._rows], sampler_of(engine))
        self._reset()
        self.calibration = self._calibrate([rows[index] for index in kept])
        if is_first_rank():
            self.calibration.save(self.path)
            logger.info("Saved %s\n%s", self.path, summary(self.calibration))
        if is_distributed():
            torch.distributed.barrier()  # every rank may go on to read the file

    def _calibrate(self, rows: list[tuple[CaseMetadata, torch.Tensor, CaseLabels]]) -> Calibration:
        reasons = Counter(case.skipped or "blank" for case, _, _ in rows if case.skipped or case.blank)
        left_out = "; ".join(f"{reason} ({count})" for reason, count in reasons.items())
        usable = [row for row in rows if not (row[0].skipped or row[0].blank)]
        if not usable:
            raise InputError(f"No image is left to calibrate on: {left_out}. Check the data and the selection.")
        if left_out:
            warnings.warn(f"Images left out of the calibration: {left_out}.", stacklevel=1)
        cases, scores, labels = zip(*usable, strict=True)
        if self.policy.one_per_patient and not any(case.patient_id for case in cases):
            warnings.warn(
                "No case has a patient_id, so the error rates are guaranteed per image, not per patient.", stacklevel=1
            )
        names = [case.file or f"case {case.id or number}" for number, case in enumerate(cases)]
        task, evidence, truth = self._read(torch.stack(scores), labels, names)
        scored = scored_cases(evidence, cases, fingerprint_of(self.model))
        return fit(task, replace(scored, where=names.__getitem__), truth)

    def _read(
        self, rows: torch.Tensor, labels: Sequence[CaseLabels], names: Sequence[str]
    ) -> tuple[AnyTask, torch.Tensor, Truth]:
        if self.voxels:
            task = Segmentation.of_rows(self.voxels.policy, self.classes, rows, names.__getitem__)
            texts = [None if one.label is None else "|".join(one.label) for one in labels]
            return task, rows, task.truth(texts, names.__getitem__, as_columns([one.answers for one in labels]))
        given = self._read_scores.arrays(rows, self.classes)
        try:
            return TASKS[self.policy.task].of_arrays(self.policy, given, self._as_table(labels))
        except InputError as error:  # it counts cases, which means nothing after shuffling and leaving out
            raise InputError(re.sub(r"\bcase (\d+)\b", lambda match: names[int(match[1])], str(error))) from None

    def _as_table(self, labels: Sequence[CaseLabels]) -> Columns | list[str]:
        texts = ["|".join(one.label or ()) for one in labels]
        if not any(one.answers for one in labels):
            return texts
        if self.policy.has_independent_labels and len({one.label is None for one in labels}) > 1:
            raise InputError(f"Only some cases have {self.label_key!r}. In a multi-label task, give it to all or none.")
        answers = as_columns([one.answers for one in labels])
        return {"label": texts} | {f"label_{finding}": cells for finding, cells in answers.items()}


def _with_implied(names: Sequence[str], policy: Policy) -> list[str]:
    """A single output scores the second of two classes, so that the label 0 means its absence."""
    if isinstance(policy, ClassPolicy) and len(names) == 1:
        return list(task_classes(names, policy.model_copy(update={"classes": ()})))
    return list(names)
