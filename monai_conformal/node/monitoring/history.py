"""Which studies of each patient a model has seen, and so whether a study is the first. It outlasts new weights.

A ledger of version 1 kept no study dates, so its studies count in the order of their arrival.
"""

import json
from secrets import token_hex
from typing import NamedTuple

from pydicom import Dataset
from sqlalchemy import Connection, Engine, exists, select

from monai_conformal.dicom.attributes import read_attributes
from monai_conformal.dicom.header import text_of
from monai_conformal.dicom.history import is_first, study_time
from monai_conformal.node.monitoring.cases import is_shared_id, keyed_hash, writing_cases
from monai_conformal.node.store.calibrations import read_calibration
from monai_conformal.node.store.completeness import NEXT_REVISION
from monai_conformal.node.store.schema import (
    arrivals,
    cases,
    histories,
    insert_into,
    monitors,
    read_rows,
    studies,
    visits,
)
from monai_conformal.tables.names import comparable

_IS_NOT_MISFILED = exists().where(arrivals.c.study == visits.c.study, arrivals.c.state != "moved")


class _Visit(NamedTuple):
    study: int
    patient: str
    person: str | None
    time: str
    first_study: bool | None


def person_of(header: Dataset) -> str:
    """What tells people apart who share an id. An anonymiser may leave only the sex and the age."""
    attributes = read_attributes(header)
    year, age = text_of(header, "StudyDate")[:4], attributes["age"]
    born = text_of(header, "PatientBirthDate") or (int(year) - int(float(age)) if age and year.isdecimal() else age)
    return json.dumps([comparable(text_of(header, "PatientName")), born, attributes["sex"]])


def first_study(engine: Engine, monitor: int, study: int, header: Dataset) -> bool | None:
    """Enter a study before it is decided, so that two that are scored at once are not both the first.

    If this changes whether another study is a first one, and its thresholds depended on that, it is reported again.
    """
    with writing_cases(engine, monitor) as writer:
        connection = writer.connection
        first, overturned = enter_visit(connection, writer.monitor.model, study, header)
        if overturned and read_calibration(connection, writer.monitor.calibration).policy.first_study:
            stale = studies.update().where(studies.c.id.in_(overturned), studies.c.holds_images)
            connection.execute(stale.values(NEXT_REVISION))
    return first


def enter_visit(connection: Connection, model: str, study: int, header: Dataset) -> tuple[bool | None, list[int]]:
    """Returns whether it is a first study, and the other studies that were wrongly taken for a first or a repeat."""
    new_history = insert_into(connection.engine, histories).values(model=model, salt=token_hex(32))
    connection.execute(new_history.on_conflict_do_nothing())
    salt = connection.scalars(select(histories.c.salt).filter_by(model=model)).one()
    own = visits.delete().filter_by(model=model, study=study).returning(*visits.c[_Visit._fields])
    old = next(iter(read_rows(connection, _Visit, own)), None)
    patient_id = read_attributes(header)["patient_id"]
    patient = keyed_hash(salt, f"patient {patient_id}")
    if not patient_id or ((not old or old.patient != patient) and is_shared_id(connection, visits, patient)):
        patient = ""
    new = _Visit(study, patient, keyed_hash(salt, f"person {person_of(header)}"), study_time(header), None)
    others = _visits_of(connection, model, patient)
    new = new._replace(first_study=_is_first(new, others) if patient else None)
    connection.execute(visits.insert().values(model=model, **new._asdict()))
    # A further study can't make a repeat anything else, but a corrected header can.
    is_corrected = old is not None and (old.patient, old.time) != (patient, new.time)
    open_ones = [one for one in others if is_corrected or one.first_study is not False]
    overturned = _judged_again(connection, model, open_ones, [*others, new])
    if old and old.patient != patient:
        left = _visits_of(connection, model, old.patient)
        overturned += _judged_again(connection, model, left, left)
    return new.first_study, overturned


def _visits_of(connection: Connection, model: str, patient: str) -> list[_Visit]:
    # By the patient alone, or the database may walk all of the model's studies.
    query = select(*visits.c[_Visit._fields]).where(visits.c.patient == patient, visits.c.model.concat("") == model)
    return read_rows(connection, _Visit, query.where(_IS_NOT_MISFILED)) if patient else []


def _is_first(visit: _Visit, history: list[_Visit]) -> bool | None:
    """A study from a ledger of version 1 has only the time of its scoring, which may be long after its own."""
    others = (one for one in history if one.study != visit.study)
    return is_first(visit.time, (one.time if one.person or one.time < visit.time else "" for one in others))


def _judged_again(connection: Connection, model: str, some: list[_Visit], history: list[_Visit]) -> list[int]:
    overturned = []
    for one in some:
        if one.person and (first := _is_first(one, history)) != one.first_study:
            connection.execute(visits.update().filter_by(model=model, study=one.study).values(first_study=first))
            of_model = (cases.c.monitor + 0).in_(select(monitors.c.id).filter_by(model=model))
            connection.execute(cases.update().where(cases.c.study == one.study, of_model).values(first_study=first))
            if one.first_study is not None:  # unknown had the thresholds of both
                overturned.append(one.study)
    return overturned
