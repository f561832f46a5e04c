import subprocess

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, uid
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate, generate_frames

from monai_conformal.dicom.header import UnreadableError, read_header
from monai_conformal.dicom.pixels import load_pixels
from tests.images import radiograph, save
from tests.needs import program

LOSSLESS = ["dcmconv +ti", "dcmconv +tb", "dcmconv +td", "dcmcrle", "dcmcjpeg +e1", "dcmcjpeg +el", "dcmcjpls", "j2k"]
ROWS, COLUMNS = np.mgrid[:47, :65]
RAMP = ROWS + 2 * COLUMNS + np.random.default_rng(0).integers(0, 9, ROWS.shape)
PICTURES = {
    "8-bit": (RAMP.astype(np.uint8), "MONOCHROME2", 8),
    "12-bit": ((RAMP * 20).astype(np.uint16), "MONOCHROME1", 12),
    "signed": ((RAMP * 200 - 20000).astype(np.int16), "MONOCHROME2", 16),
    "colour": (np.dstack([RAMP, 250 - RAMP, 3 * ROWS]).astype(np.uint8), "RGB", 8),
}


def encoded(folder, kind, command, **tags):
    """The plain file, and the same through an encoder."""
    dataset = radiograph(**tags)
    dataset.set_pixel_data(*PICTURES[kind])
    plain, out = save(dataset, folder / "plain"), folder / "encoded"
    if command == "j2k":
        dataset.compress(uid.JPEG2000Lossless)
        return plain, save(dataset, out)
    name, *options = command.split()
    subprocess.run([program(name), *options, plain, out], check=True, capture_output=True)
    return plain, out


def sample(name):
    return get_testdata_file(name, download=False)


@pytest.mark.parametrize("kind", PICTURES)
@pytest.mark.parametrize("command", LOSSLESS)
def test_every_lossless_syntax_gives_the_same_pixels(tmp_path, kind, command):
    plain, other = encoded(tmp_path, kind, command)
    assert read_header(other).file_meta.TransferSyntaxUID != uid.ExplicitVRLittleEndian
    np.testing.assert_array_equal(load_pixels(other), load_pixels(plain))


@pytest.mark.parametrize(
    ("kind", "command"),
    [
        ("8-bit", "dcmcjpeg +eb"),
        ("8-bit", "dcmcjpeg +ee"),
        ("12-bit", "dcmcjpeg +eb"),
        ("12-bit", "dcmcjpeg +ee"),
        ("12-bit", "dcmcjpls +en"),
        ("colour", "dcmcjpeg +eb"),
        ("colour", "dcmcjpeg +eb +cr"),
        ("colour", "dcmcjpeg +ee"),
        ("colour", "dcmcjpls +en"),
    ],
)
def test_lossy_syntaxes_come_close(tmp_path, kind, command):
    plain, other = encoded(tmp_path, kind, command, SOPClassUID=uid.SecondaryCaptureImageStorage)
    assert np.abs(load_pixels(other) - load_pixels(plain)).mean() < 0.02


@pytest.mark.parametrize(
    ("one", "other", "tolerance"),
    [
        ("MR_small.dcm", "MR_small_jp2klossless.dcm", 0),
        ("MR_small.dcm", "MR_small_jpeg_ls_lossless.dcm", 0),
        ("MR_small.dcm", "MR_small_padded.dcm", 0),
        ("693_UNCR.dcm", "693_J2KR.dcm", 0),
        ("US1_UNCR.dcm", "US1_J2KR.dcm", 0),
        ("color-px.dcm", "color-pl.dcm", 0),
        ("OBXXXX1A.dcm", "OBXXXX1A_rle.dcm", 0),
        ("OBXXXX1A.dcm", "OBXXXX1A_expb.dcm", 0),
        ("gdcm-US-ALOKA-16.dcm", "gdcm-US-ALOKA-16_big.dcm", 0),
        ("SC_rgb.dcm", "SC_rgb_16bit.dcm", 0),
        ("SC_rgb.dcm", "SC_rgb_jpeg_gdcm.dcm", 0),
        ("SC_rgb.dcm", "SC_ybr_full_422_uncompressed.dcm", 0.01),
        ("SC_rgb.dcm", "SC_rgb_dcmtk_+eb+cy+np.dcm", 0.05),
        ("JPEG-LL.dcm", "JPEG-lossy.dcm", 0.03),
    ],
)
def test_other_encoders_files(one, other, tolerance):
    assert np.abs(load_pixels(sample(one)) - load_pixels(sample(other))).mean() <= tolerance


@pytest.mark.parametrize("command", ["dcmcjpeg", "dcmcjpeg +eb", "dcmcjpeg +ee", "dcmcjpls", "dcmcrle", "j2k"])
def test_a_frame_that_is_cut_short_is_refused(tmp_path, command):
    with pytest.raises(UnreadableError, match="damaged"):
        load_pixels(with_frame(encoded(tmp_path, "12-bit", command)[1], lambda frame: frame[: len(frame) // 2]))


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda frame: frame[:2] + b"junk" + frame[2:], id="on which GDCM aborts"),
        pytest.param(lambda frame: frame[:500] + frame[900:], id="of which GDCM only warns"),
    ],
)
def test_damaged_lossless_jpeg_is_refused(tmp_path, damage):
    with pytest.raises(UnreadableError, match="damaged"):
        load_pixels(with_frame(encoded(tmp_path, "12-bit", "dcmcjpeg")[1], damage))


def with_frame(path, change):
    dataset = dcmread(path)
    dataset.PixelData = encapsulate([change(next(generate_frames(dataset.PixelData, number_of_frames=1)))])
    return save(dataset, path)


def test_five_frames_of_three_by_four_are_not_taken_for_a_colour_image():
    with pytest.raises(UnreadableError, match="has 5 frames"):
        load_pixels(radiograph(np.arange(60).reshape(5, 3, 4)))


def test_an_oversized_image_is_refused_before_it_is_decoded():
    with pytest.raises(UnreadableError, match="over the limit"):
        load_pixels(radiograph(Rows=60000, Columns=60000))


def test_video_is_refused_by_name():
    dataset = radiograph()
    dataset.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    with pytest.raises(UnreadableError, match="MPEG2"):
        load_pixels(dataset)


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PICTURES["colour"][0])).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_allclose(load_pixels(tmp_path / "turned.png"), PICTURES["colour"][0].transpose(2, 0, 1) / 255)
