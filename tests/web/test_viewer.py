import json
import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect
from pydantic import ValidationError
from pydicom import uid

from monai_conformal.dicom.header import read_header
from monai_conformal.dicom.slices import Slice
from monai_conformal.node.config import Retention, Web
from monai_conformal.node.store.retention import sweep
from monai_conformal.node.store.schema import deliveries, studies
from monai_conformal.web.viewer.frames import read_frame
from monai_conformal.web.viewer.outlines import outline
from tests.images import radiograph, save
from tests.node import segmenting
from tests.volumes import ct_series, enhanced, item, phantom
from tests.web.chromium import logged_in
from tests.web.rig import CLEAR, running_rig, study

SCREEN = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  let coloured = 0, sum = 0;
  for (let at = 0; at < data.length; at += 4) {
    coloured += data[at] !== data[at + 2];
    sum += data[at + 1] * (1 + at % 997);
  }
  return { coloured, sum };
}"""
AT = """(canvas, [x, y]) =>
  [...canvas.getContext("2d").getImageData(canvas.width * x, canvas.height * y, 1, 1).data]"""


def drawn(page, script=SCREEN, argument=None):
    expect(page.locator("#viewer")).to_have_attribute("aria-busy", "false")
    return page.locator("canvas").evaluate(script, argument)


def after(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    return drawn(page)


def drag(page, right, down, button="left"):
    page.mouse.move(300, 400)
    page.mouse.down(button=button)
    page.mouse.move(300 + right, 400 + down)
    page.mouse.up(button=button)
    return drawn(page)


def check_slices_and_contours(page):
    """The spot lies in every slice."""
    caption = page.locator(".stage .slice")
    assert after(page, "Home")["coloured"]
    page.mouse.wheel(0, 100)
    expect(caption).to_have_text("Slice 2 of 6")
    after(page, "ArrowDown")
    expect(caption).to_have_text("Slice 3 of 6")
    both = after(page, "End", "ArrowDown")
    expect(caption).to_have_text("Slice 6 of 6")
    for name in ("Spot, model", "Spot, possible"):
        page.get_by_role("button", name=name).click()
    assert drawn(page) != both
    assert drawn(page)["coloured"]
    assert not after(page, "c")["coloured"]
    after(page, "2")
    expect(page.locator(".stage .window")).to_contain_text("W 1500 L -600")


def test_the_image_fills_the_window_and_follows_mouse_and_keys(browser, any_rig):
    number = any_rig.add()
    with logged_in(browser, any_rig.address) as page:
        page.goto(f"{any_rig.address}/studies/{number}")
        for width, share in ((768, 0.5), (1280, 0.55)):
            page.set_viewport_size({"width": width, "height": 800})
            expect(page.locator(".stage .window")).to_contain_text("×1.0")
            box = page.locator("canvas").bounding_box()
            assert box["width"] * box["height"] > (share - 0.05) * width * 800
            assert page.evaluate(
                "[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= e.clientWidth)"
            )
        expect(page.locator(".result .ruled_in")).to_be_in_viewport()
        first = after(page, "0")
        assert bool(first["coloured"]) == (any_rig.kind == "segmentation")
        for key in ("+", "Shift+ArrowLeft", "w", "d", "i"):
            assert after(page, "0", key) != first, key
        for button in ("left", "right"):
            assert after(page, "0") == first
            assert drag(page, 40, 30, button) != first
        after(page, "0")
        page.keyboard.down("Control")
        page.mouse.wheel(0, -100)
        page.keyboard.up("Control")
        expect(page.locator(".stage .window")).to_contain_text("×1.2")
        sides = "RALP" if any_rig.kind == "segmentation" else "RHLF"
        expect(page.locator(".stage .side")).to_have_text(list(sides))
        if any_rig.kind == "segmentation":
            check_slices_and_contours(page)
        before = drawn(page)
        page.locator("main summary").first.focus()
        assert after(page, "+", "i") == before
        picture = page.get_by_role("link", name="The report's picture").get_attribute("href")
        assert any_rig.client("guest").get(picture).content.startswith(b"\x89PNG")

        any_rig.execute(deliveries.update().values(state="sent"))
        any_rig.execute(studies.update().values(last_arrival=0))
        sweep(any_rig.ledger, any_rig.reporter.spool, Retention())
        page.reload()
        expect(page.get_by_role("region", name="Images")).to_contain_text("no longer stored")
        expect(page.locator(".result .ruled_in")).to_be_visible()


def test_labelling_shows_nothing_of_the_answer(browser, any_rig):
    flagged, clear = any_rig.add("flagged", drawn=True), any_rig.add("clear", drawn=True)
    markup, asked = [], []
    with logged_in(browser, any_rig.address) as page:
        page.on("request", lambda request: asked.append(request.url))
        for number in (flagged, clear):
            page.goto(f"{any_rig.address}/reports/{any_rig.current(number)[0].id}/label")
            assert not drawn(page)["coloured"]
            expect(page.locator(".stage .slice")).to_have_text("Slice 4 of 6" * (any_rig.kind == "segmentation"))
            markup.append(re.sub(r"-?\d+", "", page.locator("#viewer").inner_html()))
        page.goto(f"{any_rig.address}/studies/{flagged}")
        assert not drawn(page)["coloured"]
        assert not [address for address in asked if "answer" in address]
        assert markup[0] == markup[1]
        page.get_by_text("Show the model's answer").click()
        if any_rig.kind == "segmentation":
            expect(page.get_by_role("button", name="Spot, model")).to_be_visible()
            assert drawn(page)["coloured"]
            page.get_by_text("Show the model's answer").click()
            expect(page.get_by_role("button", name="Spot, model")).to_be_hidden()
            assert not drawn(page)["coloured"]


@pytest.mark.parametrize("any_model", ["segmentation"], indirect=True)
def test_it_starts_where_the_mask_is_and_its_contour_lies_on_it(browser, any_rig):
    values = np.full((7, 25, 31), -1000)  # its frames do not start on whole bytes
    values[:, 3:22, 3:28] = -200
    values[1, 5:9, 6:15] = 900
    *others, last = segmenting.study(1, values=values, orientation=(-1, 0, 0, 0, -1, 0))
    for one in (radiograph(StudyInstanceUID="1.2.1", PatientID="PATIENT-1", PatientName="Case^One"), *others):
        any_rig.arrive(one)
    number = any_rig.score(last)
    with logged_in(browser, any_rig.address) as page:
        page.goto(f"{any_rig.address}/studies/{number}")
        expect(page.get_by_role("button", name="Spot, model")).to_be_visible()
        expect(page.locator(".stage .slice")).to_have_text("Slice 2 of 7")
        client, stamp = any_rig.client("guest"), {"stamp": page.locator("#viewer").get_attribute("data-stamp")}
        sent = client.get("/studies/1/series/0/1", params=stamp)
        told = json.loads(sent.headers["x-frame"])
        real = np.frombuffer(sent.content, told["type"]).reshape(25, 31) * told["slope"] + told["intercept"]
        np.testing.assert_array_equal(real, values[1, ::-1, ::-1])
        assert client.get("/studies/1/answer/0/1", params=stamp).json()[1] == outline(real > 500) == "M16 16H25V20H16Z"
        after(page, "ArrowRight")
        expect(page.get_by_label("Image or series").locator(":checked")).to_have_text("2/2: No report · CR PA")
        assert not drawn(page)["coloured"]

        assert any_rig.client().get("/studies/1/series", params=stamp).status_code == 303
        assert client.get("/studies/1/series/0/7", params=stamp).status_code == 404
        any_rig.arrive(last)
        assert client.get("/studies/1/series/0/1", params=stamp).status_code == 409
        page.reload()
        assert not drawn(page)["coloured"]


@pytest.mark.parametrize("any_model", ["segmentation"], indirect=True)
def test_contours_last_as_long_as_the_findings(any_rig):
    number, client = any_rig.add(), any_rig.client("jane")
    for findings, count in (("keep", 4), ("withdraw", 0)):
        sign = client.form(f"/studies/{number}", "/review")
        assert sign(verdict="approve", text=f"Seen, {findings}.", urgency="critical", findings=findings).is_redirect
        page = client.get(f"/studies/{number}").text
        assert page.index(f"Seen, {findings}.") < page.index('class="result"')
        stamp = re.search(r'data-stamp="(.*?)"', page)[1]
        assert len(client.get(f"/studies/{number}/answer/0", params={"stamp": stamp}).json()["layers"]) == count


def test_what_reaches_the_screen(browser, tmp_path, scorers, users):
    def alike(number, pixels, **tags):
        return study(CLEAR, pixels=pixels, SOPInstanceUID=f"1.9.{number}", SeriesInstanceUID=f"1.8.{number}", **tags)

    halves = np.tile(np.repeat([2000, 2003], 32), (64, 1))
    halves[0], halves[-1] = 0, 4095  # 8 bits could not tell the halves apart
    narrow = {"WindowCenter": 2001.5, "WindowWidth": 3}
    colour = alike(4, None)
    colour.set_pixel_data(np.tile(np.uint8([200, 100, 50]), (64, 64, 1)), "RGB", 8, generate_instance_uid=False)
    images = [
        alike(1, halves, **narrow),
        alike(2, halves, PhotometricInterpretation="MONOCHROME1", **narrow),
        alike(3, halves, PixelSpacing=[1, 0.25], PatientOrientation=None, **narrow),
        colour,
        alike(5, np.kron(halves, np.ones((24, 24))), **narrow),
    ]
    black, white, nothing = [0, 0, 0, 255], [255] * 4, [0] * 4
    expected = [[black, white], [white, black], [nothing, nothing], [[200, 100, 50, 255]] * 2, [black, white]]
    address = {"viewer": "weasis://open?study={study_uid}&number={accession}"}
    with running_rig(tmp_path, scorers, users, web=address) as rig, logged_in(browser, rig.address) as page:
        for image in images:
            rig.arrive(image)
        page.goto(f"{rig.address}/studies/1")
        link = page.get_by_role("link", name="Open in your viewer")
        expect(link).to_have_attribute("href", "weasis://open?study=1.2.840.1&number=ACC1")
        for colours in expected:
            assert [drawn(page, AT, [x, 0.5]) for x in (0.3, 0.7)] == colours
            page.keyboard.press("ArrowRight")
        page.locator("canvas").hover(position={"x": 600, "y": 300})
        expect(page.locator(".stage .value")).to_have_text("2003")
        for file in rig.reporter.spool.root.glob("images/*/*"):
            file.write_bytes(file.read_bytes()[:-100])
        page.reload()
        expect(page.locator(".stage .message")).to_contain_text("damaged")


def frame_of(dataset, folder, frame=0):
    file = save(dataset, folder / f"{uid.generate_uid()}.dcm")
    return read_frame(Slice(Path(file), read_header(file), frame))


def test_frames_are_upright_and_real(tmp_path):
    values, told = frame_of(enhanced(ct_series(orientation=(0, 0, -1, 0, 1, 0))), tmp_path, 2)
    np.testing.assert_array_equal(values.astype(float) + told["intercept"], phantom()[2].T)
    assert (told["sides"], told["aspect"], told["unit"]) == (list("AHPF"), 1.5, "HU")
    assert frame_of(ct_series(orientation=(0.8, 0.6, 0, 0, 0, -1))[0], tmp_path).display["sides"][::2] == ["RA", "LP"]
    for tags, key, expected in (
        ({"PatientOrientation": ["A", "FR"]}, "sides", ["P", "HL", "A", "FR"]),
        ({"PatientOrientation": None}, "sides", []),
        ({"AnatomicalOrientationType": "QUADRUPED"}, "sides", []),
        ({"PixelAspectRatio": [4, 2]}, "aspect", 2),
        ({"RescaleSlope": -1, "RescaleIntercept": 0}, "is_inverted", False),
        ({"PresentationLUTShape": "INVERSE", "PhotometricInterpretation": "MONOCHROME1"}, "is_inverted", True),
        ({"VOILUTSequence": [item(LUTDescriptor=[2, 2000, 16], LUTData=b"\1\0\7\0")]}, "window", (1, 7)),
        ({"WindowCenter": -9000, "WindowWidth": 10}, "window", frame_of(radiograph(), tmp_path).display["window"]),
    ):
        assert frame_of(radiograph(**tags), tmp_path).display[key] == expected, tags


@pytest.mark.parametrize("seed", range(20))
def test_an_outline_encloses_its_mask_and_nothing_else(seed):
    random = np.random.default_rng(seed)
    mask = random.random(random.integers(1, 20, 2)) < random.random()
    crossings = np.zeros((len(mask), mask.shape[1] + 1), int)
    for loop in outline(mask).split("Z")[:-1]:
        x, y = first = tuple(map(int, re.match(r"M(\d+) (\d+)", loop).groups()))
        for way, to in [*re.findall(r"([HV])(\d+)", loop), ("V", first[1])]:
            if way == "V":
                crossings[min(y, int(to)) : max(y, int(to)), x] += np.sign(y - int(to))
            x, y = (x, int(to)) if way == "V" else (int(to), y)
    np.testing.assert_array_equal(crossings.cumsum(axis=1)[:, :-1], mask)


def test_the_address_of_the_sites_viewer():
    web = Web(users="users.yaml", viewer=" https://pacs.example.org:8443/view/{accession}?uid={study_uid} ")
    assert web.viewer_link("1.2", "A/1&{study_uid}") == (
        "https://pacs.example.org:8443/view/A%2F1%26%7Bstudy_uid%7D?uid=1.2"
    )
    assert [web.viewer_link("1.2", accession) for accession in ("", "..")] == [None, None]
    for address, words in (
        ("https://pacs.example.org/?name={patient_name}&uid={study_uid}", "nothing else may be in braces"),
        ("https://pacs.example.org/", "it needs {study_uid} or {accession}"),
        ("JavaScript:open({study_uid})", "must start with"),
        ("pacs.example.org/{study_uid}", "must start with"),
        ("pacs.example.org:8042/{study_uid}", "must start with"),
        ("https:/pacs.example.org/{study_uid}", "must start with"),
        ("https://{accession}.example.org/", "no braces"),
        ("https://me:secret@pacs.example.org/{study_uid}", "no login"),
        ("https://pacs.example.org:port/{study_uid}", "not valid"),
        ("weasis://get -r {study_uid}", "%20"),
    ):
        with pytest.raises(ValidationError, match=re.escape(words)):
            Web(users="users.yaml", viewer=address)
