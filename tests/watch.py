"""Seeing what a call dispatches, and what it saves for backward."""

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
