from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from monai_conformal.errors import InputError
from monai_conformal.node.config import NodeConfig
from monai_conformal.node.loop import Loop
from monai_conformal.node.store.database import open_database, open_ledger, paired_ledger
from monai_conformal.node.store.presence import Duty, Presence, live_processes
from monai_conformal.node.store.schema import processes, storage
from monai_conformal.node.store.spool import Spool
from tests.node.peers import eventually, rows


def configured(folder, url=None):
    return NodeConfig(storage=folder, database=url and url.render_as_string(hide_password=False))


def start(folder, url=None):
    with paired_ledger(configured(folder, url), Spool(folder)) as ledger:
        return rows(ledger, storage, "id")


def test_first_starts_at_once_make_one_ledger(tmp_path, postgresql):
    with ThreadPoolExecutor(4) as pool:
        ids = list(pool.map(start, [tmp_path] * 4, [postgresql] * 4))
    assert ids == [[(Spool(tmp_path).mark.read_text(),)]] * 4


def test_a_storage_and_a_ledger_take_no_other_partner(tmp_path, postgresql_server):
    ours, other = postgresql_server.new_database(), postgresql_server.new_database()
    first = start(tmp_path / "shared", ours)
    start(tmp_path / "single")
    for folder, url, cause in [
        ("shared", other, "belongs to a database other"),
        ("shared", None, "belongs to a PostgreSQL database"),
        ("unmounted", ours, "belongs to a storage other"),
        ("single", other, "has an SQLite ledger"),
    ]:
        with pytest.raises(InputError, match=cause):
            start(tmp_path / folder, url)
    assert not (tmp_path / "unmounted").exists()
    assert start(tmp_path / "shared", ours) == first != start(tmp_path / "new", other)


def test_commands_find_a_ledger_and_make_none(tmp_path, postgresql):
    for config in (configured(tmp_path / "single"), configured(tmp_path / "shared", postgresql)):
        with pytest.raises(InputError, match="no ledger"), open_ledger(config):
            pass
        assert not config.storage.exists()
        with paired_ledger(config, Spool(config.storage)) as running, open_ledger(config) as beside:
            running.record_arrival("1.2", "1.2.3", "file", "MODALITY")
            assert beside.unfinished_studies() == 1


def test_a_database_out_of_reach_is_named_without_its_password(tmp_path, postgresql):
    url = postgresql.set(password="hunter2", query={"host": str(tmp_path)})
    with pytest.raises(InputError, match="Check `database`") as raised:
        start(tmp_path, url)
    assert "hunter2" not in f"{raised.value} {configured(tmp_path, url)!r}"


def test_a_duty_has_one_holder_and_moves_when_that_one_is_silent(spool, postgresql):
    at_work = []

    def duty(presence):
        @contextmanager
        def work():
            at_work.append(presence)
            yield Loop("unused", lambda: None)
            at_work.remove(presence)

        return Duty(presence, "delivery", work).sought()

    with open_database(postgresql) as engine:
        first, second = Presence(engine, spool, "worker", 3600), Presence(engine, spool, "both", 3600)
        with first.announced(), second.announced(), duty(first), duty(second):
            partial_files = [spool.incoming_of(one.id) / "half" for one in (first, second)]
            for file in partial_files:
                file.touch()
            second._beat()
            assert at_work == [first]
            assert all(file.exists() for file in partial_files)

            with engine.begin() as connection:
                connection.execute(processes.update().where(processes.c.id == first.id).values(heartbeat=0))
            assert [row.id for row in live_processes(engine, 3600)] == [second.id]
            second._beat()
            eventually(lambda: at_work == [second])
            assert [file.exists() for file in partial_files] == [False, True]

            first._beat()  # it was only paused
            assert second.living() == {first.id, second.id}
            assert partial_files[0].parent.exists()
            assert not first.holds("delivery")
        assert (at_work, first.living()) == ([], set())


def test_nobody_is_taken_for_dead_just_after_an_outage(spool, postgresql):
    with open_database(postgresql) as engine:
        first, second = Presence(engine, spool, "worker", 3600), Presence(engine, spool, "worker", 3600)
        first._beat()
        with engine.begin() as connection:
            connection.execute(processes.update().values(heartbeat=0))
        second._last_beat -= 3600
        second._beat()
        assert second.living() == {first.id, second.id}


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_when_the_clock_is_set_the_dead_are_found_and_the_living_spared(spool, postgresql, jump):
    with open_database(postgresql) as engine:
        judge, living, dead = (Presence(engine, spool, "worker", 600) for _ in range(3))
        for one in (judge, living, dead):
            one._beat()
        with engine.begin() as connection:
            connection.execute(processes.update().values(heartbeat=processes.c.heartbeat - jump))
        judge._last_time -= jump
        judge._beat()
        assert len(judge.living()) == 3
        living._beat()
        judge._judging_from -= 600
        judge._beat()
        assert judge.living() == {judge.id, living.id}
