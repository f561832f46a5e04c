"""A node on PostgreSQL is upgraded from ledger version 1, with work queued.

postgresql-v1.tar.xz holds the storage, and the output of `pg_dump --inserts --no-owner`, of a node that the first
release ran by `die_at_work` of make_fixtures.py, with v1's other files and a `database`. Never make it again.
"""

import shutil
from pathlib import Path

import psycopg

from tests.compatibility.test_stored_formats import assert_a_node_finishes_the_work
from tests.postgresql import running_postgresql

HERE = Path(__file__).parent


def test_a_node_finishes_the_work_that_the_first_release_left(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "v1", tmp_path / "moved"))
    shutil.unpack_archive(HERE / "postgresql-v1.tar.xz", filter="data")
    with running_postgresql() as server:
        url = server.new_database().set(drivername="postgresql").render_as_string()
        with psycopg.connect(url) as ledger:
            ledger.execute(Path("ledger.sql").read_text())
            assert ledger.execute("SELECT * FROM public.alembic_version").fetchall() == [("1",)]
            states = ledger.execute("SELECT state FROM public.studies ORDER BY id").fetchall()
            assert states == [("done",), ("queued",), ("queued",), ("waiting",)]
        (file := Path("node.yaml")).write_text(f"{file.read_text()}database: {url}\n")
        assert_a_node_finishes_the_work()
