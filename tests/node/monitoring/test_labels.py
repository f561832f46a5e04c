import csv
from datetime import date

import pytest
from sqlalchemy import update

from monai_conformal.errors import InputError
from monai_conformal.node.monitoring.label_tables import import_labels
from monai_conformal.node.monitoring.labels import cases_of, record_label, waiting
from monai_conformal.node.monitoring.rates import live_figures
from monai_conformal.node.store.actions import recent_actions
from monai_conformal.node.store.schema import studies
from monai_conformal.tasks.records import Loss

ALWAYS = ("--complete", "2000-01-01", date.max.replace(year=2999))


def test_drawn_cases_count_up_to_the_first_without_a_label(site):
    uids = site.simulate(5)
    assert site.label([uids[0], *uids[2:]]).counted == 1
    assert [one.case.uid for one in waiting(site.engine)] == [uids[1]]
    assert site.watched("labels") == 1
    assert site.label([uids[1]]).counted == 4
    assert [case["turn"] for case in site.cases()] == [1, 2, 3, 4, 5]
    assert site.watched("labels") == 5


def test_labels_of_cases_that_were_not_drawn_never_count(site, run):
    uids = site.simulate(30, share=0)
    record_label(site.engine, 1, "tiny", "reader", label=[" Effusion"], reference="Small effusion.")
    site.label(uids[1:])
    [case] = cases_of(site.engine, 1, "tiny").cases
    assert (case.label, case.reference, case.counts) == (["effusion"], "Small effusion.", False)
    assert site.watched("labels") == 0
    assert "0 labelled cases of tiny can be used" in run("recalibrate", code=1)
    assert "label by reader" in run("status", "--study", "1")


@pytest.mark.parametrize("label", [[], ["effusion", "other"], ["efusion"]])
def test_a_label_must_be_one_class(site, label):
    site.simulate(1)
    with pytest.raises(InputError, match="Give one of pneumothorax"):
        record_label(site.engine, 1, "tiny", "reader", label=label)


def test_the_exported_list_can_be_filled_in_and_imported(site, run, tmp_path):
    site.simulate(2, share=0)
    uids, table = site.simulate(3), tmp_path / "wanted.csv"
    assert "Cases to label: 3" in run("labels", "export", "--out", table)
    assert [row["id"] for row in csv.DictReader(table.read_text().splitlines())] == uids
    table.write_text(table.read_text().replace(",\n", ",Other\n", 2))
    output = run("labels", "import", table)
    assert "1 rows have no label" in output
    assert "2 cases count, 1 sampled cases still need a label" in output


def test_any_id_of_a_case_will_do(site, run, tmp_path):
    site.simulate(5)
    ids = ["9.1.1", "9.2.2", "9.3", "A4", "export/9.5.1.dcm", "nobody"]
    (table := tmp_path / "labels.csv").write_text("ID;Label\n" + "".join(f"{one};other\n" for one in ids))
    assert "1 of the ids name no case: 'nobody' (row 7)" in run("labels", "import", table)
    assert [case["label"] for case in site.cases()] == [["other"]] * 5


@pytest.mark.parametrize("other", ["Site", "Reference", "Label Source"])
def test_a_table_with_the_headers_that_infer_accepts_can_be_imported(site, run, tmp_path, other):
    site.simulate(2)
    (table := tmp_path / "export.csv").write_text(f"Read in May\n\nAccession Number;{other};Pleural\nA1;x;Yes\nA2;x;no")
    run("labels", "import", table)
    assert [case["answers"] for case in site.cases()] == [{"pleural": True}, {"pleural": False}]


@pytest.mark.parametrize("accession", ["A1", "a1", "A999"])
def test_a_row_number_that_is_another_studys_accession_number_is_refused(site, run, tmp_path, accession):
    site.simulate(2)
    with site.engine.begin() as connection:
        connection.execute(update(studies).where(studies.c.accession == "A2").values(accession="1"))
    (table := tmp_path / "labels.csv").write_text(f"ID,Accession Number,label\n1,{accession},other")
    assert "row 2: the id and the accession number name different studies" in run("labels", "import", table, code=1)


def test_an_empty_column_that_starts_with_label_hides_no_findings_column(site, run, tmp_path):
    site.simulate(1)
    (table := tmp_path / "labels.csv").write_text("id,Pleural,reference,Label Comment\nA1,1,Effusion.,")
    run("labels", "import", table)
    assert [case["answers"] for case in site.cases()] == [{"pleural": True}]


def test_a_rounded_accession_number_does_no_harm_beside_a_uid(site, run, tmp_path):
    site.simulate(1)
    (table := tmp_path / "labels.csv").write_text("id,accession,label\n9.1,1.23457E+15,other")
    run("labels", "import", table)
    assert [case["label"] for case in site.cases()] == [["other"]]


def test_a_column_with_a_findings_name_is_not_read_beside_other_labels(site, run, tmp_path):
    site.simulate(1)
    (table := tmp_path / "labels.csv").write_text("id,label,pleural\nA1,other,1\n")
    run("labels", "import", table)
    assert [(case["label"], case["answers"]) for case in site.cases()] == [(["other"], None)]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("id,label\nA1,other\nA2,oter", "row 3: the label is 'oter'"),
        ("id,label\nA1,other\n9.1,effusion", "row 2 and row 3 name one case, but differ"),
        ("id,label\nB1,other", "no id names a case"),
        ("id,label\nA1,", "no row has a label"),
        ("id,label_pleural\nA1,1\nA2,maybe", "row 3: label_pleural is 'maybe'"),
        ("id,label_pleural\nA1,1\n9.1,0", "row 2 and row 3 name one case, but differ"),
        ("id,Pleural\nA1,1\nA2,0\nA3,maybe", "row 4: Pleural is 'maybe'"),
        ("id,Pleural,Pneumothorax\nA1,1,small left\nA3,0,0", "row 2: label_pneumothorax is 'small left'"),
        ("id,pleural\nA1,ruled_in\nA2,ruled_out", "none of the columns"),
        ("id,aligned\nA1,perhaps", "row 2: aligned is 'perhaps'"),
        ("id,diagnosis\nA1,other", "none of the columns"),
        pytest.param(f"id,reference\nA1,{'x' * 20_001}", "row 2: The reference is longer", id="long"),
    ],
)
def test_a_bad_table_changes_nothing(site, run, tmp_path, text, complaint):
    site.simulate(2)
    before = site.cases()
    (table := tmp_path / "labels.csv").write_text(text)
    [line] = run("labels", "import", table, code=1).splitlines()
    assert complaint in line
    assert site.cases() == before


def test_a_verdict_may_be_in_a_spreadsheets_exponent_notation(site, run, tmp_path):
    site.simulate(2)
    (table := tmp_path / "labels.csv").write_text("id,aligned\nA1,1.00E+00\nA2,0e0")
    run("labels", "import", table)
    assert [case["aligned"] for case in site.cases()] == [True, False]


def test_a_complete_import_must_be_complete(site, run, tmp_path):
    uids, table = [*site.simulate(1), *site.simulate(3, share=0)], tmp_path / "labels.csv"
    table.write_text("id,label\n" + "".join(f"{uid},other\n" for uid in uids[:3]))
    assert f"1 of the period's 4 cases have no label: {uids[3]}" in run("labels", "import", table, *ALWAYS, code=1)
    assert site.status()["counted"] == 0
    assert "Cases to label: 4" in run("labels", "export", "--out", tmp_path / "all.xlsx", *ALWAYS)
    record_label(site.engine, 4, "tiny", "reader", label=["other"])
    assert "Newly counted: 4" in run("labels", "import", table, *ALWAYS)
    assert "Newly counted: 0" in run("labels", "import", table, *ALWAYS)
    assert "only for sampled cases" in run("labels", "import", table)
    assert site.watched("labels") == 4
    assert "scored no case" in run("labels", "import", table, "--complete", "2001-01-01", "2001-01-31", code=1)


def test_a_restart_drops_all_that_wait_and_frees_later_ones(site, run):
    uids = site.simulate(3)
    site.label(uids[1:])
    assert "0 sampled cases still need" in run("labels", "restart")
    assert site.label([*uids, *site.simulate(2)]).counted == 2
    assert "restart sample" in [one["action"] for one in recent_actions(site.engine)]


@pytest.mark.parametrize("site", ["sqlite", "postgresql"], indirect=True)
def test_answers_for_findings_add_up_and_overrule_the_label(site, tmp_path):
    def imported(text):
        (table := tmp_path / "answers.csv").write_text(text)
        return import_labels(site.engine, None, table, "reader")

    def with_it(finding):
        return live_figures(site.engine, None).groups[-1].total.quoted(Loss("miss_rate", finding)).of

    uids = site.simulate(2, truth="no_finding")
    assert imported("id,Label_Pleural\nA1,yes\nA2,0").counted == 2
    assert imported("id,label_abnormal,label_pleural\nA1,1,\nA2,1,-1").corrected == 0
    assert [case["answers"] for case in site.cases()] == [{"pleural": one, "abnormal": True} for one in (True, False)]
    assert site.watched("labels") == 0  # this calibration's martingales need a label
    site.label(uids)
    assert (with_it("pleural"), with_it("abnormal")) == (1, 2)
    assert imported("id,label_abnormal\nA2,no").corrected == 1
    record_label(site.engine, 1, "tiny", "reader", answers={"pleural": None})
    assert (with_it("pleural"), with_it("abnormal")) == (0, 1)


def test_an_unknown_label_changes_nothing_but_its_row_may_answer_for_a_finding(site, run, tmp_path):
    site.simulate(3)
    (table := tmp_path / "labels.csv").write_text("id,label\nA1,other")
    run("labels", "import", table)
    table.write_text("id,label,label_pleural\nA1,Unknown,\nA2,unknown,1\nA3,-1,")
    assert "2 rows have no label" in run("labels", "import", table)
    truths = [(case["label"], case["answers"]) for case in site.cases()]
    assert truths == [(["other"], None), (None, {"pleural": True}), (None, None)]
