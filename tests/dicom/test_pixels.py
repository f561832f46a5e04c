import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import Dataset, dcmread
from pydicom.data import get_testdata_file
from pydicom.pixels import apply_modality_lut, apply_voi_lut

from monai_conformal.dicom.pixels import is_blank, load_pixels, load_preview
from monai_conformal.errors import InputError
from tests.images import radiograph, save

ROWS, COLUMNS = np.mgrid[:90, :130]
PICTURE = ROWS + COLUMNS + np.random.default_rng(0).integers(0, 30, ROWS.shape)
SIZES = pytest.mark.parametrize("size", [None, 16, (200, 20)])


def stored(pixels, photometric="MONOCHROME2", dtype=np.uint16, **tags):
    dataset = radiograph(**tags)
    dataset.set_pixel_data(pixels.astype(dtype), photometric, 8 * np.dtype(dtype).itemsize)
    return dataset


def stretched(values):
    low, high = np.percentile(values, [0.5, 99.5], method="nearest")
    return ((values - low) / (high - low)).clip(0, 1)


def lut(first, data):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [len(data), first, 16])
    item.add_new("LUTData", "OW", data.astype("<u2").tobytes())
    return [item]


@SIZES
@pytest.mark.parametrize(
    "dataset",
    [
        pytest.param(stored(PICTURE, dtype=np.uint8), id="8-bit"),
        pytest.param(stored(PICTURE * 257), id="16-bit"),
        pytest.param(stored(4095 - PICTURE * 16, "MONOCHROME1"), id="MONOCHROME1"),
        pytest.param(stored(255 - PICTURE, "MONOCHROME1", PresentationLUTShape="INVERSE"), id="inverted once"),
        pytest.param(stored(PICTURE - 1000, dtype=np.int16), id="signed"),
        pytest.param(stored(PICTURE * 4 + 7, RescaleSlope="0.25", RescaleIntercept="-1024"), id="rescaled"),
        pytest.param(stored(255 - PICTURE, RescaleSlope="-1", RescaleIntercept="255"), id="negative slope"),
        pytest.param(stored(PICTURE, RescaleSlope="", RescaleIntercept=""), id="empty slope"),
        pytest.param(stored(PICTURE, WindowCenter=["40", "9"], WindowWidth=["10", "9"]), id="window"),
        pytest.param(stored(np.dstack([PICTURE] * 3), "RGB", np.uint8), id="grey as RGB"),
    ],
)
def test_one_picture_however_it_is_stored_equals_its_png(tmp_path, dataset, size):
    Image.fromarray(PICTURE.astype(np.uint8)).save(tmp_path / "picture.png")
    expected = load_pixels(tmp_path / "picture.png", size, 1)
    np.testing.assert_array_equal(load_pixels(save(dataset, tmp_path / "image"), size, 1), expected)


@given(st.integers(1, 100), st.integers(-30000, 5000), st.booleans(), st.integers(1, 70))
def test_no_shift_scale_or_polarity_changes_a_bit(scale, shift, inverted, size):
    values = PICTURE * scale + shift
    dataset = stored(-values if inverted else values, f"MONOCHROME{2 - inverted}", np.int16)
    np.testing.assert_array_equal(load_pixels(dataset, size), load_pixels(stored(PICTURE), size))


def test_rows_come_before_columns_and_grey_is_stretched():
    pixels = load_pixels(stored(PICTURE), channels=3)
    assert (pixels.shape, pixels.dtype) == ((3, 90, 130), np.float32)
    np.testing.assert_allclose(pixels[2], stretched(PICTURE), atol=0.01)


@SIZES
def test_colour_equals_its_png_and_keeps_its_scale(tmp_path, size):
    colour = np.dstack([PICTURE, PICTURE // 2, np.full_like(PICTURE, 51)]).astype(np.uint8)
    Image.fromarray(colour).save(tmp_path / "picture.png")
    pixels = load_pixels(stored(colour, "RGB", np.uint8), size)
    np.testing.assert_array_equal(pixels, load_pixels(tmp_path / "picture.png", size))
    np.testing.assert_allclose(pixels[2], 0.2, atol=1e-6)


@pytest.mark.parametrize(
    "tags",
    [
        {"ModalityLUTSequence": lut(20, np.arange(200) ** 2)},
        {"VOILUTSequence": lut(100, np.arange(500) ** 1.5), "RescaleSlope": "2", "RescaleIntercept": "80"},
        {"VOILUTFunction": "SIGMOID", "WindowCenter": "100", "WindowWidth": "120"},
    ],
)
def test_curves_are_applied_as_pydicom_does(tmp_path, tags):
    dataset = dcmread(save(stored(PICTURE, **tags), tmp_path / "image"))
    shown = apply_voi_lut(apply_modality_lut(dataset.pixel_array, dataset).astype(int), dataset).astype(float)
    np.testing.assert_allclose(load_pixels(dataset)[0], stretched(shown), atol=0.01)
    assert np.abs(stretched(shown) - stretched(PICTURE)).max() > 0.1


@pytest.mark.parametrize("inverted", [False, True])
def test_padding_is_black_and_takes_no_contrast(inverted):
    margin = COLUMNS < 20
    dataset = stored(np.where(margin, 4000, 255 - PICTURE if inverted else PICTURE), f"MONOCHROME{2 - inverted}")
    dataset.add_new("PixelPaddingValue", "US", 4000)
    expected = np.where(margin, PICTURE[~margin].min(), PICTURE)
    np.testing.assert_array_equal(load_pixels(dataset), load_pixels(stored(expected)))


def test_a_real_monochrome1_radiograph_has_dark_lungs():
    pixels = load_pixels(get_testdata_file("RG1_UNCR.dcm", download=False), 100)
    assert pixels[0, 25:40, 25:38].mean() + 0.2 < pixels[0, 60:80, 45:55].mean()
    assert not is_blank(pixels)


@pytest.mark.parametrize(
    "pixels",
    [
        pytest.param(np.zeros((256, 256)), id="black"),
        pytest.param(np.full((256, 256), 4095), id="white"),
        pytest.param(np.pad(np.full((25, 25), 4000), ((5, 226), (5, 226))), id="only a label"),
        pytest.param(np.random.default_rng(0).integers(100, 120, (256, 256)), id="noise"),
    ],
)
def test_blank_images(pixels):
    assert is_blank(load_pixels(radiograph(pixels), 224))


@pytest.mark.parametrize("arguments", [{"size": 0}, {"size": (1, 2, 3)}, {"channels": 2}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        load_pixels(radiograph(), **arguments)


@pytest.mark.parametrize("side", [40, 700, 1300])
@pytest.mark.parametrize("shown", ["MONOCHROME1", "MONOCHROME2"])
def test_a_preview_shows_what_the_loader_gives(tmp_path, side, shown):
    rows, columns = np.mgrid[:side, :side] / side
    file = save(radiograph(2000 + 1900 * np.sin(5 * rows) * columns, PhotometricInterpretation=shown), tmp_path / "a")
    assert np.abs(load_preview(file, (300, 300)) - 255 * load_pixels(file, 300)[0]).max() < 4
