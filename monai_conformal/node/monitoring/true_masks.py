"""From a case's true mask to its label. The ledger keeps no voxels, so the stored images are scored again.

The ledger keeps about 2 kB for each structure, and not the file.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import select

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.dicom.masks import read_mask
from monai_conformal.errors import InputError
from monai_conformal.fingerprints import same_model
from monai_conformal.node.config import NodeConfig
from monai_conformal.node.monitoring.calibrations import load_calibration
from monai_conformal.node.monitoring.cases import DOUBLES, StoredCase
from monai_conformal.node.monitoring.state import Monitor, read_monitor
from monai_conformal.node.store.ledger import Ledger
from monai_conformal.node.store.schema import read_values, studies
from monai_conformal.node.store.spool import Spool
from monai_conformal.progress import Progress, quietly
from monai_conformal.tasks.mask_inputs import label_text
from monai_conformal.tasks.masks import Mask
from monai_conformal.tasks.segmentation_policy import SegmentationPolicy
from monai_conformal.tasks.voxels import SCALES, reduced

if TYPE_CHECKING:
    from monai_conformal.models.model import Model

_UNSCORED = "The model did not score that case, so there is nothing to compare a mask with."
_QUEUED = "The study is in the queue. Give the mask once it has been scored."
_GONE = (
    "The images are no longer stored, and a mask can be compared only with their scores. Send the study again, or "
    "run `labels restart` to give up on the cases that still need a label."
)
# Devices round differently. A structure's voxels, peak and certainty may differ by this much, plus a share of each.
_SLACK, _SHARE = (3, 0.1, 0.1), 0.02


class ReducedMask(NamedTuple):
    """The label that a true mask gives a case, as that was stored when it was scored again."""

    case: StoredCase
    label: list[str]

    def holds_for(self, case: StoredCase) -> bool:
        return (case.id, case.logits) == (self.case.id, self.case.logits)


@dataclass(frozen=True)
class MaskReducer:
    """`models` are those that are loaded, by name. Any other is opened from the node file when a mask needs it."""

    config: NodeConfig
    ledger: Ledger
    models: dict[str, "Model"] = field(default_factory=dict)
    progress: Progress = quietly
    _lock: threading.Lock = field(default_factory=threading.Lock)  # one volume in memory at a time

    def obstacle(self, case: StoredCase) -> str:
        """Why the case can't be given a mask now, if so."""
        if not case.is_usable:
            return _UNSCORED
        if read_values(self.ledger.engine, select(studies.c.state).filter_by(id=case.study)) != ["done"]:
            return _QUEUED
        return "" if (files := self._files(case)) and all(map(Path.exists, files)) else _GONE

    def reduce_all(self, masks: Sequence[tuple[StoredCase, Path]]) -> list[ReducedMask]:
        """Every mask is read first, so that a bad one is found before the hours of scoring."""
        if not masks:
            return []
        for case, file in self.progress(masks, "Checking masks", len(masks)):
            self._read(case, file)
        return [self.reduce(case, file) for case, file in self.progress(masks, "Scoring again", len(masks))]

    def reduce(self, case: StoredCase, file: Path) -> ReducedMask:
        if obstacle := self.obstacle(case):
            raise InputError(obstacle)
        with self._lock:
            truth = self._read(case, file)
            maps = self._model(*self._monitor_of(case)).score_maps(self._files(case))
            rows = maps and reduced(maps, truth)
        if not rows or rows.label is None or not _is_alike(rows.evidence, np.frombuffer(case.logits or b"", DOUBLES)):
            raise InputError(
                f"Study {case.study} no longer gives the scores that it was decided on. Run `retry --study "
                f"{case.study}`, and give the mask again."
            )
        return ReducedMask(case, [*map(label_text, rows.label)])

    def _read(self, case: StoredCase, file: Path) -> Sequence[Mask]:
        calibration, files = self._monitor_of(case)[1], self._files(case)
        assert isinstance(calibration.policy, SegmentationPolicy)
        try:
            return read_mask(file, files, calibration.policy, calibration.task.structures)
        except InputError as error:  # the storage's file names tell a reader nothing
            text = str(error)
            for image in files:
                text = text.replace(str(image), f"the images of study {case.study}")
            raise InputError(text) from None

    def _monitor_of(self, case: StoredCase) -> tuple[Monitor, Calibration]:
        monitor = read_monitor(self.ledger.engine, case.monitor)
        return monitor, load_calibration(self.ledger.engine, monitor)

    def _files(self, case: StoredCase) -> list[Path]:
        """Those that the current report cites for it."""
        if not (report := self.ledger.current_report(case.study, read_monitor(self.ledger.engine, case.monitor).model)):
            return []
        record, spool = report.record, Spool(self.config.storage)
        return [
            spool.find_image(record["study_uid"], image["sop_instance_uid"], image["series_uid"])
            for decision, own in zip(record["decisions"], record["cases"], strict=True)
            if decision["id"] == case.uid
            for image in own["instances"]
        ]

    def _model(self, monitor: Monitor, calibration: Calibration) -> "Model":
        from monai_conformal.models.bundle import find_bundle, read_metadata  # other labels need no MONAI
        from monai_conformal.models.model import Model

        for entry in () if monitor.model in self.models else self.config.models:
            if not entry.bundle:
                continue
            root = find_bundle(entry.bundle)
            if (entry.name or read_metadata(root).name or root.name) == monitor.model:
                self.models[monitor.model] = Model(root, None, calibration.policy, calibration.classes)
        if not (model := self.models.get(monitor.model)):
            raise InputError(f"A mask needs the model {monitor.model}, which the node file does not name. Add it.")
        if not same_model(monitor.fingerprint, model.fingerprint):
            raise InputError(
                f"The case was scored by {monitor.model} with the fingerprint {monitor.fingerprint}, and the node "
                f"file's now has {model.fingerprint}. Score the study again with `retry --study`, then give its mask."
            )
        return model


def _is_alike(new: NDArray[np.float64], old: NDArray[np.float64]) -> bool:
    slack = np.concatenate([np.zeros(len(SCALES)), np.resize(_SLACK, len(old) - len(SCALES))])
    return bool((abs(new - old) <= slack + _SHARE * abs(old)).all())
