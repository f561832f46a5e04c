"""The kinds of model. They are imported on first use, so that the policies' own modules need no torch."""

from typing import TYPE_CHECKING

from monai_conformal.exports import lazy_exports

if TYPE_CHECKING:
    from monai_conformal.tasks.registry import TASKS, as_policy, bare_task, policy_type

__all__ = ["TASKS", "as_policy", "bare_task", "policy_type"]
__getattr__, __dir__ = lazy_exports(__name__, {"monai_conformal.tasks.registry": __all__})
