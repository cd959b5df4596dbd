"""A small stack of blocks, and the ways that a model may call them."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(6, 10), nn.Linear(6, 10), nn.Linear(10, 6)
        self.dropout = nn.Dropout()

    def forward(self, x, notes=None):
        if notes is not None:
            x = x + sum(notes)
            notes.append(x)
        return x + self.down(input=self.dropout(self.gate(x).tanh() * self.up(x)))


def chained(model, x):
    for block in model.blocks:
        x = block(x)
    return x


def looped(model, x):
    return chained(model, chained(model, x))


def backwards_in_place(model, x):
    for block in reversed(model.blocks):
        x = block(x.mul_(0.5))
    return x


def dense(model, x):
    outputs = [x]
    for block in model.blocks:
        outputs.append(block(sum(outputs)))
    return outputs[-1]


def cached(model, x):
    notes = []
    for block in model.blocks:
        x = block(x, notes)
    assert len(notes) == len(model.blocks)
    return x


def checked(model, x):
    notes = []
    for count, block in enumerate(model.blocks):
        assert len(notes) == count
        x = block(x, notes)
    return x


def recurrent(model, x):
    x = chained(model, x + model.state)
    model.state.copy_(x.mean((0, 1)))
    return x


def routed(model, x):
    for index, block in enumerate(model.blocks):
        x = block(x) if index % 2 == len(x) % 2 else x
    return x


ROUTES = [chained, looped, backwards_in_place, dense, cached, checked, recurrent, routed]


class Net(nn.Module):
    def __init__(self, route=chained, depth=4):
        super().__init__()
        self.route, self.calls = route, 0
        self.ends, self.blocks = nn.Linear(6, 6), nn.ModuleList(Block() for _ in range(depth))
        self.register_buffer("state", torch.zeros(6))

    def forward(self, x):
        self.calls += 1
        return self.ends(self.route(self, self.ends(x.relu_())))
