"""`audit`: its figures, its advice, the steps that it follows, and that it leaves no trace."""

import copy
import dataclasses
import functools
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from gpuopt import MXLinear, Recipe, convert
from gpuopt.models import audit_measure, audit_probe
from gpuopt.models.audit import audit
from gpuopt.quant.recipe import PRODUCTS, get_recipe
from gpuopt.runtime.device import describe
from tests.oracle import assert_same, problem, relative_error, uses_fp8_cores
from tests.rounding import E4M3, on_grid, rounded


def holding(weight):
    layer = nn.Linear(*weight.shape[::-1], device=weight.device, dtype=weight.dtype)
    layer.weight.data.copy_(weight)
    return layer


def audit_one(x, weight, dy, recipe=None):
    model = nn.Sequential(holding(weight))
    return audit(model, lambda: model(x.detach().requires_grad_()).backward(dy), recipe=recipe)


def mlp(device):
    return nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 40), nn.ReLU(), nn.Linear(40, 16)).to(device)


def stepper(forward, device, **options):
    x = torch.randn(2, 20, 32, generator=torch.Generator().manual_seed(1)).to(device).requires_grad_()
    return lambda: forward(x, **options).square().mean().backward()


def numbers(report):
    """Every figure, in a form that `assert_close` compares."""
    return {name: {key: dataclasses.asdict(one) for key, one in found.items()} for name, found in report.layers.items()}


def measured(report):
    return {name: tuple(figures) for name, figures in report.layers.items()}


def opposed(device, binades):
    x, weight, dy = torch.randn(64, 128), torch.randn(48, 128), torch.randn(64, 48)
    x[:, :32] *= 2.0**binades
    weight[:, :32] /= 2.0**binades
    return x.to(device), weight.to(device), dy.to(device)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp8-folded", "mxfp4-folded", "mxfp4-exact", "nvfp4", "fp8-block"])
def test_figures_match_float64(real_device, name):
    x, weight, _, dy = problem(real_device)
    x[:, :32] *= 2.0**14
    weight[:, :32] /= 2.0**14
    dy[:32] /= 2.0**14
    dy[-1] = 0
    recipe, seed = get_recipe(name), torch.tensor([audit_measure.SEED], device=real_device)
    folds = describe(real_device).capability in (89, 90) if recipe.folded is None else recipe.folded
    close = functools.partial(pytest.approx, rel=1e-3, abs=3e-3 if uses_fp8_cores(real_device) else 1e-6)
    report = audit_one(x, weight, dy, name)
    for product, a, b in zip(PRODUCTS, (x, dy, dy.T), (weight, weight.T, x.T), strict=True):
        found, (first, second) = report.layers["0"][product], getattr(recipe, product)
        rotated, noise = recipe.hadamard and product == "weight_grad", recipe.stochastic_rounding and a is not x
        left = functools.partial(rounded, a, first, seed=seed if noise else None, columns=product == "weight_grad")
        copies = [(left(fold, hadamard=rotated), rounded(b, second, fold, hadamard=rotated)) for fold in (False, True)]
        true, (exact, folded) = a.double() @ b.double().T, (p @ q.T for p, q in copies)
        assert found.error == close(relative_error(folded if folds else exact, true))
        assert found.exact_error == close(relative_error(exact, true))
        if name.startswith("mx"):
            rows, columns = (((folded - exact).norm(dim=d) / exact.norm(dim=d)).nan_to_num().max() for d in (1, 0))
            assert found.folding == close(relative_error(folded, exact))
            assert (found.folding_row, found.folding_column) == close((rows.item(), columns.item()))
        else:
            assert found.folding is found.folding_row is found.folding_column is None
        if not rotated:
            shares = [(q[p != 0] == 0).double().mean().item() for p, q in zip((a, b), copies[folds], strict=True)]
            assert found.flushed == pytest.approx(shares)
        assert name == "nvfp4" or found.clipped == (0, 0)


def test_nvfp4_clips_where_a_scale_rounds_down(real_device):
    x, weight, _, dy = problem(real_device, dtype=torch.float32)
    blocks = x.double().abs().unflatten(1, (-1, 16))
    unit = blocks.max() / 448
    limit = on_grid(blocks.amax(2, keepdim=True) / unit, E4M3) * unit
    share = (blocks > limit * 1.000001).double().mean().item()
    assert share > 0.01
    assert audit_one(x, weight, dy, "nvfp4").layers["0"]["forward"].clipped[0] == pytest.approx(share)


@pytest.mark.parametrize("name", ["mxfp8-folded", "nvfp4"])
def test_tiles_change_no_figure(real_device, monkeypatch, name):
    x, weight, _, dy = problem(real_device, 140, 160, 130)
    x[3, 5] = 2.0**17
    whole, sizes, multiply = audit_one(x, weight, dy, name), [], audit_measure._multiply
    monkeypatch.setattr(audit_measure, "TILE_ELEMENTS", 1)
    monkeypatch.setattr(audit_measure, "_multiply", lambda *a: sizes.extend(map(len, a[1:3])) or multiply(*a))
    tiled = audit_one(x, weight, dy, name)
    assert max(sizes) == (160 if name == "nvfp4" else 128)
    noise = 1e-3 if uses_fp8_cores(real_device) else 1e-6
    torch.testing.assert_close(numbers(tiled), numbers(whole), rtol=1e-3, atol=noise)


def test_opposed_scales_run_exact(real_device):
    assert not audit_one(*opposed(real_device, 6)).reasons
    report = audit_one(*opposed(real_device, 13))
    assert (report.skip, report.recipes) == ((), {"0": get_recipe("mxfp8-exact")})
    assert "run exact 0: folding moves forward by" in str(report)
    assert not audit_one(*opposed(real_device, 13), "mxfp8-exact").reasons


def test_scales_opposed_within_a_block_are_skipped(real_device):
    report = audit_one(*opposed(real_device, 18), "fp8-block")
    assert (report.skip, report.recipes) == (("0",), {})
    assert report.reasons["0"].startswith("forward is off by")


def test_one_spoiled_column_runs_exact(real_device):
    x, weight, _, dy = problem(real_device, 512, 128, 48, torch.float32)
    x[:, 7] /= 64
    x[0, 7], dy[0] = 2.0**16, 0
    report = audit_one(x, weight, dy)
    assert report.layers["0"]["weight_grad"].folding < 0.01
    assert report.recipes == {"0": get_recipe("mxfp8-exact")}
    assert report.reasons["0"].startswith("folding moves a column of weight_grad")


def test_a_single_result_that_cancels_is_no_alarm(real_device):
    x, weight = torch.randn(64, 64, device=real_device), torch.ones(1, 64, device=real_device)
    x[0], x[0, 0], x[0, 1], x[0, 32] = 0, 1, -1, 2.0**-20
    assert not audit_one(x, weight, torch.randn(64, 1, device=real_device)).reasons


def test_advice_applies_before_and_after_convert(real_device):
    x, weight, _ = opposed(real_device, 14)
    layers = {"first": holding(weight), "second": nn.Linear(48, 32), "head[0]": nn.Linear(32, 16)}
    plain = nn.ModuleDict(layers).to(real_device)
    converted = copy.deepcopy(plain)
    convert(converted, include_head=True)
    for model in (plain, converted):

        def step(model=model):
            nn.Sequential(*model.values())(x).square().mean().backward()

        report = pickle.loads(pickle.dumps(audit(model, step)))
        assert list(report.reasons) == ["first", "head[0]"]
        assert f"{'skip' if model is plain else 'stop quantizing'} head[0]: the output head" in str(report)
        if model is plain:
            assert list(convert(model, skip=report.skip, include_head=True).skipped) == ["head[0]"]
        for name, recipe in report.recipes.items():
            model.get_submodule(name).recipe = recipe
        after = audit(model, step)
        assert list(after.layers) == ["first", "second"] and not after.reasons


def test_converted_layers_use_their_own_recipes_unless_one_is_given(real_device):
    model = mlp(real_device)
    convert(model)
    model[0].recipe, model[2].recipe = "nvfp4", Recipe(weight_grad=None)
    own, given = (audit(model, stepper(model, real_device), recipe=recipe) for recipe in (None, "mxfp8"))
    assert measured(own) == {"0": PRODUCTS, "2": PRODUCTS[:2]}
    assert measured(given) == dict.fromkeys("024", PRODUCTS)
    assert own.layers["0"]["forward"].error > 2 * given.layers["0"]["forward"].error
    assert "2 layers under 2 recipes" in str(own)


def test_the_summary_stays_short(real_device):
    x, weight, dy = opposed(real_device, 14)
    model = nn.ModuleList([holding(weight) for _ in range(14)] + [nn.Linear(4, 4) for _ in range(30)])
    text = str(audit(model, lambda: sum(layer(x) for layer in model[:14]).backward(dy)))
    assert len(text.splitlines()) < 25
    assert "never called: * (x30)" in text and text.endswith("and 5 more, in .reasons")


class Conv1D(nn.Module):
    """The layout of GPT-2's layer, converted."""

    def __init__(self, weight):
        super().__init__()
        self.nf, self.weight, self.recipe = len(weight), nn.Parameter(weight.T.contiguous()), Recipe()

    def forward(self, x):
        return x @ self.weight


def test_a_square_conv1d_is_read_transposed(real_device):
    x, weight, _, dy = problem(real_device, 40, 64, 64)
    model = nn.Sequential(Conv1D(weight))
    report = audit(model, lambda: model[0](x=x.requires_grad_()).backward(dy))
    assert_same(numbers(report), numbers(audit_one(x, weight, dy)))


def selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default, torch.ops.aten.addmm.default])


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "selective", "in place", "compiled", "hooked"])
def test_the_way_a_step_runs_changes_no_figure(real_device, way, converted):
    model = mlp(real_device)
    if converted:
        convert(model)
    expected, step = audit(model, stepper(model, real_device)), stepper(model, real_device)
    if way == "in place":
        model[1].inplace = model[3].inplace = True
    elif way == "hooked":
        model[1] = nn.Identity()
        model[0].register_forward_hook(lambda layer, args, y: y.relu())
    elif way == "compiled":
        graphs = []
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        step = stepper(compiled, real_device)
        step()
    else:
        options = {"context_fn": selective} if way == "selective" else {}
        step = stepper(functools.partial(checkpoint, model), real_device, use_reentrant=way == "reentrant", **options)
    assert_same(numbers(audit(model, step)), numbers(expected))
    if way == "compiled":
        step()
        assert len(graphs) == 1


def test_an_input_may_be_overwritten_after_a_converted_layer(real_device):
    layer = MXLinear(32, 32, device=real_device)
    in_place = audit(layer, stepper(lambda x: (h := x * 1).add_(layer(h)), real_device))
    assert_same(numbers(in_place), numbers(audit(layer, stepper(lambda x: x + layer(x), real_device))))


def test_autocast_does_not_reach_the_measurement(real_device):
    x, weight, _, dy = problem(real_device, dtype=torch.float32)
    with torch.autocast(real_device.type, torch.bfloat16):
        report = audit_one(x, weight, dy.bfloat16())
    assert_same(numbers(report), numbers(audit_one(x, weight, dy.bfloat16().float())))


def test_a_layer_called_twice_pools_both_calls(real_device):
    x, weight, _, dy = problem(real_device, 64)
    x[32:] *= 3
    model = nn.Sequential(holding(weight))
    twice = audit(model, lambda: torch.cat([model(half) for half in x.requires_grad_().split(32)]).backward(dy))
    once = audit_one(x, weight, dy)
    for product in PRODUCTS[:2]:
        assert twice.layers["0"][product].error == pytest.approx(once.layers["0"][product].error, rel=1e-3)


def test_only_the_products_that_run_are_measured(real_device):
    names = ["frozen", "first", "base_layer", "lora_A", "detached", "unused"]
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in names}).to(real_device)
    for name in ("frozen", "base_layer"):
        model[name].requires_grad_(False)

    def forward(x):
        hidden = model.first(model.frozen(x.detach()))
        model.first(x[:0]).sum().backward(inputs=[model.first.bias])
        return model.base_layer(hidden) + model.lora_A(hidden) + model.detached(hidden).detach()

    report = audit(model, stepper(forward, real_device))
    expected = {"frozen": PRODUCTS[:1], "first": PRODUCTS[::2], "base_layer": PRODUCTS[:2], "detached": PRODUCTS[:1]}
    assert measured(report) == expected
    assert report.unmeasured == {"detached": "no gradient arrived", "unused": "never called"}


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_zero_and_non_finite_gradients_are_named(real_device, value):
    x, weight, _, dy = problem(real_device)
    dy.zero_()[3, 4] = value
    report, gap = audit_one(x, weight, dy), "is zero" if value == 0 else "holds a NaN or an infinity"
    assert measured(report) == {"0": ("forward",)} and not report.reasons
    assert f"input_grad {gap}, weight_grad {gap}: 0" in str(report)


def test_tiny_gradients_are_measured(real_device):
    x, weight, _, dy = problem(real_device)
    tiny, usual = (numbers(audit_one(x, weight, dy * size)) for size in (2.0**-90, 1))
    torch.testing.assert_close(tiny, usual)


def test_each_input_is_released_as_its_gradient_arrives(real_device, monkeypatch):
    model, copies, alive = mlp(real_device), [], []
    apply = audit_probe._Tap.apply
    monkeypatch.setattr(audit_probe._Tap, "apply", lambda *a: copies.append(weakref.ref(a[2])) or apply(*a))
    for layer in model[::2]:
        layer.weight.register_hook(lambda _: alive.append([ref().device.type for ref in copies if ref() is not None]))
    audit(model, stepper(model, real_device))
    assert alive == [["cpu", "cpu"], ["cpu"], []]


class Restless(nn.Module):
    """Changes in its forward all that a model can."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 32, max_norm=1.0)
        self.body = nn.Sequential(MXLinear(32, 32, recipe="nvfp4"), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 8))
        self.register_buffer("cache", torch.zeros(1))
        self.calls = 0

    def forward(self, tokens):
        self.calls += 1
        self.cache = torch.rand(self.calls + 1)
        return self.body(self.table(tokens))


def state(model, device):
    tensors = [*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters() if p.grad is not None)]
    generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    flags = [(m.training, list(m._forward_hooks), list(m._forward_hooks_with_kwargs)) for m in model.modules()]
    return [[id(t) for t in tensors], [t.detach().clone() for t in tensors], generators, flags]


@pytest.mark.parametrize("ending", ["returns", "raises", "optimizer", "update by hand"])
def test_leaves_no_trace(real_device, ending):
    model, tokens = Restless().to(real_device).eval(), torch.arange(20, device=real_device)
    model.body[0].weight.grad = torch.randn_like(model.body[0].weight)
    model.body[0].register_forward_hook(lambda *_: None)
    optimizer, before = torch.optim.AdamW(model.parameters()), state(model, real_device)

    def step():
        optimizer.zero_grad(set_to_none=False)
        model.train()(tokens).square().mean().backward()
        if ending == "raises":
            raise KeyError("the step's own")
        if ending == "optimizer":
            optimizer.step()
        for parameter in model.parameters() if ending == "update by hand" else ():
            parameter.data -= parameter.grad
            parameter.data = parameter.data / 2

    if ending in ("raises", "optimizer"):
        with pytest.raises((KeyError, ValueError), match="step's own" if ending == "raises" else "called an optimizer"):
            audit(model, step)
    else:
        assert measured(audit(model, step)) == {"body.0": PRODUCTS}
    assert_same(state(model, real_device), before)
    assert model.calls == 0 and not optimizer.state
    optimizer.step()
    assert len(optimizer.state) == 1


def test_a_backward_that_stops_short_of_the_layers_is_accepted(real_device):
    model = mlp(real_device)
    convert(model)
    model[:4].requires_grad_(False)
    report = audit(model, stepper(lambda x: model(x.detach()), real_device))
    assert measured(report) == dict.fromkeys("02", ("forward",))


def test_bad_arguments_and_steps():
    model, x = mlp("cpu"), torch.randn(4, 32)
    for arguments, error, message in (
        ((model.state_dict(), print), TypeError, "model must be an nn.Module"),
        ((model, None), TypeError, "step must be a function"),
        ((nn.ReLU(), print), ValueError, "nothing to audit"),
        ((nn.LazyLinear(4), print), ValueError, "weight is lazy"),
        ((mlp("meta"), print), ValueError, "meta device"),
        ((model, lambda: model(x)), ValueError, "must run a backward"),
        ((model, lambda: F.linear(x, model[0].weight).sum().backward()), ValueError, "none of the 3 layers"),
    ):
        with pytest.raises(error, match=message):
            audit(*arguments)
    with pytest.raises(ValueError, match="got 'int4'"):
        audit(model, print, recipe="int4")


@pytest.mark.skipif(not dist.is_available(), reason="this torch has no distributed package")
def test_ddp_keeps_its_gradients_and_sharded_models_are_refused(tmp_path, monkeypatch):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, cpu = nn.parallel.DistributedDataParallel(mlp("cpu"), gradient_as_bucket_view=True), torch.device("cpu")
        step = stepper(model, cpu)
        for _ in range(3):
            step()
        before = state(model, cpu)
        assert audit(model, step).skip == ("module.4",)
        assert_same(state(model, cpu), before)

        mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
        for sharded in (fully_shard(mlp(cpu), mesh=mesh), parallelize_module(mlp(cpu), mesh, {"0": ColwiseParallel()})):
            with pytest.raises(ValueError, match="must not be sharded"):
                audit(sharded, print)
    finally:
        dist.destroy_process_group()
