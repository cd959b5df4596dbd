"""The deferred values on the way from a projection to `x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin`."""

from typing import Any

import torch

from gpuopt.nn.deferred.scope import Scope
from gpuopt.nn.deferred.source import is_last, norm_of
from gpuopt.nn.deferred.value import VIEWS_AND_PARTS, Deferred, Held, resolve
from gpuopt.ops.norm.function import normalize_last
from gpuopt.ops.norm.reference import Form, Norm
from gpuopt.ops.rotary.function import find_misfit, rotated
from gpuopt.runtime.checks import is_local_float
from gpuopt.runtime.compat import compiles_a_subgraph

Tensor = torch.Tensor


class Heads(Deferred):
    """A view of a projection's output."""

    is_free = True

    def __init__(self, scope: Scope, x: Tensor | None) -> None:
        super().__init__(scope)
        if x is not None:
            self.keep(x)

    @staticmethod
    def like(value: Deferred) -> "Heads":
        """The value, computed. It goes on counting that one's steps."""
        heads = Heads(value.scope, value.value())
        heads.key, heads.taken = value.key, value.taken
        return heads

    def operands(self) -> tuple[Tensor, Form | None]:
        """A tensor, and any norm of it that has not been computed."""
        return self.value(), None

    def normalize(self, form: Form) -> Any:
        return self.derive("norm", NormedHeads(self, form, None))

    def accept(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "mul":
            return _term(self, self, args, kwargs)
        if args[0] is not self:
            return None
        if name == "getitem" and (side := self._side(args[1])) is not None:
            return self.derive("half", Half(self, side))
        if name not in VIEWS_AND_PARTS:
            return None if (form := norm_of(name, args, kwargs)) is None else self.normalize(form)
        values = [*args[1:], *kwargs.values()]
        if (
            name == "chunk"
            and len(values) == 2
            and values[0] == 2
            and is_last(values[1], self.ndim)
            and _can_halve(self.shape)
        ):
            return tuple([self.derive("half", Half(self, side)) for side in (0, 1)])
        x = self.realize()
        views = x[resolve(args[1])] if name == "getitem" else getattr(x, name)(*args[1:], **kwargs)
        if isinstance(views, Tensor):
            return self._view(views)
        return tuple([self._view(view) for view in views])

    def _view(self, view: Tensor) -> Any:
        return self.derive("view", Heads(self.scope, view)) if is_local_float(view) else view

    def _side(self, index: Any) -> int | None:
        if not (isinstance(index, tuple) and len(index) == 2 and index[0] is ... and isinstance(index[1], slice)):
            return None
        start, stop, shape = index[1].start, index[1].stop, self.sizes()[0]
        if index[1].step is not None or isinstance(start, Tensor) or isinstance(stop, Tensor) or not _can_halve(shape):
            return None
        half = shape[-1] // 2
        return 0 if start is None and stop == half else 1 if stop is None and start == half else None


def _can_halve(shape: torch.Size) -> bool:
    """A half goes to `torch.cat`, where a compiled subgraph could not see that it is deferred."""
    if torch.compiler.is_dynamo_compiling() and compiles_a_subgraph():
        return False
    return len(shape) > 0 and shape[-1] % 2 == 0


class NormedHeads(Heads):
    """The norm of each head of the `parent`. With `dims` and no `form`, the parent is that norm, and is transposed."""

    is_free = False

    def __init__(self, parent: Heads, form: Form | None, dims: list[int] | None) -> None:
        super().__init__(parent.scope, None)
        self.parent, self.form, self.dims = parent, form, dims or []
        shape, dtype = parent.sizes()
        if form is None:
            sizes, (i, j) = list(shape), self.dims
            sizes[i], sizes[j] = shape[j], shape[i]
            self.expected = torch.Size(sizes), dtype
        else:
            self.expected = shape, form.norm.dtype
            self.will_read(form.weight, form.bias)

    def compute(self) -> Tensor:
        return (
            self.parent.value().transpose(*self.dims)
            if self.form is None
            else normalize_last(self.parent.value(), self.form)[0]
        )

    def realize(self, writes: bool = False) -> Tensor:
        return self.parent.realize(writes).transpose(*self.dims) if self.form is None else super().realize(writes)

    def is_open(self) -> bool:
        return self.parent.is_open() if self.form is None else super().is_open()

    def operands(self) -> tuple[Tensor, Form | None]:
        if self.form is None:
            x, form = self.parent.operands()
            return x.transpose(*self.dims), form
        self.check_parameters()
        return (self.parent.value(), self.form) if self.made is None else (self.value(), None)

    def sizes(self) -> tuple[torch.Size, torch.dtype]:
        return self.expected

    def accept(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "transpose":
            dims, ndim = [*args[1:], *kwargs.values()], len(self.expected[0])
            leading = [dim for dim in dims if isinstance(dim, int) and -ndim <= dim < ndim - 1 and dim != -1]
            if len(dims) == len(leading) == 2:
                return self.derive("view", NormedHeads(self, None, dims))
        return Heads.accept(self, name, args, kwargs)


class Half(Deferred):
    """The first or the second half of each head. It may be the part of a head that is rotated."""

    part: Heads | None = None

    def __init__(self, heads: Heads, side: int) -> None:
        super().__init__(heads.scope)
        self.heads, self.side = heads, side

    def compute(self) -> Tensor:
        width = self.shape[-1]
        return self.heads.value().narrow(-1, self.side * width, width)

    def realize(self, writes: bool = False) -> Tensor:
        width = self.shape[-1]
        return self.heads.realize(writes).narrow(-1, self.side * width, width)

    def is_open(self) -> bool:
        return self.heads.is_open()

    def sizes(self) -> tuple[torch.Size, torch.dtype]:
        shape, dtype = self.heads.sizes()
        return shape[:-1] + (shape[-1] // 2,), dtype

    def accept(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "neg":
            return self.derive("neg", Negated(self)) if self.side == 1 and not kwargs else None
        if name not in ("mul", "getitem", "chunk"):
            return None
        if self.part is None:
            self.part = Heads.like(self)
        return self.part.accept(name, tuple([self.part if each is self else each for each in args]), kwargs)


class Negated(Deferred):
    def __init__(self, second: Half) -> None:
        super().__init__(second.scope)
        self.second = second

    def compute(self) -> Tensor:
        return -self.second.value()

    def accept(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values, heads = [*args[1:], *kwargs.values()], self.second.heads
        if name != "cat" or len(args[0]) != 2 or len(values) != 1 or not is_last(values[0], heads.ndim):
            return None
        first, second = args[0]
        if first is self and isinstance(second, Half) and second.heads is heads and second.side == 0:
            return self.derive("cat", Turned(self, second))
        return None


class Turned(Deferred):
    def __init__(self, first: Negated, second: Half) -> None:
        super().__init__(first.scope)
        self.first, self.second = first, second

    def compute(self) -> Tensor:
        return torch.cat((self.first.value(), self.second.value()), -1)

    def accept(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _term(self, self.second.heads, args, kwargs) if name == "mul" else None


def _term(value: Deferred, heads: Heads, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs or len(args) != 2:
        return None
    table = args[1] if args[0] is value else args[0]
    if isinstance(table, Deferred):
        table = table.realize() if table.is_free and table is not value else None
    fits = is_local_float(table) and table.device == value.scope.device
    return value.derive("mul", Term(value, heads, table)) if fits else None


class Term(Deferred):
    """The heads times their cosines, or the turned heads times their sines."""

    def __init__(self, factor: Deferred, heads: Heads, table: Tensor) -> None:
        super().__init__(factor.scope)
        self.factor, self.heads, self.table = factor, heads, Held(factor.scope, table)

    def compute(self) -> Tensor:
        return self.factor.value() * self.table.value()

    def accept(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name != "add" or kwargs or len(args) != 2 or not (type(args[0]) is type(args[1]) is Term):
            return None
        straight, turned = args if type(args[1].factor) is Turned else args[::-1]
        if straight.heads is not turned.heads or type(straight.factor) is Turned or type(turned.factor) is not Turned:
            return None
        (x, form), cos, sin = self.heads.operands(), straight.table.value(), turned.table.value()
        if form is not None and (form.weight is None or form.norm.centered):
            x, form = self.heads.value(), None
        if find_misfit("x", x, cos, sin) is not None:
            return None
        self.scope.note("rotary", [straight, turned, turned.factor.second], form is not None)
        if form is None:
            return rotated(x, cos, sin, None, Norm(x.dtype, 0.0, 0.0, False))
        return rotated(x, cos, sin, form.weight, form.norm)
