"""Fine-tune a drafter's decoder on pairs of image and report."""

import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from monai.apps import get_logger
from monai.utils import CommonKeys
from pydantic import Field
from rich.console import Console
from rich.progress import track
from safetensors.torch import save
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

from monai_conformal.errors import InputError
from monai_conformal.networks.drafter import BRIDGE_FILE, IMAGE_TOKENS, Bridge, ImageTokens, load_decoder, room_for_text
from monai_conformal.networks.encoder import without_progress_bars
from monai_conformal.settings import Settings, validated

logger = get_logger(__name__)

_PADDING = -100  # what cross_entropy ignores


class Schedule(Settings):
    epochs: Annotated[int, Field(ge=1)]
    learning_rate: Annotated[float, Field(gt=0, le=1)]
    batch_size: Annotated[int, Field(ge=1)] = 16


def train_drafter(
    encoder: ImageTokens,
    data_loader: Iterable[Mapping[str, Any]],
    checkpoint: str | Path,
    decoder: str | Path | None = None,
    epochs: int = 10,
    learning_rate: float | None = None,
    batch_size: int = 16,
    seed: int = 0,
) -> None:
    """Train the text decoder of a `ReportDrafter` on pairs of image and report, and save it.

    Each image is encoded once. The decoder then learns to continue the image's tokens with its report.

    Args:
        encoder: the encoder, on the device to train on. It stays frozen.
        data_loader: batches with the keys `image` and `reference`, which holds the report.
        checkpoint: the folder to write, for `ReportDrafter`. A drafter that is already there is replaced.
        decoder: a causal language model to fine-tune, as its name on the Hugging Face hub or as a folder. By default, a
            small GPT-2 is trained from scratch, with a tokenizer that is learnt from the reports.
        epochs: the number of passes over the pairs.
        learning_rate: the peak learning rate. By default it is 0.003 for a new decoder and 0.0001 for a pretrained one.
        batch_size: the number of pairs per step.
        seed: the seed of the training.

    Raises:
        InputError: an argument is out of range, the decoder can't be read, or `checkpoint` holds other files.
    """
    if learning_rate is None:
        learning_rate = 1e-4 if decoder else 3e-3
    given = {"epochs": epochs, "learning_rate": learning_rate, "batch_size": batch_size}
    schedule = validated(given, Schedule, "train_drafter")
    folder = Path(checkpoint).expanduser().resolve()
    if folder.exists() and not (folder / BRIDGE_FILE).is_file() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} holds something other than a drafter, and would be replaced. Give a new folder.")
    pretrained = load_decoder(decoder) if decoder else None  # a wrong name fails before the long part
    tokens, reports = [], []
    with torch.no_grad():
        encoder.eval()
        for batch in track(data_loader, "Encoding", console=Console(stderr=True)):
            tokens.append(encoder(batch[CommonKeys.IMAGE].to(encoder.mean.device)))
            reports += batch["reference"]
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model, tokenizer = pretrained or new_decoder(reports)
        bridge = fit_decoder(model, tokenizer, torch.cat(tokens), reports, schedule)
    save_drafter(folder, model, tokenizer, bridge)


def new_decoder(reports: Sequence[str], width: int = 128, layers: int = 2) -> tuple[Any, Any]:
    """An untrained GPT-2 that a CPU trains in minutes, with a tokenizer learnt from the reports."""
    tokenizer = GPT2Tokenizer().train_new_from_iterator([reports], vocab_size=2000, show_progress=False)
    shape: dict[str, Any] = {"n_embd": width, "n_layer": layers, "n_head": 4, "n_positions": 256}
    ends: dict[str, Any] = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    config = GPT2Config(vocab_size=len(tokenizer), activation_function="gelu", attn_pdrop=0.0, **shape, **ends)
    return GPT2LMHeadModel(config), tokenizer


def fit_decoder(
    decoder: Any, tokenizer: Any, images: torch.Tensor, reports: Sequence[str], schedule: Schedule
) -> Bridge:
    """Train the decoder in place, with a new bridge, on the images' tokens."""
    # A report that is too long loses its end token too, so the decoder never learns to stop in mid-sentence.
    texts = [
        torch.tensor([*ids, tokenizer.eos_token_id][: room_for_text(decoder)], device=images.device)
        for ids in tokenizer(list(reports), add_special_tokens=False)["input_ids"]
    ]
    bridge = Bridge(images.shape[2], decoder)
    bridge.mean = images.mean(dim=0)
    bridge.scale = images.std(dim=0, correction=0).clamp(min=1e-3) * 10  # about the size of a word's embedding
    trained = torch.nn.ModuleList([bridge, decoder]).to(images.device).train()
    optimizer = torch.optim.AdamW(trained.parameters(), schedule.learning_rate, weight_decay=0.1, fused=True)
    steps = schedule.epochs * math.ceil(len(texts) / schedule.batch_size)
    rate = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(20 * (step + 1) / steps, 1 - step / steps))
    for epoch in range(1, schedule.epochs + 1):
        total = 0.0
        for rows in _batches([len(text) for text in texts], schedule.batch_size):
            wanted = pad_sequence([texts[row] for row in rows], batch_first=True, padding_value=_PADDING)
            words = decoder.get_input_embeddings()(wanted[:, :-1].clamp(min=0))
            # Padding comes last, where a causal decoder needs no mask for it.
            output = decoder(inputs_embeds=torch.cat([bridge(images[rows]), words], dim=1), use_cache=False)
            logits = output.logits[:, IMAGE_TOKENS - 1 :]
            loss = functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="sum")
            optimizer.zero_grad()
            (loss / (wanted != _PADDING).sum()).backward()
            torch.nn.utils.clip_grad_norm_(trained.parameters(), 1.0)
            optimizer.step()
            rate.step()
            total += loss.item()
        if not math.isfinite(total):
            raise InputError(f"The loss is {total} in epoch {epoch}. Check the images, or lower the learning_rate.")
        logger.info("Epoch %d of %d: loss %.3f per token", epoch, schedule.epochs, total / sum(map(len, texts)))
    trained.eval()
    return bridge


def _batches(lengths: Sequence[int], size: int) -> list[list[int]]:
    """Random batches of reports that are about as long as each other, to waste little on padding."""
    batches = (torch.tensor(lengths) * (1 + 0.3 * torch.rand(len(lengths)))).argsort().split(size)
    return [batches[index].tolist() for index in torch.randperm(len(batches))]


def save_drafter(folder: Path, decoder: Any, tokenizer: Any, bridge: Bridge) -> None:
    """The folder is replaced whole, so that no file of an earlier decoder stays."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch, without_progress_bars():
        new = Path(scratch, "new")
        decoder.save_pretrained(new)
        tokenizer.save_pretrained(new)
        (new / BRIDGE_FILE).write_bytes(save(bridge.state_dict()))
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        new.rename(folder)
