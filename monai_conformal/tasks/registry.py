"""The table of tasks. A new one is a subclass of `Task` and a line in `TASKS`."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from monai_conformal.settings import as_word, load_yaml, validated
from monai_conformal.tasks.base import AnyTask
from monai_conformal.tasks.classification import Multiclass, Multilabel, Ordinal
from monai_conformal.tasks.drafting import Drafting
from monai_conformal.tasks.policy import Policy
from monai_conformal.tasks.regression import Regression
from monai_conformal.tasks.segmentation import Segmentation

TASKS: dict[str, type[AnyTask]] = {
    "multiclass": Multiclass,
    "ordinal": Ordinal,
    "multilabel": Multilabel,
    "regression": Regression,
    "segmentation": Segmentation,
    "drafting": Drafting,
}


def policy_type(keys: object) -> type[Policy]:
    """The class that reads these keys."""
    named = {as_word(key): as_word(value) for key, value in keys.items()} if isinstance(keys, Mapping) else {}
    return TASKS.get(str(named.get("task")), Multiclass).policy_type


def as_policy(policy: Policy | Mapping[str, Any] | Path | str) -> Policy:
    """A policy from its YAML file, or from a mapping with the same keys."""
    if isinstance(policy, Policy):
        return policy
    keys, source = (load_yaml(policy), policy) if isinstance(policy, Path | str) else (policy, "policy")
    return validated(keys, policy_type(keys), source)


@lru_cache(maxsize=16)
def bare_task(name: str, classes: tuple[str, ...]) -> AnyTask:
    """A task with a placeholder policy, which can read labels and give losses."""
    return TASKS[name](as_policy({"task": name, "alpha": 0.5, **TASKS[name].bare_keys}), classes)
