"""What our transforms and handlers add to a MONAI workflow with DenseNet121.

Two whole runs differ by more than 2% from noise alone. So the network is timed by itself, and what it gave is replayed
in the workflows.
"""

from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.transforms import Activationsd, Compose

from monai_conformal.handlers import CalibrationSaver, ReportSaver
from monai_conformal.models.model import Model
from monai_conformal.transforms import ConformalDecisiond, ReadDemographicsd
from scripts.bench.films import make_densenet_bundle, stock_preprocessing, write_films
from scripts.bench.harness import Row, duration, interleaved, timed

COUNT, BATCH = 32, 8


def workflow(cases, outputs, before=(), after=(), handlers=()):
    replayed = cycle(outputs)
    evaluator = SupervisedEvaluator(
        "cpu",
        DataLoader(Dataset(cases, Compose([*before, stock_preprocessing()])), batch_size=BATCH),
        torch.nn.Identity(),
        inferer=lambda *_: next(replayed),
        postprocessing=Compose([*after, Activationsd("pred", softmax=True)]),
        val_handlers=list(handlers),
    )
    return timed(lambda: evaluator.run() or torch.stack([case["pred"] for case in evaluator.state.output]))


def run():
    with TemporaryDirectory() as name, torch.no_grad():
        folder = Path(name)
        model = Model(make_densenet_bundle(folder / "bundle"), "cpu")
        cases = [{"image": str(file), "label": n % 5} for n, file in enumerate(write_films(folder, COUNT, 1024))]
        batches = [batch["image"] for batch in DataLoader(Dataset(cases, stock_preprocessing()), batch_size=BATCH)]
        network, answers = interleaved({"": timed(lambda: list(map(model.network, batches)))}, 2)
        selection = {"modality": "CR", "attributes": {"PhotometricInterpretation": "MONOCHROME2"}}
        outputs, read = answers[""], [ReadDemographicsd(selection=selection)]
        decide = [ConformalDecisiond(calibration=model.calibration_file, model=model.fingerprint, scores="logits")]
        calibrate = CalibrationSaver({"alpha": 0.2}, folder / "c.json", model.classes, model.fingerprint, "logits")
        report = ReportSaver(folder / "reports", model.calibration_file, model.name, model.version)
        ours = {
            "calibrating": workflow(cases, outputs, read, handlers=[calibrate]),
            "deciding": workflow(cases, outputs, read, decide),
            "deciding, and writing each study's SR and picture": workflow(cases, outputs, read, decide, [report]),
        }
        seconds, answers = interleaved({"stock": workflow(cases, outputs), **ours}, 11)
    stock = (network[""] + seconds["stock"]) / COUNT
    for work in ours:
        assert torch.equal(answers[work], answers["stock"])
        added = (seconds[work] - seconds["stock"]) / COUNT
        yield Row(
            f"a DenseNet121 workflow on the CPU, per 1024×1024 image: {work}",
            duration(stock + added),
            f"without ours: {duration(stock)}",
            f"{added / stock:+.1%}",
            "under 2% more",
            added < 0.02 * stock,
        )
