"""The numbers of a score table's row: evidence, measures of uncertainty, outlier score and a true mask's label.

A batch that does not fit in memory is halved. Volumes, views, dropout passes, other inferers and networks whose scores
depend on the rest of the batch get one case at a time. Only a preprocessing that is just `LoadDicomd` with a `size` is
resized on the device.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat, takewhile
from math import nan
from pathlib import Path

import numpy as np
import torch
from monai.inferers import SimpleInferer

from monai_conformal.dicom.masks import read_mask
from monai_conformal.errors import InputError
from monai_conformal.files import content_digest
from monai_conformal.inferers.dropout import MEASURES, MonteCarloDropoutInferer, dropout_layers, measure_case
from monai_conformal.inferers.outliers import OUTLIER_KEY
from monai_conformal.models.model import Model
from monai_conformal.models.preprocessing import Loaded, Loader, packed
from monai_conformal.models.scoring import CaseOutput, Files, UnfitError, score_cases
from monai_conformal.pipeline.infer.journal import ScoredRow
from monai_conformal.pipeline.infer.workers import default_workers, in_workers
from monai_conformal.tables.table import naming
from monai_conformal.tasks.mask_inputs import evidence_columns, label_cells
from monai_conformal.tasks.policy import Policy
from monai_conformal.tasks.segmentation_policy import SegmentationPolicy
from monai_conformal.tasks.voxels import ScoreMaps, reduced

_GPU_BATCH = 128
_CASES_PER_TASK = 16


@dataclass(frozen=True)
class Dropout:
    """What is given overrules a bundle whose inferer is a `MonteCarloDropoutInferer`."""

    passes: int | None = None
    rate: float | None = None


@dataclass(frozen=True)
class Parallelism:
    """How many processes read files, and how many cases the network takes at once. None suits the device."""

    workers: int | None = None
    batch_size: int | None = None


class Scorer:
    """`settings` hold all that its numbers depend on besides the files, named as a message should name them."""

    def __init__(self, model: Model, policy: Policy | None, dropout: Dropout, parallelism: Parallelism) -> None:
        self.model = model
        self.segmentation = policy if isinstance(policy, SegmentationPolicy) else None
        self.dropout = sampler = _sampler(model, policy, dropout)
        if sampler:
            model.runtime = None  # a graph has no dropout
        self.workers = default_workers(model.device) if parallelism.workers is None else parallelism.workers
        self.batch_size = 1 if sampler else parallelism.batch_size or _default_batch_size(model)
        prefix = "logit_" if model.has_logits else ""
        evidence = evidence_columns(model.classes) if self.segmentation else [prefix + name for name in model.classes]
        self.columns = [*evidence, *(MEASURES if sampler else ())]
        self.columns += [OUTLIER_KEY] if model.outliers else []
        self.settings: dict[str, object] = {
            "model": [model.fingerprint, *model.classes],
            "kind of device": model.device.type,
            "dropout setting": sampler and [sampler.passes, sampler.rate, sampler.seed, sampler.multilabel],
        }

    def __call__(
        self, cases: Sequence[Sequence[Path]], masks: Sequence[Path | None] = ()
    ) -> Iterator[ScoredRow | InputError]:
        """In order, for the files and the true mask of each case. An error that concerns only one case is yielded."""
        # A random preprocessing is looked for here, or each worker would look for itself.
        for files in takewhile(lambda _: self.model.preparation.may_vary, cases):
            Loader(self.model.preparation)(files)
        try:
            yield from map(
                self._row,
                score_cases(self.model, cases, self.batch_size, self._in_workers),
                cases,
                masks or repeat(None),
            )
        except torch.OutOfMemoryError:
            raise InputError(f"{self.model.device} is out of memory. Free it, or use --device cpu.") from None

    def _in_workers(self, loader: Loader, cases: Iterable[Files]) -> Iterator[Loaded]:
        load, per_task = partial(_with_digest, loader), min(self.batch_size, _CASES_PER_TASK)
        pin = self.model.device.type == "cuda"
        return in_workers(load, list(cases), self.workers, per_task, packed, pin, lambda case: bool(case.error))

    def _row(self, output: CaseOutput | InputError, files: Sequence[Path], mask: Path | None) -> ScoredRow | InputError:
        if isinstance(output, InputError):
            return output
        case, model, values = output.case, self.model, output.logits.tolist()
        if output.is_blank:
            return ScoredRow(case.content, [nan] * len(self.columns))
        if output.maps is not None:
            try:
                return self._of_maps(case.content, output.maps, files, mask)
            except InputError as error:
                return InputError(str(error))  # its traceback would hold on to the voxels
        if self.dropout and case.pixels is not None:
            try:
                measures = measure_case(
                    self.dropout, case.pixels, model.network, lambda x: model.run(x[None]).logits[0]
                )
            except UnfitError as error:
                return InputError(f"{case.file}: {error}")
            values += measures.tolist()
        return ScoredRow(case.content, values if output.outlier_score is None else [*values, output.outlier_score])

    def _of_maps(self, content: str, maps: ScoreMaps, files: Sequence[Path], mask: Path | None) -> ScoredRow:
        if not (mask and self.segmentation):
            return ScoredRow(content, reduced(maps).evidence.tolist())
        digest, truth = content_digest([mask]), read_mask(mask, files, self.segmentation, self.model.classes)
        with naming(mask):
            evidence, label, *_ = reduced(maps, truth)
        cells = label_cells(label) if label is not None and np.isfinite(evidence).all() else ()
        return ScoredRow(content, evidence.tolist(), digest, cells)


def _with_digest(loader: Loader, files: Files) -> Loaded:
    try:
        content, case = content_digest(list(map(Path, files))), loader(files)
    except InputError as error:
        content, case = "", Loaded(str(files[0]), error=error)
    # An error's traceback would hold on to the pixels.
    return case._replace(content=content, error=case.error and InputError(str(case.error)))


def _default_batch_size(model: Model) -> int:
    """A CPU gains little from batches, and without them its logits are those of `report` to the last digit."""
    is_plain = model.input.kind == "image" and type(model.inferer) is SimpleInferer
    return _GPU_BATCH if is_plain and model.device.type == "cuda" else 1


def _sampler(model: Model, policy: Policy | None, asked: Dropout) -> MonteCarloDropoutInferer | None:
    if isinstance(own := model.inferer, MonteCarloDropoutInferer):
        model.inferer = own.inferer  # ours would switch dropout off again for each pass
    elif asked == Dropout():
        return None
    else:
        own = MonteCarloDropoutInferer()
    if not model.has_logits or model.has_masks:
        if asked == Dropout():
            return None
        kind = "segmentation" if model.has_masks else "regression"
        raise InputError(f"Dropout passes measure a classifier's uncertainty. For a {kind}, leave out --dropout-*.")
    sampler = MonteCarloDropoutInferer(
        own.passes if asked.passes is None else asked.passes,
        own.rate if asked.rate is None else asked.rate,
        own.seed,
        policy.has_independent_labels if policy else own.multilabel or model.settings.outputs == "sigmoid",
    )
    dropout_layers(model.network, sampler.rate)  # better now than after reading an archive's headers
    return sampler
