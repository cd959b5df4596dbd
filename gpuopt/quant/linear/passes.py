"""The node's forward and backward, as casts and products of the tensors that `spec.py` names. No autograd here.

Y  = X W^T    X rows,     W rows
dX = dY W     dY rows,    W columns
dW = dY^T X   dY columns, X columns

The result of a norm or an activation is never saved. Backward makes its column copy from the prologue's inputs, which
it needs anyway. Forward finds each column's amax for such a cast, and for that of W, so that neither needs a scan.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from gpuopt.ops.norm import op as norms
from gpuopt.quant.cast import expand, run_steps
from gpuopt.quant.cast.request import Cast, Copies, NormTensors, Step
from gpuopt.quant.dispatch import Stages, choose_encodings
from gpuopt.quant.linear.adapters import Adapters
from gpuopt.quant.linear.spec import Features, Gradients, Spec
from gpuopt.quant.lowrank.request import DTYPE, Thin, padded_rank
from gpuopt.quant.matmul import can_share, in_epilogue, matmul
from gpuopt.quant.operand import LowRank, Operand, Product, allocate, find_copy, name_copy
from gpuopt.quant.weight import (
    FROZEN_PARTS,
    QuantizedWeight,
    as_stored,
    decoded,
    folded,
    folds_in_registers,
    folds_to,
    holds,
    multiply_stored,
)
from gpuopt.runtime.device import Device
from gpuopt.runtime.memory import as_matrix, empty
from gpuopt.runtime.plan import Tensors, planned
from gpuopt.runtime.recording import compute, pause

Tensor = torch.Tensor
Lines = Operand | Tensor  # a copy, or for a high-precision product the matrix whose rows it reduces along
Term = tuple[Lines, Lines, Tensor, Tensor | None, Tensor | None, LowRank | None]  # as in a `Product`


def _room(matrix: Tensor, stages: Stages, columns: bool) -> Lines:
    """For a copy that is multiplied at once."""
    if stages.cast is None:
        return matrix.t() if columns else matrix
    return allocate(matrix, stages.cast, columns=columns)


def _copies(rows: Lines | None, columns: Lines | None, *others: Tensor | None, amax: Tensor | None = None) -> Copies:
    """Those of the two that are to be quantized."""
    rows, columns = (lines if isinstance(lines, Operand) else None for lines in (rows, columns))
    return Copies(rows, columns, *others)._replace(amax=amax if amax is not None and amax.shape[0] else None)


def _high_precision(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, precision: torch.dtype) -> None:
    """As nn.Linear computes it."""
    product = F.linear(a.to(precision), b.to(precision), None if bias is None else bias.to(precision))
    out.copy_(product.view(out.shape))


def _add(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch.add(a, b, out=out)


def _multiply(device: Device, precision: torch.dtype, read: Any, terms: list[Term], left: Any, right: Any) -> None:
    if left is None:
        compute(_high_precision, *terms[0][:4], precision)
    elif terms:
        matmul(device, [Product(read(term[0], left), read(term[1], right), *term[2:]) for term in terms])


class _Pass:
    """Lists the steps of a forward or a backward, from its `tensors` to what it has `made` room for."""

    def __init__(self, device: Device, spec: Spec, tensors: Tensors, made: Tensors, features: Features) -> None:
        self.device, self.spec, self.tensors, self.made, self.features = device, spec, tensors, made, features
        self.tokens, precision = math.prod(self.like().shape[:-1]), self.like().dtype
        self.adapters = Adapters(device, spec, tensors, made, self.tokens)
        self.encodings, self.steps = choose_encodings(device, spec.recipe), list[Step]()
        # An operand that products share is expanded once. No step refers to `self`: a cycle would hold the tensors.
        self._run = partial(_multiply, device, precision, lru_cache(2)(partial(expand, device)))

    def multiply(self, products: Sequence[tuple[list[Step], Term]], left: Stages, right: Stages) -> None:
        """Each product, after its casts. Those that cannot share a launch go in turn, which takes less memory."""
        for group in [products] if can_share(self.device, right.read) else [[product] for product in products]:
            self.steps += [cast for casts, _ in group for cast in casts]
            self.steps.append(partial(self._run, [term for _, term in group], left.read, right.read))

    def frozen(self, index: int) -> QuantizedWeight | None:
        if (format := self.spec.format(index)) is None:
            return None
        names = {part: f"{index}.weight.{part}" for part in FROZEN_PARTS}
        parts = {part: self.tensors[name] for part, name in names.items() if name in self.tensors}
        return QuantizedWeight(parts, self.features[index], format)

    def weight(self, index: int, stages: Stages, columns: bool) -> tuple[list[Step], Lines]:
        """The row copy or the column copy of a weight, and the steps that make it, unless it has been made."""
        name, weight, steps = f"{index}.weight", self.frozen(index), list[Step]()
        if (saved := find_copy(self.tensors, f"{name}.{'columns' if columns else 'rows'}", stages.stored)) is not None:
            return steps, saved
        if weight is None:
            matrix = self.tensors[name]
        elif stages.stored is not None and folds_to(stages.stored):
            return folded(self.device, weight, stages.stored, columns)
        elif stages.stored is not None and holds(weight, stages.stored) and not columns:
            return as_stored(self.device, weight, stages.stored)
        else:
            steps, matrix = decoded(self.device, weight)
        lines = _room(matrix, stages, columns)
        return [*steps, Cast(matrix, (self.copies(name, lines, self.encodings.w_columns),))], lines

    def like(self) -> Tensor:
        """One of the node's outputs, or of their gradients."""
        raise NotImplementedError

    def copies(self, name: str, lines: Lines, columns: Stages) -> Copies:
        """What this pass asks of a cast that makes these lines of a tensor."""
        raise NotImplementedError


class _Forward(_Pass):
    def like(self) -> Tensor:
        return self.made[self.spec.outputs[0]]

    def copies(self, name: str, lines: Lines, columns: Stages) -> Copies:
        """The rows, and what backward is given of the columns."""
        return _copies(
            lines, find_copy(self.made, f"{name}.columns", columns.stored), amax=self.made.get(f"{name}.amax")
        )

    def project(self, indices: Sequence[int], source: Cast, name: str, residual: Tensor | None = None) -> None:
        """Multiply the rows of what `source` reads, which has no targets yet, by these projections' weights."""
        encodings, products = self.encodings, list[tuple[list[Step], Term]]()
        rows = _room(source.x, encodings.x_rows, False)
        source = source._replace(targets=(self.copies(name, rows, encodings.x_columns),))
        thin = [product for index in indices for product in self.adapters.of_input(index)]
        # A plain input follows its weight, since a scan starts at the end. A frozen weight's product may come first.
        follows = source.prologue is None and not thin and not any(map(self.spec.format, indices))
        casts = self.adapters.cast(source, thin) + self.adapters.finish()
        self.steps += [] if follows else casts
        for index in indices:
            rest = self.made[f"{index}.y"], self.tensors.get(f"{index}.bias"), residual, self.adapters.terms.get(index)
            weight, stored = self.frozen(index), encodings.w_rows.stored
            if weight and isinstance(rows, Operand) and folds_in_registers(self.device, weight, rows, stored):
                self.steps.append(partial(multiply_stored, self.device, rows, weight, *rest))
            else:
                steps, w_rows = self.weight(index, encodings.w_rows, False)
                products.append((steps + casts * (follows and index == indices[0]), (rows, w_rows, *rest)))
        if products:
            self.multiply(products, encodings.x_rows, encodings.w_rows)


def _norm_prologue(spec: Spec, tensors: Tensors, *sums: Tensor) -> tuple[Any, ...]:
    """The prologue and the others of a cast of X."""
    if spec.norm is None:
        return ()
    return spec.norm, NormTensors(tensors.get("norm.weight"), tensors["rstd"], tensors.get("norm.bias"), *sums)


def allocate_forward(device: Device, options: tuple[Spec, tuple[str, ...]], tensors: Tensors) -> Tensors:
    (spec, copied), x = options, tensors["x"]
    encodings, tokens = choose_encodings(device, spec.recipe), (math.prod(x.shape[:-1]),)
    features = spec.features({name: tensor.shape for name, tensor in tensors.items()})
    made = {"rstd": empty(x, spec.norm.stats_shape(*tokens), torch.float32)} if spec.norm is not None else {}
    if spec.summed:
        made["total"] = empty(x, x.shape, x.dtype)
    for index in range(spec.projections):
        leading = x.shape[:-1] if index in spec.results else tokens
        made[f"{index}.y"] = empty(x, (*leading, features[index][0]), spec.dtype)
        if f"{index}.low" in copied:
            made[f"{index}.low"] = empty(x, (*tokens, padded_rank(tensors[f"{index}.B"].shape[1])), DTYPE)
    for name in [name for name in copied if name not in made]:
        source, rows, columns = name.removesuffix(".amax"), encodings.x_rows.cast, encodings.x_columns.stored
        if source.endswith("weight"):
            rows, columns = encodings.w_rows.cast, encodings.w_columns.stored
        assert columns is not None
        if name == source:
            made |= name_copy(f"{name}.columns", allocate(tensors[name], columns, columns=True))
        else:  # it is empty unless backward can use it, and the cast of the rows can find it
            is_useful = columns.folded and rows is not None and (rows.folded or rows.local)
            width = (made["0.y"] if source == "hidden" else tensors[source]).shape[-1]
            made[name] = empty(x, (width if is_useful else 0,), torch.float32)
    return {name: made[name] for name in spec.made(copied)}


@planned
def forward(device: Device, options: tuple[Spec, tuple[str, ...]], tensors: Tensors) -> Tensors:
    """`options` are the spec, and what `Spec.made` takes."""
    spec, made = options[0], allocate_forward(device, options, tensors)
    listing = _Forward(device, spec, tensors, made, spec.features({name: x.shape for name, x in tensors.items()}))
    x = as_matrix(tensors["x"])
    sums = (as_matrix(tensors["addend"]), as_matrix(made["total"])) if spec.summed else ()
    listing.project(spec.readers, Cast(x, (), *_norm_prologue(spec, tensors | made, *sums)), "x")
    if spec.activation is not None:
        up = made["1.y"] if 1 in spec.readers else None
        residual = (x, *sums)[-1].contiguous() if spec.residual == "added" else None
        listing.project(spec.results, Cast(made["0.y"], (), spec.activation, (up, None)), "hidden", residual)
    listing.steps.insert(-1, partial(pause, *[made[f"{index}.y"] for index in spec.results]))
    run_steps(device, listing.steps)
    return made


def _any_dy(tensors: Tensors) -> Tensor:
    return next(tensor for name, tensor in tensors.items() if name.endswith(".dy"))


def allocate_backward(device: Device, options: tuple[Spec, Gradients], tensors: Tensors) -> Tensors:
    (features, dtypes), dy = options[1], _any_dy(tensors)
    shapes = {"x": (*dy.shape[:-1], features[0][1]), "norm.weight": features[0][1:], "norm.bias": features[0][1:]}
    for index, shape in enumerate(features):
        shapes |= {f"{index}.weight": shape, f"{index}.bias": shape[:1]}
        if (b := tensors.get(f"{index}.B")) is not None:
            shapes |= {f"{index}.A": (b.shape[1], shape[1]), f"{index}.B": b.shape}
    return {name: empty(dy, shapes[name], dtype) for name, dtype in dtypes}


class _Backward(_Pass):
    def __init__(self, device: Device, spec: Spec, tensors: Tensors, grads: Tensors, features: Features) -> None:
        super().__init__(device, spec, tensors, grads, features)
        self.dy_rows: dict[int, Lines] = {}
        self.dy_columns: dict[int, Lines] = {}

    def like(self) -> Tensor:
        return _any_dy(self.tensors)

    def dy_copies(self, index: int, like: Tensor) -> Copies:
        if self.spec.passes_on(index, self.made):
            self.dy_rows[index] = _room(like, self.encodings.dy_rows, False)
        if f"{index}.weight" in self.made:
            self.dy_columns[index] = _room(like, self.encodings.dy_columns, True)
        rest = self.made.get(f"{index}.bias"), self.tensors.get(f"{index}.seed")
        return _copies(self.dy_rows.get(index), self.dy_columns.get(index), *rest)

    def cast_dys(self, indices: Iterable[int]) -> None:
        for index in indices:
            dy = as_matrix(self.tensors[f"{index}.dy"])
            self.steps += self.adapters.cast(Cast(dy, (self.dy_copies(index, dy),)), self.adapters.of_dy(index))
        self.steps += self.adapters.finish()

    def copies(self, name: str, lines: Lines | None, columns: Stages) -> Copies:
        """The columns, by any amax that forward has found. A hook may have changed the stride of that."""
        amax = self.tensors.get(f"{name}.amax")
        return _copies(None, lines, amax=None if amax is None else amax.contiguous())

    def cast_input(self, indices: Sequence[int]) -> Lines | None:
        """The column copy of X, if some weight is trained. The adapters' dA come from the same matrix."""
        stages, thin = self.encodings.x_columns, [each for i in indices for each in self.adapters.of_saved_input(i)]
        saved, trains = find_copy(self.tensors, "x.columns", stages.stored), self.spec.trains_reader(self.made)
        if not thin and (saved is not None or not trains):
            return saved if trains else None
        x = as_matrix(self.tensors["x"])
        made = _room(x, stages, True) if trains and saved is None else None
        copies = Copies() if made is None else self.copies("x", made, stages)
        self.steps += self.adapters.cast(Cast(x, (copies,), *_norm_prologue(self.spec, self.tensors)), thin)
        return saved if made is None and trains else made

    def input_grad(self, index: int, out: Tensor) -> tuple[list[Step], Term]:
        casts, columns = self.weight(index, self.encodings.w_columns, True)
        return casts, (self.dy_rows[index], columns, out, None, None, self.adapters.terms.get(index))

    def input_grads(self, products: Sequence[tuple[list[Step], Term]]) -> None:
        self.multiply(products, self.encodings.dy_rows, self.encodings.w_columns)

    def cast_input_grad(self, index: int, out: Tensor, cast: Cast, thin: Sequence[Sequence[Thin]]) -> None:
        """A gradient that only `cast` and thin products read. It is not written if its product can make the cast."""
        casts, (rows, columns, *_, term) = product = self.input_grad(index, out)
        assert isinstance(rows, Operand) and isinstance(columns, Operand)
        is_plain = term is None and not any(thin)
        if is_plain and (fused := in_epilogue(self.device, Product(rows, columns, out), cast)) is not None:
            self.steps += [*casts, *fused]
        else:
            self.input_grads([product])
            self.steps += self.adapters.cast(cast, *thin) + self.adapters.finish()

    def weight_grads(self, indices: Iterable[int], inputs: Lines) -> None:
        trained = [index for index in indices if index in self.dy_columns]
        terms = [(self.dy_columns[i], inputs, self.made[f"{i}.weight"], None, None, None) for i in trained]
        self.multiply([([], term) for term in terms], self.encodings.dy_columns, self.encodings.x_columns)

    def through_activation(self) -> None:
        """The last projection's gradients, and the copies of the others' dY."""
        spec, adapters, down = self.spec, self.adapters, self.spec.results[0]
        self.cast_dys(spec.results)
        if not spec.reads_hidden(self.made):
            return
        gate, up, stages = self.tensors["0.y"], self.tensors.get("1.y"), self.encodings.x_columns
        hidden = _room(gate, stages, True) if down in self.dy_columns else None
        result, thin = self.copies("hidden", hidden, stages), [adapters.of_saved_input(down)]
        if down not in self.dy_rows:
            self.steps += adapters.cast(Cast(gate, (result,), spec.activation, (up, None)), *thin)
        else:
            dhidden, grads = empty(gate, gate.shape, spec.dtype), [self.dy_copies(i, gate) for i in spec.readers]
            thin += [adapters.of_dy(index) for index in spec.readers]
            self.cast_input_grad(down, dhidden, Cast(gate, (result, *grads), spec.activation, (up, dhidden)), thin)
        if hidden is not None:
            self.weight_grads(spec.results, hidden)

    def dtotal(self) -> Tensor | None:
        """The gradient that reaches the norm's input as a residual."""
        dtotal = self.tensors.get("dtotal")
        if self.spec.residual != "added":
            return dtotal
        dy = self.like()
        if dtotal is None:
            return dy
        self.steps.append(partial(compute, _add, dy, dtotal, both := empty(dy, dy.shape, dy.dtype)))
        return both

    def through_readers(self, indices: Sequence[int]) -> None:
        """The gradients of the input, of any norm and of these projections, whose dY has been cast."""
        norm, tensors, grads, like = self.spec.norm, self.tensors, self.made, self.like()
        shape, inputs = (self.tokens, self.features[0][1]), self.cast_input(indices)
        if self.spec.passes_on(0, grads):
            parts = {index: empty(like, shape, grads["x"].dtype if norm is None else norm.dtype) for index in indices}
            if norm is None:
                parts[indices[-1]] = grads["x"].reshape(shape)
            self.input_grads([self.input_grad(index, part) for index, part in parts.items()])
            total, *more = reversed(parts.values())  # the order in which autograd would add up separate layers
            if norm is None:
                self.steps += [partial(compute, Tensor.add_, total, part) for part in more]
            else:
                dx = grads["x"] if "x" in grads else empty(like, shape, tensors["x"].dtype)
                read = total, self.dtotal(), tensors["x"], tensors.get("norm.weight"), tensors["rstd"]
                written = dx, grads.get("norm.weight"), grads.get("norm.bias")
                run = norms.backend(self.device).backward
                self.steps.append(partial(run, self.device, shape, norm, *read, *written, more))
        if inputs is not None:
            self.weight_grads(indices, inputs)


@planned
def backward(device: Device, options: tuple[Spec, Gradients], tensors: Tensors) -> Tensors:
    """From what was saved and the dY of some results. The parameters of a result that has none get no gradient."""
    spec, grads = options[0], allocate_backward(device, options, tensors)
    tensors = tensors | {"x": tensors["total"]} if "total" in tensors else tensors
    listing, readers = _Backward(device, spec, tensors, grads, options[1].features), list(spec.readers)
    if spec.activation is None:
        readers = [index for index in readers if f"{index}.dy" in tensors]
        listing.cast_dys(readers)
    else:
        listing.through_activation()
    listing.through_readers(readers)
    run_steps(device, listing.steps + listing.adapters.finish())
    return grads
