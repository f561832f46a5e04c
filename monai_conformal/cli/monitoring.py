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

labels = typer.Typer(no_args_is_help=True, help="Read labels from reports, or give a node those of its cases.")
calibrations = typer.Typer(no_args_is_help=True, help="Compare a node's calibrations, switch, or go back.")

_DAYS = ["%Y-%m-%d"]
_Model = Annotated[str | None, typer.Option(help="The model's name, if the node has several.")]
_Id = Annotated[str, typer.Argument(metavar="ID", help="A calibration, as `calibration list` names it.")]
_Yes = Annotated[bool, typer.Option("--yes", help="Do not ask, even if something would be lost.")]
_Complete = Annotated[
    tuple[datetime, datetime] | None,
    typer.Option(formats=_DAYS, metavar="FIRST LAST", help="Every case scored on these days, like 2026-01-31."),
]


@labels.command()
def from_reports(
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="Chest reports in English: CSV, TSV or xlsx.")],
    column: Annotated[list[str], typer.Option(help="The column with the text. Repeat it for a report in parts.")],
    policy: Annotated[Path, typer.Option(help="The policy, whose classes and findings are looked for.")],
    out: Annotated[Path, typer.Option(help="The table to write, for infer --labels.")],
    gate_policy: Annotated[Path | None, typer.Option(help="Use its labeler in place of the strict rules.")] = None,
) -> None:
    """Have a program read the labels from report texts. What a report leaves open stays unknown."""
    from monai_conformal.gate.report_table import label_from_reports

    check_out(out, *filter(None, (table, policy, gate_policy)))
    say(f"{label_from_reports(table, column, policy, out, gate_policy)}\nWrote {out}.")


@labels.command("import")
def import_(
    table: Annotated[Path, typer.Argument(help="With id, and label or mask, label_<finding>, reference or aligned.")],
    config: NodeFile = None,
    model: _Model = None,
    complete: _Complete = None,
) -> None:
    """Record labels, true masks and reference reports from a table."""
    from monai_conformal.node.config import read_config
    from monai_conformal.node.monitoring.label_tables import import_labels
    from monai_conformal.node.monitoring.true_masks import MaskReducer

    with ledger_of(config) as ledger:
        reducer = MaskReducer(read_config(config), ledger, progress=progress)
        done = import_labels(ledger.engine, model, table, getpass.getuser(), _period(complete), reducer)
        typer.echo(
            f"Cases in the table: {done.cases:,}. Corrected: {done.corrected:,}. Newly counted: {done.counted:,}."
        )
        _show_state(ledger.engine, model)


@labels.command()
def export(
    out: Annotated[Path, typer.Option(help="The table to fill in: CSV, TSV or xlsx.")],
    config: NodeFile = None,
    model: _Model = None,
    complete: _Complete = None,
) -> None:
    """List the drawn cases that wait for a label, oldest first."""
    from monai_conformal.node.monitoring.label_tables import export_wanted

    check_out(out, *filter(None, [config]))
    with ledger_of(config) as ledger:
        typer.echo(f"Cases to label: {export_wanted(ledger.engine, model, out, _period(complete)):,}, in {out}.")


@labels.command()
def restart(config: NodeFile = None, model: _Model = None) -> None:
    """Give up on all drawn cases that wait, and go on with those to come."""
    from monai_conformal.node.monitoring.labels import restart_sample

    with ledger_of(config) as ledger:
        restart_sample(ledger.engine, model, getpass.getuser())
        _show_state(ledger.engine, model)


def recalibrate(
    config: NodeFile = None,
    model: _Model = None,
    since: Annotated[datetime | None, typer.Option(formats=_DAYS, help="Only cases from this day on.")] = None,
) -> None:
    """Propose a calibration and gate from a node's labelled cases, and compare them with those in use."""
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
    """Show what a switch to a calibration would lose, and how it compared on cases when it was proposed."""
    from monai_conformal.node.monitoring.calibrations import find_calibration
    from monai_conformal.node.recalibration.changes import planned
    from monai_conformal.node.recalibration.comparison import change_lines, comparison_lines
    from monai_conformal.node.status_text import printable

    with ledger_of(config) as ledger:
        one = find_calibration(ledger.engine, model, name)
        if one.in_use and not one.comparison:
            raise InputError(f"The calibration {one.id} is in use, and came from the node file. Give another.")
        parts = [] if one.in_use else [change_lines(planned(ledger.engine, model, one.id))]
    parts += [comparison_lines(one.comparison)] if one.comparison else []
    typer.echo("\n\n".join(map(printable, parts)))


@calibrations.command()
def switch(name: _Id, config: NodeFile = None, model: _Model = None, yes: _Yes = False) -> None:
    """Use a calibration and its gate from the next study on. Asks first if something would be lost."""
    _change(config, model, name, yes)


@calibrations.command()
def rollback(config: NodeFile = None, model: _Model = None, yes: _Yes = False) -> None:
    """Go back to the calibration before this one, whose alarms stand again. Asks first if something would be lost."""
    _change(config, model, None, yes)


def _change(config: Path | None, model: str | None, name: str | None, yes: bool) -> None:
    from monai_conformal.node.recalibration.changes import carry_out, planned
    from monai_conformal.node.recalibration.comparison import setback_lines
    from monai_conformal.node.status_text import printable

    with ledger_of(config) as ledger:
        change = planned(ledger.engine, model, name)
        if change.setbacks:
            say(printable(setback_lines(change)))
            if not (yes or (sys.stdin.isatty() and typer.confirm(f"Use {change.new.id} all the same?", err=True))):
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
