import json

import pytest

from monai_conformal.errors import InputError
from monai_conformal.models.bundle import find_bundle, read_metadata
from monai_conformal.pipeline import selected_images
from tests.images import radiograph, save
from tests.tiny_bundle import CHEST


def with_metadata(folder, text, encoding="utf-8"):
    (folder / "configs").mkdir(parents=True)
    (folder / "configs/metadata.json").write_text(text, encoding=encoding)
    return folder


def test_a_bundle_is_found_by_name_or_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert find_bundle("chest_xray") == CHEST
    assert find_bundle(with_metadata(tmp_path / "mine", "{}").name) == tmp_path / "mine"
    with pytest.raises(InputError, match=r"chest is not a bundle.*chest_xray"):
        find_bundle("chest")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_is_read_as_editors_save_it(tmp_path, encoding):
    with_metadata(tmp_path, (CHEST / "configs/metadata.json").read_text(), encoding)
    assert read_metadata(tmp_path) == read_metadata(CHEST)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": "1",}', "not valid JSON.*line 1"),
        ('{"version": "1", "conformal": {"loader": "png"}}', "conformal.loader"),
        (json.dumps({"version": "1", "conformal": {"classes": ["a", "a"]}}), "listed twice"),
        (json.dumps({"version": "1", "conformal": {"classes": ["a"], "selecton": {}}}), "selecton"),
    ],
)
def test_bad_metadata_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"(?s)metadata\.json.*{message}"):
        read_metadata(with_metadata(tmp_path, text))


def test_only_selected_images_become_data(tmp_path):
    save(radiograph(ViewPosition="LL"), tmp_path / "lateral")
    with pytest.raises(InputError, match="no image for this model: view is not"):
        selected_images(tmp_path, CHEST)
    frontal = save(radiograph(), tmp_path / "deep/frontal")
    with pytest.warns(UserWarning, match=r"view is not .*\(1\)"):
        assert [case["image"] for case in selected_images(tmp_path, CHEST)] == [str(frontal)]
    (tmp_path / "cut").write_bytes(frontal.read_bytes()[:-100])
    with pytest.raises(InputError, match="cut"):
        selected_images(tmp_path, CHEST)
