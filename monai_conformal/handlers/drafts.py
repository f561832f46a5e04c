"""Save a run's drafts: as a table to calibrate a gate on, or released and withheld by a gate."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from ignite.engine import Engine, Events
from monai.apps import get_logger
from monai.utils import ensure_tuple

from monai_conformal.dicom.volumes import is_blank_case
from monai_conformal.errors import InputError, listed
from monai_conformal.files import replacing
from monai_conformal.gate.drafts import Draft, write_drafts
from monai_conformal.gate.gate import Gate, as_gate
from monai_conformal.gate.release import apply_gate, is_closed, promise
from monai_conformal.handlers.engines import iteration_data, sampler_of
from monai_conformal.metrics.distributed import gather, is_distributed, is_first_rank
from monai_conformal.transforms.data import (
    NO_MASK_DRAFTS,
    NO_REGRESSION_DRAFTS,
    CaseMetadata,
    Data,
    cell_text,
    read_cases,
    read_drafts,
    split,
)
from monai_conformal.transforms.decision import ModelIdentity, fingerprint_of, read_decisions

logger = get_logger(__name__)


class DraftKeys(NamedTuple):
    pred: str
    decision: str
    demographics: str
    reference: str | None = None


def case_drafts(data: Data, keys: DraftKeys, attributes: Sequence[str]) -> list[Draft]:
    """The drafts, with what is known of each case."""
    drafts, count = read_drafts(data, keys.pred)
    if data.get(keys.decision) is not None:
        decided, _ = read_decisions(data, keys.decision)
        if any(one.decision.measurement for one in decided):
            raise InputError(NO_REGRESSION_DRAFTS)
        if any(one.decision.structures for one in decided):
            raise InputError(NO_MASK_DRAFTS)
        drafts = [
            replace(
                draft, findings=one.decision.findings, confidence=one.decision.confidence, calibration=one.calibration
            )
            for draft, one in zip(drafts, decided, strict=True)
        ]
    if keys.reference and data.get(keys.reference) is not None:
        references = map(cell_text, split(data[keys.reference], count, keys.reference))
        drafts = [replace(draft, reference=text or None) for draft, text in zip(drafts, references, strict=True)]
    cases = read_cases(data, count, keys.demographics, attributes)
    return [_of_case(*pair) for pair in zip(drafts, cases, strict=True)]


def _of_case(draft: Draft, case: CaseMetadata) -> Draft:
    unseen = case.blank is None and case.file and not case.skipped  # of the loaders, only ours have looked
    unusable = case.blank or case.skipped or (unseen and is_blank_case(case.files or [case.file], case.kind))
    confidence = "non_diagnostic" if unusable else draft.confidence
    return replace(draft, id=case.id, patient_id=case.patient_id, attributes=case.attributes, confidence=confidence)


class _DraftHandler:
    """Gathers the drafts of all ranks, each case once, for the first rank to write."""

    def __init__(self, drafter: ModelIdentity | None, attributes: Sequence[str], keys: DraftKeys) -> None:
        self.drafter = drafter
        self._attributes = attributes
        self._keys = keys
        self._reset()

    def attach(self, engine: Engine) -> None:
        """Attach the handler to an engine. MONAI's evaluators do this for their `val_handlers`."""
        engine.add_event_handler(Events.EPOCH_STARTED, self._reset)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def _reset(self) -> None:
        self._drafts: list[Draft] = []

    def _collect(self, engine: Engine) -> None:
        for data in iteration_data(engine):
            self._drafts += case_drafts(data, self._keys, self._attributes)

    def _save(self, engine: Engine) -> None:
        everything, kept = gather(self._drafts, [draft.id for draft in self._drafts], sampler_of(engine))
        self._reset()
        drafts = [everything[index] for index in kept]
        # A copy would count twice in a batch's false discovery rate. Numbers would not find a sampler's copies.
        if not all(draft.id for draft in drafts):
            raise InputError("A draft has no id. Give every case the key 'id', or add ReadDemographicsd.")
        if doubled := [case for case, count in Counter(draft.id for draft in drafts).items() if count > 1]:
            raise InputError(f"Several cases have the id {listed(doubled)}. Give each case once, with its own id.")
        if is_first_rank():
            drafter = fingerprint_of(self.drafter) or ""
            self._write([replace(draft, drafter=drafter) for draft in drafts])
        if is_distributed():
            torch.distributed.barrier()  # every rank may go on to read the files

    def _write(self, drafts: list[Draft]) -> None:
        raise NotImplementedError


class DraftSaver(_DraftHandler):
    """Write the drafts of an evaluator's run as a draft table, for `gate calibrate` and `gate evaluate`.

    Every case needs a unique `id`, from `ReadDemographicsd` or as a key of the data. Keys named `feature_<name>` in the
    data become further inputs of the gate's predictor. The draft of a blank or skipped image is marked
    `non_diagnostic`, so a gate withholds it. Let the network return an empty string for a text that it cut off at a
    length limit, since a gate withholds that too.

    Args:
        path: the table to write.
        drafter: the network, a fingerprint, or a function that returns one. The gate then refuses any other drafter. A
            network is identified by its `state_dict` only. If the tokenizer or the sampling is set elsewhere, give a
            string that changes with them.
        attributes: the attributes that the gate's policy groups by, such as `["sex", "age"]`.
        pred_key: the key of the network's output. This is a string per case, or a dictionary with that string under
            `draft` and optionally `sample_<n>`, `likelihood`, `score` and `feature_<name>`.
        reference_key: the key of the reference report, if the data has one.
        decision_key: the key of `ConformalDecisiond`'s output, if the data has one. A gate withholds a draft that
            contradicts a finding that is ruled in or out.
        demographics_key: the key of `ReadDemographicsd`'s output. An attribute that is not in there is read from the
            data's key of the same name.

    Raises:
        InputError: during a run, an output holds no text, or a case has no unique id.

    Example:
        >>> from tempfile import TemporaryDirectory
        >>> batch = {"id": ["a", "b"], "pred": ["No effusion.", "Edema."], "reference": ["Normal.", "Edema."]}
        >>> engine = Engine(lambda engine, batch: batch)
        >>> with TemporaryDirectory() as folder:
        ...     DraftSaver(Path(folder, "drafts.csv"), drafter="writer-1").attach(engine)
        ...     state = engine.run([batch])
        ...     len(Path(folder, "drafts.csv").read_text().splitlines())
        3
    """

    def __init__(
        self,
        path: str | Path,
        drafter: ModelIdentity | None = None,
        attributes: Sequence[str] | str = (),
        pred_key: str = "pred",
        reference_key: str = "reference",
        decision_key: str = "decision",
        demographics_key: str = "demographics",
    ) -> None:
        keys = DraftKeys(pred_key, decision_key, demographics_key, reference_key)
        super().__init__(drafter, ensure_tuple(attributes), keys)
        self.path = Path(path)

    def _write(self, drafts: list[Draft]) -> None:
        write_drafts(self.path, drafts)
        logger.info("Saved the draft table %s with %d drafts.", self.path, len(drafts))


class ReleaseSaver(_DraftHandler):
    """Apply a gate to the drafts of an evaluator's run, and write `released.jsonl` and `withheld.jsonl`.

    Each line has the keys that `gate apply` writes (`id`, `released`, `p_value` and `notes`), and also `draft` and
    `reason`. The withheld file holds the text of the withheld drafts for review, so pass on only the released file. In
    batch mode the whole run is one batch, whatever the loader's batch size. Reference reports are never read. Under
    `torchrun`, attach the handler on every rank; rank 0 writes the files.

    Args:
        output_dir: the folder to write to. Both files are replaced at the end of each run.
        gate: a gate, or the path of its file.
        drafter: the same value that was given to `DraftSaver`. It is required if the gate names its drafter.
        pred_key: the key of the network's output, as for `DraftSaver`.
        decision_key: the key of `ConformalDecisiond`'s output, if the data has one.
        demographics_key: the key of `ReadDemographicsd`'s output. An attribute that is not in there is read from the
            data's key of the same name.

    Raises:
        InputError: the gate's file is missing, or the gate names a drafter and `drafter` is not given. During a run: an
            output holds no text, a case has no unique id, or the drafter, the features or the calibration differ from
            those that the gate was calibrated with. Nothing is written then.
    """

    def __init__(
        self,
        output_dir: str | Path,
        gate: Gate | str | Path,
        drafter: ModelIdentity | None = None,
        pred_key: str = "pred",
        decision_key: str = "decision",
        demographics_key: str = "demographics",
    ) -> None:
        if isinstance(gate, str | Path) and not Path(gate).exists():
            raise InputError(f"There is no gate {gate}. Make one from a draft table with `gate calibrate`.")
        self.gate = as_gate(gate)
        if self.gate.inputs.drafter and drafter is None:
            raise InputError(
                f"This gate is valid only for the drafter {self.gate.inputs.drafter}. Give ReleaseSaver the same "
                "`drafter` that DraftSaver was given, so that it can check this."
            )
        super().__init__(drafter, self.gate.policy.attributes, DraftKeys(pred_key, decision_key, demographics_key))
        self.output_dir = Path(output_dir)

    def _write(self, drafts: list[Draft]) -> None:
        passed = f"It passed the gate in {self.gate.policy.mode} mode. {promise(self.gate)}"
        lines: dict[bool, list[str]] = {True: [], False: []}
        releases = apply_gate(self.gate, drafts)
        for draft, release in zip(drafts, releases, strict=True):
            reason = passed if release.released else " ".join(release.notes)
            lines[release.released].append(json.dumps(release.record() | {"draft": draft.text, "reason": reason}))
        with (
            replacing(self.output_dir / "released.jsonl") as released,
            replacing(self.output_dir / "withheld.jsonl") as withheld,
        ):
            for file, own in ((released, lines[True]), (withheld, lines[False])):
                file.write_text("".join(f"{line}\n" for line in own), encoding="utf-8")
        logger.info("Drafts in %s: %d released, %d withheld", self.output_dir, len(lines[True]), len(lines[False]))
        if any(map(is_closed, releases)):
            logger.warning("The gate is closed for some or all of these drafts. %s", " ".join(self.gate.advice()))
