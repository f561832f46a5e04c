"""How unlike the training images a case is, judged by what the network's last linear layer receives."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from monai_conformal.errors import InputError
from monai_conformal.files import replacing

OUTLIER_KEY = "outlier_score"
IN_BUNDLE = "models/outliers.safetensors"

_MOST_FEATURES = 2400
_MOST_AXES = 64
_REMEDY = "Remove the file. To keep the outlier test, make the file again with fit-outliers."


@dataclass(frozen=True)
class OutlierModel:
    """The Mahalanobis distance under probabilistic PCA (Tipping and Bishop, 1999), per feature."""

    width: Tensor
    mean: Tensor
    scale: Tensor
    axes: Tensor
    variances: Tensor  # along each axis, and last across all others

    @classmethod
    def fit(cls, features: Tensor) -> Self:
        if len(features) < 3:
            raise InputError(f"There are only {len(features)} images to fit the outlier test on. Give a few hundred.")
        kept = _thinned(features.cpu()).double()
        mean, scale = kept.mean(dim=0), kept.std(dim=0).clamp(min=1e-3)
        _, singular, axes = torch.linalg.svd((kept - mean) / scale, full_matrices=False)
        variances, count = singular.square() / len(kept), min(_MOST_AXES, len(kept) // 4, kept.shape[1] // 2)
        rest = variances[count:].sum(dim=0, keepdim=True) / (kept.shape[1] - count)
        variances = torch.cat([variances[:count], rest]).clamp(min=1e-6)
        return cls(torch.tensor(features.shape[1]), mean.float(), scale.float(), axes[:count].half(), variances.float())

    @classmethod
    def load(cls, path: Path | str) -> Self:
        try:
            return cls(**load_file(path))
        except (OSError, SafetensorError, TypeError) as error:
            raise InputError(f"{path} is missing or damaged. {_REMEDY}") from error

    def save(self, path: Path | str) -> None:
        with replacing(Path(path), shared=True) as scratch:
            scratch.write_bytes(save({name: tensor.contiguous() for name, tensor in vars(self).items()}))

    def __call__(self, features: Tensor) -> Tensor:
        """Per case, from (passes, cases, features). A case that takes several passes is as odd as its oddest."""
        if features.shape[-1] != self.width:
            raise InputError(f"The outlier test in {IN_BUNDLE} was made for another network. {_REMEDY}")
        axes, standard = self.axes.double(), (_thinned(features).cpu().double() - self.mean) / self.scale
        along = standard @ axes.T
        across = (standard - along @ axes).square().sum(dim=-1, keepdim=True)
        distances = (torch.cat([along.square(), across], dim=-1) / self.variances).sum(dim=-1)
        return distances.amax(dim=0) / len(self.mean)


def _thinned(features: Tensor) -> Tensor:
    """Neighbouring features say much the same, and the file stays small."""
    return features[..., :: -(-features.shape[-1] // _MOST_FEATURES)]


@contextmanager
def recorded_features(network: torch.nn.Module) -> Iterator[list[Tensor]]:
    """Fills the list with the last linear layer's input, once for each pass through the network."""
    layers = [module for module in network.modules() if isinstance(module, torch.nn.Linear)]
    if not layers:
        raise InputError("The outlier test needs a network that ends in a torch.nn.Linear, and is not TorchScript.")
    passes: list[Tensor] = []

    def record(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        passes.append(inputs[0].detach().as_subclass(Tensor).flatten(1).float())

    with layers[-1].register_forward_pre_hook(record):
        yield passes


def stacked(passes: list[Tensor], cases: int) -> Tensor:
    """(passes, cases, features)."""
    if not passes or (cases > 1 and any(len(each) != cases for each in passes)):
        raise InputError(
            "The network's last torch.nn.Linear layer does not get one input per case, so the outlier test can't "
            "run. Use this network without an outlier test."
        )
    return torch.unflatten(torch.cat(passes), 0, (-1, cases))
