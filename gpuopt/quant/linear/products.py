"""A Linear's products outside autograd: one at a time, and all three as the check of a path's first use."""

import torch

from gpuopt.quant.dispatch import describe_paths
from gpuopt.quant.first_use import FirstUse, random_values
from gpuopt.quant.linear import passes
from gpuopt.quant.linear.spec import Gradients, Spec
from gpuopt.quant.recipe import Recipe
from gpuopt.runtime.device import Device
from gpuopt.runtime.plan import Tensors

Tensor = torch.Tensor
# Tokens, in-features and out-features. None is whole blocks or tiles, `scaled_mm` takes them all, and there are enough
# tokens for the casts that training uses.
SIZES = (2060, 400, 272)


def _problem(device: Device, where: torch.device, recipe: Recipe) -> Tensors:
    """The weight's gradient is float32, as it is under autocast."""
    (M, K, N), generator, spec = SIZES, torch.Generator().manual_seed(0), Spec(recipe, torch.bfloat16)
    shapes = {"x": (M, K), "0.weight": (N, K), "0.bias": (N,), "0.dy": (M, N)}
    tensors = {name: random_values(generator, *shape).to(where) for name, shape in shapes.items()}
    tensors["0.seed"] = torch.ones(1, dtype=torch.long, device=where)
    gradients = Gradients(((N, K),), (("x", torch.bfloat16), ("0.weight", torch.float32)))
    y, grads = passes.forward(device, (spec, ()), tensors)["0.y"], passes.backward(device, (spec, gradients), tensors)
    return {"Y": y, "dX": grads["x"], "dW": grads["0.weight"]}


device_for = FirstUse("Linears", _problem, describe_paths)


def compute_product(name: str, recipe: Recipe, a: Tensor, b: Tensor, seed: Tensor) -> Tensor:
    """a b^T in float32, as training computes the product of this name."""
    device, spec = device_for(a.device, recipe), Spec(recipe, torch.float32)
    if name == "forward":
        return passes.forward(device, (spec, ()), {"x": a, "0.weight": b})["0.y"]
    dy, other, wanted = (a, "0.weight", "x") if name == "input_grad" else (a.T, "x", "0.weight")
    gradients = Gradients(((dy.shape[1], len(b)),), ((wanted, torch.float32),))
    return passes.backward(device, (spec, gradients), {"0.dy": dy, other: b.T, "0.seed": seed})[wanted]
