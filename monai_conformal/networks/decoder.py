"""Text decoders in the Hugging Face format: pretrained, or new and small."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

from monai_conformal.errors import InputError, listed
from monai_conformal.networks.encoder import without_progress_bars

_CURE = "Give the hub's name or the folder of a causal language model, with safetensors weights and its tokenizer."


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
        raise InputError(f"The decoder {name_or_folder} could not be read or downloaded. {_CURE}") from error
    decoder, loading = loaded
    if missing := loading["missing_keys"]:  # transformers has filled them with random numbers
        raise InputError(f"The decoder {name_or_folder} lacks {listed(sorted(missing))}. {_CURE}")
    # Without its files, transformers makes a tokenizer of special tokens alone.
    if tokenizer.eos_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"The decoder {name_or_folder} has no tokenizer with an end-of-text token. {_CURE}")
    return decoder, tokenizer


def new_decoder(reports: Sequence[str], width: int = 128, layers: int = 2) -> tuple[Any, Any]:
    """An untrained GPT-2 that a CPU trains in minutes, with a tokenizer learnt from the reports."""
    tokenizer = GPT2Tokenizer().train_new_from_iterator([reports], vocab_size=2000, show_progress=False)
    end = tokenizer.eos_token_id
    shape: dict[str, Any] = {"n_embd": width, "n_layer": layers, "n_head": 4, "n_positions": 256}
    config = GPT2Config(
        vocab_size=len(tokenizer),
        bos_token_id=end,
        eos_token_id=end,
        activation_function="gelu",
        attn_pdrop=0.0,
        **shape,
    )
    return GPT2LMHeadModel(config), tokenizer
