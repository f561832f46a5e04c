"""Where reports go, as the node file gives it."""

import ssl
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, HttpUrl, ValidationError, model_validator

from monai_conformal.errors import InputError
from monai_conformal.node.addresses import Host, Title
from monai_conformal.node.credentials import Credentials
from monai_conformal.node.tls import Tls
from monai_conformal.settings import AnyCase, OneOrMore, Settings


def _checked_url(text: str) -> str:
    """No message quotes it, since it may hold a password."""
    try:
        url = HttpUrl(text)
    except ValidationError:
        raise ValueError("give the DICOMweb root, such as https://pacs.example.org/dicom-web") from None
    if url.username or url.password or url.query is not None or url.fragment is not None:
        raise ValueError("give the DICOMweb root alone, and a password or token under credentials")
    return str(url).rstrip("/").removesuffix("/studies")


class Destination(Settings):
    name: Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,64}$")] | None = None
    ae_title: Title | None = None
    host: Host | None = None
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    url: Annotated[str, AfterValidator(_checked_url)] | None = None
    credentials: Credentials | None = None
    tls: Tls | None = None
    kinds: Annotated[tuple[Annotated[Literal["sr", "picture"], AnyCase], ...], OneOrMore] = ("sr", "picture")
    sr_class: Annotated[Literal["comprehensive_3d", "comprehensive", "enhanced"], AnyCase] = "comprehensive_3d"

    @model_validator(mode="before")
    @classmethod
    def _bare_tls_is_on(cls, data: object) -> object:
        """Elsewhere a key without a value counts as absent, which here would mean sending in the clear."""
        if not isinstance(data, Mapping):
            return data
        return {key: {} if str(key).lower() == "tls" and value is None else value for key, value in data.items()}

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        absent = [key for key in ("ae_title", "host", "port") if getattr(self, key) is None]
        if self.url and len(absent) < 3:
            raise ValueError("give either url, for DICOMweb, or ae_title, host and port, for C-STORE")
        if not self.url and absent:
            raise ValueError(f"{absent[0]} is missing. Give ae_title, host and port, or a DICOMweb url")
        if self.credentials and not self.url:
            raise ValueError("credentials are for a DICOMweb url. Remove them")
        if self.tls and self.url and not self.url.startswith("https:"):
            raise ValueError("with tls, the url must start with https")
        if not self.kinds:
            raise ValueError("kinds is empty. Give sr, picture or both")
        return self

    def __str__(self) -> str:
        return self.name or self.url or f"{self.ae_title} at {self.host}:{self.port}"

    def tls_context(self) -> ssl.SSLContext:
        return (self.tls or Tls()).context(ssl.Purpose.SERVER_AUTH)

    def check(self) -> None:
        """Find unusable certificates and credentials at the start, and not with the first report."""
        try:
            if self.tls:
                self.tls_context()
            if self.credentials:
                self.credentials.authorization()
        except InputError as error:
            raise InputError(f"Destination {self}: {error}") from None


def by_name(destinations: Sequence[Destination]) -> dict[str, Destination]:
    """The ledger knows a destination by its name or AE title, so that waiting reports follow a corrected address."""
    short = [one.name or one.ae_title or str(one) for one in destinations]
    names = [name if short.count(name) == 1 else str(one) for name, one in zip(short, destinations, strict=True)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two destinations are both {repeated[0]}. Give each its own name.")
    return dict(zip(names, destinations, strict=True))
