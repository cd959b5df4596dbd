"""Check, with no GPU, that a direct launch gives Triton's C launcher the arguments that Triton's own would.

Run as `python -m tests.runtime.launchers`, in a process without TRITON_INTERPRET. Kernels are compiled and not run.
"""

import gc
from types import SimpleNamespace

import torch
import triton
from triton.backends.nvidia import driver as nvidia

import gpuopt
from gpuopt.nn.fusion import fuse
from gpuopt.quant.cast.kernels import cast_kernel
from gpuopt.runtime import compat, device, launch, plan
from tests.offline import OfflineDriver

calls, unloaded = [], []


def record(*arguments):
    calls.append(arguments)


def pretend_to_be_hopper():
    """CPU tensors then take the whole way to the launcher."""
    utils = SimpleNamespace(
        launch=record,
        build_signature_metadata=tuple,
        load_binary=lambda *_: (1, 2, 0, 0, 1024),
        unload_module=unloaded.append,
        get_device_properties=lambda _: {"max_shared_mem": 2**20},
        fill_tma_descriptor=lambda *arguments: ("map", *arguments),
        fill_tma_descriptor_tiled=lambda *arguments: ("map", *arguments),
    )
    driver = OfflineDriver(90)
    driver.utils, driver.launcher_cls = utils, nvidia.CudaLauncher
    triton.runtime.driver.set_active(driver)
    nvidia.compile_module_from_src = lambda **_: utils
    nvidia.library_dirs = list
    nvidia.PyKernelArg = lambda **_: None
    device._known[torch.device("cpu")] = device.variant(device.describe_gpu(90, sms=2), is_proven=True)
    compat.direct_gpu, compat.current_gpu = (lambda _: 0), (lambda: 0)
    torch.cuda.set_device = lambda _: None


def assert_matches(direct, own, is_read=True):
    """Triton passes tensors where we pass addresses. Where nothing is read we pass None."""
    if isinstance(own, torch.Tensor):
        assert direct == own.data_ptr()
    elif isinstance(own, list | tuple) and (direct is not None or is_read):
        for pair in zip(direct, own, strict=True):
            assert_matches(*pair, is_read)
    else:
        assert (direct or 0) == (own or 0) or (direct is None and not is_read), (direct, own)


def assert_same_launch(direct, own, constants):
    """The kernel's arguments follow the launch's own, whose hooks we leave out, and end with its constants."""
    first = 13 if compat.triton_release() < (3, 7) else 15
    assert_matches(direct[:first], own[:first], is_read=False)
    direct, own = (call[first:] if first == 13 else call[first] for call in (direct, own))
    assert len(direct) == len(own)
    assert_matches(direct[:-constants], own[:-constants])


def main():
    pretend_to_be_hopper()
    memory, used = torch.empty(2**26, dtype=torch.uint8), [0]

    def allocate(shape, strides, dtype):
        """Each step gets the same addresses."""
        start, used[0] = used[0], used[0] + -(-torch.Size(shape).numel() * dtype.itemsize // 512) * 512
        return torch.empty(0, dtype=dtype).set_(memory.untyped_storage(), start // dtype.itemsize, shape, strides)

    compat.empty_on_gpu, plan.Plan._allocate = allocate, staticmethod(allocate)
    layers, through_triton = (
        [gpuopt.MXLinear(512, 512, dtype=torch.bfloat16) for _ in range(2)],
        launch.Launch._through_triton,
    )
    constants = []

    def note_constants(self, arguments):
        constants.append(sum(parameter.is_constexpr for parameter in self.kernel.params))
        return through_triton(self, arguments)

    def step(x, stream):
        calls.clear()
        used[0], compat.direct_stream = 0, lambda gpu: stream
        ys = fuse(x, None, layers)[1]
        torch.autograd.grad(ys, (x, *layers[0].parameters(), *layers[1].parameters()), [x, x])
        return list(calls)

    launch.Launch._through_triton = note_constants
    first, second = (torch.ones(tokens, 512, dtype=torch.bfloat16, requires_grad=True) for tokens in (2560, 2816))
    step(first, None)
    constants.clear()
    direct = step(second, 0)  # a new length, whose kernels are compiled
    assert not constants
    for call in zip(direct, step(second, None), constants, strict=True):
        assert_same_launch(*call)

    cast_kernel.device_caches.clear()  # as when two threads have both compiled it
    gc.collect()
    assert not unloaded
    print(len(calls), sum("'map'" in repr(call) for call in calls))


if __name__ == "__main__":
    main()
