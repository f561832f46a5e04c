"""Fetch a cohort from one of the node file's destinations."""

import ssl
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from monai_conformal.dicom.history import history_text
from monai_conformal.errors import InputError, listed
from monai_conformal.node.config import NodeConfig
from monai_conformal.node.receive.listener import Listener
from monai_conformal.pacs.archive import Archive, Study
from monai_conformal.pacs.cohort import Cohort, Request, Survey
from monai_conformal.pacs.destinations import Destination
from monai_conformal.pacs.dimse import DroppedError, NotTakenError, PeerRefusedError, UnavailableError
from monai_conformal.pacs.dimse_archive import DimseArchive
from monai_conformal.pacs.download import Download, open_download
from monai_conformal.pacs.web_archive import WebArchive
from monai_conformal.progress import Progress, quietly
from monai_conformal.tables.names import comparable

_FAILURES_AT_THE_START = 10


class Fetched(NamedTuple):
    cohort: Cohort
    earlier: int  # studies that an earlier run fetched
    failures: list[str]  # a reason for each study that did not come


def fetch_studies(
    config: NodeConfig, source: str, out: Path, request: Request, move: bool = False, progress: Progress = quietly
) -> Fetched:
    name, peer = _destination(config, source)
    if move and peer.url:
        raise InputError(f"--move is for a PACS with an AE title, but {name} has a url. Leave out --move.")
    if request.since and request.until and request.since > request.until:
        raise InputError(f"--since {request.since} is after --until {request.until}. Swap them.")
    peer.check()
    with open_download(out) as download, ExitStack() as stack:
        cohort = download.earlier_cohort(name, request)
        try:
            archive = _connect(config, peer, download, move, stack)
            if cohort is None:
                survey = Survey(archive, request, progress)
                if not (cohort := survey.cohort()).patients:
                    why = next(iter(cohort.unmatched.values()), "")
                    hint = f"For the first accession number: {why}" if why else "Check --since, --until and --modality"
                    raise InputError(f"{name} has no matching study. {hint}.")
                download.begin(name, request, cohort, history_text(survey.histories(cohort)))
            return _retrieve(archive, download, cohort, progress)
        except NotTakenError as error:
            again = " The same command continues where this one stopped." if cohort and out.exists() else ""
            raise InputError(f"Can't fetch from {name}: {error}.{again}") from None


def _destination(config: NodeConfig, source: str) -> tuple[str, Destination]:
    named = config.named_destinations()
    if source in named:
        return source, named[source]
    alike = [
        (name, peer)
        for name, peer in named.items()
        if comparable(source) in (comparable(name), comparable(peer.ae_title or name))
    ]
    if len(alike) == 1:
        return alike[0]
    if not named:
        raise InputError("The node file has no destinations. Add the PACS there, with ae_title, host and port, or url.")
    fault = "matches several destinations" if alike else "is not a destination"
    raise InputError(f"--from {source} {fault} in the node file. Give one of {listed(named)}.")


def _connect(config: NodeConfig, peer: Destination, download: Download, move: bool, stack: ExitStack) -> Archive:
    if peer.url:
        return stack.enter_context(closing(WebArchive(peer, download.keep_bytes)))
    listening = stack.enter_context(ExitStack())  # ends last, once the PACS has been told to stop
    archive = stack.enter_context(DimseArchive(peer, config.listen.ae_title, download.keep_bytes, move))
    if archive.moves:
        if config.tls:
            config.tls.context(ssl.Purpose.CLIENT_AUTH)  # so that its faults are not taken for a busy port
        try:
            listening.enter_context(Listener(config, download.incoming, download.keep))
        except InputError as error:
            raise InputError(
                f"C-MOVE sends the images to the node's address. {error} If that is a running node, stop it while "
                "you fetch, or use a node file whose listen has another AE title and port that the PACS knows."
            ) from None
    return archive


def _retrieve(archive: Archive, download: Download, cohort: Cohort, progress: Progress) -> Fetched:
    studies = [study for own in cohort.patients for study in own]
    rest = [study for study in studies if not download.has(study)]
    failures: dict[str, str] = {}
    download.write_table(cohort, failures)
    try:
        for done, study in enumerate(progress(rest, "Fetching studies", len(rest)), 1):
            try:
                _fetch_study(archive, download, study)
            except PeerRefusedError as error:
                failures[study.uid] = str(error)
                if len(failures) == done == _FAILURES_AT_THE_START and len(rest) == len(studies):
                    raise UnavailableError(f"the first {done} studies all failed. For the last one, {error}") from None
    finally:
        download.write_table(cohort, failures)
    return Fetched(cohort, len(studies) - len(rest), list(failures.values()))


def _fetch_study(archive: Archive, download: Download, study: Study) -> None:
    try:
        download.fetch(archive, study)
    except DroppedError:
        download.fetch(archive, study)
