"""Where reports go, as the node file gives it."""

import os
import re
import ssl
from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, HttpUrl, ValidationError, model_validator

from monai_conformal.errors import InputError
from monai_conformal.files import check_size
from monai_conformal.reports.formats import DICOM_FORMATS
from monai_conformal.settings import AnyCase, LocatedPath, OneOrMore, Settings

WITHOUT_MASKS = (
    "Its `kinds` has sr but not seg, so its structured reports refer to masks that it never receives. Add seg if it "
    "accepts DICOM SEG."
)


def _checked_title(title: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title):
        raise ValueError("an AE title has 1 to 16 ASCII characters and no backslash")
    return title


def _checked_host(host: str) -> str:
    if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?|[0-9a-fA-F.]*:[0-9a-fA-F.]*:[\w:.%]*", host):
        raise ValueError("give a host name or an IP address alone, and the port under port")
    return host


Title = Annotated[str, AfterValidator(_checked_title)]
Host = Annotated[str, AfterValidator(_checked_host)]


def _read_secret(path: Path) -> str:
    """Reads a secret without guessing its encoding, since a password is too short for that."""
    check_size(path, 1)
    try:
        return path.read_text(encoding="utf-8-sig").strip()
    except UnicodeError:
        raise InputError(f"{path} is not text in UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None


class Credentials(Settings):
    """With a user the secret is a password, and without one a bearer token."""

    user: str | None = None
    secret_file: LocatedPath | None = None
    secret_variable: str | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.secret_file is None) == (self.secret_variable is None):
            raise ValueError("give either secret_file or secret_variable")
        return self

    def authorization(self) -> str:
        """The header's value. It is read afresh, so that a token can be renewed under a running node."""
        if self.secret_file:
            source, secret = str(self.secret_file), _read_secret(self.secret_file)
        else:  # not named, since people put the secret itself there
            source, secret = "The variable under secret_variable", os.getenv(str(self.secret_variable), "").strip()
        if not secret or not secret.isprintable() or not (self.user or secret.isascii()):
            raise InputError(f"{source} holds no password or token. Put it there, alone on one line.")
        return f"Basic {b64encode(f'{self.user}:{secret}'.encode()).decode()}" if self.user else f"Bearer {secret}"


class Tls(Settings):
    """Our certificate and key, and the authority that signed the peers'. All are PEM files."""

    certificate: LocatedPath | None = None
    key: LocatedPath | None = None
    authority: LocatedPath | None = None

    def context(self, purpose: ssl.Purpose) -> ssl.SSLContext:
        """With an authority, only it is trusted, and as a server we demand a certificate of every client."""
        for key, file in self:
            if file and not os.access(file, os.R_OK):
                raise InputError(f"The tls {key} {file} can't be read. Check the path and its permissions.")
        try:
            context = ssl.create_default_context(purpose, cafile=self.authority)
        except OSError:
            raise InputError(f"The tls authority {self.authority} holds no certificate. Give a PEM file.") from None
        if self.authority:
            context.verify_mode = ssl.CERT_REQUIRED
        if self.certificate:
            try:
                context.load_cert_chain(self.certificate, self.key, password="")
            except OSError:
                raise InputError(
                    f"The tls certificate {self.certificate} can't be used with the key in "
                    f"{self.key or self.certificate}. Give PEM files that belong together, the key without a password."
                ) from None
        return context


def _checked_url(text: str) -> str:
    """Checks a DICOMweb URL. No message quotes it, since it may hold a password."""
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
    kinds: Annotated[tuple[Annotated[Literal[*DICOM_FORMATS], AnyCase], ...], OneOrMore] = ("seg", "sr", "picture")  # type: ignore[valid-type]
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
            raise ValueError(f"kinds is empty. Give one or more of {', '.join(DICOM_FORMATS)}")
        return self

    def __str__(self) -> str:
        return self.name or self.url or f"{self.ae_title} at {self.host}:{self.port}"

    @property
    def lacks_cited_masks(self) -> bool:
        return "sr" in self.kinds and "seg" not in self.kinds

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
        raise InputError(f"Two destinations are both called {repeated[0]}. Give each its own name.")
    return dict(zip(names, destinations, strict=True))
