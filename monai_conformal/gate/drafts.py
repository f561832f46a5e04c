"""Generated drafts, their table, and the check that all were made in one way."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, cast, get_args

from monai_conformal.errors import InputError, listed
from monai_conformal.fingerprints import same_model
from monai_conformal.stored import Stored
from monai_conformal.tables.frames import TableSource, as_table, is_table
from monai_conformal.tables.names import as_text, comparable
from monai_conformal.tables.table import Table, distinct_ids, header_key, naming, write_table
from monai_conformal.tasks.records import State

MAX_CHARACTERS = 20_000
MAX_SAMPLES = 50


@dataclass(frozen=True, slots=True)
class Draft:
    """One case's generated report, with everything that the gate may use to judge it.

    It corresponds to one row of a draft table. Only `id` and `text` are required. The drafts that a gate is applied
    to must have the same optional parts as the drafts that calibrated it.

    Attributes:
        id: the case's id.
        text: the draft, of at most 20,000 characters, or "" if none was written.
        samples: up to 50 other drafts for the same case. Their agreement with `text` helps to predict its quality.
        likelihood: the mean log probability of the draft's tokens.
        features: further numbers, by name, that may separate good drafts from bad ones.
        score: your own prediction of the draft's quality, where higher is better. With it, no predictor is fitted.
        drafter: a name or fingerprint of the model that wrote the draft.
        patient_id: the patient's id, which keeps one patient's drafts together when the drafts are split.
        attributes: the attributes that the gate's policy groups by.
        findings: the classifier's decision on the same case, such as `{"pneumothorax": "ruled_out"}`. A draft that
            contradicts it is withheld.
        confidence: the `confidence` of that decision. The draft of a "non_diagnostic" case is withheld.
        calibration: the id of the calibration that made that decision. It is required together with `findings`.
        reference: the reference report. Only calibration and evaluation read it.
        aligned: your own verdict on whether the draft is good, in place of a comparison with `reference`.

    Example:
        >>> draft = Draft("a", "No effusion.", samples=("Clear lungs.",), attributes={"sex": "F"})
        >>> draft.text, draft.reference
        ('No effusion.', None)
    """

    id: str
    text: str
    samples: tuple[str, ...] = ()
    likelihood: float | None = None
    features: Mapping[str, float] = field(default_factory=dict)
    score: float | None = None
    drafter: str = ""
    patient_id: str = ""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    findings: Mapping[str, str] = field(default_factory=dict)
    confidence: str = ""
    calibration: str = ""
    reference: str | None = None
    aligned: bool | None = None


_RESERVED = re.compile(
    r"id|draft|reference|aligned|score|likelihood|drafter|calibration|confidence|patient_id"
    r"|sample_\d+|(feature|finding)_.+"
)
VERDICTS = {"": None, "1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def as_drafts(given: "Sequence[Draft] | TableSource", referenced: bool = False) -> Sequence[Draft]:
    return read_drafts(cast(TableSource, given), referenced) if is_table(given) else cast(Sequence[Draft], given)


def read_drafts(source: TableSource, referenced: bool = False) -> list[Draft]:
    """The drafts of a table. `reference` and `aligned` are read only if `referenced`."""
    table = as_table(source)
    texts = table.column("draft")
    if referenced and not table.has("aligned"):
        table.column("reference")
    keys = {header_key(name): name for name in table.columns}

    def prefixed(prefix: str) -> dict[str, str]:
        return {key.removeprefix(prefix): key for key in keys if key.startswith(prefix) and _RESERVED.fullmatch(key)}

    with naming(table.path):
        samples = [table.column(key) for _, key in sorted(prefixed("sample_").items(), key=lambda item: int(item[0]))]
        features = {name: table.numbers(key).tolist() for name, key in prefixed("feature_").items()}
        findings = {name: list(map(header_key, table.column(key))) for name, key in prefixed("finding_").items()}
        attributes = {name: table.column(name) for key, name in keys.items() if not _RESERVED.fullmatch(key)}
        plain = ("drafter", "calibration", "patient_id", "confidence", *(["reference"] if referenced else []))
        fields: dict[str, list[Any]] = {key: table.column(key) for key in plain if key in keys}
        fields |= {key: table.numbers(key).tolist() for key in ("score", "likelihood") if key in keys}
        if referenced and "aligned" in keys:
            fields["aligned"] = read_verdicts(table)
        return [
            Draft(
                case,
                texts[row],
                samples=tuple(column[row] for column in samples),
                features={name: column[row] for name, column in features.items()},
                findings={name: column[row] for name, column in findings.items()},
                attributes={name: column[row] for name, column in attributes.items()},
                **{name: column[row] for name, column in fields.items()},
            )
            for row, case in enumerate(distinct_ids(table))
        ]


def read_verdicts(table: Table) -> list[bool | None]:
    cells = [re.sub(r"(?i)^([01])([.,]0+)?e\+?0+$", r"\1", cell) for cell in table.column("aligned")]  # 1.00E+00
    for row, cell in enumerate(cells):
        if comparable(cell) not in VERDICTS:
            raise InputError(f"{table.where(row)}: aligned is {cell!r:.40}. Give 0 or 1.")
    return [VERDICTS[comparable(cell)] for cell in cells]


def write_drafts(path: Path, drafts: Sequence[Draft]) -> None:
    rows = [_cells(draft) for draft in drafts]
    columns = list(dict.fromkeys(name for row in rows for name in row)) or ["id", "draft"]
    write_table(path, columns, ([row.get(name, "") for name in columns] for row in rows))


def _cells(draft: Draft) -> dict[str, object]:
    optional = {
        "reference": draft.reference,
        "aligned": None if draft.aligned is None else int(draft.aligned),
        "score": draft.score,
        "likelihood": draft.likelihood,
        **{key: getattr(draft, key) or None for key in ("patient_id", "drafter", "calibration", "confidence")},
    }
    return {
        "id": draft.id,
        **{name: value for name, value in draft.attributes.items() if not _RESERVED.fullmatch(header_key(name))},
        "draft": draft.text,
        **{name: value for name, value in optional.items() if value is not None},
        **{f"finding_{name}": state for name, state in draft.findings.items()},
        **{f"feature_{name}": value for name, value in draft.features.items()},
        **{f"sample_{number}": text for number, text in enumerate(draft.samples, 1)},
    }


_STATES = get_args(State)


class Inputs(Stored):
    """The parts that drafts come with. A gate takes only drafts with the parts that it was calibrated on."""

    drafter: str
    calibration: str
    findings: tuple[str, ...]
    score: bool
    samples: int
    likelihood: bool
    features: tuple[str, ...]
    confidence: bool = False  # whether every draft says if its study is diagnostic

    @classmethod
    def of(cls, drafts: Sequence[Draft]) -> Self:
        """What all of these drafts come with."""
        kinds = {_kind(draft): draft for draft in drafts}
        first, *others = (cls(**dict(zip(cls.model_fields, (*kind, False), strict=True))) for kind in kinds)
        for other, draft in zip(others, list(kinds.values())[1:], strict=True):
            ours, theirs = first._difference(other)
            raise InputError(
                f"Draft {draft.id!r} has {theirs}, and others have {ours}. Make a separate gate for each kind of draft."
            )
        if first.findings and not first.calibration:
            raise InputError(
                "The drafts have findings, but no calibration. Give the id of the calibration that decided the "
                "findings as `calibration`."
            )
        return first.model_copy(update={"confidence": all(as_text(draft.confidence) for draft in drafts)})

    def check(self, new: Self) -> None:
        if new.drafter and not self.drafter:
            raise InputError(
                f"The gate names no drafter, so it can't be checked that it was made for {new.drafter}. Add the column "
                f"drafter to "
                "its draft table, and run `monai-conformal gate calibrate` again."
            )
        if same_model(self.drafter, new.drafter):
            new = new.model_copy(update={"drafter": self.drafter})
        if not self.confidence:  # withholding a non-diagnostic study's draft is always right
            new = new.model_copy(update={"confidence": False})
        if new != self:
            ours, theirs = self._difference(new)
            raise InputError(
                f"The gate was calibrated with {ours}, but these drafts have {theirs}. "
                "Give drafts made in the same way, or calibrate the gate again."
            )

    def _difference(self, other: Self) -> tuple[str, str]:
        return next(pair for pair in zip(self._described(), other._described(), strict=True) if pair[0] != pair[1])

    def _described(self) -> list[str]:
        return [
            f"the drafter {self.drafter}" if self.drafter else "no drafter named",
            f"findings of the calibration {self.calibration}" if self.calibration else "no calibration named",
            f"the findings {listed(self.findings, 10_000)}" if self.findings else "no findings",
            "a ready score" if self.score else "no ready score",
            f"{self.samples} samples",
            "a likelihood" if self.likelihood else "no likelihood",
            f"the features {listed(self.features, 10_000)}" if self.features else "no further features",
            "a confidence for every study" if self.confidence else "a study without a confidence",
        ]


def _kind(draft: Draft) -> tuple[object, ...]:
    _check_draft(draft)
    origin = (draft.drafter, draft.calibration, tuple(sorted(map(header_key, draft.findings))))
    if draft.score is not None:
        return (*origin, True, 0, False, ())
    features = tuple(sorted(map(header_key, draft.features)))
    return (*origin, False, len(draft.samples), draft.likelihood is not None, features)


def _check_draft(draft: Draft) -> None:
    if isinstance(draft.samples, str) or not all(isinstance(text, str) for text in (draft.text, *draft.samples)):
        raise InputError(f'Draft {draft.id!r}: give its text as a string, "" if there is none, and samples as a list.')
    if max(map(len, (draft.text, *draft.samples))) > MAX_CHARACTERS:
        raise InputError(f"Draft {draft.id!r} is longer than the limit of {MAX_CHARACTERS:,} characters. Remove it.")
    if len(draft.samples) > MAX_SAMPLES:
        raise InputError(f"Draft {draft.id!r} has {len(draft.samples)} samples. Give at most {MAX_SAMPLES}.")
    for name, state in draft.findings.items():
        if state not in _STATES:
            raise InputError(f"Draft {draft.id!r}: the finding {name} is {state!r}. Give one of {listed(_STATES)}.")
