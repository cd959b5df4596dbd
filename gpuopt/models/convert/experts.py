"""The patches that give transformers' experts gpuopt's node."""

from collections.abc import Callable
from typing import Any

import torch

from gpuopt.models import hf
from gpuopt.models.convert.patching import Patch, on_revert, patch
from gpuopt.models.discover import activation_of
from gpuopt.nn.deferred.value import resolve
from gpuopt.nn.experts import Experts
from gpuopt.nn.frozen_experts import FrozenExperts
from gpuopt.nn.observers import has_own_forward
from gpuopt.quant.experts.function import Activation
from gpuopt.quant.recipe import Recipe, quantizes_none
from gpuopt.runtime.autocast import autocast_dtype
from gpuopt.runtime.compat import has_hooks

Tensor = torch.Tensor
_IMPLEMENTATION = "gpuopt.convert"


def activation_between(experts: Any) -> Activation:
    """What lies between the projections of any experts. By name, if it is gpuopt's and nothing watches it."""
    if not hf.has_experts_flags(experts):
        return experts._activation()
    if experts.has_gate and not hf.has_default_gate(experts):
        return Activation(experts._apply_gate, True)
    function = experts.act_fn
    is_watched = isinstance(function, torch.nn.Module) and (has_hooks(function) or has_own_forward(function))
    kind = None if is_watched else activation_of(function)
    return Activation(kind or (experts._apply_gate if experts.has_gate else function), experts.has_gate)


def finish_of(experts: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    return experts._apply_post_expert_norm if getattr(experts, "has_post_expert_norm", False) else None


class _OwnConfig:
    """A configuration, which many modules share, as one module's original forward is to see it.

    Expert parallelism keeps that forward, and calls it whatever the module's class has become. It then finds ours.
    """

    _experts_implementation = _IMPLEMENTATION

    def __init__(self, config: Any) -> None:
        self.config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "config"), name)


def _implementation(experts: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(experts, ExpertsPatch):
        raise ValueError(f"experts_implementation must not be {_IMPLEMENTATION!r}; call gpuopt.convert on the model")
    return ExpertsPatch.forward(experts, *args, **kwargs)


class ExpertsPatch(Patch, Experts):
    down_proj: Tensor
    _least_tokens = 0  # for each expert, on average. A call that has fewer runs as if nothing was converted

    @property
    def config(self) -> Any:
        return _OwnConfig(vars(self)["config"]) if "forward" in vars(self) else vars(self)["config"]

    @config.setter
    def config(self, config: Any) -> None:
        vars(self)["config"] = config

    @Experts.recipe.setter  # type: ignore[attr-defined, untyped-decorator]
    def recipe(self, recipe: str | Recipe) -> None:
        """A recipe that is assigned holds for every call."""
        Experts.recipe.fset(self, recipe)  # type: ignore[attr-defined]
        self._least_tokens = 0

    def _register(self) -> None:
        hf.experts_interface(self)[_IMPLEMENTATION] = _implementation

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def _activation(self) -> Activation:
        return activation_between(self)

    def _finish(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        return finish_of(self)

    def _precision(self) -> torch.dtype:
        return self.down_proj.dtype

    def _is_unquantized(self, rows: int) -> bool:
        return quantizes_none(self._recipe) or rows < self._least_tokens * self.down_proj.shape[0]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        arguments = resolve((hidden_states, top_k_index, top_k_weights))
        if not self._is_unquantized(arguments[1].numel()):
            x = arguments[0]  # which transformers brings to the weights' dtype, and back
            return self._mix(x if autocast_dtype(x) else x.to(self._precision()), *arguments[1:]).to(x.dtype)
        if "forward" not in vars(self):
            return self._original.forward(self, *arguments)
        eager = self._original.forward.__wrapped__  # type: ignore[attr-defined]
        return hf.experts_interface(self).get_interface(vars(self)["config"]._experts_implementation, eager)(
            self, *arguments
        )

    def _path(self) -> str:
        return super()._path() + f", from {self._least_tokens} tokens an expert" * bool(self._least_tokens)

    def extra_repr(self) -> str:
        return self._arithmetic()


class FrozenExpertsPatch(ExpertsPatch, FrozenExperts):
    def _precision(self) -> torch.dtype:
        return self._dtype

    def _is_unquantized(self, rows: int) -> bool:
        return False


def _forget_recipe(experts: Any) -> None:
    del experts._recipe


def convert_experts(experts: Any, recipe: Recipe) -> None:
    """Of transformers, or frozen."""
    if isinstance(experts, FrozenExperts):
        on_revert(experts, _forget_recipe)
    else:
        patch(experts, ExpertsPatch, _recipe=recipe, _least_tokens=0)
        experts._register()
    experts.recipe = recipe
