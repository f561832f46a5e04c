import numpy as np
import pytest
import SimpleITK
from pydicom import uid

from monai_conformal.dicom.slices import RefusedVolumeError
from monai_conformal.dicom.volumes import read_volume
from monai_conformal.transforms import LoadDicomVolumed
from tests.images import save
from tests.volumes import ct_series, enhanced, item, itk_volume, multiframe, phantom, saved

CORONAL = [1, 0, 0, 0, 0, -1]


def spect(path, detector, **tags):
    common = {"SOPClassUID": uid.NuclearMedicineImageStorage, "Modality": "NM", "PixelSpacing": [2, 3]}
    return save(multiframe(phantom() + 1024, DetectorInformationSequence=[item(**detector)], **common | tags), path)


@pytest.mark.parametrize("spacing", [4, -4])
def test_spect_is_placed_by_its_detector_and_the_sign_of_its_spacing(tmp_path, spacing):
    detector = {"ImageOrientationPatient": CORONAL, "ImagePositionPatient": [10, 20, 30]}
    volume = itk_volume([spect(tmp_path / "spect", detector, SpacingBetweenSlices=spacing, DetectorVector=[1] * 6)])
    assert volume.TransformIndexToPhysicalPoint((1, 2, 5)) == (10 + 3, 20 + 5 * spacing, 30 - 2 * 2)
    np.testing.assert_array_equal(SimpleITK.GetArrayViewFromImage(volume), phantom() + 1024)


def test_an_empty_detector_item_gives_way_to_the_top_of_the_header(tmp_path):
    file = spect(tmp_path / "spect", {"ImageOrientationPatient": None}, ImageOrientationPatient=CORONAL)
    assert itk_volume([file]).TransformIndexToPhysicalPoint((0, 1, 0)) == (0, 0, -2)


@pytest.mark.parametrize(
    ("vector", "reason"),
    [("AngularViewVector", "projections"), ("DetectorVector", "detectors"), ("EnergyWindowVector", "energy windows")],
)
def test_frames_that_are_not_slices_make_no_volume(tmp_path, vector, reason):
    with pytest.raises(RefusedVolumeError, match=reason):
        itk_volume([spect(tmp_path / "spect", {}, **{vector: [1, 1, 1, 2, 2, 2]})])


@pytest.mark.parametrize("syntax", [None, uid.JPEG2000Lossless, uid.JPEGLSLossless])
@pytest.mark.parametrize("high_bit", [11, 15])
def test_high_bit_and_overlay_bits_leave_hounsfield_units_as_they_are(tmp_path, syntax, high_bit):
    values = phantom((2, 40, 40))
    slices = ct_series(values)
    datasets = [enhanced(slices), *slices]
    for dataset in datasets:
        cells = dataset.pixel_array << (high_bit - 11)
        cells[..., 5:9, :] |= 1 << (14 if high_bit == 11 else 0)
        dataset.set_pixel_data(cells, "MONOCHROME2", 16)
        if syntax:
            dataset.compress(syntax)
        dataset.BitsStored, dataset.HighBit = 12, high_bit
    files = saved(datasets, tmp_path)
    for source in (files[:1], files[1:]):
        np.testing.assert_array_equal(read_volume(source).voxels, values)


def test_the_networks_input_has_a_tilted_series_as_simpleitk_places_it(tmp_path):
    values = phantom((5, 20, 30))
    files = saved(ct_series(values, step=(0, 0.7, 2), PixelSpacing=[0.5, 0.8]), tmp_path)
    image = LoadDicomVolumed("image")({"image": files})["image"]
    assert image.is_contiguous()
    np.testing.assert_array_equal(image[0], values.T)
    place = itk_volume(files).TransformIndexToPhysicalPoint((3, 2, 4))
    np.testing.assert_allclose(image.affine.numpy() @ [3, 2, 4, 1] * [-1, -1, 1, 1], [*place, 1])
    np.testing.assert_allclose(image.affine[:3, :3], [[-0.8, 0, 0], [0, -0.5, -0.7], [0, 0, 2]])
