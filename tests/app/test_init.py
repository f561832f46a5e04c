"""Whatever policy `init` writes, a rule-in is to be right at least half of the time."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from monai_conformal.app.init import write_starting_files
from monai_conformal.errors import InputError
from monai_conformal.models.bundle import inference_file
from monai_conformal.node.config import read_config
from monai_conformal.tasks import as_policy
from tests.foreign_bundles import make_foreign

CLASSES = ["no", "a: b # c", "1.50", '"é$x"']
BRATS = ["Tumor core", "Whole tumor", "Enhancing tumor"]


@pytest.mark.parametrize("bundle", ["chest_xray", "skin_lesion"])
def test_the_shipped_policies_promise_a_predictive_value(tmp_path, bundle):
    write_starting_files(bundle, tmp_path)
    assert {finding.ppv for finding in as_policy(tmp_path / "policy.yaml").findings.values()} == {0.5}


def test_each_label_of_a_multilabel_model_becomes_a_finding(tmp_path):
    write_starting_files(str(make_foreign(tmp_path / "theirs", "jpeg_sigmoids_no_run", CLASSES)), tmp_path)
    findings = as_policy(tmp_path / "policy.yaml").findings
    assert {name: finding.classes for name, finding in findings.items()} == {name: (name,) for name in CLASSES}
    assert {(one.miss_rate, one.false_alarm_rate, one.ppv) for one in findings.values()} == {(0.1, 0.1, 0.5)}


def test_the_example_finding_loads_once_its_comment_marks_are_gone(tmp_path):
    write_starting_files(str(make_foreign(tmp_path / "theirs", classes=CLASSES)), tmp_path)
    policy = tmp_path / "policy.yaml"
    assert not as_policy(policy).findings
    text = policy.read_text(encoding="utf-8")
    example = re.search(r"^#findings:\n(#.*\n)+", text, re.M)[0]
    policy.write_text(text.replace(example, re.sub(r"(?m)^#", "", example)), encoding="utf-8")
    [finding] = as_policy(policy).findings.values()
    assert (finding.classes, finding.ppv) == ((CLASSES[-1],), 0.5)


@pytest.mark.parametrize(
    ("names", "step", "activation", "structures"),
    [
        (["Background", *CLASSES], {"argmax": True}, "softmax", dict.fromkeys(CLASSES, ())),
        (["lesion"], {"sigmoid": True}, "sigmoid", {"lesion": ()}),
        (BRATS, {"sigmoid": True}, "sigmoid", dict(zip(BRATS, [(1, 4), (1, 2, 4), (4,)], strict=True))),
        ([], {}, None, {}),
    ],
)
def test_a_segmentation_gets_its_structures_and_activation(tmp_path, names, step, activation, structures):
    (configs := tmp_path / "theirs/configs").mkdir(parents=True)
    output = {"format": "segmentation", "channel_def": dict(enumerate(names))}
    formats = {"inputs": {"image": {"modality": "MRI"}}, "outputs": {"pred": output}}
    (configs / "metadata.json").write_text(json.dumps({"network_data_format": formats}))
    (configs / "inference.json").write_text(json.dumps({"postprocessing": {"transforms": [step]}}))
    assert "column `mask`" in write_starting_files(str(configs.parent), tmp_path)
    policy = as_policy(tmp_path / "policy.yaml")
    assert (policy.activation, {entry.name: entry.values for entry in policy.classes}) == (activation, structures)
    assert "select: {modality: MR}" in (tmp_path / "node.yaml").read_text()


@pytest.mark.parametrize(
    ("classes", "findings"),
    [
        (["Normal", "edema", "effusion"], ["edema", "effusion"]),
        (["effusion", "no_effusion"], ["effusion"]),
        (["normal", "benign", "malignant"], []),
    ],
)
def test_the_classes_beside_a_healthy_one_become_findings(tmp_path, classes, findings):
    write_starting_files(str(make_foreign(tmp_path / "theirs", classes=classes)), tmp_path)
    assert list(as_policy(tmp_path / "policy.yaml").findings) == findings


@pytest.mark.parametrize(
    ("pacs", "keys"),
    [
        ("MY #PACS@127.0.0.1:4242", {"ae_title": "MY #PACS", "host": "127.0.0.1", "port": 4242}),
        ("A@[::1]:104", {"ae_title": "A", "host": "::1", "port": 104}),
        ("http://127.0.0.1:8042/dicom-web", {"name": "pacs", "url": "http://127.0.0.1:8042/dicom-web"}),
    ],
)
def test_the_pacs_becomes_the_destination(tmp_path, pacs, keys):
    write_starting_files("chest_xray", tmp_path, pacs)
    [destination] = read_config(tmp_path / "node.yaml").destinations
    assert destination.model_dump(exclude_defaults=True) == keys


@pytest.mark.parametrize("pacs", ["", "127.0.0.1:4242", "A@127.0.0.1:99999", "A@a b:1", "ftp://127.0.0.1"])
def test_a_bad_address_leaves_no_file(tmp_path, pacs):
    with pytest.raises(InputError, match="--pacs"):
        write_starting_files("chest_xray", tmp_path, pacs)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("foreign", [False, True])
def test_init_imports_neither_torch_nor_monai(tmp_path, foreign):
    bundle = make_foreign(tmp_path / "theirs", classes=CLASSES) if foreign else "chest_xray"
    command = [sys.executable, "-X", "importtime", "-m", "monai_conformal", "init", bundle, "--out", tmp_path]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stderr.splitlines()
    assert {line.split("|")[-1].strip() for line in lines} & {"pydantic", "torch", "monai"} == {"pydantic"}


def test_a_macro_in_the_postprocessing_is_expanded(tmp_path):
    root = make_foreign(tmp_path / "theirs", "jpeg_sigmoids_no_run", CLASSES)
    file = inference_file(root)
    config = yaml.safe_load(file.read_text())
    file.write_text(json.dumps(config | {"elsewhere": config["postprocessing"], "postprocessing": "%elsewhere"}))
    write_starting_files(str(root), tmp_path)
    assert as_policy(tmp_path / "policy.yaml").task == "multilabel"


@pytest.mark.parametrize(("shape", "modality"), [([96, 96, 96], "[CT, MR]"), ([96, 96], "[CR, DX]")])
def test_a_segmentation_is_offered_only_settings_that_fit_its_input(tmp_path, shape, modality):
    (configs := tmp_path / "theirs/configs").mkdir(parents=True)
    output = {"format": "segmentation", "channel_def": {0: "background", 1: "spleen"}}
    formats = {"inputs": {"image": {"spatial_shape": shape}}, "outputs": {"pred": output}}
    (configs / "metadata.json").write_text(json.dumps({"network_data_format": formats}))
    (configs / "inference.json").write_text("{}")
    write_starting_files(str(configs.parent), tmp_path)
    policy, node = ((tmp_path / name).read_text() for name in ("policy.yaml", "node.yaml"))
    assert f"modality: {modality}" in policy
    assert f"modality: {modality}" in node
    assert ("loader:" in policy) == ("input:" in policy) == (len(shape) == 2)
    assert as_policy(tmp_path / "policy.yaml").class_names == ("spleen",)


def test_a_bundles_own_selection_and_keys_are_the_ones_shown(tmp_path):
    assert "--modality MR " in write_starting_files("hippocampus", tmp_path, "PACS@127.0.0.1:1")
    assert 'select: {modality: ["MR"]}' in (tmp_path / "node.yaml").read_text()
    assert re.findall(r"^#   (\w+)", (tmp_path / "policy.yaml").read_text(), re.M) == ["alpha", "groups", "accept"]


@pytest.mark.parametrize(
    ("classes", "findings", "per_class"),
    [
        (["effusion"], ["effusion"], True),
        (["normal", "abnormal"], ["abnormal"], True),
        (["normal", "edema", "effusion"], ["edema", "effusion"], False),
        *[([name], [], False) for name in ("Normal", "no effusion", "0", "probability")],
    ],
)
def test_a_binary_model_gets_its_finding_and_coverage_of_both_classes(tmp_path, classes, findings, per_class):
    steps = write_starting_files(str(make_foreign(tmp_path / "theirs", classes=classes)), tmp_path)
    policy = as_policy(tmp_path / "policy.yaml")
    assert (list(policy.findings), policy.per_class) == (findings, per_class)
    assert re.findall(r"(?m)^  monai-conformal (\w+)", steps) == ["infer", "calibrate", "evaluate", "check", "serve"]
