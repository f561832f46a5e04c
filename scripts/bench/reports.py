"""Building a study's report and writing its JSON, SR and picture, in CPU time."""

import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from monai_conformal.reports.formats import write_report
from scripts.bench.films import film_pixels
from scripts.bench.harness import Row, duration
from tests.images import radiograph, save
from tests.reports.examples import HEALTHY, SICK, image, report

COUNT, MOST = 30, 0.02


def run():
    for side in (1024, 256, 3000):
        with TemporaryDirectory() as name:
            folder, pixels, seconds = Path(name), film_pixels(side), []
            for number in range(COUNT):  # each is a study of its own, so that no UID is encoded twice
                uids = {"StudyInstanceUID": f"1.2.{number}", "SOPInstanceUID": f"1.3.{number}"}
                case = image((SICK, HEALTHY)[number % 2], folder=folder, Rows=side, Columns=side, **uids)
                save(radiograph(pixels, **uids), case.file)
                start = time.process_time()
                paths = write_report(report(case), folder)
                seconds.append(time.process_time() - start)
                for file in (case.file, *paths.values()):
                    file.unlink()
        ours = median(seconds)
        target = (f"{duration(MOST)} at most", ours <= MOST) if side == 1024 else ()
        yield Row(f"an SR and its picture, of a {side}×{side} image", duration(ours), "", "", *target)
