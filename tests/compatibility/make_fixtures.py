"""Write this release's stored formats into a new folder, from constructed data.

    python -m tests.compatibility.make_fixtures tests/compatibility/v4

A folder is never made again: it stands for the files that users have.
"""

import csv
import json
import multiprocessing
import os
import shutil
import socket
import sys
import tarfile
import threading
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from pydicom import Dataset, FileMetaDataset, uid
from safetensors.torch import save_file

from monai_conformal.cli import main
from monai_conformal.dicom.pixels import load_pixels
from monai_conformal.node.config import read_config
from monai_conformal.node.receive.intake import Intake
from monai_conformal.node.service import running_node
from monai_conformal.node.store.spool import Spool
from monai_conformal.node.work.reporter import Reporter
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.web.users import add_user
from tests.mask_bundles import make_mask_bundle
from tests.node import segmenting
from tests.node.peers import eventually, longest_waiting
from tests.volumes import saved

CLASSES, SIZE = ["effusion", "other", "no_finding"], 4
STUDIES = {"undelivered": 1001, "pending": 1002, "enqueued": 1003, "waiting": 1004}
LONG_AGO = 1_735_732_800  # no machine's clock is before it, so the waiting study is quiet everywhere

TEXTS = {
    "policy.yaml": """\
method: gaps
alpha: 10%
outlier_rate: 0.02
groups:
  - sex
  - {attribute: age, bins: [50]}
classes:
  - {name: effusion, title: Pleural effusion, code: {scheme: SCT, value: "60046008", meaning: Pleural effusion}}
  - other
  - no_finding
findings:
  effusion: {classes: effusion, miss_rate: 0.1, false_alarm_rate: 0.1}
  abnormal: {classes: [effusion, other], miss_rate: 0.15, false_alarm_rate: 0.1}
""",
    "gate-batch.yaml": "mode: batch\nfdr: 0.2\ngroups: [sex]\n",
    "gate-stream.yaml": "mode: stream\nfdr: 0.2\nconfidence: 0.9\npredictor: logistic\n",
    "bundle/gate.yaml": "mode: stream\nfdr: 0.25\nlabeler: none\nfindings: {effusion: [], abnormal: []}\n",
    "node.yaml": """\
listen: {port: 0}
storage: storage
quiet_seconds: 1
retention: {days: forever}
monitoring: {label_share: 100%}
web: {users: users.yaml, port: 0}
models:
  - {bundle: bundle, drafter: top_class, gate: bundle}
destinations:
  - {ae_title: PACS, host: 127.0.0.1, port: PACS_PORT}
""",
}
METADATA = {
    "name": "tiny",
    "version": "1.0.0",
    "conformal": {"classes": CLASSES, "calibration": "models/calibration.json", "selection": {"modality": "CR"}},
}
INFERENCE = {
    "imports": ["$from safetensors.torch import load_file"],
    "bundle_root": ".",
    "preprocessing": {
        "_target_": "Compose",
        "transforms": [
            {"_target_": "monai_conformal.transforms.LoadDicomd", "keys": "image", "size": SIZE, "channels": 1}
        ],
    },
    "network": {
        "_target_": "monai.networks.nets.FullyConnectedNet",
        "in_channels": SIZE**2,
        "out_channels": len(CLASSES),
        "hidden_channels": [],
    },
    "initialize": ["$@network.load_state_dict(load_file(@bundle_root + '/models/model.safetensors'))"],
}

# The folder tasks/ has what is not a classifier with one label per case.
TASK_TEXTS = {
    "findings.yaml": """\
alpha: 0.1
groups: [sex]
findings:
  effusion: {classes: effusion, miss_rate: 0.1, false_alarm_rate: 0.1, ppv: 0.5}
  abnormal: {classes: [effusion, other], miss_rate: 0.15, false_alarm_rate: 0.1, npv: 0.6}
""",
    "regression.yaml": """\
task: regression
alpha: 0.1
unit: mo
outputs: [pred, sigma]
groups: [sex]
findings:
  older: {above: 120, miss_rate: 0.1, false_alarm_rate: 0.1}
""",
    "segmentation.yaml": """\
task: segmentation
alpha: 0.1
classes: [body, spot]
accept: {dice: 0.7, fdr: 0.2}
model: {selection: {modality: CT}}
findings:
  spot: {miss_rate: 0.1, false_alarm_rate: 0.1}
""",
    "writer.yaml": "fdr: 0.2\nconfidence: on_average\nlabeler: none\n",
    "writer/scripts/network.py": """\
import torch


class Writer(torch.nn.Module):
    def forward(self, images):
        return {"draft": ["A constructed image."], "score": images[:, 0, 1, 1]}
""",
    "node.yaml": """\
listen: {port: 0}
storage: storage
quiet_seconds: 1
retention: {days: forever}
monitoring: {label_share: 100%}
web: {users: ../users.yaml, port: 0}
models:
  - {name: findings, bundle: ../bundle, calibration: findings.json}
  - {name: regression, bundle: regression, calibration: regression.json}
  - {name: segmentation, bundle: segmentation, calibration: segmentation.json}
  - {name: writer, drafter: writer, gate: writer.json}
""",
}


def run(line):
    try:
        main(line.split())
    except SystemExit as stop:
        if stop.code:
            raise


def read_rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def image(number, folder):
    rows, columns = np.mgrid[:32, :32]
    pixels = 60 * rows + 20 * columns + np.random.default_rng(number).integers(0, 1500, (32, 32))
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(pixels.astype(np.uint16), "MONOCHROME2", 12)
    dataset.SOPClassUID, dataset.Modality = uid.ComputedRadiographyImageStorage, "CR"
    dataset.StudyInstanceUID = f"2.25.{number + 1}"
    dataset.SeriesInstanceUID, dataset.SOPInstanceUID = f"2.25.{number + 1}1000", f"2.25.{number + 1}2000"
    dataset.PatientID, dataset.PatientName = f"P{number}", f"Constructed^{number}"
    dataset.PatientSex, dataset.PatientAge = "FM"[number % 2], ("040Y", "070Y")[number // 2 % 2]
    dataset.StudyDate, dataset.StudyTime = "20200101", "120000"
    folder.mkdir(exist_ok=True)
    dataset.save_as(file := folder / f"{number}.dcm", enforce_file_format=True)
    return file


def write_texts(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def write_configs(bundle, **configs):
    write_texts({f"{bundle}/configs/{name}.json": json.dumps(one, indent=2) + "\n" for name, one in configs.items()})


def save_weights(bundle, weight, bias):
    Path(bundle, "models").mkdir()
    state = {"output.weight": torch.tensor(weight).float(), "output.bias": torch.tensor(bias).float()}
    save_file(state, f"{bundle}/models/model.safetensors")


def make_bundle(scratch, random):
    """Each case is labelled by a draw from the network's own softmax."""
    write_configs("bundle", metadata=METADATA, inference=INFERENCE)
    files = [image(number, scratch / "images") for number in range(640)]
    pixels = np.stack([load_pixels(file, SIZE).ravel() for file in files])
    weight = random.normal(size=(len(CLASSES), SIZE**2))
    weight *= 3 / (pixels @ weight.T).std(axis=0)[:, None]
    save_weights("bundle", weight, bias := -weight @ pixels.mean(axis=0))
    logits = pixels @ weight.T + bias
    truths = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    labels = [{"id": file.name, "label": CLASSES[truth]} for file, truth in zip(files, truths, strict=True)]
    write_rows(scratch / "fitting.csv", labels[:320])
    write_rows(scratch / "gating.csv", labels[320:])

    images = f"{scratch}/images --bundle bundle"
    run(f"fit-outliers {images} --out bundle/models/outliers.safetensors")
    run(f"infer {images} --labels {scratch}/fitting.csv --out {scratch}/scores.csv")
    run(f"calibrate {scratch}/scores.csv --policy policy.yaml --out bundle/models/calibration.json")
    run(f"draft {images} --drafter top_class --labels {scratch}/gating.csv --out {scratch}/drafts.csv")
    run(f"gate calibrate {scratch}/drafts.csv --policy bundle/gate.yaml --out bundle/models/gate.json")


def make_decisions(scratch, random):
    """The last three rows are an outlier, a patient of unknown sex and a case without scores."""
    model = read_rows(scratch / "scores.csv")[0]["model"]
    rows = [
        {"id": f"{number:03}", "sex": "FM"[number % 2], "age": 20 + 2 * number, "model": model, "outlier_score": 1}
        | {f"logit_{name}": round(3 * random.normal(), 3) for name in CLASSES}
        for number in range(36)
    ]
    rows[-3]["outlier_score"], rows[-2]["sex"], rows[-1]["logit_other"] = 50, "", ""
    write_rows("scores.csv", rows)
    run("predict scores.csv --calibration bundle/models/calibration.json --out decisions.jsonl")


def make_gates(scratch, random):
    reports = ["The lungs are clear.", "Small left pleural effusion.", "The heart is enlarged.", "Right pneumothorax."]

    def draft(number):
        text, sureness = reports[number % 4], round(random.random(), 3)
        reference, sample = (text if random.random() < 0.2 + sureness else reports[number % 4 - 1] for _ in range(2))
        told = {"id": f"d{number}", "sex": "FM"[number // 4 % 2], "draft": text, "sample_1": sample}
        return told | {"feature_sureness": sureness, "reference": reference}

    write_rows(scratch / "referenced.csv", [draft(number) for number in range(500)])
    write_rows("drafts.csv", [draft(number) | {"reference": ""} for number in range(500, 600)])
    for mode in ("batch", "stream"):
        run(f"gate calibrate {scratch}/referenced.csv --policy gate-{mode}.yaml --out gate-{mode}.json")
        run(f"gate apply drafts.csv --gate gate-{mode}.json --out releases-{mode}.jsonl")


def make_reports(scratch):
    for number in STUDIES.values():
        image(number, scratch / "studies")
    run(f"report {scratch}/studies --bundle bundle --drafter top_class --gate bundle --out {scratch}/reports")
    shutil.copytree(scratch / "reports", "reports", ignore=shutil.ignore_patterns("*.dcm"))


def calibrate_task(name, images, bundle, labels, scratch):
    """Keeps a few rows of the score table, with their decisions."""
    write_rows(given := scratch / f"{name}-labels.csv", labels)
    run(f"infer {images} --bundle {bundle} --policy {name}.yaml --labels {given} --out {scratch}/{name}.csv")
    run(f"calibrate {scratch}/{name}.csv --policy {name}.yaml --out {name}.json")
    rows = read_rows(scratch / f"{name}.csv")[:6]
    write_rows(f"{name}.csv", [row | {"file": Path(row["file"]).name} for row in rows])
    run(f"predict {name}.csv --calibration {name}.json --out {name}.jsonl")


def make_findings(scratch, random):
    def answers(row):
        effusion = int(row["label"] == "effusion") if random.random() < 0.9 else ""
        return {"id": row["id"], "label_effusion": effusion, "label_abnormal": int(row["label"] != "no_finding")}

    labels = list(map(answers, read_rows(scratch / "fitting.csv")))
    calibrate_task("findings", scratch / "images", "../bundle", labels, scratch)


def make_regression(scratch, random):
    conformal = {"task": "regression", "selection": {"modality": "CR"}}
    inference = INFERENCE | {"network": INFERENCE["network"] | {"out_channels": 2}}
    write_configs("regression", metadata=METADATA | {"name": "age", "conformal": conformal}, inference=inference)
    files = sorted((scratch / "images").iterdir())[:120]
    pixels, weight = np.stack([load_pixels(file, SIZE).ravel() for file in files]), random.normal(size=SIZE**2)
    weight *= 30 / (pixels @ weight).std()
    bias = 120 - weight @ pixels.mean(axis=0)
    save_weights("regression", np.outer([1, 0], weight), [bias, 8])
    ages = pixels @ weight + bias + random.normal(0, 8, len(files))
    labels = [{"id": file.name, "label": round(age)} for file, age in zip(files, ages, strict=True)]
    calibrate_task("regression", scratch / "images", "regression", labels, scratch)


def make_segmentation(scratch, random):
    make_mask_bundle("segmentation")
    labels = []
    for number in range(1, 49):
        values, truth = segmenting.scan(number, has_spot=number % 4 > 0)
        saved(segmenting.study(number, values=values), scratch / "scans")
        labels.append({"id": f"ACC{number}", "mask": segmenting.true_mask(scratch / f"{number}.nii.gz", truth).name})
    calibrate_task("segmentation", scratch / "scans", "segmentation", labels, scratch)


def make_writer(scratch, random):
    """A draft is more often good the higher it scores."""
    metadata = {"name": "writer", "version": "1", "conformal": {"selection": {"modality": "CR"}}}
    inference = {"preprocessing": INFERENCE["preprocessing"], "network": {"_target_": "scripts.network.Writer"}}
    write_configs("writer", metadata=metadata, inference=inference)
    files = sorted((scratch / "images").iterdir(), key=lambda file: load_pixels(file, SIZE).ravel()[SIZE + 1])[::4]
    labels = [{"id": file.name, "aligned": int(random.random() < 0.3 + n / 160)} for n, file in enumerate(files)]
    write_rows(scratch / "aligned.csv", labels)
    run(f"draft {scratch}/images --drafter writer --labels {scratch}/aligned.csv --out {scratch}/written.csv")
    run(f"gate calibrate {scratch}/written.csv --policy writer.yaml --out writer.json")
    write_rows("writer.csv", read_rows(scratch / "written.csv")[:12])
    run("gate apply writer.csv --gate writer.json --out writer.jsonl")


def serve_tasks(scratch):
    """A node reports a radiograph and a CT series, and gets their labels."""
    hide_machine()
    values, truth = segmenting.scan(99)
    files = [image(1001, scratch / "served"), *saved(segmenting.study(99, values=values), scratch / "served")]
    config = read_config(Path("node.yaml"))
    with running_node(config, open_scorers(config.models)) as node:
        intake = Intake(node.ledger, Spool(config.storage), lambda: None)
        for file in files:
            intake(Path(shutil.copy(file, intake.spool.incoming)), "MODALITY")
        eventually(node.is_idle)
    for model, row in {
        "findings": {"id": "2.25.1002", "label_effusion": "yes", "label_abnormal": "yes"},
        "regression": {"id": "2.25.1002", "label": 130},
        "segmentation": {"id": "ACC99", "mask": segmenting.true_mask(scratch / "99.nii.gz", truth).name},
    }.items():
        write_rows(scratch / "truth.csv", [row])
        run(f"labels import {scratch}/truth.csv --model {model} --config node.yaml")


def hide_machine():
    clock, offset = time.time, time.time() - LONG_AGO
    time.time = lambda: clock() - offset
    socket.gethostname = lambda: "node"


def die_at_work(scratch):
    """A node whose PACS is down reports one study, and is killed while it scores the next."""
    hide_machine()
    stuck = threading.Event()
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        Path("running.yaml").write_text(TEXTS["node.yaml"].replace("PACS_PORT", str(down.getsockname()[1])))
        config = read_config(Path("running.yaml"))
        Path("running.yaml").unlink()
        with running_node(config, open_scorers(config.models)) as node:
            intake = Intake(node.ledger, Spool(config.storage), lambda: None)

            def arrive(name, until):
                intake(Path(shutil.copy(scratch / f"studies/{STUDIES[name]}.dcm", intake.spool.incoming)), "MODALITY")
                while not until():
                    time.sleep(0.05)

            arrive("undelivered", until=lambda: not node.ledger.unfinished_studies())
            time.sleep(2)  # for the drift watch and a first try at delivery
            Reporter._score = lambda *_: (stuck.set(), time.sleep(600))
            arrive("pending", until=stuck.is_set)
            arrive("enqueued", until=lambda: not longest_waiting(node.ledger))
            arrive("waiting", until=lambda: True)
            os._exit(0)


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=LONG_AGO, deep=False)


def make_storage(node, scratch):
    process = multiprocessing.get_context("spawn").Process(target=node, args=[scratch])
    process.start()
    process.join()
    assert process.exitcode == 0
    with tarfile.open("storage.tar.xz", "w:xz") as archive:  # as it was left, with its write-ahead log
        archive.add("storage", filter=without_owner)
    shutil.rmtree("storage")


if __name__ == "__main__":
    (out := Path(sys.argv[1])).mkdir()
    with TemporaryDirectory() as folder, chdir(out):
        write_texts(TEXTS)
        for make in (make_bundle, make_decisions, make_gates):
            make(Path(folder), np.random.default_rng(0))
        make_reports(Path(folder))
        add_user(Path("users.yaml"), "correct horse battery", login="jane", roles="admin")
        make_storage(die_at_work, Path(folder))
        Path("tasks").mkdir()
        with chdir("tasks"):
            write_texts(TASK_TEXTS)
            for make in (make_findings, make_regression, make_segmentation, make_writer):
                make(Path(folder), np.random.default_rng(0))
            make_storage(serve_tasks, Path(folder))
