"""The node file's keys for who may send what."""

from typing import Annotated

from pydantic import Field

from monai_conformal.node.addresses import Host, Title
from monai_conformal.settings import Settings


class Listen(Settings):
    ae_title: Title = "CONFORMAL"
    host: Host = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 11112


class Doors(Settings):
    listen: Listen = Listen()
