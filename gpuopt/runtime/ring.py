"""A ring of shared-memory slots between one producer and two consumers, as Gluon device functions.

A ring is a pair of barrier arrays, `full` and `empty`. Each side counts the slots it has used, and passes that count.
"""

from typing import TypeAlias

from gpuopt.runtime.gluon import Descriptor, Shared, gl, jit, mbarrier

Ring: TypeAlias = gl.tuple


@jit
def make_ring(SLOTS: gl.constexpr, COPIERS: gl.constexpr = 0) -> Ring:
    """COPIERS threads also fill each slot without TMA, and each then calls `arrive_after_copies`."""
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(SLOTS):
        mbarrier.init(full.index(index), count=1 + COPIERS)
        mbarrier.init(empty.index(index), count=2)
    return full, empty


@jit
def make_buffers(source: Descriptor, SLOTS: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(source.dtype, [SLOTS] + source.block_type.shape, source.layout)


@jit
def slot(slots: Shared, count: gl.tensor) -> Shared:
    # Unsigned, which spares the sign corrections in the consumers' inner loops.
    return slots.index((count.to(gl.uint32) % slots.shape[0]).to(gl.int32))


@jit
def _phase(slots: Shared, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // slots.shape[0]).to(gl.int32) & 1


@jit
def claim(ring: Ring, count: gl.tensor, BYTES: gl.constexpr) -> Shared:
    """Producer: wait until the slot is free, and return the barrier that BYTES of loads will complete."""
    full, empty = ring
    mbarrier.wait(slot(empty, count), _phase(empty, count) ^ 1)
    mbarrier.expect(slot(full, count), BYTES)
    return slot(full, count)


@jit
def await_slot(ring: Ring, count: gl.tensor) -> None:
    """Consumer: wait until the slot is loaded."""
    mbarrier.wait(slot(ring[0], count), _phase(ring[0], count))


@jit
def release(ring: Ring, count: gl.tensor) -> None:
    """Consumer: hand the slot back."""
    mbarrier.arrive(slot(ring[1], count))
