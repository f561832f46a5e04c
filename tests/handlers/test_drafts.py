"""The handlers on a workflow that knows nothing of radiology: its "network" looks its texts up."""

import json
import os
import socket

import numpy as np
import pytest
import torch
import torch.distributed as dist
from monai.data import DistributedSampler, partition_dataset
from monai.transforms import Compose, LoadImaged

from monai_conformal.errors import InputError
from monai_conformal.gate.drafts import Draft, read_drafts
from monai_conformal.gate.gate import calibrate_gate
from monai_conformal.gate.release import apply_gate
from monai_conformal.handlers import DraftSaver, ReleaseSaver
from monai_conformal.transforms import ConformalDecisiond, DicomReader, ReadDemographicsd
from tests.evaluators import calibrated, predicted, run, simulated
from tests.images import radiograph, save


def scored(images, network):
    scores = images[:, 0].tolist()
    return {"draft": [f"Größe {score:.3f},\n'x'" for score in scores], "score": scores}


def plain(images, network):
    return ["The lungs are clear."] * len(images)


def gate_for(mode="batch", drafter="one", **policy):
    scores = np.random.default_rng(0).normal(size=800)
    drafts = [
        Draft(str(n), "text", score=score, aligned=bool(score > 0), drafter=drafter, attributes={"sex": "F"})
        for n, score in enumerate(scores)
    ]
    return calibrate_gate({"mode": mode, "fdr": 0.2, **policy}, drafts)


def written(folder):
    return [
        [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
        for name in ("released", "withheld")
    ]


@pytest.mark.parametrize("mode", ["batch", "stream"])
@pytest.mark.parametrize(("batch_size", "decollate"), [(1, True), (7, True), (7, False)])
def test_a_run_is_gated_as_its_table_is(tmp_path, mode, batch_size, decollate):
    gate = gate_for(mode)
    handlers = [DraftSaver(tmp_path / "drafts.csv", "one"), ReleaseSaver(tmp_path, gate, lambda: "one")]
    run(simulated(101), inferer=scored, val_handlers=handlers, batch_size=batch_size, decollate=decollate)
    drafts = read_drafts(tmp_path / "drafts.csv")
    expected = [
        one.record() | {"draft": draft.text} for one, draft in zip(apply_gate(gate, drafts), drafts, strict=True)
    ]
    for lines, released in zip(written(tmp_path), (True, False), strict=True):
        assert len(lines) > 20
        assert all(line.pop("reason") for line in lines)
        assert lines == [line for line in expected if line["released"] == released]


@pytest.mark.parametrize("decollate", [True, False])
def test_the_table_has_references_features_and_decisions(tmp_path, decollate):
    calibration = calibrated(simulated(400))
    cases = [case | {"reference": f"Report {n}.", "feature_x": n / 4} for n, case in enumerate(simulated(9, seed=1))]
    run(
        cases,
        inferer=plain,
        postprocessing=ConformalDecisiond("image", calibration=calibration),
        val_handlers=[DraftSaver(tmp_path / "drafts.csv", attributes="sex")],
        decollate=decollate,
    )
    assert read_drafts(tmp_path / "drafts.csv", referenced=True) == [
        Draft(
            case["id"],
            "The lungs are clear.",
            features={"x": case["feature_x"]},
            patient_id=case["patient_id"],
            attributes={"sex": case["sex"]},
            findings=decision.findings,
            confidence=decision.confidence,
            calibration=calibration.id,
            reference=case["reference"],
        )
        for case, decision in zip(cases, predicted(calibration, cases), strict=True)
    ]


def test_blank_and_skipped_images_and_unknown_groups_are_withheld(tmp_path):
    images = [
        radiograph(PatientSex="F"),
        radiograph(np.zeros((64, 64)), seed=1, PatientSex="F"),
        radiograph(seed=2, ViewPosition="LL", PatientSex="F"),
        radiograph(seed=3, PatientSex="M"),
    ]
    run(
        [{"image": str(save(image, tmp_path / f"{n}.dcm"))} for n, image in enumerate(images)],
        preprocessing=Compose([ReadDemographicsd(selection={"view": ["PA"]}), LoadImaged("image", DicomReader())]),
        inferer=lambda images, _: {"draft": plain(images, _), "score": [9.0] * len(images)},
        val_handlers=[ReleaseSaver(tmp_path, gate_for("stream", groups=[{"attribute": "sex"}]), "one")],
    )
    released, withheld = written(tmp_path)
    assert [line["id"] for line in released] == [images[0].SOPInstanceUID]
    assert ["non-diagnostic" in line["reason"] for line in withheld] == [True, True, False]


@pytest.mark.parametrize(
    ("change", "options", "drafter", "complaint"),
    [
        ({}, {"inferer": scored}, "two", "the drafter one"),
        ({}, {"inferer": scored}, None, "the same `drafter`"),
        ({}, {"inferer": plain}, "one", "ready score"),
        ({}, {}, "one", "does not hold text"),
        ({"id": "same"}, {"inferer": scored}, "one", "Several cases have the id same"),
        ({"id": ""}, {"inferer": scored}, "one", "has no id"),
        ({"feature_x": "high"}, {"inferer": scored}, "one", "not a number"),
    ],
)
def test_a_mistake_releases_nothing(tmp_path, change, options, drafter, complaint):
    cases = [case | change for case in simulated(3)]
    with pytest.raises(InputError, match=complaint):
        run(cases, val_handlers=[ReleaseSaver(tmp_path, gate_for(), drafter)], **options)
    assert not list(tmp_path.iterdir())


def work(folder, gate):
    for way in ("sampler", "partition"):
        share = {"cases": simulated(101)}
        if dist.is_initialized() and way == "sampler":
            share["sampler"] = DistributedSampler(share["cases"], shuffle=False)
        elif dist.is_initialized():
            share["cases"] = partition_dataset(share["cases"], num_partitions=2, even_divisible=True)[dist.get_rank()]
        handlers = [DraftSaver(folder / way / "drafts.csv", "one"), ReleaseSaver(folder / way, gate, "one")]
        run(inferer=scored, val_handlers=handlers, **share)


def rank(number, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=number, world_size=2)
    work(folder / str(number), folder / "gate.json")
    dist.destroy_process_group()


def test_two_ranks_and_an_odd_count_equal_one_process(tmp_path):
    gate_for().save(tmp_path / "gate.json")
    torch.multiprocessing.set_forkserver_preload(["monai_conformal.handlers"])  # one import of MONAI for both ranks
    torch.multiprocessing.start_processes(rank, (tmp_path,), nprocs=2, start_method="forkserver")
    work(tmp_path / "alone", tmp_path / "gate.json")
    files = sorted(file.relative_to(tmp_path / "alone") for file in (tmp_path / "alone").glob("*/*"))
    assert len(files) == 6
    for file in files:
        assert (tmp_path / "0" / file).read_text() == (tmp_path / "alone" / file).read_text()
    assert sum(map(len, written(tmp_path / "0/sampler"))) == 101
    assert not (tmp_path / "1").exists()


def test_a_released_line_words_the_on_average_promise(tmp_path):
    handler = ReleaseSaver(tmp_path, gate_for("stream", confidence="on_average"), "one")
    run(simulated(20), inferer=scored, val_handlers=[handler])
    released, withheld = written(tmp_path)
    assert released
    assert withheld
    assert all("Averaged over calibrations, at most 20%" in line["reason"] for line in released)
