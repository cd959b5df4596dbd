"""Working out a matmul's layouts, and launching the kernels that were chosen for it."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gpuopt.ops.matmul import kernels
from gpuopt.ops.matmul.config import FLOAT32, INT8, SIXTEEN_BIT, TF32, MatmulConfig, Schedule, choose_matmul
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Dtypes, Launch, dtypes_of
from gpuopt.runtime.memory import as_matrix, empty, round_up
from gpuopt.runtime.tma import LARGEST_SIZE, Describer

Tensor = torch.Tensor
_WORTH_PADDING = 256  # from this M, N and K on, copying an operand costs less than reading it unaligned


class _Matrices(NamedTuple):
    """The sizes and strides of a batch of matrices."""

    batch: int
    rows: int
    columns: int
    batch_stride: int
    row_stride: int
    column_stride: int

    @property
    def transposed(self) -> bool:
        return self.column_stride != 1

    def _stored(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """The shape and strides with the contiguous dimension last, and a broadcast batch as one matrix."""
        lines, length = (self.columns, self.rows) if self.transposed else (self.rows, self.columns)
        pitch, step = (self.column_stride, self.row_stride) if self.transposed else (self.row_stride, 1)
        if self.batch == 1 or self.batch_stride == 0:
            return (1, lines, length), (lines * pitch, pitch, step)
        return (self.batch, lines, length), (self.batch_stride, pitch, step)

    def fits_tma(self, dtype: torch.dtype) -> bool:
        shape, (batch_stride, pitch, step) = self._stored()
        aligned = math.gcd(batch_stride, pitch) * dtype.itemsize % 16 == 0
        return aligned and step == 1 and pitch >= shape[2] and min(shape) > 0 and max(shape) <= LARGEST_SIZE

    def describer(self, dtype: torch.dtype, height: int, width: int, gluon: bool) -> Describer:
        return Describer(dtype, *self._stored(), (1, width, height) if self.transposed else (1, height, width), gluon)


class _Problem(NamedTuple):
    a: _Matrices
    b: _Matrices
    dtypes: Dtypes  # of a, out, linear, the bias and the factors
    activation: str | None
    aligned: bool  # the operands' addresses
    tf32: bool
    by_row: bool  # a has a factor for each row

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.a.batch, self.a.rows, self.b.columns, self.a.columns

    @property
    def out(self) -> _Matrices:
        batch, M, N, _ = self.sizes
        return _Matrices(batch, M, N, M * N, N, 1)


@dataclass(frozen=True)
class HopperPlan:
    tile_n: int
    tile_k: int
    a_transposed: bool
    b_transposed: bool
    activation: str | None
    by_row: bool
    deferred: bool  # a result is stored during the next tile, if there are registers to keep it in
    first_steps: int  # unrolled, and made whatever K is


def _hopper_launch(device: Device, problem: _Problem, config: MatmulConfig, schedule: Schedule) -> Launch:
    # Imported late, so that a Triton whose Gluon has changed can still run the plain kernel.
    from gpuopt.ops.matmul.hopper import hopper_matmul_kernel

    a, b, (dtype, out_dtype, linear_dtype, *_), activation, _, _, by_row = problem
    assert dtype is not None and out_dtype is not None
    piece, deferred = 128 // out_dtype.itemsize, out_dtype.itemsize == 2
    descriptors = [a.describer(dtype, 64, config.tile_k, True), b.describer(dtype, config.tile_k, config.tile_n, True)]
    descriptors += [problem.out.describer(out_dtype, 64, piece, True)] * (1 if linear_dtype is None else 2)
    first_steps = config.tile_n // piece if deferred else 1
    plan = HopperPlan(
        config.tile_n, config.tile_k, a.transposed, b.transposed, activation, by_row, deferred, first_steps
    )
    scalars = (*problem.sizes[1:], schedule.whole, schedule.tail, schedule.share, schedule.units)
    constants = dict(config.constants(), PLAN=plan)
    return Launch(hopper_matmul_kernel, min(schedule.units, device.sms), scalars, constants, descriptors)


def _plain_launch(problem: _Problem, config: MatmulConfig, schedule: Schedule) -> Launch:
    a, b, (dtype, *_), activation, _, tf32, by_row = problem
    assert dtype is not None
    descriptors: list[Describer] = []
    strides: list[tuple[int, ...] | None] = [(x.row_stride, x.column_stride, x.batch_stride) for x in (a, b)]
    if config.tma:
        descriptors += [a.describer(dtype, config.tile_m, config.tile_k, False)]
        descriptors += [b.describer(dtype, config.tile_k, config.tile_n, False)]
        strides = [None, None]
    constants = dict(
        TRANSPOSED=(a.transposed, b.transposed) if config.tma else None,
        TF32=tf32,
        A_AXIS=0 if by_row else None,
        ACTIVATION=activation,
        **config.constants(),
    )
    scalars = (*problem.sizes[1:], schedule.whole, schedule.tail, schedule.share, *strides, None)
    return Launch(kernels.tiled_matmul_kernel, schedule.units, scalars, constants, descriptors)


def plan_finish(
    config: MatmulConfig, schedule: Schedule, M: int, N: int, tiles: int, activation: str | None = None
) -> Launch:
    """Adds up this many `tiles` of the tail."""
    rows = 1024 // config.tile_n
    constants = dict(ACTIVATION=activation, TILE_M=config.tile_m, TILE_N=config.tile_n, ROWS=rows)
    return Launch(kernels.finish_tail_kernel, tiles * config.tile_m // rows, (M, N, *schedule[:3]), constants)


@functools.lru_cache(PLANS_KEPT)
def _plan(device: Device, problem: _Problem) -> tuple[Launch, Launch, int]:
    """The product, the launch that finishes its tail, and how many partial sums pass between them."""
    dtype, out_dtype = problem.dtypes[:2]
    assert dtype is not None and out_dtype is not None
    configs = {1: INT8, 2: SIXTEEN_BIT, 4: TF32 if problem.tf32 else FLOAT32}[dtype.itemsize]
    loads_fit = problem.aligned and problem.a.fits_tma(dtype) and problem.b.fits_tma(dtype)
    config, schedule = choose_matmul(device, [problem.sizes], configs, loads_fit, problem.out.fits_tma(out_dtype))
    if config.gluon:
        product = _hopper_launch(device, problem, config, schedule)
    else:
        product = _plain_launch(problem, config, schedule)
    finish = plan_finish(config, schedule, *problem.sizes[1:3], schedule.tail, problem.activation)
    return product, finish, schedule.tail * schedule.splits * config.tile_m * config.tile_n


def _matrices(x: Tensor) -> tuple[Tensor, _Matrices]:
    """x as one batch. It is copied only if its batch dimensions do not merge, or neither of its own is contiguous."""
    if x.dim() > 3:
        x = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    if 1 not in x.stride()[-2:]:
        x = x.contiguous()
    return x, _Matrices._make((*x.shape, *x.stride()) if x.dim() == 3 else (1, *x.shape, 0, *x.stride()))


def _for_tma(x: Tensor, matrices: _Matrices) -> tuple[Tensor, _Matrices]:
    """x if TMA can address it, or else a copy in the same order whose lines are padded to 128 bytes."""
    if x.data_ptr() % 16 == 0 and matrices.fits_tma(x.dtype):
        return x, matrices
    source = x[:1] if x.dim() == 3 and matrices.batch_stride == 0 else x
    source = source.mT if matrices.transposed else source
    *leading, length = source.shape
    copy = empty(x, (*leading, round_up(length, 64)), x.dtype)[..., :length].copy_(source)
    return _matrices((copy.mT if matrices.transposed else copy).expand(x.shape))


def multiply(
    device: Device,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    bias: Tensor | None,
    activation: str | None,
    linear: Tensor | None,
    factors: tuple[Tensor | None, Tensor | None],
) -> None:
    if b.dim() == 2 and (a.is_contiguous() or a.stride(-2) != 1):
        a = as_matrix(a)  # one tall product fills its tiles better than a batch
    (a, a_matrices), (b, b_matrices) = _matrices(a), _matrices(b)
    large = min(a_matrices.rows, b_matrices.rows, b_matrices.columns) >= _WORTH_PADDING
    if large and device.capability >= 90 and a.itemsize == 2:
        (a, a_matrices), (b, b_matrices) = _for_tma(a, a_matrices), _for_tma(b, b_matrices)
    aligned = (a.data_ptr() | b.data_ptr()) % 16 == 0
    tf32 = a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    dtypes, by_row = dtypes_of(a, out, linear, bias, *factors), factors[0] is not None and factors[0].dim() == 2
    problem = _Problem(a_matrices, b_matrices, dtypes, activation, aligned, tf32, by_row)
    product, finish, partial_count = _plan(device, problem)
    partial_sums = empty(out, (partial_count,), torch.float32) if partial_count else None
    bias = None if bias is None else bias.contiguous()
    if (
        product.kernel is kernels.tiled_matmul_kernel
    ):  # which also takes a residual, block scales, a low-rank term and groups
        product(a, b, out, linear, bias, None, partial_sums, *factors, None, None, None, None)
    else:
        product(a, b, out, linear, bias, partial_sums, *factors)
    if partial_sums is not None:
        finish(partial_sums, out, linear, bias, None)
