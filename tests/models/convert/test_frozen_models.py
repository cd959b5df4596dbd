"""`convert` on a frozen model."""

import copy

import pytest
import torch
from torch import nn

import gpuopt
from gpuopt.nn.frozen import FrozenLinear
from tests.models.families import assert_near, fused_nodes, make, step
from tests.oracle import assert_same

Q = "model.layers.0.self_attn.q_proj"


def frozen(format, family="Llama", device="cpu"):
    model, batch = make(family, device)
    gpuopt.freeze(model, format)
    return model, batch


@pytest.mark.parametrize(("family", "format"), [("Llama", "mxfp8"), ("Qwen2", "fp8-128x128"), ("GPT2", "mxfp4")])
def test_it_fuses_as_one_that_is_not_frozen(real_device, family, format):
    (model, batch), plain = frozen(format, family, real_device), make(family, real_device)[0]
    expected, state = step(model, batch), copy.deepcopy(model.state_dict())
    report, unfrozen = (gpuopt.convert(each, fused_loss=True) for each in (model, plain))
    assert (report.fused, report.converted.keys()) == (unfrozen.fused, unfrozen.converted.keys())
    assert (report.converted_parameters, report.total_parameters) == (
        unfrozen.converted_parameters,
        unfrozen.total_parameters,
    )
    assert all(path.startswith(f"frozen to {format}, ") for path in report.converted.values())
    assert fused_nodes(model(**batch).loss) == 4
    assert_near(step(model, batch), expected, loss=2e-3, gradient=0.33)
    assert_same(model.state_dict(), state)
    gpuopt.revert(model)
    assert_same(step(model, batch), expected)


def test_freezing_after_converting_leaves_weight_only_layers():
    (expected, batch), model = frozen("mxfp8"), make("Llama")[0]
    gpuopt.convert(model)
    gpuopt.freeze(model, "mxfp8")
    assert type(model.get_submodule(Q)) is FrozenLinear
    assert_near(step(model, batch), step(expected, batch), loss=1e-6, gradient=1e-5)


@pytest.mark.parametrize(("format", "recipe"), [("ternary", "mxfp8"), ("quip-2", "mxfp8"), ("mxfp8", "bf16")])
def test_layers_that_stay_weight_only(format, recipe):
    model, batch = frozen(format)
    expected = step(model, batch)
    assert gpuopt.convert(model, recipe, fused_loss=True).converted[Q] == f"frozen to {format}, weight-only"
    assert_near(step(model, batch), expected, loss=1e-6, gradient=1e-5)


def test_it_saves_the_weight_only_model_and_stays_converted_through_a_load(tmp_path):
    (model, batch), fresh = frozen("nvfp4"), make("Llama")[0]
    weight_only, other = step(model, batch), frozen("mxfp8")[0]
    for each in (model, other):
        gpuopt.convert(each)
    gpuopt.save(model, tmp_path / "model")
    for each in (fresh, other):
        gpuopt.load(each, tmp_path / "model")
    assert_same(step(fresh, batch), weight_only)
    assert_same(step(other, batch), step(model, batch))


def test_converting_again_and_bitnet():
    model = frozen("mxfp8")[0]
    with pytest.raises(ValueError, match="already frozen"):
        gpuopt.convert(model, "bitnet")
    assert gpuopt.convert(model).converted == gpuopt.convert(model).converted
    with pytest.raises(ValueError, match="already frozen and converted"):
        gpuopt.convert(model, "mxfp4")


def test_refusals_say_that_it_is_frozen():
    model = make("Llama")[0]
    gpuopt.freeze(model, "mxfp8", include_head=True)
    with pytest.raises(ValueError, match="its output head is frozen"):
        gpuopt.convert(model, fused_loss=True)
    gpuopt.convert(model)
    with pytest.raises(ValueError, match="neither frozen nor sharded"), gpuopt.reuse_weights(model):
        pass


def test_a_lone_layer_takes_what_a_frozen_one_does(real_device):
    layer = nn.Linear(40, 24, device=real_device)
    gpuopt.freeze(layer, "mxfp8")
    gpuopt.convert(layer)
    x = torch.randn(3, 40, device=real_device)
    assert [layer(x.to(dtype)).dtype for dtype in (torch.float16, torch.float32)] == [torch.float16, torch.float32]
    with torch.autocast(real_device.type, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    with pytest.raises(ValueError, match=r"x must have shape \[\.\.\., 40\]"):
        layer(x[:, :39])
    assert_same(torch.export.export(layer, (x,)).module()(x), layer(x))
