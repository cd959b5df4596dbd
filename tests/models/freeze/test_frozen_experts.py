"""Freezing a mixture's experts, training adapters beside them, and writing them to disk."""

import copy
import json
import pickle

import pytest
import torch
from torch import nn

import gpuopt
from gpuopt.models.io import file_format
from tests.models.convert.test_mixtures import EXPERTS, mixture
from tests.models.families import all_gradients, step
from tests.models.io.checkpoints import COMPRESSED, frozen, logits, quantization_config, read_back
from tests.oracle import assert_same, relative_error
from tests.quant import experts


def as_linears(stack, format):
    """What each expert's weight would be as a frozen Linear's."""
    layers = [nn.Linear(*weight.shape[::-1], bias=False, device=stack.device) for weight in stack]
    for layer, weight in zip(layers, stack, strict=True):
        layer.weight.data = weight.detach()
    return torch.stack([frozen(layer, format).dequantize(stack.dtype) for layer in layers])


@pytest.mark.parametrize("format", COMPRESSED)
def test_frozen_experts_multiply_by_the_values_of_frozen_linears(device, format):
    layer, tensors = gpuopt.MXExperts(3, 40, 72, device=device, dtype=torch.bfloat16), experts.routed(device, 12, 40, 3)
    layer.down_proj.data[1] *= 64
    plain = copy.deepcopy(layer).requires_grad_(False)
    for weight in plain.parameters():
        weight.copy_(as_linears(weight, format))
    report = gpuopt.freeze(layer, format)
    assert report.converted_parameters == report.total_parameters == 3 * 40 * 72 * 3 and not list(layer.parameters())
    assert_same([layer.gate_up_proj.clone(), layer.down_proj.clone()], list(plain.parameters()))
    plain.recipe = gpuopt.Recipe(forward=None, input_grad=None, weight_grad=None)
    assert_same(weight_only := experts.step(layer, *tensors), experts.step(plain, *tensors))
    if format == "nvfp4":
        gpuopt.convert(layer, "mxfp8-local")
        plain.recipe = "mxfp8-local"
        assert_same(experts.step(layer, *tensors), experts.step(plain, *tensors))
        gpuopt.revert(layer)
        assert_same(experts.step(layer, *tensors), weight_only)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_lora_on_the_attention_of_a_frozen_mixture(real_device, family):
    peft = pytest.importorskip("peft")
    model, batch = mixture(family, real_device)
    plain = copy.deepcopy(model)
    assert gpuopt.freeze(model, "mxfp8").converted[EXPERTS] == "frozen to mxfp8"
    for name, parameter in plain.named_parameters():
        owner, _, key = name.rpartition(".")
        parameter.data = getattr(model.get_submodule(owner), key).detach().clone()
    found = []
    for each in (plain, model):
        torch.manual_seed(0)
        each = peft.get_peft_model(
            each, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        )
        found.append(all_gradients(step(each, batch)))
    assert relative_error(found[1], found[0]) < 1e-2
    assert gpuopt.convert(each).converted[f"base_model.model.{EXPERTS}"].startswith("frozen to mxfp8, ")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        assert 0 < relative_error(all_gradients(step(each, batch)), found[0]) < 0.25
    stack = model.get_submodule(EXPERTS).down_proj
    assert not any(tensor.is_floating_point() and tensor.shape in (stack.shape, stack.mT.shape) for tensor in saved)


def test_a_frozen_mixture_as_a_module():
    model = mixture(output_router_logits=False)[0].eval()  # whose hooks cannot be pickled
    gpuopt.convert(model)
    gpuopt.freeze(model, "nvfp4")
    gpuopt.revert(model)
    layer, expected = model.get_submodule(EXPERTS), logits(model)
    assert type(layer).__name__ == "Qwen3MoeExperts" and "format=nvfp4" in repr(layer)
    assert gpuopt.report(model).converted[EXPERTS] == "frozen to nvfp4"
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(logits(other), expected)
    tensors = experts.routed("cpu", 9, 64, 4, dtype=torch.float32)
    assert_same(
        experts.step(torch.compile(layer, fullgraph=True, backend="aot_eager"), *tensors), experts.step(layer, *tensors)
    )
    assert model.type(torch.bfloat16).get_submodule(EXPERTS).down_proj.dtype == logits(model).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="frozen weight cannot be changed"):
        layer.down_proj.mul_(2)
    with pytest.raises(RuntimeError, match="frozen weight cannot be changed"):
        layer.down_proj = nn.Parameter(torch.zeros(1))


def test_what_does_not_freeze():
    model = mixture()[0]
    assert "freeze only to mxfp8, mxfp4" in gpuopt.freeze(copy.deepcopy(model), "ternary").skipped[EXPERTS]
    model.get_submodule(EXPERTS).down_proj.data[3, 0, 0] = torch.nan
    keys = list(model.state_dict())
    with pytest.raises(ValueError, match=f"that of {EXPERTS} holds nan"):
        gpuopt.freeze(model, "mxfp8")
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "nvfp4"), ("gpt_oss", "fp8-128x128")])
def test_save_and_load(tmp_path, family, format):
    pytest.importorskip("safetensors")
    model, path = frozen(mixture(family)[0].eval(), format), tmp_path / "model"
    gpuopt.save(model, path)
    with torch.device("meta"):
        empty = type(model)(model.config)
    converted = type(model)(model.config)
    gpuopt.convert(converted, "bf16", fuse=False)
    for other in (
        empty,
        converted,
        frozen(type(model)(model.config), "mxfp8"),
        frozen(type(model)(model.config), format),
    ):
        gpuopt.load(other, path)
        assert_same(other.state_dict(), model.state_dict())
        assert_same(logits(other.eval()), logits(model))


def test_files_that_do_not_fit(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    whole, attention = tmp_path / "whole", tmp_path / "attention"
    gpuopt.save(model := frozen(mixture()[0], "mxfp8"), whole)
    gpuopt.save(frozen(mixture()[0], "mxfp8", skip="*.experts"), attention)
    metadata = [file_format.import_safetensors().safe_open(path, "pt").metadata() for path in (whole, attention)]
    assert [each["gpuopt.version"] for each in metadata] == ["2", "1"]
    with pytest.raises(ValueError, match="is frozen in the model, and not in the file"):
        gpuopt.load(model, attention)
    with pytest.raises(ValueError, match=r"experts has shape .*\[5, 64, 64\]"):
        gpuopt.load(mixture(num_experts=5)[0], whole)
    contents = json.loads(metadata[0]["gpuopt.contents"])
    contents["experts"][EXPERTS]["shapes"]["down_proj"] = [4, 64]
    safetensors.save_file(
        safetensors.load_file(whole), attention, metadata[0] | {"gpuopt.contents": json.dumps(contents)}
    )
    with pytest.raises(ValueError, match="damaged: it describes"):
        gpuopt.load(model, attention)


@pytest.mark.parametrize(
    ("family", "format", "caveat"),
    [
        ("mixtral", "mxfp4", None),
        ("qwen3_moe", "mxfp8", "exported decoded, since transformers reads packed experts only in MXFP4"),
        ("gpt_oss", "nvfp4", "exported decoded, since the family's checkpoints hold experts in one tensor"),
    ],
)
def test_transformers_reads_an_export(tmp_path, recwarn, family, format, caveat):
    model = frozen(mixture(family)[0].bfloat16().eval(), format)
    gpuopt.export(model, tmp_path)
    assert [caveat in str(each.message) for each in recwarn if "export" in str(each.message)] == [True] * bool(caveat)
    theirs = read_back(model, tmp_path)
    for name in ("gate_up_proj", "down_proj"):
        assert_same(
            theirs.get_parameter(f"{EXPERTS}.{name}").detach(), getattr(model.get_submodule(EXPERTS), name).clone()
        )
    assert relative_error(logits(theirs), logits(model)) < 0.02


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8-128x128"])
def test_packed_experts_are_what_compressed_tensors_reads_as_linears(tmp_path, format):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    model = frozen(mixture("mixtral", intermediate_size=256)[0].bfloat16(), format)
    with pytest.warns(UserWarning, match="do not load this export with transformers"):
        gpuopt.export(model, tmp_path, pack_experts=True)
    config = quantization_config(tmp_path)
    assert not any("experts" in name for name in config["ignore"])
    scheme = pytest.importorskip("compressed_tensors.quantization").QuantizationScheme(
        **config["config_groups"]["group_0"]
    )
    stored, layer = (
        pytest.importorskip("safetensors.torch").load_file(tmp_path / "model.safetensors"),
        model.get_submodule(EXPERTS),
    )
    gate, up = layer.gate_up_proj.clone()[3].chunk(2)
    for name, expected in (("w1", gate), ("w3", up), ("w2", layer.down_proj.clone()[3])):
        prefix = f"model.layers.1.block_sparse_moe.experts.3.{name}."
        parts = {key.removeprefix(prefix): part for key, part in stored.items() if key.startswith(prefix)}
        found = compressors.BaseCompressor.get_value_from_registry(config["format"]).decompress(parts, scheme)["weight"]
        torch.testing.assert_close(found.bfloat16(), expected, rtol=2**-7 * (format == "nvfp4"), atol=0)
