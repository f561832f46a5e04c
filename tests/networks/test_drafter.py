import shutil

import numpy as np
import pytest
import torch
from transformers import ViTConfig, ViTForImageClassification

from monai_conformal.dicom.pixels import load_pixels
from monai_conformal.errors import InputError
from monai_conformal.networks import ImageTokens, ReportDrafter, reported_cases, train_drafter
from monai_conformal.networks.drafter import IMAGE_TOKENS
from tests.tiny_drafter import REPORTS, make_drafter_bundle, showing

IMAGES = torch.from_numpy(np.stack([load_pixels(showing(n), 224, 3) for n in range(3)]))


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    root = make_drafter_bundle(tmp_path_factory.mktemp("drafter"))
    return ImageTokens(str(root / "encoder")), root / "models/drafter"


def rows(output):
    return [dict(zip(output, row, strict=True)) for row in zip(*output.values(), strict=True)]


def test_samples_depend_on_the_image_and_the_seed_alone(parts):
    drafter = ReportDrafter(*parts, temperature=2, max_tokens=30)
    state = torch.get_rng_state()
    together = rows(drafter(IMAGES))
    assert torch.equal(state, torch.get_rng_state())
    assert all(len(row) == 11 and len(set(row.values())) > 4 for row in together)
    with torch.autocast("cpu"):
        assert rows(drafter(IMAGES.flip(0)))[::-1] == together
    assert rows(drafter(IMAGES[1:2])) == together[1:2]
    reseeded = rows(ReportDrafter(*parts, temperature=2, max_tokens=30, seed=1)(IMAGES))
    assert reseeded != together
    assert [row["draft"] for row in reseeded] == [row["draft"] for row in together] == REPORTS


def test_the_likelihood_is_that_of_one_pass_without_a_cache(parts):
    drafter = ReportDrafter(*parts)
    for image, row in zip(IMAGES, rows(drafter(IMAGES)), strict=True):
        ids = torch.tensor([*drafter.tokenizer(row["draft"])["input_ids"], drafter.tokenizer.eos_token_id])
        embeddings = [drafter.bridge(drafter.encoder(image[None]))[0], drafter.decoder.get_input_embeddings()(ids)]
        logits = drafter.decoder(inputs_embeds=torch.cat(embeddings)[None]).logits[0, IMAGE_TOKENS - 1 : -1]
        assert torch.equal(logits.argmax(dim=1), ids)
        assert row["likelihood"] == pytest.approx(-torch.nn.functional.cross_entropy(logits, ids).item(), abs=1e-5)


def test_a_draft_that_is_cut_off_is_empty(parts):
    length = len(ReportDrafter(*parts).tokenizer(REPORTS[0])["input_ids"]) + 1
    assert ReportDrafter(*parts, max_tokens=length)(IMAGES[:2])["draft"] == [REPORTS[0], ""]
    assert ReportDrafter(*parts, max_tokens=length - 1)(IMAGES[:1])["draft"] == [""]


@pytest.mark.parametrize("setting", [{"drafts": 0}, {"temperature": 0}, {"max_tokens": 1000}])
def test_bad_settings_are_refused(parts, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        ReportDrafter(*parts, **setting)


@pytest.mark.parametrize("file", ["bridge.safetensors", "model.safetensors", "tokenizer.json", "config.json"])
def test_a_checkpoint_that_is_not_whole_is_refused(parts, tmp_path, file):
    folder = shutil.copytree(parts[1], tmp_path / "copy")
    for damage in (lambda path: path.write_bytes(path.read_bytes()[:50]), lambda path: path.unlink()):
        damage(folder / file)
        with pytest.raises(InputError, match="copy"):
            ReportDrafter(parts[0], folder)


def test_a_pretrained_decoder_is_fine_tuned_behind_a_vit_classifier(parts, tmp_path):
    config = ViTConfig(hidden_size=12, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, patch_size=56)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    encoder = ImageTokens(str(tmp_path / "vit"))
    with pytest.raises(InputError, match="another encoder"):
        ReportDrafter(encoder, parts[1])
    folder = shutil.copytree(parts[1], tmp_path / "drafter")
    pairs = [{"image": IMAGES, "reference": REPORTS[::-1]}]
    train_drafter(encoder, pairs, folder, decoder=folder, epochs=60, learning_rate=0.01)
    assert ReportDrafter(encoder, folder)(IMAGES)["draft"] == REPORTS[::-1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["drafter", "vit"]


def test_training_replaces_only_a_drafter(parts, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="something other than a drafter"):
        train_drafter(parts[0], [{"image": IMAGES, "reference": REPORTS}], tmp_path)
    assert (tmp_path / "notes.txt").exists()


def test_a_row_without_a_report_is_refused(tmp_path):
    (tmp_path / "a.png").touch()
    (tmp_path / "train.csv").write_text("id,image,reference\n1,a.png,Clear.\n2,a.png,\n")
    with pytest.raises(InputError, match="3: the reference is empty"):
        reported_cases(tmp_path / "train.csv")
