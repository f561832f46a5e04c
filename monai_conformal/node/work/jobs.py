"""Durable jobs: one DBOS workflow for each revision of a study that has fallen quiet."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dbos import DBOS, DBOSPortableJSONSerializer, SetWorkflowID, WorkflowStatus

from monai_conformal.node.loop import POLL_SECONDS, Loop, described
from monai_conformal.node.store.ledger import Ledger, Revision
from monai_conformal.node.store.presence import Presence

log = logging.getLogger(__name__)
logging.getLogger("dbos").addHandler(logging.NullHandler())  # or it installs its own, in another format

# DBOS recovers only the work of its own version, so this never changes. To change the steps, use DBOS.patch.
APPLICATION_VERSION = "1"
RETRY_SECONDS = 30
_QUEUE = "studies"
_QUEUED_AT_ONCE = 20
_TRACEBACK = ": Traceback (most recent call last):"
_SECONDS_TO_FINISH = 60


def _shorten(record: logging.LogRecord) -> bool:
    """Without a database, DBOS logs several tracebacks a second. Our own loops report that outage."""
    text = record.getMessage()
    cause = record.exc_info[1] if record.exc_info else None
    if "OperationalError" in f"{text} {cause!r}":
        return False
    record.msg = text.partition("\n")[0].removesuffix(_TRACEBACK) + (f" ({described(cause)})" if cause else "")
    record.args = record.exc_info = None
    return True


logging.getLogger("dbos").addFilter(_shorten)


class Jobs:
    """Runs `work` on each study after its quiet time, one at a time, and again if it raises or the process dies.

    Only once `work` has called `make_way` does the next study begin beside it.
    DBOS is global, so a process can run one of these at a time. Every worker queues and recovers for all of them,
    which is safe to do twice. Without a `presence` it takes itself for the only one.
    """

    def __init__(
        self, ledger: Ledger, quiet_seconds: float, work: Callable[[Revision], None], presence: Presence | None = None
    ) -> None:
        self._presence = presence
        self._ledger, self._quiet_seconds, self._work = ledger, quiet_seconds, work
        self._dispatcher = Loop("Queueing", self._enqueue_next, POLL_SECONDS)
        self._starter = Loop("Starting the next job", self._start_next)
        # The only worker claims its next job early, so that DBOS's commits pass while the network runs. One of
        # several must not, since another may be idle.
        self._places = 2 if ledger.engine.name == "sqlite" else 1
        self._queued: list[Revision] = []  # by the only worker, in order, and not claimed yet
        self._line: list[Revision] = []  # the claimed jobs that are not worked off. The first is at work
        self._writing: set[Revision] = set()  # those of them that have made way
        self._changed = threading.Condition()
        self._is_stopping = False
        self._awaits_quiet = False
        self._quiet_at: dict[Revision, float] = {}

    def notice_arrival(self) -> None:
        if not self._awaits_quiet:  # else it wakes before this study can fall quiet
            self._dispatcher.wake()

    def make_way(self, revision: Revision) -> None:
        """Lets the next job begin while this one writes its report."""
        with self._changed:
            self._writing.add(revision)
            self._changed.notify_all()

    def is_working(self) -> bool:
        return bool(self._line)

    @contextmanager
    def running(self) -> Iterator[None]:
        DBOS(
            config={
                "name": "monai-conformal",
                "system_database_url": self._ledger.engine.url.render_as_string(hide_password=False),
                "application_version": APPLICATION_VERSION,
                "executor_id": self._presence.id if self._presence else None,
                "use_listen_notify": False,
                "serializer": DBOSPortableJSONSerializer(),
                "log_level": "WARNING",
            }
        )
        try:
            self._workflow = self._registered_workflow()
            DBOS.launch()
            self._queue = DBOS.register_queue(_QUEUE, worker_concurrency=self._places)
            recovery = Loop("Recovering jobs", self._recover_orphans, POLL_SECONDS)
            with self._dispatcher, self._starter, recovery, Loop("Retrying jobs", self._retry_failed):
                yield
        finally:
            self._is_stopping = True
            DBOS.destroy(destroy_registry=True, workflow_completion_timeout_sec=_SECONDS_TO_FINISH)

    def _registered_workflow(self) -> Callable[[int, int], None]:
        # One step for all models: the node file may list others by the time that a workflow is recovered.
        @DBOS.step(name="report")
        def step(study: int, number: int) -> None:
            try:
                self._take_up(Revision(study, number))
            except Exception as error:
                log.error("Study %d will be tried again: %s", study, described(error))
                raise RuntimeError(described(error)) from None  # DBOS logs and stores the text

        @DBOS.workflow(name="study", max_recovery_attempts=10)
        def workflow(study: int, number: int) -> None:
            self._join_line(revision := Revision(study, number))
            try:
                step(study, number)
            finally:
                self._leave_line(revision)
                self._starter.wake()

        return workflow

    def _take_up(self, revision: Revision) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._writing.issuperset(self._line[: self._line.index(revision)]))
        if self._is_stopping:  # it is left to the next start
            self._ledger.reopen(revision)
            return
        self._work(revision)
        self._leave_line(revision)
        self._ledger.mark_done(revision)

    def _join_line(self, revision: Revision) -> None:
        """Two jobs that were claimed together start on two threads, and must keep their order."""
        with self._changed:
            self._changed.wait_for(lambda: revision not in self._queued[1:], POLL_SECONDS)
            if revision in self._queued:
                del self._queued[: self._queued.index(revision) + 1]
            self._line.append(revision)
            self._changed.notify_all()

    def _leave_line(self, revision: Revision) -> None:
        with self._changed:
            if revision in self._line:
                self._line.remove(revision)
                self._writing.discard(revision)
                self._changed.notify_all()

    def _is_full(self) -> bool:
        return len(self._line) >= self._places

    def _enqueue_next(self) -> float | None:
        self._awaits_quiet = False
        waiting, now = self._ledger.waiting(), time.monotonic()
        self._quiet_at = {
            revision: self._quiet_at.get(revision, now + self._quiet_left(last_arrival))
            for revision, last_arrival in waiting.items()
        }
        quiet = [revision for revision, moment in self._quiet_at.items() if moment <= now]
        for revision in quiet[:_QUEUED_AT_ONCE]:
            if self._places > 1:
                with self._changed:
                    self._queued.append(revision)
            with SetWorkflowID(f"{revision.study}-{revision.number}"):  # enqueueing twice makes one workflow
                self._queue.enqueue(self._workflow, *revision)
            self._starter.wake()
            self._ledger.mark_queued(revision)
        if quiet or not waiting:
            return 0 if quiet else None
        self._awaits_quiet = True
        return min(self._quiet_at.values()) - now

    def _quiet_left(self, last_arrival: float) -> float:
        """The seconds of quiet time that are left. It is capped, in case the wall clock was set back."""
        return min(self._quiet_seconds, last_arrival + self._quiet_seconds - time.time())

    def _start_next(self) -> None:
        """DBOS polls once a second, and frees a workflow's place a moment after its end. So ask a few times."""
        first = 0.02 if self._line else 0  # beside a job there is time, and a question that comes too early is wasted
        for pause in (first, 0.01, 0.02, 0.04, 0.08, 0.16):
            with self._changed:
                if self._changed.wait_for(self._is_full, pause):
                    return
            DBOS.wake_queue(_QUEUE)

    def _recover_orphans(self) -> None:
        """DBOS does not notice dead workers. Jobs are listed first, so that a worker that starts now keeps its own."""
        if self._presence:
            owners = {job.executor_id for job in _jobs("PENDING") if job.executor_id}
            if dead := owners - self._presence.living():
                DBOS.recover_workflows(list(dead))
                self._starter.wake()

    def _retry_failed(self) -> float:
        """A job fails when the disk or the database does, which is no fault of the study's."""
        for job in _jobs("ERROR"):
            self._ledger.reopen(Revision(*map(int, job.workflow_id.split("-"))))
            DBOS.delete_workflow(job.workflow_id)
            self._dispatcher.wake()
        for job in _jobs("MAX_RECOVERY_ATTEMPTS_EXCEEDED"):  # the same revision, so that the ledger's tries still count
            DBOS.resume_workflow(job.workflow_id, queue_name=_QUEUE)
        while finished := _jobs("SUCCESS"):  # the ledger is the record
            DBOS.delete_workflows([job.workflow_id for job in finished])
        return RETRY_SECONDS


def _jobs(status: str) -> list[WorkflowStatus]:
    return DBOS.list_workflows(status=status, limit=500, load_input=False, load_output=False)
