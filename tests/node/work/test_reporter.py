import errno
from dataclasses import replace

import pytest

from monai_conformal.node.store.schema import deliveries, reports, runs
from monai_conformal.node.work.reporter import MOST_TRIES, Reporter, ScoredStudy
from monai_conformal.pacs.destinations import Destination
from tests.images import radiograph
from tests.node.peers import listing_scorer, rows


@pytest.fixture
def reporter(ledger, spool):
    return lambda **scorers: Reporter(
        ledger, spool, scorers, {"PACS": Destination(ae_title="PACS", host="127.0.0.1", port=1)}, lambda: None
    )


def report_folders(spool):
    return list(spool.root.glob("reports/*/*"))


def test_a_repeated_job_or_image_gives_one_report(reporter, arrive, ledger, spool):
    image, report = radiograph(), reporter(chest=listing_scorer)
    for _ in range(2):
        revision = arrive(image)
        report(revision)
        report(revision)
    assert rows(ledger, runs, "state", "tries") == [("reported", 1), ("unchanged", 1)]
    assert rows(ledger, reports, "model", "fingerprint", "calibration") == [("chest", "weights", "thresholds")]
    assert rows(ledger, deliveries, "destination", "kind") == [("PACS", "sr"), ("PACS", "picture")]
    assert len(report_folders(spool)) == 1


def test_a_late_image_replaces_each_models_own_report(reporter, arrive, ledger):
    report = reporter(chest=listing_scorer, bones=listing_scorer)
    for _ in range(2):
        report(arrive(radiograph(StudyInstanceUID="1.2")))
    records = [record for (record,) in rows(ledger, reports, "record")]
    assert [len(record["images"]) for record in records] == [1, 1, 2, 2]
    assert [record["replaces"] for record in records] == [None, None, records[0]["uid"], records[1]["uid"]]


@pytest.mark.parametrize(("is_small", "tried", "ways"), [(True, False, 1), (False, False, 0), (True, True, 0)])
def test_way_is_made_only_for_writing_the_last_small_report_at_a_first_try(
    reporter, arrive, ledger, is_small, tried, ways
):
    def scorer(files, replaces):
        return replace(listing_scorer(files, replaces), is_small=is_small)

    made, revision = [], arrive(radiograph())
    if tried:
        ledger.begin_run(revision, "last")
    report = reporter(first=scorer, last=scorer)
    replace(report, make_way=lambda one: made.append((one, rows(ledger, reports, "model"))))(revision)
    assert made == [(revision, [("first",)])] * ways
    assert len(rows(ledger, reports, "id")) == 2


def test_an_image_that_comes_during_scoring_stops_the_report(reporter, arrive, ledger, spool):
    def slow(files, replaces):
        arrive(radiograph(StudyInstanceUID="1.2"))
        return listing_scorer(files, replaces)

    reporter(chest=slow)(arrive(radiograph(StudyInstanceUID="1.2")))
    assert rows(ledger, deliveries, "id") == report_folders(spool) == []


def test_each_model_ends_with_a_report_or_a_reason_that_quotes_no_patient(reporter, arrive, ledger, caplog):
    def broken(files, replaces):
        raise KeyError("Doe^Jane")

    scorers = {"a": broken, "b": lambda *_: ScoredStudy(None, "view is not PA"), "c": listing_scorer}
    reporter(**scorers)(arrive(radiograph(StudyInstanceUID="1.2")))
    failed, skipped, reported = ledger.latest_runs("1.2")
    assert (failed.state, skipped.state, reported.state) == ("failed", "skipped", "reported")
    assert skipped.reason == "view is not PA"
    assert "KeyError in test_reporter.py" in failed.reason
    assert failed.reason in caplog.text
    assert "Doe" not in caplog.text


def test_a_study_that_keeps_killing_the_process_is_set_aside(reporter, arrive, ledger):
    def fatal(files, replaces):
        raise SystemExit

    revision = arrive(radiograph(StudyInstanceUID="1.2"))
    for _ in range(MOST_TRIES):
        with pytest.raises(SystemExit):
            reporter(chest=fatal)(revision)
    reporter(chest=fatal)(revision)
    assert "set aside" in ledger.latest_runs("1.2")[0].reason


def test_a_full_disk_fails_the_job_and_not_the_study(reporter, arrive, ledger, spool):
    def write(folder):
        (folder / "half").touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    revision = arrive(radiograph())
    with pytest.raises(OSError, match="No space"):
        reporter(chest=lambda *study: replace(listing_scorer(*study), write=write))(revision)
    assert report_folders(spool) == []
    reporter(chest=listing_scorer)(revision)
    assert rows(ledger, runs, "state") == [("reported",)]
