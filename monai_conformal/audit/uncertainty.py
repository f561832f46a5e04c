"""Whether larger sets go with a less certain model."""

import warnings
from collections.abc import Mapping

from scipy.stats import spearmanr
from torch import Tensor

from monai_conformal.audit.cohort import Cohort
from monai_conformal.audit.rates import QUANTILES, Record, number
from monai_conformal.calibration.deciding import decide
from monai_conformal.calibration.fitted import Calibration


def size_against_uncertainty(cohort: Cohort, calibration: Calibration, columns: Mapping[str, Tensor]) -> Record:
    """Per measure: its rank correlation with the set's size, and its quantiles for each size. One row per patient."""
    sizes = decide(calibration, cohort.cases).sets.sum(dim=1)
    measures = dict(columns)
    if calibration.policy.task != "multilabel" and not any("max" in name for name in columns):
        measures = {"1 − max p": 1 - cohort.cases.logits.double().softmax(dim=1).amax(dim=1)} | measures
    records = {}
    for name, values in measures.items():
        known = cohort.chosen & values.isfinite()
        if not known.any():
            continue
        own, size = values[known], sizes[known]
        with warnings.catch_warnings(action="ignore"):  # a constant has no correlation
            correlation = spearmanr(own.numpy(), size.numpy()).statistic
        by_size = {str(n): own[size == n].quantile(QUANTILES).tolist() for n in size.unique().tolist()}
        records[name] = {"correlation": number(correlation), "quantiles_by_set_size": by_size}
    return records
