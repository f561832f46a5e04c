"""The commands that read DICOM folders."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from monai_conformal.cli.console import check_out, progress, say
from monai_conformal.errors import InputError

if TYPE_CHECKING:
    from monai_conformal.dicom.cases import FileTally

Folder = Annotated[Path, typer.Argument(metavar="DICOM_DIR", help="A folder of DICOM files, searched recursively.")]
Bundle = Annotated[str, typer.Option(help="A bundle's folder, or the name of a shipped one, such as chest_xray.")]
Classifier = Annotated[
    str | None, typer.Option(help="A bundle's folder, or a shipped one such as chest_xray. A drafter can do without.")
]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default a GPU when there is one.")]

_HASH_IDS = "Replace identifiers and file names with hashes. The key is in --key-file or MONAI_CONFORMAL_HASH_KEY."
_DRAFTER = "A bundle whose network returns a draft, or top_class to word the model's most likely class."


def infer(
    folder: Folder,
    bundle: Bundle,
    out: Annotated[Path, typer.Option(help="The score table to write: CSV, TSV or xlsx.")],
    labels: Annotated[
        Path | None,
        typer.Option(help="Labels, masks or attributes to join. Its id is a file name, UID or accession number."),
    ] = None,
    policy: Annotated[Path | None, typer.Option(help="Also write the DICOM attributes that it groups by.")] = None,
    device: Device = None,
    workers: Annotated[
        int | None, typer.Option(min=0, help="Processes that read files. By default up to 16 for a GPU, else none.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Cases per pass of the network. By default 128 images on a GPU, else 1.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the interrupted run for this --out.")] = False,
    hash_ids: Annotated[bool, typer.Option("--hash-ids", help=_HASH_IDS)] = False,
    key_file: Annotated[Path | None, typer.Option(help="A file with the key. Implies --hash-ids.")] = None,
    keep_column: Annotated[
        list[str] | None, typer.Option(help="A further column of --labels to share as it is. Implies --hash-ids.")
    ] = None,
    lookup: Annotated[
        Path | None, typer.Option(help="A private table to write, from hash to original. Implies --hash-ids.")
    ] = None,
    dropout_passes: Annotated[
        int | None, typer.Option(help="Add uncertainty columns from this many Monte Carlo dropout passes, such as 30.")
    ] = None,
    dropout_rate: Annotated[
        float | None, typer.Option(help="Every dropout layer's rate in those passes. By default its own.")
    ] = None,
) -> None:
    """Score DICOM images, or the PNG, JPEG and NIfTI files named in --labels, into a table for calibrate and predict.

    Under torchrun, the processes share the scoring.
    """
    from monai_conformal.pipeline.infer.pseudonyms import Sharing
    from monai_conformal.pipeline.infer.run import infer_folder
    from monai_conformal.pipeline.infer.scorer import Dropout, Parallelism

    inputs = list(filter(None, (labels, policy, key_file)))
    check_out(out, *inputs)
    if lookup and lookup.resolve() in [path.resolve() for path in (out, *inputs)]:
        raise InputError(f"--lookup would replace {lookup}, which another option names. Give another name.")
    sharing = Sharing(key_file, keep_column or (), lookup) if hash_ids or key_file or keep_column or lookup else None
    dropout, parallelism = Dropout(dropout_passes, dropout_rate), Parallelism(workers, batch_size)
    run = partial(infer_folder, folder, bundle, out, labels, policy, device, progress)
    if tally := run(resume=resume, sharing=sharing, dropout=dropout, parallelism=parallelism):
        _finish(tally, out)


def report(
    folder: Folder,
    out: Annotated[Path, typer.Option(help="The folder for the reports. Those of other studies stay.")],
    bundle: Classifier = None,
    calibration: Annotated[Path | None, typer.Option(help="By default the bundle's own.")] = None,
    drafter: Annotated[str | None, typer.Option(help=f"{_DRAFTER} Needs --gate.")] = None,
    gate: Annotated[str | None, typer.Option(help="The drafter's gate: a file, or a bundle that ships one.")] = None,
    device: Device = None,
    attributes: Annotated[
        Path | None, typer.Option(help="For NIfTI files or pictures: a table with id and the attributes to group by.")
    ] = None,
) -> None:
    """Write a structured report, a picture and JSON for each study, and a segmentation's masks."""
    from monai_conformal.pipeline.folder import report_folder

    _finish(report_folder(folder, bundle, out, calibration, device, progress, drafter, gate, attributes), out)


def draft(
    folder: Folder,
    drafter: Annotated[str, typer.Option(help=_DRAFTER)],
    out: Annotated[Path, typer.Option(help="The draft table to write: CSV, TSV or xlsx.")],
    bundle: Classifier = None,
    calibration: Annotated[Path | None, typer.Option(help="The one that the gate will be used with.")] = None,
    labels: Annotated[
        Path | None, typer.Option(help="A table with id, and reference or aligned; for top_class, labels will do.")
    ] = None,
    policy: Annotated[Path | None, typer.Option(help="A gate's policy: also write what it groups by.")] = None,
    device: Device = None,
) -> None:
    """Draft a report for each study, into a table for gate calibrate."""
    from monai_conformal.pipeline.draft_table import draft_folder

    files = {"calibration": calibration, "labels": labels, "policy": policy}
    check_out(out, *filter(None, files.values()))
    _finish(draft_folder(folder, bundle, drafter, out, **files, device=device, progress=progress), out)


def fit_outliers(
    folder: Folder,
    bundle: Bundle,
    out: Annotated[Path, typer.Option(help="The file to write. A bundle uses it as models/outliers.safetensors.")],
    policy: Annotated[Path | None, typer.Option(help="For its settings of the model.")] = None,
    device: Device = None,
) -> None:
    """Learn from a model's training images what an ordinary one looks like, for the outlier test."""
    from monai_conformal.pipeline import outliers

    check_out(out, *filter(None, [policy]))
    _finish(outliers.fit_outliers(folder, bundle, out, policy, device, progress), out)


def _finish(tally: "FileTally", out: Path) -> None:
    for error in tally.unreadable:
        say(f"Error: {error}")
    for reason, count in tally.skipped.most_common():
        say(f"Skipped {_counted(count, 'file')}: {reason}.")
    if tally.resumed:
        say(f"Kept the scores of {tally.resumed} {tally.nouns[tally.resumed != 1]} from the interrupted run.")
    if tally.drafts:
        say(f"Released {_counted(tally.drafts['released'], 'draft')} and withheld {tally.drafts['withheld']}.")
    result = "Nothing was written." if tally.failed_wholly else f"Wrote {out}."
    say(f"Scored {tally.scored} {tally.nouns[tally.scored != 1]}. {result}")
    if tally.unreadable:
        say(f"{_counted(len(tally.unreadable), 'error')}, named above.")
        raise typer.Exit(1)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
