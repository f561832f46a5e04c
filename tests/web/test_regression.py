"""A regression model in the node and on the dashboard."""

import re
import shutil

import numpy as np
import pytest
import torch
from sqlalchemy import select

from monai_conformal.calibration.api import predict
from monai_conformal.errors import InputError
from monai_conformal.node.config import ModelEntry
from monai_conformal.node.monitoring.calibrations import find_calibration, switch
from monai_conformal.node.monitoring.cases import StoredCase
from monai_conformal.node.monitoring.drift import Watcher
from monai_conformal.node.monitoring.evidence import packed, tallied
from monai_conformal.node.monitoring.label_tables import import_labels
from monai_conformal.node.monitoring.rates import live_figures
from monai_conformal.node.monitoring.state import monitoring_status
from monai_conformal.node.recalibration.changes import planned
from monai_conformal.node.recalibration.comparison import comparison_lines
from monai_conformal.node.recalibration.proposal import propose
from monai_conformal.node.recovery import recover
from monai_conformal.node.status import history
from monai_conformal.node.status_text import study_lines
from monai_conformal.node.store.database import open_ledger
from monai_conformal.node.store.ledger import Ledger
from monai_conformal.node.store.schema import cases
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.tables.groups import group_name
from monai_conformal.tasks.records import Loss
from tests.tiny_bundle import make_regression_bundle
from tests.web.rig import running_rig, study

PAGES = ("/", "/review", "/studies", "/studies/1", "/reports/1/label", "/coverage", "/alarms", "/calibrations")
MEASURED = r"Bone age: [\d.]+ months, possibly from [\d.]+ to [\d.]+"


def opened(folder, outputs, **keys):
    return open_scorers([ModelEntry(bundle=str(make_regression_bundle(folder, outputs, **keys)))])


@pytest.fixture(scope="module")
def scorers(tmp_path_factory):
    return opened(tmp_path_factory.mktemp("age"), ("sigma", "pred"))


def texts(client):
    answers = {page: client.get(page) for page in (*PAGES, "/actions", "/metrics")}
    assert {answer.status_code for answer in answers.values()} == {200}
    shown = {page: re.sub(r"(?s)<(style|script).*</\1>|<[^>]*>", " ", one.text) for page, one in answers.items()}
    assert not re.findall(r"(?i)differential|\bclass|the set\b|\bsigma\b", " ".join(shown.values()))
    return shown


def test_a_measurement_is_kept_shown_labelled_and_suspended(rig, scorers):
    number, client = rig.score(study(1, PatientSex="F"), drawn=True), rig.client("jane")
    record, [case] = rig.current(number)[0].record, rig.execute(select(cases))
    [outputs] = scorers["tiny_age"].model.score(list(rig.config.storage.glob("images/**/*.dcm")))
    assert case.logits == packed(outputs)
    assert (case.decision["estimate"], case.decision["interval"]) == (outputs[1].item(), record["interval"])
    lines = "\n".join(study_lines(history(rig.ledger.engine, number)))
    assert re.search(MEASURED, lines)
    assert "Set" not in lines
    shown = texts(client)
    assert [page for page in PAGES if re.search(MEASURED, shown[page]) and page != "/review"] == [
        "/",
        "/studies",
        "/studies/1",
    ]

    send = client.form("/reports/1/label", "/label")
    for typed in ("ten", "12 5", "10 years", "241", "1e999", "nan", "1|2", "months"):
        refusal = send(value=typed)
        assert (refusal.status_code, f'value="{typed}"' in refusal.text) == (422, True)
        assert "Give one number in months, from 0 to 240." in refusal.text
    assert "The comma in 1,200 may mark thousands" in send(value="1,200").text
    assert "Give the true value" in send(value=" ").text
    inside = f"{record['estimate']:.2f}"
    assert "ruled_out" in record["findings"].values()
    opposite = "0" if record["findings"]["young"] == "ruled_out" else "240"
    for typed, covered in ((opposite, 0), (f"{inside.replace('.', ',')} months", 1)):
        assert client.form("/reports/1/label", "/label")(value=typed).status_code == 303
        assert live_figures(rig.ledger.engine, None).groups[0].total.quoted(Loss("coverage")) == (covered, 1)
        assert ("contradicts this report" in client.get("/studies/1").text) == (not covered)
    assert float(rig.execute(select(cases))[0].label[0]) == float(inside)

    sign = client.form("/studies/1", "/review")
    assert (
        sign(verdict="approve", findings="keep", urgency="none", confirmed="none", text="As aged.").status_code == 303
    )
    assert rig.current(number)[0].record["interval"] == record["interval"]

    rig.raise_alarm("sex F", [("sex", "F")])
    later = rig.current(rig.score(study(1, PatientSex="F", StudyInstanceUID="1.9", SOPInstanceUID="1.9.1")))[0].record
    assert later["interval"] is None
    assert "ruled_out" not in later["findings"].values()
    triage = texts(client)["/"]
    assert "any value remains possible" in triage
    assert ("Interval in doubt" in triage, re.search(MEASURED, triage)) == (True, None)


def test_a_withdrawal_and_a_recovered_ledger(tmp_path, scorers, users):
    with running_rig(tmp_path, scorers, users) as rig:
        rig.score(study(1))
        rig.score(study(2))
        rig.score(study(2, SOPInstanceUID="1.9.1", PatientID="another"))
        record = rig.current(2)[0].record
        assert (record["revision"], record["estimate"], record["interval"]) == (2, None, None)
        before = [history(rig.ledger.engine, number)["reports"][-1]["measurement"] for number in (1, 2)]
    for file in rig.reporter.spool.database.parent.glob(f"{rig.reporter.spool.database.name}*"):
        shutil.move(file, tmp_path)
    assert recover(rig.config, scorers, "admin").reports == 3
    with open_ledger(rig.config) as ledger:
        assert [history(ledger.engine, number)["reports"][-1]["measurement"] for number in (1, 2)] == before


def test_a_model_without_findings_is_listed_as_measured(tmp_path, users):
    with running_rig(tmp_path, opened(tmp_path / "bundle", ("pred",), findings={}), users) as rig:
        rig.score(study(1, PatientSex="F"))
        shown = texts(client := rig.client("jane"))
        rig.raise_alarm("sex F", [("sex", "F")])
        in_alarm = texts(client)
    assert re.search(f"(?s)Measured.*{MEASURED}", shown["/"])
    assert "Study 1" not in shown["/review"]
    assert re.search(r'recent_mean_width\{.*unit="months"\} 2\d\.', shown["/metrics"])
    assert "Do not rely on it" in in_alarm["/"]
    assert not re.search(MEASURED, in_alarm["/"] + in_alarm["/studies"])


def test_larger_errors_raise_an_alarm_and_recalibration_widens_the_interval(rig, scorers, tmp_path):
    engine, live, random = rig.ledger.engine, rig.reporter.scorers["tiny_age"], np.random.default_rng(0)
    outputs, attributes = np.stack([np.full(300, 8.0), 120 + 30 * random.normal(size=300)], 1), {"sex": "F"}
    decisions = predict(live.calibration, logits=outputs, classes=live.model.classes, attributes=[attributes] * 300)
    for n, (row, decision) in enumerate(zip(torch.tensor(outputs), decisions, strict=True)):
        decided = attributes, group_name(decision.group), live.calibration.id, tallied(decision)
        revision = Ledger(engine, 1).record_arrival(f"9.{n}", f"9.{n}.1", "file", "MODALITY", "")
        live.record(revision, [StoredCase(f"9.{n}.1", "", str(n), packed(row), None, *decided)])
        rig.ledger.mark_done(revision)
    labels, table = (outputs[:, 1] + 24 * random.normal(size=300)).clip(0, 240), tmp_path / "labels.csv"
    table.write_text("id;label\n9.0.1;12 mo\n9.1.1;12 years\n")
    with pytest.raises(InputError, match=r"row 3: the label is '12 years'\. Give one number in months"):
        import_labels(engine, None, table, "reader")
    table.write_text(
        "id;label\n" + "".join(f"9.{n}.1;{str(round(y, 2)).replace('.', ',')}\n" for n, y in enumerate(labels))
    )
    assert import_labels(engine, None, table, "reader").counted == 300
    covered = sum(one.interval[0] <= round(y, 2) <= one.interval[1] for one, y in zip(decisions, labels, strict=True))
    assert live_figures(engine, None).groups[0].total.quoted(Loss("coverage")) == (covered, 300)
    watcher = Watcher(engine, live.monitor_id)
    while watcher() is not None:
        pass
    assert ("sex F", "labels") in [(one["group"], one["kind"]) for one in monitoring_status(engine)[0]["alarms"]]

    name = propose(engine, None, "admin")
    lines = "\n".join(comparison_lines(find_calibration(engine, None, name).comparison))
    old, new = map(float, re.search(r"mean width +([\d.]+) months +([\d.]+) months", lines).groups())
    assert new > 2 * old
    assert "set size" not in lines
    assert "Intervals would be much wider" in rig.client("jane").get("/calibrations").text
    assert "Truth in the interval" in rig.client("jane").get("/coverage").text.partition('id="broken"')[2][:600]
    switch(engine, None, name, "admin")
    low, high = rig.current(rig.score(study(1, PatientSex="F")))[0].record["interval"]
    assert high - low > 2 * old
    assert "Mean width" in rig.client("jane").get("/calibrations").text
    assert "A drift alarm would apply again for sex F." in map(str, planned(engine, None, None).setbacks)
