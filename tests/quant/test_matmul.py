"""Each FP8 matmul kernel that the chooser can pick, and the chooser."""

import pytest
import torch

from gpuopt.quant.cast import reference
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.matmul import matmul
from gpuopt.quant.operand import Encoding
from gpuopt.runtime.device import Device, describe
from tests.oracle import DTYPES, assert_product, assert_same, problem, relative_error, rounded, uses_fp8_cores

pytest.importorskip("triton")
from gpuopt.quant.matmul import launcher

H100 = Device(90, 132, gluon=True)


@pytest.fixture(params=[0, 1, 2], ids=["gluon", "large", "small"])
def forced(request, device, monkeypatch):
    """A device whose FP8 matmuls all use one of the configs."""
    if not describe(device).has_kernels or (request.param == 0 and not describe(device).gluon):
        pytest.skip("this tier does not run that kernel")
    monkeypatch.setattr(launcher, "choose_matmul", lambda *args: launcher._FP8[request.param])
    launcher._plan_matmul.cache_clear()
    yield device
    launcher._plan_matmul.cache_clear()


def multiply(a, b, dtype, bias=None, formats=("mxfp8", "mxfp8")):
    device = describe(a.device)
    encodings = [Encoding(FORMATS[name], folded=True, decoded=not device.has_fp8) for name in formats]
    operands = [reference.cast(x, encoding, None, None)[0] for x, encoding in zip((a, b), encodings, strict=True)]
    first, again = (matmul(device, *operands, (len(a), len(b)), dtype, bias) for _ in range(2))
    assert_same(again, first)  # the second call takes the direct launcher
    return first


def assert_multiplies(a, b, dtype, bias=None, formats=("mxfp8", "mxfp8")):
    found = multiply(a, b, dtype, bias, formats)
    left, right = rounded(a, formats[0], folded=True), rounded(b, formats[1], folded=True)
    assert_product(found, left, right, bias, uses_fp8_cores(a.device, folded=True))


@pytest.mark.parametrize("dtype", DTYPES)
def test_ragged_edges(forced, dtype):
    for shape in [(1, 1, 8), (131, 290, 264), (65, 513, 120)]:
        a, b, bias, _ = problem(forced, *shape, dtype)
        assert_multiplies(a, b, dtype, bias)


@pytest.mark.parametrize("formats", [("mxfp8-e5m2", "mxfp8"), ("mxfp8", "mxfp8-e5m2")])
def test_mixed_elements(forced, formats):
    a, b, _, _ = problem(forced)
    assert_multiplies(a, b, torch.bfloat16, formats=formats)


def test_several_tiles_per_program(forced):
    if forced.type != "cuda":
        pytest.skip("too large for the interpreter")
    for length in (32, 256, 700, 1024):
        a, b, bias, _ = problem(forced, 4500, length, 3000)
        assert_multiplies(a, b, torch.bfloat16, bias)


@pytest.mark.parametrize("mean", [0, 1, 3])
def test_long_sums_keep_their_low_bits(forced, mean):
    """Left in Hopper's FP8 accumulator, these sums would be up to 43% wrong."""
    for length in (4096, 65536) if forced.type == "cuda" else (4096,):
        a, b = (torch.randn(rows, length, device=forced) + mean for rows in (40, 48))
        true = rounded(a, folded=True) @ rounded(b, folded=True).T
        assert relative_error(multiply(a, b, torch.bfloat16), true) <= 4e-3


def test_opposite_extremes_of_scale_cancel(forced):
    a, b, _, _ = problem(forced, dtype=torch.float32)
    assert_same(multiply(a * 2.0**120, b * 2.0**-110, torch.float32), multiply(a, b, torch.float32) * 2**10)


def test_chooser():
    def choice(device, M, N, K, dtype=torch.bfloat16):
        config = launcher.choose_matmul(device, M, N, K, dtype)
        return "gluon" if config.gluon else config.tile_m

    assert choice(H100, 16384, 4096, 4096) == "gluon"
    assert choice(H100, 16384, 4100, 4096, torch.float32) == "gluon"
    assert choice(H100, 16384, 4100, 4096) == 128  # rows of the output are not aligned for TMA
    assert choice(H100, 16384, 4096, 0) != "gluon"
    assert choice(H100, 2**31, 16, 256) != "gluon"
    assert choice(H100, 512, 512, 4096) == 64  # large tiles would leave most of the card idle
    assert choice(Device(89, 128), 16384, 4096, 4096) == 128
