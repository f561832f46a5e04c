import shutil
import socket

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from monai_conformal.errors import InputError
from monai_conformal.networks import HeadCheckpointLoader, LinearProbe, train_head
from tests.needs import DEVICES
from tests.tiny_encoder import make_encoder


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.mark.parametrize("device", DEVICES)
def test_training_learns_a_findings_height_and_saves_only_the_head(encoder, tmp_path, device):
    labels = torch.arange(40) % 2
    images = torch.rand(40, 3, 224, 224, generator=torch.Generator().manual_seed(0)) / 10
    images[labels == 0, :, :56] += 0.8
    images[labels == 1, :, -56:] += 0.8
    trained = LinearProbe(encoder, 2, [4]).to(device)
    train_head(trained, [{"image": images[:20], "label": labels[:20]}], 0.001, tmp_path / "head.safetensors")

    loaded = LinearProbe(encoder, 2, [4]).to(device)
    HeadCheckpointLoader(tmp_path / "head.safetensors", loaded)(None)
    assert set(load_file(tmp_path / "head.safetensors")) == {"weight", "bias"}
    assert all(torch.equal(value, loaded.state_dict()[name]) for name, value in trained.state_dict().items())
    assert loaded(images[20:].to(device)).argmax(dim=1).tolist() == labels[20:].tolist()


@pytest.mark.parametrize("fault", ["missing", "damaged", "other shape"])
def test_an_unusable_head_is_named(encoder, tmp_path, fault):
    file = tmp_path / "head.safetensors"
    if fault == "damaged":
        file.write_text("version https://git-lfs.github.com/spec/v1")
    if fault == "other shape":
        save_file({"weight": torch.zeros(2, 3), "bias": torch.zeros(2)}, file)
    message = "missing.*configs/train.yaml" if fault == "missing" else "damaged or made for another"
    with pytest.raises(InputError, match=rf"head\.safetensors is {message}"):
        HeadCheckpointLoader(file, LinearProbe(encoder, 2))(None)


def test_layers_that_the_encoder_lacks_are_refused(encoder):
    with pytest.raises(InputError, match="from 1 to 11"):
        LinearProbe(encoder, 2, [12])


def test_an_encoder_with_missing_weights_is_not_filled_with_random_ones(encoder, tmp_path):
    copy = shutil.copytree(encoder, tmp_path / "copy")
    weights = load_file(f"{encoder}/model.safetensors")
    del weights["embeddings.cls_token"]
    save_file(weights, copy / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks embeddings\.cls_token"):
        LinearProbe(str(copy), 2)


@pytest.mark.parametrize("name", ["", "no/such/folder"])
def test_a_folder_without_an_encoder_tells_the_cure(tmp_path, name):
    with pytest.raises(InputError, match="MONAI_CONFORMAL_ENCODER"):
        LinearProbe(str(tmp_path / name), 2)


@pytest.mark.parametrize("hub", ["offline", "closed", "silent"])
def test_a_hub_that_cannot_be_reached_tells_the_cure(tmp_path, monkeypatch, hub):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if hub == "silent":
            server.listen()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", hub == "offline")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
        with pytest.raises(InputError, match=r"could not be downloaded.*MONAI_CONFORMAL_ENCODER"):
            LinearProbe("facebook/dinov2-small", 2)
