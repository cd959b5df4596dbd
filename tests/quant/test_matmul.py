"""Each FP8 matmul kernel that the chooser can pick, and the chooser."""

import pytest
import torch

from gpuopt.quant.cast import reference
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.matmul import matmul
from gpuopt.quant.operand import Encoding
from gpuopt.runtime.device import Device, describe
from tests.oracle import DTYPES, assert_product, assert_same, problem, relative_error, uses_fp8_cores
from tests.rounding import rounded

pytest.importorskip("triton")
from gpuopt.quant.matmul import launcher

H100 = Device(90, 132, gluon=True)


@pytest.fixture(params=[0, 1, 2], ids=["gluon", "large", "small"])
def forced(request, device, monkeypatch):
    """A device whose FP8 matmuls all use one of the configs."""
    if not describe(device).has_kernels or (request.param == 0 and not describe(device).gluon):
        pytest.skip("this tier does not run that kernel")
    configs = {True: launcher._FP8, False: launcher._BLOCK_FP8}
    monkeypatch.setattr(launcher, "choose_matmul", lambda *args: configs[args[-1]][request.param])
    launcher._plan_matmul.cache_clear()
    yield device
    launcher._plan_matmul.cache_clear()


@pytest.fixture(params=[("mxfp8", "mxfp8"), ("fp8-1x128", "fp8-128x128"), ("fp8-1x128", "fp8-1x128")], ids="*".join)
def formats(request):
    """MXFP8 is folded, and block FP8 has free scales."""
    return request.param


def values(x, format):
    return rounded(x, format, folded=True, free=format.startswith("fp8"))


def multiply(a, b, formats, dtype, bias=None):
    device, folded = describe(a.device), formats[0].startswith("mx")
    options = dict(folded=True, decoded=not device.has_fp8) if folded else dict(scale_rounding="none")
    encodings = [Encoding(FORMATS[name], **options) for name in formats]
    operands = [reference.cast(x, encoding, None, None)[0] for x, encoding in zip((a, b), encodings, strict=True)]
    first, again = (matmul(device, *operands, (len(a), len(b)), dtype, bias) for _ in range(2))
    assert_same(again, first)  # the second call takes the direct launcher
    return first


def assert_multiplies(a, b, formats, dtype, bias=None):
    found = multiply(a, b, formats, dtype, bias)
    assert_product(found, values(a, formats[0]), values(b, formats[1]), bias, uses_fp8_cores(a.device))


@pytest.mark.parametrize("dtype", DTYPES)
def test_ragged_edges(forced, formats, dtype):
    for shape in [(1, 1, 8), (131, 290, 264), (65, 513, 120)]:
        a, b, bias, _ = problem(forced, *shape, dtype)
        assert_multiplies(a, b, formats, dtype, bias)


@pytest.mark.parametrize("formats", [("mxfp8-e5m2", "mxfp8"), ("mxfp8", "mxfp8-e5m2"), ("fp8-128x128", "fp8-1x128")])
def test_mixed_formats(forced, formats):
    a, b, _, _ = problem(forced)
    assert_multiplies(a, b, formats, torch.bfloat16)


def test_several_tiles_per_program(forced, formats):
    if forced.type != "cuda":
        pytest.skip("too large for the interpreter")
    for length in (32, 256, 700, 1024, 2200):
        a, b, bias, _ = problem(forced, 4500, length, 3000)
        b *= torch.exp2(torch.randint(-3, 3, (24, 1), device=forced)).repeat_interleave(128, 0)[:3000]
        assert_multiplies(a, b, formats, torch.bfloat16, bias)
        assert_multiplies(a, b, formats, torch.float32)


@pytest.mark.parametrize("mean", [0, 1, 3])
def test_long_sums_keep_their_low_bits(forced, formats, mean):
    """Left in Hopper's FP8 accumulator, these sums would be up to 43% wrong."""
    for length in (4096, 65536) if forced.type == "cuda" else (4096,):
        a, b = (torch.randn(rows, length, device=forced) + mean for rows in (40, 48))
        true = values(a, formats[0]) @ values(b, formats[1]).T
        assert relative_error(multiply(a, b, formats, torch.bfloat16), true) <= 4e-3


def test_opposite_extremes_of_scale_cancel(forced, formats):
    a, b, _, _ = problem(forced, dtype=torch.float32)
    found = multiply(a * 2.0**120, b * 2.0**-110, formats, torch.float32)
    assert_same(found, multiply(a, b, formats, torch.float32) * 2**10)


def test_chooser():
    def choice(device, M, N, K, dtype=torch.bfloat16):
        config = launcher.choose_matmul(device, M, N, K, dtype, True)
        return "gluon" if config.gluon else config.tile_m

    assert choice(H100, 16384, 4096, 4096) == "gluon"
    assert choice(H100, 16384, 4100, 4096, torch.float32) == "gluon"
    assert choice(H100, 16384, 4100, 4096) == 128  # rows of the output are not aligned for TMA
    assert choice(H100, 16384, 4096, 0) != "gluon"
    assert choice(H100, 2**31, 16, 256) != "gluon"
    assert choice(H100, 512, 512, 4096) == 64  # large tiles would leave most of the card idle
    assert choice(Device(89, 128), 16384, 4096, 4096) == 128
