"""Finding labels for report texts, from the labeler that a policy names."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from monai_conformal.errors import InputError
from monai_conformal.gate.drafts import MAX_CHARACTERS
from monai_conformal.gate.labelers.base import LABELS, NO_LABELS, Labeler
from monai_conformal.gate.labelers.rules import RuleLabeler, is_legible
from monai_conformal.gate.policy import LabelerChoice, as_gate_policy
from monai_conformal.tables.table import distinct_ids, naming, read_table


@lru_cache(maxsize=2)
def open_labeler(choice: LabelerChoice) -> Labeler | None:
    if choice.checkpoint:
        from monai_conformal.gate.labelers.chexbert import CheXbert  # transformers is slow to import

        return CheXbert(choice.checkpoint, choice.tokenizer)
    return None if choice.name == "none" else RuleLabeler(strict=choice.name == "strict_rules")


def label_reports(
    reports: Sequence[str], policy: Mapping[str, Any] | Path | str | None = None
) -> list[dict[str, list[str]]]:
    """Label chest X-ray reports with the 14 labels of CheXbert.

    By default the built-in rule labeler reads the reports, so nothing is downloaded.

    Args:
        reports: the texts, in English, each of at most 20,000 characters.
        policy: a gate policy, as a path or a mapping. Its `labeler` is used in place of the built-in rules.

    Returns:
        A dictionary for each report, with the lists `positive` and `uncertain`. A label in neither list is denied or
        not mentioned. Both lists are empty for a text that can't be read as a chest report.

    Raises:
        InputError: if a report is not a string or is too long, or the policy has `labeler: none`.

    Example:
        >>> label_reports(["Small left pleural effusion. No pneumothorax."])
        [{'positive': ['Pleural Effusion'], 'uncertain': []}]
    """
    if isinstance(reports, str) or not all(isinstance(text, str) and len(text) <= MAX_CHARACTERS for text in reports):
        raise InputError(f"Give a list of reports, each a string of at most {MAX_CHARACTERS:,} characters.")
    labeler = as_gate_policy(policy).labeler if policy else None
    if not (label := open_labeler(labeler or LabelerChoice(name="rules"))):
        raise InputError("The policy has `labeler: none`. Choose rules or chexbert.")
    # CheXbert would label any text.
    read = (labels if is_legible(text) else NO_LABELS for text, labels in zip(reports, label(reports), strict=True))
    return [
        {kind: [name for name in LABELS if name in names] for kind, names in labels._asdict().items()}
        for labels in read
    ]


def label_table(path: Path, column: str, policy: Path | None) -> list[dict[str, object]]:
    table = read_table(path)
    reports = table.column(column)
    with naming(path):
        ids = distinct_ids(table)
        for row, text in enumerate(reports):
            if len(text) > MAX_CHARACTERS:
                raise InputError(
                    f"{table.where(row)}: {column} is past the limit of {MAX_CHARACTERS:,} characters. Look for a "
                    f"stray quote, or remove the row."
                )
    return [{"id": case, **labels} for case, labels in zip(ids, label_reports(reports, policy), strict=True)]
