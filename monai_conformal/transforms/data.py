"""Take cases, labels and drafts out of MONAI's data dictionaries, be they single, collated or decollated."""

import json
import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor

from monai_conformal.calibration.cases import ScoredCases
from monai_conformal.calibration.scope import SCOPE_COLUMNS
from monai_conformal.dicom.history import is_first_study, without_first_study
from monai_conformal.dicom.scope import InputRules
from monai_conformal.dicom.selection import Kind
from monai_conformal.errors import InputError, listed
from monai_conformal.gate.drafts import Draft
from monai_conformal.inferers.outliers import OUTLIER_KEY
from monai_conformal.tables.groups import FIRST_STUDY, as_columns
from monai_conformal.tables.names import as_text
from monai_conformal.tasks.base import AnyTask
from monai_conformal.tasks.truth import answer_columns

BLANK_KEY = "is_blank"
EVEN_POLARITY_KEY = "has_even_polarity"  # in the metadata of an image that our reader gave
_TRAITS = ("age", *SCOPE_COLUMNS)
NO_REGRESSION_DRAFTS = (
    "Reports can't be drafted for a regression, because the gate does not check numbers. Leave out the drafter."
)
NO_MASK_DRAFTS = (
    "Reports can't be drafted for a segmentation, because the gate does not check sizes. Leave out the drafter."
)
_TEXT_REMEDY = "Set pred_key to an output that holds a string per case, or a dictionary with that under 'draft'."

Data = Mapping[Hashable, Any]


@dataclass(frozen=True)
class CaseMetadata:
    """A case without its scores. `skipped` is why the model may not see it; `blank` is None if nobody looked.

    Only a volume or a set of views has `files`. `traits` are what a scope reads. Only a DICOM case has `rules`, and
    `others`: the files of its study that are in no case.
    """

    attributes: dict[str, str] = field(default_factory=dict)
    id: str = ""
    patient_id: str = ""
    study_uid: str = ""
    file: str = ""
    skipped: str = ""
    blank: bool | None = None
    kind: Kind = "image"
    files: tuple[str, ...] = ()
    views: tuple[str, ...] = ()
    outlier_score: float | None = None
    traits: dict[str, str] = field(default_factory=dict)
    rules: InputRules | None = None
    others: tuple[str, ...] = ()
    first_study: str = ""


class CaseLabels(NamedTuple):
    """`label` is in its parts, or None if unknown. `answers` has the cell of each `label_<finding>`, by finding."""

    label: list[str] | None
    answers: dict[str, str]


def read_cases(
    data: Data, count: int | None, demographics_key: Hashable, attributes: Iterable[str]
) -> list[CaseMetadata]:
    """The cases of a collated batch of `count`, or with None the one case of a dictionary.

    Each value comes from the demographics, or else from the key of that name.
    """
    attributes = tuple(attributes)
    wanted = {name.casefold() for name in (*attributes, *_TRAITS, "id", "patient_id", BLANK_KEY, OUTLIER_KEY)}
    plain = {key: value for key, value in data.items() if str(key).casefold() in wanted or is_first_study(str(key))}
    told = split(data.get(demographics_key, {}), count, demographics_key)
    # Of the loaders, only ours look for blank images.
    is_ours = BLANK_KEY in data or any(
        EVEN_POLARITY_KEY in one.meta for one in data.values() if type(one) is MetaTensor
    )
    return [
        _case(_folded(keys) | _folded(_parsed(demographics, demographics_key)), attributes, is_ours)
        for keys, demographics in zip(split(plain, count, ""), told, strict=True)
    ]


def scored_cases(evidence: torch.Tensor, cases: Sequence[CaseMetadata], model: str | None) -> ScoredCases:
    """The cases as `decide` and `fit` take them. Ids and outlier scores count only if every case has one."""
    ids, outlier_scores = [case.id for case in cases], [case.outlier_score for case in cases]
    return ScoredCases(
        evidence,
        attributes=as_columns([case.traits | {FIRST_STUDY: case.first_study} | case.attributes for case in cases]),
        ids=ids if all(ids) else None,
        patient_ids=[case.patient_id for case in cases],
        model=model,
        outlier_scores=None if None in outlier_scores else torch.tensor(outlier_scores, dtype=torch.float64),
    )


def read_labels(
    data: Data, count: int | None, key: Hashable, demographics_key: Hashable, task: AnyTask, findings: Collection[str]
) -> list[CaseLabels]:
    """Each case's labels. Beside a `label_<finding>`, the label may be absent or empty."""
    answers = answer_cells(data, count, demographics_key, findings)
    if data.get(key) is None and all(answers):
        return [CaseLabels(None, each) for each in answers]
    remedy = "Give every case its true class or a label_<finding>, or set label_key."
    may_be_blank = not task.policy.has_independent_labels  # there it means no finding
    return [
        CaseLabels(None if each and may_be_blank and not cell_text(_unwrapped(label)) else task.label_of(label), each)
        for label, each in zip(split(required(data, key, remedy), count, key), answers, strict=True)
    ]


def answer_cells(
    data: Data, count: int | None, demographics_key: Hashable, findings: Collection[str]
) -> list[dict[str, str]]:
    """Each case's `label_<finding>` cells, by finding."""
    own = split(_answers(data, findings), count, "")
    told = (_parsed(one, demographics_key) for one in split(data.get(demographics_key, {}), count, demographics_key))
    return [
        {name: cell_text(_unwrapped(cell)) for name, cell in (keys | _answers(demographics, findings)).items()}
        for keys, demographics in zip(own, told, strict=True)
    ]


def _answers(data: Data, findings: Collection[str]) -> dict[str, Any]:
    """Only the names are matched, since MONAI's own keys, such as `label_meta_dict`, may hold anything."""
    keys = answer_columns({key: [key] for key in data if isinstance(key, str)}, findings)
    return {finding: data[key] for finding, (key,) in keys.items()}


def _unwrapped(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def read_drafts(data: Data, key: str) -> tuple[list[Draft], int | None]:
    """The drafts without ids, and the size of the batch or None for a single case.

    A case's output is its text, or a dictionary that is keyed like a row of a draft table.
    """
    output = required(data, key, _TEXT_REMEDY)
    columns = dict(output) if isinstance(output, Mapping) else {"draft": output}
    features = {name: value for name, value in data.items() if str(name).startswith("feature_")}
    count = len(columns["draft"]) if isinstance(columns.get("draft"), list | tuple) else None
    return [_draft(row, key) for row in split(features | columns, count, key)], count


def _draft(row: Mapping[str, Any], key: str) -> Draft:
    texts = [row.get("draft"), *(text for name, text in row.items() if re.fullmatch(r"sample_\d+", name))]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{key!r} does not hold text. {_TEXT_REMEDY}")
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


def split(value: Any, count: int | None, key: Hashable) -> list[Any]:
    """Each case's share of a collated value, as plain Python."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if count is None:
        return [value]
    if isinstance(value, Mapping):
        columns = {name: split(column, count, name) for name, column in value.items()}
        return [{name: column[row] for name, column in columns.items()} for row in range(count)]
    if isinstance(value, list) and value and all(getattr(item, "shape", None) == (count,) for item in value):
        return split(torch.stack(value, dim=1), count, key)  # collation turns each case's list inside out
    if isinstance(value, str) or not isinstance(value, Sequence) or len(value) != count:
        raise InputError(
            f"{key!r} does not hold one value for each of the {count} cases in the batch. Give every case one value."
        )
    return list(value)


def required(data: Data, key: Hashable, remedy: str) -> Any:
    if data.get(key) is None:
        raise InputError(f"The data has no {key!r}, only {listed(data, most=12)}. {remedy}")
    return data[key]


def cell_text(value: object) -> str:
    """A table's cell, where pandas gives NaN for an empty one and 45.0 for 45."""
    return as_text(value.item() if isinstance(value, torch.Tensor | np.generic) else value)


def _parsed(demographics: object, key: Hashable) -> Data:
    try:
        return dict(json.loads(demographics) if isinstance(demographics, str) else demographics)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise InputError(f"{key!r} must be a dictionary, or the string that ReadDemographicsd makes.") from None


def _folded(values: Data) -> dict[str, Any]:
    return {str(name).casefold(): value for name, value in values.items()}


def _case(values: Mapping[str, Any], attributes: Sequence[str], has_our_loader: bool) -> CaseMetadata:
    if missing := [name for name in without_first_study(attributes) if name.casefold() not in values]:
        raise InputError(
            f"The groups need {listed(missing)}, which the data lacks. Add ReadDemographicsd(attributes={missing}) to "
            'the preprocessing, or give every case such a key, with "" where it is unknown.'
        )
    parts = values.get("parts") if isinstance(values.get("parts"), dict) else None
    rules = _rules(values["rules"], has_our_loader) if "rules" in values else None
    traits = {name: cell_text(values[name]) for name in _TRAITS if name in values}
    first = next(filter(None, (cell_text(value) for name, value in values.items() if is_first_study(name))), "")
    return CaseMetadata(
        first_study=first,
        traits=rules.relevant(traits) if rules else traits,
        rules=rules,
        others=tuple(values.get("others", ())),
        kind=parts["kind"] if parts else "image",
        files=tuple(parts["files"]) if parts else (),
        views=tuple(parts["views"]) if parts else (),
        attributes={name: first if is_first_study(name) else cell_text(values[name.casefold()]) for name in attributes},
        outlier_score=float(values[OUTLIER_KEY]) if OUTLIER_KEY in values else None,
        blank=bool(values[BLANK_KEY]) if BLANK_KEY in values else None,
        **{name: cell_text(values.get(name)) for name in ("id", "patient_id", "study_uid", "file", "skipped")},
    )


@lru_cache(maxsize=16)
def _rules(text: str, has_our_loader: bool) -> InputRules:
    """Our loaders even out the polarity."""
    rules = InputRules.model_validate_json(text)
    return rules if rules.evens_polarity is not None else rules.model_copy(update={"evens_polarity": has_our_loader})
