"""The experts one at a time, each by the passes of a lone Linear. The host must know the groups' sizes for that.

This is the oracle for the grouped kernels, and the path of every recipe and device that has none.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import torch
import torch.nn.functional as F

from gpuopt.ops.activation.reference import ACTIVATIONS
from gpuopt.quant.cast import cast
from gpuopt.quant.dispatch import choose_encodings
from gpuopt.quant.experts.spec import Spec, allocate_backward, allocate_forward, experts_of, parts_of
from gpuopt.quant.formats import LOCAL_BLOCK
from gpuopt.quant.linear import passes
from gpuopt.quant.linear import spec as linear
from gpuopt.quant.operand import name_copy
from gpuopt.quant.recipe import Recipe, quantizes_none
from gpuopt.runtime.device import Device
from gpuopt.runtime.plan import Later, Tensors

Tensor = torch.Tensor
_TOKENS = 128  # where passes are planned, an expert's rows are padded to a multiple of this, so that plans are few


def _spread(matrix: Tensor, parts: int) -> Tensor:
    """With each of the parts of its columns padded to whole local blocks, if there are several."""
    if parts == 1:
        return matrix
    return F.pad(matrix.unflatten(1, (parts, -1)), (0, -(matrix.shape[1] // parts) % LOCAL_BLOCK)).flatten(1)


class _Products:
    """Of matrices that have a row for each of the node's. The rows of no expert give zeros."""

    def __init__(self, device: Device, spec: Spec, tensors: Tensors) -> None:
        self.device, self.spec, self.tensors, self.ends = device, spec, tensors, tensors["ends"]
        self.linear = linear.Spec(spec.recipe, spec.dtype)

    @cached_property
    def _busy(self) -> list[tuple[int, slice]]:
        """The number and the rows of each expert that has any."""
        if self.ends.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "recipe must have grouped kernels for experts to be captured in a CUDA graph, as 'mxfp8' has; "
                "got one that reads the groups' sizes on the host"
            )
        bounds = pairwise([] if self.ends.is_meta else [0, *self.ends.tolist()])
        return [(number, slice(start, end)) for number, (start, end) in enumerate(bounds) if end > start]

    def _operands(self, index: int, given: Tensors) -> Iterator[tuple[int, slice, Tensors]]:
        """For each busy expert, those of a lone Linear: its rows of these matrices, and its part of a projection."""
        own = (f"{index}.weight", f"{index}.bias")
        stacks = {f"0{name[1:]}": x for name, x in self.tensors.items() if name.startswith(own) and "amax" not in name}
        for number, rows in self._busy:
            spare = (rows.start - rows.stop) % _TOKENS * self.device.has_kernels
            found = {name: F.pad(matrix[rows], (0, 0, 0, spare)) for name, matrix in given.items()}
            found |= {name: stack[number] for name, stack in stacks.items()}
            seed = self.tensors.get(f"{index}.seed")
            yield number, rows, found if seed is None else found | {"0.seed": seed + number}

    def _unquantized(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor | None:
        """a b^T in one call, if nothing is quantized and PyTorch has one for these."""
        is_plain = quantizes_none(self.spec.recipe) and self.spec.dtype == torch.bfloat16
        if not (is_plain and a.numel() and b.numel()) or b.shape[1] % 8 or b.shape[2] % 8:
            return None
        a, b, ends = a.bfloat16().contiguous(), b.bfloat16(), self.ends.int()
        product = F.grouped_mm(a, b.mT if b.is_contiguous() else b.mT.contiguous(), offs=ends)
        numbers = experts_of(ends, len(a))
        if bias is not None:
            product += bias[numbers.clamp(max=len(ends) - 1)]
        return product.masked_fill_(numbers[:, None] == len(ends), 0.0)

    def project(self, index: int, x: Tensor) -> Tensor:
        weight, bias = self.tensors[f"{index}.weight"], self.tensors.get(f"{index}.bias")
        if (y := self._unquantized(x, weight, bias)) is not None:
            return y
        y = x.new_zeros((len(x), weight.shape[1]), dtype=self.spec.dtype)
        for _, rows, operands in self._operands(index, {"x": x}):
            y[rows] = passes.forward(self.device, (self.linear, ()), operands)["0.y"][: len(y[rows])]
        return y

    def _gradient(self, name: str, dtype: torch.dtype, operands: Tensors) -> Tensor:
        out_features, in_features = operands["0.weight"].shape
        gradients = linear.Gradients(((out_features, in_features),), ((name, dtype),))
        return passes.backward(self.device, (self.linear, gradients), operands)[name]

    def input_grad(self, index: int, dy: Tensor, dtype: torch.dtype) -> Tensor:
        weight, parts = self.tensors[f"{index}.weight"], parts_of(dy.shape[1], self.spec.gated and index == 0)
        if (dx := self._unquantized(dy, weight.mT, None)) is not None:
            return dx.to(dtype)
        dx = dy.new_zeros((len(dy), weight.shape[2]), dtype=dtype)
        for _, rows, operands in self._operands(index, {"0.dy": _spread(dy, parts)}):
            operands["0.weight"] = _spread(operands["0.weight"].T, parts).T
            dx[rows] = self._gradient("x", dtype, operands)[: len(dx[rows])]
        return dx

    def write_parameter_grads(self, index: int, dy: Tensor, x: Tensor, grads: Tensors) -> None:
        for parameter in ("weight", "bias"):
            if (stack := grads.get(f"{index}.{parameter}")) is not None:
                stack.zero_()
                for number, _, operands in self._operands(index, {"0.dy": dy, "x": x}):
                    stack[number] = self._gradient(f"0.{parameter}", stack.dtype, operands)


def _gathered(tensors: Tensors, name: str, is_by_token: bool) -> Tensor:
    if not is_by_token:
        return tensors[name]
    return tensors[name][tensors["order"].flatten() // tensors["order"].shape[1]]


def _write(tensors: Tensors, rows: Tensor, out: Tensor, is_by_token: bool) -> None:
    if is_by_token:
        places = tensors["order"].flatten().argsort().view(tensors["order"].shape)
        rows = sum((rows[chosen] for chosen in places.T), torch.zeros_like(out, dtype=torch.float32))
    out.copy_(rows)


def _activation_inputs(spec: Spec, tensors: Tensors) -> tuple[Tensor, Tensor | float, Tensor]:
    """Gate, up and the gains, in float32."""
    both = tensors["0.y"].float()
    gate, up = both.tensor_split(2, 1) if spec.gated else (both, 1.0)
    return gate.contiguous(), up, tensors["gains"][:, None].float()


def forward(device: Device, options: tuple[Spec, tuple[str, ...]], tensors: Tensors, later: Later = None) -> Tensors:
    spec, made = options[0], allocate_forward(*options, tensors, has_amax=False)
    products = _Products(device, spec, tensors)
    rows = products.project(0, _gathered(tensors, "x", spec.gathers))
    if spec.activation is not None:
        made["0.y"].copy_(rows)
        gate, up, gains = _activation_inputs(spec, tensors | made)
        rows = products.project(1, (ACTIVATIONS[spec.activation][0](gate) * up * gains).to(spec.dtype))
    _write(tensors, rows, made["y"], spec.sums is not None)
    return made


def backward(device: Device, options: tuple[Spec, tuple[str, ...]], tensors: Tensors, later: Later = None) -> Tensors:
    spec, grads = options[0], allocate_backward(options[1], tensors)
    products, dy = _Products(device, spec, tensors), _gathered(tensors, "dy", spec.sums is not None)
    if spec.activation is not None:
        (activate, activate_backward), (gate, up, gains) = (
            ACTIVATIONS[spec.activation],
            _activation_inputs(spec, tensors),
        )
        activated = activate(gate)
        products.write_parameter_grads(1, dy, (activated * up * gains).to(spec.dtype), grads)
        if not spec.passes_on(1, grads):
            return grads
        dhidden = products.input_grad(1, dy, spec.dtype).float()
        if "gains" in grads:
            grads["gains"].copy_((dhidden * (activated * up)).sum(1))
        dhidden *= gains
        dy = torch.cat([activate_backward(dhidden * up, gate), *[dhidden * activated] * spec.gated], 1).to(spec.dtype)
    if "0.weight" in grads or "0.bias" in grads:
        products.write_parameter_grads(0, dy, _gathered(tensors, "x", spec.gathers), grads)
    if "x" in grads:
        dx = products.input_grad(0, dy, spec.dtype if spec.gathers else grads["x"].dtype)
        _write(tensors, dx, grads["x"], spec.gathers)
    return grads


def quantize(device: Device, options: tuple[Recipe, int], tensors: Tensors) -> Tensors:
    encodings, each = choose_encodings(device, options[0]), []
    for weight in tensors["weight"]:
        rows = cast(device, weight, encodings.w_rows.stored, None).rows
        columns = cast(device, _spread(weight.T, options[1]).T, None, encodings.w_columns.stored).columns
        each.append(name_copy("rows", rows) | name_copy("columns", columns))
    return {name: torch.stack([parts[name] for parts in each]) for name in each[0]}
