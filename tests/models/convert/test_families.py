"""`convert` and `revert` on the models of transformers and PEFT."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn

import gpuopt
from gpuopt.models.convert.norm_rules import find_rule
from gpuopt.nn.deferred.value import Deferred
from tests.models.families import FAMILIES, all_gradients, assert_near, fused_nodes, make, step
from tests.oracle import assert_same, relative_error

transformers = pytest.importorskip("transformers")

_SILU = "sum > RMSNorm > 2 Linears > silu > Linear > residual"
_GELU = "sum > RMSNorm > 2 Linears > gelu-tanh > Linear"
_QKV, _NORMED_QKV = "RMSNorm > 3 Linears; rotary", "RMSNorm > 3 Linears; RMSNorm > rotary"
_T5 = {"RMSNorm", "RMSNorm > 3 Linears", "RMSNorm > Linear; 2 Linears"}
FUSED = {
    **{family: {"RMSNorm", _QKV, _SILU} for family in ("Llama", "Mistral", "Qwen2")},
    "Gemma": {"RMSNorm", "GELU", _QKV, f"{_GELU} > residual"},
    "Gemma2": {"RMSNorm", "GELU", _QKV, _GELU},
    "Qwen3": {"RMSNorm", _NORMED_QKV, _SILU},
    "Gemma3": {"RMSNorm", "GELU", _NORMED_QKV, _GELU},
    "Olmo2": {"RMSNorm", "3 Linears; rotary", "2 Linears > silu > Linear"},
    "GPT2": {"LayerNorm", "GELU", "LayerNorm > Linear", "sum > LayerNorm > Linear > gelu-tanh > Linear"},
    "Bert": {"LayerNorm", "GELU", "3 Linears"},
    "ViT": {"LayerNorm", "GELU", "LayerNorm > 3 Linears", "sum > LayerNorm > Linear > gelu > Linear > residual"},
    "T5": _T5 | {"RMSNorm > Linear"},
    "T5, gated": _T5 | {"GELU", "RMSNorm > 2 Linears"},
}
# How far MXFP8 may move the loss, and any one gradient. Over eight seeds, exact and folded, in float32 and in bfloat16,
# the worst loss stayed under half of its limit, and the worst gradient under three quarters.
LIMITS = {
    **dict.fromkeys(("Llama", "Mistral", "Gemma", "GPT2"), (2e-3, 0.17)),
    **dict.fromkeys(("Qwen2", "Qwen3"), (2e-3, 0.33)),
    **dict.fromkeys(("Gemma2", "Gemma3", "Olmo2"), (3e-3, 0.45)),
    **dict.fromkeys(("T5", "T5, gated"), (2.5e-2, 0.5)),
    "Bert": (5e-3, 0.2),
    "ViT": (2e-2, 0.2),
}


def assert_only_quantized(found, expected, family):
    loss, gradient = LIMITS[family]
    assert_near(found, expected, loss=loss, gradient=gradient)
    assert 1e-3 < relative_error(all_gradients(found), all_gradients(expected)) < 0.3


def describe(model):
    return [(name, type(module), sorted(vars(module))) for name, module in model.named_modules()]


@pytest.mark.parametrize("family", FAMILIES)
def test_converts_fuses_and_reverts(family):
    model, batch = make(family)
    expected, before, state = step(model, batch), describe(model), model.state_dict(keep_vars=True)
    gpuopt.convert(plain := copy.deepcopy(model), fuse=False)
    report = gpuopt.convert(model)
    assert set(report.fused.values()) == FUSED[family]
    assert list(report.unfused) == ["bert.embeddings.LayerNorm"] * (family == "Bert")
    assert [name for name in report.skipped if not name.endswith(".wo")] == list(report.heads) and len(
        report.heads
    ) == 1
    assert fused_nodes(model(**batch).loss) == sum(
        "Linear" in node for what in report.fused.values() for node in what.split(";")
    )
    assert all(state[key] is value for key, value in model.state_dict(keep_vars=True).items())

    found = step(model, batch)
    assert_near(found, step(plain, batch), loss=1e-6, gradient=2e-3)
    assert_only_quantized(found, expected, family)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(step(clone, batch), found)
        gpuopt.revert(clone)
        assert describe(clone) == before
    gpuopt.revert(model)
    assert describe(model) == before
    assert_same(step(model, batch), expected)


@pytest.mark.parametrize("family", ["Llama", "Gemma3", "GPT2", "T5, gated"])
@pytest.mark.parametrize("autocast", [False, True])
def test_trains_in_bfloat16(real_device, family, autocast):
    model, batch = make(family, real_device, torch.float32 if autocast else torch.bfloat16)
    model.eval()  # a GPU's dropout mask depends on the dtype, and autocast runs a GELU that is spelled out in float32
    with torch.autocast(real_device.type, torch.bfloat16, enabled=autocast):
        expected, logits = step(model, batch), model(**batch).logits
        gpuopt.convert(model)
        assert_only_quantized(step(model, batch), expected, family)
        assert model(**batch).logits.dtype == logits.dtype


@pytest.mark.parametrize("family", ["Qwen3", "GPT2", "T5"])
def test_compiles_whole(real_device, family):
    model, batch = make(family, real_device, use_cache=family != "T5")  # T5's cache breaks the graph
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which breaks the graph
    gpuopt.convert(model.eval())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_near(step(compiled, batch), step(model, batch), loss=1e-5, gradient=1e-5)


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_is_saved_as_the_original_and_generates_with_a_cache(family, tmp_path):
    model, batch = make(family)
    expected = model.eval()(**batch).logits
    gpuopt.convert(model, fused_loss=True)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == [FAMILIES[family][0]] and torch.equal(loaded(**batch).logits, expected)
    cached, uncached = (model.generate(batch["input_ids"], max_new_tokens=3, use_cache=use) for use in (True, False))
    assert torch.equal(cached, uncached)


def test_conv1d_keeps_its_layout_and_takes_a_recipe():
    layer, x = transformers.Conv1D(24, 24), torch.randn(5, 24)
    gpuopt.convert(layer)
    layer.recipe = "fp8-block"
    assert torch.equal(layer(x), gpuopt.mx_linear(x, layer.weight.T, layer.bias, recipe="fp8-block"))
    assert "nx=24, recipe='fp8-block', path=" in repr(layer)


@pytest.mark.parametrize(
    ("child", "nodes"),
    [("input_layernorm", 4), ("self_attn", 4), ("self_attn.k_proj", 3), ("mlp.act_fn", 4), ("mlp.down_proj", 4)],
)
@pytest.mark.parametrize("how", ["register_forward_pre_hook", "register_full_backward_hook", "forward"])
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_watched_child_is_never_bypassed(child, nodes, how):
    model, batch = make("Llama")
    gpuopt.convert(model)
    expected, module, calls = step(model, batch), model.model.layers[1].get_submodule(child), []
    if how == "forward":
        module.forward = lambda *args, own=module.forward, **kwargs: calls.append(args) or own(*args, **kwargs)
    else:
        getattr(module, how)(lambda _, *args: calls.append(args[-1]))
    assert_near(step(model, batch), expected, loss=1e-6, gradient=2e-3)
    assert len(calls) == 1 and not any(isinstance(value, Deferred) for value in calls[0])
    assert fused_nodes(model(**batch).loss) == nodes


def test_a_global_hook_sees_every_module():
    (model, batch), seen = make("Llama"), set()
    gpuopt.convert(model)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        model(**batch)
    assert seen >= set(model.modules()) - {model.model.layers}


@pytest.mark.parametrize(("family", "target"), [("Llama", "q_proj"), ("GPT2", "c_fc")])
def test_lora_before_or_after(family, target):
    peft, results = pytest.importorskip("peft"), []
    config = peft.LoraConfig(target_modules=[target], init_lora_weights=False, fan_in_fan_out=family == "GPT2")
    for order in ("never", "before", "after"):
        model, batch = make(family)
        if order == "before":
            gpuopt.convert(model)
        model = peft.get_peft_model(model, config)
        if order == "after":
            report = gpuopt.convert(model)
            assert sum(name.endswith("base_layer") for name in report.converted) == 2
        results.append(step(model, batch))
    assert_same(results[1], results[2])
    assert_near(results[1], results[0], loss=2e-3, gradient=0.15)


@pytest.mark.parametrize("family", ["Llama", "Gemma", "Olmo2", "T5"])
def test_a_swapped_norm_keeps_its_values_and_dtypes(real_device, family):
    model, _ = make(family, real_device)
    norm = next(module for module in model.modules() if "Norm" in type(module).__name__)
    original = copy.deepcopy(norm)
    gpuopt.convert(model)
    for weight_dtype in (torch.float32, torch.bfloat16, torch.float64):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            x = torch.randn(48, 50, device=real_device, dtype=dtype).T
            found, expected = (module.to(weight_dtype)(x) for module in (norm, original))
            assert found.dtype == expected.dtype and torch.isclose(found, expected, rtol=1e-5).float().mean() > 0.99


def test_a_norm_is_judged_by_what_it_computes(monkeypatch):
    model, _ = make("Llama")
    norm, kind = model.model.norm, type(model.model.norm)
    assert find_rule(norm) == ("variance_epsilon", True, 0.0, True, "weight", None, False, False)
    own = kind.forward
    others = (
        lambda self, x: own(self, x - x.mean(-1, keepdim=True)),
        lambda self, x: self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon),
        lambda self, x, gate=None: own(self, x),
        lambda self, x: own(self, x.flatten(3)),
    )
    for forward in others:
        monkeypatch.setattr(kind, "forward", forward)
        assert find_rule(norm) is None
    state = torch.get_rng_state()
    report = gpuopt.convert(model)
    assert re.search(r"not fused, it does not compute .*model\.norm", str(report))
    assert report.fused["model.layers.0.self_attn"] == "3 Linears" and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", sorted(transformers.activations.ACT2CLS.keys() - {"xielu"}))
def test_an_activation_is_swapped_only_for_its_equal(name):
    model, x = nn.Sequential(nn.Linear(8, 8), transformers.activations.ACT2FN[name]), torch.linspace(-12, 12, 999)
    expected = model[1](x)
    swapped = "1" in gpuopt.convert(model).fused
    assert swapped == (name.startswith("gelu") and name != "gelu_10")
    torch.testing.assert_close(model[1](x), expected, rtol=0, atol=2e-6)


def test_converts_on_the_meta_device():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, num_key_value_heads=4))
        report = gpuopt.convert(model)
        assert set(report.fused.values()) == FUSED["Llama"] and not report.too_small
        gpuopt.revert(model)
        assert [name[-6:] for name in gpuopt.convert(model, fuse=False).too_small] == ["k_proj", "v_proj"]
