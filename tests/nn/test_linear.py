"""`MXLinear` as a drop-in for `nn.Linear`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import gpuopt
from gpuopt import MXLinear, Recipe
from tests.oracle import DTYPES, assert_same, relative_error


def test_same_initialisation_and_state_dict():
    torch.manual_seed(1)
    ours = MXLinear(40, 24)
    torch.manual_seed(1)
    theirs = nn.Linear(40, 24)
    assert isinstance(ours, nn.Linear)
    ours(torch.randn(3, 40)).sum().backward()
    assert_same(ours.state_dict(), theirs.state_dict())
    theirs.load_state_dict(ours.state_dict(), strict=True)
    ours.load_state_dict(theirs.state_dict(), strict=True)


@pytest.mark.parametrize(
    "recipe", ["mxfp8-folded", "mxfp8-exact", Recipe(input_grad=None), Recipe(weight_grad=None), "nvfp4", "fp8-block"]
)
@pytest.mark.parametrize(
    ("layer_dtype", "x_dtype", "autocast"),
    [
        *((dtype, dtype, None) for dtype in DTYPES),
        (torch.float32, torch.float32, torch.bfloat16),
        (torch.float32, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.float32, torch.float16),
    ],
)
def test_dtypes_match_nn_linear(real_device, recipe, layer_dtype, x_dtype, autocast):
    theirs = nn.Linear(96, 48, device=real_device, dtype=layer_dtype)
    x, dy = torch.randn(70, 96, device=real_device, dtype=x_dtype, requires_grad=True), torch.randn(70, 48)
    results = []
    for layer in (MXLinear.from_linear(theirs, recipe), theirs):
        with torch.autocast(real_device.type, autocast, enabled=autocast is not None):
            y = layer(x)
        results.append((y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), dy.to(y))))
    for found, expected in zip(*results, strict=True):
        assert found.dtype == expected.dtype
        assert relative_error(found, expected) < (0.25 if recipe == "nvfp4" else 0.05)


UPDATES = {
    "adamw": lambda layer: torch.optim.AdamW(layer.parameters(), lr=0.1).step(),
    "fused adamw": lambda layer: torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True).step(),
    "fused sgd": lambda layer: torch.optim.SGD(layer.parameters(), lr=0.1, fused=True).step(),
    "data": lambda layer: layer.weight.data.add_(1),
}


@pytest.mark.parametrize("update", UPDATES)
def test_no_stale_weight(real_device, update):
    layer, fresh = (MXLinear(128, 128, device=real_device) for _ in range(2))
    x = torch.randn(8, 128, device=real_device)
    before = layer(x)
    before.sum().backward()
    UPDATES[update](layer)
    fresh.load_state_dict(layer.state_dict())
    assert_same(layer(x), fresh(x))
    assert not torch.equal(layer(x), before)


def test_modes_in_any_order(device, recipe):
    layer, x = MXLinear(40, 24, device=device, recipe=recipe), torch.randn(5, 40, device=device)
    with torch.inference_mode():
        first = layer(x)
    trained = layer.train()(x)
    trained.sum().backward()
    with torch.no_grad():
        quiet = layer.eval()(x)
    assert_same((trained, quiet, layer(x)), (first,) * 3)
    assert layer.weight.grad.any() and not quiet.requires_grad


def test_deepcopy_and_pickle_before_and_after_a_step(real_device):
    layer = MXLinear(40, 24, device=real_device, recipe=Recipe(folded=True, input_grad=None))
    x = torch.randn(5, 40, device=real_device)
    for _ in range(2):
        for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert clone.recipe == layer.recipe and clone.weight is not layer.weight
            assert_same(clone(x), layer(x))
        layer(x).sum().backward()


def test_meta_device(real_device):
    with torch.device("meta"):
        layer = MXLinear(40, 24)
        layer(torch.empty(2, 5, 40)).sum().backward()
    assert layer.weight.grad.shape == (24, 40) and "meta" in repr(layer)
    layer.to_empty(device=real_device).reset_parameters()
    assert layer(torch.ones(40, device=real_device)).isfinite().all()


def test_hooks_and_an_in_place_op_on_the_output(device):
    layer, x = MXLinear(40, 24, device=device), torch.randn(2, 5, 40, device=device, requires_grad=True)
    assert_same(*(torch.autograd.grad(relu(layer(x)).sum(), x) for relu in (torch.relu_, torch.relu)))
    calls = []
    layer.register_forward_hook(lambda *_: calls.append("forward"))
    layer.register_full_backward_hook(lambda *_: calls.append("backward"))
    layer(x).sum().backward()
    assert calls == ["forward", "backward"]
    assert_same(layer(input=x), layer(x))


def test_grad_scaler_skips_an_overflowing_step(real_device, recipe):
    layer = MXLinear(64, 32, bias=False, device=real_device, recipe=recipe)
    optimizer, before = torch.optim.SGD(layer.parameters(), lr=0.1), layer.weight.clone()
    for scale, skipped in ((2.0**30, True), (2.0**4, False)):
        scaler = torch.amp.GradScaler(real_device.type, init_scale=scale)
        optimizer.zero_grad()
        with torch.autocast(real_device.type, torch.float16):
            loss = layer(torch.randn(16, 64, device=real_device)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        assert torch.equal(layer.weight, before) == skipped


def test_from_linear_shares_parameters_and_draws_no_random_numbers():
    linear = nn.Linear(40, 24).eval().requires_grad_(False)
    state = torch.get_rng_state()
    layer = MXLinear.from_linear(linear, "mxfp8-exact")
    assert layer.weight is linear.weight and layer.bias is linear.bias
    assert not layer.training and not layer.weight.requires_grad and torch.equal(torch.get_rng_state(), state)
    assert MXLinear.from_linear(nn.Linear(4, 4, bias=False)).bias is None


@pytest.mark.parametrize(
    "module", [nn.Conv1d(1, 1, 1), nn.LazyLinear(4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))]
)
def test_from_linear_refuses_what_it_cannot_share(module):
    with pytest.raises(TypeError, match=r"linear.* must be"):
        MXLinear.from_linear(module)


def test_the_recipe_can_be_changed_and_the_repr_names_the_path():
    layer = MXLinear(4, 3)
    assert repr(layer).endswith("bias=True, recipe='mxfp8', path=exact (PyTorch reference))")
    layer.recipe = "mxfp8-folded"
    with pytest.raises(ValueError, match="got 'int8'"):
        layer.recipe = "int8"
    assert repr(layer).endswith("recipe='mxfp8-folded', path=folded (PyTorch reference))")


def test_a_compiled_layer_follows_a_change_of_recipe():
    layer, x = MXLinear(40, 24), torch.randn(5, 40)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for recipe in ("mxfp8", Recipe(forward=("mxfp8-e5m2", "mxfp8"))):
        layer.recipe = recipe
        assert_same(compiled(x), gpuopt.mx_linear(x, layer.weight, layer.bias, recipe=recipe))
