"""Simulated cases for MONAI's evaluator. Each "image" is the case's logits, and the network passes it on."""

import numpy as np
import torch
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator

from monai_conformal.calibration.api import calibrate, predict

CLASSES = ["a", "b", "c"]
POLICY = {
    "alpha": 0.2,
    "method": "gaps",
    "groups": [{"attribute": "sex"}, {"attribute": "age", "bins": [50]}],
    "findings": {"a": {"classes": ["a"], "miss_rate": 0.2, "false_alarm_rate": 0.2}},
}
MASK_POLICY = {"task": "segmentation", "alpha": 0.4, "classes": ["body", "spot"], "groups": ["sex"]}
MASK_POLICY |= {"accept": {"dice": 0.5, "fdr": 0.4}, "one_per_patient": False}
PLANE = np.pad(np.pad(np.full((8, 6), 2), 5, constant_values=1), ((9, 3), (2, 5)))


def simulated_masks(count):
    logits = np.random.default_rng(count).normal(size=(count, 3, *PLANE.shape)) + 3 * np.eye(3)[PLANE.T].T
    return [
        {"image": torch.tensor(one).float(), "label": torch.tensor(PLANE), "sex": "FM"[n % 2], "id": str(n)}
        for n, one in enumerate(logits)
    ]


def simulated(count, seed=0):
    """Labels are drawn from the softmax. Men's logits are flatter, so the groups differ."""
    random = np.random.default_rng(seed)
    cases = []
    for n in range(count):
        logits = random.normal(size=3) * (3, 1)[n % 2]
        case = {"id": f"{seed}-{n}", "patient_id": f"p{n // 2 if n < 10 else n}", "sex": "FM"[n % 2]}
        case["age"] = float(random.integers(20, 80))
        case["label"] = int((logits + random.gumbel(size=3)).argmax())
        cases.append(case | {"image": torch.tensor(logits, dtype=torch.float32)})
    return cases


def arrays(cases, dtype=torch.float32):
    return {
        "logits": torch.stack([case["image"] for case in cases]).to(dtype),
        "attributes": {name: [case[name] for case in cases] for name in ("sex", "age")},
        "ids": [case["id"] for case in cases],
        "classes": CLASSES,
    }


def calibrated(cases, policy=POLICY, dtype=torch.float32, model=None):
    labels, patients = ([case[name] for case in cases] for name in ("label", "patient_id"))
    return calibrate(policy, labels=labels, patient_ids=patients, model=model, **arrays(cases, dtype))


def predicted(calibration, cases, dtype=torch.float32):
    return list(predict(calibration, **arrays(cases, dtype)))


def with_labels(cases, form):
    convert = {
        "index": int,
        "name": CLASSES.__getitem__,
        "column": lambda label: torch.tensor([float(label)]),
        "one-hot": lambda label: torch.eye(3)[label],
        "list": lambda label: torch.eye(3)[label].tolist(),
    }[form]
    return [case | {"label": convert(case["label"])} for case in cases]


def evaluator(cases, network=None, preprocessing=None, batch_size=16, sampler=None, dtype=None, **options):
    """With `dtype` the outputs are of that type, as under AMP."""
    batches = options.pop("batch_sampler", None)
    batching = {"batch_sampler": batches} if batches else {"batch_size": batch_size, "sampler": sampler}
    loader = DataLoader(Dataset(cases, preprocessing), **batching)
    if dtype:
        options["inferer"] = lambda images, network: network(images).to(dtype)
    if isinstance(cases[0].get("label"), list):
        options["prepare_batch"] = lambda batch, *_: (batch["image"], None)
    return SupervisedEvaluator("cpu", loader, network or torch.nn.Identity(), **options)


def run(cases, **options):
    engine = evaluator(cases, **options)
    engine.run()
    return engine.state
