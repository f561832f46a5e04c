import faulthandler
import logging

from dbos._logger import dbos_logger

from monai_conformal.node.store.ledger import Revision
from monai_conformal.node.work.jobs import Jobs
from monai_conformal.node.work.watchdog import Watchdog
from tests.node.peers import eventually


def test_dbos_logs_single_lines_and_leaves_an_outage_to_us(caplog):
    caplog.set_level(logging.WARNING, "dbos")
    dbos_logger.warning("Database connection failed: %s", "(psycopg.OperationalError) connection is bad")
    dbos_logger.warning("Exception polling schedules: Traceback (most recent call last):\n  File x\nKeyError")
    dbos_logger.error("Workflow failed", exc_info=ValueError("Doe^Jane"))
    assert caplog.messages == ["Exception polling schedules", "Workflow failed (ValueError)"]
    assert "Doe" not in caplog.text


def test_a_job_that_was_claimed_early_waits_its_turn_and_outlasts_a_stop(ledger):
    sent = [ledger.record_arrival(f"1.{n}", f"2.{n}", "file", "MODALITY").study for n in range(3)]
    begun = []

    def work_until_stopped(revision):
        begun.append(revision.study)
        eventually(lambda: jobs._is_stopping)

    jobs = Jobs(ledger, 0, work_until_stopped)
    with jobs.running():
        eventually(lambda: begun and jobs._is_full())
    assert begun == sent[:1]
    with Jobs(ledger, 0, lambda revision: begun.append(revision.study)).running():
        eventually(lambda: not ledger.unfinished_studies())
    assert sorted(begun) == sent


def test_the_next_job_begins_once_way_is_made(ledger):
    first, second = (ledger.record_arrival(f"1.{n}", f"2.{n}", "file", "MODALITY") for n in range(2))
    steps = []

    def work(revision):
        if revision == first:
            eventually(jobs._is_full)
            steps.append("scored")
            jobs.make_way(revision)
            eventually(lambda: second in steps)
        steps.append(revision)

    jobs = Jobs(ledger, 0, work)
    with jobs.running():
        eventually(lambda: not ledger.unfinished_studies())
    assert steps == ["scored", second, first]
    assert not jobs._writing


def test_the_end_of_one_study_leaves_the_other_under_watch(ledger, monkeypatch):
    armed = []
    monkeypatch.setattr(faulthandler, "dump_traceback_later", lambda *_, **__: armed.append(True))
    monkeypatch.setattr(faulthandler, "cancel_dump_traceback_later", lambda: armed.append(False))
    watchdog = Watchdog(lambda one: one.study == 1 and watchdog(Revision(2, 1)), ledger, [], 600, lambda: None)
    watchdog(Revision(1, 1))
    assert armed == [True, True, True, False]
