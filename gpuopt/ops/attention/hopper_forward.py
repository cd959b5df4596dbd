"""Attention's forward on Hopper."""

from gpuopt.ops.attention import hopper
from gpuopt.ops.attention.formulas import to_logsumexp, weigh
from gpuopt.ops.attention.hopper import HALF, TILE
from gpuopt.ops.maths import LOWEST
from gpuopt.runtime.gluon import Descriptor, gl, jit, warpgroup_mma, warpgroup_mma_wait
from gpuopt.runtime.ring import release


@jit
def _load(q: Descriptor, k: Descriptor, v: Descriptor, feeds: gl.tuple, sizes: gl.tuple, CAUSAL: gl.constexpr) -> None:
    batches, heads, group, queries, keys = sizes
    tiles, count = gl.cdiv(queries, TILE), 0
    for turn in range(hopper.count_turns(batches * heads * tiles, CAUSAL)):
        batch, head, tile = hopper.place(turn, heads, tiles, CAUSAL)
        last = hopper.last_key_step(tile, keys, CAUSAL)
        hopper.send(k, feeds[1], count, batch, head // group, last)
        hopper.send_tile(q, feeds[0], turn, batch, head, tile)
        for done in range(last):  # keys run a step ahead of values, as they are used
            hopper.send(k, feeds[1], count + 1, batch, head // group, last - done - 1)
            hopper.send(v, feeds[2], count, batch, head // group, last - done)
            count += 1
        hopper.send(v, feeds[2], count, batch, head // group, 0)
        count += 1


@jit
def _attend(
    feeds: gl.tuple,
    outputs: gl.tuple,
    sizes: gl.tuple,
    scale: gl.tensor,
    SIDE: gl.constexpr,
    CAUSAL: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    batches, heads, _, queries, keys = sizes
    q, k, v = feeds
    PADDED: gl.constexpr = v[1].shape[4]
    tiles, count = gl.cdiv(queries, TILE), 0
    for turn in range(hopper.count_turns(batches * heads * tiles, CAUSAL)):
        batch, head, tile = hopper.place(turn, heads, tiles, CAUSAL)
        first, last = tile * TILE + SIDE * HALF, hopper.last_key_step(tile, keys, CAUSAL)
        rows = first + hopper.row_indices(TILE)
        query = hopper.receive_half(q, turn, SIDE)
        scores = warpgroup_mma_wait(0, deps=(hopper.start_scores(query, hopper.receive(k, count)),))
        release(k[0], count)
        scores = hopper.hide_keys(scores, rows, last, keys, CAUSAL)
        row_max = gl.maximum(gl.max(scores, 1), LOWEST)
        weights = weigh(scores, row_max[:, None], scale)
        total, operand, result = gl.sum(weights, 1), hopper.as_operand(weights, v[1]), hopper.zeros(PADDED)
        for _step in range(last):
            # This step's scores and the product of the step before are queued together.
            pending = hopper.start_scores(query, hopper.receive(k, count + 1))
            product = warpgroup_mma(operand, hopper.receive(v, count), result, is_async=True)
            scores = warpgroup_mma_wait(1, deps=(pending,))
            release(k[0], count + 1)
            before, row_max = row_max, gl.maximum(row_max, gl.max(scores, 1))
            weights, decay = weigh(scores, row_max[:, None], scale), weigh(before, row_max, scale)
            total = total * decay + gl.sum(weights, 1)
            result, operand = warpgroup_mma_wait(0, deps=(product, operand))
            release(v[0], count)
            result, operand = result * hopper.by_row(decay, PADDED), hopper.as_operand(weights, v[1])
            count += 1
        release(q[0], turn)
        result = warpgroup_mma(operand, hopper.receive(v, count), result)
        release(v[0], count)
        count += 1
        hopper.store_half(result * hopper.by_row(1.0 / total, PADDED), outputs[0], (batch, head, first), queries, WIDTH)
        lses = outputs[1] + (batch * heads + head).to(gl.int64) * queries
        gl.store(lses + rows, to_logsumexp(row_max, total, scale), rows < queries)


@jit(do_not_specialize=["batches", "heads", "group", "queries", "keys"])
def hopper_attention_kernel(
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    out: gl.tensor,
    logsumexp: gl.tensor,
    batches: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    scale: gl.tensor,
    out_strides: gl.tuple,
    CAUSAL: gl.constexpr,
    KEY_WIDTH: gl.constexpr,
    VALUE_WIDTH: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """Read q, k and v; write the results and logsumexps. Keys are met last to first, so the mask comes first."""
    feeds = (hopper.make_tile_feed(q), hopper.make_feed(k, STAGES), hopper.make_feed(v, STAGES))
    sizes, outputs = (batches, heads, group, queries, keys), ((out, out_strides), logsumexp)
    gl.warp_specialize(
        [
            (_attend, (feeds, outputs, sizes, scale, 0, CAUSAL, VALUE_WIDTH)),
            (_attend, (feeds, outputs, sizes, scale, 1, CAUSAL, VALUE_WIDTH)),
            (_load, (q, k, v, feeds, sizes, CAUSAL)),
        ],
        [4, 1],
        [232, 40],
    )
