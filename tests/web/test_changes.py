"""What was flagged or signed stays in sight, whatever then happens to the study or the ledger."""

import re
import shutil
import time

import numpy as np

from monai_conformal.node.recovery import recover
from monai_conformal.node.status import history
from monai_conformal.node.status_text import study_lines
from monai_conformal.node.store.retention import sweep
from monai_conformal.node.store.schema import DAY, deliveries, metadata, studies, worklist
from tests.web.rig import CLEAR, FLAGGED, running_rig, study
from tests.web.test_lists import clear, listed

CRITICAL = {"verdict": "approve", "text": "Tension pneumothorax", "urgency": "critical", "findings": "withdraw"}


def send(client, number, **fields):
    assert client.form(f"/studies/{number}", "/review")(**fields).is_redirect


def test_an_unread_flag_outlasts_a_report_that_takes_it_back(rig):
    jane, number = rig.client("jane"), rig.score(study(FLAGGED))
    rig.score(study(FLAGGED, pixels=np.zeros((64, 64))))
    assert rig.current(number)[0].record["confidence"] == "non_diagnostic"
    assert listed(jane, "/") == {"ruled_in": [number]}
    assert all("An earlier report flagged" in jane.get(page).text for page in ("/", f"/studies/{number}"))
    jane.form("/", "/read\\?days=7")()
    assert listed(jane, "/") == {"read": [number]}
    rig.score(study(FLAGGED, pixels=study(CLEAR).pixel_array))
    assert listed(jane, "/?only=ruled_out") == {"ruled_out": [number]}


def test_a_replaced_signature_leads_the_page_and_outlasts_the_rejection_of_a_new_draft(rig):
    jane, number = rig.client("jane"), rig.score(study(CLEAR))
    send(jane, number, **CRITICAL)
    rig.score(study(CLEAR, PatientName="Name^Put^Right"))
    page, row = jane.get(f"/studies/{number}").text, jane.get("/").text
    assert re.search("Name, Put Right.*Signed earlier.*Tension pneumothorax.*Ruled out:", page, re.S)
    assert "Recorded once" not in page
    assert re.search('Name, Put Right.*class="marks unverified"', row, re.S)
    send(jane, number, verdict="reject", findings="keep")
    assert (listed(jane, "/"), listed(jane, "/?only=ruled_out")) == ({"critical": [number]}, {})


def test_marking_a_backlog_does_not_sink_a_signed_text(rig):
    jane, number = rig.client("jane"), rig.score(study(FLAGGED))
    send(jane, number, **CRITICAL)
    rig.score(study(FLAGGED, SOPInstanceUID="1.9"))
    rig.execute(worklist.update().values(time=time.time() - 9 * DAY))
    jane.form("/", "/backlog/read")()
    assert listed(jane, "/?days=30") == {"critical": [number]}


def test_a_text_is_not_shown_under_another_patient_without_a_warning(rig):
    jane, number = rig.client("jane"), rig.score(study(CLEAR))
    send(jane, number, **CRITICAL)
    rig.score(study(CLEAR, SOPInstanceUID="1.9", PatientName="Roe^Rick", PatientID="OTHER"))
    assert re.search("Roe, Rick.*Came earlier as PATIENT-1.*Tension", jane.get("/").text, re.S)
    assert re.search(r"earlier as PATIENT-1, and last as\s+OTHER", jane.get(f"/studies/{number}").text)


def test_retention_leaves_the_flag_but_neither_name_nor_id_in_any_table(rig):
    def ledger():
        return str([rig.execute(table.select()) for table in metadata.sorted_tables])

    number = rig.score(study(FLAGGED, PatientName="Zebedee^Jane", PatientID="MRN4471"), drawn=True)
    assert len(re.findall("(?i)zebedee|mrn4471", ledger())) >= 4
    rig.execute(deliveries.update().values(state="sent"))
    rig.execute(studies.update().values(last_arrival=0))
    sweep(rig.ledger, rig.reporter.spool, rig.config.retention)
    assert not re.search("(?i)zebedee|mrn4471", ledger())
    assert listed(rig.client("jane"), "/") == {"ruled_in": [number]}


def test_recover_keeps_urgencies_released_drafts_and_the_order_of_time(tmp_path, scorers, users):
    with running_rig(tmp_path, scorers, users) as rig:
        jane = rig.client("jane")
        critical, normal, taken_back, drafted = (rig.score(clear(number)) for number in range(1, 5))
        for number in (normal, taken_back):
            send(jane, number, verdict="approve", text="Clear", urgency="none", findings="keep")
        send(jane, taken_back, verdict="reject", findings="withdraw")
        send(jane, critical, **CRITICAL)  # the first study has the last report
        before = listed(jane, "/")
    assert before == {"critical": [critical], "undetermined": [taken_back], "normal": [normal]}
    shutil.rmtree(rig.config.storage / "ledger")
    recover(rig.config, scorers, "admin")
    with running_rig(tmp_path, scorers, users) as rig:
        jane = rig.client("jane")
        assert listed(jane, "/") == before
        assert "findings withdrawn by the reader" in jane.get("/").text
        assert "released by gate" in "".join(study_lines(history(rig.ledger.engine, drafted)))
        send(jane, drafted, verdict="reject", findings="keep")
        assert not rig.current(drafted)[0].record["draft"]["released"]
