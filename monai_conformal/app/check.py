"""Try everything that a node file names, without starting a node or storing anything."""

import os
import socket
import ssl
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from errno import EADDRINUSE
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
from pydicom import uid

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.fallback import thresholds_for
from monai_conformal.dicom.constructed import write_image
from monai_conformal.errors import InputError
from monai_conformal.gate.drafts import Inputs
from monai_conformal.gate.release import OUTDATED, why_withheld
from monai_conformal.models.bundle import read_metadata
from monai_conformal.models.drafter import BundleDrafter
from monai_conformal.models.model import Model
from monai_conformal.models.scoring import score_cases
from monai_conformal.node.config import ModelEntry, NodeConfig, Web
from monai_conformal.node.store.database import check_ledger
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.pacs.destinations import WITHOUT_MASKS, Destination
from monai_conformal.pacs.dicomweb import probe_stow
from monai_conformal.pacs.dimse import Endpoint, PeerRefusedError, UnavailableError, echo
from monai_conformal.pipeline.drafts import GatedDrafter
from monai_conformal.reports.formats import DICOM_FORMATS, SR_CLASSES
from monai_conformal.tables.groups import ANY, Group, group_key, group_name
from monai_conformal.tasks.voxels import reduced
from monai_conformal.web.server import check_web

_SIDE, _SLICES = 128, 64


def try_model(model: Model, drafter: GatedDrafter | None = None) -> None:
    metadata, is_volume = read_metadata(model.root), model.input.kind == "volume"
    described = metadata.described("inputs", "spatial_shape")
    sides = [side for side in described if isinstance(side, int) and side > 4] if isinstance(described, list) else []
    columns, rows, slices = (*sides, _SLICES)[:3] if len(sides) in (2, 3) else (_SIDE, _SIDE, _SLICES)
    pixels = (np.add.outer(np.linspace(0, 100, rows), np.linspace(0, 155, columns))).astype(np.uint8)
    is_colour = model.input.kind == "image" and "rgb" in str(metadata.described("inputs", "format")).lower()
    series = uid.generate_uid()
    with TemporaryDirectory() as folder:
        files = [Path(folder, f"{place}.dcm") for place in range(slices if is_volume else len(model.input.views) or 1)]
        for place, file in enumerate(files):
            shown = np.stack([pixels, pixels // 2, pixels // 3], axis=-1) if is_colour else pixels
            write_image(file, shown, series, place)
        [output] = score_cases(model, [files])
        if (
            drafter
            and isinstance(writer := drafter.drafter.writer, BundleDrafter)
            and not isinstance(output, InputError)
        ):
            try:
                named = drafter.gate.inputs
                # Only the writer's own parts can differ: the findings were checked when the gate was opened.
                kept = {key: getattr(named, key) for key in ("calibration", "findings", "confidence")}
                named.check(Inputs.of([writer.write(files)]).model_copy(update=kept))
            except InputError as error:
                output = error
    if isinstance(output, InputError):
        raise InputError(str(output).replace(str(files[0]), "The synthetic test case"))
    if (
        output.is_blank
        or not np.isfinite(reduced(output.maps).evidence if output.maps else output.logits.float()).all()
    ):
        raise InputError("The model gives no finite scores for a synthetic case. Check its weights and preprocessing.")


Level = Literal["ok", "warning", "PROBLEM"]
_Findings = Iterator[tuple[Level, str]]


@dataclass(frozen=True)
class CheckResult:
    """A problem means that the node would fail to start, score, guarantee anything or deliver."""

    level: Level
    subject: str
    text: str


def check_node(config: NodeConfig) -> Iterator[CheckResult]:
    has_masks: dict[str, bool] = {}  # by the models' names
    for entry in config.models:
        yield from _results(
            f"model {entry.name or Path(entry.bundle or str(entry.drafter)).name}", _model(entry, has_masks)
        )
    yield from _results("listener", _listener(config))
    if config.web:
        yield from _results("dashboard", _dashboard(config.web))
    yield from _results("storage", _storage(config))
    yield from _results("destinations", _destinations(config))
    for destination in config.destinations:
        findings = _destination(destination, config.listen.ae_title, any(has_masks.values()))
        yield from _results(f"destination {destination}", findings)


def _results(subject: str, findings: _Findings) -> list[CheckResult]:
    """Runs one part's checks. An error becomes a result, so that the other parts are still checked."""
    results = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=UserWarning, module="monai_conformal")
        try:
            for level, text in findings:
                results.append(CheckResult(level, subject, text))
        except InputError as error:
            results.append(CheckResult("PROBLEM", subject, str(error)))
        except (UnavailableError, PeerRefusedError) as error:
            results.append(CheckResult("PROBLEM", subject, f"{error}."))
    return results + [CheckResult("warning", subject, str(one.message)) for one in caught]


def _model(entry: ModelEntry, has_masks: dict[str, bool]) -> _Findings:
    ((name, scorer),) = open_scorers([entry]).items()
    model, calibration = scorer.model, scorer.calibration
    if name in has_masks:
        yield "PROBLEM", f"Another entry is also called {name!r}. Give each a name of its own."
    has_masks[name] = model.has_masks
    found = f"version {model.version}, fingerprint {model.fingerprint}"
    yield "ok", f"{model.name} has its weights ({found})."
    if calibration.policy.has_outputs:
        yield "ok", f"Calibration {calibration.id} is for this model."
    else:
        yield "ok", "It has no classifier, so it rules nothing in or out."
    if scope := calibration.scope.summary():
        yield "ok", f"It decides only within this scope: {scope}."
    yield from _groups(calibration) if calibration.policy.has_outputs else ()
    if scorer.drafter:
        gate = scorer.drafter.gate
        yield "ok", f"Gate {gate.id} is for this calibration and the drafter {scorer.drafter.drafter.writer.name}."
        if gate.is_outdated:
            yield "warning", OUTDATED
        for own in gate.groups:
            if own.threshold is None:
                yield "warning", why_withheld(gate.policy, own, own.group)
        yield from (("warning", line) for line in gate.advice())
    try_model(model, scorer.drafter)
    yield "ok", "It scores a synthetic DICOM case."


def _groups(calibration: Calibration) -> _Findings:
    applied = [thresholds_for(calibration, group) for group in _expected_groups(calibration)]
    if promised := sum(one.basis == "group" for one in applied):
        yield "ok", f"Groups with a guarantee: {promised} of {len(applied)}."
    else:
        yield "PROBLEM", "No group has enough cases for a guarantee. Calibrate on more cases, or use fewer groups."
    yield from dict.fromkeys(
        ("warning", note if "group" in note.fields else f"{group_name(one.group)}: {note}")
        for one in applied
        for note in one.notes
    )


def _expected_groups(calibration: Calibration) -> list[Group]:
    """The groups of the calibration's cases, and the other combinations of sex, band, first study and seen values."""
    policy, seen = calibration.policy, [own.group for own in calibration.groups]
    values = [
        grouping.bands
        or (["yes", "no"] if grouping.is_first_study else ["F", "M"] if grouping.kind == "sex" else [])
        or sorted({one[grouping.attribute] for one in seen} - {ANY})
        for grouping in policy.groups
    ]
    crossed = (dict(zip(policy.attributes, each, strict=True)) for each in product(*values))
    whole = [group for group in seen if ANY not in group.values()]
    return whole + [group for group in crossed if group_key(group) not in calibration.by_group]


def _listener(config: NodeConfig) -> _Findings:
    if config.tls:
        config.tls.context(ssl.Purpose.CLIENT_AUTH)
    yield from _port(config.listen.host, config.listen.port)


def _dashboard(web: Web) -> _Findings:
    check_web(web)
    yield from _port(web.host, web.port)


def _port(host: str, port: int) -> _Findings:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno != EADDRINUSE:
            raise InputError(f"It can't listen on {host}:{port}. Give an address and port of this machine.") from None
        yield "warning", f"{host}:{port} is in use. Unless this node is already running there, give another port."
    else:
        yield "ok", f"{host}:{port} is free."


def _storage(config: NodeConfig) -> _Findings:
    folder = config.storage.absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"{folder} can't be written. Give a folder that the node's user may write to.")
    yield "ok", f"{folder} can be written."
    check_ledger(config)
    if config.database:
        yield "ok", "The database answers."


def _destinations(config: NodeConfig) -> _Findings:
    if not config.named_destinations():
        yield "warning", "The node file lists none, so reports are only kept in the storage."


def _destination(destination: Destination, ae_title: str, has_masks: bool) -> _Findings:
    destination.check()
    if has_masks and destination.lacks_cited_masks:
        yield "warning", WITHOUT_MASKS
    if not (kinds := [kind for kind in destination.kinds if has_masks or kind != "seg"]):
        yield "warning", "Its `kinds` has only seg, but no model produces masks, so nothing would be sent to it."
    if destination.url:
        probe_stow(destination)
        yield "ok", "It answers an empty STOW-RS request."
    else:
        classes = {kind: one.sop_class for kind, one in DICOM_FORMATS.items()}
        classes["sr"] = SR_CLASSES[destination.sr_class]
        echo(Endpoint(ae_title), destination, [classes[kind] for kind in kinds])
        yield "ok", "It answers C-ECHO, and accepts the SOP classes of the reports."
