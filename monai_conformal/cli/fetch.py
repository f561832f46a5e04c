"""The command that brings studies from a PACS."""

import re
from collections import Counter
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Annotated

import typer

from monai_conformal.cli.console import progress, say
from monai_conformal.errors import InputError


def _day(flag: str, text: str | None) -> date | None:
    if text is None:
        return None
    with suppress(ValueError):
        if (day := date.fromisoformat(re.sub(r"[./]", "-", text.strip()))).year in range(1902, 2200):
            return day
    raise InputError(f"{flag} {text} is not a date. Give the year first, like 2024-01-31.")


def fetch(
    config: Annotated[Path, typer.Option(help="The node file, which lists the PACS under destinations.")],
    source: Annotated[
        str, typer.Option("--from", metavar="NAME", help="The name or AE title of the destination to fetch from.")
    ],
    out: Annotated[Path, typer.Option(help="A new or empty folder, or the folder of an earlier run to continue.")],
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="The earliest study date to include, such as 2024-01-31.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="The latest study date to include.")] = None,
    modality: Annotated[
        list[str] | None,
        typer.Option(metavar="M", help="Fetch only studies with a series of one of these modalities, such as CR,DX."),
    ] = None,
    patients: Annotated[
        int | None, typer.Option(min=1, help="How many patients to sample at random. The default is all of them.")
    ] = None,
    seed: Annotated[
        int, typer.Option(help="The seed of the sample. With the same seed, a larger sample contains a smaller one.")
    ] = 0,
    accessions: Annotated[
        Path | None,
        typer.Option(
            help="Fetch only the accession numbers in this table. They are read from the column 'accession' or 'id', "
            "or from its only column. A workbook needs the header."
        ),
    ] = None,
    move: Annotated[
        bool,
        typer.Option(
            "--move",
            help="Use C-MOVE even if the PACS offers C-GET. C-MOVE sends to the node's address, so stop the node "
            "first.",
        ),
    ] = False,
) -> None:
    """Fetch the studies of a random sample of patients from a PACS.

    Each sampled patient brings all of their matching studies, and each study comes whole. With --since or --until,
    studies without a date are left out. studies.csv in the folder lists every study and its status.

    After an interruption or a failure, run the same command again to fetch the rest of the same sample.
    """
    days = _day("--since", since), _day("--until", until)
    modalities = tuple(sorted(set(re.findall(r"\w+", " ".join(modality or ()).upper()))))

    from monai_conformal.app.fetch import fetch_studies
    from monai_conformal.dicom.history import STUDIES_FILE
    from monai_conformal.node.config import read_config
    from monai_conformal.pacs.accessions import read_accessions
    from monai_conformal.pacs.cohort import Request

    request = Request(*days, modalities, patients, seed, read_accessions(accessions) if accessions else ())
    cohort, earlier, failures = fetch_studies(read_config(config), source, out, request, move, progress)
    total, before = sum(map(len, cohort.patients)), f" ({earlier:,} by an earlier run)" if earlier else ""
    say(f"Patients: {len(cohort.patients):,} of the {cohort.eligible:,} that match.")
    say(f"Studies fetched: {total - len(failures):,} of {total:,}{before}. {out / STUDIES_FILE} lists them.")
    if patients and patients > cohort.eligible:
        say(
            f"Warning: --patients asks for {patients:,}, but fewer match. To get more, widen the period and give a "
            "new folder."
        )
    for why, count in Counter(cohort.unmatched.values()).most_common():
        say(f"Warning: {count:,} of the accession numbers could not be fetched: {why}.")
    for why, count in Counter(failures).most_common(5):
        say(f"{count:,} of the studies could not be fetched from the PACS: {why}.")
    if failures:
        say("The sample is incomplete. Run the same command again to retry these studies.")
        raise typer.Exit(1)
