"""Seeing what a call dispatches and launches, and what it saves for backward."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Recorder(TorchDispatchMode):
    """Notes each op with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))

    @property
    def seen(self):
        return [op for op, _ in self.calls]

    @property
    def own_calls(self):
        return [(op, args) for op, args in self.calls if op.namespace == "gpuopt"]


def saved_by(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        call()
    return saved


def jobs_of(launches, kernel="cast_kernel"):
    """The kinds of job in each launch of the cast or of the scan. A + marks one with a prologue."""
    return [
        [job.kind + "+" * (job.prologue is not None) for job in launch.constants["JOBS"]]
        for launch in launches
        if launch.kernel.__name__ == kernel
    ]


def names_of(launches):
    return [launch.kernel.__name__.removesuffix("_kernel") for launch in launches]


needs_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
