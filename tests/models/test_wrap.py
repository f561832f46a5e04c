"""`wrap` on training scripts as people write them."""

import argparse
import shutil

import monai
import numpy as np
import pytest
import torch
from monai.networks.nets import UNet
from PIL import Image
from safetensors.torch import save_file

from monai_conformal.app.init import write_starting_files
from monai_conformal.errors import InputError
from monai_conformal.models.fingerprint import own_code
from monai_conformal.models.model import Model
from monai_conformal.models.wrap.checkpoints import load_weights
from monai_conformal.models.wrap.hub_source import image_processor
from monai_conformal.models.wrap.wrapping import wrap
from monai_conformal.pipeline.infer.run import infer_folder
from monai_conformal.settings import load_yaml
from tests.images import radiograph, save

LAYERS = """
from torch import nn

def small(outputs, channels=1):
    return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(784, outputs))
"""
HEAD = """
import torch
from monai.transforms import *
from layers import small

preprocessing = Compose([
    LoadImaged("image", ensure_channel_first=True), ScaleIntensityd("image"), Resized("image", (16, 16))])
"""
TRAINING = """
import argparse, csv
import torch
import wandb_that_is_not_installed
from monai import transforms as T
import layers

parser = argparse.ArgumentParser()
parser.add_argument("--data", required=True)
parser.add_argument("--size", type=int, default=16)
args = parser.parse_args()
with open("train.csv") as file:
    rows = list(csv.DictReader(file))
classes = sorted({row["label"] for row in rows})
preprocessing = T.Compose([
    T.LoadImaged(["image", "label"], ensure_channel_first=True),
    T.ScaleIntensityd("image"),
    T.RandFlipd("image", prob=0.5),
    T.Resized("image", (args.size, args.size)),
])
network = layers.small(len(classes)).cuda()
for layer in network.modules():
    if isinstance(layer, torch.nn.BatchNorm2d):
        layer.eps = 0.5
network = torch.nn.DataParallel(network)
optimizer = torch.optim.Adam(network.parameters())
for row in rows:
    network.train()
    open("trained", "w").close()
    torch.nn.CrossEntropyLoss()(network(preprocessing(row)["image"][None]), row["label"]).backward()
    optimizer.step()
torch.save(network.state_dict(), "weights.pt")
"""


def small(outputs, channels=1):
    names = {}
    exec(LAYERS, names)
    torch.manual_seed(0)
    return names["small"](outputs, channels).eval()


@pytest.fixture
def project(tmp_path):
    def write(text, network=None):
        folder = tmp_path / "project"
        folder.mkdir(exist_ok=True)
        (folder / "layers.py").write_text(LAYERS)
        (folder / "train.py").write_text(text)
        (folder / "train.csv").write_text("patient,label\nSmith,a\nJones,b\nBrown,c\n")
        torch.save((network or small(3)).state_dict(), folder / "weights.pt")
        return str(folder / "train.py"), tmp_path / "bundle", folder / "weights.pt"

    return write


@pytest.fixture
def picture(tmp_path):
    pixels = np.add.outer(np.arange(16) * 11, np.arange(16) * 6).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    return tmp_path / "a.png", torch.from_numpy(pixels.T / 255).float()[None, None]


def test_a_training_script_is_not_run_and_its_bundle_needs_nothing_of_it(project, picture, tmp_path):
    script, out, weights = project(TRAINING)
    before = {file: file.read_bytes() for file in weights.parent.iterdir()}
    said = wrap(script, out, weights, ["a", "b", "c"])
    assert {file: file.read_bytes() for file in weights.parent.iterdir()} == before
    assert "RandFlipd" in said
    assert "defaults" in said
    assert "Smith" not in (out / "scripts/source.py").read_text()
    shutil.rmtree(weights.parent)
    model, network = Model(out.rename(tmp_path / "moved")), small(3)
    network[1].eps = 0.5
    assert model.classes == ("a", "b", "c")
    assert torch.allclose(model.score([picture[0]])[0], network(picture[1])[0], atol=1e-5)


@pytest.mark.parametrize(
    "definition",
    [
        "def network():\n    return small(3)",
        "class network(torch.nn.Sequential):\n    def __init__(self):\n        super().__init__(*small(3))",
        "if __name__ == '__main__':\n    network = small(3)",
    ],
)
def test_the_network_may_be_a_function_a_class_or_under_the_main_guard(project, picture, definition):
    script, out, weights = project(HEAD + definition)
    wrap(script, out, weights)
    assert torch.allclose(Model(out).score([picture[0]])[0], small(3)(picture[1])[0], atol=1e-5)


@pytest.mark.parametrize(
    "definition",
    [
        "network = small(3)\nstate = torch.load('weights.pt')\nnetwork.load_state_dict(state)",
        "def network():\n    net = small(3)\n    state = torch.load('weights.pt')\n    net.load_state_dict(state)\n"
        "    return net",
    ],
)
def test_a_script_may_load_its_weights_itself(project, picture, definition):
    script, out, weights = project(HEAD + definition)
    wrap(script, out)
    shutil.rmtree(weights.parent)
    assert torch.allclose(Model(out).score([picture[0]])[0], small(3)(picture[1])[0], atol=1e-5)


def test_a_preprocessing_that_opens_pngs_itself_gets_dicom_too(project):
    loader = """
import numpy, PIL.Image
def preprocessing(data):
    picture = PIL.Image.open(data["image"]).convert("RGB").resize((16, 16))
    return {"image": torch.tensor(numpy.array(picture)).permute(2, 0, 1) / 255}
network = small(3, 3)
"""
    assert "colour pictures" in wrap(*project(HEAD + loader, small(3, 3)))


@pytest.mark.parametrize(
    ("loss", "outputs", "told", "task"),
    [
        ("CrossEntropyLoss", 3, None, "multiclass"),
        ("CrossEntropyLoss", 3, "ordinal", "ordinal"),
        ("BCEWithLogitsLoss", 3, None, "multilabel"),
        ("BCEWithLogitsLoss", 1, None, "multiclass"),
        ("MSELoss", 1, None, "regression"),
    ],
)
def test_init_takes_the_task_from_the_bundle(project, tmp_path, loss, outputs, told, task):
    script, out, weights = project(f"{HEAD}network = small({outputs})\nloss = torch.nn.{loss}()", small(outputs))
    wrap(script, out, weights, task=told)
    write_starting_files(str(out), tmp_path)
    assert load_yaml(tmp_path / "policy.yaml")["task"] == task


def test_a_softmax_at_the_end_is_declared(project):
    network = torch.nn.Sequential(*small(3), torch.nn.Softmax(1))
    script, out, weights = project(HEAD + "network = small(3)\nnetwork.append(torch.nn.Softmax(1))", network)
    wrap(script, out, weights)
    assert Model(out).settings.outputs == "softmax"


@pytest.mark.parametrize(("dimensions", "channels"), [(2, 3), (3, 3), (2, 2)])
def test_segmentations(project, tmp_path, dimensions, channels):
    text = f"""
from monai.networks.nets import UNet
from monai.inferers import SlidingWindowInferer
from monai.transforms import *
keys = ["image", "mask"]
preprocessing = Compose([LoadImaged(keys), EnsureChannelFirstd(keys), ScaleIntensityd("image")])
network = UNet({dimensions}, 1, {channels}, (2, 4), (2,))
inferer = SlidingWindowInferer(32)
"""
    script, out, weights = project(text, UNet(dimensions, 1, channels, (2, 4), (2,)))
    wrap(script, out, weights, ["liver", "tumour"])
    write_starting_files(str(out), tmp_path)
    policy = load_yaml(tmp_path / "policy.yaml")
    assert (policy["task"], policy["classes"]) == ("segmentation", ["liver", "tumour"])
    assert policy["activation"] == ("softmax" if channels == 3 else "sigmoid")
    assert Model(out, policy=tmp_path / "policy.yaml").input.kind == ("volume" if dimensions == 3 else "image")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (HEAD, {}, "defines no `network`"),
        ("network = (", {}, "line 1, is not Python"),
        (HEAD + "network = small(3)", {"weights": None}, "would be random"),
        (HEAD + "def network():\n    torch.manual_seed(0)\n    return small(3)", {"weights": None}, "would be random"),
        (TRAINING, {"weights": None}, "trains at line 27"),
        (HEAD + "network = small(4)", {}, "does not fit"),
        (HEAD + "network = small(3)\nnetwork.load_state_dict({})", {"weights": None}, "line 9, failed"),
        (HEAD + "def fit():\n    loss.backward()\nnetwork = fit()", {}, "only from a statement that trains"),
        (HEAD + "network = small", {}, "called with none"),
        (HEAD + "network = small(3)", {"classes": ["a", "b"]}, "has 3 outputs"),
        (HEAD + "network = small(3)", {"classes": ["a", "A", "b"]}, "twice"),
        (HEAD + "network = small(3)", {"task": "segmentation"}, "do not suit"),
        (
            HEAD + "network = small(3)\npreprocessing = Compose([preprocessing, RandSpatialCropd('image', 9)])",
            {},
            "random",
        ),
        (HEAD + "network = small(3)\nnetwork[1].eps = float(torch.rand(1))", {}, "differ from the original"),
        (
            HEAD + "def network():\n    open('FOLDER/train.csv').close()\n    return small(3)",
            {},
            "still read .*train.csv",
        ),
        (
            HEAD + "def network():\n    torch.save({}, 'weights.pt')\n    return small(3)",
            {},
            "line 9, would train or save",
        ),
    ],
)
def test_a_refusal_leaves_nothing(project, tmp_path, text, options, message):
    script, out, weights = project(text.replace("FOLDER", str(tmp_path / "project")))
    with pytest.raises(InputError, match=message):
        wrap(script, out, **{"weights": weights} | options)
    assert [one.name for one in tmp_path.iterdir()] == ["project"]


def test_an_existing_folder_is_kept(project):
    script, _, weights = project(HEAD + "network = small(3)")
    with pytest.raises(InputError, match="never replaced"):
        wrap(script, weights.parent, weights)
    assert weights.exists()


def test_a_part_that_is_changed_later_counts(project, picture):
    script, out, weights = project(HEAD + "body = small(3)\nnetwork = body\nbody[1].eps = 0.5")
    wrap(script, out, weights)
    assert Model(out).network[1].eps == 0.5


def test_a_script_for_dicom_keeps_its_reader(project):
    script, out, weights = project(HEAD + "network = small(3)\nfiles = glob('*.dcm')\nplt.savefig('loss.png')")
    wrap(script, out, weights)
    assert Model(out).preparation.loader == "own"


def test_infer_needs_no_policy_for_a_regression(project, tmp_path):
    script, out, weights = project(HEAD + "network = small(2)", small(2))
    wrap(script, out, weights, ["pred", "sigma"], "regression")
    save(radiograph(), tmp_path / "dicom/a.dcm")
    infer_folder(tmp_path / "dicom", out, tmp_path / "scores.csv")
    assert {"pred", "sigma"} <= set((tmp_path / "scores.csv").read_text().splitlines()[0].split(","))


def test_monai_runs_the_bundle(project, picture, tmp_path):
    script, out, weights = project(HEAD + "network = small(3)")
    wrap(script, out, weights)
    shutil.rmtree(weights.parent)
    files = {"config_file": str(out / "configs/inference.yaml"), "meta_file": str(out / "configs/metadata.json")}
    with own_code(out):
        monai.bundle.verify_net_in_out("network_def", device="cpu", **files)
        monai.bundle.run(bundle_root=str(out), dataset_dir=str(tmp_path), **files)
    _, *chances = (out / "eval/predictions.csv").read_text().split(",")
    assert list(map(float, chances)) == pytest.approx(small(3)(picture[1])[0].softmax(0).tolist(), abs=1e-5)


def prefixed(prefix, state):
    return {prefix + name: one for name, one in state.items()}


@pytest.mark.parametrize(
    "saved",
    [
        lambda state: prefixed("module.", state),
        lambda state: prefixed("_orig_mod.", state),
        lambda state: {"model": state, "epoch": 3, "auc": np.float64(0.9), "args": argparse.Namespace(size=16)},
        lambda state: {"state_dict": prefixed("net.", state) | {"loss.weight": torch.ones(3)}},
        None,
    ],
)
def test_checkpoints_as_scripts_save_them(tmp_path, saved):
    state, network = {name: one + 1 for name, one in small(3).state_dict().items()}, small(3)
    torch.save(saved(state), tmp_path / "weights") if saved else save_file(state, tmp_path / "weights")
    load_weights(network, tmp_path / "weights")
    assert all(torch.equal(one, state[name]) for name, one in network.state_dict().items())


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda state: small(3), "could run code"),
        (lambda state: {"epoch": 3}, "holds no weights"),
        (lambda state: dict(list(state.items())[:-1]), "no weights for 4.bias"),
        (lambda state: state | {"5.weight": torch.ones(1)}, "the network lacks"),
        (lambda state: {"model": state, "ema": {name: one + 1 for name, one in state.items()}}, "model, ema"),
    ],
)
def test_checkpoints_that_are_refused(tmp_path, saved, message):
    torch.save(saved(small(3).state_dict()), tmp_path / "weights.pt")
    with pytest.raises(InputError, match=message):
        load_weights(small(3), tmp_path / "weights.pt")


@pytest.fixture
def classifier(tmp_path):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = ViTConfig(image_size=16, patch_size=8, id2label=dict(enumerate(["crane", "cat", "Crane"])), **sizes)
    model = ViTForImageClassification(config).eval()
    model.save_pretrained(tmp_path / "vit")
    (tmp_path / "vit/preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 16}')
    return tmp_path / "vit", model


def test_a_hugging_face_classifier_keeps_its_image_processor(classifier, tmp_path):
    folder, source = classifier
    picture = Image.fromarray(np.add.outer(np.arange(40) * 3, np.arange(60) * 2).astype(np.uint8))
    picture.save(tmp_path / "a.png")
    wanted = source(**image_processor(folder)(picture.convert("RGB"), return_tensors="pt")).logits[0]
    wrap(str(folder), tmp_path / "bundle")
    shutil.rmtree(folder)
    model = Model(tmp_path / "bundle")
    assert model.classes == ("crane (0)", "cat", "Crane (2)")
    assert torch.allclose(model.score([tmp_path / "a.png"])[0], wanted, atol=1e-6)


def test_a_script_that_starts_from_a_pretrained_model_no_longer_needs_it(classifier, project, picture):
    folder, source = classifier
    text = f"""{HEAD}
from transformers import AutoModelForImageClassification
preprocessing = Compose([preprocessing, RepeatChanneld("image", 3)])
network = AutoModelForImageClassification.from_pretrained({str(folder)!r})
"""
    source.classifier.bias.data += 1
    script, out, weights = project(text, source)
    wrap(script, out, weights)
    shutil.rmtree(folder)
    wanted = source(picture[1].repeat(1, 3, 1, 1)).logits[0]
    assert torch.allclose(Model(out).score([picture[0]])[0], wanted, atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        "norm = network[1]\nnorm.eps = 0.5",
        "model = network.to('cuda')\nmodel[1].eps = 0.5",
        "def patch():\n    network[1].eps = 0.5\npatch()",
        "def patch(net):\n    norm = net[1]\n    norm.eps = 0.5\n    return 1\ncount = patch(network)",
    ],
)
def test_a_change_under_another_name_or_in_a_function_reaches_the_bundle(project, picture, change):
    unrun = (
        "def validate(net):\n    net.to('cuda')\n    log = {}\n    log['x'] = open('gone')\nscore = validate(network)"
    )
    script, out, weights = project(f"{HEAD}network = small(3)\n{change}\n{unrun}")
    wrap(script, out, weights)
    network = small(3)
    network[1].eps = 0.5
    assert torch.allclose(Model(out).score([picture[0]])[0], network(picture[1])[0], atol=1e-5)


def test_a_layer_that_is_replaced_where_it_trains_is_refused(project):
    main = "def main():\n    network[2] = torch.nn.Tanh()\n    network(x).sum().backward()\nmain()"
    script, out, weights = project(f"{HEAD}network = small(3)\n{main}")
    with pytest.raises(InputError, match="line 10, changes `network`"):
        wrap(script, out, weights)
    assert not out.exists()
