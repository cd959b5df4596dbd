"""A model's twin: a copy on the meta device, with no hooks, that can be run without touching the model."""

import contextlib
import copy
import enum
import logging
import random
import sys
import types
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from gpuopt.models import hf
from gpuopt.models.discover import own_class
from gpuopt.nn.experts import Experts
from gpuopt.nn.frozen import Frozen
from gpuopt.nn.observers import child_of
from gpuopt.runtime import compat

Tensor = torch.Tensor
Inputs = tuple[tuple[Any, ...], dict[str, Any]]
Call = Callable[..., Any]  # takes a module of the model, its twin's forward, and the call's args and kwargs
_KEPT = 2**16  # elements of an integer tensor, such as a mask or positions, whose values the forward may read
_GUESSED = 2**24  # elements that are given zeros for values, where an op needs values
_DEEPEST = 3  # objects within objects. Those further in, such as a trainer's parts, are shared with the twin
_DROPPED = ("forward", "_old_forward", "_hf_hook", "_copies", "_is_fsdp_managed_module")


class _OnMeta(compat.DispatchMode):  # type: ignore[misc, name-defined]
    """An op that has a meta tensor runs on the meta device, or on zeros if its result's shape depends on values."""

    def __init__(self, watch: Callable[[Any, list[Tensor], Any], None] | None) -> None:
        super().__init__()
        self.watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        result = self._run(func, tensors, args, dict(kwargs or {}))
        if self.watch is not None:
            self.watch(func, tensors, result)
        return result

    def _run(self, func: Any, tensors: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("device") is not None and kwargs["device"].type != "cpu":
            kwargs["device"] = torch.device("meta")
        if all(tensor.is_cpu for tensor in tensors) and func.overloadpacket.__name__[-1] != "_":
            return func(*args, **kwargs)
        moved: Inputs = args, kwargs
        if not all(tensor.is_cpu for tensor in tensors) and not all(tensor.is_meta for tensor in tensors):
            moved = compat.tree_map_only(Tensor, lambda x: x.to("meta"), moved)
        try:
            result = func(*moved[0], **moved[1])
        except (RuntimeError, NotImplementedError):
            if sum(tensor.numel() for tensor in tensors) > _GUESSED or func.namespace != "aten":
                raise
            moved = compat.tree_map_only(
                Tensor, lambda x: x if x.is_cpu else torch.zeros_like(x, device="cpu"), (args, kwargs)
            )
            result = func(*moved[0], **moved[1])
            if any(x.is_floating_point() for x in tensors) and kwargs.get("device") is None:
                result = compat.tree_map_only(Tensor, lambda x: x.to("meta") if x.is_floating_point() else x, result)
        return args[0] if args and result is moved[0][0] else result


class Twin:
    """`call` runs in place of each module's call. `watch` is given each op, its tensors and its result."""

    def __init__(
        self, call: Call, watch: Callable[..., None] | None = None, kind: Callable[[nn.Module], type] = own_class
    ) -> None:
        self.call, self.watch, self.kind = call, watch, kind
        self.copies: dict[int, tuple[Any, Any]] = {}  # by id, with the original, which keeps that id its own
        self.twins: list[nn.Module] = []

    def of(self, value: Any, depth: int = 0) -> Any:
        """The twin of a module, or of anything that one holds or is given."""
        if id(value) in self.copies:
            return self.copies[id(value)][1]
        if isinstance(value, nn.Module):
            return self._of_module(value)
        twin: Any
        if isinstance(value, Tensor):
            twin = _of_tensor(value)
        elif type(value) in (dict, OrderedDict, defaultdict):
            twin = value.copy()
            self.copies[id(value)] = value, twin
            twin.update({key: self.of(item, depth) for key, item in value.items()})
        elif type(value) in (list, tuple, set):
            twin = type(value)([self.of(item, depth) for item in value])
        elif isinstance(value, deque):
            twin = deque([self.of(item, depth) for item in value], value.maxlen)
        elif isinstance(value, torch.Generator):
            twin = value.clone_state()
        elif isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            twin = types.MethodType(value.__func__, self.of(value.__self__))
        elif type(value) is partial:
            twin = partial(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        elif hf.is_config(value):
            twin = copy.copy(value)
            self.copies[id(value)] = value, twin
            vars(twin).update(self.of(vars(value)), **hf.recordable_settings(value))
        elif depth < _DEEPEST and (twin := _blank(value)) is not None:
            self.copies[id(value)] = value, twin
            vars(twin).update(self.of(vars(value), depth + 1))
        else:
            return value
        self.copies[id(value)] = value, twin
        return twin

    def _of_module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError("a scripted module cannot be recorded")
        if (inner := unwrapped(module)) is not module:
            return self.of(inner)
        twin: Any = object.__new__(self.kind(module))
        self.copies[id(module)] = module, twin
        self.twins.append(twin)
        nn.Module.__init__(twin)
        skipped = {name for name in vars(twin) if "hook" in name}.union(_DROPPED)
        vars(twin).update({name: self.of(value) for name, value in vars(module).items() if name not in skipped})
        if isinstance(module, Frozen):  # whose integers are weights
            twin._buffers = {name: part if part is None else part.to("meta") for name, part in twin._buffers.items()}
        hf.stop_checkpointing(twin)
        compat.replace_call(twin, partial(self._called, module, twin))
        return twin

    def _called(self, module: nn.Module, twin: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """What a forward has computed from kept values is on the CPU, where a layer's weights are not."""
        takes_choices = isinstance(module, Experts)
        moved = [
            x.to("meta") if isinstance(x, Tensor) and (x.is_floating_point() or takes_choices) else x for x in args
        ]
        return self.call(module, twin.forward, tuple(moved), kwargs)

    def run(self, module: nn.Module, inputs: Inputs) -> tuple[list[Any], str | None]:
        """The outputs of a module's twin in training and in evaluation. If both raise, what the first did."""
        outputs, errors = [], []
        for training in (True, False):
            try:
                with quietly(), _OnMeta(self.watch):
                    with compat.without_modes():
                        twin, (args, kwargs) = self.of(module), self.of(inputs)
                    for each in self.twins:
                        vars(each)["training"] = training
                    outputs.append(twin(*args, **kwargs))
            except Exception as error:  # the forward is anyone's code, and may need a GPU or other inputs
                errors.append(f"{type(error).__name__}: {error}")
        return outputs, None if outputs else errors[0]

    def close(self) -> None:
        """Break the cycles that would keep the model's weights alive until a garbage collection."""
        for twin in self.twins:
            vars(twin).clear()
        vars(self).clear()


def _blank(value: Any) -> Any:
    """An empty object of the same class, if it keeps all its state in attributes and may be copied."""
    if (
        not hasattr(value, "__dict__")
        or isinstance(value, enum.Enum | logging.Logger)
        or hasattr(type(value), "__del__")
    ):
        return None
    try:
        return None if any(vars(base).get("__slots__") for base in type(value).__mro__) else object.__new__(type(value))
    except TypeError:  # it is a class, a function or some other object of C's
        return None


def unwrapped(module: nn.Module) -> nn.Module:
    """What `torch.compile` or data parallelism has wrapped."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = child_of(module, "_orig_mod")
    return module if inner is None else unwrapped(inner)


def _of_tensor(tensor: Tensor) -> Tensor:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
    if is_plain and not tensor.is_floating_point() and not tensor.is_complex() and tensor.numel() <= _KEPT:
        return tensor.to("cpu", copy=True)
    twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(twin, False) if isinstance(tensor, nn.Parameter) else twin


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """With no warnings, in PyTorch's default modes, and with the generators put back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        for context in (
            warnings.catch_warnings(),
            hf.without_logging(),
            torch.random.fork_rng([]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            stack.enter_context(context)  # type: ignore[arg-type]
        warnings.simplefilter("ignore")
        random.seed(0)  # so that every process of a job records the same branch
        torch.default_generator.manual_seed(0)
        yield
