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
    config: Annotated[Path, typer.Option(help="The node file.")],
    source: Annotated[str, typer.Option("--from", metavar="NAME", help="A destination's name or AE title.")],
    out: Annotated[Path, typer.Option(help="A new folder, or that of an earlier run to continue.")],
    since: Annotated[str | None, typer.Option(metavar="DATE", help="The first day, like 2024-01-31.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="The last day.")] = None,
    modality: Annotated[list[str] | None, typer.Option(metavar="M", help="Only studies with one, like CR,DX.")] = None,
    patients: Annotated[int | None, typer.Option(min=1, help="How many to draw at random. Default: all.")] = None,
    seed: Annotated[int, typer.Option(help="The same seed draws the same patients.")] = 0,
    accessions: Annotated[Path | None, typer.Option(help="A table of the accession numbers to fetch.")] = None,
    move: Annotated[bool, typer.Option("--move", help="Use C-MOVE even if the PACS has C-GET.")] = False,
) -> None:
    """Fetch the studies of a random sample of patients, or of accession numbers, from a PACS."""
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
        say(f"Warning: --patients asks for {patients:,}. For more, widen the period and give a new folder.")
    for why, count in Counter(cohort.unmatched.values()).most_common():
        say(f"Warning: {count:,} of the accession numbers brought nothing: {why}.")
    for why, count in Counter(failures).most_common(5):
        say(f"Failed, {count:,} of the studies: {why}.")
    if failures:
        say("The sample is not whole. The same command tries these studies again.")
        raise typer.Exit(1)
