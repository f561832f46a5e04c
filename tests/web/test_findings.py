"""A site that knows only whether there is a pneumothorax, from its table to a recalibrated node."""

import csv
import re

import numpy as np
import pytest
from pydicom import dcmread

from monai_conformal.cli import main
from monai_conformal.errors import InputError
from monai_conformal.models.model import Model
from monai_conformal.node.config import ModelEntry
from monai_conformal.node.monitoring.drift import Watcher
from monai_conformal.node.monitoring.state import monitoring_status
from monai_conformal.node.review import Review, _check_rule_ins
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.reports.formats.sr_reader import read_sr
from tests.node.monitoring.site import Site, with_policy
from tests.node.monitoring.test_groups import ABNORMAL
from tests.web.rig import CLEAR, FLAGGED, running_rig, study

POLICY = """
alpha: 0.1
findings:
  pneumothorax: {classes: [pneumothorax], miss_rate: 0.1, false_alarm_rate: 0.1}
  effusion: {classes: [effusion], miss_rate: 0.1, false_alarm_rate: 0.1}
"""


def calibrated_on_pneumothorax(folder, bundle, run):
    model, random = Model(bundle, "cpu"), np.random.default_rng(0)
    logits = np.array([0, 0, 0, 0, 1.5]) + 2 * random.normal(size=(600, 5))
    has_it = (logits + random.gumbel(size=logits.shape)).argmax(axis=1) == model.classes.index("pneumothorax")
    with (folder / "scores.csv").open("w") as file:
        table = csv.writer(file)
        table.writerow(["id", "patient_id", "model", "label_pneumothorax", *(f"logit_{one}" for one in model.classes)])
        table.writerows([n, n, model.fingerprint, int(has_it[n]), *row] for n, row in enumerate(logits))
    (folder / "policy.yaml").write_text(POLICY)
    run("calibrate", folder / "scores.csv", "--policy", folder / "policy.yaml", "--out", folder / "calibration.json")
    return folder / "calibration.json"


def test_a_table_with_one_finding_leads_to_a_node_that_speaks_of_it_alone(tmp_path, entry, users, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main([*map(str, arguments)])
        output = "".join(capsys.readouterr())
        assert end.value.code == 0, output
        return output

    calibration = calibrated_on_pneumothorax(tmp_path, entry["bundle"], run)
    scorers = open_scorers([ModelEntry(bundle=entry["bundle"], calibration=str(calibration))])
    (tmp_path / "node.yaml").write_text("storage: node")
    config = ("--config", tmp_path / "node.yaml")
    with running_rig(tmp_path, scorers, users) as rig:
        number, jane = rig.score(study(CLEAR), drawn=True), rig.client("jane")
        row, files = rig.current(number)
        assert read_sr(dcmread(files["sr"]))["findings"] == {"pneumothorax": "ruled_out"}
        assert f"Study {number}" in jane.get("/?only=ruled_out").text
        page = f"/reports/{row.id}/label"
        assert re.findall(r'name="(label\w*)" value="(\w+)"', jane.get(page).text) == [
            ("label_pneumothorax", word) for word in ("yes", "no", "unknown")
        ]
        assert jane.form(page, "/label")(label_pneumothorax="unknown").status_code == 422
        assert jane.form(page, "/label")(label_pneumothorax="yes").status_code == 303
        assert "contradicts this report, which rules out: Pneumothorax" in jane.get(f"/studies/{number}").text
        assert f"Study {number}" in jane.get("/?only=missed").text
        jane.form(f"/studies/{number}", "/label")(label_pneumothorax="unknown")
        assert f"Study {number}" not in jane.get("/?only=missed").text
        jane.form(page, "/label")(label_pneumothorax="no")

        site = Site(rig.ledger.engine, rig.reporter.spool, scorers["tiny"])
        uids, table = site.simulate(150), tmp_path / "wanted.csv"
        run("labels", "export", "--out", table, *config)
        head, *lines = table.read_text().splitlines()
        assert head.endswith(",needs,label_pneumothorax")
        filled = (f"{line}{int(site.truth[uid] == 'pneumothorax')}" for line, uid in zip(lines, uids, strict=True))
        table.write_text("\n".join([head, *filled]))
        assert "151 cases count, 0 sampled cases still need" in run("labels", "import", table, *config)
        assert site.watched("labels") == 151
        shown = [run("recalibrate", *config), run("status", "--study", number, *config)]
        run("calibration", "switch", new := re.search(r"calibration switch (\w+)", shown[0])[1], "--yes", *config)
        assert "pneumothorax: missed" in shown[0]
        later = site.send(study(2))
        assert later.calibration == new

        pages = ("/", "/review", f"/studies/{number}", "/coverage", "/alarms", "/actions", "/metrics")
        shown += [*(jane.get(page).raise_for_status().text for page in pages), str(later.record["text"])]
        everything = re.sub(r"(?s)<(style|script).*?</\1>|never decided or shown: effusion", "", "\n".join(shown))
        assert not re.findall(r"(?i).{20}(?:effusion|differential|set size|in the set|set:).{20}", everything)


def test_predictive_values_classes_and_prevalence_are_on_the_pages(tmp_path, scorers, users):
    findings = {"abnormal": ABNORMAL | {"ppv": 0.8}, "effusion": {"classes": ["effusion"], "miss_rate": 0.1}}
    scorer = with_policy(scorers["tiny"], findings=findings, per_class=True)
    with running_rig(tmp_path, {"tiny": scorer}, users) as rig:
        site, jane = Site(rig.ledger.engine, rig.reporter.spool, scorer), rig.client("jane")
        flagged = site.send(study(FLAGGED), share=0).record["findings"]
        site.label(site.simulate(20))
        site.simulate(100, swap=True)
        Watcher(site.engine, site.live.monitor_id)()
        assert monitoring_status(site.engine)[0]["prevalence_alarms"]
        coverage, metrics = jane.get("/coverage").text, jane.get("/metrics").text
        assert re.search(r"Rule-ins that are right<br><small>promised: at least 80.0%", coverage)
        assert "by true class" in coverage
        assert "depend on its predictive values are suspended" in coverage
        assert "Its predictive values can't be relied on" in jane.get("/alarms").text
        assert "prevalence alarm" in jane.get("/actions").text
        assert 'conformal_prevalence_shifted{finding="abnormal",kind="alarm",model="tiny"} 1.0' in metrics
        assert 'rate="positive_predictive_value"' in metrics
        review = Review("jane", (1, 1), "tiny", None, "", keep_findings=True, shifted=["abnormal"])
        with pytest.raises(InputError, match="rule-in of Abnormal can't be sent again"):
            _check_rule_ins(review, scorer.calibration, flagged)
