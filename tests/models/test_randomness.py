import random
import sys
from threading import Thread

import pytest
import torch
from PIL import Image

from monai_conformal.errors import InputError
from monai_conformal.handlers import BundleFingerprint
from monai_conformal.models.bundle import shipped_folder
from monai_conformal.models.config import read_inference_config
from monai_conformal.models.model import Model
from monai_conformal.models.randomness import RandomModelError, check_repeatable
from monai_conformal.pipeline.infer.run import infer_folder
from tests.foreign_bundles import RESIZE, SCALE, dicom_of, make_foreign, picture, run_stock
from tests.needs import DEVICES

pytestmark = pytest.mark.usefixtures("own_imports")

LOAD = {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True}
DROPPING = "$lambda inputs, network: network(torch.nn.functional.dropout(inputs, 0.2))"
SOMETIMES_FLIPPING = "$lambda inputs, network: network(inputs.flip(2) if torch.rand(1) < 0.3 else inputs)"


def step(name, **options):
    return {"_target_": name, "keys": "image"} | options


def with_step(folder, item):
    transforms = {"_target_": "Compose", "transforms": [LOAD, item, SCALE, RESIZE]}
    return make_foreign(folder / "bundle", preprocessing=transforms, metadata={"data_type": "png"})


@pytest.fixture
def png(tmp_path):
    Image.fromarray(picture(0)).save(tmp_path / "0.png")
    return tmp_path / "0.png"


@pytest.mark.parametrize(
    "item",
    [
        step("RandFlipd", prob=0.5),
        step("RandFlipd", prob=0.0001),
        step("RandGaussianNoised", prob=1),
        step("RandAxisFlipd", prob=1),
        step("RandSpatialCropd", roi_size=30),
        step("Lambdad", func="$lambda image: image + torch.rand_like(image)"),
        step("Lambdad", func="$lambda image: image + np.random.default_rng().random()"),
        {"_target_": "Compose", "transforms": [step("RandRotate90d")]},
        {"_target_": "OneOf", "transforms": [step("Flipd"), step("Identityd")]},
        {"_target_": "RandomOrder", "transforms": [step("Flipd", spatial_axis=0), step("Rotate90d")]},
        {"_target_": "SomeOf", "transforms": [step("Flipd")], "num_transforms": [0, 1]},
    ],
)
def test_a_random_step_is_refused_before_any_case(tmp_path, item):
    root = with_step(tmp_path, item)
    with pytest.raises(InputError, match=f"step .*{item['_target_'].replace('Compose', 'RandRotate90d')} is random"):
        Model(root)
    with pytest.raises(InputError, match="is random"):
        BundleFingerprint(root, torch.nn.Flatten(), read_inference_config(root).get_parsed_content("preprocessing"))


@pytest.mark.parametrize(
    "item",
    [
        step("RandFlipd", prob=0),
        step("RandFlipd", prob=1, spatial_axis=0),
        step("RandFlipd", prob=0.5, keys="label", allow_missing_keys=True),
        step("RandSpatialCropd", roi_size=12, random_center=False),
        step("RandLambdad", func="$lambda image: image / 2"),
        step("Lambdad", func="$lambda image: image + 0 * torch.rand(1)"),
        {"_target_": "OneOf", "transforms": [step("Flipd"), step("RandFlipd")], "weights": [1, 0]},
        "$lambda data: data | {'note': torch.rand(1)}",
    ],
)
def test_a_step_that_always_does_the_same_is_taken(tmp_path, png, item):
    assert len({tuple(logits.tolist()) for logits in Model(with_step(tmp_path, item)).score([png] * 5)}) == 1


def test_randomness_that_only_a_real_case_shows_stops_the_run(tmp_path, png):
    root = with_step(tmp_path, step("Lambdad", func="$lambda image: image + torch.rand(1, 40, 32)"))
    model = Model(root)
    for _ in range(2):
        with pytest.raises(InputError, match="preprocessing is random"):
            model.score([png])
    with pytest.raises(InputError, match="preprocessing is random"):
        infer_folder(dicom_of(0, tmp_path / "dicom/0.dcm").parent, root, tmp_path / "scores.csv")
    assert not (tmp_path / "scores.csv").exists()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("inferer", [DROPPING, SOMETIMES_FLIPPING])
def test_a_random_inferer_gives_no_logits(tmp_path, png, device, inferer):
    model = Model(make_foreign(tmp_path / "bundle", inferer=inferer), device)
    for _ in range(2):
        with pytest.raises(InputError, match="network or inferer of plain is random"):
            model.score([png])


def test_a_network_that_keeps_its_dropout_on_is_refused_in_a_bundles_own_run(tmp_path):
    class Dropping(torch.nn.Module):
        def forward(self, inputs):
            return torch.nn.functional.dropout(inputs)

    root, network = make_foreign(tmp_path), Dropping()
    BundleFingerprint(root, network, Model(root).preprocessing)
    assert network(torch.ones(1, 50)).shape == (1, 50)  # training is left alone
    with pytest.raises(InputError, match="network is random"):
        network.eval()(torch.ones(1, 50))


def test_an_overlay_refuses_a_random_bundle_and_runs_no_dropout(tmp_path, png, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy.yaml").write_text("alpha: 0.5\none_per_patient: false")
    overlay, data = shipped_folder("configs") / "calibrate.yaml", [{"image": str(png), "label": 0}]
    for root in (with_step(tmp_path, step("RandFlipd")), make_foreign(tmp_path / "inferer", inferer=DROPPING)):
        with pytest.raises((InputError, RuntimeError)) as raised:
            run_stock(root, overlay, **{"dataset::data": data}).run()
        assert "is random" in str(raised.getrepr(style="short"))
    assert not (tmp_path / "calibration.json").exists()
    model = Model(make_foreign(tmp_path / "plain"), "cpu")
    training, batch = torch.nn.Sequential(torch.nn.Dropout(), model.network), model.prepare([png])[None]
    assert torch.equal(model.run(batch, training).logits, model.run(batch).logits)


def test_another_threads_draws_cost_no_further_passes():
    """As a node's work queues do, while a 3D network is checked."""
    passes = []

    def run():
        (other := Thread(target=random.random)).start()
        other.join()
        passes.append(torch.zeros(1))
        return passes[-1]

    check_repeatable(run, "The network", has_own_code=False)
    assert (len(passes), sys.getprofile()) == (2, None)


@pytest.mark.parametrize("draw", [lambda: random.uniform(0, 1), lambda: random.choice("ab"), lambda: torch.rand(1)])
def test_a_network_that_draws_is_tried_until_a_rare_change_shows(draw):
    outputs = iter([0] * 40 + [1])

    def run():
        draw()
        return torch.tensor(next(outputs))

    with pytest.raises(RandomModelError):
        check_repeatable(run, "The network", has_own_code=False)
