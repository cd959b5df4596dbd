"""The FSDP2 example, on two gloo processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Forking after the imports spares six more of them. The variables are those that torchrun sets.
LAUNCH = """
import os, socket, sys, torch, torch._dynamo, fsdp

def worker(rank, port, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_PORT=str(port))
    sys.argv[1:] += arguments
    fsdp.main()

for arguments in ("--steps 12", "--steps 10 --checkpoint saved", "--steps 2 --checkpoint saved"):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.start_processes(worker, (port, arguments.split()), 2, start_method="fork")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the processes are forked, and talk over Linux's loopback")
def test_a_resumed_run_repeats_an_unbroken_one(tmp_path):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "examples")]),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    sizes = ["--width", "64", "--depth", "1", "--context", "16", "--batch", "4"]
    command = [sys.executable, "-c", LAUNCH, "--data", __file__, "--recipe", "nvfp4", *sizes]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    lines = done.stdout.splitlines()
    first, unbroken, _, resumed = (
        float(line.split()[-1]) for line in lines if line.startswith(("step 1:", "step 12:"))
    )
    assert "Resumed after step 10" in lines and resumed == unbroken < 0.9 * first
