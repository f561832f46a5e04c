import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import event

from monai_conformal.node.store.completeness import Hold
from monai_conformal.node.store.schema import arrivals
from tests.node.peers import eventually, rows


@pytest.mark.parametrize("one_fails", [False, True])
def test_arrivals_that_wait_together_share_a_commit_and_return_only_after_it(ledger, one_fails):
    commits, may_commit = [], threading.Event()

    @event.listens_for(ledger.engine, "commit")
    def held(_):
        commits.append(1)
        may_commit.wait(60)

    def arrive(n):
        hold = Hold(f"1.{n}", "\ud800" if one_fails and n == 3 else "", "association", "process")
        ledger.record_arrival(f"1.{n}", f"2.{n}", "file", "MODALITY", hold=hold)
        return (f"2.{n}",) in rows(ledger, arrivals, "uid")

    with ThreadPoolExecutor(6) as senders:
        sent = [senders.submit(arrive, 0)]
        eventually(lambda: commits)
        sent += [senders.submit(arrive, n) for n in range(1, 6)]
        eventually(lambda: len(ledger._commits._waiting) == 5)
        assert not any(one.done() for one in sent)
        may_commit.set()
    if one_fails:
        assert sent.pop(3).exception()
    assert all(one.result() for one in sent)
    assert len(rows(ledger, arrivals, "uid")) == len(sent)
    assert len(commits) == (5 if one_fails else 2)
