"""`MXExperts`, and what it shares with the experts of transformers once they are converted."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gpuopt.nn.recipe import WithRecipe
from gpuopt.ops.activation.reference import ACTIVATIONS
from gpuopt.quant.experts.function import Activation, Stack, is_one_node, quantize_stack, run_experts
from gpuopt.quant.experts.paths import Route, choose_route, describe_route
from gpuopt.quant.recipe import Recipe, get_recipe, quantizes_none
from gpuopt.quant.weight import QuantizedWeight
from gpuopt.runtime.checks import check_choice, check_flag
from gpuopt.runtime.device import Device

Tensor = torch.Tensor


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def stacked_weight(experts: Any, name: str) -> Tensor:
    """As [experts, out_features, in_features]."""
    weight = getattr(experts, name)
    return weight.mT if experts.is_transposed else weight


def route_of(experts: Any, recipe: Recipe) -> Route:
    """That of a call in the weights' dtype, or under autocast if that is float32."""
    first, second = [getattr(experts, name) for name in weight_names(experts)]
    dtype = torch.float16 if first.dtype == torch.float16 else torch.bfloat16
    return choose_route(first.device, recipe, [first.shape, second.shape], dtype, experts.has_bias)


class Experts(WithRecipe):
    """Two stacks of weights, with the names and flags of transformers' experts."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool  # the weights are [experts, in_features, out_features]

    def _activation(self) -> Activation:
        raise NotImplementedError

    def _finish(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        """As `run_experts` takes it."""
        return None

    def _weight_names(self) -> tuple[str, str]:
        return weight_names(self)

    def _bias(self, name: str) -> Tensor | None:
        return getattr(self, f"{name}_bias") if self.has_bias else None

    def _stack(self, name: str) -> Stack:
        fits = self._copies is not None and self._copies.purpose == self._purpose()
        return Stack(name, stacked_weight(self, name), self._bias(name), self._kept(name) if fits else None)

    def _purpose(self) -> object:
        return self._is_one_node()  # which a hook on the activation changes

    def _is_one_node(self) -> bool:
        return is_one_node(self._activation(), self.has_bias, self._finish() is not None)

    def _quantize(self, name: str) -> QuantizedWeight | None:
        if getattr(self, name).dim() != 3:
            return None
        gated = name == "gate_up_proj" and self._is_one_node()
        return quantize_stack(route_of(self, self.recipe), stacked_weight(self, name), self._recipe, gated)

    def _mix(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        first, second = [self._stack(name) for name in self._weight_names()]
        arguments = hidden_states, top_k_index, top_k_weights
        return run_experts(arguments, first, self._activation(), second, self.recipe, self._finish())

    def _gpu(self) -> Device:
        return route_of(self, self.recipe).device

    def _path(self) -> str:
        route, apart = route_of(self, self.recipe), "" if self._is_one_node() else ", a node for each projection"
        if route.is_grouped:
            return describe_route(route.device, self.recipe) + apart
        is_slow = route.device.has_kernels and not quantizes_none(self.recipe)
        advice = " ('mxfp8' is grouped)" * (self.recipe != Recipe())
        return super()._path() + f", one expert at a time, which is slow{advice}" * is_slow


class MXExperts(Experts):
    """The experts of a mixture, each an `MXMLP`. A call gives each token the weighted sum of its experts' outputs.

    The parameters are named and shaped as in transformers: `gate_up_proj` [experts, 2 * hidden_features, features],
    with gate first, or ungated `up_proj`; `down_proj` [experts, features, hidden_features]; and a `_bias` of each.

    Args:
        activation: "silu", "gelu", "gelu-tanh" or "relu".
        recipe: As for `mx_grouped_linear`.
    """

    is_transposed = False

    def __init__(
        self,
        num_experts: int,
        features: int,
        hidden_features: int,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        gated: bool = True,
        activation: str = "silu",
        recipe: str | Recipe = "mxfp8",
    ) -> None:
        sizes = ("num_experts", num_experts, 1), ("features", features, 0), ("hidden_features", hidden_features, 0)
        for argument, size, least in sizes:
            if not isinstance(size, int) or size < least:
                raise ValueError(f"{argument} must be an integer, {least} or more; got {size!r}")
        check_flag("bias", bias)
        check_flag("gated", gated)
        check_choice("activation", activation, ACTIVATIONS)
        recipe = get_recipe(recipe)
        super().__init__()
        self.num_experts, self.features, self.hidden_features = num_experts, features, hidden_features
        self.has_gate, self.has_bias, self.activation, self.recipe = gated, bias, activation, recipe
        shapes = ((1 + gated) * hidden_features, features), (features, hidden_features)
        for name, shape in zip(self._weight_names(), shapes, strict=True):
            for key, dims in [(name, shape)] + [(f"{name}_bias", shape[:1])] * bias:
                self.register_parameter(key, nn.Parameter(torch.empty(num_experts, *dims, device=device, dtype=dtype)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw each expert's parameters as `nn.Linear` does."""
        for name, parameter in self.named_parameters(recurse=False):
            bound = max(self.hidden_features if name.startswith("down") else self.features, 1) ** -0.5
            nn.init.uniform_(parameter, -bound, bound)

    def _activation(self) -> Activation:
        return Activation(self.activation, self.has_gate)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes [tokens, features], and the [tokens, top_k] numbers and weights of each token's experts.

        A number that is no expert's adds nothing, as for a padding token or an expert on another device.
        """
        return self._mix(hidden_states, top_k_index, top_k_weights)

    def extra_repr(self) -> str:
        sizes = f"num_experts={self.num_experts}, features={self.features}, hidden_features={self.hidden_features}"
        options = f"bias={self.has_bias}, gated={self.has_gate}, activation={self.activation!r}"
        return f"{sizes}, {options}, {self._arithmetic()}"
