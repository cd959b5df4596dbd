"""A frozen stack of weights: each of the parts in `frozen/layout.py`, with one more dimension for the experts."""

import torch
import torch.nn.functional as F

from gpuopt.quant.frozen.layout import PACKINGS, Packed
from gpuopt.quant.frozen.op import readable, unpacked
from gpuopt.runtime.device import describe
from gpuopt.runtime.plan import Tensors


def decode(parts: Tensors, format: str, in_features: int, dtype: torch.dtype) -> torch.Tensor:
    """The weights, [experts, out_features, in_features], in a format that has block scales."""
    packing, codes = PACKINGS[format], parts["codes"]
    experts, rows = codes.shape[:2]
    if spare := -rows % packing.lines:  # so that each expert starts a square
        codes = F.pad(codes, (0, 0, 0, spare))
    packed = readable(Packed(codes.flatten(0, 1), parts["scales"].flatten(0, 1)))
    values = unpacked(describe(codes.device), packing, packed, dtype).unflatten(0, (experts, -1))
    if "factor" in parts:
        values *= parts["factor"].contiguous().view(torch.float32)[..., None]
    return values[:, :rows, :in_features]
