"""What Hopper's three attention kernels share, in Gluon. They do the arithmetic of those in `kernels.py`.

Each is persistent. One warp loads with TMA, which pads every edge with zeros. Two warpgroups each hold half of a tile
of 128 tokens and meet the other tokens a step at a time, so that one can use the tensor cores while the other takes
exponentials. A feed is a ring and its buffers.
"""

from typing import TypeAlias

from gpuopt.runtime.gluon import Descriptor, Shared, gl, jit, tma_load, warpgroup_mma
from gpuopt.runtime.ring import await_slot, claim, make_buffers, make_ring, slot
from gpuopt.runtime.warpgroup import mma_layout

Feed: TypeAlias = gl.tuple

TILE = gl.constexpr(128)
HALF = gl.constexpr(64)


@jit
def count_turns(total: gl.tensor, CAUSAL: gl.constexpr) -> gl.tensor:
    """How many of all the heads' tiles this program takes."""
    RUN: gl.constexpr = 2 if CAUSAL else 1
    wave = RUN * gl.num_programs(0)
    return total // wave * RUN + gl.minimum(gl.maximum(total % wave - RUN * gl.program_id(0), 0), RUN)


@jit
def place(turn: gl.tensor, heads: gl.tensor, tiles: gl.tensor, CAUSAL: gl.constexpr) -> gl.tuple:
    """The batch, head and tile of a turn. Causal tiles go in pairs, a long one and a short one, of equal work."""
    RUN: gl.constexpr = 2 if CAUSAL else 1
    index = (turn // RUN * gl.num_programs(0) + gl.program_id(0)) * RUN + turn % RUN
    head, tile = index // tiles, index % tiles
    if CAUSAL:
        tile = gl.where(tile % 2 == 0, tiles - 1 - tile // 2, tile // 2)
    return head // heads, head % heads, tile


@jit
def make_feed(source: Descriptor, SLOTS: gl.constexpr) -> Feed:
    return make_ring(SLOTS), make_buffers(source, SLOTS)


@jit
def make_tile_feed(source: Descriptor) -> Feed:
    """One slot, with a buffer for each half."""
    return make_ring(1), make_buffers(source, 2)


@jit
def send(source: Descriptor, feed: Feed, count: gl.tensor, batch: gl.tensor, head: gl.tensor, step: gl.tensor) -> None:
    loaded = claim(feed[0], count, source.block_type.nbytes)
    tma_load(source, [batch, head, step * feed[1].shape[3], 0], loaded, slot(feed[1], count))


@jit
def send_tile(
    source: Descriptor, feed: Feed, turn: gl.tensor, batch: gl.tensor, head: gl.tensor, tile: gl.tensor
) -> None:
    loaded = claim(feed[0], turn, 2 * source.block_type.nbytes)
    for half in gl.static_range(2):
        tma_load(source, [batch, head, tile * TILE + half * HALF, 0], loaded, feed[1].index(half))


@jit
def as_matrix(buffer: Shared) -> Shared:
    return buffer.reshape([buffer.shape[2], buffer.shape[3]])


@jit
def receive(feed: Feed, count: gl.tensor) -> Shared:
    await_slot(feed[0], count)
    return as_matrix(slot(feed[1], count))


@jit
def receive_half(feed: Feed, turn: gl.tensor, SIDE: gl.constexpr) -> Shared:
    await_slot(feed[0], turn)
    return as_matrix(feed[1].index(SIDE))


@jit
def zeros(WIDTH: gl.constexpr) -> gl.tensor:
    return gl.zeros((HALF, WIDTH), gl.float32, mma_layout(WIDTH))


@jit
def start_scores(a: Shared, b: Shared) -> gl.tensor:
    """Queue a b^T."""
    return warpgroup_mma(a, b.permute((1, 0)), zeros(b.shape[0]), use_acc=False, is_async=True)


@jit
def as_operand(values: gl.tensor, slots: Shared) -> gl.tensor:
    """Values in the dtype and the registers from which they multiply one of these slots."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, mma_layout(slots.shape[4]), 2)
    return gl.convert_layout(values.to(slots.dtype), LAYOUT, assert_trivial=True)


@jit
def row_indices(WIDTH: gl.constexpr) -> gl.tensor:
    return gl.arange(0, HALF, gl.SliceLayout(1, mma_layout(WIDTH)))


@jit
def column_indices(WIDTH: gl.constexpr) -> gl.tensor:
    return gl.arange(0, WIDTH, gl.SliceLayout(0, mma_layout(WIDTH)))


@jit
def by_row(values: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """A value for each row, ready to meet a result of that width."""
    return gl.convert_layout(values, gl.SliceLayout(1, mma_layout(WIDTH)), assert_trivial=True)[:, None]


@jit
def store_half(values: gl.tensor, target: gl.tuple, where: gl.tuple, length: gl.tensor, WIDTH: gl.constexpr) -> None:
    """Write straight from registers. `where` is the batch, the head and the first token."""
    base, strides = target
    rows, columns = where[2] + row_indices(values.shape[1]), column_indices(values.shape[1])
    starts = where[0].to(gl.int64) * strides[0] + where[1].to(gl.int64) * strides[1] + rows.to(gl.int64) * strides[2]
    present = (rows < length)[:, None] & (columns < WIDTH)[None, :]
    gl.store(base + starts[:, None] + columns[None, :], values.to(base.dtype.element_ty), present)


@jit
def last_key_step(tile: gl.tensor, keys: gl.tensor, CAUSAL: gl.constexpr) -> gl.tensor:
    """The only step of 128 keys that a tile of queries may not see whole."""
    last = (keys - 1) // TILE
    return gl.minimum(tile, last) if CAUSAL else last


@jit
def hide_keys(scores: gl.tensor, rows: gl.tensor, step: gl.tensor, keys: gl.tensor, CAUSAL: gl.constexpr) -> gl.tensor:
    seen = gl.minimum(rows + 1, keys)[:, None] if CAUSAL else keys
    return gl.where(column_indices(TILE)[None, :] < seen - step * TILE, scores, -float("inf"))
