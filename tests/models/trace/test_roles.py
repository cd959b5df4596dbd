"""Which layers are converted, and what the report says of the rest."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

import gpuopt
from gpuopt.runtime import device as devices
from tests.models.families import fused_nodes, make, step
from tests.models.zoo import SIZES, TEXT, build
from tests.oracle import assert_same

transformers = pytest.importorskip("transformers")


def test_a_head_that_is_registered_first():
    model = transformers.XLMRobertaForSequenceClassification(transformers.XLMRobertaConfig(**SIZES, vocab_size=64))
    report = gpuopt.convert(model)
    assert list(report.skipped) == list(report.heads) == ["classifier.out_proj"] and not report.head_is_guess


def test_a_model_with_no_head():
    report = gpuopt.convert(make("Llama")[0].model)
    assert report.heads == () and not report.skipped


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


@pytest.mark.parametrize(
    ("forward", "heads"),
    [
        (lambda m, x: (m.first(h := m.body(x)) + m.second(h)) / 2, ("first", "second")),
        (lambda m, x: (m.first if m.training else m.second)(m.body(x)), ("first", "second")),
        (lambda m, x: Output(m.first(m.body(m.second(x)))), ("first",)),
        (lambda m, x: (m.first(h := m.second(m.body(x))), h), ("first",)),
        (lambda m, x: m.first(m.second(m.body(x)).max(1).values), ("first",)),
        (lambda m, x: (h := m.body(x)) + m.second(m.first(h)), ()),
    ],
    ids=["averaged", "one for each mode", "dataclass", "with features", "max-pooled", "residual"],
)
def test_heads_of_hand_written_models(forward, heads):
    model = type("Model", (nn.Module,), {"forward": forward})()
    model.first, model.second, model.body = (nn.Linear(8, 8) for _ in range(3))
    report = gpuopt.convert(model, example_inputs=torch.randn(2, 3, 8))
    assert report.heads == tuple(report.skipped) == heads and not report.head_is_guess


def test_a_head_is_recorded_named_or_guessed():
    def heads(**options):
        report = gpuopt.convert(build("hand_written")[0], **options)
        return report.heads, report.head_is_guess

    assert heads(**build("hand_written")[2]) == heads(head="out") == (("out",), False)
    assert heads() == (("blocks.1.narrow",), True) and heads(head=()) == ((), False)
    with pytest.raises(ValueError, match="head pattern 'lm_head' matches no Linear"):
        heads(head="lm_head")


@pytest.mark.parametrize(
    ("family", "name", "reason"),
    [
        ("hunyuan_v1_moe", "model.layers.0.mlp.gate.wg", "a router"),
        ("qwen2_moe", "model.layers.0.mlp.shared_expert_gate", "a router"),
        ("T5", "encoder.block.0.layer.1.DenseReluDense.wo", "keeps it in float32"),
    ],
)
def test_a_sensitive_layer_is_skipped_unless_it_is_asked_for(family, name, reason):
    model = (make if family == "T5" else build)(family)[0]
    for change in (gpuopt.convert, lambda model, **options: gpuopt.freeze(model, "mxfp8", **options)):
        assert reason in change(copy.deepcopy(model)).skipped[name]
        assert name in change(copy.deepcopy(model), include=name).converted


def test_freezing_after_p_tuning_leaves_all_that_trains():
    peft = pytest.importorskip("peft")
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=16)
    model = peft.get_peft_model(make("Llama")[0], config)
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    gpuopt.freeze(model, "mxfp8")
    assert [name for name, parameter in model.named_parameters() if parameter.requires_grad] == trained


def test_a_model_that_a_device_map_has_placed():
    accelerate, (model, batch) = pytest.importorskip("accelerate"), make("Llama")
    expected = gpuopt.convert(plain := copy.deepcopy(model), fused_loss=True)
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    assert gpuopt.convert(model, fused_loss=True) == expected
    output = model(**batch)
    assert output.logits is None and fused_nodes(output.loss) == 4
    assert_same(step(model, batch), step(plain, batch))


@pytest.mark.parametrize("recipe", ["mxfp8", "bf16", "auto", "bitnet"])
def test_converting_twice_changes_nothing(recipe):
    model, batch = make("Llama")
    options = dict(fused_loss=True, checkpoint=True, keep_last=1)
    before = [(type(module), sorted(vars(module))) for module in model.modules()]
    first, kinds = gpuopt.convert(model, recipe, **options), list(map(type, model.modules()))
    expected = step(model, batch)
    assert gpuopt.convert(model, recipe, **options) == first and list(map(type, model.modules())) == kinds
    assert_same(step(model, batch), expected)
    with pytest.raises(ValueError, match="nothing to convert"):
        gpuopt.convert(model, "nvfp4", **options)
    gpuopt.revert(model)
    assert list(map(type, model.modules())) == [kind for kind, _ in before]


def test_blocks_of_several_classes():
    report = gpuopt.convert(build("jamba")[0], keep_first=1)
    assert report.unfused["model.layers.0"] == "keep_first=1"
    assert all(name.startswith("model.layers.1.") for name in report.converted)


@pytest.mark.parametrize(
    ("capability", "width", "quantized"),
    [(90, 4096, "q k v o gate up down"), (90, 1280, "gate up down"), (90, 768, ""), (80, 4096, "")],
)
def test_auto_quantizes_what_gains(monkeypatch, capability, width, quantized):
    sizes = dict(TEXT, hidden_size=width, intermediate_size=3 * width, head_dim=width // 4, num_hidden_layers=1)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | {"num_key_value_heads": 1}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(devices._known, torch.device("meta"), devices.Device(capability))
    monkeypatch.setattr("gpuopt.nn.deferred.source.try_fused", lambda *_: None)  # no kernel can run here
    monkeypatch.setattr("gpuopt.nn.linear.checked_linear", lambda x, layer: nn.functional.linear(x, layer.weight))
    report = gpuopt.convert(model, "auto")
    layers = {name.rpartition(".")[2].removesuffix("_proj"): model.get_submodule(name) for name in report.converted}
    assert [name for name, layer in layers.items() if layer.recipe.forward] == quantized.split()


def test_a_report_of_what_is_converted_now():
    model = build("qwen3_moe")[0]
    assert set(gpuopt.report(model).skipped.values()) == {"not converted"}
    first = gpuopt.convert(model, fused_loss=True)
    assert gpuopt.report(model) == first
    assert "model.layers.0.mlp.experts" in first.converted
    model.model.layers[1].self_attn.k_proj.register_forward_hook(lambda *_: None)
    now = gpuopt.report(nn.ModuleDict({"policy": model}))
    assert list(now.unfused) == ["policy.model.layers.1.self_attn"] and now.heads == ("policy.lm_head",)
    gpuopt.revert(model)
    assert not gpuopt.report(model).fused


def test_the_report_names_blocks_that_need_example_inputs():
    reasons = gpuopt.convert(build("hand_written")[0], head="out").unfused
    assert list(reasons) == ["blocks.0", "blocks.1"] and "example_inputs" in reasons["blocks.0"]


def test_a_part_of_a_model_of_transformers_fuses_by_itself():
    assert gpuopt.convert(make("Llama")[0].model.layers[0].mlp, head=()).fused == {"": "2 Linears > silu > Linear"}
