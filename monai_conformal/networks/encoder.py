"""Pretrained image encoders, from the Hugging Face hub or a folder."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from huggingface_hub import HfApi, constants, snapshot_download, try_to_load_from_cache
from safetensors import SafetensorError
from transformers import AutoModel, PreTrainedModel
from transformers.utils import logging

from monai_conformal.errors import InputError, listed

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_FILES = ["config.json", "model.safetensors"]
_REMEDY = f"set MONAI_CONFORMAL_ENCODER to a folder that holds the encoder's {' and '.join(_FILES)}"

# Keys of a config.json that tell where it came from, or concern only training or another head.
_INERT = re.compile(
    "transformers_version|_name_or_path|(torch_)?dtype|architectures|id2label|label2id|initializer_range|.*drop.*"
    "|stage_names|_?out_(features|indices)"
)


class _Pin(NamedTuple):
    revision: str
    class_token: str  # its digest, by which the encoder is known in any folder
    settings: dict[str, Any]


_PINS = {
    "facebook/dinov2-small": _Pin(
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "ed49ce51bbafb12d",
        {"hidden_size": 384, "image_size": 518, "num_attention_heads": 6},
    )
}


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
    """The encoder in float32. The hub is asked only for one that is not in its cache yet.

    Its config.json changes the logits and no weight. So a pinned encoder's is checked, and any other's is kept as
    `unpinned_settings` for the fingerprint.
    """
    folder = Path(name_or_folder).expanduser()
    if not folder.is_dir():
        folder = _cached(name_or_folder)
    try:
        with without_progress_bars():
            encoder, loading = AutoModel.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{folder} holds no readable encoder. Download it again, or {_REMEDY}.") from error
    missing = loading["missing_keys"]  # transformers has filled them with random numbers
    if missing and all(key.startswith("pooler.") for key in missing):
        encoder.pooler = None  # a ViT classifier is saved without one, and we read only the tokens
    elif missing:
        raise InputError(f"The encoder in {folder} lacks {listed(sorted(missing))}. Download it again, or {_REMEDY}.")
    settings, token = _settings(folder, encoder), _class_token(encoder)
    name, pin = next(((name, pin) for name, pin in _PINS.items() if pin.class_token == token), ("", None))
    if not pin:
        encoder.unpinned_settings = settings
    elif changed := [key for key in sorted(settings | pin.settings) if settings.get(key) != pin.settings.get(key)]:
        raise InputError(
            f"{folder / _FILES[0]} differs from the original of {name} in {listed(changed)}, so the scores would not "
            f"match the calibration. Restore it: hf download {name} {_FILES[0]} --revision {pin.revision} "
            f"--force-download{'' if folder.name == pin.revision else f' --local-dir {folder}'}"
        )
    return cast(PreTrainedModel, encoder)


def _settings(folder: Path, encoder: Any) -> dict[str, Any]:
    """What config.json sets otherwise than by default, which stays the same when the file is saved anew."""
    defaults = json.loads(type(encoder.config)().to_json_string(use_diff=False))
    written = json.loads((folder / _FILES[0]).read_bytes())
    return {key: value for key, value in written.items() if value != defaults.get(key) and not _INERT.fullmatch(key)}


def _class_token(encoder: torch.nn.Module) -> str:
    tokens = (one.detach().numpy().tobytes() for name, one in encoder.named_parameters() if name.endswith("cls_token"))
    return hashlib.sha256(b"".join(tokens)).hexdigest()[:16]


def _cached(name: str) -> Path:
    revision = _PINS[name].revision if name in _PINS else None
    try:
        files = [try_to_load_from_cache(name, file, revision=revision) for file in _FILES]
        if all(isinstance(file, str) for file in files):
            return Path(str(files[0])).parent
        # The download has no timeout, and would hang on a firewall that keeps silent.
        HfApi().model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Path(snapshot_download(name, revision=revision, allow_patterns=_FILES))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        raise InputError(
            f"The encoder {name} is not a folder and could not be downloaded from the Hugging Face hub. "
            f"Run once with access to the hub, or {_REMEDY}."
        ) from error
