"""Stand-ins for PyTorch's scaled matmuls, which no CPU and no Hopper card runs on swizzled scales.

Each puts its call through PyTorch's own checks, and then multiplies by a reader of the layouts that shares no code with
gpuopt.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.functional import ScalingType, SwizzleType
from torch.utils._pytree import tree_map_only

FP4 = torch.float4_e2m1fn_x2
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
BLOCKS = {ScalingType.BlockWise1x32: 32, ScalingType.BlockWise1x16: 16}
aten = torch.ops.aten
with FakeTensorMode():  # with no GPU, its first entry installs a guard that dies with its thread: let it be this one
    pass


def _like(device, arguments):
    def make(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    return tree_map_only(torch.Tensor, make, arguments)


def check_call(a, b, scale_a, kind_a, swizzle_a, scale_b, kind_b, swizzle_b, bias, dtype):
    """Torch 2.11 checks a fake CUDA call in Python. Later releases check a meta one in C++, as they do a real one."""
    arguments = a, b, scale_a, kind_a, swizzle_a, scale_b, kind_b, swizzle_b, bias, dtype
    if torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm_v2.out", "Meta"):
        aten._scaled_mm_v2.out(
            *_like("meta", arguments), out=torch.empty(len(a), b.shape[1], dtype=dtype, device="meta")
        )
        return
    with FakeTensorMode():
        a, b, scale_a, _, _, scale_b, _, _, bias, _ = _like("cuda", arguments)
        if a.dtype == FP4 and len(scale_a) == 1:  # its Python check, unlike its kernel, takes a byte for one element
            a, b = (
                torch.empty(size, 2 * a.shape[1], dtype=torch.float8_e4m3fn, device="cuda")
                for size in (len(a), b.shape[1])
            )
            b = b.t()
        kinds = [[ScalingType(each) for each in kind] for kind in (kind_a, kind_b)]
        swizzles = [[SwizzleType(each) for each in swizzle] for swizzle in (swizzle_a, swizzle_b)]
        F.scaled_mm(a, b, scale_a, kinds[0], scale_b, kinds[1], *swizzles, bias, dtype)


def _elements(codes):
    if codes.dtype != FP4:
        return codes.double()
    pairs = codes.view(torch.uint8).long()
    table = torch.tensor(E2M1 + [-value for value in E2M1], dtype=torch.float64, device=codes.device)
    return table[torch.stack((pairs % 16, pairs // 16), -1).flatten(1)]


def unswizzled(scale, lines, blocks):
    """By cuBLAS's formula. The padding must be there, and be zero."""
    tall, wide = -(-lines // 128), -(-blocks // 4)
    assert scale.numel() == tall * wide * 512 and scale.is_contiguous() and scale.data_ptr() % 16 == 0
    r, b = torch.arange(tall * 128, device=scale.device)[:, None], torch.arange(wide * 4, device=scale.device)
    grid = scale.flatten().view(torch.uint8)[(r // 128 * wide + b // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + b % 4]
    assert not grid[lines:].any() and not grid[:, blocks:].any(), "the padding is not zero"
    return grid[:lines, :blocks].contiguous().view(scale.dtype).float().double()


def values(codes, scales, kinds, swizzles):
    """Of [lines, codes], in float64."""
    elements, kind = _elements(codes), ScalingType(kinds[0])
    if kind == ScalingType.RowWise:
        return elements * scales[0].double().reshape(-1, 1)
    if kind == ScalingType.BlockWise1x128:
        return elements * scales[0].double().repeat_interleave(128, 1)
    assert [SwizzleType(each) for each in swizzles] == [SwizzleType.SWIZZLE_32_4_4, SwizzleType.NO_SWIZZLE][
        : len(kinds)
    ]
    elements *= unswizzled(scales[0], len(codes), elements.shape[1] // BLOCKS[kind]).repeat_interleave(BLOCKS[kind], 1)
    return elements * scales[1].double() if len(scales) > 1 else elements


def scaled_mm(*arguments, out):
    check_call(*arguments)
    a, b, *scaling, bias, dtype = arguments
    assert (out.shape, out.dtype) == ((len(a), b.shape[1]), dtype) and out.is_contiguous()
    # What only the kernels refuse, or get wrong.
    assert a.is_contiguous() and b.t().is_contiguous() and not any(x.data_ptr() % 16 for x in (a, b, out))
    assert b.shape[0] % 16 == b.shape[1] % 16 == 0 and (bias is None or bias.dtype == dtype != torch.float32)
    if ScalingType(scaling[1][0]) == ScalingType.BlockWise1x32:
        assert a.dtype == b.dtype != torch.float8_e5m2 and (a.dtype != FP4 or (bias, dtype) == (None, torch.bfloat16))
    product = values(a, *scaling[:3]) @ values(b.t(), *scaling[3:]).T
    out.copy_(product if bias is None else product + bias)


def scaled_grouped_mm(*arguments, out):
    """MXFP8, laid out as PyTorch's kernel finds each group: swizzled by itself, after those before it."""
    a, b, (scale_a,), kind, swizzle, (scale_b,), _, _, ends, bias, dtype = arguments
    with FakeTensorMode():  # the only check that every release has
        checked = aten._scaled_grouped_mm(*_like("cuda", (a, b, scale_a, scale_b, ends, bias, None, dtype)))
    if hasattr(aten._scaled_grouped_mm_v2, "out"):
        aten._scaled_grouped_mm_v2.out(*_like("meta", arguments), out=_like("meta", out))
    assert (out.shape, out.dtype, out.stride()) == (checked.shape, dtype, checked.stride())
    assert a.is_contiguous() and b.mT.is_contiguous() and len(scale_a) >= len(a) and arguments[3:5] == arguments[6:8]
    used = [0, 0]

    def next_values(side, codes):
        size = -(-len(codes) // 128) * -(-codes.shape[1] // 128) * 512
        used[side] += size
        return values(codes, [(scale_a, scale_b)[side].flatten()[used[side] - size : used[side]]], kind, swizzle)

    out.fill_(float("nan"))
    for group, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if b.dim() == 3:
            out[start:end] = next_values(0, a[start:end]) @ next_values(1, b[group].t()).T
        elif end > start:  # an empty group's matrix is left unwritten
            out[group] = next_values(0, a[:, start:end]) @ next_values(1, b[start:end].t()).T
