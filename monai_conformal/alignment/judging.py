"""Whether a draft is aligned with its reference."""

import math
import pkgutil
from collections.abc import Callable, Sequence

from monai_conformal.alignment.drafts import MAX_CHARACTERS, Draft
from monai_conformal.alignment.labelers.labels import LABELS, Labeler
from monai_conformal.alignment.policy import AlignmentFunction, GatePolicy
from monai_conformal.alignment.similarity import word_overlap, words
from monai_conformal.errors import InputError, listed

# A labeler would read these as a report without findings.
_PLACEHOLDERS = ([], ["na"], ["n", "a"], ["nan"], ["null"], ["none"])


def judge(policy: GatePolicy, labeler: Labeler | None, drafts: Sequence[Draft]) -> list[bool]:
    """Each draft's own `aligned`, or else the policy's verdict."""
    unjudged = [draft for draft in drafts if draft.aligned is None]
    _check_references(policy, unjudged)
    pairs = [(draft.text, draft.reference or "") for draft in unjudged]
    if policy.alignment:
        verdicts = iter(_by_function(policy.alignment, unjudged) if pairs else ())
    elif labeler:
        labels = labeler([text for pair in pairs for text in pair])
        differences = (one.positive ^ other.positive for one, other in zip(labels[::2], labels[1::2], strict=True))
        allowed = len(LABELS) - policy.min_matches
        verdicts = (len(wrong) <= allowed and wrong.isdisjoint(policy.must_match) for wrong in differences)
    elif pairs:
        raise InputError("With labeler none, nothing judges the drafts. Set alignment in the policy, or give aligned.")
    return [next(verdicts) if draft.aligned is None else bool(draft.aligned) for draft in drafts]


def _check_references(policy: GatePolicy, drafts: Sequence[Draft]) -> None:
    if long := [draft.id for draft in drafts if len(draft.reference or "") > MAX_CHARACTERS]:
        raise InputError(
            f"The reference of {listed(map(repr, long))} is past the limit of {MAX_CHARACTERS:,} characters."
        )
    placeholders = ([],) if policy.alignment else _PLACEHOLDERS
    if missing := [draft.id for draft in drafts if words(draft.reference or "") in placeholders]:
        raise InputError(
            f"There is no reference for {listed(map(repr, missing))}. Give each draft its reference, or 0 or 1 under "
            "aligned, or leave it out."
        )


def _by_function(alignment: AlignmentFunction, drafts: Sequence[Draft]) -> list[bool]:
    name = alignment.function
    try:
        function: Callable[[str, str], float] = word_overlap if name == "word_overlap" else pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"alignment.function {name!r} can't be imported: {error}. Give word_overlap, or module:function with the "
            "module installed or on PYTHONPATH."
        ) from None
    verdicts = []
    for draft in drafts:
        try:
            if math.isnan(value := float(function(draft.text, draft.reference or ""))):
                raise ValueError("it returned NaN")
        except Exception as error:  # the user's code
            raise InputError(
                f"alignment.function {name} failed on draft {draft.id!r}: {error}. It must take the draft and the "
                "reference, and return a number."
            ) from error
        verdicts.append(value >= alignment.cutoff)
    return verdicts
