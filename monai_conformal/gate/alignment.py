"""Whether a draft is aligned with its reference."""

import math
import pkgutil
from collections.abc import Callable, Sequence
from numbers import Real

import numpy as np

from monai_conformal.errors import InputError, listed
from monai_conformal.gate.drafts import MAX_CHARACTERS, Draft
from monai_conformal.gate.labelers.base import LABELS, Labeler
from monai_conformal.gate.labelers.rules import is_legible
from monai_conformal.gate.policy import AlignmentFunction, GatePolicy
from monai_conformal.gate.similarity import word_overlap, words

# A labeler would read these as a report without findings.
_PLACEHOLDERS: tuple[list[str], ...] = ([], ["na"], ["n", "a"], ["nan"], ["null"], ["none"])
_MOST_UNREAD = 10  # or half of the references


def is_empty(policy: GatePolicy, text: str) -> bool:
    """Where the user's function judges, "none" may be an answer."""
    return words(text) in (([],) if policy.alignment else _PLACEHOLDERS)


def judge(policy: GatePolicy, labeler: Labeler | None, drafts: Sequence[Draft]) -> list[bool]:
    """Each draft's own `aligned`, or else the policy's verdict."""
    unjudged = [draft for draft in drafts if draft.aligned is None]
    _check_verdicts(drafts)
    _check_references(policy, unjudged)
    pairs = [(draft.text, draft.reference or "") for draft in unjudged]
    if policy.alignment:
        verdicts = iter(_by_function(policy.alignment, unjudged) if pairs else ())
    elif labeler:
        legible = [is_legible(reference) for _, reference in pairs]
        _check_read(legible)
        labels = labeler([text for pair in pairs for text in pair])
        differences = (one.positive ^ other.positive for one, other in zip(labels[::2], labels[1::2], strict=True))
        allowed = len(LABELS) - policy.min_matches
        # Nothing shows that a draft agrees with a reference that can't be read.
        verdicts = (
            is_read and len(wrong) <= allowed and wrong.isdisjoint(policy.must_match)
            for is_read, wrong in zip(legible, differences, strict=True)
        )
    elif pairs:
        raise InputError(
            "With `labeler: none`, nothing judges the drafts. Set `alignment` in the policy, or give each draft "
            "`aligned` (0 or 1)."
        )
    return [next(verdicts) if draft.aligned is None else bool(draft.aligned) for draft in drafts]


def _check_verdicts(drafts: Sequence[Draft]) -> None:
    """NaN and "0" would count as true."""
    for draft in drafts:
        if draft.aligned is not None and not (isinstance(draft.aligned, Real | np.bool_) and draft.aligned in (0, 1)):
            raise InputError(f"Draft {draft.id!r}: aligned is {draft.aligned!r:.40}. Give True, False or None.")


def _check_read(legible: Sequence[bool]) -> None:
    unread = legible.count(False)
    if unread > max(_MOST_UNREAD, len(legible) / 2):
        raise InputError(
            f"The labeler finds no label in {unread:,} of {len(legible):,} references, so it can't tell good drafts "
            "from bad ones. It reads English chest reports. For other texts, set `alignment` in the policy, or give "
            "each draft `aligned` (0 or 1)."
        )


def _check_references(policy: GatePolicy, drafts: Sequence[Draft]) -> None:
    missing = [
        draft.id for draft in drafts if not isinstance(draft.reference, str) or is_empty(policy, draft.reference)
    ]
    if missing:
        raise InputError(
            f"There is no reference for {listed(map(repr, missing))}. Give each draft its reference report, or "
            f"`aligned` (0 or 1), or leave the draft out."
        )
    if long := [draft.id for draft in drafts if len(draft.reference or "") > MAX_CHARACTERS]:
        raise InputError(
            f"The reference of {listed(map(repr, long))} is past the limit of {MAX_CHARACTERS:,} characters. Look for "
            f"a stray quote, or leave the draft out."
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
