"""A Hugging Face image classifier as a source.

The image processor runs in its Pillow variant. A label that occurs twice gets its index, as in `crane (134)`.
"""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, constants, snapshot_download, try_to_load_from_cache
from PIL import Image
from transformers import AutoModelForImageClassification
from transformers.utils import logging

from monai_conformal.errors import InputError, listed
from monai_conformal.models.wrap import hub_source
from monai_conformal.models.wrap.checkpoints import load_weights
from monai_conformal.models.wrap.source import Source
from monai_conformal.networks.encoder import without_progress_bars
from monai_conformal.tables.names import comparable

_FILES = ["config.json", "preprocessor_config.json", "model.safetensors"]
_TASKS = {"multi_label_classification": "multilabel", "regression": "regression"}


def hub_classifier(name: str, weights: Path | None) -> Source:
    folder = Path(name).expanduser().absolute() if Path(name).expanduser().is_dir() else _downloaded(name)
    if lacking := [file for file in _FILES[:2] if not (folder / file).is_file()]:
        raise InputError(
            f"{name} lacks {listed(lacking)}. Give a Python file, or a Hugging Face image classifier that was saved "
            "with its image processor."
        )
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # its table of missing weights would come before our message
    try:
        with without_progress_bars():
            model, loading = AutoModelForImageClassification.from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=False, weights_only=True, output_loading_info=True
            )
        processor = hub_source.image_processor(folder)
    except Exception as error:  # each architecture raises its own
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"{name} does not load as an image classifier: {cause}. Give another model.") from error
    finally:
        logging.set_verbosity(verbosity)
    if weights:
        load_weights(model, weights)
    elif loading["missing_keys"]:
        raise InputError(
            f"{name} has no weights for {listed(sorted(loading['missing_keys']), 3)}, so they would be random. Give a "
            "model that was trained as a classifier."
        )

    def reference(file: str) -> Any:
        with Image.open(file) as picture:
            return processor(picture.convert("RGB"), return_tensors="pt")["pixel_values"][0]

    files = {
        "source.py": Path(hub_source.__file__).read_text("utf-8"),
        "config.json": model.config.to_json_string(),
        "preprocessor_config.json": processor.to_json_string(),
    }

    labels = [str(model.config.id2label[place]) for place in range(model.config.num_labels)]
    counts = Counter(map(comparable, labels))  # ImageNet has two cranes
    return Source(
        folder.name if Path(name).expanduser().is_dir() else name,
        hub_source.Classifier(model).eval(),
        hub_source.preprocessing(folder),
        reference,
        files,
        classes=tuple(f"{one} ({n})" if counts[comparable(one)] > 1 else one for n, one in enumerate(labels)),
        task=_TASKS.get(model.config.problem_type),
    )


def _downloaded(name: str) -> Path:
    try:
        cached = [try_to_load_from_cache(name, file) for file in _FILES]
        if all(isinstance(file, str) for file in cached):
            return Path(str(cached[0])).parent
        # The download has no timeout, and would hang on a firewall that keeps silent.
        held = {
            file.rfilename for file in HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT).siblings or ()
        }
        weights = (
            "model*.safetensors*" if any(file.endswith(".safetensors") for file in held) else "pytorch_model*.bin*"
        )
        return Path(snapshot_download(name, allow_patterns=[*_FILES, weights]))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        raise InputError(
            f"{name} is not a file or folder, and could not be downloaded from the Hugging Face hub. Check the name, "
            "or download the model elsewhere and give its folder."
        ) from error
