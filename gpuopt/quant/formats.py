"""Number formats, as data."""

from dataclasses import dataclass

import torch

from gpuopt.runtime.checks import check_choice


@dataclass(frozen=True)
class Element:
    """A small floating-point type: a sign, an exponent and `mantissa_bits`, with subnormals."""

    name: str
    dtype: torch.dtype
    mantissa_bits: int
    min_exponent: int  # of the smallest normal value
    max_exponent: int
    max_value: float
    per_byte: int = 1


@dataclass(frozen=True)
class Scale:
    """A type of block scale. The two operands of a product have the same one."""

    name: str
    dtype: torch.dtype
    roundings: tuple[str, ...]  # the first is the default
    block: int
    elements: tuple[Element, ...]


@dataclass(frozen=True)
class Format:
    """Elements that share one scale per `block` of them along a line, and across `lines` adjacent lines."""

    name: str
    element: Element
    scale: Scale
    block: int
    lines: int = 1

    def __post_init__(self) -> None:
        """The kernels' tiles and steps are built around each scale's own block."""
        scale = self.scale
        if self.block != scale.block or self.lines not in (1, scale.block) or self.element not in scale.elements:
            elements = " or ".join(element.name for element in scale.elements)
            raise ValueError(
                f"{self.name} must have {elements} elements in blocks of 1x{scale.block} or {scale.block}x{scale.block}"
                f", to take {scale.name} scales; got {self.element.name} in {self.lines}x{self.block}"
            )
        if self.is_mxfp8 and self.lines > 1:
            raise ValueError(f"{self.name} must have blocks of one line, as MXFP8 does; got {self.lines}x{self.block}")

    @property
    def is_fp4(self) -> bool:
        return self.element is E2M1

    @property
    def is_mxfp8(self) -> bool:
        return self.scale is MX and not self.is_fp4

    @property
    def is_mxfp4(self) -> bool:
        return self.scale is MX and self.is_fp4

    @property
    def has_tensor_scale(self) -> bool:
        return self.scale is NV


E4M3 = Element("e4m3", torch.float8_e4m3fn, mantissa_bits=3, min_exponent=-6, max_exponent=8, max_value=448.0)
E5M2 = Element("e5m2", torch.float8_e5m2, mantissa_bits=2, min_exponent=-14, max_exponent=15, max_value=57344.0)
E2M1 = Element("e2m1", torch.uint8, mantissa_bits=1, min_exponent=0, max_exponent=2, max_value=6.0, per_byte=2)

MX = Scale("e8m0", torch.float8_e8m0fnu, ("up", "floor"), 32, (E4M3, E5M2, E2M1))
NV = Scale("e4m3", torch.float8_e4m3fn, ("nearest",), 16, (E2M1,))
FLOAT = Scale("float32", torch.float32, ("up", "none"), 128, (E4M3,))

FORMATS = {
    format.name: format
    for format in (
        Format("mxfp8", E4M3, MX, 32),
        Format("mxfp8-e5m2", E5M2, MX, 32),
        Format("mxfp4", E2M1, MX, 32),
        Format("mxfp4-32x32", E2M1, MX, 32, lines=32),
        Format("nvfp4", E2M1, NV, 16),
        Format("nvfp4-16x16", E2M1, NV, 16, lines=16),
        Format("fp8-1x128", E4M3, FLOAT, 128),
        Format("fp8-128x128", E4M3, FLOAT, 128, lines=128),
    )
}

FLOAT32_MAX = torch.finfo(torch.float32).max
NV_RANGE = E2M1.max_value * E4M3.max_value  # what a tensor's amax is scaled to
LOCAL_BLOCK = 256  # how much of K the FP8 matmuls sum before they promote, where a scale costs them nothing
FOLD_HEADROOM = E4M3.max_exponent - E2M1.max_exponent  # binades that a line's largest MXFP4 block moves up by
# Bit i is set where the Hadamard transform negates element i of a block. The first 16 are TransformerEngine's.
HADAMARD_SIGNS = 0x3A65D7E8
PHILOX_ROUNDS = 7  # the fewest that pass the generator's statistical tests


def own_name(name: str) -> str:
    """A format may also go by the name of the recipe whose weights have it. Only its own name is ever stored."""
    return "fp8-128x128" if name == "fp8-block" else name


def get_format(name: str, argument: str = "format") -> Format:
    check_choice(argument, name := own_name(name), FORMATS)
    return FORMATS[name]
