"""How quick the viewer is in headless Chromium, on loopback: python -m scripts.measure_viewer

It scores a constructed CT series of 512×512×300 with a segmentation model, and a radiograph of 3000×3000.
"""

from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from playwright.sync_api import Page, sync_playwright

from monai_conformal.node.config import ModelEntry
from monai_conformal.node.work.scorer import open_scorers
from tests.needs import program
from tests.node import segmenting
from tests.volumes import phantom
from tests.web import kinds
from tests.web.chromium import logged_in
from tests.web.rig import drafting_entry, running_rig, study, write_users

# The milliseconds from a key, or else from the click on the page's link, until the viewer has drawn what is asked for.
_UNTIL = """async ([key, isWhole]) => {
  const viewer = document.getElementById("viewer"), start = key ? performance.now() : 0;
  if (key) document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  do await new Promise(requestAnimationFrame);
  while (!viewer.querySelector(".window").textContent || (isWhole && viewer.ariaBusy !== "false"));
  return performance.now() - start;
}"""


def _after_keys(page: Page, keys: list[str], is_whole: bool = True) -> float:
    times = []
    for key in keys:
        page.wait_for_timeout(400)
        times.append(page.evaluate(_UNTIL, [key, is_whole]))
    return median(times)


def main() -> None:
    with TemporaryDirectory() as name, sync_playwright() as playwright:
        folder = Path(name)
        entries = [drafting_entry(folder), kinds.segmentation(folder / "masks")[0]]
        scorers = open_scorers([ModelEntry(**entry) for entry in entries])
        with running_rig(folder, scorers, write_users(folder / "users.yaml"), models=entries) as rig:
            *others, last = segmenting.study(1, values=[phantom((1, 512, 512), seed)[0] for seed in range(300)])
            for one in others:
                rig.arrive(one)
            series = rig.score(last)
            radiograph = rig.score(study(2, pixels=np.kron(study(2).pixel_array[:60, :60], np.ones((50, 50)))))
            browser = playwright.chromium.launch(executable_path=program("chromium"))
            with logged_in(browser, rig.address) as page:
                page.set_viewport_size({"width": 1280, "height": 800})
                times = {}
                for opening in ("first", "again"):
                    page.goto(f"{rig.address}/studies/{series}")
                    times[f"series, {opening}: a slice"] = page.evaluate(_UNTIL, ["", False])
                    page.locator(".layers i").first.wait_for()
                    times[f"series, {opening}: its contours"] = page.evaluate(_UNTIL, ["", True])
                times["series: a slice far away"] = _after_keys(page, ["PageDown"] * 9)
                times["series: the next slice"] = _after_keys(page, ["ArrowDown"] * 9)
                times["series: another window"] = _after_keys(page, ["w"] * 9)
                page.goto(f"{rig.address}/studies/{radiograph}")
                times["radiograph: shown"] = page.evaluate(_UNTIL, ["", False])
                times["radiograph: in full"] = page.evaluate(_UNTIL, ["", True])
                times["radiograph: another window"] = _after_keys(page, ["w"] * 9, is_whole=False)
                times["radiograph: zoom"] = _after_keys(page, ["+"] * 9, is_whole=False)
    for what, milliseconds in times.items():
        print(f"{what}: {milliseconds:.0f} ms")


if __name__ == "__main__":
    main()
