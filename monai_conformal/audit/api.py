"""An audit as an object: its verdicts, its numbers, its figures and its folder."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from matplotlib.figure import Figure

from monai_conformal.audit.evaluation import measure
from monai_conformal.audit.figures import MOST_GROUPS, audit_figures, method_names
from monai_conformal.audit.methods import FEWEST_PATIENTS
from monai_conformal.audit.page import check_folder, house_style, write_audit
from monai_conformal.audit.paper import RATE_COLUMNS, cohort_tables, rate_rows, size_tables, view_tables
from monai_conformal.audit.rates import Record
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.files import write_text
from monai_conformal.progress import Progress, quietly
from monai_conformal.tables.table import Table, write_table
from monai_conformal.tasks.policy import Policy

_STATUS = {
    "kept": "Within targets",
    "unchecked": "Too few to check",
    "undecided": "Decides nothing",
    "not_promised": "Needs more cases",
    "above": "Above a target",
    "exceeded": "Target exceeded",
}


class Evaluation:
    """What `evaluate` found. Printed, it gives each group's verdict.

    Attributes:
        metrics: all of its numbers, as metrics.json holds them.
        calibration: the one that was tested or, for a policy, the one that the whole table gives.
        methods_text: a paragraph for a paper's methods, with its references.
    """

    def __init__(self, metrics: Record, calibration: Calibration) -> None:
        self.metrics, self.calibration, self.methods_text = metrics, calibration, str(metrics["methods_text"])

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """Its matplotlib figures by name. `save` writes them as they are then."""
        with house_style():
            return dict(audit_figures(self.metrics))

    def save(self, folder: Path | str) -> None:
        """Write index.html, metrics.json, rates.csv, methods.txt, figures/ and tables/."""
        check_folder(out := Path(folder))
        metrics, comparison = self.metrics, self.metrics["comparison"]
        of_cohort, of_sizes = [*cohort_tables(metrics)], [*size_tables(metrics)]
        of_views = [[*view_tables(metrics, view, number)] for number, view in enumerate(metrics["views"], 1)]
        with house_style():
            write_audit(
                out,
                "model.html",
                metrics,
                self.figures,
                [*of_cohort, *(table for tables in of_views for table in tables), *of_sizes],
                cohort_tables=of_cohort,
                view_tables=of_views,
                size_tables=of_sizes,
                statuses=_STATUS,
                method_names=comparison and method_names(comparison),
                most_groups=MOST_GROUPS,
                fewest_patients=FEWEST_PATIENTS,
            )
        write_table(out / "rates.csv", RATE_COLUMNS, rate_rows(metrics))
        write_text(out / "methods.txt", self.methods_text)

    def __repr__(self) -> str:
        lines = []
        for view in self.metrics["views"]:
            for group in view[self.metrics["unit"]]["groups"]:
                name = group["name"] + ("" if view["calibrated"] else " (not calibrated on)")
                lines += [f"{name}: {_STATUS[group['status']].lower()}", *(f"  {line}" for line in group["verdict"])]
        return "\n".join(lines)


def evaluation_of(
    table: Table,
    audited: Policy | Calibration,
    by: Sequence[str] = (),
    splits: int = 100,
    seed: int = 0,
    progress: Progress = quietly,
) -> Evaluation:
    return Evaluation(*measure(table, audited, by, splits, seed, progress))
