"""The deferred values that layers can read in a fused node: a tensor, or its norm."""

from collections.abc import Sequence
from typing import Any

import torch

from gpuopt.nn.deferred.value import Deferred
from gpuopt.nn.observers import runs_as_stock
from gpuopt.ops.norm.function import DEFAULT_EPS, normalize_last, result_dtype
from gpuopt.ops.norm.reference import Form, Norm
from gpuopt.quant.linear.function import try_fused
from gpuopt.quant.linear.node import Projection, Residual
from gpuopt.runtime.checks import is_local_float
from gpuopt.runtime.compat import is_exporting

Tensor = torch.Tensor
_NORM_ARGUMENTS = {
    "rms_norm": ("normalized_shape", "weight", "eps"),
    "layer_norm": ("normalized_shape", "weight", "bias", "eps"),
}


def is_last(dim: Any, ndim: int) -> bool:
    return isinstance(dim, int) and dim in (-1, ndim - 1)


def norm_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Form | None:
    """The form of a call of `F.rms_norm` or `F.layer_norm`, if a kernel does the same."""
    if name not in _NORM_ARGUMENTS or not isinstance(args[0], Deferred):
        return None
    x, given = args[0], dict(zip(_NORM_ARGUMENTS[name], args[1:], strict=False), **kwargs)
    weight, centered = given.get("weight"), name == "layer_norm"
    eps = given.get("eps", 1e-5 if centered else None)
    if not isinstance(given["normalized_shape"], (tuple, list)) or tuple(given["normalized_shape"]) != x.shape[-1:]:
        return None
    dtype = result_dtype(x, x.dtype, weight, False, centered)  # type: ignore[arg-type]
    form = Form(
        weight, Norm(dtype, DEFAULT_EPS if eps is None else float(eps), 0.0, False, centered), given.get("bias")
    )
    return form if fits(x, form) else None


def _halved(projections: list[Any], halves: Sequence[int | None], is_packed: bool) -> list[Any]:
    """With these halves in place of the first ones, or None where there is none. Both of a packed layer are one cut."""
    cut = None
    for index, half in enumerate(halves):
        if half is not None and projections[index] is not None:
            shares = is_packed and cut is not None
            cut = cut if shares else projections[index].halves()
            projections[index] = None if cut is None else cut[half].sharing_mask() if shares else cut[half]
    return projections


class Source(Deferred):
    early: Sequence[tuple[Any, Tensor, Any]] = ()  # layers that have run with another, their outputs and settings

    def pending(self) -> "Normed | None":
        """The norm that this value is, if that has not been computed."""
        return None

    def run(
        self,
        layers: Sequence[Any],
        activation: str | None = None,
        halves: Sequence[int | None] = (),
        adds: bool = False,
    ) -> Sequence[Tensor] | None:
        """The outputs of one node, or None if the layers do not allow it.

        An MLP may take `halves` of its first layer. If it `adds`, the input of the pending norm is added to its output.
        """
        if not all([hasattr(layer, "_projection") and runs_as_stock(layer) for layer in layers]):
            return None
        projections = [layer._projection() for layer in layers]
        projections = _halved(projections, halves, len(halves) > 1 and layers[0] is layers[1])
        if any([projection is None for projection in projections]):
            return None
        normed = self.pending()
        outputs = None if normed is None else normed.join(projections, activation, adds)
        return try_fused(self.value(), projections, activation) if outputs is None and not adds else outputs

    def output(self, layer: Any) -> Tensor:
        """A layer's. The others of its group run with it, and their outputs wait for their calls."""
        for index, (other, output, settings) in enumerate(self.early):
            if other is layer:
                self.early = [*self.early[:index], *self.early[index + 1 :]]
                return output if layer._settings() == settings else layer._multiply(self.value())
        layers = self.scope.group(self.key, layer)
        outputs = self.run(layers)
        if outputs is None:
            return layer._multiply(self.value())
        pairs = list(zip(layers, outputs, strict=True))
        self.early = [*self.early, *[(other, y, other._settings()) for other, y in pairs if other is not layer]]
        return next(iter([y for other, y in pairs if other is layer]))


class Stream(Source):
    """A tensor that may be both normalized and added to, as a block's residual is."""

    onward: Tensor | None = None  # the same values, whose gradient a node adds to that of its norm

    def residual(self) -> Tensor:
        """The value, for a sum or a node."""
        value = self.value()
        return value if self.onward is None or self.before is not None else self.onward

    def terms(self) -> tuple[Tensor, Tensor | None]:
        """The value, or the two tensors whose sum it is."""
        return self.residual(), None


class Normed(Source):
    def __init__(self, parent: Stream, form: Form) -> None:
        super().__init__(parent.scope)
        self.parent, self.form = parent, form
        self.will_read(form.weight, form.bias)

    def sizes(self) -> tuple[torch.Size, torch.dtype]:
        return self.parent.sizes()[0], self.form.norm.dtype

    def pending(self) -> "Normed | None":
        return self if self.made is None else None

    def join(self, projections: Sequence[Projection], activation: str | None, adds: bool) -> Sequence[Tensor] | None:
        """The outputs of a node that starts with this norm, and with any sum before it."""
        self.check_parameters()
        parent, (x, addend) = self.parent, self.parent.terms()
        # An exported program would lose the backward that takes the gradient of a passed x to the node.
        passes = self.scope.grad and x.requires_grad and addend is None and not is_exporting()
        use = "added" if adds else "passed" if passes else None
        outputs = try_fused(x, projections, activation, self.form, Residual(use, addend))
        if outputs is None:
            return None
        self.is_skipped = True
        if addend is not None:
            parent.keep(outputs[-1])
            parent.is_skipped = True
        elif use == "passed":
            parent.onward = outputs[-1]
        else:
            return outputs
        return outputs[:-1]

    def compute(self) -> Tensor:
        x, addend = self.parent.terms()
        outputs = normalize_last(x, self.form, addend)
        if addend is not None:
            self.parent.keep(outputs[1])
            self.parent.is_skipped = True
        return outputs[0]


def fits(x: Deferred, form: Form | None) -> bool:
    """Whether the kernels take this norm of x."""
    if form is None:
        return False
    given = [each for each in (form.weight, form.bias) if each is not None]
    return all([is_local_float(each) and each.device == x.device and each.shape == x.shape[-1:] for each in given])
