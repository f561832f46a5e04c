"""The commands that read a folder of images."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from monai_conformal.cli.console import check_out, progress, say
from monai_conformal.errors import InputError

if TYPE_CHECKING:
    from monai_conformal.dicom.cases import FileTally

Folder = Annotated[
    Path,
    typer.Argument(
        metavar="DICOM_DIR", help="A folder of images. It is searched recursively, whatever the file names."
    ),
]
Bundle = Annotated[
    str, typer.Option(help="The model: a MONAI bundle's folder, or the name of a shipped bundle such as chest_xray.")
]
Classifier = Annotated[
    str | None,
    typer.Option(
        help="The model: a MONAI bundle's folder, or the name of a shipped bundle such as chest_xray. Leave it out to "
        "run a drafter's bundle alone."
    ),
]
Device = Annotated[
    str | None, typer.Option(help="Where to run the network, such as cpu or cuda:1. By default, a GPU if there is one.")
]

_DRAFTER = "The drafter: a bundle whose network returns a report, or top_class to name the model's most likely class."


def infer(
    folder: Folder,
    bundle: Bundle,
    out: Annotated[
        Path, typer.Option(help="The score table to write: CSV, TSV or xlsx. It is replaced when the run ends.")
    ],
    labels: Annotated[
        Path | None,
        typer.Option(
            help="A table of labels and attributes to add to the scores. Its id column holds a file name, a path "
            "within the folder, a SOP, series or study UID, or an accession number. The ground truth is under "
            "label, label_<finding> or, for a segmentation, mask."
        ),
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(
            help="The policy that you will calibrate with. It gives the task and the model's settings, and the DICOM "
            "attributes that it groups by are added to the table."
        ),
    ] = None,
    device: Device = None,
    workers: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="The number of processes that read files. By default there are up to 16 for a GPU, and none for a "
            "CPU. In a container they need shared memory.",
        ),
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The number of cases per pass of the network. By default it is 128 for 2D images on a GPU, and "
            "otherwise 1. Batches change the last digits of the scores.",
        ),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Continue the interrupted run for this --out. The model, the policy and the labels must be the same.",
        ),
    ] = False,
    hash_ids: Annotated[
        bool,
        typer.Option(
            "--hash-ids",
            help="Replace identifiers and file names with keyed hashes, so that the table can be shared. The key comes "
            "from --key-file or MONAI_CONFORMAL_HASH_KEY, and has at least 32 characters.",
        ),
    ] = False,
    key_file: Annotated[
        Path | None, typer.Option(help="A file that holds the key for the hashes. Implies --hash-ids.")
    ] = None,
    keep_column: Annotated[
        list[str] | None,
        typer.Option(
            help="A column of --labels to keep in the shared table, which otherwise gets only the labels and the "
            "groups' attributes. Can be repeated. Implies --hash-ids."
        ),
    ] = None,
    lookup: Annotated[
        Path | None,
        typer.Option(
            help="A table to write that maps each hash to its original. Keep it as private as the key. Implies "
            "--hash-ids."
        ),
    ] = None,
    dropout_passes: Annotated[
        int | None,
        typer.Option(
            help="Run each case this many more times with Monte Carlo dropout, such as 30, and add three uncertainty "
            "columns. They change no decision."
        ),
    ] = None,
    dropout_rate: Annotated[
        float | None,
        typer.Option(
            help="The rate of every dropout layer during those passes. By default each layer keeps its own rate."
        ),
    ] = None,
) -> None:
    """Score a folder of images into a score table, for `calibrate`, `predict` and `evaluate`.

    DICOM files are found by their content. PNG, JPEG and NIfTI files are scored only if --labels names them. A damaged
    file is reported, the rest are scored, and the exit code is 1. Under torchrun, the processes share the scoring.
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
    out: Annotated[
        Path,
        typer.Option(
            help="The folder for the reports. A report replaces this model's earlier one on the same study, and all "
            "other files stay."
        ),
    ],
    bundle: Classifier = None,
    calibration: Annotated[
        Path | None,
        typer.Option(
            help="The calibration file, which must have been made for this model. By default, the bundle's own."
        ),
    ] = None,
    drafter: Annotated[str | None, typer.Option(help=f"{_DRAFTER} Needs --gate.")] = None,
    gate: Annotated[
        str | None,
        typer.Option(help="The gate that was calibrated for the drafter: its file, or a bundle that ships one."),
    ] = None,
    device: Device = None,
    attributes: Annotated[
        Path | None,
        typer.Option(
            help="For a segmentation of NIfTI, PNG or JPEG files: a table with the file names under id, and the "
            "attributes that the calibration groups by."
        ),
    ] = None,
) -> None:
    """Write a report for each study in a folder.

    A study gets a DICOM structured report, a picture and a JSON file, and for a segmentation also a DICOM SEG. A
    segmentation also takes a folder of NIfTI, PNG or JPEG files, and then writes its masks as NIfTI or PNG.
    """
    from monai_conformal.pipeline.folder import report_folder

    _finish(report_folder(folder, bundle, out, calibration, device, progress, drafter, gate, attributes), out)


def draft(
    folder: Folder,
    drafter: Annotated[str, typer.Option(help=_DRAFTER)],
    out: Annotated[Path, typer.Option(help="The draft table to write: CSV, TSV or xlsx.")],
    bundle: Classifier = None,
    calibration: Annotated[
        Path | None, typer.Option(help="The calibration that the gate will be used with. By default, the bundle's own.")
    ] = None,
    labels: Annotated[
        Path | None,
        typer.Option(
            help="A table with id, and either the reference report under reference or a verdict on the draft under "
            "aligned. For top_class, class labels are enough. A patient_id there overrides the header's."
        ),
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(help="The gate's policy. The DICOM attributes that it groups by are added to the table."),
    ] = None,
    device: Device = None,
) -> None:
    """Draft a report for each study in a folder, and write the draft table for `gate calibrate`."""
    from monai_conformal.pipeline.draft_table import draft_folder

    files = {"calibration": calibration, "labels": labels, "policy": policy}
    check_out(out, *filter(None, files.values()))
    _finish(draft_folder(folder, bundle, drafter, out, **files, device=device, progress=progress), out)


def fit_outliers(
    folder: Folder,
    bundle: Bundle,
    out: Annotated[
        Path,
        typer.Option(
            help="The file to write. To use it, save it in the bundle as models/outliers.safetensors, then score and "
            "calibrate again."
        ),
    ],
    policy: Annotated[
        Path | None, typer.Option(help="A policy, if the model needs its classes or model settings.")
    ] = None,
    device: Device = None,
) -> None:
    """Fit an outlier test on a model's training images, so that unusual images are flagged.

    It needs at least 50 cases, and uses at most 5,000. Do not calibrate on these patients.
    """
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
