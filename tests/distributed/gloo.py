"""Run the checks on gloo processes: `python -m tests.distributed.gloo PROCESSES [PART_OF_A_NAME ...]`."""

import os
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.distributed import engines, llama, mixture, ops  # noqa: F401 (they fill CHECKS)
from tests.distributed.world import CHECKS


def worker(rank, processes, folder, checks):
    store, patience = f"file://{folder}/store", timedelta(minutes=5)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=processes, timeout=patience)
    mesh = init_device_mesh("cpu", (processes,))
    for check in checks:
        torch.manual_seed(0)
        check(mesh)
        dist.barrier()
        if rank == 0:
            print("passed", check.__name__, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    processes, parts = int(sys.argv[1]), sys.argv[2:] or [""]
    chosen = [check for name, check in CHECKS.items() if any(part in name for part in parts)]
    with tempfile.TemporaryDirectory() as folder:
        # Forked, so that the imports, which take as long as the checks, happen once.
        torch.multiprocessing.start_processes(worker, (processes, folder, chosen), processes, start_method="fork")
