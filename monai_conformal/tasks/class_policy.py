"""The keys of a policy for a multiclass, ordinal or multi-label task."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from monai_conformal.settings import AnyCase, OneOrMore, Settings
from monai_conformal.tables.names import comparable
from monai_conformal.tasks.policy import Code, Finding, Name, Policy, check_distinct

MAX_CLASSES = 2000


def denies(name: str, other: str) -> bool:
    """Whether, of two classes, the first is named as the absence of the second."""
    name, other = ("".join(filter(str.isalnum, comparable(each))) for each in (name, other))
    return name in ("other", "negative", "absent", f"no{other}", f"not{other}", f"non{other}")


def _or_auto(expected: str) -> WrapValidator:
    def check(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value.strip().lower().replace(",", ".") if isinstance(value, str) else value)
        except ValidationError:
            raise ValueError(f"should be {expected} or auto, not {value!r}") from None

    return WrapValidator(check)


class ClassEntry(Settings):
    name: Name
    title: Name | None = None
    code: Code | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str | int) else data


class ClassFinding(Finding):
    """A finding that is present when one of its classes is true."""

    classes: Annotated[tuple[Name, ...], Field(min_length=1), OneOrMore]


class ClassPolicy(Policy):
    task: Annotated[Literal["multiclass", "ordinal", "multilabel"], AnyCase] = "multiclass"
    method: Annotated[Literal["lac", "naive", "aps", "raps", "gaps"], AnyCase] = "aps"
    boundary: Annotated[Literal["include", "exclude", "random"], AnyCase] = "include"
    per_class: bool = False
    classes: Annotated[tuple[ClassEntry, ...], Field(max_length=MAX_CLASSES), OneOrMore] = ()
    findings: Annotated[dict[Name, ClassFinding], Field(max_length=MAX_CLASSES)] = {}  # noqa: RUF012
    temperature: Annotated[Annotated[float, Field(gt=0)] | Literal["auto"], _or_auto("a number above 0")] = 1.0
    raps_lambda: Annotated[Annotated[float, Field(ge=0)] | Literal["auto"], _or_auto("a number from 0 up")] = 0.01
    raps_k_reg: Annotated[Annotated[int, Field(ge=0)] | Literal["auto"], _or_auto("a whole number from 0 up")] = 1
    # How labels are read from reports is no part of what is calibrated, so it is neither stored nor compared.
    report_labels: Annotated[dict[Name, Annotated[tuple[Name, ...], OneOrMore]], Field(exclude=True)] = {}  # noqa: RUF012

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ClassPolicy) and self.model_dump() == other.model_dump()

    @field_validator("task", mode="wrap")
    @classmethod
    def _name_all_tasks(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """A policy whose task is not known is read by this class."""
        try:
            return validate(value)
        except ValidationError:
            tasks = "multiclass, ordinal, multilabel, regression or segmentation"
            raise ValueError(f"should be {tasks}, not {value!r}") from None

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.method == "gaps" and not self.groups:
            raise ValueError("method gaps needs groups. Add them, or use aps")
        if self.task == "ordinal" and self.method not in ("aps", "gaps"):
            raise ValueError(
                f"method {self.method} would leave gaps between the grades of an ordinal set. Use aps or gaps"
            )
        if self.method != "raps" and (self.raps_lambda, self.raps_k_reg) != (0.01, 1):
            raise ValueError("raps_lambda and raps_k_reg belong to method raps. Remove them, or use that method")
        if self.task == "multilabel" and (self.temperature != 1 or self.method == "raps"):
            raise ValueError("temperature and raps change nothing in a multilabel task. Remove them")
        if self.task == "multilabel" and self.per_class:
            raise ValueError("in a multilabel task each label has its own thresholds already. Remove per_class")
        if self.task == "multilabel" and self.model and self.model.outputs == "softmax":
            raise ValueError(
                "a softmax makes the labels mutually exclusive, which they are not in a multilabel task. Use task "
                "multiclass, or correct model.outputs"
            )
        check_distinct("classes", self.class_names)
        check_distinct("report_labels", self.report_labels)
        return self

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(entry.name for entry in self.classes)

    @property
    def implies_a_class(self) -> bool:
        """Whether `classes` names only a network's single output, and so leaves out the class of its absence."""
        return len(self.classes) == 1 and not self.has_independent_labels

    @property
    def ranked_classes(self) -> tuple[str, ...]:
        """A case that fits several classes has the first of these. Of grades it has the highest."""
        return self.class_names[::-1] if self.task == "ordinal" else self.class_names

    @property
    def finding_classes(self) -> dict[str, tuple[str, ...]]:
        """Each finding's classes. Where a multi-label policy lists no findings, each label is one."""
        if self.has_independent_labels and not self.findings:
            return {name: (name,) for name in self.class_names}
        return {name: finding.classes for name, finding in self.findings.items()}

    @property
    def has_independent_labels(self) -> bool:
        return self.task == "multilabel"

    @property
    def needs_tuning(self) -> bool:
        return "auto" in (self.temperature, self.raps_lambda, self.raps_k_reg)
