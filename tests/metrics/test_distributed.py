"""Two gloo ranks and an odd count give what one process gives."""

import json
import os
import socket
from pathlib import Path

import torch
import torch.distributed as dist
from monai.data import DistributedSampler, partition_dataset
from monai.transforms import Compose, Lambdad
from torch.utils.data import BatchSampler

from monai_conformal.handlers import CalibrationSaver, GroupCoverage, GroupMaskRate, ReportSaver
from monai_conformal.transforms import ConformalDecisiond, LoadDicomd, ReadDemographicsd
from tests.evaluators import CLASSES, MASK_POLICY, POLICY, run, simulated, simulated_masks
from tests.images import radiograph, save


def share(cases, way):
    if not dist.is_initialized():
        return {"cases": cases}
    if way == "sampler":
        return {"cases": cases, "sampler": DistributedSampler(cases, shuffle=False)}
    if way == "batches":
        batches = BatchSampler(DistributedSampler(cases, shuffle=False), 16, drop_last=False)
        return {"cases": cases, "batch_sampler": batches}
    return {"cases": partition_dataset(cases, num_partitions=2, even_divisible=True)[dist.get_rank()]}


def work(folder, images):
    results = {}
    for way in ("sampler", "batches", "partition"):
        cases = simulated(61)
        if way != "partition":
            cases = [case | {"id": ""} for case in cases]
        saver = CalibrationSaver(POLICY | {"one_per_patient": False}, folder / f"{way}.json", CLASSES)
        run(val_handlers=[saver], **share(cases, way))
        decide = ConformalDecisiond(calibration=saver.calibration)
        state = run(postprocessing=decide, key_val_metric={"coverage": GroupCoverage()}, **share(cases, way))
        results[way] = [saver.calibration.id, state.metrics]
    logits = Lambdad("image", lambda image: 9 * image[0, 0, :3] - 5)
    run(
        preprocessing=Compose([ReadDemographicsd(selection={"modality": "CR"}), LoadDicomd("image"), logits]),
        postprocessing=decide,
        val_handlers=[ReportSaver(folder / "reports", saver.calibration, "model", "1")],
        **share(images, "sampler"),
    )
    saver, shared = CalibrationSaver(MASK_POLICY, folder / "masks.json"), share(simulated_masks(21), "sampler")
    run(val_handlers=[saver], **shared)
    decide = ConformalDecisiond(calibration=saver.calibration)
    state = run(postprocessing=decide, key_val_metric={"missed": GroupMaskRate()}, **shared)
    return results | {"masks": [saver.calibration.id, state.metrics]}


def rank(number, folder, images):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=number, world_size=2)
    results = work(folder / str(number), images)
    (folder / f"results{number}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def decisions(folder):
    (file,) = Path(folder, "reports").glob("*.json")
    return json.loads(file.read_text())["decisions"]


def test_two_ranks_equal_one_process(tmp_path):
    datasets = [radiograph(seed=n, StudyInstanceUID="1.1", PatientID="p") for n in range(3)]
    images = [{"image": str(save(dataset, tmp_path / f"{n}.dcm"))} for n, dataset in enumerate(datasets)]
    torch.multiprocessing.set_forkserver_preload(["monai_conformal.handlers"])  # one import of MONAI for both ranks
    torch.multiprocessing.start_processes(rank, (tmp_path, images), nprocs=2, start_method="forkserver")
    expected = work(tmp_path / "alone", images)
    for number in range(2):
        assert json.loads((tmp_path / f"results{number}.json").read_text()) == expected
    assert (tmp_path / "0/sampler.json").read_text() == (tmp_path / "alone/sampler.json").read_text()
    assert decisions(tmp_path / "0") == decisions(tmp_path / "alone")
    assert len(decisions(tmp_path / "0")) == 3
    assert not (tmp_path / "1").exists()
