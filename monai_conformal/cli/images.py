"""The commands that read DICOM folders."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from monai_conformal.cli.console import check_out, progress, say

if TYPE_CHECKING:
    from monai_conformal.pipeline.cases import Tally

Folder = Annotated[Path, typer.Argument(metavar="DICOM_DIR", help="A folder of DICOM files, searched recursively.")]
Bundle = Annotated[str, typer.Option(help="A bundle's folder, or the name of a shipped one, such as chest_xray.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default a GPU when there is one.")]

_DRAFTER = "A drafter's bundle, or top_class to word the model's most likely class."


def infer(
    folder: Folder,
    bundle: Bundle,
    out: Annotated[Path, typer.Option(help="The score table to write: CSV, TSV or xlsx.")],
    labels: Annotated[
        Path | None, typer.Option(help="A table to join. Its id is a file name, a UID or an accession number.")
    ] = None,
    policy: Annotated[Path | None, typer.Option(help="Also write the DICOM attributes that it groups by.")] = None,
    device: Device = None,
) -> None:
    """Score DICOM images into a table for calibrate and predict."""
    from monai_conformal.pipeline.infer import infer_folder

    check_out(out, *filter(None, (labels, policy)))
    _finish(infer_folder(folder, bundle, out, labels, policy, device, progress), out)


def report(
    folder: Folder,
    bundle: Bundle,
    out: Annotated[Path, typer.Option(help="The folder for the reports. Earlier reports in it are removed.")],
    calibration: Annotated[Path | None, typer.Option(help="By default the bundle's own.")] = None,
    drafter: Annotated[str | None, typer.Option(help=f"{_DRAFTER} Needs --gate.")] = None,
    gate: Annotated[str | None, typer.Option(help="The drafter's gate: a file, or a bundle that ships one.")] = None,
    device: Device = None,
) -> None:
    """Write a structured report, a picture and JSON for each study."""
    from monai_conformal.pipeline.report_folder import report_folder

    _finish(report_folder(folder, bundle, out, calibration, device, progress, drafter, gate), out)


def draft(
    folder: Folder,
    bundle: Bundle,
    drafter: Annotated[str, typer.Option(help=_DRAFTER)],
    out: Annotated[Path, typer.Option(help="The draft table to write: CSV, TSV or xlsx.")],
    calibration: Annotated[Path | None, typer.Option(help="The one that the gate will be used with.")] = None,
    labels: Annotated[
        Path | None, typer.Option(help="A table with id, and reference or aligned; for top_class, label will do.")
    ] = None,
    policy: Annotated[Path | None, typer.Option(help="A gate's policy: also write what it groups by.")] = None,
    device: Device = None,
) -> None:
    """Draft a report for each study, into a table for gate calibrate."""
    from monai_conformal.pipeline.draft_folder import draft_folder

    check_out(out, *filter(None, (calibration, labels, policy)))
    tally = draft_folder(
        folder,
        bundle,
        drafter,
        out,
        calibration=calibration,
        labels=labels,
        policy=policy,
        device=device,
        progress=progress,
    )
    _finish(tally, out)


def _finish(tally: "Tally", out: Path) -> None:
    for error in tally.unreadable:
        say(f"Error: {error}")
    for reason, count in tally.skipped.most_common():
        say(f"Skipped {_counted(count, 'file')}: {reason}.")
    if tally.drafts:
        say(f"Released {_counted(tally.drafts['released'], 'draft')} and withheld {tally.drafts['withheld']}.")
    result = "Nothing was written." if tally.failed_wholly else f"Wrote {out}."
    say(f"Scored {tally.scored} {tally.nouns[tally.scored != 1]}. {result}")
    if tally.unreadable:
        say(f"{_counted(len(tally.unreadable), 'error')}, named above.")
        raise typer.Exit(1)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
