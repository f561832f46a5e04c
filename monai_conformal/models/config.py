"""A bundle's inference config: read it, find the parts that its own run uses, and resolve its references."""

import json
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ReferenceResolver

from monai_conformal.models.bundle import inference_file
from monai_conformal.transforms.own_masks import is_saver

_OF_SAVED_VOXELS = ("keys", "resample", "mode", "padding_mode", "output_ext", "output_dtype", "scale", "_disabled_")

# These say where a model runs, not what it computes.
_LOCAL_IDS = {"bundle_root", "device"}

# Bundles name their parts as they like, but the evaluator shows what is used. Its choice is stored under these ids.
USED_NETWORK, USED_INFERER = "conformal_used_network", "conformal_used_inferer"
USED_POSTPROCESSING = "conformal_used_postprocessing"
_DATASETS_TRANSFORM = "conformal_datasets_transform"


def read_inference_config(bundle_root: str | Path) -> ConfigParser:
    """Read a bundle's inference config and metadata, without instantiating anything.

    Args:
        bundle_root: the bundle's folder.

    Returns:
        MONAI's config parser, with the metadata under `_meta_`.

    Raises:
        InputError: the bundle has no inference config.
    """
    file = inference_file(bundle_root)
    config = ConfigParser()
    config.read_config(file)
    config.read_meta(json.loads(file.with_name("metadata.json").read_bytes()))  # MONAI refuses a byte order mark
    config["bundle_root"] = str(bundle_root)
    config.resolve_macro_and_relative_ids()
    config[USED_NETWORK] = _first(config, "evaluator::network", "network", "network_def")
    config[USED_INFERER] = _first(config, "evaluator::inferer", "inferer")
    config[USED_POSTPROCESSING] = _first(config, "evaluator::postprocessing", "postprocessing")
    used = _first(config, "dataset::transform")
    if used and "preprocessing" not in config:
        config["preprocessing"] = used
    elif used and "ReadDemographics" not in str(spelled_out(used, config)):  # it may add to the preprocessing
        config[_DATASETS_TRANSFORM] = used
    return config


def preprocessing_id(config: ConfigParser) -> str:
    """The id of the transform that makes the network's input in the bundle's own run."""
    return _DATASETS_TRANSFORM if _DATASETS_TRANSFORM in config else "preprocessing"


def without_writing(item: Any) -> None:
    """Reduce a config's savers to the settings that affect the saved voxels, and disable `ConformalDecisiond`.

    Those need folders and a calibration that may not exist yet.
    """
    target = str(item.get("_target_", "")) if isinstance(item, dict) else ""
    if target.startswith("monai_conformal.") and "Decision" in target:
        item.clear()
        item.update(_target_="SaveImaged", keys="none")
    elif is_saver(target) and (target.endswith(("d", "D", "Dict")) and "keys" in item):
        kept = {key: item[key] for key in (_OF_SAVED_VOXELS if "SaveImage" in target else ["keys"]) if key in item}
        item.clear()
        item.update(kept, _target_="SaveImaged")
    for child in item.values() if isinstance(item, dict) else item if isinstance(item, list) else ():
        without_writing(child)


def written_postprocessing(config: ConfigParser) -> Any:
    """The postprocessing as the config has it, without the settings that only say where results go."""

    def shaping(item: Any) -> Any:
        if isinstance(item, list):
            return [kept for one in item if (kept := shaping(one)) is not None]
        if isinstance(item, dict) and item.get("_target_") == "SaveImaged":
            return None if item["keys"] == "none" else item
        return {key: shaping(value) for key, value in item.items()} if isinstance(item, dict) else item

    written = spelled_out(config.get(USED_POSTPROCESSING), config)
    without_writing(written)
    return shaping(written)


def _first(config: ConfigParser, *names: str) -> Any:
    """The first of these that the config has, in a form that does not need the component around it to be built."""
    name = next((name for name in names if config.get(name)), None)
    return name and (config[name] if "::" in name else f"@{name}")


def spelled_out(item: Any, config: ConfigParser) -> Any:
    """A config item with everything that it refers to filled in."""
    if isinstance(item, dict):
        return {key: spelled_out(value, config) for key, value in item.items() if key != "_desc_"}
    if isinstance(item, list):
        return [spelled_out(value, config) for value in item]
    if isinstance(item, str) and (ids := sorted(ReferenceResolver.match_refs_pattern(item).keys() - _LOCAL_IDS)):
        values = [spelled_out(config[name], config) for name in ids]
        return values[0] if item.startswith("@") else [item, *values]
    return item
