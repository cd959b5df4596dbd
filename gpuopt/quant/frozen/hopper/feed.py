"""Loading a frozen matmul's operands into shared memory, as Gluon device functions.

The weight comes from memory and x mostly from the L2 cache, so each has a warp and a ring of its own. TMA loads both,
and pads their edges with zeros. Rows of scales are too short and too loosely aligned for it, and are copied by words.
"""

from typing import TypeAlias

from gpuopt.ops.matmul.schedule import corner, extent
from gpuopt.runtime.gluon import Descriptor, Shared, arrive_after_copies, copy_load, gl, jit, tma_load
from gpuopt.runtime.ring import claim, make_buffers, make_ring, slot

Work: TypeAlias = gl.tuple  # M, N, K; the schedule's whole, tail, share and units; the bytes in a row of scales
Feed: TypeAlias = gl.tuple  # a ring, its buffers, and those of any scales

STEP = gl.constexpr(128)  # of K. A slot of the weight's ring has one, or two for FP8 tensor cores


@jit
def make_feed(source: Descriptor, SLOTS: gl.constexpr, SCALES: gl.constexpr, TYPE: gl.constexpr) -> Feed:
    """SCALES is how many words of this TYPE each line of a slot has."""
    buffers = make_buffers(source, SLOTS)
    if SCALES:
        LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        scales = gl.allocate_shared_memory(TYPE, [SLOTS, buffers.shape[1], SCALES], LAYOUT)
        feed = (make_ring(SLOTS, 32), buffers, scales)  # type: Feed
    else:
        feed = (make_ring(SLOTS), buffers)
    return feed


@jit
def locate(unit: gl.tensor, work: Work, PLAN: gl.constexpr) -> gl.tuple:
    """The first token and the first row of a unit's tile, and where along K it starts and ends."""
    M, N, K, whole, tail, share = work[:6]
    tile, start, end = extent(unit, whole, tail, share, K)
    i, j = corner(tile, M, N, PLAN.tokens, PLAN.rows)[1:]
    return i * PLAN.tokens, j * PLAN.rows, start, end


@jit
def _places(buffers: Shared) -> gl.tuple:
    """The line and the word of each scale in a slot. A thread has whole lines, and copies each at once if it can."""
    WORDS: gl.constexpr = buffers.shape[2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, WORDS], [32, 1], [1, 1], [1, 0])
    lines = gl.arange(0, buffers.shape[1], gl.SliceLayout(1, LAYOUT))
    return lines[:, None], gl.arange(0, WORDS, gl.SliceLayout(0, LAYOUT))[None, :]


@jit
def load_weights(codes: Descriptor, scales: gl.tensor, feed: Feed, work: Work, PLAN: gl.constexpr) -> None:
    N = work[1]
    count = 0
    for unit in range(gl.program_id(0), work[6], gl.num_programs(0)):
        row, start, end = locate(unit, work, PLAN)[1:]
        for k in range(start, end, PLAN.span):
            loaded = claim(feed[0], count, codes.block_type.nbytes)
            tma_load(codes, [row, k // PLAN.span * feed[1].shape[2]], loaded, slot(feed[1], count))
            if len(feed) > 2:
                lines, words = _places(feed[2])
                pitch, word = gl.cast(work[7], gl.int32) >> 2, k // PLAN.span * PLAN.scale_words
                first = scales.to(gl.pointer_type(gl.uint32)) + (row.to(gl.int64) * pitch + word)
                present = (lines < N - row) & (words < pitch - word)
                copy_load(slot(feed[2], count), first + (lines * pitch + words), present)
                arrive_after_copies(loaded, increment_count=False)
            count += 1


@jit
def load_inputs(x: Descriptor, scales: gl.tensor, feed: Feed, work: Work, PLAN: gl.constexpr) -> None:
    """A slot has some of a tile's tokens, or all. Any scales are local ones, as [blocks of 256, M]."""
    M = work[0]
    count = 0
    for unit in range(gl.program_id(0), work[6], gl.num_programs(0)):
        first, _, start, end = locate(unit, work, PLAN)
        for k in range(start, gl.cdiv(end, PLAN.span) * PLAN.span, feed[1].shape[2]):
            for token in range(first, first + PLAN.tokens, feed[1].shape[1]):
                loaded = claim(feed[0], count, x.block_type.nbytes)
                tma_load(x, [token, k], loaded, slot(feed[1], count))
                if len(feed) > 2:
                    lines, words = _places(feed[2])
                    source = scales + (gl.cast(k >> 8, gl.int64) * M + token)
                    copy_load(slot(feed[2], count), source + (lines + words), lines < M - token)
                    arrive_after_copies(loaded, increment_count=False)
                count += 1
