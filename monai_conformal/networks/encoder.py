"""Pretrained image encoders, from the Hugging Face hub or a folder."""

from pathlib import Path
from typing import cast

import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from safetensors import SafetensorError
from transformers import AutoModel, PreTrainedModel
from transformers.utils import logging

from monai_conformal.errors import InputError, listed

_FILES = ["config.json", "model.safetensors"]
_CURE = f"set MONAI_CONFORMAL_ENCODER to a folder that holds the encoder's {' and '.join(_FILES)}"


def load_encoder(name_or_folder: str) -> PreTrainedModel:
    """The encoder in float32. The hub is asked only for one that is not in its cache yet."""
    folder = Path(name_or_folder).expanduser()
    if not folder.is_dir():
        folder = _cached(name_or_folder)
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        encoder, loading = AutoModel.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{folder} holds no readable encoder. Download it again, or {_CURE}.") from error
    finally:
        if had_progress_bars:
            logging.enable_progress_bar()
    if missing := loading["missing_keys"]:  # transformers has filled them with random numbers
        raise InputError(f"The encoder in {folder} lacks {listed(sorted(missing))}. Download it again, or {_CURE}.")
    return cast(PreTrainedModel, encoder)


def _cached(name: str) -> Path:
    try:
        files = [try_to_load_from_cache(name, file) for file in _FILES]
        if all(isinstance(file, str) for file in files):
            return Path(str(files[0])).parent
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        raise InputError(
            f"The encoder {name} is not a folder and could not be downloaded from the Hugging Face hub. "
            f"Run once with access to the hub, or {_CURE}."
        ) from error
