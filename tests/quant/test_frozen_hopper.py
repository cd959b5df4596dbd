"""Hopper's frozen matmul, on 16-bit inputs and on FP8 copies."""

import pytest
import torch

import gpuopt
from gpuopt.nn.fusion import fuse
from gpuopt.ops.matmul.config import Schedule
from gpuopt.quant.cast import cast
from gpuopt.quant.cast.reference import values_of
from gpuopt.quant.dispatch import choose_encodings
from gpuopt.quant.frozen.fold import reference
from gpuopt.quant.frozen.hopper import config
from gpuopt.quant.frozen.layout import PACKINGS, Packed
from gpuopt.quant.frozen.pack import pack
from gpuopt.quant.operand import LowRank, allocate_lines, find_copy, name_copy
from gpuopt.runtime.device import Device, describe
from gpuopt.runtime.memory import cdiv, empty
from gpuopt.runtime.plan import planned
from tests.oracle import assert_product, assert_same, layouts, problem
from tests.quant.frozen import dequantized, linear, random_parts

launcher = pytest.importorskip("gpuopt.quant.frozen.hopper.launcher")

H100 = Device(90, 132, gluon=True)
SCALED = ["mxfp8", "fp8-128x128", "nvfp4", "mxfp4"]
LOCAL, FOLDED = (choose_encodings(H100, gpuopt.Recipe(folded=folded)).x_rows.read for folded in ("local", True))
BF16 = torch.bfloat16


@pytest.fixture
def hopper(cuda):
    if not describe(cuda).gluon:
        pytest.skip("needs Hopper, and a Triton whose Gluon is known")
    return cuda


@pytest.fixture
def force(monkeypatch):
    """Gives every product this tile, with all but the first `whole` tiles cut into `splits`."""

    def force(tile, whole, splits):
        def choose(device, packing, sizes, fp8):
            tiles, steps = tile.tiles(1, *sizes[:2]), cdiv(sizes[2], tile.tile_k)
            share = cdiv(steps, splits)
            cut = Schedule(whole, tiles - whole, cdiv(steps, share), share * tile.tile_k)
            return tile, cut if splits > 1 else Schedule(tiles, 0, 0, 0)

        monkeypatch.setattr(launcher, "choose", choose)
        launcher._plan.cache_clear()

    yield force
    launcher._plan.cache_clear()


def assert_values(format, device, tokens, in_features, out_features, dtype=BF16, packed=None):
    packed = packed or random_parts(format, out_features, in_features, device)
    x, _, bias, dy = problem(device, tokens, in_features, out_features, dtype)
    outs = [torch.full_like(dy, float("nan")) for _ in range(2)]
    for out in outs:
        launcher.multiply_values(describe(device), x, PACKINGS[format], packed, out, bias)
    assert_product(outs[0], x, dequantized(format, packed, (out_features, in_features)), bias)
    assert_same(*outs)


@planned
def _from_codes(device, options, tensors):
    format, encoding = options
    packed, bias = Packed(tensors["codes"], tensors["scales"], tensors.get("factor")), tensors["bias"]
    a = find_copy(tensors, "a", encoding)
    out = empty(bias, (a.data.shape[0], bias.shape[0]), bias.dtype)
    term = LowRank(tensors["left"], tensors["right"]) if "left" in tensors else None
    launcher.multiply_codes(device, a, PACKINGS[format], packed, out, bias, tensors.get("residual"), term)
    return {"out": out}


def from_codes(format, packed, a, bias, **terms):
    _from_codes.plans.cache_clear()
    parts = {name: part for name, part in packed._asdict().items() if part is not None}
    tensors = name_copy("a", a) | parts | {"bias": bias} | terms
    first, second = (_from_codes(describe(bias.device), (format, a.encoding), tensors)["out"] for _ in range(2))
    assert_same(first, second)
    return first


def as_multiplied(format, packed, shape):
    """The weight that FP8 tensor cores are given."""
    copy = allocate_lines(packed.codes, *shape, FOLDED)
    reference.fold(Device(), PACKINGS[format], packed, copy, False)
    return values_of(copy)[:, : shape[1]]


def assert_codes(format, device, tokens, in_features, out_features, encoding=LOCAL, dtype=BF16):
    x, weight, bias, _ = problem(device, tokens, in_features, out_features, dtype)
    packed, a = pack(weight, PACKINGS[format]), cast(describe(device), x, encoding, None).rows
    found, weight = from_codes(format, packed, a, bias), as_multiplied(format, packed, weight.shape)
    assert_product(found, values_of(a)[:, :in_features], weight, bias, fp8_cores=True)


def test_what_it_takes():
    def takes(format="nvfp4", tokens=64, width=8192, dtype=BF16, device=H100):
        return config.takes_values(device, PACKINGS[format], (tokens, 8192, width), dtype)

    assert all(takes(format, tokens) for format in (*SCALED, "ternary") for tokens in (17, 128, 129, 512))
    assert not any(takes(tokens=tokens) for tokens in (0, 1, 8, 4096))
    assert not (takes("quip-2") or takes(dtype=torch.float32) or takes(device=Device(90, 132)))
    assert takes(width=8200) and not takes(width=8196) and not takes(width=0)
    assert takes("mxfp8", width=8184) and not takes("mxfp8", width=8128)  # whose rows of scales are not whole words
    assert takes("ternary", dtype=torch.float16) and takes("mxfp8", 129, dtype=torch.float16)
    assert not takes("mxfp8", 128, dtype=torch.float16)


def test_what_it_takes_in_fp8():
    def takes(format="nvfp4", tokens=256, width=28672, device=H100):
        return config.takes_codes(device, PACKINGS[format], tokens, 8192, width)

    assert all(takes(format, tokens) for format in SCALED for tokens in (1, 17, 256))
    assert not (takes(tokens=0) or takes(tokens=16384) or takes(width=0) or takes("mxfp8", width=8128))
    assert not (takes("ternary") or takes("quip-4") or takes(device=Device(89, 128)))


@pytest.mark.parametrize("fp8", [False, True])
def test_every_step_is_scheduled(fp8):
    for sizes in [(1, 1, 8), (17, 100000, 128), (64, 8192, 28672), (300, 17000, 4104), (512, 128, 65536)]:
        tile, schedule = config.choose(H100, PACKINGS["nvfp4"], sizes, fp8)
        assert schedule.whole + schedule.tail == tile.tiles(1, *sizes[:2])
        assert not schedule.tail or (schedule.share % tile.tile_k, cdiv(sizes[2], schedule.share)) == (
            0,
            schedule.splits,
        )


@pytest.mark.parametrize("format", [*SCALED, "ternary"])
@pytest.mark.parametrize("tile", config.TILES, ids=lambda tile: f"{tile.tile_m}x{tile.tile_n}")
def test_every_tile(hopper, force, format, tile):
    """Programs take several tiles, whole and cut, and no size is a multiple of theirs."""
    sms = describe(hopper).sms
    force(tile, sms, 3)
    assert_values(format, hopper, tile.tile_m + 3, 888, (sms // 2 + 30) * tile.tile_n - 5)


@pytest.mark.parametrize("format", SCALED)
@pytest.mark.parametrize("tile", config.TILES, ids=lambda tile: f"{tile.tile_m}x{tile.tile_n}")
def test_every_fp8_tile(hopper, force, format, tile):
    sms = describe(hopper).sms
    force(tile, sms, 3)
    assert_codes(format, hopper, tile.tile_m + 3, 888, (sms // 2 + 30) * tile.tile_n - 5)


@pytest.mark.parametrize(("tile", "rank", "dtype"), [(0, 16, torch.float16), (3, 64, BF16)])
def test_a_low_rank_term_and_a_residual_are_added_once(hopper, force, tile, rank, dtype):
    tile, tokens, rows = config.TILES[tile], config.TILES[tile].tile_m + 3, 379
    force(tile, 2, 3)
    x, weight, bias, residual = problem(hopper, tokens, 888, rows, dtype)
    packed, a = pack(weight, PACKINGS["mxfp8"]), cast(describe(hopper), x, LOCAL, None).rows
    left, right = (torch.randn(lines, rank, device=hopper, dtype=BF16) for lines in (tokens, rows))
    found = from_codes("mxfp8", packed, a, bias, left=left, right=right)
    operands = (values_of(a)[:, :888], left), (as_multiplied("mxfp8", packed, weight.shape), right)
    assert_product(found, *(torch.cat(pair, 1) for pair in operands), bias, fp8_cores=True)
    assert_same(from_codes("mxfp8", packed, a, bias, left=left, right=right, residual=residual), found + residual)


@pytest.mark.parametrize("format", SCALED)
@pytest.mark.parametrize("width", [16768, 16896], ids=["unaligned", "aligned"])
def test_a_rows_scale_comes_from_its_largest_block_wherever_that_is(hopper, force, format, width):
    """Too small a scale would clip that block. A square of zeros has a scale of 1, which would crush the others."""
    force(config.TILES[0], 0, 3)
    x, weight, bias, _ = problem(hopper, 5, width, 136, torch.float32)
    weight[torch.arange(136), torch.linspace(0, width - 1, 136).long()] = 64 * weight.abs().max()
    weight[:128, 256:384] = 0
    packed, a = pack(weight * 2**-30, PACKINGS[format]), cast(describe(hopper), x, LOCAL, None).rows
    found = from_codes(format, packed, a, bias * 0)
    assert_product(found, values_of(a), as_multiplied(format, packed, weight.shape), fp8_cores=True)


@pytest.mark.parametrize("format", ["nvfp4", "fp8-128x128"])
def test_odd_shapes(hopper, force, format):
    force(config.TILES[1], 0, 1)
    for sizes in [(1, 8, 1), (33, 72, 67), (5, 136, 129), (70, 1352, 3)]:
        assert_values(format, hopper, *sizes, torch.float16)
        assert_codes(format, hopper, *sizes, FOLDED, torch.float32)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_every_code_meets_every_scale(hopper, format):
    """Each token picks out one column. Rows differ in their range of scales, so some codes fold to subnormals or 0."""
    packed = random_parts(format, 256, 512, hopper)
    spread = torch.arange(256, device=hopper)[:, None]
    packed.scales.random_(256).copy_(packed.scales % (spread // 2).clamp(min=1) + (0 if format == "nvfp4" else 60))
    x, bias = torch.eye(512, device=hopper, dtype=BF16), torch.zeros(256, device=hopper)
    found = from_codes(format, packed, cast(describe(hopper), x, LOCAL, None).rows, bias)
    torch.testing.assert_close(found, as_multiplied(format, packed, (256, 512)).T, rtol=2**-22, atol=0)
    out = x.new_empty(512, 256)
    launcher.multiply_values(describe(hopper), x, PACKINGS[format], packed, out, None)
    assert_same(out, dequantized(format, packed, (256, 512)).T.bfloat16())


def test_a_long_fp8_sum_does_not_drift(hopper, force):
    force(config.TILES[1], 0, 1)
    packed = pack(torch.rand(64, 32768, device=hopper), PACKINGS["mxfp8"])
    a = cast(describe(hopper), torch.rand(20, 32768, device=hopper), LOCAL, None).rows
    true = values_of(a).double() @ as_multiplied("mxfp8", packed, (64, 32768)).double().T
    found = from_codes("mxfp8", packed, a, torch.zeros(64, device=hopper))
    torch.testing.assert_close(found.double(), true, rtol=2e-3, atol=0)


def test_a_nan_or_an_infinity_spoils_its_own_token_alone(hopper):
    packed, x = random_parts("nvfp4", 4096, 4104, hopper), torch.randn(40, 4104, device=hopper, dtype=BF16)
    x[0, 4103], x[39, 0] = float("nan"), float("inf")
    in_fp8 = from_codes("nvfp4", packed, cast(describe(hopper), x, LOCAL, None).rows, x.new_zeros(4096))
    for y in (linear("nvfp4", packed, (4096, 4104))(x), in_fp8):
        assert y.isfinite().sum(1).tolist() == [0, *[4096] * 38, 0]


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_node_may_mix_frozen_and_trained_layers(hopper, launches, frozen):
    layers = [torch.nn.Linear(256, 136, device=hopper, dtype=BF16) for _ in range(2)]
    gpuopt.freeze(layers[frozen], "mxfp8", include_head=True)
    gpuopt.convert(torch.nn.ModuleList(layers), "mxfp8-local", include_head=True)
    x = torch.randn(20, 256, device=hopper, dtype=BF16)
    launches.clear()
    found = fuse(x, None, layers)[1]
    names = [launch.kernel.__name__ for launch in launches]
    assert names.index("cast_kernel") < names.index("hopper_frozen_kernel")
    assert_same(list(found), [layer(x) for layer in layers])


def test_each_side_of_each_threshold(hopper, launches):
    packed, gpu = random_parts("mxfp8", 4096, 4096, hopper), describe(hopper)
    weight = dequantized("mxfp8", packed, (4096, 4096))
    taken = [config.takes_values(gpu, PACKINGS["mxfp8"], (M, 4096, 4096), BF16) for M in range(4097)]
    first, last = taken.index(True), 4096 - taken[::-1].index(True)
    for tokens in (first - 1, first, last, last + 1):
        x = torch.randn(tokens, 4096, device=hopper, dtype=BF16)
        launches.clear()
        assert_product(linear("mxfp8", packed, (4096, 4096))(x), x, weight)
        assert (launches[0].kernel.__name__ == "hopper_frozen_kernel") == taken[tokens]


def test_any_layout_and_a_cuda_graph(hopper):
    function = linear("mxfp8", random_parts("mxfp8", 4096, 4096, hopper), (4096, 4096))
    x = torch.randn(60, 4096, device=hopper, dtype=BF16)
    expected = function(x)
    for other in layouts(x):
        assert_same(function(other), expected)
    assert_same(function(x.view(3, 20, 4096)), expected.view(3, 20, 4096))
    graph, source = torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        y = function(source)
    source.copy_(x)
    graph.replay()
    assert_same(y, expected)
