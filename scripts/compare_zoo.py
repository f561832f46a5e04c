"""Compare the package's logits and masks with those of the model zoo's bundles' own evaluators.

    python scripts/compare_zoo.py path/to/model-zoo [BUNDLE ...]

Each bundle is copied and given random weights; no other file of it changes, and nothing is downloaded. The results in
docs/results.md are for the zoo's commit dfae206, with MONAI 1.6.2, torch 2.13.0 and torchvision 0.28.0, on a CPU.

For a classifier, it prints the largest difference over 12 pictures, in the files that the bundle was written for and
as DICOM. Then it calibrates and decides with the overlays under `python -m monai.bundle run`, and compares those
decisions with the package's. All 12 sets were the same for each bundle.

    classifier                                    needs
    breast_density_classification 0.1.6           torchvision
    classification_template 0.0.2                 `loader: grey` for DICOM
    endoscopic_inbody_classification 0.4.9        nothing
    pathology_nuclei_classification 0.2.0         tensorboard; `other_files` for its masks

For a segmentation, it prints how many voxels of the model's mask differ from the mask that the bundle saves, for its
own kind of file and for DICOM. The case is a picture, or a small volume that is flipped, oblique and anisotropic. The
bundle's own run is kept from undoing a normalisation. The first five run by default; name the others to run them.

    segmentation                                  structures  needs
    spleen_ct_segmentation 0.5.9                  1           nothing
    brats_mri_segmentation 0.5.2                  3           `values` of [1, 4], [1, 2, 4] and [4]; four NIfTI files
                                                              a case, through `score_maps`; DICOM is not possible
    wholeBody_ct_segmentation 0.2.5               104         nothing
    endoscopic_tool_segmentation 0.6.0            1           nothing
    segmentation_template 0.0.2                   3           nothing
    pediatric_abdominal_ct_segmentation 0.4.4     3           itk; `classes`
    prostate_mri_anatomy 0.3.4                    2           scikit-image
    renalStructures_UNEST_segmentation 0.2.5      3           einops
    ventricular_short_axis_3label 0.3.3           3           `input: volume`
    wholeBrainSeg_Large_UNEST_segmentation 0.2.5  132         einops

These bundles were not compared:

- multi_organ_segmentation and pancreas_ct_dints_segmentation keep their architecture in a file that comes with the
  weights. Their transforms are those of the spleen bundle.
- swin_unetr_btcv_segmentation passes `img_size`, which MONAI 1.6.2's SwinUNETR no longer takes.
- renalStructures_CECT_segmentation needs three registered phases under separate keys.
- spleen_deepedit_annotation, pathology_nuclick_annotation and vista3d need clicks or prompts beside the image.
- pathology_nuclei_segmentation_classification and vista2d find single cells, and give no score per structure.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import nibabel
import numpy as np
import torch
from monai.bundle import ConfigWorkflow
from monai.engines import IterationEvents
from monai.transforms import NormalizeIntensityd
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid
from scipy.ndimage import zoom

from monai_conformal.calibration.api import predict
from monai_conformal.dicom.volumes import read_volume
from monai_conformal.models.bundle import shipped_folder
from monai_conformal.models.config import read_inference_config
from monai_conformal.models.model import Model
from monai_conformal.tasks import as_policy

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.volumes import ct_series, saved

COUNT = 12
SETTINGS = {
    "breast_density_classification": {},
    "classification_template": {"loader": "grey"},
    "endoscopic_inbody_classification": {},
    "pathology_nuclei_classification": {"other_files": {"label": "{stem}.mask.png"}},
}
BRATS = {"Tumor core": [1, 4], "Whole tumor": [1, 2, 4], "Enhancing tumor": [4]}
SEGMENTATIONS = {
    "spleen_ct_segmentation": {},
    "brats_mri_segmentation": {"classes": [{"name": name, "values": values} for name, values in BRATS.items()]},
    "wholeBody_ct_segmentation": {},
    "endoscopic_tool_segmentation": {},
    "segmentation_template": {},
}
OTHER_POLICIES = {
    "pediatric_abdominal_ct_segmentation": {"classes": ["liver", "spleen", "pancreas"]},
    "ventricular_short_axis_3label": {"model": {"input": "volume"}},
}


def give_random_weights(root: Path) -> None:
    torch.manual_seed(0)
    if "breast" in root.name:  # its config asks for ImageNet weights, which the checkpoint then replaces
        from torchvision.models import Inception_V3_Weights, inception_v3

        cached = Path(torch.hub.get_dir(), "checkpoints", Path(Inception_V3_Weights.DEFAULT.url).name)
        cached.parent.mkdir(parents=True)
        torch.save(inception_v3(init_weights=False).state_dict(), cached)
    network = read_inference_config(root).get_parsed_content("network_def")
    if "endoscopic_tool" in root.name:  # or its mask would be the same everywhere
        torch.optim.swa_utils.update_bn([torch.rand(2, 3, 128, 128)], network)
    (root / "models").mkdir(exist_ok=True)
    torch.save(network.state_dict(), root / "models" / ("dynunet_FT.pt" if "pediatric" in root.name else "model.pt"))


def make_cases(root: Path, folder: Path) -> list[dict]:
    if "breast" in root.name:
        smallest = sorted(root.glob("sample_data/*/*.jpg"), key=lambda file: file.stat().st_size)[:COUNT]
        return [{"image": shutil.copy(file, folder), "label": "ABCD".index(file.parent.name)} for file in smallest]
    random, cases = np.random.default_rng(0), []
    for number in range(COUNT):
        coarse = random.integers(20, 235, (6, 6) if "template" in root.name else (6, 6, 3), np.uint8)
        Image.fromarray(coarse).resize((128, 96), Image.Resampling.BICUBIC).save(folder / f"{number}.png")
        cases.append({"image": str(folder / f"{number}.png"), "label": number % 2})
        if "nuclei" in root.name:
            mask = Image.fromarray((coarse[..., 0] > 160).astype(np.uint8)).resize((128, 96))
            mask.save(folder / f"{number}.mask.png")
            cases[-1] |= {"label": str(folder / f"{number}.mask.png"), "truth": number % 2}
    return cases


def as_dicom(picture: str) -> Path:
    pixels, image = np.asarray(Image.open(picture)), Dataset()
    image.file_meta = FileMetaDataset()
    image.SOPClassUID = uid.SecondaryCaptureImageStorage
    image.StudyInstanceUID, image.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
    image.set_pixel_data(pixels, "RGB" if pixels.ndim == 3 else "MONOCHROME2", 8)
    image.save_as(file := Path(picture).with_suffix(".dcm"), enforce_file_format=True)
    return file


def own_logits(root: Path, config: Path, overrides: Path) -> torch.Tensor:
    outputs = []
    workflow = ConfigWorkflow([str(config), str(overrides)], workflow_type="infer", bundle_root=str(root))
    workflow.initialize()
    evaluator = workflow.parser.get_parsed_content("evaluator")
    evaluator.add_event_handler(
        IterationEvents.FORWARD_COMPLETED,
        lambda engine: outputs.append(torch.tensor(engine.state.output["pred"].tolist())),
    )
    evaluator.run()
    return torch.cat(outputs)


def compare(root: Path, folder: Path) -> None:
    give_random_weights(root)
    cases = make_cases(root, folder)
    config, overrides = next(root.glob("configs/inference.*")), folder / "data.json"
    data = {"dataset::data": cases, "dataloader::batch_size": 1, "dataloader::num_workers": 0, "finalize": []}
    overrides.write_text(json.dumps(data))
    policy = folder / "policy.yaml"
    policy.write_text(json.dumps({"alpha": 0.3, "model": SETTINGS[root.name]}))

    model = Model(root, "cpu", as_policy(policy))
    ours = torch.stack(model.score(case["image"] for case in cases))
    dicom = torch.stack(model.score(as_dicom(case["image"]) for case in cases))
    theirs = own_logits(root, config, overrides)

    run = [sys.executable, "-m", "monai.bundle", "run", "--bundle_root", str(root), "--config_file"]
    for overlay in ("calibrate", "predict"):
        files = str([str(config), str(overrides), f"{shipped_folder('configs') / overlay}.yaml"])
        truth = ["--label_key", "truth"] if "truth" in cases[0] else []
        done = subprocess.run([*run, files, *truth], capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
    decided = [json.loads(line)["set"] for line in (folder / "conformal/decisions.jsonl").read_text().splitlines()]
    expected = predict("calibration.json", logits=ours, classes=model.classes, model=model.fingerprint)
    same = sum(list(one.set) == other for one, other in zip(expected, decided, strict=True))
    print(
        f"{root.name} {model.version}: largest difference {(ours - theirs).abs().max():g} for its own files, "
        f"{(dicom - theirs).abs().max():g} for DICOM (logits vary by {theirs.std(dim=0).mean():.2g} between cases); "
        f"{same} of {len(cases)} sets the same under the overlays",
        flush=True,
    )


def segmentation_case(root: Path, folder: Path) -> tuple[list[Path], list[Path]]:
    """The bundle's own kind of files, and the same as DICOM. The volume is flipped, oblique and anisotropic."""
    if "endoscopic" in root.name:
        picture = make_cases(root, folder)[0]["image"]
        return [Path(picture)], [as_dicom(picture)]
    random, files = np.random.default_rng(0), []
    for number in range(4 if "brats" in root.name else 1):
        values = zoom(random.integers(-150, 250, (4, 6, 8)), (6, 8, 8), order=1)
        series = saved(ct_series(values, orientation=(-0.8, 0.6, 0, -0.6, -0.8, 0)), folder / "series")
        files.append(folder / f"{number}.nii.gz")
        nibabel.save(nibabel.Nifti1Image(values.T.astype(np.float32), read_volume(series).affine), files[-1])
    return files, series if len(files) == 1 else []


def compare_masks(root: Path, folder: Path) -> None:
    give_random_weights(root)
    files, dicom = segmentation_case(root, folder)
    policy = as_policy({"task": "segmentation", "alpha": 0.1} | (SEGMENTATIONS | OTHER_POLICIES).get(root.name, {}))
    model = Model(root, "cpu", policy)
    ours = [model.score_maps(case) for case in (files, dicom) if case]

    data = [{"image": str(files[0]) if len(files) == 1 else list(map(str, files))}]
    overrides = {"dataset::data": data, "dataloader::num_workers": 0}
    overrides |= {"dataset_dir": str(folder), "output_dir": str(folder / "saved")}
    config = str(next(root.glob("configs/inference.*")))
    workflow = ConfigWorkflow(config, workflow_type="infer", bundle_root=str(root), **overrides)
    workflow.initialize()
    # As in the MONAI that the bundles were written for, whose Invertd did not undo a normalisation on their masks.
    with patch.object(NormalizeIntensityd, "inverse", lambda _, data: data, create=True):
        workflow.parser.get_parsed_content("evaluator").run()
    [file] = (one for one in (folder / "saved").rglob("*") if one.is_file())
    theirs = np.asarray(Image.open(file)).T // 255 if file.suffix == ".png" else nibabel.load(file).get_fdata().round()

    values = [policy.entry(name).values or [place] for place, name in enumerate(model.classes, 1)]
    wrong = [sum((maps.structure(k)[1] != np.isin(theirs, own)).sum() for k, own in enumerate(values)) for maps in ours]
    print(
        f"{root.name} {model.version}: {wrong[0]} voxels differ for its own files"
        f"{f', {wrong[1]} for DICOM' if dicom else ''} ({len(values)} structures; the saved mask has "
        f"{len(np.unique(theirs))} values, and {np.mean(theirs > 0):.0%} of it is no background)",
        flush=True,
    )


def main(zoo: str, *names: str) -> None:
    for name in names or (*SETTINGS, *SEGMENTATIONS):
        with TemporaryDirectory() as scratch:
            root = Path(shutil.copytree(Path(zoo, "models", name), Path(scratch, name)))
            os.environ |= {"TORCH_HOME": scratch, "PYTHONPATH": str(root)}
            sys.path.insert(0, str(root))  # for its scripts
            with chdir(scratch):
                (compare if name in SETTINGS else compare_masks)(root, Path(scratch))
            sys.modules.pop("scripts", None)


if __name__ == "__main__":
    main(*sys.argv[1:])
