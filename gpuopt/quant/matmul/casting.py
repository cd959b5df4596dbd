"""A product and the cast that reads it as one launch, for the backward of an activation on Hopper."""

from dataclasses import dataclass
from functools import partial

import torch

from gpuopt.ops.matmul.config import Schedule, estimate
from gpuopt.ops.sums import plan_sums
from gpuopt.quant.cast.request import Cast, Clear, Step
from gpuopt.quant.formats import LOCAL_BLOCK
from gpuopt.quant.matmul.launcher import FOLDED, choose, describe_operands, fits_tma
from gpuopt.quant.operand import Encoding, Operand, Product
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import Launch
from gpuopt.runtime.memory import cdiv, empty
from gpuopt.runtime.tma import Describer

Tensor = torch.Tensor
_CONFIG = FOLDED[0]
_BAND = 64  # tokens that a warpgroup has
# In microseconds on an H100, for a gated activation.
_EPILOGUE = 11.0  # of a wave of tiles
_CAST = 4.4e-6  # of an element, by the standalone cast
_CAST_LAUNCH = 4.0


@dataclass(frozen=True)
class Job:
    activation: str
    encodings: tuple[tuple[Encoding | None, Encoding | None], ...]  # of each target's rows and columns


def _fits(product: Product, cast: Cast) -> bool:
    """Whether the kernel takes the product and the cast: both gradients alike, with scales that need no scan."""
    (hidden, *grads), copies = cast.targets, cast.targets[1].encodings
    return (
        product.a.encoding.local
        and product.b.encoding.folded
        and fits_tma(product)
        and product.out.dtype == cast.x.dtype == torch.bfloat16
        and all(grad.encodings == copies for grad in grads)
        and copies != (None, None)
        and all(encoding is None or encoding.local for encoding in copies)
        and (hidden.columns is None or (hidden.columns.encoding.folded and hidden.amax is not None))
    )


def _units(tokens: int, features: int) -> int:
    return LOCAL_BLOCK // _CONFIG.tile_m * cdiv(tokens, LOCAL_BLOCK) * cdiv(features, _CONFIG.tile_n)


def _gains(device: Device, product: Product) -> bool:
    """The kernel splits no tile along K, so it loses where its last wave is a large and idle part of the whole."""
    (M, N, K), (config, schedule) = product.sizes, choose(device, [product])
    units = _units(M, N)
    fused = estimate(_CONFIG, Schedule(units, 0, 0, 0), K, device.sms) + cdiv(units, device.sms) * _EPILOGUE
    return config.gluon and fused < estimate(config, schedule, K, device.sms) + _CAST_LAUNCH + M * N * _CAST


def _describe(matrix: Tensor | None, tile: tuple[int, ...]) -> tuple[Tensor | None, Describer | None]:
    """As words. A tile of three dimensions takes every eighth row together."""
    if matrix is None:
        return None, None
    lines, words = matrix.shape[0], matrix.shape[1] * matrix.itemsize // 4
    if len(tile) == 2:
        return matrix, Describer(torch.int32, (lines, words), (words, 1), tile, True)
    return matrix, Describer(torch.int32, (8, lines // 8, words), (words, 8 * words, 1), tile, True)


def _scale(copy: Operand | None) -> Tensor | None:
    return copy and copy.scale


def _launch(device: Device, product: Product, cast: Cast, mailbox: Tensor | None) -> None:
    from gpuopt.quant.matmul.hopper.activation import hopper_fp8_activation_kernel

    (hidden, *grads), (M, N, _), units = cast.targets, product.sizes, _units(*product.sizes[:2])
    rows, columns = (_BAND, 32), (8, 16, _BAND // 4)
    described = describe_operands(_CONFIG, product)
    described += [_describe(x if x is None else x.contiguous(), (_BAND, 64)) for x in (cast.x, cast.others[0])]
    described.append(_describe(hidden.columns and hidden.columns.data, columns))
    for grad in grads:
        described += [
            _describe(copy and copy.data, tile) for copy, tile in zip(grad.pair, (rows, columns), strict=True)
        ]
    tensors, descriptors = zip(*described, *[(None, None)] * (4 - 2 * len(grads)), strict=True)

    bands = cdiv(M, LOCAL_BLOCK) * LOCAL_BLOCK // _BAND
    sums = tuple(None if grad.sums is None else empty(cast.x, (bands, N), torch.float32) for grad in grads)
    scales = [tuple(_scale(grad.pair[axis]) for grad in grads) for axis in (0, 1)]
    assert isinstance(cast.prologue, str)
    constants = dict(_CONFIG.constants(), JOB=Job(cast.prologue, tuple(target.encodings for target in cast.targets)))
    launch = Launch(hopper_fp8_activation_kernel, min(units, device.sms // 2 * 2), (units,), constants, descriptors)
    amax = None if hidden.columns is None else hidden.amax
    launch(*tensors, (product.a.scale, product.b.scale), (_scale(hidden.columns), amax), (*scales, sums), mailbox)
    for grad, partial_sums in zip(grads, sums, strict=True):
        if partial_sums is not None:
            plan_sums(bands, N)(partial_sums, grad.sums)


def in_epilogue(device: Device, product: Product, cast: Cast) -> list[Step] | None:
    """Steps that make a cast whose dy is this product, without writing the product. None if that is no faster."""
    if not (_fits(product, cast) and _gains(device, product)):
        return None
    if cast.targets[1].columns is None:
        return [partial(_launch, device, product, cast, None)]
    from gpuopt.quant.matmul.hopper.mailbox import SLOTS, WORDS

    mailbox = empty(cast.x, (2 * device.sms * SLOTS.value * WORDS.value,), torch.int32)
    return [Clear(mailbox), partial(_launch, device, product, cast, mailbox)]
