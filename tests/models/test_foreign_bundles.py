import re
import sys
import warnings

import numpy as np
import pytest
import SimpleITK
import torch
from PIL import Image

from monai_conformal.calibration.api import calibrate
from monai_conformal.errors import InputError
from monai_conformal.models import fingerprint
from monai_conformal.models.model import Model
from monai_conformal.pipeline.folder import report_folder
from monai_conformal.tasks import as_policy
from tests.foreign_bundles import CLASSES, LOADER, QUIRKS, RESIZE, SCALE, dicom_of, make_foreign, own_logits, picture
from tests.images import cut, radiograph, save
from tests.needs import DEVICES
from tests.volumes import ct_series, itk_volume, saved

pytestmark = pytest.mark.usefixtures("own_imports")


def opened(root, classes=None, **settings):
    return Model(root, "cpu", as_policy({"alpha": 0.1, "classes": classes, "model": settings}))


def scores(model, files):
    return torch.stack(model.score(files))


def same(one, other):
    torch.testing.assert_close(one, other, atol=1e-4, rtol=0)


@pytest.fixture
def pngs(tmp_path):
    for seed in range(4):
        Image.fromarray(picture(seed)).save(tmp_path / f"{seed}.png")
    return sorted(tmp_path.glob("*.png"))


@pytest.mark.parametrize("quirk", list(QUIRKS)[1:])
def test_pictures_and_their_dicom_get_the_logits_of_the_bundles_own_evaluator(tmp_path, monkeypatch, quirk):
    root, data = make_foreign(tmp_path / "bundle", quirk), []
    for seed in range(4):
        Image.fromarray(picture(seed)).convert("RGB" if QUIRKS[quirk][0] == 3 else "L").save(tmp_path / f"{seed}.png")
        Image.fromarray(picture(seed + 9) // 128).save(tmp_path / f"{seed}.mask.png")
        data.append({"image": str(tmp_path / f"{seed}.png"), "label": str(tmp_path / f"{seed}.mask.png")})
    before = sorted(root.rglob("*"))
    model = opened(root, other_files={"label": "{stem}.mask.png"}) if "mask" in quirk else Model(root)
    assert sorted(root.rglob("*")) == before
    assert "scripts" not in sys.modules
    monkeypatch.syspath_prepend(root)
    theirs = own_logits(root, data)
    assert model.classes == tuple(CLASSES)
    same(scores(model, [case["image"] for case in data]), theirs)
    same(scores(model, [dicom_of(seed, tmp_path / f"{seed}.dcm", inverted=seed % 2) for seed in range(4)]), theirs)


def test_dicom_goes_through_the_bundles_own_reader_until_the_loader_is_set(tmp_path, pngs):
    root = make_foreign(tmp_path / "bundle")
    files = [str(dicom_of(seed, tmp_path / f"{seed}.dcm", inverted=True)) for seed in range(4)]
    with pytest.warns(UserWarning, match="set model.loader"):
        same(scores(Model(root), files), own_logits(root, [{"image": file} for file in files]))
    same(scores(opened(root, loader="grey"), files), scores(Model(root), pngs))


@pytest.mark.filterwarnings("ignore:This bundle reads DICOM")
@pytest.mark.parametrize(
    ("load", "settings", "evens"),
    [
        ({"_target_": "LoadImaged", "ensure_channel_first": True}, {}, False),
        ({"_target_": "LoadImaged", "ensure_channel_first": True}, {"loader": "grey"}, True),
        ({"_target_": "LoadImaged", "reader": {"_target_": "monai_conformal.transforms.DicomReader"}}, {}, True),
        ({"_target_": "monai_conformal.transforms.LoadDicomd"}, {}, True),
    ],
)
def test_a_model_knows_whether_its_loader_evens_out_polarity(tmp_path, load, settings, evens):
    steps = [load | {"keys": "image"}, RESIZE]
    model = opened(make_foreign(tmp_path / "bundle", **{"preprocessing::transforms": steps}), **settings)
    twins = [model.prepare([dicom_of(0, tmp_path / f"{inverted}.dcm", inverted)]) for inverted in (False, True)]
    assert model.evens_polarity is torch.allclose(*twins, atol=1e-4) is evens


def test_deep_dicom_is_stretched_to_the_range_of_a_picture_whatever_its_scale(tmp_path):
    model = opened(make_foreign(tmp_path / "bundle"), loader="grey")
    values = picture(0).astype(int)
    plain = save(radiograph(values * 16), tmp_path / "plain")
    other = save(radiograph(4000 - values * 3, PhotometricInterpretation="MONOCHROME1"), tmp_path / "other")
    assert torch.equal(*model.score([plain, other]))
    assert -1 <= model.prepare([plain]).min() < -0.6 < 0.6 < model.prepare([plain]).max() <= 1
    assert "plain" in str(model.score([cut(plain)])[0])


def test_the_swap_keeps_the_options_of_the_bundles_reader(tmp_path, pngs):
    load = {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True, "reader": "PILReader"}
    load |= {"reverse_indexing": False, "converter": "$lambda image: image.rotate(90)"}
    model = Model(make_foreign(tmp_path / "bundle", **{"preprocessing::transforms": [load, SCALE, RESIZE]}))
    same(*model.score([pngs[0], dicom_of(0, tmp_path / "dicom")]))


def test_a_series_loads_as_its_nifti_file_would(tmp_path):
    steps = [
        {"_target_": "LoadImaged", "keys": "image"},
        {"_target_": "EnsureChannelFirstd", "keys": "image"},
        {"_target_": "Orientationd", "keys": "image", "axcodes": "RAS", "labels": None},
        RESIZE | {"spatial_size": [4, 4, 3]},
    ]
    model = opened(make_foreign(tmp_path / "bundle", **{"preprocessing::transforms": steps}), input="volume")
    files = saved(ct_series(), tmp_path)
    SimpleITK.WriteImage(itk_volume(files), tmp_path / "series.nii.gz")
    same(model.prepare(files[::-1]), model.prepare([tmp_path / "series.nii.gz"]))


@pytest.mark.parametrize(
    "items",
    [
        {"handlers": [], "initialize": ["$@network.load_state_dict(torch.load('models/model.pt'))"]},
        {"handlers": [], "loader": LOADER, "run": ["$@loader.attach(@evaluator)", "$@evaluator.run()"]},
        {"handlers": [], "early": [LOADER], "evaluator::val_handlers": "$@handlers + @early"},
        {"handlers": None, "evaluator::val_handlers": [LOADER]},
        {"inferer": None, "evaluator::inferer": None},
        {
            "network": None,
            "evaluator::network": "@network_def",
            "handlers": [LOADER | {"load_dict": {"model": "@network_def"}}],
        },
    ],
)
def test_weights_and_parts_are_found_wherever_the_config_has_them(tmp_path, pngs, items):
    expected = scores(Model(make_foreign(tmp_path / "plain")), pngs)
    assert torch.equal(scores(Model(make_foreign(tmp_path / "other", **items)), pngs), expected)


@pytest.mark.parametrize("quirk", list(QUIRKS))
def test_a_missing_checkpoint_is_an_error(tmp_path, quirk):
    (make_foreign(tmp_path, quirk) / "models/model.pt").unlink()
    with pytest.raises(InputError, match=r"model\.pt|no weights"):
        Model(tmp_path)


def test_a_checkpoint_from_a_gpu_that_is_not_here_loads(tmp_path, monkeypatch):
    expected = Model(make_foreign(tmp_path / "cpu"), "cpu").fingerprint
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:99")
    root = make_foreign(tmp_path / "gpu")
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(root / "models/model.pt")
    assert Model(root, "cpu").fingerprint == expected


def test_a_loader_that_is_switched_off_is_an_error(tmp_path):
    with pytest.raises(InputError, match="no weights"):
        Model(make_foreign(tmp_path, "loader_in_initialize", load_pretrain=False))


@pytest.mark.parametrize(
    "items",
    [
        {"handlers": [LOADER | {"strict": False}]},
        {"handlers": [], "initialize": ["$@network.load_state_dict(torch.load('models/model.pt'), strict=False)"]},
    ],
)
def test_weights_that_a_lenient_loader_leaves_random_are_an_error(tmp_path, items):
    file = make_foreign(tmp_path, **items) / "models/model.pt"
    Model(tmp_path)
    state = torch.load(file)
    torch.save({"module.1.weight": state["1.weight"], "1.bias": state["1.bias"]}, file)
    with pytest.raises(InputError, match=r"leaves 1\.weight random"):
        Model(tmp_path)


def test_a_checkpoint_of_another_shape_is_an_error_even_if_the_loader_skips_it(tmp_path):
    root = make_foreign(tmp_path, handlers=[LOADER | {"strict_shape": False}])
    torch.save({"1.weight": torch.ones(9, 48), "1.bias": torch.ones(9)}, root / "models/model.pt")
    with pytest.raises(InputError, match="random"):
        Model(root)


def test_a_checkpoint_must_go_into_the_network_that_is_run(tmp_path):
    with pytest.raises(InputError, match="random"):
        Model(make_foreign(tmp_path, **{"evaluator::network": "%network_def"}))


def test_weights_that_the_checkpoint_lacks_may_be_fixed_ones(tmp_path):
    assert Model(ending_in(tmp_path, "PReLU()")).fingerprint == Model(tmp_path).fingerprint


def test_steps_that_the_dataset_adds_to_the_preprocessing_count(tmp_path, pngs):
    flipped = {"_target_": "Compose", "transforms": ["@preprocessing", {"_target_": "Flipd", "keys": "image"}]}
    root = make_foreign(tmp_path / "flipped", **{"dataset::transform": flipped})
    same(scores(Model(root), pngs), own_logits(root, [{"image": str(file)} for file in pngs]))
    assert Model(root).fingerprint != Model(make_foreign(tmp_path / "plain")).fingerprint


def test_a_label_is_needed_only_if_the_input_is_made_of_it(tmp_path, pngs):
    load = {"_target_": "LoadImaged", "keys": ["image", "label"], "ensure_channel_first": True}
    root = make_foreign(tmp_path / "metrics", **{"preprocessing::transforms": [load, SCALE, RESIZE]})
    assert torch.equal(scores(Model(root), pngs), scores(Model(make_foreign(tmp_path / "plain")), pngs))
    (error,) = Model(make_foreign(tmp_path / "mask", "mask_and_scripts")).score(pngs[:1])
    assert "'label'" in str(error)
    assert "other_files" in str(error)


def ending_in(folder, layer, **items):
    return make_foreign(folder, **{"evaluator::network": f"$torch.nn.Sequential(@network, torch.nn.{layer})"}, **items)


def test_a_declared_ending_is_undone_and_a_mismatch_is_refused(tmp_path, pngs):
    plain, softmax, sigmoid = (
        make_foreign(tmp_path / "a"),
        ending_in(tmp_path / "b", "Softmax(1)"),
        ending_in(tmp_path / "c", "Sigmoid()"),
    )
    logits = scores(Model(plain), pngs)
    same(scores(opened(softmax, outputs="softmax"), pngs), logits.log_softmax(1))
    torch.testing.assert_close(scores(opened(sigmoid, outputs="sigmoid"), pngs), logits, atol=0.01, rtol=0)
    for root, kind in ((plain, "softmax"), (plain, "sigmoid"), (sigmoid, "softmax")):
        with pytest.raises(InputError, match=f"no {kind} gives such values"):
            opened(root, outputs=kind).score(pngs)
    with warnings.catch_warnings(action="error", category=UserWarning):
        opened(sigmoid, outputs="logits").score(pngs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("layer", "outputs", "message"),
    [
        ("Softmax(1)", 4, "softmax"),
        ("Sigmoid()", 4, "sigmoid"),
        ("Sigmoid()", 1, "sigmoid"),
        ("Hardsigmoid()", 1, "sigmoid"),
    ],
)
def test_an_ending_that_is_not_declared_is_refused_from_the_first_case_on(
    tmp_path, pngs, device, layer, outputs, message
):
    model = Model(ending_in(tmp_path / "bundle", layer, classes=CLASSES[:outputs], outputs=outputs), device)
    for file in pngs:
        with pytest.raises(InputError, match=rf"as after a {message}.*model\.outputs"):
            model.score([file])


def test_a_sigmoid_leaves_no_report_even_on_one_study(tmp_path):
    root = ending_in(tmp_path / "bundle", "Sigmoid()", classes=["ill"], outputs=1)
    policy = {"alpha": 0.2, "model": {"loader": "grey", "selection": {"modality": ["CR", "DX"]}}}
    logits = torch.linspace(-3, 3, 20)[:, None]
    labels, model = (logits[:, 0] > 0).int(), Model(root, "cpu", policy).fingerprint
    calibrate(policy, logits=logits, labels=labels, classes=["ill"], model=model).save(tmp_path / "calibration.json")
    with pytest.raises(InputError, match="as after a sigmoid"):
        report_folder(dicom_of(0, tmp_path / "in/0.dcm").parent, root, tmp_path / "out", tmp_path / "calibration.json")
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("is_scripted", [False, True])
def test_logits_that_look_like_probabilities_for_every_image_are_taken(tmp_path, pngs, is_scripted):
    """Nothing but the last layer tells these two networks apart."""
    timid = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 4)).requires_grad_(False)
    timid[1].weight.zero_()
    timid[1].bias.fill_(0.25)

    def model(name, network):
        loading = f"$torch.{'jit.load(@checkpoint' if is_scripted else 'load(@checkpoint, weights_only=False'})"
        root = make_foreign(tmp_path / name, handlers=[], network_def=loading)
        (torch.jit.save if is_scripted else torch.save)(
            torch.jit.script(network) if is_scripted else network, root / "models/model.pt"
        )
        return Model(root, "cpu")

    with warnings.catch_warnings(action="error", category=UserWarning):
        assert (scores(model("logits", timid), pngs * 5) == 0.25).all()
    with pytest.raises(InputError, match="as after a sigmoid"):
        model("sigmoid", torch.nn.Sequential(timid, torch.nn.Sigmoid())).score(pngs[:1])


def described(task="", **output):
    return {"task": task, "network_data_format": {"outputs": {"pred": {"channel_def": {"0": "a"}} | output}}}


@pytest.mark.parametrize(
    ("metadata", "task"),
    [
        (described("Nuclear segmentation and classification", format="segmentation"), "segmentation"),
        (described(type="image", format="labels", spatial_shape=["8*n", 96, 96]), "segmentation"),
        (described("Spleen segmentation"), "segmentation"),
        (described(format="Regression"), "regression"),
        (described("Bone age regression"), "regression"),
        (described("Bone age", num_channels=1, value_range=[0, 228]), "regression"),
    ],
)
def test_a_bundle_for_another_task_is_refused_by_name(tmp_path, metadata, task):
    with pytest.raises(InputError, match=f"plain looks like a {task} bundle"):
        Model(make_foreign(tmp_path, outputs=1, metadata=metadata))


def test_another_task_is_known_by_its_loss_or_its_outputs_too(tmp_path, pngs):
    root = make_foreign(tmp_path / "age", outputs=1, classes=["age"])
    (root / "configs/train.yaml").write_text("loss: {_target_: torch.nn.L1Loss}")
    with pytest.raises(InputError, match=r"regression bundle.*L1Loss"):
        Model(root)
    with pytest.raises(InputError, match=r"segmentation bundle.*\[4, 8, 6\]"):
        Model(ending_in(tmp_path / "masks", "Unflatten(1, (4, 8, 6))", outputs=192)).score(pngs)


@pytest.mark.parametrize(
    "metadata",
    [
        described("Breast density", type="image", format="labels", spatial_shape=[1, 4], value_range=[0, 1]),
        described("Pneumonia after lung segmentation", format="classes", spatial_shape=[224, 224]),
        described("Logistic regression on features", num_channels=1),
        described("Malignancy", num_channels=1, value_range=[-10, 10]),
    ],
)
def test_a_loosely_described_classifier_is_taken(tmp_path, pngs, metadata):
    assert scores(Model(make_foreign(tmp_path / "bundle", outputs=1, metadata=metadata)), pngs).shape == (4, 1)


def test_saturated_probabilities_give_finite_logits(tmp_path, pngs):
    logits = scores(opened(ending_in(tmp_path / "hard", "Hardtanh(0, 1)"), outputs="sigmoid"), pngs)
    assert logits.isfinite().all()
    assert logits.min() < -80 < 80 < logits.max()


def test_one_output_for_two_classes_scores_the_second(tmp_path, pngs):
    one = scores(opened(make_foreign(tmp_path / "one", classes=["ill"], outputs=1), outputs="logits"), pngs)
    two = scores(opened(make_foreign(tmp_path / "two", classes=["well", "ill"], outputs=1), outputs="logits"), pngs)
    assert torch.equal(two, torch.cat([torch.zeros_like(one), one], dim=1))


@pytest.mark.parametrize("told", ["well", "ill"])
def test_one_of_a_bundles_two_names_does_not_rename_its_single_output(tmp_path, told):
    with pytest.raises(InputError, match="List both"):
        opened(make_foreign(tmp_path / "two", classes=["well", "ill"], outputs=1), [told], outputs="logits")


def test_the_bundles_names_fix_the_order_of_classes(tmp_path):
    named, unnamed = make_foreign(tmp_path / "named"), make_foreign(tmp_path / "unnamed", classes=[])
    assert opened(named, list("dcba")).classes == tuple(CLASSES)
    assert opened(named, list("AbyZ")).classes == tuple("AbyZ")
    assert opened(unnamed, list("dcba")).classes == tuple("dcba")
    with pytest.raises(InputError, match="have A, B in another place"):
        opened(named, list("BAyz"))
    with pytest.raises(InputError, match=r"does not name each output.*--policy"):
        Model(unnamed)


def test_what_changes_the_logits_changes_the_fingerprint(tmp_path, monkeypatch):
    root = make_foreign(tmp_path / "plain")
    windows = {"_target_": "SlidingWindowInferer", "roi_size": 4}
    models = [
        Model(root),
        opened(root, loader="grey"),
        opened(root, loader="rgb"),
        opened(root, outputs="sigmoid"),
        opened(root, list("wxyz")),
        opened(root, list("xwyz")),
        Model(make_foreign(tmp_path / "swapped", classes="BACD")),
        Model(ending_in(tmp_path / "tanh", "Tanh()")),
        Model(ending_in(tmp_path / "relu", "ReLU()")),
        Model(make_foreign(tmp_path / "windows", inferer=windows)),
    ]
    assert len({model.fingerprint for model in models}) == len(models)
    unchanged = opened(root, list("dcba"), loader="own", outputs="logits", selection={"modality": "CT"}, notice="x")
    assert unchanged.fingerprint == models[0].fingerprint
    monkeypatch.setattr(fingerprint, "find_spec", lambda name: name == "itk")
    assert Model(root).fingerprint != models[0].fingerprint
    assert opened(root, loader="grey").fingerprint == models[1].fingerprint


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"selection": {"modalty": "CT"}}, "under model: selection: unknown key 'modalty'. Did you mean 'modality'"),
        ({"input": "cube"}, "under model: input"),
        ({"combine_views": "mean"}, "kind 'views'"),
        ({"input": "volume", "loader": "rgb"}, "2D images"),
    ],
)
def test_bad_settings_are_named(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        opened(make_foreign(tmp_path), **settings)


def test_wrong_channels_point_to_the_loader(tmp_path):
    (error,) = opened(make_foreign(tmp_path / "bundle"), loader="rgb").score([dicom_of(0, tmp_path / "dicom")])
    assert re.search(r"dicom: .*input of shape \[3, 8, 6\].*model.loader", str(error))
    blank = save(radiograph(np.full((32, 32), 7)), tmp_path / "blank")
    assert opened(tmp_path / "bundle", loader="grey").score([blank])[0].isnan().all()
