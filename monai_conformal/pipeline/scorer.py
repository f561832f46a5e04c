"""The numbers of a score table's row: the logits, the measures of uncertainty and the outlier score."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan
from pathlib import Path

from monai_conformal.calibration.policy import Policy
from monai_conformal.errors import InputError
from monai_conformal.inferers.dropout import MonteCarloDropoutInferer, dropout_layers, measure_case
from monai_conformal.inferers.measures import MEASURES
from monai_conformal.inferers.outliers import OUTLIER_KEY
from monai_conformal.pipeline.journal import Scored, content_digest
from monai_conformal.pipeline.model import Model, UnfitError


@dataclass(frozen=True)
class Dropout:
    """What is given overrules a bundle whose inferer is a `MonteCarloDropoutInferer`."""

    passes: int | None = None
    rate: float | None = None


class Scorer:
    """`settings` hold all that its numbers depend on besides the files, named as a message should name them."""

    def __init__(self, model: Model, policy: Policy | None, dropout: Dropout) -> None:
        self.model = model
        self.dropout = sampler = _sampler(model, policy, dropout)
        self.columns = [*(f"logit_{name}" for name in model.classes), *(MEASURES if sampler else ())]
        self.columns += [OUTLIER_KEY] if model.outliers else []
        self.settings: dict[str, object] = {
            "model": [model.fingerprint, *model.classes],
            "kind of device": model.device.type,
            "dropout setting": sampler and [sampler.passes, sampler.rate, sampler.seed, sampler.multilabel],
        }

    def __call__(self, files: Sequence[Path]) -> Scored | InputError:
        """An error that concerns only this case is returned."""
        try:
            content, prepared = content_digest(files), self.model.prepare(files)
        except InputError as error:
            return InputError(str(error))  # its traceback would hold on to the pixels
        if prepared is None:
            return Scored(content, [nan] * len(self.columns))
        try:
            logits, outlier_score = self.model.scores(prepared.clone() if self.dropout else prepared)
            values = logits.tolist()
            if self.dropout:
                values += measure_case(self.dropout, prepared, self.model.network, self.model.logits)[1].tolist()
        except UnfitError as error:
            return InputError(f"{files[0]}: {error}")
        return Scored(content, values if outlier_score is None else [*values, outlier_score])


def _sampler(model: Model, policy: Policy | None, asked: Dropout) -> MonteCarloDropoutInferer | None:
    if isinstance(own := model.inferer, MonteCarloDropoutInferer):
        model.inferer = own.inferer  # ours would switch dropout off again for each pass
    elif asked == Dropout():
        return None
    else:
        own = MonteCarloDropoutInferer()
    sampler = MonteCarloDropoutInferer(
        own.passes if asked.passes is None else asked.passes,
        own.rate if asked.rate is None else asked.rate,
        own.seed,
        policy.task == "multilabel" if policy else own.multilabel or model.settings.outputs == "sigmoid",
    )
    dropout_layers(model.network, sampler.rate)  # better now than after reading an archive's headers
    return sampler
