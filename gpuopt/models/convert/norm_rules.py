"""Finding which of gpuopt's norms a module computes, if any, by running its forward."""

import inspect
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from itertools import permutations, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from gpuopt.models.convert.layers import NormRule
from gpuopt.ops.norm.function import normalize_last, result_dtype
from gpuopt.ops.norm.reference import Form, Norm
from gpuopt.runtime.compat import tree_map_only

Tensor = torch.Tensor
_HALF, _FULL = torch.bfloat16, torch.float32
_SAME, _MIXED = ((_FULL, _FULL), (_HALF, _HALF)), ((_FULL, _HALF), (_HALF, _FULL))  # of an input and the parameters
_USUAL_EPS = (1e-5, 1e-6)  # tried on a LayerNorm that has no attribute for it


class _AutocastAsOnAGPU(TorchFunctionMode):
    """The CPU's autocast has no rule for a LayerNorm. A GPU's runs it in float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.layer_norm, torch.layer_norm) and torch.is_autocast_enabled("cpu"):
            args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _behaves(
    module: Any, width: int, rule: NormRule, dtypes: tuple[torch.dtype, ...], dims: int = 3, autocast: bool = False
) -> bool | None:
    """Whether the forward gives the rule's values and dtype, for an input and parameters of these dtypes.

    In float32 the gradients are compared too. None if it raises: it may want another shape, other dtypes or a GPU.
    """
    twin: Any = object.__new__(type(module))
    vars(twin).update({name: copy(x) if isinstance(x, list | dict | set) else x for name, x in vars(module).items()})
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=_FULL, device="cpu")
    x, twin.training = draw(2, 2048 // width + 1, width), dtypes[0] == _FULL
    drawn = {name: draw(width).to(dtypes[1]).requires_grad_() for name in (rule.weight, rule.bias) if name}
    twin._parameters.update(drawn)
    try:
        weight, bias, eps = rule.read(twin)
        x = (x + 0.5) * x.new_tensor([1, eps**0.5 or 1])[:, None, None]  # so that a mean and eps both show
        x = x.to(dtypes[0]).view(*[2, 1, 1][: dims - 2], -1, width).requires_grad_()
        with torch.autocast("cpu", _HALF, enabled=autocast), _AutocastAsOnAGPU():
            found = type(module).forward(twin, x.clone())
    except Exception:
        return None
    dtype = _FULL if autocast and rule.widens else result_dtype(x, x.dtype, weight, rule.round_first)
    expected = normalize_last(x, Form(weight, Norm(dtype, eps, rule.offset, rule.round_first, rule.centered), bias))[0]
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    # Another order of summing moves a few roundings. Rounding at another point moves a quarter of them.
    atol = 4e-6 * rule.centered  # a mean or a bias may cancel a value, and leave its error
    same = torch.isclose(found, expected, rtol=1e-5, atol=atol).float().mean().item()
    if not (same > 0.98 and torch.allclose(found, expected, rtol=0.02, atol=atol)):
        return False
    return (
        dtypes != (_FULL, _FULL) or autocast or _has_gradients_of(expected, found, [x, *drawn.values()], draw(x.shape))
    )


def _has_gradients_of(expected: Tensor, found: Tensor, leaves: list[Tensor], dy: Tensor) -> bool:
    try:
        pairs = zip(*(torch.autograd.grad(y, leaves, dy) for y in (found, expected)), strict=True)
    except RuntimeError:  # one is detached
        return False
    return all((grad - true).norm() <= 1e-3 * true.norm() + 1e-4 * dy.norm() for grad, true in pairs)


def _rms_norm_rule(behaves: Callable[..., bool | None], eps: str, weight: str) -> NormRule | None:
    for round_first, offset in ((True, 0.0), (False, 0.0), (False, 1.0)):
        rule = NormRule(eps, round_first, offset, weight=weight)
        if all(behaves(rule, pair) for pair in _SAME):
            return rule._replace(mixes_dtypes=all(behaves(rule, pair) for pair in _MIXED))
    return None


def _layer_norm_rule(behaves: Callable[..., bool | None], eps: str | float, *names: str | None) -> NormRule | None:
    """Some take images channels first, so each rank is tried. Dtypes that `F.layer_norm` refuses count for nothing."""
    plain = NormRule(eps, False, 0.0, weight=names[0], bias=names[1], centered=True)
    if not all(behaves(plain, (_FULL, _FULL), dims) for dims in (3, 2, 4, 5)):
        return None

    def holds(rule: NormRule, pairs: Iterable[tuple[torch.dtype, ...]]) -> bool:
        return all(behaves(rule, pair, autocast=on) is not False for pair in pairs for on in (False, True))

    rule = next((each for each in (plain, plain._replace(widens=True)) if holds(each, _SAME)), None)
    return rule and rule._replace(mixes_dtypes=holds(rule, _MIXED))


@torch.inference_mode(False)
@torch.enable_grad()
def find_rule(module: nn.Module) -> NormRule | None:
    """The rule by which a module is an RMSNorm or a LayerNorm, found by running its forward. Names do not tell."""
    parameters = dict(module.named_parameters())
    if len(parameters) > 2 or any(module.children()) or next(module.buffers(), None) is not None:
        return None
    shapes = [() if nn.parameter.is_lazy(each) else each.shape for each in parameters.values()]
    shape: Any = shapes[0] if shapes else getattr(module, "normalized_shape", ())
    if not isinstance(shape, tuple | list) or len(shape) != 1 or not isinstance(shape[0], int) or shape[0] <= 0:
        return None
    if len(set(shapes)) > 1 or len(inspect.signature(module.forward).parameters) != 1:
        return None
    eps = next((name for name, value in vars(module).items() if "eps" in name and isinstance(value, float)), None)
    behaves = partial(_behaves, module, shape[0])
    with torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
        if eps and len(parameters) == 1 and (rule := _rms_norm_rule(behaves, eps, *parameters)):
            return rule
        for each, names in product([eps] if eps else _USUAL_EPS, permutations([*parameters, None, None][:2])):
            if rule := _layer_norm_rule(behaves, each, *names):  # type: ignore[arg-type]
                return rule
    return None
