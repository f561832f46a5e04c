"""The network and the preprocessing of source.py, set up for inference. `wrap` copies this file into a bundle."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from monai.transforms import Compose, MapTransform, RandomizableTransform


def as_network(network: Any) -> torch.nn.Module:
    """A module, given as that or as its class or function, without the wrappers that serve only training."""
    built = network if isinstance(network, torch.nn.Module) else network()
    if not isinstance(built, torch.nn.Module):
        raise TypeError(f"network gives a {type(built).__name__}, not a torch.nn.Module")
    if isinstance(built, torch.nn.DataParallel):
        return as_network(built.module)
    return as_network(built._orig_mod) if hasattr(built, "_orig_mod") else built  # from torch.compile


def with_logits(images: torch.Tensor, network: torch.nn.Module) -> Any:
    """An inferer for a network that gives its logits among other things, as Hugging Face's do."""
    return network(images.as_subclass(torch.Tensor))["logits"]


def as_preprocessing(preprocessing: Any) -> Compose:
    """It needs no key but `image`, and its augmentations are never drawn."""
    whole = as_compose(preprocessing)
    for step in augmentations(whole):
        step.prob = 0.0
    for step in _steps(whole):
        if isinstance(step, MapTransform) and tuple(step.keys) != ("image",):
            step.allow_missing_keys = True
    return whole


def as_compose(preprocessing: Any) -> Compose:
    if inspect.isfunction(preprocessing) or inspect.isclass(preprocessing):
        parameters = inspect.signature(preprocessing).parameters.values()
        if all(one.default is not one.empty for one in parameters):  # it makes the transform
            preprocessing = preprocessing()
    return preprocessing if type(preprocessing) is Compose else Compose(preprocessing)


def augmentations(whole: Compose) -> list[RandomizableTransform]:
    """The steps that training applied to some images only."""
    return [step for step in _steps(whole) if isinstance(step, RandomizableTransform) and 0 < step.prob < 1]


def _steps(transform: Any) -> Iterator[Any]:
    yield transform
    for step in transform.transforms if isinstance(transform, Compose) else ():
        yield from _steps(step)
