"""`freeze` on whole models."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import gpuopt
from gpuopt.models.joined import sharing_a_scale
from gpuopt.nn.frozen import FrozenLinear
from tests.models import zoo
from tests.models.families import assert_near, make, step
from tests.models.io.checkpoints import built, logits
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


def test_siblings_that_read_one_input_share_it_whatever_they_are_called():
    model = zoo.build("qwen3_5_text")[0]
    gpuopt.freeze(model, "nvfp4")
    layers = {name: it for name, it in model.model.layers[0].linear_attn.named_children() if "proj" in name}
    scales = {name: layer.factor.view(torch.float32).item() for name, layer in layers.items()}
    assert scales.pop("out_proj") not in scales.values() and len(scales) == 4 and len(set(scales.values())) == 1


def test_known_and_recorded_groups_merge():
    names = ["a.q_proj", "a.k_proj", "a.gate", "a.v_proj", "a.other", "b.gate", "a.o_proj"]
    inputs = {"a.q_proj": 1, "a.gate": 1, "b.gate": 1, "a.v_proj": 2, "a.other": 2, "a.o_proj": 3}
    assert [sorted(group) for group in sharing_a_scale({name: name for name in names}, inputs)] == [sorted(names[:5])]


@pytest.mark.parametrize("format", ["mxfp8", "ternary", "quip-2"])
@pytest.mark.parametrize("shape", [(32, 72), (48, 5), (70, 130)])
def test_sizes_come_from_the_weight(real_device, format, shape):
    pruned, honest = nn.Linear(72, 48, False, real_device), nn.Linear(*shape[::-1], False, real_device)
    pruned.weight.data = honest.weight.data.clone()
    for layer in (pruned, honest):
        torch.manual_seed(0)
        gpuopt.freeze(layer, format)
    x = torch.randn(3, shape[1], device=real_device)
    assert repr(pruned) == repr(honest)
    assert_same(pruned(x), honest(x))


@pytest.mark.parametrize("format", ["nvfp4", "quip-2"])
@pytest.mark.parametrize("size", ["in_features", "out_features"])
def test_sizes_that_do_not_fit_the_codes_are_refused(tmp_path, format, size):
    layer = nn.Linear(64, 64, bias=False)
    gpuopt.freeze(layer, format)
    setattr(layer, size, 65)
    gpuopt.convert(converted := copy.deepcopy(layer))
    x = torch.ones(layer.in_features)
    for use in (lambda: layer(x), lambda: converted(x), layer.dequantize, lambda: gpuopt.save(layer, tmp_path / "it")):
        with pytest.raises(ValueError, match="out_features and in_features must fit its codes"):
            use()


def test_a_weight_that_is_no_matrix_stays():
    layer = nn.Linear(8, 1, bias=False)
    layer.weight.data = layer.weight.data[0]
    with pytest.raises(ValueError, match=r"shape \[8\], and is not a matrix"):
        gpuopt.freeze(layer, "mxfp8")


def test_a_model_that_ddp_trains_is_refused(process_group):
    model = stack(1)
    wrapper, before = nn.parallel.DistributedDataParallel(model), copy.deepcopy(model.state_dict())
    for part in (wrapper, model, model[1]):
        with pytest.raises(ValueError, match="must be frozen before DistributedDataParallel wraps it"):
            gpuopt.freeze(part, "mxfp8")
    assert_same(model.state_dict(), before)
    for _ in range(2):
        wrapper(torch.randn(4, 16)).sum().backward()
    assert gpuopt.freeze(copy.deepcopy(model), "mxfp8").converted
    del wrapper
    assert gpuopt.freeze(model, "mxfp8").converted


def test_a_wrapper_is_refused_even_if_the_collector_does_not_list_it(process_group, monkeypatch):
    wrapper = nn.parallel.DistributedDataParallel(stack(1))
    monkeypatch.setattr("gc.get_objects", list)  # as after gc.freeze()
    with pytest.raises(ValueError, match="must be frozen before DistributedDataParallel wraps it"):
        gpuopt.freeze(wrapper, "mxfp8")


def test_weights_that_ddp_does_not_train_freeze_inside_it(process_group):
    model = stack(1)
    model[1].requires_grad_(False)
    wrapper = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    assert len(gpuopt.freeze(model, "mxfp8", skip="0").converted) == 2
    for _ in range(2):
        wrapper(torch.randn(4, 16)).sum().backward()
    assert model[0].weight.grad.any()


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_tying_weights_again_is_harmless(name):
    model = built(name, tie_word_embeddings=True)
    gpuopt.freeze(model, "mxfp8", include_head=True)
    expected = logits(model)
    for each in (model, pickle.loads(pickle.dumps(model))):
        each.tie_weights()
        each.tie_weights(recompute_mapping=False)
        assert isinstance(each.get_output_embeddings(), FrozenLinear)
        assert_same(logits(each), expected)
    fresh = type(model)(model.config)
    assert fresh.get_output_embeddings().weight is fresh.get_input_embeddings().weight


def test_a_head_that_was_frozen_alone_or_is_resized_later():
    fresh, model = (built("LlamaForCausalLM", tie_word_embeddings=True) for _ in range(2))
    gpuopt.freeze(model, "mxfp8", include_head=True)
    gpuopt.freeze(fresh.get_output_embeddings(), "mxfp8")
    fresh.tie_weights()
    with pytest.raises(RuntimeError, match="frozen weight cannot be changed"):
        fresh.get_output_embeddings().weight = fresh.get_input_embeddings().weight
    model.resize_token_embeddings(96, mean_resizing=False)  # which makes a plain head
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


def test_an_average_of_the_parameters_alone_keeps_the_codes():
    """The manual's remedy: PyTorch would average integer buffers as numbers."""
    model, x = stack(1).eval(), torch.randn(4, 16)
    gpuopt.freeze(model, "nvfp4")
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9999), use_buffers=False)
    for _ in range(5):
        average.update_parameters(model)
    assert_same(average(x), model(x))


def test_fp8_block_names_the_format_of_that_recipes_weights():
    first, x = nn.Linear(8, 8), torch.randn(4, 8)
    second = copy.deepcopy(first)
    assert gpuopt.freeze(first, "fp8-block") == gpuopt.freeze(second, "fp8-128x128") and first.format == "fp8-128x128"
    for found in (gpuopt.quantize(x, "fp8-block"), gpuopt.quantize_both(x, "fp8-block")[0]):
        assert found.format == "fp8-128x128"
        assert_same(found.dequantize(), gpuopt.quantize(x, "fp8-128x128").dequantize())
    assert gpuopt.Recipe.named("fp8-block", forward=("fp8-1x128", "fp8-block")) == gpuopt.Recipe.named("fp8-block")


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
