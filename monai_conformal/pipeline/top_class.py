"""The drafter that needs no network of its own, and so no MONAI."""

import hashlib
import json
from math import nan

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.decision import Decision
from monai_conformal.errors import InputError
from monai_conformal.fingerprints import without_code
from monai_conformal.gate.drafts import Draft
from monai_conformal.reports.report import Report
from monai_conformal.tasks.base import AnyTask

TOP_CLASS = "top_class"


class TopClass:
    """The plain drafter, which names the model's most likely class.

    If only single findings were calibrated, it says of each whether it is there, and names no class.
    """

    name = TOP_CLASS

    def __init__(self, model_fingerprint: str, calibration: Calibration) -> None:
        if calibration.policy.task not in ("multiclass", "ordinal"):
            raise InputError(f"A multi-label model has no top class. Give a drafter's bundle in place of {TOP_CLASS}.")
        task = calibration.task
        self.has_label = calibration.has_label
        implied = task.answers(task.truth(calibration.classes, str)).tolist()
        self.answers = {
            name: dict(zip(task.findings, row, strict=True)) for name, row in zip(task.classes, implied, strict=True)
        }
        self.texts = {name: f"Impression: {self._impression(task, name)}." for name in calibration.classes}
        # The model's code is left out: the gate names the calibration, which checks it.
        said = json.dumps([TOP_CLASS, without_code(model_fingerprint), self.texts], sort_keys=True)
        self.fingerprint = hashlib.sha256(said.encode()).hexdigest()[:16]

    def _impression(self, task: AnyTask, name: str) -> str:
        if self.has_label:
            return task.class_title(name)
        titles = ((task.finding_title(finding), answer) for finding, answer in self.answers[name].items())
        return ". ".join(title if answer else f"No {_in_sentence(title)}" for title, answer in titles)

    def __call__(self, report: Report) -> Draft:
        return self.of_decision(report.calibration, report.images[0].decision)

    def of_decision(self, calibration: Calibration, decision: Decision) -> Draft:
        """The draft for a decision. It is empty if the class contradicts a finding, which a labeler might miss."""
        chances = decision.probabilities or dict.fromkeys(self.texts, nan)
        if not self.has_label:  # the classes that read the same are one answer
            alike = {text: [name for name in chances if self.texts[name] == text] for text in self.texts.values()}
            chances = {names[0]: sum(chances[name] for name in names) for names in alike.values()}
        top, second = sorted(chances, key=chances.__getitem__, reverse=True)[:2]
        agrees = not any(
            calibration.task.wrongly_ruled(decision, [top], loss=loss) for loss in ("miss_rate", "false_alarm_rate")
        )
        features = {"probability": chances[top], "margin": chances[top] - chances[second]}
        return Draft("", self.texts[top] if agrees else "", features=features, drafter=self.fingerprint)


def _in_sentence(title: str) -> str:
    return title[0].lower() + title[1:] if title[1:2].islower() else title
