"""The commands that work on score tables."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from monai_conformal.cli.console import check_out, write_lines

_Table = Annotated[Path, Argument(metavar="TABLE", help="A score table: CSV, TSV or xlsx.", show_default=False)]


def calibrate(
    table: _Table,
    policy: Annotated[Path, Option(help="The policy: what to promise, and for which groups.")],
    out: Annotated[Path, Option(help="The calibration file to write.")],
) -> None:
    """Set thresholds from labelled scores, and print what can be promised for each group."""
    from monai_conformal.calibration.policy import as_policy
    from monai_conformal.calibration.promises import summary
    from monai_conformal.calibration.score_tables import calibrate_table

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
    from monai_conformal.calibration.fitted import Calibration
    from monai_conformal.calibration.score_tables import predict_table

    check_out(out, table, calibration)
    write_lines((decision.record() for decision in predict_table(table, Calibration.load(calibration))), out)
