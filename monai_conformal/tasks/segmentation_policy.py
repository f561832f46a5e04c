"""The keys of a policy for a segmentation task."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from monai_conformal.settings import AnyCase, OneOrMore, Rate, Settings
from monai_conformal.tables.names import comparable
from monai_conformal.tasks.class_policy import ClassEntry
from monai_conformal.tasks.policy import Finding, Name, Policy, check_distinct

SizeUnit = Literal["pixels", "mm2", "mL"]

MAX_STRUCTURES = 1000

Activation = Literal["softmax", "sigmoid"]
_UNITS = {"ml": "mL", "cm3": "mL", "cc": "mL", "mm²": "mm2", "pixel": "pixels", "voxels": "pixels"}


class StructureEntry(ClassEntry):
    """`values` are those that make it up in a label map. By default that is its place among the structures."""

    values: Annotated[tuple[PositiveInt, ...], OneOrMore] = ()


class Presence(Finding):
    """A finding that is present when a case has one of its structures: by default, the one of the same name."""

    classes: Annotated[tuple[Name, ...], OneOrMore] = ()


class Acceptance(Settings):
    """Of the masks that are accepted without correction, at most `fdr` have a Dice below `dice`."""

    dice: Rate
    fdr: Rate


class SegmentationPolicy(Policy):
    """`calibrate` fills in `unit` and `activation` from what it is given. A first class `background` is dropped."""

    task: Annotated[Literal["segmentation"], AnyCase]
    classes: Annotated[tuple[StructureEntry, ...], Field(max_length=MAX_STRUCTURES), OneOrMore] = ()
    findings: dict[Name, Presence] = {}  # noqa: RUF012
    accept: Acceptance | None = None
    unit: SizeUnit | None = None
    activation: Annotated[Activation, AnyCase] | None = None

    @field_validator("unit", mode="before")
    @classmethod
    def _as_spelled(cls, unit: Any) -> Any:
        return _UNITS.get(word := unit.strip().lower(), word) if isinstance(unit, str) else unit

    @field_validator("classes")
    @classmethod
    def _without_background(cls, entries: tuple[StructureEntry, ...]) -> tuple[StructureEntry, ...]:
        return entries[len(entries) - len(without_background([entry.name for entry in entries])) :]

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.accept and (self.confidence or self.combine_groups == "each"):
            other = "confidence" if self.confidence else "combine_groups: each"
            raise ValueError(f"accept can't be guaranteed together with {other}. Remove one or the other")
        check_distinct("classes", self.class_names)
        return self

    def comes_from(self, given: Policy) -> bool:
        filled = {key: getattr(self, key) for key in ("unit", "activation") if not getattr(given, key, True)}
        return self == given.model_copy(update=filled)

    def entry(self, name: str) -> StructureEntry:
        """What the policy says of a structure, which may be nothing."""
        found = (entry for entry in self.classes if comparable(entry.name) == comparable(name))
        return next(found, None) or StructureEntry(name=name)

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(entry.name for entry in self.classes)

    @property
    def has_masks(self) -> bool:
        return True

    @property
    def has_predictive_values(self) -> bool:
        return bool(self.accept) or super().has_predictive_values


def without_background(names: Sequence[str]) -> tuple[str, ...]:
    """The structures among the names of a network's channels."""
    return tuple(names[len(names) > 1 and comparable(names[0]) in ("background", "bg", "0") :])
