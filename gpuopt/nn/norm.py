"""`RMSNorm` and `LayerNorm`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from gpuopt.nn.deferred.source import fits
from gpuopt.nn.deferred.value import Deferred
from gpuopt.ops.norm.function import DEFAULT_EPS, check_options, layer_norm, result_dtype, rms_norm
from gpuopt.ops.norm.reference import Form, Norm


class FusableNorm(nn.Module):
    @property
    def _norm_name(self) -> str:
        """What a report calls it."""
        return "LayerNorm" if isinstance(self, nn.LayerNorm) else "RMSNorm"

    def _fused_form(self, x: torch.Tensor) -> Form | None:
        """The parameters and the options with which a fused node does the same to x, if it can."""
        raise NotImplementedError

    def _normalize(self, x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _is_stock(self) -> bool:
        """Whether its class has gpuopt's own forward."""
        return type(self).forward is RMSNorm.forward or type(self).forward is LayerNorm.forward

    def _forward(self, x: Any) -> Any:
        if not isinstance(x, Deferred):
            return self._normalize(x)
        form = self._fused_form(x) if x.is_open() and self._is_stock() else None  # type: ignore[arg-type]
        result = x.normalize(form) if fits(x, form) else None
        return self._normalize(x.realize()) if result is None else result


class RMSNorm(FusableNorm, nn.RMSNorm):
    """An `nn.RMSNorm` whose forward is one kernel, and saves only its input and one float32 for each row.

    Args:
        round_before_weight: Round the normalized values to the input's dtype and then multiply, as Llama does.
        weight_offset: Multiply by `weight_offset + weight`; Gemma uses 1. The weight starts at `1 - weight_offset`.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        round_before_weight: bool = False,
        weight_offset: float = 0.0,
    ) -> None:
        check_options(eps, round_before_weight, weight_offset, elementwise_affine)
        self.round_before_weight, self.weight_offset = round_before_weight, weight_offset  # initialisation reads them
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._forward(x)

    def _normalize(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(
            x,
            self.normalized_shape,
            self.weight,
            self.eps,
            round_before_weight=self.round_before_weight,
            weight_offset=self.weight_offset,
        )

    def _fused_form(self, x: torch.Tensor) -> Form | None:
        if tuple(self.normalized_shape) != tuple(x.shape[-1:]):
            return None
        dtype = result_dtype(x, x.dtype, self.weight, self.round_before_weight)
        eps = DEFAULT_EPS if self.eps is None else float(self.eps)
        return Form(self.weight, Norm(dtype, eps, float(self.weight_offset), self.round_before_weight))

    def extra_repr(self) -> str:
        options = {"round_before_weight": self.round_before_weight, "weight_offset": self.weight_offset}
        return ", ".join([super().extra_repr(), *(f"{name}={value}" for name, value in options.items() if value)])


class LayerNorm(FusableNorm, nn.LayerNorm):
    """An `nn.LayerNorm` whose forward is one kernel, and saves only its input and two float32 for each row."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._forward(input)

    def _normalize(self, x: torch.Tensor) -> torch.Tensor:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)

    def _fused_form(self, x: torch.Tensor) -> Form | None:
        if tuple(self.normalized_shape) != tuple(x.shape[-1:]):
            return None
        dtype = result_dtype(x, x.dtype, self.weight, False, centered=True)
        return Form(self.weight, Norm(dtype, float(self.eps), 0.0, False, centered=True), self.bias)
