"""Finding a patient and working through Triage, in Chromium."""

import logging
import re
import time

import pytest
from playwright.sync_api import expect
from sqlalchemy import select

from monai_conformal.node.store.schema import DAY, deliveries, sessions, worklist
from tests.web.chromium import logged_in
from tests.web.rig import CLEAR, FLAGGED, running_rig, study
from tests.web.test_lists import listed

JANE = {"PatientName": "Müller^Jane", "PatientID": "MRN-4471", "PatientAge": "063Y", "PatientSex": "F"}
JANE |= {"StudyDate": "20260304", "StudyDescription": "Chest <PA>", "SpecificCharacterSet": "ISO_IR 192"}
SHOWN = re.compile(r"Müller, Jane.*MRN-4471.*63 y, F.*Chest <PA>.*2026-03-04", re.S)


@pytest.fixture(params=["sqlite", "postgresql"])
def rig(request, tmp_path, scorers, users):
    on_server = request.param == "postgresql"
    settings = (
        {"database": request.getfixturevalue("postgresql").render_as_string().replace("@/", "@localhost/")}
        if on_server
        else {}
    )
    with running_rig(tmp_path, scorers, users, **settings) as rig:
        yield rig


def refresh(page):
    """Lets the page's clock run until it has fetched itself."""
    with page.expect_response(lambda answer: "x-unattended" in answer.request.headers):
        page.clock.run_for(20_000)


def test_every_list_shows_the_patient_and_a_search_survives_back(browser, any_rig, caplog):
    caplog.set_level(logging.INFO, "monai_conformal")
    any_rig.add("flagged", drawn=True, **JANE)
    any_rig.add("open", **JANE)
    any_rig.add("clear", PatientName="Roe^Rick")
    any_rig.arrive(study(FLAGGED, **JANE))
    with logged_in(browser, any_rig.address) as page:
        told = []
        page.on("request", lambda request: told.append(request.url))
        expect(page.locator("#ruled_in").get_by_role("img", name="Ruled in:").first).to_have_text("▲")
        expect(page.locator("#undetermined").get_by_role("img", name="Undetermined:").first).to_have_text("?")
        page.set_viewport_size({"width": 768, "height": 800})
        for address in ("/", "/review", "/review/drawn", "/queue", "/studies"):
            page.goto(any_rig.address + address)
            expect(page.locator("table.studies").first).to_contain_text(SHOWN)
            assert page.evaluate("[...document.querySelectorAll('section')].every(s => s.scrollWidth <= s.clientWidth)")
        expect(page.locator("tr", has_text="Roe, Rick").get_by_role("img", name="Ruled out:").first).to_have_text("○")
        for sought in ("rn-447", "jane MÜLL"):
            page.get_by_role("searchbox").fill(sought)
            with page.expect_navigation():
                page.keyboard.press("Enter")
            expect(page.locator("a.patient b")).to_have_text(["Müller, Jane"] * 3)
        page.get_by_role("link", name="Müller, Jane Study 2").click()
        page.wait_for_url("**/studies/2")
        told.append(page.title())
        for sought in ("jane MÜLL", "rn-447"):
            page.go_back()
            expect(page.get_by_role("searchbox")).to_have_value(sought)
            expect(page.locator("a.patient")).to_have_count(3)
            told.append(page.title())
        guest = any_rig.client("guest")
        assert "Search again" in guest.get(page.url).text
        assert not re.search('href="/reports/|action="/reports/', guest.get("/review/drawn").text + guest.get("/").text)
    assert not re.search("(?i)müll|m%C3|rn-447", " ".join([*told, caplog.text]))


def test_triage_keeps_old_flags_on_top_and_refreshes_without_taking_focus_or_keeping_the_session(browser, any_rig):
    first, second = any_rig.add(), any_rig.add()
    any_rig.execute(worklist.update().filter_by(study=first).values(time=time.time() - 400 * DAY))
    with logged_in(browser, any_rig.address) as page:
        flags = page.locator("#ruled_in a.patient")
        expect(flags).to_contain_text([f"Study {first}", f"Study {second}"])
        expect(page.locator(".stuck")).to_have_count(0)
        page.clock.install()
        page.reload()
        flags.nth(1).focus()
        third, seen = any_rig.add(), time.time() - 600
        any_rig.execute(deliveries.update().values(reason="The connection was refused."))
        any_rig.execute(sessions.update().values(seen=seen))
        refresh(page)
        expect(flags).to_contain_text([f"Study {first}", f"Study {second}", f"Study {third}"])
        expect(page.locator(".stuck")).to_contain_text("Deliveries are stuck: PACS has not received")
        expect(flags.nth(1)).to_be_focused()
        assert any_rig.execute(select(sessions.c.seen)) == [(seen,)]

        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("#read")).to_contain_text(re.compile(rf"Study {second}.*Marked as read by jane", re.S))
        expect(flags).to_contain_text([f"Study {first}", f"Study {third}"])
        page.wait_for_load_state()
        page.route("**/*", lambda route: route.abort())
        page.clock.run_for(20_000)
        expect(page.get_by_role("alert")).to_contain_text("The node does not answer")
        page.unroute("**/*")
        any_rig.execute(sessions.update().values(seen=0))
        page.clock.run_for(20_000)
        expect(page.get_by_role("alert")).to_contain_text("Your session has ended")
        expect(page.locator("a.patient")).to_have_count(0)


def test_a_signed_study_shows_the_text_and_is_placed_by_its_reader_whatever_the_model_said(browser, any_rig):
    jane = any_rig.client("jane")

    def sign(state, text, urgency, findings):
        number = any_rig.add(state)
        send = jane.form(f"/studies/{number}", "/review")
        assert send(verdict="approve", text=text, urgency=urgency, confirmed=urgency, findings=findings).is_redirect
        return number

    normal = sign("flagged", "No pneumothorax", "none", "keep")
    critical = sign("flagged", "Tension pneumothorax", "critical", "withdraw")
    other = sign("clear", "<b>Rippenfraktur</b> links, 骨折", "other", "keep")
    unread, undetermined = any_rig.add("flagged"), any_rig.add("open")
    order = [
        ("ruled_in", unread),
        ("critical", critical),
        ("verified", other),
        ("undetermined", undetermined),
        ("normal", normal),
    ]
    assert list(listed(jane, "/").items()) == [(name, [number]) for name, number in order]
    assert listed(jane, "/?only=ruled_out") == {}
    with logged_in(browser, any_rig.address) as page:
        texts = ["Tension pneumothorax", "<b>Rippenfraktur</b> links, 骨折", "No pneumothorax"]
        expect(page.locator("blockquote")).to_have_text(texts)
        expect(page.locator("#normal .marks")).to_contain_text(re.compile(r"Model, not verified:\s+▲"))
        expect(page.locator("#verified .marks")).to_contain_text(re.compile(r"Model, not verified:\s+○"))
        expect(page.locator("#critical .marks")).to_have_text("Model: findings withdrawn by the reader")
        page.get_by_role("link", name="Studies").click()
        expect(page.locator("blockquote")).to_have_text([texts[1], texts[0], texts[2]])


def test_a_later_image_does_not_sink_what_was_signed_but_taking_it_back_does(rig):
    jane, number = rig.client("jane"), rig.score(study(CLEAR))
    review = f"/studies/{number}", "/review"
    jane.form(*review)(verdict="approve", text="Tension pneumothorax", urgency="critical", findings="withdraw")
    rig.score(study(CLEAR, SOPInstanceUID="1.9"))
    assert set(rig.current(number)[0].record["findings"].values()) == {"ruled_out"}
    assert (listed(jane, "/"), listed(jane, "/?only=ruled_out")) == ({"critical": [number]}, {})
    assert re.search("replaced by an unsigned report.*not verified.*Tension pneumothorax", jane.get("/").text, re.S)
    assert jane.form(*review)(verdict="approve", text="A skin fold", urgency="none", findings="keep").is_redirect
    assert listed(jane, "/") == {"normal": [number]}
    assert jane.form(*review)(verdict="reject", findings="keep").is_redirect
    assert listed(jane, "/?only=ruled_out") == {"ruled_out": [number]}
    assert "<blockquote" not in jane.get("/studies").text


def test_a_backlog_hides_no_new_flag_and_only_a_reviewer_marks_it(rig, monkeypatch):
    monkeypatch.setattr("monai_conformal.web.lists._MOST_UNREAD", 2)
    monkeypatch.setattr("monai_conformal.web.lists._BESIDE_OTHERS", 1)
    jane, guest = rig.client("jane"), rig.client("guest")
    for number in range(1, 5):
        rig.score(study(FLAGGED, StudyInstanceUID=f"1.{number}", SOPInstanceUID=f"1.{number}.1"))
    rig.execute(worklist.update().where(worklist.c.study < 3).values(time=time.time() - 9 * DAY))
    assert listed(jane, "/") == {"ruled_in": [1, 2, 4]}
    more = re.search(r'href="([^"]*)">More unread', jane.get("/").text)[1]
    assert listed(jane, more.replace("&amp;", "&")) == {"ruled_in": [3, 4]}
    for address in ("/backlog/read", "/reports/3/read"):
        assert guest.post(address, data={"csrf": guest.csrf()}).status_code == 403
        assert jane.post(address, data={"csrf": jane.csrf()}).is_redirect
    assert listed(jane, "/") == {"ruled_in": [4], "read": [3]}
    jane.post("/reports/1/read", data={"csrf": jane.csrf(), "undo": "yes"})
    rig.score(study(FLAGGED, StudyInstanceUID="1.3", SOPInstanceUID="1.3.2"))
    assert listed(jane, "/") == {"ruled_in": [1, 3, 4]}
    assert "marked old flags as read" in jane.get("/actions").text
