import html
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from monai_conformal.calibration.api import calibrate
from monai_conformal.node.config import ModelEntry
from monai_conformal.node.monitoring.drift import Watcher
from monai_conformal.node.monitoring.label_tables import import_labels
from monai_conformal.node.monitoring.labels import cases_of
from monai_conformal.node.monitoring.state import find_monitor
from monai_conformal.node.store.schema import reports
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.web.pages import without_paths
from tests.node.peers import longest_waiting
from tests.web.rig import CLEAR, FLAGGED, OPEN, add_labelled_cases, running_rig, study


def listed(client, address):
    """The studies of each section that has some, in the page's order."""
    sections = re.findall(r'<section[^>]* id="(\w+)">(.*?)</section>', client.get(address).text, re.S)
    found = {name: [*map(int, re.findall(r"tudy (\d+)</a>", inside))] for name, inside in sections}
    return {name: numbers for name, numbers in found.items() if numbers}


def shown_as_ruled_out(client):
    """The studies that have a rule-out among their marks, and neither a flag nor a signed text."""
    rows = re.findall(r"Study (\d+)</a>(.*?)(?=<tr>|</table>)", client.get("/studies").text, re.S)
    return [int(number) for number, row in rows if "○" in row and not re.search("▲|not verified", row)]


def clear(number, **tags):
    return study(CLEAR, **{"StudyInstanceUID": f"1.{number}", "SOPInstanceUID": f"1.{number}.1"} | tags)


def test_only_a_study_on_which_nothing_casts_doubt_is_listed_as_ruled_out(rig):
    client = rig.client("jane")
    flagged, undetermined, blank = map(rig.score, [study(FLAGGED), study(OPEN), study(9, pixels=np.zeros((64, 64)))])
    cleared, withdrawn, failed, signed, late = (rig.score(clear(number)) for number in range(1, 6))
    assert listed(client, "/?only=ruled_out") == {"ruled_out": [late, signed, failed, withdrawn, cleared]}

    rig.score(clear(2, ViewPosition="LL"))
    cannot_withdraw = replace(rig.reporter, scorers={"tiny": lambda *_: 1 / 0})
    replace(rig, reporter=cannot_withdraw).score(clear(3))
    client.form(f"/studies/{signed}", "/review")(
        verdict="approve", findings="keep", text="A fracture.", urgency="other", confirmed="other"
    )
    rig.arrive(clear(5, SOPInstanceUID="1.9"))
    assert list(listed(client, "/").items()) == [
        ("ruled_in", [flagged]),
        ("verified", [signed]),
        ("unscored", [failed]),
        ("no_result", [withdrawn, blank]),
        ("undetermined", [undetermined]),
    ]
    assert listed(client, "/?only=ruled_out") == {"ruled_out": [cleared]}
    assert "The image is blank" in client.get("/").text
    assert shown_as_ruled_out(client) == [cleared]
    assert all(client.get(f"/studies/{number}").is_success for number in (blank, withdrawn, failed, late))
    assert client.form(f"/studies/{failed}", "/review")(verdict="reject", findings="keep").status_code == 422

    client.form(f"/studies/{cleared}", "/label")(label="effusion")
    assert (listed(client, "/?only=ruled_out"), listed(client, "/")["missed"]) == ({}, [cleared])
    client.form(f"/studies/{cleared}", "/label")(label="no_finding")
    assert listed(client, "/?only=ruled_out") == {"ruled_out": [cleared]}

    rig.raise_alarm()
    assert listed(client, "/?only=ruled_out") == {}
    assert cleared in listed(client, "/")["in_alarm"]
    assert shown_as_ruled_out(client) == []
    assert "Rely on no rule-out" in client.get(f"/studies/{cleared}").text
    rig.reporter(revision := longest_waiting(rig.ledger)[0])
    rig.ledger.mark_done(revision)
    suspended = rig.score(clear(6))
    assert suspended in listed(client, "/")["undetermined"]


def test_an_imported_label_lists_a_study_as_missed_also_after_a_later_report(rig, tmp_path):
    client, number = rig.client("guest"), rig.score(clear(1))
    (table := tmp_path / "labels.csv").write_text("id,label\n1.1,Effusion")
    import_labels(rig.ledger.engine, None, table, "reader")
    assert listed(client, "/") == {"missed": [number]}
    rig.score(clear(1, SOPInstanceUID="1.9"))
    assert len(rig.current(number)[0].record["decisions"]) == 2
    assert (listed(client, "/"), listed(client, "/?only=ruled_out")) == ({"missed": [number]}, {})


def test_an_alarm_casts_doubt_on_a_small_group_that_borrows_its_thresholds(tmp_path, scorers, users):
    scorer, random = scorers["tiny"], np.random.default_rng(0)
    logits = np.array([0, 0, 0, 0, 1.5]) + 2 * random.normal(size=(803, 5))
    cases = {"logits": logits, "labels": (logits + random.gumbel(size=logits.shape)).argmax(axis=1)}
    cases["attributes"] = {"sex": ["F", "M"] * 400 + [""] * 3, "age": [40] * 803}
    fitted = calibrate(scorer.calibration.policy, **cases, classes=scorer.model.classes, model=scorer.model.fingerprint)
    with running_rig(tmp_path, {"tiny": replace(scorer, calibration=fitted, drafter=None)}, users) as rig:
        tags = ({"PatientSex": sex, "PatientAge": "040Y", "PatientID": f"P{sex}"} for sex in ("F", "M", ""))
        woman, man, unknown = (rig.score(clear(number, **own)) for number, own in enumerate(tags, 1))
        Watcher(rig.ledger.engine, find_monitor(rig.ledger.engine, None).id)()
        client = rig.client("guest")
        assert listed(client, "/?only=ruled_out") == {"ruled_out": [unknown, man, woman]}
        rig.raise_alarm()
        assert listed(client, "/?only=ruled_out") == {"ruled_out": [man]}


def test_drawn_studies_are_kept_apart_and_labelled_without_the_answer(rig, monkeypatch):
    client = rig.client("jane")
    drawn, *others = (rig.score(study(seed), drawn=seed == FLAGGED) for seed in (FLAGGED, OPEN, 3, 4))
    assert (listed(client, "/review/drawn"), listed(client, "/review")) == (
        {"drawn": [drawn]},
        {"drafts": others[::-1]},
    )
    page = client.get("/reports/1/label").text.partition("<main")[2].partition("</main>")[0]
    assert not re.search("(?i)ruled|impression|picture.png|checked", page)
    client.form("/reports/1/label", "/label")(label="effusion")
    assert listed(client, "/review/drawn") == {}
    assert cases_of(rig.ledger.engine, drawn, "tiny").cases[0].counts

    monkeypatch.setattr("monai_conformal.web.lists.PAGE", 3)
    assert listed(client, "/review?only=drafts") == {"drafts": others[::-1]}
    older = re.search(r'href="([^"]*)">Older', client.get("/review?only=drafts").text)[1]
    assert listed(client, older.replace("&amp;", "&")) == {"drafts": [drawn]}


def test_several_labels_for_one_of_two_images_and_another_models_doubt(tmp_path, entry, scorers, users):
    model, random = scorers["tiny"].model, np.random.default_rng(0)
    scores = {"logits": random.normal(size=(200, 5)), "labels": random.random((200, 5)) < 0.5}
    fitted = calibrate({"task": "multilabel", "alpha": 0.01}, **scores, classes=model.classes, model=model.fingerprint)
    fitted.save(tmp_path / "labels.json")
    both = scorers | open_scorers(
        [ModelEntry(bundle=entry["bundle"], name="<a/b>", calibration=tmp_path / "labels.json")]
    )
    with running_rig(tmp_path, both, users) as rig:
        client, number = rig.client("jane"), rig.score(clear(1))
        assert listed(client, "/?only=ruled_out") == {}
        rig.score(clear(1, SOPInstanceUID="1.9"))
        assert listed(client, "/review")["labels"] == [number]
        send = client.form(f"/studies/{number}", "/label")
        assert send().status_code == send(label="effusion", none="").status_code == 422
        send(label=["effusion", "pneumothorax"], case="1.9")
        client.form(f"/studies/{number}", "/label")(none="", case="1.1.1")
        labels = {one.uid: sorted(one.label) for one in cases_of(rig.ledger.engine, number, "<a/b>").cases}
        assert labels == {"1.9": ["effusion", "pneumothorax"], "1.1.1": []}
        assert "labels" not in listed(client, "/review")
        assert client.form(f"/studies/{number}", "/review")(
            verdict="approve", findings="withdraw", text="Two.", urgency="other"
        ).is_redirect
        for page in ("/", "/coverage", "/alarms", "/calibrations", f"/studies/{number}"):
            assert "&lt;a/b&gt;" in client.get(page).text


def test_actions_and_history_are_in_plain_words(rig):
    client, number = rig.client("jane"), rig.score(study(OPEN))
    for label in ("no_finding", "airspace"):
        client.form(f"/studies/{number}", "/label")(label=label)
    client.form(f"/studies/{number}", "/review")(verdict="reject", findings="withdraw")
    history = client.get(f"/studies/{number}").text.partition('id="history"')[2]
    assert "Any of 14 chest findings: undetermined" in history
    for page in map(html.unescape, (history, client.get("/actions").text.partition("<main")[2])):
        assert "model: tiny; label: No finding</small>" in page
        assert "label: Airspace opacity; earlier label: No finding" in page
        assert "the model's findings kept: no" in page
        assert not re.search(r"[{\[]|None|True|False|no_finding", page.partition("</main>")[0])


def test_coverage_says_why_later_labels_do_not_count(rig):
    client = rig.client("guest")
    add_labelled_cases(rig, 4)
    assert "do not count yet" not in client.get("/coverage").text
    rig.score(study(OPEN), drawn=True)
    assert "do not count yet" in client.get("/coverage").text


def test_a_study_with_two_labelled_images_shows_the_finding_that_one_contradicts(rig):
    client, number = rig.client("jane"), rig.score(clear(1))
    rig.score(clear(1, SOPInstanceUID="1.9"))
    client.form(f"/studies/{number}", "/label")(label="no_finding")
    assert "label contradicts" not in client.get(f"/studies/{number}").text
    client.form(f"/studies/{number}", "/label")(label="effusion", case="1.9")
    assert "label contradicts" in client.get(f"/studies/{number}").text
    assert client.form(f"/studies/{number}", "/review")(verdict="reject", findings="keep").status_code == 422


def test_a_list_names_the_findings_of_a_report_of_either_format(rig):
    client, (report, _) = rig.client("guest"), rig.current(rig.score(study(FLAGGED)))
    [title] = report.record["wording"]["findings"]["ruled_in"]
    assert re.findall('"Ruled in:">▲</span> (.*)</span>', client.get("/").text) == [title]
    rig.execute(reports.update().values(record={key: own for key, own in report.record.items() if key != "wording"}))
    assert re.findall('"Ruled in:">▲</span> (.*)</span>', client.get("/").text) == [title, "Any of 14 chest findings"]


def test_the_reason_for_a_failure_names_the_image_and_not_its_path(rig):
    revision = rig.arrive(study(CLEAR))
    [image] = rig.ledger.images(revision)
    (file := rig.reporter.spool.root / image.file).write_bytes(file.read_bytes()[:-50])
    rig.reporter(revision)
    rig.ledger.mark_done(revision)
    client = rig.client("guest")
    for address in ("/queue", f"/studies/{revision.study}"):
        text = client.get(address).text
        assert f'class="reason">image {file.name[:8]}' in text
        assert file.parent.name not in text


def test_a_reason_loses_its_paths_wherever_the_storage_was_then():
    file = f"images/{'0' * 32}/{'a' * 32}-{'b' * 32}.dcm"
    reason = f"/my data/{file}: differs from /old/place/{file} (see /my data/reports)"
    assert without_paths(Path("/my data"), reason) == "image aaaaaaaa: differs from image aaaaaaaa (see reports)"
