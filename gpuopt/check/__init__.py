"""`python -m gpuopt check`, for cards that the tests have never run on.

Nearly all of a first run is compiling, so on a GPU the cases are shared out among processes.
"""

import importlib
import multiprocessing
import os
import platform
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch

import gpuopt
from gpuopt.check import cases, speed
from gpuopt.runtime.compat import HAS_TRITON, slowdowns
from gpuopt.runtime.device import describe

Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]
_MOST_JOBS = 12
_JOB_BYTES = 2**31  # of the GPU's memory, and of the host's


def _introduce(device: torch.device) -> None:
    triton = importlib.import_module("triton").__version__ if HAS_TRITON else "not installed"
    print(
        f"gpuopt {gpuopt.__version__}, torch {torch.__version__}, triton {triton}, Python {platform.python_version()}"
    )
    name = str(device)
    if device.type == "cuda":
        name += f", {torch.cuda.get_device_name(device)}"
        name += "" if torch.version.hip else ", sm_{}{}".format(*torch.cuda.get_device_capability(device))
    print(f"Device: {name}\n")
    for slowdown in (*slowdowns(), *describe(device).slowdowns):
        print(f"Slower than it could be: {slowdown}.\n")
    if not describe(device).has_kernels:
        print("No kernel runs on this device, so only the PyTorch reference is checked.\n")


def _count_jobs(device: torch.device) -> int:
    if device.type != "cuda" or not describe(device).has_kernels:
        return 1
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    room = min(torch.cuda.mem_get_info(device)[0], host // 2) // _JOB_BYTES
    return max(min(len(os.sched_getaffinity(0)), room, _MOST_JOBS), 1)


@contextmanager
def _workers(jobs: int) -> Iterator[Map]:
    """Gives a `map`. Processes start from the last item, since those take longest."""
    if jobs == 1:
        yield map
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        yield lambda work, items: (_outcome(each.result) for each in [pool.submit(work, x) for x in items[::-1]][::-1])


_cases = lru_cache(1)(cases.cases)


def _run(device: torch.device, path: str | None, name: str) -> str:
    return f"ok, {_cases(device, path)[name]()}"


def _outcome(work: Callable[..., str], *arguments: Any) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "gpuopt: ")  # a path that steps down has failed
        try:
            return work(*arguments)
        except Exception as error:  # a kernel that does not compile is a finding too, and the others may be sound
            return f"FAILED: {type(error).__name__}: {error}"


def check(device: torch.device, *, path: str | None = None, times: bool = False, jobs: int | None = None) -> bool:
    """Print a line for each check, and if asked the times. True if all pass."""
    _introduce(device)
    _cases.cache_clear()
    names, failures = list(_cases(device, path)), 0
    with _workers(jobs or _count_jobs(device)) as map_over:
        for name, outcome in zip(names, map_over(partial(_outcome, _run, device, path), names), strict=True):
            print(f"{name + ':':38}{outcome}", flush=True)
            failures += outcome.startswith("FAILED")
        print(f"\n{failures} of {len(names)} checks FAILED." if failures else f"\nAll {len(names)} checks passed.")
    if not times:
        return not failures
    with _workers(jobs or _count_jobs(device)) as map_over:  # new ones, in case a check has killed one
        paths = list(map_over(partial(_outcome, speed.warm_up, device), recipes := speed.recipes(path)))
    speed.print_times(device, recipes, paths)
    return not failures and not any(each.startswith("FAILED") for each in paths)
