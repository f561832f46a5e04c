import json
from concurrent.futures import ThreadPoolExecutor
from math import log

import numpy as np
import pytest
import torch
from pydicom import dcmread

from monai_conformal.calibration.drift import DriftWatch, drift_scores
from monai_conformal.node.config import NodeConfig
from monai_conformal.node.monitoring.drift import Watcher
from monai_conformal.node.monitoring.state import find_monitor, martingale_path, monitoring_status
from monai_conformal.node.service import running_node
from monai_conformal.notes import Note
from monai_conformal.reports.formats.sr_reader import read_sr
from tests.images import radiograph, save
from tests.node.monitoring.site import WOMEN
from tests.node.peers import eventually, store
from tests.reports.examples import assert_valid


def replayed(site):
    """The women's martingale, from one pass over the ledger's cases."""
    calibration = site.scorer.calibration
    watch = DriftWatch(calibration, calibration.by_group["f", "<50"], "scores")
    logits = torch.tensor(np.array([np.frombuffer(case["logits"]) for case in site.cases()]))
    for number, score in enumerate(drift_scores(calibration.task, logits)):
        watch.add(score, f"salt {WOMEN} {number}")
    return log(watch.martingale.value)


def test_a_martingale_goes_on_after_a_restart(site):
    for _ in range(3):
        site.simulate(20)
        site.status()
        site.start(site.scorer)
    [martingale] = site.status()["martingales"]
    assert (martingale["cases"], martingale["log_value"], site.alarms()) == (60, replayed(site), [])
    assert martingale["log_level"] == pytest.approx(log((2 * 4 + len(site.scorer.calibration.findings)) / 0.05))
    assert [step.number for step in martingale_path(site.engine, martingale["id"], 3)] == [20, 40, 60]


@pytest.mark.parametrize("site", ["postgresql"], indirect=True)
def test_several_workers_and_watchers_count_each_case_once(site):
    def work(_):
        watcher = Watcher(site.engine, find_monitor(site.engine, None).id)
        for _ in range(5):
            site.simulate(3)
            watcher()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    [martingale] = site.status()["martingales"]
    assert (martingale["cases"], martingale["log_value"]) == (60, replayed(site))


def test_a_change_of_prevalence_shows_only_in_the_labels(site):
    uids = site.simulate(60, truth="pneumothorax")
    assert site.alarms() == []
    site.label(uids)
    assert site.alarms() == [(WOMEN, "labels")]


def test_an_alarm_suspends_its_group_and_those_who_borrow_from_it(site, run, caplog):
    def report(**tags):
        return site.send(radiograph(seed=seed, **tags))

    seed = next(
        n for n in range(20) if "ruled_out" in site.send(radiograph(seed=n, PatientSex="")).record["findings"].values()
    )
    assert "ruled out in at most" in json.dumps(report().record["text"])
    site.simulate(40, spread=0.1)
    assert site.alarms() == [(WOMEN, "scores")]
    assert caplog.text.count(f"DRIFT ALARM for tiny, {WOMEN}") == 1
    assert f"DRIFT ALARM for {WOMEN}, on scores" in run("status")

    for kept in (report(), report(PatientSex="")):
        text, files = kept.record["text"], {kind: site.spool.root / file for kind, file in kept.files.items()}
        assert "ruled_out" not in [
            *kept.record["findings"].values(),
            *read_sr(dcmread(files["sr"]))["findings"].values(),
        ]
        [chances] = kept.record["probabilities"].values()
        assert kept.record["set"] == sorted(chances, key=chances.get, reverse=True)
        assert Note("suspended") in text["notes"]
        assert "No error rate is promised" in text["promises"][0]
        assert "at most" not in json.dumps(text)
    assert_valid({kind: files[kind] for kind in ("sr", "picture")})
    assert "ruled_out" in report(PatientSex="M").record["findings"].values()

    site.start(site.scorer, suspend=False)
    assert "is still raised" in caplog.text
    record = report().record
    assert "ruled_out" in record["findings"].values()
    assert Note("in_alarm") in record["text"]["notes"]


def test_a_running_node_draws_and_watches(scorer, tmp_path):
    config = NodeConfig(storage=tmp_path / "node", listen={"port": 0}, quiet_seconds=0, monitoring={"label_share": 1})
    with running_node(config, {"tiny": scorer}) as node:
        store(node.port, *(save(radiograph(seed=seed), tmp_path / f"{seed}.dcm") for seed in range(2)))
        eventually(lambda: [one["cases"] for one in monitoring_status(node.ledger.engine)[0]["martingales"]] == [2])
        assert monitoring_status(node.ledger.engine)[0]["waiting"] == 2
