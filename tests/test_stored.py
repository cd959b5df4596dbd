"""What was pickled or exported before FP4 and block FP8 existed still opens, and gives the same results."""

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
