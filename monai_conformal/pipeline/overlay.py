"""What the overlays in configs/ call: calibration and decisions inside a bundle's own evaluator."""

import json
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents, SupervisedEvaluator
from monai.transforms import Compose, Transform
from monai.transforms.utils import reset_ops_id
from monai.utils import CommonKeys, ensure_tuple

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.decision import DecisionRecord
from monai_conformal.dicom.attributes import is_header_attribute
from monai_conformal.dicom.history import without_first_study
from monai_conformal.errors import InputError
from monai_conformal.files import write_text
from monai_conformal.fingerprints import weight_digests
from monai_conformal.handlers import CalibrationSaver, ReportSaver
from monai_conformal.handlers.engines import sampler_of
from monai_conformal.inferers.outliers import OUTLIER_KEY
from monai_conformal.metrics.distributed import gather, is_first_rank
from monai_conformal.models.config import read_inference_config
from monai_conformal.models.fingerprint import check_preprocessing
from monai_conformal.models.model import Model
from monai_conformal.models.readers import is_dicom
from monai_conformal.pipeline.config_helpers import selected_cases
from monai_conformal.pipeline.first_studies import mark_first_studies
from monai_conformal.pipeline.labels import MASK, LabelTable
from monai_conformal.pipeline.study import check_names_model, model_info
from monai_conformal.tables.groups import FIRST_STUDY
from monai_conformal.tables.names import comparable
from monai_conformal.tasks import TASKS, as_policy
from monai_conformal.tasks.records import Arrays
from monai_conformal.tasks.truth import is_answer_column
from monai_conformal.transforms import ConformalDecisiond, ReadDemographicsd
from monai_conformal.transforms.data import Data
from monai_conformal.transforms.decision import read_decisions

_LOGITS, _DECISION = "conformal_logits", "decision"


class Overlay:
    """Calibrate or decide within a bundle's own evaluator, under `python -m monai.bundle run`.

    The overlay configs `calibrate.yaml`, `predict.yaml` and `dicom_folder.yaml` call this class. It uses the same
    logits as `infer`, so its calibration is also valid for `report` and `serve`. The bundle's postprocessing, metrics
    and handlers run as usual.

    Args:
        bundle_root: the bundle's folder.
        preprocessing: the run's preprocessing. It is refused if an override has changed it.
        policy: the policy's file, for `calibrate`.
        calibration: the calibration file that `calibrate` writes, or that `predict` reads.

    Attributes:
        transform: the transform for the run's dataset. It reads the demographics, then runs the preprocessing.

    Raises:
        InputError: the bundle, the policy or the calibration does not load, or the preprocessing is not the bundle's.
    """

    def __init__(
        self,
        bundle_root: str | Path,
        preprocessing: Transform,
        policy: str | Path | None = None,
        calibration: str | Path = "calibration.json",
    ) -> None:
        self.path = Path(calibration)
        fitted = None if policy else Calibration.load(calibration)
        self.policy = fitted.policy if fitted else as_policy(policy or "")
        self.model = Model(bundle_root, "cpu", self.policy, (fitted.columns or fitted.classes) if fitted else ())
        check_preprocessing(preprocessing, read_inference_config(self.model.root))
        self.key, self.classes = self.model.preparation.key, self.model.classes
        if self.policy.has_logits and not self.policy.has_masks and len(self.classes) == 1:
            # The one score of a binary task is that of the second class.
            task, *_ = TASKS[self.policy.task].of_arrays(self.policy, Arrays([[0.0]], None, self.classes), [0])
            self.classes = task.output_classes()
        told = ReadDemographicsd(
            self.key, self.policy.attributes, selection=self.model.selection, input=self.model.input
        )
        told.evens_polarity = self.model.evens_polarity
        self.transform = Compose([told, self.model.preparation, *[_invertible] * self.policy.has_masks])

    def cases(self, folder: str | Path, labels: str | Path | None = None) -> list[dict[Hashable, Any]]:
        """Find the DICOM cases in a folder that pass the bundle's selection.

        Args:
            folder: the folder, which is searched recursively.
            labels: a table of labels and attributes, as for `infer --labels`. With it, each case also gets
                `first_study`. For a segmentation, the column `mask` names the ground-truth masks.

        Returns:
            A dictionary per case, as the data of a MONAI dataset.

        Raises:
            InputError: a file or the table can't be read, or no case passes the selection.
        """
        selected = selected_cases(folder, self.model.selection, self.model.input, str(self.key))
        own: dict[str, dict[Any, Any]] = {case.id: data for case, data in selected}
        if not labels:
            return list(own.values())
        table = LabelTable(Path(labels))
        if self.policy.has_masks:
            table.read_as_masks()
        elif not self.policy.has_logits:
            table.read_as_numbers()
        table.read_findings(self.policy.findings or self.classes, self.policy.attributes)
        table.check_answers(self.policy.findings or self.classes)
        found = [case for case, _ in selected]
        labelled = table.attach(found, Path(folder))
        if FIRST_STUDY not in table.columns:
            mark_first_studies(labelled, found)
        wanted = (MASK if self.policy.has_masks else "label", "patient_id", *self.policy.attributes)
        carried = [FIRST_STUDY, *(name for name in table.columns if name in wanted or is_answer_column(name))]
        data: list[dict[Hashable, Any]] = [
            {name: case.attributes.get(name, "") for name in carried} | own[case.id] for case in labelled
        ]
        if not self.policy.has_logits:
            is_labelled = all(case.get("label") for case in data)
            return [case | {"label": float(case["label"])} for case in data] if is_labelled else data
        if not self.policy.has_independent_labels and "label" in carried:  # a bundle's postprocessing expects an index
            places = {comparable(name): place for place, name in enumerate(self.classes)}
            if all(comparable(case["label"]) in places for case in data):
                return [case | {"label": places[comparable(case["label"])]} for case in data]
        return data

    def calibrate(self, evaluator: SupervisedEvaluator, label_key: str = CommonKeys.LABEL) -> None:
        """Run the evaluator, calibrate on its cases, and save the calibration.

        Args:
            evaluator: the bundle's evaluator.
            label_key: the key of the true class, the true value, or the ground-truth mask's file. A mask's file may
                also be under `mask`.

        Raises:
            InputError: the run's weights are not the bundle's, or `CalibrationSaver` refuses the cases.
        """
        fingerprint = self._fingerprint(evaluator)
        self._take_logits(evaluator)
        if self.policy.has_masks and any(MASK in case and label_key not in case for case in _data(evaluator)):
            label_key = MASK
        saver = CalibrationSaver(self.policy, self.path, self.classes, fingerprint, "logits", _LOGITS, label_key)
        if saver.voxels:
            saver.voxels.segment, saver.voxels.image_key = self.model.segment, self.key
        saver.attach(evaluator)
        evaluator.run()

    def predict(self, evaluator: SupervisedEvaluator, output_dir: str | Path) -> None:
        """Run the evaluator and write `decisions.jsonl`. If the cases are DICOM, also write a report for each study.

        Args:
            evaluator: the bundle's evaluator.
            output_dir: the folder to write to.

        Raises:
            InputError: the run's weights are not the bundle's, or the calibration was made for another model.
        """
        model, calibration = self.model, Calibration.load(self.path)
        fingerprint = self._fingerprint(evaluator)
        check_names_model(calibration, model.root)
        calibration.check_model(fingerprint)
        classes = model.classes if len(model.classes) == len(calibration.classes) else None
        decide = ConformalDecisiond(
            _LOGITS,
            calibration=calibration,
            model=fingerprint,
            scores="logits",
            classes=classes,
            label_key=None,
            masks_key=None,
            possible_key=None,
        )
        if voxels := decide.deciders[0].voxels:
            voxels.segment, voxels.image_key = model.segment, self.key
        records: list[DecisionRecord] = []

        def add_decisions(engine: Any) -> None:
            data = decide({**engine.state.batch, _LOGITS: engine.state.output[_LOGITS]})
            engine.state.batch[_DECISION] = data[_DECISION]  # StatsHandler fails on text in the output
            records.extend(one.decision.record() for one in read_decisions(data, _DECISION)[0])

        self._take_logits(evaluator)
        evaluator.add_event_handler(IterationEvents.FORWARD_COMPLETED, add_decisions)
        needed = without_first_study(self.policy.attributes)
        if all(map(is_dicom, self._files(evaluator))) and all(map(is_header_attribute, needed)):
            notice = model_info(model, calibration).notice or ""
            ReportSaver(output_dir, calibration, model.name, model.version, notice).attach(evaluator)
        evaluator.run()
        rows, kept = gather(records, [record["id"] for record in records], sampler_of(evaluator))
        if is_first_rank():
            write_text(Path(output_dir, "decisions.jsonl"), "".join(json.dumps(rows[row]) + "\n" for row in kept))

    def _files(self, evaluator: SupervisedEvaluator) -> list[str]:
        return [ensure_tuple(case[self.key])[0] for case in _data(evaluator)]

    def _fingerprint(self, evaluator: SupervisedEvaluator) -> str:
        return self.model.preparation.fingerprint_on(self._files(evaluator), self.model.fingerprint)

    def _take_logits(self, evaluator: SupervisedEvaluator) -> None:
        """Put them into the engine's output under a key that no postprocessing knows."""

        def check_weights(engine: Engine) -> None:
            if weight_digests(evaluator.network) != weight_digests(self.model.network):
                raise InputError(
                    f"This run's weights are not those that the inference config in {self.model.root} loads, so its "
                    "results would not hold for that bundle. Put the checkpoint there, and use no override."
                )

        def infer(inputs: torch.Tensor, network: torch.nn.Module) -> Any:
            state: Any = evaluator.state
            output = self.model.run(inputs, network)
            if self.policy.has_masks:  # `segment` takes the network's own output
                state.output[_LOGITS] = output.raw
                return inferer.taken()
            state.output[_LOGITS] = output.logits
            if output.outlier_scores is not None:
                state.batch[OUTLIER_KEY] = output.outlier_scores
            return output.raw

        if self.policy.has_masks:
            inferer = self.model.inferer = _Remembering(self.model.inferer)
        evaluator.add_event_handler(Events.EPOCH_STARTED, check_weights)
        evaluator.inferer = infer  # type: ignore[assignment]
        evaluator.amp = False  # as in `report` and `serve`


class _Remembering:
    """An inferer whose last outputs can be had. A model picks one of several, and a postprocessing expects them all."""

    def __init__(self, inferer: Any) -> None:
        self._inferer, self.roi_size = inferer, getattr(inferer, "roi_size", None)
        self._outputs: Any = None

    def __call__(self, inputs: torch.Tensor, network: torch.nn.Module) -> Any:
        self._outputs = self._inferer(inputs, network)
        return self._outputs

    def taken(self) -> Any:
        outputs, self._outputs = self._outputs, None
        return outputs


def _invertible(data: Data) -> Any:
    """The run's `Invertd` holds another copy of the preprocessing than the model's, which made this case."""
    return reset_ops_id(data)


def _data(evaluator: SupervisedEvaluator) -> Sequence[Data]:
    return list(evaluator.data_loader.dataset.data)  # type: ignore[union-attr]
