"""Whether one draft follows from another, by a natural language inference model.

It reads every pair of a case's drafts, up to 512 tokens a pair. A general model can take two unrelated findings for a
contradiction, which costs power but does not affect the guarantee.
"""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import permutations

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from monai_conformal.errors import InputError, listed
from monai_conformal.gate.similarity import Floats

_PAIRS_AT_ONCE = 16
_LONGEST = 512


class Entailment:
    def __init__(self, name: str) -> None:
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name)
            self._model, loading = AutoModelForSequenceClassification.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True
            )
        except Exception as error:  # the hub's client, its HTTP library and the loaders each raise their own
            raise InputError(
                f"entailment_model {name} could not be loaded. Give a model's folder, or its name and access to the "
                "Hugging Face hub."
            ) from error
        classes = {str(label).lower()[:6]: int(index) for index, label in self._model.config.id2label.items()}
        if loading["missing_keys"] or not {"entail", "contra"} <= classes.keys():
            raise InputError(
                f"entailment_model {name} is not trained to tell entailment from contradiction: its classes are "
                f"{listed(self._model.config.id2label.values())}. Give an NLI model, such as facebook/bart-large-mnli."
            )
        self._columns = [classes["entail"], classes["contra"]]
        weights = sorted(hashlib.sha256(each.detach().numpy().tobytes()).digest() for each in self._model.parameters())
        self.fingerprint = hashlib.sha256(b"".join(weights)).hexdigest()[:16]
        self._model.to("cuda" if torch.cuda.is_available() else "cpu").eval()

    def __call__(self, texts: Sequence[str]) -> tuple[Floats, Floats]:
        """The probabilities that the row's text entails the column's, and that it contradicts it."""
        distinct = sorted(set(texts))
        table = np.tile([1.0, 0.0], (len(distinct), len(distinct), 1))
        pairs = list(permutations(range(len(distinct)), 2))
        for start in range(0, len(pairs), _PAIRS_AT_ONCE):
            rows, columns = zip(*pairs[start : start + _PAIRS_AT_ONCE], strict=True)
            table[rows, columns] = self._judged([distinct[i] for i in rows], [distinct[i] for i in columns])
        places = [distinct.index(text) for text in texts]
        table = table[np.ix_(places, places)].round(3)  # devices differ in the last digits, which would break ties
        return table[..., 0], table[..., 1]

    def _judged(self, premises: list[str], hypotheses: list[str]) -> Floats:
        longest = min(self._tokenizer.model_max_length, _LONGEST)
        tokens = self._tokenizer(
            premises,
            hypotheses,
            padding=True,
            truncation=True,
            max_length=longest,
            split_special_tokens=True,
            return_tensors="pt",
        )
        with torch.no_grad():
            probabilities = self._model(**tokens.to(self._model.device)).logits.softmax(dim=1)
        return np.asarray(probabilities[:, self._columns].cpu(), dtype=np.float64)


open_entailment = lru_cache(maxsize=1)(Entailment)
