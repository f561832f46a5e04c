"""The task of a source and the names of its outputs, from the options and from what the source shows."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from monai_conformal.errors import InputError, listed
from monai_conformal.models.bundle import REGRESSION, SEGMENTATION
from monai_conformal.models.wrap.source import Source
from monai_conformal.models.wrap.trial import Trial
from monai_conformal.tasks.regression_policy import OUTPUTS
from monai_conformal.tasks.segmentation_policy import without_background

MULTICLASS, MULTILABEL = "multiclass", "multilabel"
_LOSSES = {
    REGRESSION: re.compile(r"(MSE|L1|Huber|GaussianNLL)Loss|(mse|l1|huber|gaussian_nll)_loss"),
    MULTILABEL: re.compile(r"BCE|binary_cross_entropy|sigmoid=True"),
    MULTICLASS: re.compile(r"CrossEntropy|\bcross_entropy|\bNLLLoss|\bnll_loss|softmax=True"),
}


class Outputs(NamedTuple):
    """`names` has one per channel, or two for the one score of a binary task."""

    task: str
    names: tuple[str, ...]
    is_sigmoid: bool = False


def outputs_of(source: Source, trial: Trial, task: str | None, classes: Sequence[str]) -> Outputs:
    count, has_maps = len(trial.output), trial.output.ndim > 1
    signs = {kind for kind, loss in _LOSSES.items() if loss.search(source.text)}
    signs = {{"sigmoid": MULTILABEL, "softmax": MULTICLASS}[trial.ends_in]} if trial.ends_in and not signs else signs
    task = task or source.task or (SEGMENTATION if has_maps else _task(source, signs, count, classes))
    if has_maps != (task == SEGMENTATION):
        raise InputError(
            f"The network of {source.name} gives outputs of shape {list(trial.output.shape)}, which do not suit the "
            f"task {task}. Give another --task."
        )
    if task == SEGMENTATION:
        return _structures(source, count, signs, tuple(classes))
    if task == REGRESSION:
        names = tuple(classes) or OUTPUTS[0]
        if len(names) != count or not any(set(names) == set(each) for each in OUTPUTS):
            raise InputError(
                f"Name the regression's {count} outputs in their order with --classes: pred alone, with sigma, or "
                "with lower and upper."
            )
        return Outputs(task, names)
    is_binary = count == 1 and task != MULTILABEL
    names = tuple(classes) or source.classes or tuple(map(str, range(count + is_binary)))
    if len(names) != count and not (is_binary and len(names) == 2):
        raise _miscounted(source, count, names)
    return Outputs(task, names, task == MULTILABEL)


def _task(source: Source, signs: set[str], count: int, classes: Sequence[str]) -> str:
    if count == 1 and (signs == {MULTILABEL} or len(classes) == 2):
        return MULTICLASS
    if len(signs) == 1:
        return signs.pop()
    if not signs and count > 1:
        return MULTICLASS
    raise InputError(f"The task of {source.name} is not clear from its loss and its outputs. Give --task.")


def _structures(source: Source, count: int, signs: set[str], classes: tuple[str, ...]) -> Outputs:
    structures = without_background(classes)
    is_sigmoid = count == 1 or (MULTILABEL in signs and MULTICLASS not in signs)
    if not classes:
        structures = tuple(f"structure_{place}" for place in range(1, count + is_sigmoid))
    if len(structures) == count - 1:
        return Outputs(SEGMENTATION, ("background", *structures), is_sigmoid)
    if len(structures) == count and (is_sigmoid or MULTICLASS not in signs):
        return Outputs(SEGMENTATION, structures, True)
    raise _miscounted(source, count, classes, ", and call a softmax's first one background")


def _miscounted(source: Source, count: int, names: Sequence[str], more: str = "") -> InputError:
    return InputError(
        f"The network of {source.name} has {count} outputs, which do not match the {len(names)} classes "
        f"{listed(names)}. Give --classes one name per output, in the network's order{more}."
    )
