"""Exports as inference engines read them. Where vLLM is installed, its own models load each one too."""

import re

import pytest

import gpuopt
from tests.models import zoo
from tests.models.io import vllm_loader
from tests.models.io.checkpoints import COMPRESSED, frozen, quantization_config

pytestmark = pytest.mark.filterwarnings("error:.*vLLM (refuses|needs|joins|and SGLang)")
WIDE = dict(hidden_size=128, intermediate_size=256, head_dim=64, vocab_size=128)
WIDER = {"qwen3_moe": dict(moe_intermediate_size=128), "deepseek_v3": dict(head_dim=8, topk_method="noaux_tc")}


def wide(family="llama", **changes):
    return zoo.build(family, **WIDE | WIDER.get(family, {}) | changes)[0].bfloat16()


def exported(model, directory, **options):
    gpuopt.export(model, directory, **options)
    return quantization_config(directory)


def matches(name, patterns):
    return any(re.match(each[3:], name) if each.startswith("re:") else each == name for each in patterns)


@pytest.fixture
def load():
    with vllm_loader.without_kernels():
        yield vllm_loader.load


def method_of(layer):
    return type(getattr(layer, "scheme", layer.quant_method)).__name__.removeprefix("CompressedTensors")


def methods(model, kind):
    return {method_of(layer) for layer in model.modules() if type(layer).__name__.endswith(kind)}


def test_a_frozen_head_is_a_target(tmp_path):
    config = exported(frozen(wide(), "nvfp4", include_head=True), tmp_path)
    assert config["config_groups"]["group_0"]["targets"] == ["lm_head", "Linear"] and not config["ignore"]
    config = exported(frozen(wide("qwen3_vl"), "nvfp4", include_head=True), tmp_path)
    assert matches("language_model.lm_head", config["config_groups"]["group_0"]["targets"])


def test_experts_that_are_not_packed_are_ignored(tmp_path):
    ignored = exported(frozen(wide("gpt_oss"), "mxfp8", skip="*.experts"), tmp_path)["ignore"]
    assert matches("model.layers.1.mlp.experts.0.up_proj", ignored)
    assert not matches("model.layers.1.self_attn.q_proj", ignored)
    ignored = exported(frozen(wide("mixtral"), "mxfp4", skip="*.0.mlp"), tmp_path)["ignore"]
    assert [matches(f"model.layers.{i}.block_sparse_moe.experts.0.up_proj", ignored) for i in (0, 1)] == [True, False]


REFUSED = {
    "rows": (
        lambda: frozen(wide(num_attention_heads=9, num_key_value_heads=3, hidden_size=576), "fp8-block"),
        "q_proj has 576",
    ),
    "gate and up": (lambda: frozen(wide(intermediate_size=192), "fp8-block"), "gate_proj has 192"),
    "head": (lambda: frozen(wide(), "fp8-block", include_head=True), "no head in fp8-128x128"),
    "experts": (lambda: frozen(wide("qwen3_moe"), "fp8-block"), "only with fp8_activations=True"),
    "gemma2": (lambda: frozen(wide("gemma2"), "nvfp4", include_head=True), "Gemma2ForCausalLM only unfrozen"),
    "opt": (lambda: frozen(wide("opt"), "nvfp4", include_head=True), "OPTForCausalLM only unfrozen"),
    "gate": (lambda: frozen(wide("qwen2_moe"), "nvfp4", include="*.shared_expert_gate"), "shared_expert_gate only"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_an_engine_refuses_is_warned_of(tmp_path, case):
    with pytest.warns(UserWarning, match=f"^vLLM .*refuses? this export: .*{REFUSED[case][1]}"):
        gpuopt.export(REFUSED[case][0](), tmp_path, pack_experts=True)


@pytest.mark.parametrize("later", ["*.in_proj_z", "*.in_proj_[ab]"])
def test_scales_that_differ_between_siblings(tmp_path, later):
    with pytest.warns(UserWarning, match="read one input and differ in their NVFP4 scale"):
        gpuopt.export(frozen(frozen(wide("qwen3_5_text"), "nvfp4", skip=later), "nvfp4"), tmp_path)


@pytest.mark.parametrize("case", REFUSED)
def test_vllm_does_refuse_those(load, tmp_path, case):
    test_what_an_engine_refuses_is_warned_of(tmp_path, case)
    where = {"head": "weight_loader", "experts": "get_moe_method"} | dict.fromkeys(
        ("rows", "gate and up"), "validate_fp8"
    )
    with pytest.raises((AssertionError, AttributeError, ValueError)) as caught:
        load(tmp_path)
    assert any(entry.name.startswith(where.get(case, "load_weights")) for entry in caught.traceback)


@pytest.mark.parametrize(
    ("format", "fp8_activations", "method"),
    [
        *zip(COMPRESSED, [False] * 4, ["W8A8Mxfp8", "W4A4Mxfp4", "W4A4Fp4", "W8A16Fp8"], strict=True),
        ("mxfp8", True, "W8A8Mxfp8"),
        ("fp8-128x128", True, "W8A8Fp8"),
    ],
)
def test_vllm_loads_each_format(load, tmp_path, format, fp8_activations, method):
    model = frozen(wide(), format, include_head=format != "fp8-128x128")
    gpuopt.export(model, tmp_path, fp8_activations=fp8_activations)
    theirs, attention = load(tmp_path), model.model.layers[1].self_attn
    assert methods(theirs, "ParallelLinear") == {method}
    assert methods(theirs, "LMHead") == {"UnquantizedEmbeddingMethod" if format == "fp8-128x128" else method}
    joined = theirs.get_submodule("model.layers.1.self_attn.qkv_proj")
    codes = getattr(joined, "weight_packed" if "fp4" in format else "weight").data.view(attention.q_proj.codes.dtype)
    assert codes.tolist() == [row for name in "qkv" for row in getattr(attention, f"{name}_proj").codes.tolist()]


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3", "phi3", "gemma3", "qwen3_vl"])
def test_vllm_finds_one_nvfp4_scale_in_each_matrix(load, tmp_path, family):
    gpuopt.export(frozen(wide(family), "nvfp4", include_head=True), tmp_path, pack_experts=True)
    theirs = load(tmp_path)
    scales = [it for name, it in theirs.named_parameters() if name.endswith(".weight_global_scale")]
    assert {len(each.data.unique()) for each in scales} == {1} and methods(theirs, "LMHead") == {"W4A4Fp4"}


@pytest.mark.parametrize(
    ("family", "format", "skip", "expected"),
    [
        ("gpt_oss", "mxfp8", "*.experts", {"UnquantizedFusedMoEMethod"}),
        ("gpt_oss", "nvfp4", (), {"UnquantizedFusedMoEMethod"}),
        ("mixtral", "mxfp4", "*.0.mlp", {"UnquantizedFusedMoEMethod", "PackedMxfp4MoEMethod"}),
        ("qwen3_moe", "mxfp8", (), {"W8A8Mxfp8MoEMethod"}),
        ("qwen3_moe", "fp8-128x128", (), {"W8A8Fp8MoEMethod"}),
        ("qwen3_moe", "nvfp4", (), {"W4A4Nvfp4MoEMethod"}),
    ],
)
def test_vllm_loads_mixtures(load, tmp_path, family, format, skip, expected):
    gpuopt.export(frozen(wide(family), format, skip=skip), tmp_path, pack_experts=True, fp8_activations="fp8" in format)
    assert methods(load(tmp_path), "RoutedExperts") == expected
