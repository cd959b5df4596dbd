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
    largest: float


@dataclass(frozen=True)
class Format:
    """Elements that share one E8M0 scale, a power of two, per `block` of them."""

    name: str
    element: Element
    block: int


E4M3 = Element("e4m3", torch.float8_e4m3fn, mantissa_bits=3, min_exponent=-6, max_exponent=8, largest=448.0)
E5M2 = Element("e5m2", torch.float8_e5m2, mantissa_bits=2, min_exponent=-14, max_exponent=15, largest=57344.0)

FORMATS = {format.name: format for format in (Format("mxfp8", E4M3, 32), Format("mxfp8-e5m2", E5M2, 32))}
SCALE_ROUNDINGS = ("up", "floor")


def get_format(name: str, argument: str = "format") -> Format:
    check_choice(argument, name, FORMATS)
    return FORMATS[name]
