"""The node file."""

import re
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote, urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from monai_conformal.dicom.selection import Selection
from monai_conformal.pacs.destinations import Credentials, Destination, Host, Title, Tls, by_name
from monai_conformal.settings import LocatedPath, OneOrMore, Rate, Settings, read_yaml


def _network(host: object) -> IPv4Network | IPv6Network:
    try:
        return ip_network(str(host).strip(), strict=False)
    except ValueError:
        raise ValueError("give an IP address such as 10.1.2.3 or a network such as 10.1.2.0/24, not a name") from None


def _titled(caller: Any) -> Any:
    if isinstance(caller, str) and "," in caller:
        raise ValueError("put several callers in brackets, like [PACS, CT1]")
    return {"ae_title": caller} if isinstance(caller, str | int) else caller


class Listen(Settings):
    ae_title: Title = "CONFORMAL"
    host: Host = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 11112


class Caller(Settings):
    ae_title: Title
    host: Annotated[IPv4Network | IPv6Network, BeforeValidator(_network)] | None = None

    def matches(self, title: str, host: str) -> bool:
        address = ip_address(host)
        if isinstance(address, IPv6Address):  # a socket on :: shows IPv4 callers this way
            address = address.ipv4_mapped or address
        return title == self.ae_title and (self.host is None or address in self.host)


class Limits(Settings):
    object_megabytes: Annotated[float, Field(gt=0, le=1e6)] = 4000
    megapixels: Annotated[float, Field(gt=0, le=1e6)] = 4000
    # pynetdicom watches sockets with select(), which ends at descriptor 1023.
    associations: Annotated[int, Field(ge=1, le=200)] = 64
    idle_seconds: Annotated[float, Field(gt=0, le=86_400)] = 60
    pause_seconds: Annotated[float, Field(gt=0, le=86_400)] = 30
    drain_seconds: Annotated[float, Field(ge=0, le=3600)] = 20


_Callers = Annotated[tuple[Annotated[Caller, BeforeValidator(_titled)], ...], Field(min_length=1), OneOrMore]


class ListenerConfig(Settings):
    listen: Listen = Listen()
    callers: _Callers | None = None
    tls: Tls | None = None
    limits: Limits = Limits()
    quiet_seconds: Annotated[float, Field(ge=0, le=86_400)] = 5

    @model_validator(mode="after")
    def _check_certificate(self) -> Self:
        if self.tls and not self.tls.certificate:
            raise ValueError("tls.certificate is missing. The node needs its own certificate to listen with TLS")
        return self

    def allows(self, title: str, host: str) -> bool:
        return self.callers is None or any(caller.matches(title, host) for caller in self.callers)


_MOST_DAYS = 36_500


def _days(value: object) -> float | str:
    text = str(value).lower().replace(" ", "").replace(",", ".")
    with suppress(ValueError):
        if text == "forever":
            return text
        if 0 < float(text) <= _MOST_DAYS and not re.fullmatch(r"[1-9]\d*\.\d{3}", text):  # 1,000 is not one day
            return float(text)
    raise ValueError(f"{value!r} is not a number of days above 0 and up to {_MOST_DAYS}. Write it like 30, or forever")


class Retention(Settings):
    days: Annotated[float | Literal["forever"], BeforeValidator(_days)] = 30


_PLACEHOLDER = re.compile(r"\{(study_uid|accession)\}")
_NO_VIEWERS = ("about", "blob", "data", "file", "filesystem", "javascript", "vbscript", "view-source")


def _viewer_address(text: str) -> str:
    address = text.strip()
    example = "Write it like https://pacs.example.org/viewer?StudyInstanceUIDs={study_uid}"
    if re.search(r"[{}]", _PLACEHOLDER.sub("", address)) or not _PLACEHOLDER.search(address):
        raise ValueError(f"it needs {{study_uid}} or {{accession}}, and nothing else may be in braces. {example}")
    if not address.isprintable() or re.search(r'[\s\\"<>]', address):
        raise ValueError("an address has no spaces, quotes, backslashes or angle brackets. Write %20 for a space")
    try:
        parts = urlsplit(address)
        is_web = parts.scheme in ("http", "https")
        lacks_host = is_web and (not parts.hostname or parts.port == 0)
    except ValueError:
        raise ValueError(f"its host or port is not valid. {example}") from None
    # A browser takes the host of pacs:8080/viewer for a scheme.
    if not parts.scheme or parts.scheme in _NO_VIEWERS or lacks_host or re.match(r"[^:]*:\d+[/?]", address):
        raise ValueError(f"it must start with https://, http:// or a viewer's own scheme, such as weasis://. {example}")
    if is_web and re.search("[{@]", parts.netloc):
        raise ValueError(f"its host must have no braces, and no login, since every user could read that. {example}")
    return address


class Web(Settings):
    users: LocatedPath
    host: Host = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    tls: Tls | None = None
    behind_tls_proxy: bool = False
    metrics_token: Credentials | None = None
    idle_minutes: Annotated[float, Field(ge=1, le=720)] = 30
    viewer: Annotated[str, AfterValidator(_viewer_address)] | None = None

    @model_validator(mode="after")
    def _check_transport(self) -> Self:
        if self.tls and not self.tls.certificate:
            raise ValueError("tls.certificate is missing. The dashboard needs its own certificate for HTTPS")
        if not (self.is_loopback or self.is_encrypted):
            raise ValueError(
                f"on {self.host}, passwords and patients' data would cross the network in the clear. Give tls a "
                "certificate and key, or set behind_tls_proxy: true if only a proxy that adds TLS can reach the port"
            )
        return self

    def viewer_link(self, study_uid: str, accession: str) -> str | None:
        """None if the study lacks a value that the address needs: an empty search might open another study."""
        values = {"study_uid": study_uid, "accession": accession}
        if not self.viewer or not all(values[name].strip(". ") for name in _PLACEHOLDER.findall(self.viewer)):
            return None
        return _PLACEHOLDER.sub(lambda found: quote(values[found[1]], safe="", errors="replace"), self.viewer)

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ip_address(self.host).is_loopback
        return self.host.lower() == "localhost"

    @property
    def is_encrypted(self) -> bool:
        """As the browser sees it."""
        return self.tls is not None or self.behind_tls_proxy


_ENDS = {"0": 0.0, "0.0": 0.0, "0%": 0.0, "1": 1.0, "1.0": 1.0, "100%": 1.0}


def _or_none_or_all(value: object, as_rate: ValidatorFunctionWrapHandler) -> float:
    text = str(value).replace(" ", "")
    return _ENDS[text] if text in _ENDS else float(as_rate(value))


class Monitoring(Settings):
    label_share: Annotated[Rate, WrapValidator(_or_none_or_all)] = 0.05
    delta: Rate = 0.05
    suspend: bool = True


def _checked_database(secret: SecretStr) -> SecretStr:
    """No message may quote the URL. With a second @, part of the password would be taken for the host, and shown."""
    text = secret.get_secret_value().strip()
    with suppress(ArgumentError, ValueError):
        url = make_url(text)
        is_postgresql = url.get_backend_name() in ("postgresql", "postgres")
        if is_postgresql and url.username and url.database and text.count("@") == 1:
            return SecretStr(text)
    raise ValueError(
        "write the URL like postgresql://user:password@host:5432/name, with %40 for an @ in the password. "
        "For SQLite leave the key out"
    )


class ModelEntry(Settings):
    bundle: Annotated[str, Field(min_length=1)] | None = None
    name: Annotated[str, Field(min_length=1)] | None = None
    calibration: Path | None = None
    select: Selection | None = None
    drafter: Annotated[str, Field(min_length=1)] | None = None
    gate: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (self.drafter is None) != (self.gate is None):
            raise ValueError("a drafter needs a gate, and a gate needs a drafter. Give both or neither")
        if not (self.bundle or self.drafter):
            raise ValueError("give a bundle, a drafter with its gate, or both")
        return self


class NodeConfig(ListenerConfig):
    storage: Path = Path("node-data")
    database: Annotated[SecretStr, AfterValidator(_checked_database)] | None = None
    takeover_seconds: Annotated[float, Field(ge=1, le=3600)] = 30
    scoring_seconds: Annotated[float, Field(ge=1, le=86_400)] = 600
    models: Annotated[tuple[ModelEntry, ...], Field(min_length=1), OneOrMore] = (ModelEntry(bundle="chest_xray"),)
    destinations: Annotated[tuple[Destination, ...], OneOrMore] = ()
    retention: Retention = Retention()
    monitoring: Monitoring = Monitoring()
    web: Web | None = None

    @model_validator(mode="after")
    def _check_repeats(self) -> Self:
        for key, entries in (("models", self.models), ("destinations", self.destinations)):
            if any(entry in entries[:index] for index, entry in enumerate(entries)):
                raise ValueError(f"{key} lists the same entry twice; remove one")
        return self

    def named_destinations(self) -> dict[str, Destination]:
        return by_name(self.destinations)


def read_config(path: Path | None) -> NodeConfig:
    """The node file with its paths taken from its own folder, or the defaults."""
    if path is None:
        return NodeConfig()
    config = read_yaml(path, NodeConfig)

    def beside(name: Path | str) -> Path:
        return path.absolute().parent / Path(name).expanduser()

    def bundle(name: str) -> str:
        """A bare name that is nothing here may be a shipped bundle's."""
        return str(beside(name)) if beside(name).exists() or "/" in name or "." in name else name

    def located(entry: ModelEntry) -> ModelEntry:
        drafter = entry.drafter if entry.drafter in (None, "top_class") else bundle(entry.drafter or "")
        paths = {
            "bundle": entry.bundle and bundle(entry.bundle),
            "calibration": entry.calibration and beside(entry.calibration),
        }
        return entry.model_copy(update=paths | {"drafter": drafter, "gate": entry.gate and bundle(entry.gate)})

    return config.model_copy(update={"storage": beside(config.storage), "models": tuple(map(located, config.models))})
