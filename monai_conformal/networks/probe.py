"""A frozen vision transformer with a linear head."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from ignite.engine import Engine, Events
from monai.utils import CommonKeys
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch.nn import functional

from monai_conformal.errors import InputError, listed, untrained
from monai_conformal.files import replacing
from monai_conformal.inferers.outliers import OutlierModel
from monai_conformal.inferers.precision import full_float32
from monai_conformal.networks.encoder import IMAGENET_MEAN, IMAGENET_STD, load_encoder

_BANDS = 4


class LinearProbe(torch.nn.Module):
    """A classifier made of a frozen vision transformer and a linear head, as in the `chest_xray` bundle.

    It takes images with three channels and values in [0, 1], and returns logits. From each layer that it reads, the
    head gets the class token, the maximum over the patches, and their means in four bands from top to bottom. The bands
    preserve the height at which a finding lies.

    Args:
        encoder: a DINOv2 model, as its name on the Hugging Face hub or as a folder.
        out_channels: the number of classes.
        inner_layers: the layers that the head reads in addition to the encoder's output, counted from 1.

    Attributes:
        head: the linear layer, which is the only part that is trained.

    Raises:
        InputError: the encoder can't be read or downloaded, or has no such inner layer.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, encoder: str, out_channels: int, inner_layers: Sequence[int] = ()) -> None:
        super().__init__()
        self.encoder = load_encoder(encoder).requires_grad_(False)
        depth, width = self.encoder.config.num_hidden_layers, self.encoder.config.hidden_size
        if not all(0 < layer < depth for layer in inner_layers):
            raise InputError(f"inner_layers is {list(inner_layers)}. For {encoder}, give layers from 1 to {depth - 1}.")
        self.inner_layers = tuple(inner_layers)
        self.head = torch.nn.Linear((len(inner_layers) + 1) * (_BANDS + 2) * width, out_channels)
        # As buffers, these count as weights in the fingerprint.
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(3, 1, 1))
        self.register_buffer("layers_read", torch.tensor([*inner_layers, depth]))

    @full_float32()
    def features(self, images: torch.Tensor) -> torch.Tensor:
        """Return the head's input for a batch of images, with the shape (images, features)."""
        output = self.encoder((images.as_subclass(torch.Tensor) - self.mean) / self.std, output_hidden_states=True)
        layers = [*(output.hidden_states[layer] for layer in self.inner_layers), output.last_hidden_state]
        return torch.cat([_pooled(tokens) for tokens in layers], dim=1)

    @full_float32()
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return the logits of a batch of images, with the shape (images, classes)."""
        logits: torch.Tensor = self.head(self.features(images))
        return logits


def _pooled(tokens: torch.Tensor) -> torch.Tensor:
    tokens = functional.layer_norm(tokens, tokens.shape[-1:])
    patches = tokens[:, 1:]  # row by row
    bands = [band.mean(dim=1) for band in patches.tensor_split(_BANDS, dim=1)]
    return torch.cat([tokens[:, 0], patches.amax(dim=1), *bands], dim=1)


class HeadCheckpointLoader:
    """A handler that loads the head of a `LinearProbe` when an engine starts, like MONAI's `CheckpointLoader`.

    Args:
        load_path: the safetensors file that `train_head` wrote.
        network: the probe to load the head into.
    """

    def __init__(self, load_path: str | Path, network: LinearProbe) -> None:
        self.load_path = load_path
        self.network = network

    def attach(self, engine: Engine) -> None:
        """Attach the handler to an engine. MONAI's evaluators do this for their `val_handlers`."""
        engine.add_event_handler(Events.STARTED, self)

    def __call__(self, engine: Engine) -> None:
        """Load the head.

        Raises:
            InputError: the file is missing, damaged or made for another encoder.
        """
        if not Path(self.load_path).exists():
            raise untrained(self.load_path)
        try:
            self.network.head.load_state_dict(load_file(self.load_path))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise InputError(
                f"{self.load_path} is damaged or made for another encoder. Copy it again, or run the bundle's "
                "train config."
            ) from error


def train_head(
    network: LinearProbe,
    data_loader: Iterable[Mapping[str, torch.Tensor]],
    penalty: float,
    save_path: str | Path,
    bfloat16: bool = False,
    outliers_path: str | Path | None = None,
) -> None:
    """Fit the head of a `LinearProbe` by logistic regression, and save it. Each image is encoded only once.

    Args:
        network: the probe, on the device to train on.
        data_loader: batches with the keys `image` and `label`, which holds a class index.
        penalty: the weight of the L2 penalty.
        save_path: the safetensors file to write, for `HeadCheckpointLoader`.
        bfloat16: whether to encode in bfloat16, which is faster on processors that support it. The head is always
            fitted in float32.
        outliers_path: if given, an outlier test is fitted on the same features and saved to this file.

    Raises:
        InputError: a class has no training image.
    """
    device = network.head.weight.device
    features, labels = [], []
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
        network.eval()
        for batch in track(data_loader, "Encoding", console=Console(stderr=True)):
            features.append(network.features(batch[CommonKeys.IMAGE].to(device)).float())
            labels.append(batch[CommonKeys.LABEL].to(device))
    head = fit_logistic(torch.cat(features), torch.cat(labels), network.head.out_features, penalty)
    network.head.load_state_dict(head)
    with replacing(Path(save_path), shared=True) as scratch:
        scratch.write_bytes(save(head))
    if outliers_path:
        OutlierModel.fit(torch.cat(features)).save(outliers_path)


def fit_logistic(features: torch.Tensor, labels: torch.Tensor, classes: int, penalty: float) -> dict[str, torch.Tensor]:
    """A linear layer's weight and bias. The penalty acts on standardised features whose variances sum to 1."""
    if absent := sorted(set(range(classes)) - set(labels.tolist())):
        raise InputError(f"No training image has the class numbered {listed(absent)}, counted from 0. Add some.")
    mean = features.mean(dim=0)
    scale = features.std(dim=0).clamp(min=1e-3) * features.shape[1] ** 0.5
    standardised = (features - mean) / scale
    weight = features.new_zeros(classes, features.shape[1]).requires_grad_()
    bias = features.new_zeros(classes).requires_grad_()
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = functional.cross_entropy(functional.linear(standardised, weight, bias), labels)
        value = value + penalty / 2 * weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    unscaled = weight.detach() / scale
    return {"weight": unscaled, "bias": bias.detach() - unscaled @ mean}
