"""A first policy and node file for a bundle. Only its configs are read, so the weights may still be missing."""

import json
import os
import re
import shlex
from pathlib import Path
from string import Template

import yaml

from monai_conformal.errors import InputError, listed
from monai_conformal.models.bundle import (
    REGRESSION,
    SEGMENTATION,
    Metadata,
    check_kind,
    find_bundle,
    inference_file,
    kind_of,
    read_metadata,
    settings_of,
    shipped_folder,
)
from monai_conformal.pacs.destinations import Destination
from monai_conformal.settings import validated
from monai_conformal.tables.names import comparable
from monai_conformal.tasks.class_policy import denies
from monai_conformal.tasks.segmentation_policy import without_background

_TEMPLATES = Path(__file__).with_name("templates")
_OUR_POLICIES = {"Breast density classification": "breast_density"}  # by the name in the model zoo's metadata
_BRATS = {"tumorcore": [1, 4], "wholetumor": [1, 2, 4], "enhancingtumor": [4]}
_MODALITIES = {"ct": "CT", "mr": "MR", "mri": "MR", "pet": "PT", "us": "US"}
_FOR_IMAGES = """
#  loader: grey      # grey or rgb if a 2D bundle was written for PNG or JPEG, own if for DICOM
#  input: image      # use volume, without a loader, if the network is 3D"""
_MEANINGS = {
    "alpha": "in each group, the set, interval or mask misses at most this share of the ground truth",
    "groups": "each group gets its own thresholds, and so needs its own calibration cases",
    "accept": "of the masks that are accepted without correction, at most the share `fdr` have a Dice below `dice`",
    "miss_rate": "of the patients with the finding, at most this share is ruled out (1 - sensitivity).\n"
    "#                     A rate of 0.05 needs at least 19 such patients in each group",
    "false_alarm_rate": "of the patients without the finding, at most this share is ruled in (1 - specificity)",
    "ppv": "of the patients who are ruled in, at least this share has the finding",
}
_HEALTHY = re.compile(r"normal|healthy|benign|negative|absent|no[_-]?findings?")
_NO_DISEASE = re.compile(r"\d+|(no|not|non)[_ -].*|other|pred(iction)?|prob(ability)?|logits?|score|output")
# With one threshold for both classes, the set may keep the finding for everybody, which blocks every rule-out.
_PER_CLASS = "\nper_class: true  # the set covers each of the two classes at that rate"
_MACRO = re.compile(r'(?<!\\)"%')
_ADDRESS = re.compile(r"(?P<ae_title>.+)@\[?(?P<host>.+?)\]?:(?P<port>\d{1,5})")


def write_starting_files(bundle: str, out: Path, pacs: str | None = None) -> str:
    """Writes both files or neither, and returns a text on what to do next."""
    peer = None if pacs is None else _destination(pacs.strip())
    root = find_bundle(bundle)
    metadata = read_metadata(root)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder.")
    policy, node = out / "policy.yaml", out / "node.yaml"
    if taken := [file for file in (policy, node) if os.path.lexists(file)]:
        raise InputError(f"{listed(taken)} would be replaced. Move it away, or give another folder with --out.")
    named = bundle if root == shipped_folder("bundles") / bundle and not Path(bundle).is_absolute() else str(root)
    own = metadata.conformal.calibration
    calibration = "calibration: calibration.json"
    if own and (root / own).is_file():
        calibration = f"# {calibration}  # uncomment this once you have calibrated; until then the bundle's is used"
    kind = found.name if (found := kind_of(root, metadata)) else ""
    texts = {
        policy: _policy(root, metadata, kind),
        node: _filled(
            "node.yaml",
            bundle=_quoted(named),
            calibration=calibration,
            modality=_modality(metadata),
            destination=f"\n  - {_on_one_line(peer)}" if peer else "",
        ),
    }
    out.mkdir(parents=True, exist_ok=True)
    for file, text in texts.items():
        with file.open("x", encoding="utf-8") as opened:
            opened.write(text)
    at = {name: shlex.quote(str(out / name)) for name in ("policy.yaml", "node.yaml", "calibration.json")}
    masks = " In labels.csv, give the path of each image's ground-truth mask in a column `mask`." * (
        kind == SEGMENTATION
    )
    fetch = ""
    if peer:
        name = shlex.quote(str(peer.name or peer.ae_title))
        stated = metadata.conformal.selection.modality
        which = f"--modality {shlex.quote(','.join(stated))} --patients 300" if stated else "--patients 300"
        fetch = f"  monai-conformal fetch --config {at['node.yaml']} --from {name} {which} --out DICOM_DIR\n"
    return (
        f"Wrote {policy} and {node}.{masks} Read both, then:\n{fetch}"
        f"  monai-conformal infer DICOM_DIR --bundle {shlex.quote(bundle)} --policy {at['policy.yaml']} "
        "--labels labels.csv --out scores.csv\n"
        f"  monai-conformal calibrate scores.csv --policy {at['policy.yaml']} --out {at['calibration.json']}\n"
        f"  monai-conformal evaluate scores.csv --policy {at['policy.yaml']} --out audit\n"
        f"  monai-conformal check --config {at['node.yaml']}\n"
        f"  monai-conformal serve --config {at['node.yaml']}"
    )


def _destination(pacs: str) -> Destination:
    if "://" in pacs:
        keys = {"name": "pacs", "url": pacs}
    elif address := _ADDRESS.fullmatch(pacs):
        keys = address.groupdict()
    else:
        raise InputError(
            "--pacs is not an address. Give AE_TITLE@HOST:PORT, like ORTHANC@127.0.0.1:4242, or a DICOMweb URL."
        )
    return validated(keys, Destination, "--pacs")


def _on_one_line(peer: Destination) -> str:
    given = peer.model_dump(exclude_defaults=True)
    values = {key: _quoted(value) if isinstance(value, str) else value for key, value in given.items()}
    return f"{{{', '.join(f'{key}: {value}' for key, value in values.items())}}}"


def _policy(root: Path, metadata: Metadata, kind: str) -> str:
    if kind != SEGMENTATION:
        check_kind(root, metadata, has_logits=kind != REGRESSION)
    ours = shipped_folder("bundles") / _OUR_POLICIES.get(metadata.name, "") / "policy.yaml"
    if ready := next((file for file in (root / "policy.yaml", ours) if file.is_file()), None):
        return _ready_policy(ready.read_text(encoding="utf-8-sig"))
    if kind == REGRESSION:
        return _filled("regression_policy.yaml", outputs=_outputs(metadata))
    classes = metadata.own_classes
    postprocessing = _postprocessing(root)
    if kind == SEGMENTATION:
        return _segmentation_policy(metadata, postprocessing)
    stated = metadata.conformal.task
    is_multilabel = stated == "multilabel" if stated else '"sigmoid": true' in postprocessing and len(classes) > 1
    guess = "multilabel  # a guess, since the postprocessing has a sigmoid" if is_multilabel else "multiclass"
    names = f"[{', '.join(map(_quoted, classes))}]"
    wanted = classes if is_multilabel else _diseases(classes)
    return _filled(
        "policy.yaml",
        task=stated or guess,
        per_class=_PER_CLASS if wanted and len(classes) <= 2 and not is_multilabel else "",
        classes=f"classes: {names}" if len(classes) > 1 or is_multilabel else f"# classes: {_lacking(classes)}",
        findings=_findings(classes, wanted),
    )


def _ready_policy(text: str) -> str:
    """Under a heading that explains the keys that it uses."""
    meanings = {"alpha": _MEANINGS["alpha"], "groups": _MEANINGS["groups"]}
    meanings |= {key: meaning for key, meaning in _MEANINGS.items() if f"{key}:" in text}
    keys = "\n".join(f"#   {key:<17} {meaning}" for key, meaning in meanings.items())
    return _filled("ready_policy.yaml", keys=keys, policy=text)


def _postprocessing(root: Path) -> str:
    """As JSON. MONAI takes seconds to import, so it is asked only if the config has macros to expand."""
    file = inference_file(root)
    try:
        config = (json.loads if file.suffix == ".json" else yaml.safe_load)(file.read_text(encoding="utf-8"))
        if not isinstance(config, dict):
            raise ValueError("it must map names to components")
        if _MACRO.search(json.dumps(config, default=str)):
            from monai_conformal.models.config import read_inference_config

            config = read_inference_config(root)
        return json.dumps(config.get("postprocessing"), default=str)
    except (KeyError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"The inference config of {root} could not be read: {error}") from None


def _segmentation_policy(metadata: Metadata, postprocessing: str) -> str:
    structures = without_background(metadata.own_classes)
    has_background = len(structures) < len(metadata.own_classes)
    activation, doubt = "# activation: softmax  # the default if the network has a channel for the background", ""
    if '"softmax": true' in postprocessing or '"argmax": true' in postprocessing:
        activation = "activation: softmax"
        if structures and not has_background:
            doubt = '  # CHECK THIS: channel 0 of a softmax is the background. Name it "background" in the metadata'
    elif '"sigmoid": true' in postprocessing:
        activation = "activation: sigmoid"
        if has_background:
            doubt = "  # CHECK THIS: the metadata calls the first channel the background, which a sigmoid does not need"
        elif len(structures) > 1:
            doubt = "  # CHECK THIS: if structures overlap, give each its `values` in the label map"
    entries = list(map(_quoted, structures))
    if set(map(comparable, structures)) == _BRATS.keys():
        doubt = "  # CHECK THIS: in these masks 1 is the necrotic core, 2 the edema and 4 the enhancing tumor"
        entries = [f"{{name: {_quoted(name)}, values: {_BRATS[comparable(name)]}}}" for name in structures]
    classes = "\n  - ".join([f"classes:{doubt}", *entries])
    return _filled(
        "segmentation_policy.yaml",
        classes=classes if entries else f"# classes: {_lacking(())}",
        activation=activation,
        findings=_findings(structures),
        modality=_modality(metadata),
        reading="" if _takes_volumes(metadata) else _FOR_IMAGES,
    )


def _modality(metadata: Metadata) -> str:
    """As an example for a selection."""
    if stated := metadata.conformal.selection.modality:
        return f"[{', '.join(map(_quoted, stated))}]"
    usual = "[CT, MR]" if _takes_volumes(metadata) else "[CR, DX]"
    return _MODALITIES.get(comparable(str(metadata.described("inputs", "modality"))), usual)


def _takes_volumes(metadata: Metadata) -> bool:
    return settings_of(metadata, None).input.kind == "volume"


def _outputs(metadata: Metadata) -> str:
    if metadata.own_outputs or metadata.described("outputs", "num_channels") in (1, None):
        return f"outputs: [{', '.join(metadata.own_outputs or ['pred'])}]"
    return "# outputs: [pred, sigma]  # FILL THIS IN: the bundle's metadata does not say which output is which"


def _diseases(classes: tuple[str, ...]) -> tuple[str, ...]:
    """The classes to rule in or out, where the names tell which one means that nothing is there."""
    healthy = [name for name in classes if _HEALTHY.fullmatch(comparable(name))]
    if len(classes) == 1:  # a single output scores its finding
        return () if healthy or _NO_DISEASE.fullmatch(classes[0].lower()) else classes
    if not healthy and len(classes) == 2:
        healthy = [name for name, other in (classes, classes[::-1]) if denies(name, other)]
    return tuple(name for name in classes if name not in healthy) if len(healthy) == 1 else ()


def _findings(classes: tuple[str, ...], wanted: tuple[str, ...] = ()) -> str:
    """A finding for each wanted class, or else an example. Labels that a policy leaves implied would have no ppv."""
    if wanted:
        return "\n".join(["findings:", *(line for name in wanted for line in _finding(_quoted(name), name, 0.1))])
    example = _finding("my_finding", classes[-1] if classes else "second", 0.05)
    return "\n".join(f"#{line}" for line in ["findings:", *example])


def _finding(key: str, member: str, rate: float) -> list[str]:
    settings = [f"classes: [{_quoted(member)}]", f"miss_rate: {rate}", f"false_alarm_rate: {rate}", "ppv: 0.5"]
    return [f"  {key}:", *(f"    {line}" for line in settings)]


def _lacking(classes: tuple[str, ...]) -> str:
    if classes:
        return f"[other, {_quoted(classes[0])}]  # the network's single output is the score of the second class"
    return "[first, second]  # FILL THIS IN: the bundle's metadata does not name its outputs"


def _filled(name: str, **values: str) -> str:
    return Template((_TEMPLATES / name).read_text(encoding="utf-8")).substitute(values)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())
