"""The gradient of attention's queries on Hopper."""

from gpuopt.ops.attention import hopper
from gpuopt.ops.attention.formulas import weigh
from gpuopt.ops.attention.hopper import HALF, TILE
from gpuopt.runtime.gluon import Descriptor, fence_async_shared, gl, jit, warpgroup_mma, warpgroup_mma_wait
from gpuopt.runtime.ring import release
from gpuopt.runtime.warpgroup import mma_layout


@jit
def _load(sources: gl.tuple, feeds: gl.tuple, sizes: gl.tuple, CAUSAL: gl.constexpr) -> None:
    batches, heads, group, queries, keys = sizes
    q, k, v, dy, out = sources
    tiles, count = gl.cdiv(queries, TILE), 0
    for turn in range(hopper.count_turns(batches * heads * tiles, CAUSAL)):
        batch, head, tile = hopper.place(turn, heads, tiles, CAUSAL)
        hopper.send(out, feeds[2], count + turn, batch, head, tile)  # it is read once, so it borrows a slot of values
        hopper.send_tile(dy, feeds[3], turn, batch, head, tile)
        hopper.send_tile(q, feeds[0], turn, batch, head, tile)
        for step in range(hopper.last_key_step(tile, keys, CAUSAL) + 1):
            hopper.send(k, feeds[1], count, batch, head // group, step)
            hopper.send(v, feeds[2], count + turn + 1, batch, head // group, step)
            count += 1


@jit
def _step(
    result: gl.tensor,
    held: gl.tuple,
    feeds: gl.tuple,
    count: gl.tensor,
    turn: gl.tensor,
    edge: gl.tuple,
    CAUSAL: gl.constexpr,
) -> gl.tensor:
    """Add a step of keys to the gradient. `edge` is None, or in a tile's last step the rows, step and keys."""
    query, grad, lse, mean, scale = held
    key = hopper.receive(feeds[1], count)
    pending = hopper.start_scores(query, key)
    pending_grad = hopper.start_scores(grad, hopper.receive(feeds[2], count + turn + 1))
    scores = warpgroup_mma_wait(1, deps=(pending,))
    if edge is not None:
        scores = hopper.hide_keys(scores, edge[0], edge[1], edge[2], CAUSAL)
    weights = weigh(scores, lse[:, None], scale)
    weight_grads = warpgroup_mma_wait(0, deps=(pending_grad,))
    release(feeds[2][0], count + turn + 1)
    if edge is not None:
        release(feeds[0][0], turn)
        release(feeds[3][0], turn)
    result = warpgroup_mma(hopper.as_operand(weights * (weight_grads - mean[:, None]), feeds[1][1]), key, result)
    release(feeds[1][0], count)
    return result


@jit
def _differentiate(
    feeds: gl.tuple,
    tensors: gl.tuple,
    sizes: gl.tuple,
    scale: gl.tensor,
    SIDE: gl.constexpr,
    CAUSAL: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    batches, heads, _, queries, keys = sizes
    logsumexp, stats, rounded, dq = tensors
    LAYOUT: gl.constexpr = mma_layout(feeds[2][1].shape[4])
    tiles, count = gl.cdiv(queries, TILE), 0
    for turn in range(hopper.count_turns(batches * heads * tiles, CAUSAL)):
        batch, head, tile = hopper.place(turn, heads, tiles, CAUSAL)
        first, last = tile * TILE + SIDE * HALF, hopper.last_key_step(tile, keys, CAUSAL)
        index, rows = (batch * heads + head).to(gl.int64), first + hopper.row_indices(TILE)
        lse = gl.load(logsumexp + index * queries + rows, rows < queries, 0.0)
        out = hopper.receive(feeds[2], count + turn).slice(SIDE * HALF, HALF).load(LAYOUT)
        grad = hopper.receive_half(feeds[3], turn, SIDE)
        mean = gl.sum(out.to(gl.float32) * grad.load(LAYOUT).to(gl.float32), 1)
        mean = gl.convert_layout(mean, lse.type.layout, assert_trivial=True)
        fence_async_shared()  # no product has waited for these loads, and TMA is about to overwrite the slot
        release(feeds[2][0], count + turn)
        gl.store(stats + 2 * index * rounded + rows, lse)
        gl.store(stats + (2 * index + 1) * rounded + rows, mean)

        held = (hopper.receive_half(feeds[0], turn, SIDE), grad, lse, mean, scale)
        result = hopper.zeros(feeds[1][1].shape[4])
        for _whole in range(last):
            result = _step(result, held, feeds, count, turn, None, CAUSAL)
            count += 1
        result = _step(result, held, feeds, count, turn, (rows, last, keys), CAUSAL)
        count += 1
        hopper.store_half(result * scale, dq, (batch, head, first), queries, WIDTH)


@jit(do_not_specialize=["batches", "heads", "group", "queries", "keys", "rounded"])
def hopper_attention_query_grad_kernel(
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    dy: Descriptor,
    out: Descriptor,
    logsumexp: gl.tensor,
    stats: gl.tensor,
    dq: gl.tensor,
    batches: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    scale: gl.tensor,
    rounded: gl.tensor,
    dq_strides: gl.tuple,
    CAUSAL: gl.constexpr,
    KEY_WIDTH: gl.constexpr,
    VALUE_WIDTH: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """Read q, k, v, dy, the results and the logsumexps; write the queries' gradient and the stats."""
    feeds = (
        hopper.make_tile_feed(q),
        hopper.make_feed(k, STAGES),
        hopper.make_feed(v, STAGES),
        hopper.make_tile_feed(dy),
    )
    sizes, tensors = (batches, heads, group, queries, keys), (logsumexp, stats, rounded, (dq, dq_strides))
    gl.warp_specialize(
        [
            (_differentiate, (feeds, tensors, sizes, scale, 0, CAUSAL, KEY_WIDTH)),
            (_differentiate, (feeds, tensors, sizes, scale, 1, CAUSAL, KEY_WIDTH)),
            (_load, ((q, k, v, dy, out), feeds, sizes, CAUSAL)),
        ],
        [4, 1],
        [232, 40],
    )
