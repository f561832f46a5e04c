"""The commands that lead from a bundle to a node that is ready."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from monai_conformal.cli.console import say


def init(
    bundle: Annotated[
        str, typer.Argument(metavar="BUNDLE", help="A bundle's folder, or the name of a shipped bundle.")
    ],
    out: Annotated[Path, typer.Option(help="The folder to write to. Existing files are never replaced.")] = Path(),
    pacs: Annotated[
        str | None,
        typer.Option(help="The PACS to fetch studies from and send reports to: AE_TITLE@HOST:PORT, or a DICOMweb URL."),
    ] = None,
) -> None:
    """Write a commented policy.yaml and node.yaml for a bundle.

    Only the bundle's configs are read, so its weights may still be missing. Read both files before you use them, and
    complete any line that is marked FILL THIS IN or CHECK THIS.
    """
    from monai_conformal.app.init import write_starting_files

    say(write_starting_files(bundle, out, pacs))


def wrap(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A Python file that defines `network` and `preprocessing`, or the name or folder of a Hugging Face "
            "image classifier.",
        ),
    ],
    out: Annotated[Path, typer.Option(help="The folder to write the bundle to. It must be new or empty.")],
    weights: Annotated[
        Path | None, typer.Option(help="The trained weights: a state dict, a checkpoint or a safetensors file.")
    ] = None,
    classes: Annotated[
        str | None, typer.Option(help="The names of the network's outputs in their order, such as a,b,c.")
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            help="One of multiclass, ordinal, multilabel, regression and segmentation. By default it is taken from "
            "the source."
        ),
    ] = None,
) -> None:
    """Make a bundle from a training script or a Hugging Face image classifier. Nothing is trained."""
    from monai_conformal.models.wrap import wrapping

    names = [name.strip() for name in classes.split(",")] if classes is not None else []
    say(wrapping.wrap(source, out, weights, names, task))


def check(
    config: Annotated[
        Path | None, typer.Option(help="The node file. Without one, the defaults of `serve` are checked.")
    ] = None,
) -> None:
    """Check a node file without starting the node.

    It loads each model with its calibration and gate, and scores a synthetic DICOM case. It also tests the ports, the
    storage and the database, and contacts each destination by C-ECHO or an empty STOW-RS request. Nothing is stored.

    It prints one line for each result. The exit code is 1 if there is a problem, but not if there are only warnings.
    """
    from monai_conformal.node.config import read_config

    settings = read_config(config)  # before torch is imported, so that a mistake is reported at once
    from monai_conformal.app.check import check_node

    counts: Counter[str] = Counter()
    for result in check_node(settings):
        counts[result.level] += 1
        typer.echo(f"{result.level:<8} {result.subject}: {result.text}")
    verdict = "NOT ready" if counts["PROBLEM"] else "Ready"
    typer.echo(f"\n{verdict}. Problems: {counts['PROBLEM']}. Warnings: {counts['warning']}.")
    if counts["PROBLEM"]:
        raise typer.Exit(1)
