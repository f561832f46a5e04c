"""The node file."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from monai_conformal.dicom.selection import Selection
from monai_conformal.settings import OneOrMore, Settings, read_yaml


def _checked_title(title: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title):
        raise ValueError("an AE title has 1 to 16 ASCII characters and no backslash")
    return title


def _checked_host(host: str) -> str:
    if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?|[0-9a-fA-F.]*:[0-9a-fA-F.]*:[\w:.%]*", host):
        raise ValueError("give a host name or an IP address alone, and the port under port")
    return host


_Title = Annotated[str, AfterValidator(_checked_title)]
_Host = Annotated[str, AfterValidator(_checked_host)]


class Listen(Settings):
    ae_title: _Title = "CONFORMAL"
    host: _Host = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 11112


class Destination(Settings):
    ae_title: _Title
    host: _Host
    port: Annotated[int, Field(ge=1, le=65535)]

    def __str__(self) -> str:
        return f"{self.ae_title} at {self.host}:{self.port}"


class ModelEntry(Settings):
    bundle: Annotated[str, Field(min_length=1)]
    calibration: Path | None = None
    select: Selection | None = None


class NodeConfig(Settings):
    listen: Listen = Listen()
    storage: Path = Path("node-data")
    quiet_seconds: Annotated[float, Field(ge=0, le=86_400)] = 5
    models: Annotated[tuple[ModelEntry, ...], Field(min_length=1), OneOrMore] = (ModelEntry(bundle="chest_xray"),)
    destinations: Annotated[tuple[Destination, ...], OneOrMore] = ()

    @model_validator(mode="after")
    def _check_repeats(self) -> Self:
        for key, entries in (("models", self.models), ("destinations", self.destinations)):
            if any(entry in entries[:index] for index, entry in enumerate(entries)):
                raise ValueError(f"{key} lists the same entry twice; remove one")
        return self

    def named_destinations(self) -> dict[str, Destination]:
        """The ledger knows a destination by its AE title, so that waiting reports follow a corrected address."""
        titles = [destination.ae_title for destination in self.destinations]
        return {(one.ae_title if titles.count(one.ae_title) == 1 else str(one)): one for one in self.destinations}


def read_config(path: Path | None) -> NodeConfig:
    """The node file with its paths taken from its own folder, or the defaults."""
    if path is None:
        return NodeConfig()
    config = read_yaml(path, NodeConfig)

    def beside(name: Path | str) -> Path:
        return path.absolute().parent / Path(name).expanduser()

    def located(entry: ModelEntry) -> ModelEntry:
        is_folder = beside(entry.bundle).is_dir() or "/" in entry.bundle
        bundle = str(beside(entry.bundle)) if is_folder else entry.bundle
        calibration = entry.calibration and beside(entry.calibration)
        return entry.model_copy(update={"bundle": bundle, "calibration": calibration})

    return config.model_copy(update={"storage": beside(config.storage), "models": tuple(map(located, config.models))})
