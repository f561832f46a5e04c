"""The parts of a node, started and stopped together."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from sqlalchemy import URL

from monai_conformal.node.config import NodeConfig
from monai_conformal.node.database import open_database
from monai_conformal.node.delivery import Courier
from monai_conformal.node.endpoint import Endpoint
from monai_conformal.node.intake import Intake
from monai_conformal.node.jobs import Jobs
from monai_conformal.node.ledger import Ledger
from monai_conformal.node.listener import Listener
from monai_conformal.node.loop import Loop
from monai_conformal.node.outbox import Outbox, pending_deliveries
from monai_conformal.node.reporting import Reporter, Scorer
from monai_conformal.node.spool import Spool

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    port: int
    ledger: Ledger

    def is_idle(self) -> bool:
        """Whether every study has been dealt with, and every report sent."""
        return not self.ledger.unfinished_studies() and not pending_deliveries(self.ledger.engine)


@contextmanager
def running_node(config: NodeConfig, scorers: Mapping[str, Scorer]) -> Iterator[Node]:
    """On leaving, the listener stops first, then scoring, then delivery. What is left is taken up at the next start."""
    spool = Spool(config.storage)
    with ExitStack() as parts:
        parts.enter_context(spool.claimed())
        ledger = Ledger(parts.enter_context(open_database(URL.create("sqlite", database=str(spool.database)))))
        couriers = _start_couriers(parts, config, ledger, spool)

        def wake_couriers() -> None:
            for courier in couriers:
                courier.wake()

        reporter = Reporter(ledger, spool, scorers, config.named_destinations(), wake_couriers)
        jobs = Jobs(ledger, config.quiet_seconds, reporter)
        parts.enter_context(jobs.running())
        intake = Intake(ledger, spool, jobs.notice_arrival)
        yield Node(parts.enter_context(Listener(config, spool.incoming, intake)).port, ledger)


def _start_couriers(parts: ExitStack, config: NodeConfig, ledger: Ledger, spool: Spool) -> list[Loop]:
    destinations = config.named_destinations()
    for name, count in pending_deliveries(ledger.engine).items():
        if name not in destinations:
            log.warning("%d objects wait for %s, which is no longer among the destinations", count, name)
    caller = Endpoint(config.listen.ae_title)
    parts.callback(caller.hang_up)
    couriers = []
    for name, destination in destinations.items():
        courier = Courier(caller, destination, Outbox(ledger.engine, name), spool)
        couriers.append(parts.enter_context(Loop(f"Delivery to {destination}", courier.send_due)))
    return couriers
