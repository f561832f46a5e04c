"""The command line. Commands import what they need when they run, so that `--help` needs no torch."""

import atexit
import gc
import logging
import os
import sys
import warnings
from typing import Annotated

import typer

from monai_conformal import __version__
from monai_conformal.cli import fetch, gate, images, ledger, monitoring, node, setup, tables
from monai_conformal.cli.console import say
from monai_conformal.errors import InputError

# Rich's tracebacks would show local variables, which may hold patients' data.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

_OFFLINE = (images.infer, tables.calibrate, tables.predict, tables.evaluate, images.report, images.draft)
_SETUP = (images.fit_outliers, setup.wrap, setup.init, setup.check, node.serve)
_UPKEEP = (ledger.status, ledger.resend, ledger.retry, ledger.dismiss, ledger.recover, monitoring.recalibrate)
for command in (*_OFFLINE, *_SETUP, *_UPKEEP, node.demo):
    app.command()(command)
app.command()(fetch.fetch)
app.add_typer(gate.app, name="gate")
app.add_typer(monitoring.labels, name="labels")
app.add_typer(monitoring.calibrations, name="calibration")
app.add_typer(node.users, name="user")


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Conformal prediction sets, masks, intervals and rule-in/rule-out reports for MONAI models.

    Results go to --out or to standard output. Progress and warnings go to standard error. Bad input gives one message
    and exit code 1, and leaves nothing half-written.
    """


def _silence_pydicom() -> None:
    """It quotes invalid values, which may be names or ids, in any thread that uses them and until the process ends."""
    warnings.filterwarnings("ignore", module=r"pydicom\.")
    logging.getLogger("pydicom").propagate = False


def main(arguments: list[str] | None = None) -> None:
    _silence_pydicom()
    atexit.register(gc.freeze)  # or Python would spend up to a second walking torch and MONAI as it exits
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
        try:
            app(arguments, prog_name="monai-conformal")
        except InputError as error:
            say(f"Error: {error}")
            sys.exit(1)
        except OSError as error:
            if not error.errno:
                raise
            say(f"Error: {error.filename or 'The operating system reports'}: {os.strerror(error.errno)}.")
            sys.exit(1)
