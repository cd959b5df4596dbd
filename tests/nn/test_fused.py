"""The high-precision modules as drop-ins for PyTorch's."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuopt
from tests.ops.cases import evaluate
from tests.oracle import assert_same

PAIRS = [
    (gpuopt.RMSNorm, nn.RMSNorm, (24,)),
    (gpuopt.RMSNorm, nn.RMSNorm, ((5, 24), 1e-3, False)),
    (gpuopt.LayerNorm, nn.LayerNorm, (24,)),
    (gpuopt.LayerNorm, nn.LayerNorm, (24, 1e-3, True, False)),
    (gpuopt.LayerNorm, nn.LayerNorm, ((5, 24), 1e-3, False)),
    (gpuopt.GELU, nn.GELU, ()),
    (gpuopt.GELU, nn.GELU, ("tanh",)),
    (gpuopt.Softmax, nn.Softmax, (1,)),
    (gpuopt.TiledLinear, nn.Linear, (24, 7)),
    (gpuopt.TiledLinear, nn.Linear, (24, 7, False)),
]


@pytest.mark.parametrize("ours, theirs, arguments", PAIRS)
def test_a_drop_in(real_device, ours, theirs, arguments):
    x, results = torch.randn(3, 5, 24, device=real_device), []
    for kind in (ours, theirs):
        torch.manual_seed(0)
        module = kind(*arguments).to(real_device)
        assert isinstance(module, theirs)
        module(x.requires_grad_()).square().sum().backward()
        grads = [parameter.grad for parameter in module.parameters()]
        results.append((repr(module).partition("(")[2], module.state_dict(), grads, evaluate(module, [x])))
    assert results[0][0] == results[1][0]
    assert_same(results[0][1], results[1][1])
    torch.testing.assert_close(results[0][2:], results[1][2:], rtol=1e-4, atol=1e-5)


def configured(device):
    return nn.Sequential(
        gpuopt.RMSNorm(24, device=device, round_before_weight=True, weight_offset=1.0),
        gpuopt.TiledLinear(24, 8, device=device, activation="silu"),
        gpuopt.GELU("tanh"),
        gpuopt.Softmax(-1),
    )


def test_copies_keep_their_options(real_device):
    model, x = configured(real_device), torch.randn(5, 24, device=real_device)
    expected = evaluate(model, [x])
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert repr(other) == repr(model)
        assert_same(evaluate(other, [x]), expected)
    assert "round_before_weight=True, weight_offset=1.0" in repr(model) and "activation='silu'" in repr(model)


def test_an_offset_norm_starts_as_a_plain_one_even_from_the_meta_device():
    norm, x = configured("meta")[0].to_empty(device="cpu"), torch.randn(5, 24)
    norm.reset_parameters()
    assert not norm.weight.any()
    torch.testing.assert_close(norm(x), nn.RMSNorm(24)(x))


def test_swiglu_and_a_fused_activation():
    gate, up = torch.randn(2, 5, 24)
    torch.testing.assert_close(gpuopt.SwiGLU()(gate, up), F.silu(gate) * up)
    torch.testing.assert_close(gpuopt.SwiGLU(activation="gelu")(gate, up), F.gelu(gate) * up)
    layer = gpuopt.TiledLinear(24, 8, activation="relu")
    torch.testing.assert_close(layer(gate), F.linear(gate, layer.weight, layer.bias).relu())


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: gpuopt.RMSNorm(4, -1), "eps must be"),
        (lambda: gpuopt.RMSNorm(4, elementwise_affine=False, weight_offset=1), "no weight"),
        (lambda: gpuopt.GELU("erf"), "approximate must be"),
        (lambda: gpuopt.SwiGLU(activation=None), "activation must be"),
        (lambda: gpuopt.TiledLinear(4, 4, activation=F.gelu), "activation must be"),
        (lambda: gpuopt.TiledLinear(4, 6)(torch.ones(2, 5)), r"input and weight.T must agree .* \[2, 5\] and \[4, 6\]"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
