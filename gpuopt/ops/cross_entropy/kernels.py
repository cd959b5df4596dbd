"""The cross-entropy kernels. The matmuls around them are in `sweep.py`."""

import triton
import triton.language as tl

from gpuopt.ops.maths import LOWEST, exp
from gpuopt.runtime.tiles import remaining, span


@triton.jit
def _tanh(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """Near zero, where the exponential form cancels, it is Lambert's continued fraction. The two share a division."""
    square, decay = x * x, exp(-2.0 * tl.abs(x), PRECISE)
    near = square < 0.5
    above = tl.where(near, x * ((square + 105.0) * square + 945.0), tl.where(x < 0.0, decay - 1.0, 1.0 - decay))
    below = tl.where(near, (15.0 * square + 420.0) * square + 945.0, 1.0 + decay)
    return tl.div_rn(above, below) if PRECISE else above / below


@triton.jit
def _capped(logits: tl.tensor, cap: tl.tuple, PRECISE: tl.constexpr) -> tl.tuple:
    """The logits in float32 after any soft cap, given as itself and its inverse, and the cap's slope there."""
    values, slope = logits.to(tl.float32), 1.0
    if cap is not None:
        squashed = _tanh(values * cap[1], PRECISE)
        values, slope = squashed * cap[0], 1.0 - squashed * squashed
    return values, slope


@triton.jit
def _addresses(row: tl.tensor, j: tl.tensor, pitch: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """The mask goes by the padded width, which keeps the accesses wide whatever the number of classes."""
    return row + span(j, WIDTH), tl.arange(0, WIDTH) < remaining(j, pitch, WIDTH)


@triton.jit
def _gradient(
    logits: tl.tensor, row: tl.tuple, hit: tl.tensor, aims: tl.tuple, cap: tl.tuple, PRECISE: tl.constexpr
) -> tl.tensor:
    """From a row's maximum, the share of its greatest logit and its scale; and the smoothed target off and on `hit`."""
    values, slope = _capped(logits, cap, PRECISE)
    return (exp(values - row[0], PRECISE) * row[1] - tl.where(hit, aims[1], aims[0])) * (slope * row[2])


@triton.jit
def _stat(places: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Loaded as a vector, or Triton would lay the whole tile out as it loads this."""
    return tl.load(places, present, 0.0)[:, None]


@triton.jit
def logits_gradient(
    logits: tl.tensor, stats: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, LOSS: tl.constexpr
) -> tl.tensor:
    """Of a tile of logits, from the `stats` that the kernel below has written. It is zero outside the classes."""
    first, present, last = stats + 4 * rows, rows < height, stats + 4 * height
    row = _stat(first, present), _stat(first + 1, present), _stat(first + 2, present)
    hit = columns[None, :].to(tl.int32) == _stat(first + 3, present).to(tl.int32, bitcast=True)
    aims = (tl.load(last), tl.load(last + 1)) if LOSS.smoothed else (0.0, 1.0)
    cap = (tl.load(last + 2), tl.load(last + 3)) if LOSS.capped else None
    grad = _gradient(logits, row, hit, aims, cap, LOSS.in_float32)
    return tl.where(columns[None, :] < LOSS.classes, grad, 0.0)


@triton.jit
def _store_stats(stats: tl.tensor, token: tl.tensor, row: tl.tuple) -> None:
    if stats is not None:
        for field in tl.static_range(4):
            tl.store(stats + 4 * token.to(tl.int64) + field, row[field])


@triton.jit(
    do_not_specialize=["classes", "ignore_index"], do_not_specialize_on_alignment=["target", "scales", "losses"]
)
def cross_entropy_kernel(
    logits: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    losses: tl.tensor,
    stats: tl.tensor,
    classes: tl.int64,
    pitch: tl.int64,
    ignore_index: tl.int64,
    smoothing: tl.tensor,
    cap: tl.tuple,
    WIDTH: tl.constexpr,
) -> None:
    """Read a row of logits; write its loss and, given scales, write its scaled gradient over it.

    A vocabulary does not fit in registers, so the row is read twice: the second time from the end, which is what the
    cache still has. An ignored row is not read. Given `stats`, the row is read once, and four numbers are written from
    which a cast can make its gradient. After the last row's come the smoothed target and the cap.
    """
    PRECISE: tl.constexpr = logits.dtype.element_ty == tl.float32
    token = tl.program_id(0)
    row, label = logits + token.to(tl.int64) * pitch, tl.load(target + token)
    lanes, tiles = tl.arange(0, WIDTH), tl.cdiv(pitch, WIDTH).to(tl.int32)
    floor, peak = 0.0, 1.0
    if smoothing is not None:
        floor, peak = tl.div_rn(smoothing, classes.to(tl.float32)), 1.0 - smoothing
    if token == 0:
        squash = (0.0, 0.0) if cap is None else cap
        _store_stats(stats, tl.num_programs(0), (floor, peak + floor, squash[0], squash[1]))
    if label == ignore_index:
        tl.store(losses + token, 0.0)
        _store_stats(stats, token, (0.0, 0.0, 0.0, 0.0))
        if scales is not None:
            for j in range(tiles):
                pointers, stored = _addresses(row, j, pitch, WIDTH)
                tl.store(pointers, tl.zeros((WIDTH,), logits.dtype.element_ty), stored)
    else:
        known = (label >= 0) & (label < classes)
        picked = _capped(tl.load(row + label, known, 0.0), cap, PRECISE)[0]
        # The running maximum starts finite, so that a masked start of a row adds zeros and not NaN.
        row_max = tl.full((), LOWEST, tl.float32)
        powers, sums = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.float32)
        for j in range(tiles):
            pointers, stored = _addresses(row, j, pitch, WIDTH)
            real = lanes < remaining(j, classes, WIDTH)
            values = _capped(tl.load(pointers, stored, 0.0), cap, PRECISE)[0]
            if smoothing is not None:
                sums += tl.where(real, values - picked, 0.0)
            values = tl.where(real, values, float("-inf"))
            raised = tl.maximum(row_max, tl.max(values, 0))
            powers = powers * exp(row_max - raised, PRECISE) + exp(values - raised, PRECISE)
            row_max = raised
        total = tl.where(known, tl.sum(powers, 0), float("nan"))
        loss = tl.log(total) + (row_max - picked)
        if smoothing is not None:
            loss -= floor * tl.sum(sums, 0)
        tl.store(losses + token, loss)

        if scales is not None:
            scale, share = tl.load(scales + token), tl.div_rn(1.0, total)
            _store_stats(stats, token, (row_max, share, scale, label.to(tl.int32).to(tl.float32, bitcast=True)))
            for step in range(tiles if stats is None else 0):
                j = tiles - 1 - step
                pointers, stored = _addresses(row, j, pitch, WIDTH)
                again = tl.load(pointers, stored, 0.0, eviction_policy="evict_first")
                hit = lanes == tl.where(label // WIDTH == j, label % WIDTH, -1).to(tl.int32)
                grad = _gradient(again, (row_max, share, scale), hit, (floor, peak + floor), cap, PRECISE)
                grad = tl.where(lanes < remaining(j, classes, WIDTH), grad, 0.0)
                tl.store(pointers, grad, stored, eviction_policy="evict_first")


@triton.jit
def rescale_kernel(
    source: tl.tensor, scale: tl.tensor, out: tl.tensor, size: tl.int64, inverse_gain: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Read a gradient that the forward made, and the loss's own; write their product, in which zeros stay zeros."""
    places = span(tl.program_id(0), WIDTH)
    values = tl.load(source + places, places < size).to(tl.float32)
    tl.store(out + places, tl.where(values == 0.0, 0.0, values * (tl.load(scale) * inverse_gain)), places < size)
