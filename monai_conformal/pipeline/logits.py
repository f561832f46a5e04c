"""From what a network gives to one logit per class."""

import warnings

import torch

from monai_conformal.errors import InputError

_HINTING_COUNT = 3
_SMALLEST = torch.finfo(torch.float32).tiny  # a probability that was rounded to 0 must stay a finite logit
_DECLARE = "Set model.outputs in the policy"


class LogitReader:
    """Undoes a declared softmax or sigmoid, and tells when outputs do not look as declared."""

    def __init__(self, kind: str | None, class_count: int, name: str, is_multilabel: bool) -> None:
        self.kind, self.class_count, self.name = kind, class_count, name
        self._widths = (1, 2) if class_count == 2 and not is_multilabel else (class_count,)
        self._is_trusted = kind is not None
        self._seen = 0

    def __call__(self, outputs: object) -> torch.Tensor:
        """Rows of logits for a batch of outputs. One output for two classes scores the second."""
        if not isinstance(outputs, torch.Tensor):
            raise InputError(
                f"The network of {self.name} gives a {type(outputs).__name__}. Give a classifier's bundle."
            )
        rows = outputs.as_subclass(torch.Tensor).detach().cpu().reshape(len(outputs), -1)
        if rows.shape[1] not in self._widths or sum(side > 1 for side in outputs.shape[1:]) > 1:
            raise InputError(
                f"The network of {self.name} gives outputs of shape {list(outputs.shape[1:])} for {self.class_count} "
                "classes. List one class per output, under classes in the policy or in the bundle's metadata."
            )
        self._check(rows[~rows.isnan().any(dim=1)])
        if self.kind in ("softmax", "sigmoid"):
            chances = rows.double()
            against = (1 - chances).clamp(min=_SMALLEST).log() if self.kind == "sigmoid" else 0
            rows = chances.clamp(min=_SMALLEST).log() - against
        return torch.nn.functional.pad(rows.float(), (self.class_count - rows.shape[1], 0))

    def _check(self, rows: torch.Tensor) -> None:
        are_chances = bool(((rows >= 0) & (rows <= 1)).all())
        excess = (rows.double().sum(dim=1) - 1).abs()
        if (self.kind == "sigmoid" and not are_chances) or (
            self.kind == "softmax" and not (are_chances and (excess < 0.01).all())
        ):
            raise InputError(
                f"The outputs of {self.name} are declared as {self.kind}, but no {self.kind} gives such values. "
                f"{_DECLARE} to what the network itself ends in: the bundle's postprocessing does not count."
            )
        self._is_trusted |= not are_chances  # for good, so that a run never stops on a later case's chance values
        if self._is_trusted or not len(rows):
            return
        if rows.shape[1] > 1 and (excess <= 4 * torch.finfo(rows.dtype).eps).all():
            raise InputError(
                f"The outputs of {self.name} sum to 1, so it seems to end in softmax. {_DECLARE}: softmax."
            )
        self._seen += rows.numel()
        if self._seen >= _HINTING_COUNT:
            self._is_trusted = True
            warnings.warn(
                f"The first outputs of {self.name} all lie between 0 and 1, so it may end in a sigmoid. {_DECLARE}: "
                "sigmoid if it does, logits if not.",
                stacklevel=1,
            )
