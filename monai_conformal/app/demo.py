"""Send studies to a node over real DICOM, and gather what a small PACS gets back."""

import json
import re
import secrets
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from pydicom import dcmread

from monai_conformal.app.demo_studies import Found, Study, find_studies, sample_studies
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.dicom.header import read_file, read_header, text_of
from monai_conformal.errors import InputError
from monai_conformal.files import replacing, write_text
from monai_conformal.gate.gate import Gate
from monai_conformal.models.bundle import bundle_gate, find_bundle, read_metadata
from monai_conformal.node.config import Listen, ListenerConfig, ModelEntry, NodeConfig, Web
from monai_conformal.node.receive.listener import Listener
from monai_conformal.node.service import Node, running_node
from monai_conformal.node.store.spool import Spool
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.pacs.destinations import Destination
from monai_conformal.pacs.dimse import Endpoint, PeerRefusedError, UnavailableError, connected
from monai_conformal.pipeline.top_class import TOP_CLASS
from monai_conformal.progress import Progress
from monai_conformal.reports.formats import FORMATS
from monai_conformal.reports.formats.sr_reader import SrContent, read_sr
from monai_conformal.reports.report import ReportRecord
from monai_conformal.web.server import dashboard
from monai_conformal.web.users import add_user

_OUTPUT_NAME = re.compile(r"study-\d+(\..*)")
_OUTPUT_ENDINGS = {".png", *(one.ending for one in FORMATS.values())}
_QUIET_SECONDS = 1
_PATIENCE_SECONDS = 300


@dataclass
class DemoResult:
    """What became of a study. `sr` is read from the structured report that the PACS received."""

    study: Study
    sr: SrContent | None = None
    record: ReportRecord | None = None
    picture: Path | None = None
    remarks: list[str] = field(default_factory=list)
    failed: bool = False


@contextmanager
def running_demo(
    folder: Path | None, bundle: str, out: Path, say: Callable[[str], None], progress: Progress
) -> Iterator[tuple[Found, list[DemoResult], NodeConfig, Node]]:
    """The node and the PACS run on inside the block."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder for the reports.")
    with TemporaryDirectory(prefix="monai-conformal-demo-") as name:
        scratch = Path(name)
        found = find_studies(folder) if folder else sample_studies(scratch / "samples")
        models = (_entry(bundle),)
        say(f"Loading the model {bundle}...")
        scorers = open_scorers(models)
        archived: dict[str, Path] = {}

        def archive(received: Path, caller: str, broken_off: bool = False) -> None:
            if not broken_off:
                uid = read_header(received).SOPInstanceUID
                archived[uid] = received.replace(received.with_suffix(".dcm"))

        with Listener(ListenerConfig(listen=Listen(ae_title="DEMO_PACS", port=0)), scratch, archive) as pacs:
            config = NodeConfig(
                listen=Listen(port=0),
                storage=scratch / "node",
                quiet_seconds=_QUIET_SECONDS,
                models=models,
                destinations=(Destination(ae_title=pacs.ae_title, host=pacs.host, port=pacs.port),),
            )
            with running_node(config, scorers) as node:
                address = Destination(ae_title=config.listen.ae_title, host=config.listen.host, port=node.port)
                say(f"Sending over DICOM to the node, {address}. It reports to {config.destinations[0]}.")
                results = [_send(study, address) for study in progress(found.studies, "Sending", len(found.studies))]
                for left in progress(reversed(range(len(results))), "Scoring", len(results)):
                    _wait(node, left)
                _clear(out)
                for number, result in enumerate(results, 1):
                    _collect(result, node, Spool(config.storage), archived, out / f"study-{number}")
                yield found, results, config, node


def _entry(bundle: str) -> ModelEntry:
    """With the plain drafter, if the bundle ships a gate that was made with its present calibration."""
    root = find_bundle(bundle)
    gate, calibration = bundle_gate(root), read_metadata(root).conformal.calibration
    if gate and calibration and Gate.load(gate).inputs.calibration == Calibration.load(root / calibration).id:
        return ModelEntry(bundle=bundle, drafter=TOP_CLASS, gate=str(gate))
    return ModelEntry(bundle=bundle)


def _send(study: Study, node: Destination) -> DemoResult:
    result = DemoResult(study)
    try:
        with connected(Endpoint("DEMO_MODALITY"), node, study.headers.values()) as store:
            for file in study.headers:
                try:
                    store(read_file(file))
                except (PeerRefusedError, InputError) as error:
                    result.remarks.append(f"{file} was not taken: {error}")
    except UnavailableError as error:
        result.remarks.append(f"The node did not take it: {error}")
    except ValueError:
        result.remarks.append("It can't be sent: its SOP Class UID or transfer syntax is invalid")
    result.failed = bool(result.remarks)
    return result


def _wait(node: Node, left: int) -> None:
    """Until only so many studies are unfinished; for the last, until its report has been sent too."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (node.ledger.unfinished_studies() <= left if left else node.is_idle()):
        if time.monotonic() > deadline:
            raise InputError(f"The node has finished nothing for {_PATIENCE_SECONDS} s. Check for a full disk.")
        time.sleep(0.05)


def _clear(out: Path) -> None:
    """Remove what an earlier demo wrote, and nothing else."""
    out.mkdir(parents=True, exist_ok=True)
    for file in out.iterdir():
        if (name := _OUTPUT_NAME.fullmatch(file.name)) and name[1] in _OUTPUT_ENDINGS:
            file.unlink()


def _collect(result: DemoResult, node: Node, spool: Spool, received: dict[str, Path], stem: Path) -> None:
    for run in node.ledger.latest_runs(result.study.uid):
        reason = run.reason
        for file, header in result.study.headers.items():  # name the user's file, not the node's copy
            kept = spool.image_path(result.study.uid, text_of(header, "SOPInstanceUID"))
            reason = reason.replace(str(kept), str(file))
        result.remarks += [reason] if reason else []
        result.failed |= run.state == "failed"
        if report := node.ledger.current_report(run.study, run.model):
            files = {kind: received[each["sop_instance_uid"]] for kind, each in report.record["instances"].items()}
            result.sr = read_sr(dcmread(files["sr"]))
            result.record = report.record
            result.picture = _keep(files, report.record, stem)


def _keep(files: dict[str, Path], record: ReportRecord, stem: Path) -> Path:
    """Write a report's files, and return the PNG."""
    for kind, file in files.items():
        with replacing(stem.with_suffix(FORMATS[kind].ending)) as scratch:
            shutil.copyfile(file, scratch)
    write_text(stem.with_suffix(".json"), json.dumps(record, indent=2) + "\n")
    with replacing(stem.with_suffix(".png")) as scratch:
        Image.fromarray(dcmread(files["picture"]).pixel_array).save(scratch, format="PNG")
    return stem.with_suffix(".png")


def show_dashboard(config: NodeConfig, node: Node, tell: Callable[[str], None]) -> None:
    """Until Ctrl-C or SIGTERM."""
    web, password = Web(users=config.storage / "users.yaml", port=0), secrets.token_hex(8)
    add_user(web.users, password, login="demo", roles=["reviewer", "admin"], name="Reviewer^Demo", organization="Demo")
    with dashboard(config, web, node.ledger) as address, suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        tell(
            f"\nThe dashboard is at {address}\nLog in as demo, with the password {password}\n"
            f"Send more studies to {config.listen.ae_title} at {config.listen.host}:{node.port}.\n"
            "Ctrl-C stops the node, and deletes its ledger with your reviews."
        )
        while True:
            time.sleep(1)
