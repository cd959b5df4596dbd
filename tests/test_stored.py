"""What was pickled or exported by an earlier release still opens, and gives the same results."""

import pickle

import torch

import gpuopt
from tests.oracle import assert_same, problem, run


def unpickled(kind, **state):
    """Pickle restores an object's attributes as they were saved, without calling its constructor."""
    old = object.__new__(kind)
    vars(old).update(state)
    return pickle.loads(pickle.dumps(old))


def test_a_pickled_recipe():
    pair = ("mxfp8", "mxfp8")
    old = unpickled(gpuopt.Recipe, forward=pair, input_grad=pair, weight_grad=pair, folded=True, requantize_weight=None)
    assert old == gpuopt.Recipe.named("mxfp8-folded")
    tensors = problem("cpu")
    assert_same(run(*tensors, old), run(*tensors, "mxfp8-folded"))


def test_a_pickled_quantized_tensor():
    codes, scales = torch.tensor([[0x38, 0xC0]], dtype=torch.uint8), torch.tensor([129], dtype=torch.uint8)
    old = unpickled(gpuopt.QuantizedTensor, _codes=codes, _scale_bytes=scales, format="mxfp8", dim=1)
    assert old.dequantize().tolist() == [[4.0, -8.0]] and old.scale.shape == (1, 1) and old.tensor_scale is None


def test_the_calls_in_an_exported_program():
    def exported(x, weight, bias, recipe):
        text = "mxfp8*mxfp8,mxfp8*mxfp8,mxfp8*mxfp8,None"
        return torch.ops.gpuopt.mx_linear.v1(x, weight, bias, text, torch.bfloat16, True, True)[0]

    tensors = problem("cpu")
    assert_same(run(*tensors, None, exported), run(*tensors, "mxfp8"))
    codes, scales = torch.ops.gpuopt.quantize.v1(tensors[0], "mxfp8", "up", True, False)
    found = torch.ops.gpuopt.dequantize.v1(codes, scales, "mxfp8", 1)
    assert_same(found, gpuopt.quantize(tensors[0], "mxfp8").dequantize())


def test_a_pickled_report_and_converted_layer():
    state = dict(converted={"0": "exact"}, skipped={}, heads=(), converted_parameters=4, total_parameters=4)
    assert str(unpickled(gpuopt.Report, **state)).startswith("Converted 1 of 1")
    old = unpickled(gpuopt.MXLinear, **vars(torch.nn.Linear(4, 4)), _recipe=gpuopt.Recipe())
    assert_same(old(torch.ones(4)), gpuopt.mx_linear(torch.ones(4), old.weight, old.bias))
    gpuopt.revert(old)
    assert type(old) is torch.nn.Linear


def test_the_fused_calls_in_an_exported_program():
    mlp, x, none = (
        gpuopt.MXMLP(8, 16, norm=gpuopt.RMSNorm(8, 1e-6)),
        torch.randn(3, 8),
        torch.empty(0, dtype=torch.uint8),
    )
    norm, *weights = mlp.parameters()
    options = ("mxfp8*mxfp8,mxfp8*mxfp8,mxfp8*mxfp8,None", x.dtype, "silu", x.dtype, 1e-6, 0.0, False)
    assert_same(torch.ops.gpuopt.mx_fused.v1(x, norm, weights, [none] * 3, [], [], [False] * 4, *options)[0], mlp(x))
