"""The audit of a classifier, as a page and in a few lines."""

from pathlib import Path

from monai_conformal.audit.figures import METHODS, MOST_GROUPS, audit_figures
from monai_conformal.audit.methods import FEWEST_PATIENTS
from monai_conformal.audit.pages import house_style, write_audit
from monai_conformal.audit.rates import Record

_STATUS = {
    "kept": "Within targets",
    "unchecked": "Too few to check",
    "not_promised": "Needs more cases",
    "above": "Above a target",
    "exceeded": "Target exceeded",
}


def write_page(metrics: Record, out: Path) -> None:
    with house_style():
        figures = dict(audit_figures(metrics))
        limits = {"most_groups": MOST_GROUPS, "fewest_patients": FEWEST_PATIENTS}
        write_audit(out, "classifier.html", metrics, figures, statuses=_STATUS, method_names=METHODS, **limits)


def summary(metrics: Record) -> str:
    lines = []
    for view in metrics["views"]:
        for group in view[metrics["unit"]]["groups"]:
            name = group["name"] + ("" if view["calibrated"] else " (not calibrated on)")
            lines += [f"{name}: {_STATUS[group['status']].lower()}", *(f"  {line}" for line in group["verdict"])]
    return "\n".join(lines)
