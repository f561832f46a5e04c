"""Decide segmentations from their voxels, in one pass over each case."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.cases import ScoredCases
from monai_conformal.calibration.decision import Decisions, decide
from monai_conformal.calibration.fallback import thresholds_for
from monai_conformal.errors import InputError
from monai_conformal.tables.groups import Columns, as_list, assign_groups
from monai_conformal.tasks.masks import Masks
from monai_conformal.tasks.voxels import ScoreMaps, reduced


def decide_maps(
    calibration: Calibration,
    maps: Iterable[ScoreMaps],
    *,
    attributes: Columns | None = None,
    ids: Sequence[str] | None = None,
    model: str | None = None,
    outlier_scores: Tensor | None = None,
) -> Decisions:
    """As `decide`, and each decision has its masks. The structures must be in the calibration's order.

    A threshold depends on the attributes alone, so it is known before the case is read, and no scores are kept.
    """
    calibration.check_model(model)
    task, attributes, groupings = calibration.task, attributes or {}, calibration.policy.groups
    count = max((len(column) for column in attributes.values() if hasattr(column, "__len__")), default=1)
    index, groups = assign_groups(groupings, attributes, count)
    lowest = [task.possible_from(thresholds_for(calibration, group).thresholds) for group in groups]
    evidence, masks = [], []
    for row, case in enumerate(maps):
        if attributes and row >= count:
            raise InputError(f"The attributes end after {count:,} cases. Give them for each case.")
        one = reduced(case, thresholds=lowest[index[row] if attributes else 0])
        evidence.append(one.evidence)
        own, possible = (
            Masks(dict(zip(task.classes, each, strict=True)), case.shape, case.affine)
            for each in (one.own, one.possible)
        )
        masks.append((own, possible))
    for name, values in (("ids", ids), ("outlier_scores", outlier_scores)):
        if values is not None:
            as_list(values, len(masks), name)
    rows = torch.from_numpy(np.array(evidence)).reshape(-1, task.width)
    cases = ScoredCases(rows, attributes=attributes, ids=ids, model=model, outlier_scores=outlier_scores)
    return replace(decide(calibration, cases), _masks=masks)
