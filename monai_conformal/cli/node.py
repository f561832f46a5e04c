"""The commands that run a DICOM node."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from monai_conformal.cli.console import progress, say

users = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Manage the dashboard's users.")

_Login = Annotated[str, typer.Argument(metavar="LOGIN", help="The name that the user logs in with.")]
_UsersFile = Annotated[Path, typer.Option("--users", help="The users file, which the node file names under web.users.")]


def serve(
    config: Annotated[
        Path | None,
        typer.Option(
            help="The node file. Without one, the node runs the chest_xray bundle as CONFORMAL on 127.0.0.1:11112."
        ),
    ] = None,
    role: Annotated[
        Literal["listener", "worker", "both"],
        typer.Option(
            case_sensitive=False,
            help="A listener receives studies. A worker scores them and sends the reports. To run them as separate "
            "processes, the ledger must be in PostgreSQL.",
        ),
    ] = "both",
) -> None:
    """Run a DICOM node that receives studies, scores them and sends the reports.

    Ctrl-C or SIGTERM stops the node. Unfinished work is taken up at the next start.
    """
    from monai_conformal.node.config import read_config

    settings = read_config(config)  # before torch is imported, so that a mistake is reported at once
    from monai_conformal.app import serve
    from monai_conformal.node.service import Role

    _show_log(logging.INFO)
    serve.serve(settings, Role(role))


def demo(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DICOM_DIR]", help="Your studies. By default a sample chest radiograph.")
    ] = None,
    bundle: Annotated[str, typer.Option(help="A bundle's folder, or the name of a shipped one.")] = "chest_xray",
    out: Annotated[Path, typer.Option(help="The folder for the reports.")] = Path("demo-output"),
    keep_running: Annotated[
        bool, typer.Option("--keep-running", help="Then leave the node running, with its dashboard, until Ctrl-C.")
    ] = False,
) -> None:
    """Start a node and a small PACS, send studies over DICOM, and show what comes back."""
    from monai_conformal.app.demo import running_demo, show_dashboard
    from monai_conformal.app.demo_text import describe

    _show_log(logging.ERROR)
    with running_demo(folder, bundle, out, say, progress) as (found, results, config, node):
        typer.echo("\n" + describe(found, results, out, is_sample=folder is None))
        if keep_running:
            show_dashboard(config, node, typer.echo)
    if found.unreadable or any(result.failed for result in results):
        raise typer.Exit(1)


@users.command("add")
def add_user(
    login: _Login,
    file: _UsersFile = Path("users.yaml"),
    role: Annotated[
        list[str] | None,
        typer.Option(
            help="A reviewer labels cases and signs reports, and an admin recalibrates. Repeat the flag to give both "
            "roles. A user without a role can only view."
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="A reviewer's name in signed reports, in DICOM form, such as Doe^Jane^^Dr.")
    ] = None,
    organization: Annotated[str | None, typer.Option(help="A reviewer's organization in signed reports.")] = None,
) -> None:
    """Add a user, or change an existing one.

    The password is asked for, or read from standard input if that is a pipe. It must have 12 to 200 characters. A
    reviewer needs --name and --organization. A running node follows the change without a restart.
    """
    from monai_conformal.web import users

    if sys.stdin.isatty():
        password = typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        password = sys.stdin.readline().rstrip("\r\n")
    user = users.add_user(file, password, login=login, roles=role, name=name, organization=organization)
    typer.echo(f"{user.login} is in {file}, as {' and '.join(user.roles) or 'a user who can only view'}.")


@users.command("remove")
def remove_user(login: _Login, file: _UsersFile = Path("users.yaml")) -> None:
    """Remove a user. Their sessions end at once."""
    from monai_conformal.web import users

    users.remove_user(file, login)


def _show_log(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handler.setLevel(level)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("monai_conformal").setLevel(level)
