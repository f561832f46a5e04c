import json
import shutil

import pytest

from monai_conformal.errors import InputError
from monai_conformal.pipeline.report_folder import report_folder
from tests.images import cut, radiograph, save
from tests.tiny_bundle import make_bundle


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return make_bundle(tmp_path_factory.mktemp("bundle"))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_studys_files_meet_wherever_they_lie(tmp_path, bundle):
    for name, study in {"a/1": "1.1", "b/1": "1.2", "c/d/1": "1.1"}.items():
        save(radiograph(StudyInstanceUID=study), tmp_path / "in" / name)
    for name, study in {"e": "1.2", "f": "1.3"}.items():
        cut(save(radiograph(StudyInstanceUID=study), tmp_path / "in" / name))
    tally = report_folder(tmp_path / "in", bundle, tmp_path / "out")
    one, two = (json.loads(file.read_text()) for file in sorted((tmp_path / "out").glob("*.json")))
    assert (one["study_uid"], len(one["decisions"])) == ("1.1", 2)
    assert (two["study_uid"], set(two["findings"].values())) == ("1.2", {"undetermined"})
    assert (tally.scored, len(tally.unreadable)) == (3, 2)


def test_earlier_reports_go_and_all_else_stays_even_in_the_input_folder(tmp_path, bundle):
    save(radiograph(StudyInstanceUID="1.1"), tmp_path / "image.dcm")
    report_folder(tmp_path, bundle, tmp_path)
    save(radiograph(StudyInstanceUID="1.2"), tmp_path / "image.dcm")
    save(radiograph(Modality="SR", Rows=None), tmp_path / "theirs.sr.dcm")
    shutil.copy(tmp_path / "1.1_tiny.sr.dcm", tmp_path / "from_pacs.dcm")
    (tmp_path / "notes.json").write_text('{"study_uid": "1.1"}')
    kept = {name: data for name, data in contents(tmp_path).items() if not name.startswith("1.1_")}
    report_folder(tmp_path, bundle, tmp_path)
    now = contents(tmp_path)
    assert {name: now.pop(name) for name in kept} == kept
    assert set(now) == {"1.2_tiny.json", "1.2_tiny.sr.dcm", "1.2_tiny.picture.dcm"}


def interrupted(items, description, total):
    yield from items
    if description == "Reporting studies":
        raise KeyboardInterrupt


def test_a_run_without_a_result_leaves_the_earlier_one(tmp_path, bundle):
    image, out = save(radiograph(), tmp_path / "in/image"), tmp_path / "out"
    report_folder(image.parent, bundle, out)
    earlier = contents(out)
    for folder in (out, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            report_folder(image.parent, bundle, folder, progress=interrupted)
    assert report_folder(cut(image).parent, bundle, out).failed_wholly
    image.unlink()
    with pytest.raises(InputError, match="holds no DICOM file"):
        report_folder(image.parent, bundle, out)
    assert contents(out) == earlier
    assert not (tmp_path / "new").exists()


def test_anothers_file_under_a_reports_name_is_kept(tmp_path, bundle):
    save(radiograph(StudyInstanceUID="1.1"), tmp_path / "image")
    (tmp_path / "1.1_tiny.json").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="is in the way"):
        report_folder(tmp_path, bundle, tmp_path)
    assert contents(tmp_path) == before
