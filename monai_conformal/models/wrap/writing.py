"""The files of a wrapped bundle."""

import json
from importlib.metadata import version
from pathlib import Path
from string import Template

import torch

from monai_conformal import __version__
from monai_conformal.models.bundle import REGRESSION, SEGMENTATION
from monai_conformal.models.wrap.outputs import Outputs
from monai_conformal.models.wrap.source import Source
from monai_conformal.models.wrap.trial import Trial

_HERE = Path(__file__).parent
_SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
_FILES = {"grey": "png", "rgb": "png", "dicom": "dicom", "volume": "nifti"}
_EXTENSIONS = {"png": "('.png', '.jpg', '.jpeg')", "dicom": "('.dcm',)", "nifti": "('.nii', '.nii.gz')"}
_SAVER = """
  - _target_: ClassificationSaver
    output_dir: "@output_dir"
    batch_transform: "$lambda batch: [{'filename_or_obj': one['file']} for one in batch]"
    output_transform: $monai.handlers.from_engine('pred')"""
_README = """# {name}

A {task} model, made by `monai-conformal wrap` from {source}. Its code is in `scripts/`, and its weights are in
`models/model.pt`. Fill in the authors, the copyright and the data source in `configs/metadata.json`, and the terms
in `LICENSE`, before you share it. In this folder:

```sh
monai-conformal init .    # to calibrate it
python -m monai.bundle run --config_file configs/inference.yaml --dataset_dir FOLDER    # on {files} files, into eval/
```
"""


def write_bundle(root: Path, name: str, source: Source, trial: Trial, outputs: Outputs) -> None:
    scripts = source.files | {"__init__.py": "", "parts.py": (_HERE / "parts.py").read_text("utf-8")}
    preprocessing = "scripts.parts.as_preprocessing(scripts.source.preprocessing)"
    if trial.has_own_loader and _FILES[trial.form] == "png":
        scripts["pictures.py"] = (_HERE / "pictures.py").read_text("utf-8")
        preprocessing = f"scripts.pictures.ThroughPicture({preprocessing}, {3 if trial.form == 'rgb' else 1})"
    scripts["__init__.py"] = (
        f"from . import {', '.join(one for one in ('parts', 'pictures', 'source') if f'{one}.py' in scripts)}\n"
    )
    own_inferer = "$scripts.parts.with_logits" if trial.picks_logits else "{_target_: SimpleInferer}"
    config = Template((_HERE / "inference.yaml").read_text("utf-8")).substitute(
        extensions=_EXTENSIONS[_FILES[trial.form]],
        preprocessing=preprocessing,
        inferer="$scripts.source.inferer" if source.inferer else own_inferer,
        postprocessing=f"[{', '.join(_postprocessing(trial, outputs))}]",
        saver="" if outputs.task == SEGMENTATION else _SAVER,
    )
    texts = {f"scripts/{path}": text for path, text in scripts.items()} | {
        "configs/inference.yaml": config,
        "configs/metadata.json": json.dumps(_metadata(name, source, trial, outputs), indent=2) + "\n",
        "docs/README.md": _README.format(
            name=name, task=outputs.task, source=source.name, files=_FILES[trial.form].upper()
        ),
        "LICENSE": f"The terms of {source.name} and of its weights apply to this bundle.\n",
    }
    for path, text in texts.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text, encoding="utf-8")
    (root / "models").mkdir()
    torch.save({"model": source.network.state_dict()}, root / "models/model.pt")


def _postprocessing(trial: Trial, outputs: Outputs) -> list[str]:
    steps = []
    if outputs.task != SEGMENTATION:
        is_sigmoid = outputs.is_sigmoid or len(trial.output) == 1
        if outputs.task != REGRESSION and not trial.ends_in:
            steps.append(f"{{_target_: Activationsd, keys: pred, {'sigmoid' if is_sigmoid else 'softmax'}: true}}")
        return steps
    if outputs.is_sigmoid and not trial.ends_in:
        steps.append("{_target_: Activationsd, keys: pred, sigmoid: true}")
    return [
        *steps,
        f"{{_target_: AsDiscreted, keys: pred, {'threshold: 0.5' if outputs.is_sigmoid else 'argmax: true'}}}",
        '{_target_: SaveImaged, keys: pred, output_dir: "@output_dir", resample: false}',
    ]


def _metadata(name: str, source: Source, trial: Trial, outputs: Outputs) -> dict[str, object]:
    channels, *sides = trial.input_shape
    settings: dict[str, object] = {"task": outputs.task, "input": "volume" if trial.form == "volume" else "image"}
    if trial.form != "volume" and not trial.has_own_loader:
        settings["loader"] = "own" if trial.form == "dicom" else trial.form
    if outputs.task != REGRESSION:
        settings["outputs"] = trial.ends_in or "logits"
    if len(outputs.names) > len(trial.output):
        settings["classes"] = outputs.names
    packages = ["pytorch-ignite", "nibabel" if trial.form == "volume" else "pillow"]
    packages += ["transformers"] * any("transformers" in text for text in source.files.values())
    common = {"dtype": "float32", "value_range": [], "is_patch_data": False}
    image = {
        "type": "image",
        "format": "rgb" if trial.form == "rgb" else "magnitude",
        "modality": "n/a",
        "num_channels": channels,
        "spatial_shape": sides,
        "channel_def": {str(place): "image" for place in range(channels)},
    }
    pred = {
        "type": "values" if outputs.task == REGRESSION else "probabilities" if trial.ends_in else "logits",
        "format": outputs.task if outputs.task in (REGRESSION, SEGMENTATION) else "classes",
        "num_channels": len(trial.output),
        "spatial_shape": list(trial.output.shape[1:]),
        "channel_def": {str(place): one for place, one in enumerate(outputs.names[-len(trial.output) :])},
    }
    return {
        "schema": _SCHEMA,
        "name": name,
        "version": "0.1.0",
        "changelog": {"0.1.0": "First version"},
        "monai_version": version("monai"),
        "pytorch_version": version("torch").partition("+")[0],
        "numpy_version": version("numpy"),
        "required_packages_version": {"monai-conformal": __version__} | {one: version(one) for one in packages},
        "task": outputs.task,
        "description": f"The network and the preprocessing of {source.name}.",
        "authors": f"The authors of {source.name}",
        "copyright": f"Copyright (c) the authors of {source.name}",
        "data_type": _FILES[trial.form],
        "network_data_format": {"inputs": {"image": image | common}, "outputs": {"pred": pred | common}},
        "conformal": settings,
    }
