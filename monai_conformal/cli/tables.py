"""The commands that work on score tables."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from monai_conformal.cli.console import check_out, progress, say, write_output
from monai_conformal.errors import InputError

_Table = Annotated[
    Path, Argument(metavar="TABLE", help="A score table (CSV, TSV or xlsx), such as infer writes.", show_default=False)
]


def calibrate(
    table: _Table,
    policy: Annotated[Path, Option(help="The policy file (YAML), which sets the error rates and the groups.")],
    out: Annotated[Path, Option(help="The calibration file (JSON) to write.")],
) -> None:
    """Set each group's thresholds from a labelled score table.

    Use patients that the model was not trained on. For each group, the command prints which guarantees hold, how many
    more cases the others need, and the smallest change of policy that would give them.
    """
    from monai_conformal.calibration.api import calibrate_table
    from monai_conformal.calibration.promises import summary
    from monai_conformal.tasks import as_policy

    check_out(out, table, policy)
    calibration = calibrate_table(table, as_policy(policy))
    calibration.save(out)
    print(summary(calibration))


def predict(
    table: _Table,
    calibration: Annotated[Path, Option(help="The calibration file that calibrate wrote.")],
    out: Annotated[Path | None, Option(help="The JSON lines file to write. The default is standard output.")] = None,
) -> None:
    """Decide each row of a score table with a calibration.

    The command writes one JSON line per row, in the table's order, with the prediction set, interval or structure
    sizes, the findings that are ruled in or out, and notes. A score table has no voxels, so use report to get masks.
    """
    from monai_conformal.calibration.api import predict_table
    from monai_conformal.calibration.calibration import Calibration
    from monai_conformal.calibration.decision import json_lines

    check_out(out, table, calibration)
    write_output(json_lines(predict_table(table, Calibration.load(calibration))), out)


def evaluate(
    table: _Table,
    out: Annotated[
        Path,
        Option(
            help="The folder to write: index.html, metrics.json, rates.csv, methods.txt, figures/ (PDF) and tables/ "
            "(CSV and LaTeX). An earlier audit in it is replaced."
        ),
    ],
    policy: Annotated[Path | None, Option(help="The policy file to audit, by cross-validation over patients.")] = None,
    calibration: Annotated[
        Path | None,
        Option(
            help="The calibration file to audit, in place of a policy. The table must be of other patients than those "
            "that calibrated."
        ),
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(
            help="Also audit by this attribute, such as site. Edges of bins follow an equals sign, as in age=40,65. "
            "Can be repeated."
        ),
    ] = None,
    splits: Annotated[
        int,
        Option(
            min=2,
            max=10_000,
            help="The number of folds, and of the random halves on which methods are compared. With fewer patients "
            "than that, each patient is a fold.",
        ),
    ] = 100,
    seed: Annotated[int, Option(min=0, max=2**32, help="The seed of the random folds and halves.")] = 0,
    bundle: Annotated[
        str | None,
        Option(
            help="The bundle of a segmentation model, to score up to six cases again and show their contours. The "
            "files are found by the columns file and mask, so run this in the folder where infer ran. The audit then "
            "contains patients' images."
        ),
    ] = None,
) -> None:
    """Audit a policy or a calibration on a labelled score table.

    The command measures each group's error rates and how many cases are decided. It prints a verdict for each group,
    and writes a web page with tables and figures for a paper. Give --policy to see what a calibration on this table
    will achieve, or --calibration to see whether an existing one still holds on new patients.
    """
    from monai_conformal.audit.api import evaluation_of
    from monai_conformal.audit.page import check_folder
    from monai_conformal.calibration.calibration import Calibration
    from monai_conformal.tables.table import read_table
    from monai_conformal.tasks import as_policy

    rules, fixed = as_policy(policy) if policy else None, Calibration.load(calibration) if calibration else None
    if not (audited := fixed or rules):
        raise InputError("Give --policy or --calibration.")
    if fixed and rules and not fixed.policy.comes_from(rules):
        raise InputError(f"{calibration} was made with another policy than {policy}. Give only one of the two.")
    check_folder(out)
    evaluation = evaluation_of(scores := read_table(table), audited, by or (), splits, seed, progress)
    if bundle:
        from monai_conformal.audit.examples import example_figure  # which needs MONAI

        if figure := example_figure(scores, evaluation.calibration, bundle):
            evaluation.figures["examples"] = figure
    evaluation.save(out)
    print(evaluation)
    say(f"Wrote {out / 'index.html'}.")
