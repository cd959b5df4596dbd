"""`audit`: the steps that it follows, those that it refuses, and that it leaves no trace."""

import functools
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gpuopt
from gpuopt import MXLinear, convert
from gpuopt.models.audit import audit, probe
from gpuopt.quant.recipe import PRODUCTS
from tests.models.audit.steps import audit_one, holding, measured, mlp, numbers, stepper
from tests.oracle import assert_same, problem


@pytest.mark.parametrize("converted", [False, True])
def test_a_square_conv1d_is_read_transposed(real_device, converted):
    x, weight, _, dy = problem(real_device, 40, 64, 64)
    model = nn.Sequential(pytest.importorskip("transformers").Conv1D(64, 64)).to(weight)
    model[0].weight.data = weight.T.contiguous()
    if converted:
        gpuopt.convert(model)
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
    apply = probe.Tap.apply
    monkeypatch.setattr(probe.Tap, "apply", lambda *a: copies.append(weakref.ref(a[2])) or apply(*a))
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
def test_ddp_keeps_its_gradients_and_sharded_models_are_refused(process_group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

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
