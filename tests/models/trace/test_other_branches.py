"""Whatever a forward does with a deferred value, recorded or not, it gets the model's own result."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpuopt
from gpuopt.nn.deferred.value import Deferred
from tests.models.families import assert_near, fused_nodes, make, results_of, step
from tests.watch import Recorder


class Block(nn.Module):
    """`how` is its forward."""

    def __init__(self, how):
        super().__init__()
        self.how, self.norm, self.head_norm = how, nn.RMSNorm(32), nn.RMSNorm(8)
        self.gate, self.up, self.down = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.first, self.other = nn.LayerNorm(32), nn.Linear(32, 32)
        self.register_buffer("tables", torch.randn(2, 6, 8))
        for norm in (self.norm, self.head_norm):
            nn.init.normal_(norm.weight, 1, 0.3)

    def forward(self, x):
        return self.how(self, x)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, dy: dy * 2)


def inner(m, h):
    return m.down(F.silu(m.gate(h)) * m.up(h))


def mlp(m, x):
    return x + inner(m, m.norm(x))


def exchanged(m, x):
    h = m.norm(x)
    return x + m.down(F.silu(m.up(h)) * m.gate(h))


def norm_used_twice(m, x):
    h = m.norm(x)
    return inner(m, h) + h


def gate_used_twice(m, x):
    gate = m.gate(h := m.norm(x))
    return m.down(F.silu(gate) * m.up(h)) * gate


def gate_changed_first(m, x):
    gate = m.gate(h := m.norm(x))
    gate.mul_(2)
    return m.down(F.silu(gate) * m.up(h))


def gate_changed_afterwards(m, x):
    activated = torch.relu(gate := m.gate(h := m.norm(x)))
    gate[..., :5] = 1
    return m.down(activated * m.up(h)) + gate


def input_changed_afterwards(m, x):
    h = m.norm(x)
    x += 3
    return inner(m, h) + x


def norm_changed_between_layers(m, x):
    gate = m.gate(h := m.norm(x))
    h *= 3
    return m.down(F.silu(gate) * m.up(h))


def up_without_a_gradient(m, x):
    h = m.norm(x)
    with torch.no_grad():
        up = m.up(h)
    return m.down(F.silu(m.gate(h)) * up)


def read_without_a_gradient(m, x):
    h = m.norm(x)
    with torch.no_grad():
        size = h.abs().mean()
    return inner(m, h) * size + h


def gate_under_autocast(m, x):
    h = m.norm(x)
    with torch.autocast("cpu", torch.bfloat16):
        gate = m.gate(h)
    return m.down(F.silu(gate) * m.up(h))


def dropped_out(m, x):
    h = m.norm(x)
    return m.down(F.dropout(F.silu(m.gate(h)) * m.up(h), 0.5))


def returned_early(m, x):
    return {"y": [m.gate(m.norm(x))]}


def checkpointed(m, x):
    return x + checkpoint(inner, m, m.norm(x), use_reentrant=False)


def heads(m, x):
    return m.head_norm(m.gate(x).view(2, 6, 4, 8)).transpose(1, 2)


def rotate(m, q, sign=-1):
    turned = torch.cat((-q[..., 4:], q[..., :4]) if sign < 0 else (q[..., 4:], -q[..., :4]), dim=-1)
    return q * m.tables[0] + turned * m.tables[1]


def rotary(m, x):
    return rotate(m, heads(m, x)) + m.up(x).sum()


def rotary_the_other_way(m, x):
    return rotate(m, heads(m, x), 1)


def rotary_of_two_tensors(m, x):
    q, k = heads(m, x), m.up(x).view(2, 6, 4, 8).transpose(1, 2)
    return q * m.tables[0] + torch.cat((-k[..., 4:], k[..., :4]), dim=-1) * m.tables[1]


def heads_changed_through_a_half(m, x):
    q = heads(m, x)
    q[..., :4].mul_(3)
    return rotate(m, q)


def heads_changed_after_a_view(m, x):
    normed = m.head_norm(m.gate(x).view(2, 6, 4, 8))
    q = normed.transpose(1, 2)
    normed.mul_(3)
    return rotate(m, q)


def tables_that_train(m, x):
    q = heads(m, x)
    return q * m.head_norm.weight + torch.cat((-q[..., 4:], q[..., :4]), dim=-1) * m.tables[1]


def through_a_function(m, x):
    return x + inner(m, Doubled.apply(m.norm(x)))


def through_a_reentrant_checkpoint(m, x):
    return x + checkpoint(lambda h: inner(m, h), m.norm(x), use_reentrant=True)


def changed_through_a_view(m, x):
    h = m.norm(x)
    x[0].add_(3)
    return inner(m, h)


def only_for_tensors(m, x):
    h = m.norm(x)
    return inner(m, h) * (2 if isinstance(x, torch.Tensor) else 3) + torch.is_tensor(h)


def only_in_evaluation(m, x):
    return mlp(m, x) if m.training else mlp(m, Doubled.apply(x))


def changed_by_another_name(m, x):
    alias = torch.atleast_1d(x)
    h = m.norm(x)
    alias.mul_(3).add_(1)
    return inner(m, h)


def weight_changed(m, x):
    gate = m.gate(h := m.norm(x))
    m.gate.weight.detach().mul_(0.3)
    return m.down(F.silu(gate) * m.up(h))


def hooked_afterwards(m, x):
    gate = m.gate(h := m.norm(x))
    y = x + m.down(F.silu(gate) * m.up(h))
    gate.register_hook(lambda grad: grad * 3)
    return y


def block(m, x):
    h = x + m.other(m.first(x))
    return h + inner(m, m.norm(h))


def sum_used_twice(m, x):
    h = x + m.other(m.first(x))
    return (h + inner(m, m.norm(h))) * h


def sum_changed_first(m, x):
    h = x + m.other(m.first(x))
    h *= 3
    return h + inner(m, m.norm(h))


def term_changed_afterwards(m, x):
    h = x + m.other(m.first(x))
    x *= 3
    return h + inner(m, m.norm(h)) + x


def output_used_twice(m, x):
    h = x + m.other(m.first(x))
    y = inner(m, m.norm(h))
    return (h + y) * y


def output_added_twice(m, x):
    h = x + m.other(m.first(x))
    y = inner(m, m.norm(h))
    return (y + h) * (h + y)


def added_to_another(m, x):
    h = x + m.other(m.first(x))
    return x + inner(m, m.norm(h))


def added_to_itself(m, x):
    h = x + x
    return h + inner(m, m.norm(h))


def broadcast(m, x):
    h = x + m.other(m.first(x)).mean(1, keepdim=True)
    return h + inner(m, m.norm(h))


def scaled(m, x):
    h = torch.add(x, m.other(m.first(x)), alpha=0.5)
    return h + inner(m, m.norm(h)) * 0.5


def first_branch_unused(m, x):
    m.other(m.first(x)).abs()
    h = x + m.norm.weight.expand_as(x)
    return h + inner(m, m.norm(h))


def added_without_a_gradient(m, x):
    h = x + m.other(m.first(x))
    y = inner(m, m.norm(h))
    with torch.no_grad():
        total = h + y
    return total * h


def output_through_a_function(m, x):
    h = x + m.other(m.first(x))
    return h + Doubled.apply(inner(m, m.norm(h)))


def added_in_place(m, x):
    x += m.other(m.first(x))
    x += inner(m, m.norm(x))
    return x


def transposed(m, x):
    return block(m, x.transpose(0, 1)).transpose(0, 1).view(12, 32)


def addend_changed(m, x):
    h = x + (branch := m.other(m.first(x)).abs())
    branch.zero_()
    return h + inner(m, m.norm(h))


def sum_returned(m, x):
    h = x + m.other(m.first(x))
    return h + inner(m, m.norm(h)), h


def with_other_weights(m, x):
    h = m.norm(x)
    weights = {"weight": m.down.weight * 2}
    return x + torch.func.functional_call(m.down, weights, F.silu(m.gate(h)) * m.up(h))


def in_half(m, x):
    return m.gate(m.norm(x)).half().float().take(torch.arange(9)).real


def data_assigned(m, x):
    x.data = x.data + 3
    return mlp(m, x)


@dataclasses.dataclass
class Output:
    y: torch.Tensor


def in_a_dataclass(m, x):
    return Output(m.gate(m.norm(x)))


def stored(m, x):
    m.last = m.norm(x)
    return inner(m, m.last)


MLPS = [exchanged, norm_used_twice, gate_used_twice, gate_changed_first, up_without_a_gradient]
MLPS += [read_without_a_gradient, gate_under_autocast, dropped_out, returned_early, checkpointed]
MLPS += [data_assigned, in_a_dataclass, in_half]
BLOCKS = [sum_used_twice, sum_changed_first, output_used_twice, output_added_twice, added_to_another, added_to_itself]
BLOCKS += [broadcast, scaled, first_branch_unused, added_without_a_gradient, term_changed_afterwards, transposed]
ROTARIES = [rotary_the_other_way, rotary_of_two_tensors, heads_changed_through_a_half, heads_changed_after_a_view]
ROTARIES += [tables_that_train]
# PyTorch's own backward refuses these, or ours does.
FORWARD_ONLY = [gate_changed_afterwards, input_changed_afterwards, norm_changed_between_layers, changed_through_a_view]
HIDDEN = [through_a_function, through_a_reentrant_checkpoint, changed_by_another_name, weight_changed]
HIDDEN += [with_other_weights, only_for_tensors]


def converted(recorded, how):
    """Two blocks that run `how`: one that fuses what `recorded` does, and one whose layers are called one by one."""
    model, x = Block(recorded), torch.randn(2, 6, 32)
    plain = copy.deepcopy(model)
    gpuopt.convert(plain, head=(), fuse=False)
    report = gpuopt.convert(model, head=(), example_inputs=(x,))
    model.how = plain.how = how
    return model, plain, x, report


def results(model, x, trains):
    torch.manual_seed(1)
    with torch.set_grad_enabled(trains):
        y = model((x := x.clone().requires_grad_()) * 1)
    y = y["y"][0] if isinstance(y, dict) else getattr(y, "y", y)
    assert type(y) is torch.Tensor
    if not trains:
        return {"loss": y.sum(), "y": y}
    (loss := y.sin().sum()).backward()
    return results_of(model, loss) | {"y": y.detach(), "x": x.grad}


def assert_alike(recorded, how):
    model, plain, x, _ = converted(recorded, how)
    trains = how not in (*FORWARD_ONLY, changed_by_another_name, weight_changed, term_changed_afterwards)
    # A value that is used again after its node has run is computed again, and each part of its dY is quantized apart.
    twice = (mlp, gate_used_twice), (block, output_used_twice), (block, output_added_twice)
    limit = 0.06 if (recorded, how) in twice else 2e-3
    assert_near(results(model, x, trains), results(plain, x, trains), loss=1e-4, gradient=limit)
    return model


@pytest.mark.parametrize(
    ("how", "fused"),
    [
        (mlp, "RMSNorm > 2 Linears > silu > Linear > residual"),
        (rotary, "2 Linears; RMSNorm > rotary"),
        (block, "sum > RMSNorm > 2 Linears > silu > Linear > residual; LayerNorm > Linear"),
        (output_through_a_function, "sum > RMSNorm > 2 Linears > silu > Linear; LayerNorm > Linear"),
        (sum_used_twice, "RMSNorm > 2 Linears > silu > Linear > residual; LayerNorm > Linear"),
    ],
)
def test_the_usual_forwards_fuse(how, fused):
    assert converted(how, how)[-1].fused[""] == fused
    assert_alike(how, how)


@pytest.mark.parametrize("how", [*MLPS, *FORWARD_ONLY, *ROTARIES, *BLOCKS])
def test_a_branch_that_was_not_recorded(how):
    assert_alike(rotary if how in ROTARIES else block if how in BLOCKS else mlp, how)


@pytest.mark.parametrize("how", [*MLPS, *FORWARD_ONLY, *ROTARIES, *HIDDEN, *BLOCKS, output_through_a_function])
def test_a_branch_that_was_recorded(how):
    assert_alike(how, how)


@pytest.mark.parametrize("how", [*HIDDEN, hooked_afterwards])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_use_that_cannot_be_followed_raises_unless_it_was_recorded(how):
    model, _, x, _ = converted(mlp, how)
    with pytest.raises(RuntimeError, match=r"Block\.forward .* fuse=False"):
        model(x.requires_grad_() * 1)


def test_a_block_adds_in_its_nodes_alone():
    """In both directions: each tensor's gradient comes from one node."""
    model, _, x, _ = converted(block, block)
    with Recorder() as recorder:
        model(x.requires_grad_()).backward(torch.ones_like(x))
    assert not [op for op, _ in recorder.calls if op.overloadpacket in (torch.ops.aten.add, torch.ops.aten.add_)]


def test_no_deferred_value_hides_a_tensors_attribute():
    kinds, public = [Deferred], {name for name in dir(torch.Tensor) if not name.startswith("_")}
    for kind in kinds:
        kinds += kind.__subclasses__()
        assert kind is Deferred or public.isdisjoint(vars(kind)), kind


def test_evaluation_is_recorded_too():
    model, plain, x, _ = converted(only_in_evaluation, only_in_evaluation)
    assert_near(results(model.eval(), x, True), results(plain.eval(), x, True), loss=1e-4, gradient=2e-3)


def test_the_gradient_of_a_returned_sum_is_whole_or_refused():
    model, plain, x, _ = converted(sum_returned, sum_returned)
    grads = [
        torch.autograd.grad((outputs := each(x.requires_grad_()))[0].sin().sum(), outputs[1]) for each in (model, plain)
    ]
    torch.testing.assert_close(*grads, rtol=0, atol=1e-3)
    total = converted(block, sum_returned)[0](x)[1]
    with pytest.raises(RuntimeError, match="gradient is now asked for"):
        total.retain_grad()


def test_a_norm_saves_a_copy_of_an_input_that_is_then_added_to():
    model, _, x, _ = converted(added_in_place, added_in_place)
    found, model.how = results(model, x, True), block
    model.zero_grad()
    assert_near(found, results(model, x, True), loss=1e-6, gradient=2e-3)


@pytest.mark.parametrize("how", [block, rotary])
def test_a_strict_export_has_the_same_gradients(how):
    model, plain, x, _ = converted(how, how)
    exported = torch.export.export(model, (x.clone().requires_grad_() * 1,), strict=True).module()
    assert_near(results(exported, x, True), results(plain, x, True), loss=1e-4, gradient=2e-3)


def test_a_compiled_block_passes_its_residual_on_too():
    model, _, x, _ = converted(block, block)
    assert "'passed'" in torch._dynamo.explain(model)(x.requires_grad_()).graphs[0].code


@torch.inference_mode()
@pytest.mark.parametrize(("recorded", "how"), [(mlp, changed_through_a_view), (block, addend_changed)])
def test_a_write_is_followed_where_there_is_no_version_counter(recorded, how):
    model, plain, x, _ = converted(recorded, how)
    torch.testing.assert_close(model(x.clone()), plain(x.clone()))


def test_a_value_that_is_stored_is_a_tensor():
    assert type(assert_alike(stored, stored).last) is torch.Tensor


def test_a_norm_that_is_needed_anyway_is_not_computed_twice():
    assert converted(norm_used_twice, norm_used_twice)[-1].fused[""] == "2 Linears > silu > Linear"


@pytest.mark.parametrize(
    ("child", "forward"),
    [
        ("mlp", lambda self, x: self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))),
        ("input_layernorm", lambda self, x: self.weight * F.layer_norm(x, x.shape[-1:])),
        ("mlp.act_fn", lambda self, x: torch.tanh(x)),
    ],
)
@pytest.mark.parametrize("first", [False, True])
def test_a_class_that_is_patched_before_or_after(monkeypatch, child, forward, first):
    model, batch = make("Llama")
    plain = copy.deepcopy(model)
    gpuopt.convert(plain, fuse=False)
    if not first:
        gpuopt.convert(model)
    monkeypatch.setattr(type(plain.model.layers[0].get_submodule(child)), "forward", forward)
    if first:
        gpuopt.convert(model)
    assert_near(step(model, batch), step(plain, batch), loss=1e-6, gradient=2e-3)
    assert fused_nodes(model(**batch).loss) == (2 if child == "mlp" and not first else 4)


def test_a_function_that_is_replaced_afterwards(monkeypatch):
    """As Liger-Kernel replaces the rotary embedding."""
    model, batch = make("Llama")
    gpuopt.convert(plain := copy.deepcopy(model), fuse=False)
    gpuopt.convert(model)
    monkeypatch.setattr(f"{type(model).__module__}.apply_rotary_pos_emb", lambda q, k, *_: (Doubled.apply(q), k))
    assert_near(step(model, batch), step(plain, batch), loss=1e-6, gradient=2e-3)
