"""The parts of a node, started and stopped together."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from monai_conformal.node.config import Monitoring, NodeConfig
from monai_conformal.node.loop import Loop
from monai_conformal.node.receive.intake import Intake
from monai_conformal.node.receive.listener import Listener
from monai_conformal.node.send.delivery import delivering
from monai_conformal.node.send.outbox import pending_deliveries
from monai_conformal.node.store.database import DamagedLedgerError, check_ledger, paired_ledger
from monai_conformal.node.store.ledger import Ledger, Revision
from monai_conformal.node.store.patients import fill_in
from monai_conformal.node.store.presence import Duty, Presence
from monai_conformal.node.store.retention import sweep
from monai_conformal.node.store.spool import Spool
from monai_conformal.node.store.sqlite import found_damage
from monai_conformal.node.work.jobs import Jobs
from monai_conformal.node.work.reporter import Reporter, Scorer
from monai_conformal.node.work.watchdog import Watchdog

if TYPE_CHECKING:
    from monai_conformal.node.work.scorer import NodeScorer  # a listener needs no torch

log = logging.getLogger(__name__)

_SECONDS_TO_DELIVER = 3


class Role(StrEnum):
    LISTENER = "listener"
    WORKER = "worker"
    BOTH = "both"


@runtime_checkable
class Monitorable(Protocol):
    def monitored(self, name: str, engine: Engine, settings: Monitoring) -> "NodeScorer": ...


@dataclass(frozen=True)
class Node:
    port: int  # 0 for a worker
    ledger: Ledger

    def is_idle(self) -> bool:
        """Whether every study has been dealt with, and every report sent."""
        return not self.ledger.unfinished_studies() and not pending_deliveries(self.ledger.engine)

    def require_sound(self) -> None:
        """Raises once any part has found the ledger damaged. From then on every object is refused."""
        if damage := found_damage(self.ledger.engine):
            raise DamagedLedgerError(self.ledger.engine, damage)


@contextmanager
def running_node(
    config: NodeConfig, scorers: Mapping[str, Scorer], role: Role = Role.BOTH, restart: Callable[[], None] | None = None
) -> Iterator[Node]:
    """On leaving, the listener stops first, then scoring, then delivery. What is left is taken up at the next start.

    `restart` ends the process when a study hangs. Without it, scoring has no time limit.
    """
    spool = Spool(config.storage)
    check_ledger(config)
    with ExitStack() as parts:
        ledger = parts.enter_context(paired_ledger(config, spool))
        presence = Presence(ledger.engine, spool, role.value, config.takeover_seconds)
        parts.enter_context(presence.announced())
        jobs, port = None, 0
        if role != Role.LISTENER:
            wake_couriers = parts.enter_context(_couriers(config, ledger, spool, presence))
            sweeping = partial(Loop, "Retention", partial(sweep, ledger, spool, config.retention))
            parts.enter_context(Duty(presence, "retention", sweeping).sought())
            parts.enter_context(Loop("Reading patients", partial(fill_in, ledger.engine, spool)))
            scorers = parts.enter_context(_monitoring(config, scorers, ledger, presence))
            reporter = Reporter(ledger, spool, scorers, config.named_destinations(), wake_couriers)
            jobs = _jobs(config, reporter, presence, restart)
            parts.enter_context(jobs.running())
        if role != Role.WORKER:
            intake = Intake(ledger, spool, jobs.notice_arrival if jobs else lambda: None)
            is_scoring = jobs.is_working if jobs else lambda: False
            port = parts.enter_context(Listener(config, spool.incoming_of(presence.id), intake, is_scoring)).port
        yield Node(port, ledger)


def _jobs(config: NodeConfig, reporter: Reporter, presence: Presence, restart: Callable[[], None] | None) -> Jobs:
    work: Callable[[Revision], None] = replace(reporter, make_way=lambda revision: jobs.make_way(revision))
    if restart:
        work = Watchdog(work, reporter.ledger, reporter.scorers.keys(), config.scoring_seconds, restart)
    jobs: Jobs = Jobs(reporter.ledger, config.quiet_seconds, work, presence)
    return jobs


@contextmanager
def _monitoring(
    config: NodeConfig, scorers: Mapping[str, Scorer], ledger: Ledger, presence: Presence
) -> Iterator[Mapping[str, Scorer]]:
    """Yields scorers that follow the ledger's calibrations and alarms, and watches each model for drift."""
    monitored = dict(scorers)
    with ExitStack() as parts:
        for name, scorer in scorers.items():
            if isinstance(scorer, Monitorable):
                monitored[name] = live = scorer.monitored(name, ledger.engine, config.monitoring)
                duty = f"drift of {name} ({live.model.fingerprint})"
                parts.enter_context(Duty(presence, duty, live.watching).sought())
        yield monitored


@contextmanager
def _couriers(config: NodeConfig, ledger: Ledger, spool: Spool, presence: Presence) -> Iterator[Callable[[], None]]:
    """Runs a courier for each destination, and yields a function that wakes them."""
    destinations = config.named_destinations()
    for name, count in pending_deliveries(ledger.engine).items():
        if name not in destinations:
            log.warning("%d unsent objects are for %s, which is no longer among the destinations", count, name)
    duties: dict[str, Duty] = {}

    def wake() -> None:
        for duty in duties.values():
            duty.wake()

    with ExitStack() as parts:
        for name, destination in destinations.items():
            destination.check()
            courier = partial(delivering, config.listen.ae_title, name, destination, ledger.engine, spool)
            duties[name] = parts.enter_context(Duty(presence, f"delivery to {name}", courier).sought())
        yield wake
        deadline = time.monotonic() + _SECONDS_TO_DELIVER
        ours = {name for name, duty in duties.items() if duty.is_held}
        with suppress(DBAPIError):
            while time.monotonic() < deadline and not ours.isdisjoint(pending_deliveries(ledger.engine)):
                time.sleep(0.1)
