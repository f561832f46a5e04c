"""The sample is random whatever a PACS does to its answers, or it is refused."""

from collections import Counter
from datetime import date, timedelta
from fnmatch import fnmatchcase
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import Dataset

from monai_conformal.pacs.archive import Answer, Study
from monai_conformal.pacs.cohort import Request, Survey, by_patient, draw
from monai_conformal.pacs.listing import Listing, Search, UnlistedError, period
from monai_conformal.progress import quietly


class Capped:
    """It matches as PS3.4 C.2.2.2 says, but for the keys that it `ignores`."""

    def __init__(self, rows, cap=None, says="nothing", ignores=()):
        self.rows, self.cap, self.says, self.ignores, self.searches = rows, cap, says, ignores, 0

    def find(self, level, keys):
        self.searches += 1
        rows = self.rows
        for key, wanted in keys.items():
            if wanted and key not in self.ignores:
                rows = [row for row in rows if self.matches(key, wanted, row.get(key))]
        is_cut = self.cap and len(rows) > self.cap
        shown = [] if is_cut and self.says == "only that" else rows[: self.cap]
        return Answer(shown, "status A700" if is_cut and self.says != "nothing" else "")

    def matches(self, key, wanted, value):
        if key == "PatientID":
            return fnmatchcase(value, wanted)
        first, last = wanted.split("-")
        return bool(value) and first <= value <= (last or "9")


def held(count, days=1, minutes=1, seed=0, patient="P{}"):
    random, rows = Random(seed), [Dataset() for _ in range(count)]
    for index, row in enumerate(rows):
        row.StudyInstanceUID, row.PatientID = f"1.2.{index}", patient.format(index)
        row.StudyDate = f"{date(2020, 1, 1) + timedelta(random.randrange(days)):%Y%m%d}"
        row.StudyTime = "{:02}{:02}{}".format(*divmod(random.randrange(minutes), 60), random.choice(["", "00", "00.5"]))
    return rows


def listed(archive, since=None):
    return {study.uid for study in Listing(archive).studies(Search(period(since, None)), quietly)}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    rows=st.builds(held, st.integers(0, 30), st.sampled_from([1, 3, 900]), st.sampled_from([1, 1440]), st.integers()),
    cap=st.sampled_from([None, 2, 7]),
    says=st.sampled_from(["nothing", "so"]),
    since=st.sampled_from([None, date(2020, 1, 2)]),
    newest_first=st.booleans(),
)
def test_every_study_is_listed_whatever_the_cap(rows, cap, says, since, newest_first):
    rows.sort(key=lambda row: row.StudyDate, reverse=newest_first)
    wanted = {row.StudyInstanceUID for row in rows if not since or row.StudyDate >= "20200102"}
    assert listed(Capped(rows, cap, says), since) == wanted


def test_a_pacs_that_answers_a_wide_search_with_an_error_alone_is_asked_in_parts():
    assert len(listed(Capped(held(30, 3, 1440), 4, "only that"))) == 30


@pytest.mark.parametrize("patient", ["P{}", "{:x}f"])
@pytest.mark.parametrize("ignores", [(), ("StudyTime",)])
def test_anonymised_studies_of_one_moment_are_all_listed(patient, ignores):
    archive = Capped(held(40, patient=patient), ignores=ignores)
    assert len(listed(archive)) == 40
    assert archive.searches < 140


def test_undated_studies_are_listed_if_there_is_no_cap_and_lie_in_no_period():
    rows = held(12, 50)
    rows[0].StudyDate = ""
    assert len(listed(Capped(rows))) == 12
    assert len(listed(Capped(rows, 5), date(2019, 1, 1))) == 11


@pytest.mark.parametrize(
    "archive",
    [
        Capped(held(9, patient="same"), 5),
        Capped(held(9, patient=""), 5),
        Capped(held(9, 50, 1440), 5, ignores=("StudyDate", "StudyTime", "PatientID")),
        Capped(held(9), 5, "only that"),
    ],
    ids=["one id", "no ids", "no matching", "errors"],
)
def test_a_list_that_may_be_cut_short_is_refused(archive):
    with pytest.raises(UnlistedError):
        listed(archive)


def test_each_patient_is_as_likely_however_many_studies_they_have():
    studies = [Study(f"1.{patient}.{index}", f"P{patient}") for patient in range(10) for index in range(1 + patient)]
    samples = [draw(studies, 3, seed)[0] for seed in range(1000)]
    counts = Counter(own[0].patient_id for sample in samples for own in sample)
    assert len(counts) == 10
    assert all(abs(count - 300) < 55 for count in counts.values())  # 3.8 standard deviations
    assert all(len(own) == 1 + int(own[0].patient_id[1]) for sample in samples for own in sample)
    assert draw(studies[::-1], 3, 7) == (samples[7], 10)
    assert draw(studies, 5, 7)[0][:3] == samples[7]


def test_issuers_and_birth_dates_tell_patients_apart_and_a_missing_id_joins_nobody():
    studies = [
        *(Study("a1", "A", "north"), Study("a2", "A", "south"), Study("a3", "A", "south")),
        *(Study("b1", "B", "north", "1950-01-01"), Study("b2", "B")),
        *(Study("c1", "C", born="1950-01-01"), Study("c2", "C", born="1980-01-01")),
        *(Study("d1"), Study("d2")),
    ]
    patients = sorted(" ".join(one.uid for one in own) for own in by_patient(studies).values())
    assert patients == ["a1", "a2 a3", "b1 b2", "c1", "c2", "d1", "d2"]


@pytest.mark.filterwarnings("ignore:.*share one patient_id")
def test_an_id_that_everyone_shares_is_no_patient_and_costs_few_searches():
    class WithoutSeries(Capped):
        def find(self, level, keys):
            answer = super().find(level, keys if level == "STUDY" else {})
            return answer if level == "STUDY" else Answer([])

    archive = WithoutSeries(held(150, 300, 1440, patient="0000"))
    survey = Survey(archive, Request(since=date(2020, 1, 1), patients=50), quietly)
    cohort = survey.cohort()
    assert (cohort.eligible, list(map(len, cohort.patients))) == (150, [1] * 50)
    assert max(map(len, survey.histories(cohort))) == 22
    assert archive.searches < 60
