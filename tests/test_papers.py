"""The scripts behind "The papers' experiments" in docs/results.md."""

import csv
import io
import runpy
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from monai.bundle import run
from PIL import Image

from monai_conformal.models.model import Model
from monai_conformal.pipeline.infer.run import infer_folder
from tests.archives import rows_of
from tests.tiny_encoder import make_encoder

SCRIPTS = Path(__file__).resolve().parents[1] / "scripts"


@pytest.fixture
def script(monkeypatch):
    def call(name, *arguments):
        monkeypatch.syspath_prepend(SCRIPTS)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")

    return call


@pytest.fixture
def data(tmp_path):
    """Twenty patients with two grey images each."""
    folder, rng = tmp_path / "grades", np.random.default_rng(0)
    folder.mkdir()
    with zipfile.ZipFile(folder / "images.zip", "w") as images:
        for n in range(40):
            Image.fromarray(rng.integers(0, 255, (32, 32), np.uint8)).save(jpeg := io.BytesIO(), "JPEG")
            images.writestr(f"{n}.jpg", jpeg.getvalue())
    rows = [f"{n},p{n // 2},{('low', 'high')[n % 2]},{n % 6}" for n in range(40)]
    (folder / "cases.csv").write_text("\n".join(["id,patient_id,label,fitzpatrick", *rows]))
    return folder


def test_the_tables_share_no_patient_and_the_copy_trains_on_their_classes(script, data, tmp_path, monkeypatch):
    out = tmp_path / "out"
    script("prepare_other_classes.py", data, out, "--size", 112)
    train, held_out = rows_of(out / "train.csv"), rows_of(out / "held_out.csv")
    assert len(train) + len(held_out) == 40
    assert not {row["patient_id"] for row in train} & {row["patient_id"] for row in held_out}
    assert all(row["fitzpatrick"] == str(int(row["id"]) % 6) for row in held_out)

    monkeypatch.setenv("MONAI_CONFORMAL_ENCODER", make_encoder(tmp_path / "encoder"))
    root = out / "bundle"
    run(config_file=str(root / "configs/train.yaml"), bundle_root=str(root), dataset_dir=str(out), logging_file=False)
    with pytest.warns(UserWarning, match="has no row for"):
        infer_folder(out / "images", root, out / "scores.csv", out / "held_out.csv")
    scores = rows_of(out / "scores.csv")
    assert {row["id"] for row in scores} == {row["id"] for row in held_out}  # grey, which skin_lesion would skip
    assert [name for name in scores[0] if name.startswith("logit_")] == ["logit_high", "logit_low"]
    assert Model(root).preprocessing({"image": str(out / held_out[0]["image"])})["image"].shape == (3, 112, 112)


def test_an_earlier_bundle_and_a_size_between_patches_are_refused(script, data, tmp_path, capsys):
    (tmp_path / "out/bundle").mkdir(parents=True)
    for arguments, complaint in [((), "bundle exists"), (("--size", 100), "give a multiple")]:
        with pytest.raises(SystemExit):
            script("prepare_other_classes.py", data, tmp_path / "out", *arguments)
        assert complaint in capsys.readouterr().err
    assert not (tmp_path / "out/train.csv").exists()


def test_shuffling_tells_a_real_disparity_from_chance(script, tmp_path, capsys):
    """The model knows nothing of site b. One threshold for all covers it less than one per site."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(600, 8))
    logits[:300, 0] += 4
    with (tmp_path / "scores.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "patient_id", "label", "site", *(f"logit_c{k}" for k in range(8))])
        writer.writerows([n, n, "c0", "ab"[n // 300], *row] for n, row in enumerate(logits))
    (tmp_path / "policy.yaml").write_text("alpha: 0.1\nboundary: random\ngroups: [{attribute: site}]")
    script("measure_disparity.py", tmp_path / "scores.csv", tmp_path / "policy.yaml", "--splits", 4, "--shuffles", 9)
    lines = {tuple(line.split()[:2]): line.split()[2:] for line in capsys.readouterr().out.splitlines()}
    observed, shuffled, p = map(float, lines["naive", "75%"])
    assert observed > 0.3
    assert shuffled < 0.1
    assert p == 0.1  # the least that nine shuffles can give
    assert float(lines["gaps", "75%"][0]) < observed
