"""The pages in headless Chromium."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx2
from playwright.sync_api import expect

from monai_conformal.node.monitoring.drift import Watcher
from monai_conformal.reports.formats.sr_reader import read_sr
from tests.images import save
from tests.node.peers import eventually, free_port, received, store, storescp
from tests.web.chromium import logged_in
from tests.web.rig import FLAGGED, OPEN, add_labelled_cases, study


@contextmanager
def command(log, *arguments):
    with log.open("w") as output:
        process = subprocess.Popen([sys.executable, "-um", "monai_conformal", *arguments], stdout=output, stderr=output)
    try:
        eventually(lambda: re.search("Listening as|Ctrl-C", log.read_text()) or process.poll() is not None, 240)
        assert process.poll() is None, log.read_text()
        yield re.search(r"The dashboard is at (\S+)", log.read_text())[1]
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    finally:
        process.kill()


def follow(page, name):
    page.get_by_role("link", name=name).first.click()


def test_a_radiologist_labels_edits_and_approves_and_the_pacs_gets_it(browser, tmp_path, entry, users):
    pacs, archive, log = free_port(), tmp_path / "pacs", tmp_path / "log"
    (tmp_path / "node.yaml").write_text(
        f"listen: {{port: 0}}\nquiet_seconds: 0.1\nmodels: [{entry}]\nmonitoring: {{label_share: 1}}\n"
        f"destinations: {{ae_title: PACS, host: 127.0.0.1, port: {pacs}}}\nweb: {{users: {users}, port: 0}}\n"
    )
    with storescp(archive, pacs), command(log, "serve", "--config", tmp_path / "node.yaml") as address:
        port = re.search(r"CONFORMAL on 127.0.0.1:(\d+)", log.read_text())[1]
        store(port, save(study(OPEN), tmp_path / "image.dcm"))
        eventually(lambda: "picture sent" in log.read_text())
        with logged_in(browser, address) as page:
            for name in ("Review", "Sampled for labelling (1)", "Label study 1"):
                follow(page, name)
            expect(page.locator(".stage .window")).to_contain_text("W ")
            page.get_by_label("No finding").check()
            page.get_by_role("button", name="Record").click()
            for name in ("Withheld and undetermined", "Study 1"):
                follow(page, name)
            expect(page.get_by_role("link", name="The report's picture")).to_be_visible()
            page.get_by_label("Report text").fill("Lungs clear.\nNo effusion.")
            page.get_by_label("Nothing to act on").check()
            page.get_by_label("Keep them").check()
            page.get_by_role("button", name="Approve and send").click()
            expect(page.get_by_role("heading", name="Verified by Dr Jane Müller")).to_be_visible()
            eventually(lambda: log.read_text().count("picture sent") == 2)
            follow(page, "Review")
            expect(page.get_by_role("link", name="Study 1")).to_have_count(0)
            follow(page, "Actions")
            expect(page.get_by_role("cell", name="edited the draft")).to_be_visible()
            page.get_by_role("button", name="Log out").click()
            expect(page.get_by_role("heading", name="Log in")).to_be_visible()
    first, second = received(archive)
    assert (second.VerificationFlag, read_sr(second)["replaces"]) == ("VERIFIED", first.SOPInstanceUID)
    assert read_sr(second)["verification"]["text"] == "Lungs clear.\nNo effusion."


def test_coverage_alarms_and_recalibration(browser, rig):
    rig.score(study(FLAGGED))
    first = rig.current(1)[0].calibration
    add_labelled_cases(rig, 300)
    Watcher(rig.ledger.engine, 1)()
    with logged_in(browser, rig.address) as page:
        expect(page.locator("#ruled_in")).to_contain_text("ACC7")
        follow(page, "Coverage")
        expect(page.locator("#totals tr").last).to_contain_text(re.compile(r"all patients\s*301.*of 300", re.S))
        follow(page, "Recalibration")
        in_use = page.locator("h2", has_text="In use")
        page.get_by_role("button", name="Fit and compare").click()
        expect(page.locator(".sides").first).to_contain_text(f"In use {first}")
        expect(in_use).to_contain_text(first)
        page.get_by_role("button", name="Switch to this one").click()
        page.get_by_role("button", name="Accept the losses").click()
        expect(in_use).to_contain_text("from the ledger")
        assert rig.current(rig.score(study(OPEN)))[0].calibration != first
        page.get_by_role("button", name="Go back").click()
        accept = page.get_by_role("button", name="Accept the losses and go back")
        expect(accept.or_(in_use.filter(has_text=first))).to_be_visible()
        if accept.count():  # the patients who compare are drawn anew in each run, and the old one may decide less
            accept.click()
        expect(in_use).to_contain_text(first)
        rig.raise_alarm()
        follow(page, "Queue")
        follow(page, "Drift alarm")
        expect(page.locator("#alarms")).to_contain_text("sex F, age <50")
        expect(page.locator("polyline")).to_have_count(4 + 3)  # of the groups, and of the findings


def test_the_demo_tells_how_to_log_in(browser, tmp_path, entry):
    log = tmp_path / "log"
    save(study(FLAGGED), tmp_path / "in/image.dcm")
    options = ("--bundle", entry["bundle"], "--out", tmp_path / "out", "--keep-running")
    with command(log, "demo", tmp_path / "in", *options) as address:
        assert httpx2.get(f"{address}/healthz", trust_env=False).text == "ok\n"
        with logged_in(browser, address, "demo", re.search(r"the password (\w+)", log.read_text())[1]) as page:
            expect(page.locator("#ruled_in")).to_contain_text("Study 1")
