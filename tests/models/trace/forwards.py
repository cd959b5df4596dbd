"""A block, and forwards for it that do usual and unusual things with their values."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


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
