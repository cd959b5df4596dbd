from functools import partial

import pytest
import torch
import torch.nn.functional as F

import gpuopt
from tests.ops.cases import ACTIVATIONS, CASES, assert_accurate, evaluate, leaves_of
from tests.oracle import DTYPES, assert_same
from tests.watch import saved_by


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_gate_on_the_halves_of_one_tensor(device, activation, dtype):
    def theirs(both):
        gate, up = both.chunk(2, -1)
        return ACTIVATIONS[activation](gate.contiguous()) * up

    both = (torch.randn(70, 2 * 112) * 2).to(device, dtype)
    assert_accurate(lambda both: gpuopt.swiglu(*both.chunk(2, -1), activation=activation), theirs, [both])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", ["gelu", "gelu-tanh", "silu"])
def test_every_16_bit_value_is_rounded_nearly_to_nearest(device, activation, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    x = x[x.abs() < 1e18]  # beyond this the square overflows, and PyTorch's tanh form has NaN gradients too
    ones = torch.ones_like(x)
    found = evaluate(lambda x: gpuopt.swiglu(x, ones, activation=activation), [x], [ones])
    true = evaluate(ACTIVATIONS[activation], [x.double()], [ones.double()])
    # Float32 itself cancels in the tail of the value, and the gradient passes through zero.
    floors = (3e-7 * x.double().abs().clamp(max=8) + 2**-25, 1e-5)
    for result, exact, floor in zip(found, true, floors, strict=True):
        assert ((result - exact).abs() <= 0.55 * torch.finfo(dtype).eps * exact.abs() + floor).all()


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_a_bias_over_many_bands_of_rows(device, approximate):
    x, bias = CASES["gelu-bias"].inputs(device, (300, 272))
    assert_accurate(
        lambda x, bias: gpuopt.gelu(x, approximate, bias=bias),
        lambda x, bias: F.gelu(x + bias, approximate=approximate).to(x.dtype),
        [x, bias.float()],
    )


def test_the_bias_gradient_is_reduced_in_float32(real_device):
    x = torch.full((65536, 128), 9.0, device=real_device, dtype=torch.bfloat16)
    found = evaluate(CASES["gelu-bias"].ours, [x, x[0]], [torch.ones_like(x)])[2]
    assert_same(found, torch.full_like(found, 65536))


def test_memory_format_is_kept(device):
    x = torch.randn(2, 6, 5, 7, device=device).to(memory_format=torch.channels_last)
    for source in (x, x[:, :, ::2]):
        y, dx = assert_accurate(gpuopt.gelu, F.gelu, [source])
        assert y.stride() == dx.stride() == F.gelu(source).stride()


def test_a_scalar(device):
    assert_accurate(gpuopt.gelu, F.gelu, [torch.tensor(0.7, device=device)])


def test_relu_keeps_nan_and_hides_the_gradient_where_it_is_off(device):
    x, dy = torch.tensor([[torch.nan, -1, 0, 2], [1, torch.inf, torch.inf, 3]], device=device)
    ours = partial(gpuopt.swiglu, up=torch.ones_like(x), activation="relu")
    assert_same(evaluate(ours, [x], [dy]), evaluate(F.relu, [x], [dy]))


@pytest.mark.parametrize("name", ["gelu", "gelu-bias", "swiglu"])
def test_only_the_inputs_are_saved(real_device, name):
    leaves = leaves_of(CASES[name].inputs(real_device))
    saved = saved_by(lambda: CASES[name].ours(*leaves))
    assert [tensor.data_ptr() for tensor in saved] == [leaf.data_ptr() for leaf in leaves]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: gpuopt.gelu(x, "erf"), "approximate must be one of 'none', 'tanh'; got 'erf'"),
        (lambda x: gpuopt.gelu(x, bias=x), r"bias must have shape \[4\]; got \[3, 4\]"),
        (lambda x: gpuopt.gelu(x[0, 0], bias=x[0, 0]), "input must have a dimension"),
        (lambda x: gpuopt.swiglu(x, x[0]), r"up must have shape \[3, 4\]; got \[4\]"),
        (lambda x: gpuopt.swiglu(x, x.half()), "up must have the dtype of gate"),
        (lambda x: gpuopt.swiglu(x, None), "up must be a torch.Tensor"),
        (lambda x: gpuopt.swiglu(x, x, activation="swish"), "activation must be one of .* got 'swish'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(3, 4))
