import json
import subprocess
import sys

import pytest

from monai_conformal.cli import ledger as operating
from monai_conformal.cli import main
from monai_conformal.errors import InputError
from monai_conformal.node.store.schema import deliveries
from monai_conformal.node.work.reporter import Reporter, ScoredStudy
from monai_conformal.pacs.destinations import Destination
from tests.images import radiograph
from tests.node.peers import listing_scorer, longest_waiting

ESCAPE = "\x1b[2J\x9b\n\u202e"


@pytest.fixture
def config(arrive, ledger, spool, tmp_path):
    """A node with one report that was refused, and one study that failed."""
    pacs = {"PACS": Destination(ae_title="PACS", host="127.0.0.1", port=1)}
    for uid, scorer in (
        ("1.2", listing_scorer),
        ("1.3", lambda *_: ScoredStudy(None, f"damaged{ESCAPE}", failed=True)),
    ):
        revision = arrive(radiograph(StudyInstanceUID=uid, AccessionNumber="A7"))
        Reporter(ledger, spool, {"chest": scorer}, pacs, lambda: None)(revision)
        ledger.mark_done(revision)
    with ledger.engine.begin() as connection:
        connection.execute(deliveries.update().values(state="refused", reason=f"status C000{ESCAPE}"))
    file = tmp_path / "node.yaml"
    file.write_text("storage: storage\ndestinations: {ae_title: PACS, host: 127.0.0.1, port: 1}")
    return file


@pytest.fixture
def run(config, capsys):
    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as end:
            main([*arguments, "--config", str(config)])
        assert end.value.code == code
        return "".join(capsys.readouterr())

    return run


def test_status_tells_failures_and_refusals_and_obeys_no_senders_text(run):
    text = run("status")
    assert "PACS: 0 pending, 2 refused, the oldest for" in text
    assert "Study 1, sr: status C000" in text
    assert "Study 2, chest" in text
    for output in (text, run("status", "--study", "A7"), run("status", "--json")):
        assert output.replace("\n", "").isprintable()
    assert json.loads(run("status", "--json"))["failed"]["latest"][0]["reason"] == f"damaged{ESCAPE}"


def test_a_study_is_found_by_number_uid_or_accession(run):
    text = run("status", "--study", "1")
    assert text == run("status", "--study", "1.2")
    assert text in run("status", "--study", "A7")
    for told in ("from MODALITY", "Fingerprint weights, calibration thresholds", "sr to PACS: refused"):
        assert told in text
    assert "no study '3'" in run("status", "--study", "3", code=1)


def test_resend_and_retry_say_what_they_did(run, ledger):
    assert "2 objects" in run("resend", "--destination", "PACS")
    assert "Nothing" in run("resend", "--study", "2")
    assert "Give one of PACS" in run("resend", "--destination", "VIEWER", code=1)
    assert "several studies" in run("retry", "--study", "A7", code=1)
    assert "1 study" in run("retry")
    assert longest_waiting(ledger)[0] == (2, 2)
    assert "in the queue" in run("retry", "--study", "2", code=1)


def test_a_failed_study_is_listed_until_it_is_dismissed(run, config):
    assert "The images of 1 of them are kept" in run("status")
    for arguments, complaint in [({}, "either --study or --all"), ({"study": "1"}, "has not failed")]:
        with pytest.raises(InputError, match=complaint):
            operating.dismiss(config, **arguments)
    operating.dismiss(config, study="2")
    assert "Dismissed 1 study" in (text := run("status"))
    assert "Failed or set aside: none" in text
    assert "done, dismissed" in (text := run("status", "--study", "2"))
    assert "dismissed the failure by" in text


def test_status_needs_no_torch(config):
    command = [sys.executable, "-X", "importtime", "-m", "monai_conformal", "status", "--config", config]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "sqlalchemy" in imported
    assert "torch" not in imported
