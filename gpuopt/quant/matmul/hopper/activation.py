"""The FP8 matmul whose result is the gradient of an activation, and is cast without being stored.

After a tile's steps along K come two more through the same rings, one for each half of its features. In those, gate and
up are loaded in place of b's halves, and each warpgroup leaves its gradient in place of its half of a.

A local block of a column is 256 tokens, so two adjacent programs take the tiles of one block at the same time.
"""

from gpuopt.ops.matmul.schedule import corner
from gpuopt.quant.matmul.hopper import casts
from gpuopt.quant.matmul.hopper.loop import (
    HALF_M,
    HALF_N,
    TILE_M,
    TILE_N,
    Feed,
    finish_half,
    load_steps,
    local_scales,
    make_feed,
    multiply_steps,
    start_half,
)
from gpuopt.runtime.gluon import Descriptor, gl, jit, tma_load, tma_store_wait
from gpuopt.runtime.pairs import pack
from gpuopt.runtime.ring import await_slot, claim
from gpuopt.runtime.warpgroup import mma_layout

_IDLE = gl.constexpr("""{
    .reg .pred early; .reg .b32 start; mov.u32 start, %clock;
    AGAIN: mov.u32 $0, %clock; sub.u32 $0, $0, start; setp.lt.u32 early, $0, $1;
    @early bra AGAIN;
}""")


@jit
def _locate(unit: gl.tensor, a: Descriptor, b: Descriptor) -> gl.tuple:
    """The first row and column of a tile. There is an even number of them down a, of which the last may be empty."""
    i, j = corner(unit, (a.shape[0] + 255) >> 8 << 8, b.shape[0], TILE_M, TILE_N)[1:]
    return i * TILE_M, j * TILE_N


@jit
def _stagger(units: gl.tensor, K: gl.tensor) -> None:
    """Programs that have a tile fewer start up to a tile late, so that fewer epilogues want the memory at once."""
    if gl.program_id(0) > (units - 1) % gl.num_programs(0):
        eighth = gl.minimum(K, 2**20) + 2250  # of a tile's cycles
        gl.inline_asm_elementwise(_IDLE, "=&r,r", [(gl.program_id(0) >> 1 & 7) * eighth], gl.int32, False, 1)


@jit
def _load(work: gl.tuple, sources: gl.tuple, feed: Feed) -> None:
    a, b, units = work
    buffers, rings = feed
    _stagger(units, a.shape[1])
    count = 0
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        row, column = _locate(unit, a, b)
        count = load_steps(a, b, (None, None), feed, (row, column, 0, a.shape[1]), count)
        for half in range(2):
            for n in gl.static_range(2):
                if n == 1:  # a warpgroup never waits on a's ring here. Waiting on the last one must imply this claim
                    claim(rings[0], count, 0)
                loaded = claim(rings[1 + n], count, 0 if sources[n] is None else 2 * TILE_M * HALF_N)
                for group in gl.static_range(0 if sources[n] is None else 2):
                    where = [row + group * HALF_M, (column + half * HALF_N) >> 1]
                    tma_load(sources[n], where, loaded, casts.piece(buffers[2 + n], count, group, 0, 1))
            count += 1


@jit
def _load_features(source: gl.tensor, first: gl.tensor, count: gl.tensor, EACH: gl.constexpr) -> gl.tensor:
    features = first + gl.arange(0, 128 * EACH, gl.BlockedLayout([EACH], [32], [4], [0]))
    return gl.load(source + features, features < count, 0.0)


@jit
def _leave(
    total: gl.tensor, feed: Feed, count: gl.tensor, own: casts.Own, GROUP: gl.constexpr, SIDE: gl.constexpr
) -> None:
    """Scale a half of the gradient, and leave it in the slot of its step. This warpgroup has finished with that."""
    scales = casts.table(own, SIDE, HALF_N).load(gl.SliceLayout(0, total.type.layout))
    casts.piece(feed[0][GROUP], count + SIDE, GROUP, 0, 1).store(pack(total * scales[None, :]))


@jit
def _multiply(
    work: gl.tuple,
    scales: gl.tuple,
    targets: casts.Targets,
    feed: Feed,
    own: casts.Own,
    JOB: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    a, b, units = work
    ROW: gl.constexpr = GROUP * HALF_M
    zero, count, turn = gl.zeros((HALF_M, HALF_N), gl.float32, mma_layout(HALF_N, 32)), 0, 0
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        row, column = _locate(unit, a, b)
        local, features = (scales[0], a.shape[0], row + ROW), b.shape[0]
        first = local_scales(local, gl.to_tensor(0))
        await_slot(feed[1][0], count)
        started = start_half(feed, count, (zero, False), ROW, 0, None)
        factors = _load_features(scales[1], column, features, 2)
        amax = None if targets[0][2] is None else _load_features(targets[0][2], column, features, 2)
        left, started, count, right, last = multiply_steps(
            feed, (started, first), local, (0, a.shape[1]), count, False, ROW, None
        )
        own[1].store(factors)
        _leave(left, feed, count + 1, own, GROUP, 0)
        _leave(finish_half(started, feed[1], count, right, last, 1)[0], feed, count + 1, own, GROUP, 1)
        casts.cast_pieces(
            feed, count + 1, targets, amax, (row + ROW, column, a.shape[0], features), turn, own, JOB, GROUP
        )
        count, turn = count + 3, turn + 1
    tma_store_wait(0)


@jit(do_not_specialize=["units"])
def hopper_fp8_activation_kernel(
    a: Descriptor,
    b: Descriptor,
    gate: Descriptor,
    up: Descriptor,
    hidden_columns: Descriptor,
    gate_rows: Descriptor,
    gate_columns: Descriptor,
    up_rows: Descriptor,
    up_columns: Descriptor,
    scales: gl.tuple,
    hidden: gl.tuple,
    grads: gl.tuple,
    mailbox: gl.tensor,
    units: gl.tensor,
    STAGES: gl.constexpr,
    JOB: gl.constexpr,
) -> None:
    """Read a local a, a folded b, their scales, gate and any up; write the copies that a `Cast` of them asks for.

    `hidden` is the scales and the amax of the result's columns. `grads` is the scales of the gradients' rows, those of
    their columns, and their partial sums. All descriptors but those of a and b are of 32-bit words.
    """
    gl.static_assert(STAGES == 2)
    codes = ((gate_rows, up_rows), (gate_columns, up_columns))
    targets = ((hidden_columns, hidden[0], hidden[1]), (codes[0], grads[0], codes[1], grads[1], grads[2]), mailbox)
    work, feed = (a, b, units), make_feed(a, b, (None, None), STAGES)
    gl.warp_specialize(
        [
            (_multiply, (work, scales, targets, feed, casts.make_own(), JOB, 0)),
            (_multiply, (work, scales, targets, feed, casts.make_own(), JOB, 1)),
            (_load, (work, (gate, up), feed)),
        ],
        [4, 1],
        [240, 24],
    )
