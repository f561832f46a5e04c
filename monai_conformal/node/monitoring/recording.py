"""Keep what a model made of a study's cases. Safe to repeat."""

import hmac
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Engine, select

from monai_conformal.node.ledger import Revision
from monai_conformal.node.monitoring.book import Book, Case, open_book
from monai_conformal.node.schema import cases, studies

_UNLABELLED = {"label": None, "reference": None, "aligned": None, "turn": None}
_EVIDENCE = ("logits", "outlier_score", "attributes")


@dataclass(frozen=True)
class NewCase:
    """The columns of `cases` that scoring gives, but that `patient` is still the header's id, or the study's UID."""

    uid: str
    series: str
    patient: str
    logits: bytes | None
    outlier_score: float | None
    attributes: dict[str, str]
    group: str
    calibration: str
    decision: dict[str, Any]
    draft: dict[str, Any] | None = None


def record_cases(engine: Engine, monitor: int, revision: Revision, scored: Sequence[NewCase]) -> None:
    """The study's cases are now these. One that was scored before keeps its place and its label."""
    with open_book(engine, monitor) as book:
        study = book.connection.execute(select(studies).where(studies.c.id == revision.study)).one()
        if study.revision != revision.number:
            return
        known = {case["uid"]: case for case in book.cases(cases.c.study == study.id)}
        has_first = any(case["first"] for case in known.values())
        # In an order that is left to chance, so that any of a study's images may stand for the patient.
        for new in sorted(scored, key=lambda case: _key(book, f"case {case.uid}")):
            old, patient = known.pop(new.uid, None), _key(book, new.patient)
            if old and old["first"]:
                first = patient == old["patient"] or _is_new(book, cases.c.patient == patient)
            else:
                first = not has_first and new.logits is not None
                first = first and _is_new(book, cases.c.patient == patient) and _is_new(book, cases.c.uid == new.uid)
            has_first = has_first or first
            sample = (old and old["sample"]) or ("drawn" if study.drawn else "")
            values = _scoring(new, old) | {"patient": patient, "first": first, "standing": True}
            values["sample"] = sample if first or not book.outline()["one_per_patient"] else ""
            if not old:
                values |= {"monitor": monitor, "study": study.id, "time": time.time(), **_UNLABELLED}
            book.save(old, **values)
        for gone in known.values():
            book.save(gone, standing=False)
        if study.drawn:
            book.admit()


def _scoring(new: NewCase, old: Case | None) -> dict[str, Any]:
    """A case that merely came again keeps its first decision: a later calibration may have been fitted on it."""
    values = asdict(new)
    if old and all(old[key] == values[key] for key in _EVIDENCE):
        return {}
    return values if old and old["draft"] == new.draft else values | {"aligned": None}


def _key(book: Book, name: str) -> str:
    return hmac.digest(book.monitor.salt.encode(), name.encode(errors="replace"), "sha256")[:16].hex()


def _is_new(book: Book, same: Any) -> bool:
    others = book.connection.scalars(select(cases.c.monitor).where(same, cases.c.first))
    return book.monitor.id not in others.all()
