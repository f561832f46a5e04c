"""The commands that lead from a bundle to a node that is ready."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from monai_conformal.cli.console import say


def init(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE", help="A bundle's folder, or the name of a shipped one.")],
    out: Annotated[Path, typer.Option(help="The folder to write to. No file in it is replaced.")] = Path(),
    pacs: Annotated[
        str | None, typer.Option(help="Where to fetch from and report to: AE_TITLE@HOST:PORT, or a DICOMweb URL.")
    ] = None,
) -> None:
    """Write a commented policy.yaml and node.yaml for a bundle."""
    from monai_conformal.app.init import write_starting_files

    say(write_starting_files(bundle, out, pacs))


def wrap(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A Python file that defines network and preprocessing, or a Hugging Face classifier's name or folder.",
        ),
    ],
    out: Annotated[Path, typer.Option(help="The bundle's folder, which must be new or empty.")],
    weights: Annotated[Path | None, typer.Option(help="A state dict, a checkpoint or a safetensors file.")] = None,
    classes: Annotated[str | None, typer.Option(help="The outputs' names in the network's order: a,b,c.")] = None,
    task: Annotated[
        str | None,
        typer.Option(help="multiclass, ordinal, multilabel, regression or segmentation. By default the source tells."),
    ] = None,
) -> None:
    """Make a bundle from a training script or a Hugging Face image classifier. Nothing is trained."""
    from monai_conformal.models.wrap import wrapping

    names = [name.strip() for name in classes.split(",")] if classes is not None else []
    say(wrapping.wrap(source, out, weights, names, task))


def check(
    config: Annotated[Path | None, typer.Option(help="The node file. Without one: the defaults of serve.")] = None,
) -> None:
    """Try a node file before go-live: models, calibrations, gates, storage and destinations."""
    from monai_conformal.node.config import read_config

    settings = read_config(config)  # before torch is imported, so that a mistake is told at once
    from monai_conformal.app.check import check_node

    counts: Counter[str] = Counter()
    for result in check_node(settings):
        counts[result.level] += 1
        typer.echo(f"{result.level:<8} {result.subject}: {result.text}")
    verdict = "NOT ready" if counts["PROBLEM"] else "Ready"
    typer.echo(f"\n{verdict}. Problems: {counts['PROBLEM']}. Warnings: {counts['warning']}.")
    if counts["PROBLEM"]:
        raise typer.Exit(1)
