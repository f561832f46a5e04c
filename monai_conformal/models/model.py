"""A bundle's classifier, regression or segmentation, loaded once and run on files."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from monai.inferers import SimpleInferer, SliceInferer, SlidingWindowInferer, SlidingWindowInfererAdapt
from monai.transforms import ResizeWithPadOrCrop
from monai.utils import convert_to_tensor

from monai_conformal.dicom.pixels import EXPORT_TREATMENT
from monai_conformal.errors import InputError
from monai_conformal.inferers.dropout import MonteCarloDropoutInferer
from monai_conformal.inferers.outliers import IN_BUNDLE, OutlierModel, recorded_features, stacked
from monai_conformal.inferers.precision import full_float32
from monai_conformal.models.bundle import (
    Metadata,
    check_kind,
    classes_of,
    find_bundle,
    outputs_of,
    read_metadata,
    settings_of,
    structures_of,
)
from monai_conformal.models.config import (
    USED_INFERER,
    USED_NETWORK,
    USED_POSTPROCESSING,
    preprocessing_id,
    read_inference_config,
    without_writing,
    written_postprocessing,
)
from monai_conformal.models.fingerprint import code_digests, fingerprint, mask_settings, own_code, set_input
from monai_conformal.models.outputs import LogitReader, MapReader, ValueReader, extreme_outputs
from monai_conformal.models.preprocessing import PICTURE_REMEDY, Preparation, as_input_error, innermost, prepared
from monai_conformal.models.randomness import check_repeatable
from monai_conformal.models.runtime import Runtime, Source, is_wanted
from monai_conformal.models.scoring import NO_OUTLIER_TEST, BatchOutput, Files, UnfitError, score_cases
from monai_conformal.models.weights import Weights
from monai_conformal.reports.report import ModelInfo
from monai_conformal.tables.names import comparable, same_names
from monai_conformal.tasks import as_policy
from monai_conformal.tasks.policy import Policy
from monai_conformal.tasks.segmentation_policy import SegmentationPolicy, without_background
from monai_conformal.tasks.voxels import ScoreMaps
from monai_conformal.transforms.data import Data
from monai_conformal.transforms.own_masks import Postprocessing
from monai_conformal.transforms.score_maps import score_maps

_TRIAL_SIDE = 64
# These only call the network. Another may reach into it.
_PLAIN_INFERERS = (SimpleInferer, SlidingWindowInferer, SlidingWindowInfererAdapt, SliceInferer)

_Network = Callable[[torch.Tensor], Any]


class Model:
    """A bundle's classifier, regression or segmentation, loaded in the same way as by the commands.

    The preprocessing, network, weights and inferer come from the bundle's inference config. Several threads may share
    one model.

    Args:
        bundle: the bundle's folder, or the name of a shipped bundle.
        device: where to run, such as "cpu" or "cuda:1". By default, a GPU if there is one.
        policy: a policy, or the path of its file. Its `model` settings override the bundle's, and its `classes` name
            the outputs if the bundle does not. A regression or a segmentation needs a policy that states its `task`.
        classes: the names of the outputs in the network's order, in place of the policy's `classes`.

    Attributes:
        name: the bundle's name.
        classes: the names of the logits, in order. In a regression these are the names of the outputs, and in a
            segmentation the structures without the background.
        fingerprint: the hash of the weights, preprocessing and code that ties a calibration to this model.
        input: what one case is, which is an image, a set of views or a volume.
        selection: the rules for the images that the model may see.
        preprocessing: the bundle's preprocessing transform.
        network: the network with its weights loaded, in evaluation mode.
        inferer: the bundle's inferer, or `SimpleInferer` if it has none.
        device: the device that the network is on.

    Raises:
        InputError: the bundle does not load, is made for another task, or has a random step. A fault that shows only
            when the network runs, such as an undeclared sigmoid, is raised at the first case, before any logits are
            returned.
    """

    def __init__(
        self,
        bundle: str | Path,
        device: str | torch.device | None = None,
        policy: Policy | str | Path | None = None,
        classes: Sequence[str] = (),
    ) -> None:
        self.root = root = find_bundle(bundle)
        metadata = read_metadata(root)
        policy = as_policy(policy) if policy else None
        self.has_logits = not policy or policy.has_logits
        self.has_masks = bool(policy and policy.has_masks)
        check_kind(root, metadata, self.has_logits, self.has_masks)
        self.settings = settings = settings_of(metadata, policy)
        self.name = metadata.name or root.name
        self.version = metadata.version
        named = policy.class_names if policy else ()
        if self.has_masks:
            self.classes = structures_of(metadata, named or classes)
        elif self.has_logits:
            self.classes = classes_of(metadata, classes or named)
        else:
            self.classes = outputs_of(metadata, named, classes)
        self.selection, self.input, self.notice = settings.selection, settings.input, settings.notice
        self.calibration_file = root / settings.calibration if settings.calibration else None
        self.device = usable_device(device)
        with loading(root, self.device) as (config, self._code):
            self._build(config)
        self.preparation = Preparation(self.preprocessing, settings, metadata, self.has_masks)
        self.changes = self._changes(metadata)
        if isinstance(policy, SegmentationPolicy):
            self._set_up_masks(policy, metadata)
        takes_one_score = len(self.classes) == 2 and not (policy and policy.has_independent_labels)
        self._read_logits: LogitReader | ValueReader
        if self.has_masks:
            self._read_logits = MapReader(settings.outputs, self.name)
        elif self.has_logits:
            self._read_logits = LogitReader(settings.outputs, len(self.classes), self.name, takes_one_score)
        else:
            self._read_logits = ValueReader(self.classes, self.name, self.postprocessing.steps)
            if self._read_logits.steps:
                self.changes["postprocessing"] = written_postprocessing(config)
        set_input(config, self.input)
        masks = mask_settings(config) if self.has_masks else {}
        self.fingerprint = fingerprint(self.network, config, masks | self.changes, self._code)
        self.outliers = OutlierModel.load(root / IN_BUNDLE) if (root / IN_BUNDLE).exists() else None
        self._lock = threading.RLock()
        self._half = {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(settings.precision or "")
        self._is_checked = False
        self._takes_batches: bool | None = None
        self._is_channels_last = bool(self._half) and all(one.ndim <= 4 for one in self.network.state_dict().values())
        if self._is_channels_last:
            self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.runtime: Runtime | None = None
        # Near 0 and 1, a sigmoid's last digit is worth more than the tolerance in the logit that is read from it.
        if is_wanted() and self.device.type == "cpu" and not self._half and settings.outputs != "sigmoid":
            source = Source(root.absolute(), policy, tuple(classes))
            self.runtime = Runtime(self.network, self.name, self.fingerprint, source, settings.outputs == "softmax")

    def _build(self, config: ConfigParser) -> None:
        if config.get("evaluator::prepare_batch") and "PrepareBatchDefault" not in str(config["evaluator"]):
            raise InputError(
                f"The evaluator of {self.root} has a prepare_batch, but the image must be the network's only input. "
                "Remove it from the inference config."
            )
        is_postprocessed = self.has_masks or not self.has_logits
        if is_postprocessed:
            without_writing(config.config)
        weights = Weights(config)
        self.preprocessing = required(config, preprocessing_id(config))
        network = config.get_parsed_content(USED_NETWORK)
        self.inferer = config.get_parsed_content(USED_INFERER) or SimpleInferer()
        if self.has_masks and isinstance(self.inferer, MonteCarloDropoutInferer):
            raise InputError(f"Dropout passes measure a classifier's uncertainty. Give {self.root} another inferer.")
        if network is None:
            raise ValueError("its inference config has no 'network'")
        weights.load(network)
        self.network: torch.nn.Module = network.to(self.device).eval()
        self.postprocessing = Postprocessing(
            config.get_parsed_content(USED_POSTPROCESSING) if is_postprocessed else None
        )

    def _set_up_masks(self, policy: SegmentationPolicy, metadata: Metadata) -> None:
        if policy.outlier_rate or (self.root / IN_BUNDLE).exists():
            raise InputError(NO_OUTLIER_TEST)
        if self.input.kind == "views":
            raise InputError(
                "A segmentation takes one image or one volume, not several views. Set model.input to image or volume."
            )
        ends_in = self.settings.outputs if self.settings.outputs != "logits" else None
        activation, count = policy.activation or ends_in, len(self.classes)
        self._is_softmax = None if activation is None else activation == "softmax"
        # Only so can the channels be read otherwise than their number implies.
        self._has_unused_background = activation == "sigmoid" and count + 1 in (
            len(metadata.own_classes),
            metadata.described("outputs", "num_channels"),
        )
        if self._has_unused_background:
            self.changes["activation"] = activation
        places = [(place,) for place in range(1, count + 1)]
        self._values = [policy.entry(name).values or place for name, place in zip(self.classes, places, strict=True)]
        if self.postprocessing.may_relabel and count > 1 and self._values != places:
            self.changes["values"] = [sorted(values) for values in self._values]

    def _changes(self, metadata: Metadata) -> dict[str, Any]:
        """What the settings change in the logits, or in the class that each stands for."""
        loader, settings = self.preparation.loader, self.settings
        if self.has_masks:
            is_renamed = not same_names(self.classes, without_background(metadata.own_classes))
        elif self.has_logits:
            is_renamed = self.classes != metadata.own_classes
        else:  # one output has no order, and the fingerprint has the names under channel_def already
            is_renamed = len(self.classes) > 1 and (not metadata.own_outputs or bool(metadata.conformal.classes))
        changes = {
            "loader": loader in ("grey", "rgb") and [loader, EXPORT_TREATMENT],
            "outputs": settings.outputs != "logits" and settings.outputs,
            "precision": settings.precision != "float32" and settings.precision,
            "mean of views": settings.combine_views == "mean",
            "classes": is_renamed and list(map(comparable, self.classes)),
        }
        return {key: value for key, value in changes.items() if value}

    @property
    def info(self) -> ModelInfo:
        """The name, version, fingerprint and notice that reports give for this model."""
        return ModelInfo(self.name, self.version, self.fingerprint, self.notice)

    @property
    def evens_polarity(self) -> bool:
        """Whether the preprocessing gives the same input for an image in MONOCHROME1 and in MONOCHROME2."""
        return self.preparation.evens_polarity

    def prepare(self, files: Files) -> torch.Tensor | None:
        """Run the preprocessing on one case's files.

        Returns:
            The network's input without a batch dimension, or None if the case is blank.

        Raises:
            InputError: a file can't be read, or does not suit the preprocessing.
        """
        data = prepared(self.preparation, files)
        return convert_to_tensor(data[self.preparation.key], track_meta=False) if data else None

    def run(
        self, batch: torch.Tensor, network: torch.nn.Module | None = None, *, features: bool = False
    ) -> BatchOutput:
        """Run the network on a batch of preprocessed cases.

        Args:
            batch: the results of `prepare`, stacked.
            network: an evaluator's copy of the network to run instead. The batch is then not moved to `device`.
            features: whether to return the input of the last linear layer instead of the outlier scores.

        Returns:
            The network's output as `raw`, the `logits`, and the `outlier_scores` if the bundle has an outlier test.

        Raises:
            InputError: the network fails on this batch, is random, or gives other outputs than the bundle declares.
        """
        if network is None and len(batch) > 1 and not self._keeps_cases_apart(batch[0]):
            raise UnfitError(f"The network of {self.name} takes one case at a time.")
        if network is None:
            batch, network = batch.to(self.device), self.network
        return self._run(batch, network, features)

    def score(self, files: Iterable[str | Path]) -> list[torch.Tensor | InputError]:
        """Score images with a classifier or a regression.

        Args:
            files: the files. Each is one case.

        Returns:
            For each file, its logits on the CPU or the error that kept it from being scored. The logits of a blank
            image are all NaN.

        Raises:
            InputError: the model is a segmentation.
        """
        if self.has_masks:
            raise InputError(f"{self.name} gives a score per voxel. Call score_maps with the files of one case.")
        outputs = score_cases(self, ([file] for file in files))
        return [output if isinstance(output, InputError) else output.logits for output in outputs]

    def score_maps(self, files: Files) -> ScoreMaps | None:
        """Segment one case.

        Args:
            files: the case's files. Several NIfTI files on one grid, or one with four axes, are read as channels.

        Returns:
            Each structure's scores and the model's mask, on the source image's grid, or None if the case is blank.

        Raises:
            InputError: the model is not a segmentation, or the case can't be scored.
        """
        if not self.has_masks:
            raise InputError(f"{self.name} was not opened as a segmentation. Give a policy with `task: segmentation`.")
        [output] = score_cases(self, [files])
        if isinstance(output, InputError):
            raise output
        return output.maps

    def segment(self, data: Data, output: torch.Tensor | None = None) -> ScoreMaps:
        """Do what `score_maps` does for a case that is already preprocessed.

        Args:
            data: the case's data dictionary after the preprocessing.
            output: the network's output for this case, if the network has already been run.
        """
        key = self.preparation.key
        if output is None:
            output = self.run(convert_to_tensor(data[key], track_meta=False)[None]).raw[0]
        if self._is_softmax is False and len(output) > len(self.classes) and not self._has_unused_background:
            raise InputError(
                f"The network of {self.name} has {len(output)} sigmoid channels for {len(self.classes)} structures. "
                "If the first is the background, name it so under channel_def in the bundle's metadata."
            )
        is_activated = self.settings.outputs in ("softmax", "sigmoid")
        try:
            with self.preparation.lock, torch.no_grad(), full_float32():  # Invertd runs the preprocessing's steps
                return score_maps(
                    output,
                    data,
                    self.preprocessing,
                    len(self.classes),
                    key=key,
                    postprocessing=self.postprocessing if self.postprocessing.steps else None,
                    logits=self._read_logits(output[None])[0] if is_activated else None,
                    is_softmax=self._is_softmax,
                    values=self._values,
                )
        except RuntimeError as error:
            if isinstance(innermost(error), torch.OutOfMemoryError):
                raise innermost(error) from None
            what = f"The postprocessing of {self.name} failed"
            raise UnfitError(str(as_input_error(error, what, "Check that the bundle's own run works"))) from error

    def _keeps_cases_apart(self, case: torch.Tensor) -> bool:
        """Whether the network takes two cases, and scores the first alike whatever the second is."""
        if self._takes_batches is None:
            pairs = (torch.stack([case, second]).to(self.device) for second in (case, 2 * case + 1))
            try:
                one, other = (self._run(pair, self.network, False).logits[0] for pair in pairs)
                self._takes_batches = torch.allclose(one, other, atol=1e-5)
            except (InputError, AssertionError):
                self._takes_batches = False
        return self._takes_batches

    def _run(self, batch: torch.Tensor, network: torch.nn.Module, features: bool) -> BatchOutput:
        is_mean = self.settings.combine_views == "mean"
        with self._running(batch):
            self._check_network(batch.flatten(0, 1) if is_mean else batch)
            if getattr(network, "training", False):  # an evaluator's `mode` would switch its dropout on
                network.eval()
        with self._lock, ExitStack() as stack:
            passes = stack.enter_context(recorded_features(network)) if features or self.outliers else []
            stack.enter_context(self._running(batch))
            runner: _Network = network
            is_plain = type(self.inferer) in _PLAIN_INFERERS and not features
            if self.runtime and network is self.runtime.network and is_plain:
                runner = partial(self.runtime, features=passes if self.outliers else None, outliers=self.outliers)
            views = [self._infer(view, runner, self.inferer) for view in (batch.unbind(1) if is_mean else [batch])]
            each = list(map(self._read_logits, views))
            raw, logits = (torch.stack(rows).mean(dim=0) if is_mean else rows[0] for rows in (views, each))
            if len(logits) != len(batch):
                raise ValueError(f"it gave {len(logits)} rows for {len(batch)}")
        if features:
            return BatchOutput(raw, logits, features=stacked(passes, len(batch)).cpu())
        return BatchOutput(raw, logits, self.outliers(stacked(passes, len(batch))) if self.outliers else None)

    @contextmanager
    def _running(self, batch: torch.Tensor) -> Iterator[None]:
        with self._lock, torch.no_grad():
            try:
                yield
            except (RuntimeError, ValueError) as error:
                if isinstance(error, torch.OutOfMemoryError) or (isinstance(error, InputError) and len(batch) == 1):
                    raise
                remedy = PICTURE_REMEDY if self.preparation.loader else "Check that the images suit this model"
                what = f"The network of {self.name} failed on an input of shape {list(batch.shape[1:])}"
                raise UnfitError(str(as_input_error(error, what, remedy))) from error

    def _check_network(self, cases: torch.Tensor) -> None:
        """Until a case has passed: refuse a network that is random, or ends in a function that is not declared."""
        for case in takewhile(lambda _: not self._is_checked, cases):
            infer, one, outputs = self._trial(convert_to_tensor(case, track_meta=False).to(self.device))
            self._read_logits.check_activation(outputs, extreme_outputs(infer, one))
            if not outputs.isnan().any():
                check_repeatable(partial(infer, one), f"The network or inferer of {self.name}", bool(self._code))
                self._is_checked = True

    def _trial(self, case: torch.Tensor) -> tuple[Callable[[torch.Tensor], Any], torch.Tensor, Any]:
        """How to run the network for its checks, on what, and its outputs. A segmentation gets a small piece."""

        def infer(inputs: torch.Tensor, inferer: Any = self.inferer) -> Any:
            return self._infer(inputs.clone(), self.network, inferer)  # a network may change its input

        cheaper: list[tuple[Any, Any]] = [(self.inferer, _TRIAL_SIDE)]
        if type(self.inferer) is SlidingWindowInferer:
            cheaper = [(SimpleInferer(), _TRIAL_SIDE), (self.inferer, self.inferer.roi_size)]
        for inferer, sides in cheaper if self.has_masks else ():
            with suppress(RuntimeError, ValueError, AssertionError):  # the network may not take that size
                middle = ResizeWithPadOrCrop(sides)(case).as_subclass(torch.Tensor)[None]
                return partial(infer, inferer=inferer), middle, infer(middle, inferer)
        return infer, case[None], infer(case[None])

    def _infer(self, batch: torch.Tensor, network: _Network, inferer: Any) -> Any:
        outputs = self._forward(batch, network, inferer)
        return self.postprocessing.chosen(outputs) if self.has_masks else outputs

    def _forward(self, batch: torch.Tensor, network: _Network, inferer: Any) -> Any:
        with full_float32(), torch.autocast(batch.device.type, self._half, enabled=bool(self._half)):
            try:
                return inferer(batch, network)
            except RuntimeError as error:
                if not (self._is_channels_last and "view size is not compatible" in str(error)):
                    raise
            self._is_channels_last = False  # the network flattens with `view`
            self.network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
            torch.clear_autocast_cache()  # which holds the weights in their old layout
            return inferer(batch, network)


@contextmanager
def loading(root: Path, device: torch.device) -> Iterator[tuple[ConfigParser, dict[str, str]]]:
    """For building from a bundle: its inference config and its `code_digests`. Any failure gives one message."""
    try:
        config, code = read_inference_config(root), code_digests(root)
        config["device"] = device
        with own_code(root):
            yield config, code
    except Exception as error:  # a config can name any code
        remedy = "Check that the bundle is complete, and that the libraries that it needs are installed"
        raise as_input_error(error, f"The bundle {root} could not be loaded", remedy) from error


def usable_device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise InputError(f"The device {name} is not available. Give cpu, or a GPU of this machine.") from error


def required(config: ConfigParser, name: str) -> Any:
    if name not in config:
        raise ValueError(f"its inference config has no {name!r}")
    return config.get_parsed_content(name)
