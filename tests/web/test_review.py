import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from pydicom import dcmread, uid
from sqlalchemy import select

from monai_conformal.node.config import Retention
from monai_conformal.node.monitoring.labels import cases_of
from monai_conformal.node.store.actions import recent_actions
from monai_conformal.node.store.retention import sweep
from monai_conformal.node.store.schema import deliveries, reports, studies
from monai_conformal.reports.formats.sr_reader import read_sr
from tests.images import radiograph
from tests.node.peers import longest_waiting
from tests.reports.examples import assert_valid
from tests.web.rig import CLEAR, OPEN, running_rig, study

TEXT = "Kein Erguß.\r\n  <b>Small</b> healed scar."
APPROVE = {"verdict": "approve", "findings": "keep", "text": TEXT, "urgency": "none"}
REJECT = {"verdict": "reject", "findings": "keep"}


@pytest.fixture
def jane(rig):
    return rig.client("jane")


def review(client, number, **fields):
    return client.form(f"/studies/{number}", "/review")(**fields)


def report_count(rig):
    return len(rig.execute(select(reports.c.id)))


def expire(rig):
    rig.execute(deliveries.update().values(state="sent"))
    rig.execute(studies.update().values(last_arrival=time.time() - 40 * 86_400))
    sweep(rig.ledger, rig.reporter.spool, Retention())


def test_an_edited_draft_goes_out_verified_and_every_format_agrees(rig, jane):
    number = rig.score(study(CLEAR))
    (before, _), earlier = rig.current(number), rig.sr(number)
    assert review(jane, number, **APPROVE).status_code == 303

    (row, files), sr = rig.current(number), rig.sr(number)
    assert_valid(files)
    record, read = json.loads(files["json"].read_text()), read_sr(sr)
    signed = {"name": "Müller^Jane^^Dr", "organization": "St Elmo", "text": TEXT.replace("\r", "")}
    assert (sr.VerificationFlag, sr.PreliminaryFlag, read["verification"]) == ("VERIFIED", "PRELIMINARY", signed)
    assert record == row.record
    assert record["verification"].items() >= (signed | {"edited": True}).items()
    assert (read["replaces"], read["draft"], record["draft"]) == (earlier.SOPInstanceUID, None, None)
    assert sr.SOPInstanceUID != earlier.SOPInstanceUID
    assert read["findings"] == before.record["findings"]
    for key in ("summary", "notes", "promises", "condition"):
        assert record["text"][key] == before.record["text"][key]
    written = files["sr"].read_bytes().decode(errors="replace")
    assert "verified by Dr Jane Müller, St Elmo. Only that text is verified" in written
    assert "No promise of the draft gate covers edited text" in written
    assert "not verified by a physician" not in written
    assert before.record["draft"]["promise"] not in written
    picture = dcmread(files["picture"])
    assert picture.ReferencedInstanceSequence[0].ReferencedSOPInstanceUID == earlier.SOPInstanceUID
    assert "text verified" in picture.SeriesDescription
    assert rig.execute(select(deliveries.c.kind).where(deliveries.c.report == row.id)) == [("sr",), ("picture",)]
    [action] = recent_actions(rig.ledger.engine, number)
    assert (action["user"], action["action"]) == ("jane", "edited the draft")
    assert "<b>Small" not in jane.get(f"/studies/{number}").text


def test_a_rejection_takes_a_released_draft_back_and_no_resend_releases_it_again(rig, jane):
    number = rig.score(study(CLEAR))
    earlier = rig.sr(number)
    text = read_sr(earlier)["draft"]["text"]
    assert review(jane, number, **REJECT).status_code == 303
    rig.score(study(CLEAR))
    rig.score(study(CLEAR, SOPInstanceUID="1.9", ViewPosition="LL"))
    sr = rig.sr(number)
    assert (sr.VerificationFlag, read_sr(sr)["replaces"]) == ("UNVERIFIED", earlier.SOPInstanceUID)
    assert "A reviewer rejected it" in read_sr(sr)["draft"]["status"]
    assert not any(text.encode() in file.read_bytes() for file in rig.current(number)[1].values())

    review(jane, number, **APPROVE | {"text": f"{text}\r\n"})
    assert rig.current(number)[0].record["verification"]["edited"] is False
    review(jane, number, **REJECT)
    assert rig.sr(number).VerificationFlag == "UNVERIFIED"


def test_only_a_change_of_the_images_ends_the_signature(rig, jane):
    number = rig.score(study(CLEAR))
    review(jane, number, **APPROVE)
    failing = replace(rig, reporter=replace(rig.reporter, scorers={"tiny": lambda *_: 1 / 0}))
    failing.score(study(CLEAR, StationName="ROUTER"))
    rig.score(study(CLEAR, SOPInstanceUID="1.8", SOPClassUID=uid.BasicTextSRStorage, Rows=None, PixelData=None))
    assert report_count(rig) == 2

    one_pixel = radiograph(seed=CLEAR).pixel_array.copy()
    one_pixel[5, 5] += 1
    lateral = {"SOPInstanceUID": "1.9", "ViewPosition": "LL"}
    for change in ({"pixels": one_pixel}, {"PatientName": "Other^Name"}, lateral):
        signed = rig.sr(number)
        assert signed.VerificationFlag == "VERIFIED"
        rig.score(study(CLEAR, **change))
        sr = rig.sr(number)
        assert (sr.VerificationFlag, read_sr(sr)["replaces"]) == ("UNVERIFIED", signed.SOPInstanceUID)
        assert b"whose verification no longer holds" in rig.current(number)[1]["sr"].read_bytes()
        review(jane, number, **APPROVE)

    rig.score(study(CLEAR, StudyInstanceUID="1.3", **lateral))  # it was another study's
    rig.reporter(longest_waiting(rig.ledger)[0])
    assert rig.sr(number).VerificationFlag == "UNVERIFIED"


def test_after_retention_nothing_is_signed_and_a_new_image_ends_a_signature(rig, jane):
    signed, released = rig.score(study(OPEN)), rig.score(study(CLEAR))
    review(jane, signed, **APPROVE)
    expire(rig)
    assert "no longer stored, so nothing can be verified" in review(jane, released, **APPROVE).text
    assert review(jane, released, **REJECT).status_code == 303
    rig.score(study(OPEN))
    assert rig.sr(signed).VerificationFlag == "VERIFIED"
    expire(rig)
    rig.score(study(OPEN, SOPInstanceUID="1.9", ViewPosition="LL"))
    assert rig.sr(signed).VerificationFlag == "UNVERIFIED"


def test_a_stale_page_is_refused_and_its_text_is_given_back(rig, jane):
    number = rig.score(study(OPEN))
    forms = [jane.form(f"/studies/{number}", ending) for ending in ("/review", "/label")]
    rig.arrive(late := study(OPEN, SOPInstanceUID="1.9", ViewPosition="LL"))
    forms.append(jane.form(f"/studies/{number}", "/review"))  # opened while the image waits to be scored
    for _ in range(2):
        answers = [send(**APPROVE, label="effusion") for send in forms]
        assert [answer.status_code for answer in answers] == [409] * 3
        assert "Kein Erguß" in answers[0].text
        rig.score(late)
    assert (report_count(rig), recent_actions(rig.ledger.engine, number)) == (2, [])  # the lateral is now named


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_of_two_reviewers_at_once_one_is_refused(request, tmp_path, scorers, users, database):
    url = request.getfixturevalue("postgresql").render_as_string() if database == "postgresql" else None
    with running_rig(tmp_path, scorers, users, database=url and url.replace("@/", "@localhost/")) as rig:
        number, jane = rig.score(study(OPEN), drawn=True), rig.client("jane")
        send = jane.form(f"/studies/{number}", "/review")
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(lambda text: send(**APPROVE | {"text": text}), ["One.", "Two."]))
        assert sorted(answer.status_code for answer in answers) == [303, 409]
        assert len(list(rig.reporter.spool.root.glob("reports/*/*"))) == report_count(rig) == 2
        rig.raise_alarm()
        for page in ("", "review", "review/drawn", "studies", "queue", "coverage", "alarms", "calibrations", "metrics"):
            assert jane.get(f"/{page}").status_code == 200


def test_a_rule_out_that_the_label_contradicts_must_be_withdrawn_and_stays_so(rig, jane):
    number = rig.score(study(CLEAR))
    jane.form(f"/studies/{number}", "/label")(label="pneumothorax")
    assert "the label says otherwise" in review(jane, number, **APPROVE).text
    assert review(jane, number, **APPROVE | {"findings": "withdraw"}).status_code == 303
    assert_valid(rig.current(number)[1])
    for _ in range(2):
        record = rig.current(number)[0].record
        assert set(read_sr(rig.sr(number))["findings"].values()) == {"undetermined"}
        assert "ruled_out" not in json.dumps(record)
        assert "Ruled out" not in json.dumps(record)
        assert review(jane, number, **REJECT).status_code == 303


def test_a_text_that_states_what_is_ruled_out_is_signed_only_without_the_findings(rig, jane):
    number = rig.score(study(CLEAR))
    for text in ("Small left pneumothorax.", "Possible effusion on the right.", "Impression: Other finding."):
        answer = review(jane, number, **APPROVE | {"text": text})
        assert answer.status_code == 422
        assert "the text seems to say otherwise" in answer.text
    assert report_count(rig) == 1
    for text in ("No pneumothorax or pleural effusion.", "Pneumothorax: none."):
        assert review(jane, number, **APPROVE | {"text": text}).status_code == 303
    assert review(jane, number, **APPROVE | {"text": "Pneumothorax.", "findings": "withdraw"}).status_code == 303


def test_no_review_sends_a_rule_out_again_under_an_alarm(rig, jane):
    number = rig.score(study(CLEAR))
    send = jane.form(f"/studies/{number}", "/review")
    rig.raise_alarm()
    assert send(**APPROVE).status_code == send(**REJECT).status_code == 422
    assert send(**APPROVE | {"findings": "withdraw"}).status_code == 303


def test_incomplete_forms_and_other_roles_change_nothing(rig, jane):
    number = rig.score(study(OPEN))
    approve, label = (jane.form(f"/studies/{number}", ending) for ending in ("/review", "/label"))
    for fields in ({"text": " \r\n"}, {"text": "x" * 20_001}, {"findings": ""}, {"urgency": ""}, {"verdict": "maybe"}):
        assert approve(**APPROVE | fields).status_code == 422
    for fields in ({}, {"label": "gout"}, {"label": ["effusion", "pneumothorax"]}, {"none": ""}):
        assert label(**fields).status_code == 422
    guest = rig.client("guest")
    for address in ("/reports/1/review", "/reports/1/label", "/calibrations"):
        assert guest.post(address, data=APPROVE | {"csrf": guest.csrf(), "revision": 1}).status_code == 403
    withheld = rig.current(number)[0].draft["draft"]["text"]
    assert withheld in jane.get(f"/studies/{number}").text
    assert withheld not in guest.get(f"/studies/{number}").text
    assert report_count(rig) == 1
    assert cases_of(rig.ledger.engine, number, "tiny").cases[0].label is None
