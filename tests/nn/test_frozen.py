"""A frozen Linear as a module."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import gpuopt
from tests.ops.cases import evaluate
from tests.oracle import assert_same
from tests.watch import saved_by


def frozen(format="nvfp4", device="cpu"):
    layer = nn.Linear(48, 24, device=device)
    gpuopt.freeze(layer, format)
    return layer


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "ternary", "quip-3"])
def test_casts_leave_the_weight_whole(real_device, format):
    layer = frozen(format)
    buffers = copy.deepcopy(dict(layer.named_buffers()))
    for cast, dtype in (
        (layer.half, torch.float16),
        (lambda: layer.to(real_device, torch.bfloat16), torch.bfloat16),
        (lambda: layer.cpu().type(torch.float16), torch.float16),
        (layer.float, torch.float32),
    ):
        cast()
        assert layer.weight.dtype == layer.bias.dtype == dtype
        assert_same({name: part.cpu() for name, part in layer.named_buffers()}, buffers)
        x = torch.randn(3, 48).to(layer.bias)
        torch.testing.assert_close(layer(x), F.linear(x, layer.weight, layer.bias), rtol=0.02, atol=0.02)


def test_copies_and_state_dicts():
    layer, other, x = frozen(), frozen(), torch.randn(3, 48)
    other.load_state_dict(layer.state_dict())
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), other):
        assert_same(twin(x), layer(x))
    assert [*layer.state_dict()] == ["bias", "codes", "scales", "factor"] and "format=nvfp4" in repr(layer)


def test_a_state_dict_whose_parts_were_cast_is_refused():
    layer = frozen()
    with pytest.raises(TypeError, match=r"codes must be torch\.uint8"):
        layer.load_state_dict({name: value.half() for name, value in layer.state_dict().items()}, assign=True)
    assert layer.codes.dtype == torch.uint8


def test_the_weight_can_be_read_but_no_write_is_lost():
    layer = frozen()
    assert_same(layer.weight.T.clone(), layer.dequantize().T)
    assert (layer.weight.shape, layer.weight.requires_grad) == ((24, 48), False)
    for write in (
        lambda: layer.weight.data.add_(1),
        lambda: layer.weight[0].zero_(),
        lambda: layer.weight.requires_grad_(),
        lambda: setattr(layer.weight, "data", torch.zeros(24, 48)),
        lambda: setattr(layer, "weight", nn.Parameter(torch.zeros(24, 48))),
        lambda: torch.add(layer.weight, 1, out=layer.weight),
        layer.reset_parameters,
    ):
        with pytest.raises(RuntimeError, match="a frozen weight cannot be changed"):
            write()


def test_backward_saves_no_new_memory():
    layer = frozen()
    saved = saved_by(lambda: layer(torch.randn(3, 48, requires_grad=True)))
    assert {tensor.data_ptr() for tensor in saved} == {part.data_ptr() for part in layer.buffers()}


@pytest.mark.parametrize("format, backend", [("nvfp4", "inductor"), ("quip-2", "aot_eager")])
def test_one_compiled_graph_serves_every_token_count(real_device, format, backend):
    layer, counter = frozen(format, real_device), CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (5, 200):
        x = torch.randn(tokens, 48, device=real_device)
        assert_same(evaluate(compiled, [x]), evaluate(layer, [x]))
    assert counter.frame_count == 1


def test_a_bit_linear_keeps_its_arithmetic(device):
    layer, x = gpuopt.BitLinear(48, 24, device=device), torch.randn(3, 48, device=device)
    expected = evaluate(layer, [x])
    gpuopt.freeze(layer, "ternary")
    torch.testing.assert_close(evaluate(layer, [x]), expected)


def test_flops_are_counted_as_pytorchs():
    layer = frozen()
    with FlopCounterMode(display=False) as counter:
        layer(torch.randn(3, 5, 48, requires_grad=True)).sum().backward()
    assert counter.get_total_flops() == 2 * (2 * 15 * 48 * 24)


def test_bad_arguments():
    layer = frozen()
    with pytest.raises(ValueError, match=r"x must have shape \[\.\.\., 48\]"):
        layer(torch.randn(3, 47))
    with pytest.raises(ValueError, match="must be on the device of"):
        layer(torch.randn(3, 48, device="meta"))
    with pytest.raises(TypeError, match="dtype must be"):
        layer.dequantize(torch.int8)
    with pytest.raises(TypeError, match=r"gpuopt\.freeze"):
        type(layer)(48, 24)
