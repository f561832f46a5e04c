"""Open the labeler that a policy names."""

from functools import lru_cache

from monai_conformal.alignment.labelers.labels import Labeler
from monai_conformal.alignment.labelers.rules import RuleLabeler
from monai_conformal.alignment.policy import LabelerChoice


@lru_cache(maxsize=2)
def open_labeler(choice: LabelerChoice) -> Labeler | None:
    if choice.checkpoint:
        from monai_conformal.alignment.labelers.chexbert import CheXbert  # transformers is slow to import

        return CheXbert(choice.checkpoint, choice.tokenizer)
    return None if choice.name == "none" else RuleLabeler(strict=choice.name == "strict_rules")
