from functools import partial
from itertools import permutations

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gpuopt
from gpuopt.runtime.device import Device
from tests.ops.cases import (
    CASES,
    EPS,
    add_norm,
    assert_accurate,
    evaluate,
    layer_norm,
    leaves_of,
    norm,
    torch_add_norm,
)
from tests.oracle import DTYPES, assert_same, problem
from tests.watch import saved_by

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")
torch_norm, torch_layer_norm = CASES["rms_norm"].theirs, CASES["layer_norm"].theirs


def _normalized(x):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)


def llama(x, weight):
    return weight * _normalized(x).to(x.dtype)


def gemma(x, weight):
    normed = _normalized(x)
    return (normed * (1 + weight.to(normed.dtype))).to(x.dtype)


@pytest.mark.parametrize("width", [1, 2, 128, 1000, 4096, 8192, 16384, 16385, 32768, 32769, 131088])
def test_any_shape_of_row(device, width):
    for name in ("rms_norm", "add_rms_norm", "layer_norm"):
        case = CASES[name]
        assert_accurate(case.ours, case.theirs, case.inputs(device, (19 if width < 4096 else 3, width)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(9001, 128), (2100, 1024), (700, 5120), (300, 16384), (150, 40000)])
def test_many_tiles_for_each_program(cuda, shape, dtype):
    case = CASES["add_rms_norm"]
    inputs = case.inputs(cuda, shape, dtype)
    assert_same(assert_accurate(case.ours, case.theirs, inputs), evaluate(case.ours, inputs))
    assert_accurate(norm, torch_norm, inputs[1:])
    assert_accurate(layer_norm, torch_layer_norm, [*inputs[1:], inputs[2].flip(0)])


def test_rows_of_very_different_sizes(device):
    x, _, weight, _ = problem(device, 600, 96, 96)
    assert_accurate(norm, torch_norm, [x, weight])


@pytest.mark.parametrize("shape", [(40, 1000), (3, 33000)])
@pytest.mark.parametrize("dtype, mean", [(torch.float32, 1000), (torch.float16, 100), (torch.bfloat16, 30)])
def test_rows_with_a_large_mean(device, shape, dtype, mean):
    x, weight, bias = CASES["layer_norm"].inputs(device, shape, dtype)
    assert_accurate(layer_norm, torch_layer_norm, [x + mean, weight, bias])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(40, 41), (16, 1000), (3, 33000)])
def test_a_constant_row_gives_the_bias(device, shape, dtype):
    """With BERT's eps, an error of one rounding in the mean would be multiplied by a million."""
    x, weight, bias = CASES["layer_norm"].inputs(device, shape, dtype)
    assert_same(gpuopt.layer_norm(x[:, :1].expand(shape), shape[1:], weight, bias, 1e-12), bias.expand(shape))


@pytest.mark.parametrize("shape", [(35, 48), (3, 33000)])
def test_a_layer_norm_may_lack_either_parameter(device, shape):
    x, weight, bias = CASES["layer_norm"].inputs(device, shape)
    assert_accurate(layer_norm, torch_layer_norm, [x.T.contiguous().T])
    assert_accurate(layer_norm, torch_layer_norm, [x, weight])
    assert_accurate(*(lambda x, bias, f=f: f(x, None, bias) for f in (layer_norm, torch_layer_norm)), [x, bias])


def test_a_weight_and_a_bias_of_different_dtypes(device):
    def theirs(x, *parameters):
        wide = torch.promote_types(x.dtype, torch.float32)
        return torch_layer_norm(x.to(wide), *(each.to(wide) for each in parameters)).to(x.dtype)

    inputs = CASES["layer_norm"].inputs(device, dtype=torch.float32)
    for dtypes in permutations(DTYPES):
        assert_accurate(layer_norm, theirs, [x.to(dtype) for x, dtype in zip(inputs, dtypes, strict=True)])


def test_the_weight_gradient_is_reduced_in_float32(real_device):
    x, weight = CASES["rms_norm"].inputs(real_device, (65536, 128))
    found = evaluate(norm, [x + 1, weight], [torch.ones_like(x)])[2]
    torch.testing.assert_close(found.double(), _normalized((x + 1).double()).sum(0), rtol=2**-8, atol=0)


def test_several_dimensions_and_no_weight(device):
    x, weight = (torch.randn(shape, device=device) for shape in ((5, 3, 4, 6), (4, 6)))
    ours, theirs = (lambda x, *weight, f=f: f(x, [4, 6], *weight, eps=EPS) for f in (gpuopt.rms_norm, F.rms_norm))
    assert_accurate(ours, theirs, [x, weight.T.contiguous().T])
    assert_accurate(ours, theirs, [x])
    ours, theirs = (lambda x, *rest, f=f: f(x, [4, 6], *rest) for f in (gpuopt.layer_norm, F.layer_norm))
    assert_accurate(ours, theirs, [x, weight, weight.flip(0).T.contiguous().T])


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_default_eps_is_pytorchs(device, dtype):
    x = (torch.randn(4, 64) * 3e-4).to(device, dtype)
    torch.testing.assert_close(gpuopt.rms_norm(x, (64,)), F.rms_norm(x, (64,)))
    torch.testing.assert_close(gpuopt.layer_norm(x, (64,)), F.layer_norm(x, (64,)))


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "options, theirs", [({}, torch_norm), ({"round_before_weight": True}, llama), ({"weight_offset": 1}, gemma)]
)
def test_each_models_order_of_rounding(device, options, theirs, weight_dtype):
    inputs = [torch.randn(64, 256).to(device, torch.bfloat16), torch.randn(256).to(device, weight_dtype)]
    y = assert_accurate(partial(norm, **options), theirs, inputs)[0]
    assert (y == theirs(*inputs)).float().mean() > 0.999  # the wrong order changes a quarter of them


def test_a_fused_add_gives_the_bits_of_a_separate_one(device):
    x, residual, weight = CASES["add_rms_norm"].inputs(device)
    for options in ({}, {"round_before_weight": True, "weight_offset": 1}):
        assert_same(add_norm(x, residual, weight, **options), (norm(x + residual, weight, **options), x + residual))
        # A thread holds more bfloat16 values than float32 ones, so with both the squares are added in another order.
        normed, total = add_norm(x, residual.float(), weight, **options)
        assert_same(total, x + residual.float())
        torch.testing.assert_close(normed, norm(total, weight, **options), rtol=2**-21 * x.is_cuda, atol=0)
    assert_accurate(add_norm, torch_add_norm, [x, residual.float(), weight.float()])


@pytest.mark.parametrize("used", [0, 1])
def test_only_one_result_of_a_fused_add_is_used(device, used):
    x, residual, weight = CASES["add_rms_norm"].inputs(device)
    ours, theirs = (lambda *given, f=f: f(*given, weight.to(given[0].dtype))[used] for f in (add_norm, torch_add_norm))
    assert_accurate(ours, theirs, [x, residual])


@pytest.mark.parametrize("name, count", [("rms_norm", 1), ("layer_norm", 2)])
def test_forward_is_one_kernel_and_saves_x_and_each_rows_statistics(kernel_device, launches, name, count):
    x, weight, *bias = leaves_of(CASES[name].inputs(kernel_device))
    saved = saved_by(lambda: CASES[name].ours(x, weight, *bias).sum().backward())
    assert [tensor.data_ptr() for tensor in saved[:2]] == [x.data_ptr(), weight.data_ptr()]
    assert [(tensor.shape, tensor.dtype) for tensor in saved[2:]] == [((count * len(x),), torch.float32)]
    names = [launch.kernel.__name__ for launch in launches]
    assert names == ["norm_kernel", "norm_backward_kernel", *["finish_sums_kernel"] * count]


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100, 120])
def test_backward_stages_fit_in_shared_memory(capability):
    launcher, card = pytest.importorskip("gpuopt.ops.norm.launcher"), Device(capability, 100)
    for width in (2**power for power in range(18)):
        for element_bytes in (4, 6, 8, 16):
            tile = launcher.choose_backward(card, width, element_bytes)
            assert (tile.stages - 1) * tile.height * tile.width * element_bytes < card.shared_bytes


@pytest.mark.parametrize(
    "arguments, options, message",
    [
        (((5,),), {}, r"must end in normalized_shape, \[5\]; got \[3, 4\]"),
        (((2, 3, 4),), {}, "must end in normalized_shape"),
        ((4,), {}, "normalized_shape must be a tuple or list .* got 4"),
        (((),), {}, "one or more sizes"),
        (((4,), torch.ones(5)), {}, r"weight must have shape \[4\]; got \[5\]"),
        (((4,), None, -1.0), {}, "eps must be .* got -1.0"),
        (((4,), None, float("nan")), {}, "eps must be .* got nan"),
        (((4,),), {"weight_offset": 1}, "where there is no weight"),
        (((4,), torch.ones(4)), {"weight_offset": "1"}, "weight_offset must be a finite number"),
        (((4,),), {"round_before_weight": "llama"}, "round_before_weight must be True or False"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gpuopt.rms_norm(torch.ones(3, 4), *arguments, **options)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"bias": torch.ones(5)}, r"bias must have shape \[4\]; got \[5\]"),
        ({"bias": torch.ones(4).double()}, "bias must be .* got torch.float64"),
        ({"eps": None}, "eps must be a finite number .* got None"),
        ({"eps": -1.0}, "eps must be a finite number .* got -1.0"),
    ],
)
def test_bad_arguments_of_a_layer_norm(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gpuopt.layer_norm(torch.ones(3, 4), (4,), **options)


def test_numpy_numbers_are_accepted():
    x = torch.randn(3, 4)
    assert_same(gpuopt.RMSNorm(4, np.float32(0.5))(x), gpuopt.RMSNorm(4, 0.5)(x))


def test_a_residual_is_not_broadcast():
    with pytest.raises(ValueError, match=r"residual must have shape \[3, 4\]; got \[4\]"):
        gpuopt.add_rms_norm(torch.ones(3, 4), torch.ones(4), (4,))
