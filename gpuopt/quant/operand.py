"""A quantized copy of a matrix, as casts write it and matmuls read it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gpuopt.quant.formats import FLOAT, LOCAL_BLOCK, Format
from gpuopt.runtime.memory import empty, round_up

SWIZZLE_LINES, SWIZZLE_BLOCKS = 128, 4  # whose scales lie together in a swizzled copy


@dataclass(frozen=True, eq=False)
class Encoding:
    """How a copy is made and stored. Hashed by identity: make each once, in a cached function.

    A copy is a set of lines, each running along the reduction axis: the rows of a matrix, or its columns.
    Only MXFP8 is cast folded, local or decoded. Other formats are cast to their own codes, which `expand` reads.
    """

    format: Format
    scale_rounding: str = "up"
    folded: bool = False  # one float32 scale per line, in place of one byte per block
    local: bool = False  # one float32 scale per LOCAL_BLOCK of a line
    decoded: bool = False  # the values that the codes and block scales stand for, in bfloat16
    # Each line of codes is contiguous and zero-padded, as a matmul reads it, and block scales are [blocks, lines].
    # Otherwise both have the orientation of the source.
    for_matmul: bool = True
    stochastic: bool = False  # FP4 only
    hadamard: bool = False  # FP4 columns only: each block is rotated first
    # Folded or local only: codes are [slices, lines, LOCAL_BLOCK], so a tile is contiguous however long its lines are.
    sliced: bool = False
    # One-byte scales lie as Blackwell's tensor cores read them, padded with zeros: see `cast.layout.scale_places`.
    swizzled: bool = False

    @property
    def block(self) -> int:
        """Elements along a line that share a scale, unless the whole line does."""
        return LOCAL_BLOCK if self.local else self.format.block

    @property
    def padding(self) -> int:
        """A line is stored as a multiple of this many elements: for a matmul, whole blocks and 16 bytes at least."""
        if self.sliced:
            return LOCAL_BLOCK
        return max(self.format.block, 32) if self.for_matmul else self.format.element.per_byte

    @property
    def scale_step(self) -> int:
        """Lines per stored scale. But for block FP8's own layout, a square block's scale is repeated on each."""
        return self.format.lines if self.format.scale is FLOAT and not self.for_matmul else 1

    @property
    def scale_padding(self) -> int:
        """Scales are stored for a multiple of this many lines. TMA fetches float32 ones four at a time."""
        if self.swizzled:
            return SWIZZLE_LINES
        return 4 if self.format.scale is FLOAT and self.for_matmul else 1

    @property
    def header(self) -> int:
        """Bytes before the block scales. They start with two float32: the tensor scale, and the amax."""
        aligned = SWIZZLE_LINES * SWIZZLE_BLOCKS if self.swizzled else 16  # cuBLAS gets them as if freshly allocated
        return aligned if self.format.has_tensor_scale else 0

    def line_bytes(self, length: int) -> int:
        """How many bytes of codes, or decoded values, are stored for a line of `length` elements."""
        return round_up(length, self.padding) // self.format.element.per_byte


class Operand(NamedTuple):
    """Codes and one-byte scales are uint8, since compilers mishandle the 8-bit float dtypes at op boundaries.

    Scales are stored flat, or a compiled graph would hold only for counts on one side of a single block.
    """

    data: torch.Tensor
    scale: torch.Tensor | None  # once decoded, only a tensor scale is still needed
    encoding: Encoding


class LowRank(NamedTuple):
    """left right^T, of contiguous bfloat16 factors that are equally narrow, and zero wherever a mask says so.

    A mask is int32, with a bit for each element of a row, lowest first. The bit is set where the element is kept.
    """

    left: torch.Tensor
    right: torch.Tensor
    mask: torch.Tensor | None = None

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        """For a kernel, which cannot ask whether a tuple is None if it holds one."""
        return tuple([tensor for tensor in self if tensor is not None])


class Product(NamedTuple):
    """out = a b^T + bias + a low-rank term. Any `residual` is added once that has been rounded.

    `out` is contiguous, in any shape that fits. The residual is a contiguous matrix of its dtype, and only a lone
    product has one.
    """

    a: Operand
    b: Operand
    out: torch.Tensor
    bias: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    low_rank: LowRank | None = None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N, and K as it is stored."""
        if self.a.encoding.sliced:
            return self.a.data.shape[1], self.out.shape[-1], self.a.data.shape[0] * LOCAL_BLOCK
        return self.a.data.shape[0], self.b.data.shape[0], self.a.data.shape[1]


def name_copy(name: str, copy: Operand | None) -> dict[str, torch.Tensor]:
    """The copy's codes as `name`, and any scales as `name.scale`."""
    parts = () if copy is None else ((name, copy.data), (f"{name}.scale", copy.scale))
    return {key: part for key, part in parts if part is not None}


def find_copy(tensors: dict[str, torch.Tensor], name: str, encoding: Encoding | None) -> Operand | None:
    """The copy that `name_copy` has put among these tensors, if any. A hook may have changed its strides."""
    if name not in tensors or encoding is None:
        return None
    scale = tensors.get(f"{name}.scale")
    return Operand(tensors[name].contiguous(), None if scale is None else scale.contiguous(), encoding)


def scale_grid(lines: int, length: int, encoding: Encoding) -> tuple[int, int]:
    """How many block scales are stored across the lines, and along each."""
    block, step = encoding.block, encoding.scale_step
    stored = round_up(length, encoding.padding) if encoding.for_matmul else length
    along = round_up((stored + block - 1) // block, SWIZZLE_BLOCKS if encoding.swizzled else 1)
    return round_up((lines + step - 1) // step, encoding.scale_padding), along


def extent(copy: Operand) -> tuple[int, int]:
    """The lines in a copy of codes that a matmul can read, and their padded length."""
    return copy.data.shape[0], copy.data.shape[1] * copy.encoding.format.element.per_byte


def tensor_scale(scale: torch.Tensor) -> torch.Tensor:
    """The float32 at the start of a header."""
    return scale[:4].view(torch.float32)


def allocate(x: torch.Tensor, encoding: Encoding, *, columns: bool) -> Operand:
    """Room for a copy of x, as a matrix."""
    height, width = math.prod(x.shape[:-1]), x.shape[-1]
    lines, length = (width, height) if columns else (height, width)
    return allocate_lines(x, lines, length, encoding, columns and not encoding.for_matmul)


def allocate_lines(x: torch.Tensor, lines: int, length: int, encoding: Encoding, strided: bool = False) -> Operand:
    """Room for a copy of these sizes, on x's device."""
    stored = encoding.line_bytes(length)
    shape: tuple[int, ...] = (stored, lines) if strided else (lines, stored)
    if encoding.sliced:
        shape = (stored // LOCAL_BLOCK, lines, LOCAL_BLOCK)
    data = empty(x, shape, torch.bfloat16 if encoding.decoded else torch.uint8)
    return Operand(data, allocate_scales(x, lines, length, encoding), encoding)


def allocate_scales(x: torch.Tensor, lines: int, length: int, encoding: Encoding) -> torch.Tensor | None:
    if encoding.folded:
        return empty(x, (lines,), torch.float32)
    if encoding.decoded:
        return None
    across, along = scale_grid(lines, length, encoding)
    dtype = torch.float32 if encoding.format.scale is FLOAT or encoding.local else torch.uint8
    return empty(x, (encoding.header + across * along,), dtype)


def allocate_expanded(copy: Operand, wanted: Encoding) -> Operand:
    """Room for what `expand` makes of a copy. A tensor scale, or line scales that it has already, are shared."""
    assert copy.scale is not None
    data = empty(copy.data, extent(copy), torch.bfloat16 if wanted.decoded else torch.uint8)
    if wanted.folded:
        scale = copy.scale if copy.encoding.folded else empty(data, data.shape[:1], torch.float32)
        return Operand(data, scale, wanted)
    return Operand(data, tensor_scale(copy.scale) if wanted.header else None, wanted)
