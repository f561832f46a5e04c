"""How many patients a policy needs, before any is labelled."""

from collections.abc import Iterator, Mapping
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from monai_conformal.errors import InputError, listed
from monai_conformal.stats import ranks
from monai_conformal.stats.selection import fewest_selected
from monai_conformal.tables.frames import to_frame
from monai_conformal.tasks import as_policy
from monai_conformal.tasks.policy import Finding, Policy
from monai_conformal.tasks.segmentation_policy import SegmentationPolicy

if TYPE_CHECKING:
    from pandas import DataFrame

_SURELY = 0.95

_Need = tuple[str, str, int, str, float]  # subject, promise, cases, which cases, and their share of a group


def cases_needed(
    policy: Policy | Mapping[str, Any] | Path | str,
    prevalence: float | Mapping[str, float] | None = None,
    group_share: float = 1.0,
) -> "DataFrame":
    """Compute how many labelled patients each of a policy's guarantees needs at the least.

    These are minimums. With so few patients, a threshold is one patient's score and few cases are decided. For a
    predictive value, and for the acceptance of masks, the number assumes a model that makes no errors.

    Args:
        policy: the path of a policy file, or a mapping with the same keys.
        prevalence: the share of patients who have a finding, as one number for all findings or as a mapping by name.
            The mapping may also name classes, which `per_class` needs, and structures that not every patient has.
        group_share: the smallest group's share of all patients. With the default of 1, the numbers are per group.

    Returns:
        A DataFrame with a row for each guarantee, which the columns `subject` and `promise` name. `cases` is how many
        cases of a `kind` ("any", "with it" or "without it") a group needs. `patients` is the number of patients that
        includes so many on average, and `patients_surely` the number that includes so many in 95% of samples.

    Raises:
        InputError: if a finding's prevalence is missing, or a share is not above 0 and at most 1.

    Example:
        >>> policy = {"alpha": 0.1, "findings": {"malignant": {"classes": ["mel"], "miss_rate": 0.05}}}
        >>> cases_needed(policy, prevalence=0.1)[["promise", "cases", "patients"]].to_numpy().tolist()
        [['alpha', 9, 9], ['miss_rate', 19, 190]]
    """
    from scipy.stats import nbinom  # slow to import

    policy = as_policy(policy)
    everything = [*policy.findings] or [*policy.class_names] or ["each label"]
    if hasattr(prevalence, "items"):  # a Series too, as from value_counts
        shares = {str(name): share for name, share in prevalence.items()}  # type: ignore[union-attr]
    else:
        shares = {} if prevalence is None else dict.fromkeys(everything, prevalence)
    for name, share in (shares | {"group_share": group_share}).items():
        if not (isinstance(share, int | float | np.floating) and 0 < share <= 1):
            raise InputError(f"The share for {name} is {share!r}. Give a number above 0 and at most 1, like 0.05.")
    subjects, promises, cases, kinds, parts = zip(*_needs(policy, shares), strict=True)
    if min(parts) <= 0:
        raise InputError("At a prevalence of 1 nobody is without the finding. Give a lower one.")
    chances = [part * group_share * (1 - policy.tuning_share * policy.needs_tuning) for part in parts]
    return to_frame(
        {
            "subject": subjects,
            "promise": promises,
            "cases": cases,
            "kind": kinds,
            "patients": [ceil(round(count / chance, 6)) for count, chance in zip(cases, chances, strict=True)],
            "patients_surely": np.add(nbinom.ppf(_SURELY, cases, chances), cases).astype(int).tolist(),
        }
    )


def _needs(policy: Policy, shares: Mapping[str, float]) -> Iterator[_Need]:
    needed = ranks.cases_needed(policy.alpha, policy.confidence)
    findings = dict(policy.findings)
    if policy.has_independent_labels and not findings:
        findings = dict.fromkeys(
            policy.class_names or shares or ["each label"],
            Finding(miss_rate=policy.alpha, false_alarm_rate=policy.alpha),
        )
    if lacking := [name for name in findings if name not in shares]:
        raise InputError(f"The prevalence of {listed(lacking)} is missing. Give one number for all, or one by name.")
    yield "group", "alpha", needed, "any", 1
    if isinstance(policy, SegmentationPolicy):
        for name in policy.class_names or [*shares] or ["each structure"]:
            yield name, "possible mask", needed, "with it", shares.get(name, 1)
            if policy.accept:
                yield name, "accept", fewest_selected(policy.accept.fdr), "with it", shares.get(name, 1)
    elif getattr(policy, "per_class", False):
        classes = [name for name in shares if name in policy.class_names or name not in findings]
        if not classes:
            raise InputError(
                "With per_class, the rarest class sets the number of patients. Give the prevalence of that class by "
                "name, like {'mel': 0.02}."
            )
        yield from ((name, "per_class", needed, "with it", shares[name]) for name in classes)
    for name, finding in findings.items():
        yield from _of_finding(name, finding, shares[name], policy.confidence)


def _of_finding(name: str, finding: Finding, share: float, confidence: float | None) -> Iterator[_Need]:
    has, has_not = ("with it", share), ("without it", 1 - share)
    if finding.miss_rate:
        yield name, "miss_rate", ranks.cases_needed(finding.miss_rate, confidence), *has
    if finding.false_alarm_rate:
        yield name, "false_alarm_rate", ranks.cases_needed(finding.false_alarm_rate, confidence), *has_not
    if finding.npv:
        yield name, "npv", ranks.cases_needed(ranks.complement(finding.npv)), *has_not
    if finding.ppv:
        yield name, "ppv", fewest_selected(ranks.complement(finding.ppv)), *has
