"""PEFT's LoRA on converted models, frozen or not."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import gpuopt
from tests.models import zoo
from tests.models.families import assert_near, make, step
from tests.oracle import assert_same, relative_error
from tests.test_docs import a_mesh_of_one_process
from tests.watch import Recorder, saved_by

peft = pytest.importorskip("peft")
NEAR = dict(loss=2e-3, gradient=0.17)
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def config(**options):
    return peft.LoraConfig(**dict(r=4, target_modules="all-linear", init_lora_weights=False) | options)


def adapt(model, **options):
    """B is made small, as training leaves it."""
    torch.manual_seed(2)
    model = peft.get_peft_model(model, config(**options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data *= 0.1
    return model


def pair(family="Llama", format=None, device="cpu", dtype=torch.float32, **options):
    """A model with adapters, a converted copy, and a batch."""
    base, batch = make(family, device, dtype)
    if format is not None:
        gpuopt.freeze(base, format)
    plain = adapt(base, **options)
    gpuopt.convert(model := copy.deepcopy(plain), fused_loss=True)
    return plain, model, batch


def adapters_by_node(model, batch):
    """How many each node of a forward has, and whether PEFT has multiplied by any itself."""
    with Recorder() as recorder:
        model(**batch)
    counts = [args[1].count(".A") for op, args in recorder.own_calls if "mx_node" in str(op)]
    return counts, any(op is torch.ops.aten.mm.default and 4 in args[1].shape for op, args in recorder.calls)


@pytest.mark.parametrize("format", [None, "mxfp8", "nvfp4"])
def test_adapters_join_the_nodes(real_device, format):
    plain, model, batch = pair(format=format, device=real_device)
    assert_near(step(model, batch), step(plain, batch), **NEAR)
    assert adapters_by_node(model, batch) == ([3, 1, 3] * 2, False)
    report = gpuopt.report(model)
    assert (report.fused[Q], report.unfused) == ("LoRA", {})


@pytest.mark.parametrize("order", ["fac", "fca", "afc", "cfac", "acfc"])
def test_freezing_converting_and_adapting_in_any_order(order):
    _, expected, batch = pair(format="mxfp8")
    model = make("Llama")[0]
    for letter in order:
        if letter == "a":
            model = adapt(model)
        else:
            gpuopt.freeze(model, "mxfp8") if letter == "f" else gpuopt.convert(model, fused_loss=True)
    assert_same(step(model, batch), step(expected, batch))
    assert adapters_by_node(model, batch) == ([3, 1, 3] * 2, False)


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        (dict(use_rslora=True, lora_alpha=3), [3, 1, 3]),
        (dict(rank_pattern={"k_proj": 20, "down_proj": 1}, alpha_pattern={"up_proj": 2}), [3, 1, 3]),
        (dict(target_modules=["q_proj", "v_proj"]), [2, 0, 0]),
        (dict(target_modules=["down_proj"], modules_to_save=["input_layernorm"]), [0, 0, 1]),
    ],
)
def test_options_that_stay_fused(options, counts):
    plain, model, batch = pair(format="mxfp8", **options)
    assert_near(step(model, batch), step(plain, batch), **NEAR)
    assert adapters_by_node(model, batch) == (counts * 2, False)


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_on_bfloat16(real_device, autocast):
    plain, model, batch = pair(format="mxfp8", device=real_device, dtype=torch.bfloat16)
    with torch.autocast(real_device.type, torch.bfloat16, autocast):
        found, expected = step(model, batch), step(plain, batch)
    assert_near(found, expected, **NEAR)
    assert {grad.dtype for grad in found.values()} == {torch.float32}


@pytest.mark.parametrize("format", [None, "mxfp8"])
def test_a_conv1d_base(format):
    plain, model, batch = pair("GPT2", format, fan_in_fan_out=format is None)
    assert_near(step(model.eval(), batch), step(plain.eval(), batch), **NEAR)
    assert adapters_by_node(model, batch) == ([1, 1, 2] * 2, False)


@pytest.mark.parametrize(("format", "counts"), [(None, [1, 1, 3]), ("nvfp4", [1, 1, 3]), ("fp8-128x128", [1, 1, 1, 1])])
def test_packed_layers(format, counts):
    """Gate and up are halves of one layer, which block FP8 cannot cut inside a square."""
    base, batch, options = zoo.build("hand_written")
    if format is not None:
        gpuopt.freeze(base, format, skip="out", include_head=True)
    plain = adapt(base, target_modules=["qkv", "mix", "wide", "narrow"])
    gpuopt.convert(model := copy.deepcopy(plain), **options)
    assert_near(step(model, batch), step(plain, batch), **NEAR)
    assert adapters_by_node(model, batch) == (counts * 2, False)


def test_the_halves_of_a_layer_share_its_dropout():
    base, batch, options = zoo.build("hand_written")
    model = adapt(base, target_modules=["wide"], lora_dropout=0.5)
    gpuopt.convert(model, **options)
    fused = step(model, batch)
    for block in model.blocks:
        block.narrow.register_forward_hook(lambda *_: None)
    assert_near(fused, step(model, batch), loss=1e-3, gradient=0.05)


def test_dropout_is_unbiased_and_only_in_training():
    layers = adapt(nn.Sequential(nn.Linear(64, 8)), target_modules=["0"], lora_dropout=0.3, lora_alpha=400)
    gpuopt.convert(layers, include_head=True)
    x = torch.randn(64).expand(20000, 64)
    exact, noisy = layers.eval()(x), layers.train()(x)
    assert torch.equal(exact, exact[:1].expand_as(exact)) and not torch.equal(noisy, layers(x))
    assert relative_error(noisy.mean(0), exact[0]) < 0.03
    gpuopt.revert(layers)
    assert relative_error(noisy.std(0), layers(x).std(0)) < 0.03


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_the_masks(real_device, reentrant):
    _, model, batch = pair(format="mxfp8", device=real_device, lora_dropout=0.3)
    model.enable_input_require_grads()
    expected = step(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(model, batch), expected)


def two_adapters(model):
    torch.manual_seed(3)
    model.add_adapter("other", config(lora_alpha=1))
    model.base_model.set_adapter(["default", "other"])


def hooked(model):
    model.get_submodule(f"{Q}.lora_A.default").register_forward_hook(lambda _, __, output: output * 2)


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        (dict(use_dora=True), None, "a variant of LoRA (DoraLinearVariant)"),
        (dict(r=257), None, "rank is above 256"),
        (dict(lora_bias=True), None, "has a bias"),
        ({}, two_adapters, "several adapters are active"),
        ({}, hooked, "has a hook"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_what_does_not_fuse_is_right_and_reported(options, change, reason):
    plain, model, batch = pair(format="mxfp8", **options)
    gpuopt.convert(plain, fuse=False)
    for each in (plain, model) if change else ():
        change(each)
    assert_near(step(model, batch), step(plain, batch), **NEAR)
    assert reason in gpuopt.report(model).unfused[Q]


def test_a_base_that_is_split_among_processes_is_reported():
    from torch.distributed.tensor import DTensor, Shard

    model = pair()[1]
    base = model.get_submodule(Q).base_layer
    with a_mesh_of_one_process(torch.device("cpu")) as made:
        base.weight = nn.Parameter(DTensor.from_local(base.weight, made["mesh"]["tensor"], [Shard(0)]), False)
        assert "is a DTensor" in gpuopt.report(model).unfused[Q]


def test_a_base_that_was_frozen_last_is_reported():
    model = pair()[1]
    gpuopt.freeze(model, "mxfp8")
    assert "weight-only until it is converted" in gpuopt.report(model).unfused[Q]


def logits(model, batch, **options):
    with torch.no_grad():
        return model(batch["input_ids"], **options).logits


def test_disabling_and_choosing_adapters():
    plain, model, batch = pair(format="mxfp8")
    gpuopt.freeze(base := make("Llama")[0], "mxfp8")
    gpuopt.convert(base)
    with model.disable_adapter():
        assert_same(logits(model, batch), logits(base, batch))
    names = dict(adapter_names=["default", "__base__"])
    assert relative_error(logits(model.eval(), batch, **names), logits(plain.eval(), batch, **names)) < 0.07
    assert relative_error(logits(model, batch), logits(base, batch)) > 0.2


def test_a_bfloat16_base_merges():
    plain, model, batch = pair()
    before = logits(model, batch)
    for each in (plain, model):
        each.merge_adapter()
    assert_same(model.state_dict(), plain.state_dict())
    merged = logits(model, batch)
    assert relative_error(merged, before) < 0.07
    with model.disable_adapter(), plain.disable_adapter():  # which unmerges
        assert relative_error(logits(model, batch), logits(plain, batch)) < 0.07
    unloaded = model.merge_and_unload()
    assert relative_error(logits(unloaded, batch), merged) < 0.01
    assert adapters_by_node(unloaded, batch) == ([0] * 6, False)


@pytest.mark.parametrize("adapters_first", [False, True])
def test_fuse_false_leaves_adapters_to_peft(adapters_first):
    model, batch = make("Llama")
    pair()  # a process that has fused others
    model = adapt(model) if adapters_first else model
    gpuopt.convert(model, fuse=False)
    model = model if adapters_first else adapt(model)
    assert adapters_by_node(model, batch) == ([0] * 14, True)


def test_no_copy_of_a_frozen_weight_is_saved():
    _, model, batch = pair(format="nvfp4")
    own = {tensor.data_ptr() for tensor in (*model.buffers(), *model.parameters())}
    new = [tensor for tensor in saved_by(lambda: model(**batch)) if tensor.data_ptr() not in own]
    assert new and not [
        tensor.shape for tensor in new if tensor.dtype == torch.uint8 or tensor.shape[:1] in ((48,), (72,))
    ]


def test_revert_copies_and_pickles():
    plain, model, batch = pair(format="mxfp8")
    expected = step(model, batch)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(step(other, batch), expected)
    gpuopt.revert(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in plain.modules()]
    assert_same(step(model, batch), step(plain, batch))


def test_adapters_fuse_in_a_process_that_only_unpickles_the_model():
    gpuopt.convert(model := make("Llama")[0])
    script = f"""
import gpuopt, peft, pickle, sys
model = peft.get_peft_model(pickle.load(sys.stdin.buffer), peft.LoraConfig(target_modules=["q_proj"]))
assert gpuopt.report(model).fused[{Q!r}] == "LoRA"
"""
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(model), check=True)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_blocks_compile_whole(real_device, dropout):
    _, model, batch = pair(format="mxfp8", device=real_device, lora_dropout=dropout)
    batch |= {"use_cache": False}
    expected = step(model, batch)
    for layer in model.base_model.model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    assert_same(step(model, batch), expected)


SWITCHES = {
    "scale": lambda layer, on: layer.set_scale("default", 1 if on else 0),
    "disable": lambda layer, on: layer.enable_adapters(on),
    "choose": lambda layer, on: layer.set_adapter(["default"] * on),
}


class Switching(nn.Module):
    """It calls `k` and its MLP with their adapters off."""

    def __init__(self, switch):
        super().__init__()
        self.q, self.k, self.norm, self.switch = nn.Linear(32, 32), nn.Linear(32, 32), nn.RMSNorm(32), SWITCHES[switch]
        self.mlp = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))

    def without_adapters(self, module, x):
        layers = [layer for layer in module.modules() if hasattr(layer, "lora_A")]
        for layer in layers:
            self.switch(layer, False)
        y = module(x)
        for layer in layers:
            self.switch(layer, True)
        return y

    def forward(self, x):
        x = self.q(x) - self.without_adapters(self.k, x) if x.dim() == 2 else x
        return x + self.without_adapters(self.mlp, self.norm(x))


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize(("targets", "shape"), [(["k"], (5, 32)), (["0"], (1, 5, 32)), (["2"], (1, 5, 32))])
def test_an_adapter_that_is_switched_during_a_forward(switch, targets, shape):
    model, x = Switching(switch), torch.randn(shape)
    expected, options = model(x), dict(example_inputs=(x,), head=())
    gpuopt.convert(model, **options)
    adapt(model, target_modules=targets, lora_alpha=400)
    if targets != ["k"]:
        with pytest.raises(RuntimeError, match="switched or scaled an adapter"):
            model(x)
        gpuopt.revert(model)
        gpuopt.convert(model, **options)
    assert relative_error(model(x), expected) < 0.07
