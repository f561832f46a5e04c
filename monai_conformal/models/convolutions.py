"""Gives a graph's narrow convolutions, such as the last ones of a U-Net with few classes, a faster form.

The processor computes eight output channels at once, however few there are. So neighbouring output voxels are
computed as further channels of one ordinary convolution, and then put in their places. The sums are the same.
"""

from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from monai_conformal.models.graphs import openvino

_LANES = 8


class _Axis(NamedTuple):
    """`taps[voxel, place]` is the old kernel's place that the new kernel has there, or -1 for a zero."""

    taps: NDArray[np.intp]
    stride: int
    before: int  # the padding


def widen_narrow_convolutions(graph: Any) -> None:
    for node in graph.get_ordered_ops():
        is_convolution = node.get_type_name() in ("Convolution", "ConvolutionBackpropData")
        if is_convolution and node.get_input_partial_shape(0).is_static and (wide := _widened(node)):
            openvino().utils.replace_node(node, wide)


def _widened(node: Any) -> Any:
    ops, weights = openvino().opset13, node.input_value(1).get_node()
    settings = node.get_attributes()
    is_plain = set(settings["dilations"]) == {1} and settings["auto_pad"] == "explicit" and node.get_input_size() == 2
    if not is_plain or weights.get_type_name() != "Constant":
        return None
    if (shape := list(node.get_output_shape(0)))[1] > _LANES // 2:
        return None
    kernel, strides, sides = weights.get_data(), settings["strides"], shape[2:]
    if node.get_type_name() == "ConvolutionBackpropData":
        kernel, together = kernel.swapaxes(0, 1), strides
        axes = list(map(_of_transposed, kernel.shape[2:], strides, settings["pads_begin"]))
    else:
        together = [*[1] * (len(sides) - 1), _LANES // shape[1] // 2 * 2]
        axes = list(map(_of_ordinary, kernel.shape[2:], strides, settings["pads_begin"], together))
    if prod(kernel.shape[2:]) == 1 or any(np.remainder(sides, together)):
        return None
    coarse, given = np.floor_divide(sides, together).tolist(), list(node.get_input_shape(0))[2:]
    after = [
        (count - 1) * axis.stride + axis.taps.shape[1] - axis.before - side
        for axis, count, side in zip(axes, coarse, given, strict=True)
    ]
    steps, before = [axis.stride for axis in axes], [axis.before for axis in axes]
    if min(before + after) < 0:
        return None
    wide = ops.convolution(node.input_value(0), _kernel(kernel, axes), steps, before, after, [1] * len(axes))
    rank = len(axes)  # OpenVINO keeps the channels last, so little or nothing has to move in that order
    split = ops.reshape(ops.transpose(wide, [0, *range(2, rank + 2), 1]), [shape[0], *coarse, *together, -1], False)
    order = [0, *chain.from_iterable((axis, rank + axis) for axis in range(1, rank + 1)), 2 * rank + 1]
    placed = ops.reshape(ops.transpose(split, order), [shape[0], *sides, -1], False)
    return ops.transpose(placed, [0, rank + 1, *range(1, rank + 1)])


def _of_ordinary(size: int, stride: int, padding: int, together: int) -> _Axis:
    taps = np.arange(size + (together - 1) * stride) - stride * np.arange(together)[:, None]
    return _Axis(np.where((taps >= 0) & (taps < size), taps, -1), stride * together, padding)


def _of_transposed(size: int, stride: int, padding: int) -> _Axis:
    before, after = (size - 1 - padding) // stride, (stride - 1 + padding) // stride
    taps = np.arange(stride)[:, None] + padding - stride * np.arange(-before, after + 1)
    return _Axis(np.where((taps >= 0) & (taps < size), taps, -1), 1, before)


def _kernel(kernel: NDArray[Any], axes: list[_Axis]) -> NDArray[Any]:
    """From (outputs, inputs, *places) to (voxels × outputs, inputs, *new places)."""
    padded = np.pad(kernel, [(0, 0), (0, 0), *[(0, 1)] * len(axes)])  # the zeros that -1 stands for
    voxels = np.ndindex(*(len(axis.taps) for axis in axes))
    places = (np.ix_(*(axis.taps[one] for axis, one in zip(axes, voxel, strict=True))) for voxel in voxels)
    return np.concatenate([padded[(..., *own)] for own in places])
