"""`convert` on transformers' mixtures of experts."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn

import gpuopt
from gpuopt.models.convert import break_even
from gpuopt.quant.experts import op
from tests.models.families import all_gradients, assert_near, step
from tests.models.zoo import build
from tests.oracle import assert_same, relative_error
from tests.quant import experts

EXPERTS = "model.layers.1.mlp.experts"
MIXTURES = ["qwen3_moe", "qwen3_5_moe_text", "mixtral", "deepseek_v3", "glm4_moe", "gpt_oss"]


@pytest.fixture
def nodes(monkeypatch):
    """The spec of each node of experts that runs on values."""
    seen, run = [], op.run_node
    monkeypatch.setattr(op, "run_node", lambda spec, x: seen.extend([spec] * (not x["x"].is_meta)) or run(spec, x))
    return seen


def mixture(family="qwen3_moe", device="cpu", **changes):
    model, batch, _ = build(family, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.02)
    return model.to(device), {name: tensor.to(device) for name, tensor in batch.items()}


def linears(model):
    """A pattern for each. With these skipped, no rounding changes what the first router chooses."""
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]


@pytest.mark.parametrize("family", MIXTURES)
def test_families(real_device, nodes, family):
    depth = 2 if family in ("deepseek_v3", "glm4_moe") else 1  # their first layer is dense
    changes = dict(layer_types=["full_attention"]) if family in ("gpt_oss", "qwen3_5_moe_text") else {}
    model, batch = mixture(family, real_device, num_hidden_layers=depth, **changes)
    expected, state, kinds = step(model, batch), dict(model.named_parameters()), list(map(type, model.modules()))
    report = gpuopt.convert(model, skip=linears(model))
    assert list(report.converted) == list(report.experts) == [f"model.layers.{depth - 1}.mlp.experts"]
    assert "and 1 layer of experts" in repr(report) and not any("experts" in name for name in report.left_alone)
    assert all(a is b for a, b in zip(model.parameters(), state.values(), strict=True))
    assert dict(model.named_parameters()).keys() == state.keys()
    found = step(model, batch)
    assert len(nodes) == (2 if family == "gpt_oss" else 1)
    assert_near(found, expected, loss=1e-3, gradient=0.15)
    assert relative_error(found[f"{report.experts[0]}.down_proj"], expected[f"{report.experts[0]}.down_proj"]) > 0.01
    gpuopt.revert(model)
    assert list(map(type, model.modules())) == kinds
    torch.testing.assert_close(step(model, batch), expected)


def layer_of(**flags):
    """Experts of a class that is on transformers' interface with these flags."""
    transformers = pytest.importorskip("transformers")
    moe = pytest.importorskip("transformers.integrations.moe")

    class Layer(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn, gated = 4, nn.GELU(), flags.get("has_gate", True)
            for name, shape in (
                ("gate_up_proj" if gated else "up_proj", (24 * (1 + gated), 40)),
                ("down_proj", (40, 24)),
            ):
                stored = shape[::-1] if flags.get("is_transposed") else shape
                self.register_parameter(name, nn.Parameter(torch.randn(4, *stored) / 6))
                if flags.get("has_bias"):
                    self.register_parameter(f"{name}_bias", nn.Parameter(torch.randn(4, shape[0])))
            if flags.get("has_post_expert_norm"):
                self.gain = nn.Parameter(torch.rand(4, 40) + 1)

        def _apply_post_expert_norm(self, rows, numbers):
            return nn.functional.rms_norm(rows, (40,)) * self.gain[numbers]

        def forward(self, hidden_states, top_k_index, top_k_weights):
            raise AssertionError("the configuration names another implementation")

    config = transformers.PreTrainedConfig()
    config._experts_implementation_internal = "batched_mm"
    try:
        return moe.use_experts_implementation(Layer, **flags)(config)
    except TypeError:
        pytest.skip("this release of transformers lacks a flag")


@pytest.mark.parametrize(
    "flags",
    [
        dict(has_gate=False),
        dict(is_transposed=True),
        dict(is_transposed=True, has_bias=True),
        dict(has_post_expert_norm=True, has_gate=False, is_transposed=True),
    ],
)
def test_every_flag_of_the_interface(device, flags):
    layer, (x, choices, weights, dy) = (
        layer_of(**flags).to(device),
        experts.routed(device, 30, 40, 4, dtype=torch.float32),
    )
    tensors = torch.randn_like(x), choices.clamp(0, 3), weights, torch.randn_like(dy)
    expected = experts.step(layer, *tensors)
    gpuopt.convert(layer, "mxfp8-local")
    found = experts.step(layer, *tensors)
    assert (
        all(relative_error(found[name], expected[name]) < 0.1 for name in expected) and found.keys() == expected.keys()
    )
    with gpuopt.reuse_weights(layer):
        assert_same(experts.step(layer, *tensors), found)


def test_a_hook_on_the_activation_still_runs(nodes):
    layer, (x, choices, weights, _) = layer_of(), experts.routed("cpu", 30, 40, 4, dtype=torch.float32)
    gpuopt.convert(layer)
    layer.act_fn.register_forward_hook(lambda *_: torch.zeros(()))
    assert not layer(x, choices, weights).any() and len(nodes) == 2


@pytest.mark.parametrize("reuses", [False, True])
def test_a_saved_tensor_hook_may_change_a_transposed_stacks_strides(device, reuses):
    layer = layer_of(is_transposed=True, has_bias=reuses).to(device)
    tensors = experts.routed(device, 9, 40, 4, dtype=torch.float32)
    gpuopt.convert(layer, "mxfp8-local")
    expected = experts.step(layer, *tensors)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().contiguous(), lambda saved: saved)
    with gpuopt.reuse_weights(layer) if reuses else contextlib.nullcontext(), hooks:
        assert_same(experts.step(layer, *tensors), expected)


def test_a_hook_that_is_added_while_weights_are_reused():
    layer, tensors = layer_of(), experts.routed("cpu", 30, 40, 4, dtype=torch.float32)
    gpuopt.convert(layer)
    with gpuopt.reuse_weights(layer):
        layer.act_fn.register_forward_hook(lambda *_: None)
        found = experts.step(layer, *tensors)
    assert_same(found, experts.step(layer, *tensors))


def test_what_transformers_allows_of_its_experts():
    layer, (x, choices, weights, _) = layer_of(has_bias=True).bfloat16(), experts.routed("cpu", 30, 40, 4)
    gpuopt.convert(layer)
    expected = layer(x, choices, weights)
    assert_same(layer(x.float(), choices, weights.masked_fill(choices < 0, torch.nan)), expected.float())
    layer.config = config = copy.copy(layer.config)
    layer.forward = layer.forward
    assert copy.deepcopy(layer.config).to_dict() == config.to_dict()


def test_every_linear_of_a_router_is_skipped():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.deep, self.read = nn.Linear(16, 16), nn.Linear(16, 4)

        def forward(self, x):
            return nn.functional.linear(self.deep(x).relu(), self.read.weight).topk(2)

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.shared, self.experts = Router(), nn.Linear(16, 16), gpuopt.MXExperts(4, 16, 8)

        def forward(self, x):
            weights, choices = self.router(x)
            return x + self.shared(x) + self.experts(x, choices, weights)

    report = gpuopt.convert(Mixture(), example_inputs=torch.randn(5, 16), head=())
    assert [name for name, reason in report.skipped.items() if "a router" in reason] == ["router.deep", "router.read"]
    assert list(report.converted) == ["shared"]


def test_the_balancing_loss_with_the_fused_loss():
    model, batch = mixture(router_aux_loss_coef=1.0)
    gpuopt.convert(model)
    expected = step(model, batch)
    gpuopt.revert(model)
    gpuopt.convert(model, fused_loss=True)
    assert_near(step(model, batch), expected, loss=1e-5, gradient=0.02)
    output = model(**batch)
    assert output.logits is None and output.aux_loss > 1
    torch.testing.assert_close(output.loss - output.aux_loss, model(**batch, output_router_logits=False).loss)


def test_checkpointing_reuse_copies_and_the_compiler(real_device):
    model, batch = mixture(device=real_device, output_router_logits=False)
    twin = copy.deepcopy(model)
    gpuopt.convert(model), gpuopt.convert(twin, checkpoint=True)
    expected = step(model, batch)
    with gpuopt.reuse_weights(model):
        assert model.get_submodule(EXPERTS)._copies
        assert_same(step(model, batch), expected)
    for other in (twin, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(step(other, batch), expected)
    targets = []

    def backend(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    assert_near(step(model, batch), expected, loss=1e-4, gradient=0.05)
    assert targets.count(op.forward_op) == targets.count("sort") > 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(skip="*.1.mlp.experts"), "matches"),
        (dict(keep_last=1), "keep_last=1"),
        (dict(min_features=33), "narrower than"),
        (dict(recipe="bitnet"), "no ternary form"),
    ],
)
def test_skipping(options, reason):
    model = mixture()[0]
    kind = type(model.get_submodule(EXPERTS))
    assert reason in gpuopt.convert(model, **options).skipped[EXPERTS]
    assert reason in gpuopt.report(model).skipped[EXPERTS] and type(model.get_submodule(EXPERTS)) is kind


def test_what_is_not_covered_is_named():
    model = mixture(num_hidden_layers=3)[0]
    first, second, third = (layer.mlp.experts for layer in model.model.layers)
    first.forward = lambda *arguments: type(first).forward(first, *arguments)
    second.__class__ = type("Mine", (type(second),), {"forward": lambda self, x, *_: x})
    third.gate_up_proj = nn.Parameter(third.gate_up_proj.flatten(0, 1))
    reasons = [reason for name, reason in gpuopt.convert(model).skipped.items() if name.endswith("experts")]
    for reason, words in zip(reasons, ("has been replaced", "own behaviour (Mine)", "not covered"), strict=True):
        assert words in reason
    llama4 = build("llama4_text", intermediate_size_mlp=64, num_local_experts=2)[0]
    alone = gpuopt.convert(llama4).left_alone["model.layers.0.feed_forward.experts.gate_up_proj"]
    assert alone == "experts in a layout that is not covered (Llama4TextExperts)"


def test_most_of_a_large_mixture_is_converted():
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=2048, moe_intermediate_size=768, num_experts=128, num_attention_heads=32, head_dim=128)
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=48))
    report = gpuopt.convert(model, fuse=False)
    assert 30e9 < report.total_parameters < 31e9 and report.converted_parameters > 0.97 * report.total_parameters


def test_auto_goes_by_each_calls_tokens(monkeypatch, nodes):
    layer = layer_of()
    few, many = (
        experts.routed("cpu", 2 * break_even._BREAK_EVEN_TOKENS - fewer, 40, 4, dtype=torch.float32) for fewer in (1, 0)
    )
    few = few[0], few[1].clamp(0, 3), few[2]
    expected = layer(*few)
    assert list(gpuopt.convert(layer, "auto", fuse=False).converted.values()) == ["high precision"]
    monkeypatch.setattr(break_even, "_is_fast", lambda _: True)
    assert "tokens an expert" in gpuopt.convert(layer, "auto", fuse=False).converted[""]
    assert_same(layer(*few), expected)
    assert not nodes
    layer(*many[:3])
    layer.recipe = "mxfp8"
    layer(*few)
    assert len(nodes) == 2


def test_adapters_on_the_experts_parameters(nodes):
    peft = pytest.importorskip("peft")
    model, batch = mixture(num_hidden_layers=1)
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=["gate_up_proj", "down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(model, config)
    expected = step(model, batch)
    gpuopt.convert(model, skip=linears(model))
    assert 0 < relative_error(all_gradients(step(model, batch)), all_gradients(expected)) < 0.15 and len(nodes) == 1
    assert "PEFT has adapters on its parameters" in gpuopt.freeze(model, "mxfp8").skipped.values()
    assert step(model, batch).keys() == expected.keys()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_audit(real_device, family):
    model, batch = mixture(family, real_device)
    before = gpuopt.audit(model, lambda: model(**batch).loss.backward())
    assert before.layers[EXPERTS].keys() == {"forward", "input_grad", "weight_grad"} and EXPERTS not in before.reasons
    assert all(0.01 < figures.error < 0.08 for figures in before.layers[EXPERTS].values())
    gpuopt.convert(model, "nvfp4", checkpoint=True)
    assert gpuopt.audit(model, lambda: model(**batch).loss.backward()).layers[EXPERTS]["forward"].error > 0.08


def test_audit_finds_the_harm_in_one_expert():
    """Opposed scales, in the second projection of the last expert."""
    layer, x = gpuopt.MXExperts(3, 64, 64, gated=False, activation="relu", recipe="mxfp8-folded"), torch.randn(90, 64)
    choices, weights = torch.arange(90)[:, None] % 3, torch.ones(90, 1)
    assert not gpuopt.audit(layer, lambda: layer(x, choices, weights).square().sum().backward()).reasons
    layer.up_proj.data[2, :32] *= 2**16
    layer.down_proj.data[2, :, :32] /= 2**16
    report = gpuopt.audit(layer, lambda: layer(x, choices, weights).square().sum().backward())
    assert "folding moves forward" in report.reasons[""] and report.recipes[""].folded is False


@pytest.mark.parametrize("family", ["gpt_oss", "gpt2"])
def test_prints_with_its_weights_flattened(family):
    """As FSDP1 and ZeRO-3 leave them between steps. Both families store theirs transposed."""
    model = mixture(family)[0] if family == "gpt_oss" else build(family)[0]
    gpuopt.convert(model)
    expected = repr(model)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            parameter.data = parameter.data.flatten()
    assert repr(model) == expected
