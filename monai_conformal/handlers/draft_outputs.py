"""Take drafts out of a network's output and the data beside it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from monai_conformal.alignment.drafts import Draft
from monai_conformal.dicom.volumes import is_blank_case
from monai_conformal.errors import InputError
from monai_conformal.transforms.cases import Case, Data, cell_text, read_cases, required, split
from monai_conformal.transforms.decision import read_decisions

_TEXT_CURE = "Set pred_key to an output that holds a string per case, or a dictionary with that under 'draft'."


class DraftKeys(NamedTuple):
    pred: str
    decision: str
    demographics: str
    reference: str | None = None


def read_outputs(data: Data, key: str) -> tuple[list[Draft], int | None]:
    """The drafts without ids, and the size of the batch or None for a single case.

    A case's output is its text, or a dictionary that is keyed like a row of a draft table.
    """
    output = required(data, key, _TEXT_CURE)
    columns = dict(output) if isinstance(output, Mapping) else {"draft": output}
    features = {name: value for name, value in data.items() if str(name).startswith("feature_")}
    count = len(columns["draft"]) if isinstance(columns.get("draft"), list | tuple) else None
    return [_draft(row, key) for row in split(features | columns, count, key)], count


def case_drafts(data: Data, keys: DraftKeys, attributes: Sequence[str]) -> list[Draft]:
    """The drafts, with what is known of each case."""
    drafts, count = read_outputs(data, keys.pred)
    if data.get(keys.decision) is not None:
        drafts = [
            replace(draft, **{name: decision[name] for name in ("findings", "confidence", "calibration")})
            for draft, decision in zip(drafts, read_decisions(data, keys.decision)[0], strict=True)
        ]
    if keys.reference and data.get(keys.reference) is not None:
        references = map(cell_text, split(data[keys.reference], count, keys.reference))
        drafts = [replace(draft, reference=text or None) for draft, text in zip(drafts, references, strict=True)]
    cases = read_cases(data, count, keys.demographics, attributes)
    return [_of_case(*pair) for pair in zip(drafts, cases, strict=True)]


def _of_case(draft: Draft, case: Case) -> Draft:
    unseen = case.blank is None and case.file and not case.skipped  # of the loaders, only ours have looked
    unusable = case.blank or case.skipped or (unseen and is_blank_case(case.files or [case.file], case.kind))
    confidence = "non_diagnostic" if unusable else draft.confidence
    return replace(draft, id=case.id, patient_id=case.patient_id, attributes=case.attributes, confidence=confidence)


def _draft(row: Mapping[str, Any], key: str) -> Draft:
    texts = [row.get("draft"), *(text for name, text in row.items() if re.fullmatch(r"sample_\d+", name))]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{key!r} does not hold text. {_TEXT_CURE}")
    return Draft(
        id="",
        text=row["draft"],
        samples=tuple(map(str, texts[1:])),
        likelihood=_number(row, "likelihood") if "likelihood" in row else None,
        score=_number(row, "score") if "score" in row else None,
        features={name.removeprefix("feature_"): _number(row, name) for name in row if name.startswith("feature_")},
    )


def _number(row: Mapping[str, Any], name: str) -> float:
    try:
        return float(row[name])
    except (TypeError, ValueError):
        raise InputError(f"{name!r} is not a number. Give one for each case.") from None
