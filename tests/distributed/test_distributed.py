"""The checks in this folder: on two gloo processes, and with NCCL on one GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

if not dist.is_available():
    pytest.skip("this torch has no distributed package", allow_module_level=True)

from torch.distributed.device_mesh import init_device_mesh

from tests.distributed.gloo import CHECKS

ROOT = Path(__file__).parents[2]
# One process has no uneven shards, and each new size or recipe compiles kernels.
ON_ONE_GPU = {
    "shards_with_their_own_scales_are_as_accurate": {"recipes": ("mxfp8-folded", "nvfp4"), "sizes": ()},
    "tensor_parallel_training_tracks_one_process": {"recipes": ("mxfp8-folded",), "hidden": 192, "tokens": 64},
    "compiling_keeps_the_placements_and_the_bits": {"sizes": ()},
}
GLOO_ONLY = {
    "expert_parallelism_matches_one_process",
    "a_process_may_hold_nothing",
    "a_transposed_activation_and_a_norm_of_two_dimensions_work",
    "changing_a_saved_dtensor_makes_backward_raise",
}


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-6000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the processes are forked, and talk over Linux's loopback")
def test_on_two_gloo_processes():
    """One launch serves every check, since starting takes longer than any of them."""
    assert python("-m", "tests.distributed.gloo", "2").splitlines() == [f"passed {name}" for name in CHECKS]


@pytest.fixture(scope="module")
def nccl_mesh():
    if not dist.is_nccl_available():
        pytest.skip("this torch has no NCCL")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        torch.cuda.set_device(0)
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        yield init_device_mesh("cuda", (1,))
        dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CHECKS if name not in GLOO_ONLY])
def test_with_nccl_on_one_gpu(name, nccl_mesh):
    CHECKS[name](nccl_mesh, **ON_ONE_GPU.get(name, {}))


def test_plain_tensors_never_import_dtensor():
    script = """
import sys, torch, gpuopt
x = gpuopt.gelu(gpuopt.RMSNorm(8)(torch.ones(3, 8)))
gpuopt.MXLinear(8, 4)(gpuopt.swiglu(x, x)).sum().backward()
print("torch.distributed.tensor" in sys.modules)
"""
    assert python("-c", script).split() == ["False"]
