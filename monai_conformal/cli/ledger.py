"""The commands that look after a node, running or stopped. All but `recover` need no model."""

import getpass
import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from monai_conformal.errors import InputError, listed

if TYPE_CHECKING:
    from sqlalchemy import Engine

    from monai_conformal.node.store.ledger import Ledger

NodeFile = Annotated[Path | None, typer.Option(help="The node file. Without one, the storage is the folder node-data.")]
_Study = Annotated[
    str | None, typer.Option(help="One study, by its number in the log, its UID or its accession number.")
]


def status(
    config: NodeFile = None,
    study: _Study = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json", help="Print JSON, with times in seconds since 1970 and at most 1,000 entries in a list."
        ),
    ] = False,
) -> None:
    """Show a node's queue, failures, drift alarms and deliveries.

    With --study, it shows the history of one study: what arrived, what each model reported, and what was sent where.
    That output contains UIDs and the accession number.

    The node may be running or stopped. The exit code is 0 whenever the ledger could be read.
    """
    from monai_conformal.node.config import read_config
    from monai_conformal.node.status import history, overview
    from monai_conformal.node.status_text import node_lines, printable, study_lines
    from monai_conformal.node.store.database import open_ledger
    from monai_conformal.node.store.presence import live_processes

    settings = read_config(config)
    with open_ledger(settings) as ledger:
        if study is None:
            live = live_processes(ledger.engine, settings.takeover_seconds)
            processes = [{"id": one.id, "host": one.host, "roles": one.roles} for one in live]
            state = overview(ledger.engine, settings.named_destinations())
            result: object = {"processes": processes, **state}
            text = printable(node_lines(state, live))
        else:
            histories = [history(ledger.engine, number) for number in _studies(ledger.engine, study)]
            result, text = {"studies": histories}, "\n\n".join(printable(study_lines(one)) for one in histories)
    typer.echo(json.dumps(result, indent=2) if as_json else text)


def resend(
    config: NodeFile = None,
    destination: Annotated[
        str | None, typer.Option(help="Send only to this destination. Give the name that `status` shows.")
    ] = None,
    study: _Study = None,
) -> None:
    """Make the node retry its pending and refused deliveries now.

    With --study, the study's current reports are also sent once more, with the same content and UIDs. After retention
    has deleted a study's images, only its structured report can be sent.

    While a destination is down, its deliveries wait for the next attempt. Restarting the node tries at once.
    """
    from monai_conformal.node.config import read_config
    from monai_conformal.node.send import outbox
    from monai_conformal.node.store.database import open_ledger

    settings = read_config(config)
    names = settings.named_destinations()
    if destination is not None and destination not in names:
        remedy = f"Give one of {listed(names)}." if names else "Give the node file with --config."
        raise InputError(f"There is no destination {destination!r}. {remedy}")
    with open_ledger(settings) as ledger:
        count = outbox.resend(ledger.engine, destination, _one_study(ledger.engine, study))
    typer.echo(f"The node will send {count} object{'s' * (count > 1)} again." if count else "Nothing to send again.")


def retry(config: NodeFile = None, study: _Study = None) -> None:
    """Make the node score its failed studies again.

    With --study, that one study is scored again with the current models, whether or not it failed. A new report is sent
    only if the result changed. The images must still be stored. A series whose transfer was cut off is then taken to be
    complete.
    """
    with ledger_of(config) as ledger:
        number = _one_study(ledger.engine, study)
        count = ledger.retry(number)
    if number and not count:
        raise InputError(
            f"Study {number} can't be retried: it is in the queue already, or its images are deleted and must be sent "
            "again."
        )
    noun = "study" if count == 1 else "studies"
    typer.echo(f"The node will score {count} {noun} again." if count else "No failed study has images to score.")


def dismiss(
    config: NodeFile = None,
    study: _Study = None,
    every: Annotated[bool, typer.Option("--all", help="Dismiss every study that failed or was set aside.")] = False,
) -> None:
    """Give up on failed studies.

    A dismissed study leaves the list of failures, and retention may delete its images. If more of the study arrives, it
    is scored as usual.
    """
    from monai_conformal.node.store import retention

    if every == (study is not None):
        raise InputError("Give either --study or --all. `status` lists the failed studies.")
    with ledger_of(config) as ledger:
        number = _one_study(ledger.engine, study)
        count = retention.dismiss(ledger.engine, number, getpass.getuser())
    if number and not count:
        raise InputError(f"Study {number} has not failed, or is dismissed already. See `status --study {number}`.")
    noun = "study" if count == 1 else "studies"
    done = f"Dismissed {count} {noun}. Retention now treats the images like any others."
    typer.echo(done if count else "There is no failed study to dismiss.")


def recover(config: NodeFile = None) -> None:
    """Rebuild a lost, damaged or restored ledger from the storage.

    Stop the node first. The command enters the stored images and reports that are missing from the ledger. It deletes
    nothing and is safe to repeat. Only a backup brings back labels, withheld drafts, drift alarms and recalibrations.
    """
    from monai_conformal.node import recovery
    from monai_conformal.node.config import read_config
    from monai_conformal.node.work.scorer import open_scorers

    settings = read_config(config)
    done = recovery.recover(settings, open_scorers(settings.models), getpass.getuser())
    typer.echo(f"Entered into the ledger: images {done.images:,}, reports {done.reports:,}.")
    typer.echo(f"At the node's next start: studies to score {done.to_score:,}, objects to send {done.to_send:,}.")
    if done.set_aside:
        typer.echo(f"Files that could not be used were moved to {done.set_aside[0].parent}.")
    if done.is_new:
        typer.echo(
            "The ledger is new, so it has no labels, drift alarms or recalibrations, and the node file's calibrations "
            "are in use. If an alarm was raised, calibrate again before you start the node."
        )


def ledger_of(config: Path | None) -> AbstractContextManager["Ledger"]:
    from monai_conformal.node.config import read_config
    from monai_conformal.node.store.database import open_ledger

    return open_ledger(read_config(config))


def _studies(engine: "Engine", key: str) -> list[int]:
    from monai_conformal.node.status import find_studies

    if found := find_studies(engine, key):
        return found
    raise InputError(f"The ledger has no study {key!r:.80}. Give its number in the log, UID or accession number.")


def _one_study(engine: "Engine", key: str | None) -> int | None:
    if key is None:
        return None
    first, *others = _studies(engine, key)
    if others:
        raise InputError(f"{key!r} matches several studies. Give the UID of one. `status --study` lists them.")
    return first
