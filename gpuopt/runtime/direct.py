"""Relaunching a compiled kernel without Triton's per-call argument binding.

This is the only file that leans on Triton's private launcher, and it is used only on the release it was run with.
Everywhere else, and whenever a call differs from the one that was compiled, kernels go through `kernel[grid](...)`.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton import knobs
from triton.runtime import driver

from gpuopt.runtime.device import triton_release

_RELEASE = (3, 6)
_ALIGNMENT = 16  # Triton specializes a kernel on whether each address is a multiple of this

Tensors = Sequence[torch.Tensor | None]
Launcher = Callable[[Tensors], bool]  # returns False, having launched nothing, if it does not apply


def _tensor_map_arguments(descriptor: Any, metadata: dict[str, Any]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """What follows the address when a TMA descriptor is encoded, and what follows the descriptor in a launch."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    shape, strides = tuple(descriptor.shape), tuple(descriptor.strides)
    element = TMA_DTYPE_DEVICE_TO_HOST[metadata["elem_type"]]
    zero_fill = 0
    encoding = (metadata["swizzle"], metadata["elem_size"], element, metadata["block_size"], shape, strides, zero_fill)
    return encoding, shape + strides


def bind(
    compiled: Any, programs: int, tensors: Tensors, descriptors: Sequence[Any], scalars: Sequence[Any]
) -> Launcher | None:
    """A launcher that repeats the launch just made, on other tensors of the same kind. It keeps no tensor alive."""
    if triton_release() != _RELEASE or any(tensor is not None and tensor.data_ptr() % _ALIGNMENT for tensor in tensors):
        return None
    run = compiled.run
    if run.global_scratch_size or run.profile_scratch_size:
        return None
    launch = inspect.getclosurevars(run.launch).nonlocals["launcher"] if descriptors else run.launch
    metadata = compiled.metadata.tensordesc_meta or ()
    maps = [_tensor_map_arguments(*pair) for pair in zip(descriptors, metadata, strict=True)]
    unused_constants = [None] * (len(compiled.src.signature) - len(tensors) - len(scalars))
    tail = (*scalars, *unused_constants)
    # After the flags: two scratch buffers, the kernel's sizes, and the metadata and two hooks of a profiler.
    flags = (run.launch_cooperative_grid, run.launch_pdl)
    head = (compiled.function, *flags, None, None, compiled.packed_metadata, None, None, None)
    device = torch.cuda.current_device()
    encode = driver.active.utils.fill_tma_descriptor
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def relaunch(tensors: Tensors) -> bool:
        arguments: list[Any] = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        hooked = getattr(knobs.runtime.launch_enter_hook, "calls", True)
        if hooked or math.gcd(_ALIGNMENT, *arguments) != _ALIGNMENT or current_device() != device:
            return False
        if maps:
            leading: list[Any] = []
            for address, (encoding, sizes) in zip(arguments, maps, strict=False):
                leading += (encode(address, *encoding), *sizes)
            arguments[: len(maps)] = leading
        launch(programs, 1, 1, current_stream(device), *head, *arguments, *tail)
        return True

    return relaunch
