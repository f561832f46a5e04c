"""How long the dashboard's pages take on a large SQLite ledger: python -m scripts.measure_dashboard [STUDIES]

The rows of ten scored studies are copied, 3,000 studies to a day, with their records cut to what the lists show.
"""

import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from sqlalchemy import text

from monai_conformal.node.config import ModelEntry
from monai_conformal.node.work.scorer import open_scorers
from tests.web.rig import Rig, drafting_entry, running_rig, study, write_users

SCORED = 10
PAGES = ("/", "/?days=30", "/?only=ruled_out", "/review", "/studies", "/studies?before=500", "/studies/1", "/queue")
# Few studies match the second, and none the third, so both read every study's search text.
SEARCHES = ("given", "A500000", "Jane Nobody")
_AGE = "strftime('%s') - (:last - n) * 28.8"
_UNSHOWN = ("decisions", "probabilities", "instances", "model", "cases", "text.promises", "wording.promises")
_RECORD = f"json_remove(record, {', '.join(repr(f'$.{key}') for key in _UNSHOWN)})"
_CHANGED = {
    "studies": {"id": "n", "uid": "'2.' || n", "accession": "'A' || n", "last_arrival": _AGE},
    "patients": {"study": "n"},
    "search_texts": {
        "study": "n",
        "text": "CAST('familyname' || (n % 9973) || ' given ' || (70000000 + n) || ' a' || n AS BLOB)",
    },
    "runs": {"study": "n"},
    "reports": {"id": "n", "study": "n", "record": _RECORD, "files": "'{}'", "draft": "NULL"},
    "deliveries": {"id": "NULL", "report": "n", "state": "'sent'"},
    "worklist": {"study": "n", "report": "n", "time": _AGE},
    "cases": {"id": "n", "study": "n", "uid": "n", "series": "n", "patient": "n", "draft": "NULL", "time": _AGE},
}


def multiply(rig: Rig, last: int) -> None:
    rig.execute(text("UPDATE worklist SET time = 0"))
    numbers = f"WITH RECURSIVE numbers(n) AS (SELECT {SCORED + 1} UNION ALL SELECT n + 1 FROM numbers WHERE n < :last)"
    for table, changed in _CHANGED.items():
        columns = [changed.get(row.name, f'"{row.name}"') for row in rig.execute(text(f"PRAGMA table_info({table})"))]
        key = {"studies": "id", "deliveries": "report"}.get(table, "study")
        rows = f"SELECT {', '.join(columns)} FROM numbers CROSS JOIN temp.originals WHERE {key} = n % {SCORED} + 1"
        with rig.ledger.engine.begin() as connection:
            connection.execute(text(f"CREATE TEMP TABLE originals AS SELECT * FROM {table}"))
            connection.execute(text(f"INSERT INTO {table} {numbers} {rows}"), {"last": last})
            connection.execute(text("DROP TABLE temp.originals"))


def measure(rig: Rig, pages: tuple[str, ...] = (*PAGES, "/metrics", *SEARCHES)) -> None:
    client = rig.client("jane")
    search = client.form("/studies", "/studies")
    for page in pages:
        seconds = []
        for _ in range(3):
            start = time.process_time()
            client.get(search(sought=page).headers["location"] if page in SEARCHES else page).raise_for_status()
            seconds.append(time.process_time() - start)
        print(f"{page:<22}{median(seconds) * 1000:6.0f} ms of CPU", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        folder = Path(name)
        scorers = open_scorers([ModelEntry(**drafting_entry(folder))])
        with running_rig(folder, scorers, write_users(folder / "users.yaml")) as rig:
            for seed in range(1, SCORED + 1):
                rig.score(study(seed))
            multiply(rig, last := int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
            print("With every flag unread:")
            measure(rig, ("/",))
            rig.execute(
                text("UPDATE worklist SET triage = 'read' WHERE triage = 'ruled_in' AND study < :last - 200"),
                {"last": last},
            )
            print("With the flags of all but the last 200 studies read:")
            measure(rig)
            print("With an alarm in another group:")
            rig.raise_alarm("sex M, age <50", {"sex": "M", "age": "<50"})
            measure(rig)
