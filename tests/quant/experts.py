"""Problems for the experts' node, and what its results should be, from one dense Linear for each expert."""

import torch

import gpuopt
from gpuopt.ops.activation.reference import ACTIVATIONS
from tests.oracle import problem, seeded


def grouped_problem(device, sizes, in_features=96, out_features=48, dtype=torch.bfloat16, rest=0):
    """X, the weights, the offsets, the bias and dY. Each group has a size of its own, so a misplaced scale shows."""
    parts = [problem(device, size, in_features, out_features, dtype) for size in (*sizes, rest)]
    parts = [[tensor * 2.0 ** (number % 3 - 2) for tensor in part] for number, part in enumerate(parts)]
    x, weights, bias, dy = zip(*parts, strict=True)
    offsets = torch.tensor(sizes, device=device).cumsum(0)
    return torch.cat(x), torch.stack(weights[:-1]), offsets, torch.stack(bias[:-1]), torch.cat(dy)


def run_grouped(x, weights, offsets, bias, dy, recipe, linear=gpuopt.mx_grouped_linear):
    """Y and the gradients of X, the weights and the bias."""
    x, weights, bias = leaves = [
        each if each is None else each.detach().requires_grad_() for each in (x, weights, bias)
    ]
    with seeded(x.device):
        y = linear(x, weights, offsets, bias, recipe=recipe)
        y.backward(dy)
    return y.detach(), *(None if leaf is None else leaf.grad for leaf in leaves)


def routed(device, tokens, features, experts, top_k=2, dtype=torch.bfloat16):
    """The arguments of a layer of experts, and dY. The last expert is idle, and some choices are of none."""
    choices = torch.rand(tokens, experts + 1).argsort(1)[:, :top_k]
    choices = choices.masked_fill(choices == experts - 1, -1).to(device)
    x, _, _, dy = problem(device, tokens, features, features, dtype)
    return x, choices, (torch.rand(tokens, top_k) + 0.1).to(device, dtype), dy


def step(layer, x, choices, weights, dy, parameters=None):
    """Y and every gradient, by name."""
    inputs = {"x": x.detach().requires_grad_(), "weights": weights.detach().requires_grad_()}
    leaves = inputs | {
        name: each for name, each in (parameters or dict(layer.named_parameters())).items() if each.requires_grad
    }
    with seeded(x.device):
        y = layer(inputs["x"], choices, inputs["weights"])
        return {"y": y.detach(), **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))}


def one_by_one(layer, linear):
    """A function of the layer's arguments and parameters that calls `linear(x, weight, bias)` for each expert."""

    def call(x, choices, weights):
        total = torch.zeros_like(x, dtype=torch.float32)
        first, down = (getattr(layer, name) for name in layer._weight_names())
        biases = [layer._bias(name) for name in layer._weight_names()]
        for number in range(layer.num_experts):
            tokens, slots = torch.where(choices == number)
            gains = weights[tokens, slots, None].float()
            both = linear(x[tokens], first[number], biases[0][number] if layer.has_bias else None).float()
            gate, up = both.chunk(2, 1) if layer.has_gate else (both, 1.0)
            rows = linear((ACTIVATIONS[layer.activation][0](gate) * up * gains).to(x.dtype), down[number], None)
            total = total.index_add(0, tokens, rows + gains * biases[1][number] if layer.has_bias else rows.float())
        return total.to(x.dtype)

    return call
