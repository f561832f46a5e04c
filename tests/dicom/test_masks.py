"""A true mask lands on the voxels that it was drawn on, or is refused by name. highdicom and nibabel write them."""

from itertools import permutations

import highdicom
import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from scipy.spatial.transform import Rotation

from monai_conformal.dicom.masks import read_mask
from monai_conformal.dicom.volumes import read_volume
from monai_conformal.errors import InputError
from monai_conformal.tasks import as_policy
from tests.images import cut, radiograph, save
from tests.volumes import ct_series, enhanced, phantom, saved

OBLIQUE = Rotation.from_euler("xyz", [20, -35, 110], degrees=True).as_matrix()
LABELS = np.zeros((13, 9, 6), np.uint8)  # columns, rows, slices; a frame's bits end inside a byte
LABELS[2:7, 1:4, 1:3], LABELS[2, 1, 1], LABELS[8:11, 5:7, 4] = 1, 0, 2
PLANE = LABELS.max(axis=2)


def policy(*classes):
    return as_policy({"task": "segmentation", "alpha": 0.1, "classes": list(classes or ("liver", "spleen"))})


def series(**tags):
    tags = {"FrameOfReferenceUID": "1.2.3.9", "SliceThickness": 2.5} | tags
    plane = {"orientation": OBLIQUE[:, :2].T.ravel(), "step": 2.5 * OBLIQUE[:, 2]}
    return ct_series(phantom(LABELS.shape[::-1]), **plane | tags)


@pytest.fixture(scope="module")
def ct(tmp_path_factory):
    files = saved(series(), tmp_path_factory.mktemp("ct"))
    return files, read_volume(files).affine


def nifti(path, values, affine):
    nibabel.save(nibabel.Nifti1Image(values, affine), path)
    return path


def seg(sources, labels=LABELS, names=("Liver", "Spleen"), kind="BINARY", code=codes.SCT.Tissue, **options):
    described = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Organ, code, "MANUAL")
        for number, name in enumerate(names, 1)
    ]
    uids = (uid.generate_uid(), 2, uid.generate_uid(), 1)
    return highdicom.seg.Segmentation(sources, labels.T.copy(), kind, described, *uids, "a", "b", "1", "1", **options)


def as_map(masks):
    assert all(mask.dtype == bool for mask in masks)
    return sum(value * mask for value, mask in enumerate(masks, 1))


def refused(file, images, words, rules=None):
    with pytest.raises(InputError, match=words) as caught:
        read_mask(file, images, rules or policy())
    assert str(file) in str(caught.value)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.sampled_from(list(permutations(range(3)))), st.tuples(*[st.sampled_from([1, -1])] * 3), st.booleans())
def test_a_nifti_is_matched_by_position_however_it_is_stored(ct, tmp_path_factory, axes, signs, is_cropped):
    files, affine = ct
    image = nibabel.Nifti1Image(LABELS.astype(np.float32), affine)
    image = (image.slicer[2:11, 1:7, 1:5] if is_cropped else image).as_reoriented(np.column_stack([axes, signs]))
    nibabel.save(image, file := tmp_path_factory.mktemp("mask") / "mask.nii.gz")
    assert np.array_equal(as_map(read_mask(file, files[::-1], policy())), LABELS)


@pytest.mark.parametrize(
    ("change", "values", "words"),
    [
        (nibabel.affines.from_matvec(np.eye(3), [0.5, 0, 0]), LABELS, "offset from the image's by 0.50"),
        (nibabel.affines.from_matvec(np.eye(3), [0, 0, 1]), LABELS, "reaches outside the image by 1 voxel"),
        (np.diag([1.05, 1, 1, 1]), LABELS, "spacing or direction"),
        (np.diag([2, 2, 1, 1]), LABELS[::2, ::2], "spacing or direction"),
        (np.eye(4), LABELS[:-1], "starts at the image's corner"),
        (nibabel.affines.from_matvec(np.eye(3), [1, 1, 1]), 0 * LABELS[2:, 2:, 2:], "empty and covers only a part"),
        (np.eye(4), np.stack([LABELS] * 2, -1), "not one label map"),
        (np.eye(4), LABELS * 3, "3"),
        (np.eye(4), LABELS * 0.5, "0.5"),
        (np.eye(4), np.where(LABELS, LABELS, np.nan), "nan"),
    ],
)
def test_a_nifti_that_does_not_fit_is_refused(ct, tmp_path, change, values, words):
    refused(nifti(tmp_path / "mask.nii", values, ct[1] @ change), ct[0], words)


def test_a_nifti_image_takes_a_nifti_or_a_seg(ct, tmp_path):
    image = nibabel.Nifti1Image(LABELS, ct[1]).as_reoriented([[1, -1], [2, 1], [0, 1]])
    nibabel.save(image, source := tmp_path / "image.nii")
    for file in (nifti(tmp_path / "mask.nii", LABELS, ct[1]), save(seg(series()), tmp_path / "seg")):
        assert np.array_equal(as_map(read_mask(file, [source], policy())), image.dataobj)
    refused(nifti(tmp_path / "nowhere.nii", LABELS, None), [source], "mask has no position")


@pytest.mark.parametrize(
    ("kind", "syntax"),
    [
        ("BINARY", uid.ExplicitVRLittleEndian),
        ("BINARY", uid.JPEG2000Lossless),
        ("FRACTIONAL", uid.JPEG2000Lossless),
        ("LABELMAP", uid.ImplicitVRLittleEndian),
        ("LABELMAP", uid.JPEGLSLossless),
    ],
)
def test_each_kind_of_seg_fits_a_series_and_its_multiframe_file(tmp_path, kind, syntax):
    labels = np.pad(LABELS, [(0, 20), (0, 24), (0, 0)])  # the encoder of JPEG 2000 needs 32 pixels
    slices = ct_series(phantom(labels.shape[::-1]), FrameOfReferenceUID="1.2.3.9", SliceThickness=2.5)
    written = seg(slices, labels, ("Spleen", "LIVER"), kind, transfer_syntax_uid=syntax)
    assert written.NumberOfFrames == 3  # the empty ones are left out
    whole = enhanced(slices)
    whole.PatientID = written.PatientID
    for images in (saved(slices, tmp_path), saved([whole], tmp_path)):
        liver, spleen = read_mask(save(written, tmp_path / "seg.dcm"), images, policy())
        assert np.array_equal(as_map([spleen, liver]), labels)


def test_a_fraction_counts_from_a_half(ct, tmp_path):
    fractions = np.choose(LABELS, [0.1, 0.6, 0.4]).astype(np.float32)
    file = save(seg(series(), fractions, ["liver"], "FRACTIONAL"), tmp_path / "seg")
    assert np.array_equal(as_map(read_mask(file, ct[0], policy())), LABELS == 1)


def test_segments_are_told_by_label_title_or_code(ct, tmp_path):
    def read(names, *classes, **options):
        file = save(seg(series(), np.minimum(LABELS, len(names)), names, **options), tmp_path / "seg")
        return as_map(read_mask(file, ct[0], policy(*classes)))

    assert np.array_equal(read(["Left kidney", "Milz"], "left_kidney", {"name": "b", "title": "milz"}), LABELS)
    assert np.array_equal(read(["liver", "liver (possible)"]), LABELS == 1)
    liver = {"name": "a", "code": {"scheme": "SCT", "value": "10200004", "meaning": "Liver"}}
    assert np.array_equal(read(["Segment_1"], liver, code=Code("T-62000", "SRT", "Liver")), LABELS > 0)
    with pytest.raises(InputError, match="'Segment_1', is several of"):
        read(["Segment_1"], liver, liver | {"name": "b"}, code=codes.SCT.Liver)
    with pytest.raises(InputError, match="seg: segment 2, 'Aorta', is none of"):
        read(["Liver", "Aorta"])


def test_a_structure_takes_in_the_segments_that_it_includes(ct, tmp_path):
    rules = policy({"name": "liver", "values": [1, 2]}, {"name": "spleen", "values": [2]})
    for file in (save(seg(series()), tmp_path / "seg"), nifti(tmp_path / "mask.nii", LABELS, ct[1])):
        assert np.array_equal(list(read_mask(file, ct[0], rules)), [LABELS > 0, LABELS == 2])


def test_a_seg_of_other_images_is_refused(ct, tmp_path):
    for other, words in (
        (series(PatientID="other"), "another patient's"),
        (series(series="1.2.4", FrameOfReferenceUID="1.2.5"), "another frame of reference"),
        (series(step=2 * OBLIQUE[:, 2]), "offset from the image's"),
        (series(PixelSpacing=[0.75, 0.5]), "spacing or direction"),
    ):
        refused(save(seg(other), tmp_path / "seg"), ct[0], words)
    refused(save(seg(series()), tmp_path / "seg"), ct[0][:3], "reaches outside")
    for same in (series(series="1.2.4"), series(FrameOfReferenceUID="1.2.5")):  # an export renewed some UIDs
        assert np.array_equal(as_map(read_mask(save(seg(same), tmp_path / "seg"), ct[0], policy())), LABELS)


def test_a_radiograph_takes_a_png_or_the_seg_that_cites_it(tmp_path):
    film, other = (radiograph(PLANE.T) for _ in range(2))
    images = [save(film, tmp_path / "film")]
    Image.fromarray(PLANE.T).save(tmp_path / "mask.png")
    as_itk_saves_it = nifti(tmp_path / "mask.nii", PLANE, np.diag([-1, -1, 1, 1]))
    for file in (tmp_path / "mask.png", save(seg([film], PLANE), tmp_path / "seg"), as_itk_saves_it):
        assert np.array_equal(as_map(read_mask(file, images, policy())), PLANE)
    refused(save(seg([other], PLANE), tmp_path / "seg"), images, "another image")
    refused(nifti(tmp_path / "mask.nii", PLANE, np.eye(4)), images, "image has no position")


def with_palette(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", PLANE.shape).save(tmp_path / "photo.jpg")
    return [tmp_path / "photo.jpg"]


def test_pngs_as_tools_save_them(tmp_path, photo):
    grey, white = Image.fromarray(PLANE.T), Image.fromarray(PLANE.T > 0)
    for image, rules, expected in (
        *((grey.convert(mode), policy(), PLANE) for mode in ("L", "RGB", "RGBA", "LA", "I;16", "P")),
        *((white.convert(mode), policy("lesion"), PLANE > 0) for mode in ("1", "L", "RGB", "P")),
        (with_palette(PLANE.T, [[0, 0, 0], [128, 0, 0], [0, 128, 0]]), policy(), PLANE),
        (with_palette(PLANE.T, [[0] * 3, [128] * 3, [255] * 3]), policy(), PLANE),
        (with_palette(PLANE.T == 0, [[255] * 3, [0] * 3]), policy("lesion"), PLANE > 0),
    ):
        image.save(tmp_path / "mask.png")
        assert np.array_equal(as_map(read_mask(tmp_path / "mask.png", photo, rules)), expected), image.mode


def test_pngs_that_leave_a_doubt_are_refused(ct, tmp_path, photo):
    file, none = tmp_path / "mask.png", 0 * PLANE.T
    for image, words in (
        (Image.fromarray(PLANE), "9 × 13 pixels, and the image 13 × 9"),
        (Image.fromarray(PLANE.T > 0).convert("L"), "255"),
        (Image.fromarray(np.dstack([PLANE.T, none, none])), "colours or transparency"),
        (Image.fromarray(np.dstack([none, none, none, PLANE.T])), "colours or transparency"),
        (with_palette(PLANE.T == 0, [[255, 0, 0], [0, 0, 0]]), "colours or transparency"),
    ):
        image.save(file)
        refused(file, photo, words)
    Image.fromarray(PLANE.T).save(file)
    refused(file, ct[0], "a PNG has no position")
    upside_down = Image.Exif()
    upside_down[0x0112] = 3
    Image.new("RGB", PLANE.shape).save(photo[0], exif=upside_down)
    refused(file, photo, "EXIF orientation")


def test_what_is_no_mask_is_named(ct, tmp_path, photo):
    (tmp_path / "mask.nrrd").write_text("NRRD0004")
    contours = save(radiograph(SOPClassUID=uid.RTStructureSetStorage), tmp_path / "contours")
    for file, words in (
        (contours, "RTSTRUCT.*plastimatch convert"),
        (ct[0][0], "not a SEG"),
        (photo[0], "is a JPEG"),
        (tmp_path / "mask.nrrd", "not a NIfTI, PNG or DICOM SEG"),
        (tmp_path / "missing.png", "No such file"),
        (cut(nifti(tmp_path / "mask.nii", LABELS, ct[1])), "damaged"),
        (cut(save(seg(series()), tmp_path / "seg"), -10), "damaged"),
    ):
        refused(file, ct[0], words)
