"""Exports of tiny models, as transformers and compressed-tensors read them."""

import copy
import importlib

import pytest
import torch

import gpuopt
from tests.models import zoo
from tests.models.io.checkpoints import (
    COMPRESSED,
    assert_read_back,
    built,
    decoder,
    frozen,
    frozen_in,
    logits,
    quantization_config,
    read_back,
)
from tests.oracle import assert_same, relative_error

safetensors = pytest.importorskip("safetensors.torch")
# Export's own warnings are errors, but for that of these models' narrow projections.
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:tests.models.io.test_export", "ignore:vLLM refuses this export. in fp8-128x128"
)
BFLOAT16_NOISE = 0.015


def ternary(model, **options):
    """Layers that round their tokens, as the BitNet loader's do."""
    gpuopt.convert(model, "bitnet", fuse=False, **options)
    return frozen(model, "ternary", **options)


def exported(model, directory, **options):
    gpuopt.export(model, directory, **options)
    return safetensors.load_file(directory / "model.safetensors"), quantization_config(directory)


@pytest.mark.parametrize("format", COMPRESSED)
def test_compressed_tensors_reads_it(real_device, tmp_path, format):
    model = frozen(decoder(device=real_device, attention_bias=True, tie_word_embeddings=True), format, skip="*.o_proj")
    gpuopt.export(model, str(tmp_path))
    for dequantize in (False, True):
        theirs = read_back(model, tmp_path, dequantize)
        assert_read_back(theirs, model, BFLOAT16_NOISE)
        assert theirs.lm_head.weight is theirs.model.embed_tokens.weight


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-3), (torch.bfloat16, BFLOAT16_NOISE)])
def test_the_bitnet_loader_reads_it(real_device, tmp_path, dtype, limit):
    model = ternary(decoder(device=real_device, dtype=dtype, attention_bias=True), skip="*.o_proj")
    gpuopt.export(model, tmp_path)
    assert_read_back(read_back(model, tmp_path), model, limit)


@pytest.mark.parametrize(
    ("format", "scheme", "expected"),
    [
        ("mxfp8", "MXFP8", dict(weight=(torch.float8_e4m3fn, 64, 160), weight_scale=(torch.uint8, 64, 5))),
        ("mxfp4", "MXFP4", dict(weight_packed=(torch.uint8, 64, 80), weight_scale=(torch.uint8, 64, 5))),
        ("fp8-128x128", "FP8_BLOCK", dict(weight=(torch.float8_e4m3fn, 64, 160), weight_scale=(torch.float32, 1, 2))),
        (
            "nvfp4",
            "NVFP4",
            dict(
                weight_packed=(torch.uint8, 64, 80),
                weight_scale=(torch.float8_e4m3fn, 64, 10),
                weight_global_scale=(torch.float32, 1),
            ),
        ),
    ],
)
def test_the_layout_is_a_preset_without_its_activations(tmp_path, format, scheme, expected):
    tensors, config = exported(frozen(decoder(), format), tmp_path)
    found = {name.rpartition(".")[2]: (it.dtype, *it.shape) for name, it in tensors.items() if "down_proj" in name}
    assert found == expected and config["ignore"] == ["lm_head"] and "dequantize" not in config
    quantization = pytest.importorskip("compressed_tensors.quantization")
    (group,) = quantization.QuantizationConfig.model_validate(config).config_groups.values()
    preset = quantization.preset_name_to_scheme(scheme, ["Linear"])
    assert group.weights.model_dump(exclude={"observer"}) == preset.weights.model_dump(exclude={"observer"})
    assert group.input_activations is None


@pytest.mark.parametrize(("format", "scheme"), [("mxfp8", "MXFP8"), ("fp8-block", "FP8_BLOCK")])
def test_with_fp8_activations_it_is_the_whole_preset(tmp_path, format, scheme):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    model = frozen(decoder(hidden_size=128, intermediate_size=256, head_dim=128), format)
    (plain, _), (tensors, config) = exported(model, tmp_path), exported(model, tmp_path, fp8_activations=True)
    assert_same(tensors, plain)
    (group,) = quantization.QuantizationConfig.model_validate(config).config_groups.values()
    preset = quantization.preset_name_to_scheme(scheme, ["Linear"])
    assert group.input_activations.model_dump() == preset.input_activations.model_dump()
    assert BFLOAT16_NOISE < relative_error(logits(read_back(model, tmp_path)), logits(model)) < 0.06


def test_a_tokenizer_replaces_the_earlier_one(tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    model = frozen(decoder(), "mxfp8")
    for index, template in enumerate([{"default": "a", "tools": "b"}, {"default": "c", "rag": "d"}, None]):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 1 + index, "word": 4 + index}, "?"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        tokenizer.chat_template = template
        gpuopt.export(model, tmp_path, tokenizer=tokenizer)
        found = transformers.AutoTokenizer.from_pretrained(tmp_path)
        assert (found.encode("word"), found.chat_template) == ([4 + index], template)


@pytest.mark.parametrize("family", ["gemma3", "gpt_bigcode"])
def test_fp4_in_a_family_that_reads_weights_as_it_is_built(tmp_path, family):
    model = frozen(zoo.build(family)[0].bfloat16().eval(), "nvfp4")
    assert exported(model, tmp_path)[1]["dequantize"]
    assert relative_error(logits(read_back(model, tmp_path)), logits(model)) < BFLOAT16_NOISE
    mixed = frozen(frozen(zoo.build(family)[0].bfloat16(), "mxfp8", skip="*.mlp"), "nvfp4")
    with pytest.warns(UserWarning, match="transformers cannot load this export"):
        assert "dequantize" not in exported(mixed, tmp_path)[1]


def test_fp4_beside_a_convolution_that_is_stored_in_parts(tmp_path):
    with pytest.warns(UserWarning, match="transformers may not load this export.*conv1d"):
        gpuopt.export(frozen(zoo.build("olmo_hybrid")[0].bfloat16(), "nvfp4"), tmp_path)


def test_joined_projections_share_their_global_scale(tmp_path):
    model = decoder()
    block = model.model.layers[0]
    block.self_attn.k_proj.weight.data *= 7
    block.mlp.up_proj.weight.data *= 3
    block.mlp.down_proj.weight.data.zero_()
    largest = [layer.weight.abs().max().item() for layer in (block.self_attn.k_proj, block.mlp.up_proj)]
    tensors, _ = exported(frozen(model, "nvfp4"), tmp_path)
    scales = {name.split(".")[-2]: it.item() for name, it in tensors.items() if name.endswith("global_scale")}
    assert scales["q_proj"] == scales["k_proj"] == scales["v_proj"] == pytest.approx(2688 / largest[0])
    assert scales["gate_proj"] == scales["up_proj"] == pytest.approx(2688 / largest[1])
    assert_read_back(read_back(model, tmp_path), model, BFLOAT16_NOISE)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_a_frozen_head_is_untied_and_the_model_is_unchanged(tmp_path, format):
    model = frozen(decoder(tie_word_embeddings=True), format, include_head=True)
    config, state = model.config.to_dict(), copy.deepcopy(model.state_dict())
    gpuopt.export(torch.compile(model, backend="eager"), tmp_path)
    assert model.config.to_dict() == config
    assert_same(model.state_dict(), state)
    assert_read_back(read_back(model, tmp_path), model, BFLOAT16_NOISE)


def test_a_frozen_head_whose_checkpoint_had_broken_the_tie(tmp_path):
    (model := decoder(tie_word_embeddings=False)).save_pretrained(tmp_path)
    model = frozen(type(model).from_pretrained(tmp_path, tie_word_embeddings=True), "nvfp4", include_head=True)
    model.tie_weights()
    gpuopt.export(model, tmp_path / "exported")
    assert_read_back(read_back(model, tmp_path / "exported"), model, BFLOAT16_NOISE)


def test_a_converted_model_that_was_saved_and_loaded(tmp_path):
    model, fresh = decoder(), decoder()
    gpuopt.convert(model)
    gpuopt.save(frozen(model, "mxfp4"), tmp_path / "saved")
    gpuopt.load(fresh, tmp_path / "saved")
    (ours, config), (again, same) = exported(model, tmp_path / "a"), exported(fresh, tmp_path / "b")
    assert_same(ours, again)
    assert config == same


@pytest.mark.parametrize("name", ["BertForMaskedLM", "GPTNeoXForCausalLM"])
def test_other_families(tmp_path, name):
    model = frozen(built(name), "mxfp8", include_head=True)
    gpuopt.export(model, tmp_path)
    assert_read_back(read_back(model, tmp_path), model, BFLOAT16_NOISE)


def test_experts_that_are_skipped(tmp_path):
    model = built("MixtralForCausalLM", num_key_value_heads=2, num_local_experts=2)
    with pytest.warns(UserWarning, match="transformers may not load this export"):
        gpuopt.export(frozen(copy.deepcopy(model), "mxfp4", skip="*.experts"), tmp_path)
    _, config = exported(frozen(model, "mxfp8", skip="*.experts"), tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.1.w2" in config["ignore"]
    assert_read_back(read_back(model, tmp_path), model, BFLOAT16_NOISE)


def test_a_skipped_name_that_ends_a_frozen_one(tmp_path):
    model = decoder()
    model.up_proj = torch.nn.Linear(4, 4)
    _, config = exported(ternary(model, skip="up_proj"), tmp_path)
    converts = pytest.importorskip("transformers.quantizers.quantizers_utils").should_convert_module
    names = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    assert [name for name in names if converts(name, config["modules_to_not_convert"])] == list(frozen_in(model))


def test_shards_replace_an_earlier_checkpoint(tmp_path, monkeypatch):
    model, directory = frozen(decoder(), "mxfp8"), tmp_path / "new" / "folder"
    gpuopt.export(model, directory)
    (directory / "tokenizer.json").write_text("kept")
    whole = sorted(directory.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(importlib.import_module("gpuopt.models.io.export"), "SHARD_BYTES", 20_000)
        gpuopt.export(model, directory)
    assert len(list(directory.glob("model-*"))) > 1 and not (directory / "model.safetensors").exists()
    theirs = read_back(model, directory)
    gpuopt.export(frozen(decoder(), "mxfp4"), directory)
    assert sorted(directory.iterdir()) == whole and (directory / "tokenizer.json").read_text() == "kept"
    assert_read_back(theirs, model, BFLOAT16_NOISE)  # though the files that it was mapped from are gone


def test_mixed_formats(tmp_path):
    model = frozen(frozen(decoder(), "mxfp8", skip=["*.mlp", "*.v_proj"]), "nvfp4")
    with pytest.warns(UserWarning, match="without dequantize=True"), pytest.warns(UserWarning, match="vLLM .*q_proj"):
        gpuopt.export(model, tmp_path)
    assert_read_back(read_back(model, tmp_path), model, BFLOAT16_NOISE)


def test_a_float32_model(tmp_path):
    model = frozen(decoder(dtype=torch.float32), "mxfp4")
    with pytest.warns(UserWarning, match="with dtype=torch.bfloat16 or dequantize=True"):
        gpuopt.export(model, tmp_path)
    assert_read_back(read_back(model, tmp_path, dequantize=True), model, 1e-6)
    assert_read_back(read_back(model, tmp_path, dtype=torch.bfloat16), model.bfloat16(), BFLOAT16_NOISE)


def test_a_float16_bitnet(tmp_path):
    model = ternary(decoder(dtype=torch.float16))
    with pytest.warns(UserWarning, match="in bfloat16 or float32"):
        gpuopt.export(model, tmp_path)
    assert_read_back(read_back(model, tmp_path, dtype=torch.float32), model.float(), 1e-3)


def test_weight_only_ternary(tmp_path):
    model = frozen(decoder(dtype=torch.float32), "ternary")
    with pytest.warns(UserWarning, match="results will differ: the BitNet loader rounds tokens"):
        gpuopt.export(model, tmp_path)
    theirs = read_back(model, tmp_path)
    assert_read_back(theirs, model, 0.02)
    assert not torch.allclose(logits(theirs), logits(model), atol=1e-4)
