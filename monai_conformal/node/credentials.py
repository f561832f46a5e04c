"""Credentials for DICOMweb. The node file only says where they are, and no message quotes them."""

import os
from base64 import b64encode
from typing import Self

from pydantic import model_validator

from monai_conformal.errors import InputError
from monai_conformal.files import read_text
from monai_conformal.settings import LocatedPath, Settings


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
            source, secret = str(self.secret_file), read_text(self.secret_file, 1).strip()
        else:  # not named, since people put the secret itself there
            source, secret = "The variable under secret_variable", os.getenv(str(self.secret_variable), "").strip()
        if not secret or not secret.isprintable() or not (self.user or secret.isascii()):
            raise InputError(f"{source} holds no password or token. Put that in it, alone on one line.")
        return f"Basic {b64encode(f'{self.user}:{secret}'.encode()).decode()}" if self.user else f"Bearer {secret}"
