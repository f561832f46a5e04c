"""A real CT goes through Orthanc to the node, and its masks come back."""

from io import BytesIO
from zipfile import ZipFile

import highdicom
import nibabel
import numpy as np
import pytest
from pydicom import dcmread, uid
from scipy.spatial.transform import Rotation

from monai_conformal import read_sr
from monai_conformal.node.config import NodeConfig
from monai_conformal.node.service import running_node
from monai_conformal.node.store.schema import arrivals, deliveries
from monai_conformal.node.work.scorer import open_scorers
from tests.mask_bundles import LOAD, WINDOW, saved_mask, step
from tests.needs import shared
from tests.node.orthanc import PASSWORD, USER, orthanc
from tests.node.peers import eventually, free_port, rows
from tests.node.segmenting import segmenting_entry
from tests.reports.examples import assert_valid

# Those of the model zoo's spleen bundle, on a coarser grid.
SPLEEN = {
    "before": [*LOAD, step("Orientationd", axcodes="RAS", labels=None), step("Spacingd", pixdim=[2, 2, 4]), WINDOW],
    "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [48, 48, 32], "overlap": 0.25},
}
# What each copy does to the patient's axes, and to the length of a step along a column, a row and the stack.
COPIES = {
    "real": (np.eye(3), (1, 1, 1)),
    "flipped": (np.diag([-1.0, 1, -1]), (1, 1, 1)),
    "oblique": (Rotation.from_euler("xyz", [12, -20, 25], degrees=True).as_matrix(), (1, 1, 1)),
    "anisotropic": (np.eye(3), (0.7, 1.2, 1.5)),
}


def series(name, folder):
    """Its files, in the order of their positions along the normal. A copy has the middle ten slices."""
    with ZipFile(shared("data/dicom_series/sarcoma_STS_019.zip")) as archive:
        slices = [dcmread(BytesIO(archive.read(one))) for one in archive.namelist() if "/CT/image/0" in one]
    slices.sort(key=lambda one: one.ImagePositionPatient[2])
    (turn, stretch), slices = COPIES[name], slices if name == "real" else slices[18:28]
    for one in slices if name != "real" else ():
        one.ImageOrientationPatient = (
            (np.reshape(one.ImageOrientationPatient, (2, 3)) @ turn.T).round(8).ravel().tolist()
        )
        one.ImagePositionPatient = (turn @ np.multiply(one.ImagePositionPatient, stretch)).round(5).tolist()
        one.PixelSpacing = np.multiply(one.PixelSpacing, stretch[1::-1]).round(6).tolist()
        for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "FrameOfReferenceUID"):
            one[keyword].value = uid.generate_uid(entropy_srcs=[name, one[keyword].value])
    folder.mkdir()
    for number, one in enumerate(slices):
        one.save_as(folder / f"{number:02}.dcm", enforce_file_format=True)
    return sorted(folder.iterdir())


def as_nifti(files):
    """What such a bundle reads. From DICOM, MONAI may resample an oblique volume to a grid that lies a little apart."""
    slices, path = [*map(dcmread, files)], files[0].parent.with_suffix(".nii")
    first, start = slices[0], np.array(slices[0].ImagePositionPatient)
    in_plane = np.reshape(first.ImageOrientationPatient, (2, 3)).T * first.PixelSpacing[::-1]
    across = (slices[-1].ImagePositionPatient - start) / (len(slices) - 1)
    affine = np.diag([-1, -1, 1, 1]) @ np.vstack([np.column_stack([in_plane, across, start]), [0, 0, 0, 1]])
    values = np.array([one.pixel_array * one.RescaleSlope + one.RescaleIntercept for one in slices], np.float32)
    nibabel.save(nibabel.Nifti1Image(values.T, affine), path)
    return path


def test_the_seg_that_comes_back_equals_the_mask_that_the_bundle_saves(tmp_path, monkeypatch):
    sent = {name: series(name, tmp_path / name) for name in COPIES}
    entry, dicom_port, http_port = segmenting_entry(tmp_path / "bundle", **SPLEEN), free_port(), free_port()
    monkeypatch.setenv("ORTHANC_PASSWORD", PASSWORD)
    login = {"user": USER, "secret_variable": "ORTHANC_PASSWORD"}
    destinations = [
        {"ae_title": "ORTHANC", "host": "127.0.0.1", "port": dicom_port},
        {"url": f"http://127.0.0.1:{http_port}/dicom-web", "credentials": login},
    ]
    keys = {"listen": {"port": 0}, "quiet_seconds": 0.2, "models": [entry], "destinations": destinations}
    config = NodeConfig(storage=tmp_path / "node", **keys)

    with (
        running_node(config, open_scorers(config.models)) as node,
        orthanc(tmp_path / "orthanc", dicom_port, http_port, node.port) as pacs,
    ):
        studies = {
            name: [pacs.post("/instances", content=file.read_bytes()).json()["ParentStudy"] for file in files][-1]
            for name, files in sent.items()
        }
        masks = {name: saved_mask(tmp_path / "bundle", [as_nifti(sent[name])]) for name in COPIES}
        count = sum(map(len, sent.values()))
        eventually(lambda: len(rows(node.ledger, arrivals, "uid")) == count and node.is_idle())
        assert rows(node.ledger, deliveries, "state") == [("sent",)] * 24
        for name, study in studies.items():
            held = pacs.get(f"/studies/{study}/series").json()
            ours = {one["MainDicomTags"]["Modality"]: one["Instances"][0] for one in held}
            paths = {}
            for kind, modality in (("seg", "SEG"), ("sr", "SR"), ("picture", "OT")):
                paths[kind] = tmp_path / f"{name}.{kind}.dcm"
                paths[kind].write_bytes(pacs.get(f"/instances/{ours[modality]}/file").content)
            assert_valid(paths)
            slices, seg = [*map(dcmread, sent[name])], highdicom.seg.segread(paths["seg"])
            uids = [one.SOPInstanceUID for one in slices]
            body, spot, *possible = seg.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True).T
            assert min(body.sum(), spot.sum()) > 100
            assert np.array_equal(body + 2 * spot, masks[name])
            assert (np.array(possible) >= [body, spot]).all()
            assert seg.FrameOfReferenceUID == slices[0].FrameOfReferenceUID
            step = np.linalg.norm(np.subtract(*(one.ImagePositionPatient for one in slices[:2])))
            said = read_sr(dcmread(paths["sr"]))["structures"]["spot"]
            assert said["seg"] == seg.SOPInstanceUID
            assert said["size"] == pytest.approx(spot.sum() * step * np.prod(slices[0].PixelSpacing) / 1000, rel=0.01)

            routed_back = pacs.post("/modalities/conformal/store", json=[ours["SEG"]]).json()
            assert routed_back["FailedInstancesCount"] == 0
        assert len(rows(node.ledger, arrivals, "uid")) == count
