"""Each FP8 matmul kernel that the chooser can pick, and the chooser."""

import pytest
import torch

from gpuopt.quant.cast import cast
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.matmul import matmul
from gpuopt.quant.operand import Encoding, Operand, Product, find_copy, name_copy
from gpuopt.runtime.device import Device, describe
from gpuopt.runtime.memory import cdiv, empty
from gpuopt.runtime.plan import planned
from tests.oracle import DTYPES, assert_product, assert_same, problem, relative_error, uses_fp8_cores
from tests.rounding import rounded

pytest.importorskip("triton")
from gpuopt.ops.matmul.config import Schedule
from gpuopt.quant.matmul import launcher

H100 = Device(90, 132, gluon=True)
splits = [1]


@pytest.fixture(params=[0, 1, 2], ids=["gluon", "large", "small"])
def forced(request, device, monkeypatch):
    """A device whose FP8 matmuls all use one of the configs. `splits` says into how many parts a tail is cut."""
    gpu = describe(device)
    if not gpu.has_kernels or (request.param == 0 and not gpu.gluon):
        pytest.skip("this tier does not run that kernel")

    def choose(_, sizes, configs, *__):
        config = configs[request.param]
        tiles, steps = sum(config.tiles(*size[:3]) for size in sizes), cdiv(sizes[0][3], config.tile_k)
        if splits[0] == 1:
            return config, Schedule(tiles, 0, 0, 0)
        tail, share = (tiles - 1) % gpu.sms + 1, cdiv(steps, splits[0])
        return config, Schedule(tiles - tail, tail, cdiv(steps, share), share * config.tile_k)

    splits[0] = 1
    monkeypatch.setattr(launcher, "choose_matmul", choose)
    return device


@pytest.fixture(
    params=[("local", "mxfp8"), ("mxfp8", "mxfp8"), ("fp8-1x128", "fp8-128x128"), ("fp8-1x128", "fp8-1x128")],
    ids="*".join,
)
def formats(request):
    """MXFP8 is folded unless it is called local, and block FP8 has free scales."""
    return request.param


def values(x, format):
    if format == "local":
        return rounded(x, folded="local")
    return rounded(x, format, folded=True, free=format.startswith("fp8"))


def quantized(x, formats, side):
    device, folded = describe(x.device), not formats[0].startswith("fp8")
    if formats[side] == "local":
        return cast(Device(), x, Encoding(FORMATS["mxfp8"], local=True, decoded=not device.has_fp8), None).rows
    options = dict(folded=True, decoded=not device.has_fp8) if folded else dict(scale_rounding="none")
    return cast(Device(), x, Encoding(FORMATS[formats[side]], **options), None).rows


def multiply(a, b, formats, dtype, bias=None):
    operands = quantized(a, formats, 0), quantized(b, formats, 1)
    first, again = (multiply_copies(describe(a.device), [(*operands, bias)], dtype)[0] for _ in range(2))
    assert_same(again, first)
    return first


def multiply_copies(device, terms, dtype):
    """In a plan of its own. Once its kernels are compiled, that launches directly."""

    @planned
    def run(device, _, tensors):
        outs, products = {}, []
        for index, (a, b, _) in enumerate(terms):
            a, b = find_copy(tensors, f"a{index}", a.encoding), find_copy(tensors, f"b{index}", b.encoding)
            outs[index] = empty(a.data, (a.data.shape[0], b.data.shape[0]), dtype)
            products.append(Product(a, b, outs[index], tensors.get(f"bias{index}")))
        for group in [products] if device.has_fp8 else [[product] for product in products]:
            matmul(device, group)
        return outs

    tensors = {}
    for index, (a, b, bias) in enumerate(terms):
        tensors |= (
            name_copy(f"a{index}", a) | name_copy(f"b{index}", b) | ({} if bias is None else {f"bias{index}": bias})
        )
    return list(run(device, None, tensors).values())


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
    power = 100 if formats[0] == "local" else 120  # a local scale is applied while b's codes are still up to 448
    found = multiply(a * 2.0**power, b * 2.0 ** (10 - power), formats, torch.float32)
    assert_same(found, multiply(a, b, formats, torch.float32) * 2**10)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_split_tail(forced, formats, dtype):
    splits[0] = 3
    for shape in [(131, 900, 264), (8, 300, 8)] + [(4500, 1100, 1200)] * (forced.type == "cuda"):
        a, b, bias, _ = problem(forced, *shape)
        assert_multiplies(a, b, formats, dtype, bias)


@pytest.mark.parametrize("case", ["one K", "split", "several K", "one bias"])
def test_several_products(forced, case):
    formats, large = ("mxfp8", "mxfp8"), 20 if forced.type == "cuda" else 1
    splits[0] = 3 if case == "split" else 1
    lengths = (700, 40, 300) if case == "several K" else (700,) * 3
    for shapes in [(131, 264), (60, 8), (270, 120)], [(131 * large, 264 * large), (8, 520), (140 * large, 40)]:
        problems = [problem(forced, M, K, N)[:3] for (M, N), K in zip(shapes, lengths, strict=True)]
        if case == "one bias":
            problems[1:] = [(a, b, None) for a, b, _ in problems[1:]]
        terms = [(quantized(a, formats, 0), quantized(b, formats, 1), bias) for a, b, bias in problems]
        for count in (2, 3) if forced.type == "cuda" else (3,):
            outs = multiply_copies(describe(forced), terms[:count], torch.bfloat16)
            for out, (a, b, bias) in zip(outs, problems, strict=False):
                assert_product(out, values(a, "mxfp8"), values(b, "mxfp8"), bias, uses_fp8_cores(forced))


def choice(device, *sizes, dtype=torch.bfloat16):
    encoding, products = Encoding(FORMATS["mxfp8"], folded=True), []
    for M, N, K in sizes:
        a, b = (Operand(torch.empty(lines, K, device="meta"), None, encoding) for lines in (M, N))
        products.append(Product(a, b, torch.empty(M, N, dtype=dtype, device="meta")))
    return launcher.choose(device, products)


def test_chooser():
    def kind(device, *sizes, **options):
        config = choice(device, sizes, **options)[0]
        return "gluon" if config.gluon else config.tile_m

    assert kind(H100, 16384, 4096, 4096) == "gluon"
    assert kind(H100, 16384, 4100, 4096, dtype=torch.float32) == "gluon"
    assert kind(H100, 16384, 4100, 4096) == 128  # rows of the output are not aligned for TMA
    assert kind(H100, 16384, 4096, 0) != "gluon"
    assert kind(H100, 2**31, 16, 256) != "gluon"
    assert kind(H100, 512, 512, 512) == 64  # large tiles would leave most of the GPU idle
    assert kind(Device(89, 128), 16384, 4096, 4096) == 128


def test_the_weight_gradient_of_a_narrow_layer_is_split():
    config, schedule = choice(H100, (1024, 1024, 16384))
    assert config.gluon and (schedule.tail, schedule.splits) == (32, 4)
    assert not choice(H100, (1024, 1024, 16384), (1024, 1024, 8192))[1].tail
