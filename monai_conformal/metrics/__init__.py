"""Coverage, set size and disparity per group, for a loop of your own. `handlers` has them for MONAI's engines."""

from monai_conformal.metrics.groups import GroupCoverageMetric, GroupDisparityMetric, GroupSetSizeMetric

__all__ = ["GroupCoverageMetric", "GroupDisparityMetric", "GroupSetSizeMetric"]
