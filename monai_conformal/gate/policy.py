"""The gate's policy: what a good draft is, and how many bad ones may pass."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from monai_conformal.gate.labelers.base import LABELS
from monai_conformal.settings import AnyCase, LocatedPath, OneOrMore, Rate, Settings, as_word, read_yaml, validated
from monai_conformal.stats.ranks import cases_needed
from monai_conformal.stats.selection import fewest_selected
from monai_conformal.tables.groups import Grouping
from monai_conformal.tables.names import comparable

PredictorName = Literal["logistic", "random_forest", "xgboost"]


def label_called(name: str) -> str | None:
    return next((label for label in LABELS if comparable(label) == comparable(name.replace("_", " "))), None)


def _known_label(name: str) -> str:
    if label := label_called(name):
        return label
    raise ValueError(f"{name!r} is not one of the 14 labels: {', '.join(LABELS)}")


_Labels = Annotated[tuple[Annotated[str, AfterValidator(_known_label)], ...], OneOrMore]


def _confidence(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """One message for both kinds of value, where pydantic would give one for each."""
    if as_word(value) == "on_average":
        return "on_average"
    try:
        return validate(value)
    except ValueError:
        raise ValueError(
            f"give on_average, or a proportion between 0 and 1 like 0.9 or 90%, not {value!r:.40}"
        ) from None


class LabelerChoice(Settings):
    name: Annotated[Literal["rules", "strict_rules", "chexbert", "none"], AnyCase]
    checkpoint: LocatedPath | None = None
    tokenizer: str = "google-bert/bert-base-uncased"

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _check_checkpoint(self) -> Self:
        if (self.name == "chexbert") != (self.checkpoint is not None):
            raise ValueError(
                "chexbert needs a checkpoint, and no other labeler takes one. Write it like "
                "{name: chexbert, checkpoint: chexbert.pth}"
            )
        return self


class AlignmentFunction(Settings):
    """A draft is aligned if `function(draft, reference)` is at least `cutoff`.

    Only calibration and evaluation run the function.
    """

    function: Annotated[str, Field(min_length=1)]
    cutoff: Annotated[float, BeforeValidator(lambda value: str(value).replace(",", "."))]


class GatePolicy(Settings):
    mode: Annotated[Literal["batch", "stream"], AnyCase] = "stream"
    fdr: Rate
    confidence: Annotated[Rate | Literal["on_average"], WrapValidator(_confidence)] = 0.9
    min_matches: Annotated[int, Field(ge=1, le=len(LABELS))] = len(LABELS)
    must_match: _Labels = ()
    alignment: AlignmentFunction | None = None
    labeler: LabelerChoice | None = None
    findings: dict[str, _Labels] = {}  # noqa: RUF012
    entailment_model: str | None = None
    predictor: Annotated[PredictorName, AnyCase] = "logistic"
    fitting_share: Rate | None = None
    groups: Annotated[tuple[Grouping, ...], OneOrMore] = ()
    one_per_patient: bool = True

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.alignment and (self.min_matches < len(LABELS) or self.must_match):
            raise ValueError("alignment takes the place of min_matches and must_match. Keep one way to judge a draft")
        if self.mode == "stream" and not self.one_per_patient:
            raise ValueError("mode stream needs independent cases. Set one_per_patient to true, or use mode batch")
        if len({grouping.kind for grouping in self.groups}) < len(self.groups):
            raise ValueError("groups names an attribute twice. Keep one")
        return self

    @property
    def attributes(self) -> tuple[str, ...]:
        return tuple(grouping.attribute for grouping in self.groups)

    @property
    def stream_confidence(self) -> float | None:
        """How sure the bound is for this very calibration. None where it holds on average over calibrations."""
        return None if self.mode == "batch" or self.confidence == "on_average" else self.confidence

    @property
    def drafts_needed(self) -> int:
        """The fewest calibration drafts with which a group's threshold can be found."""
        return cases_needed(self.fdr, self.stream_confidence) if self.stream_confidence else fewest_selected(self.fdr)


def as_gate_policy(policy: GatePolicy | Mapping[str, Any] | Path | str) -> GatePolicy:
    return read_yaml(policy, GatePolicy) if isinstance(policy, Path | str) else validated(policy, GatePolicy, "policy")
