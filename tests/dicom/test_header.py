import os

import pytest
from pydicom import dcmwrite, uid

from monai_conformal.dicom import header as module
from monai_conformal.dicom.header import NotDicomError, UnreadableError, find_files, peek_header, read_header
from monai_conformal.dicom.pixels import load_pixels
from monai_conformal.errors import InputError
from tests.images import cut, radiograph, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


def test_files_are_found_at_any_depth_and_a_loop_of_links_ends(tmp_path):
    files = [save(radiograph(), tmp_path / name) for name in ("a/b/IM1", "a/c.IMA", "d.dcm")]
    (tmp_path / "a/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert find_files(tmp_path) == files


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(InputError, match="nowhere: No such file"):
        find_files(tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("notes.txt", b"text" * 100, NotDicomError),
        ("empty", b"", NotDicomError),
        ("._a.dcm", b"\x00\x05\x16\x07" + bytes(200), NotDicomError),
        ("empty.dcm", b"", UnreadableError),
        ("text.DCM", b"text" * 100, UnreadableError),
        ("IM1", bytes(128) + b"DICM" + b"\xff" * 100, UnreadableError),
    ],
)
def test_damaged_files_are_told_from_other_files(tmp_path, name, content, error):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(error, match=name):
        read_header(tmp_path / name)


@pytest.mark.parametrize("compressed", [False, True])
def test_a_file_cut_anywhere_is_unreadable_but_tells_its_study_if_it_can(tmp_path, compressed):
    dataset = radiograph([[1, 2], [3, 4]])
    if compressed:
        dataset.compress(uid.RLELossless)
    whole = save(dataset, tmp_path / "image").read_bytes()
    study_ends = whole.index(dataset.StudyInstanceUID.encode()) + len(dataset.StudyInstanceUID)
    for length in range(132, len(whole)):
        (tmp_path / "image").write_bytes(whole[:length])
        with pytest.raises(UnreadableError):
            read_header(tmp_path / "image")
        told = peek_header(tmp_path / "image").get("StudyInstanceUID")
        assert (told == dataset.StudyInstanceUID) == (length >= study_ends)


def test_a_file_without_preamble_and_meta_is_read(tmp_path):
    dataset = radiograph()
    del dataset.file_meta
    dataset.save_as(tmp_path / "bare", implicit_vr=True)
    assert read_header(tmp_path / "bare").SOPInstanceUID == dataset.SOPInstanceUID


def test_an_image_needs_its_uids(tmp_path):
    with pytest.raises(UnreadableError, match="has no StudyInstanceUID"):
        read_header(save(radiograph(StudyInstanceUID=None), tmp_path / "image"))


def test_inflation_is_limited(tmp_path, monkeypatch):
    dataset = radiograph()
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    monkeypatch.setattr(module, "MAX_INFLATED_BYTES", 4000)
    with pytest.raises(UnreadableError, match="inflates to over"):
        read_header(save(dataset, tmp_path / "image"))


@pytest.mark.parametrize("is_implicit", [True, False])
def test_a_body_in_another_vr_than_its_file_meta_says_is_read_and_checked(tmp_path, is_implicit):
    dataset, file = radiograph(), tmp_path / "image"
    expected = load_pixels(dataset)
    dataset.preamble = bytes(128)
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if is_implicit else uid.ImplicitVRLittleEndian
    dcmwrite(file, dataset, implicit_vr=is_implicit, little_endian=True, force_encoding=True)
    assert read_header(file).SOPInstanceUID == dataset.SOPInstanceUID
    assert (load_pixels(file) == expected).all()
    with pytest.raises(UnreadableError, match="cut short"):
        read_header(cut(file, -1))


def test_a_study_that_is_still_being_fetched_is_not_found(tmp_path):
    files = [save(radiograph(), tmp_path / name) for name in (".hidden/1", "a.partial/1", ".out.partial/study/1")]
    assert find_files(tmp_path) == files[:2]
