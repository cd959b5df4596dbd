"""One pass over the tokens. Each chunk's logits are made, turned into their gradient in place, and multiplied back."""

from typing import NamedTuple

import torch

from gpuopt.ops.cross_entropy.config import choose_sweep
from gpuopt.ops.cross_entropy.reference import Loss
from gpuopt.ops.matmul import multiply
from gpuopt.runtime.device import Device, backend_of, describe
from gpuopt.runtime.memory import empty, round_up

Tensor = torch.Tensor
backend = backend_of(__package__)
_SLAB = 2**25  # elements of a product that wait at once to be added


class Gradients(NamedTuple):
    """Those that are wanted. The last two are float32, with a row for each of the `padded` classes."""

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


@torch.no_grad()
def sweep(
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor],
    loss: Loss,
    chunk_size: int | None,
    losses: Tensor,
    scales: Tensor | None,
    grads: Gradients,
) -> None:
    """From x, the weight, the bias and the target, write each token's loss and the gradients of their weighted sum."""
    x, weight, bias, target = inputs
    (tokens, features), classes, device = x.shape, len(weight), describe(x.device)
    if tokens == 0:
        for grad in grads:
            if grad is not None:
                grad.zero_()
        return
    has_cublas, pitch = x.is_cuda and device.has_kernels, padded(classes)
    config = choose_sweep((tokens, features, pitch), x.dtype, grads.weight is not None, chunk_size, has_cublas)
    weight, bias = _with_rows(weight, pitch), None if bias is None else _with_rows(bias, pitch)
    target, score = target.contiguous(), backend(device).score
    buffer = empty(x, (min(config.tokens, tokens), pitch), x.dtype)
    if grads.bias is not None:
        grads.bias.zero_()
    for start in range(0, tokens, config.tokens):
        rows = slice(start, start + config.tokens)
        chunk, logits = x[rows], buffer[: tokens - start]
        _write_product(device, config.cublas_products, chunk, weight.T, logits, bias)
        score(device, loss, classes, logits, target[rows], None if scales is None else scales[rows], losses[rows])
        if grads.x is not None:
            _write_product(device, config.cublas_products, logits, weight, grads.x[rows])
        if grads.weight is not None:
            (_add_product if start else _write_product)(device, config.cublas_sums, logits.T, chunk, grads.weight)
        if grads.bias is not None:
            grads.bias.add_(logits.sum(0, dtype=torch.float32))
