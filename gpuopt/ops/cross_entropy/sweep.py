"""One pass over the tokens. Each chunk's logits are made, turned into their gradient in place, and multiplied back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gpuopt.ops.cross_entropy.config import SweepConfig, choose_sweep
from gpuopt.ops.cross_entropy.reference import Loss
from gpuopt.ops.matmul import multiply
from gpuopt.runtime.device import Device, backend_of, describe
from gpuopt.runtime.memory import empty, round_up

Tensor = torch.Tensor
backend = backend_of(__package__)
_SLAB = 2**25  # elements of a product that wait at once to be added


class Gradients(NamedTuple):
    """Those that are wanted. The last two have a row for each of the `padded` classes."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def padded(classes: int) -> int:
    """The width of the logits. Wide accesses, and every fast matmul, need aligned rows."""
    return round_up(classes, 16)


def _with_rows(tensor: Tensor, rows: int) -> Tensor:
    """The tensor with zeros appended, and in a layout that each chunk's matmuls need not copy."""
    if rows == len(tensor) and 1 in tensor.stride():
        return tensor
    copy = empty(tensor, (rows, *tensor.shape[1:]), tensor.dtype)
    copy[: len(tensor)], copy[len(tensor) :] = tensor, 0.0
    return copy


def _write_product(device: Device, cublas: bool, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
    if not cublas or a.numel() == 0 or b.numel() == 0:
        multiply(device, a, b, out, bias)
    elif bias is not None:
        torch.addmm(bias, a, b, out=out)
    elif out.dtype == a.dtype:
        torch.mm(a, b, out=out)
    else:
        torch.mm(a, b, out.dtype, out=out)


def _add_product(device: Device, cublas: bool, a: Tensor, b: Tensor, total: Tensor) -> None:
    if total.numel() == 0:
        return
    if not cublas:
        rows = max(_SLAB // total.shape[1] // 256, 1) * 256
        product = empty(total, total[:rows].shape, total.dtype)
        for part, slab in zip(a.split(rows), total.split(rows), strict=True):
            multiply(device, part, b, product[: len(slab)])
            slab += product[: len(slab)]
    elif total.dtype == a.dtype:
        total.addmm_(a, b)
    else:
        torch.addmm(total, a, b, total.dtype, out=total)


class Backward:
    """Multiplies each chunk's gradient back, in the logits' own precision. x's gradient has `dtype`."""

    describe = staticmethod(describe)

    def __init__(
        self, x: Tensor, weight: Tensor, chunk_size: int | None, dtype: torch.dtype, wanted: Sequence[bool]
    ) -> None:
        self.x, self.weight, self.dtype, self.trains = x, weight, dtype, wanted[1]
        self.device = self.describe(x.device)
        self.config = self.choose((len(x), x.shape[1], len(weight)), chunk_size, x.is_cuda and self.device.has_kernels)
        self.start(wanted)
        if self.grads.bias is not None:
            self.grads.bias.zero_()

    @staticmethod
    def weight_dtype(dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    @classmethod
    def allocate(cls, x: Tensor, weight: Tensor, dtype: torch.dtype, wanted: Sequence[bool]) -> Gradients:
        classes = padded(weight.shape[0])
        return Gradients(
            empty(x, x.shape, dtype) if wanted[0] else None,
            empty(x, (classes, x.shape[1]), cls.weight_dtype(dtype)) if wanted[1] else None,
            empty(x, (classes,), torch.float32) if wanted[2] else None,
        )

    def choose(self, sizes: tuple[int, int, int], limit: int | None, has_cublas: bool) -> SweepConfig:
        return choose_sweep(sizes, self.x.dtype, self.trains, limit, has_cublas)

    def start(self, wanted: Sequence[bool]) -> None:
        self.grads = self.allocate(self.x, self.weight, self.dtype, wanted)

    def add(self, rows: slice, logits: Tensor, loss: Loss, classes: int, *scoring: Any) -> None:
        """Score the logits of these rows, by their targets, scales and losses; and add to the gradients."""
        device, config, grads = self.device, self.config, self.grads
        backend(device).score(device, loss, classes, logits, *scoring)
        if grads.x is not None:
            _write_product(device, config.cublas_products, logits, self.weight, grads.x[rows])
        if grads.weight is not None:
            write = _add_product if rows.start else _write_product
            write(device, config.cublas_sums, logits.T, self.x[rows], grads.weight)
        if grads.bias is not None:
            grads.bias.add_(logits.sum(0, dtype=torch.float32))

    def finish(self) -> Gradients:
        return self.grads


@torch.no_grad()
def sweep(
    kind: type[Backward],
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor],
    loss: Loss,
    chunk_size: int | None,
    losses: Tensor,
    scales: Tensor | None,
    dtype: torch.dtype,
    wanted: Sequence[bool],
) -> Gradients:
    """From x, the weight, the bias and the target, write each token's loss. Returns their weighted sum's gradients."""
    x, weight, bias, target = inputs
    tokens, classes, pitch, target = len(x), len(weight), padded(len(weight)), target.contiguous()
    if tokens == 0:
        return Gradients(*(None if grad is None else grad.zero_() for grad in kind.allocate(x, weight, dtype, wanted)))
    weight, bias = _with_rows(weight, pitch), None if bias is None else _with_rows(bias, pitch)
    backward = (kind if any(wanted[:2]) else Backward)(x, weight, chunk_size, dtype, wanted)
    device, config = backward.device, backward.config
    buffer = empty(x, (min(config.tokens, tokens), pitch), x.dtype)
    for start in range(0, tokens, config.tokens):
        rows, logits = slice(start, start + config.tokens), buffer[: tokens - start]
        _write_product(device, config.cublas_products, x[rows], weight.T, logits, bias)
        backward.add(rows, logits, loss, classes, target[rows], None if scales is None else scales[rows], losses[rows])
    del buffer, logits
    return backward.finish()
