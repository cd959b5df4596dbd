"""Small models of plain PyTorch."""

import torch
from torch import nn

from tests.quant.nodes import step


def block():
    return nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32), nn.Dropout(0.2))


def stack(depth=3):
    return nn.Sequential(nn.Linear(16, 32), *(block() for _ in range(depth)), nn.RMSNorm(32), nn.Linear(32, 8))


def run(model, x, forward=None):
    return step(model, lambda x: ((forward or model)(x),), x)


def saved_elements(model, *args, **kwargs):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        model(*args, **kwargs)
    return sum(sizes)
