"""TLS for associations and DICOMweb, in and out."""

import ssl

from monai_conformal.errors import InputError
from monai_conformal.settings import LocatedPath, Settings


class Tls(Settings):
    """Our certificate and key, and the authority that signed the peers'. All are PEM files."""

    certificate: LocatedPath | None = None
    key: LocatedPath | None = None
    authority: LocatedPath | None = None

    def context(self, purpose: ssl.Purpose) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(purpose, cafile=self.authority)
            if self.certificate:
                context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise InputError(f"The files under tls can't be used: {error.strerror}. Give PEM files.") from None
        return context
