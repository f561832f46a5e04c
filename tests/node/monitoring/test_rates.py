"""Tallies of losses: those that version 1 wrote, and those of a task whose loss is a fraction."""

import json
from pathlib import Path

import pytest
from alembic import command
from sqlalchemy import URL, MetaData, create_engine, select

from monai_conformal.node.monitoring.cases import keyed_hash
from monai_conformal.node.monitoring.history import enter_visit
from monai_conformal.node.monitoring.rates import Tally, live_figures
from monai_conformal.node.recalibration.comparison import comparison_lines
from monai_conformal.node.store.database import _migrations, open_database
from monai_conformal.node.store.schema import calibrations, cases, tallies, visits
from monai_conformal.tasks.classification import Multiclass
from monai_conformal.tasks.records import Loss, Promise
from tests.images import radiograph

# A tally and a comparison that version 1 stored, and the figures that it showed for them, in today's sentences.
OLD = json.loads(Path(__file__).with_name("version_1.json").read_text())


def write_version_1(url):
    engine, config, tables = create_engine(url), _migrations(), MetaData()
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "1")
        tables.reflect(connection)
        for name, values in (
            ("monitors", {}),
            ("calibrations", {"comparison": OLD["comparison"]}),
            ("tallies", {"counts": OLD["counts"]}),
            *(("studies", {"id": n, "uid": n}) for n in (1, 2, 3, 4)),
            *(("arrivals", {"id": n, "study": n}) for n in (1, 2)),
            *(
                (
                    "cases",
                    {"id": n, "study": n, "first": n == 1, "patient": keyed_hash("1", "patient P0"), "time": 1.5e9},
                )
                for n in (1, 2)
            ),
        ):
            table = tables.tables[name]
            connection.execute(
                table.insert(), {one.name: b"" if one.name == "logits" else 1 for one in table.c} | values
            )
    engine.dispose()


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_a_ledger_of_version_1_shows_the_same_figures(database, request, tmp_path):
    sqlite = URL.create("sqlite", database=str(tmp_path / "ledger"))
    write_version_1(url := sqlite if database == "sqlite" else request.getfixturevalue("postgresql"))
    with open_database(url) as engine, engine.connect() as connection:
        tally = Tally(connection.scalar(select(tallies.c.counts)))
        assert list(comparison_lines(connection.scalar(select(calibrations.c.comparison)))) == OLD["lines"]
        assert set(connection.scalars(select(tallies.c.group))) == {"1", "all patients"}
        for table in (cases, visits):
            assert connection.scalars(select(table.c.first_study).order_by(table.c.study)).all() == [True, False]
        # They were scored in 2017, and their own dates are not known.
        assert enter_visit(connection, "1", 3, radiograph(StudyDate="20200101")) == (False, [])
        assert enter_visit(connection, "1", 4, radiograph(StudyDate="20100101")) == (None, [])
    figures = OLD["figures"]
    assert (tally["cases"], tally["labelled"]) == (figures["cases"], figures["labelled"])
    assert tally.quoted(Loss("coverage")) == tuple(figures["coverage"].values())
    for name, own in figures["findings"].items():
        assert tally.quoted(Loss("miss_rate", name)) == tuple(own["misses"].values())
        assert tally.quoted(Loss("false_alarm_rate", name)) == tuple(own["false_alarms"].values())
        assert tally.in_state("ruled_out", name) == own["ruled_out"]


def test_a_promised_loss_between_0_and_1_is_tallied_and_corrected(site, monkeypatch):
    loss, promises = Loss("missed_share"), Multiclass.promises
    extra = Promise(loss, 0.2, 0, True, "coverage")
    monkeypatch.setattr(Multiclass, "promises", lambda task, own: [*promises(task, own), extra])
    monkeypatch.setattr(Multiclass, "case_losses", lambda _, __, label, ___: {loss: 0.1 if label == ["other"] else 0.7})
    uids = site.simulate(3, truth="other")
    site.label(uids)
    site.truth[uids[0]] = "effusion"
    site.label(uids[:1])
    figures = live_figures(site.engine, None)
    assert (figures.limits[loss], figures.groups[-1].total.quoted(loss)) == (0.2, (pytest.approx(0.9), 3))
