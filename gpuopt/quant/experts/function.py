"""`mx_grouped_linear` and whole layers of experts: checking the arguments, sorting the rows and choosing the nodes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from gpuopt.ops.activation.function import swiglu
from gpuopt.ops.activation.reference import ACTIVATIONS
from gpuopt.quant.cast import draw_seed
from gpuopt.quant.experts import op
from gpuopt.quant.experts.paths import Route
from gpuopt.quant.experts.spec import Spec, experts_of, is_transposed, parts_of
from gpuopt.quant.recipe import Recipe, get_recipe
from gpuopt.quant.weight import QuantizedWeight
from gpuopt.runtime.autocast import autocast_dtype
from gpuopt.runtime.checks import check_companion, check_dtype, check_float_tensor
from gpuopt.runtime.compat import assert_on_device
from gpuopt.runtime.library import refuse_transforms
from gpuopt.runtime.plan import Tensors

Tensor = torch.Tensor


class Stack(NamedTuple):
    """One projection of every expert: weights [experts, out_features, in_features], and any biases."""

    name: str  # of the weights, for an error
    weight: Tensor | None  # None if it is frozen
    bias: Tensor | None = None
    quantized: QuantizedWeight | None = None

    @property
    def shape(self) -> Sequence[int]:
        if self.weight is not None or self.quantized is None:
            return self.weight.shape  # type: ignore[union-attr]
        return self.quantized.parts["codes"].shape[0], *self.quantized.shape


class Activation(NamedTuple):
    """What lies between an expert's two projections: one of gpuopt's, by name, or any function of a matrix's rows."""

    kind: str | Callable[[Tensor], Tensor]
    gated: bool


def mx_grouped_linear(
    x: Tensor, weights: Tensor, offsets: Tensor, bias: Tensor | None = None, *, recipe: str | Recipe = "mxfp8"
) -> Tensor:
    """`mx_linear` of each group of x's rows, by that group's own weight. No group's scales depend on another's rows.

    Args:
        x: Input, [rows, in_features], sorted by group.
        weights: [groups, out_features, in_features], in high precision. They are quantized afresh on every call.
        offsets: [groups], int32 or int64, on x's device: the row at which each group ends, as for `F.grouped_mm`.
            Rows after the last end give zeros, and get no gradient.
        bias: [groups, out_features], added in float32.
        recipe: As for `mx_linear`. On a GPU, "mxfp8" is "mxfp8-local", which never waits for the device. The others
            read the offsets on the host, and take one group at a time.
    """
    refuse_transforms("mx_grouped_linear")
    recipe, stack = get_recipe(recipe), Stack("weights", weights, bias)
    dtype = _check_input("x", x)
    _check_stack(stack, "x", x, x.shape[1])
    _check_integers("offsets", offsets, x, (len(weights),))
    is_sorted = (offsets.diff(prepend=offsets.new_zeros(1)) >= 0).all() & (offsets[-1] <= x.shape[0])
    assert_on_device(is_sorted, "offsets must not fall, and must lie between 0 and the number of rows of x")
    return _node(Spec(recipe, dtype), {"x": x, "ends": offsets}, stack)


def _check_input(argument: str, x: Tensor) -> torch.dtype:
    """Returns the dtype of the products."""
    check_float_tensor(argument, x)
    if x.dim() != 2:
        raise ValueError(f"{argument} must have shape [tokens, features]; got {list(x.shape)}")
    return autocast_dtype(x) or x.dtype


def _check_stack(stack: Stack, of: str, x: Tensor, features: int | None, experts: int | None = None) -> None:
    is_frozen = stack.quantized is not None and stack.quantized.format is not None
    if stack.quantized is not None and (where := next(iter(stack.quantized.parts.values())).device) != x.device:
        raise ValueError(f"{of} must be on the device of the experts, {where}; got {x.device}")
    given: list[tuple[str, Any]] = [(stack.name, stack.weight)] * (not is_frozen)
    for argument, tensor in given + [("bias", stack.bias)] * (stack.bias is not None):
        check_companion(argument, tensor, of, x)
        if autocast_dtype(x) is None and not is_frozen:
            check_dtype(argument, tensor, of, x, ", outside autocast")
    shape = stack.shape
    if len(shape) != 3 or shape[0] == 0 or shape[0] != (experts or shape[0]) or features not in (None, shape[2]):
        wanted = f"[{experts or 'groups'}, out_features, {'in_features' if features is None else features}]"
        raise ValueError(f"{stack.name} must have shape {wanted}, with a group at least; got {list(shape)}")
    if stack.bias is not None and stack.bias.shape != shape[:2]:
        raise ValueError(f"bias must have shape {list(shape[:2])} to match {stack.name}; got {list(stack.bias.shape)}")


def _check_integers(argument: str, value: Tensor, x: Tensor, shape: Sequence[int]) -> None:
    if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"{argument} must be an int32 or int64 tensor; got {getattr(value, 'dtype', type(value).__name__)}"
        )
    if value.device != x.device:
        raise ValueError(f"{argument} must be on the device of the input, {x.device}; got {value.device}")
    if value.shape != shape:
        raise ValueError(f"{argument} must have shape {list(shape)}; got {list(value.shape)}")


def _node(spec: Spec, inputs: Tensors, *stacks: Stack) -> Tensor:
    for index, (_, weight, bias, quantized) in enumerate(stacks):
        given = {f"{index}.weight": weight, f"{index}.bias": bias}
        inputs = inputs | {name: tensor for name, tensor in given.items() if tensor is not None}
        if weight is not None and is_transposed(weight, parts_of(weight.shape[1], spec.gated and index == 0)):
            spec = spec._replace(transposed=spec.transposed | 1 << index)
        if quantized is not None:
            inputs.update({f"{index}.weight.{name}": part for name, part in quantized.parts.items()})
            spec = spec._replace(format=quantized.format)
        if spec.recipe.stochastic_rounding and (torch.compiler.is_compiling() or not torch.is_inference_mode_enabled()):
            inputs[f"{index}.seed"] = draw_seed(inputs["x"].device)
    return op.run_node(spec, inputs)


def _sort(choices: Tensor, experts: int) -> Tensors:
    """The node's `order` and `ends`. Narrow keys take a radix sort fewer passes."""
    keys = (choices.clamp(-1, experts) % (experts + 1)).to(torch.uint8 if experts < 256 else torch.int32)
    keys, order = keys.flatten().sort(stable=True)
    ends = torch.searchsorted(keys, torch.arange(experts, dtype=keys.dtype, device=keys.device), right=True)
    return {"order": order.view(choices.shape), "ends": ends}


def is_one_node(activation: Activation, has_bias: bool, has_finish: bool) -> bool:
    """Otherwise each projection is a node, and PyTorch runs what lies between them."""
    return isinstance(activation.kind, str) and not (has_bias or has_finish)


def run_experts(
    arguments: tuple[Tensor, Tensor, Tensor],
    first: Stack,
    activation: Activation,
    second: Stack,
    recipe: Recipe,
    finish: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """For each token, the weighted sum of its experts' outputs, in its own dtype.

    Args:
        arguments: The tokens, and the number and the weight of each one's experts. A number that is no expert's adds
            nothing.
        finish: Takes the rows of the experts' outputs and the expert of each, and returns the rows to be weighed.
    """
    refuse_transforms("MXExperts")
    x, choices, weights = arguments
    dtype = _check_input("hidden_states", x)
    _check_stack(first, "hidden_states", x, x.shape[1])
    experts, kind = first.shape[0], activation.kind
    _check_stack(second, "hidden_states", x, first.shape[1] // (1 + activation.gated), experts)
    check_companion("top_k_weights", weights, "hidden_states", x)
    if weights.dim() != 2 or weights.shape[0] != x.shape[0]:
        raise ValueError(f"top_k_weights must have shape [{x.shape[0]}, top_k]; got {list(weights.shape)}")
    _check_integers("top_k_index", choices, x, weights.shape)

    rows = _sort(choices, experts)
    order, spec = rows["order"].flatten(), Spec(recipe, dtype)
    gains, summing = weights.flatten().gather(0, order), spec._replace(sums=x.dtype)
    if isinstance(kind, str) and is_one_node(activation, first.bias is not None, finish is not None):
        whole = summing._replace(gathers=True, activation=kind, gated=activation.gated)
        return _node(whole, {"x": x, **rows, "gains": gains}, first, second)
    hidden = activated(_node(spec._replace(gathers=True), {"x": x, **rows}, first), activation)
    if finish is not None:
        numbers = experts_of(rows["ends"], order.shape[0])
        outputs = finish(_node(spec, {"x": hidden, **rows}, second), numbers.clamp(max=experts - 1))
        weighed = torch.where(numbers[:, None] < experts, outputs * gains[:, None], 0.0)
        return weighed[order.argsort().view(choices.shape)].sum(1).to(x.dtype)
    y = _node(summing, {"x": (hidden * gains[:, None]).to(dtype), **rows}, second._replace(bias=None))
    if second.bias is None:
        return y
    shares = torch.where(choices[..., None] == torch.arange(experts, device=x.device), weights[..., None], 0.0)
    return y + (shares.sum(1).to(second.bias.dtype) @ second.bias).to(y.dtype)


def activated(both: Tensor, activation: Activation) -> Tensor:
    kind, gated = activation
    if not isinstance(kind, str):
        return kind(both)
    return swiglu(*both.chunk(2, 1), activation=kind) if gated else ACTIVATIONS[kind][0](both)


def quantize_stack(route: Route, weight: Tensor, recipe: Recipe, gated: bool) -> QuantizedWeight:
    """Both copies of a stack's weights. `gated` says that it is the first of one gated node."""
    _, out_features, in_features = weight.shape
    parts = route.backend.quantize(route.device, (recipe, parts_of(out_features, gated)), {"weight": weight.detach()})
    return QuantizedWeight(parts, (out_features, in_features))
