"""An audit as an object: its verdicts, its numbers, its figures and its folder."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from pandas import DataFrame

from monai_conformal.audit.evaluation import measure
from monai_conformal.audit.figures import MOST_GROUPS, audit_figures, method_names
from monai_conformal.audit.methods import FEWEST_PATIENTS
from monai_conformal.audit.page import check_folder, house_style, write_audit
from monai_conformal.audit.paper import RATE_COLUMNS, cohort_tables, rate_rows, size_tables, view_tables
from monai_conformal.audit.paragraph import label_sentences
from monai_conformal.audit.rates import Record
from monai_conformal.audit.splits import check_splits
from monai_conformal.calibration.calibration import Calibration, as_calibration
from monai_conformal.files import write_text
from monai_conformal.progress import Progress, quietly
from monai_conformal.stored import is_stored_file
from monai_conformal.tables.frames import TableSource, as_table
from monai_conformal.tables.table import Table, write_table
from monai_conformal.tasks import as_policy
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
    """The result of `evaluate`. Print it to see each group's verdict.

    Attributes:
        metrics: all numbers of the audit, as `metrics.json` holds them. Its `views` has the policy's groups and then
            one view for each attribute of `by`. A view has `patients` and `images`, each with `groups` and `everyone`.
            A rate has `mean`, its standard `error`, `count`, `of` and a 95% `interval`. A rate that is guaranteed also
            has `target`, `status` and `cases_needed`. A figure without cases is None.
        calibration: the calibration that was tested or, for a policy, the one that the whole table gives.
        methods_text: a paragraph for the methods section of a paper, with its references.
    """

    def __init__(self, metrics: Record, calibration: Calibration) -> None:
        self.metrics, self.calibration, self.methods_text = metrics, calibration, str(metrics["methods_text"])

    def to_frame(self) -> DataFrame:
        """Return the rows of `rates.csv` as a DataFrame, one for each group and measure.

        Returns:
            A DataFrame. `group`, `subject` (a finding, structure or class) and `measure` name the figure. `calibrated`
            says whether the policy has that group, and `unit` whether patients or images are counted. `value` is
            `count` divided by `of`, with the 95% interval from `low` to `high`. A guarantee has `target` and `status`.
        """
        frame = DataFrame(list(rate_rows(self.metrics)), columns=RATE_COLUMNS)
        return frame.astype(dict.fromkeys(("value", "count", "low", "high", "target"), float) | {"of": "Int64"})

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """The matplotlib figures, by name. If you change a figure, `save` writes the changed one."""
        with house_style():
            return dict(audit_figures(self.metrics))

    def save(self, folder: Path | str) -> None:
        """Write the audit: `index.html`, `metrics.json`, `rates.csv`, `methods.txt`, `figures/` and `tables/`.

        The page needs no other file. Figures are written as PDF, and tables as CSV and as LaTeX for the package
        booktabs. No file holds a patient's id, but a small group can identify its members.

        Args:
            folder: the folder to write to. An earlier audit in it is replaced.

        Raises:
            InputError: if `folder` is a file, or a file that is not from an audit would be overwritten.
        """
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
                of_labels=[*label_sentences(metrics)],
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


def evaluate(
    policy: Policy | Calibration | Mapping[str, Any] | Path | str,
    table: TableSource,
    *,
    by: Sequence[str] | str = (),
    splits: int = 100,
    seed: int = 0,
) -> Evaluation:
    """Audit a policy or a calibration: measure each group's error rates, and how many cases are decided.

    A policy is tested by cross-validation over patients, so each patient is decided once, by a calibration on the
    other folds. A calibration is tested on the whole table. Only the latter can show that a guarantee has stopped
    holding, for example at another site.

    Args:
        policy: the path of a policy file or a mapping with the same keys; or a `Calibration` or the path of its file.
        table: a labelled score table, as a DataFrame or a path. To test a calibration, it must be of other patients
            than those that calibrated. Only the calibration's very own table is noticed and refused.
        by: further attributes to audit by, such as "site". Edges of bins follow an equals sign, as in "age=40,65".
        splits: the number of folds, and of the random halves on which methods are compared, from 2 to 10,000. With
            fewer patients than that, each patient is a fold. Without patient ids, the folds go by image.
        seed: the seed of the random folds and halves.

    Returns:
        The `Evaluation`. Print it for the verdicts, or use its `to_frame()`, `figures` and `save(folder)`.

    Raises:
        InputError: if the policy or the table is not valid, or the table is the one that made the calibration.

    Example:
        >>> import numpy as np, pandas as pd
        >>> sick = np.arange(200) % 2
        >>> scores = np.random.default_rng(0).normal(size=200) + 2 * sick - 1
        >>> table = pd.DataFrame({"patient_id": range(200), "label": sick, "logit_0": 0.0, "logit_1": scores})
        >>> rates = evaluate({"alpha": 0.1}, table, splits=10).to_frame().set_index("measure")
        >>> rates.loc["coverage", ["of", "status"]].tolist()
        [np.int64(200), 'kept']
    """
    check_splits(splits)
    return evaluation_of(as_table(table), _audited(policy), [by] if isinstance(by, str) else by, splits, seed)


def _audited(given: Policy | Calibration | Mapping[str, Any] | Path | str) -> Policy | Calibration:
    if isinstance(given, Path | str) and is_stored_file(Path(given)):
        return as_calibration(given)
    return given if isinstance(given, Calibration) else as_policy(given)


def evaluation_of(
    table: Table,
    audited: Policy | Calibration,
    by: Sequence[str] = (),
    splits: int = 100,
    seed: int = 0,
    progress: Progress = quietly,
) -> Evaluation:
    return Evaluation(*measure(table, audited, by, splits, seed, progress))
