"""The table of tasks. A new one is a subclass of `Task` and a line in `TASKS`."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from monai_conformal.errors import InputError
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
    return TASKS.get(str(_as_words(keys).get("task")), Multiclass).policy_type


def _as_words(keys: object) -> dict[object, object]:
    return {as_word(key): as_word(value) for key, value in keys.items()} if isinstance(keys, Mapping) else {}


def as_policy(policy: Policy | Mapping[str, Any] | Path | str) -> Policy:
    """A policy from its YAML file, or from a mapping with the same keys."""
    if isinstance(policy, Policy):
        return policy
    keys, source = (load_yaml(policy), policy) if isinstance(policy, Path | str) else (policy, "policy")
    _refuse_keys_of_other_tasks(keys, source)
    return validated(keys, policy_type(keys), source)


def _refuse_keys_of_other_tasks(keys: object, source: object) -> None:
    """Such a key usually means that `task` was left out or misspelt, which "unknown key" would not say."""
    named, allowed = _as_words(keys), policy_type(keys).model_fields
    tasks = {name: task.policy_type.model_fields for name, task in TASKS.items()}
    foreign = [key for key in named if key not in allowed and any(key in own for own in tasks.values())]
    if not foreign:
        return
    owners = [name for name, own in tasks.items() if foreign[0] in own]
    owners = [name for name in owners if all(key in tasks[name] for key in foreign)] or owners
    task = f"this policy's task is {named['task']!r:.40}" if named.get("task") else "this policy names no task"
    choices = " or ".join(f"`task: {name}`" for name in owners)
    raise InputError(
        f"{source}: the key {foreign[0]!r} belongs to another task, and {task}. Write {choices}, or else remove the "
        "key or correct its indent."
    )


@lru_cache(maxsize=16)
def bare_task(name: str, classes: tuple[str, ...]) -> AnyTask:
    """A task with a placeholder policy, which can read labels and give losses."""
    return TASKS[name](as_policy({"task": name, "alpha": 0.5, **TASKS[name].bare_keys}), classes)
