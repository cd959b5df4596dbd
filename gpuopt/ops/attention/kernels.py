"""Attention in plain Triton, for every device, dtype and head size that Hopper's kernels do not serve.

Backward is two kernels, so that no sum needs atomics and every run gives the same bits. That takes seven products,
where one kernel would take five.
"""

import triton
import triton.language as tl

from gpuopt.ops.attention.access import load_tokens, padded, store_tokens
from gpuopt.ops.attention.formulas import to_logsumexp, weigh
from gpuopt.ops.maths import LOWEST
from gpuopt.runtime.tiles import locate

_BAND = tl.constexpr(8)


@triton.jit
def _place(batches: tl.tensor, heads: tl.tensor, tiles: tl.tensor) -> tl.tuple:
    """A program's batch, head and tile. A few heads run at a time, so that their operands stay in the L2 cache."""
    index, tile = locate(tl.program_id(0), batches * heads, tiles, _BAND)
    return index // heads, index % heads, tile


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """In b's dtype. For float32, three TF32 products make up its precision."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="tf32x3" if b.dtype == tl.float32 else None)


@triton.jit
def _key_steps(
    tile: tl.tensor, keys: tl.tensor, CAUSAL: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr
) -> tl.tuple:
    """How many steps of keys a tile of queries sees whole, how many it sees at all, and how many keys each row sees."""
    if CAUSAL:
        fewest, most = tl.minimum(tile * TILE + 1, keys), tl.minimum(tile * TILE + TILE, keys)
        seen = tl.minimum(tile * TILE + 1 + tl.arange(0, TILE), keys)[:, None]
    else:
        fewest, most, seen = keys, keys, keys
    return fewest // STEP, tl.cdiv(most, STEP), seen


@triton.jit
def _hide_keys(scores: tl.tensor, seen: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, scores.shape[1])[None, :] < seen, scores, -float("inf"))


@triton.jit(do_not_specialize=["batches", "heads", "group", "queries", "keys"])
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    logsumexp: tl.tensor,
    batches: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    out_strides: tl.tuple,
    CAUSAL: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Read a tile of queries and the keys and values that it sees; write its results and logsumexps.

    The softmax is online: what has been summed is scaled down whenever a row meets a larger score.
    """
    tiles = tl.cdiv(queries, TILE)
    batch, head, turn = _place(batches, heads, tiles)
    tile = tiles - 1 - turn  # the longest first
    here, shared = (batch, head, tile), head // group
    query = load_tokens(q, q_strides, here, queries, TILE, KEY_WIDTH)
    whole, steps, seen = _key_steps(tile, keys, CAUSAL, TILE, STEP)

    row_max, total = tl.full((TILE,), LOWEST, tl.float32), tl.zeros((TILE,), tl.float32)
    result = tl.zeros((TILE, padded(VALUE_WIDTH)), tl.float32)
    for step in range(steps):
        scores = _dot(query, load_tokens(k, k_strides, (batch, shared, step), keys, STEP, KEY_WIDTH).T)
        if step >= whole:
            scores = _hide_keys(scores, seen - step * STEP)
        before, row_max = row_max, tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = weigh(scores, row_max[:, None], scale), weigh(before, row_max, scale)
        total = total * decay + tl.sum(weights, 1)
        value = load_tokens(v, v_strides, (batch, shared, step), keys, STEP, VALUE_WIDTH)
        result = _dot(weights, value, result * decay[:, None])

    store_tokens(result * (1.0 / total)[:, None], out, out_strides, here, queries, VALUE_WIDTH)
    rows, index = tile * TILE + tl.arange(0, TILE), (batch * heads + head).to(tl.int64)
    tl.store(logsumexp + index * queries + rows, to_logsumexp(row_max, total, scale), rows < queries)


@triton.jit(do_not_specialize=["batches", "heads", "group", "queries", "keys"])
def attention_query_grad_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dy: tl.tensor,
    out: tl.tensor,
    logsumexp: tl.tensor,
    stats: tl.tensor,
    dq: tl.tensor,
    batches: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    rounded: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    dy_strides: tl.tuple,
    out_strides: tl.tuple,
    dq_strides: tl.tuple,
    CAUSAL: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Read a tile of queries and what it saw, and work its probabilities out again; write its gradient and its stats.

    The stats are each row's logsumexp and the mean of its probabilities' gradients, which is `out . dy`. They are
    [batch, head, 2, rounded], with zeros past the last query, so that the next kernel needs no mask.
    """
    tiles = rounded // TILE
    batch, head, turn = _place(batches, heads, tiles)
    tile = tiles - 1 - turn
    here, shared, index = (batch, head, tile), head // group, (batch * heads + head).to(tl.int64)
    query = load_tokens(q, q_strides, here, queries, TILE, KEY_WIDTH)
    grad = load_tokens(dy, dy_strides, here, queries, TILE, VALUE_WIDTH)
    mean = tl.sum(
        grad.to(tl.float32) * load_tokens(out, out_strides, here, queries, TILE, VALUE_WIDTH).to(tl.float32), 1
    )
    rows = tile * TILE + tl.arange(0, TILE)
    lse = tl.load(logsumexp + index * queries + rows, rows < queries, 0.0)
    tl.store(stats + 2 * index * rounded + rows, lse)
    tl.store(stats + (2 * index + 1) * rounded + rows, mean)
    whole, steps, seen = _key_steps(tile, keys, CAUSAL, TILE, STEP)

    result = tl.zeros((TILE, padded(KEY_WIDTH)), tl.float32)
    for step in range(steps):
        key = load_tokens(k, k_strides, (batch, shared, step), keys, STEP, KEY_WIDTH)
        value = load_tokens(v, v_strides, (batch, shared, step), keys, STEP, VALUE_WIDTH)
        scores = _dot(query, key.T)
        if step >= whole:
            scores = _hide_keys(scores, seen - step * STEP)
        weights = weigh(scores, lse[:, None], scale)
        result = _dot(weights * (_dot(grad, value.T) - mean[:, None]), key, result)
    store_tokens(result * scale, dq, dq_strides, here, queries, KEY_WIDTH)


@triton.jit(do_not_specialize=["batches", "heads", "group", "queries", "keys", "parts"])
def attention_key_grads_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dy: tl.tensor,
    stats: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    batches: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    rounded: tl.tensor,
    parts: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    dy_strides: tl.tuple,
    dk_strides: tl.tuple,
    dv_strides: tl.tuple,
    CAUSAL: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Read a tile of keys and values, and the queries that saw it; write both gradients.

    Scores are transposed, so that they stay in registers as the left operands. A group of heads is cut into `parts`,
    and dk and dv have a head for each.
    """
    share = group // parts
    batch, part, tile = _place(batches, heads // share, tl.cdiv(keys, TILE))
    key = load_tokens(k, k_strides, (batch, part // parts, tile), keys, TILE, KEY_WIDTH)
    value = load_tokens(v, v_strides, (batch, part // parts, tile), keys, TILE, VALUE_WIDTH)
    rows, columns = tile * TILE + tl.arange(0, TILE), tl.arange(0, STEP)
    first = tile * TILE // STEP if CAUSAL else 0

    key_grad = tl.zeros((TILE, padded(KEY_WIDTH)), tl.float32)
    value_grad = tl.zeros((TILE, padded(VALUE_WIDTH)), tl.float32)
    for head in range(part * share, part * share + share):
        head_stats = stats + 2 * (batch * heads + head).to(tl.int64) * rounded + columns
        for step in range(first, tl.cdiv(queries, STEP)):
            query = load_tokens(q, q_strides, (batch, head, step), queries, STEP, KEY_WIDTH)
            grad = load_tokens(dy, dy_strides, (batch, head, step), queries, STEP, VALUE_WIDTH)
            lse, mean = tl.load(head_stats + step * STEP), tl.load(head_stats + rounded + step * STEP)
            scores = _dot(key, query.T)
            if CAUSAL and step * STEP < (tile + 1) * TILE:
                scores = tl.where((rows - step * STEP)[:, None] <= columns[None, :], scores, -float("inf"))
            weights = weigh(scores, lse[None, :], scale)
            value_grad = _dot(weights, grad, value_grad)
            key_grad = _dot(weights * (_dot(value, grad.T) - mean[None, :]), query, key_grad)
    store_tokens(key_grad * scale, dk, dk_strides, (batch, part, tile), keys, KEY_WIDTH)
    store_tokens(value_grad, dv, dv_strides, (batch, part, tile), keys, VALUE_WIDTH)
