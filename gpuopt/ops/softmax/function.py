"""`softmax`: checking the arguments and settling the output dtype."""

import numbers

import torch
import torch.nn.functional as F

from gpuopt.ops.softmax.op import normalize
from gpuopt.runtime.autocast import autocast_devices, is_autocast
from gpuopt.runtime.checks import FLOAT_DTYPES, check_float_tensor
from gpuopt.runtime.library import refuse_transforms

_IN_FLOAT32 = autocast_devices("aten::softmax.int")


def softmax(
    input: torch.Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """`F.softmax` in one kernel, along any dimension and at any width. Like PyTorch's, it saves its output.

    Args:
        dtype: The input is cast to this first, and the result has it. A cast from 16 bits to float32 makes no copy.
    """
    refuse_transforms("softmax")
    if dtype is not None:
        if dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype must be None, bfloat16, float16 or float32; got {dtype}")
        if isinstance(input, torch.Tensor) and not (dtype == torch.float32 and input.dtype in FLOAT_DTYPES):
            input = input.to(dtype)
    check_float_tensor("input", input)
    if dim is None:
        dim = F._get_softmax_dim("softmax", input.dim(), _stacklevel)  # type: ignore[attr-defined]
    dims = max(input.dim(), 1)
    if isinstance(dim, bool) or not isinstance(dim, (int, numbers.Integral)):
        raise TypeError(f"dim must be an int; got {dim!r}")
    if not -dims <= dim < dims:
        raise IndexError(f"dim must be from {-dims} to {dims - 1} for an input of shape {list(input.shape)}; got {dim}")
    if dtype is None:
        dtype = torch.float32 if is_autocast(input, _IN_FLOAT32) else input.dtype
    return normalize(input, int(dim) % dims, dtype)[0]
