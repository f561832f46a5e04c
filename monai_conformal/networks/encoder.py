"""Pretrained image encoders, from the Hugging Face hub or a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import torch
from huggingface_hub import HfApi, constants, snapshot_download, try_to_load_from_cache
from safetensors import SafetensorError
from transformers import AutoModel, PreTrainedModel
from transformers.utils import logging

from monai_conformal.errors import InputError, listed

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_FILES = ["config.json", "model.safetensors"]
_CURE = f"set MONAI_CONFORMAL_ENCODER to a folder that holds the encoder's {' and '.join(_FILES)}"


@contextmanager
def without_progress_bars() -> Iterator[None]:
    had_them = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_them:
            logging.enable_progress_bar()


def load_encoder(name_or_folder: str) -> PreTrainedModel:
    """The encoder in float32. The hub is asked only for one that is not in its cache yet."""
    folder = Path(name_or_folder).expanduser()
    if not folder.is_dir():
        folder = _cached(name_or_folder)
    try:
        with without_progress_bars():
            encoder, loading = AutoModel.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{folder} holds no readable encoder. Download it again, or {_CURE}.") from error
    missing = loading["missing_keys"]  # transformers has filled them with random numbers
    if missing and all(key.startswith("pooler.") for key in missing):
        encoder.pooler = None  # a ViT classifier is saved without one, and we read only the tokens
    elif missing:
        raise InputError(f"The encoder in {folder} lacks {listed(sorted(missing))}. Download it again, or {_CURE}.")
    return cast(PreTrainedModel, encoder)


def _cached(name: str) -> Path:
    try:
        files = [try_to_load_from_cache(name, file) for file in _FILES]
        if all(isinstance(file, str) for file in files):
            return Path(str(files[0])).parent
        # The download has no timeout, and would hang on a firewall that keeps silent.
        HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        raise InputError(
            f"The encoder {name} is not a folder and could not be downloaded from the Hugging Face hub. "
            f"Run once with access to the hub, or {_CURE}."
        ) from error
