"""`convert(model, "bitnet")`, and `BitLinear` beside transformers' own BitNet layers."""

import copy
import pickle

import pytest
import torch
from torch import nn

import gpuopt
from gpuopt import BitLinear, MXLinear, convert
from gpuopt.quant.bitnet import ternarize
from tests.models.families import assert_near, make, step
from tests.oracle import assert_same, problem, relative_error
from tests.quant.ternary import straight_through


@pytest.fixture
def theirs():
    """transformers' module, whose roundings would each be compiled first."""
    with torch.compiler.set_stance("force_eager"):
        yield pytest.importorskip("transformers.integrations.bitnet")


@pytest.mark.parametrize("dtype, limit", [(torch.float32, 1e-6), (torch.bfloat16, 6e-3)])
def test_agrees_with_transformers_in_training(device, theirs, dtype, limit):
    x, weight, bias, dy = problem(device, dtype=torch.bfloat16)  # few bits, and so many ties
    results = []
    for layer in (BitLinear(96, 48), theirs.AutoBitLinear(96, 48, online_quant=True)):
        layer.to(device, dtype).load_state_dict({"weight": weight, "bias": bias})
        leaf = x.to(dtype).detach().requires_grad_()
        y = layer(leaf)
        results.append((y, *torch.autograd.grad(y, (leaf, *layer.parameters()), dy.to(dtype))))
    for found, expected in zip(*results, strict=True):
        assert found.dtype == expected.dtype and relative_error(found, expected) < limit


def test_agrees_with_transformers_packed_layer(device, theirs):
    layer, x = BitLinear(96, 48, device=device), torch.randn(70, 96, device=device)
    codes, gamma = ternarize(layer.weight)
    packed = theirs.BitLinear(96, 48, True, device, torch.float32)
    packed.load_state_dict({"weight": theirs.pack_weights(codes), "weight_scale": 1 / gamma, "bias": layer.bias})
    assert relative_error(layer(x), packed(x)) < 1e-6


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_a_converted_model_trains_as_the_rules_say_and_reverts(real_device, family):
    model, batch = make(family, real_device)
    stock, before, classes = copy.deepcopy(model), step(model, batch), [type(module) for module in model.modules()]
    report = convert(model, "bitnet", fuse=False)
    assert report.heads == ("lm_head",) and list(report.skipped) == ["lm_head"]
    for name, path in report.converted.items():
        assert path.startswith("ternary (") and f"path={path}" in repr(model.get_submodule(name))
        layer = stock.get_submodule(name)
        weight = layer.weight if family == "Llama" else layer.weight.T
        layer.forward = lambda x, weight=weight, bias=layer.bias: straight_through(x, weight, bias)
    found = step(model, batch)
    assert_near(found, step(stock, batch), loss=2e-4, gradient=2e-2)  # a last bit can move a later layer's code
    assert_same(step(pickle.loads(pickle.dumps(model)), batch), found)
    gpuopt.revert(model)
    assert [type(module) for module in model.modules()] == classes
    assert_same(step(model, batch), before)


def test_with_fused_norms_a_fused_loss_and_checkpoints(real_device):
    (model, batch), plain = make("Llama", real_device), make("Llama", real_device)[0]
    convert(plain, "bitnet", fuse=False)
    report = convert(model, "bitnet", fused_loss=True, checkpoint=True)
    assert set(report.fused.values()) == {"RMSNorm", "output head > loss"} and not report.unfused
    assert_near(step(model, batch), step(plain, batch), loss=2e-4, gradient=2e-2)


def test_an_encoder_stays_ternary_in_evaluation():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1), torch.randn(2, 5, 16)
    convert(model, "bitnet", include_head=True)
    training = model(x)
    with torch.no_grad():
        assert relative_error(model.eval()(x), training) < 1e-3 < relative_error(layer(x), training)


def test_beside_other_recipes_and_converted_twice():
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), BitLinear(8, 8))
    convert(model, "bitnet", skip="2")
    report = convert(model, "mxfp8")
    assert list(report.converted) == ["2"] and "already a BitLinear" in report.skipped["0"]
    assert [type(layer) for layer in model] == [BitLinear, gpuopt.GELU, MXLinear, BitLinear]
    x = torch.randn(3, 8)
    assert_same(model(x), model[3](model[2](model[1](model[0](x)))))
    with pytest.raises(ValueError, match="already an MXLinear"):
        convert(model, "bitnet")
    gpuopt.revert(model)
    assert [type(layer) for layer in model] == [nn.Linear, nn.GELU, nn.Linear, BitLinear]


def test_what_serves_only_block_scaled_recipes_says_so():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
    with pytest.raises(ValueError, match="'fp8-block', 'bitnet', 'bf16', 'auto'; got 'bit'"):
        convert(model, "bit")
    with pytest.raises(ValueError, match="block-scaled one here; got 'bitnet'"):
        gpuopt.audit(model, print, recipe="bitnet")
    convert(model, "bitnet")
    with pytest.raises(ValueError, match=r"no BitLinear, .* got '0'"):
        gpuopt.audit(model, print)
    with pytest.raises(ValueError, match="which a BitLinear does not"), gpuopt.reuse_weights(model):
        pass
