"""The commands that run a DICOM node."""

import logging
from pathlib import Path
from typing import Annotated, Literal

import typer

from monai_conformal.cli.console import progress, say


def serve(
    config: Annotated[
        Path | None, typer.Option(help="The node file. Without one: the chest model, as CONFORMAL on 127.0.0.1:11112.")
    ] = None,
    role: Annotated[
        Literal["listener", "worker", "both"],
        typer.Option(
            case_sensitive=False, help="A listener receives. A worker scores and sends. Apart, they need PostgreSQL."
        ),
    ] = "both",
) -> None:
    """Receive studies over DICOM and send their reports on."""
    from monai_conformal.node.config import read_config

    settings = read_config(config)  # before torch is imported, so that a mistake is told at once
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
) -> None:
    """Start a node and a small PACS, send studies over DICOM, and show what comes back."""
    from monai_conformal.app.demo import run_demo
    from monai_conformal.app.demo_text import describe

    _show_log(logging.ERROR)
    found, results = run_demo(folder, bundle, out, say, progress)
    typer.echo("\n" + describe(found, results, out))
    if found.unreadable or any(result.failed for result in results):
        raise typer.Exit(1)


def _show_log(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handler.setLevel(level)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("monai_conformal").setLevel(level)
