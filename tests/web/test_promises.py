"""Coverage and Recalibration in Chromium, for every kind of model."""

import json
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

from monai_conformal.calibration.api import predict
from monai_conformal.calibration.masks import decide_maps
from monai_conformal.node.config import ModelEntry
from monai_conformal.node.monitoring import calibrations as versions
from monai_conformal.node.monitoring.cases import StoredCase, writing_cases
from monai_conformal.node.monitoring.evidence import packed, tallied
from monai_conformal.node.monitoring.state import find_monitor
from monai_conformal.node.recalibration.proposal import propose
from monai_conformal.node.store.migrations.versions.v2 import _with_tallies
from monai_conformal.node.store.schema import calibrations, studies
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.tables.groups import group_name
from monai_conformal.tasks.mask_inputs import label_text
from monai_conformal.tasks.voxels import LogitMaps, reduced
from tests.node import segmenting
from tests.web.chromium import logged_in
from tests.web.rig import add_labelled_cases, running_rig


@pytest.fixture(autouse=True)
def fixed_salt(monkeypatch):
    monkeypatch.setattr(versions, "token_hex", lambda _: "salt")


def classified(calibration, classes, count, random, blind):
    logits = np.array([0, 0, 0, 0, 1.5]) + 2 * random.normal(size=(count, 5))
    if calibration.policy.task == "multilabel":
        has = logits + random.logistic(size=logits.shape) > 0
    else:
        has = np.eye(5, dtype=bool)[(logits + random.gumbel(size=logits.shape)).argmax(axis=1)]
    logits[:, classes.index("effusion")] -= 6 * blind
    attributes = [{"sex": "FM"[row % 2], "age": "45"} for row in range(count)]
    decisions = predict(calibration, logits=logits, classes=classes, attributes=attributes)
    return zip(logits, attributes, decisions, (np.array(classes)[row].tolist() for row in has), strict=True)


def segmented(calibration, classes, count, random, blind):
    for n in range(count):
        values, labels = segmenting.scan(int(random.integers(10**6)), has_spot=n % 4 > 0 if blind else n % 4 == 0)
        maps = LogitMaps(segmenting.logits_of(values - 250 * blind * (labels == 2)), 2, True, segmenting.SPACING)
        rows = reduced(maps, [labels.T == 1, labels.T == 2])
        yield rows.evidence, {}, decide_maps(calibration, [maps])[0], [*map(label_text, rows.label)]


def add_cases(rig, count, blind=False, model=None):
    """Drawn and labelled. A `blind` model overlooks effusions, or spots."""
    monitor, random = find_monitor(rig.ledger.engine, model), np.random.default_rng(count)
    calibration = versions.load_calibration(rig.ledger.engine, monitor)
    study = studies.insert().values(uid=f"simulated {count}", revision=1, state="done", last_arrival=0)
    [(number,)] = rig.execute(study.returning(studies.c.id))
    made = (segmented if calibration.task.structures else classified)(
        calibration, monitor.classes, count, random, blind
    )
    with writing_cases(rig.ledger.engine, monitor.id) as writer:
        for evidence, attributes, decision, label in made:
            name = f"{random.integers(2**32):08x}"
            scored = packed(torch.tensor(evidence)), None, attributes, group_name(decision.group), calibration.id
            where = {"monitor": monitor.id, "study": number, "time": time.time()}
            drawn = {"first": True, "sample": "drawn", "label": label, "person": name}
            writer.save(None, StoredCase(name, "", name, *scored, tallied(decision), **where, **drawn))
        writer.admit()


def fits_a_tablet(page):
    page.set_viewport_size({"width": 768, "height": 1024})
    return page.evaluate(
        "[...document.querySelectorAll('html, section')].every(it => it.scrollWidth <= it.clientWidth)"
    )


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name).press("Enter")


def test_coverage_opens_with_what_is_broken(browser, any_rig):
    is_masks = any_rig.kind == "segmentation"
    add_cases(any_rig, 6)
    with logged_in(browser, any_rig.address, "guest") as page:
        page.goto(f"{any_rig.address}/coverage")
        expect(page.locator("#promises h2")).to_contain_text("No promise can be confirmed yet")
        expect(page.locator("#totals .standing.too_few").first).to_have_text("? Too few to tell")
        expect(page.locator("#totals .standing.holds")).to_have_count(0)

        add_cases(any_rig, 70 if is_masks else 400, blind=True)
        page.reload()
        title = "Spot: missed by the possible mask" if is_masks else re.compile("[Ee]ffusion: missed")
        expect(page.locator("section").first).to_contain_text(re.compile(r"\d+ promises? (is|are) broken"))
        expect(page.locator("#broken").get_by_role("link", name=title).first).to_be_in_viewport()
        looks = {
            page.locator(f"#promises .standing.{name}").first.evaluate(
                "it => { const s = getComputedStyle(it); return [s.borderRadius, s.borderStyle].join() }"
            )
            for name in ("broken", "holds", "too_few")
        }
        assert len(looks) == 3
        expect(page.locator(".standings .holds")).to_contain_text("✓ Holds")
        with page.expect_navigation():
            page.locator("#broken").get_by_role("link", name=title).first.press("Enter")
        expect(page.locator("#totals .standing.broken").first).to_have_text("✕ Broken")
        assert fits_a_tablet(page)


def test_a_refusal_a_comparison_and_a_switch_that_asks(browser, any_rig):
    def in_use():
        return find_monitor(any_rig.ledger.engine, None).calibration

    first, is_masks = in_use(), any_rig.kind == "segmentation"
    add_cases(any_rig, 4)
    with logged_in(browser, any_rig.address) as page:
        page.goto(f"{any_rig.address}/calibrations")
        press(page, "Fit and compare")
        expect(page.get_by_role("alert")).to_contain_text("4 labelled cases")
        expect(page.locator("#refusal tr").nth(1)).to_contain_text(re.compile(r"\d more patients.*\d more with ", re.S))
        assert fits_a_tablet(page)

        add_cases(any_rig, 18 if is_masks else 26)
        press(page, "Fit and compare")
        expect(page.locator(".setbacks li").first).to_contain_text(re.compile("No group could rule out.* any more"))
        expect(page.locator(".sides thead").first).to_contain_text(f"In use {first}")
        expect(page.locator("tr.worse", has_text=re.compile("at most 10%.*not promised", re.S)).first).to_be_visible()
        if any_rig.kind == "classifier":
            expect(page.locator(".setbacks")).to_contain_text("No group could have a draft released any more")
        if is_masks:
            expect(page.locator(".setbacks")).to_contain_text("No group could get a possible mask of Spot any more")
        assert fits_a_tablet(page)

        press(page, "Switch to this one")
        expect(page.locator("#question")).to_contain_text("No group could rule out")
        page.get_by_role("link", name="Keep the one in use").click()
        assert in_use() == first
        press(page, "Switch to this one")
        page.locator("[name=accepted]").evaluate("it => it.value = 'stale'")
        press(page, "Accept the losses and switch")
        expect(page.get_by_role("alert")).to_contain_text("Nothing was changed")
        assert in_use() == first
        press(page, "Accept the losses and switch")
        assert in_use() != first

        page.goto(f"{any_rig.address}/coverage")
        expect(page.locator(".standings .not_promised")).to_be_visible()
    shown = any_rig.client("guest").get("/calibrations").text
    assert ('action="/calibrations"' in shown, "The one before" in shown) == (False, True)


def test_another_models_broken_promise_leads_and_an_alarm_ends_holds(tmp_path, entry, scorers, users):
    both = scorers | open_scorers([ModelEntry(bundle=entry["bundle"], name="zeta")])
    with running_rig(tmp_path / "two", both, users) as rig:
        add_cases(rig, 300, blind=True, model="zeta")
        assert "model=zeta" in rig.client("guest").get("/coverage").text.partition('id="broken"')[2].split("</table")[0]
    with running_rig(tmp_path / "one", scorers, users) as rig:
        add_cases(rig, 300)
        client = rig.client("guest")

        def women():
            return re.search(r"(?s)<tr><td>sex F, age &lt;50.*?<tr>", client.get("/coverage").text)[0]

        assert "Holds" in women()
        rig.raise_alarm()
        assert ("Holds" in women(), "In alarm" in women()) == (False, True)


def test_a_proposal_of_version_1_still_shows(rig):
    add_labelled_cases(rig, 60)
    name, first = propose(rig.ledger.engine, None, "jane"), find_monitor(rig.ledger.engine, None).calibration
    stored = json.loads((Path(__file__).parents[1] / "node/monitoring/version_1.json").read_text())["comparison"]
    stored = _with_tallies(stored)
    for old in (first, stored["old"]):
        rig.execute(calibrations.update().filter_by(id=name).values(comparison=stored | {"old": old, "new": name}))
        shown = rig.client("jane").get("/calibrations").text
        assert re.search(r"(?s)Pneumothorax: decided\s*<td>25 of 31 \(81%\)<td>5 of 31 \(16%\).{0,40}Worse", shown)
        assert "No group could rule out" in shown
        assert ("have not been compared on cases" in shown) == (old != first)
