"""A segmentation model in the node and on the dashboard."""

import re
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from pydicom import dcmread, uid
from pynetdicom import AE, evt
from pynetdicom.sop_class import Verification
from sqlalchemy import select

from monai_conformal.app.check import check_node
from monai_conformal.calibration.masks import decide_maps
from monai_conformal.cli import main
from monai_conformal.errors import InputError
from monai_conformal.node.config import ModelEntry, Retention
from monai_conformal.node.monitoring.calibrations import find_calibration, switch
from monai_conformal.node.monitoring.cases import StoredCase
from monai_conformal.node.monitoring.drift import Watcher
from monai_conformal.node.monitoring.evidence import packed, tallied
from monai_conformal.node.monitoring.label_tables import export_wanted, import_labels
from monai_conformal.node.monitoring.labels import cases_of, record_label, waiting
from monai_conformal.node.monitoring.rates import live_figures
from monai_conformal.node.monitoring.state import monitoring_status
from monai_conformal.node.monitoring.true_masks import MaskReducer, ReducedMask
from monai_conformal.node.recalibration.comparison import comparison_lines
from monai_conformal.node.recalibration.proposal import propose
from monai_conformal.node.recovery import recover
from monai_conformal.node.send.delivery import Courier
from monai_conformal.node.send.outbox import Outbox
from monai_conformal.node.status import history
from monai_conformal.node.status_text import study_lines
from monai_conformal.node.store.database import open_ledger
from monai_conformal.node.store.ledger import Ledger
from monai_conformal.node.store.retention import sweep
from monai_conformal.node.store.schema import actions, arrivals, cases, deliveries, studies
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.pacs.destinations import Destination
from monai_conformal.pacs.dimse import Endpoint
from monai_conformal.tables.groups import group_name
from monai_conformal.tasks.mask_inputs import label_text
from monai_conformal.tasks.records import Loss
from monai_conformal.tasks.voxels import LogitMaps, reduced
from tests.mask_bundles import LOAD, WINDOW
from tests.node.peers import rows
from tests.node.segmenting import POLICY, SPACING, SPOT, logits_of, scan, segmenting_entry, study, true_mask
from tests.web.rig import running_rig
from tests.web.test_regression import PAGES, texts

SIZE = r"Spot [\d.]+ mL, possibly from [\d.]+ to [\d.]+ \(mask accepted without correction\)"
MARK = r"Spot [\d.]+ mL, accepted"
MISSED = Loss("missed_voxels", structure="spot")
PLAIN = {"before": [*LOAD, WINDOW], "inferer": {"_target_": "SimpleInferer"}}


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    return segmenting_entry(tmp_path_factory.mktemp("masks"), **PLAIN)


@pytest.fixture(scope="module")
def scorers(entry):
    return open_scorers([ModelEntry(**entry)])


@pytest.fixture
def rig(tmp_path, scorers, users, entry):
    with running_rig(tmp_path, scorers, users, models=[entry]) as rig:
        yield rig


@pytest.fixture
def pacs(monkeypatch):
    """One that takes no SEG. Yields its port and what it has taken."""
    monkeypatch.setattr("pynetdicom._config.UNRESTRICTED_STORAGE_SERVICE", False)  # a listener sets it for the process
    peer, taken = AE("PACS"), []
    for sop_class in (Verification, uid.Comprehensive3DSRStorage, uid.SecondaryCaptureImageStorage):
        peer.add_supported_context(sop_class)
    handlers = [(evt.EVT_C_STORE, lambda event: taken.append(event.dataset.Modality) or 0)]
    yield peer.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers).server_address[1], taken
    peer.shutdown()


def score(rig, slices, drawn=True):
    for one in slices[:-1]:
        rig.arrive(one)
    return rig.score(slices[-1], drawn)


def upload(client, report, file, **fields):
    page = client.get(f"/reports/{report}/label").text
    hidden = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page))
    return client.post(f"/reports/{report}/label", data=hidden | fields, files={"mask": (file.name, file.read_bytes())})


def total(rig):
    return live_figures(rig.ledger.engine, None).groups[-1].total


def test_masks_are_kept_shown_labelled_and_suspended(rig, tmp_path):
    number, client = score(rig, study(1)), rig.client("jane")
    (row, files), [case] = rig.current(number), rig.execute(select(cases))
    assert case.decision["structures"] == row.record["structures"]
    assert np.frombuffer(case.logits)[5] == (logits_of(scan(1)[0]).argmax(axis=0) == 2).sum()
    assert re.search(SIZE, "\n".join(study_lines(history(rig.ledger.engine, number))))
    shown = texts(client)
    assert [page for page in PAGES if re.search(MARK, shown[page])] == ["/", "/studies"]
    assert re.search(SIZE, shown["/studies/1"])
    assert re.search(f"(?s)Measured.*{MARK}", shown["/"])
    assert client.get("/reports/1/picture.png").status_code == 200

    labels = scan(1)[1]
    (tmp_path / "notes.txt").write_text("no mask")
    for file, words in (
        (true_mask(tmp_path / "other.nii", labels[:, :20]), "other.nii: does not fit the images of study 1"),
        (true_mask(tmp_path / "seven.nii.gz", 7 * labels), "seven.nii.gz holds 7"),
        (tmp_path / "notes.txt", "notes.txt: is not a NIfTI, PNG or DICOM SEG"),
    ):
        refusal = upload(client, 1, file)
        assert (refusal.status_code, words in refusal.text) == (422, True)
    assert "Choose the true mask" in client.form("/reports/1/label", "/label")().text
    assert not total(rig)["labelled"]

    labels[:, 5:8, 18:24] = 2  # more than the model finds
    assert upload(client, 1, true_mask(tmp_path / "drawn.nii.gz", labels)).status_code == 303
    possible = dcmread(files["seg"])
    frames = possible.PerFrameFunctionalGroupsSequence
    is_spot = [one.SegmentIdentificationSequence[0].ReferencedSegmentNumber == 4 for one in frames]
    missed = 1 - possible.pixel_array[is_spot][labels == 2].mean()
    assert missed > 0.1
    assert total(rig).quoted(MISSED) == (pytest.approx(missed, abs=0.006), 1)
    shown = texts(client)
    assert f"{(labels == 2).sum()} voxels of Spot" in shown["/studies/1"]
    assert len(str(rig.execute(select(actions.c.details).filter_by(action="label")))) < 200
    assert f"{total(rig).quoted(MISSED).total:.1%}" in client.get("/coverage?structure=spot").text
    assert re.search(r'structure_trials\{.*rate="missed_voxels",structure="spot"\} 1.0', shown["/metrics"])
    low, high = row.record["structures"]["spot"]["interval"]
    width = re.search(r'mean_width\{.*structure="spot",unit="mL"\} (.*)', shown["/metrics"])[1]
    assert float(width) == pytest.approx(high - low)

    rig.raise_alarm("all patients", [])
    later, files = rig.current(score(rig, study(2)))
    spot = later.record["structures"]["spot"]
    assert (spot["interval"], spot["possible_from"], spot["accepted"]) == (None, None, False)
    assert [one.SegmentLabel for one in dcmread(files["seg"]).SegmentSequence] == ["body", "spot"]
    shown = texts(client)
    assert re.search(r"(?s)In doubt.*Study 1.*Do not rely on it.*Undetermined.*Study 2", shown["/"])
    assert not re.search(f"{SIZE}|{MARK}", shown["/"] + shown["/studies"])
    assert "Rely on no possible mask" in shown["/studies/1"]


def test_an_upload_needs_its_token_its_role_and_a_size_within_the_limit(rig, tmp_path, monkeypatch):
    score(rig, study(1))
    client, file = rig.client("jane"), true_mask(tmp_path / "mask.nii", scan(1)[1])
    assert upload(client, 1, file, csrf="0").status_code == 403
    guest = rig.client("guest")
    assert upload(guest, 1, file, csrf=guest.csrf()).status_code == 403
    monkeypatch.setattr("monai_conformal.web.site.LARGEST_MASK_MEGABYTES", 0)
    file.write_bytes(bytes(600_000))
    assert upload(client, 1, file).status_code == 413
    assert len(waiting(rig.ledger.engine)) == 1


def test_a_table_names_masks_and_answers(tmp_path, users, capsys):
    entry = segmenting_entry(tmp_path / "bundle", POLICY | {"findings": SPOT}, **PLAIN)
    with running_rig(tmp_path, open_scorers([ModelEntry(**entry)]), users, models=[entry]) as rig:
        engine, table = rig.ledger.engine, tmp_path / "labels/table.csv"
        for seed in (1, 2):
            score(rig, study(seed, values=scan(seed, has_spot=seed > 1)[0]))
            true_mask(tmp_path / f"labels/{seed}.nii.gz", scan(seed)[1])
        score(rig, study(3) + study(3, series=2))
        export_wanted(engine, None, table)
        assert table.read_text("utf-8-sig").splitlines()[0].endswith("needs,label_spot,mask")

        def given(*lines):
            table.write_text("\n".join(lines))
            return import_labels(engine, None, table, "reader", reducer=MaskReducer(rig.config, rig.ledger))

        for lines, words in (
            (("id,mask", "ACC1,1.nii.gz", "ACC2,lost.nii.gz"), r"lost\.nii\.gz"),
            (("id,mask", "ACC3,1.nii.gz"), "row 2: the id 'ACC3' names 2 cases"),
            (("id,mask", "ACC1,1.nii.gz", "1.2.1.1,2.nii.gz"), "name one case, but differ"),
            (("id,label,label_spot", "ACC1,1.nii.gz,1"), "a segmentation's ground truth is a mask"),
        ):
            with pytest.raises(InputError, match=words):
                given(*lines)
        assert "Choose one" in upload(rig.client("jane"), 3, tmp_path / "labels/1.nii.gz").text
        assert len(waiting(engine)) == 4

        table.write_text("ID;Mask;label_spot\nACC1;.\\1.nii.gz;\n1.2.2.1;2.nii.gz;\nACC3;;yes\n")
        (tmp_path / "node.yaml").write_text(yaml.safe_dump({"storage": "node", "models": [entry]}))
        with pytest.raises(SystemExit, match="0"):
            main(["labels", "import", str(table), "--config", str(tmp_path / "node.yaml")])
        assert "Newly counted: 4." in capsys.readouterr().out
        assert (total(rig).quoted(MISSED).of, total(rig).quoted(Loss("miss_rate", "spot"))) == (2, (1, 4))
        assert "contradicts this report" in rig.client("jane").get("/studies/1").text

        score(rig, study(2, values=scan(2)[0]))
        assert not waiting(engine)
        score(rig, study(2, values=scan(7)[0]))
        assert ([one.case.study for one in waiting(engine)], total(rig).quoted(MISSED).of) == ([2], 1)

        case, reducer = cases_of(engine, 2, "masks").cases[0], MaskReducer(rig.config, rig.ledger)
        with pytest.raises(InputError, match="no longer gives the scores"):
            reducer.reduce(
                replace(case, logits=cases_of(engine, 1, "masks").cases[0].logits), table.parent / "2.nii.gz"
            )
        torch.save(
            {"0.weight": torch.ones(3, 1, 1, 1, 1), "0.bias": torch.ones(3)}, tmp_path / "bundle/models/model.pt"
        )
        with pytest.raises(InputError, match="with the fingerprint"):
            given("id,mask", "ACC2,2.nii.gz")
        rig.reporter.spool.image_path("1.2.2", "1.2.2.1.3").unlink()
        with pytest.raises(InputError, match=r"2\.nii\.gz \(study 2\)\. The images are no longer stored"):
            given("id,mask", "ACC2,2.nii.gz")


def test_each_seg_is_sent_replaced_recovered_and_deleted_with_its_report(tmp_path, scorers, users):
    with running_rig(tmp_path, scorers, users) as rig:
        values = scan(1)[0]
        score(rig, study(1) + study(1, series=2))
        score(rig, study(1))
        first = rig.current(1)[0].record
        assert first["revision"] == 1
        score(rig, study(1, values=values[:, ::-1]))  # the same sizes in another place
        second, files = rig.current(1)
        assert second.record["decisions"] == first["decisions"]
        assert dcmread(files["seg"]).SOPInstanceUID != first["instances"]["seg"]["sop_instance_uid"]
        sent = rows(rig.ledger, deliveries, "kind")
        assert sent == [("seg",), ("seg-2",), ("sr",), ("picture",)] * 2
    for file in rig.reporter.spool.database.parent.glob(f"{rig.reporter.spool.database.name}*"):
        shutil.move(file, tmp_path)
    assert recover(rig.config, scorers, "admin").to_score == 0
    with open_ledger(rig.config) as ledger:
        assert rows(ledger, deliveries, "kind") == sent
        assert rows(ledger, arrivals, "state") == [("kept",)] * 12
        with ledger.engine.begin() as connection:
            connection.execute(deliveries.update().values(state="sent"))
            connection.execute(studies.update().values(last_arrival=time.time() - 10**7))
        sweep(ledger, rig.reporter.spool, Retention())
        assert [state for (state,) in rows(ledger, deliveries, "state")[:4]] == ["expired"] * 2 + ["sent", "expired"]
    assert [key for key, file in files.items() if file.exists()] == ["json", "sr"]


def test_a_pacs_that_takes_no_seg_gets_all_else_and_check_tells(rig, pacs):
    port, taken = pacs
    peer = Destination(ae_title="PACS", host="127.0.0.1", port=port)

    def deliver(destination):
        courier = Courier(Endpoint("CONFORMAL"), destination, Outbox(rig.ledger.engine, "PACS"), rig.reporter.spool)
        for _ in range(2):
            courier.send_due()
        return [state for kind, state in rows(rig.ledger, deliveries, "kind", "state") if "seg" in kind]

    def checked(destination):
        config = rig.config.model_copy(update={"destinations": (destination,)})
        return [(one.level, one.text) for one in check_node(config) if one.level != "ok"]

    score(rig, study(1))
    score(rig, study(1, series=2))
    assert deliver(peer) == ["superseded", "refused", "refused"]
    assert taken == ["SR", "OT"] * 2
    assert checked(peer) == [("PROBLEM", "it does not take Segmentation Storage.")]
    peer = peer.model_copy(update={"kinds": ("sr", "picture")})
    assert deliver(peer) == ["superseded"] * 3
    [(level, text)] = checked(peer)
    assert (level, "masks that it never receives" in text) == ("warning", True)


def test_larger_true_masks_raise_an_alarm_and_recalibration_misses_fewer_voxels(rig):
    engine, live = rig.ledger.engine, rig.reporter.scorers["masks"]
    for n in range(80):
        values, labels = scan(n, has_spot=n % 4 > 0)
        labels[np.roll(labels, 2, axis=2) == 2] = 2
        maps = LogitMaps(logits_of(values), 2, True, SPACING)
        [decision], rows = decide_maps(live.calibration, [maps]), reduced(maps, [labels.T == 1, labels.T == 2])
        decided = {}, group_name(decision.group), live.calibration.id, tallied(decision)
        revision = Ledger(engine, 1).record_arrival(f"9.{n}", f"9.{n}.1", "file", "MODALITY", "")
        live.record(revision, [StoredCase(f"9.{n}.1", "", str(n), packed(torch.tensor(rows.evidence)), None, *decided)])
        rig.ledger.mark_done(revision)
        mask = ReducedMask(cases_of(engine, revision.study, "masks").cases[0], [*map(label_text, rows.label)])
        record_label(engine, revision.study, "masks", "reader", mask=mask)
    assert Watcher(engine, live.monitor_id)() == 0
    assert "labels" in [one["kind"] for one in monitoring_status(engine)[0]["alarms"]]
    assert 'id="broken"' in rig.client("jane").get("/coverage?structure=spot").text

    name = propose(engine, None, "admin")
    lines = "\n".join(comparison_lines(find_calibration(engine, None, name).comparison))
    old, new = map(float, re.search(r"spot: missed voxels +([\d.]+)% .*? ([\d.]+)% on average", lines).groups())
    assert old > 15 > new
    assert re.search(r"spot: mean width +[\d.]+ mL +[\d.]+ mL", lines)
    assert "set size" not in lines
    switch(engine, None, name, "admin")
    record = rig.current(score(rig, study(200)))[0].record
    assert (record["calibration"], bool(record["structures"]["spot"]["interval"])) == (name, True)
