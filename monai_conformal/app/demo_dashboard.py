"""The demo's dashboard, with a user made for the occasion."""

import secrets
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from monai_conformal.node.config import NodeConfig
from monai_conformal.node.service import Node
from monai_conformal.node.web_settings import Web
from monai_conformal.web.server import dashboard
from monai_conformal.web.users import add_user


def show_dashboard(config: NodeConfig, node: Node, tell: Callable[[str], None]) -> None:
    """Until Ctrl-C or SIGTERM."""
    web, password = Web(users=config.storage / "users.yaml", port=0), secrets.token_hex(8)
    add_user(web.users, password, login="demo", roles=["reviewer", "admin"], name="Reviewer^Demo", organization="Demo")
    with dashboard(config, web, node.ledger) as address, suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        tell(
            f"\nThe dashboard is at {address}\nLog in as demo, with the password {password}\n"
            f"Send more studies to {config.listen.ae_title} at {config.listen.host}:{node.port}.\n"
            "Ctrl-C stops the node, and deletes its ledger with your reviews."
        )
        while True:
            time.sleep(1)
