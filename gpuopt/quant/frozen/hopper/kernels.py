"""The warp-specialized frozen matmul: out^T = W x^T, with the codes decoded in registers.

It is persistent. Two warpgroups each take half of a tile's rows of the weight, and all of its tokens. The tensor cores
read only their first operand from registers, which is why the product is transposed.
"""

from typing import TypeAlias

from gpuopt.ops.matmul.epilogue import apply_factors, load_term, store_result
from gpuopt.quant.cast.rounding import scale_value
from gpuopt.quant.frozen.hopper.feed import STEP, Feed, Work, load_inputs, load_weights, locate, make_feed
from gpuopt.quant.frozen.hopper.lines import line_bytes
from gpuopt.quant.frozen.hopper.operands import decoded, folded, halves, load_scales, load_words
from gpuopt.quant.matmul.hopper import low_rank
from gpuopt.runtime.gluon import Descriptor, gl, jit, warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait
from gpuopt.runtime.ring import await_slot, release, slot
from gpuopt.runtime.warpgroup import mma_layout, split_columns

Terms: TypeAlias = gl.tuple  # the weight's scales or their tops, and its factor; x's scales; a low-rank term
Outputs: TypeAlias = gl.tuple  # out, the bias, the residual and the partial sums

_PIECE = gl.constexpr(16)  # tokens that are transposed at a time


@jit
def _fetch(weights: Feed, count: gl.tensor, RUN: gl.constexpr, SIDE: gl.constexpr, PLAN: gl.constexpr) -> gl.tuple:
    """The halves of a slot's words, and of their scales if each row has its own. Otherwise the words again."""
    HEIGHT: gl.constexpr = PLAN.rows // 2
    await_slot(weights[0], count)
    words = load_words(slot(weights[1], count).slice(SIDE * HEIGHT, HEIGHT), RUN * PLAN.packing.bits)
    scales = words
    if len(weights) > 2:
        scales = load_scales(slot(weights[2], count).slice(SIDE * HEIGHT, HEIGHT), words)
    return halves(words), halves(scales)


@jit
def _square_scale(scales: gl.tensor, row: gl.tensor, k: gl.tensor, work: Work, PLAN: gl.constexpr) -> gl.tensor:
    """The scale of the square block at a row and at k, or of the last one. If blocks are not square, 0."""
    if PLAN.packing.lines > 1:
        N, K = work[1:3]
        first = (gl.minimum(row, N - 1) // STEP).to(gl.int64) * gl.cdiv(K, STEP)
        scale = gl.load(scales + first + gl.minimum(k, K - 1) // STEP)
    else:
        scale = gl.to_tensor(0)
    return scale


@jit
def _square_scales(scales: gl.tensor, row: gl.tensor, k: gl.tensor, work: Work, PLAN: gl.constexpr) -> gl.tuple:
    """Of the two steps from k on."""
    return _square_scale(scales, row, k, work, PLAN), _square_scale(scales, row, k + STEP, work, PLAN)


@jit
def _step(
    feeds: gl.tuple,
    square: gl.tensor,
    product: gl.tensor,
    count: gl.tensor,
    FIRST: gl.constexpr,
    SIDE: gl.constexpr,
    PLAN: gl.constexpr,
) -> gl.tensor:
    """Decode each half of a step while the half before it is multiplied, and queue its product."""
    weights, inputs = feeds
    PACKING: gl.constexpr = PLAN.packing
    TOKENS: gl.constexpr = PLAN.tokens
    words, scales = _fetch(weights, count, 2, SIDE, PLAN)
    for half in gl.static_range(2):
        given = gl.full_like(words[half], 0) + square if PACKING.lines > 1 else scales[half]
        a = decoded(words[half], given, PACKING, inputs[1].dtype, mma_layout(TOKENS))
        await_slot(inputs[0], 2 * count + half)
        b = slot(inputs[1], 2 * count + half).permute((1, 0))
        if FIRST and half == 0:
            product = warpgroup_mma(a, b, product, use_acc=False, is_async=True)
        else:
            product = warpgroup_mma(a, b, product, is_async=True)
            product = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(product,)))
            release(inputs[0], 2 * count + half - 1)
        if half == 0:
            release(weights[0], count)
    return product


@jit
def _sum_decoded(
    feeds: gl.tuple, terms: Terms, place: gl.tuple, count: gl.tensor, work: Work, SIDE: gl.constexpr, PLAN: gl.constexpr
) -> gl.tuple:
    """On 16-bit tensor cores. Unless the first step is apart from the loop, ptxas waits for each instruction."""
    row, start, end = place
    HEIGHT: gl.constexpr = PLAN.rows // 2
    TOKENS: gl.constexpr = PLAN.tokens
    zero = gl.zeros((HEIGHT, TOKENS), gl.float32, mma_layout(TOKENS))
    square, coming = _square_scales(terms[0], row, start, work, PLAN)
    product = _step(feeds, square, zero, count, True, SIDE, PLAN)
    for k in range(start + STEP, end, STEP):
        square = coming
        count, coming = count + 1, _square_scale(terms[0], row, k + STEP, work, PLAN)
        product = _step(feeds, square, product, count, False, SIDE, PLAN)
    total = warpgroup_mma_wait(0, deps=(product,))
    release(feeds[1][0], 2 * count + 1)
    return (total,), count + 1


@jit
def _add_scaled(total: gl.tensor, product: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """LLVM would put plain sums off until the end of the step, and there are no registers to keep the products in."""
    PTX: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(PTX, "=f,f,f,f", [product, scales, total], gl.float32, is_pure=False, pack=1)


@jit
def _sum_folded(
    feeds: gl.tuple,
    terms: Terms,
    place: gl.tuple,
    lines: gl.tensor,
    count: gl.tensor,
    work: Work,
    SIDE: gl.constexpr,
    PLAN: gl.constexpr,
) -> gl.tuple:
    """On FP8 tensor cores, whose sums keep about 14 bits. So each two steps start from zero, and are added in float32.

    The sums are of a slot's tokens at a time, as the registers beside the totals allow. One warpgroup adds while the
    other multiplies, and the second step is folded while the first is multiplied. Slots are awaited and handed back
    while a product runs.
    """
    weights, inputs = feeds
    row, start, end = place
    PACKING: gl.constexpr = PLAN.packing
    WIDTH: gl.constexpr = inputs[1].shape[1]
    PARTS: gl.constexpr = PLAN.tokens // WIDTH
    LAYOUT: gl.constexpr = mma_layout(WIDTH, 32)
    zero = gl.zeros((PLAN.rows // 2, WIDTH), gl.float32, LAYOUT)
    totals = (zero, zero, zero, zero)[:PARTS]
    coming = _square_scales(terms[0], row, start, work, PLAN)
    for k in range(start, end, 2 * STEP):
        squares = coming
        coming = _square_scales(terms[0], row, k + 2 * STEP, work, PLAN)
        words, scales = _fetch(weights, count, 4, SIDE, PLAN)
        operands, added, spent = (), (), zero  # type: tuple[gl.tuple, gl.tuple, gl.tensor]
        for part in gl.static_range(PARTS):
            turn = count * PARTS + part
            for step in gl.static_range(2):
                if part == 0:
                    given = gl.full_like(words[step], 0) + squares[step] if PACKING.lines > 1 else scales[step]
                    operands += (folded(words[step], given, lines, PACKING, LAYOUT),)
                if part + step == 0:
                    await_slot(inputs[0], turn)
                b = slot(inputs[1], turn).slice(step * STEP, STEP, 1).permute((1, 0))
                if step == 0:  # there are always tokens. ptxas cannot tell, and so reuses the last product's registers
                    product = warpgroup_mma(operands[0], b, spent, use_acc=part > 0 and work[0] == 0, is_async=True)
                else:
                    product = warpgroup_mma(operands[1], b, product, is_async=True)
            if part == 0:
                release(weights[0], count)
            else:
                release(inputs[0], turn - 1)
            if part < PARTS - 1:
                await_slot(inputs[0], turn + 1)
            local = slot(inputs[2], turn).permute((1, 0)).load(LAYOUT) if len(inputs) > 2 else gl.to_tensor(1.0)
            spent = warpgroup_mma_wait(0, deps=(product,))
            added += (_add_scaled(totals[part], spent, local),)
        release(inputs[0], turn)
        totals, count = added, count + 1
    return totals, count


@jit
def _store(total: gl.tensor, where: gl.tuple, outputs: Outputs, work: Work, PLAN: gl.constexpr) -> None:
    """Transpose a few tokens at a time, and store them: as the result, or as partial sums."""
    unit, token, row = where
    M, N, _, whole = work[:4]
    HEIGHT: gl.constexpr = total.shape[0]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    rows = gl.arange(0, HEIGHT, gl.SliceLayout(0, LAYOUT))
    pieces = split_columns(total, _PIECE)
    for index in gl.static_range(len(pieces)):
        tokens = token + index * _PIECE + gl.arange(0, _PIECE, gl.SliceLayout(1, LAYOUT))
        piece = gl.convert_layout(pieces[index].permute((1, 0)), LAYOUT)
        if outputs[3] is not None and unit >= whole:
            first = outputs[3] + (unit - whole).to(gl.int64) * (PLAN.tokens * PLAN.rows) + (row & (PLAN.rows - 1))
            gl.store(first + (tokens[:, None] & (PLAN.tokens - 1)) * PLAN.rows + rows[None, :], piece)
        else:
            store_result(piece, outputs[0], None, outputs[1], outputs[2], (unit * 0, tokens, row + rows), M, N, None)


@jit
def _scaled(
    total: gl.tensor, gain: gl.tensor, place: gl.tuple, terms: Terms, work: Work, PLAN: gl.constexpr
) -> gl.tensor:
    """With the scales of the rows and of the tokens. A tile's first part also gets any low-rank term, transposed."""
    token, row, start = place
    WIDTH: gl.constexpr = total.shape[1]
    gain = gl.convert_layout(gain, gl.SliceLayout(1, mma_layout(WIDTH)), assert_trivial=True)[:, None]
    inputs = 1.0
    if terms[2] is not None and not PLAN.local:  # every piece has the same offsets, or they would take registers
        inputs = load_term(
            terms[2] + token, gl.arange(0, WIDTH, gl.SliceLayout(0, mma_layout(WIDTH))), work[0] - token, 1
        )
    total = apply_factors(total, gain, inputs)
    if terms[3] is not None:
        count = gl.where(start == 0, work[0], 0)
        total = low_rank.add(total, None, (terms[3][1], terms[3][0]), (row, token, work[1], count), PLAN.rank)
    return total


@jit
def _multiply(
    feeds: gl.tuple, terms: Terms, outputs: Outputs, work: Work, SIDE: gl.constexpr, PLAN: gl.constexpr
) -> None:
    HEIGHT: gl.constexpr = PLAN.rows // 2
    factor = 1.0 if terms[1] is None else gl.load(terms[1].to(gl.pointer_type(gl.float32)))
    count = gl.to_tensor(0)
    for unit in range(gl.program_id(0), work[6], gl.num_programs(0)):
        token, row, start, end = locate(unit, work, PLAN)
        row += SIDE * HEIGHT
        if PLAN.encoding is None:
            totals, count = _sum_decoded(feeds, terms, (row, start, end), count, work, SIDE, PLAN)
            gain = gl.full((HEIGHT,), PLAN.packing.gain, gl.float32, gl.SliceLayout(1, mma_layout(16)))
        else:
            lines = line_bytes(terms[0], row, work, PLAN)
            totals, count = _sum_folded(feeds, terms, (row, start, end), lines, count, work, SIDE, PLAN)
            gain = scale_value(lines)
        for part in gl.static_range(len(totals)):
            pieces = split_columns(totals[part], min(totals[0].shape[1], 64))
            for index in gl.static_range(len(pieces)):
                first = token + (part * len(pieces) + index) * pieces[0].shape[1]
                total = _scaled(pieces[index], gain * factor, (first, row, start), terms, work, PLAN)
                _store(total, (unit, first, row), outputs, work, PLAN)


@jit(do_not_specialize=["M", "K", "whole", "tail", "share", "units"])
def hopper_frozen_kernel(
    x: Descriptor,
    codes: Descriptor,
    scales: gl.tensor,
    factor: gl.tensor,
    x_scales: gl.tensor,
    term: gl.tuple,
    out: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    sums: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    whole: gl.tensor,
    tail: gl.tensor,
    share: gl.tensor,
    units: gl.tensor,
    pitch: gl.tensor,
    PLAN: gl.constexpr,
) -> None:
    """Read x [M, K] and a packed weight [N, K]; write whole tiles of x W^T with their terms, and the tail's sums."""
    weights = make_feed(codes, PLAN.weight_slots, PLAN.scale_words, gl.uint32)
    inputs = make_feed(x, PLAN.input_slots, 1 if PLAN.local else 0, gl.float32)
    feeds, work = (weights, inputs), (M, N, K, whole, tail, share, units, pitch)
    gl.warp_specialize(
        [
            (_multiply, (feeds, (scales, factor, x_scales, term), (out, bias, residual, sums), work, 0, PLAN)),
            (_multiply, (feeds, (scales, factor, x_scales, term), (out, bias, residual, sums), work, 1, PLAN)),
            (load_weights, (codes, scales, weights, work, PLAN)),
            (load_inputs, (x, x_scales, inputs, work, PLAN)),
        ],
        [4, 1, 1],
        [PLAN.registers, 504 - 2 * PLAN.registers, 504 - 2 * PLAN.registers],
    )
