"""A calibration, and its file."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, SerializeAsAny, ValidationInfo, field_validator, model_validator

from monai_conformal.calibration.scope import Scope
from monai_conformal.errors import InputError, listed
from monai_conformal.fingerprints import same_model, without_code
from monai_conformal.stats.ranks import cases_needed
from monai_conformal.stored import StoredFile, in_lines
from monai_conformal.tables.groups import UNKNOWN, Group, group_key, group_name
from monai_conformal.tasks import TASKS, policy_type
from monai_conformal.tasks.base import AnyTask
from monai_conformal.tasks.policy import Finding, Policy
from monai_conformal.tasks.records import Thresholds, Tuning


class Calibration(StoredFile):
    """The thresholds of each group, with the policy, classes, model and scope that they belong to.

    `calibrate` makes a calibration, `save` writes it as JSON, and `load` reads it. It holds no patient identifier.
    Print it to see how many of the policy's guarantees each group has enough cases for.

    Attributes:
        id: a short hash of the content, by which reports identify the calibration.
        policy: the policy that it was made with. Each key of the policy file is an attribute.
        classes: the names of the classes, or of the structures in a segmentation.
        model: the fingerprint of the model that it was made for, or None.

    Example:
        >>> import numpy as np
        >>> from tempfile import TemporaryDirectory
        >>> from monai_conformal import calibrate
        >>> labels = np.arange(100) % 2
        >>> logits = np.random.default_rng(0).normal(size=(100, 2)) + 3 * np.eye(2)[labels]
        >>> calibration = calibrate({"alpha": 0.1}, logits=logits, labels=labels, classes=["mel", "nv"])
        >>> with TemporaryDirectory() as folder:
        ...     calibration.save(f"{folder}/calibration.json")
        ...     Calibration.load(f"{folder}/calibration.json").classes
        ('mel', 'nv')
    """

    format: Literal["calibration"]
    format_version: Literal[1, 2]
    policy: SerializeAsAny[Policy]
    classes: tuple[str, ...]
    columns: tuple[str, ...] = ()  # the scores calibrated on, where they were not `classes` in that order
    model: str | None
    temperature: PositiveFloat
    raps_lambda: float
    raps_k_reg: int
    outlier_above: float | None = None
    scope: Scope = Scope()
    knows_patients: bool = True  # false if the cases came without their patients' ids
    knows_first_studies: bool = False  # whether it distinguished first studies from repeats
    covers_repeats: bool = False  # whether the thresholds hold for all rows too, some of which were further images
    has_label: bool = True  # false if the cases had only answers for single findings
    unlabelled: tuple[str, ...] = ()  # the findings that no case had an answer for
    rows: NonNegativeInt
    tuning_cases: NonNegativeInt
    pooled: SerializeAsAny[Thresholds]
    groups: tuple[SerializeAsAny[Thresholds], ...]

    @field_validator("policy", mode="before")
    @classmethod
    def _as_its_tasks_policy(cls, keys: Any) -> Policy:
        return keys if isinstance(keys, Policy) else policy_type(keys).model_validate(keys)

    @field_validator("pooled", "groups", mode="before")
    @classmethod
    def _as_its_tasks_thresholds(cls, value: Any, info: ValidationInfo) -> Any:
        read = TASKS[info.data["policy"].task].thresholds_type.model_validate if "policy" in info.data else dict
        return tuple(map(read, value)) if isinstance(value, list | tuple) else read(value)

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        parts_fit = all(part.findings.keys() == self.findings.keys() for part in (self.pooled, *self.groups))
        if not parts_fit or any(tuple(part.group) != self.policy.attributes for part in self.groups):
            raise ValueError("its thresholds don't fit its policy")
        return self

    def __repr__(self) -> str:
        """What is promised for each group, in a few lines."""
        model = f"model {self.model}" if self.model else "no named model"
        head = (
            f"Calibration {self.id}: {self.policy.task}, α = {self.policy.alpha:g}, {self.pooled.cases:,} {self.unit}, "
            f"{model}"
        )
        return in_lines(head, map(self._promised, self.groups))

    __str__ = __repr__

    def _promised(self, own: Thresholds) -> str:
        asked, start = self.task.promises(own), f"{group_name(own.group)}: {own.cases:,} {self.unit_of(own.group)}"
        if not self.has_enough(own):
            return f"{start}, too few for any promise"
        lacking = [" ".join(filter(None, reversed(one.loss))) for one in asked if not one.is_made or one.blocked_by]
        return f"{start}, {len(asked) - len(lacking)} of {len(asked)} promises" + f"; not {listed(lacking, 2)}" * bool(
            lacking
        )

    @cached_property
    def task(self) -> AnyTask:
        tuning = Tuning(self.temperature, self.raps_lambda, self.raps_k_reg)
        return TASKS[self.policy.task](self.policy, self.classes, self.columns, tuning, self.has_label, self.unlabelled)

    @property
    def findings(self) -> Mapping[str, Finding]:
        """The findings that can be ruled in or out, by name. A finding of the policy without labels is left out."""
        return self.task.findings

    @cached_property
    def by_group(self) -> dict[tuple[str, ...], Thresholds]:
        return {group_key(part.group): part for part in self.groups}

    @property
    def unit(self) -> Literal["patients", "images"]:
        """What the promised rates are shares of.

        :meta private:
        """
        return "patients" if self.policy.one_per_patient and self.knows_patients else "images"

    def unit_of(self, group: Group) -> Literal["patients", "images"]:
        """What a group's cases are. Repeats count by the image.

        :meta private:
        """
        return "images" if self.policy.first_study_of(group) == "no" else self.unit

    def cells(self, group: Group) -> list[Group]:
        """The groups whose thresholds a case with these values must all keep to. Usually that is its own alone.

        A case that may or may not be a first study keeps to those of both.

        :meta private:
        """
        name, cells = self.policy.first_study, self.policy.cells(group)
        if name and group[name] == UNKNOWN:
            return [cell | {name: value} for cell in cells for value in ("yes", "no")]
        return cells

    def watched(self, group: Group) -> list[Group]:
        """The groups whose drift alarms apply to a case. A patient is watched once, so repeats follow the first.

        :meta private:
        """
        name = self.policy.first_study
        return self.policy.cells(group | {name: "yes"} if name else group)

    def has_enough(self, thresholds: Thresholds) -> bool:
        """Whether a group has the cases to be decided on its own thresholds.

        :meta private:
        """
        return thresholds.cases >= cases_needed(self.policy.alpha, self.policy.confidence)

    def check_model(self, fingerprint: str | None) -> None:
        """Refuse another model's scores.

        :meta private:
        """
        if fingerprint and not self.model:
            warnings.warn(
                "The calibration names no model, so it was not checked that it was made for this one.", stacklevel=2
            )
        elif fingerprint and self.model and not same_model(self.model, fingerprint):
            if without_code(self.model) == fingerprint:
                raise InputError(
                    f"The calibration is for model {self.model}, but the scores' model {fingerprint} records no code "
                    "of the bundle. If an earlier release wrote the scores, run infer again."
                )
            is_code = without_code(self.model) == without_code(fingerprint)
            raise InputError(
                f"The calibration is for model {self.model}, not for model {fingerprint}: "
                f"{'the code in the bundle differs' if is_code else 'the weights or the preprocessing differ'}. "
                "Calibrate again on this model's scores."
            )


def as_calibration(calibration: Calibration | Path | str) -> Calibration:
    return calibration if isinstance(calibration, Calibration) else Calibration.load(calibration)
