"""The experts' forward and backward as grouped casts and products, with every group's size left on the device.

Rows are gathered by the casts that read them, so no gathered matrix exists in high precision. The gains go into the
activation's result. So the experts' outputs need only be summed, and one product gives backward the gradients of both
the activation and the gains.

A device with `scaled_mm` gets swizzled copies and PyTorch's products. `paths.py` gives it only the calls that suit.
"""

import functools
from dataclasses import replace
from functools import partial

import torch
from triton import next_power_of_2

from gpuopt.ops.sums import plan_group_sums, plan_sums
from gpuopt.quant.cast import run_steps
from gpuopt.quant.cast.request import Cast, Clear, Copies, Step
from gpuopt.quant.dispatch import Encodings, choose_encodings
from gpuopt.quant.experts import kernels
from gpuopt.quant.experts.spec import (
    Spec,
    allocate_backward,
    allocate_forward,
    count_rows,
    is_transposed,
    parts_of,
    shapes_of,
)
from gpuopt.quant.formats import LOCAL_BLOCK
from gpuopt.quant.groups import TILE_ROWS, Grouping, Groups, equal_groups
from gpuopt.quant.matmul.launcher import matmul_in_groups
from gpuopt.quant.matmul.scaled_mm import multiply_groups
from gpuopt.quant.operand import (
    SWIZZLE_LINES,
    Encoding,
    Operand,
    Product,
    allocate_lines,
    allocate_scales,
    find_copy,
    name_copy,
)
from gpuopt.quant.recipe import Recipe
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import Launch, Tile
from gpuopt.runtime.memory import cdiv, empty
from gpuopt.runtime.plan import Tensors, planned
from gpuopt.runtime.recording import pause

Tensor = torch.Tensor
SUM_CHOICES = Tile(8, 1024, warps=4)  # the height is how many choices are loaded at once
_CLEAR = Tile(64, 128, warps=4)


@functools.cache
def _encodings(device: Device, recipe: Recipe) -> dict[str, Encoding]:
    sliced = not device.scaled_mm
    chosen = choose_encodings(device, replace(recipe, folded="local" if sliced else False))
    stages = zip(Encodings._fields, chosen, strict=True)
    return {name: replace(each.stored, sliced=sliced) for name, each in stages if each.stored is not None}


def _copy_name(axis: str, encoding: Encoding) -> str:
    """A copy that has been made for the other path goes unused."""
    return f"swizzled.{axis}" if encoding.swizzled else axis


def _cast_weight(
    weight: Tensor,
    encoding: Encoding,
    columns: bool,
    layout: tuple[int, bool],
    amax: Tensor | None,
    copy: Operand | None,
) -> tuple[list[Step], Operand, tuple[int, int]]:
    """Steps that make a stack's row copy or column copy unless that is given, the copy, and its `Grouping`'s steps.

    `layout` is what `parts_of` and `is_transposed` give.
    """
    parts, transposed = layout
    if transposed:
        weight, columns = weight.mT, not columns
    number, height, width = weight.shape
    groups, steps = equal_groups(number, height, parts if columns and encoding.sliced else 1), list[Step]()
    if copy is None:
        if encoding.sliced:
            copy = groups.room(weight, width, encoding, columns=columns)
        else:  # each expert's copy below the last
            copy = allocate_lines(
                weight, *((number * width, height) if columns else (number * height, width)), encoding
            )
        copies = Copies(None, copy, amax=amax) if columns else Copies(copy, amax=amax)
        matrix = weight.reshape(number * height, width)
        steps.append(Cast(matrix, (copies,), groups=groups if columns or encoding.sliced else None))
    padded = groups.height // number
    return steps, copy, (padded // LOCAL_BLOCK * width, width) if columns else (padded, padded)


class _Pass:
    """Lists the steps of a forward or a backward. No step refers to it: a cycle would hold the tensors."""

    def __init__(self, device: Device, spec: Spec, tensors: Tensors) -> None:
        self.device, self.spec, self.tensors, self.steps = device, spec, tensors, list[Step]()
        self.encodings, self.features = _encodings(device, spec.recipe), spec.features(shapes_of(tensors))
        self.rows, self.ends, order = count_rows(tensors), tensors["ends"].contiguous(), tensors.get("order")
        self.choices, experts = 1 if order is None else order.shape[1], self.ends.shape[0]
        blocks, self.tiles = experts + self.rows // LOCAL_BLOCK, min(experts, self.rows) + self.rows // TILE_ROWS
        tables = [self.room(torch.int32, *shape) for shape in ((blocks, 5), (1 + self.tiles, 4), (experts + 1,))]
        self.sources, self.places = (None if order is None else self.room(torch.int32, self.rows) for _ in range(2))
        self.groups = Groups(experts, blocks * LOCAL_BLOCK, 0, 1, *tables)
        constants = dict(EXPERTS=next_power_of_2(experts + 1), TILE=TILE_ROWS, num_warps=2)
        lay_out = Launch(kernels.lay_out_kernel, blocks, (experts, self.rows, self.choices or 1), constants)
        lay_out(self.ends, None if order is None else order.contiguous(), *tables, self.sources, self.places)

    def room(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return empty(self.ends, shape, dtype)

    def copy(self, name: str, width: int) -> Operand:
        encoding, columns = self.encodings[name], name.endswith("columns")
        if columns or encoding.sliced:
            return self.groups.room(self.ends, width, encoding, columns=columns)
        scales = allocate_scales(self.ends, self.tiles * TILE_ROWS, width, encoding)
        return Operand(self.room(torch.uint8, self.rows, width), scales, encoding)

    def cast(self, x: Tensor, is_by_token: bool, copies: Copies) -> None:
        self.steps.append(
            Cast(x, (copies,), groups=self.groups._replace(sources=self.sources if is_by_token else None))
        )

    def activate(self, *targets: Copies, dy: Tensor | None = None, dgains: Tensor | None = None) -> None:
        both, width = self.tensors["0.y"].contiguous(), self.features[1][1]
        others = (
            both.narrow(1, width, width) if self.spec.gated else None,
            dy,
            self.tensors["gains"].contiguous(),
            dgains,
        )
        self.steps.append(Cast(both.narrow(1, 0, width), targets, self.spec.activation, others, self.groups))

    def amax(self, name: str) -> Tensor | None:
        return self.tensors[name].contiguous() if name in self.tensors and not self.device.scaled_mm else None

    def multiply(self, a: Operand, index: int, columns: bool, out: Tensor) -> None:
        """By a projection's weight, or in backward by its transpose."""
        name, parts = f"{index}.weight", parts_of(self.features[0][0], self.spec.gated and index == 0)
        axis, layout = "columns" if columns else "rows", (parts, bool(self.spec.transposed >> index & 1))
        encoding = self.encodings[f"w_{axis}"]
        given = self.amax(f"{name}.amax"), find_copy(self.tensors, f"{name}.{_copy_name(axis, encoding)}", encoding)
        casts, b, steps = _cast_weight(self.tensors[name], encoding, columns, layout, *given)
        bias = None if columns else self.tensors.get(f"{index}.bias")
        self.steps += casts
        self._product(Product(a, b, out, None if bias is None else bias.contiguous()), False, *steps)

    def _product(self, product: Product, along_k: bool, *steps: int) -> None:
        if self.device.scaled_mm:
            assert self.groups.starts is not None
            self.steps.append(partial(multiply_groups, *product[:3], self.groups.starts[1:] if along_k else self.ends))
        else:
            self.steps.append(partial(matmul_in_groups, self.device, product, Grouping(self.groups, along_k, *steps)))

    def finish(self, a: Operand, index: int, columns: bool, out: Tensor, is_by_token: bool) -> None:
        """The product that gives y or x's gradient, and one more step."""
        height, width = out.shape
        rows = self.room(self.spec.dtype, self.rows, width) if is_by_token else out
        self.multiply(a, index, columns, rows)
        if is_by_token:
            tile, at_once = SUM_CHOICES, min(next_power_of_2(self.choices or 1), SUM_CHOICES.height)
            constants = dict(AT_ONCE=at_once, WIDTH=tile.width, num_warps=tile.warps)
            launch = Launch(
                kernels.sum_choices_kernel, height * cdiv(width, tile.width), (width, self.choices), constants
            )
            self.steps.append(partial(launch, rows, self.places, out))
        else:
            scalars = self.groups.number, height, width
            launch = Launch(kernels.clear_rest_kernel, _CLEAR.programs(height, 1), scalars, _CLEAR.constants())
            self.steps.append(partial(launch, out, self.ends))

    def weight_grad(self, dy: Operand, inputs: Operand, out: Tensor) -> None:
        self._product(Product(dy, inputs, out), True, 0, out.shape[2])


@planned
def forward(device: Device, options: tuple[Spec, tuple[str, ...]], tensors: Tensors) -> Tensors:
    """`options` are the spec, and the name of each amax to find."""
    spec, made = options[0], allocate_forward(*options, tensors, has_amax=not device.scaled_mm)
    listing = _Pass(device, spec, tensors | made)
    rows = listing.copy("x_rows", listing.features[0][1])
    listing.cast(tensors["x"], spec.gathers, Copies(rows, amax=listing.amax("0.amax")))
    if spec.activation is not None:
        listing.multiply(rows, 0, False, made["0.y"])
        rows = listing.copy("x_rows", listing.features[1][1])
        listing.activate(Copies(rows, amax=listing.amax("1.amax")))
    listing.finish(rows, spec.last, False, made["y"], spec.sums is not None)
    listing.steps.insert(-2, partial(pause, made["y"]))
    run_steps(device, listing.steps)
    return made


def _half(copy: Operand | None, side: int, axis: int) -> Operand | None:
    """Of a row copy along its lines (axis 0), or of a column copy's lines (1)."""
    if copy is None:
        return None
    assert copy.scale is not None
    if copy.encoding.swizzled:  # the cast finds a half of each group's columns itself
        size = copy.data.shape[1 - axis] // 2
        first_scale = 0 if axis else side * size // copy.encoding.block * SWIZZLE_LINES
        return Operand(copy.data.narrow(1 - axis, side * size, size), copy.scale[first_scale:], copy.encoding)
    size = copy.data.shape[axis] // 2
    first_scale = side * size * (1 if axis else copy.data.shape[1])
    return Operand(copy.data.narrow(axis, side * size, size), copy.scale[first_scale:], copy.encoding)


def _through_activation(listing: _Pass, dy: Copies, grads: Tensors) -> Copies:
    """The gradients of the gains and of the second weight. Returns the copies of the first projection's dY."""
    (both, _), (_, width), slices = *listing.features, cdiv(listing.features[1][1], LOCAL_BLOCK)
    hidden = Copies(None, listing.copy("x_columns", width), amax=listing.amax("1.amax")) if dy.columns else Copies()
    first, gated = Copies(), listing.spec.gated
    if dy.rows is None:
        listing.activate(hidden)
    else:
        listing.multiply(dy.rows, 1, True, dhidden := listing.room(listing.spec.dtype, listing.rows, width))
        # The programs that cast the rows sum the gains' gradient.
        padded = both if listing.device.scaled_mm else (1 + gated) * slices * LOCAL_BLOCK
        rows = listing.copy("dy_rows", padded) if {"x", "gains"} & grads.keys() else None
        first = Copies(rows, listing.copy("dy_columns", both) if "0.weight" in grads else None)
        halves = [Copies(_half(first.rows, side, 0), _half(first.columns, side, 1)) for side in range(2 * gated)]
        sums = listing.room(torch.float32, slices * listing.rows) if "gains" in grads else None
        listing.activate(hidden, *halves or [first], dy=dhidden, dgains=sums)
        if sums is not None:
            listing.steps += [Clear(sums), partial(plan_sums(slices, listing.rows), sums, grads["gains"])]
    if dy.columns is not None and hidden.columns is not None:
        listing.weight_grad(dy.columns, hidden.columns, grads["1.weight"])
    return first


@planned
def backward(device: Device, options: tuple[Spec, tuple[str, ...]], tensors: Tensors) -> Tensors:
    """`options` are the spec, and the name of each gradient to make."""
    spec, grads = options[0], allocate_backward(options[1], tensors)
    listing, width = _Pass(device, spec, tensors), tensors["dy"].shape[1]
    groups = listing.groups
    dy = Copies(
        listing.copy("dy_rows", width) if spec.passes_on(spec.last, grads) else None,
        listing.copy("dy_columns", width) if {f"{spec.last}.weight", "0.bias"} & grads.keys() else None,
        listing.room(torch.float32, groups.height // LOCAL_BLOCK, width) if "0.bias" in grads else None,
    )
    listing.cast(tensors["dy"], spec.sums is not None, dy)
    if dy.sums is not None:
        listing.steps.append(
            partial(plan_group_sums(groups.number, LOCAL_BLOCK, width), dy.sums, grads["0.bias"], groups.starts)
        )
    if spec.activation is not None:
        dy = _through_activation(listing, dy, grads)
    if dy.rows is not None and "x" in grads:
        listing.finish(dy.rows, 0, True, grads["x"], spec.gathers)
    if dy.columns is not None and "0.weight" in grads:
        inputs = listing.copy("x_columns", listing.features[0][1])
        listing.cast(tensors["x"], spec.gathers, Copies(None, inputs, amax=listing.amax("0.amax")))
        listing.weight_grad(dy.columns, inputs, grads["0.weight"])
    run_steps(device, listing.steps)
    return grads


@planned
def quantize(device: Device, options: tuple[Recipe, int], tensors: Tensors) -> Tensors:
    """Both copies of a stack of weights. `options` are the recipe and what `parts_of` gives."""
    made, (recipe, parts) = Tensors(), options
    weight, encodings = tensors["weight"], _encodings(device, recipe)
    layout = parts, is_transposed(weight, parts)
    for name in ("rows", "columns"):
        steps, copy, _ = _cast_weight(weight, encodings[f"w_{name}"], name == "columns", layout, None, None)
        run_steps(device, steps)
        made |= name_copy(_copy_name(name, copy.encoding), copy)
    return made
