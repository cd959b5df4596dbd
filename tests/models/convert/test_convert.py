from collections import OrderedDict

import pytest
import torch
from torch import nn

import gpuopt
from gpuopt import MXLinear, convert
from gpuopt.quant.linear import passes
from tests.oracle import relative_error


def make():
    blocks = [nn.Sequential(OrderedDict(up=nn.Linear(32, 64), act=nn.GELU(), down=nn.Linear(64, 32))) for _ in range(2)]
    return nn.Sequential(OrderedDict(embed=nn.Embedding(50, 32), blocks=nn.Sequential(*blocks), head=nn.Linear(32, 50)))


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, MXLinear)]


def test_converts_all_but_the_head_and_says_so():
    model, tokens = make(), torch.arange(50)
    before, keys = model(tokens), list(model.state_dict())
    report = convert(model, "mxfp8-folded")
    assert converted(model) == list(report.converted) == [f"blocks.{i}.{name}" for i in "01" for name in ("up", "down")]
    assert 0 < relative_error(model(tokens), before) < 0.1 and list(model.state_dict()) == keys
    assert str(report).splitlines() == [
        "Converted 4 of 5 Linear layers, holding 72.1% of the parameters.",
        "  converted, folded (PyTorch reference): blocks.*.up (x2), blocks.*.down (x2)",
        "  skipped, the output head (include_head=True converts it): head",
        "  fused, GELU: blocks.*.act (x2)",
        "  fused, Linear > gelu > Linear: blocks.* (x2)",
        "  too small to gain speed: blocks.*.up (x2), blocks.*.down (x2)",
        "  left alone, an embedding: embed.weight",
        "  output head: head (a guess: it is the last Linear)",
    ]


def test_keeps_parameters_ties_flags_hooks_modes_and_the_optimizer():
    model, calls = make(), []
    first, second = model.blocks
    second.up.weight = first.up.weight
    first.down.requires_grad_(False).eval().register_forward_hook(lambda *_: calls.append("hook"))
    parameters, optimizer = list(model.parameters()), torch.optim.SGD(model.parameters(), lr=1)
    convert(model)
    assert all(after is before for after, before in zip(model.parameters(), parameters, strict=True))
    assert second.up.weight is first.up.weight and not first.down.weight.requires_grad
    assert not first.down.training and first.up.training
    before = first.up.weight.clone()
    model(torch.arange(50)).sum().backward()
    optimizer.step()
    assert calls == ["hook"] and not torch.equal(first.up.weight, before)


def test_a_linear_registered_twice_stays_shared_and_answers_to_both_names():
    shared = nn.Linear(8, 8)
    model = nn.Sequential(shared, shared, nn.Linear(8, 8), nn.Linear(8, 2))
    assert list(convert(model, skip=["1"]).converted) == ["2"]
    assert list(convert(model).converted) == ["0"]
    assert model[0] is model[1] and isinstance(model[1], MXLinear)


def test_a_lone_linear_is_not_a_head():
    model = nn.Linear(8, 8)
    assert convert(model).heads == () and isinstance(model, MXLinear)


def test_the_head_is_declared_or_else_tied_or_else_last():
    model = make()
    model.blocks[0].add_module("tied", nn.Linear(32, 50))
    model.blocks[0].tied.weight = model.embed.weight
    assert convert(model, skip="blocks.1").heads == ("blocks.0.tied",)
    assert isinstance(model.head, MXLinear) and model.blocks[0].tied.weight is model.embed.weight
    model.get_output_embeddings = lambda: model.blocks[1].up
    assert convert(nn.ModuleDict({"wrapped": model})).heads == ("wrapped.blocks.1.up",)


def test_each_model_in_a_container_keeps_its_head():
    models = nn.ModuleDict({"policy": make(), "reference": make()})
    for model in models.values():
        model.get_output_embeddings = lambda model=model: model.head
    report = convert(models)
    assert report.heads == tuple(report.skipped) == ("policy.head", "reference.head")


def test_the_head_on_request_is_still_named():
    report = convert(make(), include_head=True)
    assert report.heads == ("head",) and "head" in report.converted and not report.skipped


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        (["*.down"], ["blocks.0.up", "blocks.1.up"]),
        ("blocks.0", ["blocks.1.up", "blocks.1.down"]),
        (iter(["blocks.0.*", "*1.up", "head"]), ["blocks.1.down"]),
    ],
)
def test_skip(skip, left):
    model = make()
    convert(model, skip=skip)
    assert converted(model) == left


def test_what_cannot_be_converted_is_reported():
    class Custom(nn.Linear):
        pass

    class Packed(torch.Tensor):
        pass

    patched, packed = nn.Linear(8, 8), nn.Linear(8, 8)
    packed.weight = nn.Parameter(torch.ones(8, 8).as_subclass(Packed))
    patched.forward = lambda x: x
    layers = {
        "subclass": Custom(8, 8),
        "Parametrized": nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
        "LazyLinear": nn.LazyLinear(8),
        "replaced": patched,
        "Packed": packed,
        "float64": nn.Linear(8, 8, dtype=torch.float64),
        "already": MXLinear(8, 8),
        "min_features": nn.Linear(8, 4),
    }
    adapted = nn.ModuleDict({"base_layer": nn.Linear(8, 8), "lora_A": nn.ModuleDict({"default": nn.Linear(8, 8)})})
    report = convert(nn.ModuleDict({**layers, "adapted": adapted}), min_features=8, include_head=True)
    assert list(report.converted) == ["adapted.base_layer"]
    assert all(name in report.skipped[name] for name in layers)
    assert report.skipped["adapted.lora_A.default"] == "a LoRA adapter"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"skip": ["*.up", "lm_head"]}, ValueError, r"'lm_head' matches no Linear.*blocks\.\*\.up \(x2\)"),
        ({"skip": ["embed"]}, ValueError, "'embed' matches no Linear"),
        ({"skip": ["blocks"]}, ValueError, "nothing to convert"),
        ({"skip": [3]}, TypeError, "skip must hold fnmatch patterns as strings; got 3"),
        ({"include_head": "False"}, TypeError, "include_head must be True or False; got 'False'"),
        ({"recipe": "fp8"}, ValueError, "got 'fp8'"),
        ({"min_features": -1}, ValueError, "min_features .* got -1"),
    ],
)
def test_an_error_changes_nothing(options, error, message):
    model = make()
    with pytest.raises(error, match=message):
        convert(model, **options)
    assert not converted(model)


def test_a_model_without_linears():
    with pytest.raises(ValueError, match=r"no nn\.Linear in this Conv1d"):
        convert(nn.Conv1d(1, 1, 1))
    with pytest.raises(TypeError, match=r"model must be an nn\.Module; got dict"):
        convert({})


def test_pytorchs_encoder_stays_quantized_in_evaluation(monkeypatch):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    passing_hook = encoder.layers[0].linear1.register_forward_pre_hook(lambda *_: None)
    report = convert(encoder, include_head=True)
    passing_hook.remove()
    assert "MultiheadAttention" in report.skipped["layers.0.self_attn.out_proj"]
    calls = []
    monkeypatch.setattr(passes, "forward", lambda *args, f=passes.forward: calls.append(1) or f(*args))
    with torch.no_grad():
        encoder(torch.randn(2, 5, 32), src_key_padding_mask=torch.arange(5).expand(2, 5) > 2)
    assert len(calls) == len(report.converted) == 4


def test_a_hugging_face_model_trains_compiled():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, use_cache=False, **sizes))
    report = gpuopt.convert(model)
    assert report.heads == ("lm_head",) and len(report.converted) == 7
    model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    optimizer, tokens, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), torch.arange(50)[None], []
    for _ in range(10):
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2


def test_a_flag_may_still_be_a_number():
    assert [len(convert(make(), include_head=flag).skipped) for flag in (None, 0, 1)] == [1, 1, 0]
    with pytest.raises(TypeError, match="bias must be True or False; got 'no'"):
        gpuopt.MXMLP(8, 8, bias="no")
