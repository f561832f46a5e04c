"""Coverage, set size, mask rates and disparity per group, for your own loop. `handlers` has them for engines."""

from monai_conformal.metrics.groups import (
    GroupCoverageMetric,
    GroupDisparityMetric,
    GroupMaskRateMetric,
    GroupSetSizeMetric,
)

__all__ = ["GroupCoverageMetric", "GroupDisparityMetric", "GroupMaskRateMetric", "GroupSetSizeMetric"]
