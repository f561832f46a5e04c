import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml

from monai_conformal.errors import InputError
from monai_conformal.models.drafter import BundleDrafter
from tests.images import cut, radiograph, save
from tests.needs import DEVICES
from tests.tiny_bundle import make_bundle
from tests.tiny_drafter import REPORTS, make_drafter_bundle, showing, untrained_bundle


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_drafter_bundle(tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="module")
def drafter(root):
    return BundleDrafter(root, "cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_it_drafts_what_a_new_image_shows(root, tmp_path, device):
    drafter = BundleDrafter(root, device)
    drafts = [drafter([save(showing(30 + n), tmp_path / f"{n}.dcm")]) for n in range(3)]
    assert [draft.text for draft in drafts] == REPORTS
    assert {(draft.id, draft.drafter, draft.confidence) for draft in drafts} == {("", drafter.fingerprint, "")}
    assert all(len(draft.samples) == 9 and -1 < draft.likelihood < 0 for draft in drafts)
    assert drafter([save(radiograph(seed=50), tmp_path / "plain.dcm")]).text == REPORTS[0]


def test_threads_get_what_one_gets(drafter, tmp_path):
    cases = [[save(showing(n), tmp_path / f"{n}.dcm")] for n in range(6)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(drafter, cases[::-1]))[::-1] == list(map(drafter, cases))


@pytest.mark.parametrize("image", [radiograph(np.zeros((64, 64))), radiograph(ViewPosition="LL")])
def test_a_blank_or_lateral_image_has_no_draft(drafter, tmp_path, image):
    draft = drafter([save(image, tmp_path / "a.dcm")])
    assert (draft.text, draft.confidence) == ("", "non_diagnostic")


def test_bad_files_are_refused(drafter, tmp_path):
    file = save(radiograph(), tmp_path / "a.dcm")
    with pytest.raises(InputError, match="from 2 files"):
        drafter([file, file])
    with pytest.raises(InputError, match=r"a\.dcm"):
        drafter([cut(file)])


def test_a_bundle_that_cannot_draft_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"no trained drafter\. Run the train config"):
        BundleDrafter(untrained_bundle(tmp_path / "untrained"))
    with pytest.raises(InputError, match=r"names classes or a task.*not a drafter"):
        BundleDrafter(make_bundle(tmp_path / "classifier"))


def test_the_fingerprint_covers_all_that_shapes_the_text(root, drafter, tmp_path):
    def after(file, change):
        copy = shutil.copytree(root, tmp_path / str(len(list(tmp_path.iterdir()))))
        if change:
            content = (json.loads if file.endswith("json") else yaml.safe_load)((copy / file).read_text())
            change(content)
            (copy / file).write_text(json.dumps(content))
        return BundleDrafter(copy).fingerprint

    config = "configs/inference.yaml"
    assert after(config, None) == drafter.fingerprint
    others = [
        BundleDrafter(make_drafter_bundle(tmp_path / "other", seed=1)).fingerprint,
        after("models/drafter/tokenizer.json", lambda tokenizer: tokenizer["model"]["merges"].pop()),
        after(config, lambda config: config["preprocessing"]["transforms"][0].update(size=112)),
        after(config, lambda config: config["image_tokens"].update(bfloat16=True)),
        *(
            after(config, lambda config, setting=setting: config["network_def"].update(setting))
            for setting in ({"drafts": 5}, {"temperature": 0.5}, {"max_tokens": 15}, {"seed": 1})
        ),
    ]
    assert len({drafter.fingerprint, *others}) == 9


def with_step(root, folder, step):
    file = shutil.copytree(root, folder) / "configs/inference.yaml"
    config = yaml.safe_load(file.read_text())
    config["preprocessing"]["transforms"].append(step)
    file.write_text(json.dumps(config))
    return folder


def test_a_random_drafter_is_refused(root, tmp_path):
    with pytest.raises(InputError, match="RandFlipd is random"):
        BundleDrafter(with_step(root, tmp_path / "flip", {"_target_": "RandFlipd", "keys": "image"}))
    noisy = "$lambda data: data | {'image': data['image'] + torch.rand(3, 224, 224)}"
    with pytest.raises(InputError, match="preprocessing is random"):
        BundleDrafter(with_step(root, tmp_path / "noise", noisy))([save(showing(0), tmp_path / "a.dcm")])


def test_a_drafters_code_is_part_of_its_identity(root, tmp_path):
    folder = with_step(root, tmp_path / "own", {"_target_": "scripts.steps.Step"})
    (folder / "scripts").mkdir()
    identities = set()
    for factor in (1, 0.5):
        code = f"class Step:\n    def __call__(self, data): return data | {{'image': data['image'] * {factor}}}"
        (folder / "scripts/steps.py").write_text(code)
        identities.add(BundleDrafter(folder).fingerprint)
    assert len(identities) == 2
