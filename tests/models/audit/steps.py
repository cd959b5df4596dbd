"""Small models and steps for the tests of `audit`."""

import dataclasses

import torch
from torch import nn

from gpuopt.models.audit import audit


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
