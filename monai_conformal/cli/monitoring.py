"""The commands for labels and for a node's calibrations. They need a model only for true masks."""

import getpass
import sys
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from monai_conformal.cli.console import check_out, progress, say
from monai_conformal.cli.ledger import NodeFile, ledger_of
from monai_conformal.errors import InputError

if TYPE_CHECKING:
    from sqlalchemy import Engine

labels = typer.Typer(
    no_args_is_help=True, help="Derive labels from reports, or label the cases that a node has scored."
)
calibrations = typer.Typer(no_args_is_help=True, help="List, compare and switch a node's calibrations.")

_DAYS = ["%Y-%m-%d"]
_Model = Annotated[str | None, typer.Option(help="The model's name. It is needed only if the node has several.")]
_Id = Annotated[str, typer.Argument(metavar="ID", help="A calibration's id, as `calibration list` shows it.")]
_Yes = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation, even if something would be lost.")]
_Complete = Annotated[
    tuple[datetime, datetime] | None,
    typer.Option(
        formats=_DAYS,
        metavar="FIRST LAST",
        help="Use every case that was scored from the first day to the last, not only the sampled ones. Write days "
        "like 2026-01-31, and choose them without looking at the results.",
    ),
]


@labels.command()
def from_reports(
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="A table of chest reports in English: CSV, TSV or xlsx.")
    ],
    column: Annotated[
        list[str], typer.Option(help="The column with the report text. Repeat the flag if it spans several columns.")
    ],
    policy: Annotated[Path, typer.Option(help="The policy that names the classes and findings to look for.")],
    out: Annotated[Path, typer.Option(help="The label table to write, for `infer --labels`.")],
    gate_policy: Annotated[
        Path | None, typer.Option(help="Use this gate policy's labeler instead of the strict rule-based one.")
    ] = None,
) -> None:
    """Derive labels from report texts with an automatic labeler.

    A finding that a report leaves open stays unknown.
    """
    from monai_conformal.gate.report_table import label_from_reports

    check_out(out, *filter(None, (table, policy, gate_policy)))
    say(f"{label_from_reports(table, column, policy, out, gate_policy)}\nWrote {out}.")


@labels.command("import")
def import_(
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="The table of labels: CSV, TSV or xlsx.")],
    config: NodeFile = None,
    model: _Model = None,
    complete: _Complete = None,
) -> None:
    """Record labels, ground-truth masks and reference reports for a node's cases.

    The column `id` holds a SOP Instance, series or study UID, or an accession number. The other columns are `label` (or
    `mask`, the path of a mask file), `label_<finding>` (1 or 0), `reference` (the reference report) and `aligned` (1 if
    the draft was right, else 0).

    An empty cell changes nothing, and neither does `unknown` for a class or a finding. A second label corrects the
    first. A table with a bad row is refused as a whole. With --complete, every case of the period must have a label.
    An interrupted import can be run again.
    """
    from monai_conformal.node.config import read_config
    from monai_conformal.node.monitoring.label_tables import import_labels
    from monai_conformal.node.monitoring.true_masks import MaskReducer

    with ledger_of(config) as ledger:
        reducer = MaskReducer(read_config(config), ledger, progress=progress)
        done = import_labels(ledger.engine, model, table, getpass.getuser(), _period(complete), reducer)
        typer.echo(
            f"Cases in the table: {done.cases:,}. Corrected: {done.corrected:,}. Newly counted: {done.counted:,}."
        )
        if done.counted < done.cases and not complete:
            typer.echo(
                "Labels are stored for any case, but count for coverage and recalibration only for sampled cases, "
                "in their order, or for a period that is imported with --complete."
            )
        _show_state(ledger.engine, model)


@labels.command()
def export(
    out: Annotated[Path, typer.Option(help="The table to write: CSV, TSV or xlsx.")],
    config: NodeFile = None,
    model: _Model = None,
    complete: _Complete = None,
) -> None:
    """Write a table of the sampled cases that still need a label.

    The oldest case comes first. Fill the table in, and give it to `labels import`.
    """
    from monai_conformal.node.monitoring.label_tables import export_wanted

    check_out(out, *filter(None, [config]))
    with ledger_of(config) as ledger:
        typer.echo(f"Cases to label: {export_wanted(ledger.engine, model, out, _period(complete)):,}, in {out}.")


@labels.command()
def restart(config: NodeFile = None, model: _Model = None) -> None:
    """Give up on all sampled cases that still need a label.

    Sampled cases count only up to the first one without a label. Use this command if a case can't be labelled, so that
    later cases count. Don't use it to skip hard cases, which would bias the sample.
    """
    from monai_conformal.node.monitoring.labels import restart_sample

    with ledger_of(config) as ledger:
        restart_sample(ledger.engine, model, getpass.getuser())
        _show_state(ledger.engine, model)


def recalibrate(
    config: NodeFile = None,
    model: _Model = None,
    since: Annotated[
        datetime | None,
        typer.Option(
            formats=_DAYS,
            help="Use only cases that were scored on or after this day, such as the day on which a scanner changed.",
        ),
    ] = None,
) -> None:
    """Propose a new calibration and gate from a node's labelled cases.

    The policy stays the same. After a drift alarm, only later cases are used. The proposal is compared with the
    calibration in use on held-out cases, and nothing changes until you run `calibration switch`.
    """
    from monai_conformal.node.recalibration.proposal import propose

    with ledger_of(config) as ledger:
        name = propose(ledger.engine, model, getpass.getuser(), since.timestamp() if since else 0)
    compare(name, config, model)
    typer.echo(f"\nNothing has changed yet. To use it: monai-conformal calibration switch {name}")


@calibrations.command("list")
def list_(config: NodeFile = None, model: _Model = None) -> None:
    """List a model's calibrations, newest first."""
    from monai_conformal.node.monitoring.calibrations import list_calibrations

    with ledger_of(config) as ledger:
        for one in list_calibrations(ledger.engine, model):
            made = f"{datetime.fromtimestamp(one.time):%Y-%m-%d %H:%M}"
            typer.echo(f"{one.id}  {made}  from the {one.origin}{', in use' * one.in_use}")


@calibrations.command()
def compare(name: _Id, config: NodeFile = None, model: _Model = None) -> None:
    """Compare a calibration with the one in use.

    It shows what a switch would lose. For a proposal from `recalibrate`, it also shows how both calibrations did on
    held-out cases.
    """
    from monai_conformal.node.monitoring.calibrations import find_calibration
    from monai_conformal.node.recalibration.changes import planned
    from monai_conformal.node.recalibration.comparison import change_lines, comparison_lines
    from monai_conformal.node.status_text import printable

    with ledger_of(config) as ledger:
        one = find_calibration(ledger.engine, model, name)
        if one.in_use and not one.comparison:
            raise InputError(
                f"The calibration {one.id} is in use and came from the node file, so there is nothing to compare it "
                "with. Give another id from `calibration list`."
            )
        parts = [] if one.in_use else [change_lines(planned(ledger.engine, model, one.id))]
    parts += [comparison_lines(one.comparison)] if one.comparison else []
    typer.echo("\n\n".join(map(printable, parts)))


@calibrations.command()
def switch(name: _Id, config: NodeFile = None, model: _Model = None, yes: _Yes = False) -> None:
    """Switch to another calibration and its gate.

    Every worker uses it from its next study on. If something would be lost, the command asks first. Without a terminal
    it then changes nothing, unless you give --yes.
    """
    _change(config, model, name, yes)


@calibrations.command()
def rollback(config: NodeFile = None, model: _Model = None, yes: _Yes = False) -> None:
    """Switch back to the previous calibration and its gate.

    Drift alarms that were raised since that calibration was made apply again. If something would be lost, the command
    asks first. Without a terminal it then changes nothing, unless you give --yes.
    """
    _change(config, model, None, yes)


def _change(config: Path | None, model: str | None, name: str | None, yes: bool) -> None:
    from monai_conformal.node.recalibration.changes import carry_out, planned
    from monai_conformal.node.recalibration.comparison import setback_lines
    from monai_conformal.node.status_text import printable

    with ledger_of(config) as ledger:
        change = planned(ledger.engine, model, name)
        if change.setbacks:
            say(printable(setback_lines(change)))
            if not (yes or (sys.stdin.isatty() and typer.confirm(f"Use {change.new.id} anyway?", err=True))):
                raise InputError("Nothing was changed. To accept these losses, run it again with --yes.")
        carry_out(ledger.engine, change, getpass.getuser(), change.token)
        _show_state(ledger.engine, model)


def _period(days: tuple[datetime, datetime] | None) -> tuple[float, float] | None:
    if days and days[0] > days[1]:
        raise InputError("The days of --complete are in the wrong order. Give the first, then the last.")
    return (days[0].timestamp(), (days[1] + timedelta(days=1)).timestamp()) if days else None


def _show_state(engine: "Engine", model: str | None) -> None:
    from monai_conformal.node.monitoring.state import monitoring_status
    from monai_conformal.node.status_text import model_lines, printable

    for one in monitoring_status(engine):
        if model in (None, one["model"]):
            typer.echo(printable(model_lines(one)))
