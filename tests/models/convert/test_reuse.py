"""`reuse_weights`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import gpuopt
from gpuopt.quant.cast.request import Cast
from tests.models.stacks import run, stack
from tests.quant.nodes import assert_same
from tests.watch import needs_trace


def make(recipe="mxfp8"):
    return nn.Sequential(gpuopt.MXLinear(40, 64, recipe=recipe), gpuopt.MXMLP(64, 72, recipe=recipe))


def test_gives_the_same_bits_with_no_cast_of_a_weight(real_device, recipe, steps):
    model, x = make(recipe).to(real_device), torch.randn(33, 40, device=real_device, requires_grad=True)
    expected = run(model, x)
    with gpuopt.reuse_weights(model):
        steps.clear()
        for _ in range(2):
            assert_same(run(model, x), expected)
        assert {step.x.shape[0] for step in steps if isinstance(step, Cast)} == {33}
    assert all(getattr(module, "_copies", None) is None for module in model.modules())


def step_fused_optimizer(model):
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def scale_in_place(model):
    with torch.no_grad():
        torch._foreach_mul_(list(model.parameters()), 3)


CHANGES = [
    step_fused_optimizer,
    scale_in_place,
    lambda model: model.load_state_dict(make().state_dict()),
    lambda model: model.bfloat16().float(),
    lambda model: setattr(model[0], "recipe", "nvfp4"),
    lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(64, 40))),
]


@pytest.mark.parametrize("change", CHANGES)
def test_never_multiplies_by_an_old_weight(change):
    model, x = make(), torch.randn(33, 40, requires_grad=True)
    with gpuopt.reuse_weights(model):
        before = run(model, x)
        change(model)
        found = run(model, x)
    assert_same(found, run(model, x))
    assert not torch.equal(found[0], before[0])


def test_a_compiled_model_reuses_until_the_optimizer_steps(real_device, steps):
    model, x = make().to(real_device), torch.randn(33, 40, device=real_device, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        expected = run(model, x)
        with gpuopt.reuse_weights(model):
            steps.clear()
            assert_same(run(model, x, compiled), expected)
            assert all(step.x.shape[0] == 33 for step in steps if isinstance(step, Cast))
            step_fused_optimizer(model)
            found = run(model, x, compiled)
        assert_same(found, run(model, x))


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("ending", [step_fused_optimizer, lambda model: None])
def test_a_change_that_went_unseen_raises(real_device, through_data, ending):
    model = make().to(real_device)
    with pytest.raises(RuntimeError, match="changed inside reuse_weights"), gpuopt.reuse_weights(model):
        weight = model[1].up_proj.weight
        (weight.data if through_data else weight.detach()).mul_(2)
        ending(model)
    assert model[0]._copies is None


def test_can_be_entered_in_inference_mode():
    model, x = make(), torch.randn(33, 40, requires_grad=True)
    expected = run(model, x)
    with torch.inference_mode(), gpuopt.reuse_weights(model), torch.inference_mode(False), torch.enable_grad():
        assert_same(run(model, x), expected)


def test_no_copy_survives_an_error_or_enters_a_clone():
    model = make()
    with pytest.raises(KeyError), gpuopt.reuse_weights(model):
        clones = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        assert model[0]._copies is not None and list(model.state_dict()) == list(make().state_dict())
        raise KeyError
    assert all(each[0]._copies is None for each in (model, *clones))


def test_refuses_a_model_with_nothing_to_reuse():
    sharded = gpuopt.MXLinear(8, 8)
    sharded._is_fsdp_managed_module = True
    for model in (nn.Linear(8, 8), make(gpuopt.Recipe(forward=None)), sharded):
        with pytest.raises(ValueError, match="whose weight can be reused"), gpuopt.reuse_weights(model):
            pass


@needs_trace
@pytest.mark.filterwarnings("ignore")
def test_a_trace_keeps_no_copy():
    model, x = make(), torch.randn(5, 40)
    with gpuopt.reuse_weights(model):
        traced = torch.jit.trace(model, x)
    scale_in_place(model)
    assert torch.equal(traced(x), model(x))


@pytest.mark.parametrize("change", [gpuopt.revert, lambda model: gpuopt.freeze(model, "mxfp8")])
def test_a_model_can_be_reverted_or_frozen_inside(change):
    model, x = stack(1).eval(), torch.randn(5, 16)
    gpuopt.convert(model)
    change(expected := copy.deepcopy(model))
    with gpuopt.reuse_weights(model):
        change(model)
        assert_same(model(x), expected(x))
        torch.optim.SGD(model.parameters()).step()
    assert_same(model(x), expected(x))
