"""Prediction sets, masks, intervals and bounded rule-in/rule-out reports for MONAI models."""

from typing import TYPE_CHECKING

from monai_conformal.exports import lazy_exports

if TYPE_CHECKING:
    from monai_conformal.audit.api import Evaluation, evaluate
    from monai_conformal.audit.gate import GateEvaluation, evaluate_gate
    from monai_conformal.calibration.api import calibrate, predict
    from monai_conformal.calibration.calibration import Calibration
    from monai_conformal.calibration.decision import Decision, Decisions
    from monai_conformal.calibration.planning import cases_needed
    from monai_conformal.errors import InputError
    from monai_conformal.gate.drafts import Draft
    from monai_conformal.gate.gate import Gate, calibrate_gate
    from monai_conformal.gate.labels import label_reports
    from monai_conformal.gate.release import Release, Releases, apply_gate
    from monai_conformal.reports.formats.sr_reader import read_sr

__version__ = "0.2.0"
__all__ = [
    "Calibration",
    "Decision",
    "Decisions",
    "Draft",
    "Evaluation",
    "Gate",
    "GateEvaluation",
    "InputError",
    "Release",
    "Releases",
    "apply_gate",
    "calibrate",
    "calibrate_gate",
    "cases_needed",
    "evaluate",
    "evaluate_gate",
    "label_reports",
    "predict",
    "read_sr",
]

# Imported on first use, so that `--help` needs no torch.
_HOMES = {
    "monai_conformal.audit.api": ["Evaluation", "evaluate"],
    "monai_conformal.audit.gate": ["GateEvaluation", "evaluate_gate"],
    "monai_conformal.calibration.planning": ["cases_needed"],
    "monai_conformal.calibration.api": ["calibrate", "predict"],
    "monai_conformal.calibration.calibration": ["Calibration"],
    "monai_conformal.calibration.decision": ["Decision", "Decisions"],
    "monai_conformal.errors": ["InputError"],
    "monai_conformal.gate.drafts": ["Draft"],
    "monai_conformal.gate.gate": ["Gate", "calibrate_gate"],
    "monai_conformal.gate.labels": ["label_reports"],
    "monai_conformal.gate.release": ["Release", "Releases", "apply_gate"],
    "monai_conformal.reports.formats.sr_reader": ["read_sr"],
}
__getattr__, __dir__ = lazy_exports(__name__, _HOMES)
