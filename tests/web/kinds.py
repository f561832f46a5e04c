"""A classifier with a gate, a multi-label model and a segmentation, each with a study for every kind of result."""

from dataclasses import dataclass, field
from itertools import count

import numpy as np

from monai_conformal import calibrate, predict
from monai_conformal.models.model import Model
from monai_conformal.tasks import as_policy
from tests.images import radiograph, save
from tests.mask_bundles import LOAD, WINDOW
from tests.node import segmenting
from tests.tiny_bundle import make_bundle
from tests.web.rig import CLEAR, FLAGGED, OPEN, Rig, study

KINDS = ("classifier", "multilabel", "segmentation")


def by_state(decisions, inputs):
    """The first input that gives each kind of result."""
    found = {}
    for decision, given in zip(decisions, inputs, strict=True):
        states = set(decision.findings.values())
        found.setdefault("flagged" if "ruled_in" in states else "clear" if states == {"ruled_out"} else "open", given)
    return found


def classifier(entry):
    return entry, {"flagged": FLAGGED, "open": OPEN, "clear": CLEAR}


def multilabel(folder):
    rates, random = {"miss_rate": 0.1, "false_alarm_rate": 0.1}, np.random.default_rng(0)
    findings = {name: {"classes": [name], **rates} for name in ("pneumothorax", "effusion", "airspace")}
    policy = {"task": "multilabel", "alpha": 0.1, "groups": ["sex"], "findings": findings}
    model, logits = Model(make_bundle(folder), "cpu", as_policy(policy)), 2 * random.normal(size=(600, 5))
    told = {"classes": model.classes, "model": model.fingerprint}
    labels = logits + random.logistic(size=logits.shape) > 0
    cases = {"attributes": {"sex": ["F", "M"] * 300}, "patient_ids": range(600)}
    (calibration := calibrate(policy, logits=logits, labels=labels, **cases, **told)).save(model.calibration_file)
    scores = np.stack(model.score(save(radiograph(seed=n), folder / f"in/{n}.dcm") for n in range(60)))
    decisions = predict(calibration, logits=scores, attributes={"sex": ["F"] * 60}, **told)
    return {"bundle": str(folder)}, by_state(decisions, range(60))


def segmentation(folder):
    policy = segmenting.POLICY | {"findings": segmenting.SPOT}
    plain = {"before": [*LOAD, WINDOW], "inferer": {"_target_": "SimpleInferer"}}
    entry = segmenting.segmenting_entry(folder, policy, **plain)
    bright, labels = segmenting.scan(0)
    scans = [bright - fainter * (labels == 2) for fainter in range(0, 700, 25)]
    decisions = predict(entry["calibration"], logits=map(segmenting.logits_of, scans), spacing=segmenting.SPACING)
    return entry, by_state(decisions, scans)


@dataclass
class AnyRig(Rig):
    kind: str
    inputs: dict
    _numbers: count = field(default_factory=lambda: count(101))

    def add(self, state="flagged", drawn=False, **tags):
        """Score a new patient's study with this kind of result, and give its number."""
        number, given = next(self._numbers), self.inputs[state]
        if self.kind == "segmentation":
            *others, last = segmenting.study(number, values=given, **tags)
        else:
            others, last = [], study(number, **tags)
            last.PixelData = radiograph(seed=given).PixelData
        for one in others:
            self.arrive(one)
        return self.score(last, drawn)
