"""Monte Carlo dropout (Gal and Ghahramani, ICML 2016)."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from monai.engines import IterationEvents, SupervisedEvaluator
from monai.inferers import Inferer, SimpleInferer
from monai.utils import CommonKeys
from torch.nn.modules.dropout import _DropoutNd

from monai_conformal.errors import InputError

MEASURES = ("uncertainty_max_probability", "uncertainty_variance", "uncertainty_entropy")

MAX_PASSES = 1000


class MonteCarloDropoutInferer(Inferer):
    """An inferer that measures uncertainty by Monte Carlo dropout, and leaves the network's output unchanged.

    Calling it returns the output of the deterministic network, so a calibration remains valid. `uncertainty` runs the
    passes with dropout. Its measures carry no guarantee and change no decision.

    If this is a bundle's `inferer`, `infer` adds the `uncertainty_*` columns to the score table. If it is also listed
    among an evaluator's handlers, it adds those keys to the evaluator's output.

    Only `torch.nn.Dropout` layers and their variants are switched on; batch normalisation stays in evaluation mode. The
    dropout masks are seeded by each case's input, so the result does not depend on order, batch or rank. They come from
    torch's global generator, which no other thread may use during the passes.

    Args:
        passes: how many times each case is run with dropout, from 2 to 1,000.
        rate: the rate of every dropout layer during the passes. By default each layer keeps its own rate.
        seed: the seed of the dropout masks.
        multilabel: whether each output is a separate label, which is read through a sigmoid.
        inferer: the inferer that runs the network, by default `SimpleInferer`. It must return logits.

    Raises:
        InputError: `passes` or `rate` is out of range.

    Example:
        >>> network = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 2))
        >>> measures = MonteCarloDropoutInferer(passes=5).uncertainty(torch.ones(3, 4), network)
        >>> [len(values) for values in measures.values()]
        [3, 3, 3]
    """

    def __init__(
        self,
        passes: int = 30,
        rate: float | None = None,
        seed: int = 0,
        multilabel: bool = False,
        inferer: Inferer | None = None,
    ) -> None:
        if not isinstance(passes, int) or not 2 <= passes <= MAX_PASSES:
            raise InputError(f"The number of dropout passes is {passes!r}. Give a whole number from 2 to {MAX_PASSES}.")
        if rate is not None and not (isinstance(rate, float) and 0 < rate < 1):
            raise InputError(f"The dropout rate is {rate!r}. Give a number between 0 and 1, such as 0.1.")
        self.passes = passes
        self.rate = rate
        self.seed = seed
        self.multilabel = multilabel
        self.inferer = inferer or SimpleInferer()

    def __call__(self, inputs: torch.Tensor, network: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the network once, without dropout, and return its output. Further arguments go to `inferer`."""
        with _evaluating(network):
            return self.inferer(inputs, network, *args, **kwargs)

    def uncertainty(self, inputs: torch.Tensor, network: torch.nn.Module) -> dict[str, torch.Tensor]:
        """Run the passes with dropout, and compute the three measures of Lu et al. (AAAI 2022).

        - `uncertainty_max_probability` is 1 minus the highest probability of the deterministic network.
        - `uncertainty_variance` is the variance of a class's probability over the passes, averaged over the classes.
        - `uncertainty_entropy` is the entropy of the mean probabilities in nats, divided by the number of classes.

        A single output counts as two classes. So does each label of a multi-label task, where the measures are averaged
        over the labels.

        Args:
            inputs: a batch of preprocessed cases.
            network: the network. Its layers get their modes and rates back afterwards.

        Returns:
            Each measure by name, with one value per case.

        Raises:
            InputError: the network uses no dropout layer, or is TorchScript.
        """
        rows = [measure_case(self, case, network, lambda one: self.inferer(one[None], network)[0]) for case in inputs]
        return dict(zip(MEASURES, torch.stack(rows).unbind(dim=1), strict=True))

    def attach(self, engine: SupervisedEvaluator) -> None:
        """Add the measures to an evaluator's output. MONAI's evaluators call this for their `val_handlers`."""
        engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._add_to_output)

    def _add_to_output(self, engine: SupervisedEvaluator) -> None:
        output: Any = engine.state.output
        output.update(self.uncertainty(output[CommonKeys.IMAGE], engine.network))


def measure_case(
    settings: MonteCarloDropoutInferer,
    case: torch.Tensor,
    network: torch.nn.Module,
    logits_of: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """The three measures for one prepared input. `logits_of` runs the network on it."""
    with torch.no_grad(), _evaluating(network):
        logits = logits_of(case.clone()).as_subclass(torch.Tensor)  # a network may change its input
        with _dropping(network, settings.rate), _seeded(case, settings.seed, network):
            passes = torch.stack([logits_of(case.clone()) for _ in range(settings.passes)])
    return uncertainty_measures(logits, passes.as_subclass(torch.Tensor), settings.multilabel)


def dropout_layers(network: torch.nn.Module, rate: float | None) -> list[_DropoutNd]:
    """The layers that would drop something. Without any, every pass would be the same, and feign certainty."""
    layers = [module for module in network.modules() if isinstance(module, _DropoutNd)]
    if not layers:
        raise InputError(
            "The network has no dropout layer, so Monte Carlo dropout can't measure its uncertainty. Use a network "
            "that was trained with torch.nn.Dropout layers and is not TorchScript, or leave out the dropout passes."
        )
    if not (active := [layer for layer in layers if rate or layer.p]):
        raise InputError(
            "The network's dropout layers all have the rate 0. Give a rate for the passes (--dropout-rate, or the "
            "inferer's `rate`), or use a network that was trained with dropout."
        )
    return active


@contextmanager
def _evaluating(network: torch.nn.Module) -> Iterator[None]:
    """MONAI's `eval_mode` would hand back a network whose frozen layers train."""
    modes = {module: module.training for module in network.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def _dropping(network: torch.nn.Module, rate: float | None) -> Iterator[None]:
    called = set()
    with ExitStack() as undo:
        for layer in dropout_layers(network, rate):
            undo.callback(setattr, layer, "p", layer.p)
            undo.callback(layer.train, False)
            # A hook also keeps torch's transformer layers off their fast path, which skips dropout.
            undo.enter_context(layer.register_forward_pre_hook(lambda module, _: called.add(module)))
            layer.train().p = rate or layer.p
        yield
    if not called:
        raise InputError(
            "None of the network's dropout layers is used outside training, so Monte Carlo dropout can't measure its "
            "uncertainty. Leave out the dropout passes."
        )


@contextmanager
def _seeded(case: torch.Tensor, seed: int, network: torch.nn.Module) -> Iterator[None]:
    values = case.as_subclass(torch.Tensor).detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    digest = hashlib.sha256(values.data)
    digest.update(str(seed).encode())
    gpus = {weight.get_device() for weight in network.parameters() if weight.is_cuda}
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(int.from_bytes(digest.digest()[:8]))
        yield


def uncertainty_measures(logits: torch.Tensor, passes: torch.Tensor, multilabel: bool) -> torch.Tensor:
    """1 − max p from a case's (classes,) logits; the variance and the entropy of the mean from (passes, classes)."""
    sampled = _distributions(passes, multilabel)
    return torch.stack(
        [
            (1 - _distributions(logits, multilabel).amax(dim=-1)).mean(),
            sampled.var(dim=0, correction=0).mean(),
            torch.special.entr(sampled.mean(dim=0)).mean(),
        ]
    )


def _distributions(logits: torch.Tensor, multilabel: bool) -> torch.Tensor:
    """A label, like a single output, is a choice between two classes."""
    logits = logits.cpu().double()
    if multilabel or logits.shape[-1] == 1:
        return torch.stack([logits, -logits], dim=-1).sigmoid()
    return logits.softmax(dim=-1)
