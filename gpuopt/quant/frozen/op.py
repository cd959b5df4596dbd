"""The frozen Linear's op and its backward, and the op that decodes its weight.

Short inputs meet the codes directly. Otherwise the weight is decoded once, for an ordinary matmul, and dropped. QuIP#
rotates the input before the product and the result after it. Backward is the same with the two sides exchanged.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from gpuopt.ops.activation.op import sum_columns
from gpuopt.ops.matmul import multiply
from gpuopt.quant.frozen.layout import PACKINGS, Packed, Packing
from gpuopt.quant.frozen.quip.precision import full_precision
from gpuopt.quant.frozen.quip.rotation import unrotate
from gpuopt.runtime.autograd import Outputs, define_backward, define_forward
from gpuopt.runtime.device import Device, backend_of, describe
from gpuopt.runtime.library import define_op
from gpuopt.runtime.memory import as_matrix, empty

Tensor = torch.Tensor
backend = backend_of(__package__)


def readable(parts: Sequence[Tensor | None]) -> Packed:
    """Kernels read whole words. Only a tensor that was assigned from elsewhere needs the copy."""
    return Packed._make(
        [
            part.clone(memory_format=torch.contiguous_format)
            if part is not None and ((part.data_ptr() | int(part.storage_offset())) % 16 or not part.is_contiguous())
            else part
            for part in parts
        ]
    )


def unpacked(device: Device, packing: Packing, packed: Packed, dtype: torch.dtype) -> Tensor:
    values = empty(packed.codes, packing.padded_shape(packed.codes), dtype)
    backend(device).unpack(device, packing, packed, values)
    return values


def _product(
    device: Device, x: Tensor, packing: Packing, packed: Packed, out: Tensor, bias: Tensor | None, backward: bool
) -> None:
    if not backward and device.has_kernels and backend(device).decodes_in_registers(device, x, packing, out):
        backend(device).multiply(device, x, packing, packed, out, bias)
        return
    values = unpacked(device, packing, packed, x.dtype)
    values = values[:, : out.shape[-1]] if backward else values[:, : x.shape[-1]].t()
    multiply(device, as_matrix(x), values, out, bias, factors=(None, packed.factor_value))


def _transform(x: Tensor, packing: Packing, packed: Packed, out: Tensor, bias: Tensor | None, backward: bool) -> None:
    """Write x W^T plus the bias, or backward x W."""
    device = describe(x.device)
    if not packing.is_rotated:
        _product(device, x, packing, packed, out, bias, backward)
        return
    step = -1 if backward else 1
    (before, after), (far, near) = packed.rotations[::step], packing.padded_shape(packed.codes)[::step]
    x = as_matrix(x)
    rotated, product = empty(x, (len(x), near), x.dtype), empty(x, (len(x), far), x.dtype)
    backend(device).rotate(device, x, before, rotated)
    _product(device, rotated, packing, packed, product, None, backward)
    backend(device).unrotate(device, product, after, out, bias)


def _allocate(x: Tensor, *arguments: Any) -> Outputs:
    return (empty(x, (*x.shape[:-1], arguments[-1]), x.dtype),)


def _run(
    x: Tensor,
    bias: Tensor | None,
    codes: Tensor,
    scales: Tensor | None,
    factor: Tensor | None,
    residual: Tensor | None,
    table: Tensor | None,
    in_signs: Tensor | None,
    in_mixer: Tensor | None,
    out_signs: Tensor | None,
    out_mixer: Tensor | None,
    format: str,
    out_features: int,
) -> Outputs:
    outputs = _allocate(x, out_features)
    packed = readable((codes, scales, factor, residual, table, in_signs, in_mixer, out_signs, out_mixer))
    _transform(x, PACKINGS[format], packed, outputs[0], bias, backward=False)
    return outputs


def _allocate_backward(dy: Tensor, *arguments: Any) -> Outputs:
    in_features, x_grad, bias_dtype = arguments[-3:]
    dx = empty(dy, (*dy.shape[:-1], in_features), dy.dtype) if x_grad else None
    return dx, None if bias_dtype is None else empty(dy, (dy.shape[-1],), bias_dtype)


def _run_backward(
    dy: Tensor, parts: list[Tensor | None], format: str, in_features: int, x_grad: bool, bias_dtype: torch.dtype | None
) -> Outputs:
    dx, dbias = grads = _allocate_backward(dy, in_features, x_grad, bias_dtype)
    if dx is not None:
        _transform(as_matrix(dy), PACKINGS[format], readable(parts), dx, None, backward=True)
    if dbias is not None:
        sum_columns(describe(dy.device), as_matrix(dy), dbias)
    return grads


def _save(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    x, bias, *parts, format, _ = inputs
    ctx.save_for_backward(*parts)
    ctx.options = format, x.shape[-1], ctx.needs_input_grad[0], bias.dtype if ctx.needs_input_grad[1] else None


def _gradients(ctx: Any, dy: Tensor) -> Outputs:
    return _backward(dy, list(ctx.saved_tensors), *ctx.options)


def _allocate_weight(parts: list[Tensor | None], format: str, shape: list[int], dtype: torch.dtype) -> Tensor:
    return Packed._make(parts).codes.new_empty(shape, dtype=dtype)


def _run_weight(parts: list[Tensor | None], format: str, shape: list[int], dtype: torch.dtype) -> Tensor:
    packing, packed = PACKINGS[format], readable(parts)
    values = unpacked(describe(packed.codes.device), packing, packed, torch.float32)
    if packing.is_rotated:
        with full_precision(values):
            values = unrotate(unrotate(values.T, packed.rotations[1]).T, packed.rotations[0])
    if packed.factor_value is not None:
        values *= packed.factor_value
    return _allocate_weight(parts, format, shape, dtype).copy_(values[:, : shape[1]])


_backward = define_backward("frozen_linear", 1, _run_backward, _allocate_backward)
linear = define_forward("frozen_linear", 1, _run, _allocate, _save, _gradients)
weight = define_op("frozen_weight", 1, _run_weight, _allocate_weight)


@register_flop_formula(torch.ops.gpuopt.frozen_linear)
def _forward_flops(x: torch.Size, *arguments: Any, **_: Any) -> int:
    return 2 * math.prod(x) * arguments[-1]


@register_flop_formula(torch.ops.gpuopt.frozen_linear_backward)
def _backward_flops(dy: torch.Size, *arguments: Any, **_: Any) -> int:
    return 2 * math.prod(dy) * arguments[-3] * arguments[-2]
