"""The gradients of attention's keys and values on Hopper."""

from gpuopt.ops.attention import hopper
from gpuopt.ops.attention.formulas import weigh
from gpuopt.ops.attention.hopper import HALF, TILE
from gpuopt.runtime.gluon import Descriptor, gl, jit, tma_load, warpgroup_mma, warpgroup_mma_wait
from gpuopt.runtime.ring import await_slot, claim, make_buffers, make_ring, release, slot
from gpuopt.runtime.warpgroup import mma_layout


@jit
def _load(sources: gl.tuple, feeds: gl.tuple, sizes: gl.tuple, CAUSAL: gl.constexpr) -> None:
    batches, heads, share, parts, queries, keys, rounded = sizes
    q, k, v, dy, stats = sources
    ring, q_slots, dy_slots, lses, means = feeds[2]
    STEP: gl.constexpr = q_slots.shape[3]
    tiles, count = gl.cdiv(keys, TILE), 0
    for turn in range(hopper.count_turns(batches * (heads // share) * tiles, CAUSAL)):
        batch, part, tile = hopper.place(turn, heads // share, tiles, CAUSAL)
        hopper.send_tile(k, feeds[0], turn, batch, part // parts, tile)
        hopper.send_tile(v, feeds[1], turn, batch, part // parts, tile)
        for head in range(part * share, part * share + share):
            head_stats = 2 * (batch * heads + head) * rounded
            for row in range(tile * TILE if CAUSAL else 0, queries, STEP):
                loaded = claim(ring, count, q.block_type.nbytes + dy.block_type.nbytes + 2 * stats.block_type.nbytes)
                tma_load(q, [batch, head, row, 0], loaded, slot(q_slots, count))
                tma_load(dy, [batch, head, row, 0], loaded, slot(dy_slots, count))
                tma_load(stats, [head_stats + row], loaded, slot(lses, count))
                tma_load(stats, [head_stats + rounded + row], loaded, slot(means, count))
                count += 1


@jit
def _step(grads: gl.tuple, held: gl.tuple, stream: gl.tuple, count: gl.tensor, ahead: gl.tensor) -> gl.tuple:
    """Add a step of queries to both gradients. `ahead` is how far the keys start past them, if a mask is needed."""
    key, value, scale = held
    ring, q_slots, dy_slots, lses, means = stream
    STEP: gl.constexpr = q_slots.shape[3]
    COLUMNS: gl.constexpr = gl.SliceLayout(0, mma_layout(STEP))
    await_slot(ring, count)
    query, grad = hopper.as_matrix(slot(q_slots, count)), hopper.as_matrix(slot(dy_slots, count))
    pending, pending_grad = hopper.start_scores(key, query), hopper.start_scores(value, grad)
    lse = slot(lses, count).load(COLUMNS)
    scores = warpgroup_mma_wait(1, deps=(pending,))
    if ahead is not None:
        seen = (ahead + hopper.row_indices(STEP))[:, None] <= hopper.column_indices(STEP)[None, :]
        scores = gl.where(seen, scores, -float("inf"))
    weights = weigh(scores, lse[None, :], scale)
    EARLY: gl.constexpr = STEP <= 64  # the values' product can then start at once, with registers to spare
    if EARLY:
        first = hopper.as_operand(weights, dy_slots)
        value_grad = warpgroup_mma(first, grad, grads[1], is_async=True)
    mean = slot(means, count).load(COLUMNS)
    weight_grads = warpgroup_mma_wait(1 if EARLY else 0, deps=(pending_grad,))
    second = hopper.as_operand(weights * (weight_grads - mean[None, :]), q_slots)
    if not EARLY:
        first = hopper.as_operand(weights, dy_slots)
        value_grad = warpgroup_mma(first, grad, grads[1], is_async=True)
    key_grad = warpgroup_mma(second, query, grads[0], is_async=True)
    key_grad, value_grad, first, second = warpgroup_mma_wait(0, deps=(key_grad, value_grad, first, second))
    release(ring, count)
    return key_grad, value_grad


@jit
def _differentiate(
    feeds: gl.tuple,
    outputs: gl.tuple,
    sizes: gl.tuple,
    scale: gl.tensor,
    SIDE: gl.constexpr,
    CAUSAL: gl.constexpr,
    KEY_WIDTH: gl.constexpr,
    VALUE_WIDTH: gl.constexpr,
) -> None:
    batches, heads, share, _, queries, keys, _ = sizes
    STEP: gl.constexpr = feeds[2][1].shape[3]
    tiles, count = gl.cdiv(keys, TILE), 0
    for turn in range(hopper.count_turns(batches * (heads // share) * tiles, CAUSAL)):
        batch, part, tile = hopper.place(turn, heads // share, tiles, CAUSAL)
        first = tile * TILE + SIDE * HALF
        key, value = hopper.receive_half(feeds[0], turn, SIDE), hopper.receive_half(feeds[1], turn, SIDE)
        held = (key, value, scale)
        grads = (hopper.zeros(key.shape[1]), hopper.zeros(value.shape[1]))
        for _head in range(share):
            if CAUSAL:
                for row in range(tile * TILE, gl.minimum(tile * TILE + TILE, queries), STEP):
                    grads = _step(grads, held, feeds[2], count, first - row)
                    count += 1
            for _row in range(tile * TILE + TILE if CAUSAL else 0, queries, STEP):
                grads = _step(grads, held, feeds[2], count, None)
                count += 1
        release(feeds[0][0], turn)
        release(feeds[1][0], turn)
        hopper.store_half(grads[0] * scale, outputs[0], (batch, part, first), keys, KEY_WIDTH)
        hopper.store_half(grads[1], outputs[1], (batch, part, first), keys, VALUE_WIDTH)


@jit(do_not_specialize=["batches", "heads", "group", "queries", "keys", "rounded", "parts"])
def hopper_attention_key_grads_kernel(
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    dy: Descriptor,
    stats: Descriptor,
    dk: gl.tensor,
    dv: gl.tensor,
    batches: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    scale: gl.tensor,
    rounded: gl.tensor,
    parts: gl.tensor,
    dk_strides: gl.tuple,
    dv_strides: gl.tuple,
    CAUSAL: gl.constexpr,
    KEY_WIDTH: gl.constexpr,
    VALUE_WIDTH: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """Read q, k, v, dy and the stats; write the gradients of the keys and values. Scores are transposed."""
    stream = (
        make_ring(STAGES),
        make_buffers(q, STAGES),
        make_buffers(dy, STAGES),
        make_buffers(stats, STAGES),
        make_buffers(stats, STAGES),
    )
    feeds = (hopper.make_tile_feed(k), hopper.make_tile_feed(v), stream)
    sizes, outputs = (
        (batches, heads, group // parts, parts, queries, keys, rounded),
        ((dk, dk_strides), (dv, dv_strides)),
    )
    gl.warp_specialize(
        [
            (_differentiate, (feeds, outputs, sizes, scale, 0, CAUSAL, KEY_WIDTH, VALUE_WIDTH)),
            (_differentiate, (feeds, outputs, sizes, scale, 1, CAUSAL, KEY_WIDTH, VALUE_WIDTH)),
            (_load, ((q, k, v, dy, stats), feeds, sizes, CAUSAL)),
        ],
        [4, 1],
        [240, 24],
    )
