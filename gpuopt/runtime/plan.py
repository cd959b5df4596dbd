"""Plans: a function's allocations and launches, recorded once for each layout of its tensors and then replayed.

A replay decides nothing, and passes kernels addresses, so it makes no views. Memory is allocated just before its first
use and dropped after its last. Temporaries that are small, or that live equally long, share one allocation.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gpuopt.runtime import compat
from gpuopt.runtime.device import Device
from gpuopt.runtime.memory import ALIGNMENT, round_up
from gpuopt.runtime.recording import Buffer, Memory, leaves, map_leaves, pause, recording

Tensors = dict[str, torch.Tensor]
Later = list[Callable[[], object]] | None

PLANS_KEPT = 1024  # for each function. A layout that has dropped out is recorded again, not compiled again
_SMALL = 2**20  # bytes
_PART_ALIGNMENT = 512  # that of PyTorch's own allocations


class _Allocation(NamedTuple):
    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    parts: list[tuple[int, int]]  # the slot and the offset of each other address in it


class _Step(NamedTuple):
    allocations: list[_Allocation]
    action: Any  # a `Launch`, or a PyTorch function
    arguments: tuple[Any, ...]
    pick: Callable[[list[int]], Sequence[Any]] | None  # a launch's arguments, from the address in each slot
    frees: list[int]


@functools.lru_cache(PLANS_KEPT)
def _picker(slots: tuple[Any, ...]) -> Callable[[list[int]], Sequence[Any]]:
    """Gathers addresses into tuples nested like `slots`. As one expression that takes a tenth of a recursion's time."""
    return eval("lambda addresses: " + re.sub(r"\d+", r"addresses[\g<0>]", repr(slots)))


class Plan:
    """Each tensor has a slot: first the inputs, then the outputs, then the temporaries."""

    def __init__(self, where: torch.device, inputs: Sequence[Buffer], outputs: dict[str, Buffer], steps: Any) -> None:
        self._where, self._gpu = where, compat.direct_gpu(where)
        self._outputs = {name: slot for slot, name in enumerate(outputs, len(inputs))}
        self._steps = [_Step([], action, arguments, None, []) for action, arguments in (*steps, (None, ()))]
        self._homes = {buffer.memory: (slot, 0) for slot, buffer in enumerate((*inputs, *outputs.values()))}
        allocations = self._place(outputs)

        slots = {(slot, 0): slot for slot in range(len(inputs) + len(allocations))}
        self._within_inputs: list[tuple[int, int, int]] = []  # an address's slot, its input's slot, and the offset

        def slot_of(buffer: Buffer) -> int:
            home, offset = self._homes[buffer.memory]
            if (place := (home, offset + buffer.offset)) not in slots:
                slots[place] = len(slots)
                if home in allocations:
                    allocations[home].parts.append((slots[place], place[1]))
                else:
                    self._within_inputs.append((slots[place], *place))
            return slots[place]

        for index, step in enumerate(self._steps):
            is_aligned = not any(buffer.offset % ALIGNMENT for buffer in leaves(step.arguments))
            if self._gpu is not None and hasattr(step.action, "direct") and is_aligned:
                step.action.bind(step.arguments, self._gpu)
                self._steps[index] = step._replace(pick=_picker(map_leaves(slot_of, step.arguments)))
        self.blank: list[Any] = [0] * (len(slots) - len(inputs))

    def _place(self, outputs: dict[str, Buffer]) -> dict[int, _Allocation]:
        """Give all memory a home, and tell the steps what to allocate and to free."""
        uses: dict[Memory, list[int]] = defaultdict(list)
        for index, step in enumerate(self._steps):
            for buffer in leaves(step.arguments):
                uses[buffer.memory].append(index)
        allocations = {}
        for slot, buffer in zip(self._outputs.values(), outputs.values(), strict=True):
            allocations[slot] = _Allocation(slot, buffer.shape, buffer.stride(), buffer.dtype, [])
            self._steps[uses.get(buffer.memory, [0])[0]].allocations.append(allocations[slot])

        shared: dict[object, list[Memory]] = defaultdict(list)
        for memory, indices in uses.items():
            if memory not in self._homes:
                shared[None if memory.size <= _SMALL else (indices[0], indices[-1])].append(memory)
        for slot, memories in enumerate(shared.values(), len(self._homes)):
            size = 0
            for memory in memories:
                self._homes[memory], size = (slot, size), size + round_up(memory.size, _PART_ALIGNMENT)
            allocations[slot] = _Allocation(slot, (size,), (1,), torch.uint8, [])
            self._steps[uses[memories[0]][0]].allocations.append(allocations[slot])
            self._steps[max(uses[memory][-1] for memory in memories)].frees.append(slot)
        return allocations

    def _allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._where)

    def _tensor(self, tensors: list[torch.Tensor], buffer: Buffer) -> torch.Tensor:
        slot, offset = self._homes[buffer.memory]
        home = tensors[slot]
        if home.numel() > 0 == home.untyped_storage().nbytes():  # `set_` would give it new memory
            raise RuntimeError(f"tensors must have memory; got one of shape {list(home.shape)} that has been freed")
        start = (home.storage_offset() * home.itemsize + offset + buffer.offset) // buffer.itemsize
        return home.new_empty(0, dtype=buffer.dtype).set_(home.untyped_storage(), start, buffer.shape, buffer.stride())

    def run(
        self, tensors: list[Any], addresses: list[int], later: Later, steps: Iterator[_Step] | None = None
    ) -> Tensors:
        """Launches go through Triton, on tensors, until their kernels are compiled and where there is no `stream`."""
        if self._gpu is not None and compat.current_gpu() != self._gpu:
            with torch.cuda.device(self._gpu):
                return self.run(tensors, addresses, later, steps)
        stream = None if self._gpu is None else compat.direct_stream(self._gpu)
        allocate, steps = self._allocate if stream is None else compat.empty_on_gpu, steps or iter(self._steps)
        for part, slot, offset in self._within_inputs:
            addresses[part] = addresses[slot] + offset
        for allocations, action, arguments, pick, frees in steps:
            for slot, shape, strides, dtype, parts in allocations:
                tensors[slot] = allocate(shape, strides, dtype)
                addresses[slot] = address = tensors[slot].data_ptr()
                for part, offset in parts:
                    addresses[part] = address + offset
            if pick is not None and stream is not None and action.direct is not None:
                action.direct(stream, pick(addresses))
            elif action is pause:
                if later is not None:
                    later.append(functools.partial(self.run, tensors, addresses, None, steps))
                    break
            elif action is not None:
                getattr(action, "run", action)(*map_leaves(functools.partial(self._tensor, tensors), arguments))
            for slot in frees:
                tensors[slot] = None
        return {name: tensors[slot] for name, slot in self._outputs.items()}


def planned(function: Callable[[Device, Any, Tensors], Tensors]) -> Callable[..., Tensors]:
    """`function(device, options, tensors)`, replayed from a plan on a device that has kernels.

    It must depend on nothing but the hashable options and the names and layouts of the tensors. It allocates by
    `empty`, works by launches and by `compute`, and returns whole tensors that it has allocated.
    A caller may add a list, `later`. It gets a function that runs the steps after any `pause`, and must call that.
    """

    @functools.lru_cache(PLANS_KEPT)
    def plan_for(device: Device, where: torch.device, options: Hashable, names: Any, layouts: Any) -> Plan:
        inputs: Any = {name: Buffer(*layout) for name, layout in zip(names, layouts, strict=True)}
        recording.steps = steps = list[Any]()
        try:
            outputs: Any = function(device, options, inputs)
        finally:
            recording.steps = None
        return Plan(where, list(inputs.values()), outputs, steps)

    @functools.wraps(function)
    def call(device: Device, options: Hashable, tensors: Tensors, later: Later = None) -> Tensors:
        inputs = list(tensors.values())
        addresses = [tensor.data_ptr() for tensor in inputs]
        if math.gcd(ALIGNMENT, *addresses) != ALIGNMENT:
            aligned = {name: x.clone() if x.data_ptr() % ALIGNMENT else x for name, x in tensors.items()}
            return call(device, options, aligned, later)
        if not device.has_kernels:
            return function(device, options, tensors)
        layouts = tuple([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs])
        plan = plan_for(device, inputs[0].device, options, tuple(tensors), layouts)
        return plan.run(inputs + plan.blank, addresses + plan.blank, later)

    call.plans = plan_for  # type: ignore[attr-defined]
    return call
