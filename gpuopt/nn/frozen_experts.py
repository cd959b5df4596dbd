"""What `freeze` and `load` turn experts into."""

import math
from functools import partial
from typing import Any

import torch

from gpuopt.nn.experts import Experts, MXExperts
from gpuopt.nn.frozen import Frozen
from gpuopt.quant.experts.frozen import decode
from gpuopt.quant.experts.function import Stack
from gpuopt.quant.recipe import HIGH_PRECISION, quantizes_none
from gpuopt.quant.weight import FROZEN_PARTS, QuantizedWeight
from gpuopt.runtime.plan import Tensors

Tensor = torch.Tensor


class FrozenExperts(Frozen, Experts):
    """A stack's parts are buffers named after it, such as `down_proj_codes`. With no recipe it is weight-only."""

    _shapes: dict[str, tuple[int, int, int]]  # of each stack: its experts, out_features and in_features
    _decoded = ("gate_up_proj", "up_proj", "down_proj")
    _recipe = HIGH_PRECISION

    def _parts(self, name: str) -> Tensors:
        parts: Any = {part: self._buffers.get(f"{name}_{part}") for part in FROZEN_PARTS}
        return {part: tensor for part, tensor in parts.items() if tensor is not None}

    def _codes(self) -> Tensor:
        return self._parts("down_proj")["codes"]

    def _count_weights(self) -> int:
        return sum(map(math.prod, self._shapes.values()))

    def _stack(self, name: str) -> Stack:
        return Stack(
            name, None, self._bias(name), QuantizedWeight(self._parts(name), self._shapes[name][1:], self.format)
        )

    def _weight(self, name: str) -> Tensor:
        """As it was stored."""
        if name not in self._shapes:
            raise AttributeError(name)
        experts, rows, columns = self._shapes[name]

        def decoded(dtype: torch.dtype) -> Tensor:
            values = decode(self._parts(name), self.format, columns, dtype)
            return (values.mT if self.is_transposed else values).contiguous()

        return self._read_only((experts, columns, rows) if self.is_transposed else self._shapes[name], decoded)

    gate_up_proj, up_proj, down_proj = (
        property(partial(lambda name, self: self._weight(name), name)) for name in _decoded
    )

    def _path(self) -> str:
        if not quantizes_none(self.recipe):
            return super()._path()
        return "weight-only" + ", one expert at a time unless it is bfloat16" * (self._dtype != torch.bfloat16)

    def _arithmetic(self) -> str:
        return f"format={self.format}, {super()._arithmetic()}"


class FrozenMXExperts(FrozenExperts, MXExperts):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("frozen experts cannot be built; make them from an MXExperts with gpuopt.freeze or gpuopt.load")
