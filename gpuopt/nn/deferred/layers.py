"""The deferred values on the way from a module's input, through a norm, to projections or to a whole MLP."""

from collections.abc import Sequence
from typing import Any

import torch

from gpuopt.nn.deferred.rotary import Heads
from gpuopt.nn.deferred.scope import Scope
from gpuopt.nn.deferred.source import Normed, Source, Stream, is_last, norm_of
from gpuopt.nn.deferred.value import VIEWS, VIEWS_AND_PARTS, Deferred, resolve
from gpuopt.ops.activation.function import APPROXIMATIONS, gelu, swiglu
from gpuopt.ops.activation.reference import ACTIVATIONS
from gpuopt.runtime.checks import is_local_float

Tensor = torch.Tensor


class Tracked(Stream):
    """A module's input, or what it has been added to or viewed as. It may be a deferred norm of the caller's."""

    normed: Source | None = None  # that norm

    def __init__(self, scope: Scope, given: Any) -> None:
        super().__init__(scope)
        if isinstance(given, Source):
            self.normed = given
        else:
            self.is_free = True
            self.keep(given)

    def compute(self) -> Tensor:
        assert self.normed is not None
        return self.normed.value()

    def realize(self, writes: bool = False) -> Tensor:
        made = super().realize(writes)
        return made if self.normed is None else self.normed.realize(writes)

    def is_open(self) -> bool:
        return super().is_open() and (self.normed is None or self.normed.is_open())

    def sizes(self) -> tuple[torch.Size, torch.dtype]:
        return super().sizes() if self.normed is None else self.normed.sizes()

    def pending(self) -> Normed | None:
        return None if self.normed is None or self.before is not None else self.normed.pending()

    def accept(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in ("add", "add_") and len(args) == 2 and not kwargs and self.is_free:
            other = args[1] if args[0] is self else args[0]
            if name == "add" and (total := self._plus(other)) is not None:
                return total
            if isinstance(other, (Deferred, Tensor)):
                first = args[0].realize(name == "add_") if isinstance(args[0], Deferred) else args[0]
                return _follow(self, "add", first + resolve(args[1]) if name == "add" else first.add_(resolve(args[1])))
        if name in VIEWS and self.is_free:
            return _view(self, name, args, kwargs)
        return None if (form := norm_of(name, args, kwargs)) is None else self.normalize(form)

    def _plus(self, other: Any) -> Any:
        """The sum, if a node makes it or may. A node's is contiguous, where PyTorch's keeps the layout of its terms."""
        if not self.is_dense():
            return None
        if isinstance(other, Branch) and (total := other.added_to(self)) is not None:
            return _follow(self, "add", total)
        if isinstance(other, Tracked) and other.is_free and other.scope is self.scope:
            other.taken["addend"] = 1  # so that it keeps a copy if it is written to
        elif is_local_float(other := resolve(other)) and other.device == self.device:
            other = Tracked(self.scope, other)
            if other.version is None and not torch.compiler.is_compiling():  # a write to it would go unseen
                return None
        else:
            return None
        return self.derive("add", Summed(self, other)) if other.shape == self.shape and other.is_dense() else None

    def is_dense(self) -> bool:
        return self.made is None or self.made.is_contiguous()

    def project(self, layer: Any) -> Any:
        return self.derive("linear", Projected(self, layer))

    def normalize(self, form: Any) -> Any:
        return self.derive("norm", TrackedNorm(self, form))


def _follow(value: Source, name: str, result: Tensor) -> Any:
    """The result of a step that has been computed, tracked in its turn."""
    fits = is_local_float(result) and result.device == value.device
    return value.derive(name, Tracked(value.scope, result)) if fits else result


def _view(value: Source, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _follow(value, "view", getattr(value.realize(True), name)(*args[1:], **kwargs)) if args[0] is value else None


class Summed(Tracked):
    """A residual sum, which the norm that reads it can make."""

    is_free = True

    def __init__(self, first: Tracked, second: Tracked) -> None:
        Deferred.__init__(self, first.scope)
        (shape, own), other = first.sizes(), second.dtype
        self.expected = shape, torch.promote_types(own, other)
        self.parts: Sequence[Tracked] = (first, second) if own == self.expected[1] else (second, first)

    def sizes(self) -> tuple[torch.Size, torch.dtype]:
        return self.expected if self.made is None else super().sizes()

    def keep(self, made: Tensor) -> None:
        super().keep(made)
        self.parts = ()  # their memory may go

    def terms(self) -> tuple[Tensor, Tensor | None]:
        return (self.parts[0].residual(), self.parts[1].residual()) if self.parts else super().terms()

    def compute(self) -> Tensor:
        return self.parts[0].residual() + self.parts[1].residual()


class TrackedNorm(Normed):
    def accept(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _view(self, name, args, kwargs) if name in VIEWS else None

    def project(self, layer: Any) -> Any:
        return self.derive("linear", Projected(self, layer))


class Projected(Deferred):
    """A layer's output, or the half of it on one `side`."""

    halves: Sequence[Tensor] = ()

    def __init__(self, source: Source, layer: Any, whole: "Projected | None" = None, side: int = 0) -> None:
        super().__init__(source.scope)
        self.source, self.layer, self.whole, self.side = source, layer, whole, side
        self.will_call(layer)

    def compute(self) -> Tensor:
        if self.whole is None:
            return self.source.output(self.layer)
        if not self.whole.halves:  # cut together, so that autograd joins their gradients in one copy
            self.whole.halves = self.whole.value().chunk(2, -1)
        return self.whole.halves[self.side]

    def realize(self, writes: bool = False) -> Tensor:
        return super().realize(writes) if self.whole is None else self.whole.realize(writes).chunk(2, -1)[self.side]

    def is_open(self) -> bool:
        return super().is_open() if self.whole is None else self.whole.is_open()

    def sizes(self) -> tuple[torch.Size, torch.dtype]:
        shape, dtype = self.source.sizes()
        width = self.layer._width() // (1 if self.whole is None else 2)
        return shape[:-1] + (width,), self.scope.autocast or dtype

    def accept(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args[0] is not self:
            return None
        if name in ("silu", "relu", "gelu") and len(args) == 1 and not kwargs.get("inplace"):
            kind = APPROXIMATIONS.get(kwargs.get("approximate", "none")) if name == "gelu" else name
            return None if kind is None else self.derive("activation", Activated(self, kind, None))
        if name in ("chunk", "split") and self._is_halved(name, [*args[1:], *kwargs.values()], list(kwargs)):
            return tuple([self.derive("half", Projected(self.source, self.layer, self, side)) for side in (0, 1)])
        if name in VIEWS_AND_PARTS or norm_of(name, args, kwargs) is not None:
            return (heads := Heads.like(self)).accept(name, (heads, *args[1:]), kwargs)
        return None

    def _is_halved(self, name: str, values: list[Any], keywords: list[str]) -> bool:
        if self.whole is not None or len(values) != 2 or keywords[-1:] not in ([], ["dim"]):
            return False
        width = self.shape[-1]
        return is_last(values[1], self.ndim) and width % 2 == 0 and values[0] == (2 if name == "chunk" else width // 2)

    def normalize(self, form: Any) -> Any:
        return Heads.like(self).normalize(form)


class Activated(Deferred):
    """The activation of one projection, times any other of the same input."""

    def __init__(self, gate: Projected, kind: str, up: Projected | None, ungated: "Activated | None" = None) -> None:
        super().__init__(gate.scope)
        self.gate, self.kind, self.up, self.ungated = gate, kind, up, ungated

    def sizes(self) -> tuple[torch.Size, torch.dtype]:
        return self.gate.sizes()

    def compute(self) -> Tensor:
        gate, up = self.gate.value(), None if self.up is None else self.up.value()
        if up is not None and is_local_float(gate) and is_local_float(up) and gate.dtype == up.dtype:
            return swiglu(gate, up, activation=self.kind)
        if self.kind.startswith("gelu") and is_local_float(gate):
            result = gelu(gate, "none" if self.kind == "gelu" else "tanh")
        else:
            result = ACTIVATIONS[self.kind][0](gate)
        return result if up is None else result * up

    def accept(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name != "mul" or len(args) != 2 or kwargs or self.up is not None:
            return None
        up = args[1] if args[0] is self else args[0]
        if (
            isinstance(up, Projected)
            and up.source is self.gate.source
            and up.shape == self.shape
            and up is not self.gate
        ):
            return self.derive("gate", Activated(self.gate, self.kind, up, self))
        return None

    def project(self, layer: Any) -> Any:
        self.scope.note("mlp", self, self.parts(), layer)
        normed = self.gate.source.pending()
        return self.output(layer) if normed is None else normed.derive("mlp", Branch(normed, self, layer))

    def parts(self) -> Sequence[Projected]:
        return [self.gate] if self.up is None else [self.gate, self.up]

    def run(self, layer: Any, adds: bool = False) -> Tensor | None:
        """The whole MLP as one node, if none of it has been computed and its layers allow."""
        parts, ungated = self.parts(), self if self.ungated is None else self.ungated
        wholes = [part if part.whole is None else part.whole for part in parts]
        if not all([value.made is None for value in (self, ungated, *wholes)]):
            return None
        for part in parts:
            part.check_parameters()
        halves = [None if part.whole is None else part.side for part in parts]
        outputs = self.gate.source.run([*[part.layer for part in parts], layer], self.kind, halves, adds)
        if outputs is None:
            return None
        for value in (self, ungated, *parts):
            value.is_skipped = True
        return outputs[0]

    def output(self, layer: Any) -> Tensor:
        output = self.run(layer)
        return layer._multiply(self.value()) if output is None else output


class Branch(Deferred):
    """The output of an MLP behind a norm. It is a value of the module that called the norm, and is returned to that."""

    def __init__(self, normed: Normed, hidden: Activated, layer: Any) -> None:
        super().__init__(normed.scope)
        self.normed, self.hidden, self.layer = normed, hidden, layer
        self.will_call(layer)

    def sizes(self) -> tuple[torch.Size, torch.dtype]:
        shape, dtype = self.hidden.sizes()
        return shape[:-1] + (self.layer._width(),), dtype

    def compute(self) -> Tensor:
        return self.hidden.output(self.layer)

    def added_to(self, stream: Stream) -> Tensor | None:
        """Its sum with the input of its norm, if its node can make that."""
        if stream is not self.normed.parent or self.made is not None or self.is_skipped:
            return None
        self.check_parameters()
        total = self.hidden.run(self.layer, adds=True)
        if total is not None:
            self.is_skipped = True
            self.scope.note("residual", self)
        return total
