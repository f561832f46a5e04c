"""The commands that work on score tables."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from monai_conformal.cli.console import check_out, progress, say, write_output
from monai_conformal.errors import InputError

_Table = Annotated[Path, Argument(metavar="TABLE", help="A score table: CSV, TSV or xlsx.", show_default=False)]


def calibrate(
    table: _Table,
    policy: Annotated[Path, Option(help="The policy: what to promise, and for which groups.")],
    out: Annotated[Path, Option(help="The calibration file to write.")],
) -> None:
    """Set thresholds from labelled scores, and print what can be promised for each group."""
    from monai_conformal.calibration.api import calibrate_table
    from monai_conformal.calibration.promises import summary
    from monai_conformal.tasks import as_policy

    check_out(out, table, policy)
    calibration = calibrate_table(table, as_policy(policy))
    calibration.save(out)
    print(summary(calibration))


def predict(
    table: _Table,
    calibration: Annotated[Path, Option(help="The file that calibrate wrote.")],
    out: Annotated[Path | None, Option(help="Where to write the JSON lines, if not to standard output.")] = None,
) -> None:
    """Give each row its prediction set and findings."""
    from monai_conformal.calibration.api import predict_table
    from monai_conformal.calibration.calibration import Calibration
    from monai_conformal.calibration.decision import json_lines

    check_out(out, table, calibration)
    write_output(json_lines(predict_table(table, Calibration.load(calibration))), out)


def evaluate(
    table: _Table,
    out: Annotated[Path, Option(help="The folder for index.html, metrics.json, the figures and the tables.")],
    policy: Annotated[Path | None, Option(help="The policy to audit, by cross-validation over patients.")] = None,
    calibration: Annotated[Path | None, Option(help="Or a calibration to audit, on cases it has not seen.")] = None,
    by: Annotated[
        list[str] | None, Option(help="Also audit by this attribute, such as site or age=40,65. Can be repeated.")
    ] = None,
    splits: Annotated[
        int, Option(min=2, max=10_000, help="How many folds, and random halves to compare methods on.")
    ] = 100,
    seed: Annotated[int, Option(min=0, max=2**32, help="Another seed gives other splits.")] = 0,
    bundle: Annotated[
        str | None, Option(help="A segmentation's bundle, to show example contours. The audit then holds images.")
    ] = None,
) -> None:
    """Audit what is promised and what is decided in each group, with tables and figures for a paper."""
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
