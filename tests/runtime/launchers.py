"""Check, with no GPU, that a direct launch gives Triton's C launcher the arguments that Triton's own would.

Run as `python -m tests.runtime.launchers`, in a process without TRITON_INTERPRET. Kernels are compiled and not run.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.nvidia import driver as nvidia

import gpuopt
from gpuopt.runtime import compat, device, launch, plan
from tests.offline import OfflineDriver

calls = []


def record(*arguments):
    calls.append(arguments)


def pretend_to_be_hopper():
    """CPU tensors then take the whole way to the launcher."""
    utils = SimpleNamespace(
        launch=record,
        build_signature_metadata=tuple,
        load_binary=lambda *_: (1, 2, 0, 0, 1024),
        unload_module=lambda _: None,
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
    device._known[torch.device("cpu")] = device.describe_gpu(90, sms=2)
    compat.direct_gpu, compat.current_gpu, compat._current_stream = (lambda _: 0), (lambda: 0), (lambda _: 0)
    torch.cuda.set_device = lambda _: None


def assert_matches(direct, own):
    """Triton passes tensors where we pass addresses, and hooks, names and constants where nothing reads them."""
    if isinstance(own, torch.Tensor):
        assert direct == own.data_ptr()
    elif isinstance(own, list | tuple) and direct is not None:
        for pair in zip(direct, own, strict=True):
            assert_matches(*pair)
    else:
        assert direct is None or direct == (own or 0), (direct, own)


def main():
    pretend_to_be_hopper()
    memory, used = torch.empty(2**26, dtype=torch.uint8), [0]

    def allocate(shape, strides, dtype):
        """Each step gets the same addresses."""
        start, used[0] = used[0], used[0] + -(-torch.Size(shape).numel() * dtype.itemsize // 512) * 512
        return torch.empty(0, dtype=dtype).set_(memory.untyped_storage(), start // dtype.itemsize, shape, strides)

    compat.empty_on_gpu, plan.Plan._allocate = allocate, staticmethod(allocate)
    layer = gpuopt.MXLinear(512, 512, dtype=torch.bfloat16)
    x, dy = (torch.ones(2560, 512, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    steps = []
    for _ in range(2):
        calls.clear()
        used[0] = 0
        torch.autograd.grad(layer(x), (x, *layer.parameters()), dy)
        steps.append(list(calls))
        launch.Launch._through_triton = None
    for own, direct in zip(*steps, strict=True):
        assert_matches(direct, own)
    print(len(calls), sum("'map'" in repr(call) for call in calls))


if __name__ == "__main__":
    main()
