"""The node file's key `web`."""

from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated, Self

from pydantic import Field, model_validator

from monai_conformal.node.addresses import Host
from monai_conformal.node.credentials import Credentials
from monai_conformal.node.tls import Tls
from monai_conformal.settings import LocatedPath, Settings


class Web(Settings):
    users: LocatedPath
    host: Host = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    tls: Tls | None = None
    behind_tls_proxy: bool = False
    metrics_token: Credentials | None = None
    idle_minutes: Annotated[float, Field(ge=1, le=720)] = 30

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

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ip_address(self.host).is_loopback
        return self.host.lower() == "localhost"

    @property
    def is_encrypted(self) -> bool:
        """As the browser sees it."""
        return self.tls is not None or self.behind_tls_proxy
