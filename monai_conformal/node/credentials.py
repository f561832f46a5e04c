"""Credentials for DICOMweb. The node file only says where they are, and no message quotes them."""

import os
from base64 import b64encode
from pathlib import Path
from typing import Self

from pydantic import model_validator

from monai_conformal.errors import InputError
from monai_conformal.files import check_size
from monai_conformal.settings import LocatedPath, Settings


def _read_secret(path: Path) -> str:
    """A password is too short for its encoding to be guessed."""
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
            raise InputError(f"{source} holds no password or token. Put that in it, alone on one line.")
        return f"Basic {b64encode(f'{self.user}:{secret}'.encode()).decode()}" if self.user else f"Bearer {secret}"
