"""The fused loss in real, tiny transformers models."""

import copy
import inspect
import json
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

from gpuopt import MXLinear, Recipe, convert, revert
from gpuopt.models.convert.loss import FusedLossPatch, find_losses, fuse_loss
from tests.models.families import assert_near, results_of
from tests.oracle import assert_same
from tests.watch import Recorder

transformers = pytest.importorskip("transformers")

SIZES = dict(vocab_size=50, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, bos_token_id=1, eos_token_id=2)
DECODER = dict(SIZES, intermediate_size=48, num_key_value_heads=1, head_dim=16)
FAMILIES = {
    **dict.fromkeys(("mistral", "qwen2", "qwen3", "gemma", "gemma3_text"), DECODER),
    "llama": dict(DECODER, final_logit_softcapping=0.1),  # which Llama does not read
    "gemma2": dict(DECODER, final_logit_softcapping=0.1),
    "gpt2": SIZES,
}


def build(family="llama", device="cpu", **options):
    config = transformers.AutoConfig.for_model(family, **FAMILIES.get(family, DECODER), **options)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def fused(model):
    model = copy.deepcopy(model)
    for owner, path in find_losses(model, None, [model.get_output_embeddings()]).items():
        fuse_loss(owner, path, False)
    return model


def batch(device="cpu"):
    tokens = torch.randint(3, 50, (2, 7), device=device)
    return {"input_ids": tokens, "labels": tokens.index_fill(1, torch.tensor([2], device=device), -100)}


def step(model, **inputs):
    """The logits, and then the loss and the gradients."""
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    return output.logits, results_of(model, output.loss)


def assert_trains_alike(model, plain, bypassed=True, **inputs):
    logits, found = step(model, **inputs)
    assert (logits is None) == bypassed
    expected = step(plain, **inputs)[1]
    torch.testing.assert_close(found, expected)  # which says little of the gradients of q and k: they are near its atol
    assert_near(found, expected, loss=5e-6, gradient=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_loss_and_gradients_without_logits(real_device, family):
    plain = build(family, real_device)
    assert_trains_alike(fused(plain), plain, **batch(real_device))


def test_an_fp8_backward_keeps_the_loss_and_is_reported(real_device):
    plain, inputs = build("gemma2", real_device), batch(real_device)
    model = copy.deepcopy(plain)
    unquantized = Recipe(forward=None, input_grad=None, weight_grad=None)
    assert (
        convert(model, unquantized, fuse=False, fused_loss="fp8").fused[""]
        == "output head > loss, with an FP8 backward"
    )
    found, expected = (step(it, **inputs)[1] for it in (pickle.loads(pickle.dumps(model)), plain))
    assert_near(found, expected, loss=5e-6, gradient=0.1)
    with pytest.raises(AssertionError):
        assert_near(found, expected, loss=5e-6, gradient=5e-3)
    revert(model)
    convert(model, unquantized, fuse=False, fused_loss=True)
    assert_trains_alike(model, plain, **inputs)


def test_gemma3_can_cap_its_logits_too():
    plain = build("gemma3_text", final_logit_softcapping=0.1)
    assert_trains_alike(fused(plain), plain, **batch())


def test_the_arguments_of_the_loss():
    plain, inputs = build(), batch()
    model, tokens = fused(plain), inputs["input_ids"]
    for options in (
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": tokens.flip(1)},
        {"labels": tokens, "ignore_index": int(tokens[0, 3])},
        {"labels": tokens[:, -3:], "logits_to_keep": 3},
    ):
        assert_trains_alike(model, plain, **inputs | options)


def test_positional_labels_and_tuples():
    plain, inputs = build(), batch()
    arguments = [inputs.get(name) for name in inspect.signature(plain.forward).parameters][:6]
    found, expected = (model(*arguments, return_dict=False) for model in (fused(plain), plain))
    assert found[1] is None and list(map(type, found[2:])) == list(map(type, expected[2:]))
    torch.testing.assert_close(found[0], expected[0])


def test_autocast_with_gradient_checkpointing(real_device):
    plain, inputs = build(device=real_device, use_cache=False).train(), batch(real_device)
    model = fused(plain)
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    with torch.autocast(real_device.type, torch.bfloat16):
        found, expected = step(model, **inputs)[1], step(plain, **inputs)[1]
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.01)
    assert_near(found, expected, loss=2e-4, gradient=0.03)


def test_nothing_changes_without_labels():
    plain, tokens = build("gemma2"), batch()["input_ids"]
    model = fused(plain)
    assert_same(model(tokens).logits, plain(tokens).logits)
    assert_same(*(each.generate(tokens, max_new_tokens=2, do_sample=False) for each in (model, plain)))


def halved_loss(logits, labels, vocab_size, **_):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1) / 2


def loss_with_a_penalty(logits, **arguments):
    return halved_loss(logits, **arguments) + logits.logsumexp(-1).square().mean()


def loss_of_changed_logits(logits, **arguments):
    earlier = logits[:, :]
    logits[..., 3] = 0
    return halved_loss(earlier, **arguments)


def loss_of_a_changed_copy(logits, labels, **arguments):
    shifted = logits[:, :-1].contiguous()
    shifted.mul_(5)
    return halved_loss(shifted, labels[:, 1:], **arguments)


def loss_of_tensors(logits, **arguments):
    return halved_loss(logits * 5 if torch.is_tensor(logits) else logits, **arguments)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "loss_function", halved_loss),
        lambda model: setattr(model, "loss_type", "ForMaskedLM"),
        lambda model: torch.manual_seed(0) and model.resize_token_embeddings(64),
    ],
    ids=["loss_function", "loss_type", "resized"],
)
def test_another_cross_entropy_or_head_is_fused_too(change):
    plain = build()
    model = fused(plain)
    change(model), change(plain)
    assert_trains_alike(model, plain, **batch())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.lm_head.register_forward_hook(lambda head, inputs, logits: logits * 2),
        lambda model: setattr(model, "lm_head", MXLinear.from_linear(model.lm_head)),
        lambda model: nn.utils.parametrize.register_parametrization(model.lm_head, "weight", nn.Tanh()),
        lambda model: setattr(model, "loss_function", loss_with_a_penalty),
        lambda model: setattr(model, "loss_function", loss_of_changed_logits),
        lambda model: setattr(model, "loss_function", loss_of_a_changed_copy),
        lambda model: model.double(),
    ],
    ids=["hook", "subclass", "parametrized", "read twice", "changed in place", "copy changed", "float64"],
)
def test_a_changed_head_or_loss_takes_the_ordinary_path(change):
    plain = build()
    model = fused(plain)
    change(model), change(plain)
    assert_trains_alike(model, plain, bypassed=False, **batch())


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
def test_inside_peft(targets):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    plain = peft.get_peft_model(build(), config)
    if "lm_head" in targets:
        model = peft.get_peft_model(fused(build()), config)
        model.load_state_dict(plain.state_dict())
    else:
        model = fused(plain)
        assert isinstance(model.get_base_model(), FusedLossPatch)
    assert_trains_alike(model, plain, bypassed="lm_head" not in targets, **batch())


def test_it_passes_for_the_model_that_it_was(tmp_path):
    plain = build()
    model = fused(plain)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert_same(model.state_dict(), plain.state_dict())
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_trains_alike(clone, plain, **batch())


def test_fusing_twice_and_unfusing():
    plain = build()
    model = fused(fused(plain))
    assert isinstance(model, FusedLossPatch) and not isinstance(plain, FusedLossPatch)
    revert(model), revert(model)
    assert type(model) is type(plain) and vars(model).keys() == vars(plain).keys()


def test_compiles_whole(real_device):
    plain = build("gemma2", real_device, use_cache=False)
    model = torch.compile(fused(plain), fullgraph=True, backend="eager")
    assert_trains_alike(model, plain, **batch(real_device), num_items_in_batch=torch.tensor(40, device=real_device))


@pytest.fixture
def mesh(process_group):
    return init_device_mesh("cpu", (1,))


@pytest.mark.parametrize("sharded_head, fused_first", [(False, True), (False, False), (True, True)])
def test_fsdp(mesh, sharded_head, fused_first):
    plain = build()
    model = fused(plain) if fused_first else copy.deepcopy(plain)
    for module in [*model.model.layers, *[model.lm_head] * sharded_head, model]:
        fully_shard(module, mesh=mesh)
    fuse_loss(model, ("lm_head",), False)
    for _ in range(2):
        assert_trains_alike(model, plain, bypassed=not sharded_head, **batch())


def test_a_dtensor_weight_is_left_to_the_head(mesh):
    model = fused(build())
    model.lm_head.weight = nn.Parameter(distribute_tensor(model.lm_head.weight.detach(), mesh))
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        model(**batch())


def test_a_subclass_may_call_the_forward_that_it_overrides():
    class Penalized(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            self.calls = getattr(self, "calls", 0) + 1
            output = super().forward(input_ids, labels=labels)
            output.loss = output.loss + self.model.norm.weight.square().mean()
            return output

    plain = Penalized(build().config)
    assert_trains_alike(model := fused(plain), plain, **batch())
    assert model.calls == 1


def test_a_model_that_cannot_fuse_is_told_why():
    wrapped, penalized, curious = build(), build(), build()
    curious.loss_function = loss_of_tensors
    wrapped.forward, penalized.loss_function = torch.no_grad()(wrapped.forward), loss_with_a_penalty
    for model, reason in (
        (nn.Linear(2, 2), "no example_inputs were given"),
        (build().model, "it has no output head"),
        (wrapped, "its forward has been replaced"),
        (curious, "asks whether the logits are a tensor"),
        (penalized, "is changed or read on the way"),
    ):
        with pytest.raises(ValueError, match=f"fused_loss needs .* got a {type(model).__name__}, and .*{reason}"):
            convert(model, fused_loss=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_evaluations_logits_are_computed_when_they_are_read(real_device, mode):
    plain, inputs = build("gemma2", real_device), batch(real_device)
    model = fused(plain)
    with mode(), torch.autocast(real_device.type, torch.bfloat16):
        found, stale, expected = model(**inputs).logits, model(**inputs).logits, plain(**inputs).logits
    with Recorder() as recorder:
        wide = found.float()
        assert (found.shape, found.dtype, wide.dtype) == (expected.shape, expected.dtype, torch.float32)
    assert not recorder.calls
    assert_same([found.detach(), torch.cat([wide, wide])], [expected, torch.cat([expected, expected]).float()])
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="Read them sooner"):
        stale.argmax(-1)


@pytest.mark.parametrize("breaks", [False, True], ids=["whole", "graph break"])
def test_a_compiled_evaluations_logits_are_computed_when_they_are_read(real_device, breaks):
    plain, inputs = build("gemma2", real_device, use_cache=False), batch(real_device)
    model = fused(plain)

    def evaluate():
        output = model(**inputs)
        if breaks:
            torch._dynamo.graph_break()
        return output.loss + 1, output.logits.float()

    with torch.no_grad(), torch.autocast(real_device.type, torch.bfloat16):
        found = torch.compile(evaluate, fullgraph=not breaks, dynamic=not breaks, backend="aot_eager")()[1]
        expected = plain(**inputs).logits.float()
    assert isinstance(found, torch.Tensor)
    assert (found.shape, found.dtype, found.device) == (expected.shape, expected.dtype, expected.device)
    assert not found._logits.exists()
    assert_same(found.detach(), expected)


@pytest.mark.parametrize("compiled, bf16", [(False, True), (True, False), (True, True)])
def test_a_trainer_predicts_and_evaluates(tmp_path, compiled, bf16):
    plain, rows = build(), [{name: value[0] for name, value in batch().items()} for _ in range(3)]
    options = transformers.TrainingArguments(tmp_path, use_cpu=True, bf16=bf16, report_to=[], disable_tqdm=True)
    found, expected = (transformers.Trainer(model, options) for model in (fused(plain), plain))
    if compiled:
        found.model.compile(backend="eager")
    assert_same(*(torch.as_tensor(trainer.predict(rows).predictions) for trainer in (found, expected)))
    with Recorder() as recorder:
        loss = found.evaluate(rows)["eval_loss"]
    assert loss == pytest.approx(expected.evaluate(rows)["eval_loss"], rel=1e-3)
    assert not [
        op for op, args in recorder.calls if op.namespace == "aten" and "mm" in str(op) and 50 in args[-1].shape
    ]
