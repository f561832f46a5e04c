"""The keys of a policy that every task has. A task adds its own in a subclass."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from monai_conformal.errors import listed
from monai_conformal.settings import AnyCase, OneOrMore, Rate, Settings
from monai_conformal.tables.groups import ANY, Group, Grouping
from monai_conformal.tables.names import comparable

Name = Annotated[str, Field(min_length=1, max_length=200)]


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
    other_files: dict[str, Name] | None = None
    notice: str | None = None


def check_distinct(key: str, names: Iterable[str]) -> None:
    if twice := [name for name, count in Counter(map(comparable, names)).items() if count > 1]:
        raise ValueError(f"{key} names {listed(twice)} twice. Keep one")


class Finding(Settings):
    """Something to rule in or out. A rate that is left out means that it is never ruled that way."""

    miss_rate: Rate | None = None
    false_alarm_rate: Rate | None = None
    npv: Rate | None = None
    ppv: Rate | None = None
    title: Name | None = None
    code: Code | None = None

    @model_validator(mode="after")
    def _has_a_rate(self) -> Self:
        if self.npv and not self.miss_rate:
            raise ValueError("npv alone would let a rare finding be ruled out for everyone. Add a miss_rate")
        if not (self.miss_rate or self.false_alarm_rate or self.ppv):
            raise ValueError("give a miss_rate to rule it out, a false_alarm_rate or ppv to rule it in, or both")
        return self


class Policy(Settings):
    """What is to be promised, and for which groups."""

    task: str
    alpha: Rate
    confidence: Rate | None = None
    groups: Annotated[tuple[Grouping, ...], OneOrMore] = ()
    combine_groups: Annotated[Literal["crossed", "each"], AnyCase] = "crossed"
    small_groups: Annotated[Literal["abstain", "pool"], AnyCase] = "abstain"
    one_per_patient: bool = True
    findings: Mapping[Name, Finding] = {}
    tuning_share: Rate = 0.2
    outlier_rate: Rate | None = None
    model: ModelSettings | None = None

    @model_validator(mode="after")
    def _check_common(self) -> Self:
        if self.confidence and not self.one_per_patient:
            raise ValueError("confidence needs independent cases. Remove it, or set one_per_patient to true")
        is_predictive = any(finding.ppv or finding.npv for finding in self.findings.values())
        if is_predictive and (self.confidence or self.combine_groups == "each"):
            other = "confidence" if self.confidence else "combine_groups: each"
            raise ValueError(f"ppv and npv can't be guaranteed together with {other}. Remove one or the other")
        check_distinct("groups", (grouping.kind for grouping in self.groups))
        check_distinct("findings", self.findings)
        return self

    @property
    def attributes(self) -> tuple[str, ...]:
        return tuple(grouping.attribute for grouping in self.groups)

    @property
    def first_study(self) -> str | None:
        """The attribute `first_study` as the groups spell it, if it is among them."""
        return next((grouping.attribute for grouping in self.groups if grouping.is_first_study), None)

    def first_study_of(self, group: Group) -> str | None:
        """A group's value of `first_study`, or None if the groups don't go by it."""
        return group.get(self.first_study or "")

    @property
    def has_predictive_values(self) -> bool:
        return any(finding.ppv or finding.npv for finding in self.findings.values())

    def comes_from(self, given: "Policy") -> bool:
        """Whether this is `given`, but for what `calibrate` has filled in."""
        return self == given

    def cells(self, group: Group) -> list[Group]:
        """The groups that a case with these values calibrates: its own, or with `each` one for every attribute."""
        others = [name for name in group if name != self.first_study and group[name] != ANY]
        if self.combine_groups == "crossed" or len(others) < 2:
            return [group]
        return [group | {name: ANY for name in others if name != kept} for kept in others]

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names that the policy gives the model's outputs, if any."""
        return ()

    @property
    def has_outputs(self) -> bool:
        """Whether there is a model to decide on. A drafter may run without one."""
        return True

    @property
    def has_logits(self) -> bool:
        """Whether the model scores classes. If not, its outputs are quantities, which are taken as they are."""
        return True

    @property
    def has_masks(self) -> bool:
        """Whether the model scores every voxel."""
        return False

    @property
    def has_independent_labels(self) -> bool:
        """Whether each output is a label of its own, so that a case may have several or none."""
        return False

    @property
    def needs_tuning(self) -> bool:
        """Whether some patients must be set aside to tune on."""
        return False
