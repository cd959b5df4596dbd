"""Running code on a model, and then putting the model and PyTorch's generators back as they were."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from gpuopt.runtime.compat import is_wrapper_subclass


@contextlib.contextmanager
def modules_preserved(model: nn.Module) -> Iterator[contextlib.ExitStack]:
    """Puts back the generators and the modules' attributes, but no tensor's values. The stack takes more to undo."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    # Compiled code would ignore hooks that were added after it was compiled, or be compiled again around them.
    with torch.compiler.set_stance("force_eager"), torch.random.fork_rng(devices), contextlib.ExitStack() as undo:
        for module in model.modules():
            # DDP's attributes mirror its reducer's state, which cannot be wound back with them.
            if not isinstance(module, nn.parallel.DistributedDataParallel):
                _keep_attributes(undo, module)
        yield undo


@contextlib.contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Inside, the model starts with no gradients. Whatever happens to it there is undone on the way out."""
    with modules_preserved(model) as undo:
        for parameter in model.parameters():
            grad = parameter.grad
            if grad is not None and grad._is_view():  # of a bucket, say, which DDP's next backward writes
                keep_values(undo, grad)
            undo.callback(setattr, parameter, "grad", grad)
            undo.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
            parameter.grad = None
        for tensor in (*model.parameters(), *model.buffers()):
            keep_values(undo, tensor)
        yield


def _keep_attributes(undo: contextlib.ExitStack, module: nn.Module) -> None:
    """The mode, the hooks, which tensors are registered, and any counter or cache that goes with a buffer."""
    for container in (vars(module), *vars(module).values()):
        if type(container) in (dict, OrderedDict, list, set):
            undo.callback(_refill, container, container.copy())


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def keep_values(undo: contextlib.ExitStack, tensor: torch.Tensor) -> None:
    """The copy is on the host. A version counter would miss writes through `.data`, and could undo none."""
    if tensor.layout == torch.strided and not tensor.is_meta and not is_wrapper_subclass(tensor):
        undo.callback(_write_back, tensor, tensor.data, tensor.data.to("cpu", copy=True))


def _write_back(tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor) -> None:
    if tensor.data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
        tensor.data = memory
    values = values.to(memory.device)
    if not torch.equal(memory, values):
        memory.copy_(values)
