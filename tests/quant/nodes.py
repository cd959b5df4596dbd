"""Fused nodes, and the same layers called one by one."""

import torch
from torch import nn

import gpuopt
from gpuopt.nn.fusion import fuse
from gpuopt.quant.linear.function import try_fused
from gpuopt.quant.linear.node import Residual
from tests.oracle import seeded
from tests.watch import Recorder


class Node(nn.Module):
    """Projections of one input, or an MLP. It fails if its layers do not fuse."""

    def __init__(self, recipe, activation=None, norm=None, widths=(96, 40, 72), features=80, bias=True):
        super().__init__()
        sizes = [(features, width) for width in widths] + ([(widths[0], 48)] if activation else [])
        self.layers = nn.ModuleList(
            gpuopt.MXLinear(*size, bias and i != 1, recipe=recipe) for i, size in enumerate(sizes)
        )
        self.norm, self.activation = None if norm is None else gpuopt.RMSNorm(features, **norm), activation
        if self.norm is not None and self.norm.weight is not None:
            nn.init.normal_(self.norm.weight, 1, 0.3)

    def forward(self, x):
        return tuple(fuse(x, self.norm, list(self.layers), self.activation)[1])

    def one_by_one(self, x):
        x = x if self.norm is None else self.norm(x)
        if self.activation is None:
            return tuple(layer(x) for layer in self.layers)
        inner = [layer(x) for layer in self.layers[:-1]]
        up = inner[1] if len(inner) == 2 else torch.ones_like(inner[0])
        return (self.layers[-1](gpuopt.swiglu(inner[0], up, activation=self.activation)),)


class Block(nn.Module):
    """A norm with its residual sums. Its input is x and the addend, stacked."""

    def __init__(self, recipe, norm, use, summed, features=80, hidden=72, bias=True):
        super().__init__()
        self.norm, self.use, self.summed = norm(features), use, summed
        self.mlp = gpuopt.MXMLP(features, hidden, bias, recipe=recipe)
        for parameter in self.norm.parameters():
            nn.init.normal_(parameter, 1, 0.3)

    def forward(self, pair):
        residual = Residual(self.use, pair[1] if self.summed else None)
        layers = [layer._projection() for layer in self.mlp.children()]
        return tuple(try_fused(pair[0], layers, "silu", self.norm._fused_form(pair[0]), residual))

    def one_by_one(self, pair):
        total = pair[0] + pair[1] if self.summed else pair[0]
        y = self.mlp(self.norm(total))
        return (total + y if self.use == "added" else y, total)[: 1 + (self.summed or self.use == "passed")]


KINDS = {
    "projections": {},
    "norm, projections": {"norm": {"round_before_weight": True}},
    "norm, gated": {"norm": {"weight_offset": 1.0}, "activation": "silu", "widths": (72, 72)},
    "plain": {"activation": "gelu", "widths": (104,)},
}


def step(node, forward, x, used=slice(None)):
    """The outputs, and the gradients of x and of every parameter."""
    node.zero_grad()
    x = x.detach().requires_grad_(x.requires_grad)
    with seeded(x.device):
        outputs = forward(x)
    generator = torch.Generator().manual_seed(2)
    dys = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
    pairs = [(y, dy) for y, dy in zip(outputs[used], dys[used], strict=True) if y.requires_grad]
    torch.autograd.backward(*zip(*pairs, strict=True))
    return [*(y.detach() for y in outputs), x.grad, *(parameter.grad for parameter in node.parameters())]


def leaf(device, *shape, dtype=torch.bfloat16):
    return (torch.randn(shape) * torch.rand(*shape[:-1], 1).add(0.1)).to(device, dtype).requires_grad_()


def assert_same(found, expected, bits=True):
    """Bit for bit, or nearly: kernels with other tiles sum in another order, which can move a rounding to FP8."""
    for index, (actual, true) in enumerate(zip(found, expected, strict=True)):
        assert (actual is None) == (true is None), index
        if bits or actual is None:
            torch.testing.assert_close(actual, true, rtol=0, atol=0, equal_nan=True, msg=lambda m, i=index: f"{i}: {m}")
            continue
        assert (actual.dtype, actual.shape) == (true.dtype, true.shape), index
        error, true = actual.double() - true.double(), true.double()
        assert error.norm() <= 2e-3 * true.norm(), (index, error.norm() / true.norm())
        for dim in range(true.dim() if true.dim() > 1 else 0):
            assert (error.norm(dim=dim) <= 0.03 * true.norm(dim=dim)).all(), (index, dim)


def assert_opcheck(work):
    """Of the calls that a forward and its backward make."""
    with Recorder() as recorder:
        work()
    (forward, (tensors, *spec)), (backward, (saved, *options)) = recorder.own_calls
    torch.library.opcheck(forward, ([t.detach().requires_grad_(t.requires_grad) for t in tensors], *spec))
    torch.library.opcheck(backward, ([tensor.detach() for tensor in saved], *options))
