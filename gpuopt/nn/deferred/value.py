"""`Deferred`: the base of the deferred values, which gives every use that they do not know the real one."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpuopt.nn.deferred.scope import Scope
from gpuopt.runtime import compat

Tensor = torch.Tensor
VIEWS = ("view", "reshape", "transpose", "permute", "flatten", "unflatten", "unsqueeze", "squeeze", "contiguous")
VIEWS_AND_PARTS = (*VIEWS, "getitem", "chunk", "split", "unbind")
_OPERATORS = {
    **{f"__{side}{name}__": name for name in ("add", "mul") for side in ("", "r")},
    **{"__neg__": "neg", "__getitem__": "getitem", "__truediv__": "div", "__iadd__": "add_", "__setitem__": "set_"},
    **{f"__i{name}__": f"{name}_" for name in ("sub", "mul", "truediv", "pow")},
}
_OTHERS = "sub rsub rtruediv pow rpow matmul rmatmul floordiv mod pos abs eq ne lt le gt ge len iter bool float"
_OTHER_OPERATORS = [f"__{name}__" for name in _OTHERS.split()]
_METHODS = (*VIEWS, "chunk", "split", "unbind", "to", "float", "type_as", "add", "mul", "div", "neg", "relu", "tanh")
_ALIASES = (*VIEWS_AND_PARTS, "narrow", "select", "view_as", "detach", "data", "T", "mT")
_BUILTINS = [(getattr(operator, name), name) for name in (*_OPERATORS, *_OTHER_OPERATORS) if hasattr(operator, name)]
_IDENTITIES = ("dropout", "float", "to", "type_as")  # with some arguments
_SYNONYMS = {"multiply": "mul", "concat": "cat", "true_divide": "div", "negative": "neg"}


class Deferred:
    """A tensor that has not been computed, or whose uses are being followed. It is not a `torch.Tensor`.

    Each public name of a Tensor is passed on to the real value, so a subclass must use none for anything else.
    """

    key = ""
    made: Tensor | None = None
    version: int | None = None  # that of `made`, unless it has none
    before: Tensor | None = None  # a copy from before the forward wrote to the real value
    is_out = False  # the forward has the real value
    is_nested = False
    is_free = False  # the real value exists already, or is no more than a sum
    is_skipped = False  # a fused node has run without it
    reads: tuple[tuple[Tensor, int], ...] = ()  # the parameters that it will read, and their versions
    calls: tuple[Any, tuple[Any, ...]] = None, ()  # a layer, and the parameters that `functional_call` may take back
    settings: tuple[Any, ...] = ()  # that layer's, when it was called

    def __init__(self, scope: Scope) -> None:
        self.scope, self.taken = scope, {}  # type: tuple[Scope, dict[str, int]]

    def compute(self) -> Tensor:
        raise NotImplementedError

    def accept(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of the op with this name, which has this value among its arguments. None if it is not known."""
        return None

    def project(self, layer: Any) -> Any:
        """The output of a converted layer."""
        return layer._multiply(self.realize())

    def normalize(self, form: Any) -> Any:
        """The result of a norm of this form, or None to leave that to the norm."""
        return None

    def sizes(self) -> tuple[torch.Size, torch.dtype]:
        value = self.value() if self.made is None else self.made
        return value.shape, value.dtype

    def value(self) -> Tensor:
        """What this was when it was made, for the values that were made from it."""
        if self.before is not None:
            return self.before
        if self.made is None:
            self.check_parameters()
            if self.scope.is_as_entered():
                self.keep(self.compute())
            else:
                with _as_entered(self.scope):
                    self.keep(self.compute())
        elif self.version is not None and self.made._version != self.version:
            raise self.scope.refusal("changed a tensor, by another name for it, before a fused node had read it")
        assert self.made is not None
        return self.made

    def keep(self, made: Tensor) -> None:
        self.made = made
        if not (torch.compiler.is_compiling() or made.is_inference()):
            self.version = made._version

    def will_read(self, *parameters: Tensor | None) -> None:
        if not torch.compiler.is_compiling():
            self.reads = tuple([(x, x._version) for x in parameters if x is not None and not x.is_inference()])

    def will_call(self, layer: Any) -> None:
        self.calls, self.settings = (layer, layer._held()), layer._settings()
        self.will_read(*self.calls[1])

    def check_parameters(self) -> None:
        layer, held = self.calls
        is_same = layer is None or all([a is b for a, b in zip(layer._held(), held, strict=False)])
        for parameter, version in self.reads:
            is_same = is_same and parameter._version == version
        if not is_same:
            raise self.scope.refusal("changed a layer's weight between that layer's call and its fused node")
        if self.settings and layer._settings() != self.settings:
            raise self.scope.refusal("switched or scaled an adapter between its layer's call and its fused node")

    def realize(self, writes: bool = False) -> Tensor:
        """For the forward, which may go on to change it."""
        if not self.scope.is_as_entered():
            self.scope.note("elsewhere", self)
            _refuse_hidden_use(self.scope)
        made = self.value() if self.made is None else self.made
        if writes and self.before is None and self.taken:
            self.before = self.value().clone()
            self.scope.note("written", self)
        self.is_out = self.is_out or writes or not self.is_free
        self.scope.note("needed", self)
        if self.is_skipped and made.requires_grad and not torch.compiler.is_compiling():
            error = self.scope.refusal(
                "gave out a value that a fused node had skipped, whose gradient is now asked for"
            )
            made.register_hook = made.retain_grad = functools.partial(_raise, str(error))  # type: ignore[method-assign, assignment]
        return made

    def is_open(self) -> bool:
        """Whether a step from here can be deferred."""
        is_unchanged = self.version is None or self.made._version == self.version  # type: ignore[union-attr]
        return is_unchanged and not self.is_out and self.scope.is_as_entered()

    def derive(self, name: str, value: "Deferred") -> Any:
        """The value that a step has made of this one, or else its real value."""
        count = self.taken.get(name, 0)
        self.taken[name] = count + 1
        return self.scope.admit(value, f"{self.key}/{name}{count}")

    @property
    def shape(self) -> torch.Size:
        return self.sizes()[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.sizes()[1]

    @property
    def device(self) -> torch.device:
        return self.scope.device

    @property
    def ndim(self) -> int:
        return len(self.sizes()[0])

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this before it says no."""
        if "scope" in self.__dict__:  # the compiler asks it of objects that it has not initialised
            self.scope.asked(self)
        return type(self)

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return repr(self.realize())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.realize().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        # A strict export passes Python's own operators, whose names it cannot read.
        builtins = (
            [name for builtin, name in _BUILTINS if builtin is func] if torch.compiler.is_dynamo_compiling() else []
        )
        name, kwargs = builtins[0] if builtins else getattr(func, "__name__", ""), kwargs or {}
        name = _OPERATORS.get(name) or _SYNONYMS.get(name) or name
        result = step(name, tuple(args), kwargs)
        if result is not None:
            return result
        args, kwargs = _real_arguments(name, args, kwargs)
        return func(*args, **kwargs)


class Held(Deferred):
    """A real tensor that a deferred value will read."""

    is_free = True

    def __init__(self, scope: Scope, x: Tensor) -> None:
        super().__init__(scope)
        self.keep(x)


class InTuples(torch.overrides.TorchFunctionMode):
    """For the compiler, which does not look for deferred values in a tuple, as `torch.cat` is given them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        values = args[0] if args and isinstance(args[0], (tuple, list)) else args
        if any([isinstance(value, Deferred) for value in values]):
            return Deferred.__torch_function__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


def step(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the first deferred argument that knows this op makes of it, or None."""
    values = []
    for value in args[0] if args and type(args[0]) in (tuple, list) else args[:2]:
        if isinstance(value, Deferred):
            if not value.is_open():
                return None
            values.append(value)
    for value in values:
        if name in _IDENTITIES and value is args[0] and _is_identity(name, args, kwargs):
            return value
        result = value.accept(name, args, kwargs)
        if result is not None:
            return result
    return None


def _is_identity(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether PyTorch would return the first argument as it is."""
    if name == "dropout":
        return kwargs.get("p") == 0 or kwargs.get("training") is False
    x, others = args[0], [*args[1:], *[value for key, value in kwargs.items() if key != "non_blocking"]]
    if name == "float":
        return not others and x.dtype == torch.float32
    if name == "type_as" and isinstance(others[0], Tensor):
        others = [others[0].dtype, others[0].device]
    for other in others:
        if isinstance(other, (str, int)) and not isinstance(other, bool):
            other = torch.device(other)
        if not (
            other == x.dtype
            if isinstance(other, torch.dtype)
            else isinstance(other, torch.device) and other == x.device
        ):
            return False
    return True


def _may_write(name: str) -> bool:
    """Whether an op changes its first argument, or gives a view through which the forward could."""
    return name in _ALIASES or (name.endswith("_") and not name.endswith("__"))


def _real_arguments(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if args and isinstance(args[0], Deferred) and (_may_write(name) or kwargs.get("inplace")):
        args[0].realize(True)
    if isinstance(kwargs.get("out"), Deferred):
        kwargs["out"].realize(True)
    return resolve(args), resolve(kwargs)


def resolve(value: Any, real: Callable[[Any], Any] | None = None) -> Any:
    """With real values in place of any deferred ones, through tuples, and in lists, dicts and dataclasses."""
    if isinstance(value, Deferred):
        return value.realize() if real is None else real(value)
    if value is None or isinstance(value, Tensor):
        return value
    if not isinstance(value, (tuple, list, dict)):
        if not isinstance(value, type) and hasattr(value, "__dataclass_fields__"):
            for name in [field.name for field in dataclasses.fields(value)]:
                if isinstance(held := getattr(value, name, None), (Deferred, tuple, list, dict)):
                    object.__setattr__(value, name, resolve(held, real))
        return value
    items = list(value.items() if isinstance(value, dict) else enumerate(value))
    found = [resolve(item, real) if isinstance(item, (Deferred, tuple, list, dict)) else item for _, item in items]
    changed = [
        (key, new)
        for (key, old), new in zip(items, found, strict=True)
        if isinstance(old, Deferred) or (isinstance(old, tuple) and old is not new)
    ]
    if isinstance(value, tuple):
        return value if not changed else type(value)(*found) if hasattr(value, "_fields") else tuple(found)
    for key, new in changed:
        value[key] = new
    return value


def _method(attribute: str, name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        result = step(name, (args[0], self) if reflected else (self, *args), kwargs)
        if result is not None:
            return result
        args, kwargs = _real_arguments(name, (self, *args), kwargs)
        return getattr(args[0], attribute)(*args[1:], **kwargs)

    return method


for _attribute, _name in _OPERATORS.items():
    setattr(Deferred, _attribute, _method(_attribute, _name, _attribute.startswith("__r")))
for _name in (*_METHODS, *_OTHER_OPERATORS):
    setattr(Deferred, _name, _method(_name, _name))


def _attribute_of_tensor(name: str) -> property:
    def read(self: Deferred) -> Any:
        return getattr(self.realize(_may_write(name)), name)

    def assign(self: Deferred, value: Any) -> None:
        setattr(self.realize(True), name, resolve(value))

    return property(read, assign if name in ("data", "requires_grad", "grad") else None)


# A `__getattr__` would slow down every attribute of these classes, by a sixth of a block's host time.
for _name in dir(Tensor):
    if not _name.startswith("_") and not hasattr(Deferred, _name):
        setattr(Deferred, _name, _attribute_of_tensor(_name))


@contextlib.contextmanager
def _as_entered(scope: Scope) -> Iterator[None]:
    """A checkpoint that began since will find the value made when it repeats, and so must not have saved for it."""
    hooks = scope.hooks or (Tensor.detach, lambda x: x)
    is_hooked = compat.saved_tensors_hooks() != scope.hooks
    with (
        torch.set_grad_enabled(scope.grad),
        torch.autocast(scope.kind, scope.autocast, scope.autocast is not None),
        torch.autograd.graph.saved_tensors_hooks(*hooks) if is_hooked else contextlib.nullcontext(),
    ):
        yield


def _raise(message: str, *_: Any) -> None:
    raise RuntimeError(message)


def _refuse_hidden_use(scope: Scope) -> None:
    """A custom Function has not seen a tensor among its inputs, so it would give this value no gradient."""
    if scope.grad and not torch.compiler.is_compiling() and compat.is_in_function():
        raise scope.refusal("gave a deferred tensor to an autograd.Function or a reentrant checkpoint")
