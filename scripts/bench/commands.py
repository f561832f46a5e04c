"""The gate's, the audit's and the tables' commands, on a small and a large input. Processor time, without imports."""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from scipy.special import expit
from typer.main import get_command

import monai_conformal as mc
from monai_conformal.cli import app
from monai_conformal.tasks.mask_inputs import evidence_columns, label_cells, label_columns
from monai_conformal.tasks.voxels import LogitMaps, reduced
from scripts.bench.harness import Row, duration
from tests.scores import CLASSES, MALIGNANT, simulated

SPLITS = 10  # a tenth of the default
NORMAL = [
    "The lungs are clear",
    "There is no focal consolidation, pleural effusion or pneumothorax",
    "The heart and mediastinum are within normal limits",
    "No acute bony abnormality is seen",
    "Pulmonary vascularity is unremarkable",
    "Mild degenerative changes of the thoracic spine",
]
FOUND = ["pleural effusion", "opacity, possibly pneumonia", "nodule", "pneumothorax", "band of atelectasis"]


def reports(count, seed):
    """Five sentences each. As in real reports, most sentences recur, and about one a report is new."""
    random = np.random.default_rng(seed)

    def report():
        size, side = f"{random.uniform(1, 99):.3f} mm", random.choice(["left", "right"])
        found = f"There is a {size} {side} {random.choice(FOUND)} since the prior study"
        own = found if random.random() < 0.3 else f"A granuloma of {size} in the {side} upper lobe is unchanged"
        return ". ".join([*random.permutation(NORMAL)[:4], own]) + "."

    return [report() for _ in range(count)]


def people(count):
    return pd.DataFrame({"id": range(count), "patient_id": range(count), "sex": np.resize(["F", "M"], count)})


def drafts(count, seed):
    columns = ("draft", "reference", "sample_1", "sample_2")
    return people(count).assign(**{name: reports(count, [seed, n]) for n, name in enumerate(columns)})


def classes(count, seed):
    logits, labels = simulated(count, seed)
    outputs = {f"logit_{name}": own for name, own in zip(CLASSES, logits.round(5).T, strict=True)}
    return people(count).assign(label=np.array(CLASSES)[labels], **outputs)


def findings(count, seed):
    random, names = np.random.default_rng(seed), np.array([f"f{n}" for n in range(14)])
    has = random.random((count, len(names))) < 0.1
    probabilities = expit(random.normal(size=has.shape) + 2 * has - 2).round(6)
    outputs = {f"prob_{name}": own for name, own in zip(names, probabilities.T, strict=True)}
    return people(count).assign(label=["|".join(names[own]) or "No Finding" for own in has], **outputs)


def ages(count, seed):
    random = np.random.default_rng(seed)
    months = random.uniform(10, 220, count).round()
    return people(count).assign(label=months, pred=(months + random.normal(0, 8, count)).round(2))


def masks(count, seed):
    """200 different discs, repeated."""
    random, distance = np.random.default_rng(seed), np.hypot(*np.mgrid[-8:8, -8:8])
    discs = [distance < random.uniform(2, 6) for _ in range(200)]
    logits = (random.uniform(1, 5) * np.stack([~disc, disc]) + random.normal(size=(2, 16, 16)) for disc in discs)
    rows = [
        reduced(LogitMaps(own.astype(np.float32), 1, True), [disc]) for own, disc in zip(logits, discs, strict=True)
    ]
    cells = [[*one.evidence, *label_cells(one.label)] for one in rows]
    columns = [*evidence_columns(["lesion"]), *label_columns(["lesion"])]
    return people(count).join(pd.DataFrame([cells[n % len(cells)] for n in range(count)], columns=columns))


@dataclass(frozen=True)
class Kind:
    name: str
    table: Callable
    policy: dict
    sizes: tuple[int, int]
    audited: bool = False


BY_SEX = {"alpha": 0.1, "groups": ["sex"]}
PREDICTIVE = {"malignant": MALIGNANT["malignant"] | {"ppv": 0.8, "npv": 0.9}}
GRADES = {"task": "ordinal", "classes": CLASSES}
AGE = {"task": "regression", "unit": "mo", "quantity": {"name": "bone_age"}}
SCORES = [
    Kind("multi-class", classes, BY_SEX | {"findings": MALIGNANT}, (500, 20_000), audited=True),
    Kind("RAPS, tuned", classes, BY_SEX | {"method": "raps", "raps_lambda": "auto"}, (500, 20_000)),
    Kind("per class", classes, BY_SEX | {"per_class": True}, (500, 20_000)),
    Kind("PPV and NPV", classes, BY_SEX | {"findings": PREDICTIVE}, (500, 20_000)),
    Kind("ordinal", classes, BY_SEX | GRADES, (500, 20_000), audited=True),
    Kind("14 labels", findings, BY_SEX | {"task": "multilabel"}, (500, 20_000), audited=True),
    Kind("regression", ages, BY_SEX | AGE, (500, 20_000), audited=True),
    Kind("masks", masks, BY_SEX | {"task": "segmentation", "classes": ["lesion"]}, (200, 2000), audited=True),
]
GATES = [
    Kind("batch", drafts, {"mode": "batch", "fdr": 0.3}, (200, 2000), audited=True),
    Kind("stream", drafts, {"mode": "stream", "fdr": 0.3}, (200, 2000), audited=True),
]
READ = Kind("5 sentences", drafts, {"alpha": 0.1, "classes": ["normal", "abnormal"]}, (200, 10_000))


def score_steps(kind):
    """Each command, and the same from Python on a DataFrame. There an audit is neither drawn nor saved."""
    yield "calibrate t.csv --policy p.yaml --out c.json", lambda frame: mc.calibrate("p.yaml", frame)
    yield "predict t.csv --calibration c.json --out out", lambda frame: mc.predict("c.json", frame).to_frame()
    if kind.audited:
        command = f"evaluate t.csv --policy p.yaml --out audit --splits {SPLITS}"
        yield command, lambda frame: mc.evaluate("p.yaml", frame, splits=SPLITS)


def gate_steps(kind):
    yield "gate calibrate t.csv --policy p.yaml --out g.json", lambda frame: mc.calibrate_gate("p.yaml", frame)
    yield "gate apply t.csv --gate g.json --out out", lambda frame: mc.apply_gate("g.json", frame).to_frame()
    command = "gate evaluate t.csv --policy p.yaml --out audit --splits 2"
    yield command, lambda frame: mc.evaluate_gate("p.yaml", frame, splits=2)


def label_steps(kind):
    command = "labels from-reports t.csv --column draft --policy p.yaml --out out.csv"
    yield command, lambda frame: mc.label_reports(frame["draft"].tolist())


def run_command(words):
    assert not get_command(app).main(words.split(), standalone_mode=False), words


def seconds(work, argument):
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        work(argument)
    return time.process_time() - start


def rows_of(kind, steps, seeds):
    """Every run gets a table of its own, since the labeler remembers sentences."""
    Path("p.yaml").write_text(yaml.safe_dump(kind.policy))
    for command, function in steps(kind):
        by_command, by_function = [], []
        for size in kind.sizes:
            kind.table(size, next(seeds)).to_csv("t.csv", index=False)
            by_command.append(seconds(run_command, command))
            by_function.append(seconds(function, kind.table(size, next(seeds))))
        name, _, flags = command.partition(" t.csv")
        splits = f", {flags.split()[-1]} splits" if "--splits" in flags else ""
        yield Row(
            f"`{name}`, {kind.name}{splits}: {kind.sizes[0]:,} and {kind.sizes[1]:,} rows",
            " and ".join(map(duration, by_command)),
            "from Python: " + " and ".join(map(duration, by_function)),
            f"{by_command[1] / by_command[0]:.1f}× the time for {kind.sizes[1] // kind.sizes[0]}× the rows",
        )


def run():
    seeds = iter(range(10**6))
    work = [*((kind, score_steps) for kind in SCORES), *((kind, gate_steps) for kind in GATES), (READ, label_steps)]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for kind, steps in ((SCORES[0], score_steps), (GATES[0], gate_steps)):  # for the imports and the fonts
            list(rows_of(replace(kind, sizes=(100, 100)), steps, seeds))
        for kind, steps in work:
            yield from rows_of(kind, steps, seeds)
