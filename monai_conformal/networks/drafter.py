"""A frozen vision encoder and a text decoder that draft a report from an image."""

import hashlib
import math
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from monai_conformal.errors import InputError, listed
from monai_conformal.gate.drafts import MAX_SAMPLES
from monai_conformal.inferers.precision import full_float32
from monai_conformal.networks.encoder import IMAGENET_MEAN, IMAGENET_STD, load_encoder, without_progress_bars
from monai_conformal.settings import Settings, validated

_REMEDY = (
    "Give the Hugging Face name or the folder of a causal language model that has safetensors weights and a tokenizer."
)


def load_decoder(name_or_folder: str | Path) -> tuple[Any, Any]:
    """The decoder in float32, and its tokenizer."""
    source = Path(name_or_folder).expanduser() if Path(name_or_folder).expanduser().is_dir() else name_or_folder
    try:
        with without_progress_bars():
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                source, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the hub's client, its HTTP library and each file's parser raise their own
        raise InputError(f"The decoder {name_or_folder} could not be read or downloaded. {_REMEDY}") from error
    decoder, loading = loaded
    if missing := loading["missing_keys"]:  # transformers has filled them with random numbers
        raise InputError(f"The decoder {name_or_folder} lacks {listed(sorted(missing))}. {_REMEDY}")
    # Without its files, transformers makes a tokenizer of special tokens alone.
    if tokenizer.eos_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"The decoder {name_or_folder} has no tokenizer with an end-of-text token. {_REMEDY}")
    return decoder, tokenizer


BRIDGE_FILE = "bridge.safetensors"
_GRID = 4
IMAGE_TOKENS = 1 + _GRID**2


class ImageTokens(torch.nn.Module):
    """A frozen vision transformer that describes an image by 17 tokens, as the encoder of a `ReportDrafter`.

    The tokens are the transformer's first token and the means of its patches on a 4×4 grid. The input is a batch of
    square images with three channels and values in [0, 1].

    Args:
        encoder: a vision transformer such as DINOv2 or ViT, as its name on the Hugging Face hub or as a folder.
        bfloat16: whether to run in bfloat16, which is faster on GPUs and recent CPUs.

    Raises:
        InputError: the encoder can't be read or downloaded, or is not a vision transformer.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, encoder: str, bfloat16: bool = False) -> None:
        super().__init__()
        self.encoder: Any = load_encoder(encoder).requires_grad_(False)
        if not hasattr(self.encoder.config, "patch_size"):
            raise InputError(f"The encoder {encoder} is not a vision transformer. Give one such as DINOv2 or ViT.")
        self.encoder.to(torch.bfloat16 if bfloat16 else torch.float32)
        self.width: int = self.encoder.config.hidden_size
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(3, 1, 1))

    @full_float32()
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return the tokens of a batch of images, with the shape (images, 17, width)."""
        pixels = (images.as_subclass(torch.Tensor) - self.mean) / self.std
        tokens = self.encoder(pixels.to(self.encoder.dtype)).last_hidden_state.float()
        side = math.isqrt(tokens.shape[1])  # class and register tokens come first
        patches = tokens[:, -(side**2) :].transpose(1, 2).unflatten(2, (side, side))
        return torch.cat([tokens[:, :1], functional.adaptive_avg_pool2d(patches, _GRID).flatten(2).mT], dim=1)


class Bridge(torch.nn.Module):
    """Turns image tokens into the embeddings that the decoder reads before the text."""

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, image_width: int, decoder: Any) -> None:
        super().__init__()
        self.dropout = torch.nn.Dropout(0.3)
        self.projection = torch.nn.Linear(image_width, decoder.get_input_embeddings().embedding_dim)
        # Radiographs are much alike, so the decoder is given what sets one apart from the training images.
        self.register_buffer("mean", torch.zeros(IMAGE_TOKENS, image_width))
        self.register_buffer("scale", torch.ones(IMAGE_TOKENS, image_width))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        embeddings: torch.Tensor = self.projection(self.dropout((tokens - self.mean) / self.scale))
        return embeddings


class _Sampling(Settings):
    drafts: Annotated[int, Field(ge=1, le=MAX_SAMPLES)]
    temperature: Annotated[float, Field(ge=0.01, le=100)]
    max_tokens: Annotated[int, Field(ge=1)]
    seed: int


class ReportDrafter(torch.nn.Module):
    """A network that drafts a report for each image of a batch, as in the `chest_report` bundle.

    It returns a dictionary with the keys `draft`, `likelihood`, `sample_1`, `sample_2` and so on, each with one entry
    per image. `draft` is decoded greedily, and `likelihood` is its mean log probability per token. The samples are
    seeded by the image's pixels, so they do not depend on the batch or the order. A text that has not ended within
    `max_tokens` is returned as an empty string, which a gate withholds.

    Args:
        encoder: the encoder that the checkpoint was trained with.
        checkpoint: the folder that `train_drafter` wrote.
        drafts: the number of texts per image, including the greedy one.
        temperature: the temperature at which the samples are drawn.
        max_tokens: the length of the longest draft, including its end token.
        seed: the seed of the samples.

    Raises:
        InputError: the folder holds no drafter for this encoder, or an argument is out of range.
    """

    def __init__(
        self,
        encoder: ImageTokens,
        checkpoint: str | Path,
        drafts: int = 10,
        temperature: float = 1.0,
        max_tokens: int = 128,
        seed: int = 0,
    ) -> None:
        super().__init__()
        given = {"drafts": drafts, "temperature": temperature, "max_tokens": max_tokens, "seed": seed}
        self.sampling = validated(given, _Sampling, "ReportDrafter")
        folder = Path(checkpoint).expanduser()
        if not (folder / BRIDGE_FILE).is_file():
            raise InputError(f"{folder} holds no trained drafter. Run the train config in a copy of the bundle.")
        self.encoder = encoder
        self.decoder, self.tokenizer = load_decoder(folder)
        if self.sampling.max_tokens > (room := room_for_text(self.decoder)):
            raise InputError(f"max_tokens is {max_tokens}. For the decoder in {folder}, give at most {room}.")
        self.bridge = Bridge(encoder.width, self.decoder)
        try:
            self.bridge.load_state_dict(load_file(folder / BRIDGE_FILE))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise InputError(
                f"{folder / BRIDGE_FILE} is damaged or made for another encoder. Copy it again, or run the bundle's "
                "train config."
            ) from error
        # As a buffer, what shapes the text besides the weights counts in the fingerprint.
        digest = hashlib.sha256(self.sampling.model_dump_json().encode())
        for name in sorted(file.name for file in folder.iterdir() if file.suffix in (".json", ".txt", ".model")):
            digest.update((folder / name).read_bytes().replace(b"\r\n", b"\n"))
        self.register_buffer("settings", torch.tensor(list(digest.digest()), dtype=torch.uint8))
        self.eval()

    @torch.no_grad()
    @full_float32()
    def forward(self, images: torch.Tensor) -> dict[str, list[Any]]:
        """Return the draft, its likelihood and the samples for each image of a batch."""
        # One image at a time: in a batch, the last digits of its logits would depend on its neighbours.
        with torch.autocast(images.device.type, enabled=False):
            rows = [self._draft(image) for image in images.as_subclass(torch.Tensor).float()]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def _draft(self, image: torch.Tensor) -> dict[str, Any]:
        pixels = hashlib.sha256(f"{self.sampling.seed} ".encode() + image.cpu().numpy().tobytes())
        random = torch.Generator().manual_seed(int.from_bytes(pixels.digest()[:8]))
        rows, log_probabilities = self._decode(self.bridge(self.encoder(image[None])), random)
        end = self.tokenizer.eos_token_id
        texts = [self.tokenizer.decode(row[: row.index(end)]).strip() if end in row else "" for row in rows]
        length = rows[0].index(end) + 1 if end in rows[0] else len(rows[0])
        samples = {f"sample_{number}": text for number, text in enumerate(texts[1:], 1)}
        return {"draft": texts[0], "likelihood": math.fsum(log_probabilities[:length]) / length, **samples}

    def _decode(self, prefix: torch.Tensor, random: torch.Generator) -> tuple[list[list[int]], list[float]]:
        """Each draft's tokens, and the first's log probabilities.

        Not transformers' `generate`: it draws from the global generator, which other threads share.
        """
        sampling = self.sampling
        given = {"inputs_embeds": prefix.expand(sampling.drafts, -1, -1)}
        ended = torch.zeros(sampling.drafts, dtype=torch.bool)
        steps, log_probabilities = [], []
        for _ in range(sampling.max_tokens):
            output = self.decoder(**given, use_cache=True)
            logits = output.logits[:, -1, : len(self.tokenizer)].cpu()
            if logits.isnan().any():
                raise InputError("The drafter's output is not a number. Check the image and the weights.")
            cumulative = (logits / sampling.temperature).softmax(dim=1).cumsum(dim=1)
            drawn = torch.rand(sampling.drafts, 1, generator=random) * cumulative[:, -1:]
            tokens = torch.searchsorted(cumulative, drawn)[:, 0]
            best, tokens[0] = logits[0].log_softmax(dim=0).max(dim=0)
            steps.append(tokens)
            log_probabilities.append(best.item())
            ended |= tokens == self.tokenizer.eos_token_id
            if ended.all():
                break
            cache = "cache" if "cache" in output else "past_key_values"  # transformers renamed it within version 5
            given = {"input_ids": tokens[:, None].to(prefix.device), cache: output[cache]}
        return torch.stack(steps, dim=1).tolist(), log_probabilities


def room_for_text(decoder: Any) -> int:
    return int(getattr(decoder.config, "max_position_embeddings", 2048)) - IMAGE_TOKENS
