"""The keys of a policy for a regression task."""

from typing import Annotated, Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from monai_conformal.settings import AnyCase, OneOrMore, Settings
from monai_conformal.tasks.policy import Code, Finding, Name, Policy

Output = Literal["pred", "sigma", "lower", "upper"]
# What a model may give, in the order in which evidence holds it.
OUTPUTS: tuple[tuple[Output, ...], ...] = (("pred",), ("pred", "sigma"), ("pred", "lower", "upper"))


class Quantity(Settings):
    """What is measured."""

    name: Name
    title: Name | None = None
    code: Code | None = None


class Cutoff(Finding):
    """A finding that is present when the true value is at least `above`, or under `below`."""

    above: FiniteFloat | None = None
    below: FiniteFloat | None = None

    @model_validator(mode="after")
    def _has_one_side(self) -> Self:
        if (self.above is None) == (self.below is None):
            raise ValueError("give either above or below")
        return self

    @property
    def sign(self) -> int:
        return -1 if self.above is None else 1

    @property
    def value(self) -> float:
        return self.above or self.below or 0.0


class RegressionPolicy(Policy):
    """`outputs` names a network's outputs in their order. A table's columns name themselves."""

    task: Annotated[Literal["regression"], AnyCase]
    unit: Annotated[str, Field(pattern=r"^[!-\[\]-~]{1,16}$")]  # UCUM has no spaces, and DICOM no backslash
    quantity: Quantity = Quantity(name="estimate")
    range: tuple[FiniteFloat, FiniteFloat] | None = None
    outputs: Annotated[tuple[Annotated[Output, AnyCase], ...], OneOrMore] = ()
    findings: dict[Name, Cutoff] = {}  # noqa: RUF012

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("range must give the lower end first, like [0, 228]")
        if self.outputs and sorted(self.outputs) not in map(sorted, OUTPUTS):
            raise ValueError("outputs must be pred alone, with sigma, or with lower and upper")
        for name, finding in self.findings.items():
            if self.range and not self.range[0] < finding.value <= self.range[1]:
                raise ValueError(f"the cut-off of {name} is outside the range. Correct one of them")
        if self.model and self.model.outputs in ("softmax", "sigmoid"):
            raise ValueError("a regression's outputs are used as they are. Remove model.outputs")
        return self

    @property
    def has_logits(self) -> bool:
        return False

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.outputs
