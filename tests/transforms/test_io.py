import json

import numpy as np
import pytest
import torch
from monai.data import DataLoader, Dataset, decollate_batch
from monai.transforms import Compose, LoadImaged
from PIL import Image

from monai_conformal.dicom.pixels import load_pixels
from monai_conformal.errors import InputError
from monai_conformal.transforms.io import DicomReader, LoadDicom, LoadDicomd, ReadDemographicsd
from tests.images import radiograph, save


@pytest.mark.parametrize("read_first", [True, False])
@pytest.mark.parametrize("sexes", [["F", None, "M", ""], [None, "F", "", "M"]])
def test_each_case_of_a_batch_keeps_its_demographics(tmp_path, sexes, read_first):
    files = [save(radiograph(seed=n, PatientSex=sex), tmp_path / str(n)) for n, sex in enumerate(sexes)]
    steps = [ReadDemographicsd(), LoadDicomd("image", size=8)]
    dataset = Dataset([{"image": file} for file in files], Compose(steps if read_first else steps[::-1]))
    (batch,) = DataLoader(dataset, batch_size=4)
    told = [json.loads(case["demographics"]) for case in decollate_batch(batch)]
    assert batch["image"].shape == (4, 1, 8, 8)
    assert [(case["sex"], case["file"]) for case in told] == [
        (sex or "", str(file)) for sex, file in zip(sexes, files, strict=True)
    ]


def test_reader_and_transform_give_the_loaders_pixels(tmp_path):
    file = save(radiograph(np.arange(600).reshape(20, 30)), tmp_path / "IM1")
    expected = torch.from_numpy(load_pixels(file, channels=3))
    loaded = LoadImaged("image", reader=DicomReader(channels=3), ensure_channel_first=True)({"image": file})
    assert expected.shape == (3, 20, 30)
    assert torch.equal(loaded["image"], expected)
    assert torch.equal(LoadDicom(channels=3)(file), expected)
    assert json.loads(ReadDemographicsd()(loaded)["demographics"])["age"] == "45"


def test_a_picture_takes_its_attributes_from_the_data(tmp_path):
    Image.new("L", (4, 4)).save(file := tmp_path / "a.png")
    data = {"image": file, "sex": "M", "age": 45.0, "ethnicity": float("nan"), "site": np.int64(3)}
    told = json.loads(ReadDemographicsd(attributes="site")(data)["demographics"])
    assert [told[key] for key in ("id", "sex", "age", "ethnicity", "site")] == [str(file), "M", "45", "", "3"]


def test_the_header_wins_and_the_data_fills_its_gaps(tmp_path):
    file = save(radiograph(PatientAge=None, Manufacturer="Acme"), tmp_path / "a")
    data = ReadDemographicsd(attributes=["Manufacturer"])({"image": file, "sex": "M", "age": 70})
    told = json.loads(data["demographics"])
    assert (told["sex"], told["age"], told["Manufacturer"]) == ("F", "70", "Acme")


def test_an_image_that_does_not_tell_its_file_is_an_error():
    with pytest.raises(InputError, match="before the transform that loads the image"):
        ReadDemographicsd()({"image": torch.zeros(1, 4, 4)})


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "broken.dcm").write_bytes(b"x" * 200)
    with pytest.raises(InputError, match=r"broken\.dcm"):
        LoadDicomd("image")({"image": tmp_path / "broken.dcm"})
