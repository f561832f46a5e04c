"""What holds on every page, in Chromium: the header, the links of each role, and the keyboard."""

import pytest

from tests.web.chromium import logged_in

# The words of a page whose letters stand on two lines. A UID is no word.
BROKEN_WORDS = """() => {
  const broken = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    for (const word of texts.currentNode.data.matchAll(/\\p{L}{2,20}/gu)) {
      const range = new Range();
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map(box => Math.round(box.top))).size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""
HEADER_ROWS = """() => new Set([...document.querySelectorAll('body > header a:not(.skip), body > header button')]
  .map(one => Math.round((one.getBoundingClientRect().top + one.getBoundingClientRect().bottom) / 40))).size"""
OWN_LINKS = "[...document.links].filter(link => link.origin === origin).map(link => link.pathname + link.search)"


@pytest.mark.parametrize("login", ["jane", "guest"])
def test_every_page_fits_768_pixels_and_links_only_to_what_the_user_may_open(browser, any_rig, login):
    name = {"PatientName": "Featherstonehaugh^Bartholomew", "StudyDescription": "Thoracoabdominal examination"}
    for state in ("flagged", "open", "clear"):
        any_rig.add(state, drawn=state == "open", **name)
    any_rig.raise_alarm()
    with logged_in(browser, any_rig.address, login) as page:
        page.set_viewport_size({"width": 768, "height": 1024})
        waiting, seen = ["/"], set()
        while waiting:
            if (kind := (path := waiting.pop()).split("?")[0]) in seen:
                continue
            seen.add(kind)
            answer = (page.request.get if kind.endswith(".png") else page.goto)(any_rig.address + path)
            assert answer.status == 200, path
            if "html" in answer.headers["content-type"]:
                assert (page.evaluate(HEADER_ROWS), page.evaluate(BROKEN_WORDS)) == (1, []), path
                assert page.evaluate("document.documentElement.scrollWidth") <= 768, path
                waiting += page.evaluate(OWN_LINKS)
        assert {"/studies/1", "/studies/2", "/coverage"} <= seen
        assert ("/actions" in seen, "/reports/2/label" in seen) == (login == "jane",) * 2


def test_the_keyboard_skips_the_menu_and_reaches_a_study(browser, any_rig):
    number = any_rig.add()
    with logged_in(browser, any_rig.address) as page:
        page.wait_for_url(f"{any_rig.address}/")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        for _ in range(12):
            page.keyboard.press("Tab")
            assert page.evaluate("document.activeElement.closest('main') !== null")
            assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
            if page.evaluate("document.activeElement.pathname") == f"/studies/{number}":
                break
        page.keyboard.press("Enter")
        page.wait_for_url(f"**/studies/{number}")
