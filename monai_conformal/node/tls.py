"""TLS for associations and DICOMweb, in and out."""

import os
import ssl

from monai_conformal.errors import InputError
from monai_conformal.settings import LocatedPath, Settings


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
