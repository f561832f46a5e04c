"""AE titles and hosts, as a node file gives them."""

import re
from typing import Annotated

from pydantic import AfterValidator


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
