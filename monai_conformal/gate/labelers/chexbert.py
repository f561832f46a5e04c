"""CheXbert (Smit et al., 2020) from a checkpoint in the layout of github.com/stanfordmlgroup/CheXbert."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoTokenizer, BertConfig, BertModel

from monai_conformal.errors import InputError, listed
from monai_conformal.gate.labelers.base import LABELS, NO_FINDING, ReportLabels

_POSITIVE, _UNCERTAIN = 1, 3  # of blank, positive, negative, uncertain
_HEAD_WIDTH = 64  # the weights don't show the number of attention heads; every published BERT has this width
_BATCH = 16


class CheXbert:
    """Labels reports with a checkpoint that the user supplies. `tokenizer` is a hub name or a folder.

    The checkpoint is read with `weights_only`, so it can't run code. The fingerprint covers the weights and the
    vocabulary. An empty text has no label.
    """

    def __init__(self, checkpoint: Path, tokenizer: str = "google-bert/bert-base-uncased") -> None:
        weights = _read_weights(Path(checkpoint))
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._network = _build(weights, checkpoint).to(self._device).eval()
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        except (OSError, ValueError) as error:
            raise InputError(
                f"The tokenizer {tokenizer} can't be loaded. Give its name on the Hugging Face hub, or its folder."
            ) from error
        vocabulary = sorted(self._tokenizer.get_vocab().items())
        config = self._network.bert.config
        if len(vocabulary) != config.vocab_size:
            raise InputError(
                f"{checkpoint} has {config.vocab_size} tokens, but the tokenizer {tokenizer} has {len(vocabulary)}. "
                "Name the tokenizer that the checkpoint was trained with."
            )
        self._room: int = config.max_position_embeddings - 2  # [CLS] and [SEP] take two places
        digest = hashlib.sha256(repr((vocabulary, self._tokenizer.tokenize("Été Aa"))).encode())
        for name, tensor in sorted(weights.items()):
            digest.update(name.encode() + tensor.float().numpy().tobytes())
        self.fingerprint = f"chexbert-{digest.hexdigest()[:16]}"

    def __call__(self, reports: Sequence[str]) -> list[ReportLabels]:
        pieces = [(report, piece) for report in dict.fromkeys(reports) for piece in self._pieces(report)]
        pieces.sort(key=lambda pair: len(pair[1]))  # less padding
        classes: dict[str, list[list[int]]] = {report: [] for report in reports}
        for start in range(0, len(pieces), _BATCH):
            batch = pieces[start : start + _BATCH]
            for (report, _), row in zip(batch, self._classify([piece for _, piece in batch]), strict=True):
                classes[report].append(row)
        return [_merged(classes[report]) for report in reports]

    def _pieces(self, report: str) -> list[list[int]]:
        """CheXbert drops what is past 512 tokens. Here a long report is read in pieces, cut between sentences."""
        pieces: list[list[int]] = []
        for sentence in re.split(r"(?<=\.) ", " ".join(report.split())):
            tokens = self._tokenizer.encode(sentence, add_special_tokens=False, verbose=False)
            if pieces and len(pieces[-1]) + len(tokens) <= self._room:
                pieces[-1] += tokens
            else:
                pieces += [tokens[start : start + self._room] for start in range(0, len(tokens), self._room)]
        return pieces

    @torch.inference_mode()
    def _classify(self, pieces: list[list[int]]) -> list[list[int]]:
        rows = [[self._tokenizer.cls_token_id, *piece, self._tokenizer.sep_token_id] for piece in pieces]
        inputs = self._tokenizer.pad({"input_ids": rows}, return_tensors="pt", verbose=False).to(self._device)
        summary = self._network.bert(**inputs).last_hidden_state[:, 0]
        return torch.stack([head(summary).argmax(dim=1) for head in self._network.linear_heads], dim=1).tolist()


class _Network(torch.nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.bert = BertModel(config)
        self.linear_heads = torch.nn.ModuleList(
            torch.nn.Linear(config.hidden_size, 2 if name == NO_FINDING else 4) for name in LABELS
        )


def _merged(pieces: list[list[int]]) -> ReportLabels:
    """A finding in any piece counts. No Finding must hold in all."""
    positive = {name for row in pieces for name, value in zip(LABELS, row, strict=True) if value == _POSITIVE}
    uncertain = {name for row in pieces for name, value in zip(LABELS, row, strict=True) if value == _UNCERTAIN}
    if any(row[-1] != _POSITIVE for row in pieces):
        positive.discard(NO_FINDING)
    return ReportLabels(frozenset(positive), frozenset(uncertain - positive))


def _read_weights(checkpoint: Path) -> dict[str, torch.Tensor]:
    if not checkpoint.is_file():
        raise InputError(f"{checkpoint}: no such file. Give the path of chexbert.pth.")
    try:
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises almost anything on a damaged file
        raise InputError(
            f"{checkpoint} is damaged, or holds more than weights. Download chexbert.pth again."
        ) from error
    state = saved.get("model_state_dict") if isinstance(saved, dict) else None
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise InputError(f"{checkpoint} has no model_state_dict of tensors. Give a CheXbert checkpoint.")
    if not all(tensor.isfinite().all() for tensor in state.values()):
        raise InputError(f"{checkpoint} has weights that are not finite. Download chexbert.pth again.")
    # Some versions of transformers saved the positions, which are no weights.
    return {name.removeprefix("module."): value for name, value in state.items() if not name.endswith("position_ids")}


def _build(weights: dict[str, torch.Tensor], checkpoint: Path) -> _Network:
    try:
        tokens, width = weights["bert.embeddings.word_embeddings.weight"].shape
        sizes = {
            "vocab_size": tokens,
            "hidden_size": width,
            "num_hidden_layers": sum(name.endswith("intermediate.dense.weight") for name in weights),
            "num_attention_heads": max(1, width // _HEAD_WIDTH),
            "intermediate_size": len(weights["bert.encoder.layer.0.intermediate.dense.weight"]),
            "max_position_embeddings": len(weights["bert.embeddings.position_embeddings.weight"]),
        }
        network = _Network(BertConfig.from_dict(sizes))
    except (KeyError, ValueError) as error:
        raise InputError(f"{checkpoint} holds no BERT model ({error}). Give a CheXbert checkpoint.") from error
    expected = {(name, tensor.shape) for name, tensor in network.state_dict().items()}
    wrong = {name for name, _ in expected ^ {(name, tensor.shape) for name, tensor in weights.items()}}
    if wrong:
        raise InputError(f"{checkpoint} differs from CheXbert in {listed(sorted(wrong))}. Give a CheXbert checkpoint.")
    network.load_state_dict(weights)
    return network
