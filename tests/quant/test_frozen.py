"""The frozen formats and the weight-only matmul."""

import pytest
import torch
import torch.nn.functional as F

import gpuopt
from gpuopt.quant.bitnet import ternarize
from gpuopt.quant.frozen import op
from gpuopt.quant.frozen.layout import PACKINGS, part_types
from gpuopt.quant.frozen.pack import pack, pack_quip
from gpuopt.quant.frozen.quip.weights import quantize_weight
from gpuopt.runtime.device import Device
from tests.ops.cases import evaluate
from tests.oracle import DTYPES, assert_product, assert_same, problem, require_memory
from tests.quant.frozen import FACTOR, dequantized, linear, random_parts
from tests.quant.quip import weight_of

every_format = pytest.mark.parametrize("format", PACKINGS)
SCALED = [format for format, packing in PACKINGS.items() if packing.block]


def assert_near(format, found, a, b, bias=None):
    """QuIP# also rounds between its steps. Its errors go by the whole rotated result, even where one output cancels."""
    if PACKINGS[format].is_rotated:
        true = F.linear(a.double(), b.double(), None if bias is None else bias.double())
        size = max(true.norm(), a.double().norm() * FACTOR * len(b) ** 0.5)
        assert (found - true).norm() < (2 * torch.finfo(found.dtype).eps + 2e-6) * size
    else:
        assert_product(found, a, b, bias)


def assert_frozen(format, device, tokens, in_features, out_features, dtype=torch.bfloat16, backward=True):
    shape = out_features, in_features
    packed = random_parts(format, *shape, device)
    x, _, bias, dy = problem(device, tokens, in_features, out_features, dtype)
    function, weight = linear(format, packed, shape), dequantized(format, packed, shape)
    assert_near(format, function(x, bias), x, weight, bias)
    if backward:
        _, dx, dbias = evaluate(function, [x, bias], [dy])
        assert_near(format, dx, dy, weight.T)
        assert_product(dbias, torch.ones(1, tokens, device=device), dy.T)


@pytest.mark.parametrize("format", [*SCALED, "ternary"])
def test_packing_keeps_the_formats_own_values(real_device, format):
    weight = problem(real_device, 1, 300, 130)[1]
    packed = pack(weight, PACKINGS[format])
    true = torch.mul(*ternarize(weight)) if format == "ternary" else gpuopt.quantize(weight, format).dequantize()
    assert_same(op.weight(list(packed), format, [130, 300], torch.float32), true)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_packing_keeps_quips_own_values(real_device, bits):
    quantized = quantize_weight(torch.randn(24, 70, device=real_device), None, bits)
    found = op.weight(list(pack_quip(quantized)), f"quip-{bits}", [24, 70], torch.float32)
    assert_same(found, weight_of(quantized))


@every_format
def test_parts_are_as_declared(format):
    parts = pack(torch.randn(24, 70), PACKINGS[format])._asdict()
    found = {name: (part.dtype, part.shape) for name, part in parts.items() if part is not None}
    assert found == part_types(PACKINGS[format], 24, 70)


@every_format
def test_decoding_is_exact(device, format):
    shape = (130, 300) if format == "fp8-128x128" else (20, 300)
    packed = random_parts(format, *shape, device)
    found, true = op.weight(list(packed), format, list(shape), torch.float32), dequantized(format, packed, shape)
    torch.testing.assert_close(found, true, rtol=0, atol=2e-6 * PACKINGS[format].is_rotated)


@pytest.mark.parametrize("format", SCALED[:3])
def test_every_code_meets_every_scale(device, format):
    """A row for each scale that leaves the largest code finite. Values under bfloat16's normal range may round."""
    count = {"mxfp8": 246, "mxfp4": 252, "nvfp4": 127}[format]
    packed = random_parts(format, count, 256, device)
    packed.scales.copy_(torch.arange(count)[:, None])
    packed.codes.copy_(torch.arange(packed.codes.shape[1]) * (1 if format == "mxfp8" else 3) % 255)
    if format == "mxfp8":
        packed.codes[:, 127] = 0  # NaN, which no finite weight is given
    found, true = (
        op.weight(list(packed), format, [count, 256], torch.float32),
        dequantized(format, packed, (count, 256)),
    )
    torch.testing.assert_close(found, true, rtol=0, atol=2**-134)


@every_format
def test_few_tokens(device, format):
    assert_frozen(format, device, 3, 300, 20, backward=False)


@pytest.mark.parametrize(
    "format, dtype, tokens",
    [("mxfp8", torch.float16, 9), ("nvfp4", torch.bfloat16, 129), ("quip-3", torch.float32, 2)],
)
def test_dtypes_and_gradients(device, format, dtype, tokens):
    assert_frozen(format, device, tokens, 70, 40, dtype)


def test_one_ternary_token(device):
    assert_frozen("ternary", device, 1, 2100, 20, backward=False)


def test_a_long_float32_sum_does_not_drift(cuda):
    packed, x = random_parts("mxfp8", 64, 65536, cuda), torch.rand(2, 65536, device=cuda)
    packed.codes.bitwise_and_(127)
    true = x.double() @ dequantized("mxfp8", packed, (64, 65536)).double().T
    torch.testing.assert_close(linear("mxfp8", packed, (64, 65536))(x).double(), true, rtol=1e-6, atol=0)


@pytest.mark.parametrize("format", ["mxfp8", "ternary"])
def test_several_steps_and_tiles(device, format):
    assert_frozen(format, device, 33, 1100, 35, backward=False)


@pytest.mark.parametrize("format", ["mxfp4", "quip-2"])
def test_a_nan_or_an_infinity_spoils_its_own_token_alone(device, format):
    x = torch.randn(3, 70).to(device, torch.bfloat16)
    x[0, 69], x[2, 0] = float("nan"), float("inf")
    y = linear(format, random_parts(format, 9, 70, device), (9, 70))(x)
    assert y.isfinite().sum(1).tolist() == [0, 9, 0]


def test_parts_may_be_views(device):
    def shifted(part):
        return None if part is None else part.new_empty(part.numel() + 1)[1:].view(part.shape).copy_(part)

    packed, x = random_parts("nvfp4", 9, 70, device), torch.randn(2, 70, device=device)
    assert_same(linear("nvfp4", [*map(shifted, packed)], (9, 70))(x), linear("nvfp4", packed, (9, 70))(x))


def test_parts_may_lie_in_a_buffer_that_is_not_aligned(device):
    packed, x = random_parts("mxfp4", 9, 70, device), torch.randn(2, 70, device=device)
    codes = torch.from_dlpack(packed.codes.new_empty(packed.codes.numel() + 1)[1:]).view(9, -1).copy_(packed.codes)
    assert codes.storage_offset() == 0
    assert_same(linear("mxfp4", packed._replace(codes=codes), (9, 70))(x), linear("mxfp4", packed, (9, 70))(x))


@every_format
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_on_each_side_of_each_token_threshold(cuda, format, dtype):
    for tokens in (1, 8, 9, 16, 17, 128, 129):
        assert_frozen(format, cuda, tokens, 1100, 200, dtype, backward=tokens == 129)


@every_format
def test_every_tile(cuda, format):
    choose = pytest.importorskip("gpuopt.quant.frozen.launcher").choose_frozen
    card = Device(90, torch.cuda.get_device_properties(cuda).multi_processor_count)
    widths = {1: 320, 2: 320, 16: 320, 31: 324}  # the last is one that Hopper's own kernel leaves to this one
    sizes = [(M, share * card.sms - 3, K) for M, K in widths.items() for share in (16, 32, 64, 128, 129)]
    tiles = {choose(card, PACKINGS[format], size, torch.bfloat16): size for size in (*sizes, (1, 64, 32768))}
    for M, N, K in tiles.values():
        assert_frozen(format, cuda, M, K, N, backward=False)


@every_format
def test_odd_shapes(real_device, format):
    for sizes in [(1, 1, 1), (5, 3, 67), (2, 131, 1), (140, 65, 129)]:
        assert_frozen(format, real_device, *sizes, torch.float32)


@pytest.mark.parametrize("tokens", [2, 600])
@pytest.mark.parametrize("width", [576, 4096, 11008, 28672, 50257])
def test_rotations_of_real_widths(cuda, tokens, width):
    assert_frozen("quip-2", cuda, tokens, width, 64)


def test_more_than_2_to_the_31_codes(cuda):
    require_memory(16)
    shape, last = (2**17 + 16, 2**14), random_parts("mxfp8", 16, 2**14, cuda)
    packed = last._replace(codes=F.pad(last.codes, (0, 0, 2**17, 0)), scales=F.pad(last.scales, (0, 0, 2**17, 0)))
    for tokens in (1, 130):
        x = torch.randn(tokens, shape[1], device=cuda, dtype=torch.bfloat16)
        y = linear("mxfp8", packed, shape)(x)
        assert not y[:, :-16].any()
        assert_product(y[:, -16:], x, dequantized("mxfp8", last, (16, shape[1])))
