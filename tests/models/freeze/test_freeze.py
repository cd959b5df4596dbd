"""`freeze` on whole models."""

import copy
import weakref

import pytest
import torch
from torch import nn

import gpuopt
from gpuopt.nn.frozen import FrozenLinear
from tests.models.families import assert_near, make, step
from tests.models.stacks import stack
from tests.oracle import assert_same


def frozen_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, FrozenLinear)]


def take_weights(twin, model):
    """Give an unfrozen twin the values that the model's weights have now."""
    for name in frozen_names(model):
        layer, weight = twin.get_submodule(name), model.get_submodule(name).dequantize()
        layer.weight.data = weight if isinstance(layer, nn.Linear) else weight.T


@pytest.mark.parametrize(
    "family, format", [("Llama", "nvfp4"), ("GPT2", "mxfp8"), ("Bert", "ternary"), ("T5, gated", "quip-4")]
)
def test_a_frozen_model_computes_with_its_rounded_weights(real_device, family, format):
    model, batch = make(family, real_device)
    twin = copy.deepcopy(model)
    report = gpuopt.freeze(model, format)
    assert list(report.converted) == frozen_names(model) and set(report.heads) <= set(report.skipped)
    take_weights(twin, model)
    for name in report.converted:
        twin.get_submodule(name).weight.requires_grad_(False)
    assert_near(step(model, batch), step(twin, batch), loss=1e-5, gradient=1e-4)


def test_generates(real_device):
    model, batch = make("Llama", real_device)
    twin = copy.deepcopy(model.eval())
    gpuopt.freeze(model, "mxfp4", include_head=True)
    take_weights(twin, model)
    assert_same(*(each.generate(batch["input_ids"], max_new_tokens=4, do_sample=False) for each in (model, twin)))


@pytest.mark.parametrize("adapters_first", [False, True])
def test_lora_trains_on_a_frozen_base(real_device, adapters_first):
    peft = pytest.importorskip("peft")
    (model, batch), (twin, _) = make("Llama", real_device), make("Llama", real_device)

    def adapt(base):
        torch.manual_seed(2)
        return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))

    if adapters_first:
        model, twin = adapt(model), adapt(twin)
    gpuopt.freeze(model, "nvfp4")
    take_weights(twin, model)
    if not adapters_first:
        model, twin = adapt(model), adapt(twin)
    assert len(frozen_names(model)) == 14
    assert_near(step(model, batch), step(twin, batch), loss=1e-5, gradient=1e-4)
    before = model(**batch).loss
    with pytest.raises(RuntimeError, match="Keep LoRA adapters beside it"):
        model.merge_and_unload()
    assert_same(model(**batch).loss, before)


def test_dora_on_a_conv1d_and_what_peft_trains_whole():
    peft = pytest.importorskip("peft")
    options = dict(target_modules=["c_attn", "attn.c_proj"], modules_to_save=["c_fc"], fan_in_fan_out=True)
    base, batch = make("GPT2")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, use_dora=True, **options))
    twin = copy.deepcopy(model)
    assert "a layer that PEFT trains" in gpuopt.freeze(model, "mxfp8").skipped.values()
    take_weights(twin, model)
    assert_near(step(model, batch), step(twin, batch), loss=1e-5, gradient=1e-4)


@pytest.mark.parametrize("change", [gpuopt.freeze, gpuopt.convert])
def test_a_model_that_a_device_map_has_placed(change):
    accelerate = pytest.importorskip("accelerate")
    (model, batch), (plain, _) = make("Llama"), make("Llama")
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    layer = model.model.layers[0].mlp.up_proj
    layer.forward = torch.enable_grad()(layer.forward)
    assert change(model, "mxfp8").skipped["model.layers.0.mlp.up_proj"] == "its forward has been replaced"
    change(plain, "mxfp8", skip="*.0.mlp.up_proj")
    assert_near(step(model, batch), step(plain, batch), loss=1e-6, gradient=2e-3)


@pytest.mark.filterwarnings("error:save_pretrained")
def test_save_pretrained_warns_that_nothing_reads_it(tmp_path):
    model, _ = make("Llama")
    gpuopt.freeze(model, "mxfp8")
    model.state_dict()
    with pytest.warns(UserWarning, match="Use gpuopt.export or gpuopt.save"):
        copy.deepcopy(model).save_pretrained(tmp_path)


def test_experts_that_stay_are_named():
    model = stack(1)
    model[1].experts = nn.ParameterDict({"up": torch.zeros(2, 8, 8)})
    assert "not Linears" in gpuopt.freeze(model, "mxfp8").skipped["1.experts.up"]


def test_the_weights_are_dropped_and_the_modules_kept():
    model, calls = stack(1).eval(), []
    layer, weight, bias = model[0], weakref.ref(model[0].weight), model[0].bias
    layer.register_forward_hook(lambda *_: calls.append(1))
    with torch.inference_mode():
        gpuopt.freeze(model, "mxfp4", skip="1.3")
    model(torch.randn(3, 16, requires_grad=True)).sum().backward()
    assert frozen_names(model) == ["0", "1.1"] and weight() is None
    assert model[0] is layer and layer.bias is bias and not layer.training and calls == [1]


def test_parts_freeze_to_different_formats():
    model = stack(1)
    gpuopt.freeze(model, "mxfp4", skip="1")
    assert gpuopt.freeze(model, "mxfp8").skipped["0"] == "already frozen"
    assert [model.get_submodule(name).format for name in frozen_names(model)] == ["mxfp4", "mxfp8", "mxfp8"]


def test_a_converted_model_freezes_and_stays_so(real_device):
    (model, batch), (plain, _) = make("Llama", real_device), make("Llama", real_device)
    gpuopt.convert(model, fused_loss=True)
    step(model, batch)
    for each in (model, plain):
        gpuopt.freeze(each, "mxfp8", include_head=True)
    assert_near(step(model, batch), step(plain, batch), loss=1e-5, gradient=1e-4)
    gpuopt.revert(model)
    assert_same(step(model, batch), step(plain, batch))


def test_projections_that_are_served_as_one_share_nvfp4s_scale():
    model, _ = make("Llama")
    block = model.model.layers[0]
    block.self_attn.k_proj.weight.data *= 3
    largest = block.self_attn.k_proj.weight.abs().max()
    gpuopt.freeze(model, "nvfp4")
    q, k, v, o, gate, up, down = (
        layer.factor.view(torch.float32).item() for layer in block.modules() if isinstance(layer, FrozenLinear)
    )
    assert q == k == v == pytest.approx(largest.item() / (6 * 448)) and gate == up and len({q, o, up, down}) == 4


def test_an_encoder_stays_frozen_in_evaluation():
    model, x = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), torch.randn(2, 5, 16)
    gpuopt.freeze(model, "mxfp4", include_head=True)
    expected = model(x)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), expected)


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(format="int4"), "format must be"),
        (dict(format="mxfp4", skip="nothing"), "nothing"),
        (dict(format="mxfp4", skip="*"), "every Linear is skipped"),
        (dict(format="mxfp4", calibration=[]), "calibration must be None"),
        (dict(format="mxfp4"), "that of 1.3 holds nan"),
    ],
)
def test_an_error_leaves_the_model_unchanged(options, message):
    model = stack(1)
    model[1][3].weight.data[2, 2] = float("nan")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        gpuopt.freeze(model, **options)
    assert_same(model.state_dict(), before)
