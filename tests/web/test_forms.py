"""Labelling and signing in Chromium: nothing typed is lost, and nothing is signed by accident."""

import json

import pytest
from playwright.sync_api import expect

from monai_conformal.node.monitoring.labels import cases_of
from monai_conformal.node.status import history
from monai_conformal.node.status_text import study_lines
from monai_conformal.node.store.actions import recent_actions
from monai_conformal.node.store.schema import sessions
from monai_conformal.reports.formats.sr_reader import read_sr
from tests.reports.examples import assert_valid
from tests.web.chromium import logged_in
from tests.web.rig import CLEAR, FLAGGED, PASSWORD, study

SIGN = {"verdict": "approve", "findings": "keep", "text": "Healed rib fracture.", "urgency": "none"}


def done(rig, number):
    return [one["action"] for one in reversed(recent_actions(rig.ledger.engine, number))]


def reference_of(rig, number):
    return cases_of(rig.ledger.engine, number, rig.current(number)[0].model).cases[0].reference


def button(page, name):
    return page.get_by_role("button", name=name)


def type_reference(page, text):
    if not page.locator("[name=reference]").is_visible():
        page.locator("summary", has_text="Reference report").click()
    page.locator("[name=reference]").fill(text)


def log_in(page, login, password=PASSWORD):
    page.get_by_label("Login").fill(login)
    page.get_by_label("Password").fill(password)
    button(page, "Log in").click()


def test_typed_text_survives_every_answer_and_signing_is_deliberate(browser, any_rig):
    rig, number = any_rig, any_rig.add("flagged")
    has_draft, colleague = rig.kind == "classifier", rig.client("jane")
    with logged_in(browser, rig.address) as page:
        button(page, "Log out").click()
        expect(button(page, "Log in")).to_be_visible()
        page.goto(f"{rig.address}/studies/{number}")
        log_in(page, "jane")
        text, reference, alert = (
            page.get_by_label("Report text"),
            page.locator("[name=reference]"),
            page.get_by_role("alert"),
        )
        expect(page.get_by_role("heading", name="No draft")).to_have_count(0 if has_draft else 1)
        expect(page.get_by_text("This can't be undone")).to_be_visible()
        expect(page.locator("[name=urgency]:checked")).to_have_count(0)

        text.fill("First text.")
        page.get_by_label("Withdraw them").check()
        type_reference(page, "Mine.")
        button(page, "Record").dblclick()
        expect(page.locator(".recorded")).to_contain_text("Recorded once")
        expect(text).to_have_value("First text.")

        type_reference(page, "Mine, again.")
        colleague.form(f"/studies/{number}", "/label")(reference="Theirs.")
        button(page, "and send").click()
        expect(alert).to_contain_text("Say whether the text reports")
        page.get_by_label("A critical finding").check()
        page.get_by_label("A critical finding").press("Enter")
        page.get_by_label("Withdraw them").press("Enter")

        rig.execute(sessions.delete())
        button(page, "and send").click()
        log_in(page, "jane", "not the password")
        expect(alert).to_contain_text("is wrong")
        expect(text).to_be_hidden()
        log_in(page, "jane")
        expect(alert).to_contain_text("Nothing was recorded yet")
        assert done(rig, number) == ["label", "label"]
        assert page.evaluate("localStorage.length + sessionStorage.length") == 0
        button(page, "and send").dblclick()
        expect(page.get_by_role("heading", name="Verified by Dr Jane Müller")).to_contain_text("A critical finding")
        assert done(rig, number)[2:] == ["edited the draft" if has_draft else "wrote the text"]

        # Signing has not made the label form fresh: it is older than the colleague's reference.
        button(page, "Record").click()
        expect(alert).to_contain_text("a label has been recorded")
        expect(page.locator(".forms blockquote", has_text="Theirs.")).to_be_visible()
        expect(reference).to_have_value("Mine, again.")
        assert reference_of(rig, number) == "Theirs."
        reference.fill("")
        page.get_by_label("Clear the recorded reference").check()
        button(page, "Record").click()
        expect(page.locator(".recorded")).to_contain_text("you gave a label")
        assert reference_of(rig, number) is None

        row, files = rig.current(number)
        assert_valid(files)
        signed = json.loads(files["json"].read_text())["verification"]
        assert (signed["text"], signed["edited"]) == ("First text.", True if has_draft else None)
        assert (b"The reviewer wrote this text" in files["sr"].read_bytes()) != has_draft
        assert (row.draft["review"]["urgency"], row.draft["review"]["findings_kept"]) == ("critical", False)

        page.get_by_text("Change this").click()
        text.fill("Third text.")
        page.get_by_label("Another finding").check()
        rig.client("jane").form(f"/studies/{number}", "/review")(**SIGN | {"text": "Second text."})
        button(page, "and send").click()
        expect(alert).to_contain_text("somebody else has acted")
        expect(page.locator(".forms blockquote", has_text="Second text.")).to_be_visible()
        expect(text).to_have_value("Third text.")
        expect(page.locator("#history blockquote")).to_have_text(["Second text.", "First text."])

        rig.execute(sessions.delete())
        button(page, "and send").click()
        log_in(page, "guest")
        expect(page.locator("header form")).to_contain_text("guest")
        assert page.url == f"{rig.address}/studies/{number}"
        assert "Third text." not in page.content()
        expect(page.locator("textarea")).to_have_count(0)


def test_any_model_is_signed_once_with_its_findings_and_the_text_can_be_taken_back(any_rig):
    rig, number, jane = any_rig, any_rig.add("clear"), any_rig.client("jane")
    before, address = rig.current(number)[0].record, f"/studies/{number}"
    label, sign = (jane.form(address, ending) for ending in ("/label", "/review"))
    assert [label(reference="Normal.").status_code for _ in range(2)] == [303, 303]
    assert [sign(**SIGN).status_code for _ in range(2)] == [303, 303]
    assert sign(**SIGN | {"text": "Other."}).status_code == 409
    assert len(done(rig, number)) == 2
    row, files = rig.current(number)
    assert_valid(files)
    assert [row.record.get(key) for key in ("findings", "structures")] == [
        before.get(key) for key in ("findings", "structures")
    ]
    assert "by jane" in "\n".join(study_lines(history(rig.ledger.engine, number)))

    assert jane.form(address, "/review")(verdict="reject", findings="keep").status_code == 303
    assert rig.sr(number).VerificationFlag == "UNVERIFIED"
    assert bool(read_sr(rig.sr(number))["draft"]) == (rig.kind == "classifier")
    assert SIGN["text"] in jane.get(address).text

    rig.raise_alarm("all patients", ())
    assert "a drift alarm" in jane.form(address, "/review")(**SIGN).text
    assert jane.form(address, "/review")(**SIGN | {"findings": "withdraw"}).status_code == 303


def test_a_text_for_a_study_that_the_drafter_left_empty_is_the_readers_own(rig):
    blank = study(CLEAR).pixel_array * 0
    number, jane = rig.score(study(CLEAR, pixels=blank)), rig.client("jane")
    assert "This study has no machine-written draft" in jane.get(f"/studies/{number}").text
    sign = jane.form(f"/studies/{number}", "/review")
    assert sign(verdict="reject", findings="keep").status_code == 422
    assert sign(**SIGN).status_code == 303
    rig.score(study(CLEAR, pixels=blank))
    assert rig.current(number)[0].record["verification"]["origin"].startswith("The reviewer wrote this text")


@pytest.mark.parametrize(("seed", "urgency"), [(FLAGGED, "none"), (CLEAR, "critical"), (CLEAR, "other")])
def test_an_urgency_against_the_kept_findings_must_be_confirmed(rig, seed, urgency):
    number = rig.score(study(seed))
    sign = rig.client("jane").form(f"/studies/{number}", "/review")
    refusal = sign(**SIGN | {"urgency": urgency})
    assert (refusal.status_code, done(rig, number)) == (422, [])
    assert f'name="confirmed" value="{urgency}"' in refusal.text
    assert sign(**SIGN | {"urgency": urgency, "confirmed": urgency}).status_code == 303


def test_a_login_leads_to_the_page_that_was_asked_for_and_only_to_one_of_ours(rig):
    client = rig.client()
    assert (
        client.form(client.get("/review?days=30").headers["location"], "/login")(
            login="guest", password=PASSWORD
        ).headers["location"]
        == "/review?days=30"
    )
    for address in (
        "//other.invalid",
        "/\\other.invalid",
        "https://other.invalid",
        "/\t/x",
        "/queue\n",
        "/nothing",
        "/logout",
    ):
        assert 'name="next" value="/"' in client.get("/login", params={"next": address}).text
    answer = client.form("/login", "/login")(login="guest", password=PASSWORD, next="//other.invalid")
    assert answer.headers["location"] == "/"
