"""The deferred values on the way from an output head to a cross-entropy, which then needs no logits."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from gpuopt.nn.deferred.scope import Scope, find_asker
from gpuopt.nn.deferred.value import Deferred, Held
from gpuopt.quant.head.function import linear_cross_entropy
from gpuopt.runtime import compat

Tensor = torch.Tensor
_LAYOUT = ("shape", "size", "dim", "ndim", "numel", "dtype", "requires_grad", "is_floating_point")


class LossScope(Scope):
    """One call of a head. Every step that the fused loss can take is deferred."""

    is_recorded = was_asked = False

    def __init__(self, head: nn.Module, device: torch.device, fp8_backward: bool) -> None:
        super().__init__(head, {}, device)
        self.weight, self.bias, self.fp8_backward, self.has_fused = head.weight, head.bias, fp8_backward, False

    def asked(self, value: Any) -> None:
        if self.is_recorded and find_asker() is not None:
            self.was_asked = True

    def admit(self, value: Any, key: str) -> Any:
        return value


class Logits(Deferred):
    """`scale` times the head's output for some tokens; or with a `cap`, `cap * tanh` of that."""

    scope: Any

    def __init__(self, scope: LossScope, hidden: Tensor, dtype: torch.dtype) -> None:
        super().__init__(scope)
        self.hidden, self.kind, self.scale = Held(scope, hidden), dtype, 1.0
        self.cap: float | None = None
        self.origin: tuple[Logits, str, tuple[Any, ...]] | None = None  # the logits, method and arguments that made it
        self.is_view, self.handed = False, None  # type: tuple[bool, Any]

    def sizes(self) -> tuple[torch.Size, torch.dtype]:
        return self.hidden.shape[:-1] + self.scope.weight.shape[:1], self.kind

    def compute(self) -> Tensor:
        if self.origin is None:
            return F.linear(self.hidden.value(), self.scope.weight, self.scope.bias)
        return getattr(self.origin[0].value(), self.origin[1])(*self.origin[2])

    def realize(self, writes: bool = False) -> Tensor:
        if self.origin is None or not self.is_view:
            return super().realize(writes)
        whole = self.origin[0].realize(writes)
        if self.handed is None:  # a reshape may copy, and a write must find the same copy
            self.handed = getattr(whole, self.origin[1])(*self.origin[2])
        return self.handed

    def is_open(self) -> bool:
        return self.origin[0].is_open() if self.origin is not None and self.is_view else super().is_open()

    def exists(self) -> bool:
        """Whether the head's output has been computed."""
        return self.made is not None if self.origin is None else self.origin[0].exists()

    def _then(self, method: str, arguments: tuple[Any, ...], hidden: Tensor | None = None) -> "Logits":
        logits = Logits(self.scope, self.hidden.value() if hidden is None else hidden, self.kind)
        logits.scale, logits.cap, logits.origin = self.scale, self.cap, (self, method, arguments)
        logits.is_view = hidden is not None
        return self.derive(method, logits)

    def accept(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The compiler cannot ask `is` of a symbolic number.
        if name == "mul" and len(args) == 2 and isinstance(args[1], Logits) and args[1] is self:
            args = args[::-1]
        if args[0] is not self or self.exists():
            return None
        values = args[1:]
        if name == "cross_entropy":
            return self._loss(*values, **kwargs)
        if name == "to" and list(kwargs) == ["dtype"]:
            values, kwargs = (*values, kwargs["dtype"]), {}
        if kwargs:
            return None
        if name == "float" or (name == "to" and len(values) == 1 and values[0] is torch.float32):
            logits = self._then("float", ())
            logits.kind = torch.float32
            return logits
        if name == "tanh" and self.cap is None:
            logits = self._then(name, ())
            logits.cap = 1.0
            return logits
        if name in ("mul", "div") and len(values) == 1 and isinstance(values[0], (int, float)) and values[0] > 0:
            logits, factor = self._then(name, values), values[0] if name == "mul" else 1 / values[0]
            if self.cap is None:
                logits.scale = self.scale * factor
            else:
                logits.cap = self.cap * factor
            return logits
        hidden = self._viewed(name, values)
        return None if hidden is None else self._then("__getitem__" if name == "getitem" else name, values, hidden)

    def _viewed(self, name: str, values: tuple[Any, ...]) -> Tensor | None:
        """The hidden states of the tokens that a view keeps, if it keeps each one's logits whole."""
        hidden, classes = self.hidden.value(), self.shape[-1]
        if name == "contiguous" and not values:
            return hidden
        if name == "flatten" and len(values) == 2 and values[1] % self.ndim != self.ndim - 1:
            return hidden.flatten(*values)
        if name in ("view", "reshape"):
            sizes = list(values[0] if len(values) == 1 and isinstance(values[0], (tuple, list)) else values)
            if len(sizes) < 2 or any([isinstance(size, Tensor) for size in sizes]):
                return None
            if sizes[-1] == classes or (sizes[-1] == -1 and math.prod(sizes[:-1]) == math.prod(hidden.shape[:-1])):
                return hidden.reshape(*sizes[:-1], hidden.shape[-1])
        if name == "getitem":
            index = values[0] if isinstance(values[0], tuple) else values
            if all([part is ... or isinstance(part, (slice, int)) for part in index]):
                last = index[-1] if index else ...
                is_whole = isinstance(last, slice) and last.start is None and last.stop is None and last.step is None
                if is_whole or (len(index) < self.ndim and not any([part is ... for part in index])):
                    return hidden[index]
        return None

    def _loss(
        self,
        target: Any,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        if weight is not None or size_average is not None or reduce is not None or not isinstance(target, Tensor):
            return None
        if self.ndim != 2 or target.dtype != torch.int64 or target.shape != self.shape[:1]:
            return None
        hidden, bias, scale = self.hidden.value(), self.scope.bias, self.scale * (self.cap or 1.0)
        if abs(scale - 1) > 1e-12:
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        self.scope.has_fused = True
        loss = linear_cross_entropy(
            hidden,
            self.scope.weight,
            target.to(hidden.device),
            bias=bias,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            softcap=self.cap,
            fp8_backward=self.scope.fp8_backward,
        )
        return loss if self.scope.autocast is not None else loss.to(self.kind)


class LazyLogits(Tensor):
    """The logits of an evaluation, which are computed when they are first read. `lazy` makes them."""

    _logits: Logits
    _dtype: torch.dtype
    _weight_version: int | None

    def _read(self) -> Tensor:
        if not (self._logits.exists() or torch.compiler.is_compiling()):
            weight = self._logits.scope.weight
            is_freed = not weight.is_meta and weight.untyped_storage().nbytes() == 0
            if is_freed or self._weight_version not in (None, _version(weight)):
                raise RuntimeError(
                    "fused_loss computes these logits when they are read, and the head's weight has been changed or "
                    "sharded since. Read them sooner, or call the model without labels"
                )
        if self._logits.dtype != self._dtype:
            self._logits = self._logits._then("float", ())
            self._logits.kind = self._dtype
        return self._logits.value() if self._logits.made is None else self._logits.made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func.__self__, "__name__", "") if func.__name__ == "__get__" else func.__name__
        if name in _LAYOUT or (cls is LazyLogits and compat.is_inspected_by_compiler()):
            with compat.without_subclass_functions():
                return func(*args, **(kwargs or {}))
        if name == "device":
            return args[0]._logits.device
        if name == "float" and not args[0]._logits.exists():  # as accelerate does to every output
            wide = lazy(args[0]._logits, torch.float32)
            wide._weight_version = args[0]._weight_version
            return wide
        return _call_on_real(func, args, kwargs)


class _DispatchedLogits(LazyLogits):
    """These are also read by what bypasses `__torch_function__`, such as `torch.tensor`."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _call_on_real(func, args, kwargs)


def lazy(logits: Logits, dtype: torch.dtype) -> LazyLogits:
    """The compiler cannot make a wrapper that dispatches. Its tensor is a meta one, so a bypass finds no values."""
    if torch.compiler.is_compiling():
        made: Any = torch.empty(logits.shape, dtype=dtype, device="meta").as_subclass(LazyLogits)
    else:
        made = compat.make_wrapper(_DispatchedLogits, logits.shape, dtype=dtype, device=logits.device)
    made._logits, made._dtype, made._weight_version = logits, dtype, _version(logits.scope.weight)
    return made


def _call_on_real(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = compat.tree_map_only(LazyLogits, LazyLogits._read, (args, kwargs or {}))
    return func(*args, **kwargs)


def _version(weight: Tensor) -> int | None:
    return None if torch.compiler.is_compiling() or weight.is_inference() else weight._version
