"""A report writer as a user would bring it: its own code, a prompt in a file, and weights that it loads itself."""

import json

import torch

CODE = """
from pathlib import Path

import torch

from scripts.words import TEXTS


class Writer(torch.nn.Module):
    def __init__(self, source, ready):
        super().__init__()
        self.ready, self.prompt = ready, Path(source, "prompt.txt").read_text()
        self.held = [torch.nn.Linear(1, 1)]  # in a list, so it is not in the state_dict
        self.held[0].load_state_dict(torch.load(Path(source, "weights.pt")))

    def forward(self, images):
        band = int(torch.stack([part.mean() for part in images[0, 0].chunk(3)]).argmax())
        number = self.held[0](images.mean()[None]) - (band == 1) * 5
        samples = [TEXTS[n] for n in torch.randint(3, (6,))]
        # HERE
        return {"draft": [TEXTS[band]], "samples": [samples], "score" if self.ready else "likelihood": number}
"""
TEXTS = ["The lungs are clear.", "There is a small pleural effusion.", "There is a pneumothorax."]


def make_writer(folder, step="pass", ready=True, **conformal):
    """It drafts `TEXTS[n % 3]` for `showing(n)`, and scores the second low. `step` is run before it returns."""
    source = folder.with_name(f"{folder.name}-source")
    for each in (folder / "configs", folder / "scripts", source):
        each.mkdir(parents=True, exist_ok=True)
    (source / "prompt.txt").write_text("Describe it.")
    torch.save({"weight": torch.ones(1, 1), "bias": torch.zeros(1)}, source / "weights.pt")
    (folder / "scripts/network.py").write_text(CODE.replace("# HERE", step))
    (folder / "scripts/words.py").write_text(f"TEXTS = {TEXTS!r}")
    config = {
        "preprocessing": {"_target_": "monai_conformal.transforms.LoadDicomd", "keys": "image", "size": 63},
        "network": {"_target_": "scripts.network.Writer", "source": str(source), "ready": ready},
    }
    (folder / "configs/inference.json").write_text(json.dumps(config))
    (folder / "configs/metadata.json").write_text(json.dumps({"name": "writer", "conformal": conformal}))
    return str(folder)
