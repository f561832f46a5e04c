"""From what a network gives to one logit per class or voxel, or to a regression's values."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from monai.transforms import MapTransform
from monai.utils import CommonKeys
from torch.utils._python_dispatch import TorchDispatchMode

from monai_conformal.errors import InputError, listed
from monai_conformal.models.bundle import Kind, wrong_kind
from monai_conformal.tasks.logit_guard import LogitGuard
from monai_conformal.transforms.tracking import name_of

_SMALLEST = torch.finfo(torch.float32).tiny  # a probability that was rounded to 0 must stay a finite logit
_DECLARE = "Set model.outputs in the policy to the network's own final activation"
_FAR = 100.0
_TRIAL_VALUES = (-3712.5, -0.63, 0.31, 142.7, 90210.5)
_VOXELS_CHECKED = 10_000
_LINEAR_OPERATIONS = {"linear", "matmul", "addmm", "mm", "bmm", "addmv", "mv", "convolution", "_convolution"}


class LogitReader:
    """Undoes a declared softmax or sigmoid, and refuses outputs that are not as declared."""

    def __init__(self, kind: str | None, class_count: int, name: str, takes_one_score: bool) -> None:
        self.kind, self.class_count, self.name = kind, class_count, name
        self._widths = (1, 2) if takes_one_score else (class_count,)
        remedy = f"{_DECLARE} (softmax, sigmoid or logits), then score and calibrate again."
        self._guard = LogitGuard(f"The outputs of {name}", remedy, is_declared=kind is not None)

    def __call__(self, outputs: object) -> torch.Tensor:
        """Rows of logits for a batch of outputs. One output for two classes scores the second."""
        rows = self._rows(outputs)
        if self.kind in ("softmax", "sigmoid"):
            self._check_declared(rows[~rows.isnan().any(dim=1)])
            chances = rows.double()
            against = (1 - chances).clamp(min=_SMALLEST).log() if self.kind == "sigmoid" else 0
            rows = chances.clamp(min=_SMALLEST).log() - against
        return torch.nn.functional.pad(rows.float(), (self.class_count - rows.shape[1], 0))

    def check_activation(self, outputs: object, extremes: Iterable[torch.Tensor]) -> None:
        """Refuse a softmax or sigmoid that is not declared."""
        self._guard.check(self._rows(outputs), extremes)

    def _rows(self, outputs: object) -> torch.Tensor:
        rows, shape = _as_rows(outputs, self.name, self.class_count, "Give a classifier's bundle")
        if rows.shape[1] not in self._widths or sum(side > 1 for side in shape) > 1:
            raise InputError(
                f"The network of {self.name} gives outputs of shape {list(shape)} for {self.class_count} "
                "classes. List one class per output, under classes in the policy or in the bundle's metadata."
            )
        return rows

    def _check_declared(self, rows: torch.Tensor) -> None:
        sum_to_one = ((rows.double().sum(dim=1) - 1).abs() < 0.01).all()
        if not ((rows >= 0) & (rows <= 1)).all() or (self.kind == "softmax" and not sum_to_one):
            raise InputError(
                f"The outputs of {self.name} are declared as {self.kind}, but no {self.kind} gives such values. "
                f"{_DECLARE}: the bundle's postprocessing does not count."
            )


class MapReader(LogitReader):
    """The same for a segmentation, whose logits stay (cases, channels, *spatial)."""

    def __init__(self, kind: str | None, name: str) -> None:
        super().__init__(kind, 0, name, takes_one_score=False)

    def __call__(self, outputs: object) -> torch.Tensor:
        maps = self._maps(outputs).cpu().float()
        if self.kind not in ("softmax", "sigmoid"):
            return maps
        rows = self._rows(maps)
        self._check_declared(rows[~rows.isnan().any(dim=1)])
        logits = maps.clamp(min=_SMALLEST).log_()
        return logits.sub_((1 - maps).clamp_(min=_SMALLEST).log_()) if self.kind == "sigmoid" else logits

    def _rows(self, outputs: object) -> torch.Tensor:
        """A row for each of some voxels."""
        voxels = self._maps(outputs)[0].flatten(1)
        return voxels[:, :: voxels.shape[1] // _VOXELS_CHECKED + 1].T.cpu()

    def _maps(self, outputs: object) -> torch.Tensor:
        if not isinstance(outputs, torch.Tensor) or outputs.ndim < 4:
            raise InputError(f"The network of {self.name} does not score each voxel. Give a segmentation's bundle.")
        return outputs.as_subclass(torch.Tensor).detach()


class ValueReader:
    """Takes a regression's outputs through those steps of its postprocessing that concern them, such as a rescale.

    `steps` is empty if they leave the values as they are.
    """

    def __init__(self, outputs: Sequence[str], name: str, steps: Iterable[Any] = ()) -> None:
        self.outputs, self.name = outputs, name
        self.steps = [step for step in steps if CommonKeys.PRED in getattr(step, "keys", [CommonKeys.PRED])]
        for step in self.steps:
            if isinstance(step, MapTransform):
                step.allow_missing_keys = True  # bundles treat the label alike, for their metrics
        trials = torch.tensor(_TRIAL_VALUES)[:, None] + torch.arange(len(outputs))
        if all(torch.equal(self._finished(row), row) for row in trials):
            self.steps = []

    def __call__(self, outputs: object) -> torch.Tensor:
        rows, shape = _as_rows(
            outputs, self.name, len(self.outputs), "Let it give one tensor, with a column per output"
        )
        if rows.shape[1] != len(self.outputs):
            raise InputError(
                f"The network of {self.name} gives outputs of shape {list(shape)}, which are taken for "
                f"{listed(self.outputs)}. List them in the network's order under outputs in the policy: pred alone, "
                "with sigma, or with lower and upper."
            )
        return torch.stack(list(map(self._finished, rows.float()))) if self.steps else rows.float()

    def _finished(self, row: torch.Tensor) -> torch.Tensor:
        data: Any = {CommonKeys.PRED: row.clone()}
        for step in self.steps:
            try:
                data = step(data)
                values = torch.as_tensor(data[CommonKeys.PRED]).as_subclass(torch.Tensor).reshape(row.shape)
            except Exception as error:  # a config can name any code
                raise InputError(
                    f"The step {name_of(step)} in the postprocessing of {self.name} needs more than the network's "
                    f"outputs, or does not return values for {listed(self.outputs)}. So the unit of the results is "
                    "not known. Take the step out of the inference config, or move it into the network."
                ) from error
        return values.float().cpu() if self.steps else row

    def check_activation(self, outputs: object, extremes: Iterable[torch.Tensor]) -> None:
        """Any activation will do: a fraction may well come from a sigmoid."""
        self(outputs)


def _as_rows(outputs: object, name: str, width: int, remedy: str) -> tuple[torch.Tensor, torch.Size]:
    """A row per case, and the shape that a case's output had."""
    if not isinstance(outputs, torch.Tensor):
        raise InputError(f"The network of {name} gives a {type(outputs).__name__}. {remedy}.")
    rows, shape = outputs.as_subclass(torch.Tensor).detach().cpu().reshape(len(outputs), -1), outputs.shape[1:]
    if sum(side > 1 for side in shape[-2:]) > 1 and rows.shape[1] > width:
        raise wrong_kind(name, Kind("segmentation", f"its network gives outputs of shape {list(shape)}"))
    return rows, shape


def extreme_outputs(infer: Callable[[torch.Tensor], torch.Tensor], batch: torch.Tensor) -> Iterator[torch.Tensor]:
    """Outputs when the linear layers, or else the inputs, give huge values. Logits follow them; probabilities can't."""
    for far in (_FAR, -_FAR):
        for mode, inputs in ((_Overdriven(far), batch.clone()), (nullcontext(), far * (batch + 1))):
            with suppress(RuntimeError, ValueError, AssertionError):  # a network may check its values
                with mode:
                    outputs = infer(inputs)
                yield outputs


class _Overdriven(TorchDispatchMode):
    """Unlike a hook, it reaches into TorchScript, and leaves other threads alone."""

    def __init__(self, value: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.value = value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _LINEAR_OPERATIONS and result.is_floating_point():
            # Not all equal, which a normalisation would turn into zeros.
            result.copy_(torch.linspace(self.value, 2 * self.value, result.numel()).view(result.shape))
        return result
