"""CT series, mammograms, and calibrated bundles that read them."""

import json

import numpy as np
import SimpleITK
import torch
from pydicom import Dataset, uid

from monai_conformal.dicom.slices import LPS_TO_RAS
from monai_conformal.dicom.volumes import read_volume
from tests.images import radiograph, save
from tests.tiny_bundle import CHEST, INFERENCE, calibrated

AXIAL = (1, 0, 0, 0, 1, 0)
VIEWS = ["L CC", "R CC", "L MLO", "R MLO"]


def phantom(shape=(6, 24, 32), seed=0):
    """Hounsfield units as (slices, rows, columns): a body in air, with a dense spot off centre."""
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij")
    body = np.where(x**2 + y**2 < 0.8, 40 + 100 * z, -1000) + 700 * ((x - 0.3) ** 2 + (y + 0.3) ** 2 < 0.06)
    return (body + np.random.default_rng(seed).integers(0, 30, shape)).astype(int)


def ct_series(values=None, series="1.2.3.1", orientation=AXIAL, step=(0, 0, 2.5), **tags):
    """A dataset per slice. Rows are 0.5 mm apart and columns 0.75 mm, and each slice has its own intercept."""
    common = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ViewPosition": None,
        "PatientOrientation": None,
        "StudyInstanceUID": "1.2.3",
        "SeriesInstanceUID": series,
        "ImageOrientationPatient": [round(value, 6) for value in orientation],
        "PixelSpacing": [0.5, 0.75],
        "RescaleSlope": 1,
    }
    return [
        radiograph(
            plane + 1024 + index,
            **common
            | {
                "SOPInstanceUID": f"{series}.{index + 1}",
                "RescaleIntercept": -1024 - index,
                "ImagePositionPatient": (np.array([-10, 20, 30]) + index * np.array(step)).round(4).tolist(),
            }
            | tags,
        )
        for index, plane in enumerate(phantom() if values is None else values)
    ]


def item(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def multiframe(frames, **tags):
    dataset = radiograph(**{"SOPClassUID": uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage} | tags)
    dataset.set_pixel_data(np.asarray(frames, np.uint16), "MONOCHROME2", 12, generate_instance_uid=False)
    return dataset


def enhanced(slices):
    """The same slices as one Enhanced CT object."""
    first = slices[0]
    dataset = multiframe([one.pixel_array for one in slices], SOPClassUID=uid.EnhancedCTImageStorage, Modality="CT")
    dataset.SharedFunctionalGroupsSequence = [
        item(
            PlaneOrientationSequence=[item(ImageOrientationPatient=first.ImageOrientationPatient)],
            PixelMeasuresSequence=[item(PixelSpacing=first.PixelSpacing)],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=one.ImagePositionPatient)],
            PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=one.RescaleIntercept)],
        )
        for one in slices
    ]
    return dataset


def mammogram(name, seed=0, **tags):
    side, view = name.split()
    common = {"Modality": "MG", "StudyInstanceUID": "1.2.3", "PatientID": "P0", "PatientName": "Case^0"}
    return radiograph(seed=seed, **common | {"ImageLaterality": side, "ViewPosition": view} | tags)


def saved(datasets, folder):
    return [save(dataset, folder / f"{dataset.SOPInstanceUID}.dcm") for dataset in datasets]


def make_volume_bundle(folder):
    steps = [
        {"_target_": "monai_conformal.transforms.LoadDicomVolumed"},
        {"_target_": "Orientationd", "axcodes": "RAS", "labels": None},
        {"_target_": "Spacingd", "pixdim": [1, 1, 2]},
        {"_target_": "ScaleIntensityRanged", "a_min": -1000, "a_max": 1000, "b_min": 0, "b_max": 1},
        {"_target_": "Resized", "spatial_size": [4, 4, 4]},
    ]
    return _bundle(folder, {"kind": "volume", "min_slices": 3}, "CT", steps)


def make_views_bundle(folder, names=VIEWS):
    views = [{"name": name, "laterality": name.split()[0], "view": name.split()[1]} for name in names]
    steps = [{"_target_": "monai_conformal.transforms.LoadDicomd", "size": [8, 8], "channels": 1}]
    return _bundle(folder, {"kind": "views", "views": views}, "MG", steps, inputs=256)


def _bundle(folder, wanted, modality, steps, inputs=64):
    """The network leans so far to "no finding" that every finding of a whole case is ruled out."""
    for part in ("configs", "models"):
        (folder / part).mkdir(parents=True)
    metadata = json.loads((CHEST / "configs/metadata.json").read_text()) | {"name": wanted["kind"]}
    metadata["conformal"] |= {"input": wanted, "selection": {"modality": modality}}
    (folder / "configs/metadata.json").write_text(json.dumps(metadata))
    config = INFERENCE | {
        "preprocessing": {"_target_": "Compose", "transforms": [step | {"keys": "image"} for step in steps]},
        "network_def": INFERENCE["network_def"] | {"in_channels": inputs},
    }
    (folder / "configs/inference.json").write_text(json.dumps(config))
    random = np.random.default_rng(0)
    state = {"output.weight": random.normal(0, 0.1, (5, inputs)), "output.bias": [0, 0, 0, 0, 15]}
    torch.save({name: torch.tensor(value).float() for name, value in state.items()}, folder / "models/model.pt")
    return calibrated(folder, 2 * random.normal(size=(1600, 5)), random)


def itk_volume(files):
    """What `read_volume` gives, as a SimpleITK image."""
    voxels, affine = read_volume(files)
    volume, in_lps = SimpleITK.GetImageFromArray(voxels), LPS_TO_RAS @ affine
    steps, origin = in_lps[:3, :3], in_lps[:3, 3]
    spacing = np.linalg.norm(steps, axis=0)
    volume.SetOrigin(origin.tolist())
    volume.SetSpacing(spacing.tolist())
    volume.SetDirection((steps / spacing).ravel().tolist())
    return volume
