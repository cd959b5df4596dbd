"""A converted model among the tools that wrap, hook, trace and rebuild models."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gpuopt
from tests import oracle
from tests.models.families import assert_near, fused_nodes, make, results_of, step
from tests.models.stacks import run, saved_elements, stack
from tests.quant.nodes import assert_same
from tests.watch import needs_trace


def test_reverts_under_a_wrapper_of_its_forward():
    model, batch = make("Llama")
    expected = step(model, batch)
    gpuopt.convert(model, fused_loss=True)
    model.forward = torch.enable_grad()(model.forward)  # as the Trainer's autocast is
    gpuopt.revert(model)
    oracle.assert_same(step(model, batch), expected)


def test_accelerate_s_hooks_come_and_go():
    hooks = pytest.importorskip("accelerate.hooks")
    model, batch = make("Llama")
    expected = step(model, batch)
    gpuopt.convert(model)
    for revert in (False, True):
        for module in model.modules():
            hooks.add_hook_to_module(module, hooks.ModelHook())
        assert fused_nodes(model(**batch).loss) == 0
        if revert:
            gpuopt.revert(model)
            oracle.assert_same(step(model, batch), expected)
        hooks.remove_hook_from_submodules(model)
        assert fused_nodes(model(**batch).loss) == (0 if revert else 4)


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_may_go_between_a_checkpointed_forward_and_its_backward(everywhere):
    model, batch = make("Llama")
    gpuopt.convert(model, checkpoint=True)
    expected, layer = step(model, batch), model.model.layers[0].mlp.down_proj
    model.zero_grad()
    with FlopCounterMode(display=False) if everywhere else layer.register_forward_hook(lambda *_: None):
        loss = model(**batch).loss
    loss.backward()
    assert_near(results_of(model, loss), expected, loss=1e-6, gradient=2e-3)
    assert fused_nodes(model(**batch).loss) == 4
    oracle.assert_same(step(pickle.loads(pickle.dumps(model)), batch), expected)


def converted_mlp():
    model = nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 8))
    gpuopt.convert(model, include_head=True)
    return model, torch.randn(2, 9, 16, requires_grad=True)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_traces():
    model, x = converted_mlp()
    assert torch.equal(torch.jit.trace(model, x)(x), model(x))


@pytest.mark.filterwarnings("ignore")
def test_trains_after_an_export_without_gradients():
    model, x = converted_mlp()
    for each in (model, model[0]):
        with torch.no_grad():
            exported = torch.export.export(each, (x,)).module()
        assert_same(run(exported, x), run(each, x))


def test_a_part_with_no_converted_layer_is_left_as_it_is():
    critic = nn.Sequential(nn.Linear(4, 8), nn.RMSNorm(8), nn.GELU(), nn.Linear(8, 1))
    report = gpuopt.convert(nn.ModuleDict({"generator": stack(), "critic": critic}), min_features=32)
    assert [type(module) for module in critic] == [nn.Linear, nn.RMSNorm, nn.GELU, nn.Linear]
    assert report.unfused == {"critic": "narrower than min_features=32", "critic.1": "no layer beside it is converted"}


def test_a_patched_class_builds_the_original_and_kept_blocks_share_it():
    model, batch = make("Llama")
    original = type(model)
    gpuopt.convert(model, fused_loss=True, keep_last=1)
    fresh = type(model)(model.config)
    assert type(fresh) is original and fresh(**batch).logits is not None
    assert len({type(layer) for layer in model.model.layers}) == 1 and fused_nodes(model(**batch).loss) == 2
    assert isinstance(model.model.norm._replicate_for_data_parallel(), type(model.model.norm))


def test_checkpoints_inside_compiled_blocks():
    model, x = stack(), torch.randn(40, 16, requires_grad=True)
    plain = copy.deepcopy(model)
    for index in (1, 2, 3):
        model[index] = torch.compile(model[index], backend="eager")
    gpuopt.convert(model, checkpoint=True)
    gpuopt.convert(plain)
    with torch.compiler.set_stance("force_eager"):
        assert saved_elements(model, x) < saved_elements(plain, x) / 2


def test_blocks_that_cannot_be_checkpointed_are_refused_before_any_change(monkeypatch):
    hooked, llama = stack(), make("Llama")[0]
    hooked[1].forward = torch.enable_grad()(hooked[1].forward)
    monkeypatch.setattr(llama, "_set_gradient_checkpointing", lambda **_: int("not compatible"))
    for model, message in (
        (hooked, "replaced forward"),
        (llama.model.layers, "no model around"),
        (llama, "not compat"),
    ):
        with pytest.raises(ValueError, match=message):
            gpuopt.convert(model, checkpoint=True)
        assert not any(isinstance(module, gpuopt.MXLinear) for module in model.modules())
    assert gpuopt.convert(hooked).unfused == {"1": "its forward has been replaced"}


def test_reverting_one_layer_keeps_an_encoder_off_its_fast_path():
    layer, x = nn.TransformerEncoderLayer(32, 2, 48, dropout=0, batch_first=True), torch.randn(2, 9, 32)
    gpuopt.convert(layer, include_head=True)
    gpuopt.revert(layer.linear1)
    expected = layer(x)
    with torch.no_grad():
        torch.testing.assert_close(layer.eval()(x), expected, rtol=0, atol=2e-3)


@needs_trace
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("traced", [False, True])
def test_scripted_modules_are_left_alone(traced):
    gpuopt.convert(nn.Linear(8, 8))  # from then on, every module that is given a parent is looked at
    scripted = torch.jit.trace(nn.Tanh(), torch.ones(1)) if traced else torch.jit.script(nn.Tanh())
    model, x = nn.Sequential(nn.Linear(32, 32), scripted), torch.randn(4, 32)
    assert list(gpuopt.convert(model).converted) == ["0"]
    assert list(gpuopt.freeze(model, "mxfp8").converted) == list(gpuopt.report(model).converted) == ["0"]
    assert torch.equal(model(x), model[0](x).tanh())
