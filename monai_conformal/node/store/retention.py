"""Delete a study's images, pictures, masks and patient details when its retention ends. Decisions are kept.

Age follows the system clock, so setting the clock back deletes nothing early.
"""

import logging
import shutil
import time
from contextlib import suppress
from pathlib import Path

from sqlalchemy import ColumnElement, Connection, Engine, exists, select

from monai_conformal.node.config import Retention
from monai_conformal.node.store.actions import log_action
from monai_conformal.node.store.ledger import Ledger
from monai_conformal.node.store.patients import enter_patient, forget_searches
from monai_conformal.node.store.schema import DAY, UNSENT, arrivals, deliveries, read_values, reports, runs, studies
from monai_conformal.node.store.spool import Spool
from monai_conformal.reports.formats import FORMATS, format_name

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SWEEPS = 3600
_STUDIES_AT_ONCE = 200
_WITH_PIXELS = [name for name, one in FORMATS.items() if one.has_pixels]

# A run that failed, and that neither a later revision has made good nor a person has dismissed.
OPEN_FAILURE = (
    (runs.c.state == "failed")
    & (runs.c.study == studies.c.id)
    & (runs.c.revision == studies.c.revision)
    & studies.c.dismissed.is_(None)
)


def sweep(ledger: Ledger, spool: Spool, retention: Retention) -> float:
    """Returns the seconds until it should run again. Several processes may sweep at once."""
    forget_searches(ledger.engine)
    if retention.days == "forever":
        return _SECONDS_BETWEEN_SWEEPS
    now = time.time()
    expired = _expired(now - retention.days * DAY)
    query = select(studies.c.id).where(expired).order_by(studies.c.last_arrival).limit(_STUDIES_AT_ONCE)
    due = read_values(ledger.engine, query)
    deleted = 0
    for study in due:
        try:
            with ledger.engine.begin() as connection:
                deleted += _delete_images(connection, spool, study, expired)
        except OSError as error:
            log.error("Study %d: its images could not be deleted: %s", study, error.strerror)
    if deleted:
        log.info("Deleted the images of %d studies, after %g days", deleted, retention.days)
    if deleted and len(due) == _STUDIES_AT_ONCE:
        return 1
    _delete_orphans(ledger, spool, now - max(retention.days, 1) * DAY)
    return _SECONDS_BETWEEN_SWEEPS


def dismiss(engine: Engine, study: int | None, user: str) -> int:
    """Give up on a failed study, or on all, so that retention may delete the images. Returns how many."""
    failed = (studies.c.state == "done") & exists().where(OPEN_FAILURE)
    query = select(studies.c.id).where(failed)
    count = 0
    with engine.begin() as connection:
        for number in connection.scalars(query if study is None else query.where(studies.c.id == study)).all():
            change = studies.update().where(studies.c.id == number, failed).values(dismissed=time.time())
            if connection.execute(change).rowcount:  # unless an image has come meanwhile
                log_action(connection, user, "dismissed the failure", number)
                count += 1
    return count


def _expired(before: float) -> ColumnElement[bool]:
    unsent = select(reports.c.study).join(deliveries).where(deliveries.c.state.in_(UNSENT))
    finished = (studies.c.state == "done") & studies.c.id.not_in(unsent) & ~exists().where(OPEN_FAILURE)
    return studies.c.holds_images & (studies.c.last_arrival < before) & finished


def _delete_images(connection: Connection, spool: Spool, study: int, expired: ColumnElement[bool]) -> bool:
    """The first write locks the study, so an arrival is recorded either before the check or after the deletion."""
    claim = studies.update().where(studies.c.id == study, expired).values(holds_images=False)
    if not connection.execute(claim).rowcount:
        return False
    enter_patient(connection, study, None)
    own_arrivals, own_reports = arrivals.c.study == study, reports.c.study == study
    connection.execute(arrivals.update().where(own_arrivals, arrivals.c.state == "kept").values(state="deleted"))
    for number, kept in connection.execute(select(*reports.c["id", "draft"]).where(own_reports)).all():
        if kept and kept.get("draft", {}).get("patient_id"):
            kept["draft"]["patient_id"] = ""
            connection.execute(reports.update().filter_by(id=number).values(draft=kept))
    written = connection.scalars(select(reports.c.files).where(own_reports)).all()
    shown = [(key, file) for files in written for key, file in files.items() if format_name(key) in _WITH_PIXELS]
    pictures = deliveries.c.report.in_(select(reports.c.id).where(own_reports)) & deliveries.c.kind.in_([*dict(shown)])
    connection.execute(deliveries.update().where(pictures, deliveries.c.state == "sent").values(state="expired"))
    images = [spool.root / file for file in connection.scalars(select(arrivals.c.file).where(own_arrivals))]
    for file in (*images, *(spool.root / file for _, file in shown)):
        file.unlink(missing_ok=True)
    for folder in {file.parent for file in images}:
        _remove_if_empty(folder)
    known = {(spool.root / file).parent for files in written for file in files.values()}
    for folder in set(spool.root.glob(f"reports/study-{study}/*")) - known:  # of a try that was cut off
        shutil.rmtree(folder, ignore_errors=True)
    return True


def _delete_orphans(ledger: Ledger, spool: Spool, before: float) -> None:
    """A kill between storing an image and recording it leaves a file that was never acknowledged."""
    uids = read_values(ledger.engine, select(studies.c.uid).where(studies.c.holds_images))
    held = {spool.image_path(uid, "").parent.name for uid in uids}
    for folder in (spool.root / "images").iterdir():
        if folder.name in held:
            continue
        for file in folder.glob("*.dcm"):
            with suppress(FileNotFoundError):
                if file.stat().st_mtime < before:
                    file.unlink()
                    _remove_if_empty(folder)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
