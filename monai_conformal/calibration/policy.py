"""The policy: what is to be promised, and for which groups."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from monai_conformal.calibration.groups import Grouping
from monai_conformal.calibration.names import comparable
from monai_conformal.errors import listed
from monai_conformal.settings import AnyCase, OneOrMore, Rate, Settings, read_yaml, validated

MAX_CLASSES = 2000

_Name = Annotated[str, Field(min_length=1, max_length=200)]


def _or_auto(expected: str) -> WrapValidator:
    def check(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value.strip().lower().replace(",", ".") if isinstance(value, str) else value)
        except ValidationError:
            raise ValueError(f"should be {expected} or auto, not {value!r}") from None

    return WrapValidator(check)


class Code(Settings):
    """A coded concept for the structured report. The lengths are DICOM's."""

    scheme: Annotated[str, Field(min_length=1, max_length=16)]
    value: Annotated[str, Field(min_length=1, max_length=64)]
    meaning: Annotated[str, Field(min_length=1, max_length=64)]

    @model_validator(mode="after")
    def _fits_dicom(self) -> Self:
        text = self.scheme + self.value + self.meaning
        if "\\" in text or not text.isprintable() or not (self.scheme + self.value).isascii():
            raise ValueError("DICOM allows no backslash or control character, and only ASCII in scheme and value")
        return self


class ClassEntry(Settings):
    name: _Name
    title: _Name | None = None
    code: Code | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str | int) else data


class Finding(Settings):
    """A rate that is left out means that the finding is never ruled that way."""

    classes: Annotated[tuple[_Name, ...], Field(min_length=1), OneOrMore]
    miss_rate: Rate | None = None
    false_alarm_rate: Rate | None = None
    title: _Name | None = None
    code: Code | None = None

    @model_validator(mode="after")
    def _has_a_rate(self) -> Self:
        if self.miss_rate is None and self.false_alarm_rate is None:
            raise ValueError("give a miss_rate to rule it out, a false_alarm_rate to rule it in, or both")
        return self


class ModelSettings(Settings):
    """How to run a bundle. In a policy they overrule its metadata, and travel on in the calibration.

    `selection` and `input` speak of DICOM, so they are checked when the bundle is opened.
    """

    loader: Annotated[Literal["own", "grey", "rgb"], AnyCase] | None = None
    outputs: Annotated[Literal["logits", "softmax", "sigmoid"], AnyCase] | None = None
    precision: Annotated[Literal["float32", "float16", "bfloat16"], AnyCase] | None = None
    selection: dict[str, Any] | None = None
    input: dict[str, Any] | str | None = None
    combine_views: Annotated[Literal["channels", "mean"], AnyCase] | None = None
    other_files: dict[str, _Name] | None = None
    notice: str | None = None


class Policy(Settings):
    task: Annotated[Literal["multiclass", "ordinal", "multilabel"], AnyCase] = "multiclass"
    method: Annotated[Literal["lac", "naive", "aps", "raps", "gaps"], AnyCase] = "aps"
    alpha: Rate
    confidence: Rate | None = None
    boundary: Annotated[Literal["include", "exclude", "random"], AnyCase] = "include"
    groups: Annotated[tuple[Grouping, ...], OneOrMore] = ()
    small_groups: Annotated[Literal["abstain", "pool"], AnyCase] = "abstain"
    one_per_patient: bool = True
    classes: Annotated[tuple[ClassEntry, ...], Field(max_length=MAX_CLASSES), OneOrMore] = ()
    findings: Annotated[dict[_Name, Finding], Field(max_length=MAX_CLASSES)] = {}  # noqa: RUF012
    temperature: Annotated[Annotated[float, Field(gt=0)] | Literal["auto"], _or_auto("a number above 0")] = 1.0
    raps_lambda: Annotated[Annotated[float, Field(ge=0)] | Literal["auto"], _or_auto("a number from 0 up")] = 0.01
    raps_k_reg: Annotated[Annotated[int, Field(ge=0)] | Literal["auto"], _or_auto("a whole number from 0 up")] = 1
    tuning_share: Rate = 0.2
    outlier_rate: Rate | None = None
    model: ModelSettings | None = None

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.method == "gaps" and not self.groups:
            raise ValueError("method gaps needs groups. Add them, or use aps")
        if self.task == "ordinal" and self.method not in ("aps", "gaps"):
            raise ValueError(f"method {self.method} would leave holes in an ordinal set. Use aps or gaps")
        if self.confidence and not self.one_per_patient:
            raise ValueError("confidence needs independent cases. Remove it, or set one_per_patient to true")
        if self.method != "raps" and (self.raps_lambda, self.raps_k_reg) != (0.01, 1):
            raise ValueError("raps_lambda and raps_k_reg belong to method raps. Remove them, or use that method")
        if self.task == "multilabel" and (self.temperature != 1 or self.method == "raps"):
            raise ValueError("temperature and raps change nothing in a multilabel task. Remove them")
        if self.task == "multilabel" and self.model and self.model.outputs == "softmax":
            raise ValueError("a softmax lets labels exclude each other. Use task multiclass, or correct model.outputs")
        _check_distinct("groups", (grouping.kind for grouping in self.groups))
        _check_distinct("classes", self.class_names)
        _check_distinct("findings", self.findings)
        return self

    @property
    def attributes(self) -> tuple[str, ...]:
        return tuple(grouping.attribute for grouping in self.groups)

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(entry.name for entry in self.classes)

    @property
    def needs_tuning(self) -> bool:
        return "auto" in (self.temperature, self.raps_lambda, self.raps_k_reg)


def _check_distinct(key: str, names: Iterable[str]) -> None:
    if twice := [name for name, count in Counter(map(comparable, names)).items() if count > 1]:
        raise ValueError(f"{key} names {listed(twice)} twice. Keep one")


def as_policy(policy: Policy | Mapping[str, Any] | Path | str) -> Policy:
    """A policy from its YAML file, or from a mapping with the same keys."""
    return read_yaml(policy, Policy) if isinstance(policy, Path | str) else validated(policy, Policy, "policy")
