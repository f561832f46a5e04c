"""A widened convolution gives what torch gives, whatever its kernel, strides and padding."""

import io
import random
from zipfile import ZipFile

import numpy as np
import torch
from torch.nn import functional

from monai_conformal.models.convolutions import widen_narrow_convolutions
from monai_conformal.models.export import export
from monai_conformal.models.graphs import STRUCTURE, Graph, Signature, _core, openvino


def convolution(draw, is_transposed):
    """Its input, torch's answer and a graph."""
    ops, rank, outputs = openvino().opset13, draw.randint(1, 3), draw.randint(1, 5)
    sizes, strides = ([draw.randint(1, most) for _ in range(rank)] for most in (4, 3))
    padding, dilations = [draw.randint(0, size // 2) for size in sizes], [draw.choice([1, 1, 1, 1, 2])] * rank
    inputs = torch.rand(draw.randint(1, 2), 3, *(draw.choice([7, 12, 24]) for _ in range(rank)))
    given = ops.parameter(list(inputs.shape), np.float32)
    if is_transposed:
        kernel, extra = torch.randn(3, outputs, *sizes), [draw.choice([0, step - 1]) for step in strides]
        run = getattr(functional, f"conv_transpose{rank}d")
        expected = run(inputs, kernel, None, strides, padding, extra, 1, dilations)
        node = ops.convolution_backprop_data(
            given, ops.constant(kernel.numpy()), strides, None, padding, padding, dilations, None, extra
        )
    else:
        kernel = torch.randn(outputs, 3, *sizes)
        expected = getattr(functional, f"conv{rank}d")(inputs, kernel, None, strides, padding, dilations)
        node = ops.convolution(given, kernel.numpy(), strides, padding, padding, dilations)
    return inputs, expected, openvino().Model([node], [given])


def test_widened_convolutions_give_torchs_sums():
    torch.manual_seed(0)
    draw, widened = random.Random(0), [0, 0]
    for is_transposed in (False, True) * 120:
        inputs, expected, graph = convolution(draw, is_transposed)
        widen_narrow_convolutions(graph)
        if any(node.get_type_name() == "Transpose" for node in graph.get_ops()):
            widened[is_transposed] += 1
            settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
            answer = _core().compile_model(graph, "CPU", settings)(inputs.numpy())[0]
            np.testing.assert_allclose(answer, expected, atol=2e-5)
    assert min(widened) >= 10


@torch.no_grad()
def test_an_export_widens_the_end_of_a_u_net():
    network = torch.nn.Sequential(torch.nn.ConvTranspose3d(3, 2, 3, 2, 1, 1), torch.nn.Conv3d(2, 2, 3, padding=1))
    inputs = torch.rand(2, 3, 4, 5, 6)
    export(network, Signature(tuple(inputs.shape), False), file := io.BytesIO())
    torch.testing.assert_close(Graph(file)(inputs), [network(inputs)])
    structure = ZipFile(file).read(STRUCTURE)
    assert b'type="ConvolutionBackpropData"' not in structure
    assert b'strides="1, 1, 4"' in structure
