"""The head's two backward products in FP8, as "mxfp8-local" computes a Linear's. The logits stay in high precision.

A cast makes both copies of the logits' gradient from the logits, so that is never stored. Its local scales keep small
probabilities: a word that is never the target has a scale of its own for each 256 tokens.

The column copies of several chunks wait for one product, since adding to the weight's gradient takes as long as
multiplying a few thousand tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch

from gpuopt.ops.cross_entropy.config import SweepConfig, choose_sweep
from gpuopt.ops.cross_entropy.op import define_head
from gpuopt.ops.cross_entropy.reference import Loss
from gpuopt.ops.cross_entropy.sweep import Backward, Gradients, backend
from gpuopt.quant.cast import cast, run_steps
from gpuopt.quant.cast.request import Cast, Copies, Softmax
from gpuopt.quant.dispatch import choose_encodings
from gpuopt.quant.formats import LOCAL_BLOCK
from gpuopt.quant.linear.products import device_for
from gpuopt.quant.matmul import multiply_copies
from gpuopt.quant.operand import Operand, allocate, find_copy, name_copy
from gpuopt.quant.recipe import RECIPES
from gpuopt.runtime.device import Device
from gpuopt.runtime.memory import cdiv, empty
from gpuopt.runtime.plan import Tensors, planned

Tensor = torch.Tensor
_RECIPE = RECIPES["mxfp8-local"]
_CHUNKS_A_PRODUCT = 8


@planned
def _cast_gradient(device: Device, options: tuple[Softmax | None, bool, bool], tensors: Tensors) -> Tensors:
    """Write any `columns`. Returns the rows and the column sums, each if the options ask."""
    (prologue, has_rows, has_sums), logits, encodings = options, tensors["logits"], choose_encodings(device, _RECIPE)
    assert encodings.dy_rows.cast is not None and encodings.dy_columns.cast is not None
    rows = allocate(logits, encodings.dy_rows.cast, columns=False) if has_rows else None
    sums = empty(logits, logits.shape[1:], torch.float32) if has_sums else None
    columns = None
    if "columns" in tensors:
        columns = Operand(tensors["columns"], tensors.get("columns.scale"), encodings.dy_columns.cast)
    run_steps(device, [Cast(logits, (Copies(rows, columns, sums),), prologue, (tensors.get("stats"), None))])
    return name_copy("rows", rows) | ({} if sums is None else {"sums": sums})


class QuantizedBackward(Backward):
    @staticmethod
    def describe(device: torch.device) -> Device:
        return device_for(device, _RECIPE)

    @staticmethod
    def weight_dtype(dtype: torch.dtype) -> torch.dtype:
        return dtype

    def choose(self, sizes: tuple[int, int, int], limit: int | None, has_cublas: bool) -> SweepConfig:
        if limit is not None and limit > LOCAL_BLOCK:
            limit -= limit % LOCAL_BLOCK
        return choose_sweep(sizes, self.x.dtype, False, limit, has_cublas, LOCAL_BLOCK)

    def start(self, wanted: Sequence[bool]) -> None:
        self.grads = self.allocate(self.x, self.weight, self.dtype, (wanted[0], False, wanted[2]))
        self.encodings = choose_encodings(self.device, _RECIPE)
        self.w_columns = cast(self.device, self.weight, None, self.encodings.w_columns.cast)[1] if wanted[0] else None
        chunk, chunks = self.config.tokens, cdiv(len(self.x), self.config.tokens)
        self.group = chunk if chunk % LOCAL_BLOCK else chunk * cdiv(chunks, cdiv(chunks, _CHUNKS_A_PRODUCT))
        self.total: Tensor | None = None  # of the groups before
        self.waiting: tuple[Tensor, Operand] | None = None  # some tokens of x, and their gradient's column copy

    def add(self, rows: slice, logits: Tensor, loss: Loss, classes: int, *scoring: Any) -> None:
        device, prologue, tensors = self.device, None, {"logits": logits}
        if device.has_kernels:
            prologue = Softmax(classes, loss.smoothing != 0, loss.softcap is not None)
            tensors["stats"] = empty(logits, (len(logits) + 1, 4), torch.float32)
            scoring += (tensors["stats"],)
        backend(device).score(device, loss, classes, logits, *scoring)
        if self.trains:
            tensors |= name_copy("columns", self._room(rows.start, len(logits)))
        made = _cast_gradient(device, (prologue, self.grads.x is not None, self.grads.bias is not None), tensors)
        if self.grads.x is not None:
            dy_rows = find_copy(made, "rows", self.encodings.dy_rows.cast)
            self.grads.x[rows] = multiply_copies(device, dy_rows, self.w_columns, self.dtype)
        if self.grads.bias is not None:
            self.grads.bias.add_(made["sums"])

    def _room(self, start: int, tokens: int) -> Operand:
        """A chunk's part of its group's column copy."""
        encoding, classes, offset = self.encodings.dy_columns.cast, len(self.weight), start % self.group
        assert encoding is not None
        if offset == 0:
            if self.waiting is not None:
                product = self._multiply_waiting()
                self.total = product if self.total is None else self.total.float().add_(product)
            x = self.x[start : start + self.group]
            self.waiting = x, allocate(x.new_empty(()).expand(len(x), classes), encoding, columns=True)
        assert self.waiting is not None
        data, scale, _ = self.waiting[1]
        first, end = offset // LOCAL_BLOCK * classes, cdiv(offset + tokens, LOCAL_BLOCK) * classes
        codes = data[:, offset : offset + encoding.line_bytes(tokens)]
        return Operand(codes, None if scale is None else scale[first:end], encoding)

    def _multiply_waiting(self) -> Tensor:
        assert self.waiting is not None
        (x, columns), self.waiting = self.waiting, None
        x_columns = cast(self.device, x, None, self.encodings.x_columns.cast).columns
        return multiply_copies(self.device, columns, x_columns, self.dtype)

    def finish(self) -> Gradients:
        self.w_columns = None
        if not self.trains:
            return self.grads
        product = self._multiply_waiting()
        return self.grads._replace(weight=product if self.total is None else product.add_(self.total))


quantized_head_loss = define_head("linear_cross_entropy_fp8", QuantizedBackward)
