"""Outlier scores for the cases of an evaluator's run."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from monai.engines import IterationEvents

from monai_conformal.inferers.outliers import OUTLIER_KEY, OutlierModel, recorded_features, stacked


class OutlierScorer:
    """Add each case's `outlier_score` to the batch, where `CalibrationSaver` and `ConformalDecisiond` read it.

    The score measures how unlike the training images a case is. It is computed from the input of the network's last
    `torch.nn.Linear` layer.

    Args:
        path: the file that `fit-outliers` or `train_head` wrote for the evaluator's network.
        pred_key: the key of the network's output.

    Raises:
        InputError: the file is missing or damaged. During a run: the file was made for another network.
    """

    def __init__(self, path: str | Path, pred_key: str = "pred") -> None:
        self.outliers, self.pred_key = OutlierModel.load(path), pred_key
        self._recording = ExitStack()

    def attach(self, engine: Engine) -> None:
        """Attach the handler to an evaluator. MONAI's evaluators do this for their `val_handlers`."""
        engine.add_event_handler(Events.ITERATION_STARTED, self._start)
        engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._score)

    def _start(self, engine: Any) -> None:
        self._recording.close()  # an iteration that failed has left it open
        self._passes = self._recording.enter_context(recorded_features(engine.network))

    def _score(self, engine: Any) -> None:
        self._recording.close()
        engine.state.batch[OUTLIER_KEY] = self.outliers(stacked(self._passes, len(engine.state.output[self.pred_key])))
