"""A model's stored cases. All changes go through `CaseWriter`, which keeps the labels' order and the tallies."""

import hmac
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NotRequired, TypedDict

from sqlalchemy import ColumnElement, Connection, Engine, Table, select

from monai_conformal.node.monitoring.rates import StoredDecision, contribution, tallied_groups
from monai_conformal.node.monitoring.state import Monitor
from monai_conformal.node.store.calibrations import read_calibration, read_outline
from monai_conformal.node.store.ledger import Revision
from monai_conformal.node.store.schema import DAY, cases, monitors, read_rows, studies, tallies, visits
from monai_conformal.node.store.worklist import check_labels

DOUBLES = "<f8"  # how `logits` are packed
WAITING = 0  # the `turn` of a sampled case that does not count yet
NOBODY = ""  # the `person` of a case that has no patient id of its own
_MOST_PERSONS = 5  # under one id: a patient's name may be spelt in several ways, and a year of birth be off by one


class StoredDraft(TypedDict):
    """The fields of the gate's `Draft` that no calibration changes."""

    text: str
    drafter: str
    attributes: Mapping[str, str]
    samples: NotRequired[tuple[str, ...]]
    likelihood: NotRequired[float | None]
    features: NotRequired[Mapping[str, float]]
    score: NotRequired[float | None]


class GivenTruth(TypedDict, total=False):
    """What a reader says of a case. An answer or reference of None retracts the earlier one."""

    label: list[str]
    answers: dict[str, bool | None]
    reference: str | None
    aligned: bool


@dataclass(frozen=True)
class StoredCase:
    """A row of `cases`. Scoring gives the fields up to `person`; `record_cases` hashes that and `patient`."""

    uid: str
    series: str
    patient: str
    logits: bytes | None
    outlier_score: float | None
    attributes: dict[str, str]
    group: str
    calibration: str
    decision: StoredDecision
    draft: StoredDraft | None = None
    person: str | None = ""
    id: int = 0
    monitor: int = 0
    study: int = 0
    time: float = 0
    standing: bool = True
    first: bool = False
    sample: str = ""
    label: list[str] | None = None
    answers: dict[str, bool] | None = None
    first_study: bool | None = None
    reference: str | None = None
    aligned: bool | None = None
    wanted: bool = False
    turn: int | None = None

    @property
    def is_usable(self) -> bool:
        return self.standing and self.logits is not None

    @property
    def has_truth(self) -> bool:
        return self.label is not None or bool(self.answers)

    @property
    def counts(self) -> bool:
        """Whether its label is part of an unbiased sample."""
        return bool(self.turn and self.sample) and self.is_usable and self.has_truth

    def needs(self, judged_by: str) -> list[str]:
        """What a reader has yet to give. A gate takes only the draft of the case that stands for its patient."""
        lacks = {"label": self.label is None, "reference": self.reference is None, "aligned": True}.get(judged_by)
        for_gate = bool(lacks and self.first and self.draft and self.aligned is None)
        return list(dict.fromkeys(["label"] * (not self.has_truth) + [judged_by] * for_gate))

    def given(self, truth: GivenTruth) -> "StoredCase":
        """What is not given stays, also the answers for other findings."""
        answers = {**(self.answers or {}), **truth.get("answers", {})}
        return replace(
            self,
            label=truth.get("label", self.label),
            answers={name: answer for name, answer in answers.items() if answer is not None} or None,
            reference=truth.get("reference", self.reference),
            aligned=truth.get("aligned", self.aligned),
        )

    def overruled_by(self, truth: GivenTruth) -> dict[str, object]:
        """The values that `truth` would overwrite, for the log."""
        new = self.given(truth)
        lost = {name: old for name, old in (self.answers or {}).items() if old != (new.answers or {}).get(name)}
        earlier = {key: getattr(self, key) for key in truth if getattr(self, key) != getattr(new, key)}
        return {key: old for key, old in (earlier | {"answers": lost or None}).items() if old is not None}


class CaseWriter:
    """Changes one monitor's cases within a transaction, and writes the tallies when it is closed."""

    def __init__(self, connection: Connection, monitor: Monitor) -> None:
        self.connection, self.monitor, self._turns = connection, monitor, monitor.turns
        self._changes: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)

    def cases(self, which: ColumnElement[bool]) -> list[StoredCase]:
        """Sorted here, since for an order by id SQLite would walk all of the model's cases."""
        query = select(cases).where(cases.c.monitor == self.monitor.id, which)
        return sorted(read_rows(self.connection, StoredCase, query), key=lambda case: case.id)

    def save(self, old: StoredCase | None, new: StoredCase) -> None:
        in_sample = bool(new.sample) and new.is_usable
        wanted = in_sample and bool(new.needs(self.monitor.judged_by))
        new = replace(new, turn=new.turn or (WAITING if in_sample else None), wanted=wanted)
        if old is None:
            self.connection.execute(cases.insert(), {key: value for key, value in vars(new).items() if key != "id"})
        elif changed := {key: value for key, value in vars(new).items() if value != getattr(old, key)}:
            self.connection.execute(cases.update().where(cases.c.id == old.id), changed)
            if changed.keys() & {"label", "answers"}:
                check_labels(self.connection, old.study, self.monitor.model)
        for case, tally in ((old, Counter.subtract), (new, Counter.update)):
            if case and case.standing:
                task = read_calibration(self.connection, case.calibration).task
                share = contribution(task, case.decision, *((case.label, case.answers) if case.counts else ()))
                for group in tallied_groups(task.policy, case.decision, case.group):
                    tally(self._changes[int(case.time // DAY), group], share)

    def let_count(self, old: StoredCase, new: StoredCase) -> None:
        if not old.turn:
            self._turns += 1
        self.save(old, replace(new, turn=old.turn or self._turns))

    def admit(self) -> None:
        """Sampled cases count up to the first without a label. Past it, readers could have picked the easy ones."""
        queue = select(cases).filter_by(monitor=self.monitor.id, turn=WAITING).order_by(cases.c.id).limit(1)
        queue = queue.where(cases.c.id > self.monitor.queue_after)
        while (head := read_rows(self.connection, StoredCase, queue)) and head[0].has_truth:
            self.let_count(head[0], head[0])

    def change_monitor(self, **values: Any) -> None:
        change = monitors.update().where(monitors.c.id == self.monitor.id).values(**values).returning(monitors)
        [self.monitor] = read_rows(self.connection, Monitor, change)

    def close(self) -> None:
        if self._turns != self.monitor.turns:
            self.change_monitor(turns=self._turns)
        for (day, group), change in self._changes.items():
            key = {"monitor": self.monitor.id, "day": day, "group": group}
            if any(change.values()):
                earlier = self.connection.scalar(tallies.delete().filter_by(**key).returning(tallies.c.counts))
                change.update(earlier or {})
                # Adding and subtracting a fractional loss can leave a rounding error.
                if left := {name: value for name, value in change.items() if value > 1e-9}:
                    self.connection.execute(tallies.insert(), key | {"counts": left})


@contextmanager
def writing_cases(engine: Engine, monitor: int) -> Iterator[CaseWriter]:
    """One transaction. It locks the monitor, so cases are committed in the order of their ids on any database."""
    lock = monitors.update().where(monitors.c.id == monitor).values(turns=monitors.c.turns).returning(monitors)
    with engine.begin() as connection:
        writer = CaseWriter(connection, read_rows(connection, Monitor, lock)[0])
        yield writer
        writer.close()


def record_cases(engine: Engine, monitor: int, revision: Revision, scored: Sequence[StoredCase]) -> None:
    """Make these the study's cases. One that was scored before keeps its place and its label."""
    with writing_cases(engine, monitor) as writer:
        study = writer.connection.execute(select(studies).where(studies.c.id == revision.study)).one()
        if study.revision != revision.number:
            return
        known = {case.uid: case for case in writer.cases(cases.c.study == study.id)}
        has_first = any(case.first for case in known.values())
        visit = select(visits.c.first_study).filter_by(study=study.id, model=writer.monitor.model)
        first_study = writer.connection.scalar(visit)
        # In an order that is left to chance, so that any of a study's images may stand for the patient.
        for new in sorted(scored, key=lambda case: _key(writer, f"case {case.uid}")):
            old, (patient, person) = known.pop(new.uid, None), _patient_and_person(writer, new, study.uid)
            same_patient = cases.c.patient == patient
            if old and old.first:
                first = patient == old.patient or _is_new(writer, same_patient)
            else:
                first = not has_first and new.logits is not None and first_study is not False
                first = first and _is_new(writer, same_patient) and _is_new(writer, cases.c.uid == new.uid)
            has_first = has_first or first
            takes_labels = read_outline(writer.connection, new.calibration).has_outputs
            sample = (old and old.sample) or ("drawn" if study.drawn and takes_labels else "")
            case = _scored_again(old, new) if old else replace(new, monitor=monitor, study=study.id, time=time.time())
            case = replace(case, patient=patient, person=person, first=first, first_study=first_study)
            writer.save(old, replace(case, standing=True, sample=sample))
        for gone in known.values():
            writer.save(gone, replace(gone, standing=False))
        if study.drawn:
            writer.admit()


def _patient_and_person(writer: CaseWriter, new: StoredCase, study_uid: str) -> tuple[str, str]:
    """Without an id, or with one that many different people share, each study counts as a patient."""
    patient = _key(writer, f"patient {new.patient}")
    if not new.patient or is_shared_id(writer.connection, cases, patient):
        return _key(writer, f"study {study_uid}"), NOBODY
    return patient, _key(writer, f"person {new.person}")


def is_shared_id(connection: Connection, table: Table, patient: str) -> bool:
    """Whether many different people in `cases` or `visits` have this key."""
    persons = select(table.c.person).where(table.c.patient == patient, table.c.person.is_not(None)).distinct()
    return len(connection.scalars(persons.limit(_MOST_PERSONS + 1)).all()) > _MOST_PERSONS


def _scored_again(old: StoredCase, new: StoredCase) -> StoredCase:
    """A case that merely came again keeps its first decision: a later calibration may have been fitted on it."""
    if (old.logits, old.outlier_score, old.attributes) == (new.logits, new.outlier_score, new.attributes):
        return old
    kept = ("id", "monitor", "study", "time", "label", "answers", "reference", "turn")
    aligned = old.aligned if old.draft == new.draft else None
    case = replace(new, aligned=aligned, **{key: getattr(old, key) for key in kept})
    # All that is kept of a true mask is how the earlier scores fared on it.
    return replace(case, label=None) if "structures" in new.decision and old.logits != new.logits else case


def _key(writer: CaseWriter, name: str) -> str:
    return keyed_hash(writer.monitor.salt, name)


def keyed_hash(salt: str, name: str) -> str:
    return hmac.digest(salt.encode(), name.encode(errors="replace"), "sha256")[:16].hex()


def _is_new(writer: CaseWriter, same: ColumnElement[bool]) -> bool:
    others = writer.connection.scalars(select(cases.c.monitor).where(same, cases.c.first))
    return writer.monitor.id not in others.all()
